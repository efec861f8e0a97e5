//! The deadline of a post. It counts only time in which the peer made no progress while this process was running.
//!
//! A wait is cut into slices, and fails after so many idle ones in a row. A suspension of any length takes one slice.

use super::Queue;
use crate::failure_log::WaitKind;
use crate::sys::{self, Order, Word32};
use crate::team::posting;
use crate::{Status, Team};

/// How many slices make up the timeout.
pub const SLICES: u32 = if cfg!(loom) { 1 } else { 8 };

/// The first slice is short and does not count, so that a wait need not load the timeout before it starts.
const FIRST_SLICE_NS: u64 = 100_000;

/// `[the peer's progress:15][1 after the first slice][the process's heartbeat:12][idle slices in a row:4]`, in one register.
#[derive(Clone, Copy)]
struct Stall(u32);

impl Stall {
    const IDLE: u32 = 0xf;
    const HEARTBEAT: u32 = 0xfff0;

    /// The state after one more slice. A kernel goes on while its process is stopped, and those slices do not count.
    #[inline(always)]
    fn after(self, progress: u32, heartbeat: Option<u32>) -> Self {
        let now = progress << 17 | u32::from(!cfg!(loom)) << 16 | heartbeat.unwrap_or(0) << 4 & Self::HEARTBEAT;
        let has_run = heartbeat.is_none() | ((now ^ self.0) & Self::HEARTBEAT != 0);
        Self(if (now ^ self.0) >> 16 != 0 { now } else { now | ((self.0 & Self::IDLE) + u32::from(has_run)) })
    }

    #[inline(always)]
    fn is_over(self) -> bool {
        self.0 & Self::IDLE >= SLICES
    }
}

/// # Safety
/// The pointer is null or valid.
#[inline(always)]
unsafe fn count_at(word: *const Word32) -> Option<u32> {
    // SAFETY: the caller upholds this function's contract.
    unsafe { word.as_ref() }.map(|word| word.load(Order::SysRelaxed))
}

impl Queue {
    #[inline(always)]
    fn slice_ns(&self) -> u64 {
        self.context().timeout_ns / SLICES as u64
    }

    /// Repeats `attempt`, which gives the whole team one status within so many nanoseconds, until it does not time out
    /// or the deadline has passed.
    #[inline(always)]
    pub(super) fn while_progressing(&self, team: impl Team, attempt: impl FnMut(u64) -> Status) -> Status {
        Self::while_peer_progresses(Some(self), team, attempt)
    }

    /// The same for the peer of `queue`. With none there is one attempt, which has a timeout of its own.
    #[inline(always)]
    pub(crate) fn while_peer_progresses(
        queue: Option<&Self>,
        team: impl Team,
        mut attempt: impl FnMut(u64) -> Status,
    ) -> Status {
        let mut stall = Stall(0);
        let mut slice_ns = queue.filter(|_| cfg!(loom)).map_or(FIRST_SLICE_NS, Self::slice_ns);
        loop {
            let status = attempt(slice_ns);
            let Some(queue) = queue.filter(|_| status != Status::Ok) else { return status };
            if team.leads() {
                // SAFETY: both are valid by the contract of `new`.
                let (activity, heartbeat) =
                    unsafe { (count_at(queue.links.activity), count_at(queue.context().heartbeat)) };
                stall = stall.after(queue.progress().done().wrapping_add(activity.unwrap_or(0)), heartbeat);
            }
            if team.any(stall.is_over()) | (status != Status::TimedOut) {
                if team.leads() {
                    queue.record_failure(WaitKind::Post, status);
                }
                return status;
            }
            slice_ns = queue.slice_ns();
        }
    }

    /// Waits as a team, in the middle of a post, for something that only the consumer can free. The leader polls.
    #[inline(always)]
    pub(crate) fn wait_in_post(&self, team: impl Team, mut poll: impl FnMut() -> Option<Status>) -> Status {
        self.while_progressing(
            team,
            #[inline(always)]
            |slice_ns| self.wait(posting(team), slice_ns, &mut poll),
        )
    }

    /// Spins until `is_done`, which another posting thread brings about. Returns false if the deadline passes first.
    #[inline(always)]
    pub(super) fn spin_until(&self, is_done: impl Fn() -> bool) -> bool {
        let (mut started, mut slices) = (sys::now_ns(), 0);
        while !is_done() {
            let waited = sys::now_ns() - started;
            if waited > self.slice_ns() {
                (started, slices) = (started + waited, slices + 1);
                if slices == SLICES {
                    return false;
                }
            }
            sys::pause(waited);
        }
        true
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    /// The index of the slice after which the deadline has passed.
    fn ends_after(slices: impl Iterator<Item = (u32, Option<u32>)>) -> Option<usize> {
        let mut stall = Stall(0);
        slices.take(1000).position(|(progress, heartbeat)| {
            stall = stall.after(progress, heartbeat);
            stall.is_over()
        })
    }

    #[test]
    fn only_slices_with_a_heartbeat_and_no_progress_count() {
        assert_eq!([0, 5].map(|progress| ends_after((0..).map(|_| (progress, None)))), [Some(8); 2]);
        assert_eq!(ends_after((0..).map(|n| (5, Some(n)))), Some(8));
        assert_eq!(ends_after((0..).map(|n| (n / 8 + 1, Some(n)))), None, "a slow peer is not a stalled one");
        assert_eq!(ends_after((0..).map(|n: u32| (n.min(100), None))), Some(108));
        let stopped_for_500 = |n: u32| n.min(3).max(n.saturating_sub(500));
        assert_eq!(ends_after((0..).map(|n| (5, Some(stopped_for_500(n))))), Some(508));
    }
}
