//! Posting, progress, flushing and waiting never allocate, in any thread at either end.

use std::time::Duration;

use peal_test_kernels::Level;

use super::{DATA, Pair, full_speed};
use crate::fixture::Fixture;
use crate::launch::{finish, teams};
use crate::program::series;
use crate::protocol::{Command, Memory};

cases! {
    none_over_a_million_operations: full_speed,
    none_for_the_lists_and_requests_of_the_host: |device, _| device == crate::Device::Cpu,
}

fn none_over_a_million_operations(f: &Fixture) {
    /// The posts of one turn, besides its fetch-add and its flush.
    const BATCH: u64 = 500;
    // A host call on a GPU context takes far longer than a kernel's.
    let host_turns = if f.device == crate::Device::Gpu { 5 } else { 100 };
    let launches =
        [(Level::Thread, 2, 325), (Level::Warp, 4, 175), (Level::Block, 4, 175), (Level::Host, 1, host_turns)];
    let launches = launches.map(|(level, teams, turns)| (level, teams, f.long_run(turns)));
    let team_turns: u64 = launches.iter().map(|(_, teams, turns)| teams * turns).sum();
    assert!(team_turns * BATCH > f.long_run(1_000_000));

    // Heartbeats then fall within the run, except on Soft-RoCE, where the fixture's timeout holds.
    let [sender, target] = [(); 2].map(|()| f.rank_with(&[("peer_timeout", "4s")]));
    let Pair { link, source, data, signals, to_data, to_signals, .. } = Pair::between(&sender, &target, 16 << 10);
    let (readable, landing) = (target.pattern(1 << 10, DATA), sender.zeros(16 << 10));
    let to_readable = link.import(&readable);
    let patience = f.patience() * 5;
    f.allow(patience * 2);
    let receiving = [Level::Block, Level::Host].map(|level| {
        target.start(level, |p| {
            p.halt_at(1);
            p.wait(signals.at(0), team_turns * BATCH / 5 * 2).within(patience);
            p.halt_at(2);
        })
    });
    let sending = launches.map(|(level, count, turns)| {
        sender.start_teams(teams(level, count), |team, p| {
            let mine = level as u64 * 4 + team;
            let (start, channel) = (mine << 10, mine as u32 % 8);
            p.halt_at(1);
            p.repeat(turns, |p| {
                for _ in 0..BATCH / 5 {
                    p.put(to_data.at(start), source.at(start), 200).channel(channel).defer();
                    p.put_signal(to_data.at(start + 200), source.at(start + 200), 16, to_signals.at(0))
                        .channel(channel);
                    p.get(landing.at(start), to_readable.at(0), 64).channel(channel).defer();
                    p.put_value(to_data.at(start + 512), mine, 8).channel(channel);
                    p.signal_add(to_signals.at(0), 1).channel(channel);
                }
                p.fetch_add(to_signals.at(8 + mine * 8), 1).channel(channel).returns(series(0, 1));
                p.flush(link.handle).channel(channel);
            });
            p.arrive();
            p.await_arrivals(count).within(patience);
            p.halt_at(2);
        })
    });
    let all: Vec<_> = receiving.into_iter().chain(sending).collect();
    let counts = || [&sender, &target].map(|rank| rank.site.call::<u64>(Command::CountAllocations));

    all.iter().for_each(|launch| launch.await_mark(1));
    // Lets the threads that were just started reach their gates, and the last import's messages be dealt with.
    std::thread::sleep(Duration::from_millis(100));
    let before = counts();
    all.iter().for_each(|launch| _ = launch.open(1));
    all.iter().for_each(|launch| launch.await_mark_within(2, patience));
    let after = counts();
    all.iter().for_each(|launch| _ = launch.open(2));
    finish(all);

    assert!(before.iter().all(|&count| count > 0), "nothing counts allocations in this program");
    assert_eq!(after, before, "allocations so far at the sender and the target");
    assert_eq!(signals.word(0), team_turns * BATCH / 5 * 2);
    assert_eq!(data.read(0, 216), source.read(0, 216));
    assert_eq!(landing.read(0, 64), readable.read(0, 64));
}

/// More turns than the context has requests. The plain and prepared lists are longer than the queue.
fn none_for_the_lists_and_requests_of_the_host(f: &Fixture) {
    const TURNS: u64 = 200;
    let pair = Pair::between(&f.rank_with(&[("requests", "4"), ("queue_depth", "16")]), &f.rank(), 4096);
    let Pair { sender, target, link, source, signals, to_data, to_signals, .. } = &pair;
    let (landing, turns) = (sender.zeros(4096), f.long_run(TURNS));
    let puts = sender.store_list(Memory::AllocatedHost, &[(to_data.at(100), source.at(0), 50); 40]);
    let gets = sender.store_list(Memory::AllocatedHost, &[(landing.at(0), to_data.at(300), 50); 40]);
    sender.prepare(|p| {
        p.put_list(puts.at(0), 40).peer(link.handle);
        p.get_list(gets.at(0), 40).peer(link.handle);
    });
    let receiving = target.start(Level::Host, |p| {
        p.repeat(3 * (turns + 1), |p| _ = p.take_notification(signals.at(0)).returns(5));
        p.halt_at(1);
    });
    let put = |p: &mut crate::program::Program| {
        p.put_strided(to_data.at(0).by(200), source.at(0).by(100), 100, 20).signal(to_signals.at(0));
        for is_prepared in [false, true] {
            p.get_list(gets.at(0), 40).peer(link.handle).prepared(is_prepared);
            p.put_list(puts.at(0), 40).peer(link.handle).prepared(is_prepared).value(5).within(f.patience());
        }
        p.notify(link.handle, 5);
        p.flush(link.handle);
    };
    let sending = sender.start(Level::Host, |p| {
        // The first makes the worker's callback.
        put(p);
        p.halt_at(1);
        p.repeat(turns, put);
        p.halt_at(2);
    });
    let count = || [sender, target].map(|rank| rank.site.call::<u64>(Command::CountAllocations));
    sending.await_mark(1);
    std::thread::sleep(Duration::from_millis(100));
    let before = count();
    sending.open(1);
    sending.await_mark(2);
    receiving.await_mark(1);
    let after = count();
    _ = (sending.open(2), receiving.open(1));
    finish([sending, receiving]);
    assert!(before[0] > 0 && after == before, "{before:?} allocations, and then {after:?}");
    assert_eq!(signals.word(0), turns + 1);
}
