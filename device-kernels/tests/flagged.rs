//! The flagged copy of a small batch in the inbox.

use std::ptr::from_ref;

use peal_device::Thread;
use peal_device::internals::inbox::{Arrival, Atomic, AtomicOp, Inbox, InboxControl, InboxEntry, Writer};
use peal_device::internals::sys::{Order, Word64};

const CAPACITY: u32 = 4;

struct Receiver<'a> {
    inbox: Inbox,
    writer: Writer,
    words: &'a [Word64; 2],
}

fn with_receiver(test: impl FnOnce(&mut Receiver)) {
    let (control, entries) = (InboxControl::default(), [(); 3 * CAPACITY as usize].map(|()| InboxEntry::default()));
    // SAFETY: three rings, which outlive both.
    let (inbox, writer) = unsafe {
        (Inbox::new(&control, entries.as_ptr(), CAPACITY), Writer::new(&control, entries.as_ptr(), CAPACITY))
    };
    assert!(inbox.try_lock(0));
    test(&mut Receiver { inbox, writer, words: &Default::default() });
}

impl Receiver<'_> {
    /// Publishes values for the first word, and then signals for the second.
    fn send(&mut self, values: &[(u64, u32)], signals: &[(AtomicOp, u64)]) {
        let [data, signal] = self.words.each_ref().map(|word| from_ref(word) as u64);
        // SAFETY: both words outlive the inbox's use.
        unsafe {
            self.writer.push_values(values.iter().map(|&(value, bytes)| (data, value, bytes)));
            signals.iter().for_each(|&(op, value)| self.writer.push_atomic(Atomic::new(op, signal, true, value, 0, 0)));
        }
        self.writer.publish();
    }

    /// Applies one batch. Returns whether that was from a flagged copy, and what the words then hold.
    fn receive(&mut self) -> (bool, [u64; 2]) {
        // SAFETY: this thread holds the lock.
        let arrival = unsafe { self.inbox.poll(1) };
        if let Arrival::Slice(end) = arrival {
            // SAFETY: as above.
            unsafe { self.inbox.apply(Thread, end) };
        }
        assert_eq!(self.writer.applied(), self.writer.written());
        (matches!(arrival, Arrival::Applied), self.words.each_ref().map(|word| word.load(Order::Relaxed)))
    }
}

#[test]
fn every_bit_of_the_value_and_the_operand_arrives_under_either_flag() {
    with_receiver(|receiver| {
        for bit in (0..64).flat_map(|bit| [1 << bit; 2]) {
            receiver.send(&[(bit, 8)], &[(AtomicOp::Set, !bit)]);
            assert_eq!(receiver.receive(), (true, [bit, !bit]));
        }
        receiver.send(&[(u64::MAX, 3)], &[(AtomicOp::Add, 2)]);
        assert_eq!(receiver.receive(), (true, [0x8000_0000_00ff_ffff, 0x8000_0000_0000_0001]));
        receiver.send(&[], &[(AtomicOp::Set, 5)]);
        assert_eq!(receiver.receive(), (true, [0x8000_0000_00ff_ffff, 5]));
        assert!(!receiver.receive().0, "it was applied twice");
    });
}

#[test]
fn a_larger_batch_and_one_behind_another_go_through_the_rings() {
    with_receiver(|receiver| {
        receiver.send(&[(1, 8)], &[(AtomicOp::Add, 1); 2]);
        assert_eq!(receiver.receive(), (false, [1, 2]));
        receiver.send(&[(2, 8)], &[(AtomicOp::Add, 1)]);
        receiver.send(&[], &[(AtomicOp::Add, 1)]);
        assert_eq!(receiver.receive(), (false, [2, 4]));
    });
}

#[test]
fn an_old_copy_is_not_applied_again_when_the_counts_wrap() {
    with_receiver(|receiver| {
        receiver.send(&[], &[(AtomicOp::Add, 1 << 32)]);
        assert_eq!(receiver.receive(), (true, [0, 1 << 32]));
        // With the batch of three, the batches of two start at even counts, and so one at 65,536.
        for count in [3].into_iter().chain([2; 1 << 15]) {
            receiver.send(&[], &[(AtomicOp::Add, 1); 3][..count]);
            assert!(!receiver.receive().0);
        }
        assert_eq!(receiver.receive().1, [0, (1 << 32) + 3 + (1 << 16)]);
    });
}
