//! One GPU, through its primary context.

use std::fmt;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use super::owned::log_release;
use super::{Attribute, Code, Driver, DriverError, DriverResult, RawContext, RawModule, RawStream, Sharing, Vmm};
use crate::sys::sync::{Mutex, MutexGuard};
use crate::{Error, Mode, Result, Status};

const COPY_STREAMS: usize = 4;

const SYNC_MEMOPS: u32 = 0x80;
const CAPTURE_RELAXED: u32 = 2;

/// A GPU whose primary context, the one that the CUDA runtime uses, is kept alive.
pub struct Gpu {
    driver: Arc<dyn Driver>,
    ordinal: u32,
    uuid: [u8; 16],
    name: String,
    driver_version: u32,
    context: RawContext,
    fabric: Result<Vmm>,
    /// How to allocate instead of fabric memory, when `cuMemAlloc` memory could not be shared.
    by_descriptor: OnceLock<Vmm>,
    sync_memops: AtomicBool,
    /// The streams of synchronous copies, and how many use each. Making one later could wait for running kernels, and
    /// meanwhile hold up all threads' launches and copies.
    copy_streams: Mutex<heapless::Vec<(RawStream, u32), COPY_STREAMS>>,
    /// [`Gpu::synchronize`] unloads one.
    spare_modules: Mutex<Vec<RawModule>>,
}

impl Gpu {
    /// Opens a GPU. If `fabric` allows fabric memory and the GPU can make it, this sets the context's sync-memops
    /// flag, which waits for running kernels unless it is set already.
    pub fn open(driver: Arc<dyn Driver>, ordinal: u32, fabric: Mode) -> Result<Arc<Self>> {
        check_ordinal(&*driver, ordinal)?;
        if driver.attribute(ordinal, Attribute::UnifiedAddressing)? == 0 {
            return Err(Error::new(Status::Unsupported, format_args!("GPU {ordinal} lacks unified addressing")));
        }
        let mut gpu = Self {
            ordinal,
            uuid: driver.device_uuid(ordinal)?,
            name: driver.device_name(ordinal)?,
            driver_version: driver.version()?,
            context: driver.retain_primary_context(ordinal)?,
            driver,
            fabric: Err(Error::new(Status::Unsupported, "fabric memory is turned off")),
            by_descriptor: OnceLock::new(),
            sync_memops: AtomicBool::new(false),
            copy_streams: Mutex::default(),
            spare_modules: Mutex::default(),
        };
        {
            let _entered = gpu.enter()?;
            gpu.sync_memops.store(gpu.driver.context_flags()? & SYNC_MEMOPS != 0, Ordering::Relaxed);
            for _ in 0..COPY_STREAMS {
                let stream = gpu.driver.create_stream(0)?;
                _ = gpu.copy_streams.lock().push((stream, 0));
            }
        }
        if fabric != Mode::No {
            gpu.fabric = gpu.prepare_vmm(Sharing::Fabric);
        }
        match (&gpu.fabric, fabric) {
            (Err(why), Mode::Yes) => Err(why.clone().during("fabric memory is required")),
            _ => Ok(Arc::new(gpu)),
        }
    }

    fn prepare_vmm(&self, sharing: Sharing) -> Result<Vmm> {
        let vmm = Vmm::try_out(self, sharing)?;
        self.enable_sync_memops().map(|()| vmm)
    }

    /// Has allocations that cannot be fabric memory be VMM with a POSIX fd handle, because legacy IPC handles do not
    /// open in another PID namespace. Like [`Gpu::enable_sync_memops`], it is called only while making a context.
    pub fn allocate_for_other_namespaces(&self) {
        if self.fabric.is_err() {
            match self.prepare_vmm(Sharing::Fd) {
                Ok(vmm) => _ = self.by_descriptor.set(vmm),
                Err(why) => log::warn!("other containers will not map peal's GPU memory: {why}"),
            }
        }
    }

    /// Fails if the driver refuses fabric memory. Ask before exporting a pool with fabric handles: driver 580 crashes
    /// in `cuMemPoolDestroy` on a pool whose fabric export it has refused.
    pub(crate) fn check_fabric_handles(&self) -> Result<()> {
        self.fabric().or_else(|_| Vmm::try_out(self, Sharing::Fabric)).map(drop)
    }

    pub(crate) fn fabric(&self) -> Result<Vmm> {
        self.fabric.clone()
    }

    pub(crate) fn by_descriptor(&self) -> Option<Vmm> {
        self.by_descriptor.get().copied()
    }

    /// Why fabric memory cannot be allocated here, if it cannot.
    pub fn why_no_fabric(&self) -> Option<&Error> {
        self.fabric.as_ref().err()
    }

    /// Makes the application's blocking copies finish before they return, for VMM memory too, so that no peer
    /// or NIC reads old bytes. It waits for running kernels and breaks captures: call it while making a context, and at
    /// no other time.
    pub fn enable_sync_memops(&self) -> Result<()> {
        let _entered = self.enter()?;
        let flags = self.driver.context_flags()?;
        if flags & SYNC_MEMOPS == 0 {
            let set = self.driver.set_context_flags(flags | SYNC_MEMOPS);
            set.map_err(|error| Error::from(error).during("setting the context's sync-memops flag"))?;
        }
        self.sync_memops.store(true, Ordering::Relaxed);
        Ok(())
    }

    /// Whether the context is known to have the sync-memops flag.
    pub fn has_sync_memops(&self) -> bool {
        self.sync_memops.load(Ordering::Relaxed)
    }

    /// Makes this GPU's context current on this thread until the guard is dropped. Meanwhile the thread's driver
    /// calls do not invalidate a graph capture that is under way.
    pub fn enter(&self) -> DriverResult<Entered<'_>> {
        // SAFETY: `self` retains the context.
        unsafe { self.driver.push_context(self.context) }?;
        let mut entered = Entered { driver: &*self.driver, capture_mode: None, this_thread: PhantomData };
        entered.capture_mode = Some(self.driver.exchange_capture_mode(CAPTURE_RELAXED)?);
        Ok(entered)
    }

    /// The driver.
    pub fn driver(&self) -> &Arc<dyn Driver> {
        &self.driver
    }

    /// The GPU's number in this process.
    pub fn ordinal(&self) -> u32 {
        self.ordinal
    }

    /// The GPU's name in every process.
    pub fn uuid(&self) -> [u8; 16] {
        self.uuid
    }

    /// The model's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The CUDA version of the driver: 1000 × major + 10 × minor.
    pub fn driver_version(&self) -> u32 {
        self.driver_version
    }

    /// The value of an attribute.
    pub fn attribute(&self, attribute: Attribute) -> DriverResult<i32> {
        self.driver.attribute(self.ordinal, attribute)
    }

    /// The value of an attribute that tells of a feature: 0 if the driver is too old to know it.
    pub fn feature(&self, attribute: Attribute) -> DriverResult<u32> {
        match self.attribute(attribute) {
            Err(DriverError { code: Code::INVALID_VALUE, .. }) => Ok(0),
            value => value.map(i32::cast_unsigned),
        }
    }

    /// Whether the GPU and its driver have a feature.
    pub fn supports(&self, attribute: Attribute) -> DriverResult<bool> {
        Ok(self.feature(attribute)? != 0)
    }

    pub(super) fn spare_modules(&self) -> MutexGuard<'_, Vec<RawModule>> {
        self.spare_modules.lock()
    }

    /// Runs `work` with the stream that the fewest other copies use, so that a short one seldom queues behind a long
    /// one.
    pub(super) fn with_copy_stream<T>(&self, work: impl FnOnce(RawStream) -> T) -> T {
        let (nth, stream) = {
            let mut streams = self.copy_streams.lock();
            let nth = (0..streams.len()).min_by_key(|&nth| streams[nth].1).unwrap_or(0);
            streams[nth].1 += 1;
            (nth, streams[nth].0)
        };
        let outcome = work(stream);
        self.copy_streams.lock()[nth].1 -= 1;
        outcome
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        let entered = self.enter();
        for &(stream, _) in self.copy_streams.lock().iter() {
            // SAFETY: the streams are ours, and idle.
            log_release(unsafe { self.driver.destroy_stream(stream) });
        }
        for &module in self.spare_modules().iter() {
            // SAFETY: the modules are ours, and nothing uses them.
            log_release(unsafe { self.driver.unload_module(module) });
        }
        drop(entered);
        // SAFETY: this undoes the retain in `open`; whatever we made in the context held an `Arc` of `self`.
        log_release(unsafe { self.driver.release_primary_context(self.ordinal) });
    }
}

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GPU {} ({})", self.ordinal, self.name)
    }
}

pub(crate) fn check_ordinal(driver: &dyn Driver, ordinal: u32) -> Result<()> {
    match driver.device_count()? {
        count if ordinal < count => Ok(()),
        count => Err(Error::new(
            Status::InvalidArgument,
            format_args!("there is no GPU {ordinal}: this process sees {count}"),
        )),
    }
}

/// Puts back the thread's context and capture mode when dropped.
#[must_use]
pub struct Entered<'a> {
    driver: &'a dyn Driver,
    capture_mode: Option<u32>,
    this_thread: PhantomData<*const ()>,
}

impl Drop for Entered<'_> {
    fn drop(&mut self) {
        if let Some(mode) = self.capture_mode {
            log_release(self.driver.exchange_capture_mode(mode).map(drop));
        }
        log_release(self.driver.pop_context());
    }
}
