//! Puts and waits that take their turn in a CUDA stream.

use std::thread::sleep;

use peal::Status;
use peal_test_kernels::Level;

use super::{BRIEF, DATA, Pair, ZEROS};
use crate::fixture::{Device, Fixture, Setup};
use crate::launch::finish;

cases! {
    a_wait_holds_back_the_put_behind_it: on_gpu,
    a_timeout_holds_back_signals_until_it_is_taken: on_gpu,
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

fn a_timeout_holds_back_signals_until_it_is_taken(f: &Fixture) {
    let Pair { sender, link, source, data, signals, to_data, to_signals, .. } = Pair::new(f, 64);
    let unset = sender.zeros(8);
    let put_and_count = || {
        sender.enqueue(|p| _ = p.put_signal(to_data.at(0), source.at(0), 64, to_signals.at(0)));
        let outcome = sender.drain();
        sender.run(Level::Thread, |p| _ = p.flush(link.handle));
        (outcome, signals.word(0))
    };
    sender.enqueue(|p| _ = p.wait(unset.at(0), 1).within(BRIEF));
    assert_eq!(put_and_count(), (Err(Status::TimedOut), 0));
    assert_eq!(put_and_count(), (Ok(()), 1));
    data.assert_holds(DATA);
}

fn aborting_ends_a_wait_on_a_stream(f: &Fixture) {
    let rank = f.rank();
    let unset = rank.zeros(8);
    rank.enqueue(|p| _ = p.wait(unset.at(0), 1));
    sleep(BRIEF);
    rank.set_aborted(true);
    assert_eq!(rank.drain(), Err(Status::Aborted));
}
