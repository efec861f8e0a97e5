//! What `cargo xtask` does.

pub mod arm;
pub mod bundle;
pub mod chart;
pub mod cuda_std;
pub mod debian;
pub mod frozen;
pub mod fuzz;
pub mod guest;
pub mod header;
pub mod install;
pub mod model_nic;
pub mod process;
pub mod ptx;
pub mod rust_example;
pub mod tally;
pub mod tcp_bench;
pub mod test;
pub mod tools;
pub mod valgrind;
pub mod workspace;
