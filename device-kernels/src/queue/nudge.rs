//! The requests with which a flush makes a NIC's writes visible.
//!
//! A NIC reports a request as finished while its data may still be crossing PCIe. Its next read of the same memory
//! cannot pass that data, so once such a read has finished the data is there.

use super::Queue;
use super::state::State;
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
    /// They are readable, for the threads that will post, for as long as those use the queue.
    pub unsafe fn set_nudges(&mut self, first: *const Nudge, count: u32) {
        self.nudges = Nudges { first, count };
        self.claims.nudged.store(State(self.state.load(Order::Relaxed)).reserved(), Order::Relaxed);
    }

    #[inline(always)]
    pub(crate) fn has_nudges(&self) -> bool {
        self.nudges.count != 0
    }

    /// Posts the nudges, unless they are the last requests already. The caller then waits for what is unfinished.
    #[inline(always)]
    pub(crate) fn nudge(&self) -> Result<(), Status> {
        let before = State(self.state.load(Order::Relaxed)).reserved();
        if self.claims.nudged.load(Order::Relaxed) == before {
            return Ok(());
        }
        let mut done = 0;
        loop {
            let posted = self.post(
                false,
                1,
                false,
                // SAFETY: the place is reserved and has room, and `set_nudges` vouches for the rest.
                #[inline(always)]
                |at| unsafe {
                    at.slot.write((*self.nudges.first.add(done as usize)).request(at.index, at.qp_number, at.flags));
                },
            );
            posted.status.into_result()?;
            if posted.must_publish {
                self.publish()?;
            }
            done += 1;
            if done == self.nudges.count {
                // Another thread's request in between would have been followed by only some of them.
                if posted.end == before.wrapping_add(done) {
                    self.claims.nudged.store(posted.end, Order::Relaxed);
                }
                return Ok(());
            }
        }
    }
}
