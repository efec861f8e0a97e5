//! The CUDA driver behind one trait, and owning types on top of it.

mod driver;
mod error;
mod gpu;
mod module;
mod owned;
mod real;
mod stream;

pub use driver::{
    Attribute, Driver, HandleType, Location, Opaque, PeerAttribute, PhysicalProperties, PointerInfo, RawContext,
    RawFunction, RawModule, RawPhysical, RawPool, RawStream, Shareable, ShareableRef,
};
pub use error::{Code, DriverError, DriverResult};
pub(crate) use gpu::Fabric;
pub use gpu::{Entered, Gpu};
pub use module::{Kernel, Module};
pub(crate) use owned::{Owned, Resource};
pub use real::{already_loaded, load};
pub use stream::Stream;
