//! Waiting for what was posted.

use crate::sys;
use crate::{PeerHandle, Status, Team};

/// As the channel of a [`flush`]: every channel of the peer.
pub const ALL_CHANNELS: u32 = u32::MAX;

/// Waits until everything posted before it on the channel is visible at the peer, its sources may be reused and its
/// gets are readable; or returns the channel's first failure. Timing out harms nothing.
///
/// # Safety
/// See [the crate's contract](crate#safety).
#[inline(always)]
pub unsafe fn flush(team: impl Team, peer: PeerHandle, channel: u32, timeout_ns: u64) -> Result<(), Status> {
    team.sync();
    peer.check_kind()?;
    // SAFETY: the caller's promise.
    let peer = unsafe { peer.read() };
    let (mut channel, last) = if channel == ALL_CHANNELS { (0, peer.channels() - 1) } else { (channel, channel) };
    team.agree(peer.check_live().and(peer.check_channel(last)))?;
    let started = sys::now_ns();
    if team.leads() {
        // Pairs with whatever the peer acquires next: every mapped put before this is in place.
        sys::fence(true);
    }
    let left_ns = || timeout_ns.saturating_sub(sys::now_ns() - started);
    let mut is_nudged = false;
    loop {
        // SAFETY: the peer was found live, and has every channel up to `last`.
        let queue = unsafe { peer.queue(channel) };
        let end = if team.leads() { queue.unfinished() } else { None };
        if team.any(end.is_some()) {
            queue.wait_until_finished(team, end.unwrap_or(0), left_ns()).into_result()?;
        }
        // Nudges go out only now, so that they find room, and so that their own errors hide no earlier one.
        if !is_nudged && queue.has_nudges() {
            queue.nudge(team, left_ns()).into_result()?;
            is_nudged = true;
            continue;
        }
        if channel == last {
            team.sync();
            return Ok(());
        }
        (channel, is_nudged) = (channel + 1, false);
    }
}
