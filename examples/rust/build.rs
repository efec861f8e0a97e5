//! Builds `src/lib.rs` a second time, for the GPU, into `$OUT_DIR/kernels.ptx`.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

const TARGET: &str = "nvptx64-nvidia-cuda";

const FLAGS: &[&str] = &[
    "-Ctarget-cpu=sm_75",
    // LLVM does not read peal's `asm!`, and would declare too old a version of PTX.
    "-Ctarget-feature=+ptx83",
    // Jump threading copies warp instructions into divergent branches.
    "-Zmir-enable-passes=-JumpThreading",
];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=src/lib.rs");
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

    // Nothing is linked to the module later, so this would fail only on a GPU. `==` on slices is the usual cause.
    match fs::read_to_string(&ptx)?.lines().find(|line| line.starts_with(".extern .func")) {
        Some(line) => Err(format!("the kernels call a function that no GPU has: {line}").into()),
        None => Ok(()),
    }
}
