//! Operations that take their turn in a CUDA stream.

use std::ffi::c_void;
use std::time::Duration;

use peal::{Compare, SignalOp, Status};

use crate::boundary::{guard, unknown};
use crate::communicator::peal_communicator_t;
use crate::connection::peal_connection_t;
use crate::context::peal_context_t;
use crate::host::{CompareCode, SignalOpCode};
use crate::import::peal_import_t;
use crate::list::{options_of, peal_list_options_t};
use crate::prepared::peal_prepared_t;
use crate::region::peal_region_t;

/// Queues `peal_put` on `stream`: a `cudaStream_t` of the context's GPU, or null for the default stream. The stream goes
/// on once the source is free. Keep its regions until it has run.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_stream_put(
    dst: Option<&peal_import_t>,
    dst_offset: u64,
    src: Option<&peal_region_t>,
    src_offset: u64,
    bytes: u64,
    channel: u32,
    stream: *mut c_void,
) -> Status {
    guard(|| {
        let (dst, src) = (&required!(dst).remote, &required!(src).region);
        // SAFETY: the caller passes a live stream, and keeps the regions.
        unsafe { dst.stream_put(dst_offset, src, src_offset, bytes, channel, stream.into()) }
    })
}

/// Queues `peal_put_signal` on `stream`, as `peal_stream_put` does a put.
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

/// Queues `peal_get` on `stream`, which goes on once the bytes are there. Keep its regions until it has run.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_stream_get(
    dst: Option<&peal_region_t>,
    dst_offset: u64,
    src: Option<&peal_import_t>,
    src_offset: u64,
    bytes: u64,
    channel: u32,
    stream: *mut c_void,
) -> Status {
    guard(|| {
        let (dst, src) = (&required!(dst).region, &required!(src).remote);
        // SAFETY: the caller passes a live stream, and keeps the regions.
        unsafe { dst.stream_get(dst_offset, src, src_offset, bytes, channel, stream.into()) }
    })
}

/// Queues `peal_host_transfer` on `stream`, which goes on once a put's sources are free, or a get's bytes are there. The
/// indices are in GPU, managed or pinned memory, and are read when it runs: earlier kernels may write them, and each replay
/// of a graph may have others. If one is invalid, nothing moves: see `peal_stream_take_failure`. `options` may be null, and
/// sets only a channel and a signal. Keep the lists, their regions and the indices until it has run.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_stream_transfer(
    dst: Option<&peal_prepared_t>,
    dst_indices: *const u32,
    src: Option<&peal_prepared_t>,
    src_indices: *const u32,
    count: u32,
    options: Option<&peal_list_options_t>,
    stream: *mut c_void,
) -> Status {
    guard(|| {
        let (dst, src) = (&required!(dst).0, &required!(src).0);
        // SAFETY: the caller passes a live stream and valid options, and keeps all that the transfer names.
        unsafe { dst.stream_transfer(dst_indices, src, src_indices, count, options_of(options)?, stream.into()) }
    })
}

/// Queues an update of a peer's signal on `stream`, after all that earlier kernels posted on the channel. An add is right
/// on every replay of a graph. Keep the import until it has run.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_stream_signal(
    signal: Option<&peal_import_t>,
    offset: u64,
    op: SignalOpCode,
    value: u64,
    channel: u32,
    stream: *mut c_void,
) -> Status {
    guard(|| {
        let op = SignalOp::from_code(op).map_err(|_| unknown("op", op))?;
        // SAFETY: the caller passes a live stream, and keeps the import.
        unsafe { required!(signal).remote.stream_signal(offset, op, value, channel, stream.into()) }
    })
}

/// Holds `stream` until one of this rank's signals compares as asked, and applies arrivals meanwhile. Keep the region
/// until it has run. If it times out the stream goes on: see `peal_stream_take_failure`.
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

/// A `peal_stream_wait_signal` that is right on every replay of a graph. Each time it runs, it adds `step` to a count at
/// `count_offset` of the same region, and waits until the signal has reached that count. The count is a word that starts
/// equal to the signal, and that nothing else uses.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_stream_wait_count(
    signal: Option<&peal_region_t>,
    offset: u64,
    count_offset: u64,
    step: u64,
    timeout_ns: u64,
    stream: *mut c_void,
) -> Status {
    let timeout = Duration::from_nanos(timeout_ns);
    // SAFETY: the caller passes a live stream, and keeps the region.
    guard(|| unsafe { required!(signal).region.stream_wait_count(offset, count_offset, step, timeout, stream.into()) })
}

/// Queues `peal_flush` on `stream`. Keep the connection until it has run.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_stream_flush(
    connection: Option<&peal_connection_t>,
    channel: u32,
    timeout_ns: u64,
    stream: *mut c_void,
) -> Status {
    // SAFETY: the caller passes a live stream, and keeps the connection.
    guard(|| unsafe { required!(connection).0.stream_flush(channel, Duration::from_nanos(timeout_ns), stream.into()) })
}

/// Queues the kernels' barrier with this number on `stream`. It is right on every replay of a graph. Keep the group until
/// it has run.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_stream_barrier(
    communicator: Option<&peal_communicator_t>,
    number: u32,
    timeout_ns: u64,
    stream: *mut c_void,
) -> Status {
    // SAFETY: the caller passes a live stream, and keeps the group.
    guard(|| unsafe {
        required!(communicator).0.stream_barrier(number, Duration::from_nanos(timeout_ns), stream.into())
    })
}

/// Returns, and forgets, the first failure of a stream-ordered operation that has run. Until then each stream-ordered
/// call and `peal_context_destroy` return it, and those that are queued already move nothing. It is logged as an error.
#[unsafe(no_mangle)]
pub extern "C" fn peal_stream_take_failure(context: Option<&peal_context_t>) -> Status {
    guard(|| required!(context).0.stream_take_failure())
}
