//! The `mlx5` path, which is GDAKI (IBGDA): posting threads write WQEs to the send queues of a ConnectX NIC, and ring
//! its doorbell. The queue pairs (QPs) are made by firmware commands (DEVX), over buffers that peal lays out.

mod adapter;
mod adapters;
mod capabilities;
mod doorbell;
mod endpoint;
mod keepalive;
mod peer_qps;
mod queue_pair;
mod rings;
mod slots;
mod target_memory;

use std::fmt;
use std::sync::Arc;

use self::adapter::choose_nics;
use self::adapters::Adapters;
#[cfg(test)]
pub(crate) use self::endpoint::Mlx5Endpoint;
use self::peer_qps::PeerQps;
use self::queue_pair::DevxQp;
use super::ib::Rails;
use super::interface::{Caps, Connecting, Env, Finding, Inbound, Lack, Provider, SelfConnect, Transport};
use crate::proto::error::{Attempt, Refusal};
use crate::{Config, Mode, Path, Result};

pub(super) const PROVIDER: Provider = Provider {
    path: Path::Mlx5,
    caps: Caps::ZERO_COPY.union(Caps::NIC_ATOMICS).union(Caps::GDAKI).union(Caps::KEEPALIVE),
    mode: |config| config.mlx5,
    open,
    probe,
};

fn open(env: &mut Env) -> Result<Box<dyn Transport>> {
    let (config, gpu) = (env.config, env.gpu);
    let rails = Rails::new(choose_nics(&(env.ibverbs)()?, config, gpu.map(Arc::as_ref))?, config, gpu)?;
    // SAFETY: the NICs came from `choose_nics`.
    let adapters = unsafe { Adapters::new(rails, env) }?;
    if config.mlx5 == Mode::Yes || config.gpu_doorbell == Mode::Yes {
        // What is required fails now, and not at the first connect.
        adapters.block_of(0)?;
    }
    let domains = adapters.rails.0.iter().map(|ib| env.use_domain(ib.clone())).collect();
    Ok(Box::new(Mlx5Transport { adapters, domains }))
}

fn probe(config: &Config, connect_to_self: SelfConnect) -> Finding {
    let remedy = "it needs rdma-core and a ConnectX NIC with an active port";
    let how = connect_to_self(config).map_err(|why| Lack::new(why, remedy))?;
    Ok(format!("the calling threads post to a ConnectX NIC, which answers itself: {how}"))
}

struct Mlx5Transport {
    adapters: Arc<Adapters>,
    /// By rail.
    domains: Vec<usize>,
}

impl Transport for Mlx5Transport {
    fn domains(&self) -> &[usize] {
        &self.domains
    }

    unsafe fn connect(&self, slot: u32) -> Attempt<(Vec<u8>, Box<dyn Connecting>)> {
        // SAFETY: no thread can still post to the slot's last peer.
        let qps = unsafe { PeerQps::new(&self.adapters, slot) }.map_err(Refusal::Skip)?;
        Ok((qps.hello(), Box::new(qps)))
    }

    fn accept(&self, _slot: u32, _channels: u32, hello: &[u8]) -> Attempt<(Vec<u8>, Box<dyn Inbound>)> {
        let (responders, welcome) = self.adapters.accept(hello).map_err(Refusal::Skip)?;
        Ok((welcome, Box::new(responders)))
    }
}

impl fmt::Display for Mlx5Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.adapters.fmt(f)
    }
}

/// The queue pairs that answer one peer.
impl Inbound for Vec<DevxQp> {}
