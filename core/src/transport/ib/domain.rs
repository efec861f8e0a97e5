//! A context's NIC, with what every session on it shares.

use std::sync::Arc;

use super::conn_info::{ConnInfo, FlushBuffer};
use super::memory::{Access, MemoryRegion, allocate_for_nic};
use super::nic::Nic;
use crate::memory::{MemoryBlock, Registration};
use crate::sys::cuda::{Attribute, Gpu};
use crate::sys::ibverbs::abi;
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
    fn for_peers(&self) -> FlushBuffer {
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
    pub conn_info: ConnInfo,
    pub nic: Nic,
}

impl IbDomain {
    /// Fails, among other causes, if the NIC cannot register memory of the GPU.
    pub fn on(nic: Nic, config: &Config, gpu: Option<&Arc<Gpu>>) -> Result<Arc<Self>> {
        let (page, block) = (page_size(), MemoryBlock::host(page_size())?);
        // SAFETY: a flush page drops its region first, and nothing reads its bytes.
        let region = unsafe { MemoryRegion::host(&nic.domain, block.addr(), page, Access::Remote) }?;
        let in_host = FlushPage { region, block };
        let in_gpu = gpu.map(|gpu| {
            // Allocated like a region, so that it tests whether regions can be registered.
            let (flush_buffer, refusal) = allocate_for_nic(gpu, page, page, config.fabric, |block| {
                // SAFETY: as above.
                let region = unsafe {
                    MemoryRegion::gpu(&nic.domain, gpu, (block.addr(), page), Access::Remote, config.dma_buf)
                }?;
                Ok(FlushPage { region, block })
            })?;
            gpu.enable_sync_memops().map(|()| (flush_buffer, refusal))
        });
        let (in_gpu, refusal) = in_gpu.transpose()?.unzip();
        let ordering = gpu.map_or(Ok(0), |gpu| gpu.feature(Attribute::RdmaWritesOrdering))?;
        let conn_info = ConnInfo {
            port: nic.port.address,
            in_host: in_host.for_peers(),
            in_gpu: in_gpu.as_ref().map(FlushPage::for_peers).unwrap_or_default(),
            gpu_orders_writes: (ordering >= ORDERED_FOR_OWNER).into(),
        };
        let (why_no_fabric, gpu, dma_buf) = (refusal.flatten(), gpu.cloned(), config.dma_buf);
        Ok(Arc::new(Self { in_host, in_gpu, why_no_fabric, gpu, dma_buf, conn_info, nic }))
    }
}

impl MemoryDomain for IbDomain {
    unsafe fn register(&self, memory: &Registration) -> Result<Box<dyn Mr>> {
        let (pd, address, len) = (&self.nic.domain, memory.addr(), memory.len());
        let access = if memory.is_read_only() { Access::ReadOnly } else { Access::Remote };
        // SAFETY: the caller keeps the memory until the MR is dropped, and a region is there for peers to change.
        let registered = unsafe {
            match self.gpu.as_ref().filter(|_| memory.cpu_addr().is_none()) {
                None => MemoryRegion::host(pd, address, len, access),
                Some(_) if memory.kind() == MemoryKind::Managed => {
                    Err(Error::new(Status::Unsupported, "it is managed memory"))
                }
                Some(gpu) => MemoryRegion::gpu(pd, gpu, (address, len), access, self.dma_buf),
            }
        };
        let nic = self.nic.device().name();
        let failed = |error: Error| error.during(format_args!("{nic} cannot register a region of {len} bytes"));
        Ok(Box::new(registered.map_err(failed)?))
    }

    fn why_no_fabric(&self) -> Option<&str> {
        self.why_no_fabric.as_deref()
    }
}

/// The rkey of a grant from a peer with one NIC.
pub(crate) fn only_rkey(rkeys: &[u64]) -> Result<u32> {
    match *rkeys {
        [rkey] if let Ok(rkey) = rkey.try_into() => Ok(rkey),
        _ => Err(Error::new(Status::BadKey, "the key's owner did not answer with one rkey for its NIC")),
    }
}
