//! What is posted promptly goes out with no further call, and a waiter gets its data whatever else the process does.

use std::thread::sleep;
use std::time::Duration;

use peal_test_kernels::Level;

use super::{DATA, LEVELS, Pair, always, mapped, proxied, queued, stallable};
use crate::fixture::{Device, Fixture};
use crate::launch::{finish, teams};
use crate::program::{Program, series};
use crate::protocol::Obstacle;
use crate::rank::Import;

cases! {
    a_prompt_put_arrives_with_no_kernel_at_either_end: always,
    a_post_goes_out_after_its_kernel_has_ended: stallable,
    any_prompt_operation_pushes_out_deferred_ones: queued,
    a_mapped_operation_pushes_out_deferred_ones: mapped,
    deferred_puts_alone_may_overfill_the_queue: always,
    a_full_queue_loses_nothing: proxied,
    a_suspended_job_goes_on: |device, setup| stallable(device, setup) && super::apart(device, setup),
    a_loop_of_reads_gets_its_data_during_a_free: |device, _| device == Device::Gpu,
    a_waiter_gets_its_data_during_a_free: |device, _| device == Device::Gpu,
    a_waiter_gets_its_data_during_a_first_launch: |device, _| device == Device::Gpu,
}

fn a_prompt_put_arrives_with_no_kernel_at_either_end(f: &Fixture) {
    let pair = Pair::new(f, 100_000);
    let Pair { sender, target, source, data, signals, to_data, to_signals, .. } = &pair;
    for level in LEVELS {
        pair.clear();
        // Long enough for the proxies to fall asleep.
        sleep(Duration::from_millis(10));
        sender.run(level, |p| _ = p.put_signal(to_data.at(0), source.at(0), data.len, to_signals.at(0)));
        target.eventually(&format!("a signal from {level:?} level came"), || signals.word(0) == 1);
        data.assert_holds(DATA);
    }
}

fn a_post_goes_out_after_its_kernel_has_ended(f: &Fixture) {
    let pair = Pair::new(f, 20_000);
    let Pair { sender, target, link, source, data, signals, to_data, to_signals } = &pair;
    for level in LEVELS {
        pair.clear();
        link.set_stalled(true);
        sender.run(level, |p| _ = p.put_signal(to_data.at(0), source.at(0), data.len, to_signals.at(0)));
        link.set_stalled(false);
        target.eventually(&format!("a signal from {level:?} level came"), || signals.word(0) == 1);
        data.assert_holds(DATA);
    }
}

/// Defers a value to `to_data`, and follows it with each kind of operation on the pair's signals.
fn push_out(pair: &Pair, to_data: Import) {
    let Pair { sender, target, source, data, to_signals: other, .. } = pair;
    type Pusher<'a> = &'a dyn Fn(&mut Program);
    let pushers: [(&str, Pusher); 8] = [
        ("put", &|p| _ = p.put(other.at(0), source.at(0), 64)),
        ("empty put", &|p| _ = p.put(other.at(0), source.at(0), 0)),
        ("get", &|p| _ = p.get(source.at(64), other.at(64), 64)),
        ("empty get", &|p| _ = p.get(source.at(64), other.at(64), 0)),
        ("value", &|p| _ = p.put_value(other.at(128), 1, 4)),
        ("signal", &|p| _ = p.signal_add(other.at(136), 1)),
        ("put with signal", &|p| _ = p.put_signal(other.at(0), source.at(0), 0, other.at(136))),
        ("fetch-add", &|p| _ = p.fetch_add(other.at(136), 1)),
    ];
    let ways = LEVELS.into_iter().flat_map(|level| pushers.map(|pusher| (level, pusher)));
    for (value, (level, (name, push))) in (1..).zip(ways) {
        sender.run(level, |p| {
            p.put_value(to_data.at(0), value, 8).defer();
            push(p);
        });
        target.eventually(&format!("a {name} at {level:?} level pushed it out"), || data.word(0) == value);
    }
}

fn any_prompt_operation_pushes_out_deferred_ones(f: &Fixture) {
    let pair = Pair::new(f, 128);
    push_out(&pair, pair.to_data);
}

fn a_mapped_operation_pushes_out_deferred_ones(f: &Fixture) {
    let pair = Pair::new(f, 128);
    pair.link.release(pair.to_data);
    push_out(&pair, pair.link.import_queued(&pair.data));
}

fn deferred_puts_alone_may_overfill_the_queue(f: &Fixture) {
    let (posters, each) = (4, f.round_trips(50) * 4);
    let pair = Pair::between(&f.rank_with(&[("queue_depth", "16")]), &f.rank(), posters * each * 8);
    let Pair { sender, link, source, data, to_data, .. } = &pair;
    for level in LEVELS {
        pair.clear();
        finish([sender.start_teams(teams(level, posters), |team, p| {
            let first = team * each * 8;
            p.repeat(each, |p| _ = p.put(to_data.at(first).by(8), source.at(first).by(8), 8).defer());
        })]);
        sender.run(level, |p| _ = p.flush(link.handle));
        data.assert_holds(DATA);
    }
}

fn a_full_queue_loses_nothing(f: &Fixture) {
    const BYTES: u64 = 100;
    let puts = if f.is_time_sliced() { 100 } else { f.long_run(1000).max(100) };
    let pair = Pair::between(&f.rank_with(&[("queue_depth", "64")]), &f.rank(), puts * BYTES);
    let Pair { sender, target, link, source, data, signals, to_data, to_signals } = &pair;
    for level in LEVELS {
        pair.clear();
        link.set_stalled(true);
        let sending = sender.start(level, |p| {
            p.mark(1);
            p.repeat(puts, |p| {
                _ = p.put_signal(to_data.at(0).by(BYTES), source.at(0).by(BYTES), BYTES, to_signals.at(0))
            });
            p.mark(2);
            p.flush(link.handle);
        });
        sending.await_mark(1);
        sleep(Duration::from_millis(20));
        assert_eq!(sending.open(0), 1, "the queue never filled at {level:?} level");
        link.set_stalled(false);
        let receiving = target.start(Level::Warp, |p| {
            p.repeat(puts, |p| {
                p.wait(signals.at(0), series(1, 1));
                p.verify(data.at(0).by(BYTES), BYTES, DATA, series(0, BYTES));
            });
        });
        finish([sending, receiving]);
        assert_eq!(signals.word(0), puts);
    }
}

/// While a thread of the target's process is stuck in the driver, so are the driver's copies and launches.
fn wait_during(f: &Fixture, obstacle: Obstacle) {
    let Pair { sender, target, link, source, data, signals, to_data, to_signals } = Pair::new(f, 300_000);
    let receiving = target.start(Level::Block, |p| {
        p.mark(1);
        p.wait(signals.at(0), 1);
        p.verify(data.at(0), data.len, DATA, 0);
        p.halt_at(2);
    });
    let sending = sender.start(Level::Block, |p| {
        p.halt_at(1);
        p.put_signal(to_data.at(0), source.at(0), data.len, to_signals.at(0));
        p.flush(link.handle);
        p.mark(2);
    });
    receiving.await_mark(1);
    sending.await_mark(1);
    target.obstruct(obstacle);
    sleep(Duration::from_millis(100));
    sending.open(1);
    receiving.await_mark(2);
    sending.await_mark(2);
    let was_obstructed = target.is_obstructed();
    receiving.open(2);
    finish([sending, receiving]);
    assert!(was_obstructed, "the data came, but {obstacle:?} did not block, so the case shows nothing");
}

fn a_waiter_gets_its_data_during_a_free(f: &Fixture) {
    wait_during(f, Obstacle::Free);
}

fn a_waiter_gets_its_data_during_a_first_launch(f: &Fixture) {
    wait_during(f, Obstacle::FirstLaunch);
}

/// The sender is in a post's wait when both processes are stopped, for longer than its timeout.
fn a_suspended_job_goes_on(f: &Fixture) {
    let sender = f.rank_with(&[("queue_depth", "16"), ("timeout", "1500ms")]);
    let Pair { link, signals, to_signals, .. } = Pair::between(&sender, &f.rank(), 8);
    link.set_stalled(true);
    let sending = sender.start(Level::Warp, |p| {
        p.repeat(16, |p| _ = p.signal_add(to_signals.at(0), 1));
        p.mark(1);
        p.repeat(100, |p| _ = p.signal_add(to_signals.at(0), 1));
        p.flush(link.handle);
    });
    sending.await_mark(1);
    sender.site.set_stopped(true);
    sleep(Duration::from_millis(2200));
    sender.site.set_stopped(false);
    // The sender runs alone for a moment, as it may when a scheduler resumes a job.
    sleep(Duration::from_millis(20));
    link.set_stalled(false);
    finish([sending]);
    assert_eq!((signals.word(0), link.failure()), (116, None));
}

/// The free keeps the delivery kernel from starting, and no thread is in one of peal's waits.
fn a_loop_of_reads_gets_its_data_during_a_free(f: &Fixture) {
    let pair = Pair::new(f, 100_000);
    let Pair { sender, target, source, data, signals, to_data, to_signals, .. } = &pair;
    let receiving = target.start_teams(teams(Level::Thread, 64), |_, p| {
        p.mark(1);
        p.poll(signals.at(0), 1);
        p.verify(data.at(data.len - 100), 100, DATA, data.len - 100);
    });
    // It does not flush, since a flush may apply the peer's inbox itself.
    let sending = sender.start(Level::Warp, |p| {
        p.halt_at(1);
        p.put_signal(to_data.at(0), source.at(0), data.len, to_signals.at(0));
    });
    [&receiving, &sending].iter().for_each(|launch| launch.await_mark(1));
    target.obstruct(Obstacle::Free);
    let was_obstructed = target.is_obstructed();
    sending.open(1);
    finish([receiving, sending]);
    assert!(was_obstructed, "the free did not block, so the case shows nothing");
    data.assert_holds(DATA);
}
