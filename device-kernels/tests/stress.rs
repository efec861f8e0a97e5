//! The send queue under real threads, against a consumer that checks every WQE.

mod rig;

use std::collections::HashMap;
use std::thread;

use peal_device::internals::queue::RingFlags;
use peal_device::{Status, Team, Thread};
use rig::{Consumer, Lanes, Rig, Shape};

const LONE_THREADS: u32 = 3;
const LONE_POSTS: u32 = 120;
const GROUP_POSTS: u32 = 6;

/// One WQE, then two, and so on.
fn each(post: u32) -> u32 {
    1 + post % 2
}

fn requests(posts: u32) -> u32 {
    (0..posts).map(each).sum()
}

/// A tag is `[thread:32][the count of its earlier WQEs:32]`. The last post is not deferred, and nobody flushes.
fn post_all(rig: &Rig, team: impl Team, thread: u32, posts: u32) {
    for post in 0..posts {
        let ring_db = post + 1 == posts || (post + thread).is_multiple_of(7);
        rig.try_post(team, u64::from(thread) << 32 | u64::from(requests(post)), each(post), ring_db).unwrap();
    }
}

/// Single threads and one group of `lanes` post beside each other.
fn stress(shape: Shape, lanes: u32) {
    let (rig, group) = (&Rig::new(shape), &Lanes::new(lanes));
    let total = LONE_THREADS * requests(LONE_POSTS) + lanes * requests(GROUP_POSTS);
    let mut consumer = Consumer::new(rig);
    thread::scope(|scope| {
        for rank in 0..lanes {
            scope.spawn(move || post_all(rig, group.lane(rank), rank, GROUP_POSTS));
        }
        for thread in lanes..lanes + LONE_THREADS {
            scope.spawn(move || post_all(rig, Thread, thread, LONE_POSTS));
        }
        consumer.serve(total as usize, drop);
    });
    assert_eq!(rig.flush(), Status::Ok);
    assert_eq!(rig.queue.unfinished(), None);
    consumer.poll();
    assert_eq!(consumer.tags.len(), total as usize, "{shape:?}");

    let mut counts = HashMap::new();
    for tag in &consumer.tags {
        let count = counts.entry(tag >> 32).or_insert(0);
        assert_eq!(tag & 0xffff_ffff, *count, "thread {} is out of order: {shape:?}", tag >> 32);
        *count += 1;
    }
    let first_post: Vec<u64> = (0..lanes.into()).map(|rank: u64| rank << 32).collect();
    assert!(consumer.tags.windows(first_post.len()).any(|run| run == first_post), "the group was not side by side");
}

/// With two WQEs a lane, the group of 5 is larger than the smallest ring, and that of 32 goes in parts in all.
fn stress_across(wrap: u32) {
    for (depth, lanes, flags) in [
        (2, 5, RingFlags::IN_HOST_MEMORY),
        (16, 32, RingFlags::empty()),
        (64, 19, RingFlags::IN_HOST_MEMORY),
        (64, 32, RingFlags::empty()),
    ] {
        stress(Shape { flags, has_doorbell: flags.is_empty(), ..Shape::new(depth, wrap.wrapping_sub(203)) }, lanes);
    }
}

#[test]
fn every_request_arrives_once_and_in_order_as_the_record_wraps() {
    stress_across(1 << 16);
}

#[test]
fn every_request_arrives_once_and_in_order_as_the_control_word_wraps() {
    stress_across(1 << 24);
}

#[test]
fn every_request_arrives_once_and_in_order_as_the_index_wraps() {
    stress_across(0);
}
