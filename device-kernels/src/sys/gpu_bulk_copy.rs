//! Bulk copies from shared memory by the tensor memory accelerator (TMA), which GPUs have from sm_90 on.

use core::arch::asm;

/// PTX for sm_90 and later. The header generator takes it out of its comment when C++ is compiled for such a GPU.
#[cfg(any(feature = "c-api", not(target_feature = "sm_90")))]
macro_rules! on_sm_90 {
    ($ptx:literal) => {
        concat!("/* peal.sm_90 ", $ptx, " */")
    };
}

#[cfg(all(not(feature = "c-api"), target_feature = "sm_90"))]
macro_rules! on_sm_90 {
    ($ptx:literal) => {
        $ptx
    };
}

/// Whether the kernel is compiled for a GPU with a TMA, and the generic address `from` is in shared memory.
#[inline(always)]
pub fn can_bulk_copy(from: u64) -> bool {
    let can: u32;
    // SAFETY: touches registers only.
    unsafe {
        asm!("mov.u32 {0}, 0;", on_sm_90!("{{ .reg .pred is; isspacep.shared is, {1}; selp.u32 {0}, 1, 0, is; }}"),
            out(reg32) can, in(reg64) from, options(pure, nomem))
    };
    can != 0
}

/// Orders this thread's stores to shared memory before a bulk copy that any thread starts after a barrier.
#[inline(always)]
pub fn fence_before_bulk_copy() {
    // SAFETY: a fence has no operands.
    unsafe { asm!(on_sm_90!("fence.proxy.async.shared::cta;")) }
}

/// Copies from shared memory to global memory. On return the bytes are written, as if by this thread's own stores.
///
/// # Safety
/// [`can_bulk_copy`] holds for `from`, both ranges are valid, and both addresses and `bytes` are multiples of 16.
#[inline(always)]
pub unsafe fn bulk_copy(to: u64, from: u64, bytes: u32) {
    // The fence orders the copy after earlier stores to its destination.
    // SAFETY: the caller upholds this function's contract.
    unsafe {
        asm!(
            on_sm_90!("fence.proxy.async.global;"),
            on_sm_90!("{{ .reg .b64 from; cvta.to.shared.u64 from, {1};"),
            on_sm_90!("cp.async.bulk.global.shared::cta.bulk_group [{0}], [from], {2}; }}"),
            on_sm_90!("cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"),
            in(reg64) to, in(reg64) from, in(reg32) bytes,
        )
    }
}
