//! The kernels of expert dispatch and combine. A GPU runs each as a grid of blocks, and a CPU as one thread.
//!
//! Each call is a step, and has a kernel that sends and one that receives. [`step`] has the protocol that all steps
//! share, and [`layout`] says where their bytes lie. Only `peal-ep` launches these, and any release may change them.
#![no_std]
#![cfg_attr(target_arch = "nvptx64", feature(abi_ptx, asm_experimental_arch))]
#![allow(clippy::needless_range_loop, reason = "constant indices keep arrays in registers")]

#[cfg(not(target_arch = "nvptx64"))]
extern crate std;

pub mod combine;
pub mod control;
pub mod dispatch;
pub mod failure;
pub mod layout;
mod numbers;
pub mod step;
#[cfg_attr(target_arch = "nvptx64", path = "sys/gpu.rs")]
#[cfg_attr(not(target_arch = "nvptx64"), path = "sys/cpu.rs")]
mod sys;

/// The threads of a block on a GPU.
pub const THREADS: u32 = 512;

/// Defines a kernel: a function on a CPU, and on a GPU an entry point too.
macro_rules! kernel {
    ($(#[$doc:meta])+ fn $name:ident($step:ident, $operands:ident: $type:ty) as $entry:ident $body:block) => {
        $(#[$doc])+
        ///
        /// # Safety
        /// The state has been opened, and nothing else uses it meanwhile. The operands' shape fits its slots, and their
        /// arrays are as their documentation says.
        #[inline(always)]
        pub unsafe fn $name(state: *mut $crate::layout::State, $operands: &$type) {
            $crate::sys::with_shared(
                #[inline(always)]
                |shared| {
                    // SAFETY: every thread of the block is here, and the caller upholds this function's contract.
                    unsafe {
                        let $step = $crate::step::Step::new(state, shared);
                        $body
                    }
                },
            )
        }

        #[cfg(target_arch = "nvptx64")]
        #[unsafe(no_mangle)]
        unsafe extern "ptx-kernel" fn $entry(state: *mut $crate::layout::State, operands: $type) {
            // SAFETY: the launcher upholds that function's contract.
            unsafe { $name(state, &operands) }
        }
    };
}

use kernel;

/// `first`, and every `step`th number after it below `end`. `step_by` would bring a division and a panic.
#[inline(always)]
fn strided(mut next: u32, end: u32, step: u32) -> impl Iterator<Item = u32> {
    core::iter::from_fn(
        #[inline(always)]
        move || {
            let now = next;
            next = next.wrapping_add(step);
            (now < end).then_some(now)
        },
    )
}

/// The quotient and the remainder, with no panic: every divisor has been checked.
#[inline(always)]
fn divide(number: u32, divisor: u32) -> (u32, u32) {
    (number / divisor.max(1), number % divisor.max(1))
}
