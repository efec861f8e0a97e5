//! The `peal` command, which is a program and also `python -m peal`.

mod bench;
mod check;
mod demo;
mod info;

use std::ffi::OsString;
use std::io::{self, ErrorKind};

use clap::{Parser, Subcommand};
use peal::Config;

/// GPU-initiated communication. PEAL_ variables change the settings, and PEAL_LOG=debug shows the library's choices.
#[derive(Parser)]
#[command(name = "peal", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run put with signal between two ranks over each available path, and verify every byte
    Demo(demo::DemoOptions),
    /// Measure latency, bandwidth and message rate between two terminals or hosts
    Bench(bench::BenchOptions),
    /// Verify and time every pair of a job's ranks; run it on each, by torchrun, mpirun or srun, or with --rank
    Check(check::CheckOptions),
    /// Show which paths and features this machine has, and what to do about those that it lacks
    Info(info::InfoOptions),
}

fn run(command: Command) -> anyhow::Result<()> {
    let level =
        peal::internals::config::log_level(&std::env::var_os("PEAL_LOG").unwrap_or_default().to_string_lossy())?;
    env_logger::Builder::new().filter_level(level.unwrap_or(log::LevelFilter::Warn)).try_init()?;
    let (config, out) = (Config::from_env()?, &mut io::stdout());
    match command {
        Command::Demo(options) => demo::run(&options, config, out),
        Command::Bench(options) => bench::run(&options, config, out),
        Command::Check(options) => check::run(&options, config, out),
        Command::Info(options) => info::run(&options, &config, out),
    }
}

/// Runs a command line, whose first word is the program's name, and gives the exit status. It takes over the logger.
pub fn main(words: impl IntoIterator<Item = OsString>) -> u8 {
    let Err(error) = run(Arguments::parse_from(words).command) else { return 0 };
    // A reader that has seen enough, such as `head`, needs no message.
    if error.downcast_ref::<io::Error>().is_none_or(|error| error.kind() != ErrorKind::BrokenPipe) {
        eprintln!("peal: {error:#}");
    }
    1
}
