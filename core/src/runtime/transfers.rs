//! The lists that outlast their calls, and the thread that feeds them in.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use peal_device::internals::sys::now_ns;

use super::copier::Advance;
use super::drain::WHILE_ABORTED;
use super::resources::Runtime;
use super::transfer::{QueuedTransfer, Transfer, Used};
use crate::sys::stopwatch::{Stopwatch, nanoseconds};
use crate::sys::sync::{Mutex, MutexGuard};
use crate::sys::thread::{StopFlag, Worker};
use crate::{Error, Result, Status};

/// A wait spins for this long while a kernel copies, since a sleep would add to a short list's time.
const COPY_SPIN_NS: u64 = 5_000_000;
/// At a limit, a new list waits for room only while the others have made progress within this time.
const STALL_NS: u64 = 100_000_000;

pub(crate) struct Transfers {
    runtime: Arc<Runtime>,
    /// Those that the thread has yet to see. Callers take only this lock, and so never wait for a copy.
    incoming: Mutex<Vec<QueuedTransfer>>,
    /// In the order of their calls.
    active: Mutex<Vec<QueuedTransfer>>,
    /// Counts the threads that wait for that lock. The mutex is not fair, so a busy thread would starve them.
    wanted: AtomicU32,
    /// How many there are in both.
    count: AtomicU32,
    progressed_at_ns: AtomicU64,
    is_copying: AtomicBool,
}

impl Transfers {
    pub fn new(runtime: &Arc<Runtime>) -> Result<Arc<Self>> {
        let [mut incoming, mut active] = [Vec::new(), Vec::new()];
        incoming.try_reserve_exact(runtime.config.requests as usize)?;
        // A transfer gives up its request a moment before it leaves.
        active.try_reserve_exact(runtime.config.requests as usize + 1)?;
        Ok(Arc::new(Self {
            runtime: runtime.clone(),
            incoming: Mutex::new(incoming),
            active: Mutex::new(active),
            wanted: AtomicU32::new(0),
            count: AtomicU32::new(0),
            progressed_at_ns: AtomicU64::new(0),
            is_copying: AtomicBool::new(false),
        }))
    }

    /// Starts the thread, which must be unparked after each [`Transfers::add`].
    pub fn start(self: &Arc<Self>) -> Result<Worker> {
        let transfers = self.clone();
        Worker::spawn("peal-lists", || {}, move |stop| transfers.run(&stop))
    }

    pub fn add(&self, transfer: Transfer, request: u32) {
        // Tickets are taken under the lock, so that their order is that of the vectors.
        let mut incoming = self.incoming.lock();
        incoming.push(QueuedTransfer::new(transfer, request));
        if self.count.fetch_add(1, Ordering::Relaxed) == 0 {
            self.progressed_at_ns.store(now_ns(), Ordering::Relaxed);
        }
    }

    fn is_empty(&self) -> bool {
        // Pairs with the release in `run`: those that have left touch nothing more.
        self.count.load(Ordering::Acquire) == 0
    }

    fn lock_all(&self) -> MutexGuard<'_, Vec<QueuedTransfer>> {
        self.wanted.fetch_add(1, Ordering::Relaxed);
        let mut active = self.active.lock();
        self.wanted.fetch_sub(1, Ordering::Relaxed);
        active.append(&mut self.incoming.lock());
        active
    }

    fn run(&self, stop: &StopFlag) {
        let mut looked_at = now_ns();
        while !stop.is_set() {
            if self.is_empty() {
                thread::park();
                looked_at = now_ns();
                continue;
            } else if self.wanted.load(Ordering::Relaxed) != 0 {
                thread::yield_now();
                continue;
            }
            let (mut active, now, mut has_worked) = (self.lock_all(), now_ns(), false);
            let (before, waited_ns) = (active.len(), now - std::mem::replace(&mut looked_at, now));
            active.retain_mut(|transfer| {
                let advance = transfer.advance(waited_ns);
                has_worked |= advance != Advance::Waiting;
                advance != Advance::Finished
            });
            self.count.fetch_sub((before - active.len()) as u32, Ordering::Release);
            self.is_copying.store(active.iter().any(QueuedTransfer::is_copying), Ordering::Relaxed);
            drop(active);
            match has_worked {
                true => self.progressed_at_ns.store(now_ns(), Ordering::Relaxed),
                false => self.idle(now.saturating_sub(self.progressed_at_ns.load(Ordering::Relaxed))),
            }
        }
    }

    /// What a thread does between the polls of a wait for a list.
    pub fn idle(&self, waited_ns: u64) {
        if waited_ns < COPY_SPIN_NS && self.is_copying.load(Ordering::Relaxed) {
            thread::yield_now();
        } else {
            self.runtime.proxy.idle(waited_ns);
        }
    }

    /// Repeats `take` until it gives what a list needs, for as long as other lists make progress and so may give some
    /// back. `limit` words the error.
    pub fn wait_for_room<T>(
        &self,
        mut take: impl FnMut() -> Result<Option<T>>,
        limit: impl Fn() -> String,
    ) -> Result<T> {
        let mut started = None;
        loop {
            // This is read first, since the last list may end meanwhile.
            let is_stalled = self.is_empty() || {
                let stalled_ns = now_ns().saturating_sub(self.progressed_at_ns.load(Ordering::Relaxed));
                stalled_ns >= STALL_NS
            };
            match take()? {
                Some(taken) => return Ok(taken),
                None if is_stalled => return Err(Error::new(Status::LimitReached, limit())),
                None => self.runtime.proxy.idle(nanoseconds(started.get_or_insert_with(Instant::now).elapsed())),
            }
        }
    }

    /// Waits until no transfer uses something, and says whether that came about before their peers stalled for
    /// `timeout`.
    pub fn settle(&self, used: Used, timeout: Duration) -> bool {
        if self.is_empty() {
            return true;
        }
        let (started, mut seen, mut since_progress) = (Instant::now(), None, Stopwatch::new(timeout));
        loop {
            let active = self.lock_all();
            let users = active.iter().filter(|transfer| transfer.uses(used)).map(QueuedTransfer::channel);
            let Some(mark) = users.map(|(session, channel)| session.progress_mark(channel)).reduce(u32::wrapping_add)
            else {
                return true;
            };
            drop(active);
            if seen.replace(mark) != Some(mark) {
                since_progress = Stopwatch::new(timeout);
            }
            let stalled = since_progress.elapsed();
            if stalled >= timeout || self.runtime.aborted.load(Ordering::Relaxed) && stalled >= WHILE_ABORTED {
                return false;
            }
            self.runtime.proxy.idle(nanoseconds(started.elapsed()));
        }
    }

    /// The same with a post's deadline. If that passes, their channels fail, as they would have under a post that
    /// waited. On return no transfer uses it.
    pub fn settle_or_fail(&self, used: Used) {
        while !self.settle(used, self.runtime.config.timeout) {
            let timeout = self.runtime.config.timeout;
            let why = format_args!("a list waited for a peer that made no progress for PEAL_TIMEOUT ({timeout:?})");
            let (error, active) = (Error::new(Status::TimedOut, why), self.lock_all());
            for (session, channel) in active.iter().filter(|it| it.uses(used)).map(QueuedTransfer::channel) {
                session.fail_lists(channel, &error);
            }
        }
    }
}
