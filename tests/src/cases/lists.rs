//! List and strided puts write exactly their elements, signal once after the last, and send nothing if invalid.

use peal::{ListProtocol, Path, Status};
use peal_test_kernels::{Level, Place, Shape};

use super::checks::assert_refused;
use super::{DATA, KERNEL_LEVELS, Pair, ZEROS, always, full_speed, takes_faults};
use crate::fixture::{Device, Fixture};
use crate::launch::{finish, teams};
use crate::program::Program;
use crate::protocol::{Fault, Memory};
use crate::rank::{Rank, Region};

cases! {
    elements_of_any_length_between_several_regions: always,
    short_elements_outnumber_the_queue: always,
    few_long_elements_are_cut_up: always,
    a_list_with_no_signal_goes_out_unaided: always,
    an_empty_list_still_signals: always,
    a_signal_follows_mapped_and_queued_elements: super::mapped,
    an_invalid_list_sends_nothing: full_speed,
    a_refused_element_holds_back_the_signal: takes_faults,
    pages_go_a_layer_at_a_time: full_speed,
    strided_elements_leave_their_gaps: full_speed,
    an_invalid_strided_put_sends_nothing: full_speed,
    the_host_takes_the_protocol_of_its_path_with_any_memory: full_speed,
    teams_of_any_shape_cover_every_element: |device, setup| device == Device::Gpu && full_speed(device, setup),
}

/// Where to, where from, and how many bytes.
type Element = (Place, Place, u64);

/// Writes a list into a new region of the rank, so into its GPU's memory if it has one.
#[track_caller]
fn store<'a>(rank: &Rank<'a>, elements: &[Element]) -> Region<'a> {
    rank.store_list(Memory::Allocated, elements)
}

/// Verifies that `data` holds these (offset, position in the pattern, bytes), in rising order, and zeros elsewhere.
#[track_caller]
pub(super) fn verify_only(
    p: &mut Program,
    data: &Region,
    seed: u64,
    written: impl IntoIterator<Item = (u64, u64, u64)>,
) {
    let mut end = 0;
    for (offset, position, bytes) in written {
        p.verify(data.at(end), offset - end, ZEROS, 0);
        p.verify(data.at(offset), bytes, seed, position);
        end = offset + bytes;
    }
    p.verify(data.at(end), data.len - end, ZEROS, 0);
}

/// Elements of these lengths at odd places, as (offset, source offset, bytes), and the bytes that they span.
pub(super) fn scatter(lengths: impl IntoIterator<Item = u64>) -> (Vec<(u64, u64, u64)>, u64) {
    let mut end = 0;
    let place = |(nth, bytes): (u64, u64)| {
        let offset = end + 4 + nth % 5;
        end = offset + bytes;
        (offset, offset - nth % 4, bytes)
    };
    ((0..).zip(lengths).map(place).collect(), end + 8)
}

/// Runs `send` in one team, while the target waits for one signal and checks every byte in the same kernel.
#[track_caller]
fn assert_arrives(pair: &Pair, shape: Shape, written: &[(u64, u64, u64)], send: impl Fn(&mut Program)) {
    let Pair { sender, target, data, signals, .. } = pair;
    pair.clear();
    let receiving = target.start(Level::Block, |p| {
        p.wait(signals.at(0), 1).returns(1);
        verify_only(p, data, DATA, written.iter().copied());
    });
    finish([sender.start_teams(shape, |_, p| send(p)), receiving]);
    sender.run(Level::Thread, |p| _ = p.flush(pair.link.handle));
    assert_eq!(signals.word(0), 1, "in {shape:?}");
}

fn assert_list_arrives(sender: &Rank, shapes: &[Shape], lengths: impl IntoIterator<Item = u64>) {
    let (written, span) = scatter(lengths);
    let pair = Pair::between(sender, &sender.fixture.rank(), span);
    let element = |&(to, from, bytes): &_| (pair.to_data.at(to), pair.source.at(from), bytes);
    let list = store(sender, &written.iter().map(element).collect::<Vec<_>>());
    for &shape in shapes {
        assert_arrives(&pair, shape, &written, |p| {
            p.put_list(list.at(0), written.len() as u64).signal(pair.to_signals.at(0));
        });
    }
}

fn each_level() -> [Shape; 3] {
    KERNEL_LEVELS.map(|level| teams(level, 1))
}

fn elements_of_any_length_between_several_regions(f: &Fixture) {
    const OTHER: u64 = 7;
    let (written, span) = scatter([0, 1, 3, 0, 15, 17, 28, 64, 65, 4097, 0, 0, 7409, 8191, 8192, 8193, 20_011, 0]);
    let Pair { sender, target, link, source, data, signals, to_data, to_signals } = Pair::new(f, span);
    let (other_source, other_data) = (sender.pattern(span, OTHER), target.zeros(span));
    let ends = [(to_data, &source), (link.import(&other_data), &other_source)];
    let elements =
        written.iter().flat_map(|&(to, from, bytes)| ends.map(|(dst, src)| (dst.at(to), src.at(from), bytes)));
    let list = store(&sender, &elements.collect::<Vec<_>>());
    for (round, level) in (1..).zip(KERNEL_LEVELS) {
        data.fill(ZEROS);
        other_data.fill(ZEROS);
        let receiving = target.start(Level::Block, |p| {
            p.wait(signals.at(8), round).returns(round);
            verify_only(p, &data, DATA, written.iter().copied());
            verify_only(p, &other_data, OTHER, written.iter().copied());
        });
        let sending = sender.start(level, |p| {
            p.put_list(list.at(0), 2 * written.len() as u64).signal(to_signals.at(8)).channel(3);
        });
        finish([sending, receiving]);
    }
}

fn short_elements_outnumber_the_queue(f: &Fixture) {
    let lengths = (0..300).map(|nth| [4, 8, 0, 28, 5, 64, 1][nth % 7]);
    assert_list_arrives(
        &f.rank_with(&[("queue_depth", if f.is_time_sliced() { "128" } else { "16" })]),
        &each_level(),
        lengths,
    );
}

fn few_long_elements_are_cut_up(f: &Fixture) {
    assert_list_arrives(&f.rank(), &each_level(), [300_001]);
    assert_list_arrives(&f.rank(), &each_level(), [5, 100_003, 4096]);
}

fn a_list_with_no_signal_goes_out_unaided(f: &Fixture) {
    let pair = Pair::new(f, 64);
    let Pair { sender, source, data, to_data, .. } = &pair;
    let list = store(sender, &[(to_data.at(0), source.at(0), 24), (to_data.at(24), source.at(24), 8)]);
    for level in KERNEL_LEVELS {
        pair.clear();
        sender.run(level, |p| _ = p.put_list(list.at(0), 2));
        sender.eventually("the list arrived", || data.read(0, 32) == source.read(0, 32));
        sender.run(level, |p| _ = p.put_strided(to_data.at(32).by(16), source.at(32).by(16), 8, 2));
        sender.eventually("the strides arrived", || [32, 48].iter().all(|&at| data.word(at) == source.word(at)));
    }
}

fn an_empty_list_still_signals(f: &Fixture) {
    let Pair { sender, link, source, data, signals, to_data, to_signals, .. } = Pair::new(f, 64);
    let list = store(&sender, &[(to_data.at(64), source.at(64), 0); 3]);
    for level in KERNEL_LEVELS {
        sender.run(level, |p| {
            p.put_list(Place::default(), 0);
            p.put_list(list.at(0), 3);
            p.put_list(Place::default(), 0).signal(to_signals.at(0));
            p.put_list(list.at(0), 3).signal(to_signals.at(0));
            p.put_strided(to_data.at(0).by(8), source.at(0).by(8), 4, 0).signal(to_signals.at(0));
            p.put_strided(to_data.at(0).by(8), source.at(0).by(8), 0, 4).signal(to_signals.at(0));
            p.flush(link.handle);
        });
    }
    assert_eq!(signals.word(0), 12);
    data.assert_holds(ZEROS);
}

fn a_signal_follows_mapped_and_queued_elements(f: &Fixture) {
    let (written, span) = scatter([9000; 12]);
    let pair = Pair::new(f, span);
    let imports = [pair.to_data, pair.link.import_queued(&pair.data)];
    let element =
        |(&(to, from, bytes), import): (&_, &crate::rank::Import)| (import.at(to), pair.source.at(from), bytes);
    let list = store(&pair.sender, &written.iter().zip(imports.iter().cycle()).map(element).collect::<Vec<_>>());
    for signals in [pair.to_signals, pair.link.import_queued(&pair.signals)] {
        for shape in each_level() {
            assert_arrives(&pair, shape, &written, |p| _ = p.put_list(list.at(0), 12).signal(signals.at(0)));
        }
    }
}

fn an_invalid_list_sends_nothing(f: &Fixture) {
    const BYTES: u64 = 4096;
    const COUNT: u64 = 300;
    let pair = Pair::new(f, BYTES);
    let Pair { sender, link, source, data, to_data, to_signals, .. } = &pair;
    let (stranger, released) = (Pair::between(sender, &f.rank(), BYTES), link.import(data));
    link.release(released);
    let (to, from, signal) = (to_data.at(0), source.at(0), to_signals.at(0));
    let with = |nth: u64, bad: Element| {
        let element = |i| if i == nth { bad } else { (to_data.at(i * 8), source.at(i * 8), 8) };
        store(sender, &(0..COUNT).map(element).collect::<Vec<_>>())
    };
    let faults = [
        (Status::OutOfRange, vec![(to_data.at(BYTES - 7), from, 8), (to, source.at(BYTES + 1), 0), (to, from, !0)]),
        (Status::InvalidArgument, vec![(Place::default(), from, 8), (to, to, 8), (stranger.to_data.at(0), from, 8)]),
        (Status::StaleHandle, vec![(released.at(0), from, 8)]),
    ];
    for (status, elements) in faults {
        let lists: Vec<_> = elements.iter().flat_map(|&bad| [0, 77, COUNT - 1].map(|nth| with(nth, bad))).collect();
        assert_refused(&pair, &KERNEL_LEVELS, status, |p| {
            lists.iter().for_each(|list| _ = p.put_list(list.at(0), COUNT).signal(signal));
        });
    }
    let valid = with(0, (to, from, 8));
    assert_refused(&pair, &KERNEL_LEVELS, Status::InvalidArgument, |p| {
        p.put_list(Place::default(), 1);
        p.put_list(valid.at(4), 1);
        p.put_list(valid.at(0), COUNT).flags(2);
        p.put_list(valid.at(0), COUNT).signal(stranger.to_signals.at(0));
    });
    assert_refused(&pair, &KERNEL_LEVELS, Status::BadChannel, |p| _ = p.put_list(valid.at(0), COUNT).channel(8));
    assert_refused(&pair, &KERNEL_LEVELS, Status::Misaligned, |p| {
        p.put_list(valid.at(0), COUNT).signal(to_signals.at(4));
    });
    stranger.data.assert_holds(ZEROS);
}

fn a_refused_element_holds_back_the_signal(f: &Fixture) {
    let Pair { sender, link, source, signals, to_data, to_signals, .. } = Pair::new(f, 4096);
    let list = store(&sender, &Vec::from_iter((0..10).map(|nth| (to_data.at(nth * 100), source.at(0), 100))));
    for (channel, level) in (0..).zip(KERNEL_LEVELS) {
        link.inject(Fault::FailRequest(5));
        sender.run(level, |p| {
            p.put_list(list.at(0), 10).signal(to_signals.at(0)).channel(channel).or(Status::RemoteAccess);
            p.flush(link.handle).channel(channel).gives(Status::RemoteAccess);
            p.put_list(list.at(0), 10).channel(channel).gives(Status::RemoteAccess);
        });
    }
    assert_eq!(signals.word(0), 0);
}

/// The shape of a KV-cache transfer: both page tables are scrambled, and a block sends each layer with one signal.
fn pages_go_a_layer_at_a_time(f: &Fixture) {
    const LAYERS: u64 = 4;
    const LISTED: u64 = 256;
    const PAGES: u64 = 300;
    let page = if f.device == Device::Gpu { 32 << 10 } else { 1 << 10 };
    let Pair { sender, target, source, data, signals, to_data, to_signals, .. } = Pair::new(f, LAYERS * PAGES * page);
    // Multipliers that share no factor with the number of pages, so that none comes twice.
    let table = |layer: u64, nth: u64, multiplier: u64| (layer * PAGES + (nth * multiplier + layer) % PAGES) * page;
    let elements = (0..LAYERS).flat_map(|layer| (0..LISTED).map(move |nth| (layer, nth)));
    let elements =
        elements.map(|(layer, nth)| (to_data.at(table(layer, nth, 77)), source.at(table(layer, nth, 131)), page));
    let list = store(&sender, &elements.collect::<Vec<_>>());
    let receiving = target.start_teams(teams(Level::Block, LAYERS), |layer, p| {
        p.wait(signals.at(layer * 8), 1).returns(1);
        for nth in 0..PAGES {
            let seed = if nth < LISTED { DATA } else { ZEROS };
            p.verify(data.at(table(layer, nth, 77)), page, seed, table(layer, nth, 131));
        }
    });
    let sending = sender.start_teams(teams(Level::Block, LAYERS), |layer, p| {
        p.put_list(list.at(layer * list.len / LAYERS), LISTED).signal(to_signals.at(layer * 8));
    });
    finish([sending, receiving]);
}

/// Each row is a first offset, the peer's stride, the local stride, the length of an element, and their count.
fn assert_strides_arrive(f: &Fixture, shapes: &[Shape], rows: &[[u64; 5]]) {
    let pair = Pair::new(f, 80_000);
    for &[first, dst_stride, src_stride, bytes, count] in rows {
        let written = Vec::from_iter((0..count).map(|nth| (first + nth * dst_stride, 8 + nth * src_stride, bytes)));
        let (to, from) = (pair.to_data.at(first).by(dst_stride), pair.source.at(8).by(src_stride));
        for &shape in shapes {
            assert_arrives(&pair, shape, &written, |p| {
                p.put_strided(to, from, bytes, count).signal(pair.to_signals.at(0));
            });
        }
    }
}

fn strided_elements_leave_their_gaps(f: &Fixture) {
    let short = [[4, 64, 4, 4, 1100], [8, 8, 72, 8, 70], [1, 7, 5, 3, 70], [0, 72, 0, 64, 9], [0, 0, 0, 12, 1]];
    let long = [[3, 66, 65, 65, 40], [16, 20_000, 19_999, 19_001, 3], [4, 4, 4, 4, 500]];
    assert_strides_arrive(f, &each_level(), &[&short[..], &long].concat());
}

fn an_invalid_strided_put_sends_nothing(f: &Fixture) {
    let pair = Pair::new(f, 4096);
    let (to, from, signal) = (pair.to_data.at(0), pair.source.at(0), pair.to_signals.at(0));
    assert_refused(&pair, &KERNEL_LEVELS, Status::OutOfRange, |p| {
        p.put_strided(to.by(4093), from.by(4), 4, 2).signal(signal);
        p.put_strided(to.by(4), from.by(4093), 4, 2).signal(signal);
        // The last element's offset wraps to 0.
        p.put_strided(to.by(1 << 63), from.by(4), 4, 3);
        p.put_strided(to.by(8), from.by(4), 4, 2).signal(pair.to_signals.at(pair.signals.len));
    });
    assert_refused(&pair, &KERNEL_LEVELS, Status::InvalidArgument, |p| {
        p.put_strided(to.by(3), from.by(4), 4, 2).signal(signal);
        p.put_strided(from.by(8), from.by(4), 4, 2);
        p.put_strided(to.by(8), from.by(4), 4, 2).flags(2);
    });
    assert_refused(&pair, &KERNEL_LEVELS, Status::BadChannel, |p| {
        p.put_strided(to.by(8), from.by(4), 4, 2).channel(8);
    });
}

fn the_host_takes_the_protocol_of_its_path_with_any_memory(f: &Fixture) {
    let by_messages = f.setup.path != Path::Mapped && f.setup.has_messages();
    let protocol = if by_messages { ListProtocol::Emulation } else { ListProtocol::Batch } as u64;
    let (sender, target, memories) = (f.rank(), f.rank(), [Memory::Allocated, Memory::AllocatedHost]);
    let written = [0, 1, 2].map(|nth| (5 + nth * 10_000, 8 + nth * 9001, 9000));
    let pair = &mut Pair::between(&sender, &target, 8);
    for (here, there) in memories.into_iter().flat_map(|here| memories.map(|there| (here, there))) {
        (pair.source, pair.data) = (sender.zeros_in(here, 30_000), target.zeros_in(there, 30_000));
        pair.source.fill(DATA);
        let (to, from) = (pair.link.import(&pair.data).at(5).by(10_000), pair.source.at(8).by(9001));
        assert_arrives(pair, teams(Level::Host, 1), &written, |p| {
            p.put_strided(to, from, 9000, 3).signal(pair.to_signals.at(0)).returns(protocol);
        });
    }
}

fn teams_of_any_shape_cover_every_element(f: &Fixture) {
    let shape =
        |level, block, absent_lanes, absent_warps| Shape { block, absent_lanes, absent_warps, ..teams(level, 1) };
    let shapes = [
        shape(Level::Warp, [7, 1, 1], 0, 0),
        shape(Level::Warp, [32, 1, 1], 0x00ff_ff0f, 0),
        shape(Level::Block, [1, 1, 1], 0, 0),
        shape(Level::Block, [3, 5, 7], 0, 0),
        shape(Level::Block, [256, 1, 1], 1, 0),
        shape(Level::Block, [256, 1, 1], 0x0f0f_0f0f, 0b1001),
    ];
    assert_list_arrives(&f.rank(), &shapes, (0..70).map(|nth| nth % 9 * 4));
    assert_list_arrives(&f.rank(), &shapes, (0..21).map(|nth| nth * 501));
    assert_strides_arrive(f, &shapes, &[[4, 12, 4, 4, 600], [0, 30_000, 30_001, 29_000, 2]]);
}
