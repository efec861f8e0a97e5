//! A context's ConnectX NICs, and what its sessions on them share. Nothing of a session is made until one needs it.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fmt;
use std::sync::{Arc, OnceLock};

use super::adapter::Adapter;
use super::doorbell::GpuDoorbell;
use super::queue_pair::{DevxQp, connect_all, rail_info};
use super::rings::Rings;
use super::slots::{PeerSlot, SlotBlock};
use crate::proto::config::PEERS_PER_BLOCK;
use crate::proxy::Wakeup;
use crate::sys::cuda::Gpu;
use crate::sys::sync::Mutex;
use crate::transport::ib::{Access, RailInfo, Rails};
use crate::transport::interface::{Env, RingFromGpu};
use crate::{Config, Error, Result};

pub(super) struct Adapters {
    /// These two locks are held across calls of the CUDA driver, so an accept never takes them.
    slots: Mutex<HashMap<u32, Arc<PeerSlot>>>,
    blocks: Mutex<HashMap<u32, Arc<SlotBlock>>>,
    doorbell: OnceLock<Result<GpuDoorbell>>,
    pub ring_from_gpu: Option<RingFromGpu>,
    /// It tells whether kernels have been given handles.
    pub wakeup: Arc<Wakeup>,
    pub config: Config,
    pub gpu: Option<Arc<Gpu>>,
    /// By rail.
    all: Vec<Arc<Adapter>>,
    pub rails: Rails,
}

impl Adapters {
    /// # Safety
    /// The NICs came from [`choose_nics`](super::adapter::choose_nics).
    pub unsafe fn new(rails: Rails, env: &Env) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            slots: Mutex::default(),
            blocks: Mutex::default(),
            doorbell: OnceLock::new(),
            ring_from_gpu: env.ring_from_gpu.clone(),
            wakeup: env.queues.proxy.wakeup(0).clone(),
            config: env.config.clone(),
            gpu: env.gpu.cloned(),
            // SAFETY: the NICs came from `choose_nics`.
            all: rails.0.iter().map(|ib| unsafe { Adapter::new(ib) }).collect::<Result<_>>()?,
            rails,
        }))
    }

    /// Those that channels leave by, each with how many do.
    pub fn in_use(&self) -> impl Iterator<Item = (&Arc<Adapter>, u32)> {
        self.all.iter().zip(self.rails.channel_counts(self.config.channels))
    }

    /// How the GPU rings, if there is one. The first call finds that out.
    pub fn doorbell(&self) -> Result<Option<&GpuDoorbell>> {
        let found = |gpu| self.doorbell.get_or_init(|| GpuDoorbell::new(self, gpu)).as_ref().map_err(Error::clone);
        self.gpu.as_ref().map(found).transpose()
    }

    /// The block that holds a peer slot. It is made on first use, and kept.
    pub fn block_of(&self, slot: u32) -> Result<Arc<SlotBlock>> {
        let first = slot - slot % PEERS_PER_BLOCK;
        kept(&self.blocks, first, || SlotBlock::new(self, PEERS_PER_BLOCK.min(self.config.peers - first)))
    }

    /// A peer slot. It is made on first use, and kept.
    pub fn slot(&self, slot: u32) -> Result<Arc<PeerSlot>> {
        kept(&self.slots, slot, || PeerSlot::new(self, self.block_of(slot)?, slot))
    }

    /// Makes queue pairs that answer those of a peer's hello, and gives the welcome's description of them.
    pub fn accept(&self, hello: &[u8]) -> Result<(Vec<DevxQp>, Vec<u8>)> {
        let (mut responders, mut welcome) = (Vec::new(), Vec::new());
        for theirs in RailInfo::decode(hello)? {
            let count = theirs.qps.len() as u32;
            let make = || {
                let first = DevxQp::new(&Rings::small(&self.all[self.rails.answering(&theirs)], count)?, 0)?;
                let others: Vec<_> = (1..count).map(|index| first.beside(index)).collect::<Result<_>>()?;
                Ok(Vec::from_iter([first].into_iter().chain(others)))
            };
            let made = make()
                .map_err(|error: Error| error.during(format_args!("making {count} queue pairs that answer a peer")))?;
            let pairs = Vec::from_iter(&made);
            connect_all(&pairs, &theirs, Access::Remote)?;
            welcome.push(rail_info(&pairs));
            responders.extend(made);
        }
        Ok((responders, RailInfo::encode(welcome)))
    }
}

fn kept<T>(table: &Mutex<HashMap<u32, Arc<T>>>, key: u32, make: impl FnOnce() -> Result<T>) -> Result<Arc<T>> {
    Ok(match table.lock().entry(key) {
        Entry::Occupied(known) => known.get().clone(),
        Entry::Vacant(place) => place.insert(Arc::new(make()?)).clone(),
    })
}

/// The NICs, and once they have been used, where the GPU's rings lie and who rings the doorbell.
impl fmt::Display for Adapters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.all.iter().map(ToString::to_string).collect::<Vec<_>>().join(" and "))?;
        if self.gpu.is_none() {
            f.write_str("; rings in host memory")?;
        }
        if let Some(rings) = self.blocks.lock().values().find_map(|block| block.gpu_rings.first()) {
            write!(f, "; {rings}")?;
        }
        if let Some(Ok(doorbell)) = self.doorbell.get() {
            write!(f, "; {doorbell}")?;
        }
        Ok(())
    }
}
