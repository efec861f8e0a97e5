//! The device side of peal: all that a posting thread runs. One source serves the GPU, the CPU and loom.
//!
//! Every operation takes a [`Team`]: [`Thread`], or the live threads of a [`Warp`] or a [`Block`], which all call
//! with equal arguments, are synchronised on entry and exit, and get one result. On a CPU each is one thread.
//! [`Team::with_paths`] compiles a team's operations for fewer paths. Those through a [`RemoteView`] or a
//! [`LocalView`] are its methods.
//!
//! # Safety
//!
//! The operations share one contract:
//! - Each handle is zeroed, or came from a context that is still alive. It may be stale: that is checked.
//! - No region or import that a call uses is released while the call runs. A view is zeroed, or its region or import
//!   has not been released since it was made.
//! - No other thread writes the bytes that an operation reads, or touches those that it writes, until a flush or a
//!   signal has ordered it after the operation.
//!
//! # Building kernels
//!
//! With rustc's own back end, use `lto = "fat"`: the shared memory that [`Block`] uses is declared in this crate, and
//! must reach the kernel's module. rust-cuda links its crates by itself.
#![no_std]
#![cfg_attr(target_arch = "nvptx64", feature(asm_experimental_arch))]
#![cfg_attr(all(target_arch = "nvptx64", feature = "kernels"), feature(abi_ptx))]
// The operations take what their C counterparts take, in the same order.
#![allow(clippy::too_many_arguments)]

#[cfg(any(loom, test))]
extern crate std;

#[cfg(all(target_arch = "nvptx64", feature = "c-api"))]
mod c_api;
mod copy;
mod copy_list;
mod descriptor;
mod failure_log;
mod group;
mod handle;
mod inbox;
#[doc(hidden)]
pub mod internals;
#[cfg(all(target_arch = "nvptx64", feature = "kernels"))]
mod kernels;
mod ops;
mod paths;
mod queue;
mod staging;
mod status;
mod sys;
mod team;
mod wait;
mod wqe;

pub use failure_log::WaitKind;
pub use group::{BARRIERS, WindowHandle};
pub use handle::{GroupHandle, LocalHandle, PeerHandle, RemoteHandle};
pub use ops::{
    ALIGNED, ALL_CHANNELS, Compare, DEFER, FOREVER, GetElement, IN_PLACE, ListElement, LocalView, ONLY_SETS, OneThread,
    RemoteView, Signal, SignalOp, Strides, barrier, compare_swap, fetch_add, flush, flush_group, get, get_list,
    numbered_barrier, peer_pointer, put, put_list, put_signal, put_strided, put_value, put_value_signal, signal_add,
    signal_read, signal_reset, signal_set, wait_any, wait_signal, wait_signal_from_peer, wait_signal_from_window,
};
pub use paths::{PathSet, WithPaths};
pub use status::Status;
pub use team::{Block, Team, Thread, Warp};

#[cfg(all(target_arch = "nvptx64", feature = "panic-handler"))]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // SAFETY: `trap` ends the kernel, and touches nothing.
    unsafe { core::arch::asm!("trap;", options(noreturn)) }
}
