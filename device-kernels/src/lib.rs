//! The device side of peal: all that a posting thread runs.
#![no_std]

mod status;

pub use status::Status;
