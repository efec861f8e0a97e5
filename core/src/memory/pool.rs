//! Stream-ordered pools.

use std::sync::Arc;

use super::import::import_pool;
use crate::sys::cuda::{
    self, Attribute, Gpu, Opaque, Owned, RawPool, RawStream, Resource, Shareable, ShareableRef, Sharing, Stream,
};
use crate::{Error, Mode, Result, Status};

/// How to make a [`Pool`]. Start from the default, and change fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolOptions {
    /// How the pool's memory can be shared with other processes. The default is that it cannot.
    pub sharing: Sharing,
    /// If that type cannot be exported here, `Yes` fails, and `Try` goes from fabric to POSIX fd to none. `No` takes
    /// none at once.
    pub mode: Mode,
    /// The pool keeps this many bytes at a synchronisation, and frees unused ones beyond. The default keeps all.
    pub release_threshold: u64,
    /// The bytes to reserve at once.
    pub initial_size: u64,
}

impl Default for PoolOptions {
    fn default() -> Self {
        Self { sharing: Sharing::None, mode: Mode::Try, release_threshold: u64::MAX, initial_size: 0 }
    }
}

/// A pool of GPU memory that is allocated and freed in stream order, as by `cudaMallocAsync`.
///
/// Unlike the default pool, it can be made so that other processes map its memory once it is registered. It may be
/// dropped while allocations live: the driver then frees it with the last of them.
#[derive(Debug)]
pub struct Pool {
    raw: RawPool,
    sharing: Sharing,
    fallback: Option<String>,
    owned: Owned,
}

impl Pool {
    /// A pool on the GPU with this ordinal.
    pub fn new(gpu: u32, options: &PoolOptions) -> Result<Self> {
        Self::on(&Gpu::open(cuda::load()?, gpu, Mode::No)?, options)
    }

    pub(crate) fn on(gpu: &Arc<Gpu>, options: &PoolOptions) -> Result<Self> {
        let _entered = gpu.enter()?;
        if !gpu.supports(Attribute::Pools)? {
            return Err(Error::new(Status::Unsupported, format_args!("{gpu:?} has no stream-ordered pools")));
        }
        let mut sharing = if options.mode == Mode::No { Sharing::None } else { options.sharing };
        let mut passed_over = Vec::new();
        let mut pool = loop {
            let why = match Self::create(gpu, sharing) {
                Ok(pool) => break pool,
                Err(why) => why.during(format_args!("making a pool with {sharing}")),
            };
            sharing = match (options.mode, sharing) {
                (Mode::Try, Sharing::Fabric) => Sharing::Fd,
                (Mode::Try, Sharing::Fd) => Sharing::None,
                _ => return Err(why),
            };
            log::debug!("falling back to {sharing}: {why}");
            passed_over.push(why.to_string());
        };
        pool.fallback = (!passed_over.is_empty()).then(|| passed_over.join("; "));
        pool.set_release_threshold(options.release_threshold)?;
        if options.initial_size > 0 {
            let stream = Stream::new(gpu)?;
            // SAFETY: the stream is ours, and nothing uses the memory.
            unsafe { pool.free_entered(pool.alloc(options.initial_size, stream.raw())?, stream.raw()) }?;
            stream.synchronize()?;
        }
        Ok(pool)
    }

    fn create(gpu: &Arc<Gpu>, sharing: Sharing) -> Result<Self> {
        if !sharing.is_in(gpu.feature(Attribute::PoolHandleTypes)?) {
            let needs = if sharing == Sharing::Fabric { ", which need an IMEX channel" } else { "" };
            return Err(Error::new(Status::Unsupported, format_args!("{gpu:?} has no such pools{needs}")));
        }
        if sharing == Sharing::Fabric {
            gpu.check_fabric_handles()?;
        }
        let created = gpu.driver().create_pool(gpu.ordinal(), sharing).and_then(|raw| {
            let owned = Owned::of(gpu, Resource::Pool(raw));
            if sharing != Sharing::None {
                // Creation succeeds even where every export is refused.
                // SAFETY: the pool was just made.
                unsafe { gpu.driver().export_pool(raw, sharing) }?;
            }
            Ok(Self { raw, sharing, fallback: None, owned })
        });
        created.map_err(|error| error.with_remedy(sharing))
    }

    /// The sharing that the pool has.
    pub fn sharing(&self) -> Sharing {
        self.sharing
    }

    /// Why that is not the sharing that was asked for, if [`Mode::Try`] fell back.
    pub fn why_fallback(&self) -> Option<&str> {
        self.fallback.as_deref()
    }

    /// The `CUmemoryPool`, for `cudaMallocFromPoolAsync` or `cudaDeviceSetMemPool`.
    pub fn cuda_pool(&self) -> RawPool {
        self.raw
    }

    /// Changes [`PoolOptions::release_threshold`].
    pub fn set_release_threshold(&self, bytes: u64) -> Result<()> {
        let (gpu, _entered) = self.enter()?;
        // SAFETY: the pool lives as long as `self`.
        Ok(unsafe { gpu.driver().set_release_threshold(self.raw, bytes) }?)
    }

    /// Allocates memory, not cleared, for work that comes later in `stream`. 0 bytes give the address 0.
    ///
    /// # Safety
    ///
    /// The stream is live, and on the pool's GPU.
    pub unsafe fn alloc(&self, bytes: u64, stream: RawStream) -> Result<u64> {
        if bytes == 0 {
            return Ok(0);
        }
        let (gpu, _entered) = self.enter()?;
        // SAFETY: the pool lives as long as `self`, and the stream is live and on its GPU.
        unsafe { gpu.driver().alloc_async(self.raw, bytes, stream) }
            .map_err(|error| Error::from(error).during(format_args!("allocating {bytes} bytes from a pool")))
    }

    /// Frees an allocation after the work that is in `stream`. The address 0 is ignored.
    ///
    /// # Safety
    ///
    /// The stream is live. The allocation is no longer registered or imported anywhere, and no later work uses it.
    pub unsafe fn free(&self, address: u64, stream: RawStream) -> Result<()> {
        let _entered = self.enter()?;
        // SAFETY: the GPU is entered, the stream is live, and no later work uses the allocation.
        unsafe { self.free_entered(address, stream) }
    }

    /// # Safety
    /// As for [`Pool::free`], and the pool's GPU is entered.
    unsafe fn free_entered(&self, address: u64, stream: RawStream) -> Result<()> {
        if address == 0 {
            return Ok(());
        }
        // SAFETY: the stream is live, and nothing uses the allocation after the stream's work.
        Ok(unsafe { self.owned.gpu().driver().free_async(address, stream) }?)
    }

    /// Allocates memory, not cleared, that any stream may use at once.
    pub fn alloc_blocking(&self, bytes: u64) -> Result<u64> {
        if bytes == 0 {
            return Ok(0);
        }
        let (_entered, stream) = (self.enter()?, Stream::new(self.owned.gpu())?);
        // SAFETY: the stream is ours.
        let address = unsafe { self.alloc(bytes, stream.raw()) }?;
        if let Err(error) = stream.synchronize() {
            // SAFETY: no one has the address. The first failure is the one to report.
            let _ = unsafe { self.free_entered(address, stream.raw()) };
            return Err(error);
        }
        Ok(address)
    }

    /// Frees an allocation once the running kernels have ended.
    ///
    /// # Safety
    ///
    /// The allocation is no longer registered or imported anywhere, and all work that uses it has finished.
    pub unsafe fn free_blocking(&self, address: u64) -> Result<()> {
        if address == 0 {
            return Ok(());
        }
        Ok(Owned::of_pool_memory(self.owned.gpu(), address).release()?)
    }

    /// Lets another GPU of this process read and write all of the pool's memory.
    pub fn grant(&self, gpu: u32) -> Result<()> {
        // SAFETY: gaining access breaks nothing.
        unsafe { self.set_access(gpu, true) }
    }

    /// Takes that access away. The pool's own GPU cannot lose it.
    ///
    /// # Safety
    ///
    /// That GPU no longer uses the pool's memory, by itself or through an import.
    pub unsafe fn revoke(&self, gpu: u32) -> Result<()> {
        if gpu == self.owned.gpu().ordinal() {
            let message = format!("GPU {gpu} owns the pool, and cannot lose access to it");
            return Err(Error::new(Status::InvalidArgument, message));
        }
        // SAFETY: that GPU no longer uses the pool's memory.
        unsafe { self.set_access(gpu, false) }
    }

    /// # Safety
    /// Unless `allowed`, that GPU no longer uses the pool's memory.
    unsafe fn set_access(&self, device: u32, allowed: bool) -> Result<()> {
        let (gpu, _entered) = self.enter()?;
        if device == gpu.ordinal() {
            return Ok(());
        }
        cuda::check_ordinal(&**gpu.driver(), device)?;
        // SAFETY: the pool lives as long as `self`, and a GPU loses access only once it no longer uses the memory.
        unsafe { gpu.driver().set_pool_access(self.raw, device, allowed) }
            .map_err(|error| Error::from(error).during(format_args!("changing GPU {device}'s access to a pool")))
    }

    /// A handle for [`ImportedPool::new`] in another process. Registered memory is shared without it.
    pub fn export(&self) -> Result<Shareable> {
        self.check_shareable()?;
        let (gpu, _entered) = self.enter()?;
        // SAFETY: the pool lives as long as `self`.
        Ok(unsafe { gpu.driver().export_pool(self.raw, self.sharing) }?)
    }

    /// The bytes that name an allocation to [`ImportedPool::import`].
    pub fn export_allocation(&self, address: u64) -> Result<Opaque> {
        self.check_shareable()?;
        let (gpu, _entered) = self.enter()?;
        let ours = gpu.driver().pointer_info(address)?.is_some_and(|info| info.pool == Some(self.raw));
        if !ours || gpu.driver().address_range(address)?.0 != address {
            let message = format!("no allocation of this pool starts at {address:#x}");
            return Err(Error::new(Status::InvalidArgument, message));
        }
        Ok(gpu.driver().export_pool_pointer(address)?)
    }

    /// The same as dropping it, but a failure is returned, not logged.
    pub fn destroy(self) -> Result<()> {
        Ok(self.owned.release()?)
    }

    fn check_shareable(&self) -> Result<()> {
        match self.sharing {
            Sharing::None => Err(Error::new(Status::Unsupported, "a pool with no handles cannot be shared")),
            _ => Ok(()),
        }
    }

    fn enter(&self) -> Result<(&Gpu, cuda::Entered<'_>)> {
        Ok((self.owned.gpu(), self.owned.gpu().enter()?))
    }
}

/// Another process's [`Pool`]. It cannot allocate.
#[derive(Clone, Debug)]
pub struct ImportedPool {
    raw: RawPool,
    owned: Arc<Owned>,
}

impl ImportedPool {
    /// Imports a pool, and gives the GPU with this ordinal access to it.
    pub fn new(gpu: u32, handle: ShareableRef<'_>) -> Result<Self> {
        Self::on(&Gpu::open(cuda::load()?, gpu, Mode::No)?, handle)
    }

    pub(crate) fn on(gpu: &Arc<Gpu>, handle: ShareableRef<'_>) -> Result<Self> {
        let (raw, owned) = import_pool(gpu, handle).map_err(|error| Error::from(error).during("importing a pool"))?;
        Ok(Self { raw, owned: Arc::new(owned) })
    }

    /// Maps an allocation. Use it only after the exporter's stream has allocated it.
    ///
    /// # Safety
    ///
    /// The bytes are from [`Pool::export_allocation`] of this pool. The allocation is not mapped in this process
    /// already, by this or by an import of a region, and the exporter frees it only after it has been released here.
    pub unsafe fn import(&self, allocation: &Opaque) -> Result<ImportedAllocation> {
        let gpu = self.owned.gpu();
        let _entered = gpu.enter()?;
        // SAFETY: the pool lives as long as `self`, and the bytes name a live allocation of it that is not yet mapped
        // here.
        let address = unsafe { gpu.driver().import_pool_pointer(self.raw, allocation) }?;
        Ok(ImportedAllocation { address, memory: Owned::of_pool_memory(gpu, address), pool: self.owned.clone() })
    }
}

/// An allocation of an [`ImportedPool`], which it keeps alive.
#[derive(Debug)]
pub struct ImportedAllocation {
    address: u64,
    memory: Owned,
    pool: Arc<Owned>,
}

impl ImportedAllocation {
    /// Its address in this process.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The same as dropping it, but a failure is returned, not logged. It waits for running kernels.
    pub fn release(self) -> Result<()> {
        let freed = self.memory.release();
        Ok(freed.and(Arc::into_inner(self.pool).map_or(Ok(()), Owned::release))?)
    }
}
