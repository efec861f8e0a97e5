//! A context's pool of requests, and their callbacks.

use std::collections::VecDeque;
use std::ffi::c_void;
use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use peal_device::internals::sys::before;

use super::session::Session;
use crate::sys::sync::Mutex;
use crate::{Result, Status};

/// What [`Context::progress`](crate::Context::progress) calls, once, when a [`Request`](crate::Request) completes.
/// It may post, and may drop requests.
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
    pub(crate) unsafe fn from_c(function: unsafe extern "C" fn(Status, *mut c_void), argument: *mut c_void) -> Self {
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

/// What a transfer has moved, and how long it took.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct RequestStats {
    /// The bytes of all its elements.
    pub bytes: u64,
    /// How many of its elements are not empty.
    pub elements: u64,
    /// From the start of its call until all of it was in the queue, or copied.
    pub posted: Option<Duration>,
    /// From the start of its call until progress found it complete.
    pub completed: Option<Duration>,
}

/// The WQEs below an index, on one of the host's queues.
pub(crate) struct QueueEnd {
    /// Weak, so that a request never keeps a disconnected peer's slot.
    pub session: Weak<Session>,
    pub channel: u32,
    pub end: u32,
}

impl QueueEnd {
    fn outcome(&self) -> Option<Status> {
        let Some(session) = self.session.upgrade() else { return Some(Status::PeerLost) };
        let queue = session.host_queue(self.channel);
        if queue.has_arrived(self.end) {
            return Some(Status::Ok);
        }
        // Once 2^31 later requests have been posted, `end` seems to lie ahead of them all.
        match queue.unfinished() {
            Some(posted) if !before(posted, self.end) => queue.outcome(self.end),
            _ => Some(Status::of(queue.check())),
        }
    }
}

/// What a transfer that has been posted waits for, in each of its channel's queues.
#[derive(Default)]
pub(crate) struct QueueEnds(pub [Option<QueueEnd>; 2]);

impl QueueEnds {
    pub fn is_empty(&self) -> bool {
        self.0.iter().all(Option::is_none)
    }

    /// The first failure, or `Ok`, once neither queue is still at work.
    pub fn outcome(&self) -> Option<Status> {
        let first_failure =
            |status, end: &QueueEnd| end.outcome().map(|own| if status == Status::Ok { own } else { status });
        self.0.iter().flatten().try_fold(Status::Ok, first_failure)
    }
}

/// A request that needs only progress.
struct Pending {
    index: u32,
    ends: QueueEnds,
    /// Its outcome, if those WQEs succeed.
    status: Status,
    callback: Option<Callback>,
}

struct RequestSlot {
    outcome: Option<Status>,
    /// Counts the application's handle, and the transfer or the [`Pending`] while there is one.
    holders: u8,
    started: Instant,
    stats: RequestStats,
}

struct RequestPool {
    /// It grows within its capacity, so that memory is touched only for as many as have been in use at once.
    slots: Vec<RequestSlot>,
    limit: usize,
    free: Vec<u32>,
    pending: VecDeque<Pending>,
}

impl RequestPool {
    fn slot(&mut self, index: u32) -> &mut RequestSlot {
        &mut self.slots[index as usize]
    }

    fn let_go(&mut self, index: u32) {
        self.slot(index).holders -= 1;
        if self.slot(index).holders == 0 {
            self.free.push(index);
        }
    }
}

/// It is allocated with the context.
pub(crate) struct Requests {
    pool: Mutex<RequestPool>,
    /// Set while any request is pending, so that an idle progress takes no lock. It changes only under the lock.
    may_have_pending: AtomicBool,
}

/// Publishes a request's outcome once its callback has returned or panicked.
struct Completing<'a>(&'a Requests, u32, Status);

impl Drop for Completing<'_> {
    fn drop(&mut self) {
        let mut pool = self.0.pool.lock();
        let slot = pool.slot(self.1);
        (slot.outcome, slot.stats.completed) = (Some(self.2), Some(slot.started.elapsed()));
        pool.let_go(self.1);
    }
}

impl Requests {
    pub fn new(limit: usize) -> Result<Self> {
        let mut pool = RequestPool { slots: Vec::new(), limit, free: Vec::new(), pending: VecDeque::new() };
        pool.slots.try_reserve_exact(limit)?;
        pool.free.try_reserve_exact(limit)?;
        pool.pending.try_reserve_exact(limit)?;
        Ok(Self { pool: Mutex::new(pool), may_have_pending: AtomicBool::new(false) })
    }

    /// Takes a slot for a handle, which must be [released](Self::release).
    pub fn take(&self, started: Instant, bytes: u64, elements: u64) -> Option<u32> {
        let stats = RequestStats { bytes, elements, ..RequestStats::default() };
        let (mut pool, slot) = (self.pool.lock(), RequestSlot { outcome: None, holders: 1, started, stats });
        if let Some(index) = pool.free.pop() {
            *pool.slot(index) = slot;
            return Some(index);
        }
        (pool.slots.len() < pool.limit).then(|| {
            pool.slots.push(slot);
            pool.slots.len() as u32 - 1
        })
    }

    /// Keeps a slot for its transfer, until that is [handed over](Self::hand_over).
    pub fn hold(&self, index: u32) {
        self.pool.lock().slot(index).holders += 1;
    }

    pub fn note_posted(&self, index: u32) {
        let mut pool = self.pool.lock();
        let slot = pool.slot(index);
        slot.stats.posted = Some(slot.started.elapsed());
    }

    /// Leaves a held request to progress, which completes it once those WQEs have finished.
    pub fn hand_over(&self, index: u32, ends: QueueEnds, status: Status, callback: Option<Callback>) {
        let mut pool = self.pool.lock();
        let slot = pool.slot(index);
        if status == Status::Ok {
            slot.stats.posted.get_or_insert_with(|| slot.started.elapsed());
        }
        match slot.holders == 1 && callback.is_none() {
            true => pool.let_go(index),
            false => self.add_pending(&mut pool, Pending { index, ends, status, callback }),
        }
    }

    fn add_pending(&self, pool: &mut RequestPool, pending: Pending) {
        pool.pending.push_back(pending);
        self.may_have_pending.store(true, Ordering::Relaxed);
    }

    /// Gives up a handle.
    pub fn release(&self, index: u32) {
        let mut pool = self.pool.lock();
        // Without a callback nobody can learn the outcome, so free the slot now and not in `progress`. The search
        // starts at the newest request, which is the likeliest match.
        if pool.slot(index).holders == 2
            && let Some(position) = pool.pending.iter().rposition(|pending| pending.index == index)
            && pool.pending[position].callback.is_none()
        {
            pool.pending.remove(position);
            pool.let_go(index);
        }
        pool.let_go(index);
    }

    pub fn outcome(&self, index: u32) -> Option<Status> {
        self.pool.lock().slot(index).outcome
    }

    pub fn stats(&self, index: u32) -> RequestStats {
        self.pool.lock().slot(index).stats
    }

    /// Records which requests have succeeded, before a session ends and its queues can no longer be read.
    pub fn note_successes(&self, session: &Arc<Session>) {
        let mut pool = self.pool.lock();
        for end in pool.pending.iter_mut().flat_map(|pending| &mut pending.ends.0) {
            end.take_if(|end| end.session.as_ptr() == Arc::as_ptr(session) && end.outcome() == Some(Status::Ok));
        }
    }

    /// Visits only as many requests as are pending now, so it terminates however many the callbacks post. No lock is
    /// held around a callback.
    pub fn progress(&self) -> usize {
        if !self.may_have_pending.load(Ordering::Relaxed) {
            return 0;
        }
        let (mut pool, mut completed) = (self.pool.lock(), 0);
        for _ in 0..pool.pending.len() {
            let Some(pending) = pool.pending.pop_front() else { break };
            // Looking at its queues may drop the last reference to their session, which takes other locks.
            drop(pool);
            let Some(status) = pending.ends.outcome() else {
                pool = self.pool.lock();
                self.add_pending(&mut pool, pending);
                continue;
            };
            self.complete(pending, status);
            (pool, completed) = (self.pool.lock(), completed + 1);
        }
        self.may_have_pending.store(!pool.pending.is_empty(), Ordering::Relaxed);
        completed
    }

    /// For a request whose WQEs have finished with `status`.
    fn complete(&self, pending: Pending, status: Status) {
        let status = if status == Status::Ok { pending.status } else { status };
        let _completing = Completing(self, pending.index, status);
        if let Some(callback) = pending.callback {
            callback.call(status);
        }
    }
}
