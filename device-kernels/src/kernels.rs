//! The library's own kernels. None stays resident, which would hang `cudaDeviceSynchronize`.

use crate::inbox::{Counts, Inbox};
use crate::sys::{self, Order};
use crate::{Block, Team};

/// How long a delivery waits for more, since a launch costs about as much.
const LINGER_NS: u64 = 30_000;
/// When a delivery ends although more arrives, to let through whatever waits for the device to be idle.
const LONGEST_NS: u64 = 2_000_000;

/// Applies the inbox of a rank that has no waiter. One block.
///
/// # Safety
/// `inbox` is valid.
#[unsafe(no_mangle)]
pub unsafe extern "ptx-kernel" fn peal_deliver(inbox: *const Inbox, number: u32) {
    const NONE: u64 = u64::MAX;
    // SAFETY: the caller's promise.
    let (inbox, team) = (unsafe { &*inbox }, Block::live());
    let started = sys::now_ns();
    if team.any(team.leads() && inbox.try_lock(inbox.turn())) {
        loop {
            let mut filled = NONE;
            if team.leads() {
                let idle_since = sys::now_ns();
                while filled == NONE && idle_since - started < LONGEST_NS && sys::now_ns() - idle_since < LINGER_NS {
                    filled = inbox.pending().map_or(NONE, |filled| filled.0);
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
        inbox.exchange().deliveries.store(number, Order::SysRelease);
    }
}
