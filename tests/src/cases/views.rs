//! Views, aligned puts, writing in place, and puts from shared memory.

use peal::Status;
use peal_device::{ALIGNED, IN_PLACE};
use peal_test_kernels::Level;

use super::{DATA, KERNEL_LEVELS, Pair, ZEROS, always, mapped};
use crate::fixture::Fixture;
use crate::launch::finish;
use crate::program::series;

cases! {
    puts_through_views_deliver_their_bytes_before_their_signals: always,
    aligned_puts_through_views_write_their_range_and_no_more: always,
    a_bad_call_through_views_gives_the_handles_status_and_writes_nothing: always,
    a_signal_through_a_view_follows_queued_data: mapped,
    bytes_written_in_place_or_from_shared_memory_arrive: always,
}

const BYTES: u64 = 9008;

fn puts_through_views_deliver_their_bytes_before_their_signals(f: &Fixture) {
    let pair @ Pair { source, data, signals, to_data, to_signals, .. } = &Pair::new(f, BYTES);
    for level in KERNEL_LEVELS {
        let sending = pair.sender.start(level, |p| {
            p.put(to_data.at(0), source.at(0), 8).by_view(true);
            p.put(to_data.at(8), source.at(8), 4088).by_view(true).defer();
            p.put(to_data.at(4096), source.at(4096), 2048).by_view(true).flags(ALIGNED);
            p.put_signal(to_data.at(0), source.at(0), 8, to_signals.at(32)).by_view(true);
            p.put(to_data.at(6144), source.at(6144), 1024).flags(ALIGNED);
            p.put_signal(to_data.at(7168), source.at(7168), 1839, to_signals.at(0)).by_view(true);
            for by_view in [false, true] {
                let to = to_signals.at(64 + 64 * u64::from(by_view));
                let signal = to_signals.at(8 + 8 * u64::from(by_view));
                p.put_value_signal(to, 0x1122_3344_5566_7788.into(), 7, signal, 5.into()).by_view(by_view);
            }
            p.signal_set(to_signals.at(24), 40).by_view(true).defer();
            p.signal_add(to_signals.at(24), 2).by_view(true);
            p.flush(pair.link.handle);
        });
        let receiving = pair.target.start(level, |p| {
            p.wait(signals.at(24), 41).by_view(true).returns(42);
            p.wait(signals.at(0), 1).by_view(true).returns(1);
            p.verify(data.at(0), BYTES - 1, DATA, 0);
            for nth in [1, 2] {
                p.wait(signals.at(8 * nth), 1).by_view(true).returns(5);
                p.read(signals.at(64 * nth)).returns(0x22_3344_5566_7788);
            }
        });
        finish([sending, receiving]);
        assert_eq!(data.read(BYTES - 1, 1), [0]);
        pair.clear();
    }
}

/// A block's warps take 2 KiB at a time.
fn aligned_puts_through_views_write_their_range_and_no_more(f: &Fixture) {
    const LONGEST: u64 = (128 << 10) + 528;
    let pair @ Pair { source, data, to_data, .. } = &Pair::new(f, LONGEST + 32);
    for level in KERNEL_LEVELS {
        for bytes in [0, 16, 2048, 2064, LONGEST] {
            pair.sender.run(level, |p| {
                p.put(to_data.at(16), source.at(16), bytes).by_view(true).flags(ALIGNED);
                p.flush(pair.link.handle);
            });
            pair.target.run(Level::Block, |p| {
                p.verify(data.at(0), 16, ZEROS, 0);
                p.verify(data.at(16), bytes, DATA, 16);
                p.verify(data.at(16 + bytes), LONGEST + 16 - bytes, ZEROS, 0);
            });
        }
        pair.clear();
    }
}

fn a_bad_call_through_views_gives_the_handles_status_and_writes_nothing(f: &Fixture) {
    let pair @ Pair { source, data, signals, to_data, to_signals, .. } = &Pair::new(f, BYTES);
    let stale = pair.link.import(data);
    pair.link.release(stale);
    let elsewhere = pair.sender.connect(&pair.sender).import(&pair.sender.zeros(8));
    let (to, from, signal, one) = (to_data.at(0), source.at(0), to_signals.at(0), series(1, 0));
    for (level, by_view) in KERNEL_LEVELS.into_iter().flat_map(|level| [(level, true), (level, false)]) {
        pair.sender.run(level, |p| {
            let first = p.lines.len();
            p.put(to_data.at(1), from, BYTES).gives(Status::OutOfRange);
            p.put(to, source.at(u64::MAX), 2).gives(Status::OutOfRange);
            p.put(stale.at(0), from, 0).gives(Status::StaleHandle);
            p.put(from, from, 8).gives(Status::InvalidArgument);
            p.put(to, from, 8).channel(200).gives(Status::BadChannel);
            p.put(to, from, 8).flags(16).gives(Status::InvalidArgument);
            for (there, here, bytes) in [(8, 0, 16), (0, 8, 16), (0, 0, 24)] {
                p.put(to_data.at(there), source.at(here), bytes).flags(ALIGNED).gives(Status::Misaligned);
                p.put_signal(to_data.at(there), source.at(here), bytes, signal)
                    .flags(ALIGNED)
                    .gives(Status::Misaligned);
            }
            p.get(from, to, 16).flags(IN_PLACE).gives(Status::InvalidArgument);
            for (signal, status) in [
                (to_signals.at(4), Status::Misaligned),
                (to_signals.at(signals.len), Status::OutOfRange),
                (elsewhere.at(0), Status::InvalidArgument),
            ] {
                p.put_signal(to, from, 8, signal).gives(status);
                p.put_value_signal(to, one, 8, signal, one).gives(status);
            }
            p.put_signal(to_data.at(BYTES), from, 8, signal).gives(Status::OutOfRange);
            p.put_signal(to, source.at(BYTES), 8, signal).gives(Status::OutOfRange);
            p.put_signal(to, from, 8, signal).channel(200).gives(Status::BadChannel);
            p.put(to_data.at(16), from, BYTES).flags(ALIGNED).gives(Status::OutOfRange);
            p.put(stale.at(0), from, 0).flags(ALIGNED).gives(Status::StaleHandle);
            p.signal_add(to_signals.at(4), 1).gives(Status::Misaligned);
            p.signal_add(stale.at(0), 1).gives(Status::StaleHandle);
            p.signal_set(to_signals.at(signals.len), 1).gives(Status::OutOfRange);
            p.signal_set(signal, 1).channel(200).gives(Status::BadChannel);
            p.put_value_signal(to, one, 9, signal, one).gives(Status::InvalidArgument);
            p.put_value_signal(to_data.at(BYTES - 7), one, 8, signal, one).gives(Status::OutOfRange);
            p.put_value_signal(stale.at(0), one, 8, signal, one).gives(Status::StaleHandle);
            p.put_shared(to_data.at(1), from, from, BYTES).gives(Status::OutOfRange);
            p.put_shared(to, from, source.at(BYTES), 1).gives(Status::OutOfRange);
            p.put_shared(to, from, from, 8).channel(200).gives(Status::BadChannel);
            p.put_shared(to, to, from, 8).gives(Status::InvalidArgument);
            p.fill_in_place(to_data.at(1), from, BYTES, 9).gives(Status::OutOfRange);
            p.fill_in_place(stale.at(0), from, 8, 9).gives(Status::StaleHandle);
            p.wait(source.at(4), 0).gives(Status::Misaligned);
            p.wait(source.at(BYTES), 0).gives(Status::OutOfRange);
            p.lines[first..].iter_mut().for_each(|line| _ = line.by_view(by_view));
            p.flush(pair.link.handle);
        });
    }
    source.assert_holds(DATA);
    [data, signals].iter().for_each(|region| region.assert_holds(ZEROS));
}

fn a_signal_through_a_view_follows_queued_data(f: &Fixture) {
    let pair @ Pair { source, data, signals, to_data, to_signals, .. } = &Pair::new(f, BYTES);
    let queued = pair.link.import_queued(data);
    for (level, kind) in KERNEL_LEVELS.into_iter().flat_map(|level| [(level, 0), (level, 1), (level, 2)]) {
        let receiving = pair.target.start(Level::Block, |p| {
            p.wait(signals.at(0), 1);
            p.verify(data.at(8), BYTES - 8, DATA, 8);
        });
        let sending = pair.sender.start(level, |p| {
            p.put(queued.at(8), source.at(8), BYTES - 8).defer();
            match kind {
                0 => p.signal_add(to_signals.at(0), 1).by_view(true),
                1 => p.put_value_signal(to_data.at(0), 7.into(), 8, to_signals.at(0), 1.into()).by_view(true),
                _ => p.put_signal(to_data.at(0), source.at(0), 8, to_signals.at(0)).by_view(true),
            };
            p.flush(pair.link.handle);
        });
        finish([sending, receiving]);
        assert_eq!(signals.word(0), 1);
        pair.clear();
    }
}

fn bytes_written_in_place_or_from_shared_memory_arrive(f: &Fixture) {
    const SEED: u64 = 9;
    let pair @ Pair { source, data, signals, to_data, to_signals, .. } = &Pair::new(f, BYTES);
    let slot = pair.sender.zeros(BYTES);
    for level in KERNEL_LEVELS {
        let sending = pair.sender.start(level, |p| {
            for (start, bytes) in [(0, 4096), (4096, 1004), (5100, 1), (5101, 899)] {
                p.put_shared(to_data.at(start), source.at(start), slot.at(start), bytes);
            }
            p.fill_in_place(to_data.at(6000), slot.at(6000), 1000, SEED);
            p.put(to_data.at(6000), slot.at(6000), 1000).flags(IN_PLACE).by_view(true);
            p.fill_in_place(to_data.at(7000), slot.at(7000), 8, SEED);
            p.put_signal(to_data.at(7000), slot.at(7000), 8, to_signals.at(0)).flags(IN_PLACE);
            p.flush(pair.link.handle);
        });
        let receiving = pair.target.start(Level::Block, |p| {
            p.wait(signals.at(0), 1);
            p.verify(data.at(0), 6000, DATA, 0);
            p.verify(data.at(6000), 1000, SEED, 0);
            p.verify(data.at(7000), 8, SEED, 0);
            p.verify(data.at(7008), BYTES - 7008, ZEROS, 0);
        });
        finish([sending, receiving]);
        let is_untouched = slot.read(0, BYTES).iter().all(|&byte| byte == 0);
        assert_eq!(is_untouched, mapped(f.device, f.setup), "only a mapped import is written in place");
        pair.clear();
    }
}
