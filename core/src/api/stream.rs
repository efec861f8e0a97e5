//! Operations that are ordered in a CUDA stream. Each is one of the library's kernels, and posts to the GPU's queues.

use std::time::Duration;

use peal_device::internals::copy_list::PageSelection;
use peal_device::internals::stream::{StreamFinish, StreamPages, StreamPut, StreamWait};
use peal_device::{ALL_CHANNELS, BARRIERS, Compare, PeerHandle, RemoteHandle, SignalOp};

use super::prepared::PreparedPair;
use super::{Communicator, Connection, Context, Import, ListOptions, PreparedList, Region};
use crate::proto::list_protocol::CopyEngines;
use crate::runtime::copier::ListSize;
use crate::runtime::session::Session;
use crate::runtime::stream_kernels::{StreamKernels, argument};
use crate::sys::cuda::RawStream;
use crate::sys::profiler;
use crate::sys::stopwatch::nanoseconds;
use crate::transport::Caps;
use crate::{Error, Result, Status};

const THREADS: u32 = 512;
/// A longer put is cut into slices of at least this size, one for each block.
const SLICE_BYTES: u64 = 128 << 10;
const MOST_BLOCKS: u64 = 256;
/// Pages go in small blocks, so that the GPU evens out their lengths.
const PAGE_THREADS: u32 = 256;
const MOST_PAGE_BLOCKS: u32 = 1 << 14;
/// Posts wait for their queue, so they leave most of the GPU to the kernels that may have to make room in it.
const QUEUED_BLOCKS: u32 = 16;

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
        failure.check().map_err(|error| match self.sessions().failed_waits(true).pop() {
            Some(wait) if wait.status == error.status() => {
                Error::new(wait.status, format_args!("{error}; the GPU's last failed wait: {wait}"))
            }
            _ => error,
        })
    }

    /// Returns, and forgets, the first failure of a stream-ordered operation that has run. Until then each
    /// stream-ordered call and [`Context::destroy`] return it, and those that are queued already move nothing.
    pub fn stream_take_failure(&self) -> Result<()> {
        let failure = &self.stream_kernels()?.failure;
        self.check_streams().inspect_err(|_| failure.clear()).map_err(|error| self.with_unrung(error, true))
    }

    /// Waits for the work that is queued on its GPU now, on any stream. Unlike `cudaDeviceSynchronize`, it does not break
    /// a capture that is under way. A CPU rank has nothing to wait for.
    pub fn synchronize(&self) -> Result<()> {
        self.runtime().owner.check().and_then(|()| self.gpu().map_or(Ok(()), |gpu| gpu.synchronize()))
    }

    /// Waits for the work that is in one stream, as `cudaStreamSynchronize` does.
    ///
    /// # Safety
    /// The stream belongs to the context's GPU.
    pub unsafe fn stream_synchronize(&self, stream: RawStream) -> Result<()> {
        let gpu = self.stream_kernels().map(|_| self.gpu().expect("it has the kernels"))?;
        let _entered = gpu.enter()?;
        // SAFETY: the caller upholds this function's contract.
        Ok(unsafe { gpu.driver().synchronize_stream(stream) }?)
    }
}

impl StreamKernels {
    /// # Safety
    /// The stream belongs to the context's GPU, and what `finish` names lasts until it has run.
    unsafe fn queue_finish(&self, mut finish: StreamFinish, stream: RawStream) -> Result<()> {
        // SAFETY: these are the kernel's parameters.
        unsafe {
            self.finish.launch(
                stream,
                1,
                THREADS,
                &mut [argument(&mut finish), argument(&mut self.failure_parameter())],
            )
        }
    }
}

/// No flush and no signal.
fn nothing_on(channel: u32) -> StreamFinish {
    let (peer, signal, watched) = (PeerHandle::default(), RemoteHandle::default(), std::ptr::null());
    StreamFinish { peer, timeout_ns: 0, watched, signal, signal_offset: 0, value: 0, op: SignalOp::Set, channel }
}

impl Session {
    /// A flush of one of the connection's channels, which waits for as long as this session's peer makes progress.
    fn patient_flush(&self, channel: u32) -> StreamFinish {
        let primary = self.twin().filter(|_| self.is_fallback());
        let peer = primary.as_deref().unwrap_or(self).handles.get().map(|handles| *handles.for_kernels());
        let watched = self.runtime.sides.for_kernels().peer(self.slot.index).queue(channel);
        StreamFinish { peer: peer.unwrap_or_default(), watched, ..nothing_on(channel) }
    }
}

fn slice_bytes(bytes: u64) -> u64 {
    bytes.div_ceil(MOST_BLOCKS).next_multiple_of(SLICE_BYTES)
}

impl Import {
    /// Queues a [put](Import::put) on `stream`. It counts as a kernel's operation, and can be captured in a graph. Bad
    /// arguments fail here; later failures go to [`Context::stream_take_failure`]. The stream goes on once the source is
    /// free, as after `cudaMemcpyAsync`.
    ///
    /// # Safety
    /// The stream belongs to the context's GPU, and neither region is released before it has run.
    pub unsafe fn stream_put(
        &self,
        dst_offset: u64,
        src: &Region,
        src_offset: u64,
        bytes: u64,
        channel: u32,
        stream: RawStream,
    ) -> Result<()> {
        let _range = profiler::range("stream_put");
        // SAFETY: the caller upholds this function's contract.
        unsafe { self.queue_put(dst_offset, (src, src_offset), bytes, None, channel, stream) }
    }

    /// Queues a [put with signal](Import::put_signal), as [`Import::stream_put`] does a put.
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
        let (signal, _range) = (Some((signal, signal_offset, op, value)), profiler::range("stream_put_signal"));
        // SAFETY: the caller upholds this function's contract.
        unsafe { self.queue_put(dst_offset, (src, src_offset), bytes, signal, channel, stream) }
    }

    /// # Safety
    /// As for [`Import::stream_put_signal`].
    unsafe fn queue_put(
        &self,
        dst_offset: u64,
        (src, src_offset): (&Region, u64),
        bytes: u64,
        signal: Option<(&Import, u64, SignalOp, u64)>,
        channel: u32,
        stream: RawStream,
    ) -> Result<()> {
        let (kernels, has_signal) = (self.context.stream_kernels()?, signal.is_some());
        self.check_copy(dst_offset, src, src_offset, bytes, false)?;
        signal.map_or(Ok(()), |(signal, offset, ..)| self.check_signal(signal, offset))?;
        let (signal, signal_offset, op, value) = signal.unwrap_or((self, 0, SignalOp::Set, 0));
        self.session.check_channel(channel)?;
        self.context.check_streams()?;

        // Whether the source stays in use after the post. Mapped copies and the staging of GPU bytes end in the kernel.
        let lends = bytes != 0 && self.as_ptr().is_none() && (self.session.has(Caps::ZERO_COPY) || src.start.cpu != 0);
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
            is_get: 0,
        };
        let mut slice = if lends { bytes } else { slice_bytes(bytes) };
        let mut failure = kernels.failure_parameter();
        // SAFETY: these are the kernels' parameters, and the regions that they name last until the stream has run.
        unsafe {
            // Post the signal only once the source is free: if the wait for that fails, the stream may overwrite the
            // source.
            if lends || bytes > slice || !has_signal && bytes != 0 {
                let arguments = &mut [argument(&mut put), argument(&mut slice), argument(&mut failure)];
                kernels.put.launch(stream, bytes.div_ceil(slice) as u32, THREADS, arguments)?;
                put.bytes = 0;
            }
            if !has_signal {
                return Ok(());
            }
            kernels.put_signal.launch(stream, 1, THREADS, &mut [argument(&mut put), argument(&mut failure)])
        }
    }

    /// Queues an update of a signal on `stream`, after all that earlier kernels posted on the channel. An add is right on
    /// every replay of a graph.
    ///
    /// # Safety
    /// The stream belongs to the context's GPU, and the import is not released before it has run.
    pub unsafe fn stream_signal(
        &self,
        offset: u64,
        op: SignalOp,
        value: u64,
        channel: u32,
        stream: RawStream,
    ) -> Result<()> {
        let (kernels, _range) = (self.context.stream_kernels()?, profiler::range("stream_signal"));
        self.check_word(offset).and_then(|()| self.session.check_channel(channel))?;
        self.context.check_streams()?;
        let finish = StreamFinish { signal: self.handle(), signal_offset: offset, value, op, ..nothing_on(channel) };
        // SAFETY: the caller upholds this function's contract.
        unsafe { kernels.queue_finish(finish, stream) }
    }
}

impl Region {
    /// Queues a [get](Region::get) on `stream`, which goes on once the bytes are there.
    ///
    /// # Safety
    /// The stream belongs to the context's GPU, and neither region is released before it has run.
    pub unsafe fn stream_get(
        &self,
        dst_offset: u64,
        src: &Import,
        src_offset: u64,
        bytes: u64,
        channel: u32,
        stream: RawStream,
    ) -> Result<()> {
        let (kernels, _range) = (self.context.stream_kernels()?, profiler::range("stream_get"));
        src.check_copy(src_offset, self, dst_offset, bytes, true).and_then(|_| src.session.check_channel(channel))?;
        self.context.check_streams()?;
        if bytes == 0 {
            return Ok(());
        }
        let mut get = StreamPut {
            dst: src.handle(),
            dst_offset: src_offset,
            src: self.handle(),
            src_offset: dst_offset,
            bytes,
            signal: RemoteHandle::default(),
            signal_offset: 0,
            value: 0,
            op: SignalOp::Set,
            channel,
            lends_source: 0,
            is_get: 1,
        };
        let is_queued = src.as_ptr().is_none();
        let (mut slice, mut failure) =
            (if is_queued { bytes } else { slice_bytes(bytes) }, kernels.failure_parameter());
        let arguments = &mut [argument(&mut get), argument(&mut slice), argument(&mut failure)];
        // SAFETY: these are the kernel's parameters, and the regions that they name last until the stream has run.
        unsafe {
            kernels.put.launch(stream, bytes.div_ceil(slice) as u32, THREADS, arguments)?;
            if is_queued { kernels.queue_finish(src.session.patient_flush(channel), stream) } else { Ok(()) }
        }
    }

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
        // SAFETY: the caller upholds this function's contract.
        unsafe { self.queue_wait((offset, None), compare, value, timeout, stream) }
    }

    /// A [wait](Region::stream_wait_signal) that is right on every replay of a graph. Each time it runs, it adds `step`
    /// to a count in the same region, and waits until the signal has reached that count. The count is a word that starts
    /// equal to the signal, and that nothing else uses.
    ///
    /// # Safety
    /// As for [`Region::stream_wait_signal`].
    pub unsafe fn stream_wait_count(
        &self,
        offset: u64,
        count_offset: u64,
        step: u64,
        timeout: Duration,
        stream: RawStream,
    ) -> Result<()> {
        let count = self.locate_writable(count_offset, 8).and_then(|_| self.check_signal(count_offset));
        count.map_err(|error| error.during("the count"))?;
        if count_offset == offset {
            return Err(Error::new(Status::InvalidArgument, "the count and the signal are the same word"));
        }
        // SAFETY: the caller upholds this function's contract.
        unsafe { self.queue_wait((offset, Some(count_offset)), Compare::Ge, step, timeout, stream) }
    }

    /// # Safety
    /// As for [`Region::stream_wait_signal`].
    unsafe fn queue_wait(
        &self,
        (offset, count): (u64, Option<u64>),
        compare: Compare,
        value: u64,
        timeout: Duration,
        stream: RawStream,
    ) -> Result<()> {
        let (kernels, _range) = (self.context.stream_kernels()?, profiler::range("stream_wait"));
        self.check_signal(offset)?;
        self.context.check_streams()?;
        let (signal, timeout_ns) = (self.handle(), nanoseconds(timeout));
        let (count_offset, is_counted) = (count.unwrap_or(0), count.is_some().into());
        let mut wait = StreamWait { signal, offset, value, timeout_ns, count_offset, compare, is_counted };
        // SAFETY: these are the kernel's parameters, and the region that they name lasts until the stream has run.
        unsafe {
            kernels.wait.launch(
                stream,
                1,
                THREADS,
                &mut [argument(&mut wait), argument(&mut kernels.failure_parameter())],
            )
        }
    }
}

impl Connection {
    /// Queues a flush of what kernels have posted on a channel, or on [`ALL_CHANNELS`], on `stream`.
    ///
    /// # Safety
    /// The stream belongs to the context's GPU, and the connection does not end before it has run.
    pub unsafe fn stream_flush(&self, channel: u32, timeout: Duration, stream: RawStream) -> Result<()> {
        let (kernels, _range) = (self.context.stream_kernels()?, profiler::range("stream_flush"));
        self.session.check_channel(if channel == ALL_CHANNELS { 0 } else { channel })?;
        self.context.check_streams()?;
        let finish = StreamFinish { peer: self.handle(), timeout_ns: nanoseconds(timeout), ..nothing_on(channel) };
        // SAFETY: the caller upholds this function's contract.
        unsafe { kernels.queue_finish(finish, stream) }
    }
}

impl Communicator {
    /// Queues the kernels' barrier with this number on `stream`. It is right on every replay of a graph.
    ///
    /// # Safety
    /// The stream belongs to the context's GPU, and the group does not end before it has run.
    pub unsafe fn stream_barrier(&self, mut number: u32, timeout: Duration, stream: RawStream) -> Result<()> {
        let context = &self.connections()[0].context;
        let (kernels, _range) = (context.stream_kernels()?, profiler::range("stream_barrier"));
        if number >= BARRIERS {
            return Err(Error::new(Status::InvalidArgument, format_args!("there are {BARRIERS} barriers, from 0")));
        }
        context.check_streams()?;
        let (mut group, mut timeout_ns, mut failure) =
            (self.handle(), nanoseconds(timeout), kernels.failure_parameter());
        let arguments =
            &mut [argument(&mut group), argument(&mut number), argument(&mut timeout_ns), argument(&mut failure)];
        // SAFETY: these are the kernel's parameters, and the group lasts until the stream has run.
        unsafe { kernels.barrier.launch(stream, 1, THREADS, arguments) }
    }
}

impl PreparedList {
    /// Queues a [transfer](PreparedList::transfer) of `count` pages on `stream`, which goes on once a put's sources are
    /// free, or a get's bytes are there. The GPU reads the indices when it runs, so earlier kernels may write them, and
    /// each replay of a graph may have others. If one is invalid, nothing moves, and the failure goes to
    /// [`Context::stream_take_failure`]. Of the options, it takes only a channel and a signal.
    ///
    /// # Safety
    /// The stream belongs to the context's GPU. Until it has run, the GPU can read `count` indices at both addresses, and
    /// neither list ends, nor any of their regions and imports.
    pub unsafe fn stream_transfer(
        &self,
        dst_indices: *const u32,
        src: &Self,
        src_indices: *const u32,
        count: u32,
        options: ListOptions,
        stream: RawStream,
    ) -> Result<()> {
        let (kernels, _range) = (self.context.stream_kernels()?, profiler::range("stream_transfer"));
        let (lists, runtime) = (PreparedPair::new(self, src)?, self.context.runtime());
        let ListOptions { channel, signal, notification: None, protocol: None, callback: None, needs_request: false } =
            options
        else {
            return Err(Error::new(Status::InvalidArgument, "a stream's transfer takes only a channel and a signal"));
        };
        lists.session.check_options(&options)?;
        if count != 0 {
            self.check_indices(dst_indices, count).and_then(|()| self.check_indices(src_indices, count))?;
        }
        self.context.check_streams()?;
        runtime.proxy.expect_device_posts();

        let select = |list: &Self, indices| PageSelection {
            pages: list.table().on_gpu,
            page_count: list.table().count,
            indices,
        };
        let (to, from, is_get) = (select(self, dst_indices), select(src, src_indices), lists.is_get);
        let ((remote, local), longest) = (if is_get { (from, to) } else { (to, from) }, self.lengths.1);
        let is_queued = lists.imports.iter().any(|import| import.mapped.gpu == 0);
        let size = ListSize { count, bytes: longest.saturating_mul(count.into()), longest };
        let slices_log2 = if is_queued { 0 } else { runtime.copier()?.slices_log2(size) };
        let mut pages = StreamPages { remote, local, count, slices_log2, channel, is_get: is_get.into() };
        let by_messages = lists.imports.iter().any(|import| import.queued_by == Some(CopyEngines::MESSAGES));
        let carrier = lists.session.twin().filter(|_| by_messages).unwrap_or(lists.session);
        let mut finish = if is_queued { carrier.patient_flush(channel) } else { nothing_on(channel) };
        if let Some((import, it)) = signal {
            finish = StreamFinish {
                signal: import.handle(),
                signal_offset: it.offset,
                value: it.value,
                op: it.op,
                ..finish
            };
        }
        let mut failure = kernels.failure_parameter();
        let arguments = &mut [argument(&mut pages), argument(&mut failure)];
        let blocks = |items: u32, each: u32| items.div_ceil(each).min(MOST_PAGE_BLOCKS);
        // SAFETY: these are the kernels' parameters, and the caller keeps all that they name until the stream has run.
        unsafe {
            if count != 0 {
                kernels.check_pages.launch(stream, blocks(count, PAGE_THREADS), PAGE_THREADS, arguments)?;
                let blocks = blocks(count << slices_log2, PAGE_THREADS / 32).min(if is_queued {
                    QUEUED_BLOCKS
                } else {
                    u32::MAX
                });
                kernels.move_pages.launch(stream, blocks, PAGE_THREADS, arguments)?;
            }
            if is_queued || signal.is_some() { kernels.queue_finish(finish, stream) } else { Ok(()) }
        }
    }

    /// A kernel that read an array outside the GPU's reach would take the whole CUDA context down.
    fn check_indices(&self, indices: *const u32, count: u32) -> Result<()> {
        let gpu = self.context.gpu().ok_or(Status::Internal)?;
        let (_entered, first) = (gpu.enter()?, indices as u64);
        for address in [first, first.wrapping_add(4 * u64::from(count) - 1)] {
            if !indices.is_aligned() || indices.is_null() || gpu.driver().pointer_info(address)?.is_none() {
                let why = "the indices of a stream's transfer must be an array in GPU, managed or pinned memory";
                return Err(Error::new(Status::InvalidArgument, why));
            }
        }
        Ok(())
    }
}
