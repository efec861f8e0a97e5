//! Reserving slots, writing requests and marking them ready.

use super::progress::Progress;
use super::ready_bits::SLOTS_PER_WORD;
use super::state::{DB_LOCKED, ONE_SLOT, QueueState};
use super::{Queue, Ring};
use crate::descriptor::Span;
use crate::sys::{self, Order, before};
use crate::wqe::{Header, Opcode, Operands, Wqe, WqeFlags, Wqebb};
use crate::{Status, Team, Thread, Warp};

/// What a post leaves to its caller.
#[must_use]
#[derive(Clone, Copy, Debug)]
pub struct PostOutcome {
    /// An error means that this thread's requests were not written.
    pub status: Status,
    /// The index after this thread's last request.
    pub end: u32,
    /// Whether the caller must now call [`Queue::publish`], before it waits for anything.
    pub must_publish: bool,
}

/// A slot that a poster may write, with the fields of its control segment that the queue decides.
pub struct WqeSlot<'a> {
    /// Where the request goes.
    pub slot: &'a Wqebb,
    /// Which of this thread's requests it is, from 0.
    pub nth: u32,
    /// The request's index.
    pub index: u32,
    /// The queue pair's number.
    pub qp_number: u32,
    /// [`WqeFlags::SIGNALLED`], on the last request that is marked with it.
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

/// Slots that a group has taken. Only its leader has `was_quiet` and `progress`.
#[derive(Clone, Copy)]
struct Reservation {
    ring: Ring,
    first: u32,
    /// Whether any thread's post is.
    ring_db: bool,
    /// Whether it found the state [quiet](State::is_quiet).
    was_quiet: bool,
    progress: Progress,
}

impl Reservation {
    /// The requests that must have finished before its first `count` slots are free.
    #[inline(always)]
    fn needed(&self, count: u32) -> u32 {
        self.first.wrapping_add(count).wrapping_sub(self.ring.depth)
    }

    #[inline(always)]
    fn must_wait(&self, count: u32) -> bool {
        self.progress.has_failed() | before(self.progress.done(), self.needed(count))
    }

    /// Whether it can be written at once, and in one part.
    #[inline(always)]
    fn fits(&self, group: impl Team, each: u32) -> bool {
        let total = group.size() * each;
        // Passes the leader's acquire on to the group.
        group.sync();
        !group.any(group.leads() & (self.must_wait(total) | (total > SLOTS_PER_WORD)))
    }

    /// Writes `each` requests, from its slot `mine` on, in a part that ends before its slot `part_end`.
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

/// Reserves, and returns from the caller with the post made if it fits. Otherwise gives the reservation. For a GPU,
/// LLVM would really build the `Result` of a function.
macro_rules! post_at_once {
    ($queue:expr, $group:expr, $each:expr, $ring_db:expr, $write:expr) => {{
        let reservation = $queue.reserve($group, $each, $ring_db);
        if reservation.fits($group, $each) {
            return $queue.post_whole($group, $each, reservation, $write);
        }
        reservation
    }};
}

impl Queue {
    /// Posts `count` requests, up to four, that `write` fills in. With `gather`, lanes that arrive together with one or
    /// two for the same queue reserve with one atomic, and write side by side.
    #[inline(always)]
    pub fn post(&self, gather: bool, count: u32, ring_db: bool, write: impl Fn(WqeSlot)) -> PostOutcome {
        if !gather {
            return self.post_in_parts(Thread, count, self.reserve(Thread, count, ring_db), &write);
        }
        let mut lanes = Warp::arriving();
        if !lanes.is_one_lane() {
            // The low bits of a queue's address are free, and only lanes with equal counts can go together.
            let alike = lanes.with(core::ptr::from_ref(self) as u64 | u64::from(count));
            lanes = if count <= 2 { alike } else { Warp::own_lane() };
        }
        // A warp instruction is slow unless its mask is a constant, and a lone lane needs none. The wait for room is
        // nearly all of the code, so the three share it.
        let reservation = if lanes.is_one_lane() {
            post_at_once!(self, Thread, count, ring_db, &write)
        } else if lanes.is_whole() {
            post_at_once!(self, Warp::WHOLE, count, ring_db, &write)
        } else {
            post_at_once!(self, lanes, count, ring_db, &write)
        };
        self.post_in_parts(lanes, count, reservation, &write)
    }

    /// Posts `each` requests for every thread of `group`, as [`Queue::post`] does for the lanes that it finds.
    #[inline(always)]
    pub fn post_as<G: Team>(&self, group: G, each: u32, ring_db: bool, write: &impl Fn(WqeSlot)) -> PostOutcome {
        let reservation = post_at_once!(self, group, each, ring_db, write);
        self.post_in_parts(group, each, reservation, write)
    }

    /// The leader acts for the whole group, here and below.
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
        // The consumer's core has the next slot's line, and among many queues the processor does not see it coming.
        #[cfg(not(target_arch = "nvptx64"))]
        sys::prefetch_for_write(
            core::ptr::from_ref(reservation.ring.slot(reservation.first.wrapping_add(total))) as u64
        );
        // The leader's fence now covers every lane's requests.
        group.sync();
        let must_publish = group.leads() && self.commit(&reservation, 0, total);
        PostOutcome { status: Status::Ok, end: reservation.first.wrapping_add(mine + each), must_publish }
    }

    /// Promptly posts into `count` slots that the caller has reserved, having found this state and progress that leaves
    /// them free. Says whether to publish.
    #[inline(always)]
    pub(super) fn post_taken(
        &self,
        (found, progress): (QueueState, Progress),
        count: u32,
        write: impl Fn(WqeSlot),
    ) -> bool {
        let (ring, first, was_quiet) = (self.ring, found.reserved(), found.is_quiet());
        self.post_whole(Thread, count, Reservation { ring, first, ring_db: true, was_quiet, progress }, &write)
            .must_publish
    }

    /// Posts as there is room. A group larger than the ring could never have room for all, so it goes in parts.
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
                status = self.finish_or_fail(needed);
                // Set anew, so that they take no registers during the wait.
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
            // The leader's fence now covers every lane's requests.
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
        // The short way: if nothing was waiting to be rung and nobody has touched the state since, take the role now
        // and ring for our own slots, with no scan.
        let untouched = QueueState::empty(first).after_reserving(count);
        // Releases the requests to the fence in `publish`, or to the consumer; acquires the role from `unlock_doorbell`.
        let fence = || sys::fence(ring.is_in_host_memory());
        if ring_db & reservation.was_quiet & (from == 0) {
            // One fence for both branches would wait for the swap, whose latency this one hides.
            let seen = self.state.compare_swap(untouched.0, untouched.0 | DB_LOCKED, Order::Relaxed);
            fence();
            if seen == untouched.0 {
                // A wake bit there could ask for no more than these slots. It costs a needless publish a lap later.
                _ = ring.mark_ready(first, count);
                ring.ring(untouched.reserved());
                self.unlock_doorbell(count);
                return false;
            }
        } else {
            fence();
        }
        ring.take_wake(ring.mark_ready(first, count)) || ring_db
    }
}
