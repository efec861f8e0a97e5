//! A bad argument gives its status, writes nothing, and leaves the context usable.

use peal::Status;
use peal_device::ALL_CHANNELS;
use peal_test_kernels::{Level, Place};

use super::{DATA, KERNEL_LEVELS, LEVELS, Pair, ZEROS, always};
use crate::fixture::Fixture;
use crate::program::{Line, Program};

cases! {
    a_zeroed_handle: always,
    a_handle_of_the_wrong_kind: always,
    a_region_of_another_context: |device, setup| !super::apart(device, setup),
    a_signal_of_another_peer: always,
    a_range_that_leaves_its_region: always,
    a_channel_that_does_not_exist: always,
    unknown_flags: always,
    a_misaligned_signal_or_atomic: always,
    a_value_of_no_possible_size: always,
    a_copy_that_overlaps_its_source: always,
}

const BYTES: u64 = 4096;

/// Asserts that every step that `write` adds gives `status`, and that no harm comes of it.
pub(super) fn assert_refused(pair: &Pair, levels: &[Level], status: Status, write: impl Fn(&mut Program)) {
    for &level in levels {
        pair.sender.run(level, |p| {
            write(p);
            assert!(!p.lines.is_empty());
            p.lines.iter_mut().for_each(|line| _ = line.gives(status));
            p.flush(pair.link.handle).channel(ALL_CHANNELS);
        });
        pair.data.assert_holds(ZEROS);
        pair.signals.assert_holds(ZEROS);
        pair.source.assert_holds(DATA);
        assert_eq!(pair.link.failure(), None);
        pair.assert_works(level, 0);
    }
}

/// Each operation that takes a local region and an import.
fn transfers(p: &mut Program, pair: &Pair, remote: Place, local: Place, bytes: u64) {
    p.put(remote, local, bytes);
    p.get(local, remote, bytes);
    p.put_signal(remote, local, bytes, pair.to_signals.at(0));
}

/// Each operation on a peer's word.
fn updates(p: &mut Program, pair: &Pair, word: Place) {
    p.put_signal(pair.to_data.at(0), pair.source.at(0), 64, word);
    p.signal_add(word, 1);
    p.signal_set(word, 1);
    p.fetch_add(word, 1);
    p.compare_swap(word, 0, 1);
}

fn on_own_signal(p: &mut Program, word: Place) {
    p.wait(word, 0);
    p.read(word);
    p.reset(word);
}

/// Each operation that takes an import.
pub(super) fn using_import(p: &mut Program, pair: &Pair, remote: Place) {
    transfers(p, pair, remote, pair.source.at(0), 64);
    updates(p, pair, remote);
    p.put_value(remote, 1, 8);
}

/// Each operation that takes a local region.
pub(super) fn using_region(p: &mut Program, pair: &Pair, local: Place) {
    transfers(p, pair, pair.to_data.at(0), local, 64);
    on_own_signal(p, local);
}

fn a_zeroed_handle(f: &Fixture) {
    let pair = Pair::new(f, BYTES);
    assert_refused(&pair, &KERNEL_LEVELS, Status::InvalidArgument, |p| {
        using_import(p, &pair, Place::default());
        using_region(p, &pair, Place::default());
        p.store_through(Place::default(), 1);
        p.flush([0, 0]);
    });
}

fn a_handle_of_the_wrong_kind(f: &Fixture) {
    let pair = Pair::new(f, BYTES);
    let (region, import) = (pair.source.at(0), pair.to_data.at(0));
    let peer = Place { handle: pair.link.handle, ..Place::default() };
    assert_refused(&pair, &KERNEL_LEVELS, Status::InvalidArgument, |p| {
        [region, peer].into_iter().for_each(|wrong| using_import(p, &pair, wrong));
        [import, peer].into_iter().for_each(|wrong| using_region(p, &pair, wrong));
        [region, import].into_iter().for_each(|wrong| _ = p.flush(wrong.handle));
    });
}

fn a_region_of_another_context(f: &Fixture) {
    let pair = Pair::new(f, BYTES);
    let stranger = f.rank().pattern(64, DATA);
    assert_refused(&pair, &LEVELS, Status::InvalidArgument, |p| {
        transfers(p, &pair, pair.to_data.at(0), stranger.at(0), 64);
    });
    stranger.assert_holds(DATA);
}

fn a_signal_of_another_peer(f: &Fixture) {
    let pair = Pair::new(f, BYTES);
    let other = Pair::between(&pair.sender, &f.rank(), 8);
    assert_refused(&pair, &LEVELS, Status::InvalidArgument, |p| {
        p.put_signal(pair.to_data.at(0), pair.source.at(0), 64, other.to_signals.at(0));
    });
    other.signals.assert_holds(ZEROS);
}

fn a_range_that_leaves_its_region(f: &Fixture) {
    let pair = Pair::new(f, BYTES);
    let Pair { source, to_data, .. } = &pair;
    let ranges = [(0, BYTES + 1), (BYTES - 7, 8), (BYTES + 1, 0), (1 << 32, 8), (8, 1 << 32), (16, !7), (!7, 16)];
    assert_refused(&pair, &LEVELS, Status::OutOfRange, |p| {
        for (offset, bytes) in ranges {
            transfers(p, &pair, to_data.at(offset), source.at(0), bytes);
            transfers(p, &pair, to_data.at(0), source.at(offset), bytes);
        }
        for offset in [BYTES, 1 << 32, !7] {
            updates(p, &pair, to_data.at(offset));
            on_own_signal(p, source.at(offset));
        }
        p.put_value(to_data.at(BYTES - 3), 1, 4);
        p.put_value(to_data.at(u64::MAX), 1, 2);
    });
}

/// Every operation on an import, with good arguments but for what `spoil` does to it.
fn spoiled(p: &mut Program, pair: &Pair, spoil: impl Fn(&mut Line)) {
    let start = p.lines.len();
    using_import(p, pair, pair.to_signals.at(64));
    p.lines[start..].iter_mut().for_each(spoil);
}

fn a_channel_that_does_not_exist(f: &Fixture) {
    let pair = Pair::between(&f.rank_with(&[("channels", "3")]), &f.rank(), BYTES);
    assert_refused(&pair, &LEVELS, Status::BadChannel, |p| {
        for channel in [3, 256, ALL_CHANNELS] {
            spoiled(p, &pair, |line| _ = line.channel(channel));
        }
        p.flush(pair.link.handle).channel(3);
    });
    pair.assert_works(Level::Warp, 2);
}

fn unknown_flags(f: &Fixture) {
    use peal_test_kernels::Op::{CompareSwap, FetchAdd};
    let pair = Pair::new(f, BYTES);
    assert_refused(&pair, &LEVELS, Status::InvalidArgument, |p| {
        for flags in [1 << 30, 1 << 31 | 1] {
            spoiled(p, &pair, |line| _ = line.flags(flags));
        }
        p.lines.retain(|line| !matches!(line.step.op, FetchAdd | CompareSwap));
    });
}

fn a_misaligned_signal_or_atomic(f: &Fixture) {
    let pair = Pair::new(f, BYTES);
    assert_refused(&pair, &LEVELS, Status::Misaligned, |p| {
        for offset in [1, 4, 15] {
            updates(p, &pair, pair.to_signals.at(offset));
            on_own_signal(p, pair.source.at(offset));
        }
    });
}

fn a_value_of_no_possible_size(f: &Fixture) {
    let pair = Pair::new(f, BYTES);
    assert_refused(&pair, &LEVELS, Status::InvalidArgument, |p| {
        [0, 9, 264].into_iter().for_each(|bytes| _ = p.put_value(pair.to_data.at(0), u64::MAX, bytes));
    });
}

fn a_copy_that_overlaps_its_source(f: &Fixture) {
    let rank = f.rank();
    let pair = Pair::between(&rank, &rank, BYTES);
    let (source, to_source) = (&pair.source, pair.link.import(&pair.source));
    assert_refused(&pair, &LEVELS, Status::InvalidArgument, |p| {
        for (there, here, bytes) in [(64, 0, BYTES - 64), (0, 1, 2), (7, 0, 8), (100, 1099, 1000)] {
            transfers(p, &pair, to_source.at(there), source.at(here), bytes);
        }
        // The first element's destination is the third's source.
        p.put_strided(to_source.at(64).by(32), source.at(0).by(32), 8, 3).signal(pair.to_signals.at(0));
        p.put_strided(to_source.at(36).by(100), source.at(0).by(16), 8, 3).signal(pair.to_signals.at(0));
    });
    for level in LEVELS {
        source.fill(DATA);
        rank.run(level, |p| {
            p.put(to_source.at(0), source.at(0), BYTES);
            p.flush(pair.link.handle);
            p.put(to_source.at(1000), source.at(0), 1000);
            // A column of a matrix into another, as a rank that is its own neighbour sends its halo.
            p.put_strided(to_source.at(2056).by(64), source.at(2048).by(64), 8, 30).signal(pair.to_signals.at(0));
            p.flush(pair.link.handle);
            p.verify(source.at(1000), 1000, DATA, 0);
            p.verify(source.at(2056 + 29 * 64), 8, DATA, 2048 + 29 * 64);
        });
    }
}
