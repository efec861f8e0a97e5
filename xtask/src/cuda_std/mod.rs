//! Builds `examples/rust-cuda` with rustc's own back end, because rust-cuda's is in no registry.
//!
//! The build is of a copy of the example, with stand-ins for the attribute and the functions that rust-cuda's back end
//! provides, and of a copy of the registry's `cuda_std`, without the language features that rustc has dropped.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::process::Run;
use crate::{ptx, rust_example, workspace};

/// The changes to `cuda_std`: a file, text that it must hold, and what replaces that.
const EDITS: &[(&str, &str, &str)] = &[
    ("src/lib.rs", "        register_attr,\n", ""),
    ("src/lib.rs", "        asm,\n", ""),
    ("src/lib.rs", "register_attr(nvvm_internal)", "allow(warnings)"),
    (
        "src/lib.rs",
        "extern crate alloc;",
        "extern crate alloc;\nmacro_rules! asm { ($($all:tt)*) => { core::arch::asm!($($all)*) } }",
    ),
    // Dynamic shared memory becomes an undefined symbol, which the build refuses.
    ("src/shared.rs", "#[nvvm_internal(addrspace(3))]", ""),
];

const ATTRIBUTE_MANIFEST: &str = "[package]\nname = \"nvvm_internal\"\nedition = \"2024\"\n[lib]\nproc-macro = true\n";
const FEATURES: &str = "#![feature(abi_ptx, stdarch_nvptx)] ";

/// [`ptx::cargo`] for the example.
pub fn cargo(subcommand: &str, package: &str) -> Result<Command> {
    cargo_with(subcommand, package, "")
}

/// The same, with more source at the end of the example's.
pub fn cargo_with(subcommand: &str, package: &str, more: &str) -> Result<Command> {
    // Checks that run side by side use different subcommands, and so different copies.
    let folder = workspace::target().join("rust-cuda").join(subcommand);
    let (example, attribute, cuda_std) =
        (folder.join("example"), folder.join("nvvm_internal"), folder.join("cuda_std"));

    workspace::write_if_changed(&attribute.join("Cargo.toml"), ATTRIBUTE_MANIFEST)?;
    workspace::write_if_changed(&attribute.join("src/lib.rs"), include_str!("nvvm_internal.rs.in"))?;
    let profile = workspace::manifest_tables(|table| table == "profile.gpu")?;
    rust_example::copy("rust-cuda", &example, |name, text| match name {
        "Cargo.toml" => format!("{text}\n[dependencies.nvvm_internal]\npath = \"../nvvm_internal\"\n\n{profile}"),
        // The features share the first line, so that messages give the example's own line numbers.
        "src/lib.rs" => [FEATURES, &text, include_str!("nvvm.rs.in"), more].concat(),
        _ => text,
    })?;
    copy_edited(&registry_source(&example)?, &cuda_std)?;

    let mut cargo = ptx::cargo(subcommand, package)?;
    cargo.current_dir(example).args(["--config", "patch.crates-io.cuda_std.path = \"../cuda_std\""]);
    cargo.env("CUDA_ARCH", ptx::ARCHITECTURE.replace("sm_", "") + "0");
    Ok(cargo)
}

/// Where Cargo has unpacked the `cuda_std` that a crate depends on.
fn registry_source(user: &Path) -> Result<PathBuf> {
    let metadata = workspace::cargo("metadata --quiet --format-version 1").current_dir(user).read()?;
    let metadata: serde_json::Value = serde_json::from_str(&metadata)?;
    let package = metadata["packages"].as_array().into_iter().flatten().find(|package| package["name"] == "cuda_std");
    let folder = package.and_then(|package| Path::new(package["manifest_path"].as_str()?).parent());
    Ok(folder.context("the example does not depend on cuda_std")?.to_owned())
}

fn copy_edited(from: &Path, to: &Path) -> Result<()> {
    for file in workspace::files_in(from, &["rs", "toml"])? {
        let name = file.strip_prefix(from)?;
        let mut text = workspace::read(&file)?.replace("\r\n", "\n");
        for (_, old, new) in EDITS.iter().filter(|(edited, ..)| name == Path::new(edited)) {
            ensure!(text.contains(old), "{} does not hold {old:?}", file.display());
            text = text.replace(old, new);
        }
        workspace::write_if_changed(&to.join(name), &text)?;
    }
    Ok(())
}
