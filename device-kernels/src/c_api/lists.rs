//! List and strided puts, at each level.

use super::SignalOpCode;
use crate::{Block, ListElement, LocalHandle, RemoteHandle, Signal, SignalOp, Status, Strides, Thread, Warp};
use crate::{put_list, put_strided};

/// Makes `count` puts to one peer, in no order. Every element is checked before any is sent, so an invalid list sends
/// nothing. The list may be reused on return, and its sources after a flush.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_put_list(elements: *const ListElement, count: u32, channel: u32, flags: u32) -> Status {
    // SAFETY: the caller keeps the crate's contract.
    Status::of(unsafe { put_list(Thread, elements, count, None, channel, flags) })
}

/// `peal_put_list`, shared among the warp. Every live thread of the warp calls with equal arguments, is
/// synchronised on entry and exit, and gets the same result.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_put_list_warp(
    elements: *const ListElement,
    count: u32,
    channel: u32,
    flags: u32,
) -> Status {
    // SAFETY: the caller keeps the crate's contract.
    Status::of(unsafe { put_list(Warp::live(), elements, count, None, channel, flags) })
}

/// `peal_put_list`, shared among the block. Every live thread of the block calls with equal arguments, is
/// synchronised on entry and exit, and gets the same result.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_put_list_block(
    elements: *const ListElement,
    count: u32,
    channel: u32,
    flags: u32,
) -> Status {
    // SAFETY: the caller keeps the crate's contract.
    Status::of(unsafe { put_list(Block::live(), elements, count, None, channel, flags) })
}

/// `peal_put_list`, then one update of a signal of the same peer, which is seen only after the last byte.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_put_list_signal(
    elements: *const ListElement,
    count: u32,
    signal: RemoteHandle,
    signal_offset: u64,
    op: SignalOpCode,
    value: u64,
    channel: u32,
    flags: u32,
) -> Status {
    let Ok(op) = SignalOp::from_code(op) else { return Status::InvalidArgument };
    let signal = Some(Signal { remote: signal, offset: signal_offset, op, value });
    // SAFETY: the caller keeps the crate's contract.
    Status::of(unsafe { put_list(Thread, elements, count, signal, channel, flags) })
}

/// `peal_put_list_signal`, shared among the warp. Every live thread of the warp calls with equal arguments, is
/// synchronised on entry and exit, and gets the same result.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_put_list_signal_warp(
    elements: *const ListElement,
    count: u32,
    signal: RemoteHandle,
    signal_offset: u64,
    op: SignalOpCode,
    value: u64,
    channel: u32,
    flags: u32,
) -> Status {
    let Ok(op) = SignalOp::from_code(op) else { return Status::InvalidArgument };
    let signal = Some(Signal { remote: signal, offset: signal_offset, op, value });
    // SAFETY: the caller keeps the crate's contract.
    Status::of(unsafe { put_list(Warp::live(), elements, count, signal, channel, flags) })
}

/// `peal_put_list_signal`, shared among the block. Every live thread of the block calls with equal arguments, is
/// synchronised on entry and exit, and gets the same result.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_put_list_signal_block(
    elements: *const ListElement,
    count: u32,
    signal: RemoteHandle,
    signal_offset: u64,
    op: SignalOpCode,
    value: u64,
    channel: u32,
    flags: u32,
) -> Status {
    let Ok(op) = SignalOp::from_code(op) else { return Status::InvalidArgument };
    let signal = Some(Signal { remote: signal, offset: signal_offset, op, value });
    // SAFETY: the caller keeps the crate's contract.
    Status::of(unsafe { put_list(Block::live(), elements, count, signal, channel, flags) })
}

/// Puts `count` elements of `bytes` each, whose starts are a stride apart. Strides are in bytes, and the peer's is no
/// less than `bytes`. The source may be reused after a flush.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_put_strided(
    dst: RemoteHandle,
    dst_offset: u64,
    dst_stride: u64,
    src: LocalHandle,
    src_offset: u64,
    src_stride: u64,
    bytes: u64,
    count: u32,
    channel: u32,
    flags: u32,
) -> Status {
    let strides = Strides { dst_stride, src_stride, bytes, count };
    // SAFETY: the caller keeps the crate's contract.
    Status::of(unsafe { put_strided(Thread, dst, dst_offset, src, src_offset, strides, None, channel, flags) })
}

/// `peal_put_strided`, shared among the warp. Every live thread of the warp calls with equal arguments, is
/// synchronised on entry and exit, and gets the same result.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_put_strided_warp(
    dst: RemoteHandle,
    dst_offset: u64,
    dst_stride: u64,
    src: LocalHandle,
    src_offset: u64,
    src_stride: u64,
    bytes: u64,
    count: u32,
    channel: u32,
    flags: u32,
) -> Status {
    let strides = Strides { dst_stride, src_stride, bytes, count };
    // SAFETY: the caller keeps the crate's contract.
    Status::of(unsafe { put_strided(Warp::live(), dst, dst_offset, src, src_offset, strides, None, channel, flags) })
}

/// `peal_put_strided`, shared among the block. Every live thread of the block calls with equal arguments, is
/// synchronised on entry and exit, and gets the same result.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_put_strided_block(
    dst: RemoteHandle,
    dst_offset: u64,
    dst_stride: u64,
    src: LocalHandle,
    src_offset: u64,
    src_stride: u64,
    bytes: u64,
    count: u32,
    channel: u32,
    flags: u32,
) -> Status {
    let strides = Strides { dst_stride, src_stride, bytes, count };
    // SAFETY: the caller keeps the crate's contract.
    Status::of(unsafe { put_strided(Block::live(), dst, dst_offset, src, src_offset, strides, None, channel, flags) })
}

/// `peal_put_strided`, then one update of a signal of the same peer, which is seen only after the last byte.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_put_strided_signal(
    dst: RemoteHandle,
    dst_offset: u64,
    dst_stride: u64,
    src: LocalHandle,
    src_offset: u64,
    src_stride: u64,
    bytes: u64,
    count: u32,
    signal: RemoteHandle,
    signal_offset: u64,
    op: SignalOpCode,
    value: u64,
    channel: u32,
    flags: u32,
) -> Status {
    let strides = Strides { dst_stride, src_stride, bytes, count };
    let Ok(op) = SignalOp::from_code(op) else { return Status::InvalidArgument };
    let signal = Some(Signal { remote: signal, offset: signal_offset, op, value });
    // SAFETY: the caller keeps the crate's contract.
    Status::of(unsafe { put_strided(Thread, dst, dst_offset, src, src_offset, strides, signal, channel, flags) })
}

/// `peal_put_strided_signal`, shared among the warp. Every live thread of the warp calls with equal arguments, is
/// synchronised on entry and exit, and gets the same result.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_put_strided_signal_warp(
    dst: RemoteHandle,
    dst_offset: u64,
    dst_stride: u64,
    src: LocalHandle,
    src_offset: u64,
    src_stride: u64,
    bytes: u64,
    count: u32,
    signal: RemoteHandle,
    signal_offset: u64,
    op: SignalOpCode,
    value: u64,
    channel: u32,
    flags: u32,
) -> Status {
    let strides = Strides { dst_stride, src_stride, bytes, count };
    let Ok(op) = SignalOp::from_code(op) else { return Status::InvalidArgument };
    let signal = Some(Signal { remote: signal, offset: signal_offset, op, value });
    // SAFETY: the caller keeps the crate's contract.
    Status::of(unsafe { put_strided(Warp::live(), dst, dst_offset, src, src_offset, strides, signal, channel, flags) })
}

/// `peal_put_strided_signal`, shared among the block. Every live thread of the block calls with equal arguments, is
/// synchronised on entry and exit, and gets the same result.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_put_strided_signal_block(
    dst: RemoteHandle,
    dst_offset: u64,
    dst_stride: u64,
    src: LocalHandle,
    src_offset: u64,
    src_stride: u64,
    bytes: u64,
    count: u32,
    signal: RemoteHandle,
    signal_offset: u64,
    op: SignalOpCode,
    value: u64,
    channel: u32,
    flags: u32,
) -> Status {
    let strides = Strides { dst_stride, src_stride, bytes, count };
    let Ok(op) = SignalOp::from_code(op) else { return Status::InvalidArgument };
    let signal = Some(Signal { remote: signal, offset: signal_offset, op, value });
    // SAFETY: the caller keeps the crate's contract.
    Status::of(unsafe { put_strided(Block::live(), dst, dst_offset, src, src_offset, strides, signal, channel, flags) })
}
