//! One of a context's NICs, with what every session on it shares.

use std::sync::Arc;

use peal_device::internals::sys::join;
use rustix::process::{Resource, getrlimit};

use super::conn_info::{ConnFlags, ConnInfo, FlushBuffer};
use super::loopback_atomics::LoopbackAtomics;
use super::memory::{Access, MemoryRegion, allocate_for_nic, by_address, offer_gpu_memory};
use super::nic::Nic;
use crate::memory::{MemoryBlock, Registration};
use crate::proxy::NicAtomics;
use crate::sys::cuda::{Attribute, Gpu};
use crate::sys::ibverbs::{Pages, abi};
use crate::sys::page_size;
use crate::transport::memory_domain::{MemoryDomain, Mr};
use crate::{Config, Error, MemoryKind, Mode, Result, Status};

/// `CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER`
const ORDERED_FOR_OWNER: u32 = 100;

/// The page of a [`FlushBuffer`], which is registered for as long as it is allocated.
pub(crate) struct FlushPage {
    pub region: MemoryRegion,
    pub block: MemoryBlock,
}

impl FlushPage {
    pub fn for_peers(&self) -> FlushBuffer {
        FlushBuffer { address: self.block.addr().into(), key: self.region.keys().remote.into() }
    }

    pub fn segment(&self) -> abi::Segment {
        abi::Segment { addr: self.block.addr(), length: 8, lkey: self.region.keys().local }
    }
}

pub(crate) struct IbDomain {
    pub in_host: FlushPage,
    pub in_gpu: Option<FlushPage>,
    /// Why the context allocates plain memory though its GPU can make fabric memory.
    why_no_fabric: Option<String>,
    gpu: Option<Arc<Gpu>>,
    dma_buf: Mode,
    relaxed_ordering: Mode,
    pub conn_info: ConnInfo,
    pub nic: Nic,
}

impl IbDomain {
    /// Fails, among other causes, if the NIC cannot register memory of the GPU.
    pub fn on(mut nic: Nic, rail: usize, config: &Config, gpu: Option<&Arc<Gpu>>) -> Result<Arc<Self>> {
        let (page, block) = (page_size(), MemoryBlock::host(page_size())?);
        // SAFETY: a flush page drops its region first, and nothing reads its bytes.
        let region = unsafe { MemoryRegion::host(&nic, block.addr(), page, Access::Remote) }?;
        let in_host = FlushPage { region, block };
        // Allocated like a region, so that it tests whether regions can be registered.
        let try_page = |nic: &Nic, gpu: &Arc<Gpu>| {
            allocate_for_nic(gpu, page, page, config.fabric, |block| {
                // SAFETY: as above.
                let region =
                    unsafe { MemoryRegion::gpu(nic, gpu, (block.addr(), page), Access::Remote, config.dma_buf) }?;
                Ok(FlushPage { region, block })
            })
        };
        let in_gpu = gpu.map(|gpu| match try_page(&nic, gpu) {
            Err(why) if nic.data_direct.take().is_some() => {
                log::warn!("{} goes without Data Direct: {why}", nic.device().name());
                try_page(&nic, gpu)
            }
            tried => tried,
        });
        let (in_gpu, refusal) = in_gpu.transpose()?.unzip();
        // Other paths go on with a warning if the driver lacks this, but a NIC would read old bytes.
        gpu.map(|gpu| gpu.enable_sync_memops()).transpose()?;
        let ordering = gpu.map_or(Ok(0), |gpu| gpu.feature(Attribute::RdmaWritesOrdering))?;
        let mut flags = ConnFlags::empty();
        // The attribute says nothing of the route that Data Direct takes.
        flags.set(ConnFlags::GPU_ORDERS_WRITES, ordering >= ORDERED_FOR_OWNER && nic.data_direct.is_none());
        flags.set(ConnFlags::ONLY_RELAXED, nic.is_only_relaxed);
        let conn_info = ConnInfo {
            port: nic.port.address,
            in_host: in_host.for_peers(),
            in_gpu: in_gpu.as_ref().map(FlushPage::for_peers).unwrap_or_default(),
            flags,
            rail: rail as u8,
        };
        let (why_no_fabric, gpu, &Config { dma_buf, relaxed_ordering, .. }) = (refusal.flatten(), gpu.cloned(), config);
        Ok(Arc::new(Self { in_host, in_gpu, why_no_fabric, gpu, dma_buf, relaxed_ordering, conn_info, nic }))
    }

    /// # Safety
    /// As for [`MemoryRegion::host`].
    unsafe fn register_both(&self, pages: Pages<'_>, access: Access, is_in_host: bool) -> Result<RegionKeys> {
        // SAFETY: the caller upholds this function's contract.
        let register = |is_relaxed| unsafe { MemoryRegion::register(&self.nic, pages, access, is_relaxed) };
        let strict = register(false)?;
        // Each MR counts against `ulimit -l`, so under a limit the second could make a later region fail.
        let is_limited = || is_in_host && getrlimit(Resource::Memlock).current.is_some();
        let relaxed = match self.relaxed_ordering {
            _ if self.nic.is_only_relaxed => None,
            Mode::Yes => Some(register(true).map_err(|why| why.during("PEAL_RELAXED_ORDERING is yes"))?),
            Mode::Try if !is_limited() => {
                register(true).inspect_err(|why| log::info!("a region has no relaxed ordering: {why}")).ok()
            }
            _ => None,
        };
        Ok(RegionKeys { strict, relaxed })
    }
}

/// A region's MRs on one NIC: one for signals and atomics, which keeps order on PCIe, and a faster one for data.
struct RegionKeys {
    strict: MemoryRegion,
    relaxed: Option<MemoryRegion>,
}

impl Mr for RegionKeys {
    fn lkey(&self) -> u32 {
        self.relaxed.as_ref().unwrap_or(&self.strict).keys().local
    }

    /// The high half is the rkey for signals and atomics.
    fn rkey(&self) -> u64 {
        join(self.relaxed.as_ref().unwrap_or(&self.strict).keys().remote, self.strict.keys().remote)
    }
}

impl MemoryDomain for IbDomain {
    unsafe fn register(&self, memory: &Registration) -> Result<Box<dyn Mr>> {
        let (address, len) = (memory.addr(), memory.len());
        let access = if memory.is_read_only() { Access::ReadOnly } else { Access::Remote };
        // SAFETY: the caller keeps the memory until the MR is dropped, and a region is there for peers to change.
        let register = |pages: Pages<'_>| unsafe { self.register_both(pages, access, memory.cpu_addr().is_some()) };
        let registered = match self.gpu.as_ref().filter(|_| memory.cpu_addr().is_none()) {
            None => register(by_address(address, len)),
            Some(_) if memory.kind() == MemoryKind::Managed => {
                Err(Error::new(Status::Unsupported, "it is managed memory"))
            }
            Some(gpu) => offer_gpu_memory(gpu, (address, len), self.dma_buf, self.nic.data_direct.is_some(), register)
                .map(|(keys, _)| keys),
        };
        let nic = self.nic.device().name();
        let failed = |error: Error| error.during(format_args!("{nic} cannot register a region of {len} bytes"));
        Ok(Box::new(registered.map_err(failed)?))
    }

    fn why_no_fabric(&self) -> Option<&str> {
        self.why_no_fabric.as_deref()
    }

    fn atomics(self: Arc<Self>) -> Result<Box<dyn NicAtomics>> {
        Ok(Box::new(LoopbackAtomics::new(self)?))
    }
}
