//! The outcome of a channel's operations, as a flush reports it, and as the host checks it when it destroys an object.
//!
//! A target may exit as soon as it has seen its last signal. That loses nothing, so the flush of those operations
//! succeeds even if the loss of the peer is noticed first. The flush after it fails.

use super::state::{FAILED, QueueState};
use super::{Queue, Ring};
use crate::Status;
use crate::sys::{Order, before, join};
use crate::wqe::Completion;

/// What a flush found on one queue. Over several queues, the greatest value decides.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Flushed {
    /// Every WQE has completed, and the peer is still connected.
    Finished,
    /// The peer is lost, and nothing was posted since the last flush.
    LostWhileIdle,
    /// The peer is lost, but only after all that was posted since the last flush had finished.
    LostAfterwards,
    /// Some WQE has not completed successfully.
    Failed,
}

impl Queue {
    /// The index after the last WQE that has been posted.
    #[inline(always)]
    pub fn reserved(&self) -> u32 {
        QueueState(self.state.load(Order::Relaxed)).reserved()
    }

    /// Records that an operation has followed the last flush, although it posted no WQE.
    #[inline(always)]
    pub(crate) fn note_mapped_signal(&self) {
        self.claims.flushed.store(0, Order::Relaxed);
    }

    /// Fails the channel for a post that cannot go on, and gives the status that the post must return.
    #[inline(always)]
    pub(crate) fn fail_post(&self, cause: Status) -> Status {
        self.claims.is_reported.store(1, Order::Relaxed);
        self.fail(cause)
    }

    /// Classifies and records a flush of the WQEs below `end`, whose waits ended with `status`. `has_finished` says
    /// that an earlier wait of the same flush saw them complete.
    #[inline(always)]
    pub fn end_flush(&self, status: Status, end: u32, has_finished: bool) -> Flushed {
        let flushed = &self.claims.flushed;
        if status == Status::Ok {
            flushed.store(join(end, 1), Order::Relaxed);
            return Flushed::Finished;
        }
        let (mut found, [flush_start, flush_end]) = (Flushed::Failed, self.last_flush());
        // Flush WQEs carry nothing that could be lost.
        let data_end = if self.has_flush_wqes() & (flush_end == end) { flush_start } else { end };
        if status == Status::PeerLost && !self.has_refused_a_post() && (has_finished || self.has_arrived(data_end)) {
            found = if self.is_flushed(end) { Flushed::LostWhileIdle } else { Flushed::LostAfterwards };
            flushed.store(join(end, 1), Order::Relaxed);
        }
        if found != Flushed::LostAfterwards && !matches!(status, Status::TimedOut | Status::Aborted) {
            self.claims.is_reported.store(1, Order::Relaxed);
        }
        found
    }

    /// Whether the WQEs below `end` have completed successfully, even if the channel has failed since.
    #[inline(always)]
    pub fn has_arrived(&self, end: u32) -> bool {
        let known = self.progress().done();
        // SAFETY: valid by the contract of `new`.
        !before(unsafe { &*self.links.completion }.read().finished_well(known), end)
    }

    /// Whether a flush has covered the WQEs below `end`, and no mapped signal has followed it.
    #[inline(always)]
    pub fn is_flushed(&self, end: u32) -> bool {
        self.claims.flushed.load(Order::Relaxed) == join(end, 1)
    }

    #[inline(always)]
    fn has_refused_a_post(&self) -> bool {
        QueueState(self.state.load(Order::Relaxed)).has(FAILED)
    }

    /// Whether a post or a flush has returned the channel's failure to its caller.
    pub fn is_reported(&self) -> bool {
        self.has_refused_a_post() || self.claims.is_reported.load(Order::Relaxed) != 0
    }

    /// The queue's ring, its CQE, and a lower bound on the count of completed WQEs.
    pub fn parts(&self) -> (Ring, *const Completion, u32) {
        (self.ring, self.links.completion, self.progress().done())
    }
}
