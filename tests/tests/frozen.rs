//! The Rust programs that earlier releases froze.

#[path = "../frozen/0.1/crates.rs"]
mod release_0_1;
