//! Copying each token that has come to each of its experts here.

use peal_device::Team;

use super::{Dispatch, Format, NOT_CHOSEN};
use crate::block::{Choice, Step};
use crate::layout::{Handle, LINE, Layout, Route};
use crate::rows::{LOADS, load_row, store_row};
use crate::sys::{self, LANES, Matcher};
use crate::{Divisor, strided};

impl Dispatch {
    #[inline(always)]
    pub(super) unsafe fn receive(&self, on: Step) {
        let (layout, ranks, (warp, warps)) =
            (Layout::new(self.shape, on.ranks), Divisor::new(on.ranks), on.warp_position());
        let pieces = (self.value_bytes() / 16).div_ceil(LOADS as u32 * LANES) + u32::from(self.format != Format::Bf16);
        // The ranks' tokens are taken in turn, so that the blocks share them evenly however few there are.
        let (pieces, batches) = (Divisor::new(pieces), on.batches(layout.capacity));
        // SAFETY: the whole block makes each call that synchronises, and the barriers keep the batches' notes apart.
        unsafe {
            let step = on.begin_receive(self.header(0));
            for (first, count) in batches {
                if on.block.leads() {
                    on.busy_tokens().write_volatile(0);
                }
                on.block.sync();
                self.take_rows(on, (layout, ranks), step, (first, count));
                on.block.sync();
                let busy = on.busy_tokens().read_volatile();
                for item in strided(warp, if busy == 0 { 0 } else { count * pieces.value }, warps) {
                    let (nth, piece) = pieces.divide(item);
                    if busy >> nth & 1 != 0 {
                        let (token, rank) = ranks.divide(first + nth * on.blocks);
                        let token = on.inbound(step, rank) + layout.row(token);
                        self.copy_piece(on, layout, (nth, token), on.sizes_of(rank).1, piece);
                    }
                }
                on.block.sync();
            }
        }
    }

    /// Takes a row for each choice of a batch that names an expert here, notes its address, the expert and the row, and
    /// records its way back.
    #[inline(always)]
    unsafe fn take_rows(&self, on: Step, (layout, ranks): (Layout, Divisor), step: u64, (first, count): (u32, u32)) {
        let (mut by_expert, handle) = (Matcher::default(), self.handle.cast::<Handle>());
        for (nth, choice) in on.each_choice(count) {
            let (token, rank) = ranks.divide(first + nth * on.blocks);
            // SAFETY: an expert gets a token at most once, so it has room for all, and the handle for all their routes.
            unsafe {
                let ((tokens, top_k), table) = (on.sizes_of(rank), (on.inbound(step, rank) + LINE) as *const u16);
                let was_sent = (nth < count) & on.is_here(rank) & (token < tokens) & (choice < top_k);
                let id = if was_sent { *table.add((token * top_k + choice) as usize) } else { NOT_CHOSEN };
                let expert = u32::from(id).wrapping_sub(on.head().rank * layout.local_experts);
                let mut note = Choice::NONE;
                if (by_expert.first(choice, expert) == choice) & (expert < layout.local_experts) {
                    let row = sys::increment(self.counts.cast::<u32>().add(expert as usize));
                    let route = layout.routes(handle).add(sys::increment(&raw mut (*handle).routes) as usize);
                    let from = expert * layout.capacity + row;
                    *route = Route { from, to: rank << 24 | layout.result_row(token, expert, choice) };
                    let address = self.received as u64 + u64::from(from) * u64::from(self.value_bytes());
                    note = Choice { address, details: [expert, row] };
                    sys::set_bits(on.busy_tokens(), 1 << nth);
                }
                *on.choice(nth, choice) = note;
            }
        }
    }

    /// Copies a warp's piece of the `nth` token of a batch to its rows. The piece after the values is the scales.
    #[inline(always)]
    unsafe fn copy_piece(&self, on: Step, layout: Layout, (nth, token): (u32, u64), top_k: u32, piece: u32) {
        let (lane, count, first) = (on.warp.rank(), self.value_bytes() / 16, piece * LOADS as u32 * LANES);
        // SAFETY: the token has been sent, and the rows and their scales are in their arrays.
        unsafe {
            if first < count {
                let loaded = load_row::<LOADS>(token, first + lane, count);
                return on.for_rows(
                    nth,
                    top_k,
                    #[inline(always)]
                    |row| store_row::<_, true>(row.address, first + lane, count, &loaded),
                );
            }
            let (scales, groups) = ((token + u64::from(self.value_bytes())) as *const u32, self.scale_count());
            let is_packed = self.format == Format::Fp8Ue8m0;
            let words = if is_packed { groups.div_ceil(4) } else { groups };
            for column in strided(lane, words, LANES) {
                let exponent = |i: u32| {
                    if 4 * column + i < groups { *scales.add((4 * column + i) as usize) >> 23 & 0xff } else { 0 }
                };
                let word = match is_packed {
                    true => exponent(0) | exponent(1) << 8 | exponent(2) << 16 | exponent(3) << 24,
                    false => *scales.add(column as usize),
                };
                on.for_rows(
                    nth,
                    top_k,
                    #[inline(always)]
                    |Choice { details: [expert, row], .. }| {
                        let line = u64::from(expert * words + column) * u64::from(layout.capacity);
                        *self.scales.cast::<u32>().add((line + u64::from(row)) as usize) = word;
                    },
                );
            }
        }
    }
}
