//! The barriers of a group. Each thread of the team looks after some of the ranks.

use super::atomic::Update;
use super::flush::{flush_idle_channels, flush_members};
use super::spread::settle;
use crate::descriptor::{DescriptorFlags, require};
use crate::failure_log::{Awaited, WaitKind};
use crate::group::{BARRIERS, BarrierState, MEMBERS_OFFSET, Members};
use crate::inbox::AtomicOp;
use crate::queue::RESULT_CELLS;
use crate::sys::{self, Order, Word64};
use crate::team::flushing;
use crate::wait::{DeviceContext, wait_for_arrival};
use crate::{Compare, GroupHandle, ONLY_SETS, PathSet, Status, Team};

/// The low bits of a word of [`BarrierState::steps`], and what finishing a barrier adds to it.
const ENTERED: u64 = 1;
const ANNOUNCED: u64 = 2;
const ONE_BARRIER: u64 = 4;

/// How often threads poll mapped arrivals side by side, before they leave it to a wait that has a deadline.
const EAGER_POLLS: u32 = if cfg!(loom) { 1 } else { 64 };

/// What a look at the ranks has shown.
#[derive(Clone, Copy, Default)]
struct Survey {
    /// Some channel has WQEs to wait for, or has failed.
    is_busy: bool,
    /// Some rank's arrival goes through a queue.
    is_queued: bool,
    /// Something is outside the posting threads' GPU.
    needs_sys_scope: bool,
    /// Some rank is outside the team's path set.
    is_outside: bool,
}

/// One numbered barrier of a live group.
#[derive(Clone, Copy)]
struct Barrier<'a> {
    members: Members,
    context: &'a DeviceContext,
    /// Each rank's arrival at this barrier.
    arrivals: *const Word64,
    /// Where this rank's arrival is in each rank's region.
    offset: u64,
}

/// Flushes every channel to every rank of the group, and waits until all have done the same. It is the group's
/// [barrier number](numbered_barrier) 0.
///
/// # Safety
/// See [the crate's contract](crate#safety). The group outlives the call.
#[inline(always)]
pub unsafe fn barrier(team: impl Team, group: GroupHandle, timeout_ns: u64) -> Result<(), Status> {
    // SAFETY: the caller upholds this function's contract.
    unsafe { numbered_barrier(team, group, 0, timeout_ns) }
}

/// Flushes every channel to every rank of the group, and waits until all have called with the same `number`, which is
/// below [`BARRIERS`]. Barriers of different numbers are independent.
///
/// One team of a rank is in each at a time, and another gets [`Status::Busy`]. A barrier that times out harms nothing:
/// the next call goes on with it. The others may have passed it by then, so they may not see what was posted in between.
///
/// # Safety
/// See [the crate's contract](crate#safety). The group outlives the call.
#[inline(always)]
pub unsafe fn numbered_barrier(
    team: impl Team,
    group: GroupHandle,
    number: u32,
    timeout_ns: u64,
) -> Result<(), Status> {
    team.enter();
    group.check_kind().and(require(number < BARRIERS, Status::InvalidArgument))?;
    // SAFETY: the crate's contract covers the handle, `check_live` finds the table live, and it starts with a barrier
    // state that has a word for each number.
    unsafe {
        let table = group.read();
        team.agree(table.check_live())?;
        let (address, context) = (table.span(0).address, table.context());
        let members = Members::new(address, table.length(), MEMBERS_OFFSET);
        let (state, first) = (&*(address as *const BarrierState), u64::from(number) * u64::from(members.size));
        let (arrivals, offset) =
            (state.arrivals.wrapping_add(first as usize), (first + state.rank) * size_of::<Word64>() as u64);
        let (barrier, word) =
            (Barrier { members, context, arrivals, offset }, state.steps.get_unchecked(number as usize));
        // Its result is needed only after the survey, so the two overlap.
        let found = if team.leads() { word.fetch_or(ENTERED, Order::Relaxed) } else { 0 };
        let survey = barrier.survey(team, table.channels());
        let mut steps = team.share_wide(found);
        require(steps & ENTERED == 0, Status::Busy)?;
        let passed = barrier.pass(team, survey, &mut steps, timeout_ns);
        if team.leads() {
            if survey.is_queued {
                // Pairs with the next team's fence in `announce`, which keeps its queued arrival behind this one.
                sys::fence(false);
            }
            word.store(steps, Order::Relaxed);
        }
        team.sync();
        passed
    }
}

impl Barrier<'_> {
    #[inline(always)]
    fn arrival(&self, rank: u32) -> &Word64 {
        // SAFETY: there is a word for each number and rank, for as long as the group lives.
        unsafe { &*self.arrivals.add(rank as usize) }
    }

    #[inline(always)]
    fn has_arrived(self, rank: u32, count: u64) -> bool {
        // Pairs with the fence in that rank's `announce`.
        self.arrival(rank).load(Order::SysAcquire) >= count
    }

    /// Flushes the idle channels but for the fence, and tells the whole team what else there is.
    #[inline(always)]
    fn survey(self, team: impl Team, channels: u32) -> Survey {
        // A team that is large enough gives each queue a thread, and so goes round this loop once.
        let channel_bits = u32::BITS - (channels - 1).leading_zeros();
        let is_spread = self.members.size <= team.size() >> channel_bits;
        let channel = (team.rank() & ((1 << channel_bits) - 1)).min(channels - 1);
        let (mut mine, mut rank) = (Survey::default(), team.rank() >> if is_spread { channel_bits } else { 0 });
        while rank < self.members.size {
            // SAFETY: the rank is in the table, whose handles belong to a live context.
            let arrivals = unsafe { self.members.at(rank).remote.read() }.within(team.paths());
            if arrivals.check_live().is_ok() {
                mine.is_queued |= !arrivals.maps_signals();
                mine.is_outside |= arrivals.check_word_path().is_err();
                // SAFETY: the import was found live, and its peer has every channel of the context.
                unsafe {
                    let is_far = arrivals.queue(0).needs_sys_fence();
                    mine.is_busy |= match is_spread & !arrivals.has(DescriptorFlags::TWO_PATHS) {
                        true => !arrivals.queue(channel).acquire_and_flush_if_idle(),
                        false => flush_idle_channels(&arrivals) != 0,
                    };
                    mine.needs_sys_scope |= is_far | !arrivals.has(DescriptorFlags::SAME_GPU);
                }
            } else {
                mine.is_busy = true;
            }
            rank += team.size();
        }
        // Passes each thread's acquires on to the team.
        let needs_sys_scope = team.sync_any(mine.needs_sys_scope | mine.is_busy | mine.is_queued);
        if !team.any(mine.is_busy | mine.is_queued) {
            return Survey { needs_sys_scope, ..Survey::default() };
        }
        let (is_busy, is_queued) = (team.any(mine.is_busy), team.any(mine.is_queued));
        Survey { is_busy, is_queued, needs_sys_scope, is_outside: team.any(mine.is_outside) }
    }

    /// Goes through the barrier as far as it can, and records that in `steps`.
    #[inline(always)]
    fn pass(self, team: impl Team, survey: Survey, steps: &mut u64, timeout_ns: u64) -> Result<(), Status> {
        let (deadline, count) = (sys::now_ns().saturating_add(timeout_ns), *steps / ONE_BARRIER + 1);
        // Fast path: with every rank mapped and idle, the instructions lie together. Each launch fetches them anew.
        if !(survey.is_busy | survey.is_queued) {
            // A rank that has just left is found by the wait below.
            _ = self.announce(team.with_paths(PathSet::Mapped), Survey { is_busy: false, ..survey }, count);
            *steps |= ANNOUNCED;
            if self.poll_side_by_side(team, count) {
                *steps = count * ONE_BARRIER;
                return Ok(());
            }
        }
        require(!survey.is_outside, Status::OutsidePathSet)?;
        // A call that timed out may have announced this rank, and then the others may have passed and left. The wait
        // below still fails unless a lost rank has arrived.
        let is_announced = *steps & ANNOUNCED != 0;
        if survey.is_busy {
            // SAFETY: the table is live.
            unsafe { flush_members(team, self.members, is_announced, (deadline, timeout_ns != 0)) }?;
            team.sync();
        }
        let announced = if is_announced { Ok(()) } else { self.announce(team, survey, count) };
        settle(team, announced)?;
        *steps |= ANNOUNCED;
        self.wait(team, count, deadline.saturating_sub(sys::now_ns()))?;
        *steps = count * ONE_BARRIER;
        Ok(())
    }

    /// Signals this rank's arrival to this thread's share of the ranks. Doing so twice harms nothing.
    #[inline(always)]
    fn announce(self, team: impl Team, survey: Survey, count: u64) -> Result<(), Status> {
        let (mut rank, offset) = (team.rank(), self.offset);
        while rank < self.members.size {
            // SAFETY: the rank is in the table, whose handles belong to a live context.
            let arrivals = unsafe { self.members.at(rank).remote.read() }.within(team.paths());
            if rank == team.rank() {
                // Pairs with the acquire in each rank's `has_arrived`: every mapped put before this is in place. It
                // also acquires the completions that the survey has shown.
                sys::fence(survey.needs_sys_scope);
            }
            // The group is live, so a stale import means that its owner has left and revoked it.
            arrivals.check_word(offset, true).map_err(|_| Status::PeerLost)?;
            // SAFETY: the import was found live, and every peer has a channel 0.
            let queue = unsafe { arrivals.queue(0) };
            if survey.is_busy {
                queue.check()?;
            }
            let update = Update::new(&arrivals, offset, 0, AtomicOp::Set, count);
            let word = update.word.mapped as *const Word64;
            if update.is_mapped() {
                // A maximum, so that the arrival at an earlier barrier, by another team, cannot land on top of it.
                // SAFETY: the span is a checked, aligned word of a mapping.
                unsafe { &*word }.fetch_max(count, Order::SysRelaxed);
                queue.note_mapped_signal();
            } else if update.mapped_if_allowed(queue, ONLY_SETS).is_mapped() {
                // The mapping may have no atomics. The fence that keeps queued arrivals in order keeps these so too.
                // SAFETY: as above.
                unsafe { &*word }.store(count, Order::SysRelaxed);
                queue.note_mapped_signal();
            } else {
                update.post(queue, false, RESULT_CELLS, true)?;
            }
            rank += team.size();
        }
        Ok(())
    }

    /// Polls for a short time, and says whether every rank has arrived. The team is synchronised on return.
    #[inline(always)]
    fn poll_side_by_side(self, team: impl Team, count: u64) -> bool {
        let (mut rank, mut polls) = (team.rank(), 0);
        while (rank < self.members.size) & (polls < EAGER_POLLS) {
            if self.has_arrived(rank, count) { rank += team.size() } else { polls += 1 }
        }
        // Passes each thread's acquires on to the team.
        !team.sync_any(rank < self.members.size)
    }

    #[inline(always)]
    fn wait(self, team: impl Team, count: u64, timeout_ns: u64) -> Result<(), Status> {
        let mut next = 0;
        wait_for_arrival(
            flushing(team),
            self.context,
            timeout_ns,
            #[inline(always)]
            |looks_for_loss| {
                while next < self.members.size && self.has_arrived(next, count) {
                    next += 1;
                }
                // Every rank that is still missing is looked at, so that a slow rank does not hide a lost one.
                let mut rank = next;
                while looks_for_loss && rank < self.members.size {
                    // The loss is read before the arrival: a rank that exits after the barrier has had its arrival
                    // acknowledged by then.
                    if let Err(status) = self.check_channel(rank)
                        && !self.has_arrived(rank, count)
                    {
                        return Some(status);
                    }
                    rank += 1;
                }
                (next == self.members.size).then_some(Status::Ok)
            },
            #[inline(always)]
            || {
                let mut rank = 0;
                while rank + 1 < self.members.size && self.has_arrived(rank, count) {
                    rank += 1;
                }
                let word = self.arrival(rank);
                let awaited = Awaited::signal(word, Compare::Ge, count, word.load(Order::SysRelaxed));
                // SAFETY: the rank is in the table, whose handles belong to a live context.
                unsafe { Awaited { kind: WaitKind::Barrier, ..awaited }.naming_peer(self.members.at(rank).peer) }
            },
        )
    }

    /// Fails if the channel that carries arrivals to a rank has.
    #[inline(always)]
    fn check_channel(self, rank: u32) -> Result<(), Status> {
        // SAFETY: the rank is in the table, and its peer is found live.
        unsafe {
            let peer = self.members.at(rank).peer.read();
            peer.check_live()?;
            peer.queue(0).check_after_acquire(true)
        }
    }
}
