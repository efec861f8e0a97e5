//! A packet is seen whole or not at all.

use peal::Status;
use peal_test_kernels::Level;

use super::{BRIEF, Pair, ZEROS, always};
use crate::fixture::Fixture;
use crate::launch::{finish, teams};
use crate::program::series;

cases! {
    packets_go_back_and_forth_through_one_slot: always,
    half_a_packet_is_not_one_and_a_bad_one_writes_nothing: always,
}

/// Both halves of the value change in each turn, so a mix of two turns would show.
fn packets_go_back_and_forth_through_one_slot(f: &Fixture) {
    let there = Pair::new(f, 1024);
    let back = Pair::between(&there.target, &there.sender, 1024);
    let (threads, turns) = if f.is_time_sliced() || f.setup.is_emulated() { (2, 3) } else { (4, 200) };
    let (flag, value) = (series(1, 1), |thread| series(thread << 40, 0x0000_0003_0000_0005));
    finish([(&there, &back, true), (&back, &there, false)].map(|(out, of_peer, starts)| {
        out.sender.start_teams(teams(Level::Thread, threads), |thread, p| {
            p.repeat(turns, |p| {
                if starts {
                    p.put_packet(out.to_data.at(16 * thread), value(thread), flag);
                }
                p.wait_packet(of_peer.data.at(16 * thread), flag).returns(value(thread));
                if !starts {
                    p.put_packet(out.to_data.at(16 * thread), value(thread), flag);
                }
            });
            p.flush(out.link.handle);
        })
    }));
}

fn half_a_packet_is_not_one_and_a_bad_one_writes_nothing(f: &Fixture) {
    let pair @ Pair { data, to_data, .. } = &Pair::new(f, 72);
    pair.sender.run(Level::Thread, |p| {
        p.put_packet(to_data.at(8), 1, 1).gives(Status::Misaligned);
        p.put_packet(to_data.at(64), 1, 1).gives(Status::OutOfRange);
        p.put_packet(to_data.at(0), 1, 1).channel(200).gives(Status::BadChannel);
        p.put_packet(to_data.at(0), 1, 1).flags(2).gives(Status::InvalidArgument);
        p.flush(pair.link.handle);
    });
    data.assert_holds(ZEROS);
    for offset in [0, 24, 32, 40] {
        data.set_word(offset, 7 << 32 | offset);
    }
    pair.target.run(Level::Thread, |p| {
        p.wait_packet(data.at(0), 7).within(BRIEF).gives(Status::TimedOut);
        p.wait_packet(data.at(16), 7).within(BRIEF).gives(Status::TimedOut);
        p.wait_packet(data.at(32), 7).returns(40 << 32 | 32);
        p.wait_packet(data.at(24), 7).gives(Status::Misaligned);
        p.wait_packet(data.at(64), 7).gives(Status::OutOfRange);
    });
}
