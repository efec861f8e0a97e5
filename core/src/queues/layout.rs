//! Where each structure lies in a side's memory: two blocks for the whole side, and two for each run of peer slots.

use std::marker::PhantomData;

use peal_device::internals::descriptor::Descriptor;
use peal_device::internals::inbox::Inbox;
use peal_device::internals::queue::{Queue, RESULT_CELLS, ready_words};
use peal_device::internals::staging::{CHUNK_BYTES, CHUNKS_PER_WORD, Credit, FreeWord};
use peal_device::internals::sys::{Line, Word32, Word64};
use peal_device::internals::wait::DeviceContext;
use peal_device::internals::wqe::{Completion, Wqebb};

use crate::Config;

/// Every array starts on a cache line of its own.
const LINE: u64 = 128;

/// An array in a block, by its offset.
pub(crate) struct Array<T> {
    offset: u64,
    len: u64,
    element: PhantomData<fn() -> T>,
}

impl<T> Array<T> {
    /// The address of an element, in the block that starts at `base`.
    pub fn at(&self, base: u64, index: impl Into<u64>) -> u64 {
        let index = index.into();
        assert!(index <= self.len, "index {index} is outside an array of {}", self.len);
        base + self.offset + index * size_of::<T>() as u64
    }

    /// The address and the length in bytes of all of it.
    pub fn span(&self, base: u64) -> (u64, u64) {
        (base + self.offset, self.len * size_of::<T>() as u64)
    }

    /// The address of an element, as a pointer.
    pub fn ptr(&self, base: u64, index: impl Into<u64>) -> *const T {
        self.at(base, index) as *const T
    }
}

/// Hands out the arrays of one block, which starts on a page.
#[derive(Default)]
pub(crate) struct LayoutBuilder {
    pub len: u64,
}

impl LayoutBuilder {
    pub fn array<T>(&mut self, len: impl Into<u64>) -> Array<T> {
        let (offset, len) = (self.len.next_multiple_of(LINE), len.into());
        self.len = offset + len * size_of::<T>() as u64;
        Array { offset, len, element: PhantomData }
    }
}

/// A queue's result cells, and the one that nobody reads.
pub(crate) type Results = [Word64; RESULT_CELLS as usize + 1];

/// The block that only posters use. It is in their own memory, since they make atomics on it.
pub(super) struct LocalLayout {
    pub len: u64,
    pub rank: Array<DeviceContext>,
    pub inbox: Array<Inbox>,
    pub free_words: Array<FreeWord>,
    pub regions: Array<Descriptor>,
    pub imports: Array<Descriptor>,
}

impl LocalLayout {
    pub fn new(config: &Config, staging_words: u32) -> Self {
        let mut block = LayoutBuilder::default();
        Self {
            rank: block.array(1_u32),
            inbox: block.array(1_u32),
            free_words: block.array(staging_words),
            regions: block.array(config.regions),
            imports: block.array(config.imports),
            len: block.len,
        }
    }
}

/// The block that posters share with the proxy. It is in host memory.
pub(super) struct HostLayout {
    pub len: u64,
    pub abort: Array<Word32>,
    pub heartbeat: Array<Word32>,
    pub returned_chunks: Array<Word64>,
    pub chunks: Array<[u8; CHUNK_BYTES as usize]>,
}

impl HostLayout {
    pub fn new(staging_words: u32) -> Self {
        let mut block = LayoutBuilder::default();
        Self {
            abort: block.array(1_u32),
            heartbeat: block.array(1_u32),
            returned_chunks: block.array(staging_words),
            chunks: block.array(staging_words * CHUNKS_PER_WORD),
            len: block.len,
        }
    }
}

/// What [`LocalLayout`] is to a side, for a run of peer slots.
pub(super) struct PeerLocalLayout {
    pub len: u64,
    pub credits: Array<Credit>,
    pub queues: Array<Queue>,
    /// The queues from one peer's first to the next one's. It is odd, or the same channel of every peer would fall into
    /// the same few sets of a processor's cache.
    pub peer_stride: u32,
    pub ready_bits: Array<Word64>,
    /// The mark words from one queue to the next: whole cache lines.
    pub ready_stride: u32,
    pub descriptors: Array<Descriptor>,
}

impl PeerLocalLayout {
    pub fn new(config: &Config, peers: u32) -> Self {
        let peer_stride = config.channels | 1;
        let (mut block, queues) = (LayoutBuilder::default(), peers * peer_stride);
        let ready_stride = ready_words(config.queue_depth).next_multiple_of(LINE as u32 / 8);
        Self {
            credits: block.array(peers),
            queues: block.array(queues),
            peer_stride,
            ready_bits: block.array(u64::from(queues) * u64::from(ready_stride)),
            ready_stride,
            descriptors: block.array(peers),
            len: block.len,
        }
    }
}

/// What [`HostLayout`] is to a side, for a run of peer slots.
pub(super) struct PeerHostLayout {
    pub len: u64,
    /// Side by side, so that the proxy scans many queues in one cache line.
    pub records: Array<Word32>,
    pub completions: Array<Completion>,
    pub results: Array<Results>,
    pub returned_counts: Array<Line<Word32>>,
    pub activity: Array<Word32>,
    pub slots: Array<Wqebb>,
}

impl PeerHostLayout {
    pub fn new(config: &Config, peers: u32) -> Self {
        let (mut block, queues) = (LayoutBuilder::default(), peers * config.channels);
        Self {
            records: block.array(queues),
            completions: block.array(queues),
            results: block.array(queues),
            returned_counts: block.array(peers),
            activity: block.array(peers),
            slots: block.array(u64::from(queues) * u64::from(config.queue_depth)),
            len: block.len,
        }
    }
}
