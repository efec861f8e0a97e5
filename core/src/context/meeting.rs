//! How two contexts of one process hand each other what no socket can carry.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use peal_device::internals::inbox::Inbox;

use super::shared::Shared;
use crate::Result;
use crate::plane::Side;
use crate::proxy::{InboxMemory, LoopbackLink};
use crate::wire::Token;

/// Every hello begins with a ticket, which is zeros from another process.
pub(super) const TICKET_LEN: usize = 16;

/// A peer in this process.
pub(super) struct Neighbour {
    pub shared: Weak<Shared>,
    /// Its inbox, if that is on the visitor's GPU. It is kept, since the visitor's kernels may apply it.
    inbox: Option<(Arc<Side>, Arc<InboxMemory>)>,
}

impl Neighbour {
    pub fn inbox(&self) -> *const Inbox {
        self.inbox.as_ref().map_or(std::ptr::null(), |(side, _)| side.inbox())
    }
}

struct Table {
    /// From the initiator: the responder's end of a loopback link, and the initiator's GPU.
    link: Option<LoopbackLink>,
    gpu: Option<u32>,
    /// From the responder.
    neighbour: Option<Neighbour>,
}

/// Only connections that are being made are here.
fn tables() -> MutexGuard<'static, BTreeMap<[u8; TICKET_LEN], Table>> {
    static TABLES: Mutex<BTreeMap<[u8; TICKET_LEN], Table>> = Mutex::new(BTreeMap::new());
    TABLES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The initiator's side. Its ticket travels in the hello.
pub(super) struct Meeting {
    pub ticket: [u8; TICKET_LEN],
}

impl Meeting {
    pub fn offer(from: &Shared, link: Option<LoopbackLink>) -> Result<Self> {
        let (Token(ticket), gpu) = (Token::random()?, from.gpu.as_ref().map(|gpu| gpu.ordinal()));
        tables().insert(ticket, Table { link, gpu, neighbour: None });
        Ok(Self { ticket })
    }

    /// The responder's side: introduces it, and returns its end of the link if one was offered.
    pub fn attend(ticket: &[u8], shared: &Arc<Shared>) -> Option<LoopbackLink> {
        let mut tables = tables();
        let table = tables.get_mut(ticket)?;
        let same_gpu = table.gpu == shared.gpu.as_ref().map(|gpu| gpu.ordinal());
        let inbox = shared.sides.gpu.clone().zip(shared.inbox.clone()).filter(|_| same_gpu);
        table.neighbour = Some(Neighbour { shared: Arc::downgrade(shared), inbox });
        table.link.take()
    }

    pub fn finish(self) -> Option<Neighbour> {
        tables().get_mut(&self.ticket)?.neighbour.take()
    }
}

impl Drop for Meeting {
    fn drop(&mut self) {
        let table = tables().remove(&self.ticket);
        drop(table);
    }
}
