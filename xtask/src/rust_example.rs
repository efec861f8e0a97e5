//! Builds the examples in Rust, which stand outside the workspace, in copies as a user would.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::process::Run;
use crate::{tools, workspace};

fn folder(example: &str) -> PathBuf {
    workspace::root().join("examples").join(example)
}

/// Copies an example's crate, with its paths pointed at the checkout. `edit` gets each file's name and text.
pub fn copy(example: &str, to: &Path, edit: impl Fn(&str, String) -> String) -> Result<()> {
    copy_crate(&folder(example), to, edit)
}

/// The same for any crate that lies two folders deep.
pub fn copy_crate(from: &Path, to: &Path, edit: impl Fn(&str, String) -> String) -> Result<()> {
    let checkout = format!("\"{}/", workspace::root().display());
    for file in workspace::files_in(from, &["rs", "toml", "lock"])? {
        let (name, text) = (file.strip_prefix(from)?, workspace::read(&file)?.replace("\"../../", &checkout));
        workspace::write_if_changed(&to.join(name), &edit(&name.to_string_lossy(), text))?;
    }
    Ok(())
}

/// Copies `examples/rust`. With the checkout's versions and profile, what that has built serves the copy too.
pub fn copy_with_lock(to: &Path) -> Result<()> {
    copy("rust", to, |_, text| text)?;
    workspace::write_if_changed(&to.join(".cargo/config.toml"), &workspace::dev_profile(&["peal-device"])?)?;
    fs::copy(workspace::root().join("Cargo.lock"), to.join("Cargo.lock"))?;
    Ok(())
}

/// Cargo in a copy of `examples/rust`.
pub fn cargo(arguments: &str) -> Result<Command> {
    let copy = workspace::target().join("rust-example");
    copy_with_lock(&copy)?;
    let mut cargo = workspace::cargo(arguments);
    cargo.current_dir(copy).arg("--target-dir").arg(workspace::target());
    cargo.env(tools::RUST_LIBRARY_VARIABLE, tools::rust_src()?.join(tools::RUST_LIBRARY));
    Ok(cargo)
}

/// Builds the host program of both, and returns its path.
pub fn build() -> Result<PathBuf> {
    cargo("build --quiet")?.run()?;
    Ok(workspace::target().join("debug/peal-rust-example"))
}
