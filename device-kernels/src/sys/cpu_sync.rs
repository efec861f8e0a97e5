//! Atomics, fences and time on a CPU.
#![allow(missing_docs, clippy::missing_safety_doc, reason = "each item is described in the GPU's version")]

use core::cell::UnsafeCell;
use core::ffi::{c_int, c_long};
use core::sync::atomic::{self, AtomicU32, AtomicU64, Ordering};

use super::Order;

macro_rules! word {
    ($name:ident, $atomic:ty, $int:ty, $($update:ident),*) => {
        #[repr(transparent)]
        #[derive(Default)]
        pub struct $name($atomic);

        impl $name {
            pub fn new(value: $int) -> Self {
                Self(<$atomic>::new(value))
            }

            #[inline(always)]
            pub fn load(&self, order: Order) -> $int {
                let value = self.0.load(order.on_cpu());
                if order == Order::SysAcquire {
                    fence_after_device_write();
                }
                value
            }

            #[inline(always)]
            pub fn store(&self, value: $int, order: Order) {
                self.0.store(value, order.on_cpu())
            }

            #[inline(always)]
            pub fn compare_swap(&self, expected: $int, new: $int, order: Order) -> $int {
                self.0.compare_exchange(expected, new, order.on_cpu(), Ordering::Relaxed).unwrap_or_else(|old| old)
            }

            $(
                #[inline(always)]
                pub fn $update(&self, value: $int, order: Order) -> $int {
                    self.0.$update(value, order.on_cpu())
                }
            )*
        }
    };
}

word!(Word32, AtomicU32, u32, fetch_add, fetch_and, fetch_or, fetch_xor, fetch_max);
word!(Word64, AtomicU64, u64, fetch_add, fetch_and, fetch_or, fetch_xor, fetch_max);

impl Word64 {
    #[inline(always)]
    pub fn store_mmio(&self, value: u64) {
        self.store(value, Order::SysRelaxed);
    }
}

#[repr(C, align(16))]
#[derive(Default)]
pub struct Quad(UnsafeCell<[u32; 4]>);

// SAFETY: every access is unsafe, and its caller rules out a race.
unsafe impl Sync for Quad {}

impl Quad {
    /// # Safety
    /// The last write happened before this call, and no other is concurrent with it.
    #[inline(always)]
    pub unsafe fn read(&self) -> [u32; 4] {
        // SAFETY: the caller upholds this function's contract.
        unsafe { self.0.get().read() }
    }

    /// # Safety
    /// No other thread uses these bytes.
    #[inline(always)]
    pub unsafe fn write(&self, value: [u32; 4]) {
        // SAFETY: the caller upholds this function's contract.
        unsafe { self.0.get().write(value) }
    }
}

#[inline(always)]
pub fn fence(_system: bool) {
    // A NIC is outside Arm's inner-shareable domain, which is all that an atomic fence orders. Its rings are a host
    // thread's own kind of memory, so this does not go by the scope.
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a barrier changes no memory.
    unsafe {
        core::arch::asm!("dmb osh", options(nostack, preserves_flags));
    }
    atomic::fence(Ordering::AcqRel);
}

/// Makes the earlier calls of `poll` acquire.
#[inline(always)]
pub fn acquire_polled() {
    fence_after_device_write();
    atomic::fence(Ordering::Acquire);
}

/// Keeps later accesses behind the load of a word that a device may have written, such as a CQE.
#[inline(always)]
fn fence_after_device_write() {
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a barrier changes no memory.
    unsafe {
        core::arch::asm!("dmb oshld", options(nostack, preserves_flags));
    }
}

#[inline(always)]
pub fn fence_seq_cst() {
    atomic::fence(Ordering::SeqCst);
}

// The crate has no `std` and no dependency on `libc`, so that any kernel crate can use it.
unsafe extern "C" {
    fn clock_gettime(clock: c_int, seconds_and_nanoseconds: *mut [c_long; 2]) -> c_int;
    safe fn sched_yield() -> c_int;
}

#[inline]
pub fn now_ns() -> u64 {
    const CLOCK_MONOTONIC: c_int = 1;
    let mut time = [0; 2];
    // SAFETY: a `timespec` is two longs on 64-bit Linux.
    unsafe { clock_gettime(CLOCK_MONOTONIC, &raw mut time) };
    time[0] as u64 * 1_000_000_000 + time[1] as u64
}

#[inline]
pub fn pause(waited_ns: u64) {
    const SPIN_NS: u64 = 1_000;
    if waited_ns < SPIN_NS {
        core::hint::spin_loop();
    } else {
        sched_yield();
    }
}
