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

pub use api::{Keys, Kind, Listed, Opener, Pages, Raw, Verbs, failure};
pub use device::{Device, Domain};
pub(crate) use greeting::{Greeting, Scratch};
pub use library::{SharedObject, load};
pub(crate) use memory::allocate_for_nic;
pub use memory::{Access, MemoryRegion, Method, offer_gpu_memory};
pub use nic::Nic;
pub(crate) use pool::{Pool, Role};
pub use port::{Port, PortAddress, Route};
pub(crate) use queue_pair::first_packet;
pub use queue_pair::{CompletionQueue, Endpoint, QueuePair};
pub(crate) use sender::{IN_GPU, Local, Outcome, Sender, Writes};
pub(crate) use station::Station;
