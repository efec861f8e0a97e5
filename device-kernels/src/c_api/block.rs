//! The operations as called by a block.

use super::{CompareCode, SignalOpCode, answer};
use crate::{Block, Compare, GroupHandle, LocalHandle, PeerHandle, RemoteHandle, SignalOp, Status};

/// `peal_put`, once for the block. Every live thread of the block calls with equal arguments, is
/// synchronised on entry and exit, and gets the same result.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_put_block(
    dst: RemoteHandle,
    dst_offset: u64,
    src: LocalHandle,
    src_offset: u64,
    bytes: u64,
    channel: u32,
    flags: u32,
) -> Status {
    // SAFETY: the caller keeps the crate's contract.
    unsafe { Status::of(crate::put(Block::live(), dst, dst_offset, src, src_offset, bytes, channel, flags)) }
}

/// `peal_get`, once for the block. Every live thread of the block calls with equal arguments, is
/// synchronised on entry and exit, and gets the same result.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_get_block(
    dst: LocalHandle,
    dst_offset: u64,
    src: RemoteHandle,
    src_offset: u64,
    bytes: u64,
    channel: u32,
    flags: u32,
) -> Status {
    // SAFETY: the caller keeps the crate's contract.
    unsafe { Status::of(crate::get(Block::live(), dst, dst_offset, src, src_offset, bytes, channel, flags)) }
}

/// `peal_put_signal`, once for the block. Every live thread of the block calls with equal arguments, is
/// synchronised on entry and exit, and gets the same result.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_put_signal_block(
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
                    Block::live(),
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

/// `peal_put_value`, once for the block. Every live thread of the block calls with equal arguments, is
/// synchronised on entry and exit, and gets the same result.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_put_value_block(
    dst: RemoteHandle,
    dst_offset: u64,
    value: u64,
    bytes: u32,
    channel: u32,
    flags: u32,
) -> Status {
    // SAFETY: the caller keeps the crate's contract.
    unsafe { Status::of(crate::put_value(Block::live(), dst, dst_offset, value, bytes, channel, flags)) }
}

/// `peal_signal_add`, once for the block. Every live thread of the block calls with equal arguments, is
/// synchronised on entry and exit, and gets the same result.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_signal_add_block(
    dst: RemoteHandle,
    offset: u64,
    value: u64,
    channel: u32,
    flags: u32,
) -> Status {
    // SAFETY: the caller keeps the crate's contract.
    unsafe { Status::of(crate::signal_add(Block::live(), dst, offset, value, channel, flags)) }
}

/// `peal_signal_set`, once for the block. Every live thread of the block calls with equal arguments, is
/// synchronised on entry and exit, and gets the same result.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_signal_set_block(
    dst: RemoteHandle,
    offset: u64,
    value: u64,
    channel: u32,
    flags: u32,
) -> Status {
    // SAFETY: the caller keeps the crate's contract.
    unsafe { Status::of(crate::signal_set(Block::live(), dst, offset, value, channel, flags)) }
}

/// `peal_fetch_add`, once for the block. Every live thread of the block calls with equal arguments, is
/// synchronised on entry and exit, and gets the same result.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_fetch_add_block(
    dst: RemoteHandle,
    offset: u64,
    value: u64,
    channel: u32,
    old: *mut u64,
) -> Status {
    // SAFETY: the caller keeps the crate's contract.
    unsafe { answer(crate::fetch_add(Block::live(), dst, offset, value, channel), old) }
}

/// `peal_compare_swap`, once for the block. Every live thread of the block calls with equal arguments, is
/// synchronised on entry and exit, and gets the same result.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_compare_swap_block(
    dst: RemoteHandle,
    offset: u64,
    expected: u64,
    value: u64,
    channel: u32,
    old: *mut u64,
) -> Status {
    // SAFETY: the caller keeps the crate's contract.
    unsafe { answer(crate::compare_swap(Block::live(), dst, offset, expected, value, channel), old) }
}

/// `peal_flush`, once for the block. Every live thread of the block calls with equal arguments, is
/// synchronised on entry and exit, and gets the same result.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_flush_block(peer: PeerHandle, channel: u32, timeout_ns: u64) -> Status {
    // SAFETY: the caller keeps the crate's contract.
    unsafe { Status::of(crate::flush(Block::live(), peer, channel, timeout_ns)) }
}

/// `peal_wait_signal`, once for the block. Every live thread of the block calls with equal arguments, is
/// synchronised on entry and exit, and gets the same result.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_wait_signal_block(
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
                |compare| crate::wait_signal(Block::live(), signal, offset, compare, value, timeout_ns),
            ),
            seen,
        )
    }
}

/// `peal_barrier`, once for the block. Every live thread of the block calls with equal arguments, is
/// synchronised on entry and exit, and gets the same result.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_barrier_block(group: GroupHandle, timeout_ns: u64) -> Status {
    // SAFETY: the caller keeps the crate's contract.
    unsafe { Status::of(crate::barrier(Block::live(), group, timeout_ns)) }
}
