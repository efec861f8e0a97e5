//! What the paths through an InfiniBand or RoCE NIC share: choosing the device and port, the protection domain (PD),
//! memory regions (MRs), and what the two ends of a connection tell each other.

mod conn_info;
mod device;
mod domain;
mod memory;
mod nic;
mod port;

pub(crate) use conn_info::{ConnInfo, FlushBuffer, QpInfo, random_psn};
pub(crate) use device::{IbDevice, OwnedVerbs};
pub(crate) use domain::{IbDomain, only_rkey};
pub(crate) use memory::{Access, MemoryRegion, MrMethod, allocate_for_nic, offer_gpu_memory};
pub(crate) use nic::Nic;
#[cfg(test)]
pub(crate) use port::PortAddress;
pub(crate) use port::Route;
