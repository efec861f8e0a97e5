//! Channels with two queues. A peer that is reached through a NIC may have regions that its NIC could not register.
//! Those are reached by messages, through a second queue for each channel.

use core::mem::offset_of;

use super::Queue;
use crate::sys::Order;
use crate::{PathSet, Status, Team, Thread};

impl Queue {
    /// Where the host stores the address of the channel's other queue, as a `u64`, before it sets
    /// [`TWO_PATHS`](crate::descriptor::DescriptorFlags::TWO_PATHS) on any import of the peer. In the queue that
    /// carries messages, it adds [`Queue::IS_FALLBACK`].
    pub const TWIN_OFFSET: usize = offset_of!(Self, twin);
    /// See [`Queue::TWIN_OFFSET`].
    pub const IS_FALLBACK: u64 = 1;

    /// Stores that word under loom, whose atomics have no fixed layout.
    #[cfg(loom)]
    pub fn set_twin(&mut self, word: u64) {
        self.twin.store(word, Order::Relaxed);
    }

    /// The channel's other queue. The caller has seen `TWO_PATHS` in a descriptor.
    #[inline(always)]
    pub(crate) fn twin(&self) -> &Self {
        // SAFETY: the flag is stored only after this word, and queues live as long as their context.
        unsafe { &*(self.twin_address() as *const Self) }
    }

    /// Where the channel's other queue is, or 0.
    #[inline(always)]
    pub(crate) fn twin_address(&self) -> u64 {
        self.twin.load(Order::Relaxed) & !Self::IS_FALLBACK
    }

    /// Whether this is the one of the two that carries messages.
    #[inline(always)]
    pub(crate) fn is_fallback(&self) -> bool {
        self.twin.load(Order::Relaxed) & Self::IS_FALLBACK != 0
    }

    /// Posts a NIC's flush WQEs in the middle of a post: it has a post's deadline, and fails the channel if that passes.
    /// A NIC makes room whatever this rank's inbox holds, so this wait leaves that alone.
    #[inline(always)]
    pub(crate) fn post_flush_or_fail(&self) -> Status {
        if !self.has_flush_wqes() {
            return Status::Ok;
        }
        let status = self.while_progressing(
            Thread,
            #[inline(always)]
            |slice_ns| self.post_flush(Thread.with_paths(PathSet::MappedAndNic), slice_ns),
        );
        if status == Status::Ok { status } else { self.abandon(status) }
    }
}
