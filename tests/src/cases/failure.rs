//! Every wait ends, a failure is a status that the host can read too, and it spreads no further than its channel.

use std::thread::sleep;
use std::time::Duration;

use peal::Status;
use peal_device::ALL_CHANNELS;
use peal_test_kernels::Level;

use super::{DATA, LEVELS, Pair, always, apart, loopback, stallable};
use crate::fixture::Fixture;
use crate::launch::{finish, teams};
use crate::program::series;
use crate::protocol::Fault;
use crate::rank::Rank;

cases! {
    a_wait_that_times_out_harms_nothing: always,
    a_flush_that_times_out_harms_nothing: stallable,
    a_post_that_times_out_fails_its_channel: stallable,
    aborting_ends_every_wait: always,
    aborting_ends_the_wait_for_a_full_queue: stallable,
    the_fifth_of_ten_puts_is_refused: loopback,
    a_cut_link_loses_its_peer_alone: loopback,
    an_old_poster_cannot_reach_a_new_connection: loopback,
    a_killed_rank_is_noticed_and_replaced: apart,
}

/// A disconnected peer keeps its place while it has imports, and these cases release none.
const ROOMY: (&str, &str) = ("peers", "16");
const BRIEF: Duration = Duration::from_millis(5);

fn a_wait_that_times_out_harms_nothing(f: &Fixture) {
    let pair = Pair::new(f, 5000);
    let Pair { sender, target, source, data, signals, to_data, to_signals, .. } = &pair;
    for level in LEVELS {
        pair.clear();
        let receiving = target.start(level, |p| {
            p.wait(signals.at(0), 1).within(BRIEF).gives(Status::TimedOut);
            p.mark(1);
            p.wait(signals.at(0), 1).returns(1);
            p.verify(data.at(0), data.len, DATA, 0);
        });
        receiving.await_mark(1);
        let sending =
            sender.start(level, |p| _ = p.put_signal(to_data.at(0), source.at(0), data.len, to_signals.at(0)));
        finish([sending, receiving]);
    }
}

fn a_flush_that_times_out_harms_nothing(f: &Fixture) {
    let pair = Pair::new(f, 5000);
    let Pair { sender, link, source, data, to_data, .. } = &pair;
    for level in LEVELS {
        pair.clear();
        link.set_stalled(true);
        sender.run(level, |p| {
            p.put(to_data.at(0), source.at(0), 2000);
            p.flush(link.handle).within(Duration::ZERO).gives(Status::TimedOut);
            p.flush(link.handle).within(BRIEF).gives(Status::TimedOut);
            p.put(to_data.at(2000), source.at(2000), 3000);
        });
        assert_eq!(link.failure(), None);
        link.set_stalled(false);
        sender.run(level, |p| _ = p.flush(link.handle));
        data.assert_holds(DATA);
    }
}

/// Asserts that channel 1 stays failed, that channel 0 and another peer work, and that reconnecting cures it.
fn assert_only_channel_1_failed(pair: Pair, other: &Pair, level: Level, cause: Status, later: Status) {
    let Pair { sender, target, link, source, to_data, to_signals, .. } = &pair;
    sender.run(level, |p| {
        p.put(to_data.at(0), source.at(0), 40).channel(1).gives(later);
        p.put(to_data.at(0), source.at(0), 0).channel(1).gives(later);
        p.put_value(to_data.at(0), 1, 8).channel(1).defer().gives(later);
        p.signal_add(to_signals.at(0), 1).channel(1).gives(later);
        p.fetch_add(to_signals.at(0), 1).channel(1).gives(later);
        p.flush(link.handle).channel(1).gives(later);
        p.flush(link.handle).channel(ALL_CHANNELS).gives(later);
        p.put_value(to_signals.at(8), 7, 8);
        p.flush(link.handle);
    });
    assert_eq!(link.failure(), Some((1, cause)), "at {level:?} level");
    assert_eq!(pair.signals.words(0, 2), [0, 7]);
    other.assert_works(level, 1);
    assert_eq!(other.link.failure(), None);
    link.disconnect();
    let again = Pair::between(sender, target, 64);
    again.assert_works(level, 1);
    assert_eq!(again.link.failure(), None);
    again.link.disconnect();
}

fn a_post_that_times_out_fails_its_channel(f: &Fixture) {
    let (sender, target) = (f.rank_with(&[("queue_depth", "16"), ("timeout", "50ms"), ROOMY]), f.rank_with(&[ROOMY]));
    let other = Pair::between(&sender, &f.rank(), 64);
    for level in LEVELS {
        let pair = Pair::between(&sender, &target, 256);
        pair.link.set_stalled(true);
        sender.run(level, |p| {
            p.repeat(16, |p| _ = p.put_value(pair.to_data.at(0).by(8), 1, 8).channel(1));
            p.put_value(pair.to_data.at(128), 1, 8).channel(1).gives(Status::TimedOut);
        });
        pair.link.set_stalled(false);
        assert_eq!(pair.data.word(128), 0);
        assert_only_channel_1_failed(pair, &other, level, Status::TimedOut, Status::ChannelFailed);
    }
}

fn aborting_ends_every_wait(f: &Fixture) {
    let pair = Pair::new(f, 64);
    let Pair { target, signals, .. } = &pair;
    for level in LEVELS {
        let waiting = target.start_teams(teams(level, 3), |_, p| {
            p.mark(1);
            p.wait(signals.at(0), 1).within(Duration::MAX).gives(Status::Aborted);
            p.wait(signals.at(0), 1).within(Duration::MAX).gives(Status::Aborted);
        });
        waiting.await_mark(1);
        target.set_aborted(true);
        finish([waiting]);
        target.set_aborted(false);
        target.run(level, |p| _ = p.wait(signals.at(0), 1).within(BRIEF).gives(Status::TimedOut));
        pair.assert_works(level, 0);
    }
}

fn aborting_ends_the_wait_for_a_full_queue(f: &Fixture) {
    let (sender, target) = (f.rank_with(&[("queue_depth", "16"), ROOMY]), f.rank_with(&[ROOMY]));
    let other = Pair::between(&sender, &f.rank(), 64);
    for level in LEVELS {
        let pair = Pair::between(&sender, &target, 256);
        pair.link.set_stalled(true);
        let sending = sender.start(level, |p| {
            p.repeat(16, |p| _ = p.put_value(pair.to_data.at(0).by(8), 1, 8).channel(1));
            p.mark(1);
            p.flush(pair.link.handle).channel(1).gives(Status::Aborted);
            p.put_value(pair.to_data.at(128), 1, 8).channel(1).gives(Status::Aborted);
        });
        sending.await_mark(1);
        sender.set_aborted(true);
        finish([sending]);
        sender.set_aborted(false);
        pair.link.set_stalled(false);
        assert_only_channel_1_failed(pair, &other, level, Status::Aborted, Status::ChannelFailed);
    }
}

fn the_fifth_of_ten_puts_is_refused(f: &Fixture) {
    let (sender, target) = (f.rank_with(&[ROOMY]), f.rank_with(&[ROOMY]));
    let other = Pair::between(&sender, &f.rank(), 64);
    for level in LEVELS {
        let pair = Pair::between(&sender, &target, 1000);
        let Pair { link, source, data, to_data, to_signals, .. } = &pair;
        link.inject(Fault::Pause);
        link.inject(Fault::FailRequest(5));
        sender.run(level, |p| {
            p.repeat(10, |p| _ = p.put(to_data.at(0).by(100), source.at(0).by(100), 100).channel(1));
            // It would tell the target that all ten are there.
            p.signal_add(to_signals.at(0), 1).channel(1);
        });
        link.inject(Fault::Resume);
        sender.run(level, |p| _ = p.flush(link.handle).channel(1).gives(Status::RemoteAccess));
        target.eventually("the first four came", || data.read(0, 400) == source.read(0, 400));
        assert_eq!(data.read(400, 100), [0; 100]);
        assert_only_channel_1_failed(pair, &other, level, Status::RemoteAccess, Status::RemoteAccess);
    }
}

fn a_cut_link_loses_its_peer_alone(f: &Fixture) {
    let (sender, target) = (f.rank_with(&[ROOMY]), f.rank_with(&[ROOMY]));
    let other = Pair::between(&sender, &f.rank(), 64);
    for level in LEVELS {
        let Pair { link, source, to_data, .. } = Pair::between(&sender, &target, 1000);
        link.inject(Fault::Pause);
        let sending = sender.start(level, |p| {
            p.put(to_data.at(0), source.at(0), 1000);
            p.mark(1);
            p.flush(link.handle).gives(Status::PeerLost);
            p.put(to_data.at(0), source.at(0), 1000).gives(Status::PeerLost);
        });
        sending.await_mark(1);
        link.inject(Fault::Cut);
        finish([sending]);
        assert_eq!(link.failure(), Some((0, Status::PeerLost)));
        other.assert_works(level, 0);
        link.disconnect();
    }
}

/// The old poster has passed its checks and holds a slot when its peer is disconnected.
fn an_old_poster_cannot_reach_a_new_connection(f: &Fixture) {
    let (sender, target) = (f.rank_with(&[("queue_depth", "16"), ROOMY]), f.rank_with(&[ROOMY]));
    for level in [Level::Thread, Level::Block] {
        let old = Pair::between(&sender, &target, 8);
        let counters = target.zeros(64);
        old.link.inject(Fault::Pause);
        let stuck = sender.start(level, |p| {
            p.repeat(16, |p| _ = p.put_value(old.to_data.at(0), 1, 8));
            p.mark(1);
            let last = p.signal_add(old.to_signals.at(0), 1);
            last.gives(Status::StaleHandle).or(Status::PeerLost).or(Status::ChannelFailed);
        });
        stuck.await_mark(1);
        sleep(BRIEF);
        old.link.disconnect();
        let link = sender.connect(&target);
        let to_counters = link.import(&counters);
        let adding = sender.start(level, |p| {
            p.repeat(100, |p| _ = p.signal_add(to_counters.at(0), 1));
            p.flush(link.handle);
        });
        finish([stuck, adding]);
        assert_eq!((counters.word(0), old.signals.word(0)), (100, 0), "at {level:?} level");
        link.disconnect();
    }
}

fn exchange(f: &Fixture, one: &Rank, another: &Rank) {
    let pairs = [Pair::between(one, another, 1000), Pair::between(another, one, 1000)];
    let rounds = f.round_trips(100);
    finish([0, 1].map(|side| {
        let (out, back) = (&pairs[side], &pairs[1 - side]);
        out.sender.start(Level::Warp, |p| {
            p.repeat(rounds, |p| {
                p.put_signal(out.to_data.at(0).by(10), out.source.at(0).by(10), 10, out.to_signals.at(0));
                p.wait(back.signals.at(0), series(1, 1));
                p.verify(back.data.at(0).by(10), 10, DATA, series(0, 10));
            });
        })
    }));
}

fn a_killed_rank_is_noticed_and_replaced(f: &Fixture) {
    // The kernel may take a dying process's regions from its NIC before its queue pairs.
    let also = if f.setup.queued == peal::Path::Verbs { Status::RemoteAccess } else { Status::PeerLost };
    let (survivors, victim) = ([f.rank_with(&[ROOMY]), f.rank_with(&[ROOMY])], f.rank());
    let pairs = survivors.each_ref().map(|rank| Pair::between(rank, &victim, 4096));
    // The victim dies with an import of its own, which must not keep the region busy.
    let held = Pair::between(&victim, &survivors[0], 8);
    let sending = pairs.each_ref().map(|Pair { sender, link, source, to_data, to_signals, .. }| {
        sender.start(Level::Warp, |p| {
            p.put_signal(to_data.at(0), source.at(0), 4096, to_signals.at(0));
            p.flush(link.handle);
            p.mark(1);
            p.repeat(2000, |p| {
                p.put_signal(to_data.at(0), source.at(0), 4096, to_signals.at(0)).or(Status::PeerLost).or(also);
            });
            p.halt_at(2);
            p.put(to_data.at(0), source.at(0), 4096).gives(Status::PeerLost).or(also);
            p.flush(link.handle).gives(Status::PeerLost).or(also);
        })
    });
    sending.iter().for_each(|launch| launch.await_mark(1));
    victim.site.kill();
    for Pair { sender, link, .. } in &pairs {
        sender.eventually("a survivor learned of it", || link.failure().is_some());
        let (_, status) = link.failure().unwrap();
        assert!([Status::PeerLost, also].contains(&status), "{status:?}");
    }
    sending.iter().for_each(|launch| _ = launch.open(2));
    finish(sending);
    survivors[0].eventually("the dead rank's import was forgotten", || held.data.deregister().is_ok());
    pairs.iter().for_each(|pair| pair.link.disconnect());
    exchange(f, &survivors[0], &survivors[1]);
    exchange(f, &survivors[0], &f.rank());
}
