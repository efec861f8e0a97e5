//! What goes on while peers are stalled, or while a running kernel holds up the driver.

use std::thread;

use super::fake_gpu::{on_gpu, process};
use super::*;
use crate::sys::cuda::Code;
use crate::{Compare, Status};

#[test]
fn disconnecting_delivers_what_is_deferred_and_tells_of_what_a_stalled_peer_has_not_taken() {
    let [a, b] =
        [(); 2].map(|()| Context::new(&Config { timeout: Duration::from_secs(1), ..config(Path::Loopback) }).unwrap());
    let region = b.alloc(8).unwrap();
    let disconnect_after = |flags, is_paused| {
        let peer = a.connect(&b.address()).unwrap();
        if is_paused {
            peer.faults().unwrap().pause();
        }
        peer.import(&region.key().unwrap()).unwrap().signal_add(0, 1, 1, flags).unwrap();
        peer.disconnect()
    };
    for (flags, count) in [(PROMPT, 1), (Flags::DEFER, 2)] {
        assert_eq!((disconnect_after(flags, false), region.signal_read(0)), (Ok(()), Ok(count)));
    }
    for flags in [PROMPT, Flags::DEFER] {
        let error = disconnect_after(flags, true).unwrap_err();
        assert!(error.status() == Status::TimedOut && error.to_string().contains("channel 1"), "{error}");
    }
}

#[test]
fn a_signal_waits_behind_little_of_another_channels_bulk() {
    const MIB: u64 = 1 << 20;
    const PIECES: u64 = 30;
    for (path, is_get) in [Path::Loopback, Path::Tcp].into_iter().flat_map(|path| [(path, false), (path, true)]) {
        let [a, b] = [(); 2].map(|()| Context::new(&Config { queue_depth: 128, ..config(path) }).unwrap());
        let (near, far, peer) =
            (a.alloc(4 * MIB).unwrap(), b.alloc(4 * MIB + 8).unwrap(), a.connect(&b.address()).unwrap());
        let remote = peer.import(&far.key().unwrap()).unwrap();
        // With the target held up, the sender takes from channel 0 all that it ever would.
        let held = b.runtime().proxy.pause(0);
        for _ in 0..PIECES {
            let posted = if is_get {
                near.get(0, &remote, 0, 4 * MIB, 0, PROMPT)
            } else {
                remote.put(0, &near, 0, 4 * MIB, 0, PROMPT)
            };
            posted.and_then(|()| remote.signal_add(4 * MIB, 1, 0, PROMPT)).unwrap();
        }
        (0..200).for_each(|_| a.runtime().proxy.progress_once());
        let ahead = thread::scope(|scope| {
            let asking = scope.spawn(|| remote.fetch_add(4 * MIB, 0, 1).unwrap());
            thread::sleep(Duration::from_millis(200));
            drop(held);
            asking.join().unwrap()
        });
        assert!(ahead <= PIECES / 10, "{ahead} of {PIECES} pieces went first on {path}; get: {is_get}");
        assert_eq!((peer.flush(0, PATIENCE), far.signal_read(4 * MIB), remote.path()), (Ok(()), Ok(PIECES), path));
    }
}

#[test]
fn many_stalled_peers_leave_staging_for_another() {
    const LEN: u64 = 1 << 20;
    let (_machine, process) = process();
    let roomy = Config { peers: 8, ..config(Path::Loopback) };
    let a = Context::with_driver(&Config { device: Device::Gpu(0), gdrcopy: Mode::No, ..roomy.clone() }, process);
    let (a, b) = (a.unwrap(), Context::new(&roomy).unwrap());
    let (source, target) = (a.alloc(LEN).unwrap(), b.alloc(LEN).unwrap());
    let connect = || {
        let peer = a.connect(&b.address()).unwrap();
        (peer.import(&target.key().unwrap()).unwrap(), peer)
    };
    let stalled = [(); 6].map(|()| connect());
    // Aborting makes each put give up when it would wait, with all the staging that it could get.
    a.abort_waits().unwrap();
    for (remote, peer) in &stalled {
        peer.faults().unwrap().pause();
        assert_eq!(remote.put(0, &source, 0, LEN, 0, PROMPT).unwrap_err().status(), Status::Aborted);
    }
    a.resume_waits().unwrap();
    source.write(LEN - 8, &[7; 8]).unwrap();
    let (remote, peer) = connect();
    remote.put(0, &source, 0, LEN, 0, PROMPT).and_then(|()| peer.flush(0, PATIENCE)).unwrap();
    assert_eq!(target.signal_read(LEN - 8), Ok(u64::from_ne_bytes([7; 8])));
    stalled.iter().for_each(|(_, peer)| peer.faults().unwrap().cut());
}

#[test]
fn a_dropped_region_is_not_freed_behind_a_running_kernel() {
    let (machine, process) = process();
    let config = Config { device: Device::Gpu(0), gdrcopy: Mode::No, regions: 1, ..config(Path::Loopback) };
    let (a, b) = (pair(Path::Loopback).0, Context::with_driver(&config, process.clone()).unwrap());
    let (peer, empty) = (a.connect(&b.address()).unwrap(), machine.bytes_in_use());
    let (region, plain) = (b.alloc(4 << 20).unwrap(), process.malloc(0, 8));
    let remote = peer.import(&region.key().unwrap()).unwrap();
    drop(region);
    process.set_kernel_running(true);
    drop(remote);
    let mut successor = None;
    // SAFETY: the allocation outlives the region.
    eventually(|| unsafe { b.register(plain.addr as *mut u8, 8) }.map(|region| successor = Some(region)).is_ok());
    process.set_kernel_running(false);
    assert!(machine.bytes_in_use() > empty + (4 << 20));
    drop((successor, plain));
    assert_eq!((machine.bytes_in_use(), machine.violations()), (empty, vec![]));
}

#[test]
fn a_dropped_regions_memory_is_freed_when_an_allocation_needs_it() {
    let (machine, process) = process();
    let (a, b) = (pair(Path::Loopback).0, on_gpu(Path::Loopback, &process).unwrap());
    let (peer, region) = (a.connect(&b.address()).unwrap(), b.alloc(4 << 20).unwrap());
    let (remote, with_one) = (peer.import(&region.key().unwrap()).unwrap(), machine.bytes_in_use());
    drop((region, remote));
    let mut successor = None;
    eventually(|| {
        process.fail("cuMemAlloc", 1, Code::OUT_OF_MEMORY);
        b.alloc(4 << 20).map(|region| successor = Some(region)).is_ok()
    });
    assert_eq!(machine.bytes_in_use(), with_one);
}

#[test]
fn a_region_may_be_read_and_written_while_a_peer_writes_it() {
    const LEN: usize = 4096;
    for path in PATHS {
        let (a, b) = pair(path);
        let (source, target, done) = (a.alloc(LEN as u64).unwrap(), b.alloc(LEN as u64).unwrap(), b.alloc(8).unwrap());
        let peer = a.connect(&b.address()).unwrap();
        let [to, to_done] = [&target, &done].map(|region| peer.import(&region.key().unwrap()).unwrap());
        source.write(0, &[0x0f; LEN]).unwrap();
        thread::scope(|scope| {
            scope.spawn(|| {
                (0..200).for_each(|_| to.put(0, &source, 0, LEN as u64, 0, PROMPT).unwrap());
                to_done.signal_add(0, 1, 0, PROMPT).unwrap();
            });
            eventually(|| {
                let mut seen = [0; LEN];
                target.write(0, &[0xf0; LEN]).and_then(|()| target.read(0, &mut seen)).unwrap();
                assert!(seen.iter().all(|byte| [0x0f, 0xf0].contains(byte)));
                done.wait_signal(0, Compare::Ne, 0, Duration::ZERO).is_ok()
            });
        });
    }
}

#[test]
fn registering_connecting_and_importing_go_on_while_the_data_path_is_held_up() {
    for path in [Path::Loopback, Path::Tcp] {
        let (a, b) = pair(path);
        let paused = [&a, &b].map(|context| context.runtime().proxy.pause(0));
        let (source, target, peer) = (a.alloc(64).unwrap(), b.alloc(64).unwrap(), a.connect(&b.address()).unwrap());
        let remote = peer.import(&target.key().unwrap()).unwrap();
        source.write(0, &pattern(64, 0)).and_then(|()| remote.put(0, &source, 0, 64, 0, PROMPT)).unwrap();
        assert_eq!((remote.path(), contents(&target)), (path, vec![0; 64]));
        drop(paused);
        assert_eq!((peer.flush(0, PATIENCE), contents(&target)), (Ok(()), pattern(64, 0)));
    }
}

#[test]
fn a_delay_holds_requests_and_replies_on_every_link() {
    const ONE_WAY: Duration = Duration::from_millis(40);
    for path in [Path::Loopback, Path::Tcp] {
        let (a, b) = pair(path);
        let (target, peer) = (b.alloc(8).unwrap(), a.connect(&b.address()).unwrap());
        let remote = peer.import(&target.key().unwrap()).unwrap();
        peer.faults().unwrap().delay(ONE_WAY);
        let started = Instant::now();
        remote.signal_add(0, 1, 0, PROMPT).unwrap();
        assert_eq!(target.wait_signal(0, crate::Compare::Eq, 1, PATIENCE), Ok(1));
        assert!(started.elapsed() >= ONE_WAY && remote.path() == path);
        peer.flush(0, PATIENCE).unwrap();
        assert!(started.elapsed() >= 2 * ONE_WAY);
    }
}
