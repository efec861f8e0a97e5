//! Telling posters that a peer is lost, with no call of the CUDA driver and no lock that is held during one.

use std::collections::HashMap;
use std::sync::Arc;

use peal_device::internals::sys::Order;

use super::pulse::Pulse;
use super::queue_pair::QueuePair;
use super::slots::PeerSlot;
use crate::Error;
use crate::sync::Mutex;

/// Hears why the pulse has lost a peer, before any poster can. It must not wait.
pub(crate) type OnSilence = Box<dyn Fn(Error) + Send>;

struct Armed {
    slot: Arc<PeerSlot>,
    pairs: Arc<Vec<QueuePair>>,
    /// It posts to the last of them.
    pulse: Pulse,
    on_silence: OnSilence,
}

pub(super) struct Losses {
    /// By outbound session.
    armed: Mutex<HashMap<u64, Armed>>,
}

impl Losses {
    pub fn new() -> Self {
        Self { armed: Mutex::new(HashMap::new()) }
    }

    /// From now on the loss of that outbound session stops these queue pairs.
    pub fn arm(&self, outbound: u64, slot: &Arc<PeerSlot>, pairs: &Arc<Vec<QueuePair>>, pulse: Pulse, on_silence: OnSilence) {
        self.armed.lock().insert(outbound, Armed { slot: slot.clone(), pairs: pairs.clone(), pulse, on_silence });
    }

    /// On return this holds none of the slot's queue pairs.
    pub fn disarm(&self, slot: &Arc<PeerSlot>) {
        self.armed.lock().retain(|_, armed| !Arc::ptr_eq(&armed.slot, slot));
    }

    /// Announces the loss if the session is armed, and its peer's NIC has stopped answering. The control connection
    /// stays, and with it the holds on memory that is mapped here.
    pub fn beat(&self, outbound: u64) {
        let mut all = self.armed.lock();
        let Some(Armed { pairs, pulse, on_silence, .. }) = all.get_mut(&outbound) else { return };
        // SAFETY: armed queue pairs are connected, no poster has the last, and the lock is held.
        if let Some(Err(error)) = pairs.last().map(|pair| unsafe { pulse.beat(pair) }) {
            on_silence(error);
            drop(all);
            self.announce(outbound);
        }
    }

    /// Does nothing unless the session is armed.
    pub fn announce(&self, outbound: u64) {
        let mut all = self.armed.lock();
        if let Some(Armed { slot, pairs, .. }) = all.remove(&outbound) {
            // Pairs with the acquire of a poster that has seen one of the errors, or is in a barrier.
            slot.loss_word().store(1, Order::SysRelease);
            for error in pairs.iter().filter_map(|pair| pair.fail().err()) {
                log::warn!("stopping a queue pair to a lost peer: {error}");
            }
        }
    }
}
