//! Where each structure lies: in two blocks for the context, and in two for each run of peer slots.

use peal_device::internals::descriptor::Descriptor;
use peal_device::internals::failure_log::{FAILURE_RECORDS, FailureRecord};
use peal_device::internals::inbox::Inbox;
use peal_device::internals::queue::{Queue, RESULT_CELLS, ready_words};
use peal_device::internals::staging::{CHUNK_BYTES, CHUNKS_PER_WORD, Credit, FreeWord};
use peal_device::internals::sys::{Line, Word32, Word64};
use peal_device::internals::wait::DeviceContext;
use peal_device::internals::wqe::{Completion, Wqebb};

use super::builder::{Array, LayoutBuilder, whole_lines};

/// A queue's result cells, and one more for the results that nobody reads.
pub type Results = [Word64; RESULT_CELLS as usize + 1];

/// The capacities that decide a layout.
#[derive(Clone, Copy, Debug)]
pub struct QueueSizes {
    /// Send queues for each peer.
    pub channels: u32,
    /// WQEs in each send queue: a power of two.
    pub queue_depth: u32,
    /// Descriptors of local regions.
    pub regions: u32,
    /// Descriptors of imports.
    pub imports: u32,
    /// Staging, in runs of [`CHUNKS_PER_WORD`] chunks.
    pub staging_words: u32,
    /// The peer slots in one pair of peer blocks.
    pub peers_per_block: u32,
}

/// The addresses, or the lengths, of a pair of blocks.
#[derive(Clone, Copy, Debug)]
pub struct Blocks {
    /// The block in the posting threads' own memory, where their atomics are fast.
    pub local: u64,
    /// The block in host memory, which the proxy reads and writes too.
    pub host: u64,
}

impl QueueSizes {
    /// The lengths of the context's blocks.
    pub const fn context_bytes(&self) -> Blocks {
        Blocks { local: LocalLayout::new(self).len, host: HostLayout::new(self).len }
    }

    /// The lengths of the blocks for one run of peer slots.
    pub const fn peer_bytes(&self) -> Blocks {
        Blocks { local: PeerLocalLayout::new(self).len, host: PeerHostLayout::new(self).len }
    }
}

pub(super) struct LocalLayout {
    len: u64,
    pub context: Array<DeviceContext>,
    pub inbox: Array<Inbox>,
    pub free_words: Array<FreeWord>,
    pub regions: Array<Descriptor>,
    pub imports: Array<Descriptor>,
}

impl LocalLayout {
    pub const fn new(sizes: &QueueSizes) -> Self {
        let mut block = LayoutBuilder::EMPTY;
        Self {
            context: block.array(1),
            inbox: block.array(1),
            free_words: block.array(sizes.staging_words as u64),
            regions: block.array(sizes.regions as u64),
            imports: block.array(sizes.imports as u64),
            len: block.len,
        }
    }
}

pub(super) struct HostLayout {
    len: u64,
    pub abort: Array<Word32>,
    pub heartbeat: Array<Word32>,
    pub failures: Array<[FailureRecord; FAILURE_RECORDS]>,
    pub returned_chunks: Array<Word64>,
    pub chunks: Array<[u8; CHUNK_BYTES as usize]>,
}

impl HostLayout {
    pub const fn new(sizes: &QueueSizes) -> Self {
        let (mut block, words) = (LayoutBuilder::EMPTY, sizes.staging_words as u64);
        Self {
            abort: block.array(1),
            heartbeat: block.array(1),
            failures: block.array(1),
            returned_chunks: block.array(words),
            chunks: block.array(words * CHUNKS_PER_WORD as u64),
            len: block.len,
        }
    }
}

pub(super) struct PeerLocalLayout {
    len: u64,
    pub credits: Array<Credit>,
    pub queues: Array<Queue>,
    /// The distance, in queues, from one peer's first queue to the next peer's. It is odd, because otherwise the same
    /// channel of every peer would fall into the same few sets of a processor's cache.
    pub peer_stride: u32,
    pub ready_bits: Array<Word64>,
    /// The words from one queue's ready bitmap to the next: whole cache lines.
    pub ready_stride: u32,
    pub descriptors: Array<Descriptor>,
}

impl PeerLocalLayout {
    pub const fn new(sizes: &QueueSizes) -> Self {
        let (peers, peer_stride) = (sizes.peers_per_block as u64, sizes.channels | 1);
        let (mut block, queues) = (LayoutBuilder::EMPTY, peers * peer_stride as u64);
        let ready_stride = whole_lines(ready_words(sizes.queue_depth));
        Self {
            credits: block.array(peers),
            queues: block.array(queues),
            peer_stride,
            ready_bits: block.array(queues * ready_stride as u64),
            ready_stride,
            descriptors: block.array(peers),
            len: block.len,
        }
    }
}

pub(super) struct PeerHostLayout {
    len: u64,
    /// The doorbell records are adjacent, so that the proxy scans many queues in one cache line.
    pub records: Array<Word32>,
    pub completions: Array<Completion>,
    pub results: Array<Results>,
    pub returned_counts: Array<Line<Word32>>,
    pub activity: Array<Word32>,
    pub slots: Array<Wqebb>,
}

impl PeerHostLayout {
    pub const fn new(sizes: &QueueSizes) -> Self {
        let (mut block, peers) = (LayoutBuilder::EMPTY, sizes.peers_per_block as u64);
        let queues = peers * sizes.channels as u64;
        Self {
            records: block.array(queues),
            completions: block.array(queues),
            results: block.array(queues),
            returned_counts: block.array(peers),
            activity: block.array(peers),
            slots: block.array(queues * sizes.queue_depth as u64),
            len: block.len,
        }
    }
}
