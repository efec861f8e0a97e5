//! Dispatch. A token goes once to each rank that has any of its experts, and that rank copies it to each of them.

use core::ffi::c_void;
use core::ops::Range;

use peal_device::Team;

use crate::failure::{Failure, clamped};
use crate::layout::{BAD_EXPERT, GROUP, Handle, Header, LINE, Layout, MAX_TOP_K, NO_EXPERT, NOT_SENT, Route, Shape};
use crate::numbers::{greatest, quantise, scales};
use crate::step::{BATCH, Choice, LOADS, Step, load_row, store_row};
use crate::sys::{self, LANES, PIECE};
use crate::{divide, kernel, strided};

/// The form in which experts get their tokens.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// As they were sent.
    Bf16 = 0,
    /// FP8 (E4M3), with a 32-bit float that scales each 128 channels.
    Fp8 = 1,
    /// The same, with scales that are powers of two.
    Fp8PowerOfTwo = 2,
    /// The same, with only the scales' exponents, four to a 32-bit word.
    Fp8Ue8m0 = 3,
}

impl Format {
    /// In the order of their numbers.
    pub const ALL: [Self; 4] = [Self::Bf16, Self::Fp8, Self::Fp8PowerOfTwo, Self::Fp8Ue8m0];
}

/// The operands of a dispatch. With R ranks, each has L experts, and each expert has room for C = R × `max_tokens` rows.
///
/// The arrays are contiguous, and on the rank's device. Those of tokens, and the handle, are aligned to 16 bytes.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Dispatch {
    /// The same on every rank.
    pub shape: Shape,
    /// The same on every rank.
    pub format: Format,
    /// How many tokens this rank has, which may be none.
    pub tokens: u32,
    /// How many experts each token names, from 1 to 16.
    pub top_k: u32,
    /// BF16 `[tokens][hidden]`.
    pub x: *const c_void,
    /// `[tokens][top_k]`, with -1 for none.
    pub expert_ids: *const i64,
    /// Takes the experts' tokens, `[L][C][hidden]`, in no order.
    pub received: *mut c_void,
    /// With FP8, takes their scales: `[L][hidden / 128][C]`, or for UE8M0 `[L][hidden / 512, rounded up][C]`.
    pub scales: *mut c_void,
    /// Takes how many rows each of the L experts has.
    pub counts: *mut i32,
    /// Takes what the combine needs to know.
    pub handle: *mut c_void,
}

/// In a slot's table, a choice that brings the rank nothing.
const NOT_LOCAL: u16 = u16::MAX;

impl Dispatch {
    #[inline(always)]
    fn header(&self, step: u64) -> Header {
        Header {
            step,
            call: self.format as u32,
            dispatch: 0,
            shape: self.shape,
            tokens: self.tokens,
            top_k: self.top_k,
        }
    }

    /// The bytes of a token's values. In a slot its scales follow them.
    #[inline(always)]
    fn value_bytes(&self) -> u32 {
        self.shape.hidden << u32::from(self.format == Format::Bf16)
    }

    #[inline(always)]
    fn scale_count(&self) -> u32 {
        if self.format == Format::Bf16 { 0 } else { self.shape.hidden / GROUP }
    }

    #[inline(always)]
    unsafe fn id(&self, token: u32, choice: u32) -> i64 {
        // SAFETY: the caller stays within the array.
        unsafe { *self.expert_ids.add((token * self.top_k + choice) as usize) }
    }

    /// The token's first choice that is among these experts, of which `choice` names one.
    #[inline(always)]
    unsafe fn first_among(&self, token: u32, choice: u32, experts: Range<u32>) -> u32 {
        let mut first = choice;
        // With a constant count and no branch, the loads are made side by side.
        for back in 1..MAX_TOP_K {
            let earlier = choice.saturating_sub(back);
            // SAFETY: that choice is in the array too.
            let offset = unsafe { self.id(token, earlier) }.wrapping_sub(experts.start.into()) as u64;
            first = if offset < u64::from(experts.end - experts.start) { earlier } else { first };
        }
        first
    }

    /// Writes which of a rank's experts each token has chosen. One that a token names twice gets it once.
    #[inline(always)]
    unsafe fn fill_table(&self, on: Step, layout: Layout, rank: u32, table: u64) {
        let first = rank * layout.local_experts;
        for nth in on.each(self.tokens * self.top_k) {
            let (token, choice) = divide(nth, self.top_k);
            // SAFETY: the table has an entry for each choice.
            unsafe {
                let local = self.id(token, choice).wrapping_sub(first.into()) as u64;
                let expert = first.wrapping_add(local as u32);
                let is_local = local < layout.local_experts.into()
                    && self.first_among(token, choice, expert..expert + 1) == choice;
                *(table as *mut u16).add(nth as usize) = if is_local { local as u16 } else { NOT_LOCAL };
            }
        }
    }

    /// Records a choice in the handle. If it is the token's first of its rank, gives that rank and where to write.
    #[inline(always)]
    unsafe fn route(&self, on: Step, layout: Layout, step: u64, token: u32, choice: u32) -> Choice {
        // SAFETY: the token is one of this call's, and the rank is found to exist.
        unsafe {
            let (id, record) = (self.id(token, choice), layout.choice(self.handle.cast(), token, choice));
            let mut route = Choice { address: 0, details: [0; 2] };
            if id as u64 >= self.shape.experts.into() {
                *record = if id == -1 { NO_EXPERT } else { BAD_EXPERT };
                if id != -1 {
                    on.report(Failure::BadExpert { token, id: clamped(id) });
                }
                return route;
            }
            let (expert, (rank, local)) = (id as u32, divide(id as u32, layout.local_experts));
            let first_of_expert = self.first_among(token, choice, expert..expert + 1);
            let first_of_rank = self.first_among(token, choice, expert - local..expert - local + layout.local_experts);
            *record = expert | first_of_expert << 16 | if on.is_here(rank) { 0 } else { NOT_SENT };
            if on.is_here(rank) & (first_of_rank == choice) {
                // All ranks that are not mapped get the token from the first slot of staging.
                let details = [rank, (!on.is_mapped(rank)).into()];
                route = Choice { address: on.outbound(step, rank, 0) + layout.row(token), details };
            }
            route
        }
    }

    /// Converts a warp's piece of the `nth` token of a batch, and writes it for each of its ranks.
    #[inline(always)]
    unsafe fn write_piece(&self, on: Step, layout: Layout, (nth, token): (u32, u32), piece: u32) {
        let (first, count) = (piece * PIECE as u32 * LANES + on.warp.rank(), self.shape.hidden / 8);
        // SAFETY: the token is in the array, and each row has room for it in BF16.
        unsafe {
            let loaded = load_row::<PIECE>(self.x as u64 + u64::from(token) * layout.row_bytes(), first, count);
            let rows = (0..self.top_k).map(|choice| (*on.choice(nth, choice)).address).filter(|&row| row != 0);
            if self.format == Format::Bf16 {
                for row in rows {
                    store_row(row, first, count, &loaded);
                }
                return;
            }
            let mut maxima = [0; PIECE];
            for i in 0..PIECE {
                maxima[i] = greatest(loaded[i]);
            }
            let (maxima, mut converted) = (sys::group_maxima(maxima), [(0, 0.0); PIECE]);
            let mut convert = |i: usize| {
                let (factor, scale) = scales(maxima[i], self.format != Format::Fp8);
                converted[i] = (quantise(loaded[i], factor), scale);
            };
            // LLVM unrolls no loop with so long a body.
            for i in strided(0, PIECE as u32, 4).map(|i| i as usize & (PIECE - 4)) {
                _ = (convert(i), convert(i + 1), convert(i + 2), convert(i + 3));
            }
            for row in rows {
                for i in 0..PIECE {
                    let (vector, (values, scale)) = (first + i as u32 * LANES, converted[i]);
                    if vector < count {
                        *(row as *mut u64).add(vector as usize) = values;
                        if vector % (GROUP / 8) == 0 {
                            *((row + u64::from(self.shape.hidden)) as *mut f32).add((vector / (GROUP / 8)) as usize) =
                                scale;
                        }
                    }
                }
            }
        }
    }

    /// Takes a row of the expert that one choice of a rank's token names, if that is here, and records its way back.
    #[inline(always)]
    unsafe fn take_row(&self, layout: Layout, entry: u16, (rank, token, choice): (u32, u32, u32)) -> Choice {
        let (expert, handle) = (u32::from(entry), self.handle.cast::<Handle>());
        if expert >= layout.local_experts {
            return Choice { address: 0, details: [0; 2] };
        }
        // SAFETY: an expert gets a token at most once, so it has room for all, and the handle for all their routes.
        unsafe {
            let row = sys::increment(self.counts.cast::<u32>().add(expert as usize));
            let route = layout.routes(handle).add(sys::increment(&raw mut (*handle).routes) as usize);
            let from = expert * layout.capacity + row;
            *route = Route { from, to: rank << 24 | layout.result_row(token, expert, choice) };
            Choice {
                address: self.received as u64 + u64::from(from) * u64::from(self.value_bytes()),
                details: [expert, row],
            }
        }
    }

    /// Copies a warp's piece of the `nth` token of a batch to its rows. The piece after the values is the scales.
    #[inline(always)]
    unsafe fn copy_piece(&self, on: Step, layout: Layout, (nth, token): (u32, u64), top_k: u32, piece: u32) {
        let (lane, count, first) = (on.warp.rank(), self.value_bytes() / 16, piece * LOADS as u32 * LANES);
        // SAFETY: the token has been sent, and the rows and their scales are in their arrays.
        unsafe {
            let rows = || (0..top_k).map(|choice| *on.choice(nth, choice)).filter(|row| row.address != 0);
            if rows().next().is_none() {
                return;
            } else if first < count {
                let loaded = load_row::<LOADS>(token, first + lane, count);
                for row in rows() {
                    store_row(row.address, first + lane, count, &loaded);
                }
                return;
            }
            let (scales, groups) = ((token + u64::from(self.value_bytes())) as *const u32, self.scale_count());
            let is_packed = self.format == Format::Fp8Ue8m0;
            let words = if is_packed { (groups + 3) >> 2 } else { groups };
            for column in strided(lane, words, LANES) {
                let exponent = |i: u32| {
                    if 4 * column + i < groups { *scales.add((4 * column + i) as usize) >> 23 & 0xff } else { 0 }
                };
                let word = match is_packed {
                    true => exponent(0) | exponent(1) << 8 | exponent(2) << 16 | exponent(3) << 24,
                    false => *scales.add(column as usize),
                };
                for Choice { details: [expert, row], .. } in rows() {
                    let line = u64::from(expert * words + column) * u64::from(layout.capacity);
                    *self.scales.cast::<u32>().add((line + u64::from(row)) as usize) = word;
                }
            }
        }
    }
}

kernel! {
    /// Sends each token to the ranks of its experts.
    fn send(on, call: Dispatch) as peal_ep_dispatch_send {
        let layout = Layout::new(call.shape, on.ranks);
        on.prefetch(call.expert_ids, call.tokens * call.top_k * size_of::<i64>() as u32);
        for token in strided(on.nth_block, call.tokens.min(BATCH * on.blocks), on.blocks) {
            on.prefetch(call.x.wrapping_byte_add(token as usize * layout.row_bytes() as usize), layout.row_bytes() as u32);
        }
        let step = on.begin_send();
        if on.nth_block == 0 {
            for expert in on.each(layout.local_experts) {
                *call.counts.add(expert as usize) = 0;
            }
            if on.block.leads() {
                let Dispatch { shape, tokens, top_k, .. } = *call;
                *call.handle.cast() = Handle { shape, tokens, top_k, step: step as u32, routes: 0 };
            }
        }
        let table_bytes = call.tokens * call.top_k * size_of::<u16>() as u32;
        on.send_headers(call.header(step), table_bytes, #[inline(always)] |rank, table| call.fill_table(on, layout, rank, table));

        let ((warp, warps), piece_vectors) = (on.warp_position(), PIECE as u32 * LANES);
        let pieces = (call.shape.hidden / 8).div_ceil(piece_vectors);
        let bytes = u64::from(call.value_bytes() + 4 * call.scale_count());
        for (first, count) in on.batches(call.tokens) {
            for nth in on.each(count * MAX_TOP_K) {
                let (nth, choice) = (nth / MAX_TOP_K, nth % MAX_TOP_K);
                if choice < call.top_k {
                    *on.choice(nth, choice) = call.route(on, layout, step, first + nth * on.blocks, choice);
                }
            }
            on.block.sync();
            for item in strided(warp, count * pieces, warps) {
                let (nth, piece) = divide(item, pieces);
                call.write_piece(on, layout, (nth, first + nth * on.blocks), piece);
            }
            on.block.sync();
            for item in strided(warp, if on.is_staged() { count * call.top_k } else { 0 }, warps) {
                let (nth, choice) = divide(item, call.top_k);
                if let [rank, 1] = (*on.choice(nth, choice)).details {
                    on.put_staged(step, (rank, 0), layout.row(first + nth * on.blocks), bytes);
                }
            }
            on.block.sync();
        }
        on.end_send(step);
    }
}

kernel! {
    /// Gives each expert the tokens that the ranks have sent it.
    fn receive(on, call: Dispatch) as peal_ep_dispatch_receive {
        let (layout, step) = (Layout::new(call.shape, on.ranks), on.begin_receive(call.header(0)));
        let (warp, warps) = on.warp_position();
        let pieces = (call.value_bytes() / 16).div_ceil(LOADS as u32 * LANES) + u32::from(call.format != Format::Bf16);
        // The ranks' tokens are taken in turn, so that the blocks share them evenly however few there are.
        for (first, count) in on.batches(layout.capacity) {
            for nth in on.each(count * MAX_TOP_K) {
                let (nth, choice) = (nth / MAX_TOP_K, nth % MAX_TOP_K);
                let (token, rank) = divide(first + nth * on.blocks, on.ranks);
                let ((tokens, top_k), table) = (on.sizes_of(rank), (on.inbound(step, rank) + LINE) as *const u16);
                let was_sent = on.is_here(rank) & (token < tokens) & (choice < top_k);
                let entry = if was_sent { *table.add((token * top_k + choice) as usize) } else { NOT_LOCAL };
                *on.choice(nth, choice) = call.take_row(layout, entry, (rank, token, choice));
            }
            on.block.sync();
            for item in strided(warp, count * pieces, warps) {
                let (piece, nth) = divide(item, count);
                let (token, rank) = divide(first + nth * on.blocks, on.ranks);
                call.copy_piece(on, layout, (nth, on.inbound(step, rank) + layout.row(token)), on.sizes_of(rank).1, piece);
            }
            on.block.sync();
        }
    }
}
