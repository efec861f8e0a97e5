//! GPU-initiated communication: the host core.
#![cfg_attr(not(any(feature = "std", test)), no_std)]

extern crate alloc;

#[doc(hidden)]
pub mod cache;
mod error;
mod identity;
mod mode;
#[cfg(feature = "std")]
mod sync;

pub use error::{Error, Result};
#[doc(hidden)]
pub use identity::Identity;
pub use mode::Mode;
pub use peal_device::Status;
