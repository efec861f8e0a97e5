//! A barrier flushes every channel and holds every rank; and it ends, like any wait.

use peal::Status;
use peal_device::BARRIERS;
use peal_test_kernels::Level;

use super::{BRIEF, DATA, KERNEL_LEVELS, LEVELS, always, takes_faults};
use crate::fixture::Fixture;
use crate::launch::{finish, teams};
use crate::program::series;
use crate::protocol::Fault;
use crate::rank::form_group;

cases! {
    a_barrier_flushes_every_channel_and_holds_every_rank: always,
    aborting_or_timing_out_leaves_a_barrier_to_go_on: always,
    a_second_caller_of_one_rank_is_refused: always,
    barriers_of_different_numbers_are_independent: always,
    a_groups_flush_covers_every_channel_to_every_rank: always,
    a_barrier_that_timed_out_is_passed_after_the_late_rank_has_gone: takes_faults,
}

/// Each rank writes to the next on several channels, deferred and with no signal. Only the first barrier makes that
/// readable, and only the second keeps the next turn from overwriting it.
fn a_barrier_flushes_every_channel_and_holds_every_rank(f: &Fixture) {
    const PIECES: [(u64, u64); 3] = [(0, 16), (16, 24), (40, 9001)];
    const BYTES: u64 = 9041;
    let members = form_group([&f.rank(), &f.rank(), &f.rank()]);
    let [outboxes, inboxes] = [(); 2].map(|()| members.each_ref().map(|member| member.rank.zeros(BYTES)));
    let imports = [0, 1, 2].map(|rank| members[rank].links[(rank + 1) % 3].import(&inboxes[(rank + 1) % 3]));
    let turns = if f.is_time_sliced() || f.setup.is_emulated() { 2 } else { 10 };
    for level in LEVELS {
        let seed = |rank: usize| series(1000 * (1 + rank as u64) + 100 * level as u64, 1);
        finish([0, 1, 2].map(|rank| {
            members[rank].rank.start(level, |p| {
                p.repeat(turns, |p| {
                    p.fill(outboxes[rank].at(0), BYTES, seed(rank), 0);
                    for (channel, (start, bytes)) in (1..).zip(PIECES) {
                        p.put(imports[rank].at(start), outboxes[rank].at(start), bytes).channel(channel).defer();
                    }
                    p.barrier(members[rank].group);
                    p.verify(inboxes[rank].at(0), BYTES, seed((rank + 2) % 3), 0);
                    p.barrier(members[rank].group);
                });
            })
        }));
    }
}

fn aborting_or_timing_out_leaves_a_barrier_to_go_on(f: &Fixture) {
    let [early, late] = form_group([&f.rank(), &f.rank()]);
    for level in [Level::Thread, Level::Block, Level::Host] {
        let waiting = early.rank.start(level, |p| {
            p.barrier(early.group).within(BRIEF).gives(Status::TimedOut);
            p.mark(1);
            p.barrier(early.group).gives(Status::Aborted);
        });
        waiting.await_mark(1);
        early.rank.set_aborted(true);
        finish([waiting]);
        early.rank.set_aborted(false);
        finish([&early, &late].map(|member| member.rank.start(level, |p| _ = p.barrier(member.group))));
        late.rank.run(level, |p| _ = p.barrier(late.group).within(BRIEF).gives(Status::TimedOut));
        finish([&early, &late].map(|member| member.rank.start(level, |p| _ = p.barrier(member.group))));
    }
}

fn a_barrier_that_timed_out_is_passed_after_the_late_rank_has_gone(f: &Fixture) {
    for level in LEVELS {
        let [early, late] = form_group([&f.rank(), &f.rank()]);
        early.rank.run(level, |p| _ = p.barrier(early.group).within(BRIEF).gives(Status::TimedOut));
        late.rank.run(level, |p| {
            p.barrier(late.group);
            p.flush(late.links[0].handle);
        });
        early.links[1].inject(Fault::Cut);
        early.rank.eventually("the peer was lost", || early.links[1].failure().is_some());
        early.rank.run(level, |p| {
            p.barrier(early.group);
            p.barrier(early.group).gives(Status::PeerLost);
        });
    }
}

fn a_second_caller_of_one_rank_is_refused(f: &Fixture) {
    let [early, late] = form_group([&f.rank(), &f.rank()]);
    for level in KERNEL_LEVELS {
        let waiting = early.rank.start(level, |p| {
            p.mark(1);
            p.barrier(early.group);
        });
        waiting.await_mark(1);
        std::thread::sleep(BRIEF * 40);
        finish([early.rank.start_teams(teams(level, 7), |_, p| _ = p.barrier(early.group).gives(Status::Busy))]);
        finish([waiting, late.rank.start(level, |p| _ = p.barrier(late.group))]);
        // The refused calls have not counted as arrivals.
        late.rank.run(level, |p| _ = p.barrier(late.group).within(BRIEF).gives(Status::TimedOut));
        finish([&early, &late].map(|member| member.rank.start(level, |p| _ = p.barrier(member.group))));
    }
}

/// Each team passes its own barrier a different number of times, behind data of its own.
fn barriers_of_different_numbers_are_independent(f: &Fixture) {
    const EACH: u64 = 501;
    let members = form_group([&f.rank(), &f.rank()]);
    let [outboxes, inboxes] = [(); 2].map(|()| members.each_ref().map(|member| member.rank.zeros(3 * EACH)));
    let imports = [0, 1].map(|rank| members[rank].links[1 - rank].import(&inboxes[1 - rank]));
    for level in [Level::Warp, Level::Block] {
        finish([0, 1].map(|rank| {
            members[rank].rank.start_teams(teams(level, 3), |team, p| {
                let (group, number, start) = (members[rank].group, [0, 1, BARRIERS - 1][team as usize], team * EACH);
                let seed = |rank: usize| series(1000 * (1 + rank as u64) + 100 * level as u64 + 10 * team, 1);
                p.barrier(group).number(BARRIERS).gives(Status::InvalidArgument);
                p.repeat(1 + team, |p| {
                    p.fill(outboxes[rank].at(start), EACH, seed(rank), 0);
                    p.put(imports[rank].at(start), outboxes[rank].at(start), EACH).channel(team as u32).defer();
                    p.barrier(group).number(number);
                    p.verify(inboxes[rank].at(start), EACH, seed(1 - rank), 0);
                    p.barrier(group).number(number);
                });
            })
        }));
    }
    members[0].rank.run(Level::Thread, |p| {
        p.barrier(members[0].group).number(2).within(BRIEF).gives(Status::TimedOut);
    });
}

fn a_groups_flush_covers_every_channel_to_every_rank(f: &Fixture) {
    const PIECES: [(u64, u64); 2] = [(0, 16), (16, 5001)];
    let members = form_group([&f.rank(), &f.rank(), &f.rank()]);
    let (sender, source) = (&members[0], members[0].rank.pattern(5017, DATA));
    for level in KERNEL_LEVELS {
        let inboxes = members.each_ref().map(|member| member.rank.zeros(source.len));
        let imports = [0, 1, 2].map(|rank| sender.links[rank].import(&inboxes[rank]));
        sender.rank.run(level, |p| {
            for (rank, import) in (0..).zip(imports) {
                for (channel, (start, bytes)) in (rank..).zip(PIECES) {
                    p.put(import.at(start), source.at(start), bytes).channel(channel).defer();
                }
            }
            p.flush_group(sender.group);
            p.flush_group(sender.links[0].handle).gives(Status::InvalidArgument);
        });
        inboxes.iter().for_each(|inbox| inbox.assert_holds(DATA));
    }
}
