//! A signal is seen only after what came before it on its channel. Every byte is checked in the kernel that waited.

use std::thread::sleep;
use std::time::Duration;

use peal_test_kernels::Level;

use super::{DATA, LEVELS, Pair, ZEROS, always, full_speed, mapped};
use crate::fixture::{Device, Fixture};
use crate::launch::{finish, teams};
use crate::program::series;
use crate::protocol::{Fault, Memory};
use crate::rank::Import;

cases! {
    a_buffer_is_handed_back_and_forth: always,
    a_signal_follows_the_puts_of_other_teams: always,
    a_signal_follows_the_gets_of_other_teams: always,
    a_signal_follows_data_in_the_other_kind_of_memory: |device, setup| device == Device::Gpu && full_speed(device, setup),
    a_mapped_signal_follows_queued_data: mapped,
    a_queued_signal_follows_mapped_data: mapped,
    a_mapped_signal_waits_while_queued_data_is_held_up:
        |device, setup| mapped(device, setup) && setup.has_messages(),
}

const BYTES: u64 = 7408;

fn a_buffer_is_handed_back_and_forth(f: &Fixture) {
    hand_over(f, &Pair::new(f, BYTES));
}

/// Host memory and a GPU's are reached by different ways.
fn a_signal_follows_data_in_the_other_kind_of_memory(f: &Fixture) {
    let ranks = [f.rank(), f.rank()];
    for is_data_in_host in [false, true] {
        let mut pair = Pair::between(&ranks[0], &ranks[1], BYTES);
        let in_host = pair.target.zeros_in(Memory::AllocatedHost, BYTES);
        let import = pair.link.import(&in_host);
        if is_data_in_host {
            (pair.data, pair.to_data) = (in_host, import);
        } else {
            (pair.signals, pair.to_signals) = (in_host, import);
        }
        hand_over(f, &pair);
    }
}

/// The receiver has read the same addresses in the turn before, so a wait that acquires nothing leaves it old bytes.
fn hand_over(f: &Fixture, forth: &Pair) {
    let back = Pair::between(&forth.target, &forth.sender, 8);
    let turns = f.round_trips(100);
    for level in LEVELS {
        forth.clear();
        back.clear();
        let receiving = forth.target.start(level, |p| {
            p.repeat(turns, |p| {
                p.wait(forth.signals.at(0), series(1, 1)).returns(series(1, 1));
                p.verify(forth.data.at(0), BYTES, series(10, 1), 0);
                p.signal_add(back.to_signals.at(0), 1);
            });
        });
        let sending = forth.sender.start(level, |p| {
            p.repeat(turns, |p| {
                p.fill(forth.source.at(0), BYTES, series(10, 1), 0);
                p.put_signal_set(forth.to_data.at(0), forth.source.at(0), BYTES, forth.to_signals.at(0), series(1, 1));
                p.wait(back.signals.at(0), series(1, 1));
            });
        });
        finish([sending, receiving]);
    }
}

/// Six teams put, three times in four deferred, and a seventh signals: each in a block of its own.
fn gather(f: &Fixture, forth: &Pair, to_data: Import, to_signals: Import) {
    const PUTTERS: u64 = 6;
    let back = Pair::between(&forth.target, &forth.sender, 8);
    let turns = f.round_trips(20);
    for level in LEVELS {
        forth.clear();
        back.clear();
        let receiving = forth.target.start(Level::Block, |p| {
            p.repeat(turns, |p| {
                p.wait(forth.signals.at(0), series(1, 1)).returns(series(1, 1));
                p.verify(forth.data.at(0), PUTTERS * BYTES, series(10, 1), 0);
                p.signal_add(back.to_signals.at(0), 1);
            });
        });
        let mut shape = teams(level, PUTTERS + 1);
        shape.block[0] = [1, 32, 128, 1][level as usize];
        let sending = forth.sender.start_teams(shape, |team, p| {
            p.repeat(turns, |p| {
                let offset = team * BYTES;
                if team < PUTTERS {
                    p.fill(forth.source.at(offset), BYTES, series(10, 1), offset);
                    p.put(to_data.at(offset), forth.source.at(offset), BYTES).channel(5).flags((team % 4 != 0).into());
                    p.arrive();
                } else {
                    p.await_arrivals(series(PUTTERS, PUTTERS));
                    p.signal_add(to_signals.at(0), 1).channel(5);
                }
                p.wait(back.signals.at(0), series(1, 1));
            });
        });
        finish([sending, receiving]);
    }
}

fn a_signal_follows_the_puts_of_other_teams(f: &Fixture) {
    let pair = Pair::new(f, 6 * BYTES);
    gather(f, &pair, pair.to_data, pair.to_signals);
}

fn a_mapped_signal_follows_queued_data(f: &Fixture) {
    let pair = Pair::new(f, 6 * BYTES);
    if f.setup.has_messages() {
        pair.link.inject(Fault::Delay(Duration::from_micros(200)));
    }
    pair.link.release(pair.to_data);
    gather(f, &pair, pair.link.import_queued(&pair.data), pair.to_signals);
}

fn a_queued_signal_follows_mapped_data(f: &Fixture) {
    let pair = Pair::new(f, 6 * BYTES);
    pair.link.release(pair.to_signals);
    gather(f, &pair, pair.to_data, pair.link.import_queued(&pair.signals));
}

/// The target overwrites what was asked for as soon as it sees the signal.
fn a_signal_follows_the_gets_of_other_teams(f: &Fixture) {
    const GETTERS: u64 = 4;
    let forth = Pair::new(f, GETTERS * BYTES);
    let back = Pair::between(&forth.target, &forth.sender, 8);
    let turns = f.round_trips(20);
    for level in LEVELS {
        forth.clear();
        back.clear();
        let serving = forth.target.start(Level::Block, |p| {
            p.repeat(turns, |p| {
                p.fill(forth.data.at(0), GETTERS * BYTES, series(10, 1), 0);
                p.signal_add(back.to_signals.at(0), 1);
                p.wait(forth.signals.at(0), series(1, 1));
            });
        });
        let getting = forth.sender.start_teams(teams(level, GETTERS + 1), |team, p| {
            p.repeat(turns, |p| {
                let offset = team * BYTES;
                if team < GETTERS {
                    p.wait(back.signals.at(0), series(1, 1));
                    p.await_arrivals(series(0, GETTERS + 1));
                    p.get(forth.source.at(offset), forth.to_data.at(offset), BYTES).defer();
                } else {
                    p.await_arrivals(series(GETTERS, GETTERS + 1));
                    p.signal_add(forth.to_signals.at(0), 1);
                    p.flush(forth.link.handle);
                    p.verify(forth.source.at(0), GETTERS * BYTES, series(10, 1), 0);
                }
                p.arrive();
            });
        });
        finish([getting, serving]);
    }
}

fn a_mapped_signal_waits_while_queued_data_is_held_up(f: &Fixture) {
    let pair = Pair::new(f, BYTES);
    let Pair { sender, target, link, source, data, signals, to_signals, .. } = &pair;
    link.release(pair.to_data);
    let to_data = link.import_queued(data);
    let seen = sender.zeros(8);
    for (together, level) in [false, true].into_iter().flat_map(|together| LEVELS.map(|level| (together, level))) {
        pair.clear();
        link.set_stalled(true);
        let sending = sender.start(level, |p| {
            p.mark(1);
            if together {
                p.put_signal(to_data.at(0), source.at(0), BYTES, to_signals.at(0));
            } else {
                p.put(to_data.at(0), source.at(0), BYTES).defer();
                p.signal_add(to_signals.at(0), 1);
            }
        });
        sending.await_mark(1);
        sleep(Duration::from_millis(10));
        // Another channel is not held up, and sees the signal as it is in the target's memory.
        let early = sender.start(Level::Thread, |p| {
            p.get(seen.at(0), to_signals.at(0), 8).channel(1);
            p.flush(link.handle).channel(1);
            p.verify(seen.at(0), 8, ZEROS, 0);
        });
        let early = early.join();
        link.set_stalled(false);
        let receiving = target.start(Level::Block, |p| {
            p.wait(signals.at(0), 1).returns(1);
            p.verify(data.at(0), BYTES, DATA, 0);
        });
        finish([sending, receiving]);
        early.unwrap_or_else(|fault| panic!("the signal came first at {level:?} level: {fault}"));
    }
}
