//! The proxy's end of one send queue.

use std::sync::Arc;

use peal_device::internals::queue::RESULT_CELLS;
use peal_device::internals::staging::return_chunk;
use peal_device::internals::sys::{Order, Word32};
use peal_device::internals::wqe::{self, Completion, Wqebb};

use super::set::QueueSet;
use crate::proto::layout::SqBuffers;

/// What a proxy reads and writes of one queue.
pub(crate) struct ConsumerEnd {
    /// Keeps the host blocks, into which all the pointers lead.
    side: Arc<QueueSet>,
    channel: u32,
    depth: u32,
    buffers: SqBuffers,
    activity: *const Word32,
    returned_count: *const Word32,
}

// SAFETY: the pointers lead into host memory that is made to be shared.
unsafe impl Send for ConsumerEnd {}

impl ConsumerEnd {
    pub fn new(side: &Arc<QueueSet>, peer: u32, channel: u32) -> Self {
        let memory = side.peer(peer);
        Self {
            side: side.clone(),
            channel,
            depth: side.memory.sizes().queue_depth,
            buffers: memory.buffers(channel),
            activity: memory.activity(),
            returned_count: memory.returned_count(),
        }
    }

    pub fn side(&self) -> &Arc<QueueSet> {
        &self.side
    }

    pub fn channel(&self) -> u32 {
        self.channel
    }

    pub fn depth(&self) -> u32 {
        self.depth
    }

    /// The doorbell records of all of its peer's channels on this side. They live as long as the side.
    pub fn records(&self) -> *const [Word32] {
        let first = self.buffers.record.wrapping_sub(self.channel as usize);
        std::ptr::slice_from_raw_parts(first, self.side.channels().len())
    }

    pub fn completion(&self) -> &Completion {
        // SAFETY: it is in a block that `side` keeps.
        unsafe { &*self.buffers.completion }
    }

    /// The count that tells posting threads of the peer's progress.
    #[inline]
    pub fn activity(&self) -> &Word32 {
        // SAFETY: it is in a block that `side` keeps.
        unsafe { &*self.activity }
    }

    #[inline]
    pub fn slot(&self, index: u32) -> &Wqebb {
        // SAFETY: the ring is in a block that `side` keeps, and the mask keeps the index inside it.
        unsafe { &*self.buffers.slots.add((index & (self.depth - 1)) as usize) }
    }

    /// The producer index in the doorbell record, widened to 32 bits against an index that is not ahead of it.
    #[inline]
    pub fn db_index(&self, consumed: u32) -> u32 {
        // SAFETY: the record is in a block that `side` keeps. The load pairs with the fence before each write of the
        // record, so the WQEs below the index are visible.
        let recorded = wqe::recorded(unsafe { &*self.buffers.record }.load(Order::SysAcquire));
        consumed.wrapping_add(recorded.wrapping_sub(consumed as u16).into())
    }

    /// The number of the result cell at `address`, unless nobody will read that result.
    #[inline]
    pub fn result_cell_at(&self, address: u64) -> Option<u32> {
        u32::try_from(address.wrapping_sub(self.buffers.results as u64) / 8).ok().filter(|&cell| cell < RESULT_CELLS)
    }

    /// Writes a result. The WQE's completion then makes it visible.
    pub fn set_result(&self, cell: u32, value: u64) {
        // SAFETY: the cells are in a block that `side` keeps.
        (unsafe { &*self.buffers.results })[cell as usize].store(value, Order::SysRelaxed);
    }

    /// The staging chunk that holds this range, if one does.
    #[inline]
    pub fn chunk_at(&self, address: u64, bytes: u32) -> Option<u32> {
        self.side.memory.chunk_at(address, bytes)
    }

    /// Gives back a staging chunk.
    #[inline]
    pub fn return_chunk(&self, chunk: u32) {
        // SAFETY: the count is in a block that `side` keeps.
        return_chunk(self.side.memory.returned_chunks(), unsafe { &*self.returned_count }, chunk);
    }

    /// Zeroes the ring, so that no old WQE looks like one of the slot's next peer.
    ///
    /// # Safety
    /// No posting thread is left.
    pub unsafe fn clear(&self) {
        // SAFETY: the ring has that many slots, and nothing else uses it.
        unsafe { self.buffers.slots.cast_mut().write_bytes(0, self.depth as usize) };
    }
}
