//! What `cargo xtask` does.

pub mod header;
pub mod process;
pub mod ptx;
pub mod tools;
pub mod workspace;
