//! List gets at every level, and the host's lists: plain and prepared, with requests and notifications.

use std::thread::sleep;

use peal::{ListProtocol, Path, Status};
use peal_test_kernels::{Level, Place, Shape};

use super::lists::{scatter, verify_only};
use super::{BRIEF, DATA, LEVELS, Pair, ZEROS, always, full_speed};
use crate::fixture::{Device, Fixture};
use crate::launch::{finish, teams};
use crate::protocol::{Command, Memory};

cases! {
    a_list_get_fetches_exactly_its_elements: always,
    an_invalid_list_get_fetches_nothing: full_speed,
    the_host_s_lists_come_before_their_signals_and_notifications: always,
    a_list_is_not_held_up_by_a_kernel_that_fills_the_gpu: |device, setup| {
        device == Device::Gpu && full_speed(device, setup) && super::mapped(device, setup) && setup.has_messages()
    },
}

fn protocol_of(f: &Fixture) -> u64 {
    let is_batch = f.setup.path == Path::Mapped || !f.setup.has_messages();
    (if is_batch { ListProtocol::Batch } else { ListProtocol::Emulation }) as u64
}

fn a_list_get_fetches_exactly_its_elements(f: &Fixture) {
    let (written, span) = scatter([0, 1, 3, 17, 64, 65, 4097, 0, 8193, 70_011].into_iter().chain([5; 40]));
    let (sender, target) = (f.rank_with(&[("queue_depth", "32")]), f.rank());
    let Pair { link, source: landing, data, signals, to_data, to_signals, .. } = Pair::between(&sender, &target, span);
    data.fill(DATA);
    let elements = Vec::from_iter(written.iter().map(|&(to, from, bytes)| (landing.at(to), to_data.at(from), bytes)));
    let list = sender.store_list(Memory::AllocatedHost, &elements);
    for (level, is_prepared) in LEVELS.map(|level| (level, false)).into_iter().chain([(Level::Host, true)]) {
        landing.fill(ZEROS);
        sender.run(level, |p| {
            let line = p.get_list(list.at(0), written.len() as u64).signal(to_signals.at(0)).channel(1);
            if level == Level::Host {
                // Its request stands in for the flush.
                line.peer(link.handle).prepared(is_prepared).within(f.patience()).returns(protocol_of(f));
            } else {
                p.flush(link.handle).channel(1);
            }
            verify_only(p, &landing, DATA, written.iter().copied());
            p.flush(link.handle).channel(1);
        });
    }
    assert_eq!(signals.word(0), 5);
}

fn an_invalid_list_get_fetches_nothing(f: &Fixture) {
    let pair = Pair::new(f, 4096);
    let Pair { sender, link, source: landing, signals, to_data, to_signals, .. } = &pair;
    let stranger = Pair::between(sender, &f.rank(), 4096);
    let (to, from) = (landing.at(0), to_data.at(0));
    for (bad, status) in [
        ((landing.at(4089), from, 8), Status::OutOfRange),
        ((to, to_data.at(4097), 0), Status::OutOfRange),
        ((to, stranger.to_data.at(0), 8), Status::InvalidArgument),
    ] {
        let list = sender.store_list(Memory::AllocatedHost, &[vec![(to, from, 100); 70], vec![bad]].concat());
        for level in LEVELS {
            sender.run(level, |p| {
                p.get_list(list.at(0), 71).peer(link.handle).signal(to_signals.at(0)).gives(status);
                p.flush(link.handle);
            });
        }
    }
    sender.run(Level::Warp, |p| _ = p.get_list(Place::default(), 1).gives(Status::InvalidArgument));
    landing.assert_holds(DATA);
    assert_eq!(signals.word(0), 0);
}

/// The sender waits for nothing between its calls. The list is several queues long.
fn the_host_s_lists_come_before_their_signals_and_notifications(f: &Fixture) {
    let (written, span) = scatter((0..f.long_run(150).max(40)).map(|nth| [3000, 1, 0, 20_000, 64][nth as usize % 5]));
    let (sender, target) = (f.rank_with(&[("queue_depth", "16")]), f.rank());
    let Pair { link, source, data, signals, to_data, to_signals, .. } = Pair::between(&sender, &target, span);
    let elements = Vec::from_iter(written.iter().map(|&(to, from, bytes)| (to_data.at(to), source.at(from), bytes)));
    let (list, count) = (sender.store_list(Memory::AllocatedHost, &elements), written.len() as u64);
    sender.prepare(|p| _ = p.put_list(list.at(0), count).peer(link.handle));
    for (round, is_prepared) in (1..=3).zip([false, true, false]) {
        data.fill(ZEROS);
        let receiving = target.start(if round == 3 { Level::Host } else { Level::Block }, |p| {
            match round {
                3 => p.take_notification(data.at(0)).returns(77),
                _ => p.wait(signals.at(0), round),
            };
            verify_only(p, &data, DATA, written.iter().copied());
        });
        let sending = sender.start(Level::Host, |p| {
            let line = p.put_list(list.at(0), count).peer(link.handle).prepared(is_prepared).returns(protocol_of(f));
            match round {
                1 => line.signal(to_signals.at(0)),
                2 => p.signal_add(to_signals.at(0), 1),
                _ => line.value(77),
            };
        });
        finish([sending, receiving]);
    }
    sender.run(Level::Host, |p| _ = p.notify(link.handle, 78));
    target.run(Level::Host, |p| _ = p.take_notification(data.at(0)).returns(78));
}

/// Blocks of one warp leave no room for any other, and they all wait for the list.
fn a_list_is_not_held_up_by_a_kernel_that_fills_the_gpu(f: &Fixture) {
    let ((written, span), rank) = (scatter([300_000, 7, 4096]), f.rank());
    let Pair { link, source, data, signals, to_data, to_signals, .. } = Pair::between(&rank, &rank, span);
    let elements = Vec::from_iter(written.iter().map(|&(to, from, bytes)| (to_data.at(to), source.at(from), bytes)));
    let list = rank.store_list(Memory::AllocatedHost, &elements);
    let put = || {
        rank.run(Level::Host, |p| {
            p.put_list(list.at(0), 3).peer(link.handle).signal(to_signals.at(0)).within(f.patience());
        });
        rank.site.call::<u64>(Command::CountBounced(rank.context))
    };
    let waiting = rank.start_teams(Shape { block: [32, 1, 1], ..teams(Level::Block, 8192) }, |team, p| {
        if team == 0 {
            p.mark(1);
        }
        p.wait(signals.at(0), 1);
    });
    waiting.await_mark(1);
    sleep(BRIEF);
    assert_eq!(put(), 4, "the pieces that went through host memory");
    finish([waiting]);
    rank.run(Level::Block, |p| verify_only(p, &data, DATA, written.iter().copied()));

    data.fill(ZEROS);
    assert_eq!(put(), 4, "with room on the GPU, none does");
    rank.run(Level::Block, |p| verify_only(p, &data, DATA, written.iter().copied()));
}
