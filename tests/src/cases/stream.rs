//! Operations that take their turn in a CUDA stream.

use std::thread::sleep;

use peal::Status;
use peal_test_kernels::Level;

use super::lists::verify_only;
use super::{BRIEF, DATA, Pair, ZEROS};
use crate::fixture::{Device, Fixture, Setup};
use crate::launch::finish;
use crate::protocol::Memory;
use crate::rank::{Region, form_group};

cases! {
    a_wait_holds_back_the_put_behind_it: on_gpu,
    a_timeout_holds_back_puts_until_it_is_taken: on_gpu,
    the_next_call_returns_a_timeout_that_was_not_taken: on_gpu,
    the_stream_goes_on_only_when_the_source_is_free: on_gpu,
    a_graph_moves_other_pages_on_each_replay: on_gpu,
    an_invalid_index_moves_nothing: on_gpu,
    a_get_a_flush_and_a_barrier_hold_back_what_follows: on_gpu,
    aborting_ends_a_wait_on_a_stream: |device, setup| on_gpu(device, setup) && super::loopback(device, setup),
}

fn on_gpu(device: Device, _: &Setup) -> bool {
    device == Device::Gpu
}

/// The target's stream sends back what it waited for. The longest put is cut into slices for several blocks.
fn a_wait_holds_back_the_put_behind_it(f: &Fixture) {
    const LONGEST: u64 = 300_001;
    let forth = Pair::new(f, LONGEST + 8);
    let back = Pair::between(&forth.target, &forth.sender, LONGEST + 8);
    for (count, bytes) in (1..).zip([0, 7409, LONGEST]) {
        forth.target.enqueue(|p| {
            p.wait(forth.signals.at(0), count);
            p.put_signal(back.to_data.at(5), forth.data.at(3), bytes, back.to_signals.at(0)).channel(2);
        });
        let checking = forth.sender.start(Level::Block, |p| {
            p.wait(back.signals.at(0), count).within(BRIEF).gives(Status::TimedOut);
            p.mark(1);
            p.wait(back.signals.at(0), count).returns(count);
            p.verify(back.data.at(5), bytes, DATA, 0);
            p.verify(back.data.at(5 + bytes), LONGEST + 3 - bytes, ZEROS, 0);
        });
        checking.await_mark(1);
        forth
            .sender
            .enqueue(|p| _ = p.put_signal(forth.to_data.at(3), forth.source.at(0), bytes, forth.to_signals.at(0)));
        finish([checking]);
        assert_eq!([&forth.sender, &forth.target].map(|rank| rank.drain()), [Ok(()); 2], "{bytes} bytes");
    }
}

fn a_timeout_holds_back_puts_until_it_is_taken(f: &Fixture) {
    // Long enough to be cut into slices.
    let Pair { sender, link, source, data, signals, to_data, to_signals, .. } = Pair::new(f, 300_000);
    let unset = sender.zeros(8);
    let put_and_count = |waits: bool| {
        sender.enqueue(|p| {
            if waits {
                p.wait(unset.at(0), 1).within(BRIEF * 40);
            }
            p.put_signal(to_data.at(0), source.at(0), data.len, to_signals.at(0));
        });
        let outcome = sender.drain();
        sender.run(Level::Thread, |p| _ = p.flush(link.handle));
        (outcome, signals.word(0))
    };
    assert_eq!(put_and_count(true), (Err(Status::TimedOut), 0));
    data.assert_holds(ZEROS);
    assert_eq!(put_and_count(false), (Ok(()), 1));
    data.assert_holds(DATA);
}

fn the_next_call_returns_a_timeout_that_was_not_taken(f: &Fixture) {
    let Pair { sender, source, to_data, to_signals, .. } = Pair::new(f, 64);
    let unset = sender.zeros(8);
    sender.enqueue(|p| _ = p.wait(unset.at(0), 1).within(BRIEF));
    sender.eventually("a wait was refused", || sender.try_enqueue(|p| _ = p.wait(unset.at(0), 0)).is_err());
    let put = sender.try_enqueue(|p| _ = p.put_signal(to_data.at(0), source.at(0), 64, to_signals.at(0)));
    assert_eq!([put, sender.destroy_context(), sender.drain()], [Err(Status::TimedOut); 3]);
    assert_eq!(sender.destroy_context(), Ok(()));
}

/// The stream's next operation overwrites the source.
fn the_stream_goes_on_only_when_the_source_is_free(f: &Fixture) {
    const BYTES: u64 = 16 << 20;
    let pair = Pair::new(f, BYTES);
    let Pair { sender, target, data, signals, to_data, to_signals, .. } = &pair;
    for memory in [Memory::Allocated, Memory::AllocatedHost] {
        pair.clear();
        let source = sender.zeros_in(memory, BYTES);
        source.fill(DATA);
        sender.enqueue(|p| {
            p.put_signal(to_data.at(0), source.at(0), BYTES, to_signals.at(0));
            p.fill(source.at(0), BYTES, ZEROS, 0);
        });
        assert_eq!(sender.drain(), Ok(()));
        target.run(Level::Block, |p| _ = p.wait(signals.at(0), 1));
        data.assert_holds(DATA);
        source.assert_holds(ZEROS);
    }
}

const PAGE: u64 = 20_000;
const PAGES: u64 = 40;

/// A list of all the pages between a pair's source and its data, which is prepared for the rest of the case.
fn prepare_pages<'a>(pair: &Pair<'a>, is_get: bool) -> Region<'a> {
    let Pair { sender, link, source, to_data, .. } = pair;
    let ends = |at| if is_get { (source.at(at), to_data.at(at), PAGE) } else { (to_data.at(at), source.at(at), PAGE) };
    let list = sender.store_list(Memory::AllocatedHost, &Vec::from_iter((0..PAGES).map(|page| ends(page * PAGE))));
    sender.prepare(|p| {
        _ = if is_get { p.get_list(list.at(0), PAGES) } else { p.put_list(list.at(0), PAGES) }.peer(link.handle)
    });
    list
}

fn set_indices(indices: &Region, to: [u32; 3], from: [u32; 3]) {
    indices.write(to.into_iter().chain(from).flat_map(u32::to_ne_bytes).collect());
}

/// The target's graph waits for each transfer, and answers. The sender's gets the pages back after that answer.
fn a_graph_moves_other_pages_on_each_replay(f: &Fixture) {
    let forth = Pair::new(f, PAGES * PAGE);
    let (back, Pair { sender, target, link, data, signals, to_signals, .. }) =
        (Pair::between(&forth.target, &forth.sender, 8), &forth);
    let (puts, indices, landing) = (prepare_pages(&forth, false), sender.zeros(24), sender.zeros(PAGES * PAGE));
    let elements =
        Vec::from_iter((0..PAGES).map(|page| (landing.at(page * PAGE), forth.to_data.at(page * PAGE), PAGE)));
    let (gets, get_indices) = (sender.store_list(Memory::AllocatedHost, &elements), sender.zeros(24));
    sender.prepare(|p| _ = p.get_list(gets.at(0), PAGES).peer(link.handle));
    target.capture(|p| {
        p.wait(signals.at(0), 1).signal(signals.at(8));
        p.signal_add(back.to_signals.at(0), 2);
    });
    sender.capture(|p| {
        p.window = indices.address;
        p.put_list(puts.at(0), PAGES).value(3).signal(to_signals.at(0)).channel(1);
        p.wait(back.signals.at(0), 2).signal(back.signals.at(8));
        p.window = get_indices.address;
        p.get_list(gets.at(0), PAGES).value(3).channel(1);
    });
    for replay in 1..=3 {
        let (to, from) = ([replay, 10 + replay, 39], [30 - replay, 0, 5 * replay]);
        data.fill(ZEROS);
        landing.fill(ZEROS);
        set_indices(&indices, to, from);
        set_indices(&get_indices, to, to);
        target.replay();
        sleep(BRIEF);
        assert_eq!(back.signals.word(0), u64::from(2 * replay - 2), "the target's wait did not hold");
        sender.replay();
        assert_eq!([sender, target].map(|rank| rank.drain()), [Ok(()); 2]);
        let moved = to.into_iter().zip(from).map(|(to, from)| (u64::from(to) * PAGE, u64::from(from) * PAGE, PAGE));
        target.run(Level::Block, |p| verify_only(p, data, DATA, moved.clone()));
        sender.run(Level::Block, |p| verify_only(p, &landing, DATA, moved.clone()));
    }
}

fn an_invalid_index_moves_nothing(f: &Fixture) {
    let pair = Pair::new(f, PAGES * PAGE);
    let Pair { sender, link, source, data, signals, to_signals, .. } = &pair;
    let (lists, indices) = ([false, true].map(|is_get| prepare_pages(&pair, is_get)), sender.zeros(24));
    for (is_get, to, from) in [(false, [0, 1, 40], [0, 1, 2]), (true, [0, 1, 2], [0, u32::MAX, 2])] {
        set_indices(&indices, to, from);
        sender.enqueue(|p| {
            p.window = indices.address;
            let line = if is_get { p.get_list(lists[1].at(0), PAGES) } else { p.put_list(lists[0].at(0), PAGES) };
            line.value(3).signal(to_signals.at(0));
        });
        assert_eq!(sender.drain(), Err(Status::OutOfRange));
    }
    sender.run(Level::Thread, |p| _ = p.flush(link.handle));
    assert_eq!(signals.word(0), 0);
    data.assert_holds(ZEROS);
    source.assert_holds(DATA);
}

/// Rank 0 reads rank 1's bytes, which that clears after a barrier. Then it defers a put, which its flush sends.
fn a_get_a_flush_and_a_barrier_hold_back_what_follows(f: &Fixture) {
    const BYTES: u64 = 300_001;
    let [reader, owner] = &form_group([&f.rank(), &f.rank()]);
    let (landing, theirs) = (reader.rank.zeros(BYTES), owner.rank.pattern(BYTES, DATA));
    let (link, import) = (&reader.links[1], reader.links[1].import(&theirs));
    owner.rank.enqueue(|p| {
        p.barrier(owner.group).number(3);
        p.fill(theirs.at(0), BYTES, ZEROS, 0);
    });
    sleep(BRIEF);
    reader.rank.enqueue(|p| _ = p.get(landing.at(0), import.at(0), BYTES).channel(2));
    assert_eq!(reader.rank.drain(), Ok(()));
    landing.assert_holds(DATA);
    reader.rank.enqueue(|p| _ = p.barrier(reader.group).number(3));
    assert_eq!([reader, owner].map(|member| member.rank.drain()), [Ok(()); 2]);
    theirs.assert_holds(ZEROS);

    reader.rank.run(Level::Thread, |p| _ = p.put_value(import.at(0), 9, 8).channel(1).defer());
    reader.rank.enqueue(|p| _ = p.flush(link.handle).channel(1));
    assert_eq!((reader.rank.drain(), theirs.word(0)), (Ok(()), 9));
}

fn aborting_ends_a_wait_on_a_stream(f: &Fixture) {
    let rank = f.rank();
    let unset = rank.zeros(8);
    rank.enqueue(|p| _ = p.wait(unset.at(0), 1));
    sleep(BRIEF);
    rank.set_aborted(true);
    assert_eq!(rank.drain(), Err(Status::Aborted));
}
