//! The barrier of a group.

use crate::group::{BarrierState, Member};
use crate::sys::{self, Order, Word64};
use crate::wait::{DeviceContext, wait};
use crate::{ALL_CHANNELS, GroupHandle, Status, Team};

/// The host fails a lost peer's queues with a driver copy, which may have to wait for this very kernel. So one poll in
/// this many also reads the queues' CQEs, which is slow.
const POLLS_PER_CQE_READ: u32 = 64;

/// # Safety
/// `barrier_state` is followed in memory by its members, and `rank` is below its size.
#[inline(always)]
unsafe fn member(barrier_state: &BarrierState, rank: u32) -> &Member {
    // SAFETY: `rank` is in the group, whose members follow the barrier state.
    unsafe { &*core::ptr::from_ref(barrier_state).add(1).cast::<Member>().add(rank as usize) }
}

/// Whether `rank` has reached barrier number `barrier`. Fails if it has not, and its channel has failed.
///
/// # Safety
/// As for [`member`], and the context of the group's handles is alive.
#[inline(always)]
unsafe fn has_arrived(barrier_state: &BarrierState, rank: u32, barrier: u64, polls_cqe: bool) -> Result<bool, Status> {
    // SAFETY: the barrier state's handles are its context's; `check_word` and `check_live` find them live.
    unsafe {
        let (peer, offset) = (member(barrier_state, rank).peer, u64::from(rank) * 8);
        peer.check_kind().and(barrier_state.arrivals.check_kind())?;
        let (peer, arrivals) = (peer.read(), barrier_state.arrivals.read());
        peer.check_live().and(arrivals.check_word(offset, false))?;
        let queue = peer.queue(0);
        // Read the failure before the counter: a rank that exits after the barrier has had its arrival acknowledged by
        // then.
        let failure = queue.check_after_acquire(polls_cqe);
        let arrival = &*(arrivals.span(offset).address as *const Word64);
        // Pairs with the fence before that rank's signal.
        if arrival.load(Order::SysAcquire) >= barrier { Ok(true) } else { failure.map(|()| false) }
    }
}

/// Flushes every channel to every rank of the group, and waits until all have done the same.
///
/// One team of a rank calls at a time, and another gets [`Status::Busy`]. A barrier that times out harms nothing: the
/// next call goes on with it. The others may have passed it by then, so they may not see what was posted in between.
///
/// # Safety
/// See [the crate's contract](crate#safety). The group outlives the call.
#[inline(always)]
pub unsafe fn barrier(team: impl Team, group: GroupHandle, timeout_ns: u64) -> Result<(), Status> {
    team.sync();
    group.check_kind()?;
    // SAFETY: the crate's contract covers the handle, `check_live` finds the region live, and the region holds a
    // barrier state with its members.
    unsafe {
        let region = group.read();
        team.agree(region.check_live())?;
        let (barrier_state, context) = (&*(region.span(0).address as *const BarrierState), region.context());
        // Pairs with the release below, so that each team sees the `steps` that the previous one left.
        if team.any(team.leads() && barrier_state.is_entered.fetch_or(1, Order::Acquire) != 0) {
            return Err(Status::Busy);
        }
        team.sync();
        let passed = pass(team, barrier_state, context, timeout_ns);
        team.sync();
        if team.leads() {
            barrier_state.is_entered.store(0, Order::Release);
        }
        team.sync();
        passed
    }
}

/// # Safety
/// The barrier state is followed by its members, and the team is the only one of its rank in the barrier.
#[inline(always)]
unsafe fn pass(
    team: impl Team,
    barrier_state: &BarrierState,
    context: &DeviceContext,
    timeout_ns: u64,
) -> Result<(), Status> {
    // SAFETY: the members follow the barrier state, and their handles belong to its live context.
    unsafe {
        let deadline = sys::now_ns().saturating_add(timeout_ns);
        // A call that timed out may have announced this rank, and then the others may have passed and left.
        let is_announced = || barrier_state.steps.load(Order::Relaxed) % 2 == 1;
        let mut next = 0;
        while next < barrier_state.size {
            match crate::flush(
                team,
                member(barrier_state, next).peer,
                ALL_CHANNELS,
                deadline.saturating_sub(sys::now_ns()),
            ) {
                // The wait below fails unless that rank has arrived.
                Err(Status::PeerLost) if is_announced() => {}
                flushed => flushed?,
            }
            next += 1;
        }

        let barrier = barrier_state.steps.load(Order::Relaxed) / 2 + 1;
        next = if is_announced() { barrier_state.size } else { 0 };
        while next < barrier_state.size {
            let arrived = crate::signal_set(
                team,
                member(barrier_state, next).arrivals,
                u64::from(barrier_state.rank) * 8,
                barrier,
                0,
                0,
            );
            // The group is live, so a stale import means that its owner has left and revoked it.
            arrived.map_err(|status| if status == Status::StaleHandle { Status::PeerLost } else { status })?;
            next += 1;
        }
        // Sending a signal synchronises the team, so every thread has read `steps`. If none was sent, this store does
        // not change it.
        if team.leads() {
            barrier_state.steps.store(2 * barrier - 1, Order::Relaxed);
        }

        // Each poll checks every rank that is still missing, so that a slow rank does not hide a lost one.
        next = 0;
        let mut polls = 0;
        wait(
            team,
            context,
            &core::ptr::null(),
            deadline.saturating_sub(sys::now_ns()),
            #[inline(always)]
            || {
                polls = (polls + 1) % POLLS_PER_CQE_READ;
                let mut other = next;
                while other < barrier_state.size {
                    match has_arrived(barrier_state, other, barrier, polls == 0) {
                        Ok(arrived) => next += u32::from(arrived && other == next),
                        Err(status) => return Some(status),
                    }
                    other += 1;
                }
                (next == barrier_state.size).then_some(Status::Ok)
            },
        )
        .into_result()?;
        if team.leads() {
            barrier_state.steps.store(2 * barrier, Order::Relaxed);
        }
        Ok(())
    }
}
