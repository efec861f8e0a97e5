//! What a context allocates when it is made, and what all its objects and threads use.

use std::cell::LazyCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use peal_device::internals::sys::Order;

use super::copier::Copier;
use super::exports::Exports;
use super::feed::FeedElement;
use super::list_memory::ListMemory;
use super::requests::Requests;
use super::slots::Slots;
use super::stream_kernels::StreamKernels;
use super::work_queue::WorkQueue;
use crate::memory::cache::Limits;
use crate::memory::{Mapper, SharedFile};
use crate::proto::wire::notification::MAX_NOTIFICATION;
use crate::proxy::{GpuParts, InboxMemory, Proxy};
use crate::queues::{Ids, PerSide, QueueSet};
use crate::sys::cuda::{Gpu, Module};
use crate::sys::fork::Owner;
use crate::sys::gdrcopy::Gdr;
use crate::sys::ibverbs::Verbs;
use crate::sys::stopwatch::nanoseconds;
use crate::sys::sync::Mutex;
use crate::transport::{Env, PROVIDERS, SendQueues, Transports};
use crate::{Config, Identity, Result, Status};

const KERNELS: &str = include_str!("../sys/cuda/kernels.ptx");

/// None of its parts refers back to it.
pub(crate) struct Runtime {
    pub config: Config,
    pub identity: Identity,
    pub owner: Owner,
    /// The index of each queue's first WQE.
    pub first_index: u32,
    pub gpu: Option<Arc<Gpu>>,
    pub transports: Transports,
    pub proxy: Arc<Proxy>,
    pub sides: PerSide<Arc<QueueSet>>,
    pub inbox: Option<Arc<InboxMemory>>,
    pub stream_kernels: Option<StreamKernels>,
    copier: Option<Copier>,
    pub requests: Requests,
    /// Holds the lists and notifications that wait to be posted.
    pub list_memory: Arc<ListMemory>,
    /// How many lists have outlasted their calls, and have yet to be posted whole.
    pub unposted_lists: AtomicU32,
    pub mapper: Mapper,
    /// Holds what a CPU rank allocates.
    pub host_file: SharedFile,
    pub gdr: Gdr,
    pub work_queue: WorkQueue,
    pub exports: Arc<Exports>,
    pub import_ids: Mutex<Ids>,
    pub slots: Slots,
    pub aborted: AtomicBool,
}

impl Runtime {
    pub fn new(
        config: &Config,
        gpu: Option<Arc<Gpu>>,
        gdr: Gdr,
        ibverbs: impl FnOnce() -> Result<Arc<dyn Verbs>>,
        work_queue: WorkQueue,
        first_index: u32,
    ) -> Result<Self> {
        let (identity, timeout_ns) = (Identity::new_context()?, nanoseconds(config.timeout));
        let side = |on| QueueSet::new(config, on, gpu.is_some(), identity.context as u16).map(Arc::new);
        let sides = PerSide { host: side(None)?, gpu: gpu.as_ref().map(|gpu| side(Some(gpu))).transpose()? };
        let inbox = gpu.as_ref().map(|gpu| InboxMemory::new(gpu, config).map(Arc::new)).transpose()?;
        let (mut stream_kernels, mut copier, requests) = (None, None, config.requests as usize);
        let parts = match (&gpu, &sides.gpu, &inbox) {
            (Some(gpu), Some(side), Some(inbox)) => {
                // Load the kernels now: loading one at its first launch would wait for the running kernel that depends
                // on it.
                // SAFETY: the image is PTX text.
                let module = unsafe { Module::load(gpu, KERNELS.as_bytes()) }?;
                let failure = stream_kernels.insert(StreamKernels::new(gpu, &module)?).failure.clone();
                copier = Some(Copier::new(gpu, module.kernel("peal_copy_list")?, requests)?);
                let gpu_side = side.clone();
                let tick = Box::new(move || {
                    let heartbeat = gpu_side.memory.heartbeat();
                    heartbeat.store(heartbeat.load(Order::SysRelaxed).wrapping_add(1), Order::SysRelaxed);
                    failure.log_once();
                });
                // SAFETY: no handle exists yet, and whoever keeps the side for its inbox keeps this memory too.
                unsafe { side.memory.start(&**side, timeout_ns, Some(inbox.inbox()), None) }?;
                Some(GpuParts { gpu, side, inbox, delivery: module.kernel("peal_deliver")?, tick })
            }
            _ => None,
        };
        let proxy = Proxy::new(config, parts)?;
        // SAFETY: no handle exists yet, and handles are used only while the context keeps its proxy.
        unsafe { sides.host.memory.start(&*sides.host, timeout_ns, None, Some(proxy.idle_hook())) }?;

        let (queues, ibverbs) = (SendQueues { sides, proxy, first_index }, LazyCell::new(ibverbs));
        let ibverbs = &|| (*ibverbs).clone();
        let ring_from_gpu = stream_kernels.as_ref().map(StreamKernels::ring_from_gpu);
        let env = Env { config, gpu: gpu.as_ref(), queues: &queues, ibverbs, ring_from_gpu, domains: Vec::new() };
        let list_bytes = u64::from(config.list_length) * size_of::<FeedElement>() as u64 + MAX_NOTIFICATION as u64;
        Ok(Self {
            config: config.clone(),
            identity,
            owner: Owner::this_process()?,
            first_index,
            mapper: Mapper::new(identity, gpu.clone(), cache_limits(config), config.connect_timeout),
            host_file: SharedFile::default(),
            transports: Transports::open(PROVIDERS, env)?,
            slots: Slots::new(config, gpu.clone(), queues.clone())?,
            gpu,
            proxy: queues.proxy,
            sides: queues.sides,
            inbox,
            stream_kernels,
            copier,
            requests: Requests::new(requests)?,
            list_memory: ListMemory::new(None, list_bytes, 2 * requests)?,
            unposted_lists: AtomicU32::new(0),
            gdr,
            work_queue,
            exports: Arc::new(Exports::new(config)?),
            import_ids: Mutex::new(Ids::new(config.imports, "PEAL_IMPORTS")?),
            aborted: AtomicBool::new(false),
        })
    }

    /// It exists if there is a GPU.
    pub fn copier(&self) -> Result<&Copier> {
        Ok(self.copier.as_ref().ok_or(Status::Internal)?)
    }

    #[inline]
    pub fn has_unposted_lists(&self) -> bool {
        // Pairs with the release by the thread that posted the last of them.
        self.unposted_lists.load(Ordering::Acquire) != 0
    }

    pub fn send_queues(&self) -> SendQueues {
        SendQueues { sides: self.sides.clone(), proxy: self.proxy.clone(), first_index: self.first_index }
    }

    /// The last step of ending a context, while its proxy still runs. A peer on this GPU may go on applying the inbox,
    /// so no entry may outlive the region that it names.
    pub fn wind_down(&self) {
        self.host_file.close();
        let is_drained = self.proxy.drain_inbox(self.config.timeout);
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
