//! Why a session's channels have failed, and making sure that every lost operation is reported once.

use std::sync::Arc;
use std::time::Instant;

use super::drain::Drain;
use super::session::Session;
use super::transfer::Used;
use super::transfers::Transfers;
use super::work_queue::log_failure;
use crate::sys::stopwatch::{Stopwatch, nanoseconds};
use crate::{ALL_CHANNELS, Error, Path, Result, Status};

/// Why a channel has failed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Failure {
    /// Which of the peer's channels.
    pub channel: u32,
    /// The cause.
    pub status: Status,
    /// The cause in words.
    pub message: String,
}

/// Waits for all that was posted to these peers of one context. Fails if some of it has not arrived, unless a call has
/// said so before.
pub(crate) fn deliver(transfers: &Transfers, sessions: &[Arc<Session>]) -> Result<()> {
    let Some(Session { runtime, .. }) = sessions.first().map(Arc::as_ref) else { return Ok(()) };
    transfers.settle_or_fail(Used::Sessions(sessions));
    let is_settled = Drain::of(sessions, |_| true)?.wait(runtime, runtime.config.timeout)?;
    let mut patience = Stopwatch::new(runtime.config.timeout);
    let report = |session: &Arc<Session>| {
        let posted = session.report_lost_operations(is_settled).and_then(|()| session.report_lost_list());
        posted.and_then(|()| session.await_receipts(&mut patience))
    };
    sessions.iter().map(report).fold(Ok(()), Result::and)
}

impl Session {
    fn report_lost_list(&self) -> Result<()> {
        let is_reported = |&(channel, status): &(u32, Status)| {
            let causes = self.causes.lock();
            causes.reported.contains(&channel) || status == Status::PeerLost && causes.is_loss_reported
        };
        let mut lost = self.channels(ALL_CHANNELS).filter_map(|channel| self.lost_list(channel));
        let Some((channel, status)) = lost.find(|lost| !self.is_fallback() && !is_reported(lost)) else {
            return Ok(());
        };
        let status = self.host_queue(channel).failure().unwrap_or(status);
        let (peer, cause) = (self.label(), self.report(status, channel));
        Err(Error::new(status, format_args!("a list on channel {channel} to {peer} did not arrive: {cause}")))
    }

    /// Waits until the notifications that were sent have reached the peer's mailbox.
    fn await_receipts(&self, patience: &mut Stopwatch) -> Result<()> {
        let started = Instant::now();
        loop {
            // The end is read first, since receipts come before it.
            let (ended, (received, sent)) = (self.outbound.check(), self.outbound.notifications());
            let why = match ended {
                _ if received == sent => return Ok(()),
                Err(_) if std::mem::replace(&mut self.causes.lock().is_loss_reported, true) => return Ok(()),
                Err(why) => why,
                Ok(()) if self.lost_list(ALL_CHANNELS).is_some() => return Ok(()),
                Ok(()) if patience.is_over() => Error::new(Status::TimedOut, "it did not answer within PEAL_TIMEOUT"),
                Ok(()) => {
                    self.runtime.proxy.idle(nanoseconds(started.elapsed()));
                    continue;
                }
            };
            return Err(why.during(format_args!("notifications to {} may not have arrived", self.label())));
        }
    }

    /// With `is_settled`, unfinished WQEs on a healthy channel were posted after the wait began, and are not lost.
    fn report_lost_operations(&self, is_settled: bool) -> Result<()> {
        self.poll_cq_errors()?;
        let queues = self.runtime.sides.try_map(|side| side.snapshots(self.slot.index))?;
        let queues = || queues.iter().flat_map(|side| (0..).zip(side));
        let lost = {
            let causes = self.causes.lock();
            let is_loss_reported = causes.is_loss_reported
                || queues().any(|(_, queue)| queue.is_reported && queue.failure == Some(Status::PeerLost));
            queues().filter(|(_, queue)| queue.finished != queue.reserved && !queue.is_flushed).find(
                |(channel, queue)| match queue.failure {
                    None => !is_settled,
                    Some(Status::PeerLost) => !is_loss_reported,
                    Some(_) => !queue.is_reported && !causes.reported.contains(channel),
                },
            )
        };
        let Some((channel, queue)) = lost else { return Ok(()) };
        let stalled = || format!("the peer made no progress for PEAL_TIMEOUT ({:?})", self.runtime.config.timeout);
        let cause = queue.failure.map_or_else(stalled, |status| self.report(status, channel));
        let (peer, path) = (self.label(), self.path);
        let why = format_args!("operations on channel {channel} to {peer} over {path} did not arrive: {cause}");
        Err(Error::new(queue.failure.unwrap_or(Status::TimedOut), why))
    }

    /// The first channel that has failed, for kernels or for host threads, and why.
    pub(crate) fn first_failure(&self) -> Result<Option<Failure>> {
        self.poll_cq_errors()?;
        let found = self.runtime.sides.try_map(|side| side.first_failure(self.slot.index))?;
        let first = found.iter().flatten().min_by_key(|(channel, _)| *channel);
        Ok(first.map(|&(channel, status)| Failure { channel, status, message: self.report(status, channel) }))
    }

    /// Whether this channel of the host's threads has failed, or with [`ALL_CHANNELS`] any.
    pub(crate) fn has_failed_on_host(&self, channel: u32) -> bool {
        self.channels(channel).any(|channel| self.host_queue(channel).failure().is_some())
    }

    /// Fails the channels that have an error CQE, and records why. No proxy polls those CQs.
    fn poll_cq_errors(&self) -> Result<()> {
        for (on_gpu, channel, error) in self.endpoint.poll_errors()? {
            self.runtime.sides.of_threads(on_gpu).fail_channel(self.slot.index, channel, error.status())?;
            self.causes.lock().channels.entry(channel).or_insert(error);
        }
        Ok(())
    }

    /// Why a channel failed with this status. It also records that the failure has been reported.
    fn report(&self, status: Status, channel: u32) -> String {
        // The control thread fails the queues before a job records the cause, so ask the control connection too.
        let (ended, mut causes) = (self.outbound.check().err(), self.causes.lock());
        causes.reported.insert(channel);
        causes.is_loss_reported |= status == Status::PeerLost;
        let link = causes.link.as_ref().or(ended.as_ref());
        // If a posting thread failed the channel, a later error from the proxy or the NIC is not the cause.
        let of_channel =
            causes.channels.get(&channel).filter(|_| !matches!(status, Status::TimedOut | Status::Aborted));
        let recorded = if status == Status::PeerLost { link } else { of_channel };
        match (recorded, status) {
            (Some(error), Status::PeerLost) => format!("{status}: {error}"),
            (Some(error), _) => error.to_string(),
            (None, Status::TimedOut) => {
                format!(
                    "a post waited for a peer that made no progress for PEAL_TIMEOUT ({:?})",
                    self.runtime.config.timeout
                )
            }
            (None, _) => status.to_string(),
        }
    }

    /// What the host's threads have outstanding on a channel, or on the first channel that has anything.
    pub(crate) fn describe_backlog(&self, channel: u32) -> String {
        let counts = |channel| {
            let queue = self.host_queue(channel);
            (channel, queue.reserved().wrapping_sub(queue.parts().2), self.lists(channel).posts.waiting())
        };
        let (peer, path) = (self.label(), self.path);
        let is_notifying = self.channels(channel).any(|channel| self.lists(channel).notifications.waiting() != 0);
        let is_settled = |channel| self.host_queue(channel).outcome(self.host_queue(channel).reserved()).is_some();
        if is_notifying && self.channels(channel).all(|it| is_settled(it) && self.lists(it).posts.waiting() == 0) {
            return format!("a list's notification waits for {peer} to make room in its mailbox");
        }
        match self.channels(channel).map(counts).find(|&(_, requests, lists)| requests | lists != 0) {
            Some((channel, requests, lists)) => format!(
                "channel {channel} to {peer} over {path} has {requests} requests that have not completed, and {lists} \
                 lists that wait to be posted"
            ),
            None => format!("waiting for {peer}"),
        }
    }

    /// The error of a host operation that took `path` on one of this peer's channels.
    pub(crate) fn explain(&self, status: Status, channel: u32, path: Path) -> Error {
        let is_channels = || self.causes.lock().channels.get(&channel).is_some_and(|cause| cause.status() == status);
        match status {
            Status::TimedOut | Status::Aborted => {
                Error::new(status, format_args!("{status}: {}", self.describe_backlog(channel)))
            }
            _ if matches!(status, Status::PeerLost | Status::RemoteAccess | Status::ChannelFailed) || is_channels() => {
                log_failure(self.poll_cq_errors());
                let failed = self.runtime.sides.host.first_failure(self.slot.index).ok().flatten();
                let channel = failed.filter(|_| channel == ALL_CHANNELS).map_or(channel, |(first, _)| first);
                let cause = self.report(status, channel);
                Error::new(status, format_args!("channel {channel} to {} over {path}: {cause}", self.label()))
            }
            Status::BadChannel => {
                let channels = self.runtime.config.channels;
                Error::new(status, format_args!("there is no channel {channel}: PEAL_CHANNELS is {channels}"))
            }
            _ => status.into(),
        }
    }
}
