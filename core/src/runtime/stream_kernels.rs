//! The library's own kernels, which carry out stream-ordered operations, and the word in which they report a failure.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use peal_device::internals::queue::Queue;
use peal_device::internals::sys::{Order, Word32};

use crate::memory::MemoryBlock;
use crate::sys::cuda::{Gpu, Kernel, Module, Stream};
use crate::transport::RingFromGpu;
use crate::{Error, Mode, Result, Status};

pub(crate) struct StreamKernels {
    pub put: Kernel,
    pub put_signal: Kernel,
    pub wait: Kernel,
    pub check_pages: Kernel,
    pub move_pages: Kernel,
    pub finish: Kernel,
    pub barrier: Kernel,
    ring: Kernel,
    probe_doorbell: Kernel,
    ring_stream: Arc<Stream>,
    pub failure: Arc<StreamFailure>,
    /// Two words by which the kernels tell whether they need to read `failure`.
    failure_counts: MemoryBlock,
}

/// The status of the first operation that failed, until it is taken.
pub(crate) struct StreamFailure {
    /// One pinned word, which the kernels write.
    block: MemoryBlock,
    is_logged: AtomicBool,
}

impl StreamFailure {
    fn word(&self) -> &Word32 {
        // SAFETY: the block is one aligned word of host memory.
        unsafe { &*(self.block.addr() as *const Word32) }
    }

    pub fn clear(&self) {
        self.word().store(0, Order::SysRelaxed);
        self.is_logged.store(false, Ordering::Relaxed);
    }

    pub fn check(&self) -> Result<()> {
        let status = Status::from_code(self.word().load(Order::SysRelaxed));
        let what = "an earlier stream-ordered operation failed, and its stream went on without it";
        status.into_result().map_err(|status| Error::from(status).during(what))
    }

    /// Logs a failure that is new, since the application may make no further call.
    pub fn log_once(&self) {
        if !self.is_logged.load(Ordering::Relaxed)
            && let Err(error) = self.check()
            && !self.is_logged.swap(true, Ordering::Relaxed)
        {
            log::error!("{error}");
        }
    }
}

/// A kernel's parameter, as a launch takes it.
pub(crate) fn argument<T>(value: &mut T) -> *mut c_void {
    std::ptr::from_mut(value).cast()
}

impl StreamKernels {
    pub fn new(gpu: &Arc<Gpu>, module: &Module) -> Result<Self> {
        Ok(Self {
            put: module.kernel("peal_run_put")?,
            put_signal: module.kernel("peal_run_put_signal")?,
            wait: module.kernel("peal_run_wait")?,
            check_pages: module.kernel("peal_check_pages")?,
            move_pages: module.kernel("peal_move_pages")?,
            finish: module.kernel("peal_run_finish")?,
            barrier: module.kernel("peal_run_barrier")?,
            ring: module.kernel("peal_ring_doorbell")?,
            probe_doorbell: module.kernel("peal_probe_doorbell")?,
            ring_stream: Arc::new(Stream::new(gpu)?),
            failure: Arc::new(StreamFailure { block: MemoryBlock::pinned(gpu, 4)?, is_logged: AtomicBool::new(false) }),
            failure_counts: MemoryBlock::device(gpu, 8, 128, Mode::No)?,
        })
    }

    /// The last parameter of each stream-ordered kernel.
    pub fn failure_parameter(&self) -> [u64; 2] {
        [self.failure.block.addr(), self.failure_counts.addr()]
    }

    /// What a transport probes a doorbell with.
    pub fn ring_from_gpu(&self) -> RingFromGpu {
        let (kernel, stream) = (self.probe_doorbell.clone(), self.ring_stream.clone());
        // SAFETY: these are the kernel's parameters, and the caller keeps the register mapped.
        Arc::new(move |mut register, mut doorbell| unsafe {
            kernel.launch(stream.raw(), 1, 1, &mut [argument(&mut register), argument(&mut doorbell)])
        })
    }

    /// Has a kernel ring for what is deferred on a queue of the GPU's threads, without waiting for it.
    ///
    /// # Safety
    /// The queue stays valid until the kernels that run now have ended.
    pub unsafe fn ring(&self, mut queue: *const Queue) -> Result<()> {
        // SAFETY: this is the kernel's parameter, and the caller keeps the queue valid.
        unsafe { self.ring.launch(self.ring_stream.raw(), 1, 1, &mut [argument(&mut queue)]) }
    }
}
