//! GPU-initiated communication: the host side. Kernels use the crate `peal-device`, or `peal.h`.
//!
//! A [`Context`] is one rank. It registers memory as a [`Region`], connects to a [`Peer`] by its address, and imports
//! the peer's region by its key as a [`Remote`]. A [`Group`] does that for all the ranks of a job. Each gives a handle
//! for kernels, and has the same operations for host threads. [`Context::new`] has an example.
//!
//! # Threads
//!
//! These types, and [`Request`], [`Faults`], [`Pool`], [`Config`] and [`Error`], are `Send` and `Sync`. Any threads may
//! call their `&self` methods at once. As in kernels, the bytes that an operation reads or writes are its own until a
//! flush or a signal has ordered others after it.
//!
//! # Lifetimes
//!
//! - Regions, peers, imports and groups keep their context alive, so they may be dropped in any order. One whose peer
//!   or region has gone gives an error.
//! - A handle is a plain value that keeps nothing alive. Keep its object until the kernels that use it have ended.
//! - Registered memory must outlast its region and every import of it: see [`Context::register`].
//! - Dropping logs a failure. [`Region::deregister`], [`Remote::release`], [`Peer::disconnect`] and [`Pool::destroy`]
//!   return it instead. On a GPU, ending an object may wait for running kernels.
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

#[cfg(all(feature = "std", not(loom)))]
static_assertions::assert_impl_all!((Context, Region, Peer, Remote, Group, Request, Faults, Pool, Config, Error): Send, Sync);

/// A time as device code counts it; one too long for that never passes.
#[cfg(all(feature = "std", not(loom)))]
fn nanoseconds(time: core::time::Duration) -> u64 {
    time.as_nanos().try_into().unwrap_or(peal_device::FOREVER)
}
