//! Adds the path in `tests/toy` to a copy of the core, as the architecture page tells a contributor to, and runs the
//! conformance suite over it.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use crate::workspace::{self, cargo};

/// Each row goes into this file of the core, before the first line after `table` that closes a bracket.
struct Row {
    file: &'static str,
    table: &'static str,
    row: &'static str,
}

const ROWS: [Row; 3] = [
    Row { file: "proto/path.rs", table: "\nwith_names! {", row: "/** A toy. */ Toy = 5," },
    Row {
        file: "proto/config/table.rs",
        table: "\nsettings! {",
        row: "/** Whether queued requests go by the toy path. */ toy: Mode = Mode::Try, ModeName;",
    },
    Row {
        file: "transport/mod.rs",
        table: "const PROVIDERS",
        row: r#"{ #[path = "toy/mod.rs"] mod toy; &toy::PROVIDER },"#,
    },
];

impl Row {
    fn add_to(&self, text: &str) -> Option<String> {
        let mut at = text.find(self.table)? + 1;
        while !text[at..].trim_start_matches(' ').starts_with(['}', ']']) {
            at += text[at..].find('\n')? + 1;
        }
        Some(format!("{}{}\n{}", &text[..at], self.row, &text[at..]))
    }
}

/// Copies a folder of the checkout, with the rows that belong in its files.
fn copy(from: &str, to: &Path) -> Result<()> {
    let folder = workspace::root().join(from);
    for file in workspace::files_in(&folder, &["rs", "toml", "ptx", "c"])? {
        let (name, mut text) = (file.strip_prefix(&folder)?, workspace::read(&file)?);
        if let Some(row) = ROWS.iter().find(|row| from == "core" && name == Path::new("src").join(row.file)) {
            text = row.add_to(&text).with_context(|| format!("{} has no table `{}`", row.file, row.table.trim()))?;
        }
        workspace::write_if_changed(&to.join(name), &text)?;
    }
    Ok(())
}

/// The command that runs the suite on the toy path.
pub fn conformance() -> Result<Command> {
    let root = workspace::target().join("toy-path");
    // Cargo tells builds apart by a crate's place in its workspace, so the copies lie one folder deeper. They then
    // share the checkout's build folder, and its built dependencies.
    for name in ["core", "device-kernels", "tests"] {
        copy(name, &root.join("crates").join(name))?;
    }
    copy("tests/toy", &root.join("crates/core/src/transport/toy"))?;
    let tables =
        workspace::manifest_tables(|table| table.starts_with("workspace."))?.replace("path = \"", "path = \"crates/");
    let profile = workspace::dev_profile(&["peal-device", "peal-test-kernels"])?;
    let manifest = format!("[workspace]\nresolver = \"3\"\nmembers = [\"crates/tests\"]\n{tables}{profile}");
    workspace::write_if_changed(&root.join("Cargo.toml"), &manifest)?;
    fs::copy(workspace::root().join("Cargo.lock"), root.join("Cargo.lock"))?;
    let mut command = cargo("test --offline --package peal-tests --test conformance cpu::toy:: --target-dir");
    command.arg(workspace::target()).current_dir(root);
    Ok(command)
}

/// Clippy on the core with the toy path in it. [`conformance`] makes the copy.
pub fn clippy() -> Command {
    let mut command = cargo("clippy --quiet --offline --package peal --target-dir");
    command.arg(workspace::target()).args(["--", "-Dwarnings"]).current_dir(workspace::target().join("toy-path"));
    command
}
