//! Opens another process's handles.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, LazyLock, Weak};

use super::cache;
use super::descriptors::Client;
use super::pin::Pin;
use super::shared_file::{self, FileMapping};
use crate::proto::wire::share::{Chunk, Handle};
use crate::sys::cuda::{DriverError, DriverResult, Gpu, Opaque, Owned, RawPool, Resource, Shareable, ShareableRef};
use crate::sys::sync::Mutex;
use crate::{Error, Result, Status};

/// Why an import failed.
pub(super) enum ImportError {
    /// This process's driver did not take the handle.
    Driver(DriverError),
    /// A descriptor did not come.
    Descriptor(Error),
}

impl From<DriverError> for ImportError {
    fn from(error: DriverError) -> Self {
        Self::Driver(error)
    }
}

/// A peer's allocation, mapped here. The addresses are those of its first byte.
#[derive(Debug)]
pub(super) struct ImportedMemory {
    pub(super) gpu_addr: Option<u64>,
    pub(super) cpu_addr: Option<u64>,
    holds: DriverObjects,
}

/// The fields of each variant are released in order.
#[derive(Debug)]
enum DriverObjects {
    Gpu(Owned),
    Pool(PoolHold),
    File(Option<Pin>, FileMapping),
}

impl cache::CachedMapping for ImportedMemory {
    fn close(self) -> Result<()> {
        match self.holds {
            DriverObjects::Gpu(memory) => Ok(memory.release()?),
            DriverObjects::Pool(mut hold) => Ok(hold.release()?),
            DriverObjects::File(pin, mapping) => {
                let unpinned = pin.map_or(Ok(()), Pin::release);
                unpinned.and(mapping.release().map_err(Into::into))
            }
        }
    }
}

impl ImportedMemory {
    fn on_gpu(addr: u64, holds: DriverObjects) -> Self {
        Self { gpu_addr: Some(addr), cpu_addr: None, holds }
    }

    /// The driver counts the opens of one handle, so several contexts on a GPU may each make one.
    pub(super) fn legacy(gpu: &Arc<Gpu>, handle: &Opaque) -> DriverResult<Self> {
        let _entered = gpu.enter()?;
        let addr = gpu.driver().open_legacy(handle)?;
        Ok(Self::on_gpu(addr, DriverObjects::Gpu(Owned::of(gpu, Resource::LegacyImport(addr)))))
    }

    /// The chunks are adjacent. Each descriptor is closed before the next is asked for.
    pub(super) fn vmm(gpu: &Arc<Gpu>, chunks: &[Chunk], owner: Option<&Client>) -> Result<Self, ImportError> {
        let (driver, _entered) = (gpu.driver(), gpu.enter()?);
        let total = chunks.iter().map(|chunk| chunk.extent.len).sum();
        let start = driver.reserve(total, 0)?;
        let mut memory = Owned::of(gpu, Resource::Reservation { addr: start, len: total });
        let mut addr = start;
        for (index, Chunk { extent, handle }) in chunks.iter().enumerate() {
            let physical = driver.import_physical((&shareable(handle, index, owner)?).into())?;
            let imported = Owned::of(gpu, Resource::Physical(physical));
            // SAFETY: the handle is live, and this part of our reservation is free.
            unsafe { driver.map(addr, extent.len, physical) }?;
            memory.push(Resource::Mapping { addr, len: extent.len });
            // The mapping keeps the memory.
            imported.release()?;
            addr += extent.len;
        }
        driver.grant_access(start, total, gpu.ordinal())?;
        Ok(Self::on_gpu(start, DriverObjects::Gpu(memory)))
    }

    pub(super) fn pool(
        gpu: &Arc<Gpu>,
        slot: Arc<PoolSlot>,
        handle: &Handle,
        pointer: &Opaque,
        owner: Option<&Client>,
    ) -> Result<Self, ImportError> {
        let (addr, hold) = slot.hold(gpu, (&shareable(handle, 0, owner)?).into(), pointer)?;
        Ok(Self::on_gpu(addr, DriverObjects::Pool(hold)))
    }

    pub(super) fn file(gpu: Option<&Arc<Gpu>>, fd: BorrowedFd<'_>, offset: u64, len: u64) -> Result<Self> {
        shared_file::check_holds(fd, offset, len)?;
        let mapping = FileMapping::new(fd, offset, len)?;
        let addr = mapping.addr();
        // SAFETY: the file cannot shrink, and the pin is released before the mapping.
        let pin = gpu.map(|gpu| unsafe { Pin::new(gpu, addr..addr + len, &[]) }).transpose()?;
        Ok(Self {
            gpu_addr: pin.as_ref().map(Pin::gpu_addr),
            cpu_addr: Some(addr),
            holds: DriverObjects::File(pin, mapping),
        })
    }
}

fn shareable(handle: &Handle, index: usize, owner: Option<&Client>) -> Result<Shareable, ImportError> {
    match *handle {
        Handle::Fabric(bytes) => Ok(Shareable::Fabric(bytes)),
        Handle::Fd => {
            let fetched = owner.ok_or_else(no_descriptor).and_then(|owner| owner.fetch(index));
            fetched.map(Shareable::Fd).map_err(ImportError::Descriptor)
        }
    }
}

pub(super) fn no_descriptor() -> Error {
    Error::new(Status::NotMapped, "it is shared by file descriptor, and no Unix socket reaches its owner")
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

/// A peer's pool as imported for one GPU. All the contexts of this process share it, so that the driver is given each
/// allocation once. It has a lock of its own, so that a slow import holds up only those who want the same pool.
#[derive(Debug, Default)]
pub(super) struct PoolSlot(Mutex<PoolState>);

#[derive(Debug, Default)]
struct PoolState {
    /// Each imported allocation's address, and how many imports hold it.
    allocations: HashMap<Opaque, (u64, usize, Owned)>,
    /// It lasts as long as an allocation from it is mapped.
    pool: Option<(RawPool, Owned)>,
}

impl PoolSlot {
    pub(super) fn of(gpu: &Gpu, owner_process: u128, pool_id: u64) -> Arc<Self> {
        type Name = (usize, u32, u128, u64);
        static SLOTS: LazyLock<Mutex<HashMap<Name, Weak<PoolSlot>>>> = LazyLock::new(Mutex::default);
        super::get_or_insert(
            &SLOTS,
            (Arc::as_ptr(gpu.driver()).addr(), gpu.ordinal(), owner_process, pool_id),
            Self::default,
        )
    }

    fn hold(
        self: Arc<Self>,
        gpu: &Arc<Gpu>,
        shareable: ShareableRef<'_>,
        pointer: &Opaque,
    ) -> DriverResult<(u64, PoolHold)> {
        let mut state = self.0.lock();
        let PoolState { allocations, pool } = &mut *state;
        let (addr, holds, _) = match allocations.entry(*pointer) {
            Entry::Occupied(held) => held.into_mut(),
            Entry::Vacant(unheld) => {
                let (raw, _) = if let Some(pool) = pool { pool } else { pool.insert(import_pool(gpu, shareable)?) };
                let _entered = gpu.enter()?;
                // SAFETY: the slot keeps the pool.
                let addr = unsafe { gpu.driver().import_pool_pointer(*raw, pointer) }?;
                unheld.insert((addr, 0, Owned::of(gpu, Resource::Memory(addr))))
            }
        };
        *holds += 1;
        Ok((*addr, PoolHold { slot: Some(self.clone()), pointer: *pointer }))
    }
}

/// One import's hold on an allocation of a pool.
#[derive(Debug)]
struct PoolHold {
    slot: Option<Arc<PoolSlot>>,
    pointer: Opaque,
}

impl PoolHold {
    fn release(&mut self) -> DriverResult {
        let Some(slot) = self.slot.take() else { return Ok(()) };
        let mut state = slot.0.lock();
        let Entry::Occupied(mut held) = state.allocations.entry(self.pointer) else { return Ok(()) };
        held.get_mut().1 -= 1;
        let freed = if held.get().1 == 0 { held.remove().2.release() } else { Ok(()) };
        let is_unused = state.allocations.is_empty();
        freed.and(state.pool.take_if(|_| is_unused).map_or(Ok(()), |(_, pool)| pool.release()))
    }
}

impl Drop for PoolHold {
    fn drop(&mut self) {
        if let Err(error) = self.release() {
            log::error!("closing a peer's pool memory: {error}");
        }
    }
}
