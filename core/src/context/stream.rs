//! Operations that take their turn in a CUDA stream. Each is a kernel of the library's, on the kernels' queues.

use std::ffi::c_void;
use std::sync::Arc;
use std::time::Duration;

use peal_device::internals::stream::{StreamPut, StreamWait};
use peal_device::internals::sys::{Order, Word32};
use peal_device::{Compare, SignalOp};

use super::{Context, Import, Region};
use crate::cuda::{Gpu, Kernel, Module, RawStream};
use crate::memory::Block;
use crate::{Error, Result, Status};

const THREADS: u32 = 512;
/// A longer put is cut into slices of at least this size, one for each block.
const SLICE_BYTES: u64 = 128 << 10;
const MOST_BLOCKS: u64 = 256;

pub(super) struct StreamKernels {
    put: Kernel,
    put_signal: Kernel,
    wait: Kernel,
    /// One pinned word: the status of the first operation that failed.
    failure: Block,
}

fn argument<T>(value: &mut T) -> *mut c_void {
    std::ptr::from_mut(value).cast()
}

impl StreamKernels {
    pub fn new(gpu: &Arc<Gpu>, module: &Module) -> Result<Self> {
        Ok(Self {
            put: module.kernel("peal_run_put")?,
            put_signal: module.kernel("peal_run_put_signal")?,
            wait: module.kernel("peal_run_wait")?,
            failure: Block::pinned(gpu, 4)?,
        })
    }
}

impl Context {
    fn stream_kernels(&self) -> Result<&StreamKernels> {
        let why = "stream-ordered operations need a context with a GPU";
        self.shared().stream_kernels.as_ref().ok_or_else(|| Error::new(Status::Unsupported, why))
    }

    /// Returns, and forgets, the first failure of a stream-ordered operation that has run. Until then no
    /// stream-ordered signal of this context is sent, since it would vouch for data that may not be there.
    pub fn stream_take_failure(&self) -> Result<()> {
        // SAFETY: the block is one aligned word of host memory.
        let failure = unsafe { &*(self.stream_kernels()?.failure.addr() as *const Word32) };
        let status = Status::from_code(failure.fetch_and(0, Order::SysRelaxed));
        status.into_result().map_err(|status| Error::from(status).during("a stream-ordered operation"))
    }
}

impl Import {
    /// Queues a [put with signal](Import::put_signal) on `stream`. It counts as a kernel's operation, and can be
    /// captured in a graph. Bad arguments fail here; later failures go to [`Context::stream_take_failure`].
    /// The stream goes on once it is posted: the source may be reused after a kernel's flush, or the peer's answer.
    ///
    /// # Safety
    /// The stream belongs to the context's GPU, and the three regions are not released before it has run.
    #[allow(clippy::too_many_arguments, reason = "they are the device operation's, in its order")]
    pub unsafe fn stream_put_signal(
        &self,
        dst_offset: u64,
        src: &Region,
        src_offset: u64,
        bytes: u64,
        signal: &Import,
        signal_offset: u64,
        op: SignalOp,
        value: u64,
        channel: u32,
        stream: RawStream,
    ) -> Result<()> {
        let kernels = self.context.stream_kernels()?;
        self.local_handle(src)?;
        src.locate(src_offset, bytes as usize)?;
        self.check_range(dst_offset, bytes)?;
        signal.check_range(signal_offset, 8)?;
        if !Arc::ptr_eq(&signal.session, &self.session) {
            return Err(Error::new(Status::InvalidArgument, "the signal and the data belong to different peers"));
        } else if !(signal.skew + signal_offset).is_multiple_of(8) {
            return Err(Status::Misaligned.into());
        } else if channel >= self.context.config().channels {
            return Err(self.session.explain(Status::BadChannel, channel));
        }

        let (dst, src, signal, mut failure) = (self.handle(), src.handle(), signal.handle(), kernels.failure.addr());
        let mut put = StreamPut { dst, dst_offset, src, src_offset, bytes, signal, signal_offset, value, op, channel };
        let mut slice = bytes.div_ceil(MOST_BLOCKS).next_multiple_of(SLICE_BYTES);
        // SAFETY: these are the kernels' parameters, and the caller keeps what they name.
        unsafe {
            if bytes > slice {
                let arguments = &mut [argument(&mut put), argument(&mut slice), argument(&mut failure)];
                kernels.put.launch(stream, bytes.div_ceil(slice) as u32, THREADS, arguments)?;
                put.bytes = 0;
            }
            kernels.put_signal.launch(stream, 1, THREADS, &mut [argument(&mut put), argument(&mut failure)])
        }
    }

    fn check_range(&self, offset: u64, bytes: u64) -> Result<()> {
        if offset.checked_add(bytes).is_some_and(|end| end <= self.len()) {
            return Ok(());
        }
        Err(Error::new(
            Status::OutOfRange,
            format_args!("{bytes} bytes at offset {offset} leave an import of {}", self.len()),
        ))
    }
}

impl Region {
    /// Holds `stream` until a signal in the region compares as asked, and applies arrivals meanwhile. It can be
    /// captured in a graph. If it times out the stream goes on, and [`Context::stream_take_failure`] tells.
    ///
    /// # Safety
    /// The stream belongs to the context's GPU, and the region is not released before it has run.
    pub unsafe fn stream_wait_signal(
        &self,
        offset: u64,
        compare: Compare,
        value: u64,
        timeout: Duration,
        stream: RawStream,
    ) -> Result<()> {
        let kernels = self.context.stream_kernels()?;
        self.check_signal(offset)?;
        let mut wait =
            StreamWait { signal: self.handle(), offset, value, timeout_ns: crate::nanoseconds(timeout), compare };
        // SAFETY: these are the kernel's parameters, and the caller keeps what they name.
        unsafe {
            kernels.wait.launch(stream, 1, THREADS, &mut [argument(&mut wait), argument(&mut kernels.failure.addr())])
        }
    }
}
