//! The queue pairs that this context posts to, which are made for a block of peer slots at a time.

use std::sync::Arc;

use peal_device::internals::sys::Word32;

use super::adapter::Adapter;
use super::queue_pair::DevxQp;
use super::rings::{Rings, SMALL_DEPTH};
use crate::memory::MemoryBlock;
use crate::sys::cuda::Gpu;
use crate::sys::sync::Mutex;
use crate::{Config, Error, Result};

/// What belongs to one peer slot, so that a ring is reused only when its slot is.
pub(super) struct PeerSlot {
    /// The QPs of the GPU's channels, the host's channels and the keepalive. Empty while a session has them.
    pub pairs: Mutex<Vec<DevxQp>>,
    /// The GPU's and the host's rings. Kept even if QPs are destroyed, since a kernel may still be writing there.
    pub rings: Vec<Arc<Rings>>,
    /// A word for each slot of the block, in host memory that kernels can read.
    loss_words: Arc<MemoryBlock>,
    index: u32,
}

impl PeerSlot {
    /// Makes `count` of them. With a GPU this calls the CUDA driver.
    pub fn block(
        adapter: &Arc<Adapter>,
        config: &Config,
        gpu: Option<&Arc<Gpu>>,
        is_watched: bool,
        count: u32,
    ) -> Result<Vec<Arc<Self>>> {
        let (channels, each_side) = (config.channels, count * config.channels);
        let in_gpu = gpu.map(|gpu| Rings::in_gpu(adapter, gpu, each_side, config, is_watched)).transpose()?;
        let rings: Vec<_> =
            in_gpu.into_iter().chain([Rings::in_host(adapter, each_side, config.queue_depth)?]).collect();
        let keepalives = Rings::in_host(adapter, count, SMALL_DEPTH)?;
        let len = u64::from(count) * size_of::<Word32>() as u64;
        let loss_words = Arc::new(gpu.map_or_else(|| MemoryBlock::host(len), |gpu| MemoryBlock::pinned(gpu, len))?);
        let slot = |index| {
            let indices = index * channels..(index + 1) * channels;
            let pairs = rings.iter().flat_map(|rings| indices.clone().map(|index| DevxQp::new(rings, index)));
            let pairs = Mutex::new(pairs.chain([DevxQp::new(&keepalives, index)]).collect::<Result<_>>()?);
            Ok(Arc::new(Self { pairs, rings: rings.clone(), loss_words: loss_words.clone(), index }))
        };
        (0..count).map(slot).collect::<Result<_>>().map_err(|error: Error| {
            error.during(format_args!("making queue pairs for {count} peers with {channels} channels (PEAL_CHANNELS)"))
        })
    }

    /// It is not 0 once the slot's peer is lost.
    pub fn loss_word(&self) -> &Word32 {
        // SAFETY: it is in the block, which was zeroed and which the CPU can address.
        unsafe { &*(self.loss_words.addr() as *const Word32).add(self.index as usize) }
    }
}
