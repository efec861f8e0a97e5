//! What `peal bench` prints: a row as soon as it is measured.

use std::io::{self, IsTerminal, Write};

use serde_json::json;

use super::measure::Latency;
use super::pair::Pair;

pub struct Report<'a, W> {
    out: &'a mut W,
    is_json: bool,
}

fn memory(pair: &Pair) -> &'static str {
    if pair.is_on_gpu { "gpu" } else { "host" }
}

/// Rewrites a line of the terminal, if someone is watching one.
fn status(text: &str) {
    if io::stderr().is_terminal() {
        eprint!("\r{text:<50}\r");
    }
}

impl<'a, W: Write> Report<'a, W> {
    pub fn new(out: &'a mut W, is_json: bool) -> Self {
        Self { out, is_json }
    }

    pub fn ticket(&mut self, ticket: &str) -> io::Result<()> {
        if self.is_json {
            writeln!(self.out, "{}", json!({ "ticket": ticket }))?;
        } else {
            writeln!(self.out, "Waiting. In another terminal, or on another host, run:\n\npeal bench {ticket}\n")?;
        }
        self.out.flush()
    }

    pub fn heading(&mut self, pair: &Pair) -> io::Result<()> {
        if self.is_json {
            return Ok(());
        }
        let (memory, path) = (memory(pair), pair.path());
        writeln!(self.out, "Puts by a host thread from {memory} memory, over {path}. Latency is half a round trip.\n")?;
        writeln!(
            self.out,
            "{:>10}{:>10}{:>10}{:>10}{:>12}{:>12}",
            "bytes", "p50 us", "p90 us", "p99 us", "M puts/s", "MiB/s"
        )
    }

    pub fn progress(&self, bytes: u64, figure: &str) {
        status(&format!("measuring the {figure} at {bytes} bytes"));
    }

    pub fn row(&mut self, pair: &Pair, bytes: u64, latency: &Latency, rate: f64) -> io::Result<()> {
        status("");
        let (Latency { p50, p90, p99, samples }, mebibytes) = (latency, rate * bytes as f64 / f64::from(1 << 20));
        if self.is_json {
            let row = json!({
                "path": pair.path().name(), "memory": memory(pair), "bytes": bytes,
                "latency_us": { "p50": p50, "p90": p90, "p99": p99, "samples": samples },
                "puts_per_second": rate, "mib_per_second": mebibytes, "verified": true,
            });
            writeln!(self.out, "{row}")?;
        } else {
            writeln!(self.out, "{bytes:>10}{p50:>10.2}{p90:>10.2}{p99:>10.2}{:>12.3}{mebibytes:>12.1}", rate / 1e6)?;
        }
        self.out.flush()
    }
}
