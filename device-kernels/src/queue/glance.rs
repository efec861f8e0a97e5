//! A glance at a queue: its two hot words, loaded with no ordering, so that the loads overlap other work.

use super::Queue;
use super::progress::Progress;
use super::state::QueueState;
use crate::sys::{Order, before, not_before_wide, split};

/// Only a fence after it orders the caller behind the WQEs that it shows to have completed.
#[derive(Clone, Copy)]
pub(crate) struct Glance {
    state: QueueState,
    progress: Progress,
}

impl Glance {
    /// What a thread that does not look has.
    pub const IDLE: Self = Self { state: QueueState(0), progress: Progress(0) };

    /// The same glance, which the compiler cannot examine before this point. Examining it waits for its loads.
    #[inline(always)]
    pub fn not_before(self) -> Self {
        Self { state: QueueState(not_before_wide(self.state.0)), progress: Progress(not_before_wide(self.progress.0)) }
    }

    /// Whether a mapped put has nothing to report, and no doorbell to ring.
    #[inline(always)]
    pub fn is_clear_for_put(self, ring_db: bool) -> bool {
        !self.progress.has_failed() & !((self.state.backlog() != 0) & ring_db)
    }

    /// Gives 0 only if the queue [has finished](Self::has_finished), and nearly always then, in fewer instructions.
    #[inline(always)]
    pub fn unless_idle(self) -> u32 {
        (self.progress.done() ^ self.state.reserved()) | split(self.progress.0)[1]
    }

    /// Whether every WQE has completed, on a channel that has not failed.
    #[inline(always)]
    pub fn has_finished(self) -> bool {
        !self.progress.has_failed() & !before(self.progress.done(), self.state.reserved())
    }
}

impl Queue {
    #[inline(always)]
    pub(crate) fn glance(&self) -> Glance {
        let (state, progress) = (self.state.load(Order::Relaxed), self.progress.word.load(Order::Relaxed));
        Glance { state: QueueState(state), progress: Progress(progress) }
    }

    /// Flushes the queue if that takes no wait and no WQE, and says whether it did. The caller then fences.
    #[inline(always)]
    pub(crate) fn flush_if_idle(&self, glance: Glance, is_by_nic: bool) -> bool {
        let end = glance.state.reserved();
        // A NIC's completion does not show that the data is in place, so there an earlier flush must have covered it.
        let is_idle = glance.has_finished() && (!is_by_nic || self.ends_with_flush(end));
        if is_idle {
            self.end_flush(crate::Status::Ok, end, false);
        }
        is_idle
    }

    /// The same, for a caller that leaves the fence to another thread of its team: it acquires the completions itself.
    #[inline(always)]
    pub(crate) fn acquire_and_flush_if_idle(&self) -> bool {
        let (is_by_nic, state) = (self.has_flush_wqes(), QueueState(self.state.load(Order::Relaxed)));
        self.flush_if_idle(Glance { state, progress: self.progress() }, is_by_nic)
    }
}
