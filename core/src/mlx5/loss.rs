//! Telling posters that a peer is lost, with no call of the CUDA driver and no lock that is held during one.

use std::collections::HashMap;
use std::sync::Arc;

use peal_device::internals::sys::{Order, Word32};

use super::pulse::Pulse;
use super::queue_pair::QueuePair;
use crate::Result;
use crate::cuda::Gpu;
use crate::memory::Block;
use crate::sync::Mutex;

struct Armed {
    slot: usize,
    pairs: Arc<Vec<QueuePair>>,
    /// It posts to the last of them.
    pulse: Pulse,
}

pub(super) struct Losses {
    /// A word for each peer slot, in host memory that kernels can read.
    words: Block,
    /// By outbound session.
    armed: Mutex<HashMap<u64, Armed>>,
}

impl Losses {
    pub fn new(peers: u32, gpu: Option<&Arc<Gpu>>) -> Result<Self> {
        let len = u64::from(peers) * size_of::<Word32>() as u64;
        let words = gpu.map_or_else(|| Block::host(len), |gpu| Block::pinned(gpu, len))?;
        Ok(Self { words, armed: Mutex::new(HashMap::new()) })
    }

    /// It is not 0 once the slot's peer is lost.
    pub fn word(&self, slot: usize) -> &Word32 {
        assert!(((slot * size_of::<Word32>()) as u64) < self.words.len(), "no such peer slot");
        // SAFETY: it is in the block, which was zeroed and which the CPU can address.
        unsafe { &*(self.words.addr() as *const Word32).add(slot) }
    }

    /// From now on the loss of that outbound session stops these queue pairs.
    pub fn arm(&self, outbound: u64, slot: usize, pairs: &Arc<Vec<QueuePair>>, pulse: Pulse) {
        self.armed.lock().insert(outbound, Armed { slot, pairs: pairs.clone(), pulse });
    }

    /// On return this holds none of the slot's queue pairs.
    pub fn disarm(&self, slot: usize) {
        self.armed.lock().retain(|_, armed| armed.slot != slot);
    }

    /// Fails if the session is armed, and its peer's NIC has stopped answering.
    pub fn beat(&self, outbound: u64) -> Result<()> {
        let mut all = self.armed.lock();
        let Some(Armed { pairs, pulse, .. }) = all.get_mut(&outbound) else { return Ok(()) };
        // SAFETY: armed queue pairs are connected, no poster has the last, and the lock is held.
        pairs.last().map_or(Ok(()), |pair| unsafe { pulse.beat(pair) })
    }

    /// Does nothing unless the session is armed.
    pub fn announce(&self, outbound: u64) {
        let mut all = self.armed.lock();
        if let Some(Armed { slot, pairs, .. }) = all.remove(&outbound) {
            // Pairs with the acquire of a poster that has seen one of the errors, or is in a barrier.
            self.word(slot).store(1, Order::SysRelease);
            for error in pairs.iter().filter_map(|pair| pair.fail().err()) {
                log::warn!("stopping a queue pair to a lost peer: {error}");
            }
        }
    }
}
