//! Registering memory with a NIC, whichever path uses that NIC.

use std::any::Any;
use std::sync::Arc;

use peal_device::internals::descriptor::MAX_RAILS;

use crate::Result;
use crate::memory::Registration;
use crate::proxy::NicAtomics;

/// Which of a context's `count` NICs a channel leaves by.
pub(crate) fn rail_of(channel: usize, count: usize) -> usize {
    channel % MAX_RAILS % count
}

/// A NIC's protection domain. Each region is registered once with each of a context's domains.
pub(crate) trait MemoryDomain: Any + Send + Sync {
    /// Lets the NIC, and peers with the rkey, read and write a region.
    ///
    /// # Safety
    /// The result is dropped before the registration.
    unsafe fn register(&self, memory: &Registration) -> Result<Box<dyn Mr>>;

    /// Why regions must not be fabric memory, if the NIC has refused that.
    fn why_no_fabric(&self) -> Option<&str>;

    /// Lets the proxy have this NIC make one peer's atomics.
    fn atomics(self: Arc<Self>) -> Result<Box<dyn NicAtomics>>;
}

/// A memory region: one region's registration with one domain. Dropping it deregisters the memory.
pub(crate) trait Mr: Send + Sync {
    /// The key by which our own WQEs name the memory.
    fn lkey(&self) -> u32;

    /// What a peer's WQEs name it by. Only the domain's own paths know its format.
    fn rkey(&self) -> u64;
}
