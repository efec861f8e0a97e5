//! The device side of peal: all that a posting thread runs. One source serves the GPU, the CPU and loom.
//!
//! Every operation takes a [`Team`]: [`Thread`], or the live threads of a [`Warp`] or a [`Block`], which all call
//! with equal arguments, are synchronised on entry and exit, and get one result. On a CPU each is one thread.
//!
//! # Safety
//!
//! The operations share one contract:
//! - Each handle is zeroed, or came from a context that is still alive. It may be stale: that is checked.
//! - No region or import that a call uses is released while the call runs.
//! - No other thread writes the bytes that an operation reads, or touches those that it writes, until a flush or a
//!   signal has ordered it after the operation.
//!
//! Build kernels with `-Zmir-enable-passes=-JumpThreading`: that pass copies warp instructions into divergent
//! branches.
#![no_std]
#![cfg_attr(target_arch = "nvptx64", feature(asm_experimental_arch))]
#![cfg_attr(all(target_arch = "nvptx64", feature = "kernels"), feature(abi_ptx))]
// The operations take what their C counterparts take, in the same order.
#![allow(clippy::too_many_arguments)]

#[cfg(any(loom, test))]
extern crate std;

#[cfg(all(target_arch = "nvptx64", feature = "c-api"))]
mod c_api;
#[doc(hidden)]
pub mod copy;
#[doc(hidden)]
pub mod descriptor;
#[doc(hidden)]
pub mod group;
mod handle;
#[doc(hidden)]
pub mod inbox;
#[cfg(all(target_arch = "nvptx64", feature = "kernels"))]
mod kernels;
mod ops;
#[doc(hidden)]
pub mod queue;
#[doc(hidden)]
pub mod staging;
mod status;
#[doc(hidden)]
pub mod stream;
#[doc(hidden)]
pub mod sys;
mod team;
#[doc(hidden)]
pub mod wait;
#[doc(hidden)]
pub mod wqe;

pub use handle::{GroupHandle, LocalHandle, PeerHandle, RemoteHandle};
pub use ops::*;
pub use status::Status;
#[doc(hidden)]
pub use team::Sealed;
pub use team::{Block, Team, Thread, Warp};

#[cfg(all(target_arch = "nvptx64", feature = "panic-handler"))]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // SAFETY: `trap` ends the kernel, and touches nothing.
    unsafe { core::arch::asm!("trap;", options(noreturn)) }
}
