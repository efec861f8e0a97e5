//! An allocation that holds the rings, completion entries and records of many queue pairs.

use std::fmt;
use std::mem::offset_of;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use peal_device::internals::queue::{FlushWqe, RESULT_CELLS};
use peal_device::internals::sys::{Line, Word32, Word64};
use peal_device::internals::wqe::{Completion, Wqebb};
use static_assertions::const_assert;

use super::adapter::Adapter;
use crate::memory::MemoryBlock;
use crate::proto::devx::command::UmemOffset;
use crate::sys::cuda::Gpu;
use crate::sys::ibverbs::Pages;
use crate::sys::ibverbs::abi::ACCESS_LOCAL_WRITE;
use crate::sys::mlx5dv::abi;
use crate::sys::mlx5dv::library::{OwnedDevx, made};
use crate::transport::ib::{Access, MemoryRegion, MrMethod, allocate_for_nic, offer_gpu_memory};
use crate::{Config, Mode, Result, Status};

/// The firmware is told of memory in pages of this size, and a ring or a completion queue must start on one.
const PAGE: u64 = 4096;
/// A responder posts nothing and a pulse one request at a time, but a ring takes a page anyway.
pub(super) const SMALL_DEPTH: u32 = 64;
/// Reads of the peer's two kinds of memory, and of our own two.
pub(super) const MAX_FLUSH_WQES: usize = 4;

/// A pair of doorbell records: for a receive queue, and for the send queue.
pub(super) type Records = Line<[Word32; 2]>;

/// The page that follows each ring.
#[repr(C)]
pub(super) struct ControlPage {
    pub completion: Completion,
    pub records: Records,
    /// The firmware demands one, though nothing updates it.
    pub completion_records: Records,
    pub results: [Word64; RESULT_CELLS as usize + 1],
    pub flush_wqes: [FlushWqe; MAX_FLUSH_WQES],
}

const_assert!(size_of::<ControlPage>() as u64 <= PAGE && offset_of!(ControlPage, completion) == 0);

/// A block that the firmware knows by number.
struct Umem {
    _umem: OwnedDevx,
    number: u32,
    method: MrMethod,
    /// Requests put the results of atomics in it.
    region: MemoryRegion,
    block: MemoryBlock,
}

impl Umem {
    fn new(adapter: &Adapter, block: MemoryBlock, on: Option<(&Gpu, Mode)>) -> Result<Self> {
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
        let (domain, address, len) = (&adapter.nic.domain, block.addr(), block.len());
        let ((umem, number), method) = match on {
            Some((gpu, dma_buf)) => offer_gpu_memory(gpu, (address, len), dma_buf, register)?,
            None => (register(Pages { address, len, dma_buf: None })?, MrMethod::Host),
        };
        // SAFETY: the block is dropped after the region, and is there for the NIC to write.
        let region = unsafe {
            match on {
                Some((gpu, dma_buf)) => MemoryRegion::gpu(domain, gpu, (address, len), Access::Local, dma_buf),
                None => MemoryRegion::host(domain, address, len, Access::Local),
            }
        }?;
        Ok(Self { _umem: umem, number, method, region, block })
    }

    fn on_gpu(adapter: &Adapter, gpu: &Arc<Gpu>, len: u64, config: &Config) -> Result<Self> {
        let register = |block| Self::new(adapter, block, Some((gpu, config.dma_buf)));
        Ok(allocate_for_nic(gpu, len, PAGE, config.fabric, register)?.0)
    }
}

/// An address as posters name it, and as the firmware does.
#[derive(Clone, Copy)]
pub(super) struct UmemAddr {
    pub address: u64,
    pub place: UmemOffset,
}

pub(super) struct Rings {
    main: Umem,
    /// The send queues' records, if the CPU must be able to watch them and the rest is in a GPU's memory.
    watched: Option<Umem>,
    pub gpu: Option<Arc<Gpu>>,
    pub depth: u32,
    pub adapter: Arc<Adapter>,
}

fn ring_bytes(depth: u32) -> u64 {
    (u64::from(depth) * size_of::<Wqebb>() as u64).next_multiple_of(PAGE)
}

impl Rings {
    pub fn in_host(adapter: &Arc<Adapter>, count: u32, depth: u32) -> Result<Arc<Self>> {
        let main = Umem::new(adapter, MemoryBlock::host(u64::from(count) * (ring_bytes(depth) + PAGE))?, None)?;
        Ok(Arc::new(Self { main, watched: None, gpu: None, depth, adapter: adapter.clone() }))
    }

    pub fn in_gpu(
        adapter: &Arc<Adapter>,
        gpu: &Arc<Gpu>,
        count: u32,
        config: &Config,
        is_watched: bool,
    ) -> Result<Arc<Self>> {
        let (count, depth) = (u64::from(count), config.queue_depth);
        let main = Umem::on_gpu(adapter, gpu, count * (ring_bytes(depth) + PAGE), config)?;
        let records = (count * size_of::<Records>() as u64).next_multiple_of(PAGE);
        let watched = is_watched.then(|| Umem::new(adapter, MemoryBlock::pinned(gpu, records)?, None)).transpose()?;
        Ok(Arc::new(Self { main, watched, gpu: Some(gpu.clone()), depth, adapter: adapter.clone() }))
    }

    fn umem_addr(umem: &Umem, offset: u64) -> UmemAddr {
        assert!(offset < umem.block.len(), "no such queue pair");
        UmemAddr { address: umem.block.addr() + offset, place: UmemOffset { umem: umem.number, offset } }
    }

    pub fn ring(&self, index: u32) -> UmemAddr {
        Self::umem_addr(&self.main, u64::from(index) * (ring_bytes(self.depth) + PAGE))
    }

    /// The member of a queue pair's [`ControlPage`] at this offset.
    pub fn control_page(&self, index: u32, offset: usize) -> UmemAddr {
        Self::umem_addr(&self.main, self.ring(index).place.offset + ring_bytes(self.depth) + offset as u64)
    }

    pub fn records(&self, index: u32) -> UmemAddr {
        match &self.watched {
            Some(watched) => Self::umem_addr(watched, u64::from(index) * size_of::<Records>() as u64),
            None => self.control_page(index, offset_of!(ControlPage, records)),
        }
    }

    /// The address of the send queue's record.
    pub fn record(&self, index: u32) -> u64 {
        self.records(index).address + size_of::<Word32>() as u64
    }

    pub fn results_key(&self) -> u32 {
        self.main.region.keys().local
    }

    fn gpu_that_holds(&self, address: u64) -> Option<&Gpu> {
        self.gpu.as_deref().filter(|_| address.wrapping_sub(self.main.block.addr()) < self.main.block.len())
    }

    /// # Safety
    /// The address is from this block, with room for the values, and neither the NIC nor a poster is using it.
    pub unsafe fn write<T>(&self, address: u64, values: &[T]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match self.gpu_that_holds(address) {
                Some(gpu) => return gpu.copy(address, values.as_ptr() as u64, size_of_val(values) as u64),
                None => (address as *mut T).copy_from_nonoverlapping(values.as_ptr(), values.len()),
            }
        }
        Ok(())
    }

    /// Looks at atomic words that the NIC or posters may be writing.
    ///
    /// # Safety
    /// The address is of a `T` in this block.
    pub unsafe fn inspect<T: Default, U>(&self, address: u64, look: impl FnOnce(&T) -> U) -> Result<U> {
        let Some(gpu) = self.gpu_that_holds(address) else {
            // SAFETY: the caller's promise.
            return Ok(look(unsafe { (address as *const T).as_ref() }.ok_or(Status::Internal)?));
        };
        let mut copy = T::default();
        // SAFETY: the caller's promise.
        unsafe { gpu.copy((&raw mut copy) as u64, address, size_of::<T>() as u64) }?;
        Ok(look(&copy))
    }
}

impl fmt::Display for Rings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Umem { block, method, .. } = &self.main;
        match self.gpu {
            Some(_) => write!(f, "rings in {} by {method}", block.backing()),
            None => f.write_str("rings in host memory"),
        }
    }
}
