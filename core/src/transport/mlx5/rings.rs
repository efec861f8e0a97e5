//! The umems that hold the buffers of many queue pairs.

use std::fmt;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use super::adapter::Adapter;
use crate::memory::MemoryBlock;
use crate::proto::devx::buffers::{PAGE, QpBuffers, UmemAddr};
use crate::proto::layout::{CpuStore, Store};
use crate::sys::cuda::Gpu;
use crate::sys::ibverbs::Pages;
use crate::sys::ibverbs::abi::ACCESS_LOCAL_WRITE;
use crate::sys::mlx5dv::abi;
use crate::sys::mlx5dv::library::{OwnedDevx, made};
use crate::transport::ib::{Access, MemoryRegion, MrMethod, allocate_for_nic, by_address, offer_gpu_memory};
use crate::{Config, Error, Mode, Result};

/// The depth of a responder's SQ, which posts nothing, and of a keepalive's, which has one WQE at a time. An SQ takes
/// a whole page anyway.
const SMALL_DEPTH: u32 = 64;

/// A block that the firmware knows by number.
struct UmemBlock {
    _umem: OwnedDevx,
    number: u32,
    method: MrMethod,
    /// The MR through which atomics write their results to the block, if any do.
    region: Option<MemoryRegion>,
    block: MemoryBlock,
}

impl UmemBlock {
    fn new(adapter: &Adapter, block: MemoryBlock, on: Option<(&Gpu, Mode)>, has_results: bool) -> Result<Self> {
        let register = |pages: Pages<'_>| {
            let mut request = abi::UmemRequest {
                addr: pages.dma_buf.map_or(pages.address, |(_, offset)| offset),
                size: pages.len,
                access: ACCESS_LOCAL_WRITE,
                pgsz_bitmap: PAGE,
                comp_mask: pages.dma_buf.map_or(0, |_| abi::UMEM_IS_DMA_BUF.into()),
                dmabuf_fd: pages.dma_buf.map_or(-1, |(fd, _)| fd.as_raw_fd()),
            };
            // SAFETY: the context is open, and the block is dropped after this.
            unsafe {
                let umem = (adapter.library.umem_reg)(adapter.context(), &raw mut request);
                let umem = made("mlx5dv_devx_umem_reg_ex", umem)?;
                Ok((OwnedDevx { raw: umem.cast(), destroy: adapter.library.umem_dereg }, (*umem).umem_id))
            }
        };
        let (nic, address, len) = (&adapter.ib.nic, block.addr(), block.len());
        let ((umem, number), method) = match on {
            Some((gpu, dma_buf)) => offer_gpu_memory(gpu, (address, len), dma_buf, false, register)?,
            None => (register(by_address(address, len))?, MrMethod::Host),
        };
        // SAFETY: the block is dropped after the region, and is there for the NIC to write.
        let region = has_results.then(|| unsafe {
            match on {
                Some((gpu, dma_buf)) => MemoryRegion::gpu(nic, gpu, (address, len), Access::Local, dma_buf),
                None => MemoryRegion::host(nic, address, len, Access::Local),
            }
        });
        Ok(Self { _umem: umem, number, method, region: region.transpose()?, block })
    }

    fn start(&self) -> UmemAddr {
        UmemAddr::start_of(self.number, self.block.addr())
    }

    fn on_gpu(adapter: &Adapter, gpu: &Arc<Gpu>, len: u64, config: &Config) -> Result<Self> {
        let register = |block| Self::new(adapter, block, Some((gpu, config.dma_buf)), true);
        Ok(allocate_for_nic(gpu, len, PAGE, config.fabric, register)?.0)
    }
}

pub(super) struct Rings {
    main: UmemBlock,
    /// The doorbell records, if a CPU thread must poll them and the rest is in a GPU's memory.
    records: Option<UmemBlock>,
    count: u32,
    pub gpu: Option<Arc<Gpu>>,
    pub depth: u32,
    pub adapter: Arc<Adapter>,
}

impl Rings {
    /// For QPs that post no atomics, and at most a few other WQEs at a time.
    pub fn small(adapter: &Arc<Adapter>, count: u32) -> Result<Arc<Self>> {
        Self::host_block(adapter, count, SMALL_DEPTH, false)
    }

    pub fn in_host(adapter: &Arc<Adapter>, count: u32, depth: u32) -> Result<Arc<Self>> {
        Self::host_block(adapter, count, depth, true)
    }

    fn host_block(adapter: &Arc<Adapter>, count: u32, depth: u32, has_results: bool) -> Result<Arc<Self>> {
        let main = UmemBlock::new(adapter, MemoryBlock::host(QpBuffers::umem_bytes(count, depth))?, None, has_results)?;
        Ok(Arc::new(Self { main, records: None, count, gpu: None, depth, adapter: adapter.clone() }))
    }

    pub fn in_gpu(
        adapter: &Arc<Adapter>,
        gpu: &Arc<Gpu>,
        count: u32,
        config: &Config,
        cpu_rings: bool,
    ) -> Result<Arc<Self>> {
        let depth = config.queue_depth;
        let main = UmemBlock::on_gpu(adapter, gpu, QpBuffers::umem_bytes(count, depth), config)?;
        let in_host =
            || UmemBlock::new(adapter, MemoryBlock::pinned(gpu, QpBuffers::record_bytes(count))?, None, false);
        let records = cpu_rings.then(in_host).transpose()?;
        Ok(Arc::new(Self { main, records, count, gpu: Some(gpu.clone()), depth, adapter: adapter.clone() }))
    }

    /// The buffers of the QP with this index.
    pub fn buffers(&self, index: u32) -> QpBuffers {
        assert!(index < self.count, "no such queue pair");
        QpBuffers::at(self.main.start(), self.records.as_ref().map(UmemBlock::start), self.depth, index)
    }

    pub fn results_key(&self) -> u32 {
        self.main.region.as_ref().map_or(0, |region| region.keys().local)
    }

    fn gpu_that_holds(&self, address: u64) -> Option<&Gpu> {
        self.gpu.as_deref().filter(|_| address.wrapping_sub(self.main.block.addr()) < self.main.block.len())
    }

    /// Looks at atomic words that the NIC or posting threads may be writing.
    ///
    /// # Safety
    /// `at` is a `T` in one of these umems.
    pub unsafe fn inspect<T: Default, U>(&self, at: *const T, look: impl FnOnce(&T) -> U) -> Result<U> {
        let Some(gpu) = self.gpu_that_holds(at as u64) else {
            // SAFETY: `at` is a `T` in one of these umems, and that one is host memory.
            return Ok(look(unsafe { &*at }));
        };
        let mut copy = T::default();
        // SAFETY: both ends are a `T`.
        unsafe { gpu.copy((&raw mut copy) as u64, at as u64, size_of::<T>() as u64) }?;
        Ok(look(&copy))
    }
}

impl Store for Rings {
    type Error = Error;

    unsafe fn write<T>(&self, to: *const T, values: &[T]) -> Result<()> {
        // SAFETY: `to` has room for the values, in one of these umems.
        unsafe {
            match self.gpu_that_holds(to as u64) {
                Some(gpu) => gpu.copy(to as u64, values.as_ptr() as u64, size_of_val(values) as u64),
                None => Ok(CpuStore.write(to, values)?),
            }
        }
    }

    unsafe fn store_words(&self, address: u64, words: &[u32]) -> Result<()> {
        // SAFETY: the words are aligned, and a copy by the driver writes each whole.
        unsafe {
            match self.gpu_that_holds(address) {
                Some(_) => self.write(address as *const u32, words),
                None => Ok(CpuStore.store_words(address, words)?),
            }
        }
    }
}

impl fmt::Display for Rings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let UmemBlock { block, method, .. } = &self.main;
        write!(f, "rings in {} by {method}", block.backing())
    }
}
