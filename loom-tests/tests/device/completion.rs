//! Everything that waits for the consumer: a full queue, flush, the results of atomics, and failure.

use std::cell::Cell;
use std::rc::Rc;

use loom_tests::{RACE, models, together};
use peal_device::internals::queue::{Flushed, RingFlags};
use peal_device::internals::sys::model::Watched;
use peal_device::internals::sys::{self, Order};
use peal_device::internals::wqe::Syndrome;
use peal_device::{Status, Thread};

use crate::rig::{Consumer, DEFERRED, Lanes, RING_DB, Rig, Shape, TIMEOUT_NS};
use crate::{PROGRESS, READY_BITS};

const COMPLETION: &str = "device-kernels/src/wqe/completion.rs";
const RESULTS: &str = "device-kernels/src/queue/results.rs";

/// Consumes the tags from 0 to `TOTAL`, each once.
fn serve<const TOTAL: usize>(rig: &Rig) {
    let mut consumer = Consumer::new(rig);
    consumer.serve(TOTAL, drop);
    consumer.tags.sort_unstable();
    assert!(consumer.tags.into_iter().eq(0..TOTAL as u64), "lost or repeated");
}

/// Two posting threads find the ring full of WQEs that nobody has rung for.
fn overfill(shape: Shape) {
    let rig = Rc::new(Rig::new(shape));
    rig.post(0, 2, DEFERRED);
    together(&rig, &[|rig| _ = rig.post(2, 1, RING_DB), |rig| _ = rig.post(3, 1, RING_DB), serve::<4>]);
}

fn a_full_queue_makes_threads_wait() {
    overfill(Shape::new(2, 0));
}

/// The 16 bits of the doorbell record and the CQE, the 32 of the state, and the lap of the ready bitmap all wrap here.
fn indices_wrap_while_one_thread_polls_for_all() {
    overfill(Shape { flags: RingFlags::IN_HOST_MEMORY, ..Shape::new(2, u32::MAX) });
}

/// The holder of the doorbell lock may see the first half of a post that spans two words of the ready bitmap, and ring
/// for that alone. Only the second half is signalled, so a thread that needs the first half's slot must ring again.
fn room_comes_from_a_half_rung_post() {
    let rig = Rc::new(Rig::new(Shape::new(4, 30)));
    rig.post(0, 1, DEFERRED);
    together(&rig, &[|rig| rig.queue.publish().unwrap(), |rig| _ = rig.post(1, 2, DEFERRED)]);
    loom::skip_branch();
    together(&rig, &[|rig| (3..6).for_each(|tag| _ = rig.post(tag, 1, tag == 5)), serve::<6>]);
}

fn a_group_larger_than_the_ring_goes_in_parts() {
    fn lane<const RANK: u32>((rig, lanes): &(Rig, Lanes)) {
        rig.try_post(lanes.lane(RANK), u64::from(RANK) * 2, 2, RANK == 1).expect("a post failed");
    }
    together(
        &Rc::new((Rig::new(Shape::new(2, 31)), Lanes::new(2))),
        &[lane::<0>, lane::<1>, |(rig, _)| serve::<4>(rig)],
    );
}

/// A queue, and the two words that WQEs with the tags 0 and 1 write.
struct Target {
    rig: Rig,
    words: [Rc<Watched>; 2],
}

impl Target {
    fn new() -> Rc<Self> {
        Rc::new(Self { rig: Rig::new(Shape::new(2, 0)), words: [Watched::new(), Watched::new()] })
    }

    fn put_and_flush<const TAG: usize>(&self) {
        self.rig.post(TAG as u64, 1, DEFERRED);
        assert_eq!(self.rig.flush(), Status::Ok);
        assert_eq!(self.words[TAG].read(), (7, 1));
    }

    /// The tag names the cell, and the result is the WQE's index. Loom cannot let a load see a later store, so a
    /// watched word goes with each cell.
    fn fetch(&self) {
        let queue = &self.rig.queue;
        let cell = queue.claim_cell(peal_device::PathSet::All).unwrap();
        let end = self.rig.post(u64::from(cell), 1, RING_DB);
        assert_eq!(queue.wait_until_finished(Thread, end, TIMEOUT_NS), Status::Ok);
        let (watched, _) = self.words[cell as usize].read();
        assert_eq!([watched, queue.release_cell(cell)], [u64::from(end); 2], "another's result");
    }
}

fn a_flush_rings_for_deferred_posts_and_sees_their_effect() {
    let serve = |target: &Target| {
        Consumer::new(&target.rig).serve(2, |wqe| target.words[wqe.header.remote_address as usize].write(7));
    };
    together(&Target::new(), &[Target::put_and_flush::<0>, Target::put_and_flush::<1>, serve]);
}

fn each_atomic_reads_its_own_result() {
    let serve = |target: &Target| {
        Consumer::new(&target.rig).serve(2, |wqe| {
            let (cell, result) = (wqe.header.remote_address as usize, u64::from(wqe.header.index) + 1);
            target.words[cell].write(result);
            target.rig.memory.results[cell].store(result, Order::SysRelaxed);
        });
    };
    together(&Target::new(), &[Target::fetch, serve, Target::fetch]);
}

fn an_error_completion_reaches_every_waiter() {
    let rig = Rc::new(Rig::new(Shape::new(2, 0)));
    rig.post(0, 2, RING_DB);
    let post = |rig: &Rig| assert_eq!(rig.try_post(Thread, 2, 1, RING_DB), Err(Status::PeerLost), "wrong cause");
    let flush = |rig: &Rig| assert_eq!(rig.flush(), Status::PeerLost, "wrong cause");
    together(&rig, &[post, flush, |rig| rig.memory.completion.fail(0, Syndrome::RETRIES_EXCEEDED)]);
    assert_eq!(rig.queue.failure(), Some(Status::PeerLost));
}

/// The consumer makes room before, between or after the two posting threads' deadlines.
fn no_doorbell_passes_a_post_that_timed_out() {
    fn post((rig, failed): &(Rig, Cell<bool>)) {
        if let Err(status) = rig.try_post(Thread, 2, 1, RING_DB) {
            assert!(matches!(status, Status::TimedOut | Status::ChannelFailed), "{status:?}");
            failed.set(true);
        }
    }
    let shared = Rc::new((Rig::new(Shape { timeout_ns: 0, ..Shape::new(2, 0) }), Cell::new(false)));
    let (rig, failed) = &*shared;
    rig.post(0, 2, RING_DB);
    together(&shared, &[post, post, |(rig, _)| rig.memory.completion.complete(2)]);
    assert_eq!(rig.queue.failure(), failed.get().then_some(Status::TimedOut), "the failure was forgotten");
    let mut consumer = Consumer::after(rig, 2);
    consumer.poll();
    assert!(failed.get() || consumer.tags.len() == 2, "stranded");
}

/// The deadline is as short as can be, but the peer has made progress on another channel, which renews it.
fn progress_renews_a_posts_deadline() {
    let rig = Rc::new(Rig::new(Shape { timeout_ns: 0, ..Shape::new(2, 0) }));
    rig.post(0, 2, RING_DB);
    rig.memory.activity.store(1, Order::SysRelaxed);
    let post = |rig: &Rig| match rig.try_post(Thread, 2, 1, RING_DB) {
        Ok(_) => assert_eq!(rig.queue.failure(), None),
        Err(_) => assert!(sys::now_ns() >= 2, "it gave up in its first slice"),
    };
    together(&rig, &[post, serve_first]);
}

fn serve_first(rig: &Rig) {
    // SAFETY: the WQE is rung, and has not been completed.
    unsafe { rig.memory.slots[0].read() }.unwrap();
    rig.memory.completion.complete(1);
}

/// The target ends as soon as it has carried the WQE out, and the host fails the channel at any time after that.
fn a_flush_of_what_arrived_succeeds_although_the_peer_is_lost() {
    let flush = |target: &Target| {
        let queue = &target.rig.queue;
        let found = queue.end_flush(queue.wait_until_finished(Thread, 1, TIMEOUT_NS), 1, false);
        assert!(matches!(found, Flushed::Finished | Flushed::LostAfterwards), "{found:?}");
        assert_eq!(target.words[0].read(), (7, 1));
        assert!(!queue.is_reported());
    };
    let serve_and_end = |target: &Target| {
        Consumer::new(&target.rig).serve(1, |_| target.words[0].write(7));
        target.rig.memory.completion.lose();
        _ = target.rig.queue.fail(Status::PeerLost);
    };
    let target = Target::new();
    target.rig.post(0, 1, RING_DB);
    together(&target, &[flush, serve_and_end]);
    assert_eq!(target.rig.queue.end_flush(Status::PeerLost, 1, false), Flushed::LostWhileIdle);
}

models! {
    progress_renews_a_posts_deadline(3, 4) {
        needs_the_completions_acquire: Relax(COMPLETION, "read", "SysAcquire") => RACE,
    }
    a_flush_of_what_arrived_succeeds_although_the_peer_is_lost(3, 2) {
        needs_the_completions_release: Relax(COMPLETION, "write", "SysRelease") => "Causality violation|Failed",
        needs_the_failures_release: Relax(PROGRESS, "fail", "Order::Release") => "Failed",
    }
    a_full_queue_makes_threads_wait(3, 1) {
        needs_the_completions_acquire: Relax(COMPLETION, "read", "SysAcquire") => RACE,
        needs_the_pollers_release: Relax(PROGRESS, "read_completion", "Order::Release") => RACE,
    }
    indices_wrap_while_one_thread_polls_for_all(2, 2) {
        needs_the_acquire_of_progress: Relax(PROGRESS, "progress", "Order::Acquire") => RACE,
    }
    room_comes_from_a_half_rung_post(4, 100) {
        needs_the_second_words_ready_bits: Omit(READY_BITS, "mark_ready", "were[1] =") => "stranded",
    }
    a_group_larger_than_the_ring_goes_in_parts(2, 2) {
        needs_the_leaders_acquire: Relax(COMPLETION, "read", "SysAcquire") => RACE,
    }
    a_flush_rings_for_deferred_posts_and_sees_their_effect(2, 2) {
        needs_the_acquire_of_progress: Relax(PROGRESS, "progress", "Order::Acquire") => RACE,
        needs_the_completions_release: Relax(COMPLETION, "write", "SysRelease") => RACE,
    }
    each_atomic_reads_its_own_result(2, 2) {
        needs_the_cells_release: Relax(RESULTS, "release_cell", "Order::Release") => RACE,
    }
    an_error_completion_reaches_every_waiter(3, 2) {
        needs_the_completions_acquire: Relax(COMPLETION, "read", "SysAcquire") => "wrong cause",
    }
    no_doorbell_passes_a_post_that_timed_out(3, 2) {
        needs_one_atomic_to_raise_progress: Split(PROGRESS, "read_completion", "compare_swap") => "forgotten",
    }
}
