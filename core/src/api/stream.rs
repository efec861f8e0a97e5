//! Operations that are ordered in a CUDA stream. Each is one of the library's kernels, and posts to the GPU's queues.

use std::time::Duration;

use peal_device::internals::stream::{StreamPut, StreamWait};
use peal_device::{Compare, SignalOp};

use super::{Context, Import, Region};
use crate::runtime::stream_kernels::{StreamKernels, argument};
use crate::sys::cuda::RawStream;
use crate::sys::stopwatch::nanoseconds;
use crate::transport::Caps;
use crate::{Error, Path, Result, Status};

const THREADS: u32 = 512;
/// A longer put is cut into slices of at least this size, one for each block.
const SLICE_BYTES: u64 = 128 << 10;
const MOST_BLOCKS: u64 = 256;

impl Context {
    fn stream_kernels(&self) -> Result<&StreamKernels> {
        self.runtime().owner.check()?;
        let why = "stream-ordered operations need a context with a GPU";
        self.runtime().stream_kernels.as_ref().ok_or_else(|| Error::new(Status::Unsupported, why))
    }

    /// Fails if a stream-ordered operation has failed, and that failure has not been taken.
    pub(super) fn check_streams(&self) -> Result<()> {
        let Some(StreamKernels { failure, .. }) = &self.runtime().stream_kernels else { return Ok(()) };
        failure.log_once();
        failure.check()
    }

    /// Returns, and forgets, the first failure of a stream-ordered operation that has run. Until then each
    /// stream-ordered call and [`Context::destroy`] return it, and puts that are queued already send nothing.
    pub fn stream_take_failure(&self) -> Result<()> {
        let failure = &self.stream_kernels()?.failure;
        self.check_streams().inspect_err(|_| failure.clear())
    }
}

impl Import {
    /// Queues a [put with signal](Import::put_signal) on `stream`. It counts as a kernel's operation, and can be
    /// captured in a graph. Bad arguments fail here; later failures go to [`Context::stream_take_failure`].
    /// The stream goes on once the source is free, as after `cudaMemcpyAsync`.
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
        self.check_copy(dst_offset, src, src_offset, bytes, false)?;
        self.check_signal(signal, signal_offset)?;
        if channel >= self.context.config().channels {
            return Err(self.session.explain(Status::BadChannel, channel, self.path()));
        }
        self.context.check_streams()?;

        // Whether the source stays in use after the post. Mapped copies and the staging of GPU bytes end in the kernel.
        let lends =
            bytes != 0 && self.path() != Path::Mapped && (self.session.has(Caps::ZERO_COPY) || src.start.cpu != 0);
        let (dst, src, signal, lends_source) = (self.handle(), src.handle(), signal.handle(), lends.into());
        let mut put = StreamPut {
            dst,
            dst_offset,
            src,
            src_offset,
            bytes,
            signal,
            signal_offset,
            value,
            op,
            channel,
            lends_source,
        };
        let mut slice = if lends { bytes } else { bytes.div_ceil(MOST_BLOCKS).next_multiple_of(SLICE_BYTES) };
        let mut failure = kernels.failure.address();
        // SAFETY: these are the kernels' parameters, and the regions that they name last until the stream has run.
        unsafe {
            // Post the signal only once the source is free: if the wait for that fails, the stream may overwrite the
            // source.
            if lends || bytes > slice {
                let arguments = &mut [argument(&mut put), argument(&mut slice), argument(&mut failure)];
                kernels.put.launch(stream, bytes.div_ceil(slice) as u32, THREADS, arguments)?;
                put.bytes = 0;
            }
            kernels.put_signal.launch(stream, 1, THREADS, &mut [argument(&mut put), argument(&mut failure)])
        }
    }
}

impl Region {
    /// Holds `stream` until a signal in the region compares as asked, and applies arrivals meanwhile. It can be
    /// captured in a graph. If it times out the stream goes on, and the context's next stream-ordered call fails until
    /// [`Context::stream_take_failure`] has returned that.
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
        self.context.check_streams()?;
        let mut wait = StreamWait { signal: self.handle(), offset, value, timeout_ns: nanoseconds(timeout), compare };
        // SAFETY: these are the kernel's parameters, and the region that they name lasts until the stream has run.
        unsafe {
            kernels.wait.launch(
                stream,
                1,
                THREADS,
                &mut [argument(&mut wait), argument(&mut kernels.failure.address())],
            )
        }
    }
}
