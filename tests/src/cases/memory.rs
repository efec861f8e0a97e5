//! Any kind of memory works at either end, at any size.

use std::time::Duration;

use peal::Path;
use peal_test_kernels::Level;

use super::{DATA, GUARD, Pair, ZEROS, always, apart, full_speed, queued};
use crate::fixture::{Device, Fixture};
use crate::launch::{finish, teams};
use crate::protocol::Memory;
use crate::rank::{Rank, Region};

cases! {
    host_and_device_memory_in_every_pairing: always,
    pool_memory: |device, _| device == Device::Gpu,
    a_region_over_three_handles: |device, _| device == Device::Gpu,
    a_gpu_rank_and_a_cpu_rank: |device, setup| device == Device::Gpu && queued(device, setup),
    a_transfer_longer_than_a_nic_takes_at_once: |_, setup| setup.path == Path::Verbs,
    offsets_past_32_bits: |device, setup| full_speed(device, setup) && !setup.is_emulated(),
    lengths_past_32_bits: |device, setup| !setup.is_emulated() && !apart(device, setup) && (device == Device::Gpu || wants_huge_cases()),
}

/// They take 8 GiB of memory.
fn wants_huge_cases() -> bool {
    std::env::var_os("PEAL_TEST_HUGE").is_some()
}

/// The path that an import of this kind of memory must take.
pub(super) fn path_to(f: &Fixture, memory: Memory) -> Path {
    let pinned = memory == Memory::AllocatedHost && f.device == Device::Gpu;
    let unshareable = pinned || matches!(memory, Memory::Heap | Memory::DefaultPool);
    if unshareable && apart(f.device, f.setup) { f.setup.queued } else { f.setup.path }
}

/// Puts with a signal in the same memory, and gets back, from a kernel and from the host.
fn there_and_back(f: &Fixture, ranks: [&Rank; 2], kinds: [&[Memory]; 2], bytes: u64) {
    let [sender, target] = ranks;
    let (link, mut seed) = (sender.connect(target), 10);
    let sources: Vec<_> = kinds[0].iter().map(|&near| (near, sender.zeros_in(near, 2 * bytes + 8))).collect();
    for &far in kinds[1] {
        let data = target.zeros_in(far, bytes + 16);
        let import = link.import_by(path_to(f, far), &data);
        let ways = sources.iter().flat_map(|source| [(Level::Block, source), (Level::Host, source)]);
        for (count, (level, (near, source))) in (1..).zip(ways) {
            seed += 1;
            source.fill(seed);
            let receiving = target.start(level, |p| {
                p.wait(data.at(0), count).returns(count);
                p.verify(data.at(11), bytes, seed, 0);
            });
            let sending = sender.start(level, |p| {
                p.put_signal(import.at(11), source.at(0), bytes, import.at(0));
                p.fetch_add(import.at(0), 0).returns(count);
                p.get(source.at(bytes + 1), import.at(11), bytes);
                p.flush(link.handle);
                p.verify(source.at(bytes + 1), bytes, seed, 0);
            });
            let faults = [sending.join(), receiving.join()].map(Result::err);
            assert!(
                faults == [None, None],
                "from {near:?} to {far:?}: {}",
                faults.map(Option::unwrap_or_default).join("\n")
            );
        }
    }
}

fn host_and_device_memory_in_every_pairing(f: &Fixture) {
    let kinds = [Memory::Allocated, Memory::AllocatedHost, Memory::Heap, Memory::Plain];
    let kinds = &kinds[..if f.device == Device::Gpu { 4 } else { 3 }];
    there_and_back(f, [&f.rank(), &f.rank()], [kinds; 2], 70_000);
}

fn pool_memory(f: &Fixture) {
    let kinds = [&[Memory::DefaultPool][..], &[Memory::DefaultPool, Memory::SharedPool]];
    there_and_back(f, [&f.rank(), &f.rank()], kinds, 70_000);
}

fn a_region_over_three_handles(f: &Fixture) {
    const MIB: u64 = 1 << 20;
    let Pair { sender, target, link, source, .. } = Pair::new(f, MIB);
    let data = target.zeros_in(Memory::Handles, 45 * MIB);
    let import = link.import(&data);
    // The seams lie a little short of 15 and 35 MiB, and the last piece ends with the region.
    let starts = [0, 14 * MIB + 4001, 34 * MIB + 4001, 44 * MIB];
    sender.run(Level::Block, |p| {
        starts.into_iter().for_each(|start| _ = p.put(import.at(start), source.at(0), MIB));
        p.flush(link.handle);
    });
    target.run(Level::Block, |p| {
        starts.into_iter().for_each(|start| _ = p.verify(data.at(start), MIB, DATA, 0));
        starts.windows(2).for_each(|two| _ = p.verify(data.at(two[0] + MIB), two[1] - two[0] - MIB, ZEROS, 0));
    });
}

fn a_gpu_rank_and_a_cpu_rank(f: &Fixture) {
    let (gpu, cpu) = (f.rank(), f.rank_with(&[("device", "cpu")]));
    there_and_back(f, [&gpu, &cpu], [&[Memory::Allocated]; 2], 70_000);
    there_and_back(f, [&cpu, &gpu], [&[Memory::Allocated]; 2], 70_000);
}

/// Soft-RoCE's port stops at 8 MiB.
fn a_transfer_longer_than_a_nic_takes_at_once(f: &Fixture) {
    const BYTES: u64 = (8 << 20) + 4099;
    let Pair { sender, target, link, source, data, signals, to_data, to_signals } = Pair::new(f, BYTES);
    let landing = sender.zeros(BYTES);
    let receiving = target.start(Level::Block, |p| {
        p.wait(signals.at(0), 1);
        p.verify(data.at(0), BYTES, super::DATA, 0);
    });
    let sending = sender.start(Level::Block, |p| {
        p.put_signal(to_data.at(0), source.at(0), BYTES, to_signals.at(0));
        p.get(landing.at(0), to_data.at(0), BYTES);
        p.flush(link.handle);
        p.verify(landing.at(0), BYTES, super::DATA, 0);
    });
    finish([sending, receiving]);
}

/// A little over 4 GiB. On the host it costs nothing until it is touched.
fn huge<'a>(rank: &Rank<'a>) -> Region<'a> {
    rank.fixture.allow(Duration::from_secs(120));
    rank.zeros_in(if rank.on_gpu { Memory::Plain } else { Memory::Allocated }, (1 << 32) + (1 << 16))
}

fn offsets_past_32_bits(f: &Fixture) {
    const OFFSETS: [u64; 2] = [(1 << 31) + 16, (1 << 32) + 16];
    let (sender, target) = (f.rank(), f.rank());
    let (link, source, data) = (sender.connect(&target), huge(&sender), huge(&target));
    let import = link.import(&data);
    for (seed, level) in (10..).zip(super::LEVELS) {
        sender.run(level, |p| {
            for offset in OFFSETS {
                p.fill(source.at(offset), 9000, seed, offset);
                p.put_signal(import.at(offset), source.at(offset), 9000, import.at(offset + 16_000));
                p.fetch_add(import.at(offset + 16_000), 0).returns(seed - 9);
                p.get(source.at(offset + 20_000), import.at(offset), 9000);
                p.flush(link.handle);
                p.verify(source.at(offset + 20_000), 9000, seed, offset);
            }
            p.verify(source.at(0), 1 << 15, ZEROS, 0);
        });
        target.run(level, |p| {
            OFFSETS.into_iter().for_each(|offset| _ = p.verify(data.at(offset), 9000, seed, offset));
            OFFSETS.into_iter().for_each(|offset| _ = p.wait(data.at(offset + 16_000), 0).returns(seed - 9));
            p.verify(data.at(0), 1 << 15, ZEROS, 0);
        });
    }
}

fn lengths_past_32_bits(f: &Fixture) {
    const PATIENCE: Duration = Duration::from_secs(30);
    const TAIL: u64 = 1 << 16;
    let Pair { sender, target, link, signals, to_signals, .. } = Pair::new(f, 8);
    let (source, data) = (huge(&sender), huge(&target));
    let import = link.import(&data);
    for (seed, bytes) in [(1, (1u64 << 30) + 4), (2, (1 << 32) + 1)] {
        let (seed, count, share) = (10 + seed, seed, bytes.div_ceil(128).next_multiple_of(8));
        let part = |team: u64| (team * share, share.min(bytes - team * share));
        finish([sender.start_teams(teams(Level::Block, 128), |team, p| {
            let (start, length) = part(team);
            p.fill(source.at(start), length, seed, start);
        })]);
        target.run(Level::Block, |p| _ = p.fill(data.at(16 + bytes), 64, GUARD, 0));
        let receiving = target.start(Level::Block, |p| {
            p.wait(signals.at(0), count).within(PATIENCE).returns(count);
            p.verify(data.at(16 + bytes - TAIL), TAIL, seed, bytes - TAIL);
        });
        let sending = sender.start(Level::Block, |p| {
            p.put_signal(import.at(16), source.at(0), bytes, to_signals.at(0));
            p.flush(link.handle).within(PATIENCE);
        });
        finish([sending, receiving]);
        finish([target.start_teams(teams(Level::Block, 128), |team, p| {
            let (start, length) = part(team);
            p.verify(data.at(16 + start), length, seed, start);
            p.verify(data.at(0), 16, ZEROS, 0);
            p.verify(data.at(16 + bytes), 64, GUARD, 0);
        })]);
        assert_eq!(signals.word(0), count);
    }
}
