//! Reserving slots, writing WQEs and marking them ready.

use super::progress::Progress;
use super::ready_bits::SLOTS_PER_WORD;
use super::state::{DB_LOCKED, ONE_SLOT, QueueState};
use super::{Queue, Ring};
use crate::descriptor::Span;
use crate::sys::{self, Order, before};
use crate::wqe::{Header, Opcode, Operands, Wqe, WqeFlags, Wqebb};
use crate::{PathSet, Status, Team, Thread, Warp};

/// The result of a post, and what its caller must still do.
#[must_use]
#[derive(Clone, Copy, Debug)]
pub struct PostOutcome {
    /// An error means that this thread's WQEs were not written.
    pub status: Status,
    /// The index after this thread's last WQE.
    pub end: u32,
    /// Whether the caller must now call [`Queue::publish`], before it waits for anything.
    pub must_publish: bool,
}

/// A slot that a posting thread may write, with the fields of its control segment that the queue decides.
pub struct WqeSlot<'a> {
    /// Where the WQE goes.
    pub slot: &'a Wqebb,
    /// The WQE's position among those that this thread posts, from 0.
    pub nth: u32,
    /// The WQE's index.
    pub index: u32,
    /// The QP's number.
    pub qp_number: u32,
    /// [`WqeFlags::SIGNALLED`] on the last of the WQEs that are marked ready together, and otherwise empty.
    pub flags: WqeFlags,
}

impl WqeSlot<'_> {
    /// Writes a WQE that targets `remote`.
    #[inline(always)]
    pub(crate) fn fill(self, opcode: Opcode, flags: WqeFlags, remote: &Span, operands: Operands) {
        let Self { slot, index, qp_number, .. } = self;
        let (remote_address, remote_key) = (remote.address, remote.key);
        let header = Header { opcode, index, qp_number, flags: self.flags | flags, remote_address, remote_key };
        // SAFETY: the queue makes a `WqeSlot` only for a reserved slot whose previous WQE has completed.
        unsafe { slot.write(Wqe { header, operands }) };
    }
}

/// The slots that a group has reserved. `was_quiet` and `progress` are valid only in its leader.
#[derive(Clone, Copy)]
struct Reservation {
    ring: Ring,
    first: u32,
    /// Whether any thread of the group wants the doorbell rung.
    ring_db: bool,
    /// Whether the queue was [quiet](QueueState::is_quiet) before this reservation.
    was_quiet: bool,
    progress: Progress,
}

impl Reservation {
    /// The index below which WQEs must have completed before the first `count` reserved slots are free.
    #[inline(always)]
    fn needed(&self, count: u32) -> u32 {
        self.first.wrapping_add(count).wrapping_sub(self.ring.depth)
    }

    #[inline(always)]
    fn must_wait(&self, count: u32) -> bool {
        self.progress.has_failed() | before(self.progress.done(), self.needed(count))
    }

    /// Whether the whole reservation can be written now, in one part.
    #[inline(always)]
    fn fits(&self, group: impl Team, each: u32) -> bool {
        let total = group.size() * each;
        // Passes the leader's acquire on to the group.
        group.sync();
        !group.any(group.leads() & (self.must_wait(total) | (total > SLOTS_PER_WORD)))
    }

    /// Writes `each` WQEs from the reservation's slot `mine` on. They belong to a part that ends before slot
    /// `part_end`.
    #[inline(always)]
    fn write(&self, mine: u32, each: u32, part_end: u32, write: &impl Fn(WqeSlot)) {
        let mut nth = 0;
        while nth < each {
            let index = self.first.wrapping_add(mine + nth);
            let flags = if mine + nth + 1 == part_end { WqeFlags::SIGNALLED } else { WqeFlags::empty() };
            write(WqeSlot { slot: self.ring.slot(index), nth, index, qp_number: self.ring.qp_number, flags });
            nth += 1;
        }
    }
}

/// How far a post has come without waiting.
#[derive(Clone, Copy)]
pub(crate) struct BegunPost {
    /// The lanes that reserved together, and their slots.
    lanes: Warp,
    reservation: Reservation,
    /// Whether the slots were free, so that the WQEs are written and `outcome` holds.
    is_posted: bool,
    outcome: PostOutcome,
}

impl BegunPost {
    /// Whether the caller has nothing left to do.
    #[inline(always)]
    pub fn is_complete(&self) -> bool {
        self.is_posted & !self.outcome.must_publish
    }
}

impl Queue {
    /// Posts `count` WQEs, up to four, that `write` fills in. With `gather`, lanes that arrive together with one or two
    /// for the same queue reserve with one atomic, and write side by side.
    #[inline(always)]
    pub fn post(
        &self,
        paths: PathSet,
        gather: bool,
        count: u32,
        ring_db: bool,
        write: impl Fn(WqeSlot),
    ) -> PostOutcome {
        if !gather {
            return self.post_in_parts(Thread.with_paths(paths), count, self.reserve(Thread, count, ring_db), &write);
        }
        self.finish_post(paths, count, self.begin_post(count, ring_db, &write), &write)
    }

    /// The part of a gathering [post](Queue::post) that never waits. It is short, so a caller can have a copy of it for
    /// its usual case. [`Queue::finish_post`] must follow, unless the post is complete.
    #[inline(always)]
    pub(crate) fn begin_post(&self, count: u32, ring_db: bool, write: &impl Fn(WqeSlot)) -> BegunPost {
        let mut lanes = Warp::arriving();
        if !lanes.is_one_lane() {
            // The low bits of a queue's address are free, and only lanes with equal counts can go together.
            let alike = lanes.with(core::ptr::from_ref(self) as u64 | u64::from(count));
            lanes = if count <= 2 { alike } else { Warp::own_lane() };
        }
        // A warp instruction is slow unless its mask is a constant, and a single lane needs none, so there are three
        // fast paths. They share the wait for room, which is nearly all of the code.
        if lanes.is_one_lane() {
            self.begin_post_as(Thread, lanes, count, ring_db, write)
        } else if lanes.is_whole() {
            self.begin_post_as(Warp::WHOLE, lanes, count, ring_db, write)
        } else {
            self.begin_post_as(lanes, lanes, count, ring_db, write)
        }
    }

    /// Reserves slots for `group`, which is `lanes`, and posts if they fit.
    #[inline(always)]
    fn begin_post_as(
        &self,
        group: impl Team,
        lanes: Warp,
        each: u32,
        ring_db: bool,
        write: &impl Fn(WqeSlot),
    ) -> BegunPost {
        let reservation = self.reserve(group, each, ring_db);
        let is_posted = reservation.fits(group, each);
        let outcome = match is_posted {
            true => self.post_whole(group, each, reservation, write),
            false => PostOutcome { status: Status::Ok, end: 0, must_publish: false },
        };
        BegunPost { lanes, reservation, is_posted, outcome }
    }

    /// Waits for room if the post has to. `count` is as it began, and `write` writes the same WQEs.
    #[inline(always)]
    pub(crate) fn finish_post(
        &self,
        paths: PathSet,
        count: u32,
        begun: BegunPost,
        write: &impl Fn(WqeSlot),
    ) -> PostOutcome {
        if begun.is_posted {
            return begun.outcome;
        }
        self.post_in_parts(begun.lanes.with_paths(paths), count, begun.reservation, write)
    }

    /// Posts `each` WQEs for every thread of `group`, as [`Queue::post`] does for the lanes that it finds. Only tests
    /// and loom models call it: a CPU's warp has one lane, so they have no other way to post as a group.
    #[inline(always)]
    pub fn post_as<G: Team>(&self, group: G, each: u32, ring_db: bool, write: &impl Fn(WqeSlot)) -> PostOutcome {
        let begun = self.begin_post_as(group, Warp::own_lane(), each, ring_db, write);
        if begun.is_posted { begun.outcome } else { self.post_in_parts(group, each, begun.reservation, write) }
    }

    /// Reserves `each` slots for every thread of `group`. Here and below, the leader updates the queue for the whole
    /// group.
    #[inline(always)]
    fn reserve(&self, group: impl Team, each: u32, ring_db: bool) -> Reservation {
        // Nothing before the reservation uses this, so that its load overlaps the atomic.
        // SAFETY: queues are in global memory.
        let ring = unsafe { sys::load_three_vectors(&self.ring) };
        let (mut found, mut progress) = (QueueState(0), Progress(0));
        if group.leads() {
            let slots = sys::unshared(u64::from(group.size() * each) * ONE_SLOT);
            found = QueueState(self.state.fetch_add(slots, Order::Relaxed));
            progress = self.progress();
        }
        let (ring_db, first) = (group.any(ring_db), group.share(found.reserved()));
        Reservation { ring, first, ring_db, was_quiet: found.is_quiet(), progress }
    }

    /// Posts a reservation that [fits](Reservation::fits).
    #[inline(always)]
    fn post_whole(
        &self,
        group: impl Team,
        each: u32,
        reservation: Reservation,
        write: &impl Fn(WqeSlot),
    ) -> PostOutcome {
        let (total, mine) = (group.size() * each, group.rank() * each);
        reservation.write(mine, each, total, write);
        // The next slot's cache line is in the consumer's core, and with many queues the hardware prefetcher does not
        // predict this access.
        #[cfg(not(target_arch = "nvptx64"))]
        sys::prefetch_for_write(
            core::ptr::from_ref(reservation.ring.slot(reservation.first.wrapping_add(total))) as u64
        );
        // The leader's fence now covers every lane's WQEs.
        group.sync();
        let must_publish = group.leads() && self.commit(&reservation, 0, total);
        PostOutcome { status: Status::Ok, end: reservation.first.wrapping_add(mine + each), must_publish }
    }

    /// Posts, not deferred, into `count` slots that the caller has reserved. `found` is the state before that
    /// reservation, and `progress` shows the slots to be free. Returns whether the caller must publish.
    #[inline(always)]
    pub(super) fn post_reserved(
        &self,
        (found, progress): (QueueState, Progress),
        count: u32,
        write: impl Fn(WqeSlot),
    ) -> bool {
        let (ring, first, was_quiet) = (self.ring, found.reserved(), found.is_quiet());
        self.post_whole(Thread, count, Reservation { ring, first, ring_db: true, was_quiet, progress }, &write)
            .must_publish
    }

    /// Posts as slots become free. A group larger than the ring could never have room for all its WQEs, so it posts in
    /// parts.
    #[inline(always)]
    fn post_in_parts<G: Team>(
        &self,
        group: G,
        each: u32,
        mut reservation: Reservation,
        write: &impl Fn(WqeSlot),
    ) -> PostOutcome {
        let (total, mine) = (group.size() * each, group.rank() * each);
        let end = reservation.first.wrapping_add(mine + each);
        let mut posted = PostOutcome { status: Status::Ok, end, must_publish: false };
        let (mut from, mut has_waited) = (0, false);
        loop {
            let part = if G::ALONE { each } else { (total - from).min(reservation.ring.depth).min(SLOTS_PER_WORD) };
            let mut status = Status::Ok;
            if group.leads() && reservation.must_wait(from + part) {
                let needed = reservation.needed(from + part);
                status = self.finish_or_fail(group.paths(), needed);
                // These are assigned again here, so that they hold no registers during the wait.
                (reservation.ring, reservation.progress) = (self.ring, Progress(needed.into()));
                has_waited = true;
            }
            // Passes the leader's acquire on to the group.
            group.sync();
            status = Status::from_code(group.share(status as u32));
            if status != Status::Ok {
                return PostOutcome { status: if mine < from { Status::Ok } else { status }, ..posted };
            }

            if mine.wrapping_sub(from) < part {
                reservation.write(mine, each, from + part, write);
            }
            // The leader's fence now covers every lane's WQEs.
            group.sync();
            if group.leads() {
                posted.must_publish |= self.commit(&reservation, from, part);
            }
            from += part;
            if from == total {
                if group.any(has_waited) {
                    self.yield_to_flush();
                }
                return posted;
            }
        }
    }

    /// Marks `count` written slots ready, from the reservation's slot `from` on, and says whether to publish.
    #[inline(always)]
    fn commit(&self, reservation: &Reservation, from: u32, count: u32) -> bool {
        let (ring, first, ring_db) = (&reservation.ring, reservation.first.wrapping_add(from), reservation.ring_db);
        // Fast path: if no WQE was waiting for a doorbell, and no other thread has changed the state since, take the
        // doorbell lock now and ring for these slots, without scanning the ready bitmap.
        let untouched = QueueState::empty(first).after_reserving(count);
        // This fence releases the WQEs to the fence in `publish`, or to the consumer. It also acquires the doorbell
        // lock, and so pairs with the release in `unlock_doorbell`.
        let fence = || sys::fence(ring.is_in_host_memory());
        if ring_db & reservation.was_quiet & (from == 0) {
            // Each branch has its own fence. A shared one would wait for the compare-and-swap's result, whereas this
            // one overlaps its latency.
            let seen = self.state.compare_swap(untouched.0, untouched.0 | DB_LOCKED, Order::Relaxed);
            fence();
            if seen == untouched.0 {
                // Wake bits are ignored, since this thread rings for exactly these slots anyway. A stale bit costs one
                // extra publish after the ring wraps.
                _ = ring.mark_ready(first, count);
                ring.ring_doorbell(untouched.reserved());
                self.unlock_doorbell(count);
                return false;
            }
        } else {
            fence();
        }
        ring.take_wake(ring.mark_ready(first, count)) || ring_db
    }
}
