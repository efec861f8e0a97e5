//! The operations that a thread, a warp or a block can call. Each row of the table defines all three C functions.
//!
//! cbindgen does not expand macros, so the header generator gives it this module as rustc expands it.

use super::{CompareCode, SignalOpCode, answer};
use crate::{
    Block, Compare, GroupHandle, ListElement, LocalHandle, PeerHandle, RemoteHandle, Signal, SignalOp, Status, Strides,
    Thread, Warp,
};

/// A row has the thread function's comment, the three names, the arguments, and a body in which `team()` gives the
/// calling threads.
macro_rules! operations {
    ($($(#[$doc:meta])+ fn $thread:ident, $warp:ident, $block:ident $arguments:tt |$team:ident| $body:block)+) => {$(
        operations!(@function $(#[$doc])+ $thread $arguments, $team = one_thread, $body);
        operations!(@collective "warp", $thread, $warp $arguments, $team = Warp::live, $body);
        operations!(@collective "block", $thread, $block $arguments, $team = Block::live, $body);
    )+};
    (@collective $level:literal, $thread:ident, $($function:tt)+) => {
        operations!(@function
            #[doc = concat!(" `", stringify!($thread), "`, as one operation of the whole ", $level, ".")]
            #[doc = concat!(" Every live thread of the ", $level, " calls with equal arguments, is synchronised on")]
            #[doc = " entry and exit, and gets the same result."]
            $($function)+
        );
    };
    (@function $(#[$doc:meta])+ $name:ident($($argument:ident: $type:ty,)+), $team:ident = $new:path, $body:block) => {
        $(#[$doc])+
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($argument: $type),+) -> Status {
            let $team = $new;
            // SAFETY: `peal.h` requires the crate's contract of the caller, and that the whole warp or block calls.
            unsafe { $body }
        }
    };
}

#[inline(always)]
fn one_thread() -> Thread {
    Thread
}

operations! {
    /// Writes `bytes` from a local region to a peer's. The source may be reused after a flush. If the two ranges are of
    /// the same memory, they must be equal or apart.
    fn peal_put, peal_put_warp, peal_put_block(
        dst: RemoteHandle, dst_offset: u64, src: LocalHandle, src_offset: u64, bytes: u64, channel: u32, flags: u32,
    ) |team| {
        Status::of(crate::put(team(), dst, dst_offset, src, src_offset, bytes, channel, flags))
    }

    /// Reads `bytes` from a peer's region into a local one. They are there after a flush. To read what an earlier put
    /// or signal wrote, flush between them.
    fn peal_get, peal_get_warp, peal_get_block(
        dst: LocalHandle, dst_offset: u64, src: RemoteHandle, src_offset: u64, bytes: u64, channel: u32, flags: u32,
    ) |team| {
        Status::of(crate::get(team(), dst, dst_offset, src, src_offset, bytes, channel, flags))
    }

    /// A put, then one update of a signal of the same peer, which is seen only after the last byte.
    fn peal_put_signal, peal_put_signal_warp, peal_put_signal_block(
        dst: RemoteHandle, dst_offset: u64, src: LocalHandle, src_offset: u64, bytes: u64, signal: RemoteHandle,
        signal_offset: u64, op: SignalOpCode, value: u64, channel: u32, flags: u32,
    ) |team| {
        Status::of(SignalOp::from_code(op).and_then(
            #[inline(always)]
            |op| {
                crate::put_signal(
                    team(), dst, dst_offset, src, src_offset, bytes, signal, signal_offset, op, value, channel, flags,
                )
            },
        ))
    }

    /// Writes the low `bytes` of `value`, from 1 to 8, to a peer's region. An aligned four or eight are never torn.
    fn peal_put_value, peal_put_value_warp, peal_put_value_block(
        dst: RemoteHandle, dst_offset: u64, value: u64, bytes: u32, channel: u32, flags: u32,
    ) |team| {
        Status::of(crate::put_value(team(), dst, dst_offset, value, bytes, channel, flags))
    }

    /// Adds `value` to a peer's signal, after every put and get before it on the channel.
    fn peal_signal_add, peal_signal_add_warp, peal_signal_add_block(
        dst: RemoteHandle, offset: u64, value: u64, channel: u32, flags: u32,
    ) |team| {
        Status::of(crate::signal_add(team(), dst, offset, value, channel, flags))
    }

    /// Stores `value` in a peer's signal, after every put and get before it on the channel.
    fn peal_signal_set, peal_signal_set_warp, peal_signal_set_block(
        dst: RemoteHandle, offset: u64, value: u64, channel: u32, flags: u32,
    ) |team| {
        Status::of(crate::signal_set(team(), dst, offset, value, channel, flags))
    }

    /// Adds `value` to a peer's word, and waits for what it held. `old` may be null.
    fn peal_fetch_add, peal_fetch_add_warp, peal_fetch_add_block(
        dst: RemoteHandle, offset: u64, value: u64, channel: u32, old: *mut u64,
    ) |team| {
        answer(crate::fetch_add(team(), dst, offset, value, channel), old)
    }

    /// Stores `value` in a peer's word if it holds `expected`, and waits for what it held. `old` may be null.
    fn peal_compare_swap, peal_compare_swap_warp, peal_compare_swap_block(
        dst: RemoteHandle, offset: u64, expected: u64, value: u64, channel: u32, old: *mut u64,
    ) |team| {
        answer(crate::compare_swap(team(), dst, offset, expected, value, channel), old)
    }

    /// Waits until everything posted before it on the channel, or on `PEAL_ALL_CHANNELS`, is visible at the peer, its
    /// sources may be reused and its gets are readable; or returns the first failure. Timing out harms nothing. If the
    /// peer is lost, the one flush of operations that had all arrived before then still succeeds.
    fn peal_flush, peal_flush_warp, peal_flush_block(
        peer: PeerHandle, channel: u32, timeout_ns: u64,
    ) |team| {
        Status::of(crate::flush(team(), peer, channel, timeout_ns))
    }

    /// Waits until one of this rank's signals compares as asked; the data that came before it is then readable. `seen`,
    /// which may be null, takes its value on success. Timing out harms nothing. The comparison is unsigned, and does
    /// not wrap. Never read what a peer writes through `const __restrict__` or `__ldg`: the compiler takes that memory
    /// for constant, and drops the load after a second wait.
    fn peal_wait_signal, peal_wait_signal_warp, peal_wait_signal_block(
        signal: LocalHandle, offset: u64, compare: CompareCode, value: u64, timeout_ns: u64, seen: *mut u64,
    ) |team| {
        answer(
            Compare::from_code(compare).and_then(
                #[inline(always)]
                |compare| crate::wait_signal(team(), signal, offset, compare, value, timeout_ns),
            ),
            seen,
        )
    }

    /// Flushes every channel to every rank of the group, and waits until all have done the same. A rank has one caller
    /// at a time, and another gets `PEAL_BUSY`. After a timeout, call it again to go on with the same barrier. The
    /// others may have passed it by then, so they may not see what was posted in between.
    fn peal_barrier, peal_barrier_warp, peal_barrier_block(
        group: GroupHandle, timeout_ns: u64,
    ) |team| {
        Status::of(crate::barrier(team(), group, timeout_ns))
    }

    /// Makes `count` puts to one peer, in no order. Every element is checked before any is sent, so an invalid list
    /// sends nothing. The list may be reused on return, and its sources after a flush.
    fn peal_put_list, peal_put_list_warp, peal_put_list_block(
        elements: *const ListElement, count: u32, channel: u32, flags: u32,
    ) |team| {
        Status::of(crate::put_list(team(), elements, count, None, channel, flags))
    }

    /// `peal_put_list`, then one update of a signal of the same peer, which is seen only after the last byte.
    fn peal_put_list_signal, peal_put_list_signal_warp, peal_put_list_signal_block(
        elements: *const ListElement, count: u32, signal: RemoteHandle, signal_offset: u64, op: SignalOpCode,
        value: u64, channel: u32, flags: u32,
    ) |team| {
        let Ok(op) = SignalOp::from_code(op) else { return Status::InvalidArgument };
        let signal = Some(Signal { remote: signal, offset: signal_offset, op, value });
        Status::of(crate::put_list(team(), elements, count, signal, channel, flags))
    }

    /// Puts `count` elements of `bytes` each, whose starts are a stride apart. Strides are in bytes, and the peer's is
    /// no less than `bytes`. The source may be reused after a flush.
    fn peal_put_strided, peal_put_strided_warp, peal_put_strided_block(
        dst: RemoteHandle, dst_offset: u64, dst_stride: u64, src: LocalHandle, src_offset: u64, src_stride: u64,
        bytes: u64, count: u32, channel: u32, flags: u32,
    ) |team| {
        let strides = Strides { dst_stride, src_stride, bytes, count };
        Status::of(crate::put_strided(team(), dst, dst_offset, src, src_offset, strides, None, channel, flags))
    }

    /// `peal_put_strided`, then one update of a signal of the same peer, which is seen only after the last byte.
    fn peal_put_strided_signal, peal_put_strided_signal_warp, peal_put_strided_signal_block(
        dst: RemoteHandle, dst_offset: u64, dst_stride: u64, src: LocalHandle, src_offset: u64, src_stride: u64,
        bytes: u64, count: u32, signal: RemoteHandle, signal_offset: u64, op: SignalOpCode, value: u64, channel: u32,
        flags: u32,
    ) |team| {
        let strides = Strides { dst_stride, src_stride, bytes, count };
        let Ok(op) = SignalOp::from_code(op) else { return Status::InvalidArgument };
        let signal = Some(Signal { remote: signal, offset: signal_offset, op, value });
        Status::of(crate::put_strided(team(), dst, dst_offset, src, src_offset, strides, signal, channel, flags))
    }
}
