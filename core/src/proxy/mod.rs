//! The proxy: a region table, and shards whose threads consume send queues and serve peers' requests. Sessions are dealt
//! to the shards by their slots. It knows no path: each transport gives it a [`ProxyTask`] for each session.
//!
//! It never calls the CUDA driver, whose calls can stall for as long as a kernel runs. A kernel stages what the proxy
//! must send, and applies what it receives.

mod delayed_ack;
mod delivery;
mod inbox;
mod inbox_memory;
mod inbox_rings;
mod nic_atomics;
mod region_pins;
mod region_table;
mod scanner;
mod shard;
mod shard_state;
mod sq_reader;
mod task;
mod task_set;
mod wakeup;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use peal_device::internals::sys::IdleHook;

use self::delivery::DeliveryLauncher;
use self::inbox::InboxProducer;
pub(crate) use self::inbox_memory::InboxMemory;
use self::inbox_rings::InboxRings;
pub(crate) use self::nic_atomics::{NicAtomic, NicAtomics};
pub(crate) use self::region_pins::RegionPins;
pub(crate) use self::region_table::{
    Addresses, DEREGISTERED, NO_REGION, RegionAddr, RegionInfo, RegionTable, region_number,
};
use self::shard::{SHORT_SLEEP, Shard, Tick};
pub(crate) use self::shard_state::{ReplyBuffers, ShardState};
pub(crate) use self::sq_reader::{AsyncError, ErrorSink, SqReader, publish_activity};
pub(crate) use self::task::ProxyTask;
use self::task_set::TaskSet;
pub(crate) use self::wakeup::{SessionToken, SessionWaker, Wakeup};
use crate::memory::MemoryBlock;
use crate::proto::layout::Id;
use crate::queues::QueueSet;
use crate::sys::cuda::{Gpu, Kernel};
use crate::sys::sync::Mutex;
use crate::sys::thread::Worker;
use crate::{Config, Error, Result};

/// The parts of a context with a GPU that its proxy needs.
pub(crate) struct GpuParts<'a> {
    pub gpu: &'a Arc<Gpu>,
    pub side: &'a Arc<QueueSet>,
    pub inbox: &'a Arc<InboxMemory>,
    pub delivery: Kernel,
    pub tick: Tick,
}

/// A task that the proxy no longer runs, whose send queues a kernel may still write.
pub(crate) struct ClosedTask(Box<dyn ProxyTask>);

impl ClosedTask {
    /// Makes its send queues fit for another peer.
    ///
    /// # Safety
    /// No thread can still post to them.
    pub unsafe fn sweep(mut self) {
        // SAFETY: no thread posts to the queues, and no pass reads them.
        self.0.send_queues().iter_mut().for_each(|queue| unsafe { queue.sweep() });
    }
}

pub(crate) struct Proxy {
    pub regions: Arc<RegionTable>,
    /// How many buffers a shard has for the answers to gets and atomics.
    pub reply_buffers: usize,
    /// By inbound slot, until a task takes them.
    nic_atomics: Mutex<HashMap<u32, Box<dyn NicAtomics>>>,
    shards: Vec<Shard>,
}

impl Proxy {
    pub fn new(config: &Config, gpu: Option<GpuParts>) -> Result<Arc<Self>> {
        let pinned_by = gpu.as_ref().map(|parts| parts.gpu);
        let (mut inboxes, mut tick) = (None, None);
        if let Some(GpuParts { gpu, side, inbox, delivery, tick: first_tick }) = gpu {
            let launcher = DeliveryLauncher::start(gpu, delivery, side.clone(), inbox.clone())?;
            // SAFETY: a context makes one proxy for its inbox.
            let rings = unsafe { InboxRings::new(inbox, launcher) };
            (inboxes, tick) = (Some(InboxProducer::for_shards(inbox, rings, config.proxy_threads)), Some(first_tick));
        }
        let (regions, mut reply_buffers) = (Arc::new(RegionTable::new(config.regions, config.peers)?), 0);
        let shard = |_| {
            let replies = ReplyBuffers::new(config.inbox, |bytes| match pinned_by {
                Some(gpu) => MemoryBlock::pinned(gpu, bytes),
                None => MemoryBlock::host(bytes),
            })?;
            reply_buffers = replies.count;
            let inbox = inboxes.as_mut().and_then(Iterator::next);
            Shard::new(config, ShardState { inbox, regions: RegionPins::new(regions.clone())?, replies }, tick.take())
        };
        let shards = (0..config.proxy_threads).map(shard).collect::<Result<_>>()?;
        Ok(Arc::new(Self { regions, reply_buffers, nic_atomics: Mutex::default(), shards }))
    }

    /// Starts the shards' threads.
    pub fn start(self: &Arc<Self>) -> Result<Vec<Worker>> {
        let start = |index: usize| {
            let (proxy, wakeup) = (self.clone(), self.shards[index].wakeup.clone());
            Worker::spawn("peal-proxy", move || wakeup.wake(), move |stop| proxy.shards[index].run(&stop))
        };
        (0..self.shards.len()).map(start).collect()
    }

    fn shard(&self, slot: u32) -> &Shard {
        &self.shards[slot as usize % self.shards.len()]
    }

    /// Starts to run a session's task. It does not wait for the data path.
    pub fn add_task(&self, token: SessionToken, task: Box<dyn ProxyTask>) {
        self.shard(token.slot()).add(token, task);
    }

    /// A waker that activates the task again once it is idle.
    pub fn waker(&self, token: SessionToken) -> SessionWaker {
        SessionWaker(self.wakeup(token.slot()).clone(), token)
    }

    /// [`ProxyTask::peer_ended`].
    pub fn peer_ended(&self, token: SessionToken, cause: Error) {
        self.shard(token.slot()).lock().with_task(token, |task, state| task.peer_ended(cause, state));
    }

    /// Fails a task's channels. From then on it drops what is posted there.
    pub fn close_task(&self, token: SessionToken) {
        self.shard(token.slot()).lock().with_task(token, |task, state| task.close(state));
    }

    /// Closes the task that consumes a peer slot's send queues, and stops running it.
    pub fn remove_outbound(&self, slot: u32) -> Option<ClosedTask> {
        self.shard(slot).lock().remove_outbound(SessionToken::outbound(slot)).map(ClosedTask)
    }

    /// The bytes that have been sent from a peer slot's send queues of one channel.
    pub fn bytes_sent(&self, slot: u32, channel: u32) -> u64 {
        let mut bytes = 0;
        self.shard(slot).lock().with_task(SessionToken::outbound(slot), |task, _| {
            bytes = task.send_queues().iter().filter(|sq| sq.end.channel() == channel).map(|sq| sq.bytes).sum();
        });
        bytes
    }

    /// Stops serving a peer.
    pub fn remove_inbound(&self, slot: u32) {
        self.shard(slot).lock().remove_inbound(SessionToken::inbound(slot));
    }

    /// Refuses new requests for a region, and says whether the earlier ones are done with it within `timeout`.
    pub fn try_remove_region(&self, id: Id, timeout: Duration) -> bool {
        self.regions.close(id);
        self.wait_until(timeout, |tasks| tasks.is_region_unused(id.index))
    }

    /// Whether the GPU applies all that has arrived within `timeout`.
    pub fn drain_inbox(&self, timeout: Duration) -> bool {
        self.wait_until(timeout, TaskSet::is_inbox_drained)
    }

    /// The same for what has arrived until now at the shard that serves a slot, whatever comes later.
    pub fn apply_arrivals(&self, slot: u32, timeout: Duration) -> bool {
        let (shard, started) = (self.shard(slot), Instant::now());
        let written = shard.lock().inbox_marks().1;
        while shard.lock().inbox_marks().0 < written {
            if started.elapsed() >= timeout {
                return false;
            }
            std::thread::sleep(SHORT_SLEEP);
        }
        true
    }

    /// Waits for each shard in turn.
    fn wait_until(&self, timeout: Duration, holds: impl Fn(&TaskSet) -> bool) -> bool {
        let started = Instant::now();
        for shard in &self.shards {
            while !shard.holds(&holds) {
                if started.elapsed() >= timeout {
                    return false;
                }
                std::thread::sleep(SHORT_SLEEP);
            }
        }
        true
    }

    /// Pauses the shard that serves a slot until the result is dropped, for tests.
    pub fn pause(&self, slot: u32) -> impl Sized {
        self.shard(slot).lock()
    }

    /// On a CPU rank with one shard, does its work once, and delays no acknowledgement.
    pub fn progress_once(&self) {
        self.shards[0].progress_once();
    }

    /// That of the shard that serves a slot.
    pub fn wakeup(&self, slot: u32) -> &Arc<Wakeup> {
        &self.shard(slot).wakeup
    }

    pub fn wake_if_sleeping(&self) {
        self.shards.iter().for_each(|shard| shard.wakeup.wake_if_sleeping());
    }

    /// Notes that a handle has been given out, so posts may now come without a wake-up.
    pub fn expect_device_posts(&self) {
        self.shards.iter().for_each(|shard| shard.wakeup.expect_device_posts());
    }

    /// Says who makes the atomics of the next task that serves an inbound slot: a NIC, or with `None` this rank itself.
    pub fn set_nic_atomics(&self, slot: u32, nic: Option<Box<dyn NicAtomics>>) {
        let _replaced = match nic {
            Some(nic) => self.nic_atomics.lock().insert(slot, nic),
            None => self.nic_atomics.lock().remove(&slot),
        };
    }

    pub fn take_nic_atomics(&self, slot: u32) -> Option<Box<dyn NicAtomics>> {
        self.nic_atomics.lock().remove(&slot)
    }

    /// What a host thread does between the polls of a wait that has lasted this long.
    pub fn idle(&self, waited_ns: u64) {
        if self.shards.len() > 1 && self.shards[0].is_fresh(waited_ns) {
            self.wake_if_sleeping();
        }
        self.shards[0].idle(waited_ns);
    }

    /// [`Proxy::idle`] for the device crate. It is valid while the proxy lives.
    pub fn idle_hook(self: &Arc<Self>) -> (IdleHook, *const ()) {
        /// # Safety
        /// `proxy` points to a live proxy.
        unsafe extern "C" fn idle(proxy: *const (), waited_ns: u64) {
            // SAFETY: a handle is used only while its context lives, and the context keeps its proxy.
            let proxy = unsafe { &*proxy.cast::<Proxy>() };
            // After a panic the shard's lock is poisoned and no thread makes another pass, so the wait times out.
            _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| proxy.idle(waited_ns)));
        }
        (idle, Arc::as_ptr(self).cast())
    }
}
