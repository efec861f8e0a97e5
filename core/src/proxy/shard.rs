//! A shard of the proxy: a set of tasks behind one lock, and the thread that runs them.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::thread;
use std::time::Duration;

use peal_device::internals::queue::SLICES;
use peal_device::internals::sys::{self, now_ns};

use super::shard_state::ShardState;
use super::task::ProxyTask;
use super::task_set::{NewTasks, TaskSet};
use super::wakeup::{SessionToken, Wakeup};
use crate::sys::stopwatch::nanoseconds;
use crate::sys::sync::{Mutex, MutexGuard};
use crate::sys::thread::StopFlag;
use crate::{Config, Result};

/// How often an idle proxy polls its queues. With the timer's slack this stays within a millisecond.
const IDLE_SLEEP: Duration = Duration::from_micros(800);
/// The polling interval when every post wakes the proxy. In a virtual machine each poll can cost 20 µs. In tests it is
/// so long that a lost wake-up fails them.
const LONG_SLEEP: Duration = Duration::from_millis(if cfg!(test) { 60_000 } else { 10 });
const DORMANT_SLEEP: Duration = Duration::from_secs(1);
/// How long the proxy thread leaves the work to waiting host threads, and their first sleep once they stop spinning.
pub(super) const SHORT_SLEEP: Duration = Duration::from_micros(100);
/// A proxy that has been idle for this long yields its core between passes.
const YIELD_AFTER_NS: u64 = 2_000;
/// With a GPU and many cores the proxy first spins for a kernel's whole round trip, which a yield would lengthen.
const YIELD_LATE_NS: u64 = 50_000;
const MANY_CORES: usize = 8;
/// Work early in a wait is not timed. Reading the clock would delay the wait's end, and prolong its passes by no more
/// than this.
const EARLY_NS: u64 = 10_000;

/// Runs at each turn of the proxy's thread, and several times within `PEAL_TIMEOUT`. It must not wait.
pub(crate) type Tick = Box<dyn Fn() + Send + Sync>;

pub(crate) struct Shard {
    /// The data path's lock.
    tasks: Mutex<TaskSet>,
    new_tasks: Arc<NewTasks>,
    /// Counts the threads that wait for the lock. The mutex is not fair, so a spinning thread would starve them.
    wanted: AtomicU32,
    /// Set by a waiting host thread that makes passes, or wants to.
    progressed_inline: AtomicBool,
    /// When an inline pass last did any work.
    useful_at_ns: AtomicU64,
    /// Host threads make the proxy's passes only on a CPU rank, where no kernel depends on the proxy, and only in place
    /// of a single thread.
    allows_inline_progress: bool,
    pub(super) wakeup: Arc<Wakeup>,
    poller: RawFd,
    spin_ns: u64,
    yield_after_ns: u64,
    tick: Option<Tick>,
    dormant_sleep: Duration,
}

impl Shard {
    pub(super) fn new(config: &Config, state: ShardState, tick: Option<Tick>) -> Result<Self> {
        let (poller, has_gpu) = (mio::Poll::new()?, state.inbox.is_some());
        let (wakeup, new_tasks) = (Arc::new(Wakeup::new(config.peers, has_gpu)?), Arc::<NewTasks>::default());
        let has_core = has_gpu && thread::available_parallelism().is_ok_and(|cores| cores.get() >= MANY_CORES);
        Ok(Self {
            new_tasks: new_tasks.clone(),
            wanted: AtomicU32::new(0),
            progressed_inline: AtomicBool::new(false),
            useful_at_ns: AtomicU64::new(0),
            allows_inline_progress: !has_gpu && config.proxy_threads == 1,
            wakeup: wakeup.clone(),
            poller: poller.as_raw_fd(),
            spin_ns: nanoseconds(config.proxy_spin),
            yield_after_ns: if has_core { YIELD_LATE_NS } else { YIELD_AFTER_NS },
            // A kernel that waits for a NIC must see a tick in each slice of its deadline.
            dormant_sleep: match tick {
                Some(_) => (config.timeout / (2 * SLICES)).clamp(IDLE_SLEEP, DORMANT_SLEEP),
                None => DORMANT_SLEEP,
            },
            tick,
            tasks: Mutex::new(TaskSet::new(state, poller, wakeup, new_tasks, config)?),
        })
    }

    /// Hands the shard a task, without its lock. The next pass runs it.
    pub(super) fn add(&self, token: SessionToken, task: Box<dyn ProxyTask>) {
        self.new_tasks.push(token, task);
        self.wakeup.wake();
    }

    /// Stops the data path, for a short change. Never call the CUDA driver meanwhile.
    pub(super) fn lock(&self) -> MutexGuard<'_, TaskSet> {
        let mut tasks = self.lock_quietly();
        self.wakeup.wake_from_long_sleep();
        tasks.adopt_new_tasks();
        tasks
    }

    /// Whether something holds between two passes. If it does, a sleeping proxy is not woken, and so does not spin.
    pub(super) fn holds(&self, condition: impl Fn(&TaskSet) -> bool) -> bool {
        let tasks = self.lock_quietly();
        let holds = condition(&tasks);
        if !holds {
            self.wakeup.wake_from_long_sleep();
        }
        holds
    }

    fn lock_quietly(&self) -> MutexGuard<'_, TaskSet> {
        self.wanted.fetch_add(1, Relaxed);
        let tasks = self.tasks.lock();
        self.wanted.fetch_sub(1, Relaxed);
        tasks
    }

    fn try_lock(&self) -> Option<MutexGuard<'_, TaskSet>> {
        if self.wanted.load(Relaxed) == 0 { self.tasks.try_lock() } else { None }
    }

    /// Makes one pass on the caller's thread, and delays no acknowledgement.
    pub(super) fn progress_once(&self) {
        if self.allows_inline_progress {
            self.lock().pass(None);
        }
    }

    /// Whether a wait that has lasted this long still spins.
    pub(super) fn is_fresh(&self, waited_ns: u64) -> bool {
        waited_ns <= self.spin_ns.max(nanoseconds(SHORT_SLEEP))
    }

    /// What a host thread does between the polls of a wait. It makes the passes itself, at first and for as long as
    /// they find work. That saves a core, and a hand-over to and from the proxy thread.
    pub(super) fn idle(&self, waited_ns: u64) {
        let is_fresh = self.is_fresh(waited_ns);
        if !self.allows_inline_progress {
            if is_fresh {
                self.wakeup.wake_if_sleeping();
            }
        } else if is_fresh || self.is_fresh(now_ns().saturating_sub(self.useful_at_ns.load(Relaxed))) {
            // Set even if the proxy thread holds the lock, so that it backs off. Otherwise both threads would spin.
            self.progressed_inline.store(true, Relaxed);
            let tasks = self.try_lock();
            self.wakeup.wake_from_long_sleep();
            match tasks.map(|mut tasks| tasks.progress_inline(waited_ns)) {
                Some(true) if waited_ns < EARLY_NS => return,
                Some(true) => return self.useful_at_ns.store(now_ns(), Relaxed),
                Some(false) => return sys::pause(waited_ns),
                None => {}
            }
        }
        if is_fresh {
            sys::pause(waited_ns);
        } else {
            // Each wake-up takes a core from the proxy for a moment, so the sleeps grow as the wait goes on.
            thread::sleep(Duration::from_nanos(waited_ns / 32).clamp(SHORT_SLEEP / 2, IDLE_SLEEP / 2));
        }
    }

    pub(super) fn run(&self, stop: &StopFlag) {
        let (mut idle_since, mut has_events, mut short_sleep) = (None, None, SHORT_SLEEP);
        while !stop.is_set() {
            if let Some(tick) = &self.tick {
                tick();
            }
            if self.progressed_inline.load(Relaxed) {
                self.progressed_inline.store(false, Relaxed);
                thread::sleep(short_sleep);
                // Each wake-up takes a core from the thread that is doing the work.
                short_sleep = IDLE_SLEEP.min(short_sleep * 2);
                idle_since = None;
                continue;
            }
            let Some(mut tasks) = self.try_lock() else {
                // A host thread's pass can last longer than a short sleep.
                if short_sleep == SHORT_SLEEP {
                    thread::yield_now()
                } else {
                    thread::sleep(SHORT_SLEEP)
                }
                continue;
            };
            short_sleep = SHORT_SLEEP;
            if tasks.pass(has_events.take()) {
                idle_since = None;
                continue;
            }
            let now = now_ns();
            let idle_ns = now - *idle_since.get_or_insert(now);
            if idle_ns <= self.spin_ns && !tasks.is_dormant() {
                drop(tasks);
                if idle_ns > self.yield_after_ns {
                    thread::yield_now()
                } else {
                    std::hint::spin_loop()
                }
                continue;
            }
            let longest = match () {
                () if tasks.is_dormant() => self.dormant_sleep,
                () if self.wakeup.try_long_sleep() => LONG_SLEEP,
                () => IDLE_SLEEP,
            };
            drop(tasks);
            if !stop.is_set() {
                // SAFETY: the task set owns the poller, and lasts as long as `self`.
                let cause = unsafe { self.wakeup.sleep(self.poller, longest) };
                has_events = Some(cause.has_events);
                idle_since = idle_since.filter(|_| !cause.was_woken);
            }
        }
    }
}
