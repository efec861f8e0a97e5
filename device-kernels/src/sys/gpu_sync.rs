//! Atomics and fences on the GPU. All are `asm!`: the NVPTX back end drops the ordering and scope of Rust's own.

use core::arch::asm;
use core::cell::UnsafeCell;

use super::Order;

/// Emits `$op` with the qualifiers of `$order`. `$acquire` and `$release` stand in where PTX has no such form.
macro_rules! ordered {
    ($order:expr, $op:literal, $acquire:literal, $release:literal, $rest:expr, $($operands:tt)*) => {
        // SAFETY: the operand is the address of a live, aligned word in global memory.
        unsafe {
            match $order {
                Order::Relaxed => asm!(concat!($op, ".relaxed.gpu.global", $rest), $($operands)*),
                Order::Acquire => asm!(concat!($op, $acquire, ".gpu.global", $rest), $($operands)*),
                Order::Release => asm!(concat!($op, $release, ".gpu.global", $rest), $($operands)*),
                Order::SysRelaxed => asm!(concat!($op, ".relaxed.sys.global", $rest), $($operands)*),
                Order::SysAcquire => asm!(concat!($op, $acquire, ".sys.global", $rest), $($operands)*),
                Order::SysRelease => asm!(concat!($op, $release, ".sys.global", $rest), $($operands)*),
            }
        }
    };
}

macro_rules! update {
    ($name:ident, $int:ty, $reg:ident, $op:expr) => {
        /// Changes the word atomically, and returns what it held.
        #[inline(always)]
        pub fn $name(&self, value: $int, order: Order) -> $int {
            let old;
            ordered!(order, "atom", ".acquire", ".release", concat!($op, " {}, [{}], {};"),
                out($reg) old, in(reg64) self, in($reg) value);
            old
        }
    };
}

macro_rules! word {
    ($name:ident, $int:ty, $reg:ident, $bits:literal) => {
        /// An atomic word in global memory.
        #[repr(transparent)]
        #[derive(Default)]
        pub struct $name(UnsafeCell<$int>);

        impl $name {
            /// A word that holds `value`.
            pub fn new(value: $int) -> Self {
                Self(UnsafeCell::new(value))
            }

            /// Reads the word.
            #[inline(always)]
            pub fn load(&self, order: Order) -> $int {
                let value;
                ordered!(order, "ld", ".acquire", ".relaxed", concat!(".u", $bits, " {}, [{}];"),
                    out($reg) value, in(reg64) self);
                value
            }

            /// Writes the word.
            #[inline(always)]
            pub fn store(&self, value: $int, order: Order) {
                ordered!(order, "st", ".relaxed", ".release", concat!(".u", $bits, " [{}], {};"),
                    in(reg64) self, in($reg) value);
            }

            /// Writes `new` if the word holds `expected`, and returns what it held.
            #[inline(always)]
            pub fn compare_swap(&self, expected: $int, new: $int, order: Order) -> $int {
                let old;
                ordered!(order, "atom", ".acquire", ".release", concat!(".cas.b", $bits, " {}, [{}], {}, {};"),
                    out($reg) old, in(reg64) self, in($reg) expected, in($reg) new);
                old
            }

            update!(fetch_add, $int, $reg, concat!(".add.u", $bits));
            update!(fetch_and, $int, $reg, concat!(".and.b", $bits));
            update!(fetch_or, $int, $reg, concat!(".or.b", $bits));
            update!(fetch_xor, $int, $reg, concat!(".xor.b", $bits));
            update!(fetch_max, $int, $reg, concat!(".max.u", $bits));
        }
    };
}

word!(Word32, u32, reg32, "32");
word!(Word64, u64, reg64, "64");

impl Word64 {
    /// Writes a device register: the store is never cached, merged or split.
    #[inline(always)]
    pub fn store_mmio(&self, value: u64) {
        // SAFETY: `self` is a live, aligned word in global memory.
        unsafe { asm!("st.mmio.relaxed.sys.global.u64 [{}], {};", in(reg64) self, in(reg64) value) }
    }
}

/// Reads two 16-byte aligned words in one access, each atomically, with no ordering.
#[inline(always)]
pub fn load_pair(words: &[Word64; 2]) -> [u64; 2] {
    let (low, high);
    // SAFETY: the words are live, and in global memory.
    unsafe { asm!("ld.relaxed.sys.global.v2.u64 {{{}, {}}}, [{}];", out(reg64) low, out(reg64) high, in(reg64) words) };
    [low, high]
}

/// Writes two 16-byte aligned words in one access, each atomically, with no ordering.
#[inline(always)]
pub fn store_pair(words: &[Word64; 2], [low, high]: [u64; 2]) {
    // SAFETY: the words are live, and in global memory.
    unsafe { asm!("st.relaxed.sys.global.v2.u64 [{}], {{{}, {}}};", in(reg64) words, in(reg64) low, in(reg64) high) }
}

/// Sixteen plain bytes that pass from one thread to another.
#[repr(C, align(16))]
#[derive(Default)]
pub struct Quad(UnsafeCell<[u32; 4]>);

impl Quad {
    /// # Safety
    /// The last write happened before this call, and no other runs beside it.
    #[inline(always)]
    pub unsafe fn read(&self) -> [u32; 4] {
        // SAFETY: the caller upholds this function's contract.
        unsafe { super::load_vector(core::ptr::from_ref(self) as u64) }
    }

    /// # Safety
    /// No other thread uses these bytes.
    #[inline(always)]
    pub unsafe fn write(&self, value: [u32; 4]) {
        // SAFETY: the caller upholds this function's contract.
        unsafe { super::store_vector(core::ptr::from_ref(self) as u64, value) }
    }
}

/// An acquire and release fence, for the whole `system` or for this GPU.
#[inline(always)]
pub fn fence(system: bool) {
    // SAFETY: a fence has no operands.
    unsafe { if system { asm!("fence.acq_rel.sys;") } else { asm!("fence.acq_rel.gpu;") } }
}

/// PTX 8.6 for sm_90 and later. The header generator takes it out of its comment when C++ is compiled for those.
macro_rules! on_ptx_86 {
    ($ptx:literal) => {
        concat!("/* peal.ptx_86 ", $ptx, " */")
    };
}

/// A fence for the whole system that also keeps earlier stores ahead of later loads.
#[inline(always)]
pub fn fence_seq_cst() {
    // SAFETY: a fence has no operands.
    unsafe { asm!("fence.sc.sys;") }
}

/// Nanoseconds on a clock that never goes back.
#[inline(always)]
pub fn now_ns() -> u64 {
    let now;
    // SAFETY: reads a special register.
    unsafe { asm!("mov.u64 {}, %globaltimer;", out(reg64) now, options(nomem)) };
    now
}

/// Sleeps between two polls, for longer as the wait goes on, so that polling threads leave the caches to working ones.
#[inline(always)]
pub fn pause(waited_ns: u64) {
    const EAGER_NS: u64 = 32_000;
    const LONGEST_NS: u64 = 4_000;
    if waited_ns > EAGER_NS {
        // SAFETY: only suspends this thread.
        unsafe { asm!("nanosleep.u32 {};", in(reg32) (waited_ns / 128).min(LONGEST_NS) as u32) }
    }
}

/// Reads a word at system scope. It and a later [`acquire_polled`] together acquire: this does, unless that can do it
/// once for many polls.
///
/// # Safety
/// The word is live, aligned and in global memory.
#[inline(always)]
pub unsafe fn poll(address: u64) -> u64 {
    let value;
    // SAFETY: the caller upholds this function's contract.
    unsafe {
        asm!("{{ .reg .pred acquires; setp.eq.u32 acquires, 0, 0;",
            on_ptx_86!("ld.relaxed.sys.global.u64 {0}, [{1}]; setp.ne.u32 acquires, 0, 0;"),
            "@acquires ld.acquire.sys.global.u64 {0}, [{1}]; }}",
            out(reg64) value, in(reg64) address)
    };
    value
}

/// See [`poll`].
#[inline(always)]
pub fn acquire_polled() {
    // SAFETY: a fence has no operands.
    unsafe { asm!(on_ptx_86!("fence.acquire.sys;")) }
}

/// If `is_wanted`, adds `value` to a word, or without `is_add` stores it, relaxed at system scope. It has no branch.
///
/// # Safety
/// If it is wanted, the word is live, aligned and in global memory.
#[inline(always)]
pub unsafe fn update_if(is_wanted: bool, is_add: bool, address: u64, value: u64) {
    // SAFETY: the caller upholds this function's contract.
    unsafe {
        asm!("{{ .reg .pred add, set; setp.ne.u32 add, {2}, 0; setp.ne.u32 set, {3}, 0;",
            "@add red.relaxed.sys.global.add.u64 [{0}], {1}; @set st.relaxed.sys.global.u64 [{0}], {1}; }}",
            in(reg64) address, in(reg64) value,
            in(reg32) u32::from(is_wanted & is_add), in(reg32) u32::from(is_wanted & !is_add))
    }
}
