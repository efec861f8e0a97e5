//! Two teams of one rank call a barrier at once.

use std::cell::Cell;
use std::ptr::from_ref;
use std::rc::Rc;

use loom_tests::{models, together};
use peal_device::internals::descriptor::{Descriptor, DescriptorFlags, HandleEncoder, gen_flags, group_handle};
use peal_device::internals::group::BarrierState;
use peal_device::internals::sys::Order;
use peal_device::{LocalHandle, Status, Thread, barrier};

use crate::rig::{self, TIMEOUT_NS};

const BARRIER: &str = "device-kernels/src/ops/barrier.rs";

/// The group has no ranks, so a barrier only counts its steps.
fn each_caller_is_refused_or_passes_a_barrier_of_its_own() {
    fn call((barrier_state, passed): &(BarrierState, Cell<u64>)) {
        let context = rig::context(TIMEOUT_NS);
        let (address, owner) = (from_ref(barrier_state) as u64, from_ref(&context) as u64);
        let region =
            Descriptor { address, owner, gen_flags: gen_flags(1, DescriptorFlags::empty()), ..Descriptor::default() };
        let handle = HandleEncoder { on_gpu: false, channels: 1, context: 1 }.local(from_ref(&region) as u64, 1);
        // SAFETY: the descriptor, and all that it points to, outlive the call.
        match unsafe { barrier(Thread, group_handle(handle), TIMEOUT_NS) } {
            Ok(()) => passed.set(passed.get() + 1),
            Err(status) => assert_eq!(status, Status::Busy),
        }
    }
    let (steps, is_entered) = Default::default();
    let barrier_state = BarrierState { steps, is_entered, arrivals: LocalHandle::default(), rank: 0, size: 0 };
    let shared = Rc::new((barrier_state, Cell::new(0)));
    together(&shared, &[call, call]);
    assert_eq!(shared.0.steps.load(Order::Relaxed), 2 * shared.1.get(), "two callers shared a barrier");
}

models! {
    each_caller_is_refused_or_passes_a_barrier_of_its_own(4, 2) {
        needs_one_atomic_to_enter: Split(BARRIER, "barrier", "fetch_or") => "shared a barrier",
        needs_the_release_on_leaving: Relax(BARRIER, "barrier", "Order::Release") => "shared a barrier",
    }
}
