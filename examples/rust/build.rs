//! Builds `src/lib.rs` a second time, for the GPU, into `$OUT_DIR/kernels.ptx`.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

const TARGET: &str = "nvptx64-nvidia-cuda";

const FLAGS: &[&str] = &[
    "-Ctarget-cpu=sm_75",
    // LLVM does not read peal's `asm!`, and would declare too old a version of PTX.
    "-Ctarget-feature=+ptx83",
];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=Cargo.toml");
    if env::var("TARGET")? == TARGET {
        return Ok(());
    }
    let folder = PathBuf::from(env::var("OUT_DIR")?);
    let ptx = folder.join("kernels.ptx");

    let mut cargo = Command::new(env::var("CARGO")?);
    cargo.args(["rustc", "--lib", "--crate-type=staticlib", "--profile=gpu", "-Zbuild-std=core", "--target", TARGET]);
    cargo.arg("--target-dir").arg(&folder).arg("--").arg(format!("--emit=asm={}", ptx.display()));
    // This lets a stable compiler take the GPU target's unstable features.
    cargo.env("RUSTC_BOOTSTRAP", "1").env("CARGO_ENCODED_RUSTFLAGS", FLAGS.join("\x1f"));
    if !cargo.status()?.success() {
        return Err("the kernels did not build; they need `rustup component add rust-src`".into());
    }

    // Cargo lists the sources of the kernels and of their path dependencies. Without peal-device's, a change there
    // would leave old kernels beside a new host. A registry's crates change only with the lock file.
    let library = env::var("CARGO_PKG_NAME")?.replace('-', "_");
    let rule = fs::read_to_string(folder.join(format!("{TARGET}/gpu/lib{library}.d")))?;
    let (_, sources) = rule.trim().split_once(": ").ok_or("Cargo listed no sources of the kernels")?;
    for source in sources.replace("\\ ", "\0").split(' ') {
        println!("cargo::rerun-if-changed={}", source.replace('\0', " "));
    }
    if Path::new("Cargo.lock").exists() {
        println!("cargo::rerun-if-changed=Cargo.lock");
    }

    // Nothing is linked to the module later, so this would fail only on a GPU. `==` on slices is the usual cause.
    match fs::read_to_string(&ptx)?.lines().find(|line| line.starts_with(".extern .func")) {
        Some(line) => Err(format!("the kernels call a function that no GPU has: {line}").into()),
        None => Ok(()),
    }
}
