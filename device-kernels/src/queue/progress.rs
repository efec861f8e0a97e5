//! Polling the CQE, recording failure, and the waits that depend on both.

use super::Queue;
use super::state::{FAILED, QueueState};
use crate::failure_log::{Awaited, WaitKind};
use crate::sys::{self, Order, before, join, split};
use crate::team::posting;
use crate::wait::wait_since;
use crate::{Compare, PathSet, Status, Team, Thread};

/// A shorter wait is not counted as a stall. Many threads make those, and would contend for the counter.
const STALL_NS: u64 = 50_000;

/// A value loaded from [`Queue::progress`].
#[derive(Clone, Copy)]
pub(super) struct Progress(pub u64);

impl Progress {
    #[inline(always)]
    pub fn done(self) -> u32 {
        split(self.0)[0]
    }

    #[inline(always)]
    pub fn has_failed(self) -> bool {
        split(self.0)[1] != 0
    }

    /// Fails if the channel has failed. Only the post that timed out or was aborted gets that status: in a later one it
    /// would suggest that a retry can work.
    #[inline(always)]
    pub fn check(self) -> Result<(), Status> {
        match Status::from_code(split(self.0)[1]) {
            Status::TimedOut | Status::Aborted => Err(Status::ChannelFailed),
            cause => cause.into_result(),
        }
    }
}

impl Queue {
    #[inline(always)]
    pub(super) fn progress(&self) -> Progress {
        // Pairs with the release in `read_completion`: the consumer is done with every slot below `done`.
        Progress(self.progress.word.load(Order::Acquire))
    }

    /// Returns an error if the channel has failed.
    #[inline(always)]
    pub fn check(&self) -> Result<(), Status> {
        Progress(self.progress.word.load(Order::Relaxed)).check()
    }

    /// Like [`Queue::check`], with acquire ordering. With `polls_cqe`, it first polls the CQE and the host's flag for a
    /// lost peer.
    #[inline(always)]
    pub(crate) fn check_after_acquire(&self, polls_cqe: bool) -> Result<(), Status> {
        if polls_cqe {
            self.read_completion(self.progress());
            // An idle QP produces no error CQE when its peer is lost.
            if self.is_lost() {
                _ = self.fail(Status::PeerLost);
            }
        }
        self.progress().check()
    }

    /// Whether the host has declared the peer of a NIC's queue lost. On a GPU this load crosses PCIe.
    #[inline(always)]
    fn is_lost(&self) -> bool {
        // SAFETY: null, or valid by the contract of `set_nic`. Pairs with the host's release of the word.
        unsafe { self.nic.is_lost.as_ref() }.is_some_and(|word| word.load(Order::SysAcquire) != 0)
    }

    /// Why the channel failed, if it has.
    pub fn failure(&self) -> Option<Status> {
        Status::from_code(split(self.progress().0)[1]).into_result().err()
    }

    /// Fails the channel permanently. Returns `cause`, or the earlier failure if there is one.
    #[inline(always)]
    pub fn fail(&self, cause: Status) -> Status {
        let mut seen = self.progress.word.load(Order::Relaxed);
        while !Progress(seen).has_failed() {
            let expected = seen;
            // Pairs with the acquire in `progress`: whoever sees a loss also sees how many WQEs completed before it.
            seen = self.progress.word.compare_swap(expected, expected | join(0, cause as u32), Order::Release);
            if seen == expected {
                return cause;
            }
        }
        Status::of(Progress(seen).check())
    }

    /// Fails the channel from inside a post. The thread never marks its reserved slots ready, so no doorbell covers
    /// them.
    #[inline(always)]
    pub(super) fn abandon(&self, cause: Status) -> Status {
        let status = self.fail(cause);
        self.state.fetch_or(FAILED, Order::Relaxed);
        status
    }

    /// Raises `done` from `known` to what the CQE says.
    #[inline(always)]
    pub(super) fn read_completion(&self, known: Progress) {
        // Many threads polling host memory slow its writer eightfold, so one polls the CQE and the others poll `done`.
        let (alone, polling) = (self.is_in_host_memory(), &self.claims.polling);
        if alone && (polling.load(Order::Relaxed) != 0 || polling.fetch_or(1, Order::Relaxed) != 0) {
            return;
        }
        // SAFETY: valid by the contract of `new`.
        match unsafe { &*self.links.completion }.finished() {
            Ok(finished) => {
                // Widen against a lower bound that was read earlier. Comparing in 16 bits would be wrong, since more
                // than 2^16 slots can be reserved at once.
                let gain = finished.wrapping_sub(known.done() as u16);
                if gain != 0 {
                    let raised = join(known.done().wrapping_add(u32::from(gain)), 0);
                    self.progress.word.compare_swap(known.0, raised, Order::Release);
                }
            }
            // The host stops a lost peer's QPs, and the error CQEs that follow do not show the cause.
            Err(syndrome) => _ = self.fail(if self.is_lost() { Status::PeerLost } else { syndrome.status() }),
        }
        if alone {
            polling.store(0, Order::Relaxed);
        }
    }

    /// The outcome of the WQEs below `end`, once there is one.
    #[inline(always)]
    pub fn outcome(&self, end: u32) -> Option<Status> {
        let settled = |progress: Progress| progress.has_failed() || !before(progress.done(), end);
        let mut progress = self.progress();
        if !settled(progress) {
            self.read_completion(progress);
            progress = self.progress();
        }
        settled(progress).then(|| Status::of(progress.check()))
    }

    /// Waits as a team for something that only this queue's consumer can bring about. The leader polls.
    #[inline(always)]
    pub(crate) fn wait(&self, team: impl Team, timeout_ns: u64, poll: impl FnMut() -> Option<Status>) -> Status {
        let started = sys::now_ns();
        let status = wait_since(started, team, self.context(), &self.links.peer_inbox, timeout_ns, poll);
        let waited = sys::now_ns() - started;
        if team.leads() & (waited >= STALL_NS) {
            self.claims.stalled_ns.fetch_add(waited, Order::Relaxed);
        }
        status
    }

    /// For how long posts and flushes have waited for the consumer, summed over their teams.
    pub fn stalled_ns(&self) -> u64 {
        self.claims.stalled_ns.load(Order::Relaxed)
    }

    /// Leaves a record that a wait for the consumer has failed.
    #[inline(always)]
    pub(crate) fn record_failure(&self, kind: WaitKind, status: Status) {
        self.context().failures.record(
            status,
            #[inline(always)]
            || {
                let (wanted, seen) = (self.reserved().into(), self.progress().done().into());
                Awaited { kind, queue: core::ptr::from_ref(self) as u64, word: 0, compare: Compare::Ge, wanted, seen }
            },
        );
    }

    /// Whether so many WQEs can be posted without waiting, unless another thread posts first.
    #[cfg(not(target_arch = "nvptx64"))]
    #[inline]
    pub fn has_room(&self, count: u32) -> Result<bool, Status> {
        let outcome = self.outcome(self.reserved().wrapping_add(count).wrapping_sub(self.ring.depth));
        outcome.map_or(Ok(false), |status| status.into_result().map(|()| true))
    }

    /// Rings the doorbell for the WQEs below the leader's `end`, and waits until they have completed.
    #[inline(always)]
    pub fn wait_until_finished(&self, team: impl Team, end: u32, timeout_ns: u64) -> Status {
        let mut published = Ok(());
        if team.leads() && before(QueueState(self.state.load(Order::Relaxed)).signalled_db_index(), end) {
            published = self.publish();
        }
        self.wait(
            team,
            timeout_ns,
            #[inline(always)]
            || published.err().or_else(|| self.outcome(end)),
        )
    }

    /// Waits inside a post until the WQEs below `end` have completed, to get room or to keep order. If the wait fails,
    /// so does the channel.
    ///
    /// On a GPU a call would cost the kernel some twenty registers more than this does inline.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    #[cfg_attr(not(target_arch = "nvptx64"), cold)]
    pub fn finish_or_fail(&self, paths: PathSet, end: u32) -> Status {
        let status = self.while_progressing(
            Thread,
            #[inline(always)]
            |slice_ns| self.wait_until_finished(posting(Thread.with_paths(paths)), end, slice_ns),
        );
        match status {
            Status::Ok => Status::Ok,
            cause => self.abandon(cause),
        }
    }

    /// The index after the last WQE posted so far, unless all of them are known to have completed successfully.
    #[inline(always)]
    pub fn unfinished(&self) -> Option<u32> {
        Some(self.reserved()).filter(|&end| !self.has_finished(end))
    }

    /// Whether the WQEs below `end` are known to have completed, on a channel that has not failed.
    #[inline(always)]
    pub(crate) fn has_finished(&self, end: u32) -> bool {
        let progress = self.progress();
        !progress.has_failed() && !before(progress.done(), end)
    }
}
