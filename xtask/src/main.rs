//! `cargo xtask`: peal's build, generation and test commands.

use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::Result;
use clap::Parser;
use xtask::process::Run;
use xtask::{
    arm, bundle, chart, fuzz, guest, header, install, process, ptx, tcp_bench, test, tools, valgrind, workspace,
};

/// peal's build, generation and test commands.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Run every check that needs no GPU
    Test {
        /// The steps to run, such as clippy or header [default: all]
        steps: Vec<String>,
        /// Write the counts to this file as JSON, instead of printing them
        #[arg(long)]
        report: Option<PathBuf>,
    },
    /// Build and install the libraries, the headers, the peal command, and files for pkg-config and CMake
    Install {
        /// The folder that takes bin/, include/, lib/ and share/
        #[arg(long)]
        prefix: PathBuf,
        /// The Cargo profile to build with
        #[arg(long, default_value = "release", value_parser = ["release", "dev"])]
        profile: String,
    },
    /// Format the Rust, C and CUDA sources
    Fmt,
    /// Fuzz the parsers with libFuzzer
    Fuzz {
        /// Any of address, key, frame, control and settings [default: all]
        targets: Vec<String>,
        /// How long to fuzz each
        #[arg(long, default_value_t = 600, value_parser = clap::value_parser!(u32).range(1..))]
        seconds: u32,
    },
    /// Run the library's tests and the conformance suite on CPU ranks under valgrind
    Valgrind {
        /// For libtest, such as a filter
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    /// Run the library's tests and the conformance suite for 64-bit Arm, under qemu-user (needs Linux 6.7)
    Arm {
        /// For libtest, such as a filter
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    /// Make a folder whose `run test` and `run bench` work on a GPU node with nvcc and no Rust
    GpuBundle {
        /// A new or empty folder, or an earlier bundle
        folder: PathBuf,
    },
    /// Run a program in an emulated kernel that has the Soft-RoCE device rxe0
    Guest {
        /// Stop the guest after this many seconds
        #[arg(long, default_value_t = 1800)]
        limit: u64,
        /// A program of this machine, and its arguments
        #[arg(required = true, trailing_var_arg = true)]
        command: Vec<String>,
    },
    /// Draw docs/performance.svg from the GPU benchmarks' results, and print them as Markdown beside their targets
    Chart {
        /// What a bundle's `run bench` printed
        results: PathBuf,
    },
    /// Measure peal beside UCX over loopback TCP, on an otherwise idle machine
    TcpBench,
    /// Regenerate include/ and the committed PTX
    Header {
        /// Change nothing, and fail if a file is out of date
        #[arg(long)]
        check: bool,
    },
    /// Print the folder that holds a tool's bin/, fetching the tool into target/tools if this machine lacks it
    Tool {
        /// For example cuda or clang-format
        name: String,
    },
    /// Build device code to PTX, update the committed copies, and print where each module is
    Ptx {
        /// The modules to build [default: all]
        names: Vec<String>,
        /// Lint the code for the GPU target instead
        #[arg(long)]
        clippy: bool,
    },
}

fn perform(task: Task) -> Result<bool> {
    match task {
        Task::Test { steps, report } => {
            let tally = test::run(&steps)?;
            match report {
                Some(file) => std::fs::write(file, serde_json::to_vec(&tally)?)?,
                None => println!("{tally}"),
            }
            return Ok(tally.failed.is_empty());
        }
        Task::Install { prefix, profile } => install::run(&prefix, &profile)?,
        Task::Fmt => {
            test::rustfmt()?.run()?;
            test::clang_format()?.arg("-i").run()?;
            test::python::ruff("check --select I,RUF022 --fix")?.run()?;
            test::python::ruff("format")?.run()?;
        }
        Task::Fuzz { targets, seconds } => fuzz::run(&targets, seconds)?,
        Task::Valgrind { arguments } => valgrind::run(&arguments)?,
        Task::Arm { arguments } => arm::test(&arguments)?,
        Task::GpuBundle { folder } => bundle::build(&folder)?,
        Task::Guest { limit, command } => {
            let code = guest::run(Command::new(&command[0]).args(&command[1..]), Duration::from_secs(limit))?;
            std::process::exit(code.into());
        }
        Task::Chart { results } => print!("{}", chart::draw(&results)?),
        Task::TcpBench => tcp_bench::run()?,
        Task::Header { check: true } => header::check()?,
        Task::Header { check: false } => header::write()?,
        Task::Tool { name } => println!("{}", tools::get(&name)?.root().display()),
        Task::Ptx { names, clippy } => {
            for product in workspace::select(ptx::PRODUCTS, |product| product.name, &names)? {
                if clippy {
                    product.clippy()?;
                    continue;
                }
                let text = product.build()?;
                if let Some(path) = product.committed {
                    workspace::write_if_changed(&workspace::root().join(path), &text)?;
                }
                println!("{}", product.path().display());
            }
        }
    }
    Ok(true)
}

fn main() -> ExitCode {
    process::exit_code(perform(Task::parse()))
}
