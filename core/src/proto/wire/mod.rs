//! The formats that travel between contexts, one a file.

mod address;
pub mod control;
pub(crate) mod cursor;
pub(crate) mod envelope;
pub mod frame;
pub mod key;
pub mod notification;
pub mod share;
mod token;

pub use address::{Address, PathSet};
pub use token::Token;
