//! The functions that `peal.h` gives to CUDA C++. The header generator inlines their PTX.
#![allow(clippy::missing_safety_doc, reason = "these comments become the C header, which states the contract once")]

mod table;

use core::ffi::c_void;

use crate::{LocalHandle, RemoteHandle, Status};

/// A `SignalOp` that has yet to be checked. The header shows it as `peal_signal_op_t`.
type SignalOpCode = u32;
/// A `Compare` that has yet to be checked. The header shows it as `peal_cmp_t`.
type CompareCode = u32;

/// Stores a successful result in `out`, unless that is null, and returns the status.
///
/// # Safety
/// `out` is null, or valid for a write.
#[inline(always)]
unsafe fn answer(result: Result<u64, Status>, out: *mut u64) -> Status {
    if let Ok(value) = result
        && !out.is_null()
    {
        // SAFETY: `out` is not null, so it is valid. The header generator turns this marked store into an `asm`
        // operand, which keeps the caller's variable in a register.
        unsafe { core::arch::asm!("/* peal.out */ st.u64 [{}], {};", in(reg64) out, in(reg64) value) };
    }
    Status::of(result)
}

/// Reads one of this rank's signals into `value`; the data that came before it is then readable. Polling with it makes
/// progress, since it applies received data that no other thread is applying, but `peal_wait_signal` is faster.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_signal_read(signal: LocalHandle, offset: u64, value: *mut u64) -> Status {
    if value.is_null() {
        return Status::InvalidArgument;
    }
    // SAFETY: the caller keeps the crate's contract.
    unsafe { answer(crate::signal_read(signal, offset), value) }
}

/// Sets one of this rank's signals to 0. No peer may be updating it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_signal_reset(signal: LocalHandle, offset: u64) -> Status {
    // SAFETY: the caller keeps the crate's contract.
    Status::of(unsafe { crate::signal_reset(signal, offset) })
}

/// Gives a pointer to `bytes` of a peer's region, or `PEAL_NOT_MAPPED`. Stores through it count as puts on every
/// channel. It is valid until the import is released.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_peer_pointer(
    remote: RemoteHandle,
    offset: u64,
    bytes: u64,
    pointer: *mut *mut c_void,
) -> Status {
    if pointer.is_null() {
        return Status::InvalidArgument;
    }
    // SAFETY: the caller keeps the crate's contract.
    unsafe { answer(crate::peer_pointer(remote, offset, bytes).map(|mapped| mapped as u64), pointer.cast()) }
}
