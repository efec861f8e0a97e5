//! Each operation does what it says at each level, and a flush completes it.

use std::time::Duration;

use peal::{Path, Status};
use peal_device::{ALL_CHANNELS, Compare};
use peal_test_kernels::{Level, pattern};

use super::{DATA, GUARD, KERNEL_LEVELS, LEVELS, Pair, ZEROS, always, stallable};
use crate::fixture::Fixture;
use crate::launch::{finish, teams};
use crate::program::series;

cases! {
    put_is_visible_after_a_flush: always,
    get_is_readable_after_a_flush: always,
    put_value_writes_just_its_bytes: always,
    signals_are_set_and_added: always,
    atomics_return_the_old_value: always,
    waits_compare_as_named: always,
    a_peer_pointer_needs_a_mapping: always,
    a_rank_can_be_its_own_peer: |device, setup| !super::apart(device, setup),
    a_source_may_be_reused_after_a_flush: always,
    a_flush_of_all_channels_waits_for_each: stallable,
    puts_of_any_length_and_alignment: always,
    gets_of_any_length_and_alignment: always,
}

fn put_is_visible_after_a_flush(f: &Fixture) {
    let Pair { sender, link, source, data, to_data, .. } = Pair::new(f, 50_000);
    let mut wanted = vec![0; 50_000];
    wanted[5..40_005].copy_from_slice(&source.read(16, 40_000));
    for level in LEVELS {
        data.fill(ZEROS);
        let launch = sender.start(level, |p| {
            p.put(to_data.at(5), source.at(16), 40_000).channel(3).defer();
            p.flush(link.handle).channel(3);
            // The end of the kernel must not be what makes it visible.
            p.halt_at(1);
        });
        launch.await_mark(1);
        let found = data.read(0, 50_000);
        launch.open(1);
        finish([launch]);
        assert_eq!(found.iter().zip(&wanted).position(|(a, b)| a != b), None, "first wrong byte at {level:?} level");
    }
}

fn get_is_readable_after_a_flush(f: &Fixture) {
    let Pair { sender, link, source: landing, data, to_data, .. } = Pair::new(f, 50_000);
    for (seed, level) in (10..).zip(LEVELS) {
        data.fill(seed);
        landing.fill(GUARD);
        sender.run(level, |p| {
            // Brings the old bytes into the cache.
            p.verify(landing.at(0), 50_000, GUARD, 0);
            p.get(landing.at(7), to_data.at(32), 40_000).channel(2).defer();
            p.flush(link.handle).channel(2);
            p.verify(landing.at(0), 7, GUARD, 0);
            p.verify(landing.at(7), 40_000, seed, 32);
            p.verify(landing.at(40_007), 9_993, GUARD, 40_007);
        });
    }
}

fn put_value_writes_just_its_bytes(f: &Fixture) {
    let Pair { sender, link, data, to_data, .. } = Pair::new(f, 64 * 24);
    let writes = || (0..64).map(|nth| (nth * 24 + nth % 8, nth / 8 + 1));
    for level in LEVELS {
        data.fill(GUARD);
        let mut wanted = data.read(0, data.len);
        sender.run(level, |p| {
            writes().for_each(|(offset, bytes)| _ = p.put_value(to_data.at(offset), 0x8877_6655_4433_2211, bytes));
            p.flush(link.handle);
        });
        for (offset, bytes) in writes() {
            (0..bytes).for_each(|nth| wanted[(offset + nth) as usize] = 0x11 * (nth as u8 + 1));
        }
        assert_eq!(data.read(0, data.len), wanted, "at {level:?} level");
    }
}

fn signals_are_set_and_added(f: &Fixture) {
    let pair = Pair::new(f, 300);
    let Pair { sender, target, link, source, data, signals, to_data, to_signals } = &pair;
    for level in LEVELS {
        pair.clear();
        sender.run(level, |p| {
            p.signal_set(to_signals.at(0), 1 << 40);
            p.signal_add(to_signals.at(0), 3 << 32 | 7);
            p.signal_add(to_signals.at(8), 9);
            p.signal_set(to_signals.at(8), 4);
            p.signal_set(to_signals.at(16), u64::MAX);
            p.signal_add(to_signals.at(16), 3);
            p.put_signal_set(to_data.at(0), source.at(0), 100, to_signals.at(24), (5 << 50).into());
            p.put_signal(to_data.at(100), source.at(100), 200, to_signals.at(24));
            p.put_signal(to_data.at(300), source.at(300), 0, to_signals.at(32));
            p.flush(link.handle);
        });
        assert_eq!(signals.words(0, 6), [0x103_0000_0007, 4, 2, 5 << 50 | 1, 1, 0], "at {level:?} level");
        data.assert_holds(DATA);
        target.run(level, |p| {
            p.read(signals.at(0)).returns(0x103_0000_0007);
            p.reset(signals.at(0));
            p.read(signals.at(0)).returns(0);
            p.read(signals.at(8)).returns(4);
        });
    }
}

fn atomics_return_the_old_value(f: &Fixture) {
    let Pair { sender, link, signals, to_signals, .. } = Pair::new(f, 8);
    const START: u64 = 0x0102_0304_ffff_ffff;
    for level in LEVELS {
        signals.set_word(8, START);
        sender.run(level, |p| {
            p.fetch_add(to_signals.at(8), 2).returns(START);
            p.compare_swap(to_signals.at(8), START + 2 + (1 << 32), 77).returns(START + 2);
            p.compare_swap(to_signals.at(8), START + 2, 9 << 40).channel(1).returns(START + 2);
            p.signal_add(to_signals.at(8), 5).defer();
            p.fetch_add(to_signals.at(8), u64::MAX).returns(9 << 40 | 5);
            p.flush(link.handle);
        });
        assert_eq!(signals.words(0, 3), [0, 9 << 40 | 4, 0], "at {level:?} level");
    }
}

fn waits_compare_as_named(f: &Fixture) {
    const DB_LOCKED: u64 = 1 << 63;
    let rank = f.rank();
    let signals = rank.zeros(16);
    signals.set_word(8, DB_LOCKED);
    // Whether a wait for a value below, at and above the signal's ends.
    let table = [
        (Compare::Eq, [false, true, false]),
        (Compare::Ne, [true, false, true]),
        (Compare::Gt, [true, false, false]),
        (Compare::Ge, [true, true, false]),
        (Compare::Lt, [false, false, true]),
        (Compare::Le, [false, true, true]),
    ];
    for level in LEVELS {
        rank.run(level, |p| {
            for (compare, outcomes) in table {
                for (value, ends) in (DB_LOCKED - 1..).zip(outcomes) {
                    let wait = p.wait_until(signals.at(8), compare, value).within(Duration::ZERO).returns(DB_LOCKED);
                    wait.gives(if ends { Status::Ok } else { Status::TimedOut });
                }
            }
        });
    }
}

fn a_peer_pointer_needs_a_mapping(f: &Fixture) {
    let Pair { sender, link, data, to_data, .. } = Pair::new(f, 24);
    let is_mapped = f.setup.path == Path::Mapped;
    for (value, level) in (1..).zip(KERNEL_LEVELS) {
        sender.run(level, |p| {
            p.store_through(to_data.at(8), value).gives(if is_mapped { Status::Ok } else { Status::NotMapped });
            p.store_through(to_data.at(24), value).gives(Status::OutOfRange);
            p.flush(link.handle);
        });
        assert_eq!(data.words(0, 3), [0, if is_mapped { value } else { 0 }, 0]);
    }
}

fn a_rank_can_be_its_own_peer(f: &Fixture) {
    let rank = f.rank();
    let pair = Pair::between(&rank, &rank, 20_000);
    LEVELS.into_iter().for_each(|level| pair.assert_works(level, 0));
}

fn a_source_may_be_reused_after_a_flush(f: &Fixture) {
    let (turns, bytes) = (f.round_trips(20), 9_000);
    let Pair { sender, target, link, source, data, to_data, .. } = Pair::new(f, turns * bytes);
    for level in LEVELS {
        data.fill(ZEROS);
        sender.run(level, |p| {
            p.repeat(turns, |p| {
                p.fill(source.at(0), bytes, series(10, 1), 0);
                p.put(to_data.at(0).by(bytes), source.at(0), bytes).defer();
                p.flush(link.handle);
            });
        });
        target.run(Level::Host, |p| p.repeat(turns, |p| _ = p.verify(data.at(0).by(bytes), bytes, series(10, 1), 0)));
    }
}

fn a_flush_of_all_channels_waits_for_each(f: &Fixture) {
    let Pair { sender, link, data, to_data, .. } = Pair::new(f, 64);
    for (value, level) in (1..).zip(LEVELS) {
        link.set_stalled(true);
        sender.run(level, |p| {
            p.put_value(to_data.at(56), value, 8).channel(7).defer();
            p.flush(link.handle).channel(6);
            p.flush(link.handle).channel(ALL_CHANNELS).within(Duration::from_millis(5)).gives(Status::TimedOut);
        });
        link.set_stalled(false);
        sender.run(level, |p| {
            (0..7).for_each(|nth| _ = p.put_value(to_data.at(nth * 8), value, 8).channel(nth as u32).defer());
            p.flush(link.handle).channel(ALL_CHANNELS);
        });
        assert_eq!(data.words(0, 8), [value; 8], "at {level:?} level");
    }
}

/// Each length at every pair of offsets from 0 to 15: the length, where it comes from, and where it goes. Each has
/// at least 16 guard bytes on either side.
fn grid() -> (Vec<(u64, u64, u64)>, u64) {
    let (mut pieces, mut end) = (Vec::new(), 16_u64);
    for bytes in [0, 1, 3, 8, 15, 17, 4097, 7409] {
        for offsets in 0..256 {
            pieces.push((bytes, 16 + offsets % 16, end + offsets / 16));
            end = (end + bytes + 32).next_multiple_of(16);
        }
    }
    (pieces, end)
}

fn any_length_and_alignment(f: &Fixture, is_get: bool) {
    const TEAMS: u64 = 16;
    let (pieces, bytes) = grid();
    let Pair { sender, target, link, source, data, to_data, .. } = Pair::new(f, bytes);
    let (from, to, owner) = if is_get { (&data, &source, &sender) } else { (&source, &data, &target) };
    from.fill(DATA);
    for level in LEVELS {
        to.fill(GUARD);
        let moving = sender.start_teams(teams(level, TEAMS), |team, p| {
            for &(bytes, from, to) in pieces.iter().skip(team as usize).step_by(TEAMS as usize) {
                match is_get {
                    true => p.get(source.at(to), to_data.at(from), bytes),
                    false => p.put(to_data.at(to), source.at(from), bytes),
                };
            }
            p.flush(link.handle);
        });
        finish([moving]);
        let checking = owner.start_teams(teams(Level::Warp, pieces.len() as u64), |nth, p| {
            let (length, from, start) = pieces[nth as usize];
            let (end, next) = (start + length, pieces.get(nth as usize + 1).map_or(bytes, |piece| piece.2));
            p.verify(to.at(start), length, DATA, from);
            p.verify(to.at(end), next - end, GUARD, end);
        });
        checking.join().unwrap_or_else(|fault| panic!("after moving at {level:?} level: {fault}"));
        assert_eq!(pattern::compare(&to.read(0, 16), GUARD, 0), None);
    }
}

fn puts_of_any_length_and_alignment(f: &Fixture) {
    any_length_and_alignment(f, false);
}

fn gets_of_any_length_and_alignment(f: &Fixture) {
    any_length_and_alignment(f, true);
}
