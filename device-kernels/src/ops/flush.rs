//! The flush: waiting for posted operations to complete.

use crate::descriptor::{DescriptorFlags, DescriptorSnapshot, require};
use crate::failure_log::WaitKind;
use crate::group::{MEMBERS_OFFSET, Members};
use crate::queue::{Flushed, Glance, Queue};
use crate::sys;
use crate::team::flushing;
use crate::{GroupHandle, PeerHandle, Status, Team};

/// As the channel of a [`flush`]: every channel of the peer.
pub const ALL_CHANNELS: u32 = u32::MAX;

/// When a flush ends, and whether its failure is recorded.
type Deadline = (u64, bool);

/// Waits until everything posted before it on the channel is visible at the peer, its sources may be reused and its
/// gets are readable; or returns the channel's first failure. Timing out harms nothing.
///
/// If the peer is lost, the one flush of operations that had all arrived before then still succeeds.
///
/// # Safety
/// See [the crate's contract](crate#safety).
#[inline(always)]
pub unsafe fn flush(team: impl Team, peer: PeerHandle, channel: u32, timeout_ns: u64) -> Result<(), Status> {
    // SAFETY: the caller upholds this function's contract.
    unsafe { flush_recording(team, peer, channel, timeout_ns, timeout_ns != 0) }
}

/// A [`flush`] that leaves a record of its failure if `is_recorded`.
///
/// # Safety
/// See [the crate's contract](crate#safety).
#[inline(always)]
pub(super) unsafe fn flush_recording(
    team: impl Team,
    peer: PeerHandle,
    channel: u32,
    timeout_ns: u64,
    is_recorded: bool,
) -> Result<(), Status> {
    team.sync();
    peer.check_kind()?;
    // SAFETY: the caller upholds this function's contract.
    let peer = unsafe { peer.read() };
    let (first, last) = if channel == ALL_CHANNELS { (0, peer.channels() - 1) } else { (channel, channel) };
    team.agree(peer.check_live().and(peer.check_channel(last)))?;
    // SAFETY: the peer was found live.
    let busy = if first == last { u32::MAX } else { unsafe { share_busy_channels(team, &peer) } };
    fence_for_flush(team);
    let deadline = (sys::now_ns().saturating_add(timeout_ns), is_recorded);
    // SAFETY: the peer was found live, and has every channel up to `last`.
    unsafe {
        let mut only_posts = first != last && peer.queue(0).has_flush_wqes();
        loop {
            let flushed = flush_channels(team, &peer, (first, last), busy, deadline, only_posts);
            if !core::mem::take(&mut only_posts) {
                return flushed;
            }
        }
    }
}

/// Flushes every channel to every rank of a group, or returns the first failure. Timing out harms nothing.
///
/// # Safety
/// See [the crate's contract](crate#safety). The group outlives the call.
#[inline(always)]
pub unsafe fn flush_group(team: impl Team, group: GroupHandle, timeout_ns: u64) -> Result<(), Status> {
    team.sync();
    group.check_kind()?;
    // SAFETY: the caller upholds this function's contract, and the table is found live.
    unsafe {
        let table = group.read();
        team.agree(table.check_live())?;
        let members = Members::new(table.span(0).address, table.length(), MEMBERS_OFFSET);
        flush_members(team, members, false, (sys::now_ns().saturating_add(timeout_ns), timeout_ns != 0))?;
    }
    team.sync();
    fence_for_flush(team);
    team.sync();
    Ok(())
}

#[inline(always)]
fn fence_for_flush(team: impl Team) {
    if team.leads() {
        // Pairs with whatever the peer acquires next: every mapped put before this is in place. It also acquires the
        // completions that a glance has shown.
        sys::fence(true);
    }
}

/// Flushes the idle channels of a peer, or of an import's peer, but for the fence. Bit `channel % 32` of the result is
/// set for each of the others.
///
/// # Safety
/// The descriptor was found live.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "constant indices keep the array in registers")]
pub(super) unsafe fn flush_idle_channels(peer: &DescriptorSnapshot) -> u32 {
    /// The loads of so many queues overlap.
    const AT_ONCE: usize = if cfg!(loom) { 1 } else { 4 };
    if peer.has(DescriptorFlags::TWO_PATHS) {
        return u32::MAX;
    }
    let (mut first, last, mut busy) = (0, peer.channels() - 1, 0);
    // SAFETY: the peer is live, and has every channel up to `last`.
    let queue = |channel: u32| unsafe { peer.queue(channel.min(last)) };
    let is_by_nic = queue(0).has_flush_wqes();
    while first <= last {
        let mut glances = [Glance::IDLE; AT_ONCE];
        for i in 0..AT_ONCE {
            glances[i] = queue(first + i as u32).glance();
        }
        for i in 0..AT_ONCE {
            let channel = (first + i as u32).min(last);
            busy |= u32::from(!queue(channel).flush_if_idle(glances[i], is_by_nic)) << (channel % 32);
        }
        first += AT_ONCE as u32;
    }
    busy
}

/// # Safety
/// The peer was found live.
#[inline(always)]
unsafe fn share_busy_channels(team: impl Team, peer: &DescriptorSnapshot) -> u32 {
    // SAFETY: the caller upholds this function's contract.
    team.share(if team.leads() { unsafe { ring_busy_channels(peer) } } else { 0 })
}

/// Flushes every channel to every member, but for the fence. Each thread looks at a rank, and rings for what is
/// deferred there; the team then waits only for the busy channels. With `may_be_lost`, a lost rank is no failure.
///
/// # Safety
/// The members' table is live.
#[inline(always)]
pub(super) unsafe fn flush_members(
    team: impl Team,
    members: Members,
    may_be_lost: bool,
    deadline: Deadline,
) -> Result<(), Status> {
    // The second pass is only for the ranks that a NIC reaches.
    let (mut first, mut is_second_pass, mut needs_second_pass) = (0, false, false);
    while first < members.size {
        let mut busy = 0;
        if first + team.rank() < members.size {
            // SAFETY: the rank is in the table, whose handles belong to a live context.
            busy = unsafe { ring_busy_channels(&members.at(first + team.rank()).peer.read()) };
        }
        let mut nth = 0;
        while team.any((busy != 0) & (team.rank() >= nth)) {
            if team.any((busy != 0) & (team.rank() == nth)) {
                // SAFETY: as above, and the peer is found live.
                let flushed = unsafe {
                    let peer = members.at(first + nth).peer.read();
                    team.agree(peer.check_live())?;
                    let is_by_nic = peer.queue(0).has_flush_wqes();
                    let (channels, only_posts) = ((0, peer.channels() - 1), is_by_nic & !is_second_pass);
                    needs_second_pass |= only_posts;
                    match is_by_nic | !is_second_pass {
                        true => flush_channels(
                            team,
                            &peer,
                            channels,
                            share_busy_channels(team, &peer),
                            deadline,
                            only_posts,
                        ),
                        false => Ok(()),
                    }
                };
                if !(may_be_lost & (flushed == Err(Status::PeerLost))) {
                    flushed?;
                }
            }
            nth += 1;
        }
        first += team.size();
        if (first >= members.size) & needs_second_pass {
            (first, is_second_pass, needs_second_pass) = (0, true, false);
        }
    }
    Ok(())
}

/// [`flush_idle_channels`], which also rings the other channels' doorbells, so that they all make progress at once. A
/// stale peer counts as busy.
///
/// # Safety
/// The descriptor is a peer's.
#[inline(always)]
unsafe fn ring_busy_channels(peer: &DescriptorSnapshot) -> u32 {
    if peer.check_live().is_err() {
        return u32::MAX;
    }
    // SAFETY: the peer was found live, and has these channels.
    unsafe {
        let (busy, mut channel) = (flush_idle_channels(peer), 0);
        while busy != 0 && channel < peer.channels() {
            if busy >> (channel % 32) & 1 != 0 && peer.queue(channel).has_backlog() {
                // A failure stays in the queue, where the flush finds it.
                _ = peer.queue(channel).publish();
            }
            channel += 1;
        }
        busy
    }
}

/// Flushes those channels from `channel` to `last` whose bit is set in `busy`, but for the fence.
///
/// With `only_posts` it goes no further than posting a NIC's flush WQEs, and leaves any failure to a second call. The
/// round trips of all channels then overlap.
///
/// # Safety
/// The peer was found live, and has those channels.
#[inline(always)]
unsafe fn flush_channels(
    team: impl Team,
    peer: &DescriptorSnapshot,
    (mut channel, last): (u32, u32),
    busy: u32,
    (deadline, is_recorded): Deadline,
    only_posts: bool,
) -> Result<(), Status> {
    // The host may set the flag between two threads' reads of it.
    let has_twins = team.any(peer.has(DescriptorFlags::TWO_PATHS));
    let (mut worst, mut is_on_twin) = (Flushed::Finished, false);
    loop {
        if busy >> (channel % 32) & 1 != 0 {
            // SAFETY: the caller upholds this function's contract.
            let queue = unsafe { peer.queue(channel) };
            let queue = if is_on_twin { queue.twin() } else { queue };
            let (status, found) =
                flush_queue(flushing(team), queue, only_posts, || deadline.saturating_sub(sys::now_ns()));
            if status != Status::Ok && team.any(found == Flushed::Failed) {
                if is_recorded & team.leads() {
                    queue.record_failure(WaitKind::Flush, status);
                }
                return Err(status);
            }
            worst = worst.max(found);
            is_on_twin = !is_on_twin & has_twins;
        }
        if !is_on_twin {
            if channel == last {
                return require(!team.sync_any(worst == Flushed::LostWhileIdle), Status::PeerLost);
            }
            channel += 1;
        }
    }
}

/// Flushes one queue. Every thread gets the status of the waits, and the leader also gets the queue's outcome.
#[inline(always)]
fn flush_queue(team: impl Team, queue: &Queue, only_posts: bool, left_ns: impl Fn() -> u64) -> (Status, Flushed) {
    let (mut status, mut has_posted_flush) = (Status::Ok, false);
    loop {
        let end = if team.leads() { queue.reserved() } else { 0 };
        if status == Status::Ok && team.any(team.leads() && !queue.has_finished(end)) {
            status = queue.wait_until_finished(team, end, left_ns());
        }
        if status != Status::Ok || has_posted_flush || !queue.has_flush_wqes() {
            let is_ended = team.leads() & !only_posts;
            return (status, if is_ended { queue.end_flush(status, end, has_posted_flush) } else { Flushed::Finished });
        }
        // The flush WQEs are posted only now, so that the send queue has room for them, and so that their errors cannot
        // hide an earlier one.
        (status, has_posted_flush) = (queue.post_flush(team, left_ns()), true);
        if only_posts {
            return (status, Flushed::Finished);
        }
    }
}
