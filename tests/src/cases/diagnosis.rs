//! A wait that fails leaves a record, the diagnosis says whose fault it is, and counters can be read meanwhile.

use peal::{Path, Status};
use peal_test_kernels::Level;

use super::{BRIEF, Pair, always, apart, queued};
use crate::fixture::{Device, Fixture};
use crate::launch::{finish, teams};
use crate::protocol::Command;
use crate::rank::form_group;

cases! {
    a_failed_wait_leaves_its_place_its_values_and_its_block: always,
    three_ways_to_hang_an_exchange_are_told_apart: |device, setup| apart(device, setup) && setup.path == Path::Tcp,
    counters_are_read_beside_a_running_kernel: queued,
}

fn a_failed_wait_leaves_its_place_its_values_and_its_block(f: &Fixture) {
    let rank = f.rank();
    let words = rank.zeros(64);
    words.set_word(24, 5);
    finish([rank.start_teams(teams(Level::Block, 3), |team, p| {
        if team == 2 {
            p.wait(words.at(24), 9).within(BRIEF).gives(Status::TimedOut);
        }
    })]);
    let (block, start) = (if f.device == Device::Gpu { " in block 2" } else { "" }, words.address);
    let record = format!(
        "timed out: a wait for a signal{block}, at offset 24 of the region at {start:#x}, wanted >= 9 and saw 5"
    );
    assert_eq!(rank.diagnose(), record + "\n0 peers run and hold nothing back");
}

/// In each step every rank signals every rank, and waits for each. Rank 2 is at fault, and rank 0 tells how.
fn three_ways_to_hang_an_exchange_are_told_apart(f: &Fixture) {
    let ranks = ["w0", "w1", "w2", "w3"].map(|name| f.rank_with(&[("name", name)]));
    let members = form_group(ranks.each_ref());
    let flags = ranks.each_ref().map(|rank| rank.zeros(32));
    let imports = members.each_ref().map(|member| [0, 1, 2, 3].map(|to| member.links[to].import(&flags[to])));
    let send = |from: usize, step: u64, defers: bool| {
        ranks[from].run(Level::Thread, |p| {
            for import in imports[from] {
                p.signal_set(import.at(8 * from as u64), step).flags(defers.into());
            }
        });
    };
    let diagnose = |step: u64| {
        [0, 1, 3].into_iter().for_each(|from| send(from, step, false));
        ranks[0].run(Level::Warp, |p| {
            for from in [0, 1, 3] {
                p.wait(flags[0].at(8 * from as u64), step).peer(members[0].links[from].handle);
            }
            p.wait(flags[0].at(16), step).peer(members[0].links[2].handle).within(BRIEF).gives(Status::TimedOut);
        });
        let diagnosis = ranks[0].diagnose();
        let [.., wait, finding, others] = diagnosis.lines().collect::<Vec<_>>()[..] else { panic!("{diagnosis}") };
        assert!(
            wait.contains("waiting for rank 2 (\"w2\"), at offset 16")
                && wait.contains(&format!(">= {step} and saw 0"))
        );
        assert_eq!(others, "3 other peers run and hold nothing back", "{diagnosis}");
        finding.strip_prefix("rank 2 (\"w2\") ").unwrap_or_else(|| panic!("{diagnosis}")).to_owned()
    };

    assert_eq!(diagnose(1), "runs and holds nothing back: it had not sent what was awaited");

    ranks[2].site.set_stopped(true);
    let stopped = diagnose(2);
    ranks[2].site.set_stopped(false);
    assert_eq!(stopped, "does not answer: its process is stopped, or its link is down");

    send(2, 3, true);
    assert!(diagnose(3).starts_with("has 1 deferred posts to this rank on channel 0 that were never rung"));
    assert!(ranks[2].diagnose().contains("this rank has 1 deferred posts to rank 0 (\"w0\") on channel 0"));
    ranks[2].run(Level::Thread, |p| _ = p.flush_group(members[2].group));
    assert_eq!(flags[0].word(16), 3);
}

fn counters_are_read_beside_a_running_kernel(f: &Fixture) {
    let Pair { sender, link, source, to_data, .. } = Pair::new(f, 4096);
    let counters = |channel| sender.site.call::<[u64; 4]>(Command::Counters(link.handle, channel));
    let sending = sender.start(Level::Thread, |p| {
        p.repeat(3, |p| _ = p.put(to_data.at(0), source.at(0), 1000).channel(2).defer());
        p.halt_at(1);
        p.flush(link.handle).channel(2);
        p.halt_at(2);
    });
    sending.await_mark(1);
    // Staged puts hold memory that others may need, so they are never deferred.
    let [posted, completed, deferred, _] = counters(2);
    assert!(posted == 3 && completed + deferred <= 3 && (deferred == 3 || f.device == Device::Gpu), "{deferred}");
    sending.open(1);
    sending.await_mark(2);
    let [posted, completed, deferred, bytes] = counters(2);
    let has_proxy = f.setup.queued != Path::Mlx5;
    assert!(posted == completed && (posted == 3 || !has_proxy), "{completed} of {posted}");
    assert_eq!((deferred, bytes, counters(1)), (0, if has_proxy { 3000 } else { 0 }, [0; 4]));
    sending.open(2);
    finish([sending]);
}
