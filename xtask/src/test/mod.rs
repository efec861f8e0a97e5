//! `cargo xtask test`: every check that needs no GPU.

mod example_crate;
mod header_use;
mod installed;
mod manual;
mod nics;
mod packaged;
pub mod python;
mod rust_cuda;
mod sass;
mod schedule;
mod structure;
mod toy_path;

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use crate::bundle::benchmarks::Benchmark;
use crate::process::{Run, in_parallel};
use crate::tally::{Skip, Tally};
use crate::workspace::{self, cargo};
use crate::{arm, bundle, debian, frozen, header, model_nic, ptx, rust_example, tools};

/// A step counts its own checks. An error means that it could not go on, and counts as one failure.
type Step = (&'static str, fn(&mut Tally) -> Result<()>);

/// The checks that leave the debug build's libraries and programs alone, and so may run beside anything.
const SOURCES: &[Step] = &[
    ("fmt", format),
    ("shellcheck", shellcheck),
    ("python-lint", python::lint),
    ("structure", structure::check),
    ("no-std", no_std),
    ("rust-cuda", rust_cuda::check),
    ("header", generated_files),
    ("ptxas", assemble),
    ("header-use", header_use::check),
    ("sass", sass::check),
    ("clippy", clippy),
    ("arm", for_arm),
    ("rust-example", example_crate::check),
    ("loom", loom),
    ("python", python::check),
];
/// These run the debug build's libraries or its command.
const TESTS: &[Step] = &[("tests", tests), ("cluster", nics::cluster)];
/// These replace the libraries and the command that the tests run.
const AFTER_TESTS: &[Step] = &[
    ("toy-path", toy),
    ("examples", examples),
    ("benchmarks", compile_benchmarks),
    ("frozen", frozen_programs),
    ("manual", manual::check),
    ("install", installed::check),
    ("package", packaged::check),
];
/// These run only their own test programs, and so may run beside those.
const NICS: &[Step] =
    &[("mlx5", nics::mlx5), ("reordering", nics::reordering), ("perftest", nics::perftest), ("verbs", nics::verbs)];

/// The library's tests that only the `mlx5` step can run.
const ON_THE_MODEL_NIC: &str = "api::tests::mlx5::";
/// The command's tests that only the `cluster` step can run.
const CHECK_ON_THE_MODEL_NIC: &str = "model_nic::";

/// Gives a build of some packages the features that the whole workspace has, so that the host core is built once.
const SAME_FEATURES: &str = "--package peal-cli";

/// Runs the steps of these names, or all of them.
pub fn run(names: &[String]) -> Result<Tally> {
    let all = [SOURCES, TESTS, AFTER_TESTS, NICS].concat();
    let mut tally = Tally::default();
    match workspace::select(&all, |step| step.0, names)?[..] {
        [(name, step)] => {
            if let Err(error) = step(&mut tally) {
                tally.check(name, Err(error));
            }
        }
        ref several => tally = schedule::run(several)?,
    }
    if env::var("CI").is_ok_and(|value| value == "true") {
        tally.forbid_avoidable_skips();
    }
    Ok(tally)
}

/// clang-format, given the C and CUDA sources that are not generated.
pub fn clang_format() -> Result<Command> {
    let mut sources = workspace::files_in(workspace::root(), &["c", "h", "cpp", "hpp", "cu", "cuh"])?;
    sources.retain(|source| !source.starts_with(workspace::root().join("include")));
    let mut command = tools::get("clang-format")?.command("clang-format");
    command.args(sources);
    Ok(command)
}

/// rustfmt, given every Rust source by name, so that no macro and no crate outside the workspace hides one from it.
pub fn rustfmt() -> Result<Command> {
    let mut sources = workspace::files_in(workspace::root(), &["rs"])?;
    sources.retain(|source| !source.starts_with(workspace::root().join("tests/frozen")));
    let mut command = Command::new("rustfmt");
    command.args(["--edition", "2024"]).args(sources);
    Ok(command)
}

fn format(tally: &mut Tally) -> Result<()> {
    tally.check("rustfmt", rustfmt()?.arg("--check").run().context("run `cargo xtask fmt`"));
    let result = clang_format()?.args(["--dry-run", "--Werror", "--ferror-limit=1"]).run();
    tally.check("clang-format", result.context("run `cargo xtask fmt`"));
    Ok(())
}

fn shellcheck(tally: &mut Tally) -> Result<()> {
    let mut command = tools::get("shellcheck")?.command("shellcheck");
    command.arg(workspace::root().join(".ci/run")).args(workspace::files_in(workspace::root(), &["sh"])?);
    tally.check("shellcheck", command.run());
    Ok(())
}

fn clippy(tally: &mut Tally) -> Result<()> {
    let deny = ["--", "-Dwarnings"];
    tally.check("clippy", cargo("clippy --quiet --workspace --all-targets").args(deny).run());
    tally.check("clippy with loom", with_loom("clippy --all-targets").args(deny).run());
    for product in ptx::PRODUCTS {
        tally.check(&format!("clippy of {} for the GPU", product.name), product.clippy());
    }
    Ok(())
}

fn for_arm(tally: &mut Tally) -> Result<()> {
    tally.check("build for Arm", arm::cargo("build --quiet --package peal-cli --package peal-ffi")?.run());
    let mut clippy = arm::cargo("clippy --quiet --workspace --exclude xtask --all-targets")?;
    tally.check("clippy for Arm", clippy.args(["--", "-Dwarnings"]).run());
    Ok(())
}

fn no_std(tally: &mut Tally) -> Result<()> {
    // These are built for the GPU, because that target has no `std` to fall back on.
    for (package, features) in [("peal-device", ""), ("peal", ""), ("peal", "alloc")] {
        let build = |subcommand, flags: &[&str]| {
            ptx::cargo(subcommand, package)?.args(["--no-default-features", "--features", features]).args(flags).run()
        };
        let result = build("build", &[]).and_then(|()| build("clippy", &["--", "-Dwarnings"]));
        tally.check(&format!("{package} without std, with the features [{features}]"), result);
    }
    // The copy gets the checkout's versions, and leaves no lock file among the sources.
    let copy = workspace::target().join("no-std");
    rust_example::copy_crate(&workspace::root().join("tests/no-std"), &copy, |_, text| text)?;
    fs::copy(workspace::root().join("Cargo.lock"), copy.join("Cargo.lock"))?;
    let program = |arguments| cargo(arguments).current_dir(&copy).env_remove("CARGO_TARGET_DIR").run();
    let result = program("run --quiet --release").and_then(|()| program("clippy --quiet --release -- -Dwarnings"));
    tally.check("a put with no std and no allocator", result);
    Ok(())
}

fn toy(tally: &mut Tally) -> Result<()> {
    cargo_test(tally, &mut toy_path::conformance()?)?;
    tally.check("clippy of the toy path", toy_path::clippy().run());
    Ok(())
}

fn generated_files(tally: &mut Tally) -> Result<()> {
    match header::other_compiler()? {
        None => tally.check("generated files", header::check()),
        Some(banner) => {
            let text =
                format!("header: another release of rustc gives other PTX, and the committed one says `{banner}`");
            tally.skipped.push(Skip { text, hardware: false });
        }
    }
    Ok(())
}

/// rustc does not read `asm!`, so without this a mistake there would show only on a GPU. The conformance kernels, which
/// take minutes, are left to the bundle.
fn assemble(tally: &mut Tally) -> Result<()> {
    for product in ptx::kernel_products().filter(|product| product.committed.is_some()) {
        product.build()?;
        tally.check(&format!("ptxas of {}", product.name), ptx::assemble(&product.path()));
    }
    Ok(())
}

/// Builds libpeal, and returns its folder.
fn debug_library() -> Result<PathBuf> {
    cargo(&format!("build --quiet --lib --package peal-ffi {SAME_FEATURES}")).run()?;
    Ok(workspace::target().join("debug"))
}

/// For programs that are built and never run here. It halves the time, and `header-use` makes the header's machine
/// code.
const PTX_ONLY: &str = "-arch=compute_90";

fn examples(tally: &mut Tally) -> Result<()> {
    let (cuda, lib) = (tools::get("cuda")?, debug_library()?);
    let (include, built) = (workspace::root().join("include"), tempfile::tempdir()?);
    for (name, source) in bundle::cuda_programs(&workspace::root().join("examples")) {
        let result =
            bundle::link_with_peal(cuda.nvcc().arg(PTX_ONLY), &source, &include, &lib, &built.path().join(&name));
        tally.check(&format!("example {name}"), result);
    }
    Ok(())
}

fn frozen_programs(tally: &mut Tally) -> Result<()> {
    cargo(&format!("build --quiet {SAME_FEATURES}")).run()?;
    frozen::check(tally, &debug_library()?, PTX_ONLY)
}

/// The peers' programs are left to the bundle, since they need the peers' packages.
fn compile_benchmarks(tally: &mut Tally) -> Result<()> {
    let (lib, built) = (debug_library()?, tempfile::tempdir()?);
    let ours: Vec<_> = Benchmark::all().into_iter().filter(|benchmark| benchmark.peer().is_none()).collect();
    let results =
        in_parallel(&ours, None, |benchmark| benchmark.compile(PTX_ONLY, &lib, &built.path().join(&benchmark.name)));
    for (benchmark, result) in ours.iter().zip(results) {
        tally.check(&format!("the benchmark {}", benchmark.name), result);
    }
    Ok(())
}

fn tests(tally: &mut Tally) -> Result<()> {
    let mut command = cargo("test --workspace --no-fail-fast");
    // Without one of these, its test announces a skip.
    if let Ok(rdma_core) = debian::rdma_core().inspect_err(|error| println!("{error:#}")) {
        command.env("PEAL_TEST_VERBS_INCLUDE", rdma_core.join("usr/include"));
    }
    if let Ok(valgrind) = tools::get("valgrind").inspect_err(|error| println!("{error:#}")) {
        command.env("PEAL_TEST_VALGRIND", valgrind.root().join("bin/valgrind"));
    }
    if let Ok(folder) = model_nic::linux_include().inspect_err(|error| println!("{error:#}")) {
        command.env("PEAL_TEST_MLX5_INCLUDE", folder);
    }
    command.args(["--", "--skip", ON_THE_MODEL_NIC, "--skip", CHECK_ON_THE_MODEL_NIC]);
    cargo_test(tally, &mut command)
}

fn loom(tally: &mut Tally) -> Result<()> {
    cargo_test(tally, &mut with_loom("test --release --no-fail-fast --tests"))
}

/// Cargo on the loom models, in a folder of their own because the flag changes every crate.
fn with_loom(arguments: &str) -> Command {
    let mut cargo = cargo(arguments);
    cargo.args(["--package", "loom-tests", "--target-dir"]).arg(workspace::target().join("loom"));
    cargo.env("CARGO_ENCODED_RUSTFLAGS", "--cfg=loom");
    cargo
}

fn cargo_test(tally: &mut Tally, command: &mut Command) -> Result<()> {
    let before = (tally.passed, tally.failed.len());
    // What passing tests printed is wanted only for its skips.
    let mut among_successes = false;
    if !command.get_args().any(|argument| argument == "--") {
        command.arg("--");
    }
    let (status, output) = command.args(["--show-output", "--color", "never"]).tee(|line| {
        let ended = line == "failures:\n" || line.starts_with("test result: ");
        among_successes = line == "successes:\n" || among_successes && !ended;
        !among_successes
    })?;
    tally.add_libtest(&output);
    // A crash or a build error names no test.
    ensure!(status.success() || tally.failed.len() > before.1, "`{}` failed ({status})", command.line());
    ensure!((tally.passed, tally.failed.len()) != before, "`{}` ran no test", command.line());
    Ok(())
}
