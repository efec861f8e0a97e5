//! Noticing that the NICs' link is cut while the control connection, which may take another network, is not.
//!
//! A channel's own CQ cannot show the cut: later error CQEs overwrite the first, and an idle channel has none. So each
//! peer has one more QP on each rail, with a single RDMA READ in flight at a time.

use std::time::Duration;

use peal_device::internals::queue::FlushWqe;
use peal_device::internals::sys;
use peal_device::internals::wqe::WqeFlags;

use super::queue_pair::{DevxQp, explain};
use crate::sys::stopwatch::nanoseconds;
use crate::{Error, Result, Status};

pub(super) struct Keepalive {
    read: FlushWqe,
    /// How many WQEs have been posted to the QP.
    head: u16,
    silent_ticks: u64,
    most_silent_ticks: u64,
}

impl Keepalive {
    /// For a QP in host memory that has had `head` WQEs, with a tick in each `period`.
    pub fn new(read: FlushWqe, head: u32, link_timeout: Duration, period: Duration) -> Self {
        // This comes after the NIC's last retry, and before the channels give up, so that it can report the cause.
        let most_silent_ticks = nanoseconds(link_timeout).div_ceil(nanoseconds(period));
        Self { read, head: head as u16, silent_ticks: 0, most_silent_ticks }
    }

    /// Posts the next read if the last was answered, and says whether it was. It fails once the peer's NIC counts as gone.
    ///
    /// # Safety
    /// The queue pair is connected, and nothing else posts to it.
    pub unsafe fn tick(&mut self, pair: &DevxQp) -> Result<bool> {
        let finished = pair.finished()?.map_err(|syndrome| Error::new(Status::PeerLost, explain(syndrome)))?;
        if finished != self.head {
            self.silent_ticks += 1;
            let silent =
                || Error::new(Status::PeerLost, "the peer's NIC does not answer within three times PEAL_PEER_TIMEOUT");
            return if self.silent_ticks < self.most_silent_ticks { Ok(false) } else { Err(silent()) };
        }
        self.silent_ticks = 0;
        let (rings, index) = (&pair.rings, u32::from(self.head));
        self.head = self.head.wrapping_add(1);
        // SAFETY: the slot is in the ring, which is in host memory and empty, and nothing else posts to the QP.
        unsafe {
            let slot = &*pair.buffers().sq().slots.add((index % rings.depth) as usize);
            slot.write(self.read.request(index, pair.number(), WqeFlags::SIGNALLED, false));
            // Pairs with the NIC's read of the slot, which the doorbell record alone can trigger.
            sys::fence(true);
            pair.buffers().set_record(&**rings, self.head.into())?;
        }
        rings.adapter.ring_doorbell(pair.number(), self.head.into());
        Ok(true)
    }
}
