//! An operation for fewer paths takes those as any other does, and refuses the rest.

use peal::{Path, Status};
use peal_device::PathSet;
use peal_test_kernels::Level;

use super::{DATA, KERNEL_LEVELS, Pair, ZEROS, always, mapped};
use crate::fixture::Fixture;
use crate::launch::finish;
use crate::rank::form_group;

cases! {
    an_import_outside_the_set_gives_a_status_and_takes_no_byte: always,
    a_mapped_signal_still_follows_what_other_kernels_queued: mapped,
}

const SETS: [PathSet; 2] = [PathSet::Mapped, PathSet::MappedAndNic];

fn status_in(set: PathSet, path: Path) -> Status {
    let is_in = path == Path::Mapped || set == PathSet::MappedAndNic && matches!(path, Path::Mlx5 | Path::Verbs);
    if is_in { Status::Ok } else { Status::OutsidePathSet }
}

/// Where there is a NIC, it makes the atomics even on a mapped import.
fn signal_path(f: &Fixture) -> Path {
    if f.setup.has_messages() { f.setup.path } else { f.setup.queued }
}

fn an_import_outside_the_set_gives_a_status_and_takes_no_byte(f: &Fixture) {
    let pair @ Pair { source, data, signals, to_data, to_signals, .. } = &Pair::new(f, 4000);
    let (alone, slot) = (form_group([&f.rank()]), pair.sender.zeros(1000));
    for (set, level) in SETS.into_iter().flat_map(|set| KERNEL_LEVELS.map(|level| (set, level))) {
        let (of_data, of_signals) = (status_in(set, f.setup.path), status_in(set, signal_path(f)));
        pair.sender.run(level, |p| {
            p.put(to_data.at(0), source.at(0), 1001).paths(set).gives(of_data);
            p.put(to_data.at(1001), source.at(1001), 999).paths(set).by_view(true).gives(of_data);
            p.put_strided(to_data.at(2000).by(100), source.at(2000).by(100), 100, 10).paths(set).gives(of_data);
            p.put_shared(to_data.at(3000), source.at(3000), slot.at(0), 1000).paths(set).gives(of_data);
            p.get(slot.at(0), to_data.at(0), 0).paths(set).gives(of_data);
            p.put_value(to_signals.at(16), 7, 8).paths(set).gives(of_data);
            p.put_signal(to_signals.at(24), source.at(0), 8, to_signals.at(0)).paths(set).gives(of_signals);
            p.put_value_signal(to_signals.at(32), 7.into(), 8, to_signals.at(8), 1.into()).paths(set).gives(of_signals);
            p.fetch_add(to_signals.at(0), 1).paths(set).gives(of_signals);
            p.flush(pair.link.handle).paths(set);
        });
        data.assert_holds(if of_data == Status::Ok { DATA } else { ZEROS });
        let [has_data, has_signals] = [of_data, of_signals].map(|status| u64::from(status == Status::Ok));
        assert_eq!(signals.words(0, 3), [2 * has_signals, has_signals, 7 * has_data]);
        assert_eq!([signals.word(24) != 0, signals.word(32) != 0], [of_signals == Status::Ok; 2]);
        if of_data != Status::Ok {
            slot.assert_holds(ZEROS);
        }
        slot.fill(ZEROS);
        pair.clear();
        alone[0].rank.run(level, |p| _ = p.barrier(alone[0].group).paths(set).gives(of_signals));
    }
}

fn a_mapped_signal_still_follows_what_other_kernels_queued(f: &Fixture) {
    let pair @ Pair { source, data, signals, to_signals, .. } = &Pair::new(f, 20_000);
    let (queued, set) = (pair.link.import_queued(data), SETS[usize::from(signal_path(f) != Path::Mapped)]);
    for level in KERNEL_LEVELS {
        let receiving = pair.target.start(Level::Block, |p| {
            p.wait(signals.at(0), 1).paths(set).returns(1);
            p.verify(data.at(0), data.len, DATA, 0);
        });
        let sending = pair.sender.start(level, |p| {
            p.put(queued.at(0), source.at(0), data.len).defer();
            p.signal_add(to_signals.at(0), 1).paths(set);
            p.flush(pair.link.handle).paths(set);
        });
        finish([sending, receiving]);
        pair.clear();
    }
}
