//! All of a context's queue pairs, which sessions borrow.

use std::sync::Arc;

use super::abi;
use super::greeting::Greeting;
use super::memory::Access;
use super::port::Route;
use super::queue_pair::{CompletionQueue, Endpoint, QueuePair};
use super::station::Station;
use crate::config::PEERS_PER_BLOCK;
use crate::sync::Mutex;
use crate::{Config, Result};

/// The requests that an outbound queue pair holds.
pub(crate) const DEPTH: u32 = 256;

/// The queue pairs of one session: one for each channel.
struct Bundle {
    pairs: Vec<QueuePair>,
    completions: Arc<CompletionQueue>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    Initiator,
    Responder,
}

pub(crate) struct Pool {
    /// By [`Role`].
    free: [Mutex<Vec<Bundle>>; 2],
    peers_per_block: u32,
    channels: u32,
    station: Arc<Station>,
}

impl Pool {
    /// With one block of queue pairs for each role.
    pub fn new(station: &Arc<Station>, config: &Config) -> Result<Arc<Self>> {
        let (peers_per_block, channels) = (config.peers.min(PEERS_PER_BLOCK), config.channels);
        let free = [(); 2].map(|()| Mutex::new(Vec::new()));
        let pool = Self { free, peers_per_block, channels, station: station.clone() };
        for role in [Role::Initiator, Role::Responder] {
            *pool.free[role as usize].lock() = pool.make_block(role)?;
        }
        Ok(Arc::new(pool))
    }

    /// It makes no call of the CUDA driver.
    fn make_block(&self, role: Role) -> Result<Vec<Bundle>> {
        // A responder posts nothing.
        let (nic, depth) = (&self.station.nic, if role == Role::Initiator { DEPTH } else { 1 });
        let bundle = |_| {
            let completions = CompletionQueue::new(nic.device(), self.channels * depth)?;
            let pairs = (0..self.channels).map(|_| QueuePair::new(nic, &completions, depth));
            Ok(Bundle { pairs: pairs.collect::<Result<_>>()?, completions })
        };
        let (peers, channels) = (self.peers_per_block, self.channels);
        (0..peers).map(bundle).collect::<Result<_>>().map_err(|error| {
            error.during(format_args!("making {channels} queue pairs (PEAL_CHANNELS) for each of {peers} peers"))
        })
    }

    /// Borrows the queue pairs for one session, from a new block if none is free.
    pub fn lease(self: &Arc<Self>, role: Role) -> Result<Lease> {
        let mut free = self.free[role as usize].lock();
        if free.is_empty() {
            *free = self.make_block(role)?;
        }
        Ok(Lease { bundle: free.pop(), in_use: usize::MAX, role, pool: self.clone() })
    }

    /// Connects queue pairs to those that a peer's hello describes, and gives the welcome's description of them.
    pub fn accept(self: &Arc<Self>, hello: &[u8]) -> Result<(Lease, Vec<u8>)> {
        let mut lease = self.lease(Role::Responder)?;
        lease.connect(hello)?;
        let welcome = lease.greeting();
        Ok((lease, welcome))
    }
}

/// Dropping it stops the queue pairs, and returns them to the pool fit for another session, failed or not.
pub(crate) struct Lease {
    bundle: Option<Bundle>,
    /// Both ends use as many queue pairs as the one that has fewer.
    in_use: usize,
    role: Role,
    pool: Arc<Pool>,
}

impl Lease {
    fn bundle(&self) -> &Bundle {
        self.bundle.as_ref().expect("only `drop` takes it")
    }

    pub fn station(&self) -> &Station {
        &self.pool.station
    }

    pub fn pairs(&self) -> &[QueuePair] {
        let all = &self.bundle().pairs;
        &all[..self.in_use.min(all.len())]
    }

    pub fn completions(&self) -> &CompletionQueue {
        &self.bundle().completions
    }

    /// What to send to the other end.
    pub fn greeting(&self) -> Vec<u8> {
        self.station().greeting.encode(self.pairs().iter().map(QueuePair::endpoint))
    }

    /// Connects to what the other end sent.
    pub(super) fn connect(&mut self, theirs: &[u8]) -> Result<(Greeting, Route)> {
        let (greeting, endpoints): (_, &[Endpoint]) = Greeting::decode(theirs)?;
        let route = self.station().nic.port.route_to(&greeting.port)?;
        let access = if self.role == Role::Responder { Access::Remote } else { Access::Local };
        self.in_use = endpoints.len();
        self.pairs().iter().zip(endpoints).try_for_each(|(pair, &peer)| pair.connect(&route, peer, access))?;
        Ok((greeting, route))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let Some(mut bundle) = self.bundle.take() else { return };
        if let Err(error) = bundle.pairs.iter_mut().take(self.in_use).try_for_each(QueuePair::reset) {
            return log::warn!("destroying the queue pairs of one peer, which cannot be reset: {error}");
        }
        // Not every provider drops the completions of a queue pair that is reset.
        while bundle.completions.poll(&mut [abi::Completion::default(); 16]).is_ok_and(|stale| !stale.is_empty()) {}
        self.pool.free[self.role as usize].lock().push(bundle);
    }
}
