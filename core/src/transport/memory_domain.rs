//! Registering memory with a NIC, whichever path uses that NIC.

use std::any::Any;

use crate::Result;
use crate::memory::Registration;

/// A NIC's protection domain. Each region is registered once with each of a context's domains.
pub(crate) trait MemoryDomain: Any + Send + Sync {
    /// Lets the NIC, and peers with the rkey, read and write a region.
    ///
    /// # Safety
    /// The result is dropped before the registration.
    unsafe fn register(&self, memory: &Registration) -> Result<Box<dyn Mr>>;

    /// Why regions must not be fabric memory, if the NIC has refused that.
    fn why_no_fabric(&self) -> Option<&str>;
}

/// A memory region: one region's registration with one domain. Dropping it deregisters the memory.
pub(crate) trait Mr: Send + Sync {
    /// The key by which our own WQEs name the memory.
    fn lkey(&self) -> u32;

    /// The key by which a peer's WQEs name it. It has 64 bits, as libfabric's keys do.
    fn rkey(&self) -> u64;
}
