//! What a context learns of a peer that is in its own process.

use std::sync::{Arc, Weak};

use peal_device::internals::inbox::Inbox;

use super::exports::Exports;
use crate::Result;
use crate::proxy::InboxMemory;
use crate::queues::QueueSet;
use crate::sys::rendezvous::{OfferGuard, Rendezvous};

/// A peer in this process.
pub(crate) struct LocalPeer {
    pub exports: Weak<Exports>,
    /// Its GPU's ordinal.
    pub gpu: Option<u32>,
    /// Its inbox, and the side that describes it. They are kept, since our kernels may apply the inbox.
    pub inbox: Option<(Arc<QueueSet>, Arc<InboxMemory>)>,
}

/// An entry for each connection that is being made, which its responder fills.
static INTRODUCTIONS: Rendezvous<Option<LocalPeer>> = Rendezvous::new();

impl LocalPeer {
    /// The initiator's first step. The guard's token goes in the hello.
    pub fn expect() -> Result<OfferGuard<Option<Self>>> {
        INTRODUCTIONS.offer(None)
    }

    /// The responder's step. It does nothing if the token is from another process.
    pub fn introduce(token: &[u8], me: impl FnOnce() -> Self) {
        INTRODUCTIONS.visit(token, |entry| *entry = Some(me()));
    }

    /// The initiator's last step, for a context on this GPU.
    pub fn meet(offer: &OfferGuard<Option<Self>>, own_gpu: Option<u32>) -> Option<Self> {
        let peer = offer.withdraw()??;
        Some(Self { inbox: peer.inbox.filter(|_| peer.gpu == own_gpu), ..peer })
    }

    /// Its inbox if that is on our GPU, or null.
    pub fn inbox(&self) -> *const Inbox {
        self.inbox.as_ref().map_or(std::ptr::null(), |(side, _)| side.memory.inbox())
    }
}
