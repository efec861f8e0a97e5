//! GPU-initiated communication: the host core.
#![cfg_attr(not(any(feature = "std", test)), no_std)]

extern crate alloc;

#[doc(hidden)]
pub mod cache;
#[doc(hidden)]
pub mod config;
#[cfg(all(feature = "std", not(loom)))]
mod context;
#[cfg(feature = "std")]
#[doc(hidden)]
pub mod control;
#[cfg(feature = "std")]
#[doc(hidden)]
pub mod cuda;
mod error;
#[cfg(feature = "std")]
#[doc(hidden)]
pub mod gdr;
mod identity;
#[doc(hidden)]
pub mod list_protocol;
#[cfg(feature = "std")]
#[doc(hidden)]
pub mod memory;
#[doc(hidden)]
pub mod mlx5;
mod mode;
mod path;
#[cfg(all(feature = "std", not(loom)))]
mod plane;
#[cfg(all(feature = "std", not(loom)))]
mod probe;
#[cfg(all(feature = "std", not(loom)))]
mod proxy;
#[cfg(test)]
mod seeded;
#[cfg(all(feature = "std", not(loom)))]
mod self_test;
#[cfg(feature = "std")]
mod sync;
mod text;
#[cfg(all(feature = "std", not(loom)))]
#[doc(hidden)]
pub mod verbs;
#[doc(hidden)]
pub mod wire;

pub use config::{Config, Device, Setting};
#[cfg(all(feature = "std", not(loom)))]
pub use context::{
    Callback, Context, Element, Failure, Flags, Group, ListOptions, Peer, Posted, Region, Remote, Request,
};
#[cfg(feature = "std")]
pub use cuda::{HandleType, RawPool, RawStream, Shareable, ShareableRef};
pub use error::{Error, Result};
#[doc(hidden)]
pub use identity::Identity;
pub use list_protocol::ListProtocol;
#[cfg(feature = "std")]
pub use memory::{Backing, ImportedAllocation, ImportedPool, Pool, PoolOptions};
pub use mode::Mode;
pub use path::Path;
pub use peal_device::{
    ALL_CHANNELS, Compare, GroupHandle, ListElement, LocalHandle, PeerHandle, RemoteHandle, SignalOp, Status, Strides,
};
#[cfg(all(feature = "std", not(loom)))]
pub use probe::{Capability, CapabilityKind, probe, probe_path};
#[cfg(all(feature = "std", not(loom)))]
pub use proxy::Faults;
#[cfg(all(feature = "std", not(loom)))]
pub use self_test::self_test;
pub use wire::share::MemoryKind;

/// A time as device code counts it; one too long for that never passes.
#[cfg(all(feature = "std", not(loom)))]
fn nanoseconds(time: core::time::Duration) -> u64 {
    time.as_nanos().try_into().unwrap_or(peal_device::FOREVER)
}
