//! What the paths through an InfiniBand or RoCE NIC share: choosing the devices and ports, the protection domains (PDs),
//! memory regions (MRs), and what the two ends of a connection tell each other.

mod conn_info;
mod device;
mod domain;
mod loopback_atomics;
mod memory;
mod nic;
mod port;
mod queue_pair;
mod rails;
mod topology;

pub(crate) use conn_info::{ConnFlags, ConnInfo, FlushBuffer, QpInfo, RailInfo, random_psn};
pub(crate) use device::{IbDevice, OwnedVerbs};
pub(crate) use domain::IbDomain;
pub(crate) use memory::{Access, MemoryRegion, MrMethod, allocate_for_nic, by_address, offer_gpu_memory};
pub(crate) use nic::Nic;
#[cfg(test)]
pub(crate) use port::PortAddress;
pub(crate) use port::Route;
pub(crate) use queue_pair::{CompletionQueue, QueuePair};
pub(crate) use rails::{RailMap, Rails, no_answer};
