//! Code that leads a compiler to copy the making of a team into both sides of a branch.

use peal_device::internals::sys::{self, Unit};
use peal_device::{Block, RemoteHandle, Status, Team, Warp};

use crate::{Level, Step};

/// Carries out [`Op::Diverge`](crate::Op::Diverge).
///
/// # Safety
/// The whole team calls, the handle keeps the contract of `peal_device`, and the step's local place has the words.
#[inline(never)]
pub unsafe fn fetch_add(step: &Step, remote: RemoteHandle, offset: u64, value: u64) -> Result<u64, Status> {
    // SAFETY: the caller's promise.
    unsafe {
        if step.mode == Level::Block as u32 {
            peal_device::fetch_add(made_in_branch(step, || Block::live()), remote, offset, value, step.channel)
        } else {
            peal_device::fetch_add(made_in_branch(step, || Warp::live()), remote, offset, value, step.channel)
        }
    }
}

/// The second test repeats the first, so jump threading joins them, with a copy of what lies between on each side.
#[inline(always)]
unsafe fn made_in_branch<T: Team>(step: &Step, make: impl FnOnce() -> T) -> T {
    let thread = u64::from(sys::block_position().0);
    let word = if thread < step.bytes { Some(step.local.base + thread * 8) } else { None };
    let team = make();
    if let Some(word) = word {
        // SAFETY: the caller's promise.
        unsafe { u64::store(word, thread + 1) };
    }
    team
}
