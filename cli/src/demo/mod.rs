//! `peal demo`.

mod exchange;
mod processor;

use std::io::Write;

use anyhow::{Context as _, Result, ensure};
use peal::{Config, Device, Path};

use self::exchange::{Exchange, Ranks};
use self::processor::Processor;

const SHORT_BYTES: u64 = 8;
const LONG_BYTES: u64 = 256 << 10;

#[derive(clap::Args)]
pub struct DemoOptions {
    /// Run only this path, and fail if it is not available; may be repeated
    #[arg(long = "path", value_name = "PATH")]
    paths: Vec<Path>,
    /// Where the ranks run: auto, cpu, gpu or gpu:N [default: PEAL_DEVICE, else auto]
    #[arg(long)]
    device: Option<String>,
}

pub fn run(options: &DemoOptions, mut config: Config, out: &mut impl Write) -> Result<()> {
    if let Some(device) = &options.device {
        config.set("device", device)?;
    }
    // Both ranks are on this host, and could not share a configured port.
    config.listen = None;
    let processor = Processor::choose(&config, false)?;
    writeln!(out, "Put with signal between two ranks of this process, by kernels written in Rust, on {processor}.")?;
    if let (Device::Auto, Processor::Cpu) = (config.device, &processor) {
        writeln!(out, "No GPU can be used here; `peal info` says why.")?;
    }
    let [sender, receiver] = processor.devices();
    let for_mapping = (sender != receiver).then(|| Processor::choose(&config, true)).transpose()?;
    if let Some(other) = for_mapping.as_ref().filter(|other| other.devices() != processor.devices()) {
        writeln!(out, "Those have no peer access, so mapped runs on {other}.")?;
    }
    writeln!(out, "The receiver checks each message and answers it; the times include that.\n")?;
    writeln!(out, "{:<10}{:>20}{:>20}{:>18}", "path", "8-byte round trip", "256 KiB messages", "bytes verified")?;

    let asked = !options.paths.is_empty();
    let (mut passed, mut failed) = (Vec::new(), Vec::new());
    for &path in if asked { &options.paths } else { Path::ALL } {
        let capability = peal::probe_path(path, &config);
        if !capability.available {
            writeln!(out, "{path:<10}not run: {}", capability.detail)?;
            failed.extend(asked.then(|| path.name()));
            continue;
        }
        let processor = for_mapping.as_ref().filter(|_| path == Path::Mapped).unwrap_or(&processor);
        let (row, list) = match measure(processor, &config, path) {
            Ok(row) => (row, &mut passed),
            Err(error) => (format!("FAILED: {}", peal::internals::real_cause(&format!("{error:#}"))), &mut failed),
        };
        writeln!(out, "{path:<10}{row}")?;
        list.push(path.name());
    }
    ensure!(failed.is_empty(), "the demo failed on {}", failed.join(", "));
    ensure!(!passed.is_empty(), "no path is available");
    Ok(writeln!(out, "\nPassed on {}.", passed.join(", "))?)
}

/// The path's row of the table.
fn measure(processor: &Processor, config: &Config, path: Path) -> Result<String> {
    let ranks = Ranks::connect(&peal::internals::only(path, config), processor.devices(), path)?;
    // Both live to the end: freeing GPU memory between the launches of two kernels could hold up the second.
    let mut short = Exchange::new(&ranks, processor.narrow(), SHORT_BYTES)?;
    let mut long = Exchange::new(&ranks, processor.wide()?, LONG_BYTES)?;
    let short = short.time(processor).context("with short messages")?;
    let long = long.time(processor).context("with long messages")?;
    let microseconds = short.elapsed.as_secs_f64() * 1e6 / short.rounds as f64;
    let gigabytes_per_second = long.bytes as f64 / long.elapsed.as_secs_f64() / 1e9;
    let verified = short.verified_bytes + long.verified_bytes;
    Ok(format!("{microseconds:>17.2} us{gigabytes_per_second:>15.2} GB/s{verified:>18}"))
}
