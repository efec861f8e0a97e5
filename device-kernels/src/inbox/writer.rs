//! The proxy's side of an inbox.

use super::{ATOMICS, Atomic, COPIES, Counts, InboxControl, InboxEntry, VALUES};
use crate::sys::{Order, prefetch_for_write};

/// How many entries ahead of the one being written the CPU prefetches.
const LOOKAHEAD: u32 = 64;

/// One of the three rings.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub enum InboxRing {
    Values = VALUES as isize,
    Copies = COPIES as isize,
    Atomics = ATOMICS as isize,
}

/// A count of entries of all kinds, which never wraps. Entries are applied in batches, each a prefix of all that were
/// written, so one number says how far the GPU has come.
pub type Mark = u64;

/// Fills an inbox.
pub struct Writer {
    control: *const InboxControl,
    entries: *const InboxEntry,
    capacity: u32,
    written: [u64; 3],
    applied: [u64; 3],
    published: Mark,
    /// The flag of the last flagged copy, and whether that copy is still valid.
    flag: bool,
    has_flagged: bool,
}

fn counts(positions: [u64; 3]) -> Counts {
    Counts(positions.iter().zip(0..).map(|(&count, ring)| (count & 0xffff) << (16 * ring)).sum())
}

// SAFETY: the pointers lead to memory that is made to be shared.
unsafe impl Send for Writer {}

impl Writer {
    /// # Safety
    /// As for `Inbox::new`, and there is no other writer.
    pub unsafe fn new(control: *const InboxControl, entries: *const InboxEntry, capacity: u32) -> Self {
        Self {
            control,
            entries,
            capacity,
            written: [0; 3],
            applied: [0; 3],
            published: 0,
            flag: false,
            has_flagged: false,
        }
    }

    /// The words that the GPU shares.
    pub fn control(&self) -> &InboxControl {
        // SAFETY: valid by the contract of `new`.
        unsafe { &*self.control }
    }

    /// How many more entries the ring takes, as of the last [`Writer::applied`].
    #[inline]
    pub fn room(&self, ring: InboxRing) -> u32 {
        self.capacity - (self.written[ring as usize] - self.applied[ring as usize]) as u32
    }

    /// Writes as many entries as there is room for, and returns that count.
    #[inline]
    fn push_all(&mut self, ring: InboxRing, entries: impl IntoIterator<Item = [u64; 4]>) -> u32 {
        let (base, mask) = (self.entries.wrapping_add(ring as usize * self.capacity as usize), self.capacity - 1);
        let entry = |index: u32| base.wrapping_add((index & mask) as usize);
        let (first, room, mut count) = (self.written[ring as usize] as u32, self.room(ring), 0);
        for words in entries {
            if count == room {
                break;
            }
            let index = first.wrapping_add(count);
            // SAFETY: the mask keeps the index inside its ring, and the GPU is done with what the entry held.
            unsafe { (*entry(index)).write(words) };
            // The GPU's reads have evicted these lines from this core's cache.
            prefetch_for_write(entry(index.wrapping_add(LOOKAHEAD)) as u64);
            count += 1;
        }
        self.written[ring as usize] += u64::from(count);
        count
    }

    #[inline]
    fn push(&mut self, ring: InboxRing, words: [u64; 4]) {
        assert!(self.push_all(ring, [words]) == 1, "the inbox is full");
    }

    /// Appends as many `(to, value, bytes)` as fit, and returns that count. Each writes the low `bytes` of `value` to
    /// `to`.
    ///
    /// # Safety
    /// The ranges stay valid for the GPU until the entries are applied.
    #[inline]
    pub unsafe fn push_values(&mut self, values: impl IntoIterator<Item = (u64, u64, u32)>) -> u32 {
        self.push_all(InboxRing::Values, values.into_iter().map(|(to, value, bytes)| [to, value, u64::from(bytes), 0]))
    }

    /// Appends a copy.
    ///
    /// # Safety
    /// Both ranges stay valid for the GPU until the entry is applied, and their addresses are equal modulo 16.
    #[inline]
    pub unsafe fn push_copy(&mut self, to: u64, from: u64, bytes: u32) {
        self.push(InboxRing::Copies, [to, from, u64::from(bytes), 0]);
    }

    /// Appends an atomic, which is applied after every earlier entry.
    ///
    /// # Safety
    /// Its addresses stay valid for the GPU until the entry is applied.
    #[inline]
    pub unsafe fn push_atomic(&mut self, atomic: Atomic) {
        self.push(InboxRing::Atomics, atomic.words());
    }

    /// The count that [`Writer::applied`] reaches once every entry written so far has been applied.
    #[inline]
    pub fn written(&self) -> Mark {
        self.written.iter().sum()
    }

    /// Makes the entries written so far visible to the GPU.
    #[inline]
    pub fn publish(&mut self) {
        if self.published != self.written() {
            self.write_flagged();
            self.published = self.written();
            // Pairs with the acquire in `Inbox::slice_after`.
            self.control().filled.store(counts(self.written).0, Order::SysRelease);
        }
    }

    /// Leaves a flagged copy of the unpublished entries if they allow one, and otherwise withdraws the last copy.
    fn write_flagged(&mut self) {
        let pending = |ring: InboxRing| self.written[ring as usize] - self.applied[ring as usize];
        let is_small = self.published == self.applied.iter().sum()
            && matches!([InboxRing::Values, InboxRing::Copies, InboxRing::Atomics].map(pending), [0 | 1, 0, 1]);
        let first = |ring: u32| {
            let index = ring * self.capacity + (self.applied[ring as usize] as u32 & (self.capacity - 1));
            // SAFETY: the mask keeps the index inside its ring.
            unsafe { &*self.entries.add(index as usize) }
        };
        // SAFETY: only this writer changes an entry.
        let signal = is_small.then(|| unsafe { first(ATOMICS).atomic() }).filter(|atomic| atomic.is_signal());
        if let Some(signal) = signal {
            // SAFETY: as above.
            let value = if pending(InboxRing::Values) == 1 { unsafe { first(VALUES).value() } } else { (0, 0, 0) };
            self.flag = !self.flag;
            self.control().flagged.store(self.flag, [self.applied, self.written].map(counts), value, signal);
        } else if self.has_flagged {
            self.control().flagged.clear();
        }
        self.has_flagged = signal.is_some();
    }

    /// Reads how many entries the GPU has applied.
    #[inline]
    pub fn applied(&mut self) -> Mark {
        // Pairs with the fence in `Inbox::acknowledge`.
        let counts = Counts(self.control().applied.load(Order::SysAcquire));
        for (applied, ring) in self.applied.iter_mut().zip(0..) {
            *applied += u64::from(counts.of(ring).wrapping_sub(*applied as u16));
        }
        self.applied.iter().sum()
    }
}
