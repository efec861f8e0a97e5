//! Telling posters that a peer is lost, with no call of the CUDA driver and no lock that is held during one.

use std::collections::HashMap;
use std::sync::Arc;

use peal_device::internals::sys::Order;

use super::keepalive::Keepalive;
use super::queue_pair::DevxQp;
use super::slots::PeerSlot;
use crate::Error;
use crate::sys::sync::Mutex;

/// Hears why the pulse has lost a peer, before any poster can. It must not wait.
pub(crate) type OnTimeout = Box<dyn Fn(Error) + Send>;

struct WatchedPeer {
    slot: Arc<PeerSlot>,
    pairs: Arc<Vec<DevxQp>>,
    /// It posts to the last of them.
    keepalive: Keepalive,
    on_timeout: OnTimeout,
}

pub(super) struct PeerMonitor {
    /// By outbound session.
    watched_peers: Mutex<HashMap<u64, WatchedPeer>>,
}

impl PeerMonitor {
    pub fn new() -> Self {
        Self { watched_peers: Mutex::new(HashMap::new()) }
    }

    /// From now on the loss of that outbound session stops these queue pairs.
    pub fn watch(
        &self,
        outbound: u64,
        slot: &Arc<PeerSlot>,
        pairs: &Arc<Vec<DevxQp>>,
        keepalive: Keepalive,
        on_timeout: OnTimeout,
    ) {
        self.watched_peers
            .lock()
            .insert(outbound, WatchedPeer { slot: slot.clone(), pairs: pairs.clone(), keepalive, on_timeout });
    }

    /// On return this holds none of the slot's queue pairs.
    pub fn unwatch(&self, slot: &Arc<PeerSlot>) {
        self.watched_peers.lock().retain(|_, watched_peers| !Arc::ptr_eq(&watched_peers.slot, slot));
    }

    /// Announces the loss if the session is armed, and its peer's NIC has stopped answering. The control connection
    /// stays, and with it the holds on memory that is mapped here.
    pub fn tick(&self, outbound: u64) {
        let mut all = self.watched_peers.lock();
        let Some(WatchedPeer { pairs, keepalive, on_timeout, .. }) = all.get_mut(&outbound) else { return };
        // SAFETY: armed queue pairs are connected, no poster has the last, and the lock is held.
        if let Some(Err(error)) = pairs.last().map(|pair| unsafe { keepalive.tick(pair) }) {
            on_timeout(error);
            drop(all);
            self.announce(outbound);
        }
    }

    /// Does nothing unless the session is armed.
    pub fn announce(&self, outbound: u64) {
        let mut all = self.watched_peers.lock();
        if let Some(WatchedPeer { slot, pairs, .. }) = all.remove(&outbound) {
            // Pairs with the acquire of a poster that has seen one of the errors, or is in a barrier.
            slot.loss_word().store(1, Order::SysRelease);
            for error in pairs.iter().filter_map(|pair| pair.fail().err()) {
                log::warn!("stopping a queue pair to a lost peer: {error}");
            }
        }
    }
}
