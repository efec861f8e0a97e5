//! Combine. Each expert's results go back whole, and the token's own rank sums them in 32 bits and rounds once.

use core::ffi::c_void;

use peal_device::{LocalHandle, Team};

use crate::failure::{Failure, clamped};
use crate::layout::{BAD_EXPERT, Handle, Header, Layout, MAX_TOP_K, NOT_SENT, Route, Shape};
use crate::numbers::{to_bf16, widen};
use crate::step::{Choice, LOADS, Step, load_row, store_row};
use crate::sys::{self, LANES};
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
    unsafe fn header(&self, step: u64) -> Header {
        // SAFETY: a handle is readable. The other ranks refuse the step of one that does not fit.
        let dispatch = unsafe { self.handle().map_or(0, |handle| (*handle).step) };
        Header { step, call: Header::COMBINE, dispatch, shape: self.shape, tokens: 0, top_k: 0 }
    }

    /// Where the result of one choice is, and its weight's bits. A result that should have come and has not gets the
    /// weight NaN, so that it cannot pass unnoticed.
    #[inline(always)]
    unsafe fn term(&self, on: Step, layout: Layout, step: u64, token: u32, choice: u32) -> Choice {
        let absent = |weight: f32| Choice { address: 0, details: [weight.to_bits(), 0] };
        // SAFETY: the choice is found to be in the arrays and the handle, and the handle's expert to exist.
        unsafe {
            let Some(handle) = self.handle() else { return absent(f32::NAN) };
            let nth = (token * self.top_k + choice) as usize;
            if choice >= self.top_k || *self.expert_ids.add(nth) == -1 {
                return absent(0.0);
            }
            let (id, weight, record) =
                (*self.expert_ids.add(nth), *self.weights.add(nth), *layout.choice(handle, token, choice));
            if (id != (record & !NOT_SENT).into()) | (id >= self.shape.experts.into()) {
                if record != BAD_EXPERT {
                    on.report(Failure::OtherExpert { token, id: clamped(id) });
                }
                return absent(f32::NAN);
            }
            let (rank, local) = divide(id as u32, layout.local_experts);
            if (record & NOT_SENT != 0) | !on.is_here(rank) {
                return absent(if (*on.state).may_shrink != 0 { 0.0 } else { f32::NAN });
            }
            let mut first = choice;
            for earlier in (0..choice).rev() {
                if *layout.choice(handle, token, earlier) == record {
                    first = earlier;
                }
            }
            let address = on.inbound(step, rank) + layout.row(layout.result_row(token, local, first));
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
                    sums[pair] = [sums[pair][0] + weights[i] * low, sums[pair][1] + weights[i] * high];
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
        let (layout, step) = (Layout::new(call.shape, on.ranks), on.begin_send());
        let handle = call.handle();
        if handle.is_none() & on.block.leads() {
            on.report(Failure::OtherHandle);
        }
        on.send_headers(call.header(step), 0, |_, _| {});
        let (count, bytes) = (call.shape.hidden / 8, layout.row_bytes());
        for nth in on.each_of_grid(handle.map_or(0, |handle| (*handle).routes)) {
            let Route { from, to } = *layout.routes(call.handle.cast_mut().cast()).add(nth as usize);
            let (rank, offset, from) = (to >> 24, layout.row(to & 0xff_ffff), u64::from(from) * bytes);
            if !on.is_here(rank) {
                continue;
            }
            let (is_mapped, mut source) = (on.is_mapped(rank), (*region, from));
            if is_mapped | (*region == LocalHandle::default()) {
                let row = on.outbound(step, rank, rank) + offset;
                for first in strided(on.warp.rank(), count, LOADS as u32 * LANES) {
                    store_row(row, first, count, &load_row::<LOADS>(call.x as u64 + from, first, count));
                }
                source = ((*on.state).staging.handle, on.slot(step, rank) + offset);
            }
            if !is_mapped {
                on.put(step, rank, offset, source, bytes);
            }
        }
        on.end_send(step);
    }
}

kernel! {
    /// Sums the results for each of this rank's tokens.
    fn receive(on, call: Combine) as peal_ep_combine_receive {
        let (layout, step) = (Layout::new(call.shape, on.ranks), on.begin_receive(call.header(0)));
        let vectors = call.shape.hidden / 8;
        for (first, count) in on.batches(call.tokens) {
            for nth in on.each(count * MAX_TOP_K) {
                let (nth, choice) = (nth / MAX_TOP_K, nth % MAX_TOP_K);
                *on.choice(nth, choice) = call.term(on, layout, step, first + nth * on.blocks, choice);
            }
            on.block.sync();
            for item in on.each(count * vectors) {
                let (nth, vector) = divide(item, vectors);
                let row = call.out as u64 + u64::from(first + nth * on.blocks) * layout.row_bytes();
                sys::store_vector(row + u64::from(vector) * 16, call.sum(on, nth, vector));
            }
            on.block.sync();
        }
        on.end_receive(step);
    }
}
