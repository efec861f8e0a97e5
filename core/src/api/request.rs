//! Lists that are not complete when their call returns, and their callbacks.

use std::collections::VecDeque;
use std::ffi::c_void;
use std::fmt;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use peal_device::internals::sys::before;

use super::Context;
use crate::proto::layout::Id;
use crate::queues::Ids;
use crate::runtime::session::Session;
use crate::sys::stopwatch::nanoseconds;
use crate::sys::sync::Mutex;
use crate::{Result, Status};

/// What [`Context::progress`] calls, once, when a [`Request`] completes. It may post, and may drop requests.
#[derive(Clone)]
pub struct Callback {
    function: CallbackFn,
    tag: u64,
}

#[derive(Clone)]
enum CallbackFn {
    Rust(Arc<dyn Fn(Status, u64) + Send + Sync>),
    C(unsafe extern "C" fn(Status, *mut c_void)),
}

impl Callback {
    /// Calls `function` with the outcome and a tag, at first 0. Only this allocates: make one, and [tag](Self::tagged)
    /// it for each list.
    pub fn new(function: impl Fn(Status, u64) + Send + Sync + 'static) -> Self {
        Self { function: CallbackFn::Rust(Arc::new(function)), tag: 0 }
    }

    /// The same function with this tag.
    #[must_use]
    pub fn tagged(&self, tag: u64) -> Self {
        Self { tag, ..self.clone() }
    }

    /// # Safety
    /// Any thread may call `function` with `argument`, until the request has completed.
    pub(super) unsafe fn from_c(function: unsafe extern "C" fn(Status, *mut c_void), argument: *mut c_void) -> Self {
        Self { function: CallbackFn::C(function), tag: argument as u64 }
    }

    fn call(self, status: Status) {
        match self.function {
            CallbackFn::Rust(function) => function(status, self.tag),
            // SAFETY: the caller of `from_c` lets any thread make this call.
            CallbackFn::C(function) => unsafe { function(status, self.tag as *mut c_void) },
        }
    }
}

impl fmt::Debug for Callback {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Callback").field("tag", &self.tag).finish_non_exhaustive()
    }
}

struct Pending {
    id: Id,
    /// Weak, so that a request never keeps a disconnected peer's slot.
    session: Weak<Session>,
    channel: u32,
    /// The request completes once the host's queue has finished the WQEs below this index, if there is one.
    end: Option<u32>,
    callback: Option<Callback>,
}

impl Pending {
    fn outcome(&self) -> Option<Status> {
        let Some(end) = self.end else { return Some(Status::Ok) };
        let Some(session) = self.session.upgrade() else { return Some(Status::PeerLost) };
        let queue = session.host_queue(self.channel);
        if queue.has_arrived(end) {
            return Some(Status::Ok);
        }
        // Once 2^31 later requests have been posted, `end` seems to lie ahead of them all.
        match queue.unfinished() {
            Some(posted) if !before(posted, end) => queue.outcome(end),
            _ => Some(Status::of(queue.check())),
        }
    }
}

#[derive(Clone, Copy, Default)]
struct RequestSlot {
    outcome: Option<Status>,
    /// Counts the [`Request`], and its [`Pending`] while there is one.
    holders: u8,
}

struct RequestPool {
    ids: Ids,
    slots: Vec<RequestSlot>,
    pending: VecDeque<Pending>,
}

impl RequestPool {
    fn slot(&mut self, id: Id) -> &mut RequestSlot {
        &mut self.slots[id.index as usize]
    }

    fn let_go(&mut self, id: Id) {
        self.slot(id).holders -= 1;
        if self.slot(id).holders == 0 {
            self.ids.give_back(id);
        }
    }
}

/// A context's pool of requests, which is allocated with the context.
pub(crate) struct Requests(Mutex<RequestPool>);

/// Publishes a request's outcome once its callback has returned or panicked.
struct Completing<'a>(&'a Requests, Id, Status);

impl Drop for Completing<'_> {
    fn drop(&mut self) {
        let mut pool = self.0.0.lock();
        pool.slot(self.1).outcome = Some(self.2);
        pool.let_go(self.1);
    }
}

impl Requests {
    pub fn new(capacity: u32) -> Result<Self> {
        let mut pool =
            RequestPool { ids: Ids::new(capacity, "PEAL_REQUESTS")?, slots: Vec::new(), pending: VecDeque::new() };
        pool.slots.try_reserve_exact(capacity as usize)?;
        pool.pending.try_reserve_exact(capacity as usize)?;
        pool.slots.resize(capacity as usize, RequestSlot::default());
        Ok(Self(Mutex::new(pool)))
    }

    /// Records which requests have succeeded, before a session ends and its queues can no longer be read.
    pub fn note_successes(&self, session: &Arc<Session>) {
        let mut pool = self.0.lock();
        let ours = pool.pending.iter_mut().filter(|pending| pending.session.as_ptr() == Arc::as_ptr(session));
        ours.filter(|pending| pending.outcome() == Some(Status::Ok)).for_each(|pending| pending.end = None);
    }

    /// Visits only as many requests as are pending now, so it terminates however many the callbacks post. No lock is
    /// held around a callback.
    pub fn progress(&self) -> usize {
        let (waiting, mut completed) = (self.0.lock().pending.len(), 0);
        for _ in 0..waiting {
            let Some(pending) = self.0.lock().pending.pop_front() else { break };
            let Some(status) = pending.outcome() else {
                self.0.lock().pending.push_back(pending);
                continue;
            };
            let _completing = Completing(self, pending.id, status);
            if let Some(callback) = pending.callback {
                callback.call(status);
            }
            completed += 1;
        }
        completed
    }
}

/// A list whose sources may still be in use. It completes in a call of [`Context::progress`], and no sooner.
///
/// It holds one of the context's `requests` until it is dropped and its callback, if it has one, has run. Dropping it
/// cancels nothing: its callback still runs, at the latest when the context ends.
pub struct Request {
    id: Id,
    session: Weak<Session>,
    channel: u32,
    context: Context,
}

impl Request {
    /// Takes one from the pool. It is inert until [`Request::start`].
    pub(super) fn reserve(context: &Context, session: &Arc<Session>, channel: u32) -> Result<Self> {
        let mut pool = context.requests().0.lock();
        let id = pool.ids.take().map_err(|error| error.during("the context's requests"))?;
        *pool.slot(id) = RequestSlot { outcome: None, holders: 1 };
        Ok(Self { id, session: Arc::downgrade(session), channel, context: context.clone() })
    }

    /// Makes the request complete once the channel's WQEs below `end` have, or with no `end`, at the next progress.
    pub(super) fn start(self, end: Option<u32>, callback: Option<Callback>) -> Self {
        let mut pool = self.context.requests().0.lock();
        pool.slot(self.id).holders += 1;
        let (id, session, channel) = (self.id, self.session.clone(), self.channel);
        pool.pending.push_back(Pending { id, session, channel, end, callback });
        drop(pool);
        self
    }

    /// Its outcome, once it has completed and its callback has returned. This makes no progress.
    pub fn outcome(&self) -> Option<Result<()>> {
        if let Err(inherited) = self.context.runtime().owner.check() {
            return Some(Err(inherited));
        }
        let status = self.context.requests().0.lock().slot(self.id).outcome?;
        Some(status.into_result().map_err(|status| match self.session.upgrade() {
            Some(session) => session.explain(status, self.channel, session.path),
            None => status.into(),
        }))
    }

    /// Calls [`Context::progress`] until it has completed. Timing out harms nothing.
    pub fn wait(&self, timeout: Duration) -> Result<()> {
        let (runtime, started) = (self.context.runtime(), Instant::now());
        loop {
            let waited = started.elapsed();
            self.context.progress();
            match self.outcome() {
                Some(outcome) => return outcome,
                None if runtime.aborted.load(Ordering::Relaxed) => return Err(Status::Aborted.into()),
                None if waited >= timeout => return Err(Status::TimedOut.into()),
                None => runtime.proxy.idle(nanoseconds(waited)),
            }
        }
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        if self.context.runtime().owner.is_ancestor() {
            return;
        }
        let mut pool = self.context.requests().0.lock();
        // Without a callback nobody can learn the outcome, so free the slot now and not in `progress`. The search
        // starts at the newest request, which is the likeliest match.
        if pool.slot(self.id).holders == 2
            && let Some(position) = pool.pending.iter().rposition(|pending| pending.id == self.id)
            && pool.pending[position].callback.is_none()
        {
            pool.pending.remove(position);
            pool.let_go(self.id);
        }
        pool.let_go(self.id);
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").field("outcome", &self.outcome()).finish_non_exhaustive()
    }
}

impl Context {
    /// Completes the [requests](Request) whose sources are free or whose channel has failed, runs their callbacks on
    /// this thread, and returns how many they were. It never waits, and data moves without it.
    pub fn progress(&self) -> usize {
        if self.runtime().owner.is_ancestor() { 0 } else { self.requests().progress() }
    }
}
