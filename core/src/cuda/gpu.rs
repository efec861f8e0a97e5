//! One GPU, through its primary context.

use std::fmt;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use super::owned::log_release;
use super::{Attribute, Code, Driver, DriverError, DriverResult, PhysicalProperties, RawContext, RawStream, Sharing};
use crate::{Error, Mode, Result, Status};

const SYNC_MEMOPS: u32 = 0x80;
const CAPTURE_RELAXED: u32 = 2;
const ZEROS_PER_COPY: u64 = 16 << 20;

/// A GPU whose primary context, the one that the CUDA runtime uses, is kept alive.
pub struct Gpu {
    driver: Arc<dyn Driver>,
    ordinal: u32,
    uuid: [u8; 16],
    name: String,
    driver_version: u32,
    context: RawContext,
    fabric: Result<Fabric>,
    sync_memops: AtomicBool,
    /// Each synchronous copy has a stream to itself, so that a short one never queues behind a long one.
    idle_streams: Mutex<Vec<RawStream>>,
}

/// How to allocate fabric memory on a GPU that can.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Fabric {
    pub(crate) properties: PhysicalProperties,
    pub(crate) granularity: u64,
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
            sync_memops: AtomicBool::new(false),
            idle_streams: Mutex::default(),
        };
        {
            let _entered = gpu.enter()?;
            gpu.sync_memops.store(gpu.driver.context_flags()? & SYNC_MEMOPS != 0, Ordering::Relaxed);
            let stream = gpu.driver.create_stream()?;
            gpu.idle_streams().push(stream);
        }
        if fabric != Mode::No {
            gpu.fabric = match gpu.probe_fabric() {
                Ok(found) => found.and_then(|found| gpu.enable_sync_memops().map(|()| found)),
                Err(error) => Err(error.into_refusal(Sharing::Fabric)?),
            };
        }
        match (&gpu.fabric, fabric) {
            (Err(why), Mode::Yes) => Err(why.clone().during("fabric memory is required")),
            _ => Ok(Arc::new(gpu)),
        }
    }

    /// The attribute alone proves nothing: without an IMEX channel it is set, and creating the memory fails.
    fn probe_fabric(&self) -> DriverResult<Result<Fabric>> {
        if !self.supports(Attribute::Vmm)? || !self.supports(Attribute::FabricHandles)? {
            let why = "this GPU or driver has no fabric handles, which need CUDA 12.4 and an IMEX channel";
            return Ok(Err(Error::new(Status::Unsupported, why)));
        }
        let _entered = self.enter()?;
        let rdma = self.supports(Attribute::RdmaWithVmm)?;
        let properties = PhysicalProperties { device: self.ordinal, sharing: Sharing::Fabric, rdma };
        let granularity = self.driver.granularity(properties)?;
        let trial = self.driver.create_physical(granularity, properties)?;
        // SAFETY: the handle was just made, and nothing uses it.
        unsafe { self.driver.release_physical(trial) }?;
        Ok(Ok(Fabric { properties, granularity }))
    }

    /// How the driver refuses fabric memory, if it does. Ask before exporting a pool with fabric handles: driver 580
    /// crashes in `cuMemPoolDestroy` on a pool whose fabric export it has refused.
    pub(crate) fn fabric_refusal(&self) -> Option<DriverError> {
        self.fabric.as_ref().err().and_then(|_| self.probe_fabric().err())
    }

    pub(crate) fn fabric(&self) -> Result<Fabric> {
        self.fabric.clone()
    }

    /// Why fabric memory cannot be allocated here, if it cannot.
    pub fn why_no_fabric(&self) -> Option<&Error> {
        self.fabric.as_ref().err()
    }

    /// Makes the application's blocking copies finish before they return, for VMM memory too, so that a NIC never
    /// reads old bytes. It waits for running kernels: call it while making a context, and at no other time.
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

    /// Waits for all work in the context, the application's too.
    pub fn synchronize(&self) -> Result<()> {
        let _entered = self.enter()?;
        Ok(self.driver.synchronize_context()?)
    }

    /// Copies bytes to the GPU. They are there on return; running kernels are not waited for.
    ///
    /// # Safety
    ///
    /// `dst` is valid for writes of that many bytes.
    pub unsafe fn write(&self, dst: u64, bytes: &[u8]) -> Result<()> {
        // SAFETY: the slice is readable, and the caller vouches for `dst`.
        unsafe { self.copy(dst, bytes.as_ptr() as u64, bytes.len() as u64) }
    }

    /// Copies bytes from the GPU, without waiting for running kernels.
    ///
    /// # Safety
    ///
    /// `src` is valid for reads of that many bytes.
    pub unsafe fn read(&self, src: u64, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the slice is writable, and the caller vouches for `src`.
        unsafe { self.copy(bytes.as_mut_ptr() as u64, src, bytes.len() as u64) }
    }

    /// Copies between any two kinds of memory, and waits for that copy alone. Within one GPU the driver may copy
    /// with a kernel, which needs a free multiprocessor.
    ///
    /// # Safety
    ///
    /// `src` is valid for reads and `dst` for writes of `len` bytes, and they do not overlap.
    pub unsafe fn copy(&self, dst: u64, src: u64, len: u64) -> Result<()> {
        if len == 0 {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        unsafe { self.copy_all([Ok((dst, src, len))]) }
    }

    /// Starts each copy of `(dst, src, len)` up to the first error, and then waits once for all that were started.
    ///
    /// # Safety
    ///
    /// As for [`Gpu::copy`], for each of them.
    pub unsafe fn copy_all(&self, copies: impl IntoIterator<Item = Result<(u64, u64, u64)>>) -> Result<()> {
        let _entered = self.enter()?;
        let idle = self.idle_streams().pop();
        let stream = idle.map_or_else(|| self.driver.create_stream(), Ok)?;
        let started = copies.into_iter().try_for_each(|copy| {
            // SAFETY: the stream is ours, and the caller vouches for both ranges until the copy has been waited for.
            copy.and_then(|(dst, src, len)| Ok(unsafe { self.driver.copy_async(dst, src, len, stream) }?))
        });
        // SAFETY: the stream is ours.
        let finished = unsafe { self.driver.synchronize_stream(stream) };
        self.idle_streams().push(stream);
        started.and_then(|()| Ok(finished?))
    }

    /// Fills memory with zeros, without waiting for running kernels.
    ///
    /// # Safety
    ///
    /// `dst` is valid for writes of `len` bytes.
    pub unsafe fn zero(&self, dst: u64, len: u64) -> Result<()> {
        // The driver's memset is a kernel, and would wait while others fill the GPU. A copy from the host is not.
        let zeros = vec![0; len.min(ZEROS_PER_COPY) as usize];
        (0..len).step_by(ZEROS_PER_COPY as usize).try_for_each(|offset| {
            // SAFETY: this piece lies within the caller's range.
            unsafe { self.write(dst + offset, &zeros[..(len - offset).min(ZEROS_PER_COPY) as usize]) }
        })
    }

    fn idle_streams(&self) -> std::sync::MutexGuard<'_, Vec<RawStream>> {
        self.idle_streams.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        let entered = self.enter();
        for &stream in self.idle_streams().iter() {
            // SAFETY: the streams are ours, and idle.
            log_release(unsafe { self.driver.destroy_stream(stream) });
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
