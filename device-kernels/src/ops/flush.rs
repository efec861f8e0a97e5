//! The flush: waiting for posted operations to complete.

use crate::descriptor::{DescriptorFlags, require};
use crate::queue::{Flushed, Queue};
use crate::sys;
use crate::{PeerHandle, Status, Team};

/// As the channel of a [`flush`]: every channel of the peer.
pub const ALL_CHANNELS: u32 = u32::MAX;

/// Waits until everything posted before it on the channel is visible at the peer, its sources may be reused and its
/// gets are readable; or returns the channel's first failure. Timing out harms nothing.
///
/// If the peer is lost, the one flush of operations that had all arrived before then still succeeds.
///
/// # Safety
/// See [the crate's contract](crate#safety).
#[inline(always)]
pub unsafe fn flush(team: impl Team, peer: PeerHandle, channel: u32, timeout_ns: u64) -> Result<(), Status> {
    team.sync();
    peer.check_kind()?;
    // SAFETY: the caller upholds this function's contract.
    let peer = unsafe { peer.read() };
    let (mut channel, last) = if channel == ALL_CHANNELS { (0, peer.channels() - 1) } else { (channel, channel) };
    team.agree(peer.check_live().and(peer.check_channel(last)))?;
    // The host may set the flag between two threads' reads of it.
    let (has_twins, started) = (team.any(peer.has(DescriptorFlags::TWO_PATHS)), sys::now_ns());
    if team.leads() {
        // Pairs with whatever the peer acquires next: every mapped put before this is in place.
        sys::fence(true);
    }
    let (mut worst, mut is_on_twin) = (Flushed::Finished, false);
    loop {
        // SAFETY: the peer was found live, and has every channel up to `last`.
        let queue = unsafe { peer.queue(channel) };
        let queue = if is_on_twin { queue.twin() } else { queue };
        let (status, found) = flush_queue(team, queue, || timeout_ns.saturating_sub(sys::now_ns() - started));
        if status != Status::Ok && team.any(found == Flushed::Failed) {
            return Err(status);
        }
        worst = worst.max(found);
        is_on_twin = !is_on_twin & has_twins;
        if !is_on_twin {
            if channel == last {
                team.sync();
                return require(!team.any(worst == Flushed::LostWhileIdle), Status::PeerLost);
            }
            channel += 1;
        }
    }
}

/// Flushes one queue. Every thread gets the status of the waits, and the leader also gets the queue's outcome.
#[inline(always)]
fn flush_queue(team: impl Team, queue: &Queue, left_ns: impl Fn() -> u64) -> (Status, Flushed) {
    let (mut status, mut has_posted_flush) = (Status::Ok, false);
    loop {
        let end = if team.leads() { queue.reserved() } else { 0 };
        if status == Status::Ok && team.any(team.leads() && !queue.has_finished(end)) {
            status = queue.wait_until_finished(team, end, left_ns());
        }
        if status != Status::Ok || has_posted_flush || !queue.has_flush_wqes() {
            return (
                status,
                if team.leads() { queue.end_flush(status, end, has_posted_flush) } else { Flushed::Finished },
            );
        }
        // The flush WQEs are posted only now, so that the send queue has room for them, and so that their errors cannot
        // hide an earlier one.
        (status, has_posted_flush) = (queue.post_flush(team, left_ns()), true);
    }
}
