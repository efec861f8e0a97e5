//! The proxy: one thread for each context, which consumes its send queues and serves its peers' requests.
//!
//! It never calls the CUDA driver, whose calls can stall for as long as a kernel runs. Posters stage what it must
//! send, and apply what it receives.

mod delayed_ack;
mod delivery;
mod inbox;
pub(crate) mod region_table;
mod scanner;
mod shard;
pub(crate) mod shard_state;
pub(crate) mod sq_reader;
pub(crate) mod task;
pub(crate) mod wakeup;

use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use delivery::DeliveryLauncher;
pub(crate) use inbox::InboxMemory;
use inbox::InboxProducer;
use peal_device::internals::queue::SLICES;
use peal_device::internals::sys::{self, IdleHook, now_ns};
use region_table::RegionTable;
pub(crate) use region_table::{Addresses, region_number};
pub(crate) use shard::{Carrier, ClosedSession, Outlet, Shard};
use shard_state::{ReplyBuffers, ShardState};
use wakeup::Wakeup;

use crate::memory::MemoryBlock;
use crate::queues::QueueSet;
use crate::sys::cuda::{Gpu, Kernel};
use crate::{Config, Result};

/// How often an idle proxy looks at its queues: with the timer's slack, within a millisecond.
const IDLE_SLEEP: Duration = Duration::from_micros(800);
/// The same where every post wakes it. In a virtual machine each look can cost 20 µs. Tests fail on a lost wake-up.
const LONG_SLEEP: Duration = Duration::from_millis(if cfg!(test) { 60_000 } else { 10 });
const DORMANT_SLEEP: Duration = Duration::from_secs(1);
/// How long the thread leaves the work to waiting host threads, and such a thread sleeps once it tires of it.
const SHORT_SLEEP: Duration = Duration::from_micros(100);
/// A proxy that has been idle for this long offers its core between passes.
const YIELD_AFTER_NS: u64 = 2_000;
/// With a GPU and many cores it waits out a kernel's round trip first, to which each offer would add its length.
const YIELD_LATE_NS: u64 = 50_000;
const MANY_CORES: usize = 8;

/// The parts of a context with a GPU that its proxy needs.
pub(crate) struct GpuParts<'a> {
    pub gpu: &'a Arc<Gpu>,
    pub side: &'a Arc<QueueSet>,
    pub inbox: &'a Arc<InboxMemory>,
    pub delivery: Kernel,
    /// Runs at each turn of the proxy's thread, and several times within `PEAL_TIMEOUT`. It must not wait.
    pub tick: Box<dyn Fn() + Send + Sync>,
}

pub(crate) struct Proxy {
    shard: Mutex<Shard>,
    /// Threads that wait for the engine. A mutex is not fair to them against a thread that spins.
    wanted: AtomicU32,
    /// Set by a waiting host thread that makes passes, or wants to.
    progressed_inline: AtomicBool,
    /// When such a pass last did anything.
    useful_at_ns: AtomicU64,
    /// Host threads stand in for the proxy only where no kernel depends on it.
    allows_inline_progress: bool,
    stopping: AtomicBool,
    wakeup: Arc<Wakeup>,
    poller: RawFd,
    spin_ns: u64,
    yield_after_ns: u64,
    tick: Option<Box<dyn Fn() + Send + Sync>>,
    dormant_sleep: Duration,
}

impl Proxy {
    pub fn new(config: &Config, gpu: Option<GpuParts>) -> Result<Arc<Self>> {
        let replies = ReplyBuffers::new(config.inbox, |bytes| match &gpu {
            Some(parts) => MemoryBlock::pinned(parts.gpu, bytes),
            None => MemoryBlock::host(bytes),
        })?;
        let mut tick = None;
        let inbox = gpu.map(|GpuParts { gpu, side, inbox, delivery, tick: given }| {
            tick = Some(given);
            // SAFETY: a context makes one proxy for its inbox.
            DeliveryLauncher::start(gpu, delivery, side.clone(), inbox.clone())
                .map(|launcher| unsafe { InboxProducer::new(inbox.clone(), launcher) })
        });
        let target =
            ShardState { inbox: inbox.transpose()?, regions: RegionTable::new(config.regions, config.peers)?, replies };
        let poller = mio::Poll::new()?;
        let wakeup = Arc::new(Wakeup::new(config.peers, target.inbox.is_some())?);
        let has_core =
            target.inbox.is_some() && thread::available_parallelism().is_ok_and(|cores| cores.get() >= MANY_CORES);
        Ok(Arc::new(Self {
            wanted: AtomicU32::new(0),
            progressed_inline: AtomicBool::new(false),
            useful_at_ns: AtomicU64::new(0),
            allows_inline_progress: target.inbox.is_none(),
            stopping: AtomicBool::new(false),
            wakeup: wakeup.clone(),
            poller: poller.as_raw_fd(),
            spin_ns: crate::nanoseconds(config.proxy_spin),
            yield_after_ns: if has_core { YIELD_LATE_NS } else { YIELD_AFTER_NS },
            // A kernel that waits for a NIC must see a tick in each slice of its deadline.
            dormant_sleep: match tick {
                Some(_) => (config.timeout / (2 * SLICES)).clamp(IDLE_SLEEP, DORMANT_SLEEP),
                None => DORMANT_SLEEP,
            },
            tick,
            shard: Mutex::new(Shard::new(target, poller, wakeup, config)),
        }))
    }

    /// The engine, for a short change. Never call the driver while holding it.
    pub fn shard(&self) -> MutexGuard<'_, Shard> {
        self.wanted.fetch_add(1, Relaxed);
        let shard = self.shard.lock().unwrap_or_else(PoisonError::into_inner);
        self.wanted.fetch_sub(1, Relaxed);
        self.wakeup.wake_from_long_sleep();
        shard
    }

    /// Asks the engine until it says yes or `patience` is over, and returns its last answer.
    pub fn wait_until(&self, patience: Duration, mut ask: impl FnMut(&mut Shard) -> bool) -> bool {
        let started = Instant::now();
        while !ask(&mut self.shard()) {
            if started.elapsed() >= patience {
                return false;
            }
            thread::sleep(SHORT_SLEEP);
        }
        true
    }

    /// Does the proxy's work once, and holds nothing back.
    pub fn progress_once(&self) {
        if self.allows_inline_progress {
            self.shard().pass(None);
        }
    }

    pub fn wakeup(&self) -> &Wakeup {
        &self.wakeup
    }

    /// How many sessions a pass visits.
    #[cfg(test)]
    pub fn busy_sessions(&self) -> usize {
        (0..self.wakeup.rows()).map(|row| self.wakeup.active_in(row, u64::MAX).count()).sum()
    }

    fn try_shard(&self) -> Option<MutexGuard<'_, Shard>> {
        if self.wanted.load(Relaxed) == 0 { self.shard.try_lock().ok() } else { None }
    }

    /// What a host thread does between the polls of a wait. It makes the passes itself, at first and for as long as they
    /// find work, which saves a hand-over each way and a core.
    pub fn idle(&self, waited_ns: u64) {
        let spin_ns = self.spin_ns.max(crate::nanoseconds(SHORT_SLEEP));
        let is_fresh = waited_ns <= spin_ns;
        if !self.allows_inline_progress {
            if is_fresh {
                self.wakeup.wake_if_sleeping();
            }
        } else if is_fresh || now_ns().saturating_sub(self.useful_at_ns.load(Relaxed)) <= spin_ns {
            // Even if the proxy has the engine: it steps aside, or both threads would keep a core busy.
            self.progressed_inline.store(true, Relaxed);
            let shard = self.try_shard();
            self.wakeup.wake_from_long_sleep();
            match shard.map(|mut shard| shard.progress_inline(waited_ns)) {
                Some(true) => return self.useful_at_ns.store(now_ns(), Relaxed),
                Some(false) => return sys::pause(waited_ns),
                None => {}
            }
        }
        if is_fresh {
            sys::pause(waited_ns);
        } else {
            // Each waking takes a core from the proxy for a moment, so they grow rarer as the wait goes on.
            thread::sleep(Duration::from_nanos(waited_ns / 32).clamp(SHORT_SLEEP / 2, IDLE_SLEEP / 2));
        }
    }

    /// [`Proxy::idle`] for the device crate. It is valid while the proxy lives.
    pub fn idle_hook(self: &Arc<Self>) -> (IdleHook, *const ()) {
        unsafe extern "C" fn idle(proxy: *const (), waited_ns: u64) {
            // SAFETY: a handle is used only while its context lives, and the context keeps its proxy.
            let proxy = unsafe { &*proxy.cast::<Proxy>() };
            // A panic poisons the engine, and the wait then runs into its deadline.
            _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| proxy.idle(waited_ns)));
        }
        (idle, Arc::as_ptr(self).cast())
    }

    fn run(&self) {
        let (mut idle_since, mut has_events, mut short_sleep) = (None, None, SHORT_SLEEP);
        while !self.stopping.load(Relaxed) {
            self.tick.iter().for_each(|tick| tick());
            if self.progressed_inline.load(Relaxed) {
                self.progressed_inline.store(false, Relaxed);
                thread::sleep(short_sleep);
                // Each waking takes a core from the thread that is doing the work.
                short_sleep = IDLE_SLEEP.min(short_sleep * 2);
                idle_since = None;
                continue;
            }
            let Some(mut shard) = self.try_shard() else {
                // An assistant's pass can outlast a nap.
                if short_sleep == SHORT_SLEEP {
                    thread::yield_now()
                } else {
                    thread::sleep(SHORT_SLEEP)
                }
                continue;
            };
            short_sleep = SHORT_SLEEP;
            if shard.pass(has_events.take()) {
                idle_since = None;
                continue;
            }
            let now = now_ns();
            let idle_ns = now - *idle_since.get_or_insert(now);
            if idle_ns <= self.spin_ns && !shard.is_dormant() {
                drop(shard);
                if idle_ns > self.yield_after_ns {
                    thread::yield_now()
                } else {
                    std::hint::spin_loop()
                }
                continue;
            }
            let longest = match () {
                () if shard.is_dormant() => self.dormant_sleep,
                () if self.wakeup.try_long_sleep() => LONG_SLEEP,
                () => IDLE_SLEEP,
            };
            drop(shard);
            if !self.stopping.load(Relaxed) {
                let cause = self.wakeup.sleep(self.poller, longest);
                has_events = Some(cause.has_events);
                idle_since = idle_since.filter(|_| !cause.was_woken);
            }
        }
    }
}

/// The proxy's thread, which ends when this is dropped.
pub(crate) struct ProxyThread {
    proxy: Arc<Proxy>,
    thread: Option<JoinHandle<()>>,
}

impl ProxyThread {
    pub fn start(proxy: &Arc<Proxy>) -> Result<Self> {
        let served = proxy.clone();
        let thread = crate::sys::thread::spawn("peal-proxy", move || served.run())?;
        Ok(Self { proxy: proxy.clone(), thread: Some(thread) })
    }
}

impl Drop for ProxyThread {
    fn drop(&mut self) {
        self.proxy.stopping.store(true, Relaxed);
        self.proxy.wakeup.wake();
        _ = self.thread.take().map(JoinHandle::join);
    }
}
