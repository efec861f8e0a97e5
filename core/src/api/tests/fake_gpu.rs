//! Contexts with a GPU, on the fake driver: staging, the inbox, delivery and short copies.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use peal_device::Thread;
use peal_device::internals::queue::Queue;

use super::*;
use crate::memory::MemoryBlock;
use crate::memory::tests::ReadOnlyFile;
use crate::proto::wire::key::Key;
use crate::proto::wire::share::{Handles, Share};
use crate::sys::cuda::fake::{Hardware, Machine, Process};
use crate::sys::cuda::{Code, Driver, Sharing};
use crate::sys::gdrcopy::stand_in::{Build, StandIn};
use crate::sys::stopwatch::nanoseconds;
use crate::{ALL_CHANNELS, Compare, MemoryKind, SignalOp, Status};

pub(super) fn process() -> (Machine, Arc<Process>) {
    let machine = Machine::new(Hardware::default());
    let process = machine.process();
    process.define_library_kernels();
    (machine, process)
}

pub(super) fn on_gpu(path: Path, process: &Arc<Process>) -> crate::Result<Context> {
    Context::with_driver(&Config { device: Device::Gpu(0), gdrcopy: Mode::No, ..config(path) }, process.clone())
}

#[test]
fn every_pair_of_memories_moves_more_than_staging_and_the_inbox_hold() {
    const LEN: u64 = 1_300_003;
    let (machine, process) = process();
    for path in PATHS {
        let (a, b) = (on_gpu(path, &process).unwrap(), on_gpu(path, &process).unwrap());
        let peer = a.connect(&b.address()).unwrap();
        let alloc =
            |context: &Context, on_gpu| if on_gpu { context.alloc(LEN + 32) } else { context.alloc_host(LEN + 32) };
        for (seed, (here, there)) in
            [(true, true), (true, false), (false, true), (false, false)].into_iter().enumerate()
        {
            let [source, back] = [(); 2].map(|()| alloc(&a, here).unwrap());
            let [target, signal] = [(); 2].map(|()| alloc(&b, there).unwrap());
            let [to, flag] = [&target, &signal].map(|region| peer.import(&region.key().unwrap()).unwrap());
            assert_eq!(to.path(), path);
            let data = pattern(LEN as usize, seed);
            source.write(3, &data).unwrap();

            to.put_signal(5, &source, 3, LEN, &flag, 8, SignalOp::Add, 7, 1, PROMPT).unwrap();
            assert_eq!(signal.wait_signal(8, Compare::Ne, 0, PATIENCE), Ok(7));
            assert!(contents(&target) == [&[0; 5], &data[..], &[0; 27]].concat(), "{path} {here} {there}");
            back.get(14, &to, 5, LEN, 0, PROMPT).unwrap();
            flag.put_value(17, 0x030201, 3, 0, PROMPT).unwrap();
            peer.flush(ALL_CHANNELS, PATIENCE).unwrap();
            assert!(contents(&back) == [&[0; 14], &data[..], &[0; 18]].concat(), "{path} {here} {there}");
            assert_eq!((flag.compare_swap(8, 7, 20, 0), flag.fetch_add(8, 2, 0)), (Ok(7), Ok(20)));
            assert_eq!((signal.signal_read(8), signal.signal_read(16)), (Ok(22), Ok(0x0302_0100)));
        }
    }
    assert_eq!((process.leaks(), machine.violations()), (vec![], vec![]));
}

#[test]
fn the_proxy_and_the_control_thread_never_call_the_driver() {
    let (_machine, process) = process();
    let callers = Arc::new(Mutex::new(std::collections::BTreeSet::new()));
    let seen = callers.clone();
    // Every use of the driver begins by making its context current.
    process.on_call("cuCtxPushCurrent", move || {
        seen.lock()
            .unwrap()
            .extend(std::thread::current().name().filter(|name| name.starts_with("peal-")).map(String::from));
    });
    let (a, b) = (on_gpu(Path::Tcp, &process).unwrap(), on_gpu(Path::Tcp, &process).unwrap());
    let (peer, source, mut target) =
        (a.connect(&b.address()).unwrap(), a.alloc(1 << 16).unwrap(), b.alloc(1 << 16).unwrap());
    let to = peer.import(&target.key().unwrap()).unwrap();
    to.put(0, &source, 0, 1 << 16, 0, PROMPT).unwrap();
    source.get(0, &to, 0, 1 << 16, 0, PROMPT).unwrap();
    peer.flush(0, PATIENCE).unwrap();
    assert_eq!(target.deregister().unwrap_err().status(), Status::Busy);
    drop((to, target, b));
    eventually(|| peer.failure().unwrap().is_some());
    assert_eq!(Vec::from_iter(callers.lock().unwrap().clone()), ["peal-delivery", "peal-work"]);
}

/// The driver's call can wait for running kernels, which may be waiting for these very operations.
#[test]
fn no_stream_is_made_once_a_context_exists() {
    const THREADS: u64 = 9;
    let (_machine, process) = process();
    let (a, b) = (on_gpu(Path::Mapped, &process).unwrap(), on_gpu(Path::Mapped, &process).unwrap());
    process.on_call("cuStreamCreate", || panic!("a stream was made"));
    let (peer, source, target) = (a.connect(&b.address()).unwrap(), a.alloc(4096).unwrap(), b.alloc(4096).unwrap());
    let to = peer.import(&target.key().unwrap()).unwrap();
    source.write(0, &[7; 4096]).unwrap();
    to.put(0, &source, 0, 4096, 0, PROMPT).unwrap();
    peer.flush(0, PATIENCE).unwrap();
    assert_eq!(to.path(), Path::Mapped);

    let all_are_copying = std::sync::Barrier::new(THREADS as usize);
    let calls = AtomicU64::new(0);
    process.on_call("cuStreamSynchronize", move || {
        if calls.fetch_add(1, Ordering::Relaxed) < THREADS {
            all_are_copying.wait();
        }
    });
    std::thread::scope(|scope| {
        (0..THREADS).for_each(|_| _ = scope.spawn(|| assert!(contents(&target) == [7; 4096])));
    });
}

#[test]
fn a_flush_does_not_end_before_the_inbox_is_applied() {
    let (_machine, process) = process();
    let is_blocked = Arc::new(AtomicBool::new(true));
    let gate = is_blocked.clone();
    process.on_call("cuLaunchKernel", move || eventually(|| !gate.load(Ordering::Acquire)));
    let (a, b) = (on_gpu(Path::Loopback, &process).unwrap(), on_gpu(Path::Loopback, &process).unwrap());
    let (peer, target) = (a.connect(&b.address()).unwrap(), b.alloc(8).unwrap());
    peer.import(&target.key().unwrap()).unwrap().put_value(0, 9, 8, 0, PROMPT).unwrap();
    assert_eq!(peer.flush(0, Duration::from_millis(50)).unwrap_err().status(), Status::TimedOut);
    assert_eq!(target.signal_read(0), Ok(0));
    is_blocked.store(false, Ordering::Release);
    assert_eq!((peer.flush(0, PATIENCE), target.signal_read(0)), (Ok(()), Ok(9)));
}

#[test]
fn a_failure_at_any_step_leaves_nothing_behind() {
    for skip in 0.. {
        let (machine, process) = process();
        process.fail_after(skip, Code::INVALID_DEVICE);
        let live = || {
            let context = on_gpu(Path::Mapped, &process)?;
            let (peer, mut region) = (context.connect(&context.address())?, context.alloc(64)?);
            peer.import(&region.key()?)?.release()?;
            region.deregister().and(peer.disconnect())
        };
        let outcome = live();
        let ran_clean = process.clear_faults();
        assert_eq!((process.leaks(), machine.violations()), (vec![], vec![]), "failing call {skip}: {outcome:?}");
        if ran_clean {
            assert!(outcome.is_ok() && skip > 50);
            break;
        }
    }
}

#[test]
fn a_ring_is_not_reused_while_a_kernel_may_write_it() {
    let (_machine, process) = process();
    let is_running = Arc::new(AtomicBool::new(true));
    let gate = is_running.clone();
    process.on_call("cuModuleUnload", move || eventually(|| !gate.load(Ordering::Acquire)));
    let mut config = Config { device: Device::Gpu(0), peers: 2, ..config(Path::Loopback) };
    config.connect_timeout = Duration::from_secs(2);
    let (a, b) = (
        Context::with_driver(&config, process.clone()).unwrap(),
        Context::new(&super::config(Path::Loopback)).unwrap(),
    );
    (0..2).for_each(|_| a.connect(&b.address()).unwrap().disconnect().unwrap());
    let refused = a.connect(&b.address()).unwrap_err();
    assert!(refused.status() == Status::Busy && refused.to_string().contains("PEAL_PEERS"), "{refused}");
    is_running.store(false, Ordering::Release);
    a.connect(&b.address()).unwrap();
    assert_eq!(process.count("cuModuleUnload"), 1, "each try left a thread of its own waiting");
}

#[test]
fn reusing_a_peers_slot_leaves_a_capture_whole() {
    let (_machine, process) = process();
    let config = Config { device: Device::Gpu(0), peers: 1, ..config(Path::Loopback) };
    let (a, b) = (Context::with_driver(&config, process.clone()).unwrap(), pair(Path::Loopback).0);
    a.connect(&b.address()).unwrap().disconnect().unwrap();
    process.set_capturing(true);
    a.connect(&b.address()).unwrap();
    assert_eq!((process.count("cuModuleUnload"), process.is_capture_broken()), (1, false));
}

#[test]
fn default_contexts_take_their_threads_gpus_and_map_each_other() {
    let process = Machine::new(Hardware { devices: 2, ..Hardware::default() }).process();
    process.define_library_kernels();
    let config = Config { device: Device::Auto, gdrcopy: Mode::No, ..config(Path::Mapped) };
    let [a, b] = [1, 0].map(|local_rank| {
        process.set_device(local_rank);
        Context::with_driver(&config, process.clone()).unwrap()
    });
    assert_eq!((a.gpu_ordinal(), b.gpu_ordinal()), (Some(1), Some(0)));
    let (peer, target) = (a.connect(&b.address()).unwrap(), b.alloc(8).unwrap());
    assert!(!process.kernel_may_access(1, target.as_ptr() as u64));
    assert_eq!(peer.import(&target.key().unwrap()).unwrap().path(), Path::Mapped);
    assert!(process.kernel_may_access(1, target.as_ptr() as u64));
}

#[test]
fn a_read_only_file_is_a_source_for_cpu_and_gpu_ranks_on_every_path() {
    let (_machine, process) = process();
    let data = pattern(100_003, 1);
    let file = ReadOnlyFile::new(&data);
    for (path, has_gpu) in PATHS.into_iter().flat_map(|path| [(path, false), (path, true)]) {
        let [a, b] =
            [(); 2].map(|()| if has_gpu { on_gpu(path, &process) } else { Context::new(&config(path)) }.unwrap());
        // SAFETY: the mapping outlives the contexts.
        let source = unsafe { a.register(file.addr as *mut u8, file.len) }.unwrap();
        let (there, back) = (a.connect(&b.address()).unwrap(), b.connect(&a.address()).unwrap());
        let [put, got] = [(); 2].map(|()| b.alloc(file.len).unwrap());
        let (to, from) = (there.import(&put.key().unwrap()).unwrap(), back.import(&source.key().unwrap()).unwrap());
        assert_eq!((to.path(), from.path()), (path, path));
        to.put(0, &source, 0, file.len, 0, PROMPT).unwrap();
        got.get(0, &from, 0, file.len, 0, PROMPT).unwrap();
        there.flush(0, PATIENCE).and(back.flush(0, PATIENCE)).unwrap();
        assert!(contents(&put) == data && contents(&got) == data, "{path} {has_gpu}");
        assert!(Key::decode(&source.key().unwrap()).unwrap().share.is_read_only);
    }
}

#[test]
fn a_pool_that_the_application_pinned_in_four_chunks_is_one_region_on_every_path() {
    const CHUNK: u64 = 50_000;
    let (_machine, process) = process();
    let (gpu, memory) = (process.open(0, Mode::No).unwrap(), MemoryBlock::host(4 * CHUNK).unwrap());
    let _entered = gpu.enter().unwrap();
    // SAFETY: the chunks lie in the block.
    (0..4).for_each(|chunk| unsafe { process.register_host(memory.addr() + chunk * CHUNK, CHUNK) }.unwrap());
    for (seed, path) in PATHS.into_iter().enumerate() {
        let (a, b) = (on_gpu(path, &process).unwrap(), on_gpu(path, &process).unwrap());
        let (len, data) = (4 * CHUNK - 10, pattern(4 * CHUNK as usize - 10, seed));
        // SAFETY: the block outlives the contexts.
        let pool = unsafe { a.register((memory.addr() + 7) as *mut u8, len) }.unwrap();
        let (peer, target) = (a.connect(&b.address()).unwrap(), b.alloc(len).unwrap());
        let to = peer.import(&target.key().unwrap()).unwrap();
        assert_eq!((pool.kind(), to.path()), (MemoryKind::Pinned, path));
        pool.write(0, &data).unwrap();
        to.put(0, &pool, 0, len, 0, PROMPT).and(peer.flush(0, PATIENCE)).unwrap();
        pool.write(0, &vec![0; data.len()]).unwrap();
        pool.get(0, &to, 0, len, 0, PROMPT).and(peer.flush(0, PATIENCE)).unwrap();
        assert!(contents(&target) == data && contents(&pool) == data, "{path}");
    }
}

#[test]
fn short_host_copies_take_gdrcopy_where_the_memory_qualifies() {
    let stand_in = StandIn::new(Build::KERNEL_MODULE);
    let (_machine, process) = process();
    let (gpu, gdr) = (process.open(0, Mode::No).unwrap(), stand_in.open(Mode::Try, Mode::No).unwrap());
    let (a, b) = (
        Context::start(&config(Path::Loopback), Some(gpu), gdr, crate::api::no_nic, 0).unwrap(),
        pair(Path::Loopback).0,
    );
    let (peer, target) = (a.connect(&b.address()).unwrap(), b.alloc(1 << 20).unwrap());
    let to = peer.import(&target.key().unwrap()).unwrap();
    let (plain, pooled) = (process.malloc(0, 1 << 20), process.malloc_async(0, 1 << 20, Sharing::None));
    let unpinnable = process.malloc(0, 1 << 20);

    for (seed, (memory, why)) in
        [(&plain, ""), (&pooled, "stream-ordered"), (&unpinnable, "gdr_pin")].into_iter().enumerate()
    {
        stand_in.fail("pin", libc::ENOMEM, i32::from(why == "gdr_pin"));
        // SAFETY: the allocation outlives the region.
        let source = unsafe { a.register(memory.addr as *mut u8, 1 << 20) }.unwrap();
        let reason = source.why_no_gdrcopy().map_or(String::new(), ToString::to_string);
        assert!(reason.contains(why) && reason.is_empty() == why.is_empty(), "{reason}");
        for (bytes, by_gdrcopy) in [(100, if why.is_empty() { 2 } else { 0 }), (65_536, 0)] {
            let (before, data) = (stand_in.copies(), pattern(bytes, seed));
            source.write(0, &data).unwrap();
            to.put(0, &source, 0, bytes as u64, 0, PROMPT).unwrap();
            peer.flush(0, PATIENCE).unwrap();
            assert_eq!((stand_in.copies() - before, &contents(&target)[..bytes]), (by_gdrcopy, &data[..]));
        }
    }
}

/// A queue of the context's kernels, to its first peer. The fake's device memory is the host's.
fn kernels_queue(context: &Context, channel: u32) -> &Queue {
    // SAFETY: the context keeps its queues, and callers have connected it.
    unsafe { &*context.runtime().sides.for_kernels().peer(0).queue(channel) }
}

#[test]
fn aborting_ends_the_waits_of_kernels_and_of_the_host_with_no_driver_call() {
    let (_machine, process) = process();
    let (context, other) = (on_gpu(Path::Loopback, &process).unwrap(), pair(Path::Loopback).0);
    let (signal, _peer) = (context.alloc_host(8).unwrap(), context.connect(&other.address()).unwrap());
    let (is_watched, caller) = (Arc::new(AtomicBool::new(true)), std::thread::current().id());
    let watched = is_watched.clone();
    process.on_call("cuCtxPushCurrent", move || {
        assert!(!watched.load(Ordering::Relaxed) || std::thread::current().id() != caller, "it called the driver");
    });
    let never = context.runtime().first_index.wrapping_add(1);
    let kernels_wait = |timeout| kernels_queue(&context, 0).wait_until_finished(Thread, never, nanoseconds(timeout));

    context.abort_waits().unwrap();
    assert_eq!(signal.wait_signal(0, Compare::Ne, 0, Duration::ZERO).unwrap_err().status(), Status::Aborted);
    assert_eq!(kernels_wait(PATIENCE), Status::Aborted);
    context.resume_waits().unwrap();
    assert_eq!(kernels_wait(Duration::ZERO), Status::TimedOut);
    is_watched.store(false, Ordering::Relaxed);
}

#[test]
fn mapping_host_memory_widens_the_fences_of_that_peers_signals() {
    let (_machine, process) = process();
    let (a, b) = (on_gpu(Path::Mapped, &process).unwrap(), on_gpu(Path::Mapped, &process).unwrap());
    let peer = a.connect(&b.address()).unwrap();
    for (region, is_far) in [(b.alloc(64).unwrap(), false), (b.alloc_host(64).unwrap(), true)] {
        assert_eq!(peer.import(&region.key().unwrap()).unwrap().path(), Path::Mapped);
        assert_eq!([0, 1].map(|channel| kernels_queue(&a, channel).needs_sys_fence()), [is_far; 2]);
    }
}

#[test]
fn a_groups_own_host_memory_leaves_its_kernels_fences_narrow() {
    let (_machine, process) = process();
    super::groups::launch_with(
        2,
        |_| on_gpu(Path::Mapped, &process).unwrap(),
        |context, group| {
            let group = group.unwrap();
            assert!(!kernels_queue(context, 0).needs_sys_fence());
            group.barrier(PATIENCE).unwrap();
        },
    );
}

#[test]
fn a_key_cannot_pass_gpu_memory_off_as_the_hosts() {
    let (_machine, process) = process();
    let (a, b) = (pair(Path::Mapped).0, on_gpu(Path::Mapped, &process).unwrap());
    let (peer, on_gpu, on_host) = (a.connect(&b.address()).unwrap(), b.alloc(64).unwrap(), b.alloc_host(64).unwrap());
    let [mut key, other] = [&on_gpu, &on_host].map(|region| Key::decode(&region.key().unwrap()).unwrap());
    key.share = Share { handles: Handles::None { why: String::new() }, ..other.share };
    let error = peer.import(&key.encode()).unwrap_err();
    assert!(error.status() == Status::BadKey && error.to_string().contains("was edited"), "{error}");
}
