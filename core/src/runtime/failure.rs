//! Why a session's channels have failed, and making sure that every lost operation is reported once.

use std::sync::Arc;

use super::drain::Drain;
use super::session::Session;
use super::work_queue::log_failure;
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
pub(crate) fn deliver(sessions: &[Arc<Session>]) -> Result<()> {
    let Some(Session { runtime, .. }) = sessions.first().map(Arc::as_ref) else { return Ok(()) };
    let is_settled = Drain::of(sessions, |_| true)?.wait(runtime, runtime.config.timeout)?;
    sessions.iter().map(|session| session.report_lost_operations(is_settled)).fold(Ok(()), Result::and)
}

impl Session {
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
        let Self { slot, path, .. } = self;
        let why =
            format_args!("operations on channel {channel} to peer {} over {path} did not arrive: {cause}", slot.index);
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
        let mut channels = (0..self.runtime.config.channels).filter(|&nth| [nth, ALL_CHANNELS].contains(&channel));
        channels.any(|channel| self.host_queue(channel).failure().is_some())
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

    /// The error of a host operation that took `path` on one of this peer's channels.
    pub(crate) fn explain(&self, status: Status, channel: u32, path: Path) -> Error {
        match status {
            Status::PeerLost | Status::RemoteAccess | Status::ChannelFailed => {
                log_failure(self.poll_cq_errors());
                let failed = self.runtime.sides.host.first_failure(self.slot.index).ok().flatten();
                let channel = failed.filter(|_| channel == ALL_CHANNELS).map_or(channel, |(first, _)| first);
                let cause = self.report(status, channel);
                Error::new(status, format_args!("channel {channel} to peer {} over {path}: {cause}", self.slot.index))
            }
            Status::BadChannel => {
                let channels = self.runtime.config.channels;
                Error::new(status, format_args!("there is no channel {channel}: PEAL_CHANNELS is {channels}"))
            }
            _ => status.into(),
        }
    }
}
