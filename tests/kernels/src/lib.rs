//! The kernels of the conformance suite: one interpreter, run by each team of a launch on a program of its own.
//!
//! An inlined operation is large, so each level has one copy of each, and the cases are data.
#![no_std]
#![cfg_attr(target_arch = "nvptx64", feature(abi_ptx, asm_experimental_arch))]

mod device;
mod divergent;
#[cfg(target_arch = "nvptx64")]
mod entry;
mod job;
pub mod pattern;
mod step;

pub use device::Kernel;
#[cfg(not(target_arch = "nvptx64"))]
pub use device::run_on_cpu;
pub use job::{Executor, Job, Level, Mailbox, Report, Shape};
pub use step::{Op, Place, RawHandle, Series, Step};
