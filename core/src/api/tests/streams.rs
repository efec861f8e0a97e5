//! Stream-ordered operations on the fake driver, which runs each at once.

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
    rig.process.take_calls();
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
    // SAFETY: as above.
    let others = unsafe {
        [
            (source.stream_get(57, &ends.to, 0, 8, 0, stream), Status::OutOfRange),
            (source.stream_get(0, &ends.to, 0, 8, 2, stream), Status::BadChannel),
            (flag.stream_signal(4, SignalOp::Add, 1, 0, stream), Status::Misaligned),
            (target.stream_wait_count(0, 64, 1, PATIENCE, stream), Status::OutOfRange),
            (target.stream_wait_count(8, 8, 1, PATIENCE, stream), Status::InvalidArgument),
            (ends.peer.stream_flush(2, PATIENCE, stream), Status::BadChannel),
        ]
    };
    assert_eq!(rig.process.count("cuLaunchKernel"), 0);
    for (nth, (outcome, status)) in refusals.into_iter().chain(others).enumerate() {
        assert_eq!(outcome.map_err(|error| error.status()), Err(status), "call {nth}");
    }
    assert_eq!(ends.contexts.0.stream_take_failure(), Ok(()));
}

#[test]
fn a_get_a_signal_a_flush_and_a_counted_wait_do_their_work() {
    let ((_, process), stream) = (super::lists::fake_process(), RawStream::from(std::ptr::null_mut()));
    for path in PATHS {
        let ends = Ends::on_gpu(path, &process, (true, true), 300_000);
        let (words, brief) = (&ends.signal, Duration::from_millis(5));
        ends.target.write(0, &pattern(300_000, 5)).unwrap();
        // SAFETY: each has run when its call returns.
        unsafe {
            ends.source.stream_get(0, &ends.to, 0, 300_000, 1, stream).unwrap();
            assert!(contents(&ends.source) == pattern(300_000, 5) && ends.to.path() == path);
            for count in [2, 4] {
                ends.flag.stream_signal(0, SignalOp::Add, 2, 1, stream).unwrap();
                ends.peer.stream_flush(crate::ALL_CHANNELS, PATIENCE, stream).unwrap();
                words.stream_wait_count(0, 8, 2, brief, stream).unwrap();
                assert_eq!((ends.contexts.1.stream_take_failure(), words.signal_read(8)), (Ok(()), Ok(count)));
            }
            words.stream_wait_count(0, 8, 2, brief, stream).unwrap();
        }
        let error = ends.contexts.1.stream_take_failure().unwrap_err();
        assert!(error.status() == Status::TimedOut && error.to_string().contains("wanted >= 6 and saw 4"), "{error}");
        assert_eq!(ends.contexts.0.stream_take_failure(), Ok(()));
    }
}

#[test]
fn a_put_with_no_signal_moves_its_bytes_and_nothing_else() {
    let ((_, process), stream) = (super::lists::fake_process(), RawStream::from(std::ptr::null_mut()));
    for (path, bytes) in PATHS.into_iter().flat_map(|path| [0, 8, 300_000].map(|bytes| (path, bytes))) {
        let (ends, sent) = (Ends::on_gpu(path, &process, (true, true), 300_008), pattern(bytes, 5));
        ends.source.write(0, &sent).and(ends.target.write(0, &[0; 300_008])).unwrap();
        // SAFETY: each has run when its call returns.
        unsafe {
            ends.to.stream_put(8, &ends.source, 0, bytes as u64, 1, stream).unwrap();
            ends.peer.stream_flush(1, PATIENCE, stream).and(ends.contexts.0.stream_synchronize(stream)).unwrap();
        }
        ends.contexts.0.synchronize().and(ends.contexts.0.stream_take_failure()).unwrap();
        let mut arrived = vec![1; 300_008];
        ends.target.read(0, &mut arrived).unwrap();
        assert!(arrived == [&[0; 8], &sent[..], &vec![0; 300_000 - bytes]].concat(), "{bytes} bytes by {path:?}");
    }
}
