//! Plain memory access on a CPU, where a warp and a block are each one thread.
#![allow(missing_docs, clippy::missing_safety_doc, reason = "each item is described in the GPU's version")]

use core::arch::asm;
use core::mem::transmute;
use core::sync::atomic::{AtomicU64, Ordering};

use super::{BlockBarrier, IdleHook, Order, Word64, join};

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
    /// # Safety
    /// `address` is aligned and readable.
    unsafe fn load(address: u64) -> u64;
    /// # Safety
    /// `address` is aligned and writable.
    unsafe fn store(address: u64, value: u64);
}

/// Safe host calls may race on a region's bytes, which would be undefined for any access that the compiler knows of,
/// volatile ones too. An `asm!` is only machine code, for which each byte is the old value or the new.
macro_rules! unit {
    ($int:ty, $x86:literal, $x86_store:literal, $arm:literal, $arm_store:literal) => {
        impl Unit for $int {
            #[inline(always)]
            unsafe fn load(address: u64) -> u64 {
                // A misaligned access would fault on a GPU.
                debug_assert!(address.is_multiple_of(size_of::<$int>() as u64));
                let value;
                // SAFETY: the caller upholds this function's contract.
                unsafe {
                    #[cfg(target_arch = "x86_64")]
                    asm!($x86, out(reg) value, in(reg) address, options(nostack, readonly, preserves_flags));
                    #[cfg(target_arch = "aarch64")]
                    asm!($arm, out(reg) value, in(reg) address, options(nostack, readonly, preserves_flags));
                }
                value
            }

            #[inline(always)]
            unsafe fn store(address: u64, value: u64) {
                debug_assert!(address.is_multiple_of(size_of::<$int>() as u64));
                #[cfg(loom)]
                super::model::note_store(address);
                // SAFETY: the caller upholds this function's contract.
                unsafe {
                    #[cfg(target_arch = "x86_64")]
                    asm!($x86_store, in(reg) value, in(reg) address, options(nostack, preserves_flags));
                    #[cfg(target_arch = "aarch64")]
                    asm!($arm_store, in(reg) value, in(reg) address, options(nostack, preserves_flags));
                }
            }
        }
    };
}

unit!(u8, "movzx {0:e}, byte ptr [{1}]", "mov [{1}], {0:l}", "ldrb {0:w}, [{1}]", "strb {0:w}, [{1}]");
unit!(u32, "mov {0:e}, [{1}]", "mov [{1}], {0:e}", "ldr {0:w}, [{1}]", "str {0:w}, [{1}]");
unit!(u64, "mov {0}, [{1}]", "mov [{1}], {0}", "ldr {0}, [{1}]", "str {0}, [{1}]");

#[cfg(target_arch = "x86_64")]
type Vector = core::arch::x86_64::__m128i;
#[cfg(target_arch = "aarch64")]
type Vector = core::arch::aarch64::uint32x4_t;

/// This is an `asm!` for the same reason as the accesses of [`Unit`]. On x86-64 a misaligned address faults, as on a
/// GPU.
///
/// # Safety
/// `address` is 16 aligned, readable bytes.
#[inline(always)]
pub unsafe fn load_vector(address: u64) -> [u32; 4] {
    let value: Vector;
    // SAFETY: the address is aligned and valid for 16 bytes, and both types take any 16 bytes.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("movdqa {}, [{}]", out(xmm_reg) value, in(reg) address, options(nostack, readonly, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        asm!("ldr {:q}, [{}]", out(vreg) value, in(reg) address, options(nostack, readonly, preserves_flags));
        transmute::<Vector, [u32; 4]>(value)
    }
}

/// # Safety
/// It is always safe on a CPU.
#[inline(always)]
pub unsafe fn load_three_vectors<T: Copy>(value: &T) -> T {
    *value
}

/// # Safety
/// `address` is 16 aligned, writable bytes.
#[inline(always)]
pub unsafe fn store_vector(address: u64, value: [u32; 4]) {
    // SAFETY: the address is aligned and valid for 16 bytes, and both types take any 16 bytes.
    unsafe {
        let value = transmute::<[u32; 4], Vector>(value);
        #[cfg(target_arch = "x86_64")]
        asm!("movdqa [{}], {}", in(reg) address, in(xmm_reg) value, options(nostack, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        asm!("str {:q}, [{}]", in(vreg) value, in(reg) address, options(nostack, preserves_flags));
    }
}

/// # Safety
/// `address` is 16 aligned, readable bytes.
#[inline(always)]
pub unsafe fn load_fresh_pair(address: u64) -> [u64; 2] {
    // SAFETY: the address is aligned and readable, and the host writes these words atomically.
    let [a, b] = unsafe { &*(address as *const [AtomicU64; 2]) };
    [a.load(Ordering::Relaxed), b.load(Ordering::Relaxed)]
}

/// # Safety
/// `address` is 4 aligned, readable bytes.
#[inline(always)]
pub unsafe fn load_fresh(address: u64) -> u32 {
    // SAFETY: the address is aligned and readable, and the host writes this word atomically.
    unsafe { &*(address as *const core::sync::atomic::AtomicU32) }.load(Ordering::Relaxed)
}

/// Starts to fetch a line that the caller will soon read.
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
        asm!("prefetchw [{}]", in(reg) address, options(nomem, nostack, preserves_flags));
    }
}

#[inline(always)]
pub fn funnel_shift(low: u32, high: u32, bits: u32) -> u32 {
    (join(low, high) >> bits) as u32
}

/// # Safety
/// `argument` is the one that was set with `hook`.
#[inline(always)]
pub unsafe fn call_idle_hook(hook: &Option<IdleHook>, argument: &*const (), waited_ns: u64) -> bool {
    // SAFETY: the two belong together, by this function's contract.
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
pub fn not_before_wide(value: u64) -> u64 {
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

impl BlockBarrier {
    #[inline(always)]
    pub fn sync(self) {}

    #[inline(always)]
    pub fn count(self, vote: bool) -> u32 {
        u32::from(vote)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct BlockScratch;

impl BlockScratch {
    #[inline(always)]
    pub fn here(_warpgroup: u32) -> Self {
        Self
    }

    #[inline(always)]
    pub fn share(self, _barrier: BlockBarrier, leads: bool, value: u32) -> (u32, bool) {
        (value, leads)
    }

    #[inline(always)]
    pub fn share_wide(self, _barrier: BlockBarrier, leads: bool, value: u64) -> (u64, bool) {
        (value, leads)
    }
}

/// If `is_wanted`, reads a word, and otherwise gives 0.
///
/// # Safety
/// If it is wanted, the word is aligned and readable.
#[inline(always)]
pub unsafe fn load_if(is_wanted: bool, address: u64) -> u64 {
    // SAFETY: the caller upholds this function's contract.
    if is_wanted { unsafe { <u64 as Unit>::load(address) } } else { 0 }
}

/// # Safety
/// The word is live and aligned.
#[inline(always)]
pub unsafe fn poll(address: u64) -> u64 {
    // SAFETY: the caller upholds this function's contract.
    unsafe { &*(address as *const Word64) }.load(Order::SysRelaxed)
}

/// # Safety
/// If it is wanted, the word is live and aligned.
#[inline(always)]
pub unsafe fn update_if(is_wanted: bool, is_add: bool, address: u64, value: u64) {
    if is_wanted {
        // SAFETY: the caller upholds this function's contract.
        let word = unsafe { &*(address as *const Word64) };
        if is_add { _ = word.fetch_add(value, Order::SysRelaxed) } else { word.store(value, Order::SysRelaxed) }
    }
}

#[inline(always)]
pub fn load_pair([low, high]: &[Word64; 2]) -> [u64; 2] {
    [low.load(Order::SysRelaxed), high.load(Order::SysRelaxed)]
}

#[inline(always)]
pub fn store_pair(words: &[Word64; 2], [low, high]: [u64; 2]) {
    words[0].store(low, Order::SysRelaxed);
    words[1].store(high, Order::SysRelaxed);
}

#[inline(always)]
pub fn can_bulk_copy(_from: u64) -> bool {
    false
}

#[inline(always)]
pub fn fence_before_bulk_copy() {}

/// # Safety
/// It is never called, since [`can_bulk_copy`] is false.
#[inline(always)]
pub unsafe fn bulk_copy(_to: u64, _from: u64, _bytes: u32) {}

#[inline(always)]
pub fn block_index() -> u32 {
    0
}
