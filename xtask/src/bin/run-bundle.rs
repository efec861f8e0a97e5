//! The program `run` of a GPU bundle.

use std::env;
use std::ffi::{CStr, c_int, c_uint};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use xtask::bundle::entries::{BENCHMARKS, TESTS};
use xtask::bundle::runner::{Options, Report, Runner};

/// Runs peal's GPU tests and benchmarks.
#[derive(Parser)]
#[command(bin_name = "run")]
struct Arguments {
    what: What,
    /// Go on if there is no GPU
    #[arg(long)]
    without_gpu: bool,
    #[command(flatten)]
    options: Options,
}

#[derive(Clone, clap::ValueEnum)]
enum What {
    Test,
    Bench,
}

/// The first GPU's name. The driver stays open, which spares each test the GPU's start-up.
fn open_gpu() -> Result<String> {
    let mut name = [0; 256];
    // SAFETY: the signatures are cuda.h's, and the buffer has the length that is passed.
    unsafe {
        let driver = Box::leak(Box::new(libloading::Library::new("libcuda.so.1")?));
        let status = driver.get::<unsafe extern "C" fn(c_uint) -> c_int>("cuInit")?(0);
        ensure!(status == 0, "cuInit gave {status}");
        let get_name = driver.get::<unsafe extern "C" fn(*mut u8, c_int, c_int) -> c_int>("cuDeviceGetName")?;
        let status = get_name(name.as_mut_ptr(), name.len() as c_int, 0);
        ensure!(status == 0, "cuDeviceGetName gave {status}");
    }
    Ok(CStr::from_bytes_until_nul(&name)?.to_string_lossy().into_owned())
}

fn run(Arguments { what, without_gpu, options }: Arguments) -> Result<bool> {
    let listing = options.list;
    let report = match what {
        What::Test => Report::Stdout,
        What::Bench => Report::Stderr,
    };
    match open_gpu() {
        _ if listing => {}
        Ok(name) => report.say(format_args!("GPU: {name}")),
        Err(_) if without_gpu => report.say("GPU: none"),
        Err(error) => return Err(error.context("found no GPU (--without-gpu goes on all the same)")),
    }
    let program = env::current_exe()?;
    let runner = Runner::new(program.parent().context("the program has no folder")?, options, report);
    let tally = match what {
        What::Test => runner.test(TESTS)?,
        What::Bench => runner.bench(BENCHMARKS)?,
    };
    if !listing {
        report.say(&tally);
        ensure!(tally.passed + tally.failed.len() + tally.skipped.len() > 0, "nothing ran; --list gives the names");
    }
    Ok(tally.failed.is_empty())
}

fn main() -> ExitCode {
    xtask::process::exit_code(run(Arguments::parse()))
}
