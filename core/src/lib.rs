//! GPU-initiated communication: the host core.
#![cfg_attr(not(any(feature = "std", test)), no_std)]

extern crate alloc;

mod error;
mod identity;
mod mode;

pub use error::{Error, Result};
#[doc(hidden)]
pub use identity::Identity;
pub use mode::Mode;
pub use peal_device::Status;
