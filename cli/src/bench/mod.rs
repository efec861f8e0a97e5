//! `peal bench`.

mod measure;
mod pair;
mod report;

use std::io::Write;
use std::time::Duration;

use anyhow::Result;
use peal::{Config, Context, Mode};

use self::pair::Pair;
use self::report::Report;

/// The sizes must fit beside a count in one signal.
const LARGEST: u64 = 256 << 20;

#[derive(clap::Args)]
pub struct BenchOptions {
    /// What the other side printed; without it, wait for the other side
    ticket: Option<String>,
    /// Where the memory is: auto, cpu, gpu or gpu:N [default: PEAL_DEVICE, else auto]
    #[arg(long)]
    device: Option<String>,
    /// The interface or address to listen on, which both sides need between hosts [default: PEAL_LISTEN, else loopback]
    #[arg(long)]
    listen: Option<String>,
    /// Do not map the other side's memory, so that two terminals of one host measure the network path
    #[arg(long)]
    unmapped: bool,
    /// The message sizes, such as 8,7K,1MiB
    #[arg(long, value_delimiter = ',', default_value = "8,512,7168,64K,1M", value_parser = size)]
    sizes: Vec<u64>,
    /// How long to measure each figure, in seconds
    #[arg(long, default_value = "1", value_parser = seconds)]
    seconds: Duration,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
}

fn size(text: &str) -> Result<u64, String> {
    let size = peal::internals::config::parse_size(text.trim()).filter(|size| (1..=LARGEST).contains(size));
    size.ok_or_else(|| "it accepts a size from 1 byte to 256 MiB, such as 7168 or 64K".into())
}

fn seconds(text: &str) -> Result<Duration, String> {
    let seconds = text.trim().parse().ok().filter(|seconds| (0.001..=3600.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or_else(|| "it accepts a number from 0.001 to 3600".into())
}

pub fn run(options: &BenchOptions, mut config: Config, out: &mut impl Write) -> Result<()> {
    for (name, value) in [("device", &options.device), ("listen", &options.listen)] {
        if let Some(value) = value {
            config.set(name, value)?;
        }
    }
    if options.unmapped {
        config.mapped = Mode::No;
    }
    let context = Context::new(&config)?;
    let Some(ticket) = &options.ticket else {
        let pair = Pair::wait(&context, |ticket| Report::new(out, options.json).ticket(ticket))?;
        eprintln!("The other side has come, over {}. It prints the results.", pair.path());
        return measure::echo(&pair);
    };

    let pair = Pair::join(&context, ticket, options.sizes.iter().copied().max().unwrap_or(1))?;
    let mut report = Report::new(out, options.json);
    report.heading(&pair)?;
    for &bytes in &options.sizes {
        report.progress(bytes, "latency");
        let latency = measure::latency(&pair, bytes, options.seconds)?;
        report.progress(bytes, "rate");
        report.row(&pair, bytes, &latency, measure::rate(&pair, bytes, options.seconds)?)?;
    }
    measure::finish(&pair)
}
