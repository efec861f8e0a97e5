//! A signal through a view follows the data that was written in place, and a packet arrives whole.

use std::ptr::from_ref;
use std::rc::Rc;

use loom_tests::{models, together};
use peal_device::internals::descriptor::{Descriptor, DescriptorFlags, gen_flags};
use peal_device::internals::sys::{Order, Word64};
use peal_device::{Compare, IN_PLACE, SignalOp, Thread};

use crate::handles::{ENCODER, mapped, region};
use crate::rig::{self, Rig, Shape, TIMEOUT_NS};

const SIGNAL: &str = "device-kernels/src/ops/view/signal.rs";
const WAIT: &str = "device-kernels/src/ops/view/wait.rs";

#[derive(Default)]
struct Words {
    data: Word64,
    signal: Word64,
}

fn send<const SAME_GPU: bool>(words: &Words) {
    let (rig, slot) = (Rig::new(Shape::new(2, 0)), 0_u64);
    let mut flags = DescriptorFlags::MAPPED_ATOMICS;
    flags.set(DescriptorFlags::SAME_GPU, SAME_GPU);
    let import = |word| Descriptor { gen_flags: gen_flags(1, flags), ..mapped(word, &rig.queue) };
    let descriptors = [import(&words.data), import(&words.signal)];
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
    together(&Rc::default(), &[send::<false>, receive]);
}

fn a_waiter_on_the_same_gpu_sees_the_data() {
    together(&Rc::default(), &[send::<true>, receive]);
}

#[derive(Default)]
#[repr(align(16))]
struct Packet([Word64; 2]);

const VALUES: [u64; 2] = [0x1111_1111_2222_2222, 0x3333_3333_4444_4444];

/// Sends the packet whose flag is `NTH + 1`.
fn send_packet<const NTH: usize>(packet: &Packet) {
    let rig = Rig::new(Shape::new(2, 0));
    let import = Descriptor { length: 16, ..mapped(&packet.0[0], &rig.queue) };
    // SAFETY: the descriptor, and all that it points to, outlive the view.
    unsafe {
        ENCODER.remote(from_ref(&import) as u64, 1).view().put_packet(Thread, 0, VALUES[NTH], NTH as u32 + 1, 0, 0)
    }
    .unwrap();
}

fn receive_second_packet(packet: &Packet) {
    let context = rig::context(TIMEOUT_NS);
    let slot = region(from_ref(packet) as u64, 16, &context);
    // SAFETY: the descriptor, and all that it points to, outlive the view.
    let value = unsafe { ENCODER.local(from_ref(&slot) as u64, 1).view().wait_packet(Thread, 0, 2, TIMEOUT_NS) };
    assert_eq!(value, Ok(VALUES[1]), "a torn packet");
}

/// The waiter may read either word of the second packet beside the other of the first.
fn a_packet_is_never_torn() {
    let packet = Rc::default();
    send_packet::<0>(&packet);
    together(&packet, &[send_packet::<1>, receive_second_packet]);
}

models! {
    a_packet_is_never_torn(3, 2) {}
    the_waiter_sees_the_data(3, 2) {
        needs_the_fence: Omit(SIGNAL, "apply", "sys::fence(true)") => "old data",
        needs_the_acquire: Omit(WAIT, "try_wait_signal", "sys::acquire_polled") => "old data",
    }
    a_waiter_on_the_same_gpu_sees_the_data(3, 2) {
        needs_the_fence: Omit(SIGNAL, "apply", "sys::fence(false)") => "old data",
    }
}
