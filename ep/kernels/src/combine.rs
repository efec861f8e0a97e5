//! Combine. Each expert's results go back whole, and the token's own rank sums them in 32 bits and rounds once.

use core::ffi::c_void;

use peal_device::{LocalHandle, Team};

use crate::failure::{Failure, clamped};
use crate::layout::{BAD_EXPERT, Handle, Header, Layout, MAX_TOP_K, NOT_SENT, Route, Shape};
use crate::numbers::{to_bf16, widen};
use crate::step::{BATCH, Choice, LOADS, Step, load_row, store_row};
use crate::sys::{self, LANES, multiply_add};
use crate::{divide, kernel, strided};

/// The operands of a combine, named as a [`Dispatch`](crate::dispatch::Dispatch)'s are.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Combine {
    /// The dispatch's.
    pub shape: Shape,
    /// The dispatch's.
    pub tokens: u32,
    /// The dispatch's.
    pub top_k: u32,
    /// The experts' results, BF16 `[L][C][hidden]`, each in the row in which its token came.
    pub x: *const c_void,
    /// The dispatch's ids. A -1 in place of one leaves that expert out.
    pub expert_ids: *const i64,
    /// `[tokens][top_k]`
    pub weights: *const f32,
    /// What the dispatch left.
    pub handle: *const c_void,
    /// Takes the weighted sums, BF16 `[tokens][hidden]`.
    pub out: *mut c_void,
}

/// A combine, and the region that starts at its `x`, if there is one. Puts from a region need no staging.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct CombineFrom(pub Combine, pub LocalHandle);

/// The results that a thread loads at a time.
const TERMS: usize = 8;

impl Combine {
    /// The handle, unless it is of other sizes.
    #[inline(always)]
    unsafe fn handle(&self) -> Option<*mut Handle> {
        let handle = self.handle.cast::<Handle>().cast_mut();
        // SAFETY: a handle is readable.
        let fits = unsafe {
            ((*handle).shape == self.shape) & ((*handle).tokens == self.tokens) & ((*handle).top_k == self.top_k)
        };
        fits.then_some(handle)
    }

    #[inline(always)]
    unsafe fn header(&self, handle: Option<*mut Handle>, step: u64) -> Header {
        // SAFETY: a handle is readable. The other ranks refuse the step of one that does not fit.
        let dispatch = unsafe { handle.map_or(0, |handle| (*handle).step) };
        Header { step, call: Header::COMBINE, dispatch, shape: self.shape, tokens: 0, top_k: 0 }
    }

    /// Where the result of one choice is, and its weight's bits. A result that should have come and has not gets the
    /// weight NaN, so that it cannot pass unnoticed.
    #[inline(always)]
    unsafe fn term(
        &self,
        on: Step,
        (layout, handle): (Layout, *mut Handle),
        step: u64,
        token: u32,
        choice: u32,
    ) -> Choice {
        let absent = |weight: f32| Choice { address: 0, details: [weight.to_bits(), 0] };
        // SAFETY: the choice is in the arrays and the handle, and the handle's expert is found to exist.
        unsafe {
            let nth = (token * self.top_k + choice) as usize;
            // Volatile, so that they are made side by side.
            let (id, weight) = (self.expert_ids.add(nth).read_volatile(), self.weights.add(nth).read_volatile());
            let record = layout.choice(handle, token, choice).read_volatile();
            if id == -1 {
                return absent(0.0);
            } else if (id != (record & 0xffff).into()) | (id >= self.shape.experts.into()) {
                if record != BAD_EXPERT {
                    on.report(Failure::OtherExpert { token, id: clamped(id) });
                }
                return absent(f32::NAN);
            }
            let (rank, local) = divide(id as u32, layout.local_experts);
            if (record & NOT_SENT != 0) | !on.is_here(rank) {
                if on.head().may_shrink != 0 {
                    return absent(0.0);
                }
                on.report(Failure::Masked { rank });
                return absent(f32::NAN);
            }
            let address =
                on.inbound(step, rank) + layout.row(layout.result_row(token, local, (record >> 16) % MAX_TOP_K));
            Choice { address, details: [weight.to_bits(), 0] }
        }
    }

    /// The weighted sum of one vector of the `nth` token of a batch.
    #[inline(always)]
    unsafe fn sum(&self, on: Step, nth: u32, vector: u32) -> [u32; 4] {
        let mut sums = [[0.0_f32; 2]; 4];
        for first in strided(0, self.top_k, TERMS as u32) {
            let (mut weights, mut loaded) = ([0.0; TERMS], [[0; 4]; TERMS]);
            for i in 0..TERMS {
                // SAFETY: the block has noted all `MAX_TOP_K` choices, and a row that it names has been sent.
                unsafe {
                    let Choice { address, details: [weight, _] } = *on.choice(nth, first + i as u32);
                    weights[i] = f32::from_bits(weight);
                    if address != 0 {
                        loaded[i] = sys::load_vector(address + u64::from(vector) * 16);
                    }
                }
            }
            for pair in 0..4 {
                for i in 0..TERMS {
                    let [low, high] = widen(loaded[i][pair]);
                    sums[pair] =
                        [multiply_add(weights[i], low, sums[pair][0]), multiply_add(weights[i], high, sums[pair][1])];
                }
            }
        }
        let narrow = |[low, high]: [f32; 2]| to_bf16(low) | to_bf16(high) << 16;
        [narrow(sums[0]), narrow(sums[1]), narrow(sums[2]), narrow(sums[3])]
    }
}

kernel! {
    /// Sends each expert's results to the ranks of their tokens.
    fn send(on, operands: CombineFrom) as peal_ep_combine_send {
        let CombineFrom(call, region) = operands;
        let (layout, handle) = (Layout::new(call.shape, on.ranks), call.handle());
        if handle.is_none() & on.block.leads() {
            on.report(Failure::OtherHandle);
        }
        // The block's share of the routes.
        let (all, routes) = (handle.map_or(0, |handle| (*handle).routes), layout.routes(call.handle.cast_mut().cast()));
        let (each, more) = divide(all, on.blocks);
        let (routes, share) = (routes.add((on.nth_block * each + on.nth_block.min(more)) as usize), each + u32::from(on.nth_block < more));
        on.prefetch(routes, share * size_of::<Route>() as u32);
        let header = call.header(handle, 0);
        let step = on.begin_send();
        on.send_headers(Header { step, ..header }, 0, |_, _| {});

        let ((warp, warps), vectors, bytes) = (on.warp_position(), call.shape.hidden / 8, layout.row_bytes());
        let (pieces, is_in_place) = (vectors.div_ceil(LOADS as u32 * LANES), *region != LocalHandle::default());
        for first in strided(0, share, BATCH * MAX_TOP_K) {
            let count = (share - first).min(BATCH * MAX_TOP_K);
            for nth in on.each(count) {
                let Route { from, to } = *routes.add((first + nth) as usize);
                let (rank, offset) = (to >> 24, layout.row(to & 0xff_ffff));
                let is_copied = on.is_here(rank) & (on.is_mapped(rank) | !is_in_place);
                let address = if is_copied { on.outbound(step, rank, rank) + offset } else { 0 };
                *on.choice(0, nth) = Choice { address, details: [from, to] };
            }
            on.block.sync();
            for item in strided(warp, count * pieces, warps) {
                let (nth, piece) = divide(item, pieces);
                let (Choice { address, details: [from, _] }, first) = (*on.choice(0, nth), piece * LOADS as u32 * LANES + on.warp.rank());
                if address != 0 {
                    let loaded = load_row::<LOADS>(call.x as u64 + u64::from(from) * bytes, first, vectors);
                    store_row(address, first, vectors, &loaded);
                }
            }
            on.block.sync();
            for nth in strided(warp, if on.is_staged() { count } else { 0 }, warps) {
                let [from, to] = (*on.choice(0, nth)).details;
                let (rank, offset) = (to >> 24, layout.row(to & 0xff_ffff));
                if on.is_here(rank) & !on.is_mapped(rank) {
                    let staged = (on.head().staging.handle, on.slot(step, rank) + offset);
                    on.put(step, rank, offset, if is_in_place { (*region, u64::from(from) * bytes) } else { staged }, bytes);
                }
            }
            on.block.sync();
        }
        on.end_send(step);
    }
}

kernel! {
    /// Sums the results for each of this rank's tokens.
    fn receive(on, call: Combine) as peal_ep_combine_receive {
        let (layout, handle, choices) = (Layout::new(call.shape, on.ranks), call.handle(), call.tokens * call.top_k);
        on.prefetch(call.expert_ids, choices * size_of::<i64>() as u32);
        on.prefetch(call.weights, choices * size_of::<f32>() as u32);
        let step = on.begin_receive(call.header(handle, 0));
        let vectors = call.shape.hidden / 8;
        for (first, count) in on.batches(call.tokens) {
            for nth in on.each(count * MAX_TOP_K) {
                let (nth, choice) = (nth / MAX_TOP_K, nth % MAX_TOP_K);
                *on.choice(nth, choice) = match handle {
                    None => Choice { address: 0, details: [f32::NAN.to_bits(), 0] },
                    Some(_) if choice >= call.top_k => Choice { address: 0, details: [0; 2] },
                    Some(handle) => call.term(on, (layout, handle), step, first + nth * on.blocks, choice),
                };
            }
            on.block.sync();
            for item in on.each(count * vectors) {
                let (nth, vector) = divide(item, vectors);
                let row = call.out as u64 + u64::from(first + nth * on.blocks) * layout.row_bytes();
                sys::store_vector(row + u64::from(vector) * 16, call.sum(on, nth, vector));
            }
            on.block.sync();
        }
    }
}
