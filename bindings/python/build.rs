//! Gathers what the wheel carries for C: the headers, the library and the licences.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

fn copy_folder(from: &Path, to: &Path) -> io::Result<()> {
    fs::create_dir_all(to)?;
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let (from, to) = (entry.path(), to.join(entry.file_name()));
        if from.is_dir() { copy_folder(&from, &to)? } else { fs::copy(from, to).map(drop)? }
    }
    Ok(())
}

fn main() -> io::Result<()> {
    let variable = |name| env::var_os(name).expect("Cargo sets it");
    println!("cargo::rerun-if-changed=build.rs");
    if env::var_os("CARGO_FEATURE_WHEEL").is_none() {
        return Ok(());
    }
    let (root, out) = (Path::new("../.."), PathBuf::from(variable("OUT_DIR")));
    for input in ["include", "ffi/src", "core/src", "device-kernels/src", "ep", "Cargo.lock"] {
        println!("cargo::rerun-if-changed={}", root.join(input).display());
    }
    // Cargo cannot depend on a C library. This build has its own folder, because the outer one is locked.
    let (profile, triple) = (variable("PROFILE"), variable("TARGET"));
    let target = out.ancestors().nth(3).expect("it is in the profile's folder").join("c-library");
    let mut cargo = Command::new(variable("CARGO"));
    cargo.args("rustc --locked --package peal-ffi --crate-type cdylib --target-dir".split(' ')).arg(&target);
    cargo.arg("--target").arg(&triple).args((profile == "release").then_some("--release"));
    cargo.args(["--", "-Cstrip=debuginfo", "-Clink-arg=-Wl,-soname,libpeal.so"]).current_dir(root);
    if !cargo.status()?.success() {
        return Err(io::Error::other("the C library did not build"));
    }
    fs::create_dir_all(out.join("lib"))?;
    fs::copy(target.join(triple).join(profile).join("libpeal.so"), out.join("lib/libpeal.so"))?;
    for licence in ["LICENSE-MIT", "LICENSE-APACHE"] {
        fs::copy(root.join(licence), out.join(licence))?;
    }
    copy_folder(&root.join("include"), &out.join("include"))
}
