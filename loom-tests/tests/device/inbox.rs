//! The inbox: a proxy fills it, and whichever waiter has the lock applies it.

use std::cell::RefCell;
use std::ptr::{from_ref, null};
use std::rc::Rc;

use loom_tests::{RACE, models, together};
use peal_device::internals::inbox::{Atomic, AtomicOp, Inbox, InboxControl, InboxEntry, InboxRing, Writer};
use peal_device::internals::sys::model::Watched;
use peal_device::internals::sys::{self, Order, Word64};
use peal_device::internals::wait::{DeviceContext, apply_unserved, wait};
use peal_device::{Status, Thread};

use crate::rig::{self, TIMEOUT_NS};

const ENTRY: &str = "device-kernels/src/inbox/entry.rs";
const INBOX: &str = "device-kernels/src/inbox/mod.rs";
const WRITER: &str = "device-kernels/src/inbox/writer.rs";

struct Receiver {
    context: DeviceContext,
    writer: RefCell<Writer>,
    data: [Rc<Watched>; 2],
    signal: Word64,
    /// Whether the proxy leaves flagged copies. An add with something to compare gets none.
    is_flagged: bool,
    _memory: (Rc<Inbox>, Rc<InboxControl>, Vec<InboxEntry>),
}

impl Receiver {
    /// Each ring has one entry, so the second message reuses the first's.
    fn new() -> Rc<Self> {
        Self::with(1, false)
    }

    fn with(capacity: u32, is_flagged: bool) -> Rc<Self> {
        let control = Rc::<InboxControl>::default();
        let entries: Vec<InboxEntry> = (0..3 * capacity).map(|_| InboxEntry::default()).collect();
        let (shared, rings) = (Rc::as_ptr(&control), entries.as_ptr());
        // SAFETY: three rings, which live as long as both.
        let (inbox, writer) =
            unsafe { (Rc::new(Inbox::new(shared, rings, capacity)), Writer::new(shared, rings, capacity)) };
        Rc::new(Self {
            context: DeviceContext { inbox: Rc::as_ptr(&inbox), ..rig::context(TIMEOUT_NS) },
            writer: RefCell::new(writer),
            data: [Watched::new(), Watched::new()],
            signal: Word64::new(0),
            is_flagged,
            _memory: (inbox, control, entries),
        })
    }

    /// The proxy's part of a put with signal.
    fn arrive<const NTH: usize>(&self) {
        let writer = &mut *self.writer.borrow_mut();
        while writer.room(InboxRing::Values) == 0 && writer.applied() < writer.written() {
            assert!(sys::now_ns() < TIMEOUT_NS, "never applied");
            sys::pause(0);
        }
        assert_eq!(self.signal.load(Order::SysRelaxed), NTH as u64, "acknowledged before it was in place");
        self.push(writer, &self.data[NTH]);
        writer.publish();
    }

    fn push(&self, writer: &mut Writer, word: &Watched) {
        // SAFETY: both words outlive the inbox's use.
        unsafe {
            assert_eq!(writer.push_values([(word.address(), 7, 8)]), 1);
            writer.push_atomic(Atomic::new(
                AtomicOp::Add,
                from_ref(&self.signal) as u64,
                false,
                1,
                (!self.is_flagged).into(),
                0,
            ));
        }
    }

    fn receive_as(&self, context: &DeviceContext, peer_inbox: *const Inbox, count: usize) {
        let poll = || (self.signal.load(Order::SysAcquire) >= count as u64).then_some(Status::Ok);
        assert_eq!(wait(Thread, context, &peer_inbox, TIMEOUT_NS, poll), Status::Ok);
        self.data[..count].iter().for_each(|word| assert_eq!(word.read(), (7, 1), "not applied once"));
    }

    fn receive<const COUNT: usize>(&self) {
        self.receive_as(&self.context, null(), COUNT);
    }

    fn assert_drained(&self, count: u64) {
        let writer = &mut *self.writer.borrow_mut();
        assert_eq!((self.signal.load(Order::Relaxed), writer.applied()), (count, 2 * count), "not applied once");
        assert_eq!(writer.control().lock_mirror.load(Order::Relaxed) % 2, 0, "the proxy sees a waiter that has left");
    }
}

fn two_waiters_apply_an_arrival_once_and_data_before_signal() {
    let receiver = Receiver::new();
    together(&receiver, &[Receiver::arrive::<0>, Receiver::receive::<1>, Receiver::receive::<1>]);
    receiver.assert_drained(1);
}

fn the_lock_and_the_entries_pass_on_to_a_second_arrival() {
    let receiver = Receiver::new();
    receiver.arrive::<0>();
    together(&receiver, &[Receiver::receive::<1>, Receiver::arrive::<1>, Receiver::receive::<2>]);
    receiver.assert_drained(2);
}

/// The waiter may read any mix of the words of the two copies.
fn a_torn_flagged_entry_is_not_applied() {
    let receiver = Receiver::with(1, true);
    receiver.arrive::<0>();
    receiver.receive::<1>();
    together(&receiver, &[Receiver::arrive::<1>, Receiver::receive::<2>]);
    receiver.assert_drained(2);
}

/// Under loom a slice has one entry of each ring, so this batch takes three slices. Two of the rank's own threads and
/// one of a peer share them.
fn several_threads_apply_one_batch_in_slices() {
    let receiver = Receiver::with(2, false);
    {
        let writer = &mut *receiver.writer.borrow_mut();
        receiver.data.iter().for_each(|word| receiver.push(writer, word));
        writer.publish();
    }
    let peer = |receiver: &Receiver| receiver.receive_as(&rig::context(TIMEOUT_NS), receiver.context.inbox, 2);
    together(&receiver, &[Receiver::receive::<1>, Receiver::receive::<2>, peer]);
    receiver.assert_drained(2);
}

/// The owner polls once, at any time; a sender on the same GPU waits until the arrival is applied.
fn a_sender_applies_an_inbox_that_nobody_serves() {
    let receiver = Receiver::new();
    let peer = |receiver: &Receiver| receiver.receive_as(&rig::context(TIMEOUT_NS), receiver.context.inbox, 1);
    let poll_once =
        |receiver: &Receiver| assert_eq!(wait(Thread, &receiver.context, &null(), 0, || None), Status::TimedOut);
    together(&receiver, &[peer, poll_once, Receiver::arrive::<0>]);
    receiver.assert_drained(1);
}

/// One thread only reads its signal in a loop, and a waiting thread polls once, at any time.
fn a_loop_of_reads_applies_what_nobody_else_does() {
    let receiver = Receiver::new();
    let read = |receiver: &Receiver| {
        while receiver.signal.load(Order::SysAcquire) == 0 {
            assert!(sys::now_ns() < TIMEOUT_NS, "never applied");
            apply_unserved(&receiver.context);
            sys::pause(0);
        }
        assert_eq!(receiver.data[0].read(), (7, 1), "not applied once");
    };
    let poll_once =
        |receiver: &Receiver| assert_eq!(wait(Thread, &receiver.context, &null(), 0, || None), Status::TimedOut);
    together(&receiver, &[read, poll_once, Receiver::arrive::<0>]);
    receiver.assert_drained(1);
}

models! {
    a_torn_flagged_entry_is_not_applied(2, 2) {}
    a_loop_of_reads_applies_what_nobody_else_does(2, 4) {
        needs_the_acquire_of_what_is_filled: Relax(INBOX, "slice_after", "SysAcquire") => RACE,
    }
    two_waiters_apply_an_arrival_once_and_data_before_signal(4, 4) {
        needs_the_fence_before_the_signal: Omit(ENTRY, "apply", "sys::fence") => RACE,
        needs_the_writers_release: Relax(WRITER, "publish", "SysRelease") => RACE,
        needs_the_locks_acquire: Relax(INBOX, "try_lock", "Order::Acquire") => RACE,
        needs_one_atomic_to_lock: Split(INBOX, "try_lock", "compare_swap") => "Causality violation|not applied once|a waiter that has left",
    }
    the_lock_and_the_entries_pass_on_to_a_second_arrival(3, 4) {
        needs_the_fence_after_a_batch: Omit(INBOX, "acknowledge", "sys::fence(true)") => "before it was in place",
        needs_the_writers_acquire: Relax(WRITER, "applied", "SysAcquire") => "Causality violation|before it was in place",
    }
    several_threads_apply_one_batch_in_slices(2, 2) {
        needs_the_locks_release: Relax(INBOX, "unlock", "Order::Release") => "Causality violation|not applied once|a waiter that has left",
    }
    a_sender_applies_an_inbox_that_nobody_serves(3, 4) {
        needs_the_acquire_of_what_is_filled: Relax(INBOX, "slice_after", "SysAcquire") => RACE,
    }
}
