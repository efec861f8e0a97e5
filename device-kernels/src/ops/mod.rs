//! The operations that kernels call. The crate's documentation has their safety contract.

mod atomic;
mod barrier;
mod flush;
mod list;
mod local;
mod send;
mod spread;
mod strided;
mod transfer;

pub use atomic::{SignalOp, compare_swap, fetch_add, signal_add, signal_set};
pub use barrier::barrier;
pub use flush::{ALL_CHANNELS, flush};
pub use list::{ListElement, put_list, put_queued};
pub use local::{Compare, peer_pointer, signal_read, signal_reset, wait_signal};
pub use spread::Signal;
pub use strided::{Strides, put_strided};
pub use transfer::{get, put, put_signal, put_value};

use crate::Status;
use crate::descriptor::require;

/// Flag: the operation may be held back until a later one on its channel is posted without this flag, or the channel
/// is flushed or fills up. It saves a doorbell.
pub const DEFER: u32 = 1;

/// A timeout that never passes.
pub const FOREVER: u64 = u64::MAX;

#[inline(always)]
fn check_flags(flags: u32) -> Result<(), Status> {
    require(flags & !DEFER == 0, Status::InvalidArgument)
}

/// Whether the operation rings the doorbell, as it does unless it is deferred.
#[inline(always)]
fn rings_db(flags: u32) -> bool {
    flags & DEFER == 0
}
