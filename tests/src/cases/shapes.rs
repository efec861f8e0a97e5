//! Any threads may call: divergent lanes, odd blocks, and what is left of a team after some have exited.

use peal::Status;
use peal_device::ALL_CHANNELS;
use peal_test_kernels::{Level, Place, Shape};

use super::{DATA, KERNEL_LEVELS, Pair, ZEROS, always};
use crate::fixture::{Device, Fixture, Setup};
use crate::launch::{finish, teams};

cases! {
    lanes_post_to_different_peers_and_channels: always,
    lanes_call_different_operations: always,
    blocks_that_are_not_whole_warps: on_gpu,
    blocks_of_two_and_three_dimensions: on_gpu,
    teams_whose_other_threads_have_exited: on_gpu,
    divergent_threads_share_one_block_call: on_gpu,
    divergent_lanes_share_one_warp_call: on_gpu,
}

fn on_gpu(device: Device, setup: &Setup) -> bool {
    device == Device::Gpu && super::full_speed(device, setup)
}

fn lanes_post_to_different_peers_and_channels(f: &Fixture) {
    const LANES: u64 = 96;
    const TURNS: u64 = 10;
    const BYTES: u64 = 40;
    let sender = f.rank();
    let pairs = [(); 2].map(|()| Pair::between(&sender, &f.rank(), LANES / 2 * TURNS * BYTES));
    // A signal for each of three channels, and each must follow the data of its own.
    let channel = |lane: u64| lane / 2 % 3;
    let first = |lane: u64| lane / 2 * TURNS * BYTES;
    let receiving = pairs.each_ref().map(|Pair { target, data, signals, .. }| {
        target.start_teams(teams(Level::Block, 3), |mine, p| {
            p.wait(signals.at(mine * 8), LANES / 6 * TURNS).returns(LANES / 6 * TURNS);
            for lane in (0..LANES).step_by(2).filter(|&lane| channel(lane) == mine) {
                p.verify(data.at(first(lane)), TURNS * BYTES, DATA, first(lane));
            }
        })
    });
    let sending = sender.start_teams(teams(Level::Thread, LANES), |lane, p| {
        let Pair { source, to_data, to_signals, .. } = &pairs[lane as usize % 2];
        let (to, from) = (to_data.at(first(lane)).by(BYTES), source.at(first(lane)).by(BYTES));
        p.repeat(TURNS, |p| {
            _ = p.put_signal(to, from, BYTES, to_signals.at(channel(lane) * 8)).channel(channel(lane) as u32)
        });
    });
    finish([sending].into_iter().chain(receiving));
}

/// Neighbours differ in operation, length, flags and number of turns; some fail their checks, and some do nothing.
fn lanes_call_different_operations(f: &Fixture) {
    const LANES: u64 = 128;
    const ROOM: u64 = 1024;
    let Pair { sender, target, link, source, data, signals, to_data, to_signals } = Pair::new(f, LANES * ROOM);
    let (readable, landing) = (target.pattern(ROOM, DATA), sender.zeros(LANES * ROOM));
    let to_readable = link.import(&readable);
    let (kind, turns, length) =
        (|lane: u64| lane % 7, |lane: u64| 1 + lane % 3, |lane: u64| [8, 28, 5, 300][lane as usize % 4]);
    finish([sender.start_teams(teams(Level::Thread, LANES), |lane, p| {
        let (bytes, flags) = (length(lane), u32::from(lane % 5 == 0));
        let (to, from) = (to_data.at(lane * ROOM).by(bytes), source.at(lane * ROOM).by(bytes));
        p.repeat(turns(lane), |p| match kind(lane) {
            0 => _ = p.put(to, from, bytes).flags(flags),
            1 => _ = p.put_signal(to, from, bytes, to_signals.at(lane * 8)).flags(flags),
            2 => _ = p.get(landing.at(lane * ROOM).by(bytes), to_readable.at(0).by(bytes), bytes).flags(flags),
            3 => _ = p.signal_add(to_signals.at(lane * 8), 1).flags(flags),
            4 => _ = p.fetch_add(to_signals.at(lane * 8), 1).returns(crate::program::series(0, 1)),
            5 => _ = p.put(to, from, u64::MAX).gives(Status::OutOfRange),
            _ => {}
        });
        if kind(lane) < 5 {
            p.flush(link.handle).channel(if lane % 2 == 0 { 0 } else { ALL_CHANNELS });
        }
        p.verify(landing.at(lane * ROOM), if kind(lane) == 2 { turns(lane) * bytes } else { 0 }, DATA, 0);
    })]);
    let counts: Vec<_> = (0..LANES).map(|lane| if [1, 3, 4].contains(&kind(lane)) { turns(lane) } else { 0 }).collect();
    assert_eq!(signals.words(0, LANES), counts);
    finish([target.start_teams(teams(Level::Warp, LANES), |lane, p| {
        let written = if kind(lane) < 2 { turns(lane) * length(lane) } else { 0 };
        p.verify(data.at(lane * ROOM), written, DATA, lane * ROOM);
        p.verify(data.at(lane * ROOM + written), ROOM - written, ZEROS, 0);
    })]);
}

/// Four teams of each level write, put, get, count and wait, in blocks like these. A part of a buffer that a team's
/// ranks do not cover shows in the host's check.
fn use_every_operation(f: &Fixture, blocks: &[([u32; 3], u32, u32)]) {
    const BYTES: u64 = 20_011;
    let pair = Pair::new(f, 4 * BYTES);
    let Pair { sender, target, link, source, data, signals, to_data, to_signals } = &pair;
    let landing = sender.zeros(4 * BYTES);
    let mut seed = 10;
    for (level, &(block, absent_lanes, absent_warps)) in
        KERNEL_LEVELS.iter().flat_map(|l| blocks.iter().map(|b| (*l, b)))
    {
        let shape = Shape { block, absent_lanes, absent_warps, ..teams(level, 4) };
        // Whole teams would be missing.
        if level == Level::Thread && absent_lanes != 0 || level != Level::Block && absent_warps != 0 {
            continue;
        }
        seed += 1;
        pair.clear();
        let receiving = target.start_teams(shape, |team, p| {
            p.wait(signals.at(team * 8), 1).returns(1);
            p.verify(data.at(team * BYTES), BYTES, seed, team * BYTES);
        });
        let sending = sender.start_teams(shape, |team, p| {
            let (start, counter) = (team * BYTES, to_signals.at(32 + team * 8));
            p.fill(source.at(start), BYTES, seed, start);
            p.put(to_data.at(start), source.at(start), 9_001).defer();
            let rest = start + 9_001;
            p.put_signal(to_data.at(rest), source.at(rest), BYTES - 9_001, to_signals.at(team * 8));
            p.put(to_data.at(1), source.at(0), 4 * BYTES).gives(Status::OutOfRange);
            p.signal_add(counter, 1 << 32);
            p.fetch_add(counter, 1).returns(1 << 32);
            p.get(landing.at(start), to_data.at(start), BYTES);
            p.flush(link.handle);
            p.verify(landing.at(start), BYTES, seed, start);
        });
        finish([sending, receiving]);
        let on_host = target.start(Level::Host, |p| _ = p.verify(data.at(0), data.len, seed, 0));
        on_host.join().unwrap_or_else(|fault| panic!("after {shape:?}: {fault}"));
        assert_eq!(signals.words(32, 4), [1 << 32 | 1; 4], "in {shape:?}");
    }
}

fn blocks_that_are_not_whole_warps(f: &Fixture) {
    use_every_operation(f, &[1, 7, 33, 100, 255].map(|threads| ([threads, 1, 1], 0, 0)));
}

fn blocks_of_two_and_three_dimensions(f: &Fixture) {
    use_every_operation(f, &[[16, 16, 1], [7, 9, 1], [3, 5, 6]].map(|block| (block, 0, 0)));
}

fn teams_whose_other_threads_have_exited(f: &Fixture) {
    let absences = [(1, 0), (0xaaaa_aaaa, 0), (0x7fff_ffff, 0), (0x00ff_ff0f, 0), (0, 0b0101), (0x0f0f_0f0f, 0b1001)];
    use_every_operation(f, &absences.map(|(lanes, warps)| ([128, 1, 1], lanes, warps)));
}

/// One team of `threads` is made inside a branch that parts them at each of `splits`, with all of them and with some
/// exited. Every thread must get the same refusal of a null handle, and then the same fetched value.
fn diverge(f: &Fixture, level: Level, threads: u32, splits: &[u64]) {
    const FIRST: u64 = 0x1234_5678_9abc_def0;
    let pair = Pair::new(f, 8);
    let Pair { sender, link, signals, to_signals, .. } = &pair;
    let ready_bits = sender.zeros(u64::from(threads) * 8);
    signals.set_word(0, FIRST);
    let mut count = FIRST;
    for (absent_lanes, &split) in [0, 0x0100_0011].into_iter().flat_map(|lanes| splits.iter().map(move |s| (lanes, s)))
    {
        let shape = Shape { block: [threads, 1, 1], absent_lanes, ..teams(level, 1) };
        ready_bits.fill(ZEROS);
        let launch = sender.start_teams(shape, |_, p| {
            p.diverge(level, split, ready_bits.at(0), Place::default()).gives(Status::InvalidArgument);
            p.diverge(level, split, ready_bits.at(0), to_signals.at(0)).returns(count);
            p.flush(link.handle);
        });
        launch.join().unwrap_or_else(|fault| panic!("with a branch at thread {split}: {fault}"));
        count += 1;
        assert_eq!(signals.word(0), count, "with a branch at thread {split}");
        let took_branch = |thread: u32| u64::from(thread) < split && shape.team_of(0, thread).is_some();
        let wanted: Vec<_> =
            (0..threads).map(|thread| if took_branch(thread) { u64::from(thread) + 1 } else { 0 }).collect();
        assert_eq!(ready_bits.words(0, threads.into()), wanted, "with a branch at thread {split}");
    }
}

fn divergent_threads_share_one_block_call(f: &Fixture) {
    let (between_warps, inside_a_warp) = ([64, 224], [1, 13, 100]);
    diverge(f, Level::Block, 256, &[&between_warps[..], &inside_a_warp].concat());
}

fn divergent_lanes_share_one_warp_call(f: &Fixture) {
    diverge(f, Level::Warp, 32, &[1, 13, 31]);
}
