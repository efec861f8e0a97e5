//! The CUDA driver behind one trait, and owning types on top of it.

mod choice;
mod copy;
mod driver;
mod error;
#[cfg(test)]
pub mod fake;
mod gpu;
mod module;
mod owned;
mod real;
mod stream;
#[cfg(test)]
mod tests;
mod vmm;
mod wait;

pub use choice::gpus_for_ranks;
pub(crate) use choice::open_for;
pub use driver::{
    Attribute, Driver, Location, MemAccess, Opaque, PeerAttribute, PhysicalProperties, PointerInfo, RawContext,
    RawFunction, RawModule, RawPhysical, RawPool, RawStream, Shareable, ShareableRef, Sharing,
};
pub use error::{Code, DriverError, DriverResult};
pub(crate) use gpu::check_ordinal;
pub use gpu::{Entered, Gpu};
pub use module::{Kernel, Module};
pub(crate) use owned::{Owned, Resource};
pub use real::{already_loaded, load};
pub use stream::Stream;
pub(crate) use vmm::Vmm;
