//! The proxy: a region table, and shards whose threads consume send queues and serve peers' requests. A context has
//! one shard. It knows no path: each transport gives it a [`ProxyTask`] for each session.
//!
//! It never calls the CUDA driver, whose calls can stall for as long as a kernel runs. A kernel stages what the proxy
//! must send, and applies what it receives.

mod delayed_ack;
mod delivery;
mod inbox;
mod inbox_memory;
mod region_pins;
mod region_table;
mod scanner;
mod shard;
mod shard_state;
mod sq_reader;
mod task;
mod task_set;
mod wakeup;

use std::sync::Arc;
use std::time::{Duration, Instant};

use peal_device::internals::sys::IdleHook;

use self::delivery::DeliveryLauncher;
use self::inbox::InboxProducer;
pub(crate) use self::inbox_memory::InboxMemory;
pub(crate) use self::region_pins::RegionPins;
pub(crate) use self::region_table::{
    Addresses, DEREGISTERED, NO_REGION, RegionAddr, RegionInfo, RegionTable, region_number,
};
use self::shard::{SHORT_SLEEP, Shard, Tick};
pub(crate) use self::shard_state::{ReplyBuffers, ShardState};
pub(crate) use self::sq_reader::{AsyncError, ErrorSink, SqReader, publish_activity};
pub(crate) use self::task::ProxyTask;
use self::task_set::TaskSet;
use self::wakeup::Wakeup;
pub(crate) use self::wakeup::{SessionToken, SessionWaker};
use crate::memory::MemoryBlock;
use crate::proto::layout::Id;
use crate::queues::QueueSet;
use crate::sys::cuda::{Gpu, Kernel};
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

pub(crate) struct Proxy {
    pub regions: Arc<RegionTable>,
    /// How many buffers a shard has for the answers to gets and atomics.
    pub reply_buffers: usize,
    shard: Shard,
}

impl Proxy {
    pub fn new(config: &Config, gpu: Option<GpuParts>) -> Result<Arc<Self>> {
        let replies = ReplyBuffers::new(config.inbox, |bytes| match &gpu {
            Some(parts) => MemoryBlock::pinned(parts.gpu, bytes),
            None => MemoryBlock::host(bytes),
        })?;
        let (inbox, tick) = match gpu {
            Some(GpuParts { gpu, side, inbox, delivery, tick }) => {
                let launcher = DeliveryLauncher::start(gpu, delivery, side.clone(), inbox.clone())?;
                // SAFETY: a context makes one proxy for its inbox.
                (Some(unsafe { InboxProducer::new(inbox.clone(), launcher) }), Some(tick))
            }
            None => (None, None),
        };
        let (regions, reply_buffers) = (Arc::new(RegionTable::new(config.regions, config.peers)?), replies.count);
        let state = ShardState { inbox, regions: RegionPins::new(regions.clone())?, replies };
        Ok(Arc::new(Self { regions, reply_buffers, shard: Shard::new(config, state, tick)? }))
    }

    /// Starts the shard's thread.
    pub fn start(self: &Arc<Self>) -> Result<Worker> {
        let (proxy, wakeup) = (self.clone(), self.shard.wakeup.clone());
        Worker::spawn("peal-proxy", move || wakeup.wake(), move |stop| proxy.shard.run(&stop))
    }

    /// Starts to run a session's task. It does not wait for the data path.
    pub fn add_task(&self, token: SessionToken, task: Box<dyn ProxyTask>) {
        self.shard.add(token, task);
    }

    /// A waker that activates the task again once it is idle.
    pub fn waker(&self, token: SessionToken) -> SessionWaker {
        SessionWaker(self.shard.wakeup.clone(), token)
    }

    /// [`ProxyTask::peer_ended`].
    pub fn peer_ended(&self, token: SessionToken, cause: Error) {
        self.shard.lock().with_task(token, |task, state| task.peer_ended(cause, state));
    }

    /// Fails a task's channels. From then on it drops what is posted there.
    pub fn close_task(&self, token: SessionToken) {
        self.shard.lock().with_task(token, |task, state| task.close(state));
    }

    /// Closes the task that consumes a peer slot's send queues, and stops running it.
    pub fn remove_outbound(&self, slot: u32) -> Option<ClosedTask> {
        self.shard.lock().remove_outbound(SessionToken::outbound(slot)).map(ClosedTask)
    }

    /// Stops serving a peer.
    pub fn remove_inbound(&self, slot: u32) {
        self.shard.lock().remove_inbound(SessionToken::inbound(slot));
    }

    /// Makes a closed task's send queues fit for another peer.
    ///
    /// # Safety
    /// No thread can still post to them.
    pub unsafe fn sweep(&self, mut closed: ClosedTask) {
        let queues = closed.0.send_queues();
        // Staging may be returned only under the shard's lock, so take it if a leftover WQE holds a chunk.
        let _lock = queues.iter_mut().any(SqReader::holds_staging).then(|| self.shard.lock());
        // SAFETY: no thread posts to the queues, and no pass reads them.
        queues.iter_mut().for_each(|queue| unsafe { queue.sweep() });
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

    fn wait_until(&self, timeout: Duration, holds: impl Fn(&TaskSet) -> bool) -> bool {
        let started = Instant::now();
        while !holds(&self.shard.lock()) {
            if started.elapsed() >= timeout {
                return false;
            }
            std::thread::sleep(SHORT_SLEEP);
        }
        true
    }

    /// Pauses the data path until the result is dropped, for tests.
    pub fn pause(&self) -> impl Sized {
        self.shard.lock()
    }

    /// On a CPU rank, does the proxy's work once, and delays no acknowledgement.
    pub fn progress_once(&self) {
        self.shard.progress_once();
    }

    #[inline]
    pub fn wakeup(&self) -> &Wakeup {
        &self.shard.wakeup
    }

    /// What a host thread does between the polls of a wait that has lasted this long.
    pub fn idle(&self, waited_ns: u64) {
        self.shard.idle(waited_ns);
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
