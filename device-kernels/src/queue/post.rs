//! Reserving slots, writing requests and marking them ready.

use super::marks::SLOTS_PER_WORD;
use super::progress::Progress;
use super::state::{HELD, ONE_SLOT, State};
use super::{Queue, Ring};
use crate::sys::{self, Order, before};
use crate::wqe::{SIGNALLED, Slot};
use crate::{Status, Team, Thread, Warp};

/// What a post leaves to its caller.
#[must_use]
#[derive(Clone, Copy, Debug)]
pub struct Posted {
    /// An error means that this thread's requests were not written.
    pub status: Status,
    /// The index after this thread's last request.
    pub end: u32,
    /// Whether the caller must now call [`Queue::publish`], before it waits for anything.
    pub must_publish: bool,
}

/// A slot that a poster may write, with the fields of its control segment that the queue decides.
pub struct Place<'a> {
    /// Where the request goes.
    pub slot: &'a Slot,
    /// Which of this thread's requests it is, from 0.
    pub nth: u32,
    /// The request's index.
    pub index: u32,
    /// The queue pair's number.
    pub qp_number: u32,
    /// [`SIGNALLED`], on the last request that is marked with it.
    pub flags: u32,
}

impl Queue {
    /// Posts `count` requests, up to four, that `write` fills in. With `gather`, lanes that arrive together with one or
    /// two for the same queue reserve with one atomic, and write side by side.
    #[inline(always)]
    pub fn post(&self, gather: bool, count: u32, prompt: bool, write: impl Fn(Place)) -> Posted {
        // The low bits of a queue's address are free, and only lanes with equal counts can go together.
        let affinity = core::ptr::from_ref(self) as u64 | u64::from(count);
        match if gather { Warp::arriving_with(affinity).filter(|_| count <= 2) } else { None } {
            Some(lanes) => self.post_as(lanes, count, prompt, &write),
            // Leaving out the warp instructions saves a lone lane a quarter of a microsecond.
            None => self.post_as(Thread, count, prompt, &write),
        }
    }

    /// Posts `each` requests for every thread of `group`. Its leader acts for them all.
    #[inline(always)]
    pub fn post_as<G: Team>(&self, group: G, each: u32, prompt: bool, write: &impl Fn(Place)) -> Posted {
        let (total, mine) = (group.size() * each, group.rank() * each);
        // Nothing before the reservation uses this, so that its load overlaps the atomic.
        let mut ring = self.ring;
        let (mut found, mut progress) = (State(0), Progress(0));
        if group.leads() {
            found = State(self.state.fetch_add(u64::from(total) * ONE_SLOT, Order::Relaxed));
            progress = self.progress();
        }
        let prompt = group.any(prompt);
        let first = group.share(found.reserved());
        let mut posted = Posted { status: Status::Ok, end: first.wrapping_add(mine + each), must_publish: false };

        // A group larger than the ring could never have room, so it goes in parts.
        let mut from = 0;
        loop {
            let part = if G::ALONE { each } else { (total - from).min(ring.depth).min(SLOTS_PER_WORD) };
            let needed = first.wrapping_add(from + part).wrapping_sub(ring.depth);
            let mut status = Status::Ok;
            if group.leads() && (progress.has_failed() || before(progress.done(), needed)) {
                status = self.finish_or_fail(needed);
                // Read anew, so that it takes no registers during the wait.
                ring = self.ring;
            }
            // Passes the leader's acquire on to the group.
            group.sync();
            status = Status::from_code(group.share(status as u32));
            if status != Status::Ok {
                return Posted { status: if mine < from { Status::Ok } else { status }, ..posted };
            }

            if mine.wrapping_sub(from) < part {
                let mut nth = 0;
                while nth < each {
                    let index = first.wrapping_add(mine + nth);
                    let flags = if mine + nth + 1 == from + part { SIGNALLED } else { 0 };
                    write(Place { slot: ring.slot(index), nth, index, qp_number: ring.qp_number, flags });
                    nth += 1;
                }
            }
            // The leader's fence now covers every lane's requests.
            group.sync();
            if group.leads() {
                posted.must_publish |= self.commit(&ring, found, part, prompt);
                found = found.after_reserving(part);
            }
            from += part;
            if from == total {
                return posted;
            }
        }
    }

    /// Marks written slots ready, and says whether to publish. `found` is the state that their reservation saw.
    #[inline(always)]
    fn commit(&self, ring: &Ring, found: State, count: u32, prompt: bool) -> bool {
        // The short way: if nothing was waiting to be rung and nobody has touched the state since, take the role now
        // and ring for our own slots, with no scan. The swap's latency hides behind the fence.
        let untouched = found.after_reserving(count);
        let mut seen = !untouched.0;
        if prompt && found.is_quiet() {
            seen = self.state.compare_swap(untouched.0, untouched.0 | HELD, Order::Relaxed);
        }
        // Releases the requests to the fence in `publish`, or to the consumer; acquires the role from `give_up_role`.
        sys::fence(ring.is_in_host_memory());
        let flipped = ring.mark_ready(found.reserved(), count);
        let has_role = seen == untouched.0;
        if has_role {
            ring.ring(untouched.reserved());
            self.give_up_role(count);
        }
        ring.take_wake(flipped) || (prompt && !has_role)
    }
}
