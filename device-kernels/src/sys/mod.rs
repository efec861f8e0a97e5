//! The only platform code: atomics, fences, plain memory access, time, and the instructions of warps and blocks.

#[cfg(not(target_arch = "nvptx64"))]
mod cpu;
#[cfg(all(not(target_arch = "nvptx64"), not(loom)))]
mod cpu_sync;
#[cfg(target_arch = "nvptx64")]
mod gpu;
#[cfg(target_arch = "nvptx64")]
mod gpu_bulk_copy;
#[cfg(target_arch = "nvptx64")]
mod gpu_sync;
#[cfg(loom)]
mod loom_sync;

#[cfg(not(target_arch = "nvptx64"))]
pub use cpu::*;
#[cfg(all(not(target_arch = "nvptx64"), not(loom)))]
pub use cpu_sync::*;
#[cfg(target_arch = "nvptx64")]
pub use gpu::*;
#[cfg(target_arch = "nvptx64")]
pub use gpu_bulk_copy::*;
#[cfg(target_arch = "nvptx64")]
pub use gpu_sync::*;
#[cfg(loom)]
pub use loom_sync::*;

/// An ordering and its scope. The plain ones reach the threads of one GPU; the `Sys` ones also reach the host, other
/// GPUs and NICs. On a CPU the two are the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Order {
    Relaxed,
    Acquire,
    Release,
    SysRelaxed,
    SysAcquire,
    SysRelease,
}

/// One of a block's hardware barriers.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(target_arch = "nvptx64"), expect(dead_code, reason = "a CPU's block is one thread"))]
pub struct BlockBarrier {
    pub id: u32,
    /// How many threads take part, in whole warps; or 0 for all of the block's that have not exited.
    pub threads: u32,
}

impl BlockBarrier {
    /// The barrier of `__syncthreads`.
    pub const WHOLE_BLOCK: Self = Self { id: 0, threads: 0 };
}

/// Gives a value a cache line to itself.
#[repr(C, align(128))]
#[derive(Default)]
pub struct Line<T>(pub T);

impl<T> core::ops::Deref for Line<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.0
    }
}

/// What a waiting CPU thread calls between two polls, with its argument and the nanoseconds waited so far.
pub type IdleHook = unsafe extern "C" fn(argument: *const (), waited_ns: u64);

/// The two halves of `value`, low first.
#[inline(always)]
pub const fn split(value: u64) -> [u32; 2] {
    [value as u32, (value >> 32) as u32]
}

/// The inverse of [`split`].
#[inline(always)]
pub const fn join(low: u32, high: u32) -> u64 {
    (high as u64) << 32 | low as u64
}

/// [`u64::trailing_zeros`] by halves, because rust-cuda's back end counts bits rightly only in 32-bit words.
#[inline(always)]
pub const fn trailing_zeros(value: u64) -> u32 {
    match split(value) {
        [0, high] => u32::BITS + high.trailing_zeros(),
        [low, _] => low.trailing_zeros(),
    }
}

/// Whether the wrapping count `a` is behind `b`.
#[inline(always)]
pub const fn before(a: u32, b: u32) -> bool {
    (a.wrapping_sub(b) as i32) < 0
}
