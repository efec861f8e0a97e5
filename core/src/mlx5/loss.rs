//! Telling posters that a peer is lost, with no call of the CUDA driver and no lock that is held during one.

use std::sync::Arc;

use peal_device::internals::sys::{Order, Word32};

use super::queue_pair::QueuePair;
use crate::Result;
use crate::cuda::Gpu;
use crate::memory::Block;
use crate::sync::Mutex;

struct Armed {
    outbound: u64,
    slot: usize,
    pairs: Arc<Vec<QueuePair>>,
}

pub(super) struct Losses {
    /// A word for each peer slot, in host memory that kernels can read.
    words: Block,
    armed: Mutex<Vec<Armed>>,
}

impl Losses {
    pub fn new(peers: u32, gpu: Option<&Arc<Gpu>>) -> Result<Self> {
        let len = u64::from(peers) * size_of::<Word32>() as u64;
        let words = gpu.map_or_else(|| Block::host(len), |gpu| Block::pinned(gpu, len))?;
        Ok(Self { words, armed: Mutex::new(Vec::new()) })
    }

    /// It is not 0 once the slot's peer is lost.
    pub fn word(&self, slot: usize) -> &Word32 {
        assert!(((slot * size_of::<Word32>()) as u64) < self.words.len(), "no such peer slot");
        // SAFETY: it is in the block, which was zeroed and which the CPU can address.
        unsafe { &*(self.words.addr() as *const Word32).add(slot) }
    }

    /// From now on the loss of that outbound session stops these queue pairs.
    pub fn arm(&self, outbound: u64, slot: usize, pairs: &Arc<Vec<QueuePair>>) {
        self.armed.lock().push(Armed { outbound, slot, pairs: pairs.clone() });
    }

    /// On return this holds none of the slot's queue pairs.
    pub fn disarm(&self, slot: usize) {
        self.armed.lock().retain(|armed| armed.slot != slot);
    }

    /// Does nothing unless the session is armed.
    pub fn announce(&self, outbound: u64) {
        let mut all = self.armed.lock();
        for Armed { slot, pairs, .. } in all.extract_if(.., |armed| armed.outbound == outbound) {
            // Pairs with the acquire of a poster that has seen one of the errors, or is in a barrier.
            self.word(slot).store(1, Order::SysRelease);
            for error in pairs.iter().filter_map(|pair| pair.fail().err()) {
                log::warn!("stopping a queue pair to a lost peer: {error}");
            }
        }
    }
}
