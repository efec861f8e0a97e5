//! Copying to and from a region.

use std::ffi::c_void;

/// Peers and other threads may use a region's bytes at any time, which would make a copy that the compiler knows of a
/// data race. A call that it cannot see into is only machine code, for which each byte is the old value or the new.
///
/// # Safety
/// Both ranges are valid host memory.
#[inline]
pub(crate) unsafe fn copy_shared(to: *mut u8, from: *const u8, bytes: usize) {
    static MOVE: unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void = libc::memmove;
    // SAFETY: the static is initialised, and the ranges are the caller's promise.
    unsafe { (&raw const MOVE).read_volatile()(to.cast(), from.cast(), bytes) };
}
