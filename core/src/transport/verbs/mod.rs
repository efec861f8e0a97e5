//! The `verbs` path: the proxy posts each WQE to a reliable-connection queue pair (QP) through libibverbs.

mod qp_set;
mod sender;
mod task;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fmt;
use std::sync::Arc;

use peal_device::internals::descriptor::MAX_RAILS;

use self::qp_set::{DEPTH, QpSet};
use self::sender::{ChainSender, IN_GPU};
use self::task::{ChainTag, VerbsTask};
use super::ib::{Access, MemoryRegion, Nic, RailInfo, RailMap, Rails};
use super::interface::{
    Caps, Connecting, Endpoint, Env, Finding, Inbound, Lack, Opening, Provider, RemoteRegion, SelfConnect, Transport,
};
use super::proxied::ProxiedEndpoint;
use crate::proto::error::{Attempt, Refusal};
use crate::queues::QueueSet;
use crate::sys::ibverbs;
use crate::sys::sync::Mutex;
use crate::{Config, Path, Result, Status};

pub(super) const PROVIDER: Provider = Provider {
    path: Path::Verbs,
    caps: Caps::ZERO_COPY.union(Caps::NIC_ATOMICS),
    mode: |config| config.verbs,
    open,
    probe,
};

fn open(env: &mut Env) -> Result<Box<dyn Transport>> {
    let (config, gpu) = (env.config, env.gpu);
    let mut rails = Rails(env.shared_domains());
    if rails.0.is_empty() {
        rails = Rails::new(Nic::choose(&(env.ibverbs)()?, config, gpu.map(Arc::as_ref))?, config, gpu)?;
    }
    let domains = rails.0.iter().map(|ib| env.use_domain(ib.clone())).collect();
    Ok(Box::new(VerbsTransport(Arc::new(VerbsNics {
        rails,
        domains,
        channels: config.channels,
        results: Mutex::default(),
    }))))
}

fn probe(config: &Config, connect_to_self: SelfConnect) -> Finding {
    let library =
        ibverbs::load().map_err(|why| Lack::new(why, "if this machine has an RDMA NIC, install rdma-core"))?;
    let nic = Nic::choose(&library, config, None)
        .map_err(|why| Lack::new(why, "get ibv_devinfo to show an active port; until then peers go by tcp"))?;
    let remedy = "check `ulimit -l`, PEAL_NIC and PEAL_GID_INDEX";
    let nic = connect_to_self(config).map_err(|why| Lack::new(why.during(&nic[0]), remedy))?;
    Ok(format!("a proxy posts queued requests to an RDMA NIC, which answers itself: {nic}"))
}

/// The MRs, by rail, of the cells in which the NICs leave the old values of atomics, and what holds those cells.
type ResultCells = (Vec<MemoryRegion>, Arc<QueueSet>);

struct VerbsNics {
    rails: Rails,
    /// By rail.
    domains: Vec<usize>,
    channels: u32,
    /// There is an entry for each side of each block of peer slots, by the address of its cells.
    results: Mutex<HashMap<u64, ResultCells>>,
}

impl VerbsNics {
    /// By channel, the lkeys of the cells of a side's queues to the peer in a slot. They are registered on first use.
    fn results_lkeys(&self, side: &Arc<QueueSet>, slot: u32) -> Result<[u32; MAX_RAILS]> {
        let ((address, len), mut results) = (side.peer(slot).result_cells(), self.results.lock());
        let (mrs, _) = match results.entry(address) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(unknown) => {
                // SAFETY: the side is kept beside the MRs, and the cells are there for a NIC to write.
                let mrs =
                    self.rails.0.iter().map(|ib| unsafe { MemoryRegion::host(&ib.nic, address, len, Access::Local) });
                unknown.insert((mrs.collect::<Result<_>>()?, side.clone()))
            }
        };
        Ok(std::array::from_fn(|channel| mrs[self.rails.of_channel(channel as u32)].keys().local))
    }
}

struct VerbsTransport(Arc<VerbsNics>);

impl Transport for VerbsTransport {
    fn domains(&self) -> &[usize] {
        &self.0.domains
    }

    unsafe fn connect(&self, _slot: u32) -> Attempt<(Vec<u8>, Box<dyn Connecting>)> {
        let VerbsNics { rails, channels, .. } = &*self.0;
        let offered =
            rails.0.iter().zip(rails.channel_counts(*channels)).map(|(ib, count)| QpSet::new(ib, count, DEPTH));
        let offered: Vec<_> = offered.collect::<Result<_>>().map_err(Refusal::Skip)?;
        let hello = RailInfo::encode(offered.iter().map(QpSet::info));
        Ok((hello, Box::new(VerbsConnecting { nics: self.0.clone(), offered, probing: None })))
    }

    fn accept(&self, _slot: u32, _channels: u32, hello: &[u8]) -> Attempt<(Vec<u8>, Box<dyn Inbound>)> {
        let rails = &self.0.rails;
        let answer = |theirs: RailInfo| {
            // A responder posts nothing.
            let qps = QpSet::new(&rails.0[rails.answering(&theirs)], theirs.qps.len() as u32, 1)?;
            qps.connect(&theirs, Access::Remote).map(|_| qps)
        };
        let answers = RailInfo::decode(hello).and_then(|theirs| theirs.into_iter().map(answer).collect());
        let answers: Vec<QpSet> = answers.map_err(Refusal::Skip)?;
        Ok((RailInfo::encode(answers.iter().map(QpSet::info)), Box::new(answers)))
    }
}

impl fmt::Display for VerbsTransport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.rails.fmt(f)
    }
}

struct VerbsConnecting {
    nics: Arc<VerbsNics>,
    /// By rail, until the probe.
    offered: Vec<QpSet>,
    probing: Option<(Vec<ChainSender<ChainTag>>, RailMap)>,
}

impl Connecting for VerbsConnecting {
    fn probe(&mut self, welcome: &[u8]) -> Result<()> {
        let (theirs, map) = self.nics.rails.read_welcome(welcome, self.offered.iter().map(|qps| qps.pairs.len()))?;
        let senders = self.offered.drain(..).zip(&theirs).map(|(qps, theirs)| ChainSender::connect(qps, theirs));
        self.probing = Some((senders.collect::<Result<_>>()?, map));
        Ok(())
    }

    fn finish(self: Box<Self>, opening: Opening) -> Attempt<Box<dyn Endpoint>> {
        let (Self { nics, probing, .. }, slot) = (*self, opening.slot);
        let (mut senders, map) = probing.ok_or(Status::Internal)?;
        senders.iter_mut().try_for_each(ChainSender::await_probe)?;
        let task = |queues, errors| VerbsTask::new(senders, &nics.rails, nics.domains.clone(), queues, errors);
        let import = move |region: &RemoteRegion| {
            map.access(region.address | if region.is_in_gpu { IN_GPU } else { 0 }, region.rkeys)
        };
        Ok(ProxiedEndpoint::open(
            opening,
            |side| nics.results_lkeys(side, slot),
            map.other_rails(),
            task,
            import,
            None,
        )?)
    }
}

impl Inbound for Vec<QpSet> {}
