//! All of a context's queue pairs, which sessions borrow.

use std::sync::Arc;

use super::queue_pair::{CompletionQueue, QueuePair};
use crate::proto::config::PEERS_PER_BLOCK;
use crate::sys::ibverbs::abi;
use crate::sys::sync::Mutex;
use crate::transport::ib::{Access, ConnInfo, IbDomain, QpInfo, Route};
use crate::{Config, Result};

/// The requests that an outbound queue pair holds.
pub(crate) const DEPTH: u32 = 256;

/// The queue pairs of one session: one for each channel.
struct QpSet {
    pairs: Vec<QueuePair>,
    completions: Arc<CompletionQueue>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum QpRole {
    Initiator,
    Responder,
}

pub(crate) struct QpPool {
    /// By [`QpRole`].
    free: [Mutex<Vec<QpSet>>; 2],
    peers_per_block: u32,
    channels: u32,
    ib: Arc<IbDomain>,
}

impl QpPool {
    /// With one block of queue pairs for each role.
    pub fn new(ib: &Arc<IbDomain>, config: &Config) -> Result<Arc<Self>> {
        let (peers_per_block, channels) = (config.peers.min(PEERS_PER_BLOCK), config.channels);
        let free = [(); 2].map(|()| Mutex::new(Vec::new()));
        let pool = Self { free, peers_per_block, channels, ib: ib.clone() };
        for role in [QpRole::Initiator, QpRole::Responder] {
            *pool.free[role as usize].lock() = pool.make_block(role)?;
        }
        Ok(Arc::new(pool))
    }

    /// It makes no call of the CUDA driver.
    fn make_block(&self, role: QpRole) -> Result<Vec<QpSet>> {
        // A responder posts nothing.
        let (nic, depth) = (&self.ib.nic, if role == QpRole::Initiator { DEPTH } else { 1 });
        let qp_set = |_| {
            let completions = CompletionQueue::new(nic.device(), self.channels * depth)?;
            let pairs = (0..self.channels).map(|_| QueuePair::new(nic, &completions, depth));
            Ok(QpSet { pairs: pairs.collect::<Result<_>>()?, completions })
        };
        let (peers, channels) = (self.peers_per_block, self.channels);
        (0..peers).map(qp_set).collect::<Result<_>>().map_err(|error| {
            error.during(format_args!("making {channels} queue pairs (PEAL_CHANNELS) for each of {peers} peers"))
        })
    }

    /// Borrows the queue pairs for one session, from a new block if none is free.
    pub fn borrow_qps(self: &Arc<Self>, role: QpRole) -> Result<QpSetGuard> {
        let mut free = self.free[role as usize].lock();
        if free.is_empty() {
            *free = self.make_block(role)?;
        }
        Ok(QpSetGuard { qp_set: free.pop(), in_use: usize::MAX, role, pool: self.clone() })
    }
}

/// Dropping it stops the queue pairs, and returns them to the pool fit for another session, failed or not.
pub(crate) struct QpSetGuard {
    qp_set: Option<QpSet>,
    /// Both ends use as many queue pairs as the one that has fewer.
    in_use: usize,
    role: QpRole,
    pool: Arc<QpPool>,
}

impl QpSetGuard {
    fn qp_set(&self) -> &QpSet {
        self.qp_set.as_ref().expect("only `drop` takes it")
    }

    pub fn ib(&self) -> &IbDomain {
        &self.pool.ib
    }

    pub fn pairs(&self) -> &[QueuePair] {
        let all = &self.qp_set().pairs;
        &all[..self.in_use.min(all.len())]
    }

    pub fn completions(&self) -> &CompletionQueue {
        &self.qp_set().completions
    }

    /// What to send to the other end.
    pub fn conn_info(&self) -> Vec<u8> {
        self.ib().conn_info.encode(self.pairs().iter().map(QueuePair::qp_info))
    }

    /// Connects to what the other end sent.
    pub(crate) fn connect(&mut self, theirs: &[u8]) -> Result<(ConnInfo, Route)> {
        let (conn_info, qp_infos): (_, &[QpInfo]) = ConnInfo::decode(theirs)?;
        let route = self.ib().nic.port.route_to(&conn_info.port)?;
        let access = if self.role == QpRole::Responder { Access::Remote } else { Access::Local };
        self.in_use = qp_infos.len();
        self.pairs().iter().zip(qp_infos).try_for_each(|(pair, &peer)| pair.connect(&route, peer, access))?;
        Ok((conn_info, route))
    }
}

impl Drop for QpSetGuard {
    fn drop(&mut self) {
        let Some(mut qp_set) = self.qp_set.take() else { return };
        if let Err(error) = qp_set.pairs.iter_mut().take(self.in_use).try_for_each(QueuePair::reset) {
            return log::warn!("destroying the queue pairs of one peer, which cannot be reset: {error}");
        }
        // Not every provider drops the completions of a queue pair that is reset.
        while qp_set.completions.poll(&mut [abi::WorkCompletion::default(); 16]).is_ok_and(|stale| !stale.is_empty()) {}
        self.pool.free[self.role as usize].lock().push(qp_set);
    }
}
