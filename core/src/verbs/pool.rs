//! All of a context's queue pairs, which sessions borrow.

use std::sync::Arc;

use super::abi;
use super::greeting::Greeting;
use super::memory::Access;
use super::port::Route;
use super::queue_pair::{CompletionQueue, Endpoint, QueuePair};
use super::station::Station;
use crate::sync::Mutex;
use crate::{Config, Error, Result, Status};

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
    station: Arc<Station>,
}

impl Pool {
    pub fn new(station: &Arc<Station>, config: &Config) -> Result<Arc<Self>> {
        let nic = &station.nic;
        let bundles = |depth| {
            let bundle = |_| {
                let completions = CompletionQueue::new(nic.device(), config.channels * depth)?;
                let pairs = (0..config.channels).map(|_| QueuePair::new(nic, &completions, depth));
                Ok(Bundle { pairs: pairs.collect::<Result<_>>()?, completions })
            };
            let all = (0..config.peers).map(bundle).collect::<Result<_>>().map(Mutex::new);
            let count = 2 * config.peers * config.channels;
            all.map_err(|error| {
                error.during(format_args!("making {count} queue pairs (2 x PEAL_PEERS x PEAL_CHANNELS)"))
            })
        };
        // A responder posts nothing.
        Ok(Arc::new(Self { free: [bundles(DEPTH)?, bundles(1)?], station: station.clone() }))
    }

    /// Borrows the queue pairs for one session.
    pub fn lease(self: &Arc<Self>, role: Role) -> Result<Lease> {
        let bundle = self.free[role as usize].lock().pop();
        let bundle =
            bundle.ok_or_else(|| Error::new(Status::LimitReached, "all queue pairs are in use; raise PEAL_PEERS"))?;
        Ok(Lease { bundle: Some(bundle), in_use: usize::MAX, role, pool: self.clone() })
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
