//! GPU-initiated communication: the host side. Kernels use the crate `peal-device`, or `peal.h`.
//!
//! A [`Context`] is one rank. It registers memory as a [`Region`], makes a [`Connection`] to a peer from its address,
//! and an [`Import`] of the peer's region from its key. A [`Communicator`] does that for all the ranks of a job, and
//! makes a [`Window`] of a region on each. Each
//! gives a handle for kernels, and has the same operations for host threads. [`Context::new`] has an example.
//!
//! The types have the names of `peal.h`'s, and a method takes the arguments of its C function in the same order.
//!
//! # Threads
//!
//! These types, and [`PreparedList`], [`Request`], [`Faults`], [`Pool`], [`Config`] and [`Error`], are `Send` and `Sync`. Any threads may
//! call their `&self` methods at once. As in kernels, the bytes that an operation reads or writes are its own until a
//! flush or a signal has ordered others after it. Operations that overlap anyway leave each byte with one of its
//! values.
//!
//! # Lifetimes
//!
//! - Regions, connections, imports and communicators keep their context alive, so they may be dropped in any order.
//!   One whose peer or region has gone gives an error.
//! - A handle is a plain value that keeps nothing alive. Keep its object until the kernels that use it have ended.
//! - Registered memory must outlast its region and every import of it: see [`Context::register`].
//! - Dropping logs a failure. [`Import::release`], [`Connection::disconnect`] and each type's `destroy` return it
//!   instead. Ending an object delivers what was posted through it. On a GPU, it may wait for running kernels.
//!
//! # Features
//!
//! `std`, the default, has all of the above. `alloc` alone has [`Config`], [`Error`] and the enums, without `std`. With
//! neither, the crate needs no allocator: it lays out queues in memory that the caller gives.
#![cfg_attr(not(any(feature = "std", test)), no_std)]

#[cfg(feature = "alloc")]
extern crate alloc;

// Imports go one way: each layer uses only those below it in this list.
#[cfg(all(feature = "std", not(loom)))]
mod api;

#[cfg(all(feature = "std", not(loom)))]
mod runtime;

#[cfg(all(feature = "std", not(loom)))]
mod transport;

#[cfg(all(feature = "std", not(loom)))]
mod control;
#[cfg(all(feature = "std", not(loom)))]
mod proxy;

#[cfg(all(feature = "std", not(loom)))]
mod queues;

#[cfg(all(feature = "std", not(loom)))]
mod memory;
/// The parts that loom checks.
#[cfg(loom)]
mod memory {
    pub mod cache;
    pub mod holds;
}

#[cfg(all(feature = "std", not(loom)))]
mod sys;
#[cfg(loom)]
mod sys {
    pub mod sync;
}

mod proto;

#[doc(hidden)]
pub mod internals;
#[cfg(test)]
mod seeded;

pub use peal_device::{
    ALL_CHANNELS, Compare, GetElement, GroupHandle, ListElement, LocalHandle, PeerHandle, RemoteHandle, SignalOp,
    Status, Strides, WaitKind, WindowHandle,
};
#[cfg(feature = "alloc")]
use proto::identity::Identity;
pub use proto::mode::Mode;
#[cfg(feature = "alloc")]
pub use proto::{
    config::{Config, Device, Setting},
    error::{Error, Result},
    list_protocol::ListProtocol,
    path::Path,
    wire::notification::MAX_NOTIFICATION,
    wire::share::MemoryKind,
};
#[cfg(all(feature = "std", not(loom)))]
pub use {
    api::{
        Capability, CapabilityKind, Communicator, Connection, Context, Flags, HostElement, HostGetElement, Import,
        ListOptions, Peer, Posted, PreparedList, Region, Request, Window, probe, probe_path, self_test,
    },
    control::Notification,
    memory::{Backing, ImportedAllocation, ImportedPool, Pool, PoolOptions},
    runtime::{
        counters::Counters,
        failed_waits::FailedWait,
        failure::Failure,
        requests::{Callback, RequestStats},
    },
    sys::cuda::{RawPool, RawStream, Shareable, ShareableRef, Sharing},
    transport::Faults,
};

#[cfg(all(feature = "std", not(loom)))]
static_assertions::assert_impl_all!(
    (Context, Region, Connection, Import, Communicator, Window, PreparedList, Request, Faults, Pool, Config, Error): Send, Sync
);
