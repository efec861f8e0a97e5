//! `cargo xtask gpu-bundle`: a folder that runs the GPU tests and benchmarks on a node that has nvcc but no Rust.

pub mod benchmarks;
pub mod entries;
pub mod runner;
pub mod workloads;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use self::entries::{BINARIES, C_PROGRAMS, FOLDERS, TEST_PROGRAMS};
use crate::process::Run;
use crate::workspace::{self, cargo};
use crate::{frozen, model_nic, ptx};

/// Unpacked. It catches a file that should not be there, such as a program with its debug information.
const MOST_BYTES: u64 = 128 << 20;

/// Marks a folder as a bundle, which a later one may replace.
const MARK: &str = ".peal-bundle";

/// Builds the bundle.
pub fn build(bundle: &Path) -> Result<()> {
    let ours = bundle.join(MARK).exists();
    let empty = fs::read_dir(bundle).map_or(true, |mut entries| entries.next().is_none());
    ensure!(ours || empty, "{} holds something other than a bundle", bundle.display());
    if ours {
        fs::remove_dir_all(bundle)?;
    }
    workspace::write_if_changed(&bundle.join(MARK), "")?;

    // Tests may include these, so they come before the programs.
    for product in ptx::kernel_products().filter(|product| product.committed.is_none()) {
        workspace::write_if_changed(&bundle.join(format!("ptx/{}.ptx", product.name)), &product.build()?)?;
    }
    // The driver would take many seconds over these kernels, and again in each process. Other GPUs get the PTX.
    let mut ptxas = crate::tools::get("cuda")?.command("ptxas");
    ptxas
        .args(["--gpu-name", "sm_90", "--split-compile", "0", "--output-file"])
        .arg(bundle.join("ptx/conformance.sm_90.cubin"));
    ptxas.arg(bundle.join("ptx/conformance.ptx")).run()?;
    if !BINARIES.is_empty() {
        let packages = BINARIES.iter().flat_map(|(package, _)| ["--package", package]);
        let mut build = cargo("build --release --package peal-python");
        build.args(packages).env(ptx::FOLDER_VARIABLE, ptx::folder()).env("PYO3_BUILD_EXTENSION_MODULE", "1").run()?;
    }
    // With its sources, which are copied below, this makes the Python package.
    let package = bundle.join("bindings/python/python/peal");
    strip(&workspace::target().join("release/lib_core.so"), &package.join("_core.abi3.so"))?;
    std::os::unix::fs::symlink("../../../../include", package.join("include"))?;
    for (_, path) in BINARIES {
        let name = Path::new(path).file_name().context("a binary needs a name")?;
        strip(&workspace::target().join("release").join(name), &bundle.join(path))?;
    }
    for (package, test) in TEST_PROGRAMS {
        let messages =
            cargo("test --no-run --message-format json").args(["--package", package, "--test", test]).read()?;
        let built = messages.lines().filter_map(|line| serde_json::from_str::<serde_json::Value>(line).ok());
        let program = built.filter_map(|message| message["executable"].as_str().map(PathBuf::from)).next_back();
        strip(&program.context("cargo built no test program")?, &bundle.join("bin").join(test))?;
    }
    // The runner only waits for other programs, and optimising it would mean optimising cbindgen.
    cargo("build --quiet --package xtask --bin run-bundle").run()?;
    strip(&workspace::target().join("debug/run-bundle"), &bundle.join("run"))?;
    strip(&crate::rust_example::build()?, &bundle.join("bin/rust-example"))?;
    fs::copy(workspace::root().join("xtask/src/bundle/python.sh"), bundle.join("bin/python.sh"))?;

    for folder in FOLDERS {
        for file in workspace::files_in(&workspace::root().join(folder), &["h", "inc", "c", "cu", "cuh", "py"])? {
            workspace::write_if_changed(&bundle.join(file.strip_prefix(workspace::root())?), &workspace::read(&file)?)?;
        }
    }
    for source in C_PROGRAMS.iter().map(|source| workspace::root().join(source)) {
        let program = bundle.join("bin").join(source.file_stem().context("a program needs a name")?);
        link_with_peal(
            Command::new("cc").arg("-pthread"),
            &source,
            &bundle.join("include"),
            &bundle.join("lib"),
            &program,
        )?;
    }
    model_nic::add_to(bundle)?;
    benchmarks::add_to(bundle)?;
    for (name, release) in frozen::releases()? {
        frozen::build_cuda(&release, "-arch=sm_90", &bundle.join("lib"), &bundle.join(format!("bin/frozen-{name}")))?;
    }

    let sizes = workspace::files_in(bundle, &[])?.into_iter().map(|file| Ok(fs::metadata(file)?.len()));
    let bytes = sizes.sum::<Result<u64>>()?;
    ensure!(bytes < MOST_BYTES, "the bundle takes {} MiB, and may take {}", bytes >> 20, MOST_BYTES >> 20);
    println!("{} holds {:.1} MiB", bundle.display(), bytes as f64 / f64::from(1 << 20));
    Ok(())
}

fn strip(from: &Path, to: &Path) -> Result<()> {
    fs::create_dir_all(to.parent().context("a file needs a folder")?)?;
    Command::new("strip").arg(from).arg("-o").arg(to).run()
}

/// The name and the path of each `.cu` file at the top of a folder.
pub fn cuda_programs(folder: &Path) -> Vec<(String, PathBuf)> {
    let mut files = workspace::files_in(folder, &["cu"]).unwrap_or_default();
    files.retain(|file| file.parent() == Some(folder));
    files.into_iter().filter_map(|file| Some((file.file_stem()?.to_str()?.to_owned(), file))).collect()
}

/// Builds a program as the manual says to: with the header, `-lpeal`, and nothing else.
pub fn link_with_peal(nvcc: &mut Command, source: &Path, include: &Path, lib: &Path, output: &Path) -> Result<()> {
    nvcc.arg(source).arg("-I").arg(include).arg("-L").arg(lib).args(["-lpeal", "-o"]).arg(output).read().map(drop)
}
