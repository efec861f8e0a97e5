//! What a block knows while a kernel runs, and how its threads share the work.

use peal_device::{Block, Team, Warp};

use crate::layout::{Head, LINE, MAX_RANKS, MAX_TOP_K, Peer, SIGNAL_BYTES, State};
use crate::sys::{self, LANES};
use crate::{Divisor, strided};

/// The tokens that a block works on at a time.
pub(crate) const BATCH: u32 = 32;

#[repr(u8)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Presence {
    Masked,
    Awaited,
    Here,
}

/// What a block knows of a rank.
#[derive(Clone, Copy)]
pub(crate) struct Known {
    pub presence: Presence,
    /// The slices in a row in which its heartbeat has stood still, and that heartbeat.
    pub quiet_slices: u8,
    pub heartbeat: u16,
    /// From its header.
    pub top_k: u32,
    pub tokens: u32,
}

/// What a block has worked out about one choice of a token.
#[repr(C, align(16))]
#[derive(Clone, Copy)]
pub(crate) struct Choice {
    /// Where its row is, or 0 if there is none.
    pub address: u64,
    /// Each kernel has its own use for these.
    pub details: [u32; 2],
}

impl Choice {
    pub const NONE: Self = Self { address: 0, details: [0; 2] };
}

/// A block's shared memory.
pub(crate) struct Shared {
    head: Head,
    mapped: [u64; MAX_RANKS as usize],
    choices: [Choice; (BATCH * MAX_TOP_K) as usize],
    ranks: [Known; MAX_RANKS as usize],
    word: u32,
    busy_tokens: u32,
}

/// One thread's view of a kernel.
#[derive(Clone, Copy)]
pub(crate) struct Step {
    pub state: *mut State,
    shared: *mut Shared,
    pub block: Block,
    pub warp: Warp,
    /// The caller's block, and how many there are.
    pub nth_block: u32,
    pub blocks: u32,
    pub ranks: u32,
}

impl Step {
    /// It synchronises.
    #[inline(always)]
    pub unsafe fn new(state: *mut State, shared: *mut Shared) -> Self {
        const WORDS: u32 = (size_of::<Head>() / size_of::<u64>()) as u32;
        // SAFETY: the whole block is here, and each thread copies words of its own.
        unsafe {
            let ((nth_block, blocks), block) = (sys::grid_position(), Block::live());
            for nth in strided(block.rank(), MAX_RANKS, block.size()) {
                let (word, nth) = (nth.min(WORDS - 1) as usize, nth as usize);
                let loaded = (*state.cast::<u64>().add(word), *(&raw const (*state).mapped).cast::<u64>().add(nth));
                *(&raw mut (*shared).mapped).cast::<u64>().add(nth) = loaded.1;
                if word == nth {
                    *(&raw mut (*shared).head).cast::<u64>().add(word) = loaded.0;
                }
            }
            block.sync();
            Self { state, shared, block, warp: Warp::live(), nth_block, blocks, ranks: (*shared).head.ranks }
        }
    }

    /// The head of the state, as it was when the kernel started.
    #[inline(always)]
    pub unsafe fn head<'a>(self) -> &'a Head {
        // SAFETY: only `new` writes it.
        unsafe { &(*self.shared).head }
    }

    /// Starts to fetch bytes that the block will need once it has waited.
    #[inline(always)]
    pub fn prefetch<T>(self, start: *const T, bytes: u32) {
        for line in self.each(bytes.div_ceil(LINE as u32)) {
            sys::prefetch(start as u64 + u64::from(line) * LINE);
        }
    }

    /// This thread's share of so many things that its block works on.
    #[inline(always)]
    pub fn each(self, count: u32) -> impl Iterator<Item = u32> {
        strided(self.block.rank(), count, self.block.size())
    }

    /// The caller's warp in its block, and how many there are.
    #[inline(always)]
    pub fn warp_position(self) -> (u32, u32) {
        (self.block.rank() / LANES, self.block.size() / LANES)
    }

    /// This block's tokens, as the first of each batch and that batch's length. They are `blocks` apart.
    #[inline(always)]
    pub fn batches(self, tokens: u32) -> impl Iterator<Item = (u32, u32)> {
        let blocks = Divisor::new(self.blocks);
        let length = move |first: u32| (blocks.divide(tokens - first - 1).0 + 1).min(BATCH);
        strided(self.nth_block, tokens, BATCH * self.blocks).map(move |first| (first, length(first)))
    }

    /// This thread's share of all choices of a batch's tokens. A warp's lanes go together, and so may have one token
    /// more.
    #[inline(always)]
    pub fn each_choice(self, tokens: u32) -> impl Iterator<Item = (u32, u32)> {
        self.each((tokens * MAX_TOP_K).div_ceil(LANES) * LANES).map(|nth| (nth / MAX_TOP_K, nth % MAX_TOP_K))
    }

    /// Runs `work` on each of the notes on the `nth` token of a batch that has an address.
    #[inline(always)]
    pub unsafe fn for_rows(self, nth: u32, top_k: u32, work: impl Fn(Choice)) {
        for first in strided(0, top_k, 4) {
            // SAFETY: the block has noted all `MAX_TOP_K` choices. Loading several at once saves waiting for each.
            let [a, b, c, d] = unsafe { *self.choice(nth, first).cast::<[Choice; 4]>() };
            let one = |row: Choice| {
                if row.address != 0 {
                    work(row)
                }
            };
            _ = (one(a), one(b), one(c), one(d));
        }
    }

    /// The block's note on a choice of the `nth` token of a batch.
    #[inline(always)]
    pub unsafe fn choice(self, nth: u32, choice: u32) -> *mut Choice {
        // SAFETY: the caller stays within a batch.
        unsafe { (&raw mut (*self.shared).choices).cast::<Choice>().add((nth * MAX_TOP_K + choice) as usize) }
    }

    /// What one thread tells the rest.
    #[inline(always)]
    pub unsafe fn word(self) -> *mut u32 {
        // SAFETY: the shared memory is live.
        unsafe { &raw mut (*self.shared).word }
    }

    /// A bit for each token of a batch that has any row.
    #[inline(always)]
    pub unsafe fn busy_tokens(self) -> *mut u32 {
        // SAFETY: the shared memory is live.
        unsafe { &raw mut (*self.shared).busy_tokens }
    }

    #[inline(always)]
    pub unsafe fn known(self, rank: u32) -> *mut Known {
        // SAFETY: there is room for every rank. Likewise in the next two.
        unsafe { (&raw mut (*self.shared).ranks).cast::<Known>().add(rank as usize) }
    }

    #[inline(always)]
    pub unsafe fn peer(self, rank: u32) -> *mut Peer {
        // SAFETY: as above.
        unsafe { (&raw mut (*self.state).peers).cast::<Peer>().add(rank as usize) }
    }

    /// Other blocks may set it at any time, so it is only for volatile access.
    #[inline(always)]
    pub unsafe fn mask_of(self, rank: u32) -> *mut i32 {
        // SAFETY: as above.
        unsafe { (&raw mut (*self.state).masked).cast::<i32>().add(rank as usize) }
    }

    /// Whether the block has found that this rank takes part in the step.
    #[inline(always)]
    pub unsafe fn is_here(self, rank: u32) -> bool {
        // SAFETY: `await_ranks` has written it.
        unsafe { (*self.known(rank)).presence == Presence::Here }
    }

    /// The tokens and the top-k in the header of a rank that is here.
    #[inline(always)]
    pub unsafe fn sizes_of(self, rank: u32) -> (u32, u32) {
        // SAFETY: `begin_receive` has written them.
        unsafe { ((*self.known(rank)).tokens, (*self.known(rank)).top_k) }
    }

    /// Where a rank's slot for a step is, in a window or in staging.
    #[inline(always)]
    pub unsafe fn slot(self, step: u64, rank: u32) -> u64 {
        // SAFETY: the state is valid.
        SIGNAL_BYTES + u64::from(step as u32 % 2 * self.ranks + rank) * unsafe { self.head().slot_bytes }
    }

    /// The address of what a rank has sent this one in a step.
    #[inline(always)]
    pub unsafe fn inbound(self, step: u64, rank: u32) -> u64 {
        // SAFETY: the state is valid.
        unsafe { self.head().window.address + self.slot(step, rank) }
    }

    /// Where to write what a rank is to get in a step: in its window if that is mapped, and otherwise in this slot of
    /// staging.
    #[inline(always)]
    pub unsafe fn outbound(self, step: u64, rank: u32, staging_slot: u32) -> u64 {
        // SAFETY: the state is valid.
        unsafe {
            match self.mapped(rank) {
                0 => self.head().staging.address + self.slot(step, staging_slot),
                mapped => mapped + self.slot(step, self.head().rank),
            }
        }
    }

    #[inline(always)]
    unsafe fn mapped(self, rank: u32) -> u64 {
        // SAFETY: there is room for every rank.
        unsafe { *(&raw const (*self.shared).mapped).cast::<u64>().add(rank as usize) }
    }

    #[inline(always)]
    pub unsafe fn is_mapped(self, rank: u32) -> bool {
        // SAFETY: the state is valid.
        unsafe { self.mapped(rank) != 0 }
    }

    /// Whether any rank is not mapped.
    #[inline(always)]
    pub unsafe fn is_staged(self) -> bool {
        // SAFETY: the state is valid.
        unsafe { self.head().staging.address != 0 }
    }
}
