//! The `mlx5` path, which is GDAKI (IBGDA): posting threads write WQEs to the send queues of a ConnectX NIC, and ring
//! its doorbell. The queue pairs (QPs) are made by firmware commands (DEVX), over buffers that peal lays out.

mod adapter;
mod capabilities;
mod doorbell;
mod endpoint;
mod keepalive;
mod peer_qps;
mod pool;
mod queue_pair;
mod rings;
mod slots;
mod target_memory;

use std::fmt;
use std::sync::Arc;

use self::adapter::choose_nic;
#[cfg(test)]
pub(crate) use self::endpoint::Mlx5Endpoint;
use self::peer_qps::PeerQps;
use self::pool::{DevxQpPool, Responders};
use super::ib::IbDomain;
use super::interface::{Caps, Connecting, Env, Finding, Inbound, Lack, Provider, SelfConnect, Transport};
use crate::proto::error::{Attempt, Refusal};
use crate::{Config, Path, Result};

pub(super) const PROVIDER: Provider = Provider {
    path: Path::Mlx5,
    caps: Caps::ZERO_COPY.union(Caps::NIC_ATOMICS).union(Caps::GDAKI).union(Caps::KEEPALIVE),
    mode: |config| config.mlx5,
    open,
    probe,
};

fn open(env: &mut Env) -> Result<Box<dyn Transport>> {
    let (config, gpu) = (env.config, env.gpu);
    let ib = IbDomain::on(choose_nic(&(env.ibverbs)()?, config, gpu.map(Arc::as_ref))?, config, gpu)?;
    // SAFETY: the NIC came from `choose_nic`.
    let pool = unsafe { DevxQpPool::new(&ib, config, gpu) }?;
    Ok(Box::new(Mlx5Transport { pool, domain: [env.use_domain(ib)] }))
}

fn probe(config: &Config, connect_to_self: SelfConnect) -> Finding {
    let remedy = "it needs rdma-core and a ConnectX NIC with an active port";
    let how = connect_to_self(config).map_err(|why| Lack::new(why, remedy))?;
    Ok(format!("the calling threads post to a ConnectX NIC, which answers itself: {how}"))
}

pub(crate) struct Mlx5Transport {
    pool: Arc<DevxQpPool>,
    domain: [usize; 1],
}

#[cfg(test)]
impl Mlx5Transport {
    /// How many sessions, in either direction, have QPs of its pool.
    pub fn sessions(&self) -> usize {
        Arc::strong_count(&self.pool) - 1
    }
}

impl Transport for Mlx5Transport {
    fn domains(&self) -> &[usize] {
        &self.domain
    }

    unsafe fn connect(&self, slot: u32) -> Attempt<(Vec<u8>, Box<dyn Connecting>)> {
        // SAFETY: no thread can still post to the slot's last peer.
        let qps = unsafe { PeerQps::new(&self.pool, slot) }.map_err(Refusal::Skip)?;
        Ok((qps.conn_info(), Box::new(qps)))
    }

    fn accept(&self, _slot: u32, _channels: u32, hello: &[u8]) -> Attempt<(Vec<u8>, Box<dyn Inbound>)> {
        let (responders, welcome) = self.pool.accept(hello).map_err(Refusal::Skip)?;
        Ok((welcome, Box::new(responders)))
    }
}

/// Its NIC, where its rings lie, and who rings the doorbell.
impl fmt::Display for Mlx5Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.pool.fmt(f)
    }
}

impl Inbound for Responders {}
