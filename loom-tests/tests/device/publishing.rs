//! From a reservation to the doorbell, on a ring that has room.

use std::cell::Cell;
use std::rc::Rc;

use loom_tests::{RACE, models, together};
use peal_device::Thread;

use crate::rig::{Consumer, DEFERRED, RING_DB, Rig, Shape};
use crate::{POST, PUBLISH, READY_BITS};

/// What a consumer finds once `threads` have returned, with no further call.
fn rung_after(shape: Shape, threads: &[fn(&Rig)]) -> Vec<u64> {
    let rig = Rc::new(Rig::new(shape));
    together(&rig, threads);
    let mut consumer = Consumer::new(&rig);
    consumer.poll();
    consumer.tags
}

fn assert_all_rung(mut tags: Vec<u64>, expected: &[u64]) {
    tags.sort_unstable();
    assert_eq!(tags, expected, "stranded or lost");
}

/// Polls twice, so that it would see the doorbell record go backwards.
fn poll_twice(rig: &Rig) {
    let mut consumer = Consumer::new(rig);
    consumer.poll();
    consumer.poll();
}

fn undeferred<const TAG: u64>(rig: &Rig) {
    rig.post(TAG, 1, RING_DB);
}

fn deferred<const TAG: u64, const EACH: u32>(rig: &Rig) {
    rig.post(TAG, EACH, DEFERRED);
}

fn reservations_are_disjoint_and_whole() {
    let rig = Rc::new(Rig::new(Shape::new(4, 30)));
    together(&rig, &[deferred::<1, 2>, deferred::<3, 1>]);
    let mut consumer = Consumer::new(&rig);
    consumer.poll();
    assert!(consumer.tags.is_empty(), "a deferred post rang");
    rig.queue.publish().unwrap();
    consumer.poll();
    assert!(consumer.tags == [1, 2, 3] || consumer.tags == [3, 1, 2], "{:?}", consumer.tags);
}

fn the_record_covers_only_written_slots() {
    assert_all_rung(rung_after(Shape::new(2, 0), &[undeferred::<1>, undeferred::<2>, poll_twice]), &[1, 2]);
}

fn the_doorbell_follows_the_record() {
    let shape = Shape { has_doorbell: true, ..Shape::new(2, 0) };
    assert_all_rung(rung_after(shape, &[undeferred::<1>, undeferred::<2>, |rig| Consumer::new(rig).poll()]), &[1, 2]);
}

/// The first thread takes the fast path or not, the second sets `DB_PENDING`, and the third leaves its doorbell to the
/// second.
fn the_doorbell_lock_passes_among_three() {
    assert_all_rung(rung_after(Shape::new(4, 0), &[undeferred::<1>, undeferred::<2>, undeferred::<3>]), &[1, 2, 3]);
}

/// The deferred pair may lie across two words of the ready bitmap, and across the wrap of every index.
fn a_deferred_thread_strands_no_undeferred_one() {
    let tags = rung_after(Shape::new(64, u32::MAX), &[deferred::<1, 2>, undeferred::<3>]);
    assert!(matches!(tags[..], [1, 2, 3] | [3, ..]), "stranded: {tags:?}");
}

fn a_wake_passes_from_one_deferred_thread_to_the_next() {
    let tags = rung_after(Shape::new(4, 31), &[deferred::<1, 1>, deferred::<2, 1>, undeferred::<3>]);
    assert!(tags.contains(&3), "stranded: {tags:?}");
}

/// Slots 0 and 32 share a wake bit, and each has a slow deferred post with a non-deferred one behind it. The first
/// thread may clear the bit only after it was set again for the second.
fn a_late_clearing_loses_no_wake_of_the_next_lap() {
    let rig = Rc::new(Rig::new(Shape::new(32, 0)));
    let next_lap = Cell::new(None);
    let fill_the_ring = || {
        (1..32).for_each(|tag| _ = rig.post(tag, 1, tag == 31));
        let rig = rig.clone();
        next_lap.set(Some(loom::thread::spawn(move || {
            rig.queue.publish().unwrap();
            Consumer::new(&rig).serve(32, drop);
            rig.post_slowly(Thread, 32, 1, DEFERRED, || undeferred::<33>(&rig)).unwrap();
        })));
    };
    rig.post_slowly(Thread, 0, 1, DEFERRED, fill_the_ring).unwrap();
    next_lap.take().unwrap().join().unwrap();
    let mut consumer = Consumer::after(&rig, 32);
    consumer.poll();
    assert_all_rung(consumer.tags, &[32, 33]);
}

models! {
    a_late_clearing_loses_no_wake_of_the_next_lap(3, 2) {
        needs_one_atomic_to_clear: Split(READY_BITS, "take_wake", "fetch_and") => "stranded",
    }
    reservations_are_disjoint_and_whole(6, 4) {
        needs_one_atomic_to_reserve: Split(POST, "reserve", "fetch_add") => RACE,
    }
    the_record_covers_only_written_slots(4, 2) {
        needs_the_threads_fence: Omit(POST, "commit", "sys::fence") => "Causality violation|stranded or lost",
        needs_the_publishers_fence: Omit(PUBLISH, "publish", "sys::fence") => RACE,
    }
    the_doorbell_follows_the_record(3, 2) {
        needs_the_fence_between: Omit(PUBLISH, "ring_doorbell", "sys::fence") => "the doorbell came before the record",
    }
    the_doorbell_lock_passes_among_three(4, 2) {
        needs_the_holders_release: Relax(PUBLISH, "unlock_doorbell", "Order::Release") => "stranded or lost",
        needs_one_atomic_for_the_fast_path: Split(POST, "commit", "compare_swap") => "stranded or lost",
        needs_one_atomic_to_set_db_pending: Split(PUBLISH, "publish", "fetch_or(DB_PENDING") => "stranded or lost|TimedOut",
    }
    a_deferred_thread_strands_no_undeferred_one(6, 4) {
        needs_the_wake_bit: Omit(READY_BITS, "ready_prefix", "fetch_or") => "stranded",
        needs_one_atomic_to_mark_and_look: Split(READY_BITS, "mark_ready", "fetch_xor") => "stranded",
    }
    a_wake_passes_from_one_deferred_thread_to_the_next(4, 2) {
        needs_the_wake_bit: Omit(READY_BITS, "ready_prefix", "fetch_or") => "stranded",
    }
}
