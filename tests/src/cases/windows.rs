//! A window gives a kernel every rank's part, and its waits end when a rank is lost.

use peal::Status;
use peal_test_kernels::{Level, Place};

use super::{BRIEF, KERNEL_LEVELS, always, takes_faults};
use crate::fixture::Fixture;
use crate::launch::finish;
use crate::protocol::Fault;
use crate::rank::{form_group, make_window};

cases! {
    each_rank_reaches_every_part_of_a_window_and_no_more: always,
    a_wait_on_a_window_ends_when_a_rank_is_lost: takes_faults,
}

fn part(rank: u64, offset: u64) -> Place {
    Place { handle: [Place::OF_WINDOW, rank], base: 0, offset: offset.into() }
}

/// A part has a signal, what its rank sends, and a slot for each rank. The parts differ in size.
fn each_rank_reaches_every_part_of_a_window_and_no_more(f: &Fixture) {
    const EACH: u64 = 1003;
    let (sizes, slot) = ([8 + 4 * EACH, 8 + 5 * EACH, 8 + 6 * EACH], |rank| 8 + (1 + rank) * EACH);
    let members = form_group([&f.rank(), &f.rank(), &f.rank()]);
    let windows = make_window(&members, sizes);
    for (round, level) in (1..).zip(KERNEL_LEVELS) {
        finish([0, 1, 2].map(|me: u64| {
            let (member, window) = (&members[me as usize], &windows[me as usize]);
            member.rank.start(level, |p| {
                p.window = window.handle;
                p.window_shape().returns(me + 256 * 3);
                p.fill(window.region.at(8), EACH, 10 * round + me, 0);
                for rank in 0..3 {
                    p.put_signal(part(rank, slot(me)), part(0, 8), EACH, part(rank, 0));
                    p.put(part(rank, sizes[rank as usize]), part(0, 8), 1).gives(Status::OutOfRange);
                    p.flush(part(rank, 0).handle);
                }
                p.put(part(3, 0), part(0, 8), 1).gives(Status::InvalidArgument);
                p.flush(part(3, 0).handle).gives(Status::InvalidArgument);
                p.window_wait(3 * round).returns(3 * round);
                for rank in 0..3 {
                    p.verify(window.region.at(slot(rank)), EACH, 10 * round + rank, 0);
                }
            })
        }));
    }
    windows[0].table.destroy().unwrap();
    members[0].rank.run(Level::Warp, |p| {
        p.window = windows[0].handle;
        p.put(part(1, 0), part(0, 8), 1).gives(Status::StaleHandle);
        p.flush(part(1, 0).handle).gives(Status::StaleHandle);
        p.window_wait(100).gives(Status::StaleHandle);
    });
}

fn a_wait_on_a_window_ends_when_a_rank_is_lost(f: &Fixture) {
    for level in KERNEL_LEVELS {
        let members = form_group([&f.rank(), &f.rank(), &f.rank()]);
        let [window, ..] = make_window(&members, [8; 3]);
        let waiting = members[0].rank.start(level, |p| {
            p.window = window.handle;
            p.window_wait(1).within(BRIEF).gives(Status::TimedOut);
            p.mark(1);
            p.window_wait(1).gives(Status::PeerLost);
        });
        waiting.await_mark(1);
        members[0].links[2].inject(Fault::Cut);
        finish([waiting]);
    }
}
