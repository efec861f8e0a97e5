//! Lays out and initialises what posting threads use, in memory that the caller gives: send queues, doorbell records,
//! descriptors and staging. It allocates nothing.

mod blocks;
mod builder;
mod context;
mod peer;
mod store;

pub use blocks::{Blocks, QueueSizes, Results};
pub use builder::LayoutBuilder;
pub use context::{ContextMemory, DescriptorSlot, HandleParts, Id, peer_share};
pub use peer::{NicQueue, OtherRails, PeerMemory, SqBuffers};
pub use store::{CpuStore, Store};
