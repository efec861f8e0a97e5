//! The operations that kernels call. The crate's documentation has their safety contract.

mod atomic;
mod barrier;
#[cfg(not(target_arch = "nvptx64"))]
mod feed;
mod flush;
mod list;
mod local;
mod packet;
mod send;
mod shared;
mod spread;
mod stream;
mod strided;
mod transfer;
mod view;
mod wait_from;

pub use atomic::{SignalOp, compare_swap, fetch_add, signal_add, signal_set};
pub use barrier::{barrier, numbered_barrier};
#[cfg(not(target_arch = "nvptx64"))]
pub use feed::{Direction, can_signal_at_once, try_post_piece};
pub use flush::{ALL_CHANNELS, flush, flush_group};
pub use list::{GetElement, ListElement, get_list, put_list};
pub use local::{Compare, peer_pointer, signal_read, signal_reset, wait_any, wait_signal};
pub use packet::OneThread;
pub use spread::Signal;
pub use stream::{StreamFinish, StreamPages, StreamPut, StreamWait};
pub use strided::{Strides, put_strided};
pub use transfer::{get, put, put_signal, put_value, put_value_signal};
pub use view::{LocalView, RemoteView};
pub use wait_from::{wait_signal_from_peer, wait_signal_from_window};

use crate::Status;
use crate::copy::VECTOR;
use crate::descriptor::require;

/// Flag: the operation may be held back until a later one on its channel is posted without this flag, or the channel
/// is flushed or fills up. It saves a doorbell.
pub const DEFER: u32 = 1;

/// Flag of a put, a put with signal or a get: both addresses and the length are multiples of 16, or else the call gives
/// `Misaligned`. As a constant, it leaves the code for other alignments out of the kernel.
pub const ALIGNED: u32 = 2;

/// Flag of a put or a put with signal: its bytes were written where `put_pointer` said. If that was the peer's own
/// memory, nothing is left to copy.
pub const IN_PLACE: u32 = 4;

/// Flag of a signal set: no peer adds to this word, or makes any other atomic on it. A set may then go through the
/// mapping even where atomics must go through a NIC. Other operations ignore it.
pub const ONLY_SETS: u32 = 8;

/// A timeout that never passes.
pub const FOREVER: u64 = u64::MAX;

#[inline(always)]
fn check_flags(flags: u32) -> Result<(), Status> {
    require(flags & !(DEFER | ONLY_SETS) == 0, Status::InvalidArgument)
}

/// Checks the flags of a copy, whose addresses and length are or-ed together in `alignment`.
#[inline(always)]
fn check_copy_flags(flags: u32, is_put: bool, alignment: u64) -> Result<(), Status> {
    let is_aligned = (flags & ALIGNED == 0) | alignment.is_multiple_of(VECTOR as u64);
    check_flags(flags & !(ALIGNED | if is_put { IN_PLACE } else { 0 })).and(require(is_aligned, Status::Misaligned))
}

/// Whether the operation rings the doorbell, as it does unless it is deferred.
#[inline(always)]
fn rings_db(flags: u32) -> bool {
    flags & DEFER == 0
}
