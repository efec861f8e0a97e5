//! The formats that travel between contexts, one a file.

mod address;
pub mod control;
pub(crate) mod cursor;
pub(crate) mod envelope;
mod token;

pub use address::{Address, PathSet};
pub use token::Token;
