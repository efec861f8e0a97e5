//! A context's NIC, with what every session on it shares.

use std::sync::Arc;

use super::conn_info::{ConnInfo, FlushBuffer};
use super::memory::{Access, MemoryRegion, allocate_for_nic};
use super::nic::Nic;
use crate::memory::MemoryBlock;
use crate::sys::cuda::{Attribute, Gpu};
use crate::sys::ibverbs::abi;
use crate::sys::page_size;
use crate::{Config, Result};

/// `CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER`
const ORDERED_FOR_OWNER: u32 = 100;

/// A page that is registered for as long as it is allocated.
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
    pub why_no_fabric: Option<String>,
    pub conn_info: ConnInfo,
    pub nic: Nic,
}

impl IbDomain {
    /// Fails, among other causes, if the NIC cannot register memory of the GPU.
    pub fn on(nic: Nic, config: &Config, gpu: Option<&Arc<Gpu>>) -> Result<Arc<Self>> {
        let (page, block) = (page_size(), MemoryBlock::host(page_size())?);
        // SAFETY: a scratch page drops its region first, and nothing reads its bytes.
        let region = unsafe { MemoryRegion::host(&nic.domain, block.addr(), page, Access::Remote) }?;
        let in_host = FlushPage { region, block };
        let in_gpu = gpu.map(|gpu| {
            // Allocated like a region, so that it is a fair trial of whether those can be registered.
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
        Ok(Arc::new(Self { in_host, in_gpu, why_no_fabric: refusal.flatten(), conn_info, nic }))
    }
}
