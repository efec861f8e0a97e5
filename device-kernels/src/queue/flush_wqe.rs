//! The requests with which a flush, and some signals, make a NIC's writes visible.
//!
//! A NIC reports a request as finished while its data may still be crossing PCIe. Its next read of the same memory
//! cannot pass that data, so once such a read has finished the data is there.

use super::state::QueueState;
use super::{Queue, WqeSlot};
use crate::sys::{self, Order, Word32};
use crate::wqe::{Header, Opcode, Operands, Wqe, WqeFlags};
use crate::{Status, Team};

/// A transfer of eight bytes whose values mean nothing.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct FlushWqe {
    pub remote_address: u64,
    pub local_address: u64,
    pub remote_key: u32,
    pub local_key: u32,
    /// Not 0 for a write, which reads this rank's memory once earlier gets have ended. Otherwise it reads the peer's.
    pub is_write: u32,
}

impl FlushWqe {
    /// Its request at this index of a queue pair.
    #[inline(always)]
    pub fn request(self, index: u32, qp_number: u32, flags: WqeFlags) -> Wqe {
        let (opcode, flags) =
            if self.is_write != 0 { (Opcode::Write, flags | WqeFlags::FENCE) } else { (Opcode::Read, flags) };
        let Self { remote_address, remote_key, local_address: address, local_key: key, .. } = self;
        let header = Header { opcode, index, qp_number, flags, remote_address, remote_key };
        Wqe { header, operands: Operands::Buffer { address, key, bytes: 8 } }
    }
}

/// Which of a queue's signals and atomics could be seen before earlier data, and so go behind reads that push it in.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SignalFlush {
    /// All takes one way to the peer's memory, which keeps its order.
    Never = 0,
    /// The peer's GPU may show a NIC's writes out of order. An atomic begins with a read, and so pushes by itself.
    BeforeSets = 1,
    /// Some imports lie in the peer's host memory and some in its GPU's.
    Always = 2,
}

/// Those reads: of the host's memory and of the GPU's. They are the last nudges for a peer that has both.
const FLUSH_READS: u32 = 2;

/// What a queue has only if a NIC consumes it.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct NicState {
    /// The requests that end each flush. If this rank has a GPU, the first reads that.
    pub flush_wqes: *const FlushWqe,
    /// At most four, and the ring holds them.
    pub flush_wqe_count: u32,
    /// 1 if the posters' GPU may show a completion before an atomic's result, so that the first nudge must push that in.
    pub flushes_after_fetch: u32,
    /// A word in host memory, which the host sets when the peer is lost. That takes no call of a GPU's driver.
    pub is_lost: *const Word32,
}

impl NicState {
    pub(super) const NONE: Self =
        Self { flush_wqes: core::ptr::null(), flush_wqe_count: 0, flushes_after_fetch: 0, is_lost: core::ptr::null() };
}

impl Queue {
    /// Makes this unused queue a NIC's.
    ///
    /// # Safety
    /// The fields are as described, and readable, for the threads that will post, for as long as those use the queue.
    pub unsafe fn set_nic(&mut self, nic: NicState) {
        self.nic = nic;
        self.claims.flush_end.store(self.reserved(), Order::Relaxed);
    }

    #[inline(always)]
    pub(crate) fn has_flush_wqes(&self) -> bool {
        self.nic.flush_wqe_count != 0
    }

    /// Writes the nudge that has `left - 1` others after it.
    #[inline(always)]
    pub(crate) fn fill_flush_wqe(&self, at: WqeSlot, left: u32) {
        self.fill_nth_flush_wqe(at, self.nic.flush_wqe_count - left);
    }

    #[inline(always)]
    pub(crate) fn fill_nth_flush_wqe(&self, at: WqeSlot, nth: u32) {
        // SAFETY: the place is reserved and has room; `set_nic` vouches for the rest, and for `FLUSH_READS` of them the
        // host, which asks for those only if the peer has a GPU.
        unsafe { at.slot.write((*self.nic.flush_wqes.add(nth as usize)).request(at.index, at.qp_number, at.flags)) };
    }

    #[inline(always)]
    pub(crate) fn flushes_after_fetch(&self) -> u32 {
        self.nic.flushes_after_fetch
    }

    /// Comes before a get is posted, so that any atomic that the get happens before finds it noted.
    #[inline(always)]
    pub(crate) fn note_get(&self) {
        self.claims.has_carried_get.store(1, Order::Relaxed);
    }

    /// Whether an atomic with no pushes before it needs the fence. A NIC keeps it behind writes and atomics anyway, and
    /// the fence would cost each a round trip. A proxy takes the fence as the mark of a signal.
    #[inline(always)]
    pub(crate) fn fences_atomics(&self) -> bool {
        (self.claims.has_carried_get.load(Order::Relaxed) != 0) | !self.has_flush_wqes()
    }

    /// How many nudges must go directly before a signal or an atomic, whose fence then holds it until they end.
    #[inline(always)]
    pub(crate) fn flushes_before(&self, is_set: bool) -> u32 {
        // The host raises it before it gives out the import that makes it needed, and so before any put to that.
        let is_needed = self.signal_flush.load(Order::Relaxed) + u32::from(is_set) >= SignalFlush::Always as u32;
        if is_needed { FLUSH_READS } else { 0 }
    }

    /// Sees to it that a run of nudges follows all that has been posted. The caller then waits for what is unfinished.
    ///
    /// Slots cannot be given back, and a flush that times out must harm nothing. So this takes slots only when they are
    /// free. Meanwhile posters [give way](Queue::give_way), or those that keep the ring full would hold it off for ever.
    #[inline(always)]
    pub fn post_flush(&self, team: impl Team, timeout_ns: u64) -> Status {
        let since = self.reserved();
        let mut is_counted = false;
        let status = self.wait(
            team,
            timeout_ns,
            #[inline(always)]
            || {
                let outcome = self.try_post_flush(since);
                if outcome.is_none() && !is_counted {
                    self.claims.flush_waiters.fetch_add(1, Order::Relaxed);
                    is_counted = true;
                }
                outcome
            },
        );
        if is_counted {
            self.claims.flush_waiters.fetch_add(u32::MAX, Order::Relaxed);
        }
        status
    }

    /// Posts the nudges if there is room, unless a run of them ends at `since` or later.
    #[inline(always)]
    fn try_post_flush(&self, since: u32) -> Option<Status> {
        let (flush_end, count) = (self.claims.flush_end.load(Order::Relaxed), self.nic.flush_wqe_count);
        let (state, progress) = (QueueState(self.state.load(Order::Relaxed)), self.progress());
        if progress.has_failed() || flush_end.wrapping_sub(since) <= state.reserved().wrapping_sub(since) {
            return Some(Status::of(progress.check()));
        }
        let end = state.reserved().wrapping_add(count);
        let has_room = !sys::before(progress.done(), end.wrapping_sub(self.ring.depth));
        let must_publish = if has_room {
            // While it loses this race it reads no completion, so the winners run out of room and give way.
            if self.state.compare_swap(state.0, state.after_reserving(count).0, Order::Relaxed) != state.0 {
                return None;
            }
            self.claims.flush_end.store(end, Order::Relaxed);
            self.post_taken(
                (state, progress),
                count,
                #[inline(always)]
                |at| {
                    let nth = at.nth;
                    self.fill_nth_flush_wqe(at, nth);
                },
            )
        } else {
            self.read_completion(progress);
            // This also rings for posters that are giving way.
            state.backlog() != 0
        };
        let published = if must_publish { self.publish() } else { Ok(()) };
        published.err().or(has_room.then_some(Status::Ok))
    }

    /// Holds a poster that has had to wait for room, and has marked its slots, while a flush is waiting for room too.
    #[inline(always)]
    pub(super) fn yield_to_flush(&self) {
        if self.has_flush_wqes() {
            self.await_poster(|| self.claims.flush_waiters.load(Order::Relaxed) == 0);
        }
    }
}
