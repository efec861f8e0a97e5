//! Compiles the programs of `benches/gpu` beforehand, so that no GPU time goes on it.
//!
//! `BENCH-peal.cu` measures peal. Any other `BENCH-TOOL.cu` measures a peer, with the headers of that tool.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::cuda_programs;
use super::runner::{BENCHMARK_PREFIX, LACKING};
use crate::process::{Run, in_parallel};
use crate::tools;
use crate::workspace::{self, cargo};

/// The one program that runs on a model of a context, and so links the benchmarks' own library instead of peal's.
const MODELLED: &str = "post-peal";

/// One program.
pub struct Benchmark {
    /// Such as `post-ucx`.
    pub name: String,
    source: PathBuf,
}

impl Benchmark {
    /// All of them.
    pub fn all() -> Vec<Self> {
        let programs = cuda_programs(&workspace::root().join("benches/gpu"));
        programs.into_iter().map(|(name, source)| Self { name, source }).collect()
    }

    /// The tool that holds the headers of the peer that it measures.
    pub fn peer(&self) -> Option<&str> {
        self.name.rsplit('-').next().filter(|&tool| tool != "peal")
    }

    /// The folders of the headers that it needs, which this fetches if they are lacking.
    fn includes(&self) -> Result<Vec<PathBuf>> {
        let of = |tool: &str| tools::get(tool).map(|installed| installed.root().join("include"));
        Ok(match self.peer() {
            // NVSHMEM's headers include rdma-core's, which come with UCX's.
            Some("nvshmem") => vec![of("nvshmem")?, of("ucx")?],
            Some(peer) => vec![of(peer)?],
            None => vec![workspace::root().join("include")],
        })
    }

    /// Compiles it for the GPU that `target`, an option of nvcc's, names. `lib` is the folder of peal's library.
    pub fn compile(&self, target: &str, lib: &Path, output: &Path) -> Result<()> {
        let mut nvcc = tools::get("cuda")?.nvcc();
        nvcc.args(["-O3", "-std=c++17", target, "-Xlinker", "--strip-all,--gc-sections"]).arg(&self.source);
        for folder in self.includes()? {
            nvcc.arg("-I").arg(folder);
        }
        if self.name == MODELLED {
            cargo("rustc --quiet --package peal-benches --lib --crate-type staticlib").run()?;
            nvcc.arg(workspace::target().join("debug/libpeal_benches.a"));
        } else if self.peer().is_none() {
            nvcc.arg("-L").arg(lib).arg("-lpeal");
        }
        fs::create_dir_all(output.parent().context("a file needs a folder")?)?;
        nvcc.arg("-o").arg(output).read().map(drop)
    }
}

/// Puts each program in the bundle's `bin/`. One whose peer cannot be fetched leaves a note, which counts as a skip.
pub fn add_to(bundle: &Path) -> Result<()> {
    let add = |benchmark: &Benchmark| {
        let name = &benchmark.name;
        let program = bundle.join(format!("bin/{BENCHMARK_PREFIX}{name}"));
        if let Some(peer) = benchmark.peer()
            && let Err(error) = benchmark.includes()
        {
            eprintln!("warning: the bundle lacks the benchmark {name}: {error:#}");
            let why = format!("the headers of {peer} could not be fetched when the bundle was built");
            return workspace::write_if_changed(&program.with_extension(LACKING), &why);
        }
        benchmark.compile("-arch=sm_90", &bundle.join("lib"), &program)
    };
    in_parallel(&Benchmark::all(), None, add).into_iter().collect()
}
