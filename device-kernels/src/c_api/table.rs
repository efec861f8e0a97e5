//! The operations that a thread, a warp or a block can call. Each row of the table defines all three C functions,
//! and the header generator makes the warpgroup's from the block's.
//!
//! cbindgen does not expand macros, so the header generator gives it this module as rustc expands it.
#![allow(unused_variables, reason = "some arguments are only for the function that one continues as")]

use core::ffi::c_void;

use super::{CompareCode, PATHS, SignalOpCode, answer, block_or_warpgroup, drain_loads};
use crate::{
    Block, Compare, GetElement, GroupHandle, ListElement, LocalHandle, LocalView, PeerHandle, RemoteHandle, RemoteView,
    Signal, SignalOp, Status, Strides, Team, Thread, Warp, WindowHandle,
};

/// A row has the thread function's comment, the three names, the arguments, and a body in which `team()` gives the
/// calling threads. With `as launched`, a block is not counted first: if threads have exited, the body continues as
/// another function.
macro_rules! operations {
    ($(
        $(#[$doc:meta])+ fn $thread:ident, $warp:ident, $block:ident $arguments:tt
        |$team:ident $(as $new_block:ident)?| $body:block
    )+) => {$(
        operations!(@function $(#[$doc])+ $thread $arguments, $team = Thread, $body);
        operations!(@function $warp $arguments, $team = Warp::live(), $body);
        operations!(@function $block $arguments, $team = operations!(@block $($new_block)? for_one_call), $body);
    )+};
    (@block $new:ident $($default:ident)?) => { block_or_warpgroup(Block::$new) };
    (@function $(#[$doc:meta])* $name:ident($($argument:ident: $type:ty,)+), $team:ident = $new:expr, $body:block) => {
        $(#[$doc])*
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($argument: $type),+) -> Status {
            // SAFETY: `peal.h` requires the crate's contract of the caller, and that the whole warp or block calls.
            unsafe {
                let $team = || $new.with_paths(PATHS);
                $body
            }
        }
    };
}

operations! {
    /// Writes `bytes` from a local region to a peer's. The source may be reused after a flush. If the two ranges are of
    /// the same memory, they must be equal or apart.
    fn peal_put, peal_put_warp, peal_put_block(
        dst: RemoteHandle, dst_offset: u64, src: LocalHandle, src_offset: u64, bytes: u64, channel: u32, flags: u32,
    ) |team| {
        Status::of(crate::put(team(), dst, dst_offset, src, src_offset, bytes, channel, flags))
    }

    /// The same, through views.
    fn peal_put__view, peal_put_warp__view, peal_put_block__view(
        dst: RemoteView, dst_offset: u64, src: LocalView, src_offset: u64, bytes: u64, channel: u32, flags: u32,
    ) |team as launched| {
        let is_done = dst.try_put(team(), dst_offset, src, src_offset, bytes, channel, flags);
        continue_as!(peal_put, unless is_done)
    }

    /// Puts `bytes` of shared memory, which may be reused on return. If the import is not mapped they pass through
    /// `src`, which may be reused after a flush. From sm_90 on it is a TMA bulk copy, if the addresses and the length
    /// are multiples of 16. That waits for the first thread's own bulk copies too.
    fn peal_put_shared, peal_put_shared_warp, peal_put_shared_block(
        dst: RemoteView, dst_offset: u64, shared: *const c_void, src: LocalView, src_offset: u64, bytes: u32,
        channel: u32, flags: u32,
    ) |team| {
        match dst.try_put_shared(team(), dst_offset, shared.cast(), (src, src_offset), bytes, channel, flags) {
            Some(outcome) => Status::of(outcome),
            None => continue_as!(peal_put),
        }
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

    /// The same, through views.
    fn peal_put_signal__view, peal_put_signal_warp__view, peal_put_signal_block__view(
        dst: RemoteView, dst_offset: u64, src: LocalView, src_offset: u64, bytes: u64, signal: RemoteView,
        signal_offset: u64, op: SignalOpCode, value: u64, channel: u32, flags: u32,
    ) |team as launched| {
        let Ok(op) = SignalOp::from_code(op) else { return Status::InvalidArgument };
        let (signal, update) = ((signal, signal_offset), (op, value));
        let is_done = dst.try_put_signal(team(), dst_offset, src, src_offset, bytes, signal, update, channel, flags);
        continue_as!(peal_put_signal, unless is_done)
    }

    /// Writes the low `bytes` of `value`, from 1 to 8, to a peer's region. An aligned four or eight are never torn.
    fn peal_put_value, peal_put_value_warp, peal_put_value_block(
        dst: RemoteHandle, dst_offset: u64, value: u64, bytes: u32, channel: u32, flags: u32,
    ) |team| {
        Status::of(crate::put_value(team(), dst, dst_offset, value, bytes, channel, flags))
    }

    /// `peal_put_value`, then one update of a signal of the same peer, which is seen only after the value.
    fn peal_put_value_signal, peal_put_value_signal_warp, peal_put_value_signal_block(
        dst: RemoteHandle, dst_offset: u64, value: u64, bytes: u32, signal: RemoteHandle, signal_offset: u64,
        op: SignalOpCode, signal_value: u64, channel: u32, flags: u32,
    ) |team| {
        let Ok(op) = SignalOp::from_code(op) else { return Status::InvalidArgument };
        let signal = Signal { remote: signal, offset: signal_offset, op, value: signal_value };
        Status::of(crate::put_value_signal(team(), dst, dst_offset, value, bytes, signal, channel, flags))
    }

    /// The same, through views.
    fn peal_put_value_signal__view, peal_put_value_signal_warp__view, peal_put_value_signal_block__view(
        dst: RemoteView, dst_offset: u64, value: u64, bytes: u32, signal: RemoteView, signal_offset: u64,
        op: SignalOpCode, signal_value: u64, channel: u32, flags: u32,
    ) |team as launched| {
        let Ok(op) = SignalOp::from_code(op) else { return Status::InvalidArgument };
        let (signal, update) = ((signal, signal_offset), (op, signal_value));
        let is_done = dst.try_put_value_signal(team(), dst_offset, (value, bytes), signal, update, channel, flags);
        continue_as!(peal_put_value_signal, unless is_done)
    }

    /// Adds `value` to a peer's signal, after every put and get before it on the channel.
    fn peal_signal_add, peal_signal_add_warp, peal_signal_add_block(
        dst: RemoteHandle, offset: u64, value: u64, channel: u32, flags: u32,
    ) |team| {
        Status::of(crate::signal_add(team(), dst, offset, value, channel, flags))
    }

    /// The same, through a view.
    fn peal_signal_add__view, peal_signal_add_warp__view, peal_signal_add_block__view(
        dst: RemoteView, offset: u64, value: u64, channel: u32, flags: u32,
    ) |team as launched| {
        let is_done = dst.try_signal(team(), offset, (SignalOp::Add, value), channel, flags);
        continue_as!(peal_signal_add, unless is_done)
    }

    /// Stores `value` in a peer's signal, after every put and get before it on the channel.
    fn peal_signal_set, peal_signal_set_warp, peal_signal_set_block(
        dst: RemoteHandle, offset: u64, value: u64, channel: u32, flags: u32,
    ) |team| {
        Status::of(crate::signal_set(team(), dst, offset, value, channel, flags))
    }

    /// The same, through a view.
    fn peal_signal_set__view, peal_signal_set_warp__view, peal_signal_set_block__view(
        dst: RemoteView, offset: u64, value: u64, channel: u32, flags: u32,
    ) |team as launched| {
        let is_done = dst.try_signal(team(), offset, (SignalOp::Set, value), channel, flags);
        continue_as!(peal_signal_set, unless is_done)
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

    /// Flushes every channel to every rank of the group.
    fn peal_flush__group, peal_flush_warp__group, peal_flush_block__group(
        group: GroupHandle, timeout_ns: u64,
    ) |team| {
        Status::of(crate::flush_group(team(), group, timeout_ns))
    }

    /// Waits until one of this rank's signals compares as asked; the data that came before it is then readable. `seen`,
    /// which may be null, takes its value on success. Timing out harms nothing. The comparison is unsigned, and does
    /// not wrap. Never read what a peer writes through `const __restrict__` or `__ldg`: the compiler takes that memory
    /// for constant, and drops the load after a second wait.
    fn peal_wait_signal, peal_wait_signal_warp, peal_wait_signal_block(
        signal: LocalHandle, offset: u64, compare: CompareCode, value: u64, timeout_ns: u64, seen: *mut u64,
    ) |team| {
        let found = Compare::from_code(compare).and_then(
            #[inline(always)]
            |compare| crate::wait_signal(team(), signal, offset, compare, value, timeout_ns),
        );
        let status = answer(found, seen);
        drain_loads(team);
        status
    }

    /// The same, through a view.
    fn peal_wait_signal__view, peal_wait_signal_warp__view, peal_wait_signal_block__view(
        signal: LocalView, offset: u64, compare: CompareCode, value: u64, timeout_ns: u64, seen: *mut u64,
    ) |team as launched| {
        let Ok(compare) = Compare::from_code(compare) else { return Status::InvalidArgument };
        let found = signal.try_wait_signal(team(), offset, compare, value, timeout_ns);
        if let Some(found) = found {
            _ = answer(Ok(found), seen);
        }
        continue_as!(peal_wait_signal, unless crate::sys::not_before(found.is_some().into()) != 0)
    }

    /// The same, but it ends with `PEAL_PEER_LOST` once `peer` is lost, unless the signal has come.
    fn peal_wait_signal__peer, peal_wait_signal_warp__peer, peal_wait_signal_block__peer(
        signal: LocalHandle, offset: u64, compare: CompareCode, value: u64, peer: PeerHandle, timeout_ns: u64,
        seen: *mut u64,
    ) |team| {
        let Ok(compare) = Compare::from_code(compare) else { return Status::InvalidArgument };
        answer(crate::wait_signal_from_peer(team(), signal, offset, compare, value, peer, timeout_ns), seen)
    }

    /// The same, in this rank's part of a window. It ends with `PEAL_PEER_LOST` once any of the window's ranks is lost
    /// or has left, unless the signal has come.
    fn peal_wait_signal__window, peal_wait_signal_warp__window, peal_wait_signal_block__window(
        window: WindowHandle, offset: u64, compare: CompareCode, value: u64, timeout_ns: u64, seen: *mut u64,
    ) |team| {
        let Ok(compare) = Compare::from_code(compare) else { return Status::InvalidArgument };
        answer(crate::wait_signal_from_window(team(), window, offset, compare, value, timeout_ns), seen)
    }

    /// Waits until any of several neighbouring signals compares as asked. Bit i of `mask` chooses the signal at
    /// `offset + 8 * i`. `index`, which may be null, takes the first such i.
    fn peal_wait_any, peal_wait_any_warp, peal_wait_any_block(
        signals: LocalHandle, offset: u64, mask: u64, compare: CompareCode, value: u64, timeout_ns: u64,
        index: *mut u64,
    ) |team| {
        let Ok(compare) = Compare::from_code(compare) else { return Status::InvalidArgument };
        answer(crate::wait_any(team(), signals, offset, mask, compare, value, timeout_ns).map(u64::from), index)
    }

    /// Flushes every channel to every rank of the group, and waits until all have called with the same `number`, which
    /// is below `PEAL_BARRIERS`. A rank has one caller of each number at a time, and another gets `PEAL_BUSY`. After a
    /// timeout, call it again to go on with the same barrier. The others may have passed it by then, so they may not
    /// see what was posted in between.
    fn peal_barrier__numbered, peal_barrier_warp__numbered, peal_barrier_block__numbered(
        group: GroupHandle, number: u32, timeout_ns: u64,
    ) |team| {
        Status::of(crate::numbered_barrier(team(), group, number, timeout_ns))
    }

    /// The same, with the number 0.
    fn peal_barrier, peal_barrier_warp, peal_barrier_block(
        group: GroupHandle, timeout_ns: u64,
    ) |team| {
        continue_as!(peal_barrier__numbered)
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

    /// Makes `count` gets from one peer, as `peal_put_list` makes puts. The bytes are there after a flush.
    fn peal_get_list, peal_get_list_warp, peal_get_list_block(
        elements: *const GetElement, count: u32, channel: u32, flags: u32,
    ) |team| {
        Status::of(crate::get_list(team(), elements, count, None, channel, flags))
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
