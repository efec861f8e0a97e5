//! What a context's objects and threads all use.

pub(crate) mod drain;
pub(crate) mod exports;
pub(crate) mod failure;
pub(crate) mod inbound;
pub(crate) mod local_peer;
pub(crate) mod outbound;
pub(crate) mod rdma;
pub(crate) mod select;
pub(crate) mod slots;
pub(crate) mod withdrawal;
pub(crate) mod work_queue;

use std::collections::HashMap;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Weak};

use peal_device::internals::sys::Order;

use self::exports::Exports;
use self::outbound::Session;
use self::rdma::Rdma;
use self::slots::Slots;
use self::work_queue::WorkQueue;
use crate::api::request::Requests;
use crate::api::stream::StreamKernels;
use crate::memory::cache::Limits;
use crate::memory::{Mapper, SharedFile};
use crate::proxy::{GpuParts, InboxMemory, Proxy};
use crate::queues::{Ids, QueueSet};
use crate::sys::cuda::{Gpu, Module};
use crate::sys::fork::Owner;
use crate::sys::gdrcopy::Gdr;
use crate::sys::ibverbs::Verbs;
use crate::sys::sync::Mutex;
use crate::{Config, Error, Identity, Path, Result};

const KERNELS: &str = include_str!("../sys/cuda/kernels.ptx");

/// One thing for the host's threads, and one for the GPU's if the context has one.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PerSide<T> {
    pub host: T,
    pub gpu: Option<T>,
}

impl<T> PerSide<T> {
    /// The one that the context's kernels use, which on a CPU rank are host threads.
    pub fn for_kernels(&self) -> &T {
        self.gpu.as_ref().unwrap_or(&self.host)
    }

    /// The GPU's if there is one and `on_gpu` asks for it, else the host's.
    pub fn for_threads(&self, on_gpu: bool) -> T
    where
        T: Copy,
    {
        *self.of_threads(on_gpu)
    }

    /// The same, for what cannot be copied.
    pub fn of_threads(&self, on_gpu: bool) -> &T {
        if on_gpu { self.for_kernels() } else { &self.host }
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.gpu.iter().chain([&self.host])
    }

    pub fn try_map<U>(&self, mut make: impl FnMut(&T) -> Result<U>) -> Result<PerSide<U>> {
        Ok(PerSide { gpu: self.gpu.as_ref().map(&mut make).transpose()?, host: make(&self.host)? })
    }

    /// Attempts both, and returns the first error. The host's goes first, since the GPU's may wait in the driver.
    pub fn try_each(&self, mut act: impl FnMut(&T) -> Result<()>) -> Result<()> {
        act(&self.host).and(self.gpu.as_ref().map_or(Ok(()), act))
    }
}

pub(crate) struct Runtime {
    pub config: Config,
    pub identity: Identity,
    pub owner: Owner,
    pub first_index: u32,
    pub gpu: Option<Arc<Gpu>>,
    /// Or why the context has no NIC.
    pub rdma: Result<Rdma>,
    pub proxy: Arc<Proxy>,
    pub sides: PerSide<Arc<QueueSet>>,
    pub inbox: Option<Arc<InboxMemory>>,
    pub stream_kernels: Option<StreamKernels>,
    pub mapper: Mapper,
    /// Holds what a CPU rank allocates.
    pub host_file: SharedFile,
    pub gdr: Gdr,
    pub work_queue: WorkQueue,
    pub exports: Exports,
    pub import_ids: Mutex<Ids>,
    pub slots: Slots,
    pub requests: Requests,
    /// By the number of their control connection.
    pub sessions: Mutex<HashMap<u64, Weak<Session>>>,
    pub aborted: AtomicBool,
    /// The chunks of staging that posters were last told a peer may hold.
    staging_share: Mutex<u32>,
}

impl Runtime {
    pub fn new(
        config: &Config,
        gpu: Option<Arc<Gpu>>,
        gdr: Gdr,
        verbs: impl FnOnce() -> Result<Arc<dyn Verbs>>,
        work_queue: WorkQueue,
        first_index: u32,
    ) -> Result<Self> {
        let identity = Identity::new_context()?;
        let side = |on| QueueSet::new(config, on, gpu.is_some(), identity.context as u16).map(Arc::new);
        let sides = PerSide { host: side(None)?, gpu: gpu.as_ref().map(|gpu| side(Some(gpu))).transpose()? };
        let inbox = gpu.as_ref().map(|gpu| InboxMemory::new(gpu, config.inbox).map(Arc::new)).transpose()?;
        let mut stream_kernels = None;
        let parts = match (&gpu, &sides.gpu, &inbox) {
            (Some(gpu), Some(side), Some(inbox)) => {
                // Loading a kernel at its first launch would wait for the very kernel that needs it.
                // SAFETY: the image is PTX text.
                let module = unsafe { Module::load(gpu, KERNELS.as_bytes()) }?;
                let (failure, beating) =
                    (stream_kernels.insert(StreamKernels::new(gpu, &module)?).failure(), side.clone());
                let tick = Box::new(move || {
                    beating
                        .heartbeat()
                        .store(beating.heartbeat().load(Order::SysRelaxed).wrapping_add(1), Order::SysRelaxed);
                    failure.log_once();
                });
                // SAFETY: whoever keeps the side for its inbox keeps this memory too.
                side.start(config, Some(unsafe { inbox.inbox() }), None)?;
                Some(GpuParts { gpu, side, inbox, delivery: module.kernel("peal_deliver")?, tick })
            }
            _ => None,
        };
        let proxy = Proxy::new(config, parts)?;
        sides.host.start(config, None, Some(proxy.idle_hook()))?;
        Ok(Self {
            config: config.clone(),
            identity,
            owner: Owner::this_process()?,
            first_index,
            mapper: Mapper::new(identity, gpu.clone(), cache_limits(config), config.connect_timeout),
            host_file: SharedFile::default(),
            rdma: Rdma::open(verbs, config, gpu.as_ref(), &sides)?,
            staging_share: Mutex::new(sides.host.staging_share(0)),
            gpu,
            proxy,
            sides,
            inbox,
            stream_kernels,
            gdr,
            work_queue,
            exports: Exports::new(config)?,
            import_ids: Mutex::new(Ids::new(config.imports, "PEAL_IMPORTS")?),
            requests: Requests::new(config.requests)?,
            slots: Slots::new(config.peers)?,
            sessions: Mutex::new(HashMap::new()),
            aborted: AtomicBool::new(false),
        })
    }

    /// Why the context lacks this path, if it is one through a NIC.
    pub fn why_no_nic(&self, path: Path) -> Option<&Error> {
        self.rdma.as_ref().map_or_else(Some, |rdma| rdma.why_not(path)).filter(|_| path.is_by_nic())
    }

    /// The NIC, unless a new peer should go another way because it cannot reach one of the regions.
    pub fn rdma_for_new_peer(&self) -> Result<&Rdma> {
        let rdma = self.rdma.as_ref().map_err(Clone::clone)?;
        self.exports.check_nic_reaches_all().map(|()| rdma)
    }

    /// Has the consumer of an outbound session's queues, a proxy or a NIC, fail them. It makes no call of the driver.
    pub fn stop_outbound(&self, outbound: u64) {
        self.proxy.shard().close_outbound(outbound);
        self.rdma.iter().flat_map(|rdma| &rdma.mlx5).for_each(|pool| pool.announce_loss(outbound));
    }

    /// The sessions that may have been posted to.
    pub fn open_sessions(&self) -> Vec<Arc<Session>> {
        // A session that ends takes the lock, so none may be dropped under it.
        let mut sessions: Vec<_> = self.sessions.lock().values().filter_map(Weak::upgrade).collect();
        sessions.retain(|session| session.is_open());
        sessions
    }

    /// Divides the staging among the sessions that there are now.
    pub fn share_staging(&self) -> Result<()> {
        let mut told = self.staging_share.lock();
        let share = self.sides.host.staging_share(self.sessions.lock().len());
        if share != *told {
            self.sides.try_each(|side| side.set_staging_share(share))?;
            *told = share;
        }
        Ok(())
    }

    /// The last step of a context, while its proxy still runs. A peer on this GPU may go on applying its inbox, so what
    /// is left there must not outlive the regions that it names.
    pub fn wind_down(&self) {
        self.host_file.close();
        self.proxy.shard().close_all_inbound();
        let is_drained = self.proxy.wait_until(self.config.timeout, |shard| shard.is_inbox_drained());
        let left = self.exports.take_all();
        if !is_drained {
            log::error!("the GPU did not apply its last arrivals, so {} regions are left allocated", left.len());
            std::mem::forget(left);
        }
    }
}

fn cache_limits(config: &Config) -> Limits {
    let entries = config.cache_entries.and_then(|entries| entries.try_into().ok()).unwrap_or(usize::MAX);
    if config.cache { Limits { entries, bytes: config.cache_bytes.unwrap_or(u64::MAX) } } else { Limits::OFF }
}
