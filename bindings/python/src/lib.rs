//! `peal._core`: the host API in plain values. The package around it adds tensors, streams and defaults.
//!
//! Addresses and streams come as integers, so these calls are as unsafe as C's. Only the package makes them.

mod call;
mod connection;
mod context;
mod dlpack;
mod ep;
mod group;
mod lists;
mod logging;
mod memory;
mod slot;

#[pyo3::pymodule]
mod _core {
    use std::ffi::OsString;

    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        connection::Connection,
        context::Context,
        dlpack::{describe_dlpack, to_dlpack},
        ep::{ExpertBuffer, expert_bytes},
        group::{Group, Window},
        lists::{PreparedList, Request, wait_any},
        memory::{Import, Region},
    };

    #[pymodule_export]
    const ALL_CHANNELS: u32 = peal::ALL_CHANNELS;
    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    /// Runs the `peal` command, and gives its exit status.
    #[pyfunction]
    fn command(py: Python<'_>, words: Vec<OsString>) -> u8 {
        py.detach(|| peal_cli::main(words))
    }
}
