//! All of a context's queue pairs, which sessions borrow.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fmt;
use std::sync::Arc;

use peal_device::internals::wqe::MAX_REQUEST_BYTES;

use super::adapter::Adapter;
use super::doorbell::GpuDoorbell;
use super::queue_pair::{DevxQp, reset_all};
use super::rings::{Rings, SMALL_DEPTH};
use super::slots::PeerSlot;
use crate::proto::config::{MOST_CHANNELS, PEERS_PER_BLOCK};
use crate::sys::cuda::Gpu;
use crate::sys::sync::Mutex;
use crate::transport::ib::{Access, ConnInfo, IbDomain};
use crate::{Config, Error, Result, Status};

/// A peer with a GPU has queues for kernels and for host threads.
const MOST_SIDES: usize = 2;
/// The most QPs that one peer can ask for: one for each channel of each side, and its keepalive.
const MOST_PAIRS: usize = MOST_SIDES * MOST_CHANNELS as usize + 1;

pub(crate) struct DevxQpPool {
    /// By the number of their block. This lock is held across calls of the CUDA driver, so an accept never takes it.
    slots: Mutex<HashMap<u32, Vec<Arc<PeerSlot>>>>,
    responders: Mutex<Vec<DevxQp>>,
    pub(super) doorbell: Option<GpuDoorbell>,
    pub(super) config: Config,
    gpu: Option<Arc<Gpu>>,
    pub(super) adapter: Arc<Adapter>,
    pub(super) ib: Arc<IbDomain>,
}

impl DevxQpPool {
    /// With one block of queue pairs for each direction.
    ///
    /// # Safety
    /// The domain's NIC came from [`choose_nic`](super::adapter::choose_nic).
    pub unsafe fn new(ib: &Arc<IbDomain>, config: &Config, gpu: Option<&Arc<Gpu>>) -> Result<Arc<Self>> {
        // SAFETY: the NIC came from `choose_nic`.
        let adapter = unsafe { Adapter::new(&ib.nic) }?;
        let pool = Self {
            slots: Mutex::new(HashMap::new()),
            responders: Mutex::new(Vec::new()),
            doorbell: gpu.map(|gpu| GpuDoorbell::new(&adapter, gpu, config)).transpose()?,
            config: config.clone(),
            gpu: gpu.cloned(),
            adapter,
            ib: ib.clone(),
        };
        pool.slot(0)?;
        *pool.responders.lock() = pool.make_responders(0)?;
        Ok(Arc::new(pool))
    }

    /// A peer slot, whose block is made on first use and kept as long as the pool.
    pub(super) fn slot(&self, slot: u32) -> Result<Arc<PeerSlot>> {
        let (mut blocks, index) = (self.slots.lock(), slot % PEERS_PER_BLOCK);
        let block = match blocks.entry(slot / PEERS_PER_BLOCK) {
            Entry::Occupied(block) => block.into_mut(),
            Entry::Vacant(place) => {
                let count = PEERS_PER_BLOCK.min(self.config.peers - (slot - index));
                let is_watched = self.doorbell.as_ref().is_some_and(|doorbell| doorbell.cpu_doorbell().is_some());
                place.insert(PeerSlot::block(&self.adapter, &self.config, self.gpu.as_ref(), is_watched, count)?)
            }
        };
        Ok(block[index as usize].clone())
    }

    /// Responder QPs for a block of peers with our own settings, and at least `least`. It makes no call of the CUDA
    /// driver.
    fn make_responders(&self, least: usize) -> Result<Vec<DevxQp>> {
        let each = MOST_SIDES * self.config.channels as usize + 1;
        let count = least.max(each * self.config.peers.min(PEERS_PER_BLOCK) as usize) as u32;
        let rings = Rings::in_host(&self.adapter, count, SMALL_DEPTH)?;
        let pairs = (0..count).map(|index| DevxQp::new(&rings, index)).collect::<Result<_>>();
        pairs
            .map_err(|error| error.during(format_args!("making {count} queue pairs that answer peers (PEAL_CHANNELS)")))
    }

    /// Connects queue pairs to those that a peer's hello describes, and gives the welcome's description of them.
    pub fn accept(self: &Arc<Self>, hello: &[u8]) -> Result<(Responders, Vec<u8>)> {
        let wanted = ConnInfo::decode(hello)?.1.len();
        if wanted > MOST_PAIRS {
            let why = format_args!("{wanted} queue pairs are wanted, and no peer has more than {MOST_PAIRS}");
            return Err(Error::new(Status::LimitReached, why));
        }
        let mut free = self.responders.lock();
        if let Some(lacking @ 1..) = wanted.checked_sub(free.len()) {
            free.extend(self.make_responders(lacking)?);
        }
        let left = free.len() - wanted;
        let responders = Responders { pairs: free.split_off(left), pool: self.clone() };
        drop(free);
        self.connect(&responders.pairs, hello, Access::Remote)?;
        let welcome = self.conn_info(&responders.pairs);
        Ok((responders, welcome))
    }

    /// What to send to the other end of these queue pairs.
    pub(super) fn conn_info(&self, pairs: &[DevxQp]) -> Vec<u8> {
        self.ib.conn_info.encode(pairs.iter().map(|pair| pair.qp_info))
    }

    /// Connects them to what the other end sent.
    pub(super) fn connect(&self, pairs: &[DevxQp], theirs: &[u8], access: Access) -> Result<ConnInfo> {
        let (conn_info, qp_infos) = ConnInfo::decode(theirs)?;
        let route = self.adapter.nic.port.route_to(&conn_info.port)?;
        if qp_infos.len() != pairs.len() || route.max_message < MAX_REQUEST_BYTES {
            return Err(Error::new(Status::Unreachable, "the peer's queue pairs do not match ours"));
        }
        let primary_path = self.adapter.resolve(&route)?;
        pairs.iter().zip(qp_infos).try_for_each(|(pair, &peer)| pair.connect(&route, primary_path, peer, access))?;
        // The QPs share a path, so the firmware orders them all alike.
        if pairs[0].places_out_of_order()? {
            let why = "the NIC places data out of order for adaptive routing, and its firmware cannot be told not to";
            return Err(Error::new(Status::Unsupported, why));
        }
        Ok(conn_info)
    }
}

impl fmt::Display for DevxQpPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}; {}", self.adapter.nic, self.slots.lock()[&0][0].rings[0])?;
        if let Some(doorbell) = &self.doorbell {
            write!(f, "; {doorbell}")?;
        }
        Ok(())
    }
}

/// The queue pairs that answer one peer. Dropping it stops them, and returns them to the pool, failed or not.
pub(crate) struct Responders {
    pairs: Vec<DevxQp>,
    pool: Arc<DevxQpPool>,
}

impl Drop for Responders {
    fn drop(&mut self) {
        reset_all(&mut self.pairs);
        self.pool.responders.lock().append(&mut self.pairs);
    }
}
