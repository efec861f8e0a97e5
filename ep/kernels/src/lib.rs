//! The kernels of expert dispatch and combine. A GPU runs each as a grid of blocks, and a CPU as one thread.
//!
//! Each call is a step, and has a kernel that sends and one that receives. `step` has the protocol that all steps
//! share, and [`layout`] says where their bytes lie. Only `peal-ep` launches these, and any release may change them.
//!
//! # Safety
//! Every `unsafe` method in this crate has the contract of the kernel that calls it. Those that synchronise must be
//! called by the whole block, and those that put by the whole warp.
#![no_std]
#![cfg_attr(target_arch = "nvptx64", feature(abi_ptx, asm_experimental_arch))]
#![allow(clippy::needless_range_loop, reason = "constant indices keep arrays in registers")]

#[cfg(not(target_arch = "nvptx64"))]
extern crate std;

mod block;
pub mod combine;
pub mod control;
pub mod dispatch;
pub mod failure;
pub mod layout;
mod numbers;
mod rows;
mod step;
#[cfg_attr(target_arch = "nvptx64", path = "sys/gpu.rs")]
#[cfg_attr(not(target_arch = "nvptx64"), path = "sys/cpu.rs")]
mod sys;

/// The threads of a block on a GPU.
pub const THREADS: u32 = 512;

/// Makes a kernel of a method: a function on a CPU, and on a GPU an entry point too.
macro_rules! kernel {
    ($doc:literal, $type:ident::$name:ident as $entry:ident) => {
        #[doc = $doc]
        ///
        /// # Safety
        /// The state has been opened, and nothing else uses it meanwhile. The operands' shape fits its slots, and their
        /// arrays are as their documentation says.
        #[inline(always)]
        pub unsafe fn $name(state: *mut $crate::layout::State, operands: &$type) {
            $crate::sys::with_shared(
                #[inline(always)]
                |shared| {
                    // SAFETY: every thread of the block is here, and the caller upholds this function's contract.
                    unsafe { operands.$name($crate::block::Step::new(state, shared)) }
                },
            )
        }

        #[cfg(target_arch = "nvptx64")]
        #[unsafe(no_mangle)]
        unsafe extern "ptx-kernel" fn $entry(state: *mut $crate::layout::State, operands: $type) {
            $crate::sys::await_earlier_kernels();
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

/// A number with its reciprocal. A GPU has no instruction that divides, and a warp waits long for those that stand in.
#[derive(Clone, Copy)]
struct Divisor {
    value: u32,
    reciprocal: u32,
}

impl Divisor {
    /// A divisor of 0 gives some result, and no panic.
    #[inline(always)]
    fn new(value: u32) -> Self {
        Self { value, reciprocal: u32::MAX / (value | u32::from(value == 0)) }
    }

    /// The quotient and the remainder of a number below 2^31, for which the estimate is at most 1 too low.
    #[inline(always)]
    fn divide(self, number: u32) -> (u32, u32) {
        let estimate = ((u64::from(number) * u64::from(self.reciprocal)) >> 32) as u32;
        let rest = number - estimate * self.value;
        if rest < self.value { (estimate, rest) } else { (estimate + 1, rest - self.value) }
    }
}

#[test]
fn a_divisor_agrees_with_division() {
    for value in (1..600).chain([4096, 32767, 32768, 1 << 23]) {
        let top = (1 << 31) / value * value;
        for number in [0, value - 1, value, 7 * value, top - value, top - 1, (1 << 31) - 1] {
            assert_eq!(Divisor::new(value).divide(number), (number / value, number % value));
        }
    }
}
