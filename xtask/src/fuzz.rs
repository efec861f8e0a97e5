//! Runs the targets of `fuzz/` under libFuzzer. The parsers are safe Rust, so no sanitizer is needed, nor nightly.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result};

use crate::process::Run;
use crate::workspace::{self, cargo};

const TARGETS: &[&str] = &["address", "key", "frame", "control", "settings"];

const RUSTFLAGS: &[&str] = &[
    "--cfg=fuzzing",
    "-Cdebug-assertions",
    "-Coverflow-checks",
    "-Cpasses=sancov-module",
    "-Cllvm-args=-sanitizer-coverage-level=4",
    "-Cllvm-args=-sanitizer-coverage-inline-8bit-counters",
    "-Cllvm-args=-sanitizer-coverage-pc-table",
    "-Cllvm-args=-sanitizer-coverage-trace-compares",
];

/// Fuzzes the targets of these names, or all, one after another. Each goes on from the corpus of its last run.
pub fn run(names: &[String], seconds: u32) -> Result<()> {
    let targets = workspace::select(TARGETS, |name| name, names)?;
    let folder = workspace::target().join("fuzz");
    // With a target named, the flags leave build scripts alone.
    let host = Command::new("rustc").args(["--print", "host-tuple"]).read()?;
    let mut build = cargo(&format!("build --release --package peal-fuzz --target {host} --target-dir"));
    build.arg(&folder).env("CARGO_ENCODED_RUSTFLAGS", RUSTFLAGS.join("\x1f")).run()?;

    for name in targets {
        let corpus = folder.join("corpus").join(name);
        fs::create_dir_all(&corpus)?;
        let mut fuzzer = Command::new(folder.join(host.trim()).join("release/peal-fuzz"));
        fuzzer.arg(corpus).arg(format!("-max_total_time={seconds}"));
        fuzzer.arg(format!("-artifact_prefix={}/{name}-", folder.display()));
        fuzzer.args(["-max_len=4096", "-use_value_profile=1", "-timeout=60"]);
        fuzzer.args(["-verbosity=0", "-print_funcs=0", "-print_final_stats=1"]);
        println!("== {name}");
        fuzzer.run().with_context(|| format!("replay it with `cargo run -p peal-fuzz -- {name} FILE`"))?;
    }
    Ok(())
}
