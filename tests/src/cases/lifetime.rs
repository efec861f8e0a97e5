//! Handles go stale when what they name ends, and memory stays while anyone may use it.

use peal::Status;
use peal_test_kernels::Level;

use super::checks::{assert_refused, using_import, using_region};
use super::{DATA, KERNEL_LEVELS, LEVELS, Pair, ZEROS, always, applications_memory};
use crate::fixture::{Device, Fixture};
use crate::launch::finish;
use crate::protocol::{Command, Memory};
use crate::rank::{Import, Region};

cases! {
    a_deregistered_region_is_stale: always,
    a_released_import_is_stale: always,
    a_revoked_import_is_stale_and_keeps_its_region_busy: always,
    a_running_kernel_sees_a_revocation: always,
    disconnecting_makes_handles_stale_for_good: always,
    an_old_key_does_not_reach_new_memory_at_its_address: always,
    ending_an_object_delivers_what_was_deferred: always,
    a_destroyed_region_is_cut_off_or_busy: always,
    rounds_of_import_and_release_leak_nothing: always,
}

fn a_deregistered_region_is_stale(f: &Fixture) {
    // With room for two, the successor has to take the old one's place.
    let pair = Pair::between(&f.rank_with(&[("regions", "2")]), &f.rank(), 4096);
    let old = pair.sender.pattern(64, DATA);
    assert_eq!(old.deregister(), Ok(()));
    let refused = || assert_refused(&pair, &KERNEL_LEVELS, Status::StaleHandle, |p| using_region(p, &pair, old.at(0)));
    refused();
    let successor = pair.sender.pattern(64, DATA);
    refused();
    successor.assert_holds(DATA);
}

fn assert_stale(pair: &Pair, levels: &[Level], import: Import) {
    assert_refused(pair, levels, Status::StaleHandle, |p| using_import(p, pair, import.at(0)));
}

fn a_released_import_is_stale(f: &Fixture) {
    let pair = Pair::between(&f.rank_with(&[("imports", "3")]), &f.rank(), 4096);
    let region = pair.target.zeros(64);
    let old = pair.link.import(&region);
    pair.link.release(old);
    assert_stale(&pair, &KERNEL_LEVELS, old);
    pair.link.import(&region);
    assert_stale(&pair, &KERNEL_LEVELS, old);
    region.assert_holds(ZEROS);
}

/// A revocation travels to the importer, so its handle goes stale a little later.
fn revoke(pair: &Pair, region: &Region, import: Import) {
    assert_eq!(region.deregister(), Err(Status::Busy));
    pair.sender.eventually("the import went stale", || {
        let probe = pair.sender.start(Level::Thread, |p| {
            p.put(import.at(0), pair.source.at(0), 0).gives(Status::StaleHandle);
        });
        probe.join().is_ok()
    });
}

fn release_and_deregister(pair: &Pair, region: &Region, import: Import) {
    pair.link.release(import);
    region.deregister_when_released();
}

fn a_revoked_import_is_stale_and_keeps_its_region_busy(f: &Fixture) {
    let pair = Pair::new(f, 4096);
    let region = pair.target.zeros(64);
    let (key, import) = (region.key(), pair.link.import(&region));
    revoke(&pair, &region, import);
    assert_stale(&pair, &LEVELS, import);
    region.assert_holds(ZEROS);
    let again = pair.link.try_import(f.setup.path, key, false);
    assert_eq!(again.err().map(|refusal| refusal.status()), Some(Status::Revoked));
    assert_eq!(region.deregister(), Err(Status::Busy));
    release_and_deregister(&pair, &region, import);
}

fn a_running_kernel_sees_a_revocation(f: &Fixture) {
    let pair = Pair::new(f, 4096);
    let region = pair.target.zeros(64);
    let import = pair.link.import(&region);
    let running = pair.sender.start(Level::Warp, |p| {
        p.put_value(import.at(0), 1, 8);
        p.flush(pair.link.handle);
        p.halt_at(1);
        p.put_value(import.at(0), 2, 8).gives(Status::StaleHandle);
        p.flush(pair.link.handle);
    });
    running.await_mark(1);
    revoke(&pair, &region, import);
    running.open(1);
    finish([running]);
    assert_eq!(region.word(0), 1);
}

fn disconnecting_makes_handles_stale_for_good(f: &Fixture) {
    let (sender, target) = (f.rank_with(&[("peers", "2")]), f.rank());
    // More connections than the context has room for at once.
    let mut old: Vec<Pair> = Vec::new();
    for level in KERNEL_LEVELS {
        let pair = Pair::between(&sender, &target, 4096);
        for old in &old {
            assert_refused(&pair, &[level], Status::StaleHandle, |p| {
                using_import(p, &pair, old.to_data.at(0));
                p.flush(old.link.handle);
            });
            old.data.assert_holds(ZEROS);
        }
        pair.assert_works(Level::Host, 0);
        pair.link.disconnect();
        sender.run(level, |p| {
            p.put(pair.to_data.at(0), pair.source.at(0), 8).gives(Status::StaleHandle);
            p.flush(pair.link.handle).gives(Status::StaleHandle);
        });
        pair.link.release(pair.to_data);
        pair.link.release(pair.to_signals);
        old.push(pair);
    }
}

fn an_old_key_does_not_reach_new_memory_at_its_address(f: &Fixture) {
    let pair = Pair::new(f, 4096);
    let memory = applications_memory(f);
    let path = super::memory::path_to(f, memory);
    let old = pair.target.zeros_in(memory, 4 << 20);
    let (old_key, old_import) = (old.key(), pair.link.import_by(path, &old));
    pair.sender.run(Level::Warp, |p| {
        p.put(old_import.at(0), pair.source.at(0), 4096);
        p.flush(pair.link.handle);
    });
    release_and_deregister(&pair, &old, old_import);

    let new = old.reallocate(memory);
    assert_eq!(new.address, old.address, "the allocator gave another address, so the case shows nothing");
    let import = pair.link.import_by(path, &new);
    let stale = pair.link.try_import(path, old_key, false);
    assert_eq!(stale.err().map(|refusal| refusal.status()), Some(Status::Revoked));
    assert_stale(&pair, &[Level::Warp], old_import);
    new.assert_holds(ZEROS);
    pair.sender.run(Level::Warp, |p| {
        p.put(import.at(8), pair.source.at(0), 4096);
        p.flush(pair.link.handle);
    });
    pair.target.run(Level::Host, |p| _ = p.verify(new.at(8), 4096, DATA, 0));
}

fn ending_an_object_delivers_what_was_deferred(f: &Fixture) {
    let ends: [fn(&Pair); 3] = [
        |pair| assert_eq!(pair.source.destroy(), Ok(())),
        |pair| pair.link.release(pair.to_data),
        |pair| pair.link.disconnect(),
    ];
    let (sender, target) = (f.rank_with(&[("peers", "16")]), f.rank_with(&[("peers", "16")]));
    for (level, end) in [Level::Warp, Level::Host].into_iter().flat_map(|level| ends.map(|end| (level, end))) {
        // In host memory, since a source in a GPU's may be staged, and then is never held back.
        let source = sender.zeros_in(Memory::AllocatedHost, 9000);
        source.fill(DATA);
        let pair = Pair { source, ..Pair::between(&sender, &target, 9000) };
        sender.run(level, |p| _ = p.put(pair.to_data.at(0), pair.source.at(0), 9000).channel(2).defer());
        end(&pair);
        // A NIC's write may be on its way through PCIe when it has completed.
        let is_there = || target.start(Level::Host, |p| _ = p.verify(pair.data.at(0), 9000, DATA, 0)).join().is_ok();
        target.eventually("the put arrived", is_there);
    }
}

fn a_destroyed_region_is_cut_off_or_busy(f: &Fixture) {
    let (pair, memory) = (Pair::new(f, 64), applications_memory(f));
    let (region, path) = (pair.target.zeros_in(memory, 64), super::memory::path_to(f, memory));
    let import = pair.link.import_by(path, &region);
    assert_eq!(region.destroy(), if path == peal::Path::Mapped { Err(Status::Busy) } else { Ok(()) });
    assert_stale(&pair, &LEVELS, import);
}

fn rounds_of_import_and_release_leak_nothing(f: &Fixture) {
    let small = [("regions", "4"), ("imports", "4")];
    let pair = Pair::between(&f.rank_with(&small), &f.rank_with(&small), 8);
    // A GPU's memory takes a while to zero, so only the fixture that really maps it has every round.
    let rounds = if f.device == Device::Cpu || f.setup.name == "processes_mapped" { 500 } else { 5 };
    // A NIC pins every page.
    let (rounds, bytes) = if f.setup.queued == peal::Path::Verbs { (20, 4 << 20) } else { (rounds, 256 << 20) };
    f.allow(std::time::Duration::from_secs(120));
    let round = || {
        let region = pair.target.zeros(bytes);
        release_and_deregister(&pair, &region, pair.link.import(&region));
    };
    let held = || [&pair.sender, &pair.target].map(|rank| rank.site.call::<(usize, usize)>(Command::CountHeld));
    round();
    let free = || {
        if f.device == Device::Gpu {
            pair.target.site.call::<u64>(Command::CountFreeOnGpu(pair.target.context))
        } else {
            0
        }
    };
    let (before, free_before) = (held(), free());
    (0..rounds).for_each(|_| round());
    assert!(free() + bytes / 2 > free_before, "{} bytes of GPU memory are gone", free_before - free());
    pair.sender.eventually("files and shared mappings went back to their old numbers", || {
        held().iter().zip(&before).all(|(now, before)| now.0 <= before.0 && now.1 <= before.1)
    });
}
