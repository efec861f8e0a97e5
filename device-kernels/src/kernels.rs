//! The library's own kernels. None stays resident, which would hang `cudaDeviceSynchronize`.

use crate::inbox::{Counts, Inbox};
use crate::queue::Queue;
use crate::stream::{StreamPut, StreamWait};
use crate::sys::{self, Order, Word32};
use crate::{Block, PathSet, Status, Team};

/// How long the delivery kernel spins for more entries. Another launch would cost about as much.
const SPIN_NS: u64 = 30_000;
/// The delivery kernel exits after this long even if entries keep arriving, so that calls that wait for an idle device
/// can finish.
const LONGEST_NS: u64 = 2_000_000;

/// The delivery kernel: applies the inbox of a rank in which no thread is waiting. It runs as one block.
///
/// # Safety
/// `inbox` is valid.
#[unsafe(no_mangle)]
pub unsafe extern "ptx-kernel" fn peal_deliver(inbox: *const Inbox, number: u32) {
    const NONE: u64 = u64::MAX;
    // SAFETY: the caller upholds this function's contract.
    let (inbox, team) = unsafe { (&*inbox, Block::live()) };
    let started = sys::now_ns();
    if team.any(team.leads() && inbox.try_lock(inbox.seq())) {
        loop {
            let mut filled = NONE;
            if team.leads() {
                let idle_since = sys::now_ns();
                while filled == NONE && idle_since - started < LONGEST_NS && sys::now_ns() - idle_since < SPIN_NS {
                    filled = inbox.pending(team.size()).map_or(NONE, |filled| filled.0);
                }
            }
            filled = team.share_wide(filled);
            if filled == NONE {
                break;
            }
            // SAFETY: the leader holds the lock, and sharing has synchronised the block.
            unsafe { inbox.apply(team, Counts(filled)) };
        }
        if team.leads() {
            // SAFETY: this thread holds the lock.
            unsafe { inbox.unlock() };
        }
    }
    if team.leads() {
        inbox.control().deliveries.store(number, Order::SysRelease);
    }
}

/// Keeps the first failure where the host can read it.
#[inline(always)]
fn report(team: Block, failure: &Word32, outcome: Result<(), Status>) {
    if let Err(status) = outcome
        && team.leads()
        && failure.load(Order::SysRelaxed) == 0
    {
        failure.store(status as u32, Order::SysRelaxed);
    }
}

/// Whether an earlier operation has failed. Its stream may then hold old data, which must not go out.
#[inline(always)]
fn has_failed(team: Block, failure: &Word32) -> bool {
    team.any(team.leads() && failure.load(Order::SysRelaxed) != 0)
}

/// Puts one slice for each block, and ends once the source may be reused.
///
/// # Safety
/// The crate's contract, and `failure` is valid.
#[unsafe(no_mangle)]
pub unsafe extern "ptx-kernel" fn peal_run_put(put: StreamPut, slice: u64, failure: *const Word32) {
    // SAFETY: every thread of the block runs this, and `failure` is valid.
    let (team, failure, at) = unsafe { (Block::live(), &*failure, u64::from(sys::block_index()) * slice) };
    let StreamPut { dst, dst_offset, src, src_offset, bytes, channel, lends_source, .. } = put;
    if has_failed(team, failure) {
        return;
    }
    // SAFETY: the crate's contract covers the handles, and a put that succeeds has checked the import and the channel.
    unsafe {
        let mut outcome =
            crate::put(team, dst, dst_offset + at, src, src_offset + at, slice.min(bytes - at), channel, 0);
        if outcome.is_ok() && lends_source != 0 && team.leads() {
            let queue = dst.read().queue(channel);
            outcome = queue.finish_or_fail(PathSet::All, queue.reserved()).into_result();
        }
        report(team, failure, outcome);
    }
}

/// A put with signal, whose source no proxy or NIC reads after the post. It runs as one block.
///
/// # Safety
/// The crate's contract, and `failure` is valid.
#[unsafe(no_mangle)]
pub unsafe extern "ptx-kernel" fn peal_run_put_signal(put: StreamPut, failure: *const Word32) {
    let StreamPut { dst, dst_offset, src, src_offset, bytes, signal, signal_offset, value, op, channel, .. } = put;
    // SAFETY: the caller upholds this function's contract.
    unsafe {
        let (team, failure) = (Block::live(), &*failure);
        if !has_failed(team, failure) {
            let outcome = crate::put_signal(
                team,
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
                0,
            );
            report(team, failure, outcome);
        }
    }
}

/// Rings the doorbell for the WQEs that kernels have deferred on one queue. It runs as one thread.
///
/// # Safety
/// `queue` is valid.
#[unsafe(no_mangle)]
pub unsafe extern "ptx-kernel" fn peal_ring_doorbell(queue: *const Queue) {
    // SAFETY: `queue` is valid. A failure stays in the queue, where the host finds it.
    _ = unsafe { &*queue }.publish();
}

/// Waits for a signal, and applies the inbox meanwhile. It runs as one block.
///
/// # Safety
/// The crate's contract, and `failure` is valid.
#[unsafe(no_mangle)]
pub unsafe extern "ptx-kernel" fn peal_run_wait(wait: StreamWait, failure: *const Word32) {
    // SAFETY: every thread of the block runs this.
    let (team, StreamWait { signal, offset, value, timeout_ns, compare }) = (unsafe { Block::live() }, wait);
    // SAFETY: the caller upholds this function's contract.
    unsafe { report(team, &*failure, crate::wait_signal(team, signal, offset, compare, value, timeout_ns).map(drop)) }
}
