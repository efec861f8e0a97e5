//! All of a context's queue pairs, which sessions borrow.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use peal_device::internals::wqe::MAX_REQUEST_BYTES;

use super::adapter::Adapter;
use super::doorbell::GpuDoorbell;
use super::loss::Losses;
use super::queue_pair::{QueuePair, reset_all};
use super::rings::Rings;
use crate::control::heartbeat_period;
use crate::cuda::Gpu;
use crate::sync::Mutex;
use crate::verbs::{Access, Greeting, Station};
use crate::{Config, Error, Result, Status};

/// A responder posts nothing and a pulse one request at a time, but a ring takes a page anyway.
const SMALL_DEPTH: u32 = 64;
/// A peer with a GPU has queues for kernels and for host threads.
const MOST_SIDES: u32 = 2;

pub(crate) struct Pool {
    /// By peer slot, so that a ring is reused only when its slot is: the GPU's channels, the host's, the pulse.
    pub(super) initiators: Vec<Mutex<Vec<QueuePair>>>,
    responders: Mutex<Vec<QueuePair>>,
    pub(super) doorbell: Option<GpuDoorbell>,
    /// Kept even if queue pairs are given up, since a poster may still be writing there.
    pub(super) rings: Vec<Arc<Rings>>,
    pub(super) losses: Losses,
    pub(super) channels: usize,
    pub(super) heartbeat_period: Duration,
    pub(super) adapter: Arc<Adapter>,
    pub(super) station: Arc<Station>,
}

impl Pool {
    /// # Safety
    /// The station's NIC came from [`choose_nic`](super::choose_nic).
    pub unsafe fn new(station: &Arc<Station>, config: &Config, gpu: Option<&Arc<Gpu>>) -> Result<Arc<Self>> {
        // SAFETY: the caller's promise.
        let adapter = unsafe { Adapter::new(&station.nic) }?;
        let (channels, each_side) = (config.channels, config.peers * config.channels);
        let doorbell = gpu.map(|gpu| GpuDoorbell::new(&adapter, gpu, config)).transpose()?;
        let is_watched = doorbell.as_ref().is_some_and(|doorbell| doorbell.ringer().is_some());
        let in_gpu = gpu.map(|gpu| Rings::in_gpu(&adapter, gpu, config, is_watched)).transpose()?;
        let rings: Vec<_> = in_gpu.into_iter().chain([Rings::in_host(&adapter, each_side, config.queue_depth)?]).collect();
        let answering = MOST_SIDES * each_side + config.peers;
        let small = Rings::in_host(&adapter, answering + config.peers, SMALL_DEPTH)?;

        let of_slot = |slot| {
            let indices = slot * channels..(slot + 1) * channels;
            let pairs = rings.iter().flat_map(|rings| indices.clone().map(|index| QueuePair::new(rings, index)));
            pairs.chain([QueuePair::new(&small, answering + slot)]).collect::<Result<_>>().map(Mutex::new)
        };
        let total = rings.len() as u32 * each_side + config.peers + answering;
        let explain = |error: Error| error.during(format_args!("making {total} queue pairs for PEAL_PEERS x PEAL_CHANNELS"));
        let initiators = (0..config.peers).map(of_slot).collect::<Result<_>>().map_err(explain)?;
        let responders = (0..answering).map(|index| QueuePair::new(&small, index));
        let responders = Mutex::new(responders.collect::<Result<_>>().map_err(explain)?);
        let (channels, station) = (channels as usize, station.clone());
        let (losses, heartbeat_period) = (Losses::new(config.peers, gpu)?, heartbeat_period(config.peer_timeout));
        Ok(Arc::new(Self { initiators, responders, doorbell, rings, losses, channels, heartbeat_period, adapter, station }))
    }

    /// Loses an outbound session's peer if its NIC has stopped answering. It never waits.
    pub fn beat(&self, outbound: u64) {
        self.losses.beat(outbound);
    }

    /// Ends the waits on an outbound session's queue pairs, if it has any. It never waits for the CUDA driver.
    pub fn announce_loss(&self, outbound: u64) {
        self.losses.announce(outbound);
    }

    /// Connects queue pairs to those that a peer's hello describes, and gives the welcome's description of them.
    pub fn accept(self: &Arc<Self>, hello: &[u8]) -> Result<(Responders, Vec<u8>)> {
        let wanted = Greeting::decode(hello)?.1.len();
        let mut free = self.responders.lock();
        let left = free.len().checked_sub(wanted).ok_or_else(|| {
            let why = format!("{wanted} queue pairs are wanted and {} free; raise PEAL_PEERS or PEAL_CHANNELS", free.len());
            Error::new(Status::LimitReached, why)
        })?;
        let responders = Responders { pairs: free.split_off(left), pool: self.clone() };
        drop(free);
        self.connect(&responders.pairs, hello, Access::Remote)?;
        let welcome = self.greeting(&responders.pairs);
        Ok((responders, welcome))
    }

    /// What to send to the other end of these queue pairs.
    pub(super) fn greeting(&self, pairs: &[QueuePair]) -> Vec<u8> {
        self.station.greeting.encode(pairs.iter().map(|pair| pair.endpoint))
    }

    /// Connects them to what the other end sent.
    pub(super) fn connect(&self, pairs: &[QueuePair], theirs: &[u8], access: Access) -> Result<Greeting> {
        let (greeting, endpoints) = Greeting::decode(theirs)?;
        let route = self.adapter.nic.port.route_to(&greeting.port)?;
        if endpoints.len() != pairs.len() || route.max_message < MAX_REQUEST_BYTES {
            return Err(Error::new(Status::Unreachable, "the peer's queue pairs do not match ours"));
        }
        let way = self.adapter.resolve(&route)?;
        pairs.iter().zip(endpoints).try_for_each(|(pair, &peer)| pair.connect(&route, way, peer, access))?;
        // They share a path, and so the firmware's choice.
        if pairs[0].places_out_of_order()? {
            let why = "the NIC places data out of order for adaptive routing, and its firmware cannot be told not to";
            return Err(Error::new(Status::Unsupported, why));
        }
        Ok(greeting)
    }
}

impl fmt::Display for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}; {}", self.adapter.nic, self.rings[0])?;
        self.doorbell.iter().try_for_each(|doorbell| write!(f, "; {doorbell}"))
    }
}

/// The queue pairs that answer one peer. Dropping it stops them, and returns them to the pool, failed or not.
pub(crate) struct Responders {
    pairs: Vec<QueuePair>,
    pool: Arc<Pool>,
}

impl Drop for Responders {
    fn drop(&mut self) {
        reset_all(&mut self.pairs);
        self.pool.responders.lock().append(&mut self.pairs);
    }
}
