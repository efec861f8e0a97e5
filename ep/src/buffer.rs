//! One rank's buffer, and the calls on it.

use std::collections::VecDeque;
use std::ffi::c_void;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{fmt, ptr};

use peal::{Context, Error, LocalHandle, Path, Region, Result, Status};
use peal_ep_kernels::combine::{self, CombineFrom};
use peal_ep_kernels::control::{self, Control};
use peal_ep_kernels::dispatch;
use peal_ep_kernels::failure::Failure;
use peal_ep_kernels::layout::{LINE, Layout, MAX_RANKS, SIGNAL_BYTES, State};

use crate::checks::{check_arrays, check_tokens, check_within, explain, invalid, layout};
use crate::gpu::{Gpu, Kernel};
use crate::membership::{Membership, memory};
use crate::{AllGather, Combine, Dispatch, Format, Shape, Stream, buffer_bytes};

const MAX_BLOCKS: u32 = 1 << 12;
/// Each peer has so many slots.
const STEPS_IN_FLIGHT: usize = 2;

/// Names a dispatch or a combine that has been sent. The buffer numbers them from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[must_use = "its results are there only after `Buffer::receive`"]
pub struct Sent(pub u64);

#[derive(Clone, Copy)]
enum Call {
    Dispatch(Dispatch),
    Combine(Combine),
}

/// One rank's end of expert dispatch and combine.
///
/// Every rank makes the same calls in the same order. On a GPU they only queue kernels, so graphs can capture them, and
/// a buffer's kernels must run one after another. On a CPU they do their work before they return, and take no stream.
///
/// # Safety
/// For each call that takes a stream: that is a live stream of the context's GPU, or null. The arrays are as long as
/// their documentation says, and stay valid until the call's kernels have run, its receipt's too.
pub struct Buffer {
    context: Context,
    rank: u32,
    ranks: u32,
    bytes: u64,
    may_shrink: bool,
    blocks: u32,
    sent: u64,
    /// The last calls that were sent, and have yet to be received.
    pending: VecDeque<Call>,
    // Dropped in this order.
    membership: Option<Membership>,
    /// What [`Buffer::combine_buffer`] has given, by its length, and which of each two it gives next.
    combine_buffers: Vec<([Region; 2], usize)>,
    parts: Option<Parts>,
}

// SAFETY: the pending calls' pointers are only passed on to kernels.
unsafe impl Send for Buffer {}

fn unjoined() -> Error {
    Error::new(Status::StaleHandle, "the buffer failed to join again")
}

/// What outlasts joining again.
struct Parts {
    state: Region,
    failure: Region,
    gpu: Option<Gpu>,
}

impl Parts {
    fn new(context: &Context) -> Result<Self> {
        let gpu = context.gpu_ordinal().map(Gpu::open).transpose()?;
        Ok(Self { state: context.alloc(size_of::<State>() as u64)?, failure: context.alloc_host(8)?, gpu })
    }

    /// # Safety
    /// `on_cpu` is the function of `kernel`, whose contract the operands keep.
    unsafe fn run<T>(
        &self,
        (kernel, on_cpu): (Kernel, unsafe fn(*mut State, &T)),
        blocks: u32,
        operands: &T,
        stream: Stream,
    ) -> Result<()> {
        let state = self.state.as_ptr().cast();
        // SAFETY: the caller upholds this function's contract.
        unsafe {
            match &self.gpu {
                Some(gpu) => return gpu.launch(kernel, blocks, state, operands, stream),
                None => on_cpu(state, operands),
            }
        }
        Ok(())
    }
}

impl Buffer {
    /// Connects `ranks` ranks, each of which calls this with its own context and number, and equal `bytes`: see
    /// [`buffer_bytes`]. If one fails, all do. `all_gather` is called only from here.
    ///
    /// A rank that is lost, or shows no sign of life for twice the context's timeout, is masked: later steps leave it
    /// out. With `may_shrink` that is all. Otherwise it is also [a failure](Self::take_failure), and sums that lack a
    /// term are NaN.
    pub fn new(
        context: &Context,
        rank: u32,
        ranks: u32,
        bytes: u64,
        may_shrink: bool,
        all_gather: impl AllGather,
    ) -> Result<Self> {
        check_within("the number of ranks", ranks, MAX_RANKS)?;
        let mut buffer = Self {
            context: context.clone(),
            rank,
            ranks,
            bytes,
            may_shrink,
            blocks: 0,
            sent: 0,
            pending: VecDeque::with_capacity(STEPS_IN_FLIGHT),
            membership: None,
            combine_buffers: Vec::new(),
            parts: None,
        };
        let sharers = buffer.join(all_gather).map_err(|error| error.during("making an expert buffer"))?;
        // Ranks that share a GPU wait for each other's kernels, so all must fit on it at once, beside a delivery.
        let multiprocessors = buffer.parts()?.gpu.as_ref().map_or(1, |gpu| gpu.multiprocessors);
        buffer.blocks = (multiprocessors.saturating_sub(if sharers == 1 { 0 } else { 2 }) / sharers).max(1);
        Ok(buffer)
    }

    /// Connects the ranks anew, with none masked. Every rank calls this, but for replacements, which call
    /// [`Buffer::new`] with the numbers of the ranks that are gone. It waits for the GPU's work, and drops steps that
    /// were not received. Graphs that were captured earlier stay valid.
    pub fn rejoin(&mut self, all_gather: impl AllGather) -> Result<()> {
        // If the GPU has failed, so does what follows, on every rank.
        _ = self.context.synchronize();
        self.pending.clear();
        if let Some(Err(error)) = self.membership.take().map(Membership::leave) {
            log::info!("leaving the former ranks: {error}");
        }
        self.join(all_gather).map(drop).map_err(|error| error.during("joining again"))
    }

    fn join(&mut self, all_gather: impl AllGather) -> Result<u32> {
        let (context, place, bytes) = (self.context.clone(), (self.rank, self.ranks), self.bytes);
        let (membership, sharers) = Membership::join(&context, place, bytes, all_gather, |joined| self.open(joined))?;
        self.membership = Some(membership);
        Ok(sharers)
    }

    fn slot_bytes(&self) -> u64 {
        self.bytes.saturating_sub(SIGNAL_BYTES) / (STEPS_IN_FLIGHT as u64 * u64::from(self.ranks)) / LINE * LINE
    }

    /// Writes the state of a buffer that has made no step.
    fn open(&mut self, membership: &Membership) -> Result<()> {
        let slot_bytes @ 1.. = self.slot_bytes() else {
            return Err(invalid(format_args!("{} bytes are too few for any call", self.bytes)));
        };
        let parts = self.parts.take().map_or_else(|| Parts::new(&self.context), Ok)?;
        let parts = self.parts.insert(parts);
        // SAFETY: a state is plain numbers.
        let mut state: Box<State> = unsafe { Box::new_zeroed().assume_init() };
        let head = &mut state.head;
        (head.rank, head.ranks, head.slot_bytes) = (self.rank, self.ranks, slot_bytes);
        (head.window, head.staging) =
            (memory(membership.window.region()), membership.staging.as_ref().map(memory).unwrap_or_default());
        // A healthy rank may spend one timeout in a put to a stalled one.
        head.timeout_ns = 2 * self.context.config().timeout.as_nanos() as u64;
        (head.failure, head.may_shrink) = (parts.failure.as_ptr() as u64, self.may_shrink.into());
        for (rank, (peer, mapped)) in membership.peers().enumerate() {
            (state.peers[rank], state.mapped[rank]) = (peer, mapped);
        }
        // SAFETY: the state began as zeros, and its fields leave no padding.
        let image = unsafe { std::slice::from_raw_parts(ptr::from_ref(&*state).cast(), size_of::<State>()) };
        parts.state.write(0, image).and(parts.failure.write(0, &[0; 8]))?;
        // SAFETY: the operation has no array, and the default stream is always live.
        unsafe { parts.run((Kernel::Control, control::run), 1, &Control::Open, ptr::null_mut()) }?;
        self.context.synchronize()
    }

    fn parts(&self) -> Result<&Parts> {
        let parts = self.parts.as_ref().filter(|_| self.membership.is_some());
        parts.ok_or_else(unjoined)
    }

    fn check_rank(&self, rank: u32) -> Result<()> {
        let why = format_args!("a buffer of {} ranks has no rank {rank}", self.ranks);
        if rank < self.ranks { Ok(()) } else { Err(Error::new(Status::OutOfRange, why)) }
    }

    /// The path of the data to a rank.
    pub fn path(&self, rank: u32) -> Result<Path> {
        self.check_rank(rank)?;
        Ok(self.membership.as_ref().ok_or_else(unjoined)?.window.imports()[rank as usize].path())
    }

    /// How many blocks each kernel has on a GPU. At first it is one for each multiprocessor, shared among the ranks
    /// that are threads of this process on that GPU.
    pub fn blocks(&self) -> u32 {
        self.blocks
    }

    /// Changes that for later calls. Ranks need not agree.
    pub fn set_blocks(&mut self, blocks: u32) -> Result<()> {
        check_within("the number of blocks", blocks, MAX_BLOCKS).map(|()| self.blocks = blocks)
    }

    /// Gives the first failure that a kernel has found since the last was given. It does not wait for kernels. The next
    /// dispatch or combine gives it too, and then sends nothing; on a CPU, the receipt that found it does.
    pub fn take_failure(&self) -> Result<()> {
        // SAFETY: the region is an aligned word of host memory.
        let word = unsafe { AtomicU64::from_ptr(self.parts()?.failure.as_ptr().cast()) };
        // Writing only after a failure keeps this from erasing one that a kernel is reporting now.
        let found = if word.load(Ordering::Relaxed) == 0 { 0 } else { word.swap(0, Ordering::Relaxed) };
        Failure::decode(found).map_or(Ok(()), |failure| Err(explain(failure)))
    }

    fn layout(&self, shape: Shape) -> Result<Layout> {
        let layout = layout(shape, self.ranks)?;
        if layout.slot_bytes() > self.slot_bytes() {
            let (needed, Shape { max_tokens, hidden, experts }) = (buffer_bytes(shape, self.ranks)?, shape);
            let sizes = format_args!("{max_tokens} tokens of hidden size {hidden} among {experts} experts");
            let why = format_args!("{sizes} need a buffer of {needed} bytes, and this one has {}", self.bytes);
            return Err(Error::new(Status::OutOfRange, why));
        }
        Ok(layout)
    }

    /// The bytes of a [dispatch's handle](Dispatch::handle), for a shape that fits the buffer.
    pub fn handle_bytes(&self, shape: Shape) -> Result<u64> {
        self.layout(shape).map(Layout::handle_bytes)
    }

    /// Sends each token to its experts. Between this and its [receipt](Self::receive), no kernel of the buffer's runs.
    ///
    /// # Safety
    /// See [`Buffer`].
    pub unsafe fn dispatch(&mut self, call: &Dispatch, stream: Stream) -> Result<Sent> {
        let check = || {
            self.layout(call.shape).and(check_tokens(call.shape, call.tokens, call.top_k))?;
            let outputs = [
                ("received", call.received.addr(), 16),
                ("counts", call.counts.addr(), 4),
                ("handle", call.handle.addr(), 16),
            ];
            check_arrays(&outputs)?;
            if call.format != Format::Bf16 {
                check_arrays(&[("scales", call.scales.addr(), 4)])?;
            }
            let inputs = [("x", call.x.addr(), 16), ("expert_ids", call.expert_ids.addr(), 8)];
            if call.tokens == 0 { Ok(()) } else { check_arrays(&inputs) }
        };
        // SAFETY: the caller upholds this function's contract, and the shape fits.
        check()
            .and_then(|()| unsafe { self.send(Call::Dispatch(*call), stream) })
            .map_err(|error| error.during("dispatch"))
    }

    /// Sends the experts' results back to their tokens' ranks, which sum them on [receipt](Self::receive).
    ///
    /// # Safety
    /// See [`Buffer`].
    pub unsafe fn combine(&mut self, call: &Combine, stream: Stream) -> Result<Sent> {
        let check = || {
            self.layout(call.shape).and(check_tokens(call.shape, call.tokens, call.top_k))?;
            check_arrays(&[("x", call.x.addr(), 16), ("handle", call.handle.addr(), 16)])?;
            let of_tokens = [
                ("expert_ids", call.expert_ids.addr(), 8),
                ("weights", call.weights.addr(), 4),
                ("out", call.out.addr(), 16),
            ];
            if call.tokens == 0 { Ok(()) } else { check_arrays(&of_tokens) }
        };
        // SAFETY: the caller upholds this function's contract, and the shape fits.
        check()
            .and_then(|()| unsafe { self.send(Call::Combine(*call), stream) })
            .map_err(|error| error.during("combine"))
    }

    /// # Safety
    /// See [`Buffer`]. The call has been checked.
    unsafe fn send(&mut self, call: Call, stream: Stream) -> Result<Sent> {
        // A dispatch that has yet to be received still writes its handle.
        let handle = match call {
            Call::Dispatch(call) => call.handle.cast_const(),
            Call::Combine(call) => call.handle,
        };
        let shares_handle = |earlier: &Call| match (earlier, call) {
            (Call::Dispatch(earlier), _) => earlier.handle.cast_const() == handle,
            (Call::Combine(earlier), Call::Dispatch(_)) => earlier.handle == handle,
            (Call::Combine(_), Call::Combine(_)) => false,
        };
        // SAFETY: the caller upholds this function's contract.
        unsafe {
            while self.pending.len() == STEPS_IN_FLIGHT || self.pending.iter().any(shares_handle) {
                self.receive_oldest(stream)?;
            }
            let parts = self.parts()?;
            if parts.gpu.is_some() {
                self.take_failure().map_err(|error| error.during("an earlier step failed"))?;
            }
            match call {
                Call::Dispatch(call) => parts.run((Kernel::DispatchSend, dispatch::send), self.blocks, &call, stream),
                Call::Combine(call) => {
                    let operands = CombineFrom(call, self.region_of(&call));
                    parts.run((Kernel::CombineSend, combine::send), self.blocks, &operands, stream)
                }
            }?;
        }
        self.pending.push_back(call);
        self.sent += 1;
        Ok(Sent(self.sent))
    }

    /// Waits for the other ranks' part of a step, and writes its results. Earlier steps are received first. A step that
    /// has been received is left alone, and a third step that is sent receives the first.
    ///
    /// # Safety
    /// See [`Buffer`].
    pub unsafe fn receive(&mut self, step: Sent, stream: Stream) -> Result<()> {
        if step.0 > self.sent {
            return Err(invalid(format_args!("the step {} has not been sent", step.0)));
        }
        while step.0 + self.pending.len() as u64 > self.sent {
            // SAFETY: the caller upholds this function's contract.
            unsafe { self.receive_oldest(stream) }?;
        }
        Ok(())
    }

    /// # Safety
    /// See [`Buffer`].
    unsafe fn receive_oldest(&mut self, stream: Stream) -> Result<()> {
        let parts = self.parts()?;
        // SAFETY: the call was checked when it was sent, and its caller keeps its arrays.
        unsafe {
            match self.pending[0] {
                Call::Dispatch(call) => {
                    parts.run((Kernel::DispatchReceive, dispatch::receive), self.blocks, &call, stream)
                }
                Call::Combine(call) => {
                    parts.run((Kernel::CombineReceive, combine::receive), self.blocks, &call, stream)
                }
            }
        }?;
        let is_done = parts.gpu.is_none();
        self.pending.pop_front();
        if is_done { self.take_failure() } else { Ok(()) }
    }

    /// Room for the `x` of a combine, from which a NIC or a proxy reads with no copy in between. The stream may write
    /// it after this call. There are two for each shape, which are given in turn and last as long as the buffer. The
    /// first call allocates them, and so cannot be captured.
    ///
    /// # Safety
    /// See [`Buffer`].
    pub unsafe fn combine_buffer(&mut self, shape: Shape, stream: Stream) -> Result<*mut c_void> {
        let bytes = self.layout(shape)?.expert_bytes();
        let known = self.combine_buffers.iter().position(|([region, _], _)| region.len() == bytes);
        let nth = known.unwrap_or(self.combine_buffers.len());
        if known.is_none() {
            self.combine_buffers.push(([self.context.alloc(bytes)?, self.context.alloc(bytes)?], 0));
        }
        if self.membership.as_ref().is_none_or(|membership| membership.staging.is_some()) {
            // SAFETY: the caller upholds this function's contract.
            unsafe { self.control(Control::Flush, stream) }?;
        }
        let (regions, next) = &mut self.combine_buffers[nth];
        Ok(regions[std::mem::replace(next, 1 - *next)].as_ptr().cast())
    }

    fn region_of(&self, call: &Combine) -> LocalHandle {
        let bytes = Layout::new(call.shape, self.ranks).expert_bytes();
        let mut regions = self.combine_buffers.iter().flat_map(|(regions, _)| regions);
        let region = regions.find(|region| region.as_ptr().cast_const().cast() == call.x && region.len() >= bytes);
        region.map(Region::handle).unwrap_or_default()
    }

    /// # Safety
    /// See [`Buffer`].
    unsafe fn control(&self, operation: Control, stream: Stream) -> Result<()> {
        // SAFETY: the caller upholds this function's contract.
        unsafe { self.parts()?.run((Kernel::Control, control::run), 1, &operation, stream) }
    }

    /// Writes, for each rank, 1 if it is masked and otherwise 0.
    ///
    /// # Safety
    /// See [`Buffer`].
    pub unsafe fn read_masks(&self, masks: *mut i32, stream: Stream) -> Result<()> {
        check_arrays(&[("masks", masks.addr(), 4)])?;
        // SAFETY: the caller upholds this function's contract.
        unsafe { self.control(Control::ReadMasks(masks), stream) }
    }

    /// Writes, for each rank, the nanoseconds that this one has spent waiting for it since they joined.
    ///
    /// # Safety
    /// See [`Buffer`].
    pub unsafe fn read_waits(&self, waited_ns: *mut u64, stream: Stream) -> Result<()> {
        check_arrays(&[("waited_ns", waited_ns.addr(), 8)])?;
        // SAFETY: the caller upholds this function's contract.
        unsafe { self.control(Control::ReadWaits(waited_ns), stream) }
    }

    /// Masks a rank, or takes it back. Two ranks can take each other back only if they have made equally many steps.
    ///
    /// # Safety
    /// See [`Buffer`].
    pub unsafe fn set_mask(&mut self, rank: u32, is_masked: bool, stream: Stream) -> Result<()> {
        self.check_rank(rank)?;
        // SAFETY: the caller upholds this function's contract.
        unsafe {
            // Their receipt would wait for a rank that was never sent them.
            while !is_masked && !self.pending.is_empty() {
                self.receive_oldest(stream)?;
            }
            self.control(Control::SetMask(rank, is_masked.into()), stream)
        }
    }

    /// Takes all ranks back, and drops steps that were not received. Every rank that is to go on calls this, however
    /// far it had come. It waits for no rank. One whose connection has failed is masked again, and needs
    /// [`Buffer::rejoin`].
    ///
    /// # Safety
    /// See [`Buffer`].
    pub unsafe fn reset(&mut self, stream: Stream) -> Result<()> {
        self.pending.clear();
        // SAFETY: the caller upholds this function's contract.
        unsafe { self.control(Control::Reset, stream) }
    }

    /// Waits for the GPU's work, and ends the buffer. It gives a failure that has not been taken. Dropping it does the
    /// same, and logs that.
    pub fn destroy(mut self) -> Result<()> {
        self.end()
    }

    fn end(&mut self) -> Result<()> {
        if self.membership.is_none() {
            return Ok(());
        }
        let ended = self.context.synchronize();
        let found = ended.clone().and_then(|()| self.take_failure());
        if ended.is_err() {
            // In a forked child the driver must not be called.
            std::mem::forget(self.parts.as_mut().and_then(|parts| parts.gpu.take()));
        }
        // A rank that this one did not reach says so itself.
        if let Some(Err(error)) = self.membership.take().map(Membership::leave) {
            log::info!("leaving the ranks: {error}");
        }
        found
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Err(error) = self.end() {
            log::error!("ending an expert buffer: {error}");
        }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer").field("rank", &self.rank).field("ranks", &self.ranks).finish_non_exhaustive()
    }
}
