//! Lists that are not complete when their call returns.

use std::fmt;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::Context;
use crate::runtime::copier::ListSize;
use crate::runtime::requests::RequestStats;
use crate::runtime::session::Session;
use crate::sys::profiler;
use crate::sys::stopwatch::nanoseconds;
use crate::{Error, Result, Status};

/// A list that is not complete. It completes in a call of [`Context::progress`], and no sooner, whatever later lists do.
///
/// It holds one of the context's `requests` until it is dropped, its list has been posted, and its callback, if it has
/// one, has run. Dropping it cancels nothing: its callback still runs, at the latest when the context ends.
pub struct Request {
    pub(super) index: u32,
    session: Weak<Session>,
    channel: u32,
    context: Context,
}

impl Request {
    /// Takes one from the pool. It is inert until the pool is told to hold it.
    pub(super) fn reserve(
        context: &Context,
        (session, channel): (&Arc<Session>, u32),
        started: Instant,
        size: ListSize,
    ) -> Result<Self> {
        let (requests, limit) = (&context.runtime().requests, context.config().requests);
        let index = context.transfers().wait_for_room(
            || Ok(requests.take(started, size.bytes, size.count.into())),
            || format!("all {limit} of the context's requests are in use; release one, or raise PEAL_REQUESTS"),
        )?;
        Ok(Self { index, session: Arc::downgrade(session), channel, context: context.clone() })
    }

    fn explain(&self, status: Status) -> Error {
        let Some(session) = self.session.upgrade() else { return status.into() };
        let has_failed = |session: &Arc<Session>| session.has_failed_on_host(self.channel);
        let session = session.twin().filter(|twin| !has_failed(&session) && has_failed(twin)).unwrap_or(session);
        session.explain(status, self.channel, session.path)
    }

    /// Its outcome, once it has completed and its callback has returned. This makes no progress.
    pub fn outcome(&self) -> Option<Result<()>> {
        if let Err(inherited) = self.context.runtime().owner.check() {
            return Some(Err(inherited));
        }
        let status = self.context.runtime().requests.outcome(self.index)?;
        Some(status.into_result().map_err(|status| self.explain(status)))
    }

    /// Its size, and its times so far.
    pub fn stats(&self) -> Result<RequestStats> {
        self.context.runtime().owner.check().map(|()| self.context.runtime().requests.stats(self.index))
    }

    /// Calls [`Context::progress`] until it has completed. Timing out harms nothing.
    pub fn wait(&self, timeout: Duration) -> Result<()> {
        Self::wait_any([self], timeout).and_then(|_| self.outcome().unwrap_or(Ok(())))
    }

    /// Calls [`Context::progress`] until one of the requests has completed, well or not, and gives the position of the
    /// first that has. Timing out harms nothing.
    pub fn wait_any<'a>(requests: impl IntoIterator<Item = &'a Self> + Clone, timeout: Duration) -> Result<usize> {
        let none = || Error::new(Status::InvalidArgument, "there is no request to wait for");
        let first = requests.clone().into_iter().next().ok_or_else(none)?;
        let (started, _range) = (Instant::now(), profiler::range("request wait"));
        loop {
            let (waited, mut progressed, mut is_aborted) = (started.elapsed(), None, false);
            for (position, request) in requests.clone().into_iter().enumerate() {
                let own = request.context.runtime();
                own.owner.check()?;
                if progressed.replace(Arc::as_ptr(own)) != Some(Arc::as_ptr(own)) {
                    own.requests.progress();
                    is_aborted |= own.aborted.load(Ordering::Relaxed);
                }
                if own.requests.outcome(request.index).is_some() {
                    return Ok(position);
                }
            }
            match () {
                () if is_aborted => return Err(first.explain(Status::Aborted)),
                () if waited >= timeout => return Err(first.explain(Status::TimedOut)),
                () => first.context.transfers().idle(nanoseconds(waited)),
            }
        }
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        if !self.context.runtime().owner.is_ancestor() {
            self.context.runtime().requests.release(self.index);
        }
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").field("outcome", &self.outcome()).finish_non_exhaustive()
    }
}

impl Context {
    /// Completes the [requests](Request) that are done or whose channel has failed, runs their callbacks on this thread,
    /// and returns how many they were. It never waits, and data moves without it.
    pub fn progress(&self) -> usize {
        if self.runtime().owner.is_ancestor() { 0 } else { self.runtime().requests.progress() }
    }
}
