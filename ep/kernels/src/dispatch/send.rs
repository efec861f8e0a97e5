//! Sending each token once to each rank that has any of its experts.

use peal_device::Team;

use super::{Dispatch, Format, NOT_CHOSEN};
use crate::block::{BATCH, Choice, Step};
use crate::failure::{Failure, clamped};
use crate::layout::{BAD_EXPERT, GROUP, Handle, Layout, MAX_TOP_K, NO_EXPERT, NOT_SENT};
use crate::numbers::{greatest, quantise, scales};
use crate::rows::{load_row, store_row};
use crate::sys::{self, LANES, Matcher, PIECE};
use crate::{Divisor, strided};

/// The vectors of a group of channels.
const GROUP_VECTORS: u32 = GROUP / 8;

impl Dispatch {
    #[inline(always)]
    pub(super) unsafe fn send(&self, on: Step) {
        let (layout, (warp, warps)) = (Layout::new(self.shape, on.ranks), on.warp_position());
        on.prefetch(self.expert_ids, self.tokens * self.top_k * size_of::<i64>() as u32);
        for token in strided(on.nth_block, self.tokens.min(BATCH * on.blocks), on.blocks) {
            on.prefetch(self.token(layout, token) as *const u8, layout.row_bytes() as u32);
        }
        let pieces = Divisor::new((self.shape.hidden / 8).div_ceil(PIECE as u32 * LANES));
        let (experts, batches) = (Divisor::new(layout.local_experts), on.batches(self.tokens));
        // SAFETY: the whole block makes each call that synchronises, and the barriers keep the batches' notes apart.
        unsafe {
            let step = on.begin_send();
            if on.nth_block == 0 {
                self.clear_results(on, layout, step);
            }
            let table_bytes = self.tokens * self.top_k * size_of::<u16>() as u32;
            on.send_headers(
                self.header(step),
                table_bytes,
                #[inline(always)]
                |table| self.fill_table(on, table),
            );
            for (first, count) in batches {
                self.route(on, (layout, experts), step, (first, count));
                on.block.sync();
                for item in strided(warp, count * pieces.value, warps) {
                    let (nth, piece) = pieces.divide(item);
                    self.write_piece(on, nth, self.token(layout, first + nth * on.blocks), piece);
                }
                on.block.sync();
                for item in strided(warp, if on.is_staged() { count * MAX_TOP_K } else { 0 }, warps) {
                    let (nth, bytes) = (item / MAX_TOP_K, self.value_bytes() + 4 * self.scale_count());
                    if let [rank, 1] = (*on.choice(nth, item % MAX_TOP_K)).details {
                        on.put_staged(step, (rank, 0), layout.row(first + nth * on.blocks), bytes.into());
                    }
                }
                on.block.sync();
            }
            on.end_send(step);
        }
    }

    /// The address of one of this rank's tokens.
    #[inline(always)]
    fn token(&self, layout: Layout, token: u32) -> u64 {
        self.x as u64 + u64::from(token) * layout.row_bytes()
    }

    /// Readies what the receipt counts in.
    #[inline(always)]
    unsafe fn clear_results(&self, on: Step, layout: Layout, step: u64) {
        let Self { shape, tokens, top_k, .. } = *self;
        // SAFETY: only this block writes the counts and the start of the handle.
        unsafe {
            for expert in on.each(layout.local_experts) {
                *self.counts.add(expert as usize) = 0;
            }
            if on.block.leads() {
                *self.handle.cast() = Handle { shape, tokens, top_k, step: step as u32, routes: 0 };
            }
        }
    }

    /// Writes the ids to a slot's table.
    #[inline(always)]
    unsafe fn fill_table(&self, on: Step, table: u64) {
        for nth in on.each(self.tokens * self.top_k) {
            // SAFETY: the table has an entry for each choice.
            unsafe {
                let id = *self.expert_ids.add(nth as usize) as u64;
                *(table as *mut u16).add(nth as usize) =
                    if id < self.shape.experts.into() { id as u16 } else { NOT_CHOSEN };
            }
        }
    }

    /// Records each choice of a batch in the handle. For a token's first choice of a rank, it notes where to write, the
    /// rank, and 1 if that takes a put.
    #[inline(always)]
    unsafe fn route(&self, on: Step, (layout, experts): (Layout, Divisor), step: u64, (first, count): (u32, u32)) {
        let (mut by_expert, mut by_rank) = (Matcher::default(), Matcher::default());
        for (nth, choice) in on.each_choice(count) {
            let (token, exists) = (first + nth * on.blocks, (nth < count) & (choice < self.top_k));
            // SAFETY: a choice that exists is in the array and the handle, and its rank is found to exist.
            unsafe {
                let id = if exists { *self.expert_ids.add((token * self.top_k + choice) as usize) } else { -1 };
                let expert = if (id as u64) < self.shape.experts.into() { id as u32 } else { self.shape.experts };
                let rank = experts.divide(expert).0;
                let (first_of_expert, first_of_rank) = (by_expert.first(choice, expert), by_rank.first(choice, rank));
                let (mut record, mut row) = (if id == -1 { NO_EXPERT } else { BAD_EXPERT }, Choice::NONE);
                if rank < on.ranks {
                    record = expert | first_of_expert << 16 | if on.is_here(rank) { 0 } else { NOT_SENT };
                    if on.is_here(rank) & (first_of_rank == choice) {
                        // All ranks that are not mapped get the token from the first slot of staging.
                        let details = [rank, (!on.is_mapped(rank)).into()];
                        row = Choice { address: on.outbound(step, rank, 0) + layout.row(token), details };
                    }
                } else if id != -1 {
                    on.report(Failure::BadExpert { token, id: clamped(id) });
                }
                if exists {
                    *layout.choice(self.handle.cast(), token, choice) = record;
                }
                *on.choice(nth, choice) = row;
            }
        }
    }

    /// Converts a warp's piece of the `nth` token of a batch, and writes it for each of its ranks.
    #[inline(always)]
    unsafe fn write_piece(&self, on: Step, nth: u32, token: u64, piece: u32) {
        let (first, count) = (piece * PIECE as u32 * LANES + on.warp.rank(), self.shape.hidden / 8);
        // SAFETY: the token is in the array, and each row has room for it in BF16.
        unsafe {
            let loaded = load_row::<PIECE>(token, first, count);
            if self.format == Format::Bf16 {
                return on.for_rows(
                    nth,
                    self.top_k,
                    #[inline(always)]
                    |row| store_row::<_, false>(row.address, first, count, &loaded),
                );
            }
            let converted = convert(loaded, self.format != Format::Fp8);
            let scales = u64::from(self.shape.hidden + first / GROUP_VECTORS * size_of::<f32>() as u32);
            on.for_rows(
                nth,
                self.top_k,
                #[inline(always)]
                |Choice { address, .. }| {
                    let (values, scales) = ((address as *mut u64).add(first as usize), (address + scales) as *mut f32);
                    for i in 0..PIECE {
                        let further = i as u32 * LANES;
                        if first + further < count {
                            *values.add(further as usize) = converted[i].0;
                            if (first + further).is_multiple_of(GROUP_VECTORS) {
                                *scales.add((further / GROUP_VECTORS) as usize) = converted[i].1;
                            }
                        }
                    }
                },
            );
        }
    }
}

/// Each vector of a warp's piece as FP8, with its group's scale. All lanes call.
#[inline(always)]
fn convert(loaded: [[u32; 4]; PIECE], is_rounded: bool) -> [(u64, f32); PIECE] {
    let mut maxima = [0; PIECE];
    for i in 0..PIECE {
        maxima[i] = greatest(loaded[i]);
    }
    let (maxima, mut converted) = (sys::group_maxima(maxima), [(0, 0.0); PIECE]);
    let mut one = |i: usize| {
        let (factor, scale) = scales(maxima[i], is_rounded);
        converted[i] = (quantise(loaded[i], factor), scale);
    };
    // LLVM unrolls no loop with so long a body.
    for i in strided(0, PIECE as u32, 4).map(|i| i as usize & (PIECE - 4)) {
        _ = (one(i), one(i + 1), one(i + 2), one(i + 3));
    }
    converted
}
