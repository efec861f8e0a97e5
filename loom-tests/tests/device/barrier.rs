//! Barriers: two teams of one rank call at once, and two ranks pass one through their mappings.

use std::cell::Cell;
use std::ptr::from_ref;
use std::rc::Rc;

use loom_tests::{models, together};
use peal_device::internals::descriptor::group_handle;
use peal_device::internals::group::{BarrierState, MEMBERS_OFFSET, Member};
use peal_device::internals::sys::{Order, Word64};
use peal_device::{Status, Thread, barrier};

use crate::handles::{ENCODER, mapped, region};
use crate::rig::{self, Rig, Shape, TIMEOUT_NS};

const BARRIER: &str = "device-kernels/src/ops/barrier.rs";

/// The group has no ranks, so a barrier only counts its steps.
fn each_caller_is_refused_or_passes_a_barrier_of_its_own() {
    fn call((state, passed): &(BarrierState, Cell<u64>)) {
        let context = rig::context(TIMEOUT_NS);
        let table = region(from_ref(state) as u64, MEMBERS_OFFSET, &context);
        // SAFETY: the descriptor, and all that it points to, outlive the call.
        match unsafe { barrier(Thread, group_handle(ENCODER.local(from_ref(&table) as u64, 1)), TIMEOUT_NS) } {
            Ok(()) => passed.set(passed.get() + 1),
            Err(status) => assert_eq!(status, Status::Busy),
        }
    }
    let state = BarrierState { steps: Default::default(), arrivals: std::ptr::null(), rank: 0 };
    let shared = Rc::new((state, Cell::new(0)));
    together(&shared, &[call, call]);
    assert_eq!(shared.0.steps[0].load(Order::Relaxed), 4 * shared.1.get(), "two callers shared a barrier");
}

#[derive(Default)]
struct Ranks {
    arrivals: [[Word64; 2]; 2],
    data: [Word64; 2],
}

fn a_rank_sees_what_the_other_stored_before_the_barrier() {
    fn call<const RANK: usize>(ranks: &Ranks) {
        #[repr(C)]
        struct Table(BarrierState, [Member; 2]);
        let rig = Rig::new(Shape::new(2, 0));
        let imports = ranks.arrivals.each_ref().map(|words| mapped(words, &rig.queue));
        let members = imports.each_ref().map(|import| {
            let address = from_ref(import) as u64;
            Member { peer: ENCODER.peer(address, 1), remote: ENCODER.remote(address, 1) }
        });
        let state =
            BarrierState { steps: Default::default(), arrivals: ranks.arrivals[RANK].as_ptr(), rank: RANK as u64 };
        let table = Table(state, members);
        let table = region(from_ref(&table) as u64, size_of::<Table>() as u64, &rig.memory.context);
        ranks.data[RANK].store(1, Order::Relaxed);
        // SAFETY: the descriptors, and all that they point to, outlive the call.
        unsafe { barrier(Thread, group_handle(ENCODER.local(from_ref(&table) as u64, 1)), TIMEOUT_NS) }.unwrap();
        assert_eq!(ranks.data[1 - RANK].load(Order::Relaxed), 1, "old data");
    }
    together(&Rc::default(), &[call::<0>, call::<1>]);
}

models! {
    each_caller_is_refused_or_passes_a_barrier_of_its_own(4, 2) {
        needs_one_atomic_to_enter: Split(BARRIER, "numbered_barrier", "fetch_or") => "shared a barrier",
    }
    a_rank_sees_what_the_other_stored_before_the_barrier(2, 2) {
        needs_the_fence: Omit(BARRIER, "announce", "sys::fence") => "old data",
        needs_the_acquire: Relax(BARRIER, "has_arrived", "SysAcquire") => "old data",
    }
}
