//! Stream-ordered pools.

use std::sync::Arc;

use super::import::import_pool;
use crate::cuda::{
    self, Attribute, Gpu, HandleType, Opaque, Owned, RawPool, RawStream, Resource, Shareable, ShareableRef, Stream,
};
use crate::{Error, Mode, Result, Status};

/// How to make a [`Pool`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PoolOptions {
    /// How the pool's memory can be shared with other processes. The default is that it cannot.
    pub handle_type: HandleType,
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
        Self { handle_type: HandleType::None, mode: Mode::Try, release_threshold: u64::MAX, initial_size: 0 }
    }
}

/// A pool of GPU memory that is allocated and freed in stream order, as by `cudaMallocAsync`.
///
/// Unlike the default pool, it can be made so that other processes map its memory once it is registered. It may be
/// dropped while allocations live: the driver then frees it with the last of them.
#[derive(Debug)]
pub struct Pool {
    raw: RawPool,
    handle_type: HandleType,
    fallback: Option<String>,
    owned: Owned,
}

impl Pool {
    /// A pool on the GPU with this ordinal.
    pub fn new(device: u32, options: &PoolOptions) -> Result<Self> {
        Self::on(&Gpu::open(cuda::load()?, device, Mode::No)?, options)
    }

    #[doc(hidden)]
    pub fn on(gpu: &Arc<Gpu>, options: &PoolOptions) -> Result<Self> {
        let _entered = gpu.enter()?;
        if !gpu.supports(Attribute::Pools)? {
            return Err(Error::new(Status::Unsupported, format_args!("{gpu:?} has no stream-ordered pools")));
        }
        let mut handle_type = if options.mode == Mode::No { HandleType::None } else { options.handle_type };
        let mut passed_over = Vec::new();
        let mut pool = loop {
            let why = match Self::create(gpu, handle_type)? {
                Ok(pool) => break pool,
                Err(why) => why.during(format_args!("making a pool with {handle_type}")),
            };
            handle_type = match (options.mode, handle_type) {
                (Mode::Try, HandleType::Fabric) => HandleType::PosixFd,
                (Mode::Try, HandleType::PosixFd) => HandleType::None,
                _ => return Err(why),
            };
            log::debug!("falling back to {handle_type}: {why}");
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

    /// The inner error is a reason to fall back; the outer one is final.
    fn create(gpu: &Arc<Gpu>, handle_type: HandleType) -> Result<Result<Self>> {
        if !handle_type.is_in(gpu.feature(Attribute::PoolHandleTypes)?) {
            let needs = if handle_type == HandleType::Fabric { ", which need an IMEX channel" } else { "" };
            return Ok(Err(Error::new(Status::Unsupported, format_args!("{gpu:?} has no such pools{needs}"))));
        }
        if handle_type == HandleType::Fabric
            && let Some(refusal) = gpu.fabric_refusal()
        {
            return refusal.into_refusal(handle_type).map(Err);
        }
        let created = gpu.driver().create_pool(gpu.ordinal(), handle_type).and_then(|raw| {
            let owned = Owned::of(gpu, Resource::Pool(raw));
            if handle_type != HandleType::None {
                // Creation succeeds even where every export is refused.
                // SAFETY: the pool was just made.
                unsafe { gpu.driver().export_pool(raw, handle_type) }?;
            }
            Ok(Self { raw, handle_type, fallback: None, owned })
        });
        created.map(Ok).or_else(|error| error.into_refusal(handle_type).map(Err))
    }

    /// The type of handle that the pool was made with.
    pub fn handle_type(&self) -> HandleType {
        self.handle_type
    }

    /// Why that is not the type that was asked for, if [`Mode::Try`] fell back.
    pub fn fallback_reason(&self) -> Option<&str> {
        self.fallback.as_deref()
    }

    /// The `CUmemoryPool`, for `cudaMallocFromPoolAsync` or `cudaDeviceSetMemPool`.
    pub fn raw(&self) -> RawPool {
        self.raw
    }

    /// Changes [`PoolOptions::release_threshold`].
    pub fn set_release_threshold(&self, bytes: u64) -> Result<()> {
        let (gpu, _entered) = self.enter()?;
        // SAFETY: the pool lives as long as `self`.
        Ok(unsafe { gpu.driver().set_release_threshold(self.raw, bytes) }?)
    }

    /// Allocates memory, not cleared, for work that comes later in `stream`. A length of 0 gives the address 0.
    ///
    /// # Safety
    ///
    /// The stream is live, and on the pool's GPU.
    pub unsafe fn alloc(&self, len: u64, stream: RawStream) -> Result<u64> {
        if len == 0 {
            return Ok(0);
        }
        let (gpu, _entered) = self.enter()?;
        // SAFETY: the pool lives as long as `self`, and the caller vouches for the stream.
        unsafe { gpu.driver().alloc_async(self.raw, len, stream) }
            .map_err(|error| Error::from(error).during(format_args!("allocating {len} bytes from a pool")))
    }

    /// Frees an allocation after the work that is in `stream`. The address 0 is ignored.
    ///
    /// # Safety
    ///
    /// The stream is live. The allocation is no longer registered or imported anywhere, and no later work uses it.
    pub unsafe fn free(&self, addr: u64, stream: RawStream) -> Result<()> {
        let _entered = self.enter()?;
        // SAFETY: by this function's contract.
        unsafe { self.free_entered(addr, stream) }
    }

    unsafe fn free_entered(&self, addr: u64, stream: RawStream) -> Result<()> {
        if addr == 0 {
            return Ok(());
        }
        // SAFETY: the contract is that of `free`.
        Ok(unsafe { self.owned.gpu().driver().free_async(addr, stream) }?)
    }

    /// Allocates memory, not cleared, that any stream may use at once.
    pub fn alloc_blocking(&self, len: u64) -> Result<u64> {
        if len == 0 {
            return Ok(0);
        }
        let (_entered, stream) = (self.enter()?, Stream::new(self.owned.gpu())?);
        // SAFETY: the stream is ours.
        let addr = unsafe { self.alloc(len, stream.raw()) }?;
        if let Err(error) = stream.synchronize() {
            // SAFETY: no one has the address. The first failure is the one to report.
            let _ = unsafe { self.free_entered(addr, stream.raw()) };
            return Err(error);
        }
        Ok(addr)
    }

    /// Frees an allocation at once. It may wait for running kernels.
    ///
    /// # Safety
    ///
    /// The allocation is no longer registered or imported anywhere, and all work that uses it has finished.
    pub unsafe fn free_blocking(&self, addr: u64) -> Result<()> {
        let mut allocation = Owned::new(self.owned.gpu());
        if addr != 0 {
            allocation.push(Resource::Memory(addr));
        }
        Ok(allocation.release()?)
    }

    /// Lets another GPU of this process read and write all of the pool's memory.
    pub fn grant(&self, device: u32) -> Result<()> {
        // SAFETY: gaining access breaks nothing.
        unsafe { self.set_access(device, true) }
    }

    /// Takes that access away. The pool's own GPU cannot lose it.
    ///
    /// # Safety
    ///
    /// That GPU no longer uses the pool's memory, by itself or through an import.
    pub unsafe fn revoke(&self, device: u32) -> Result<()> {
        if device == self.owned.gpu().ordinal() {
            let message = format!("GPU {device} owns the pool, and cannot lose access to it");
            return Err(Error::new(Status::InvalidArgument, message));
        }
        // SAFETY: by this function's contract.
        unsafe { self.set_access(device, false) }
    }

    unsafe fn set_access(&self, device: u32, allowed: bool) -> Result<()> {
        let (gpu, _entered) = self.enter()?;
        if device == gpu.ordinal() {
            return Ok(());
        }
        cuda::check_ordinal(&**gpu.driver(), device)?;
        // SAFETY: the pool lives as long as `self`; access is taken away only under the contract of `revoke`.
        unsafe { gpu.driver().set_pool_access(self.raw, device, allowed) }
            .map_err(|error| Error::from(error).during(format_args!("changing GPU {device}'s access to a pool")))
    }

    /// A handle for [`ImportedPool::new`] in another process. Registered memory is shared without it.
    pub fn export(&self) -> Result<Shareable> {
        self.check_shareable()?;
        let (gpu, _entered) = self.enter()?;
        // SAFETY: the pool lives as long as `self`.
        Ok(unsafe { gpu.driver().export_pool(self.raw, self.handle_type) }?)
    }

    /// The bytes that name an allocation to [`ImportedPool::import`].
    pub fn export_allocation(&self, addr: u64) -> Result<Opaque> {
        self.check_shareable()?;
        let (gpu, _entered) = self.enter()?;
        let ours = gpu.driver().pointer_info(addr)?.is_some_and(|info| info.pool == Some(self.raw));
        if !ours || gpu.driver().address_range(addr)?.0 != addr {
            let message = format!("no allocation of this pool starts at {addr:#x}");
            return Err(Error::new(Status::InvalidArgument, message));
        }
        Ok(gpu.driver().export_pool_pointer(addr)?)
    }

    /// The same as dropping it, but a failure is returned, not logged.
    pub fn destroy(self) -> Result<()> {
        Ok(self.owned.release()?)
    }

    fn check_shareable(&self) -> Result<()> {
        match self.handle_type {
            HandleType::None => Err(Error::new(Status::Unsupported, "a pool with no handles cannot be shared")),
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
    pub fn new(device: u32, handle: ShareableRef<'_>) -> Result<Self> {
        Self::on(&Gpu::open(cuda::load()?, device, Mode::No)?, handle)
    }

    #[doc(hidden)]
    pub fn on(gpu: &Arc<Gpu>, handle: ShareableRef<'_>) -> Result<Self> {
        let (raw, owned) = import_pool(gpu, handle).map_err(|error| Error::from(error).during("importing a pool"))?;
        Ok(Self { raw, owned: Arc::new(owned) })
    }

    /// Maps an allocation. Use it only after the exporter's stream has allocated it, and release it before the
    /// exporter frees it.
    pub fn import(&self, allocation: &Opaque) -> Result<ImportedAllocation> {
        let gpu = self.owned.gpu();
        let _entered = gpu.enter()?;
        // SAFETY: the pool lives as long as `self`.
        let addr = unsafe { gpu.driver().import_pool_pointer(self.raw, allocation) }?;
        Ok(ImportedAllocation { addr, memory: Owned::of(gpu, Resource::Memory(addr)), pool: self.owned.clone() })
    }
}

/// An allocation of an [`ImportedPool`], which it keeps alive.
#[derive(Debug)]
pub struct ImportedAllocation {
    addr: u64,
    memory: Owned,
    pool: Arc<Owned>,
}

impl ImportedAllocation {
    /// Its address in this process.
    pub fn addr(&self) -> u64 {
        self.addr
    }

    /// The same as dropping it, but a failure is returned, not logged. It may wait for running kernels.
    pub fn release(self) -> Result<()> {
        let freed = self.memory.release();
        Ok(freed.and(Arc::into_inner(self.pool).map_or(Ok(()), Owned::release))?)
    }
}
