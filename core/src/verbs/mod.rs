//! RDMA through libibverbs, which is loaded at run time.
//!
//! [`Nic`], [`Port`] and [`MemoryRegion`] serve both NIC paths; the queue pairs here are those of the `verbs` path.

pub mod abi;
mod api;
mod device;
#[cfg(test)]
pub mod fake;
mod greeting;
mod library;
mod memory;
mod nic;
mod pool;
mod port;
mod queue_pair;
mod sender;
mod station;
#[cfg(test)]
mod tests;

pub use api::{Keys, Listed, ObjectKind, Opener, Pages, Raw, Verbs, failure};
pub use device::{Domain, IbDevice};
pub(crate) use greeting::{ConnInfo, FlushBuffer};
pub use library::{SharedObject, load};
pub(crate) use memory::allocate_for_nic;
pub use memory::{Access, MemoryRegion, MrMethod, offer_gpu_memory};
pub use nic::Nic;
pub(crate) use pool::{QpPool, QpRole};
pub use port::{Port, PortAddress, Route};
pub(crate) use queue_pair::psn;
pub use queue_pair::{CompletionQueue, QpInfo, QueuePair};
pub(crate) use sender::{ChainOutcome, ChainSender, IN_GPU, Local, Writes};
pub(crate) use station::IbDomain;
