//! The GPU's entry points, one for each level.

use core::arch::asm;

use peal_device::internals::sys;
use peal_device::{Block, Thread, Warp};

use crate::{Job, Kernel, Level};

#[inline(always)]
fn block_number() -> u32 {
    let number;
    // SAFETY: reads a special register.
    unsafe { asm!("mov.u32 {}, %ctaid.x;", out(reg32) number, options(pure, nomem)) };
    number
}

macro_rules! entry {
    ($($name:ident: |$job:pat_param| $team:expr;)*) => {$(
        /// # Safety
        /// As for [`Kernel::run`], and the launch has the job's shape.
        #[unsafe(no_mangle)]
        pub unsafe extern "ptx-kernel" fn $name(job: *const Job) {
            // SAFETY: the caller's promise.
            let job = unsafe { &*job };
            let Some(number) = job.shape.team_of(block_number(), sys::block_position().0) else { return };
            let $job = job;
            // SAFETY: the caller's promise.
            unsafe { Kernel::run(job, $team, number) }
        }
    )*};
}

entry! {
    run_threads: |_| Thread;
    run_warps: |_| Warp::live();
    run_blocks: |job| if job.shape.level == Level::Warpgroup { Block::warpgroup() } else { Block::live() };
}
