//! The queue pairs that this context posts to. A peer slot gets them when it first takes this path.

use std::sync::Arc;

use peal_device::internals::sys::Word32;

use super::adapters::Adapters;
use super::queue_pair::DevxQp;
use super::rings::Rings;
use crate::memory::MemoryBlock;
use crate::proto::config::PEERS_PER_BLOCK;
use crate::sys::sync::Mutex;
use crate::{Error, Result};

/// What [`PEERS_PER_BLOCK`] slots share: the memory that the CUDA driver gives only in large pieces.
pub(super) struct SlotBlock {
    /// By rail. It is empty without a GPU.
    pub gpu_rings: Vec<Arc<Rings>>,
    /// A word for each slot, in host memory that kernels can read.
    loss_words: MemoryBlock,
}

impl SlotBlock {
    /// For `count` slots. With a GPU this calls the CUDA driver.
    pub fn new(adapters: &Adapters, count: u32) -> Result<Self> {
        let (config, len) = (&adapters.config, u64::from(count) * size_of::<Word32>() as u64);
        let Some(gpu) = &adapters.gpu else {
            return Ok(Self { gpu_rings: Vec::new(), loss_words: MemoryBlock::host(len)? });
        };
        let is_watched = adapters.doorbell()?.is_some_and(|doorbell| doorbell.cpu_doorbell().is_some());
        let rings =
            adapters.in_use().map(|(adapter, each)| Rings::in_gpu(adapter, gpu, count * each, config, is_watched));
        Ok(Self { gpu_rings: rings.collect::<Result<_>>()?, loss_words: MemoryBlock::pinned(gpu, len)? })
    }
}

/// What belongs to one peer slot, so that a ring is reused only when its slot is.
pub(super) struct PeerSlot {
    /// The QPs of the GPU's channels, of the host's channels, and of each rail's keepalive. Empty while a session has them.
    pub pairs: Mutex<Vec<DevxQp>>,
    /// How many there are, unless one could not be reset.
    pub pair_count: usize,
    /// Kept even if QPs are destroyed, since a thread may still be writing there.
    _host_rings: Vec<Arc<Rings>>,
    block: Arc<SlotBlock>,
    index: u32,
}

impl PeerSlot {
    pub fn new(adapters: &Adapters, block: Arc<SlotBlock>, slot: u32) -> Result<Self> {
        let (config, rails, index) = (&adapters.config, &adapters.rails, slot % PEERS_PER_BLOCK);
        let make = || {
            let rings = adapters.in_use().map(|(adapter, each)| Rings::in_host(adapter, each, config.queue_depth));
            let (host_rings, mut pairs): (Vec<_>, _) = (rings.collect::<Result<_>>()?, Vec::new());
            for (rings, nth_peer) in [(&block.gpu_rings, index), (&host_rings, 0)] {
                let mut next: Vec<_> = adapters.in_use().map(|(_, each)| nth_peer * each).collect();
                for rail in (0..config.channels).map(|channel| rails.of_channel(channel)).filter(|_| !rings.is_empty())
                {
                    pairs.push(DevxQp::new(&rings[rail], next[rail])?);
                    next[rail] += 1;
                }
            }
            for (adapter, _) in adapters.in_use() {
                pairs.push(DevxQp::new(&Rings::small(adapter, 1)?, 0)?);
            }
            Ok((host_rings, pairs))
        };
        let (_host_rings, pairs) = make().map_err(|error: Error| {
            error.during(format_args!("making queue pairs for a peer's {} channels (PEAL_CHANNELS)", config.channels))
        })?;
        Ok(Self { pair_count: pairs.len(), pairs: Mutex::new(pairs), _host_rings, block, index })
    }

    /// It is not 0 once the slot's peer is lost.
    pub fn loss_word(&self) -> &Word32 {
        // SAFETY: it is in the block, which was zeroed and which the CPU can address.
        unsafe { &*(self.block.loss_words.addr() as *const Word32).add(self.index as usize) }
    }
}
