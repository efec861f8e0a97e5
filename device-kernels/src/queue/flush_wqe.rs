//! Flush WQEs, with which a flush, and some signals, make a NIC's RDMA WRITEs visible.
//!
//! A NIC completes a WQE while its data may still be crossing PCIe. The NIC's next read of the same memory cannot pass
//! that data, so the data is in place once such a read has completed.

use super::state::QueueState;
use super::{Queue, WqeSlot};
use crate::sys::{self, Order, Word32, join, split};
use crate::wqe::{Header, Opcode, Operands, Wqe, WqeFlags};
use crate::{Status, Team};

/// An 8-byte RDMA READ or WRITE that is posted only for its ordering. Nothing uses the bytes.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct FlushWqe {
    pub remote_address: u64,
    pub local_address: u64,
    pub remote_key: u32,
    pub local_key: u32,
    /// Not 0 for a fenced RDMA WRITE, which reads this rank's memory once earlier gets have completed. 0 for an RDMA
    /// READ of the peer's memory.
    pub is_write: u32,
}

impl FlushWqe {
    /// The WQE for this index of a QP. The first of a set is strongly ordered: under adaptive routing a read could
    /// otherwise pass the writes that it is to flush.
    #[inline(always)]
    pub fn request(self, index: u32, qp_number: u32, flags: WqeFlags, is_first: bool) -> Wqe {
        let (opcode, order) = match self.is_write {
            0 => (Opcode::Read, WqeFlags::empty()),
            _ => (Opcode::Write, WqeFlags::FENCE),
        };
        let flags = flags | if is_first { WqeFlags::STRONG_ORDER } else { order };
        let Self { remote_address, remote_key, local_address: address, local_key: key, .. } = self;
        let header = Header { opcode, index, qp_number, flags, remote_address, remote_key };
        Wqe { header, operands: Operands::Buffer { address, key, bytes: 8 } }
    }
}

/// Which signals and atomics of a queue could become visible before earlier data, and so must follow flush READs.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SignalFlush {
    /// All writes take one PCIe route to the peer's memory, which keeps them in order.
    Never = 0,
    /// The peer's GPU or NIC may make writes visible out of order. Only sets need the READs: an atomic begins with a
    /// read, which flushes earlier writes by itself.
    BeforeSets = 1,
    /// Some imports lie in the peer's host memory and some in its GPU's.
    Always = 2,
}

/// The state that a queue has only if a NIC consumes it.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct NicState {
    /// The WQEs that end each flush. If this rank has a GPU, the first makes the NIC read that GPU's memory.
    pub flush_wqes: *const FlushWqe,
    /// How many flush WQEs there are: at most four, and no more than the ring's depth.
    pub flush_wqe_count: u32,
    /// How many of the last of them are READs: one of the peer's host memory, and one of its GPU's if it has one. The
    /// others serve only gets.
    pub flush_read_count: u32,
    /// 1 if the posting threads' GPU may see an atomic's CQE before its result. The first flush WQE then follows each
    /// fetching atomic.
    pub flushes_after_fetch: u32,
    /// A word in host memory, which the host sets when the peer is lost. Setting it needs no CUDA driver call.
    pub is_lost: *const Word32,
}

impl NicState {
    pub(super) const NONE: Self = Self {
        flush_wqes: core::ptr::null(),
        flush_wqe_count: 0,
        flush_read_count: 0,
        flushes_after_fetch: 0,
        is_lost: core::ptr::null(),
    };
}

impl Queue {
    /// Makes a NIC the consumer of this unused queue.
    ///
    /// # Safety
    /// The fields are as described, and readable, for the threads that will post, for as long as those use the queue.
    pub unsafe fn set_nic(&mut self, nic: NicState) {
        self.nic = nic;
        let end = self.reserved();
        self.claims.last_flush.store(join(end.wrapping_sub(nic.flush_wqe_count), end), Order::Relaxed);
    }

    /// Whether a NIC consumes it, so that a flush must end with flush WQEs.
    #[inline(always)]
    pub fn has_flush_wqes(&self) -> bool {
        self.nic.flush_wqe_count != 0
    }

    /// Writes the flush WQE that has `left - 1` others after it.
    #[inline(always)]
    pub(crate) fn fill_flush_wqe(&self, at: WqeSlot, left: u32, is_first: bool) {
        self.fill_nth_flush_wqe(at, self.nic.flush_wqe_count - left, is_first);
    }

    #[inline(always)]
    pub(crate) fn fill_nth_flush_wqe(&self, at: WqeSlot, nth: u32, is_first: bool) {
        // SAFETY: the slot is reserved and free, and `set_nic` guarantees `flush_wqe_count` WQEs.
        unsafe {
            at.slot.write((*self.nic.flush_wqes.add(nth as usize)).request(at.index, at.qp_number, at.flags, is_first));
        }
    }

    /// How many flush WQEs a flush by this thread needs.
    #[inline(always)]
    fn flush_length(&self) -> u32 {
        let has_carried_get = self.claims.has_carried_get.load(Order::Relaxed) != 0;
        if has_carried_get { self.nic.flush_wqe_count } else { self.nic.flush_read_count }
    }

    /// The indices of the first of the last set of flush WQEs, and after its last.
    #[inline(always)]
    pub(super) fn last_flush(&self) -> [u32; 2] {
        split(self.claims.last_flush.load(Order::Relaxed))
    }

    /// Whether the WQEs below `end` finish with all the flush WQEs that they need.
    #[inline(always)]
    pub(super) fn ends_with_flush(&self, end: u32) -> bool {
        let [flush_start, flush_end] = self.last_flush();
        (flush_end == end) & (flush_end.wrapping_sub(flush_start) >= self.flush_length())
    }

    /// Whether all that was posted is in place at the peer.
    #[inline(always)]
    pub(crate) fn is_settled(&self) -> bool {
        let end = self.reserved();
        self.has_finished(end) && (!self.has_flush_wqes() || self.ends_with_flush(end))
    }

    #[inline(always)]
    pub(crate) fn flushes_after_fetch(&self) -> u32 {
        self.nic.flushes_after_fetch
    }

    /// Records that the queue has carried a get. It is called before the get is posted, so that any atomic ordered
    /// after the get sees the record.
    #[inline(always)]
    pub(crate) fn note_get(&self) {
        self.claims.has_carried_get.store(1, Order::Relaxed);
    }

    /// Whether an atomic with no flush READs before it needs the fence bit. A NIC orders it after writes and atomics
    /// anyway, and the fence would cost it a round trip, so it is set only once the queue has carried a get. A proxy
    /// always needs the bit, by which it recognises a signal.
    #[inline(always)]
    pub(crate) fn fences_atomics(&self) -> bool {
        (self.claims.has_carried_get.load(Order::Relaxed) != 0) | !self.has_flush_wqes()
    }

    /// How many flush READs must go directly before a signal or an atomic. Its flags hold it until they complete.
    #[inline(always)]
    pub(crate) fn flushes_before(&self, is_set: bool) -> u32 {
        // The host raises `signal_flush` before it hands out the import that needs it, and so before any put to that
        // import.
        let is_needed = self.signal_flush.load(Order::Relaxed) + u32::from(is_set) >= SignalFlush::Always as u32;
        if is_needed { self.nic.flush_read_count } else { 0 }
    }

    /// Ensures that a set of flush WQEs follows everything posted so far. The caller then waits for their completion.
    ///
    /// A reservation cannot be undone, and a flush that times out must leave the queue usable, so this reserves slots
    /// only when they are free. While it waits, threads that found the queue full pause in `yield_to_flush`, so
    /// that they cannot starve it.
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

    /// Posts the flush WQEs if there is room, unless a set of them already ends at `since` or later.
    #[inline(always)]
    fn try_post_flush(&self, since: u32) -> Option<Status> {
        let ([flush_start, flush_end], count) = (self.last_flush(), self.flush_length());
        let (state, progress) = (QueueState(self.state.load(Order::Relaxed)), self.progress());
        // The thread that posted that set may not have seen this thread's get.
        let is_whole = flush_end.wrapping_sub(flush_start) >= count;
        if progress.has_failed() || is_whole & (flush_end.wrapping_sub(since) <= state.reserved().wrapping_sub(since)) {
            return Some(Status::of(progress.check()));
        }
        let end = state.reserved().wrapping_add(count);
        let has_room = !sys::before(progress.done(), end.wrapping_sub(self.ring.depth));
        let must_publish = if has_room {
            // While this thread loses the race it does not poll the CQE, so the winners run out of room and yield to
            // it.
            if self.state.compare_swap(state.0, state.after_reserving(count).0, Order::Relaxed) != state.0 {
                return None;
            }
            self.claims.last_flush.store(join(state.reserved(), end), Order::Relaxed);
            self.post_reserved(
                (state, progress),
                count,
                #[inline(always)]
                |at| {
                    let nth = at.nth;
                    self.fill_flush_wqe(at, count - nth, nth == 0);
                },
            )
        } else {
            self.read_completion(progress);
            // Publishing also rings the doorbell for the threads that are yielding to this flush.
            state.backlog() != 0
        };
        let published = if must_publish { self.publish() } else { Ok(()) };
        published.err().or(has_room.then_some(Status::Ok))
    }

    /// Pauses a thread that had to wait for room, and has marked its slots ready, for as long as a flush is waiting for
    /// room.
    #[inline(always)]
    pub(super) fn yield_to_flush(&self) {
        if self.has_flush_wqes() {
            self.spin_until(|| self.claims.flush_waiters.load(Order::Relaxed) == 0);
        }
    }
}
