//! Combine. Each expert's results go back whole, and the token's own rank sums them in 32 bits and rounds once.

use core::ffi::c_void;

use peal_device::{LocalHandle, Team};

use crate::block::{BATCH, Choice, Step};
use crate::failure::{Failure, clamped};
use crate::layout::{BAD_EXPERT, Handle, Header, Layout, MAX_TOP_K, NOT_SENT, Route, Shape};
use crate::numbers::{to_bf16, widen};
use crate::rows::{LOADS, load_row, store_row};
use crate::sys::{self, LANES, multiply_add};
use crate::{Divisor, kernel, strided};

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
        (layout, experts, handle): (Layout, Divisor, *mut Handle),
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
            let (rank, local) = experts.divide(id as u32);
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

    #[inline(always)]
    unsafe fn receive(&self, on: Step) {
        let (layout, choices) = (Layout::new(self.shape, on.ranks), self.tokens * self.top_k);
        on.prefetch(self.expert_ids, choices * size_of::<i64>() as u32);
        on.prefetch(self.weights, choices * size_of::<f32>() as u32);
        let (experts, vectors) = (Divisor::new(layout.local_experts), Divisor::new(self.shape.hidden / 8));
        // SAFETY: the whole block makes each call that synchronises, and the barriers keep the batches' notes apart.
        unsafe {
            let (handle, batches) = (self.handle(), on.batches(self.tokens));
            let step = on.begin_receive(self.header(handle, 0));
            for (first, count) in batches {
                for (nth, choice) in on.each_choice(count) {
                    *on.choice(nth, choice) = match handle {
                        None => Choice { address: 0, details: [f32::NAN.to_bits(), 0] },
                        Some(_) if (nth >= count) | (choice >= self.top_k) => Choice::NONE,
                        Some(handle) => self.term(on, (layout, experts, handle), step, first + nth * on.blocks, choice),
                    };
                }
                on.block.sync();
                for item in on.each(count * vectors.value) {
                    let (nth, vector) = vectors.divide(item);
                    let row = self.out as u64 + u64::from(first + nth * on.blocks) * layout.row_bytes();
                    sys::store_vector::<false>(row + u64::from(vector) * 16, self.sum(on, nth, vector));
                }
                on.block.sync();
            }
        }
    }
}

impl CombineFrom {
    #[inline(always)]
    unsafe fn send(&self, on: Step) {
        let (call, layout) = (&self.0, Layout::new(self.0.shape, on.ranks));
        let pieces = Divisor::new((call.shape.hidden / 8).div_ceil(LOADS as u32 * LANES));
        // SAFETY: the whole block is here, and its share is among the routes of a handle that fits.
        unsafe {
            let handle = call.handle();
            if handle.is_none() & on.block.leads() {
                on.report(Failure::OtherHandle);
            }
            let (each, more) = Divisor::new(on.blocks).divide(handle.map_or(0, |handle| (*handle).routes));
            let (start, share) = (on.nth_block * each + on.nth_block.min(more), each + u32::from(on.nth_block < more));
            let routes = layout.routes(call.handle.cast_mut().cast()).add(start as usize);
            on.prefetch(routes, share * size_of::<Route>() as u32);
            let (header, step) = (call.header(handle, 0), on.begin_send());
            on.send_headers(Header { step, ..header }, 0, |_| {});
            for first in strided(0, share, BATCH * MAX_TOP_K) {
                let count = (share - first).min(BATCH * MAX_TOP_K);
                self.send_batch(on, (layout, pieces), step, routes.add(first as usize), count);
            }
            on.end_send(step);
        }
    }

    /// Sends the results of so many routes, for which the block's notes have room. It synchronises.
    #[inline(always)]
    unsafe fn send_batch(
        &self,
        on: Step,
        (layout, pieces): (Layout, Divisor),
        step: u64,
        routes: *const Route,
        count: u32,
    ) {
        let (Self(call, region), (warp, warps)) = (self, on.warp_position());
        let (vectors, bytes, is_in_place) =
            (call.shape.hidden / 8, layout.row_bytes(), *region != LocalHandle::default());
        let destination = |to: u32| (to >> 24, layout.row(to & 0xff_ffff));
        // SAFETY: a dispatch of these sizes wrote the routes, and the barriers keep the uses of the notes apart.
        unsafe {
            for nth in on.each(count) {
                let Route { from, to } = *routes.add(nth as usize);
                let (rank, offset) = destination(to);
                let is_copied = on.is_here(rank) & (on.is_mapped(rank) | !is_in_place);
                let address = if is_copied { on.outbound(step, rank, rank) + offset } else { 0 };
                *on.choice(0, nth) = Choice { address, details: [from, to] };
            }
            on.block.sync();
            for item in strided(warp, count * pieces.value, warps) {
                let (nth, piece) = pieces.divide(item);
                let Choice { address, details: [from, _] } = *on.choice(0, nth);
                let (result, first) =
                    (call.x as u64 + u64::from(from) * bytes, piece * LOADS as u32 * LANES + on.warp.rank());
                if address != 0 {
                    store_row::<_, false>(address, first, vectors, &load_row::<LOADS>(result, first, vectors));
                }
            }
            on.block.sync();
            for nth in strided(warp, if on.is_staged() { count } else { 0 }, warps) {
                let [from, to] = (*on.choice(0, nth)).details;
                let (rank, offset) = destination(to);
                if on.is_here(rank) & !on.is_mapped(rank) {
                    let staged = (on.head().staging.handle, on.slot(step, rank) + offset);
                    on.put(
                        step,
                        rank,
                        offset,
                        if is_in_place { (*region, u64::from(from) * bytes) } else { staged },
                        bytes,
                    );
                }
            }
            on.block.sync();
        }
    }
}

kernel!("Sends each expert's results to the ranks of their tokens.", CombineFrom::send as peal_ep_combine_send);
kernel!("Sums the results for each of this rank's tokens.", Combine::receive as peal_ep_combine_receive);
