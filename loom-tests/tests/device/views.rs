//! A signal through a view follows the data that was written in place.

use std::ptr::from_ref;
use std::rc::Rc;

use loom_tests::{models, together};
use peal_device::internals::sys::{Order, Word64};
use peal_device::{Compare, IN_PLACE, SignalOp, Thread};

use crate::handles::{ENCODER, mapped, region};
use crate::rig::{self, Rig, Shape, TIMEOUT_NS};

const VIEW: &str = "device-kernels/src/ops/view.rs";

#[derive(Default)]
struct Words {
    data: Word64,
    signal: Word64,
}

fn send(words: &Words) {
    let (rig, slot) = (Rig::new(Shape::new(2, 0)), 0_u64);
    let descriptors = [mapped(&words.data, &rig.queue), mapped(&words.signal, &rig.queue)];
    let source = region(from_ref(&slot) as u64, 8, &rig.memory.context);
    // SAFETY: the descriptors, and all that they point to, outlive the views.
    unsafe {
        let [dst, signal] = descriptors.each_ref().map(|import| ENCODER.remote(from_ref(import) as u64, 1).view());
        let src = ENCODER.local(from_ref(&source) as u64, 1).view();
        (*dst.put_pointer(0, src, 0, 8).unwrap().cast::<Word64>()).store(1, Order::Relaxed);
        dst.put_signal(Thread, 0, src, 0, 8, signal, 0, SignalOp::Add, 1, 0, IN_PLACE).unwrap();
    }
}

fn receive(words: &Words) {
    let context = rig::context(TIMEOUT_NS);
    let signal = region(from_ref(&words.signal) as u64, 8, &context);
    // SAFETY: the descriptor, and all that it points to, outlive the view.
    unsafe { ENCODER.local(from_ref(&signal) as u64, 1).view().wait_signal(Thread, 0, Compare::Ge, 1, TIMEOUT_NS) }
        .unwrap();
    assert_eq!(words.data.load(Order::Relaxed), 1, "old data");
}

fn the_waiter_sees_the_data() {
    together(&Rc::default(), &[send, receive]);
}

models! {
    the_waiter_sees_the_data(3, 2) {
        needs_the_fence: Omit(VIEW, "signal", "sys::fence") => "old data",
        needs_the_acquire: Relax(VIEW, "try_wait_signal", "SysAcquire") => "old data",
    }
}
