//! The example in Rust. Running it takes a GPU, and is left to the bundle.

use std::path::Path;

use anyhow::{Context, Result};

use crate::process::Run;
use crate::tally::Tally;
use crate::{ptx, rust_example};

/// The build script inherits clippy, so this lints the kernel too.
pub fn check(tally: &mut Tally) -> Result<()> {
    let mut clippy = rust_example::cargo("clippy --quiet --message-format json-render-diagnostics")?;
    let messages = clippy.args(["--", "-Dwarnings"]).read()?;
    let scripts = messages.lines().filter_map(|line| serde_json::from_str::<serde_json::Value>(line).ok());
    let mut modules = scripts.filter_map(|script| Some(Path::new(script["out_dir"].as_str()?).join("kernels.ptx")));
    let module = modules.find(|module| module.exists()).context("the Rust example's build left no PTX")?;
    tally.check("the Rust example", ptx::assemble(&module));
    Ok(())
}
