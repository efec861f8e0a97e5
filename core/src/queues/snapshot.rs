//! Looking into send queues from the host while posters use them, whichever memory they lie in.

use peal_device::internals::queue::{Queue, Ring};
use peal_device::internals::sys::before;
use peal_device::internals::wqe::Wqe;

use super::QueueSet;
use crate::sys::shared_copy::copy_shared;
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
    /// A copy of values that others may be changing, which lie in the posters' own memory or else in the host's.
    ///
    /// # Safety
    /// `from` is `count` values in that memory, and any bytes make a `T`.
    pub(super) unsafe fn copy_of<T>(&self, from: *const T, count: usize, is_near: bool) -> Result<Vec<T>> {
        let (mut copy, bytes) = (Vec::<T>::with_capacity(count), count * size_of::<T>());
        // SAFETY: the caller's promise, and the copy fills the vector.
        unsafe {
            match self.gpu.as_ref().filter(|_| is_near) {
                Some(gpu) => gpu.copy(copy.as_mut_ptr() as u64, from as u64, bytes as u64)?,
                None => copy_shared(copy.as_mut_ptr().cast(), from.cast(), bytes),
            }
            copy.set_len(count);
        }
        Ok(copy)
    }

    /// Gives `read` each of a peer's open queues. They may be copies, so it must follow none of their pointers.
    pub(super) fn inspect<T>(&self, peer: u32, read: impl Fn(&Queue) -> Result<T>) -> Result<Vec<T>> {
        let (first, count) = (self.queue(peer, 0), self.encoder.channels as usize);
        // SAFETY: the queues are open, and lie side by side in the posters' memory.
        unsafe {
            match self.is_on_gpu() {
                true => self.copy_of(first, count, true)?.iter().map(read).collect(),
                false => std::slice::from_raw_parts(first, count).iter().map(read).collect(),
            }
        }
    }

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
