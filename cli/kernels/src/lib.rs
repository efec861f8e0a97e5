//! The kernels of the `peal` command. A GPU runs them as blocks, and a CPU as threads.
#![no_std]
#![cfg_attr(target_arch = "nvptx64", feature(abi_ptx, stdarch_nvptx))]

pub mod check;
pub mod demo;

/// What a source holds in its word of this index. No two are equal, and none is 0.
#[inline(always)]
pub fn pattern(index: u64) -> u64 {
    (index + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}
