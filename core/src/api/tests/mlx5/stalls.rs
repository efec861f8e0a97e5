//! Waits on a ring that is full, and on a peer that is gone.

use std::sync::atomic::AtomicBool;
use std::thread;

use peal_device::Thread;

use super::*;

#[test]
#[ignore = "needs the model NIC: run `cargo xtask test mlx5`"]
fn a_flush_that_times_out_on_a_full_ring_harms_nothing() {
    let rig = Rig::new(Hardware::default());
    let pair = Pair::new(&rig, &on(CPU));
    rig.nic.is_silent.store(1, SeqCst);
    (0..8).for_each(|_| pair.to.signal_add(0, 1, 0, PROMPT).unwrap());
    assert_eq!(pair.peer.flush(0, Duration::from_millis(20)).unwrap_err().status(), Status::TimedOut);
    rig.nic.is_silent.store(0, SeqCst);
    assert_eq!((pair.peer.flush(0, PATIENCE), pair.target.signal_read(0)), (Ok(()), Ok(8)));
}

#[test]
#[ignore = "needs the model NIC: run `cargo xtask test mlx5`"]
fn a_flush_keeps_its_own_deadline_when_the_ring_fills_meanwhile() {
    let rig = Rig::new(Hardware::default());
    let Pair { to, peer, target, .. } = &Pair::new(&rig, &on(FAKE_GPU));
    // With the larger count the ring overflows, and a posting thread waits for room ahead of the flush's reads.
    for (adds, total) in [(7, 8), (9, 18)] {
        let requests = rig.nic.requests.load(SeqCst);
        rig.nic.last_request.store(requests, SeqCst);
        to.signal_add(0, 1, 0, PROMPT).unwrap();
        thread::scope(|scope| {
            let flushing = scope.spawn(|| peer.flush(0, Duration::from_millis(400)));
            thread::sleep(Duration::from_millis(50));
            scope.spawn(|| (1..adds).for_each(|_| to.signal_add(0, 1, 0, PROMPT).unwrap()));
            scope.spawn(|| to.signal_add(0, 1, 0, PROMPT).unwrap());
            thread::sleep(Duration::from_millis(50));
            // Only the add that the flush is waiting for ends, which leaves too little room for its reads.
            rig.nic.last_request.store(requests + 1, SeqCst);
            let flushed = flushing.join().unwrap();
            rig.nic.last_request.store(0, SeqCst);
            assert_eq!((flushed.unwrap_err().status(), peer.failure()), (Status::TimedOut, Ok(None)));
        });
        assert_eq!((peer.flush(0, PATIENCE), target.signal_read(0)), (Ok(()), Ok(total)));
    }
}

#[test]
#[ignore = "needs the model NIC: run `cargo xtask test mlx5`"]
fn threads_that_keep_the_ring_full_do_not_hold_off_a_flush() {
    let rig = Rig::new(Hardware::default());
    let Pair { to, peer, target, .. } = &Pair::new(&rig, &Config { queue_depth: 4, ..on(FAKE_GPU) });
    let (is_over, before) = (AtomicBool::new(false), rig.nic.requests.load(SeqCst));
    let seen = thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| {
                while !is_over.load(SeqCst) {
                    to.put_value(8, 1, 8, 0, PROMPT).unwrap();
                }
            });
        }
        eventually(|| rig.nic.requests.load(SeqCst) > before + 50);
        let round = |value| {
            to.put_value(0, value, 8, 0, PROMPT)?;
            peer.flush(0, PATIENCE).and_then(|()| target.signal_read(0))
        };
        let seen: Result<Vec<_>> = (1..=5).map(round).collect();
        is_over.store(true, SeqCst);
        seen
    });
    assert_eq!(seen, Ok(vec![1, 2, 3, 4, 5]));
}

/// Runs `work` while every copy of the driver waits, as it does when another thread is in `cudaFree`.
fn with_driver_blocked<T>(rig: &Rig, work: impl FnOnce() -> T) -> T {
    let gate = Arc::new(Mutex::new(()));
    let (passage, _shut) = (gate.clone(), gate.lock().unwrap());
    rig.process.on_call("cuMemcpyAsync", move || drop(passage.lock()));
    work()
}

#[test]
#[ignore = "needs the model NIC: run `cargo xtask test mlx5`"]
fn a_kernel_learns_of_a_lost_peer_while_the_driver_is_blocked() {
    let rig = Rig::new(Hardware::default());
    for gpu_doorbell in [Mode::Yes, Mode::No] {
        // The NIC would try for far longer than the kernel waits.
        let near = rig.open(&Config { gpu_doorbell, peer_timeout: 20 * PATIENCE, ..on(FAKE_GPU) }).unwrap();
        let Pair { to, peer, target, .. } = Pair::between(&near, &rig.open(&on(CPU)).unwrap()).unwrap();
        let (there, handle) = (for_host(to.handle()), for_host(peer.handle()));
        // SAFETY: the handles' objects are alive, and all that they lead to is this process's memory.
        let put_and_flush = |channel| unsafe {
            peal_device::put_value(Thread, there, 0, 1, 8, channel, 0)?;
            peal_device::flush(Thread, handle, channel, nanoseconds(PATIENCE))
        };
        rig.nic.last_request.store(rig.nic.requests.load(SeqCst), SeqCst);
        let outcomes = with_driver_blocked(&rig, || {
            thread::scope(|scope| {
                let waiting = scope.spawn(|| put_and_flush(0));
                drop(target);
                rig.nic.last_request.store(0, SeqCst);
                // The second is posted after the loss.
                [waiting.join().unwrap(), put_and_flush(1)]
            })
        });
        assert_eq!(outcomes, [Err(Status::PeerLost); 2]);
        eventually(|| peer.failure().unwrap().is_some_and(|failure| failure.status == Status::PeerLost));
    }
}

#[test]
#[ignore = "needs the model NIC: run `cargo xtask test mlx5`"]
fn a_barrier_with_nothing_under_way_learns_of_a_lost_rank_without_the_work_queue() {
    let rig = Rig::new(Hardware::default());
    let open = |_| rig.open(&Config { peers: 2, ..on(CPU) }).unwrap();
    let [near, far] = crate::api::tests::groups::launch_with(2, open, |_, group| group.unwrap()).try_into().unwrap();
    // The work queue's thread would fail the queues, but is blocked here, as when it waits for the driver.
    let (release, held) = std::sync::mpsc::channel::<()>();
    near.connections()[1].session.runtime.work_queue.run(move || held.recv().or(Ok(())));
    let requests = rig.nic.requests.load(SeqCst);
    let outcome = thread::scope(|scope| {
        let waiting = scope.spawn(|| near.barrier(PATIENCE));
        eventually(|| rig.nic.requests.load(SeqCst) == requests + 2);
        drop(far);
        waiting.join().unwrap()
    });
    drop(release);
    assert_eq!(outcome.unwrap_err().status(), Status::PeerLost);
}
