//! Every wait ends, a failure is a status that the host can read too, and it spreads no further than its channel.

use std::thread::sleep;
use std::time::Duration;

use peal::Status;
use peal_device::ALL_CHANNELS;
use peal_test_kernels::Level;

use super::{BRIEF, DATA, LEVELS, Pair, ROOMY, always, applications_memory, loopback, queued, stallable, takes_faults};
use crate::fixture::{Device, Fixture};
use crate::launch::{finish, teams};
use crate::protocol::{Fault, Obstacle};

cases! {
    a_wait_that_times_out_harms_nothing: always,
    a_flush_that_times_out_harms_nothing: stallable,
    a_post_that_times_out_fails_its_channel: stallable,
    aborting_ends_every_wait: always,
    aborting_ends_the_wait_for_a_full_queue: stallable,
    the_fifth_of_ten_puts_is_refused: takes_faults,
    a_cut_link_loses_its_peer_alone: takes_faults,
    an_old_poster_cannot_reach_a_new_connection: takes_faults,
    the_fifth_of_ten_puts_finds_its_region_gone: queued,
    aborting_ends_the_waits_for_an_answer_and_for_staging: stallable,
    aborting_ends_a_wait_during_a_free: |device, setup| device == Device::Gpu && loopback(device, setup),
}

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
        p.get(source.at(0), to_data.at(0), 8).channel(1).gives(later);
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
    // The disconnect waits as long for the stalled peer as the poster does, so either may give up first.
    let (sender, target) = (f.rank_with(&[("queue_depth", "16"), ("timeout", "1s"), ROOMY]), f.rank_with(&[ROOMY]));
    for level in [Level::Thread, Level::Block] {
        let old = Pair::between(&sender, &target, 8);
        let counters = target.zeros(64);
        old.link.inject(Fault::Pause);
        let stuck = sender.start(level, |p| {
            p.repeat(16, |p| _ = p.put_value(old.to_data.at(0), 1, 8));
            p.mark(1);
            let last = p.signal_add(old.to_signals.at(0), 1);
            last.gives(Status::StaleHandle).or(Status::PeerLost).or(Status::ChannelFailed).or(Status::TimedOut);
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

/// The way to have any target refuse: the fifth put is still deferred when its region's owner cuts it off.
fn the_fifth_of_ten_puts_finds_its_region_gone(f: &Fixture) {
    let (sender, target) = (f.rank_with(&[ROOMY]), f.rank_with(&[ROOMY]));
    let other = Pair::between(&sender, &f.rank(), 64);
    for level in [Level::Warp, Level::Host] {
        let pair = Pair::between(&sender, &target, 80);
        let Pair { link, data, to_data, to_signals, .. } = &pair;
        let doomed = target.zeros_in(applications_memory(f), 80);
        let to_doomed = link.import(&doomed);
        sender.run(level, |p| {
            for nth in 0..10 {
                p.put_value(if nth == 4 { &to_doomed } else { to_data }.at(nth * 8), nth + 1, 8).channel(1).defer();
            }
            p.signal_set(to_signals.at(0), 1).channel(1).defer();
        });
        assert_eq!(doomed.destroy(), Ok(()));
        sender.run(level, |p| _ = p.flush(link.handle).channel(1).gives(Status::RemoteAccess).or(f.buried_refusal()));
        let (_, cause) = link.failure().unwrap();
        assert!([Status::RemoteAccess, f.buried_refusal()].contains(&cause), "{cause:?}");
        if level == Level::Host {
            let message = link.flush(ALL_CHANNELS).unwrap_err().message;
            // A NIC may overwrite its one completion entry between the host's reading of it and the poster's.
            let may_be_buried = f.buried_refusal() != Status::RemoteAccess;
            let gives_cause = message.contains("refused") || may_be_buried && message.contains("overwritten");
            assert!(message.contains("channel 1 to peer") && gives_cause, "{message}");
        }
        target.eventually("the first four came", || data.words(0, 4) == [1, 2, 3, 4]);
        assert_only_channel_1_failed(pair, &other, level, cause, cause);
    }
}

/// Each team waits on a channel of its own: for an answer, or for staging.
fn aborting_ends_the_waits_for_an_answer_and_for_staging(f: &Fixture) {
    let sender = f.rank_with(&[("staging", "512 KiB")]);
    // Staging is free once a socket has taken its bytes, and those of a stopped peer still take several MiB.
    let bytes = if sender.on_gpu { 64 << 20 } else { 8 };
    let Pair { link, source, to_data, to_signals, .. } = Pair::between(&sender, &f.rank(), bytes);
    link.set_stalled(true);
    let waiting = sender.start_teams(teams(Level::Warp, 3), |team, p| {
        p.mark(1);
        let line = match team {
            0 => p.fetch_add(to_signals.at(0), 1),
            1 => p.compare_swap(to_signals.at(8), 0, 1),
            // A CPU's puts are not staged.
            _ if sender.on_gpu => p.put(to_data.at(0), source.at(0), source.len),
            _ => return,
        };
        line.channel(team as u32).gives(Status::Aborted);
    });
    waiting.await_mark(1);
    sleep(BRIEF);
    sender.set_aborted(true);
    finish([waiting]);
    sender.set_aborted(false);
    link.set_stalled(false);
    assert_eq!(link.failure(), Some((0, Status::Aborted)));
}

/// The usual hang: a thread is stuck in `cudaFree` behind the kernel, and so is every driver copy.
fn aborting_ends_a_wait_during_a_free(f: &Fixture) {
    let pair = Pair::new(f, 64);
    let Pair { target, signals, .. } = &pair;
    let waiting = target.start_teams(teams(Level::Warp, 16), |_, p| {
        p.mark(1);
        p.wait(signals.at(0), 1).gives(Status::Aborted);
    });
    waiting.await_mark(1);
    target.obstruct(Obstacle::Free);
    let was_obstructed = target.is_obstructed();
    target.set_aborted(true);
    finish([waiting]);
    target.set_aborted(false);
    assert!(was_obstructed, "the free did not block, so the case shows nothing");
    pair.assert_works(Level::Warp, 0);
}
