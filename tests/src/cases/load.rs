//! Queues, counters and staging hold up when they are crowded, and when they wrap.

use std::time::Duration;

use peal_test_kernels::Level;

use super::{DATA, Pair, always, full_speed, queued};
use crate::fixture::Fixture;
use crate::launch::{finish, teams};
use crate::program::series;

cases! {
    more_threads_than_the_queue_holds: always,
    more_lanes_than_the_queue_holds: full_speed,
    seventy_thousand_adds_on_one_queue: full_speed,
    indices_wrap: |device, setup| queued(device, setup) && full_speed(device, setup),
    a_million_numbered_puts_on_one_queue: full_speed,
    ten_times_the_staging_both_ways_beside_a_stalled_peer: super::stallable,
}

/// Each thread puts its number and then signals.
fn crowd(f: &Fixture, threads: u64, depth: &str) {
    let pair = Pair::between(&f.rank_with(&[("queue_depth", depth)]), &f.rank(), threads * 24);
    let Pair { sender, target, link, source, data, signals, to_data, to_signals } = &pair;
    let receiving = target.start(Level::Block, |p| {
        p.wait(signals.at(0), threads).returns(threads);
        p.verify(data.at(0), data.len, DATA, 0);
    });
    let sending = sender.start_teams(teams(Level::Thread, threads), |thread, p| {
        p.put(to_data.at(thread * 24), source.at(thread * 24), 8);
        p.put_signal(to_data.at(thread * 24 + 8), source.at(thread * 24 + 8), 16, to_signals.at(0));
        p.signal_add(to_signals.at(8 + thread * 8), thread + 1);
    });
    finish([sending, receiving]);
    sender.run(Level::Block, |p| _ = p.flush(link.handle));
    assert_eq!(signals.words(8, threads), Vec::from_iter(1..=threads));
    assert_eq!(signals.word(0), threads);
}

fn more_threads_than_the_queue_holds(f: &Fixture) {
    crowd(f, 1024, "128");
}

fn more_lanes_than_the_queue_holds(f: &Fixture) {
    crowd(f, 96, "4");
}

fn seventy_thousand_adds_on_one_queue(f: &Fixture) {
    let each = f.long_run(1000);
    let Pair { sender, target, link, signals, to_signals, .. } = Pair::new(f, 8);
    let receiving = target.start(Level::Warp, |p| _ = p.wait(signals.at(0), 70 * each).returns(70 * each));
    let sending = sender.start_teams(teams(Level::Thread, 70), |_, p| {
        p.repeat(each, |p| _ = p.signal_add(to_signals.at(0), 1));
        p.flush(link.handle);
    });
    finish([sending, receiving]);
    assert_eq!(signals.word(0), 70 * each);
}

/// Every kind of request crosses the point where an index, or the part of it in a request, starts again.
fn indices_wrap(f: &Fixture) {
    const TEAMS: u64 = 4;
    const TURNS: u64 = 20;
    const BYTES: u64 = 100;
    let target = f.rank_with(&[("peers", "16")]);
    for bits in [16, 24, 32] {
        let sender = f.rank_from(((1u64 << bits) - 128) as u32, &[("queue_depth", "64")]);
        let pair = Pair::between(&sender, &target, TEAMS * TURNS * BYTES);
        let Pair { link, source, data, signals, to_data, to_signals, .. } = &pair;
        let landing = sender.zeros(data.len);
        for (channel, level) in (0..).zip(super::LEVELS) {
            pair.clear();
            landing.fill(super::ZEROS);
            finish([sender.start_teams(teams(level, TEAMS), |team, p| {
                let first = team * TURNS * BYTES;
                let [to, from, back] = [to_data.at(first), source.at(first), landing.at(first)].map(|at| at.by(BYTES));
                p.repeat(TURNS, |p| {
                    p.put_signal(to, from, BYTES, to_signals.at(0)).channel(channel).defer();
                    p.fetch_add(to_signals.at(8 + team * 8), 1).channel(channel).returns(series(0, 1));
                    p.get(back, to, BYTES).channel(channel);
                });
                p.flush(link.handle).channel(channel);
            })]);
            assert_eq!(signals.words(0, 5), [TEAMS * TURNS, TURNS, TURNS, TURNS, TURNS], "{level:?} level, 2^{bits}");
            data.assert_holds(DATA);
            landing.assert_holds(DATA);
        }
    }
}

/// Each put has its own word, and its number in both halves, so one that is lost, misplaced or torn shows.
fn a_million_numbered_puts_on_one_queue(f: &Fixture) {
    const TEAMS: u64 = 64 * 4;
    const BOTH_HALVES: u64 = 1 << 32 | 1;
    let each = f.long_run(4096);
    let Pair { sender, target, data, signals, to_data, to_signals, .. } = Pair::new(f, TEAMS * each * 8);
    let patience = f.patience() * 5;
    f.allow(patience * 2);
    let receiving = target.start(Level::Block, |p| _ = p.wait(signals.at(0), TEAMS).within(patience).returns(TEAMS));
    let mut shape = teams(Level::Warp, TEAMS);
    shape.block[0] = 128;
    let sending = sender.start_teams(shape, |team, p| {
        let numbers = series((team * each + 1) * BOTH_HALVES, BOTH_HALVES);
        p.repeat(each, |p| _ = p.put_value(to_data.at(team * each * 8).by(8), numbers, 8).flags(team as u32 % 2));
        p.signal_add(to_signals.at(0), 1);
    });
    finish([sending, receiving]);
    finish([target.start_teams(teams(Level::Thread, TEAMS), |team, p| {
        let numbers = series((team * each + 1) * BOTH_HALVES, BOTH_HALVES);
        p.repeat(each, |p| _ = p.read(data.at(team * each * 8).by(8)).returns(numbers));
    })]);
}

fn ten_times_the_staging_both_ways_beside_a_stalled_peer(f: &Fixture) {
    const STAGING: u64 = 512 << 10;
    const TEAMS: u64 = 4;
    // Each refill of a peer's quarter of the staging takes a turn on a shared GPU.
    let share = if f.is_time_sliced() { STAGING / 2 } else { 10 * STAGING / TEAMS };
    let ranks = [(); 2].map(|()| f.rank_with(&[("staging", "512 KiB"), ("inbox", "256 KiB"), ("timeout", "60s")]));
    let third = f.rank();
    let pairs = [0, 1].map(|side| Pair::between(&ranks[side], &ranks[1 - side], TEAMS * share));
    let stalled = [0, 1].map(|side| Pair::between(&ranks[side], &third, 2 * STAGING));

    let set_stalled = |on| {
        stalled
            .iter()
            .take(if super::apart(f.device, f.setup) { 1 } else { 2 })
            .for_each(|pair| pair.link.set_stalled(on))
    };
    set_stalled(true);
    let stuck = stalled.each_ref().map(|Pair { sender, link, source, to_data, .. }| {
        sender.start(Level::Block, |p| {
            p.mark(1);
            p.put(to_data.at(0), source.at(0), source.len);
            p.flush(link.handle).within(Duration::from_secs(60));
            p.mark(2);
        })
    });
    stuck.iter().for_each(|launch| launch.await_mark(1));
    finish([0, 1].map(|side| {
        let (out, back) = (&pairs[side], &pairs[1 - side]);
        out.sender.start_teams(teams(Level::Block, TEAMS), |team, p| {
            let start = team * share;
            p.put_signal(out.to_data.at(start), out.source.at(start), share, out.to_signals.at(0)).channel(team as u32);
            p.wait(back.signals.at(0), TEAMS);
            p.verify(back.data.at(start), share, DATA, start);
        })
    }));
    assert_eq!(stuck.each_ref().map(|launch| launch.open(0)), [1, 1], "the third peer was not stalled");
    set_stalled(false);
    finish(stuck);
    stalled.iter().for_each(|pair| pair.data.assert_holds(DATA));
}
