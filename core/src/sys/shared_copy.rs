//! Copying to and from a region.

use std::ffi::c_void;

/// A `memmove` that is opaque to the compiler. Peers and other threads may use a region's bytes at any time, so a copy
/// that the compiler can see would be a data race. In an opaque call, each byte is just the old value or the new.
///
/// # Safety
/// Both ranges are valid host memory.
#[inline]
pub(crate) unsafe fn copy_shared(to: *mut u8, from: *const u8, bytes: usize) {
    static MOVE: unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void = libc::memmove;
    // SAFETY: the static is initialised, and both ranges are valid host memory of `bytes`.
    unsafe { (&raw const MOVE).read_volatile()(to.cast(), from.cast(), bytes) };
}

/// Orders this thread's streaming stores before its later stores, which a release does not.
pub(crate) fn fence_streaming_stores() {
    // SAFETY: only a fence.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_sfence();
    }
}
