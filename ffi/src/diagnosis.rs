//! Failed waits and counters, which can be read while kernels run.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;

use peal::{ALL_CHANNELS, Compare, Counters, FailedWait, Status, WaitKind};

use crate::boundary::{copy_out, copy_text_out, guard};
use crate::connection::peal_connection_t;
use crate::context::peal_context_t;
use crate::peers::{PEAL_NAME_SIZE, c_name};

/// A wait that has failed, in a kernel or in a host thread.
#[repr(C)]
pub struct peal_failed_wait_t {
    /// What it was part of.
    pub operation: WaitKind,
    /// How it failed.
    pub status: Status,
    /// The index of its block in the grid, x first; or -1 for a host thread.
    pub block: i64,
    /// The id of the peer that it waited for, or 0 if it named none that is still connected.
    pub peer_id: u64,
    /// That peer's number in its group, or -1.
    pub rank: i32,
    /// The channel of a flush or a post, or else `PEAL_ALL_CHANNELS`.
    pub channel: u32,
    /// The first byte of the region that it polled, or null.
    pub region: *const c_void,
    /// Where the word is in that region.
    pub offset: u64,
    /// The value that it was given.
    pub wanted: u64,
    /// The last value that it read.
    pub seen: u64,
    /// How `seen` had to compare with `wanted`.
    pub compare: Compare,
    /// The peer's name, or an empty one.
    pub peer: [c_char; PEAL_NAME_SIZE],
    /// Later releases put fields here.
    pub reserved: [u64; 4],
}

/// What has gone over one channel to one peer, from kernels and from host threads together. A mapped operation makes no
/// request. So mapped operations, and the bytes of `mlx5`'s, count only in the host's lists.
#[repr(C)]
pub struct peal_counters_t {
    /// Work requests that have been posted. It is right if it is read once in every 2^32 of them.
    pub posted: u64,
    /// Those that have completed.
    pub completed: u64,
    /// Those that are deferred now, and have not been rung.
    pub deferred: u64,
    /// The bytes of the puts and gets that have been sent.
    pub bytes: u64,
    /// For how long posts, flushes and lists have waited for the peer, summed over their callers.
    pub stalled_ns: u64,
    /// Later releases put fields here.
    pub reserved: [u64; 4],
}

/// Copies out the last 16 waits of host threads that have failed, and then those of the GPU's, each oldest first. Their
/// size is variable, and counts elements. A wait with a timeout of 0 leaves no record.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_context_failed_waits(
    context: Option<&peal_context_t>,
    buffer: *mut peal_failed_wait_t,
    capacity: usize,
    size: Option<&mut MaybeUninit<usize>>,
) -> Status {
    let convert = |wait: FailedWait| {
        let ((peer_id, peer), (region, offset)) = (wait.peer.unwrap_or_default(), wait.word.unwrap_or_default());
        peal_failed_wait_t {
            operation: wait.operation,
            status: wait.status,
            block: wait.block.map_or(-1, i64::from),
            peer_id,
            rank: wait.rank.map_or(-1, u32::cast_signed),
            channel: wait.channel.unwrap_or(ALL_CHANNELS),
            region: region as *const c_void,
            offset,
            wanted: wait.wanted,
            seen: wait.seen,
            compare: wait.compare,
            peer: c_name(&peer),
            reserved: [0; 4],
        }
    };
    guard(|| {
        let waits = Vec::from_iter(required!(context).0.failed_waits()?.into_iter().map(convert));
        // SAFETY: `buffer` is null, or has room for `capacity` elements.
        unsafe { copy_out(&waits, buffer, capacity, size) }
    })
}

/// Copies out, as a string, why this rank may be stuck: a line for each failed wait, and one for each peer that has
/// failed, does not answer, or has deferred posts that were never rung. It asks every peer, and gives them half a second
/// to answer. Its size is variable, counts the final zero, and may differ from call to call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_context_diagnose(
    context: Option<&peal_context_t>,
    buffer: *mut c_char,
    capacity: usize,
    size: Option<&mut MaybeUninit<usize>>,
) -> Status {
    // SAFETY: `buffer` is null, or has `capacity` writable bytes.
    guard(|| unsafe { copy_text_out(&required!(context).0.diagnose()?, buffer, capacity, size) })
}

/// Gives the counters of one of the connection's channels.
#[unsafe(no_mangle)]
pub extern "C" fn peal_connection_counters(
    connection: Option<&peal_connection_t>,
    channel: u32,
    counters: Option<&mut MaybeUninit<peal_counters_t>>,
) -> Status {
    guard(|| {
        let Counters { posted, completed, deferred, bytes, stalled, .. } = required!(connection).0.counters(channel)?;
        let (stalled_ns, reserved) = (stalled.as_nanos() as u64, [0; 4]);
        required!(counters).write(peal_counters_t { posted, completed, deferred, bytes, stalled_ns, reserved });
        Ok(())
    })
}

/// Copies out the counters of all the context's connections, as a string of JSON. Its size is variable, counts the final
/// zero, and may differ from call to call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_context_counters_json(
    context: Option<&peal_context_t>,
    buffer: *mut c_char,
    capacity: usize,
    size: Option<&mut MaybeUninit<usize>>,
) -> Status {
    // SAFETY: `buffer` is null, or has `capacity` writable bytes.
    guard(|| unsafe { copy_text_out(&required!(context).0.counters_json()?, buffer, capacity, size) })
}
