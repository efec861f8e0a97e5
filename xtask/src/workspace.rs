//! The checkout: its folders, its toolchain and its files.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use crate::process::Run;

/// The release, which all crates share.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The top of the checkout.
pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is a folder of the checkout")
}

/// Cargo's build folder.
pub fn target() -> PathBuf {
    root().join(env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()))
}

/// Cargo at the top of the checkout, with these space-separated arguments.
pub fn cargo(arguments: &str) -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.current_dir(root()).args(arguments.split_whitespace());
    // What `cargo run` says about xtask would make build scripts that watch these variables run again.
    for (name, _) in env::vars_os() {
        if name.to_str().is_some_and(|name| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_")) {
            cargo.env_remove(name);
        }
    }
    cargo
}

/// The checkout's `dev` profile as TOML, with the overrides for only these of its own packages.
pub fn dev_profile(packages: &[&str]) -> Result<String> {
    manifest_tables(|table| match table.strip_prefix("profile.dev.package.") {
        Some(package) => package == "\"*\"" || packages.contains(&package),
        None => table == "profile.dev",
    })
}

/// The tables of the checkout's manifest that have wanted names, as TOML.
pub fn manifest_tables(is_wanted: impl Fn(&str) -> bool) -> Result<String> {
    let manifest = read(&root().join("Cargo.toml"))?;
    let tables = manifest.split("\n[").filter(|table| table.split(']').next().is_some_and(&is_wanted));
    Ok(tables.map(|table| format!("[{table}\n")).collect())
}

/// The compiler's release, such as `1.95.0`.
pub fn rustc_release() -> Result<String> {
    let version = Command::new("rustc").arg("--version").read()?;
    Ok(version.split(' ').nth(1).context("rustc printed no version")?.to_owned())
}

/// A text file's contents.
pub fn read(path: &Path) -> Result<String> {
    fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))
}

/// Writes a file, but leaves one that is already right alone, so that nothing is rebuilt for it.
pub fn write_if_changed(path: &Path, text: &str) -> Result<()> {
    if read(path).is_ok_and(|old| old == text) {
        return Ok(());
    }
    fs::create_dir_all(path.parent().context("a file needs a folder")?)?;
    fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))
}

/// The files under a folder that have one of these extensions, or all of them, in order. Hidden folders and build
/// folders are left out.
pub fn files_in(folder: &Path, extensions: &[&str]) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder).with_context(|| format!("cannot list {}", folder.display()))? {
        let entry = entry?;
        let (path, kind) = (entry.path(), entry.file_type()?);
        let wanted = |extension: &&str| path.extension().is_some_and(|actual| actual == *extension);
        if kind.is_file() && (extensions.is_empty() || extensions.iter().any(wanted)) {
            files.push(path);
        } else if kind.is_dir()
            && entry.file_name() != "target"
            && !entry.file_name().to_string_lossy().starts_with('.')
        {
            files.extend(files_in(&path, extensions)?);
        }
    }
    files.sort();
    Ok(files)
}

/// The rows of a table that have these names, or all rows if there are no names.
pub fn select<'a, T>(table: &'a [T], name: fn(&T) -> &str, wanted: &[String]) -> Result<Vec<&'a T>> {
    let known: Vec<_> = table.iter().map(name).collect();
    for wanted in wanted {
        ensure!(known.contains(&wanted.as_str()), "`{wanted}` is not one of: {}", known.join(", "));
    }
    Ok(table.iter().filter(|row| wanted.is_empty() || wanted.iter().any(|wanted| wanted == name(row))).collect())
}
