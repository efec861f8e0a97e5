//! Dispatch. A token goes once to each rank that has any of its experts, and that rank copies it to each of them.

mod receive;
mod send;

use core::ffi::c_void;

use crate::kernel;
use crate::layout::{GROUP, Header, Shape};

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

/// The operands of a dispatch. With R ranks, each has L experts, and each expert has room for C = R × `max_tokens`
/// rows.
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

/// In a slot's table, a choice that names no expert.
const NOT_CHOSEN: u16 = u16::MAX;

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
}

kernel!("Sends each token to the ranks of its experts.", Dispatch::send as peal_ep_dispatch_send);
kernel!("Gives each expert the tokens that the ranks have sent it.", Dispatch::receive as peal_ep_dispatch_receive);
