//! Looking into send queues from the host while posters use them, whichever memory they lie in.

use peal_device::internals::queue::Ring;
use peal_device::internals::sys::before;
use peal_device::internals::wqe::Wqe;

use super::set::QueueSet;
use crate::{Result, Status};

/// One queue at one moment.
pub(crate) struct QueueSnapshot {
    /// The index after the last request that was posted.
    pub reserved: u32,
    /// The index after the last request that is known to have finished well.
    pub finished: u32,
    /// Why the channel has failed, whether or not its posters have heard yet.
    pub failure: Option<Status>,
    /// Whether a post or a flush has returned that failure.
    pub is_reported: bool,
    /// Whether a flush has vouched for all of its requests.
    pub is_flushed: bool,
    /// Whether any request has yet to be rung.
    pub has_backlog: bool,
    ring: Ring,
}

impl QueueSnapshot {
    /// Whether the requests below `end` have finished, or never will.
    pub fn is_settled(&self, end: u32) -> bool {
        self.failure.is_some() || !before(self.finished, end)
    }
}

impl QueueSet {
    /// A peer's open queues, by channel.
    pub fn snapshots(&self, peer: u32) -> Result<Vec<QueueSnapshot>> {
        self.inspect(peer, |queue| {
            let ((ring, completion, mut finished), mut failure) = (queue.parts(), queue.failure());
            let (reserved, has_backlog) = (queue.reserved(), queue.has_backlog());
            if finished != reserved {
                // SAFETY: a completion entry lies in the same memory as its ring.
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
            Ok(QueueSnapshot { reserved, finished, failure, is_reported, is_flushed, has_backlog, ring })
        })
    }

    /// The index after the last unfinished request that `is_wanted`, among those whose posts returned before the
    /// snapshot was taken. Such a request stays in its slot until it has finished.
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
