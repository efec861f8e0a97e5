//! The proxy's side of an inbox.

use super::{ATOMICS, Atomic, COPIES, Counts, Entry, Exchange, VALUES};
use crate::sys::{Order, prefetch};

/// How many entries ahead of the one being written are fetched.
const LOOKAHEAD: usize = 32;

/// One of the three rings.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub enum Lane {
    Values = VALUES as isize,
    Copies = COPIES as isize,
    Atomics = ATOMICS as isize,
}

/// A count of entries of all kinds, which never wraps. Entries are applied in batches, each a prefix of all that were
/// written, so one number says how far the GPU has come.
pub type Mark = u64;

/// Fills an inbox.
pub struct Writer {
    exchange: *const Exchange,
    entries: *const Entry,
    capacity: u32,
    written: [u64; 3],
    applied: [u64; 3],
    published: Mark,
}

// SAFETY: the pointers lead to memory that is made to be shared.
unsafe impl Send for Writer {}

impl Writer {
    /// # Safety
    /// As for `Inbox::new`, and there is no other writer.
    pub unsafe fn new(exchange: *const Exchange, entries: *const Entry, capacity: u32) -> Self {
        Self { exchange, entries, capacity, written: [0; 3], applied: [0; 3], published: 0 }
    }

    /// The words that the GPU shares.
    pub fn exchange(&self) -> &Exchange {
        // SAFETY: valid by the contract of `new`.
        unsafe { &*self.exchange }
    }

    /// How many more entries the ring takes, as of the last [`Writer::applied`].
    #[inline]
    pub fn room(&self, lane: Lane) -> u32 {
        self.capacity - (self.written[lane as usize] - self.applied[lane as usize]) as u32
    }

    #[inline]
    fn push(&mut self, lane: Lane, words: [u64; 4]) {
        assert!(self.room(lane) > 0, "the inbox is full");
        let written = &mut self.written[lane as usize];
        let index = lane as usize * self.capacity as usize + (*written as u32 & (self.capacity - 1)) as usize;
        // SAFETY: the index is inside its ring, and the GPU is done with what the entry held.
        unsafe { (*self.entries.add(index)).write(words) };
        *written += 1;
        // The GPU's reads have taken these lines out of this core's cache.
        prefetch(self.entries.wrapping_add(index + LOOKAHEAD) as u64);
    }

    /// Asks for the low `bytes` of `value` to be written.
    ///
    /// # Safety
    /// The range stays valid for the GPU until the entry is applied.
    #[inline]
    pub unsafe fn push_value(&mut self, to: u64, value: u64, bytes: u32) {
        self.push(Lane::Values, [to, value, u64::from(bytes), 0]);
    }

    /// Asks for a copy.
    ///
    /// # Safety
    /// Both ranges stay valid for the GPU until the entry is applied, and their addresses are equal modulo 16.
    #[inline]
    pub unsafe fn push_copy(&mut self, to: u64, from: u64, bytes: u32) {
        self.push(Lane::Copies, [to, from, u64::from(bytes), 0]);
    }

    /// Asks for an atomic, after all that was pushed before.
    ///
    /// # Safety
    /// Its addresses stay valid for the GPU until the entry is applied.
    #[inline]
    pub unsafe fn push_atomic(&mut self, atomic: Atomic) {
        self.push(Lane::Atomics, atomic.words());
    }

    /// The mark that [`Writer::applied`] reaches once everything pushed so far is in place.
    #[inline]
    pub fn written(&self) -> Mark {
        self.written.iter().sum()
    }

    /// Shows the GPU what has been pushed.
    #[inline]
    pub fn publish(&mut self) {
        if self.published != self.written() {
            self.published = self.written();
            let counts = self.written.iter().zip(0..).map(|(&count, ring)| (count & 0xffff) << (16 * ring)).sum();
            // Pairs with the acquire in `Inbox::pending`.
            self.exchange().filled.store(counts, Order::SysRelease);
        }
    }

    /// Reads how far the GPU has come.
    #[inline]
    pub fn applied(&mut self) -> Mark {
        // Pairs with the last fence in `Inbox::apply`.
        let counts = Counts(self.exchange().applied.load(Order::SysAcquire));
        for (applied, ring) in self.applied.iter_mut().zip(0..) {
            *applied += u64::from(counts.of(ring).wrapping_sub(*applied as u16));
        }
        self.applied.iter().sum()
    }
}
