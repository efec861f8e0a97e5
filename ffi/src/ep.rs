//! Expert dispatch and combine.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::{Mutex, PoisonError};

use peal::{Path, Result, Status};
use peal_ep::{Buffer, Combine, Dispatch, Format, Sent, Shape};

use crate::boundary::{choice, create, destroy, give, guard, null};
use crate::communicator::{gather_by, peal_all_gather_t};
use crate::context::peal_context_t;

/// One rank's end of expert dispatch and combine. Every rank makes the same calls in the same order. On a GPU they only
/// queue kernels on `stream`, so graphs can capture them, and one buffer's kernels must run one after another. On a CPU
/// they do their work before they return, and `stream` is ignored.
pub struct peal_ep_t(Mutex<Buffer>);

/// The sizes on which all ranks agree for a call.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct peal_ep_shape_t {
    /// The most tokens that any rank dispatches.
    pub max_tokens: u32,
    /// The channels of a token: a multiple of 128.
    pub hidden: u32,
    /// The experts of all ranks. Each rank has as many as the others, with consecutive ids.
    pub experts: u32,
}

impl From<peal_ep_shape_t> for Shape {
    fn from(peal_ep_shape_t { max_tokens, hidden, experts }: peal_ep_shape_t) -> Self {
        Self { max_tokens, hidden, experts }
    }
}

/// The form in which experts get their tokens.
#[repr(u32)]
pub enum peal_ep_format_t {
    /// As they were sent.
    Bf16 = 0,
    /// FP8 (E4M3), with a float that scales each 128 channels.
    Fp8 = 1,
    /// The same, with scales that are powers of two.
    Fp8PowerOfTwo = 2,
    /// The same, with only the scales' exponents, four to a 32-bit word.
    Fp8Ue8m0 = 3,
}

/// A `peal_ep_format_t`, as C may pass it.
pub type FormatCode = u32;

/// The operands of a dispatch. With R ranks, each has L experts, and each expert has room for C = R * `max_tokens`
/// rows. The arrays are contiguous, and on the rank's device. Those of tokens, and the handle, are aligned to 16 bytes.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct peal_ep_dispatch_t {
    /// The same on every rank.
    pub shape: peal_ep_shape_t,
    /// The same on every rank.
    pub format: FormatCode,
    /// How many tokens this rank has, which may be none.
    pub tokens: u32,
    /// How many experts each token names, from 1 to 16.
    pub top_k: u32,
    /// BF16 `[tokens][hidden]`.
    pub x: *const c_void,
    /// `[tokens][top_k]`, with -1 for none.
    pub expert_ids: *const i64,
    /// Takes the experts' tokens, `[L][C][hidden]`, in no order.
    pub received: *mut c_void,
    /// With FP8, takes their scales: `[L][hidden / 128][C]`, or for UE8M0 `[L][hidden / 512, rounded up][C]`.
    pub scales: *mut c_void,
    /// Takes how many rows each of the L experts has.
    pub counts: *mut i32,
    /// Takes what the combine needs to know, in the bytes that `peal_ep_handle_bytes` gives.
    pub handle: *mut c_void,
}

/// The operands of a combine.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct peal_ep_combine_t {
    /// The dispatch's.
    pub shape: peal_ep_shape_t,
    /// The dispatch's.
    pub tokens: u32,
    /// The dispatch's.
    pub top_k: u32,
    /// The experts' results, BF16 `[L][C][hidden]`, each in the row in which its token came.
    pub x: *const c_void,
    /// The dispatch's ids. A -1 in place of one leaves that expert out.
    pub expert_ids: *const i64,
    /// `[tokens][top_k]`
    pub weights: *const f32,
    /// What the dispatch left.
    pub handle: *const c_void,
    /// Takes the weighted sums, BF16 `[tokens][hidden]`.
    pub out: *mut c_void,
}

fn with(ep: Option<&peal_ep_t>, body: impl FnOnce(&mut Buffer) -> Result<()>) -> Status {
    guard(|| body(&mut required!(ep).0.lock().unwrap_or_else(PoisonError::into_inner)))
}

/// Gives a step to a caller that wants it, and otherwise receives it.
///
/// # Safety
/// See [`Buffer`].
unsafe fn finish(
    buffer: &mut Buffer,
    sent: Sent,
    step: Option<&mut MaybeUninit<u64>>,
    stream: *mut c_void,
) -> Result<()> {
    if step.is_none() {
        // SAFETY: the caller upholds this function's contract.
        return unsafe { buffer.receive(sent, stream) };
    }
    give(step, sent.0);
    Ok(())
}

/// Gives the least bytes that a buffer needs for calls of a shape. A rank with any peer that is not mapped allocates as
/// much again, for staging.
#[unsafe(no_mangle)]
pub extern "C" fn peal_ep_buffer_bytes(
    shape: peal_ep_shape_t,
    ranks: u32,
    bytes: Option<&mut MaybeUninit<u64>>,
) -> Status {
    guard(|| {
        required!(bytes).write(peal_ep::buffer_bytes(shape.into(), ranks)?);
        Ok(())
    })
}

/// Connects `ranks` ranks, each of which calls this with its own context and number, and equal `bytes`. If one fails,
/// all do, as in `peal_communicator_create`. A rank that is lost, or shows no sign of life for twice `PEAL_TIMEOUT`, is
/// masked: later steps leave it out. Unless `may_shrink` is not 0, that is also a failure, and sums that lack a term
/// are NaN. End it with `peal_ep_destroy`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_ep_create(
    context: Option<&peal_context_t>,
    rank: u32,
    ranks: u32,
    bytes: u64,
    may_shrink: c_int,
    all_gather: peal_all_gather_t,
    argument: *mut c_void,
    ep: Option<&mut MaybeUninit<Option<Box<peal_ep_t>>>>,
) -> Status {
    let context = ep.as_ref().ok_or_else(|| null("ep")).and(context.ok_or_else(|| null("context")));
    let join = || {
        // SAFETY: the caller's function takes its argument.
        let gather = unsafe { gather_by(all_gather, argument) }?;
        match context {
            Ok(context) => Buffer::new(&context.0, rank, ranks, bytes, may_shrink != 0, gather),
            // The other ranks are still told.
            Err(error) => {
                peal::internals::join_group(Err(error.clone()), rank, ranks, Box::new(gather)).and(Err(error))
            }
        }
    };
    match ep {
        Some(_) => create("ep", ep, || Ok(peal_ep_t(Mutex::new(join()?)))),
        None => guard(|| join().map(drop)),
    }
}

/// Connects the ranks anew, with none masked. Every rank calls this, but for replacements, which call `peal_ep_create`
/// with the numbers of the ranks that are gone. It waits for the GPU's work, and drops steps that were not received.
/// Graphs that were captured earlier stay valid.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_ep_rejoin(
    ep: Option<&peal_ep_t>,
    all_gather: peal_all_gather_t,
    argument: *mut c_void,
) -> Status {
    // SAFETY: the caller's function takes its argument.
    with(ep, |buffer| buffer.rejoin(unsafe { gather_by(all_gather, argument) }?))
}

/// Waits for the GPU's work, and ends the buffer. It returns a failure that has not been taken.
#[unsafe(no_mangle)]
pub extern "C" fn peal_ep_destroy(ep: Option<Box<peal_ep_t>>) -> Status {
    destroy(ep, |ep| ep.0.into_inner().unwrap_or_else(PoisonError::into_inner).destroy())
}

/// Gives the bytes of a dispatch's handle, for a shape that fits the buffer.
#[unsafe(no_mangle)]
pub extern "C" fn peal_ep_handle_bytes(
    ep: Option<&peal_ep_t>,
    shape: peal_ep_shape_t,
    bytes: Option<&mut MaybeUninit<u64>>,
) -> Status {
    with(ep, |buffer| {
        required!(bytes).write(buffer.handle_bytes(shape.into())?);
        Ok(())
    })
}

/// Sends each token to its experts. If `step` is null it also receives. Otherwise `step` takes a number for
/// `peal_ep_receive`, and no kernel of the buffer's runs until then. Keep the arrays until the receipt has run.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_ep_dispatch(
    ep: Option<&peal_ep_t>,
    call: Option<&peal_ep_dispatch_t>,
    step: Option<&mut MaybeUninit<u64>>,
    stream: *mut c_void,
) -> Status {
    with(ep, |buffer| {
        let peal_ep_dispatch_t { shape, format, tokens, top_k, x, expert_ids, received, scales, counts, handle } =
            *required!(call);
        let (shape, format) = (shape.into(), choice("format", format, &Format::ALL)?);
        let call = Dispatch { shape, format, tokens, top_k, x, expert_ids, received, scales, counts, handle };
        // SAFETY: the caller passes a live stream, and keeps the arrays.
        unsafe { buffer.dispatch(&call, stream).and_then(|sent| finish(buffer, sent, step, stream)) }
    })
}

/// Sends the experts' results back to their tokens' ranks, which sum them on receipt. `step` is as for a dispatch.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_ep_combine(
    ep: Option<&peal_ep_t>,
    call: Option<&peal_ep_combine_t>,
    step: Option<&mut MaybeUninit<u64>>,
    stream: *mut c_void,
) -> Status {
    with(ep, |buffer| {
        let peal_ep_combine_t { shape, tokens, top_k, x, expert_ids, weights, handle, out } = *required!(call);
        let call = Combine { shape: shape.into(), tokens, top_k, x, expert_ids, weights, handle, out };
        // SAFETY: the caller passes a live stream, and keeps the arrays.
        unsafe { buffer.combine(&call, stream).and_then(|sent| finish(buffer, sent, step, stream)) }
    })
}

/// Waits for the other ranks' part of a step, and writes its results. Earlier steps are received first. A step that has
/// been received is left alone, and a third step that is sent receives the first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_ep_receive(ep: Option<&peal_ep_t>, step: u64, stream: *mut c_void) -> Status {
    // SAFETY: the caller passes a live stream, and has kept the arrays.
    with(ep, |buffer| unsafe { buffer.receive(Sent(step), stream) })
}

/// Gives room for the `x` of a combine, from which a NIC or a proxy reads with no copy in between. The stream may write
/// it after this call. There are two for each shape, which are given in turn and last as long as the buffer. The first
/// call allocates them, and so cannot be captured.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_ep_combine_buffer(
    ep: Option<&peal_ep_t>,
    shape: peal_ep_shape_t,
    x: Option<&mut MaybeUninit<*mut c_void>>,
    stream: *mut c_void,
) -> Status {
    with(ep, |buffer| {
        // SAFETY: the caller passes a live stream.
        required!(x).write(unsafe { buffer.combine_buffer(shape.into(), stream) }?);
        Ok(())
    })
}

/// Returns the first failure that a kernel has found since the last was returned. It does not wait for kernels. The
/// next dispatch or combine returns it too, and then sends nothing; on a CPU, the receipt that found it does.
#[unsafe(no_mangle)]
pub extern "C" fn peal_ep_take_failure(ep: Option<&peal_ep_t>) -> Status {
    with(ep, |buffer| buffer.take_failure())
}

/// Writes to an array on the rank's device, for each rank, 1 if it is masked and otherwise 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_ep_read_masks(ep: Option<&peal_ep_t>, masks: *mut i32, stream: *mut c_void) -> Status {
    // SAFETY: the caller passes a live stream, and an element for each rank.
    with(ep, |buffer| unsafe { buffer.read_masks(masks, stream) })
}

/// Likewise writes the nanoseconds that this rank has spent waiting for each since they joined.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_ep_read_waits(
    ep: Option<&peal_ep_t>,
    waited_ns: *mut u64,
    stream: *mut c_void,
) -> Status {
    // SAFETY: the caller passes a live stream, and an element for each rank.
    with(ep, |buffer| unsafe { buffer.read_waits(waited_ns, stream) })
}

/// Masks a rank, or with 0 takes it back. Two ranks can take each other back only if they have made equally many steps.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_ep_set_mask(
    ep: Option<&peal_ep_t>,
    rank: u32,
    is_masked: c_int,
    stream: *mut c_void,
) -> Status {
    // SAFETY: the caller passes a live stream.
    with(ep, |buffer| unsafe { buffer.set_mask(rank, is_masked != 0, stream) })
}

/// Takes all ranks back, and drops steps that were not received. Every rank that is to go on calls this, however far it
/// had come. It waits for no rank. One whose connection has failed is masked again, and needs `peal_ep_rejoin`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_ep_reset(ep: Option<&peal_ep_t>, stream: *mut c_void) -> Status {
    // SAFETY: the caller passes a live stream.
    with(ep, |buffer| unsafe { buffer.reset(stream) })
}

/// Sets how many blocks each later kernel has. At first it is one for each multiprocessor, shared among the ranks that
/// are threads of this process on that GPU. Ranks need not agree.
#[unsafe(no_mangle)]
pub extern "C" fn peal_ep_set_blocks(ep: Option<&peal_ep_t>, blocks: u32) -> Status {
    with(ep, |buffer| buffer.set_blocks(blocks))
}

/// Gives the path of the data to a rank.
#[unsafe(no_mangle)]
pub extern "C" fn peal_ep_path(ep: Option<&peal_ep_t>, rank: u32, path: Option<&mut MaybeUninit<Path>>) -> Status {
    with(ep, |buffer| {
        required!(path).write(buffer.path(rank)?);
        Ok(())
    })
}
