//! What stream-ordered operations check before they launch. The fake driver panics at a launch of their kernels.

use super::lists::Ends;
use super::verbs::{ON_GPU, Rig};
use super::*;
use crate::{Compare, Import, RawStream, Region, SignalOp, Status};

#[test]
fn bad_arguments_fail_at_the_call_and_launch_nothing() {
    let (rig, stream) = (Rig::new(), RawStream::from(std::ptr::null_mut()));
    let ends = Ends::new((rig.context(&[ON_GPU]), rig.context(&[ON_GPU])), (true, true), 64);
    let second = ends.contexts.0.connect(&ends.contexts.1.address()).unwrap();
    let strangers = second.import(&ends.signal.key().unwrap()).unwrap();
    let put = |to, src: &Region, from, signal: &Import, at, channel| {
        // SAFETY: nothing is launched.
        unsafe { ends.to.stream_put_signal(to, src, from, 8, signal, at, SignalOp::Add, 1, channel, stream) }
    };
    // SAFETY: as above.
    let wait = |at| unsafe { ends.target.stream_wait_signal(at, Compare::Ge, 1, PATIENCE, stream) };
    let Ends { source, target, flag, .. } = &ends;
    let refusals = [
        (put(57, source, 0, flag, 0, 0), Status::OutOfRange),
        (put(0, source, u64::MAX, flag, 0, 0), Status::OutOfRange),
        (put(0, source, 0, flag, 16, 0), Status::OutOfRange),
        (put(0, source, 0, flag, 4, 0), Status::Misaligned),
        (put(0, source, 0, flag, 0, 2), Status::BadChannel),
        (put(0, target, 0, flag, 0, 0), Status::InvalidArgument),
        (put(0, source, 0, &strangers, 0, 0), Status::InvalidArgument),
        (wait(64), Status::OutOfRange),
        (wait(4), Status::Misaligned),
    ];
    for (nth, (outcome, status)) in refusals.into_iter().enumerate() {
        assert_eq!(outcome.map_err(|error| error.status()), Err(status), "call {nth}");
    }
    assert_eq!(ends.contexts.0.stream_take_failure(), Ok(()));
}
