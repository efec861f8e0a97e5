//! Plain memory access on a CPU, where a warp and a block are each one thread.
#![allow(missing_docs, clippy::missing_safety_doc, reason = "each item is described in the GPU's version")]

use core::mem::transmute;
use core::sync::atomic::{AtomicU64, Ordering};

use super::{IdleHook, Order, join};

pub const ON_GPU: bool = false;

impl Order {
    pub(super) fn on_cpu(self) -> Ordering {
        match self {
            Self::Relaxed | Self::SysRelaxed => Ordering::Relaxed,
            Self::Acquire | Self::SysAcquire => Ordering::Acquire,
            Self::Release | Self::SysRelease => Ordering::Release,
        }
    }
}

pub trait Unit: Copy {
    unsafe fn load(address: u64) -> u64;
    unsafe fn store(address: u64, value: u64);
}

macro_rules! unit {
    ($($int:ty),*) => {$(
        impl Unit for $int {
            #[inline(always)]
            unsafe fn load(address: u64) -> u64 {
                // SAFETY: the caller's promise.
                u64::from(unsafe { (address as *const $int).read_volatile() })
            }

            #[inline(always)]
            unsafe fn store(address: u64, value: u64) {
                #[cfg(loom)]
                super::model::note_store(address);
                // SAFETY: the caller's promise.
                unsafe { (address as *mut $int).write_volatile(value as $int) }
            }
        }
    )*};
}

unit!(u8, u32, u64);

/// Accessed as volatile, like a [`Unit`], since other threads may be using the same bytes. Its alignment makes a
/// misaligned access, which would fault on a GPU, fail the debug checks here.
#[cfg(target_arch = "x86_64")]
type Vector = core::arch::x86_64::__m128i;
#[cfg(not(target_arch = "x86_64"))]
type Vector = u128;

#[inline(always)]
pub unsafe fn load_vector(address: u64) -> [u32; 4] {
    // SAFETY: the caller's promise, and both types take any 16 bytes.
    unsafe { transmute::<Vector, [u32; 4]>((address as *const Vector).read_volatile()) }
}

#[inline(always)]
pub unsafe fn load_three_vectors<T: Copy>(value: &T) -> T {
    *value
}

#[inline(always)]
pub unsafe fn store_vector(address: u64, value: [u32; 4]) {
    // SAFETY: the caller's promise, and both types take any 16 bytes.
    unsafe { (address as *mut Vector).write_volatile(transmute::<[u32; 4], Vector>(value)) }
}

#[inline(always)]
pub unsafe fn load_fresh_pair(address: u64) -> [u64; 2] {
    // SAFETY: the caller's promise; the host writes these words atomically.
    let [a, b] = unsafe { &*(address as *const [AtomicU64; 2]) };
    [a.load(Ordering::Relaxed), b.load(Ordering::Relaxed)]
}

/// Starts to fetch a line that the caller will soon read. Only CPUs have this.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
pub fn prefetch(address: u64) {
    // SAFETY: a prefetch never faults.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        core::arch::x86_64::_mm_prefetch::<{ core::arch::x86_64::_MM_HINT_T0 }>(address as *const i8);
    }
}

/// Fetches a line and takes it from its other readers, so that a store to it need not wait. Only CPUs have this.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
pub fn prefetch_for_write(address: u64) {
    // SAFETY: a prefetch never faults. The intrinsic would fetch only for reading on the baseline target.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        core::arch::asm!("prefetchw [{}]", in(reg) address, options(nomem, nostack, preserves_flags));
    }
}

#[inline(always)]
pub fn funnel_shift(low: u32, high: u32, bits: u32) -> u32 {
    (join(low, high) >> bits) as u32
}

#[inline(always)]
pub unsafe fn call_idle_hook(hook: &Option<IdleHook>, argument: &*const (), waited_ns: u64) -> bool {
    // SAFETY: the caller's promise that the two belong together.
    hook.map(|hook| unsafe { hook(*argument, waited_ns) }).is_some()
}

#[inline(always)]
pub fn lanes_below() -> u32 {
    0
}

#[inline(always)]
pub fn unshared(value: u64) -> u64 {
    value
}

#[inline(always)]
pub fn not_before(value: u32) -> u32 {
    value
}

#[inline(always)]
pub fn block_position() -> (u32, u32) {
    (0, 1)
}

#[inline(always)]
pub fn active_lanes() -> u32 {
    1
}

#[inline(always)]
pub fn ballot(_lanes: u32, vote: bool) -> u32 {
    u32::from(vote)
}

#[inline(always)]
pub fn matching_lanes(lanes: u32, _value: u64) -> u32 {
    lanes
}

#[inline(always)]
pub fn from_lowest_lane(_lanes: u32, value: u32) -> u32 {
    value
}

#[inline(always)]
pub fn sync_lanes(_lanes: u32) {}

#[inline(always)]
pub fn count_in_block(vote: bool) -> u32 {
    u32::from(vote)
}

#[derive(Clone, Copy, Debug)]
pub struct BlockScratch;

impl BlockScratch {
    #[inline(always)]
    pub fn here() -> Self {
        Self
    }

    #[inline(always)]
    pub fn share(self, _leads: bool, value: u32) -> u32 {
        value
    }
}
