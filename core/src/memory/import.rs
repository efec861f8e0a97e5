//! Opens another process's handles.

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use super::pin::Pin;
use super::shared_file::{self, FileMapping};
use crate::cuda::{DriverResult, Gpu, Opaque, Owned, RawPool, Resource, ShareableRef};
use crate::wire::share::{Chunk, Handle};
use crate::{Result, cache};

/// A peer's allocation, mapped here. The addresses are those of its first byte.
#[derive(Debug)]
pub(super) struct Import {
    pub(super) gpu_addr: Option<u64>,
    pub(super) cpu_addr: Option<u64>,
    holds: Holds,
}

/// The fields of each variant are released in order.
#[derive(Debug)]
enum Holds {
    Gpu(Owned, Option<Arc<PoolSlot>>),
    File(Option<Pin>, FileMapping),
}

impl cache::Mapping for Import {
    fn close(self) -> Result<()> {
        match self.holds {
            Holds::Gpu(memory, pool) => {
                let freed = memory.release();
                Ok(freed.and(pool.and_then(Arc::into_inner).map_or(Ok(()), PoolSlot::destroy))?)
            }
            Holds::File(pin, mapping) => {
                let unpinned = pin.map_or(Ok(()), Pin::release);
                unpinned.and(mapping.release().map_err(Into::into))
            }
        }
    }
}

impl Import {
    fn on_gpu(addr: u64, memory: Owned, pool: Option<Arc<PoolSlot>>) -> Self {
        Self { gpu_addr: Some(addr), cpu_addr: None, holds: Holds::Gpu(memory, pool) }
    }

    /// The driver counts the opens of one handle, so several contexts on a GPU may each make one.
    pub(super) fn legacy(gpu: &Arc<Gpu>, handle: &Opaque) -> DriverResult<Self> {
        let _entered = gpu.enter()?;
        let addr = gpu.driver().open_legacy(handle)?;
        Ok(Self::on_gpu(addr, Owned::of(gpu, Resource::LegacyImport(addr)), None))
    }

    /// The chunks are adjacent, and `fds` has a descriptor for each that needs one.
    pub(super) fn vmm(gpu: &Arc<Gpu>, chunks: &[Chunk], fds: &[OwnedFd]) -> DriverResult<Self> {
        let (driver, _entered) = (gpu.driver(), gpu.enter()?);
        let total = chunks.iter().map(|chunk| chunk.extent.len).sum();
        let start = driver.reserve(total, 0)?;
        let mut memory = Owned::of(gpu, Resource::Reservation { addr: start, len: total });
        let (mut addr, mut fds) = (start, fds.iter());
        for Chunk { extent, handle } in chunks {
            let physical = driver.import_physical(shareable(handle, &mut fds))?;
            let imported = Owned::of(gpu, Resource::Physical(physical));
            // SAFETY: the handle is live, and this part of our reservation is free.
            unsafe { driver.map(addr, extent.len, physical) }?;
            memory.push(Resource::Mapping { addr, len: extent.len });
            // The mapping keeps the memory.
            imported.release()?;
            addr += extent.len;
        }
        driver.grant_access(start, total, gpu.ordinal())?;
        Ok(Self::on_gpu(start, memory, None))
    }

    pub(super) fn pool(
        gpu: &Arc<Gpu>,
        slot: Arc<PoolSlot>,
        handle: &Handle,
        pointer: &Opaque,
        fds: &[OwnedFd],
    ) -> DriverResult<Self> {
        let pool = slot.get_or_import(gpu, shareable(handle, &mut fds.iter()))?;
        let _entered = gpu.enter()?;
        // SAFETY: the slot keeps the pool.
        let addr = unsafe { gpu.driver().import_pool_pointer(pool, pointer) }?;
        Ok(Self::on_gpu(addr, Owned::of(gpu, Resource::Memory(addr)), Some(slot)))
    }

    pub(super) fn file(gpu: Option<&Arc<Gpu>>, fd: BorrowedFd<'_>, len: u64) -> Result<Self> {
        shared_file::check_holds(fd, len)?;
        let mapping = FileMapping::new(fd, len)?;
        let addr = mapping.addr();
        // SAFETY: the file cannot shrink, and the pin is released before the mapping.
        let pin = gpu.map(|gpu| unsafe { Pin::new(gpu, addr..addr + len) }).transpose()?;
        Ok(Self { gpu_addr: pin.as_ref().map(Pin::gpu_addr), cpu_addr: Some(addr), holds: Holds::File(pin, mapping) })
    }
}

fn shareable<'a>(handle: &'a Handle, fds: &mut impl Iterator<Item = &'a OwnedFd>) -> ShareableRef<'a> {
    match handle {
        Handle::Fabric(bytes) => ShareableRef::Fabric(bytes),
        Handle::Fd => ShareableRef::Fd(fds.next().expect("the descriptors were counted").as_fd()),
    }
}

/// Imports a pool, and gives the GPU access to it.
pub(super) fn import_pool(gpu: &Arc<Gpu>, shareable: ShareableRef<'_>) -> DriverResult<(RawPool, Owned)> {
    let _entered = gpu.enter()?;
    let pool = gpu.driver().import_pool(shareable)?;
    let owned = Owned::of(gpu, Resource::Pool(pool));
    // SAFETY: the pool was just imported.
    unsafe { gpu.driver().set_pool_access(pool, gpu.ordinal(), true) }?;
    Ok((pool, owned))
}

/// One peer process's pools, as imported for one GPU. Each lasts as long as an allocation from it is mapped.
#[derive(Default)]
pub(super) struct Pools(Mutex<HashMap<u64, Weak<PoolSlot>>>);

impl Pools {
    pub(super) fn slot(&self, pool_id: u64) -> Arc<PoolSlot> {
        super::get_or_insert(&self.0, pool_id, PoolSlot::default)
    }
}

/// Has a lock of its own, so that a slow import holds up only those who want the same pool.
#[derive(Debug, Default)]
pub(super) struct PoolSlot(Mutex<Option<(RawPool, Owned)>>);

impl PoolSlot {
    fn get_or_import(&self, gpu: &Arc<Gpu>, shareable: ShareableRef<'_>) -> DriverResult<RawPool> {
        let mut slot = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        match &*slot {
            Some((pool, _)) => Ok(*pool),
            None => Ok(slot.insert(import_pool(gpu, shareable)?).0),
        }
    }

    fn destroy(self) -> DriverResult {
        self.0.into_inner().unwrap_or_else(PoisonError::into_inner).map_or(Ok(()), |(_, pool)| pool.release())
    }
}
