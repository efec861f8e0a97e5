//! Expert dispatch and combine on peal, in the shapes of DeepEP's low-latency calls, on every path.
//!
//! ```
//! use peal_ep::{Buffer, Combine, Dispatch, Format, Shape};
//! use std::ptr::null_mut;
//!
//! let mut config = peal::Config::default();
//! config.device = peal::Device::Cpu;
//! let (context, shape) = (peal::Context::new(&config)?, Shape { max_tokens: 1, hidden: 128, experts: 2 });
//! let alone = |mine: &[u8], all: &mut [u8]| Ok(all.copy_from_slice(mine));
//! let mut buffer = Buffer::new(&context, 0, 1, peal_ep::buffer_bytes(shape, 1)?, false, alone)?;
//!
//! // One token of ones goes to both experts, which return it as it came.
//! let (x, rows, out) = (context.alloc(256)?, context.alloc(512)?, context.alloc(256)?);
//! x.write(0, &0x3f80_u16.to_ne_bytes().repeat(128))?;
//! let handle = context.alloc(buffer.handle_bytes(shape)?)?;
//! let (ids, weights, mut counts) = ([1_i64, 0], [0.5_f32, 1.5], [0_i32; 2]);
//! let [x, rows, sums, handle] = [&x, &rows, &out, &handle].map(|region| region.as_ptr().cast());
//! let (tokens, top_k, expert_ids, format) = (1, 2, ids.as_ptr(), Format::Bf16);
//! // SAFETY: the arrays have the shape's sizes.
//! unsafe {
//!     let (received, scales, counts) = (rows, null_mut(), counts.as_mut_ptr());
//!     let call = Dispatch { shape, format, tokens, top_k, x, expert_ids, received, scales, counts, handle };
//!     let sent = buffer.dispatch(&call, null_mut())?;
//!     buffer.receive(sent, null_mut())?;
//!     let call = Combine { shape, tokens, top_k, x: rows, expert_ids, weights: weights.as_ptr(), handle, out: sums };
//!     let sent = buffer.combine(&call, null_mut())?;
//!     buffer.receive(sent, null_mut())?;
//! }
//! let mut first = [0; 2];
//! out.read(0, &mut first)?;
//! assert_eq!((counts, u16::from_ne_bytes(first)), ([1, 1], 0x4000));
//! # Ok::<(), peal::Error>(())
//! ```

mod buffer;
mod checks;
mod gpu;
mod membership;

pub use buffer::{Buffer, Sent};
pub use membership::AllGather;
pub use peal_ep_kernels::combine::Combine;
pub use peal_ep_kernels::dispatch::{Dispatch, Format};
use peal_ep_kernels::layout::SIGNAL_BYTES;
pub use peal_ep_kernels::layout::Shape;

/// A `cudaStream_t`.
pub type Stream = *mut std::ffi::c_void;

/// The least that a [`Buffer`] needs for calls of this shape. A rank with any peer that is not mapped allocates as much
/// again, for staging.
pub fn buffer_bytes(shape: Shape, ranks: u32) -> peal::Result<u64> {
    Ok(SIGNAL_BYTES + 2 * u64::from(ranks) * checks::layout(shape, ranks)?.slot_bytes())
}
