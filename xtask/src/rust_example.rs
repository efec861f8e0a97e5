//! Builds `examples/rust`, which stands outside the workspace, in a copy as a user would.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use crate::process::Run;
use crate::{tools, workspace};

/// The example's folder.
pub fn folder() -> PathBuf {
    workspace::root().join("examples/rust")
}

/// Cargo in a copy of the example. With the checkout's versions and profile, what that has built serves here too.
pub fn cargo(arguments: &str) -> Result<Command> {
    let copy = workspace::target().join("rust-example");
    let checkout = format!("\"{}/", workspace::root().display());
    for file in workspace::files_in(&folder(), &["rs", "toml"])? {
        let text = workspace::read(&file)?.replace("\"../../", &checkout);
        workspace::write_if_changed(&copy.join(file.strip_prefix(folder())?), &text)?;
    }
    workspace::write_if_changed(&copy.join(".cargo/config.toml"), &workspace::dev_profile(&["peal-device"])?)?;
    fs::copy(workspace::root().join("Cargo.lock"), copy.join("Cargo.lock"))?;

    let mut cargo = workspace::cargo(arguments);
    cargo.current_dir(copy).arg("--target-dir").arg(workspace::target());
    cargo.env(tools::RUST_LIBRARY_VARIABLE, tools::rust_src()?.join(tools::RUST_LIBRARY));
    Ok(cargo)
}

/// Builds the program, and returns its path.
pub fn build() -> Result<PathBuf> {
    cargo("build --quiet")?.run()?;
    Ok(workspace::target().join("debug/peal-rust-example"))
}
