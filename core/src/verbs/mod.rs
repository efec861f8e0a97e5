//! RDMA through libibverbs, which is loaded at run time.
//!
//! [`Nic`], [`Port`] and [`MemoryRegion`] serve both NIC paths; the queue pairs here are those of the `verbs` path.

pub mod abi;
mod api;
mod device;
pub mod fake;
mod library;
mod memory;
mod nic;
mod port;
mod queue_pair;

pub use api::{Keys, Kind, Listed, Opener, Pages, Raw, Verbs, failure};
pub use device::{Device, Domain};
pub use library::{SharedObject, load};
pub use memory::{Access, MemoryRegion, Method, offer_gpu_memory};
pub use nic::Nic;
pub use port::{Port, PortAddress, Route};
pub use queue_pair::{CompletionQueue, Endpoint, QueuePair};
