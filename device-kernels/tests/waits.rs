//! Waits that must end although the host can tell them nothing, or much is left to do.

mod rig;

use std::ptr::{from_ref, null};

use peal_device::internals::descriptor::{Descriptor, DescriptorFlags, HandleEncoder, gen_flags, group_handle};
use peal_device::internals::group::{BarrierState, Member};
use peal_device::internals::inbox::{Atomic, AtomicOp, Inbox, InboxControl, InboxEntry, Writer};
use peal_device::internals::sys::{Order, Word64, now_ns};
use peal_device::internals::wait::{DeviceContext, spin, wait};
use peal_device::internals::wqe::Syndrome;
use peal_device::{Status, Thread, barrier};
use rig::{Rig, Shape, TIMEOUT_NS};

fn address<T>(value: &T) -> u64 {
    from_ref(value) as u64
}

#[test]
fn a_lone_waiter_applies_a_large_batch_in_slices_and_its_signals_last() {
    const WORDS: u64 = 2000;
    const COPIED: u64 = 100;
    const CAPACITY: u32 = 2048;
    let (control, entries) =
        (InboxControl::default(), Vec::from_iter((0..3 * CAPACITY).map(|_| InboxEntry::default())));
    let [source, target] = [1, 0].map(|on| Vec::from_iter((1..=WORDS).map(|word| Word64::new(word * on))));
    let signal = Word64::new(0);
    // SAFETY: three rings, which outlive both.
    let (inbox, mut writer) = unsafe {
        (Inbox::new(&control, entries.as_ptr(), CAPACITY), Writer::new(&control, entries.as_ptr(), CAPACITY))
    };
    for (word, (from, to)) in (1..).zip(source.iter().zip(&target)) {
        // SAFETY: every word outlives the inbox's use, and both vectors are aligned alike.
        unsafe {
            if word <= COPIED {
                writer.push_copy(address(to), address(from), 8)
            } else {
                assert_eq!(writer.push_values([(address(to), word, 8)]), 1)
            }
            writer.push_atomic(Atomic::new(AtomicOp::Add, address(&signal), false, 1, 0, 0));
        }
    }
    writer.publish();

    let context = DeviceContext { inbox: &inbox, ..rig::context(0) };
    let mut polls = 0;
    while writer.applied() == 0 {
        assert!(signal.load(Order::Relaxed) < WORDS && polls < 100, "the proxy was never told");
        assert_eq!(wait(Thread, &context, &null(), 0, || None), Status::TimedOut);
        let has_all_data = (1..).zip(&target).all(|(word, to)| to.load(Order::Relaxed) == word);
        assert!(has_all_data || signal.load(Order::Relaxed) == 0, "a signal overtook data");
        polls += 1;
    }
    assert!(polls > 10, "it took only {polls} slices");
    assert_eq!((writer.applied(), signal.load(Order::Relaxed)), (2 * WORDS, WORDS));
}

#[test]
fn a_waiter_spins_only_if_the_inbox_has_long_been_empty_and_was_just_polled() {
    const MS: u64 = 1_000_000;
    let (control, entries) = (InboxControl::default(), Vec::from_iter((0..3).map(|_| InboxEntry::default())));
    let signal = Word64::new(0);
    // SAFETY: three rings, which outlive both.
    let (inbox, mut writer) =
        unsafe { (Inbox::new(&control, entries.as_ptr(), 1), Writer::new(&control, entries.as_ptr(), 1)) };
    let context = DeviceContext { inbox: &inbox, ..rig::context(0) };
    let poll = || assert_eq!(wait(Thread, &context, &null(), 0, || None), Status::TimedOut);
    let left_after_spin = |mut timeout_ns| {
        assert!(!spin(&context, &mut timeout_ns, || false));
        timeout_ns
    };
    // This thread may be descheduled after a poll, so it is enough that one round in many passes.
    let ever_leaves = |timeout_ns, left_ns| {
        (0..1000).any(|_| {
            poll();
            left_after_spin(timeout_ns) == left_ns
        })
    };

    assert_eq!(left_after_spin(MS), MS, "nobody has polled yet");
    assert!(ever_leaves(MS, MS - 30_000) && ever_leaves(7, 1));
    assert!(!inbox.is_quiet(now_ns() + 2 * MS), "a poll holds for too long");

    // SAFETY: the word outlives the inbox's use.
    unsafe { writer.push_atomic(Atomic::new(AtomicOp::Add, address(&signal), true, 5, 0, 0).within_gpu()) };
    writer.publish();
    let before = now_ns();
    poll();
    assert_eq!(signal.load(Order::Relaxed), 5);
    assert!(left_after_spin(MS) == MS || now_ns() - before > 60 * MS, "it spun after an arrival");
}

#[test]
fn a_barrier_learns_of_a_lost_rank_from_the_cqe() {
    #[repr(C)]
    struct Group(BarrierState, Member);

    let (rig, ours, theirs) = (Rig::new(Shape::new(2, 0)), Word64::new(0), Word64::new(0));
    let encoder = HandleEncoder { on_gpu: false, channels: 1, context: 1 };
    let describe = |address, owner| Descriptor {
        address,
        length: 8,
        owner,
        key: 0,
        gen_flags: gen_flags(1, DescriptorFlags::MAPPED_ATOMICS),
        mapped: address,
        ..Descriptor::default()
    };
    let (context, queue) = (address(&rig.memory.context), address(&*rig.queue));
    let remote = describe(address(&theirs), queue);
    let group = Group(
        BarrierState { steps: std::array::from_fn(|_| Word64::new(0)), arrivals: &ours, rank: 0 },
        Member { peer: encoder.peer(address(&remote), 1), remote: encoder.remote(address(&remote), 1) },
    );
    let barrier_state = Descriptor { length: size_of::<Group>() as u64, ..describe(address(&group), context) };

    rig.memory.completion.fail(0, Syndrome::RETRIES_EXCEEDED);
    // SAFETY: the descriptors, and all that they point to, outlive the call.
    let outcome = unsafe { barrier(Thread, group_handle(encoder.local(address(&barrier_state), 1)), TIMEOUT_NS) };
    assert_eq!((outcome, theirs.load(Order::Relaxed)), (Err(Status::PeerLost), 1));
}
