//! The requests with which a flush, and some signals, make a NIC's writes visible.
//!
//! A NIC reports a request as finished while its data may still be crossing PCIe. Its next read of the same memory
//! cannot pass that data, so once such a read has finished the data is there.

use super::state::State;
use super::{Place, Queue};
use crate::Status;
use crate::sys::Order;
use crate::wqe::{FENCE, Header, Opcode, Operands, Request};

/// A transfer of eight bytes whose values mean nothing.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Nudge {
    pub remote_address: u64,
    pub local_address: u64,
    pub remote_key: u32,
    pub local_key: u32,
    /// Not 0 for a write, which reads this rank's memory once earlier gets have ended. Otherwise it reads the peer's.
    pub is_write: u32,
}

impl Nudge {
    /// Its request at this index of a queue pair.
    #[inline(always)]
    pub fn request(self, index: u32, qp_number: u32, flags: u32) -> Request {
        let (opcode, flags) = if self.is_write != 0 { (Opcode::Write, flags | FENCE) } else { (Opcode::Read, flags) };
        let Self { remote_address, remote_key, local_address: address, local_key: key, .. } = self;
        let header = Header { opcode, index, qp_number, flags, remote_address, remote_key };
        Request { header, operands: Operands::Buffer { address, key, bytes: 8 } }
    }
}

/// Which of a queue's signals and atomics could be seen before earlier data, and so go behind reads that push it in.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Pushing {
    /// All takes one way to the peer's memory, which keeps its order.
    Never = 0,
    /// The peer's GPU may show a NIC's writes out of order. An atomic begins with a read, and so pushes by itself.
    BeforeSets = 1,
    /// Some imports lie in the peer's host memory and some in its GPU's.
    Always = 2,
}

/// Those reads: of the host's memory and of the GPU's. They are the last nudges for a peer that has both.
const PUSHES: u32 = 2;

#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct Nudges {
    first: *const Nudge,
    count: u32,
}

impl Nudges {
    pub const NONE: Self = Self { first: core::ptr::null(), count: 0 };
}

impl Queue {
    /// Makes each flush of this unused queue end with these requests.
    ///
    /// # Safety
    /// There are at most four, and the ring holds them. They are readable, for the threads that will post, for as long as those use the queue.
    pub unsafe fn set_nudges(&mut self, first: *const Nudge, count: u32) {
        self.nudges = Nudges { first, count };
        self.claims.nudged.store(State(self.state.load(Order::Relaxed)).reserved(), Order::Relaxed);
    }

    #[inline(always)]
    pub(crate) fn has_nudges(&self) -> bool {
        self.nudges.count != 0
    }

    /// Writes the nudge that has `left - 1` others after it.
    #[inline(always)]
    pub(crate) fn fill_nudge(&self, at: Place, left: u32) {
        // SAFETY: the place is reserved and has room; `set_nudges` vouches for the rest, and for `PUSHES` of them the
        // host, which asks for those only if the peer has a GPU.
        unsafe {
            let nudge = *self.nudges.first.add((self.nudges.count - left) as usize);
            at.slot.write(nudge.request(at.index, at.qp_number, at.flags));
        }
    }

    /// How many nudges must go directly before a signal or an atomic, whose fence then holds it until they end.
    #[inline(always)]
    pub(crate) fn pushes_before(&self, is_set: bool) -> u32 {
        // The host raises it before it gives out the import that makes it needed, and so before any put to that.
        let is_needed = self.pushing.load(Order::Relaxed) + u32::from(is_set) >= Pushing::Always as u32;
        if is_needed { PUSHES } else { 0 }
    }

    /// Posts the nudges, unless they are the last requests already, and says whether they are under way. Either way
    /// the caller then waits for what is unfinished.
    ///
    /// A post that waits for room in vain fails its channel, and a flush must not. So this declines if it would be the
    /// first to wait. Behind others it does wait, or posters that keep the ring full would hold it off for ever.
    #[inline(always)]
    pub(crate) fn nudge(&self) -> Result<bool, Status> {
        let (before, count) = (State(self.state.load(Order::Relaxed)).reserved(), self.nudges.count);
        if self.claims.nudged.load(Order::Relaxed) == before {
            return Ok(true);
        }
        if self.ring.depth.wrapping_sub(before.wrapping_sub(self.progress().done())) < count {
            return Ok(false);
        }
        let posted = self.post(
            false,
            count,
            false,
            #[inline(always)]
            |at| {
                let left = count - at.nth;
                self.fill_nudge(at, left);
            },
        );
        posted.status.into_result()?;
        self.claims.nudged.store(posted.end, Order::Relaxed);
        if posted.must_publish {
            self.publish()?;
        }
        Ok(true)
    }
}
