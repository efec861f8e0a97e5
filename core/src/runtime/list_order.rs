//! The order of the host's lists on each channel, and the calls that must come after those that wait to be posted.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use peal_device::internals::sys::{Order, before};

use super::session::Session;
use crate::sys::stopwatch::{Stopwatch, nanoseconds};
use crate::{ALL_CHANNELS, Error, Result, Status};

/// Numbers that are served in the order in which they were taken.
#[derive(Default)]
pub(crate) struct Tickets {
    taken: AtomicU32,
    served: AtomicU32,
}

impl Tickets {
    pub fn take(&self) -> u32 {
        self.taken.fetch_add(1, Ordering::Relaxed)
    }

    /// The ticket that the next caller would get.
    pub fn next(&self) -> u32 {
        self.taken.load(Ordering::Relaxed)
    }

    /// Whether all before this one have been served.
    pub fn is_due(&self, ticket: u32) -> bool {
        // Pairs with the release in `serve`: what they posted or copied is in place.
        !before(self.served.load(Ordering::Acquire), ticket)
    }

    pub fn serve(&self) {
        self.served.fetch_add(1, Ordering::Release);
    }

    pub fn waiting(&self) -> u32 {
        let served = self.served.load(Ordering::Acquire);
        self.next().wrapping_sub(served)
    }
}

/// The host's lists on one channel.
#[derive(Default)]
pub(crate) struct ChannelLists {
    /// For the lists that were not posted whole in their calls, and for their notifications.
    pub posts: Tickets,
    pub notifications: Tickets,
    /// The time and the queue's index at which a step last rang.
    pub last_rung: AtomicU64,
    /// Changes whenever one of them makes progress.
    pub steps: AtomicU32,
    /// Whether one was given up before all of it had gone out.
    pub has_lost: AtomicBool,
    /// Their bytes that no proxy has counted.
    pub bytes: AtomicU64,
    /// For how long they have waited for room.
    pub stalled_ns: AtomicU64,
}

impl Session {
    /// The channel with this number, or all. A number that is no channel's gives none.
    pub(crate) fn channels(&self, channel: u32) -> Range<u32> {
        let count = self.runtime.config.channels;
        if channel == ALL_CHANNELS { 0..count } else { channel..channel.saturating_add(1).min(count) }
    }

    /// A number that changes whenever a channel's lists or the peer make progress.
    pub(crate) fn progress_mark(&self, channel: u32) -> u32 {
        let queues = [Some(self), self.twin().as_deref()].map(|session| {
            let session = session?;
            let activity = session.runtime.sides.host.peer(session.slot.index).activity().load(Order::SysRelaxed);
            Some(session.host_queue(channel).parts().2.wrapping_add(activity))
        });
        queues.into_iter().flatten().fold(self.lists(channel).steps.load(Ordering::Relaxed), u32::wrapping_add)
    }

    /// Waits for the lists that were started on a channel so far to be posted. `is_over` ends the wait.
    fn await_tickets(&self, channel: u32, mut is_over: impl FnMut() -> bool) -> Result<(), Status> {
        let (runtime, posts, started) = (&self.runtime, &self.lists(channel).posts, Instant::now());
        let ticket = posts.next();
        while !posts.is_due(ticket) {
            match () {
                () if runtime.aborted.load(Ordering::Relaxed) => return Err(Status::Aborted),
                () if is_over() => return Err(Status::TimedOut),
                () => runtime.proxy.idle(nanoseconds(started.elapsed())),
            }
        }
        Ok(())
    }

    /// What a flush of a channel, or of all, does first. It takes the time that this took off `timeout`.
    #[inline]
    pub(crate) fn await_lists_for_flush(&self, channel: u32, timeout: &mut Duration) -> Result<(), Status> {
        if !self.runtime.has_unposted_lists() {
            return Ok(());
        }
        let started = Instant::now();
        let is_over = || started.elapsed() >= *timeout;
        let posted = self.channels(channel).try_for_each(|channel| self.await_tickets(channel, is_over));
        *timeout = timeout.saturating_sub(started.elapsed());
        posted
    }

    /// What a signal or an atomic does first. It has a post's deadline, and fails the channel if that passes.
    #[inline]
    pub(crate) fn await_lists_for_signal(&self, channel: u32) -> Result<()> {
        if self.runtime.has_unposted_lists() && channel < self.runtime.config.channels {
            return self.await_lists_or_fail(channel);
        }
        Ok(())
    }

    #[cold]
    fn await_lists_or_fail(&self, channel: u32) -> Result<()> {
        let timeout = self.runtime.config.timeout;
        let (mut seen, mut since_progress) = (self.progress_mark(channel), Stopwatch::new(timeout));
        let has_stalled = || {
            let mark = self.progress_mark(channel);
            if std::mem::replace(&mut seen, mark) != mark {
                since_progress = Stopwatch::new(timeout);
            }
            since_progress.is_over()
        };
        self.await_tickets(channel, has_stalled).map_err(|status| {
            let error = Error::new(status, format_args!("{status}: {}", self.describe_backlog(channel)));
            self.fail_lists(channel, &error);
            error
        })
    }

    /// Fails one of the host's channels, so that no later signal vouches for a list that did not go out.
    pub(crate) fn fail_lists(&self, channel: u32, error: &Error) {
        self.lists(channel).has_lost.store(true, Ordering::Relaxed);
        for session in [Some(self), self.twin().as_deref()].into_iter().flatten() {
            if session.host_queue(channel).failure().is_none() {
                session.causes.lock().channels.entry(channel).or_insert_with(|| error.clone());
                _ = session.host_queue(channel).fail(error.status());
            }
        }
    }

    /// The first of these channels on which a list was given up, and the status that a flush must give for it.
    #[inline]
    pub(crate) fn lost_list(&self, channel: u32) -> Option<(u32, Status)> {
        // A thread that has seen the list's ticket served sees this too.
        let channel = self.channels(channel).find(|&channel| self.lists(channel).has_lost.load(Ordering::Relaxed))?;
        Some((channel, self.host_queue(channel).check().err().unwrap_or(Status::ChannelFailed)))
    }
}
