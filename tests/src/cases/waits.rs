//! Waits for any of several signals, waits that name a peer, and waits by warpgroups.

use peal::Status;
use peal_test_kernels::{Level, Shape};

use super::{BRIEF, DATA, KERNEL_LEVELS, Pair, always, takes_faults};
use crate::fixture::Fixture;
use crate::launch::{finish, teams};
use crate::protocol::Fault;

cases! {
    a_wait_for_any_signal_gives_the_one_that_came: always,
    a_wait_that_names_a_peer_ends_when_it_is_lost: takes_faults,
    the_warpgroups_of_a_block_call_apart: always,
}

fn a_wait_for_any_signal_gives_the_one_that_came(f: &Fixture) {
    let pair @ Pair { source, data, signals, to_data, to_signals, .. } = &Pair::new(f, 5000);
    for level in KERNEL_LEVELS {
        signals.set_word(16 + 8 * 5, 1);
        let receiving = pair.target.start(level, |p| {
            p.wait_any(signals.at(16), !(1 << 5), 1).within(BRIEF).gives(Status::TimedOut);
            p.mark(1);
            p.wait_any(signals.at(16), !(1 << 5), 1).returns(63);
            p.verify(data.at(0), data.len, DATA, 0);
            p.wait_any(signals.at(16), u64::MAX, 1).returns(5);
            p.wait_any(signals.at(16), 0, 0).gives(Status::InvalidArgument);
            p.wait_any(signals.at(4), 1, 0).gives(Status::Misaligned);
            p.wait_any(signals.at(signals.len - 8), 3, 0).gives(Status::OutOfRange);
            p.wait_any(signals.at(u64::MAX - 7), 2, 0).gives(Status::OutOfRange);
        });
        receiving.await_mark(1);
        let sending = pair.sender.start(Level::Warp, |p| {
            p.put_signal(to_data.at(0), source.at(0), data.len, to_signals.at(16 + 8 * 63));
            p.flush(pair.link.handle);
        });
        finish([sending, receiving]);
        pair.clear();
    }
}

fn a_wait_that_names_a_peer_ends_when_it_is_lost(f: &Fixture) {
    for level in KERNEL_LEVELS {
        let Pair { sender: waiter, link, target, .. } = &Pair::new(f, 8);
        let (signals, of_another) = (waiter.zeros(16), target.connect(waiter));
        signals.set_word(8, 3);
        let waiting = waiter.start(level, |p| {
            p.wait(signals.at(0), 1).peer(of_another.handle).gives(Status::InvalidArgument);
            p.wait(signals.at(0), 1).peer(link.handle).within(BRIEF).gives(Status::TimedOut);
            p.mark(1);
            p.wait(signals.at(0), 1).peer(link.handle).gives(Status::PeerLost);
            p.wait(signals.at(8), 1).peer(link.handle).returns(3);
        });
        waiting.await_mark(1);
        link.inject(Fault::Cut);
        finish([waiting]);
    }
}

/// In a block of 160 threads, the second warpgroup is one warp. Each waits for the next, so they could not share a
/// barrier.
fn the_warpgroups_of_a_block_call_apart(f: &Fixture) {
    const EACH: u64 = 3001;
    let rank = f.rank();
    let pair @ Pair { source, data, signals, to_data, to_signals, .. } = &Pair::between(&rank, &rank, 3 * EACH);
    let shape = Shape { block: [160, 1, 1], ..teams(Level::Warpgroup, 3) };
    finish([rank.start_teams(shape, |team, p| {
        if team < 2 {
            let start = (team + 1) * EACH;
            p.wait(signals.at(8 * (team + 1)), 1).returns(1);
            p.verify(data.at(start), EACH, DATA, start);
        }
        p.put_signal(to_data.at(team * EACH), source.at(team * EACH), EACH, to_signals.at(8 * team));
        p.fetch_add(to_signals.at(64 + 8 * team), 1).returns(0);
        p.flush(pair.link.handle);
    })]);
    data.assert_holds(DATA);
}
