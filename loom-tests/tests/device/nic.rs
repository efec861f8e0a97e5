//! What only a NIC's queue does: the flush WQEs, and the fence for a source in host memory.

use std::ptr::{from_ref, null};
use std::rc::Rc;

use loom_tests::{RACE, models, together};
use peal_device::internals::descriptor::{Descriptor, DescriptorFlags, HandleEncoder, gen_flags};
use peal_device::internals::queue::{FlushWqe, NicState, Queue, RingFlags};
use peal_device::internals::sys::model::{Watched, system_fences};
use peal_device::internals::sys::{Order, Word64};
use peal_device::{ONLY_SETS, Status, Strides, Thread, put, put_strided, signal_add, signal_set};

use crate::PROGRESS;
use crate::handles::{ENCODER, mapped};
use crate::rig::{Consumer, DEFERRED, RING_DB, Rig, Shape, TIMEOUT_NS};

const FLUSH_WQE: &str = "device-kernels/src/queue/flush_wqe.rs";
const QUEUE: &str = "device-kernels/src/queue/mod.rs";
const FLUSH_TAG: u64 = 9;

fn rig(depth: u32) -> Rc<Rig> {
    on_nic(Rig::new(Shape::new(depth, 0)))
}

fn on_nic(mut rig: Rig) -> Rc<Rig> {
    static READ: FlushWqe =
        FlushWqe { remote_address: FLUSH_TAG, local_address: 0, remote_key: 0, local_key: 0, is_write: 0 };
    // SAFETY: the flush WQE is static, and the ring holds it.
    unsafe {
        rig.queue.set_nic(NicState {
            flush_wqes: &READ,
            flush_wqe_count: 1,
            flush_read_count: 1,
            flushes_after_fetch: 0,
            is_lost: null(),
        })
    };
    Rc::new(rig)
}

fn post_flush(rig: &Rig) {
    assert_eq!(rig.queue.post_flush(Thread, TIMEOUT_NS), Status::Ok, "stranded");
}

fn serve(rig: &Rig, wanted: &[u64]) {
    let mut consumer = Consumer::new(rig);
    consumer.serve(wanted.len(), drop);
    consumer.tags.sort_unstable();
    assert_eq!(consumer.tags, wanted, "lost or repeated");
}

fn a_flush_and_a_thread_take_different_slots() {
    let rig = rig(4);
    rig.post(0, 1, DEFERRED);
    together(&rig, &[post_flush, |rig| _ = rig.post(1, 1, RING_DB)]);
    serve(&rig, &[0, 1, FLUSH_TAG]);
}

/// The posting thread may yield to the flush with its slot ready, and the doorbell not rung.
fn a_flush_and_a_thread_both_get_room() {
    let rig = rig(2);
    rig.post(0, 2, DEFERRED);
    together(&rig, &[post_flush, |rig| _ = rig.post(2, 1, RING_DB), |rig| serve(rig, &[0, 1, 2, FLUSH_TAG])]);
}

fn only_a_source_in_host_memory_costs_a_system_fence() {
    let fences = |ring_flags, source_flags, is_strided| {
        let rig = Rig::new(Shape { flags: ring_flags, ..Shape::new(2, 0) });
        let region =
            |owner, flags| Descriptor { length: 64, owner, gen_flags: gen_flags(1, flags), ..Descriptor::default() };
        let import = region(from_ref(&*rig.queue) as u64, DescriptorFlags::empty());
        let local = region(from_ref(&rig.memory.context) as u64, source_flags);
        let encoder = HandleEncoder { on_gpu: false, channels: 1, context: 1 };
        let (to, from) = (encoder.remote(from_ref(&import) as u64, 1), encoder.local(from_ref(&local) as u64, 1));
        let (strides, before) = (Strides { dst_stride: 16, src_stride: 8, bytes: 8, count: 2 }, system_fences());
        // SAFETY: both descriptors, and all that they point to, outlive the call. No consumer follows the addresses.
        unsafe {
            if is_strided {
                put_strided(Thread, to, 0, from, 0, strides, None, 0, 0)
            } else {
                put(Thread, to, 0, from, 0, 8, 0, 0)
            }
        }
        .unwrap();
        system_fences() - before
    };
    assert_eq!(
        [false, true].map(|is_strided| fences(RingFlags::empty(), DescriptorFlags::CONSUMER_READS, is_strided)),
        [1, 2],
        "unfenced"
    );
    assert_eq!(
        [false, true].map(|is_strided| fences(RingFlags::empty(), DescriptorFlags::empty(), is_strided)),
        [0, 0]
    );
    assert_eq!(
        fences(RingFlags::IN_HOST_MEMORY, DescriptorFlags::CONSUMER_READS, false),
        fences(RingFlags::IN_HOST_MEMORY, DescriptorFlags::empty(), false)
    );
}

/// The channel's signal goes by messages and its data through a NIC, whose writes are in place only after a flush WQE.
fn a_signal_follows_the_data_on_its_channels_other_queue() {
    let (mut by_nic, mut by_messages) = (rig(4), Rc::new(Rig::new(Shape::new(2, 0))));
    let addresses = [&by_nic, &by_messages].map(|rig| from_ref(&*rig.queue) as u64);
    Rc::get_mut(&mut by_nic).unwrap().queue.set_twin(addresses[1]);
    Rc::get_mut(&mut by_messages).unwrap().queue.set_twin(addresses[0] | Queue::IS_FALLBACK);
    by_nic.post(0, 1, RING_DB);
    type Both = (Rc<Rig>, Rc<Rig>, Rc<Watched>);
    let signal = |(_, by_messages, _): &Both| {
        let (owner, gen_flags) =
            (from_ref(&*by_messages.queue) as u64, gen_flags(1, DescriptorFlags::STAGED | DescriptorFlags::TWO_PATHS));
        let import = Descriptor { length: 8, owner, gen_flags, ..Descriptor::default() };
        let to = HandleEncoder { on_gpu: false, channels: 1, context: 1 }.remote(from_ref(&import) as u64, 1);
        // SAFETY: the descriptor, and all that it points to, outlive the call.
        unsafe { signal_set(Thread, to, 0, 1, 0, 0) }.unwrap();
    };
    let nic = |(by_nic, _, data): &Both| {
        Consumer::new(by_nic).serve(2, |wqe| data.write(wqe.header.remote_address));
    };
    let proxy = |(_, by_messages, data): &Both| {
        Consumer::new(by_messages).serve(1, |_| assert_eq!(data.read(), (FLUSH_TAG, 2), "the signal came first"));
    };
    together(&Rc::new((by_nic, by_messages, Watched::new())), &[signal, nic, proxy]);
}

/// The data leaves by the second NIC, and the add that announces it by the first.
fn an_add_that_changes_rail_follows_its_data() {
    let first = rig(4);
    let second = on_nic(Rig::with_first_rail(Shape::new(4, 0), &*first.queue));
    second.post(0, 1, RING_DB);
    type Rails = (Rc<Rig>, Rc<Rig>, Rc<Watched>);
    let add = |(_, second, _): &Rails| {
        let (owner, gen_flags) = (from_ref(&*second.queue) as u64, gen_flags(1, DescriptorFlags::RAILS));
        let import = Descriptor { length: 8, owner, gen_flags, ..Descriptor::default() };
        // SAFETY: the descriptor, and all that it points to, outlive the call.
        unsafe { signal_add(Thread, ENCODER.remote(from_ref(&import) as u64, 1), 0, 1, 0, 0) }.unwrap();
    };
    let first_nic = |(first, _, data): &Rails| {
        Consumer::new(first).serve(2, |_| assert_eq!(data.read(), (FLUSH_TAG, 2), "the add came first"));
    };
    let second_nic = |(_, second, data): &Rails| {
        Consumer::new(second).serve(2, |wqe| data.write(wqe.header.remote_address));
    };
    together(&Rc::new((first, second, Watched::new())), &[add, first_nic, second_nic]);
}

/// Another thread finds the flush complete, and this one then stores through the mapping.
fn a_set_takes_the_mapping_only_after_the_queued_data() {
    let by_nic = rig(4);
    by_nic.post(0, 1, RING_DB);
    post_flush(&by_nic);
    type Shared = (Rc<Rig>, Word64, Rc<Watched>);
    let set = |(by_nic, word, data): &Shared| {
        let import = Descriptor { gen_flags: gen_flags(1, DescriptorFlags::empty()), ..mapped(word, &by_nic.queue) };
        // SAFETY: the descriptor, and all that it points to, outlive the call.
        unsafe { signal_set(Thread, ENCODER.remote(from_ref(&import) as u64, 1), 0, 1, 0, ONLY_SETS) }.unwrap();
        assert!(word.load(Order::Relaxed) == 0 || data.read() == (FLUSH_TAG, 2), "the set came first");
    };
    let nic = |(by_nic, _, data): &Shared| Consumer::new(by_nic).serve(2, |wqe| data.write(wqe.header.remote_address));
    let poll = |(by_nic, ..): &Shared| _ = by_nic.queue.outcome(2);
    together(&Rc::new((by_nic, Word64::new(0), Watched::new())), &[nic, poll, set]);
}

models! {
    an_add_that_changes_rail_follows_its_data(2, 2) {
        needs_the_completions_release: Relax("device-kernels/src/wqe/completion.rs", "write", "SysRelease") => RACE,
    }
    a_set_takes_the_mapping_only_after_the_queued_data(2, 2) {
        needs_the_completions_release: Relax("device-kernels/src/wqe/completion.rs", "write", "SysRelease") => RACE,
    }
    a_signal_follows_the_data_on_its_channels_other_queue(2, 2) {
        needs_the_completions_release: Relax("device-kernels/src/wqe/completion.rs", "write", "SysRelease") => RACE,
    }
    a_flush_and_a_thread_take_different_slots(3, 2) {
        needs_one_atomic_to_take_them: Split(FLUSH_WQE, "try_post_flush", "compare_swap") => "stranded|Causality violation|unwritten",
    }
    a_flush_and_a_thread_both_get_room(2, 2) {
        needs_the_acquire_of_progress: Relax(PROGRESS, "progress", "Order::Acquire") => RACE,
    }
    only_a_source_in_host_memory_costs_a_system_fence(1, 1) {
        needs_that_fence: Omit(QUEUE, "fence_sys_before_post", "sys::fence") => "unfenced",
    }
}
