//! Reading send queues from the host while posting threads use them, in host or GPU memory.

use peal_device::internals::queue::Ring;
use peal_device::internals::sys::before;
use peal_device::internals::wqe::Wqe;

use super::set::QueueSet;
use crate::{Result, Status};

/// One queue at one moment.
pub(crate) struct QueueSnapshot {
    /// The index after the last WQE that was posted.
    pub reserved: u32,
    /// The index after the last WQE that is known to have succeeded.
    pub finished: u32,
    /// Why the channel has failed, even if no posting thread has seen that yet.
    pub failure: Option<Status>,
    /// Whether a post or a flush has returned that failure.
    pub is_reported: bool,
    /// Whether a successful flush has covered all of its WQEs.
    pub is_flushed: bool,
    /// How many WQEs still wait for a doorbell.
    pub backlog: u32,
    /// For how long posts and flushes have waited for the consumer.
    pub stalled_ns: u64,
    ring: Ring,
}

impl QueueSnapshot {
    /// Whether the WQEs below `end` have finished, or never will.
    pub fn is_settled(&self, end: u32) -> bool {
        self.failure.is_some() || !before(self.finished, end)
    }
}

impl QueueSet {
    /// A peer's open queues, by channel.
    pub fn snapshots(&self, peer: u32) -> Result<Vec<QueueSnapshot>> {
        self.inspect(peer, |queue| {
            let ((ring, completion, mut finished), mut failure) = (queue.parts(), queue.failure());
            let (reserved, backlog, stalled_ns) = (queue.reserved(), queue.backlog(), queue.stalled_ns());
            if finished != reserved {
                // SAFETY: a CQE lies in the same memory as its ring.
                let entry = unsafe {
                    match self.is_on_gpu() && !ring.is_in_host_memory() {
                        true => self.copy_of(completion, 1, true)?[0].read(),
                        false => (*completion).read(),
                    }
                };
                finished = entry.finished_well(finished);
                failure = failure.or(entry.error.map(|syndrome| syndrome.status()));
            }
            let (is_reported, is_flushed) = (queue.is_reported(), queue.is_flushed(reserved));
            Ok(QueueSnapshot { reserved, finished, failure, is_reported, is_flushed, backlog, stalled_ns, ring })
        })
    }

    /// The index after the last unfinished WQE that `is_wanted`, among those whose posts returned before the snapshot
    /// was taken. Such a WQE stays in its slot until it has finished.
    pub fn end_of_last(&self, queue: &QueueSnapshot, is_wanted: impl Fn(&Wqe) -> bool) -> Result<Option<u32>> {
        if queue.is_settled(queue.reserved) {
            return Ok(None);
        }
        let Ring { slots, depth, .. } = queue.ring;
        // SAFETY: the ring has that many slots, in the memory that its flag names.
        let slots = unsafe { self.copy_of(slots, depth as usize, !queue.ring.is_in_host_memory()) }?;
        let holds_wanted = |&index: &u32| {
            // SAFETY: the slots are a copy that nothing writes.
            let request = unsafe { slots[(index & (depth - 1)) as usize].read() };
            request.is_some_and(|request| request.header.index == index & 0xffff && is_wanted(&request))
        };
        let count = queue.reserved.wrapping_sub(queue.finished).min(depth);
        let last = (0..count).rev().map(|nth| queue.finished.wrapping_add(nth)).find(holds_wanted);
        Ok(last.map(|index| index.wrapping_add(1)))
    }
}
