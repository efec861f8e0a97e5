//! Puts and waits that take their turn in a CUDA stream.

use std::thread::sleep;

use peal::Status;
use peal_test_kernels::Level;

use super::{BRIEF, DATA, Pair, ZEROS};
use crate::fixture::{Device, Fixture, Setup};
use crate::launch::finish;
use crate::protocol::Memory;

cases! {
    a_wait_holds_back_the_put_behind_it: on_gpu,
    a_timeout_holds_back_puts_until_it_is_taken: on_gpu,
    the_next_call_returns_a_timeout_that_was_not_taken: on_gpu,
    the_stream_goes_on_only_when_the_source_is_free: on_gpu,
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

fn aborting_ends_a_wait_on_a_stream(f: &Fixture) {
    let rank = f.rank();
    let unset = rank.zeros(8);
    rank.enqueue(|p| _ = p.wait(unset.at(0), 1));
    sleep(BRIEF);
    rank.set_aborted(true);
    assert_eq!(rank.drain(), Err(Status::Aborted));
}
