//! The ready bitmap, which says which slots hold a finished WQE.
//!
//! One word serves 32 slots. Its low half holds ready bits, whose sense flips on each lap of the ring, so that no
//! thread has to clear them. Its high half holds wake bits: the thread that fills a slot whose wake bit is set must
//! publish, even if its own post is deferred. Without them, a slow deferred post would leave a later, non-deferred one
//! with no doorbell.

use super::Ring;
use crate::sys::{Order, Word64, before, split};

pub(super) const SLOTS_PER_WORD: u32 = 32;
/// Words that a publishing thread loads at once. Under loom each load multiplies the interleavings.
const SCAN_WORDS: usize = if cfg!(loom) { 1 } else { 8 };

/// The slots in one lap of the bitmap, which may be several laps of a small ring.
#[inline(always)]
const fn lap(depth: u32) -> u32 {
    if depth < SLOTS_PER_WORD { SLOTS_PER_WORD } else { depth }
}

/// How many words of the ready bitmap a ring of `depth` slots has.
pub const fn ready_words(depth: u32) -> u32 {
    lap(depth) / SLOTS_PER_WORD
}

/// The initial value of the bitmap's `word`, in an empty queue whose next index is `start`.
pub fn initial_ready_bits(word: u32, start: u32, depth: u32) -> u64 {
    let next_use = |bit: u32| start.wrapping_add((word * SLOTS_PER_WORD + bit).wrapping_sub(start) % lap(depth));
    (0..SLOTS_PER_WORD).filter(|&bit| next_use(bit) & lap(depth) != 0).map(|bit| 1 << bit).sum()
}

/// The ready bits that a thread has flipped, and the old values of their words. Checking those is a separate step, so
/// that other work overlaps the atomics.
pub(super) struct Flipped {
    first: u32,
    bits: [u32; 2],
    were: [u64; 2],
}

impl Ring {
    #[inline(always)]
    fn ready_word(&self, index: u32) -> &Word64 {
        // SAFETY: the mask keeps the index below `ready_words`, which is 1 for every ring of up to 32 slots.
        unsafe { &*self.ready_bits.add(((index & (self.depth - 1)) / SLOTS_PER_WORD) as usize) }
    }

    /// How many slots in a row are ready, from `index` to the end of its word at most.
    #[inline(always)]
    fn ready_run(&self, word: u64, index: u32) -> u32 {
        let ready = if index & lap(self.depth) == 0 { word as u32 } else { !word as u32 };
        (ready >> (index % SLOTS_PER_WORD)).trailing_ones()
    }

    /// Marks `count` slots ready, 32 at most. The caller has fenced since it wrote their WQEs.
    #[inline(always)]
    pub(super) fn mark_ready(&self, first: u32, count: u32) -> Flipped {
        let bits = split(u64::from(u32::MAX >> (SLOTS_PER_WORD - count)) << (first % SLOTS_PER_WORD));
        let mut were = [self.ready_word(first).fetch_xor(u64::from(bits[0]), Order::Relaxed), 0];
        if count > 1 && bits[1] != 0 {
            were[1] = self.ready_word(first.wrapping_add(SLOTS_PER_WORD)).fetch_xor(u64::from(bits[1]), Order::Relaxed);
        }
        Flipped { first, bits, were }
    }

    /// Whether a publishing thread had stopped at one of these slots. If so the caller must publish; that also makes up
    /// for erasing a wake bit that was meant for the next lap.
    #[inline(always)]
    pub(super) fn take_wake(&self, Flipped { first, bits, were }: Flipped) -> bool {
        let woken = [split(were[0])[1] & bits[0], split(were[1])[1] & bits[1]];
        if woken[0] != 0 {
            self.ready_word(first).fetch_and(!(u64::from(woken[0]) << 32), Order::Relaxed);
        }
        if woken[1] != 0 {
            self.ready_word(first.wrapping_add(SLOTS_PER_WORD)).fetch_and(!(u64::from(woken[1]) << 32), Order::Relaxed);
        }
        woken[0] | woken[1] != 0
    }

    /// The end of the ready prefix that starts at `head`. If that is short of `goal`, this sets the wake bit of the
    /// slot there. Wake and ready bits share a word, so either this thread sees the ready bit or the slot's owner sees
    /// the wake bit.
    ///
    /// It never waits: each pass advances, and no slot more than a lap ahead can be ready.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "constant indices keep the array in registers")]
    pub(super) fn ready_prefix(&self, mut head: u32, goal: u32) -> u32 {
        while before(head, goal) {
            let start = head & !(SLOTS_PER_WORD - 1);
            let word_start = |i: usize| start.wrapping_add(i as u32 * SLOTS_PER_WORD);
            let mut words = [0; SCAN_WORDS];
            for i in 0..SCAN_WORDS {
                words[i] = self.ready_word(word_start(i)).load(Order::Relaxed) as u32;
            }
            for i in 0..SCAN_WORDS {
                if !before(head, word_start(i)) {
                    head = head.wrapping_add(self.ready_run(u64::from(words[i]), head));
                }
            }
            if head == word_start(SCAN_WORDS) || !before(head, goal) {
                continue;
            }
            let wake = 1 << (32 + head % SLOTS_PER_WORD);
            let filled_meanwhile = self.ready_run(self.ready_word(head).fetch_or(wake, Order::Relaxed), head);
            if filled_meanwhile == 0 {
                break;
            }
            // The wake bit stays, and costs one needless publish a lap later.
            head = head.wrapping_add(filled_meanwhile);
        }
        head
    }
}
