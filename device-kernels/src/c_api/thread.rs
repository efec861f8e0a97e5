//! The operations as called by one thread. Lanes of a warp may call with any mix of arguments.

use super::{CompareCode, SignalOpCode, answer};
use crate::{Compare, GroupHandle, LocalHandle, PeerHandle, RemoteHandle, SignalOp, Status, Thread};

/// Writes `bytes` from a local region to a peer's. The source may be reused after a flush. If the two ranges are of
/// the same memory, they must be equal or apart.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_put(
    dst: RemoteHandle,
    dst_offset: u64,
    src: LocalHandle,
    src_offset: u64,
    bytes: u64,
    channel: u32,
    flags: u32,
) -> Status {
    // SAFETY: the caller keeps the crate's contract.
    unsafe { Status::of(crate::put(Thread, dst, dst_offset, src, src_offset, bytes, channel, flags)) }
}

/// Reads `bytes` from a peer's region into a local one. They are there after a flush. To read what an
/// earlier put or signal wrote, flush between them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_get(
    dst: LocalHandle,
    dst_offset: u64,
    src: RemoteHandle,
    src_offset: u64,
    bytes: u64,
    channel: u32,
    flags: u32,
) -> Status {
    // SAFETY: the caller keeps the crate's contract.
    unsafe { Status::of(crate::get(Thread, dst, dst_offset, src, src_offset, bytes, channel, flags)) }
}

/// A put, then one update of a signal of the same peer, which is seen only after the last byte.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_put_signal(
    dst: RemoteHandle,
    dst_offset: u64,
    src: LocalHandle,
    src_offset: u64,
    bytes: u64,
    signal: RemoteHandle,
    signal_offset: u64,
    op: SignalOpCode,
    value: u64,
    channel: u32,
    flags: u32,
) -> Status {
    // SAFETY: the caller keeps the crate's contract.
    unsafe {
        Status::of(SignalOp::from_code(op).and_then(
            #[inline(always)]
            |op| {
                crate::put_signal(
                    Thread,
                    dst,
                    dst_offset,
                    src,
                    src_offset,
                    bytes,
                    signal,
                    signal_offset,
                    op,
                    value,
                    channel,
                    flags,
                )
            },
        ))
    }
}

/// Writes the low `bytes` of `value`, from 1 to 8, to a peer's region. An aligned four or eight are never torn.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_put_value(
    dst: RemoteHandle,
    dst_offset: u64,
    value: u64,
    bytes: u32,
    channel: u32,
    flags: u32,
) -> Status {
    // SAFETY: the caller keeps the crate's contract.
    unsafe { Status::of(crate::put_value(Thread, dst, dst_offset, value, bytes, channel, flags)) }
}

/// Adds `value` to a peer's signal, after every put and get before it on the channel.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_signal_add(
    dst: RemoteHandle,
    offset: u64,
    value: u64,
    channel: u32,
    flags: u32,
) -> Status {
    // SAFETY: the caller keeps the crate's contract.
    unsafe { Status::of(crate::signal_add(Thread, dst, offset, value, channel, flags)) }
}

/// Stores `value` in a peer's signal, after every put and get before it on the channel.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_signal_set(
    dst: RemoteHandle,
    offset: u64,
    value: u64,
    channel: u32,
    flags: u32,
) -> Status {
    // SAFETY: the caller keeps the crate's contract.
    unsafe { Status::of(crate::signal_set(Thread, dst, offset, value, channel, flags)) }
}

/// Adds `value` to a peer's word, and waits for what it held. `old` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_fetch_add(
    dst: RemoteHandle,
    offset: u64,
    value: u64,
    channel: u32,
    old: *mut u64,
) -> Status {
    // SAFETY: the caller keeps the crate's contract.
    unsafe { answer(crate::fetch_add(Thread, dst, offset, value, channel), old) }
}

/// Stores `value` in a peer's word if it holds `expected`, and waits for what it held. `old` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_compare_swap(
    dst: RemoteHandle,
    offset: u64,
    expected: u64,
    value: u64,
    channel: u32,
    old: *mut u64,
) -> Status {
    // SAFETY: the caller keeps the crate's contract.
    unsafe { answer(crate::compare_swap(Thread, dst, offset, expected, value, channel), old) }
}

/// Waits until everything posted before it on the channel, or on `PEAL_ALL_CHANNELS`, is visible at the peer, its
/// sources may be reused and its gets are readable; or returns the first failure. Timing out harms nothing. If the peer
/// is lost, the one flush of operations that had all arrived before then still succeeds.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_flush(peer: PeerHandle, channel: u32, timeout_ns: u64) -> Status {
    // SAFETY: the caller keeps the crate's contract.
    unsafe { Status::of(crate::flush(Thread, peer, channel, timeout_ns)) }
}

/// Waits until one of this rank's signals compares as asked; the data that came before it is then readable. `seen`,
/// which may be null, takes its value on success. Timing out harms nothing. The comparison is unsigned, and does not
/// wrap. Never read what a peer writes through `const __restrict__` or `__ldg`: the compiler takes that memory for
/// constant, and drops the load after a second wait.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_wait_signal(
    signal: LocalHandle,
    offset: u64,
    compare: CompareCode,
    value: u64,
    timeout_ns: u64,
    seen: *mut u64,
) -> Status {
    // SAFETY: the caller keeps the crate's contract.
    unsafe {
        answer(
            Compare::from_code(compare).and_then(
                #[inline(always)]
                |compare| crate::wait_signal(Thread, signal, offset, compare, value, timeout_ns),
            ),
            seen,
        )
    }
}

/// Flushes every channel to every rank of the group, and waits until all have done the same. A rank has one caller at a
/// time, and another gets `PEAL_BUSY`. After a timeout, call it again to go on with the same barrier. The others may have
/// passed it by then, so they may not see what was posted in between.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_barrier(group: GroupHandle, timeout_ns: u64) -> Status {
    // SAFETY: the caller keeps the crate's contract.
    unsafe { Status::of(crate::barrier(Thread, group, timeout_ns)) }
}
