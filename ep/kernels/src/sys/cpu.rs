//! The same on a CPU, whose grid is one thread.

use core::mem::MaybeUninit;
use std::sync::LazyLock;
use std::time::Instant;

use crate::block::Shared;
use crate::layout::MAX_TOP_K;

pub const LANES: u32 = 1;
/// One group of channels that share a scale.
pub const PIECE: usize = 16;

pub fn with_shared(work: impl FnOnce(*mut Shared)) {
    work(MaybeUninit::zeroed().as_mut_ptr())
}

pub fn grid_position() -> (u32, u32) {
    (0, 1)
}

pub fn now_ns() -> u64 {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    START.elapsed().as_nanos() as u64
}

pub fn group_maxima(values: [u32; PIECE]) -> [u32; PIECE] {
    [values.into_iter().fold(0, u32::max); PIECE]
}

/// # Safety
/// `address` is 16 aligned, readable bytes.
#[inline(always)]
pub unsafe fn load_vector(address: u64) -> [u32; 4] {
    // SAFETY: the caller upholds this function's contract.
    unsafe { *(address as *const [u32; 4]) }
}

/// # Safety
/// `address` is 16 aligned, writable bytes.
#[inline(always)]
pub unsafe fn store_vector<const IS_BULK: bool>(address: u64, vector: [u32; 4]) {
    // SAFETY: the caller upholds this function's contract.
    unsafe { *(address as *mut [u32; 4]) = vector }
}

/// # Safety
/// The word is writable.
pub unsafe fn increment(word: *mut u32) -> u32 {
    // SAFETY: the caller upholds this function's contract.
    unsafe { word.replace(*word + 1) }
}

pub use increment as increment_in_order;

pub fn prefetch(_: u64) {}

#[inline(always)]
pub fn multiply_add(a: f32, b: f32, c: f32) -> f32 {
    a * b + c
}

/// The one thread comes to a token's choices in order, and keeps their keys.
#[derive(Default)]
pub struct Matcher([u32; MAX_TOP_K as usize]);

impl Matcher {
    pub fn first(&mut self, choice: u32, key: u32) -> u32 {
        self.0[choice as usize] = key;
        self.0.iter().take_while(|&&earlier| earlier != key).count() as u32
    }
}

/// # Safety
/// The word is writable.
pub unsafe fn set_bits(word: *mut u32, bits: u32) {
    // SAFETY: the caller upholds this function's contract.
    unsafe { *word |= bits }
}
