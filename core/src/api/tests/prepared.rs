//! Prepared lists, from the host and on a stream of the fake GPU.

use super::lists::{Ends, default_over, fake_process};
use super::*;
use crate::{HostElement, ListOptions, PreparedList, RawStream, Status};

const PAGE: u64 = 5000;
const THEIRS: [u32; 3] = [7, 0, 3];
const OURS: [u32; 3] = [1, 6, 2];

/// Eight pages at each end: the peer's, and this rank's. With `is_uneven` each has a ninth, which is shorter.
fn prepare(ends: &Ends, is_uneven: bool) -> (PreparedList, PreparedList) {
    let pages = || (0..8).map(|nth| (nth * PAGE, PAGE)).chain(is_uneven.then_some((8 * PAGE, 9)));
    let theirs = ends.peer.prepare(pages().map(|(offset, bytes)| (&ends.to, offset, bytes))).unwrap();
    (theirs, ends.contexts.0.prepare(pages().map(|(offset, bytes)| (&ends.source, offset, bytes))).unwrap())
}

fn chosen(ends: &Ends) -> Vec<HostElement<'_>> {
    THEIRS
        .iter()
        .zip(OURS)
        .map(|(&to, from)| ends.element(u64::from(to) * PAGE, u64::from(from) * PAGE, PAGE))
        .collect()
}

/// Asserts that `transfer` puts the chosen pages, and gets them back to where they came from.
fn assert_round_trip(ends: &Ends, is_uneven: bool, transfer: impl Fn(&PreparedList, &[u32], &PreparedList, &[u32])) {
    let (theirs, ours) = prepare(ends, is_uneven);
    transfer(&theirs, &THEIRS, &ours, &OURS);
    assert_eq!(ends.signal.wait_signal(8, crate::Compare::Ne, 0, PATIENCE), Ok(1));
    OURS.iter().for_each(|&page| ends.source.write(u64::from(page) * PAGE, &[0; PAGE as usize]).unwrap());
    transfer(&ours, &OURS, &theirs, &THEIRS);
    assert!(contents(&ends.source) == pattern(ends.source.len() as usize, 0));
    ends.take(&chosen(ends));
}

/// The fake driver runs what it is given at once.
fn on_stream(ends: &Ends, dst: &PreparedList, to: &[u32], src: &PreparedList, from: &[u32]) -> crate::Result<()> {
    let indices = ends.contexts.0.alloc(64).unwrap();
    indices.write(0, zerocopy::IntoBytes::as_bytes(&[to, from].concat()[..])).unwrap();
    let (first, stream) = (indices.as_ptr().cast::<u32>(), RawStream::from(std::ptr::null_mut()));
    // SAFETY: all that it names outlasts the call.
    unsafe { dst.stream_transfer(first, src, first.add(to.len()), to.len() as u32, ends.signalled(), stream) }?;
    ends.contexts.0.stream_take_failure()
}

#[test]
fn pages_go_both_ways_on_every_path_with_any_memory() {
    let (machine, process) = fake_process();
    for (path, bits) in PATHS.into_iter().flat_map(|path| (0..8).map(move |bits| (path, bits))) {
        let open = || Ends::on_gpu(path, &process, (bits & 1 != 0, bits & 2 != 0), 9 * PAGE);
        for ends in [open(), Ends::on_cpu(path, 9 * PAGE)] {
            assert_round_trip(&ends, bits & 4 != 0, |dst, to, src, from| {
                let posted = dst.transfer(to, src, from, ends.signalled().no_immediate_completion()).unwrap();
                let request = posted.request.unwrap();
                assert_eq!((posted.protocol, request.wait(PATIENCE)), (default_over(path), Ok(())));
                assert_eq!(request.stats().unwrap().bytes, 3 * PAGE);
            });
        }
        let ends = open();
        assert_round_trip(&ends, bits & 4 != 0, |dst, to, src, from| on_stream(&ends, dst, to, src, from).unwrap());
    }
    assert_eq!((machine.violations(), process.leaks()), (vec![], vec![]));
}

#[test]
fn an_invalid_index_or_list_sends_nothing() {
    let (_, process) = fake_process();
    for (path, is_uneven) in PATHS.into_iter().flat_map(|path| [(path, false), (path, true)]) {
        let ends = Ends::on_gpu(path, &process, (true, true), 9 * PAGE);
        let ((theirs, ours), (_, foreign)) = (prepare(&ends, is_uneven), prepare(&Ends::on_cpu(path, 9 * PAGE), false));
        let ninth = if is_uneven { Status::InvalidArgument } else { Status::OutOfRange };
        for (dst, to, src, from, status) in [
            (&theirs, [0, 9], &ours, [0, 1], Status::OutOfRange),
            (&theirs, [0, 1], &ours, [0, u32::MAX], Status::OutOfRange),
            (&ours, [0, 9], &theirs, [0, 1], Status::OutOfRange),
            (&theirs, [0, 8], &ours, [0, 1], ninth),
            (&theirs, [0, 1], &theirs, [2, 3], Status::InvalidArgument),
            (&ours, [0, 1], &ours, [2, 3], Status::InvalidArgument),
            (&theirs, [0, 1], &foreign, [0, 1], Status::InvalidArgument),
        ] {
            let refusals =
                [dst.transfer(&to, src, &from, ends.signalled()).map(drop), on_stream(&ends, dst, &to, src, &from)];
            assert_eq!(refusals.map(|it| it.unwrap_err().status()), [status; 2], "{to:?} from {from:?}");
        }
        assert_eq!(theirs.transfer(&[0], &ours, &[], ends.signalled()).unwrap_err().status(), Status::InvalidArgument);
        let (pageable, stream) = ([0], RawStream::from(std::ptr::null_mut()));
        // SAFETY: nothing is launched.
        let refused =
            unsafe { theirs.stream_transfer(pageable.as_ptr(), &ours, pageable.as_ptr(), 1, ends.signalled(), stream) };
        assert!(refused.unwrap_err().to_string().contains("pinned memory"));
        ends.peer.flush(0, PATIENCE).unwrap();
        assert!(ends.signal.signal_read(8) == Ok(0) && contents(&ends.source) == pattern(9 * PAGE as usize, 0));
        ends.take(&[]);
    }
}

#[test]
fn a_page_outside_its_region_or_of_another_owner_is_refused() {
    let (ends, other) = (Ends::on_cpu(Path::Mapped, 64), Ends::on_cpu(Path::Mapped, 64));
    for (refused, status) in [
        (ends.contexts.0.prepare([(&ends.source, 0, 8), (&ends.source, 60, 8)]), Status::OutOfRange),
        (ends.contexts.0.prepare([(&ends.source, 0, 8), (&other.source, 0, 8)]), Status::InvalidArgument),
        (ends.peer.prepare([(&ends.to, 0, 8), (&ends.to, 8, u64::MAX)]), Status::OutOfRange),
        (ends.peer.prepare([(&ends.to, 0, 8), (&other.to, 0, 8)]), Status::InvalidArgument),
    ] {
        let error = refused.unwrap_err();
        assert!(error.status() == status && error.to_string().contains("page 1"), "{error}");
    }
}

#[test]
fn pages_of_the_same_memory_must_not_overlap() {
    let (_, process) = fake_process();
    let ends = Ends::on_gpu(Path::Mapped, &process, (true, true), 64);
    let peer = ends.contexts.0.connect(&ends.contexts.0.address()).unwrap();
    let own = peer.import(&ends.source.key().unwrap()).unwrap();
    let (theirs, ours) =
        (peer.prepare([(&own, 8, 16)]).unwrap(), ends.contexts.0.prepare([(&ends.source, 0, 16)]).unwrap());
    assert!(theirs.transfer(&[0], &ours, &[0], ListOptions::default()).unwrap_err().to_string().contains("overlap"));
}

#[test]
fn a_list_goes_stale_with_any_of_its_objects() {
    let (_, process) = fake_process();
    for (path, object) in PATHS.into_iter().flat_map(|path| (0..4).map(move |object| (path, object))) {
        let ends = Ends::on_gpu(path, &process, (true, true), 9 * PAGE);
        let (theirs, ours) = prepare(&ends, false);
        let Ends { to, peer, source, mut target, .. } = ends;
        match object {
            0 => drop(to),
            1 => drop(peer),
            2 => drop(source),
            _ => assert_eq!(target.deregister().unwrap_err().status(), Status::Busy),
        }
        let refused = theirs.transfer(&THEIRS, &ours, &OURS, ListOptions::default());
        assert_eq!(refused.unwrap_err().status(), Status::StaleHandle, "object {object} on {path}");
    }
}
