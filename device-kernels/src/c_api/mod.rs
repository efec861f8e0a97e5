//! The functions that `peal.h` gives to CUDA C++. The header generator inlines their PTX.
//!
//! C++ does not see the part of a name from `__` on, so such functions are overloads.
#![allow(non_snake_case, reason = "a double underscore marks an overload")]
#![allow(clippy::missing_safety_doc, reason = "these comments become the C header, which states the contract once")]

use core::ffi::c_void;

use crate::{
    Block, LocalHandle, LocalView, PathSet, PeerHandle, RemoteHandle, RemoteView, Status, Team, Thread, WindowHandle,
};

/// Ends the function as the C function of this name does, at the same level, or with success if it is already done.
/// That takes the arguments of the same names: each view's handle, and 0 for those that this function lacks. The header
/// generator makes the call in C++, so that the header has one copy of its body. With a branch of its own here, ptxas
/// would test the condition twice.
macro_rules! continue_as {
    ($name:ident) => {
        continue_as!($name, unless false)
    };
    ($name:ident, unless $is_done:expr) => {{
        let is_done = u32::from($is_done);
        core::arch::asm!(concat!("/* peal.continue_as ", stringify!($name), " unless {} */"), in(reg32) is_done);
        Status::Ok
    }};
}

mod table;

/// The header has a build of these functions for each path set.
const PATHS: PathSet = if cfg!(feature = "c-api-mapped") {
    PathSet::Mapped
} else if cfg!(feature = "c-api-nic") {
    PathSet::MappedAndNic
} else {
    PathSet::All
};

/// The calling block or warpgroup. One body serves both: the header generator puts a constant in place of the marked 0.
///
/// # Safety
/// As for `block` or [`Block::warpgroup`].
#[inline(always)]
unsafe fn block_or_warpgroup(block: unsafe fn() -> Block) -> Block {
    let is_warpgroup: u32;
    // SAFETY: the statement touches a register only, and the caller upholds this function's contract.
    unsafe {
        core::arch::asm!("/* peal.is_warpgroup */ mov.u32 {}, 0;", out(reg32) is_warpgroup, options(pure, nomem));
        if is_warpgroup == 0 { block() } else { Block::warpgroup() }
    }
}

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

/// Ends a single thread's wait with a fence that it does not need, at which ptxas waits for all of the wait's loads. A
/// view's wait rejoins its caller here, and ptxas would otherwise make the code that follows wait for its own next load
/// too early, as if that were one of these.
#[inline(always)]
fn drain_loads<T: Team>(_: impl Fn() -> T) {
    if T::ALONE {
        crate::sys::acquire_polled();
    }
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

/// Checks an import once, so that puts through the view check only their ranges. If the import is not valid, each use
/// of the view says why. A put through a view may write its bytes before it reports a failed channel.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_view(remote: RemoteHandle) -> RemoteView {
    // SAFETY: the caller keeps the crate's contract.
    unsafe { remote.view() }
}

/// Checks one of this rank's regions once. If it is not valid, each use of the view says why.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_view__local(local: LocalHandle) -> LocalView {
    // SAFETY: the caller keeps the crate's contract.
    unsafe { local.view() }
}

/// Says where to write the bytes of a put: in the peer's memory if that is mapped, and otherwise in `src`. Write them
/// there, and then make that put, or a put with signal, with the flag `PEAL_IN_PLACE`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_put_pointer(
    dst: RemoteView,
    dst_offset: u64,
    src: LocalView,
    src_offset: u64,
    bytes: u64,
    pointer: *mut *mut c_void,
) -> Status {
    if pointer.is_null() {
        return Status::InvalidArgument;
    }
    // SAFETY: the caller keeps the crate's contract.
    unsafe { answer(dst.put_pointer(dst_offset, src, src_offset, bytes).map(|to| to as u64), pointer.cast()) }
}

/// Writes a packet: `value` and `flag` together, in 16 bytes at an address that is a multiple of 16. `flag` must differ
/// from the last one there, and so at first from 0. Like any put, it is unordered against other puts.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_put_packet(
    dst: RemoteView,
    offset: u64,
    value: u64,
    flag: u32,
    channel: u32,
    flags: u32,
) -> Status {
    // SAFETY: the caller keeps the crate's contract.
    Status::of(unsafe { dst.put_packet(Thread.with_paths(PATHS), offset, value, flag, channel, flags) })
}

/// Waits for the packet with this `flag`. `value`, which may be null, takes its value. It makes no other data readable.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_wait_packet(
    packets: LocalView,
    offset: u64,
    flag: u32,
    timeout_ns: u64,
    value: *mut u64,
) -> Status {
    // SAFETY: the caller keeps the crate's contract.
    unsafe { answer(packets.wait_packet(Thread.with_paths(PATHS), offset, flag, timeout_ns), value) }
}

/// This rank's number in the window's group.
#[unsafe(no_mangle)]
pub extern "C" fn peal_window_rank(window: WindowHandle) -> u32 {
    window.rank()
}

/// How many ranks the window has.
#[unsafe(no_mangle)]
pub extern "C" fn peal_window_size(window: WindowHandle) -> u32 {
    window.size()
}

/// This rank's part of the window.
#[unsafe(no_mangle)]
pub extern "C" fn peal_window_local(window: WindowHandle) -> LocalHandle {
    window.local()
}

/// The first byte of this rank's part of the window.
#[unsafe(no_mangle)]
pub extern "C" fn peal_window_pointer(window: WindowHandle) -> *mut c_void {
    window.pointer().cast()
}

/// A rank's part of the window, this rank's too. Past the last rank, its uses give `PEAL_INVALID_ARGUMENT`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_window_at(window: WindowHandle, rank: u32) -> RemoteHandle {
    // SAFETY: the caller keeps the crate's contract.
    unsafe { window.at(rank) }
}

/// The connection to a rank of the window, for a flush or a wait.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_window_peer(window: WindowHandle, rank: u32) -> PeerHandle {
    // SAFETY: the caller keeps the crate's contract.
    unsafe { window.peer(rank) }
}
