//! A launch that the host has cancelled in time copies nothing.

use std::cell::Cell;
use std::rc::Rc;

use loom_tests::{models, together};
use peal_device::internals::copy_list::{CopyCounters, LaunchWords};

const COPY_LIST: &str = "device-kernels/src/copy_list.rs";

#[derive(Default)]
struct Launch {
    words: LaunchWords,
    counters: CopyCounters,
    is_cancelled: Cell<bool>,
    /// How many blocks go on to copy.
    started: Cell<u32>,
}

fn cancel(launch: &Launch) {
    launch.is_cancelled.set(launch.words.cancel());
}

fn start(launch: &Launch) {
    let has_started = launch.counters.may_start(&launch.words);
    launch.started.set(launch.started.get() + u32::from(has_started));
}

fn a_cancelled_launch_never_starts() {
    let launch = Rc::<Launch>::default();
    together(&launch, &[cancel, start, start]);
    assert!(launch.started.get() != 1, "the blocks disagree");
    assert!(!launch.is_cancelled.get() || launch.started.get() == 0, "copied twice");
}

models! {
    a_cancelled_launch_never_starts(3, 2) {
        needs_the_hosts_fence: Omit(COPY_LIST, "cancel", "sys::fence_seq_cst") => "copied twice",
        needs_the_kernels_fence: Omit(COPY_LIST, "may_start", "sys::fence_seq_cst") => "copied twice",
    }
}
