//! The `verbs` path: the proxy posts each WQE to a reliable-connection queue pair (QP) through libibverbs.

mod pool;
mod queue_pair;
mod sender;
mod task;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fmt;
use std::sync::Arc;

use self::pool::{QpPool, QpRole, QpSetGuard};
use self::sender::{ChainSender, IN_GPU};
use self::task::VerbsTask;
use super::ib::{Access, IbDomain, MemoryRegion, Nic, only_rkey};
use super::interface::{
    Caps, Connecting, Endpoint, Env, Finding, Inbound, Lack, Opening, Provider, RemoteAccess, RemoteRegion,
    SelfConnect, Transport,
};
use super::proxied::ProxiedEndpoint;
use crate::proto::error::{Attempt, Refusal};
use crate::queues::QueueSet;
use crate::sys::ibverbs;
use crate::sys::sync::Mutex;
use crate::{Config, Path, Result};

pub(super) const PROVIDER: Provider = Provider {
    path: Path::Verbs,
    caps: Caps::ZERO_COPY.union(Caps::NIC_ATOMICS),
    mode: |config| config.verbs,
    open,
    probe,
};

fn open(env: &mut Env) -> Result<Box<dyn Transport>> {
    let (config, gpu) = (env.config, env.gpu);
    let ib = match env.shared_domain::<IbDomain>() {
        Some(ib) => ib,
        None => IbDomain::on(Nic::choose(&(env.ibverbs)()?, config, gpu.map(Arc::as_ref))?, config, gpu)?,
    };
    let (pool, results) = (QpPool::new(&ib, config)?, Arc::new(ResultMrs { ib: ib.clone(), mrs: Mutex::default() }));
    env.queues.sides.try_map(|side| results.lkey(side, 0))?;
    Ok(Box::new(VerbsTransport { pool, results, domain: [env.use_domain(ib)] }))
}

fn probe(config: &Config, connect_to_self: SelfConnect) -> Finding {
    let library =
        ibverbs::load().map_err(|why| Lack::new(why, "if this machine has an RDMA NIC, install rdma-core"))?;
    let nic = Nic::choose(&library, config, None)
        .map_err(|why| Lack::new(why, "get ibv_devinfo to show an active port; until then peers go by tcp"))?;
    let remedy = "check `ulimit -l`, PEAL_NIC and PEAL_GID_INDEX";
    let nic = connect_to_self(config).map_err(|why| Lack::new(why.during(&nic), remedy))?;
    Ok(format!("a proxy posts queued requests to an RDMA NIC; {nic} answers itself"))
}

/// The MRs of the cells in which the NIC leaves the old values of atomics.
struct ResultMrs {
    ib: Arc<IbDomain>,
    /// One for each side of each block of peer slots, by the address of its cells.
    mrs: Mutex<HashMap<u64, (MemoryRegion, Arc<QueueSet>)>>,
}

impl ResultMrs {
    /// The lkey of the cells of a side's queues to the peer in a slot. They are registered on first use.
    fn lkey(&self, side: &Arc<QueueSet>, slot: u32) -> Result<u32> {
        let ((address, len), mut mrs) = (side.peer(slot).result_cells(), self.mrs.lock());
        let (mr, _) = match mrs.entry(address) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(unknown) => {
                // SAFETY: the side is kept beside the MR, and the cells are there for a NIC to write.
                let mr = unsafe { MemoryRegion::host(&self.ib.nic.domain, address, len, Access::Local) }?;
                unknown.insert((mr, side.clone()))
            }
        };
        Ok(mr.keys().local)
    }
}

struct VerbsTransport {
    pool: Arc<QpPool>,
    results: Arc<ResultMrs>,
    domain: [usize; 1],
}

impl Transport for VerbsTransport {
    fn domains(&self) -> &[usize] {
        &self.domain
    }

    unsafe fn connect(&self, _slot: u32) -> Attempt<(Vec<u8>, Box<dyn Connecting>)> {
        let qps = self.pool.borrow_qps(QpRole::Initiator).map_err(Refusal::Skip)?;
        Ok((qps.conn_info(), Box::new(VerbsConnecting { qps, results: self.results.clone(), domain: self.domain[0] })))
    }

    fn accept(&self, _slot: u32, _channels: u32, hello: &[u8]) -> Attempt<(Vec<u8>, Box<dyn Inbound>)> {
        let mut qps = self.pool.borrow_qps(QpRole::Responder).map_err(Refusal::Skip)?;
        qps.connect(hello).map_err(Refusal::Skip)?;
        Ok((qps.conn_info(), Box::new(qps)))
    }
}

impl fmt::Display for VerbsTransport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.results.ib.nic.fmt(f)
    }
}

struct VerbsConnecting {
    qps: QpSetGuard,
    results: Arc<ResultMrs>,
    domain: usize,
}

impl Connecting for VerbsConnecting {
    fn finish(self: Box<Self>, opening: Opening) -> Attempt<Box<dyn Endpoint>> {
        let (Self { qps, results, domain }, slot) = (*self, opening.slot);
        let sender = Box::new(ChainSender::connect(qps, opening.welcome).map_err(Refusal::Skip)?);
        let task = |queues, errors| VerbsTask::new(sender, domain, queues, errors);
        let import = |region: &RemoteRegion| {
            let address = region.address | if region.is_in_gpu { IN_GPU } else { 0 };
            Ok(RemoteAccess { address, key: only_rkey(region.rkeys)? })
        };
        Ok(ProxiedEndpoint::open(opening, |side| results.lkey(side, slot), task, import, None)?)
    }
}

impl Inbound for QpSetGuard {}
