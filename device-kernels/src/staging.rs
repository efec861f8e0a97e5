//! Staging: pinned memory through which posting threads hand payloads to a proxy that cannot read the GPU's.
//!
//! One pool of chunks serves the whole context, and each peer may hold only so many, so a stalled peer starves no
//! other. Posting threads take chunks from a free bitmap in their own memory. The proxy returns a chunk by toggling its
//! bit in a second bitmap, in host memory, that only proxy threads write. Tickets send threads round the pool, so
//! each starts at the chunks that were taken longest ago. One that finds a word of the free bitmap empty reclaims the
//! toggled chunks of that word. Threads do not queue for chunks, so one that gives up leaks nothing.

use crate::sys::{Order, Word32, Word64, trailing_zeros};

/// The size and alignment of a chunk.
pub const CHUNK_BYTES: u32 = 8192;
/// The chunks of one bitmap word.
pub const CHUNKS_PER_WORD: u32 = 64;
/// The lkey of a WQE whose payload is in staging. No region has it.
pub const STAGING_KEY: u32 = u32::MAX;

/// One word of the free bitmap, which only posting threads use.
#[repr(C)]
#[derive(Default)]
pub struct FreeWord {
    /// A bit for each free chunk.
    pub free: Word64,
    /// The matching word of [`StagingPool::returned`], as of the last reclaim.
    pub reclaimed: Word64,
    /// The lock that a thread holds while it reclaims this word's chunks.
    pub reclaiming: Word32,
}

/// A context's staging.
#[repr(C)]
pub struct StagingPool {
    /// The address of the first chunk.
    pub chunks: u64,
    /// The free bitmap, of `words` words.
    pub free_words: *const FreeWord,
    /// The bitmap that the proxy toggles, of `words` words in host memory.
    pub returned: *const Word64,
    /// The length of both bitmaps.
    pub words: u32,
    /// The most chunks that one peer may hold. The host lowers it as peers connect.
    pub cap: Word32,
    /// Where the next search for a chunk starts, modulo the count of chunks. Any value is valid.
    pub next_ticket: Word32,
}

/// One peer's share of the pool. The counts wrap.
#[repr(C, align(128))]
pub struct Credit {
    /// Chunks that posting threads took for this peer.
    pub taken: Word32,
    /// The last reading of `returned`.
    pub known_returned: Word32,
    /// Held by the one thread that reads `returned`.
    pub polling: Word32,
    /// Chunks that the proxy gave back, in host memory.
    pub returned: *const Word32,
}

/// Runs `work` under `lock`, or does nothing if another thread holds it. The acquire pairs with the last holder's
/// release.
#[inline(always)]
fn exclusively(lock: &Word32, work: impl FnOnce()) {
    if lock.load(Order::Relaxed) == 0 && lock.fetch_or(1, Order::Acquire) == 0 {
        work();
        lock.store(0, Order::Release);
    }
}

impl Credit {
    /// Takes one credit if the peer is under its cap, and returns the next of `tickets`.
    #[inline(always)]
    fn try_take(&self, cap: u32, tickets: &Word32) -> Option<u32> {
        let returned = self.known_returned.load(Order::Relaxed);
        let under_cap = |taken: u32| (taken.wrapping_sub(returned) as i32) < cap as i32;
        if !under_cap(self.taken.load(Order::Relaxed)) {
            return None;
        }
        // The two atomics overlap. A ticket that goes unused only leaves its chunk for the next round.
        let (taken, ticket) = (self.taken.fetch_add(1, Order::Relaxed), tickets.fetch_add(1, Order::Relaxed));
        if !under_cap(taken) {
            self.give_back();
            return None;
        }
        Some(ticket)
    }

    #[inline(always)]
    fn give_back(&self) {
        self.taken.fetch_add(u32::MAX, Order::Relaxed);
    }

    /// Reloads the count of returned chunks.
    ///
    /// # Safety
    /// `self.returned` is valid.
    #[inline(always)]
    unsafe fn refresh(&self) {
        exclusively(
            &self.polling,
            #[inline(always)]
            || {
                // SAFETY: the pointer is valid, by this function's contract.
                let returned = unsafe { &*self.returned }.load(Order::SysRelaxed);
                self.known_returned.store(returned, Order::Relaxed);
            },
        );
    }
}

impl StagingPool {
    /// Takes a chunk, and returns its number. If the peer seems to be at its cap, it reloads the peer's count and gives
    /// `None`, so the caller tries again.
    ///
    /// # Safety
    /// The pointers of the pool and of `credit` are valid.
    #[inline(always)]
    pub unsafe fn try_take(&self, credit: &Credit) -> Option<u32> {
        // SAFETY: the caller upholds this function's contract.
        unsafe {
            let Some(ticket) = credit.try_take(self.cap.load(Order::Relaxed), &self.next_ticket) else {
                credit.refresh();
                return None;
            };
            let chunk = self.pick(ticket);
            if chunk.is_none() {
                credit.give_back();
            }
            chunk
        }
    }

    /// Frees a chunk that no WQE points to.
    ///
    /// # Safety
    /// As for [`StagingPool::try_take`], which gave the caller this chunk for this `credit`.
    #[inline(always)]
    pub unsafe fn give_back(&self, credit: &Credit, chunk: u32) {
        // SAFETY: the caller upholds this function's contract.
        let free_word = unsafe { self.free_word(chunk / CHUNKS_PER_WORD) };
        // Pairs with the acquire in `pick`.
        free_word.free.fetch_or(1 << (chunk % CHUNKS_PER_WORD), Order::Release);
        credit.give_back();
    }

    /// The first byte of a chunk.
    #[inline(always)]
    pub fn address(&self, chunk: u32) -> u64 {
        self.chunks + u64::from(chunk) * u64::from(CHUNK_BYTES)
    }

    /// # Safety
    /// `free_words` is valid, and `word` is below `words`.
    #[inline(always)]
    unsafe fn free_word(&self, word: u32) -> &FreeWord {
        // SAFETY: the caller passes a word below `words`.
        unsafe { &*self.free_words.add(word as usize) }
    }

    /// Takes a free chunk. The search starts at `ticket`, so that concurrent threads try different chunks.
    ///
    /// # Safety
    /// `free_words` and `returned` are valid.
    #[inline(always)]
    unsafe fn pick(&self, ticket: u32) -> Option<u32> {
        let mut word = (ticket / CHUNKS_PER_WORD).checked_rem(self.words)?;
        let mut passed = 0;
        while passed != self.words {
            // SAFETY: `word` stays below `words`. Likewise below.
            let free_word = unsafe { self.free_word(word) };
            let mut free = free_word.free.load(Order::Relaxed);
            if free == 0 {
                // SAFETY: as above.
                unsafe { self.reclaim(word) };
                free = free_word.free.load(Order::Relaxed);
            }
            while free != 0 {
                let bit = next_free(free, ticket);
                // Pairs with the releases in `reclaim` and `give_back`: the chunk's last reader is done.
                free = free_word.free.fetch_and(!(1 << bit), Order::Acquire);
                if free & 1 << bit != 0 {
                    // Later tickets skip the words that this search passed, which a stalled peer may hold.
                    if passed > 1 {
                        self.next_ticket.fetch_max(ticket.wrapping_add(passed * CHUNKS_PER_WORD), Order::Relaxed);
                    }
                    return Some(word * CHUNKS_PER_WORD + bit);
                }
            }
            word = if word + 1 == self.words { 0 } else { word + 1 };
            passed += 1;
        }
        None
    }

    /// Moves the chunks of one word that the proxy has returned into the free bitmap. A chunk is returned once each
    /// time it is taken, so each changed bit is one free chunk.
    ///
    /// # Safety
    /// `free_words` and `returned` are valid, and `word` is below `words`.
    #[inline(always)]
    unsafe fn reclaim(&self, word: u32) {
        // SAFETY: both bitmaps have `words` words.
        let (free_word, returned) = unsafe { (self.free_word(word), &*self.returned.add(word as usize)) };
        exclusively(
            &free_word.reclaiming,
            #[inline(always)]
            || {
                // Pairs with the release in `return_chunk`.
                let returned = returned.load(Order::SysAcquire);
                let changed = returned ^ free_word.reclaimed.load(Order::Relaxed);
                if changed != 0 {
                    free_word.reclaimed.store(returned, Order::Relaxed);
                    free_word.free.fetch_or(changed, Order::Release);
                }
            },
        );
    }
}

/// The first set bit of `free` from the ticket's on, or else the first of all. A rotation would find the same one, but
/// libNVVM, which rust-cuda uses, does not reduce a rotation's count.
#[inline(always)]
fn next_free(free: u64, ticket: u32) -> u32 {
    let onward = free & u64::MAX << (ticket % CHUNKS_PER_WORD);
    trailing_zeros(if onward != 0 { onward } else { free })
}

/// Returns a chunk that the proxy has finished reading. `bitmap` is [`StagingPool::returned`], and `count` is
/// [`Credit::returned`] of the peer that held it. Only one thread at a time may call for one peer.
#[cfg(not(target_arch = "nvptx64"))]
#[inline]
pub fn return_chunk(bitmap: &[Word64], count: &Word32, chunk: u32) {
    bitmap[(chunk / CHUNKS_PER_WORD) as usize].fetch_xor(1 << (chunk % CHUNKS_PER_WORD), Order::SysRelease);
    count.store(count.load(Order::SysRelaxed).wrapping_add(1), Order::SysRelaxed);
}

#[cfg(all(test, not(loom)))]
mod tests {
    use core::array::from_fn;

    use super::*;

    #[test]
    fn a_search_reclaims_only_the_words_that_it_visits_and_later_ones_skip_a_stalled_peers() {
        let free_words: [_; 4] = from_fn(|_| FreeWord { free: Word64::new(u64::MAX), ..FreeWord::default() });
        let (returned, counts): ([Word64; 4], [Word32; 2]) = Default::default();
        let pool = StagingPool {
            chunks: 0,
            free_words: free_words.as_ptr(),
            returned: returned.as_ptr(),
            words: 4,
            cap: Word32::new(256),
            next_ticket: Word32::new(0),
        };
        let zero = Word32::default;
        let credits = counts.each_ref().map(|returned| Credit {
            taken: zero(),
            known_returned: zero(),
            polling: zero(),
            returned,
        });
        // SAFETY: all that the pool and the credits point to outlives them.
        let take = |peer: usize| unsafe { pool.try_take(&credits[peer]) };

        // Peer 0 takes the first two words, and stalls.
        (0..256).for_each(|chunk| assert_eq!(take(chunk as usize / 128), Some(chunk)));
        assert_eq!(take(1), None);
        (128..256).for_each(|chunk| return_chunk(&returned, &counts[1], chunk));
        assert_eq!(take(1), Some(129), "the failed try had the ticket of chunk 128");
        assert_eq!(free_words[3].free.load(Order::Relaxed), 0, "a word beyond the search was reclaimed");
        assert_eq!(pool.next_ticket.load(Order::Relaxed) / CHUNKS_PER_WORD % 4, 2, "the next search starts too early");
        assert_eq!((0..200).filter_map(|_| take(1)).filter(|&chunk| chunk >= 128).count(), 127);
        assert_eq!(credits[1].taken.load(Order::Relaxed), 256, "a failed try kept its credit");
    }

    #[test]
    fn the_next_free_chunk_is_found_in_either_half_and_past_the_end() {
        let free = 1 << 3 | 1 << 31 | 1 << 32 | 1 << 60;
        for (ticket, chunk) in [(0, 3), (3, 3), (4, 31), (32, 32), (33, 60), (61, 3), (64 + 33, 60), (u32::MAX, 3)] {
            assert_eq!(next_free(free, ticket), chunk, "for ticket {ticket}");
        }
        assert_eq!(next_free(1 << 63, 64), 63);
    }
}
