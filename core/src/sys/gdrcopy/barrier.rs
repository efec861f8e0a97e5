//! Ordering the CPU's accesses to a mapping of GPU memory.

/// Finishes this thread's earlier loads and stores, to any kind of memory, before its later ones start.
///
/// Rust's fences order only cached memory among CPUs. The mapping is write-combined or device memory: on x86 its loads
/// may run early and its stores wait in buffers, and on Arm the GPU is outside the domain of `dmb ish`.
#[inline]
pub(super) fn device_barrier() {
    // SAFETY: the instruction has no operand and no precondition. Without `nomem`, the compiler moves no access past
    // it.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        core::arch::asm!("mfence", options(nostack, preserves_flags));
    }
    // SAFETY: as above.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        core::arch::asm!("dsb sy", options(nostack, preserves_flags));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    core::sync::atomic::fence(core::sync::atomic::Ordering::SeqCst);
}
