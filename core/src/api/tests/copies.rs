//! The host's mapped copies on the fake GPU: one launch for each list, and what happens when that cannot start.

use std::sync::{Arc, Mutex};

use super::lists::{Ends, fake_process};
use super::*;
use crate::ListProtocol::{Batch, PerElement};
use crate::internals::bounced_pieces;
use crate::sys::cuda::Code;
use crate::sys::cuda::fake::{CopyLaunch, Process};
use crate::{Compare, ListOptions, Status, Strides};

/// From now on, launches of the copy kernel wait in the result.
fn fill_the_gpu(process: &Process) -> Arc<Mutex<Vec<CopyLaunch>>> {
    let queued = Arc::<Mutex<Vec<_>>>::default();
    let stream = queued.clone();
    // SAFETY: these are that kernel's parameters.
    process.define_kernel("peal_copy_list", move |it| stream.lock().unwrap().push(unsafe { CopyLaunch::new(it) }));
    queued
}

#[test]
fn a_list_of_any_length_is_one_launch_and_separate_puts_one_each() {
    let (_, process) = fake_process();
    let ends = Ends::on_gpu(Path::Mapped, &process, (true, true), 1 << 20);
    // The longest needs more pinned memory than a context starts with.
    for (lengths, protocol, launches) in
        [(vec![100, 0, 200], Batch, 1), (vec![1; 100_000], Batch, 1), (vec![9; 3], PerElement, 3)]
    {
        let list = ends.list(&lengths);
        process.take_calls();
        let posted = ends.peer.put_list(&list, ListOptions::default().protocol(protocol)).unwrap();
        posted.request.unwrap().wait(PATIENCE).unwrap();
        assert_eq!((process.count("cuLaunchKernel"), process.count("cuMemcpyAsync")), (launches, 0));
        ends.take(&list);
    }
}

#[test]
fn copies_go_through_host_memory_while_the_gpu_is_full() {
    let (machine, process) = fake_process();
    let ends = Ends::on_gpu(Path::Mapped, &process, (true, true), 1 << 20);
    let (queued, bounced) = (fill_the_gpu(&process), || bounced_pieces(&ends.contexts.0).unwrap());
    let list = ends.list(&[5, 600_000, 0, 70]);
    ends.assert_carries(&list, None, Batch);
    assert_eq!(bounced(), 10, "five pieces each way");

    let strides = Strides { dst_stride: 100, src_stride: 50, bytes: 20, count: 70 };
    ends.to.put_strided(0, &ends.source, 0, strides, ListOptions::default()).unwrap();
    ends.to.put(9000, &ends.source, 3, 40, 0, PROMPT).and_then(|()| ends.peer.flush(0, PATIENCE)).unwrap();
    let rows = (0..70).map(|nth| ends.element(nth * 100, nth * 50, 20));
    ends.take(&Vec::from_iter(rows.chain([ends.element(9000, 3, 40)])));

    // Only the first was launched. It must not copy now that its sources have changed.
    let [late] = queued.lock().unwrap()[..] else { panic!("a launch was made behind one that could not start") };
    // SAFETY: its context is alive.
    assert!(!unsafe { late.run() });
    ends.take(&[]);
    process.define_library_kernels();
    let before = bounced();
    ends.assert_carries(&list, None, Batch);
    assert_eq!(bounced(), before);
    drop(list);
    drop(ends);
    assert_eq!((machine.violations(), process.leaks()), (vec![], vec![]));
}

#[test]
fn a_signal_and_a_region_s_end_wait_for_a_copy() {
    let (_, process) = fake_process();
    let ends = Ends::on_gpu(Path::Mapped, &process, (true, true), 4096);
    let (_queued, source) = (fill_the_gpu(&process), ends.contexts.0.alloc(4096).unwrap());
    source.write(0, &pattern(4096, 0)).unwrap();
    let list = ends.list(&[100, 200]);
    ends.peer.put_list(&list, ListOptions::default()).unwrap();
    ends.flag.signal_add(8, 1, 0, PROMPT).unwrap();
    ends.signal.wait_signal(8, Compare::Eq, 1, PATIENCE).unwrap();
    ends.take(&list);

    ends.peer.put_list(&[crate::HostElement { src: &source, ..list[0] }], ListOptions::default()).unwrap();
    source.destroy().unwrap();
    ends.take(&list[..1]);
}

#[test]
fn a_copy_that_fails_is_an_error_and_holds_back_the_signal() {
    let (_, process) = fake_process();
    let ends = Ends::on_gpu(Path::Mapped, &process, (true, true), 4096);
    process.fail("cuLaunchKernel", 1, Code::INVALID_VALUE);
    ends.assert_refuses(&ends.list(&[100, 200]), ends.signalled(), Status::Driver, "cuLaunchKernel");

    let ends = Ends::on_gpu(Path::Loopback, &process, (true, true), 4096);
    process.fail("cuMemcpyAsync", 1, Code::INVALID_VALUE);
    let request = ends.peer.put_list(&ends.list(&[100, 200]), ends.signalled()).unwrap().request.unwrap();
    assert_eq!(request.wait(PATIENCE).unwrap_err().status(), Status::Driver);
    assert!(ends.flag.signal_add(8, 1, 0, PROMPT).is_err() && ends.peer.flush(0, PATIENCE).is_err());
    assert_eq!(ends.signal.signal_read(8), Ok(0));
}
