//! The CUDA driver behind one trait, and owning types on top of it.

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

pub use driver::{
    Attribute, Driver, Location, Opaque, PeerAttribute, PhysicalProperties, PointerInfo, RawContext, RawFunction,
    RawModule, RawPhysical, RawPool, RawStream, Shareable, ShareableRef, Sharing,
};
pub use error::{Code, DriverError, DriverResult};
pub use gpu::{Entered, Gpu};
pub(crate) use gpu::{Fabric, check_ordinal};
pub use module::{Kernel, Module};
pub(crate) use owned::{Owned, Resource};
pub use real::{already_loaded, load};
pub use stream::Stream;
