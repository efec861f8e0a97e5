//! What a context can tell of its failed waits and its channels, while kernels run.

use std::time::Duration;

use peal_device::internals::failure_log::Awaited;
use serde_json::json;

use super::{Connection, Context};
use crate::runtime::counters::Counters;
use crate::runtime::diagnosis::diagnose;
use crate::runtime::failed_waits::FailedWait;
use crate::{Error, Result, Status};

impl Context {
    /// The last 16 waits of host threads that have failed, and then those of the GPU's, each oldest first. A wait with a
    /// timeout of 0 leaves no record.
    pub fn failed_waits(&self) -> Result<Vec<FailedWait>> {
        self.runtime().owner.check()?;
        Ok([false, true].map(|on_gpu| self.sessions().failed_waits(on_gpu)).concat())
    }

    /// Says in words why this rank may be stuck: a line for each [failed wait](Context::failed_waits), and one for each
    /// peer that has failed, does not answer, or has deferred posts that were never rung. It asks every peer, and gives
    /// them half a second to answer.
    pub fn diagnose(&self) -> Result<String> {
        self.runtime().owner.check().and_then(|()| diagnose(self.sessions(), self.control()))
    }

    /// The [counters](Connection::counters) of every connection, as one line of JSON.
    pub fn counters_json(&self) -> Result<String> {
        self.runtime().owner.check()?;
        let (mut sessions, mut peers) = (self.sessions().open(), Vec::new());
        sessions.sort_by_key(|session| session.outbound.id());
        for session in sessions.iter().filter(|session| !session.is_fallback()) {
            let channel = |Counters { posted, completed, deferred, bytes, stalled }| {
                let stalled_ns = stalled.as_nanos() as u64;
                json!({ "posted": posted, "completed": completed, "deferred": deferred, "bytes": bytes, "stalled_ns": stalled_ns })
            };
            let (name, path) = (session.outbound.name(), session.path.name());
            let channels = Vec::from_iter(session.counters()?.into_iter().map(channel));
            peers.push(json!({ "name": name, "rank": session.rank.get(), "path": path, "channels": channels }));
        }
        Ok(json!({ "name": self.name(), "peers": peers }).to_string())
    }

    /// The error of a host thread's wait. A poll gets only its status.
    pub(super) fn explain_wait(&self, status: Status, awaited: Awaited, timeout: Duration) -> Error {
        if timeout.is_zero() {
            return status.into();
        }
        let wait = self.sessions().resolve(&[], status, None, awaited);
        self.with_unrung(Error::new(status, wait), false)
    }

    /// Adds the posts that this rank has deferred and never rung. Looking at the GPU's queues takes a copy by the driver.
    pub(super) fn with_unrung(&self, error: Error, with_gpu: bool) -> Error {
        let add = |error: Error, unrung| Error::new(error.status(), format_args!("{error}; {unrung}"));
        self.sessions().describe_unrung(with_gpu).into_iter().take(3).fold(error, add)
    }
}

impl Connection {
    /// What has gone over one of its channels.
    pub fn counters(&self, channel: u32) -> Result<Counters> {
        self.session.runtime.owner.check().and_then(|()| self.session.check_channel(channel))?;
        Ok(self.session.counters()?[channel as usize])
    }
}
