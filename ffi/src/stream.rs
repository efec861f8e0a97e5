//! Operations that take their turn in a CUDA stream.

use std::ffi::c_void;
use std::time::Duration;

use peal::{Compare, SignalOp, Status};

use crate::boundary::{guard, unknown};
use crate::context::peal_context_t;
use crate::host::{CompareCode, SignalOpCode};
use crate::import::peal_import_t;
use crate::region::peal_region_t;

/// Queues `peal_put_signal` on `stream`: a `cudaStream_t` of the context's GPU, or null for the default stream. It
/// counts as a kernel's operation, and can be captured in a graph. The stream goes on once the source is free. Keep its
/// regions until it has run. Bad arguments fail here; for later failures see `peal_stream_take_failure`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_stream_put_signal(
    dst: Option<&peal_import_t>,
    dst_offset: u64,
    src: Option<&peal_region_t>,
    src_offset: u64,
    bytes: u64,
    signal: Option<&peal_import_t>,
    signal_offset: u64,
    op: SignalOpCode,
    value: u64,
    channel: u32,
    stream: *mut c_void,
) -> Status {
    guard(|| {
        let (dst, src, signal) = (&required!(dst).remote, &required!(src).region, &required!(signal).remote);
        let (op, stream) = (SignalOp::from_code(op).map_err(|_| unknown("op", op))?, stream.into());
        // SAFETY: the caller passes a live stream, and keeps the regions.
        unsafe {
            dst.stream_put_signal(dst_offset, src, src_offset, bytes, signal, signal_offset, op, value, channel, stream)
        }
    })
}

/// Holds `stream` until one of this rank's signals compares as asked, and applies arrivals meanwhile. It can be
/// captured in a graph. Keep the region until it has run. If it times out the stream goes on: see
/// `peal_stream_take_failure`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_stream_wait_signal(
    signal: Option<&peal_region_t>,
    offset: u64,
    compare: CompareCode,
    value: u64,
    timeout_ns: u64,
    stream: *mut c_void,
) -> Status {
    guard(|| {
        let compare = Compare::from_code(compare).map_err(|_| unknown("compare", compare))?;
        let (signal, timeout) = (&required!(signal).region, Duration::from_nanos(timeout_ns));
        // SAFETY: the caller passes a live stream, and keeps the region.
        unsafe { signal.stream_wait_signal(offset, compare, value, timeout, stream.into()) }
    })
}

/// Returns, and forgets, the first failure of a stream-ordered operation that has run. Until then each stream-ordered
/// call and `peal_context_destroy` return it, and puts that are queued already send nothing. It is logged as an error.
#[unsafe(no_mangle)]
pub extern "C" fn peal_stream_take_failure(context: Option<&peal_context_t>) -> Status {
    guard(|| required!(context).0.stream_take_failure())
}
