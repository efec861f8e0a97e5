//! Loom models of the code that peal ships. They are in `tests/`, and empty unless built like this:
//!
//! ```sh
//! RUSTFLAGS="--cfg loom" cargo test -p loom-tests --target-dir target/loom
//! ```
