//! How two contexts of one process hand each other what no socket can carry.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use peal_device::internals::inbox::Inbox;

use super::Runtime;
use crate::Result;
use crate::proto::wire::Token;
use crate::proxy::InboxMemory;
use crate::queues::QueueSet;
use crate::transport::loopback::link::LoopbackLink;

/// Every hello begins with a ticket, which is zeros from another process.
pub(crate) const TOKEN_LEN: usize = 16;

/// A peer in this process.
pub(crate) struct LocalPeer {
    pub runtime: Weak<Runtime>,
    /// Its inbox, if that is on the visitor's GPU. It is kept, since the visitor's kernels may apply it.
    inbox: Option<(Arc<QueueSet>, Arc<InboxMemory>)>,
}

impl LocalPeer {
    pub fn inbox(&self) -> *const Inbox {
        self.inbox.as_ref().map_or(std::ptr::null(), |(side, _)| side.inbox())
    }
}

struct RendezvousEntry {
    /// From the initiator: the responder's end of a loopback link, and the initiator's GPU.
    link: Option<LoopbackLink>,
    gpu: Option<u32>,
    /// From the responder.
    local_peer: Option<LocalPeer>,
}

/// Only connections that are being made are here.
fn tables() -> MutexGuard<'static, BTreeMap<[u8; TOKEN_LEN], RendezvousEntry>> {
    static TABLES: Mutex<BTreeMap<[u8; TOKEN_LEN], RendezvousEntry>> = Mutex::new(BTreeMap::new());
    TABLES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The initiator's side. Its ticket travels in the hello.
pub(crate) struct LocalRendezvous {
    pub token: [u8; TOKEN_LEN],
}

impl LocalRendezvous {
    pub fn offer(from: &Runtime, link: Option<LoopbackLink>) -> Result<Self> {
        let (Token(token), gpu) = (Token::random()?, from.gpu.as_ref().map(|gpu| gpu.ordinal()));
        tables().insert(token, RendezvousEntry { link, gpu, local_peer: None });
        Ok(Self { token })
    }

    /// The responder's side: introduces it, and returns its end of the link if one was offered.
    pub fn accept(token: &[u8], runtime: &Arc<Runtime>) -> Option<LoopbackLink> {
        let mut tables = tables();
        let table = tables.get_mut(token)?;
        let same_gpu = table.gpu == runtime.gpu.as_ref().map(|gpu| gpu.ordinal());
        let inbox = runtime.sides.gpu.clone().zip(runtime.inbox.clone()).filter(|_| same_gpu);
        table.local_peer = Some(LocalPeer { runtime: Arc::downgrade(runtime), inbox });
        table.link.take()
    }

    pub fn finish(self) -> Option<LocalPeer> {
        tables().get_mut(&self.token)?.local_peer.take()
    }
}

impl Drop for LocalRendezvous {
    fn drop(&mut self) {
        let table = tables().remove(&self.token);
        drop(table);
    }
}
