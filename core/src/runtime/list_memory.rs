//! Where the host keeps lists and notifications until they have been posted.

use std::ops::Range;
use std::sync::Arc;

use crate::Result;
use crate::memory::MemoryBlock;
use crate::sys::cuda::Gpu;
use crate::sys::sync::Mutex;

const ALIGNMENT: u64 = 64;
/// The first block, which is made with the context.
const FIRST_BYTES: u64 = 2 << 20;
/// Once nothing is leased, pageable blocks are freed if they add up to more than this.
const KEPT_BYTES: u64 = 64 << 20;

struct ListBlocks {
    blocks: Vec<MemoryBlock>,
    /// In the order of their addresses.
    leased: Vec<Range<u64>>,
    leased_bytes: u64,
}

impl ListBlocks {
    fn total_bytes(&self) -> u64 {
        self.blocks.iter().map(MemoryBlock::len).sum()
    }

    /// The first free address with room, and its place among the leases.
    fn first_fit(&self, bytes: u64) -> Option<(u64, usize)> {
        self.blocks.iter().find_map(|block| {
            let (mut start, end) = (block.addr(), block.addr() + block.len());
            let mut place = self.leased.partition_point(|lease| lease.start < start);
            while let Some(next) = self.leased.get(place).filter(|next| next.start < end.min(start + bytes)) {
                (start, place) = (next.end, place + 1);
            }
            (start + bytes <= end).then_some((start, place))
        })
    }
}

/// Blocks of host memory, of which ranges are leased.
pub(crate) struct ListMemory {
    /// The GPU that reads it, if it is pinned.
    gpu: Option<Arc<Gpu>>,
    /// The most bytes that may be leased at once.
    limit: u64,
    state: Mutex<ListBlocks>,
}

impl ListMemory {
    /// Taking up to `leases` leases allocates nothing while they fit.
    pub fn new(gpu: Option<&Arc<Gpu>>, limit: u64, leases: usize) -> Result<Arc<Self>> {
        let mut leased = Vec::new();
        leased.try_reserve_exact(leases)?;
        let state = Mutex::new(ListBlocks { blocks: Vec::with_capacity(32), leased, leased_bytes: 0 });
        let memory = Self { gpu: gpu.cloned(), limit, state };
        memory.grow(FIRST_BYTES).map(|()| Arc::new(memory))
    }

    fn grow(&self, bytes: u64) -> Result<()> {
        let bytes = bytes.max(self.state.lock().total_bytes()).next_multiple_of(ALIGNMENT);
        let block =
            self.gpu.as_ref().map_or_else(|| MemoryBlock::host(bytes), |gpu| MemoryBlock::pinned(gpu, bytes))?;
        self.state.lock().blocks.push(block);
        Ok(())
    }

    /// Leases a range of the blocks that there are.
    pub fn try_lease(self: &Arc<Self>, bytes: u64) -> Option<Lease> {
        let (mut state, size) = (self.state.lock(), bytes.max(1).next_multiple_of(ALIGNMENT));
        let (start, place) = state.first_fit(size).filter(|_| state.leased_bytes + size <= self.limit)?;
        state.leased.insert(place, start..start + size);
        state.leased_bytes += size;
        Some(Lease { memory: self.clone(), start, bytes })
    }

    /// Leases a range, in a new block if need be. It gives `None` at the limit. Pinned memory grows only for a range that
    /// no block could hold, because it cannot be freed without waiting for running kernels.
    pub fn lease(self: &Arc<Self>, bytes: u64) -> Result<Option<Lease>> {
        if let Some(lease) = self.try_lease(bytes) {
            return Ok(Some(lease));
        }
        let (state, size) = (self.state.lock(), bytes.max(1).next_multiple_of(ALIGNMENT));
        let must_wait = self.gpu.is_some() && state.blocks.iter().any(|block| block.len() >= size);
        if must_wait || state.leased_bytes + size > self.limit {
            return Ok(None);
        }
        drop(state);
        self.grow(size).map(|()| self.try_lease(bytes))
    }
}

/// A range of a [`ListMemory`], aligned for any element.
pub(crate) struct Lease {
    memory: Arc<ListMemory>,
    start: u64,
    bytes: u64,
}

impl Lease {
    /// A lease that holds a copy of `bytes`, which are as many as it has.
    pub fn filled_with(self, bytes: &[u8]) -> Self {
        assert_eq!(bytes.len() as u64, self.bytes);
        // SAFETY: the range is this lease's alone, and has that length.
        unsafe { self.as_ptr::<u8>().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        self
    }

    pub fn as_ptr<T>(&self) -> *mut T {
        self.start as *mut T
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the range is this lease's alone, and its block started as zeros.
        unsafe { std::slice::from_raw_parts(self.as_ptr(), self.bytes as usize) }
    }

    pub fn is_pinned(&self) -> bool {
        self.memory.gpu.is_some()
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut state = self.memory.state.lock();
        let place = state.leased.partition_point(|lease| lease.start < self.start);
        let range = state.leased.remove(place);
        state.leased_bytes -= range.end - range.start;
        if state.leased.is_empty() && !self.is_pinned() && state.total_bytes() > KEPT_BYTES {
            state.blocks.truncate(1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn leases_fill_gaps_grow_to_the_limit_and_shrink_again() {
        let memory = ListMemory::new(None, 100 << 20, 8).unwrap();
        let [first, second, third] = [100, 1 << 20, 0].map(|bytes| memory.try_lease(bytes).unwrap());
        assert_eq!([&second, &third].map(|lease| lease.start - first.start), [128, 128 + (1 << 20)]);
        assert!(memory.try_lease(1 << 20).is_none());
        let gap = second.start;
        drop(second);
        assert_eq!(memory.try_lease(1 << 20).unwrap().start, gap);

        let long = memory.lease(99 << 20).unwrap().unwrap();
        assert!(memory.lease(1 << 20).unwrap().is_none(), "that would pass the limit");
        drop((first, third, long));
        assert_eq!(memory.state.lock().total_bytes(), FIRST_BYTES);
    }
}
