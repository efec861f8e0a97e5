//! `peal bench` beside `ucx_perftest`, over loopback TCP with host memory.

use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde_json::Value;

use crate::process::Run;
use crate::tools::{self, Installed};
use crate::workspace;

const RUNS: usize = 5;

/// One figure, as each tool measures it.
struct Figure {
    name: &'static str,
    bytes: u64,
    /// Where it is in peal's line for that size.
    peal_field: &'static str,
    /// The test, about a second's worth of iterations, and the column of its result.
    ucx: (&'static str, u32, &'static str),
}

const FIGURES: &[Figure] = &[
    Figure {
        name: "puts a second",
        bytes: 8,
        peal_field: "/puts_per_second",
        ucx: ("ucp_put_bw", 100_000, "overall_mr"),
    },
    Figure { name: "MiB/s", bytes: 7168, peal_field: "/mib_per_second", ucx: ("ucp_put_bw", 80_000, "overall_bw") },
    Figure { name: "MiB/s", bytes: 1 << 20, peal_field: "/mib_per_second", ucx: ("ucp_put_bw", 4000, "overall_bw") },
    Figure {
        name: "µs one way, median",
        bytes: 8,
        peal_field: "/latency_us/p50",
        ucx: ("ucp_put_lat", 20_000, "50.0_percentile_lat"),
    },
];

/// The waiting side of a measurement, which is ended if the other side fails.
struct Server(Child);

impl Drop for Server {
    fn drop(&mut self) {
        _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

fn peal(figure: &Figure) -> Result<f64> {
    let bench = || {
        let mut command = Command::new(workspace::target().join("release/peal"));
        command.args(["bench", "--device", "cpu", "--unmapped", "--json"]);
        command
    };
    let mut server = Server(bench().stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?);
    let line = server.0.stdout.take().and_then(|out| BufReader::new(out).lines().next()).context("no ticket")??;
    let ticket = serde_json::from_str::<Value>(&line)?["ticket"].as_str().context("no ticket")?.to_owned();
    let row: Value = serde_json::from_str(&bench().args([&ticket, "--sizes", &figure.bytes.to_string()]).read()?)?;
    row.pointer(figure.peal_field).filter(|_| row["path"] == "tcp").and_then(Value::as_f64).context("no figure for tcp")
}

fn ucx(installed: &Installed, figure: &Figure) -> Result<f64> {
    let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port().to_string();
    let perftest = || {
        let mut command = installed.command("ucx_perftest");
        command.env("UCX_TLS", "tcp").env("UCX_NET_DEVICES", "lo").args(["-p", &port]);
        command
    };
    let _server = Server(perftest().stdout(Stdio::null()).spawn()?);
    // It says nothing until a client comes, and takes the first connection for its client.
    std::thread::sleep(Duration::from_millis(300));
    let (test, iterations, column) = figure.ucx;
    let arguments = format!("127.0.0.1 -t {test} -s {} -n {iterations} -w {} -f -v", figure.bytes, iterations / 10);
    let output = perftest().args(arguments.split(' ')).read()?;
    let mut lines = output.lines().skip_while(|line| !line.starts_with("iterations")).map(|line| line.split(','));
    let (Some(names), Some(values)) = (lines.next(), lines.next()) else { bail!("ucx_perftest printed:\n{output}") };
    Ok(names.zip(values).find(|(name, _)| *name == column).context("no such column")?.1.trim().parse()?)
}

/// The median, and how it is shown with its spread.
fn summary(mut runs: Vec<f64>) -> (f64, String) {
    runs.sort_by(f64::total_cmp);
    let (median, places) = (runs[RUNS / 2], usize::from(runs[0] < 100.0));
    (median, format!("{median:.places$} ({:.places$} to {:.places$})", runs[0], runs[RUNS - 1]))
}

/// Measures each figure with the two in turn, and prints a Markdown table.
pub fn run() -> Result<()> {
    let installed = tools::get("ucx")?;
    workspace::cargo("build --release --package peal-cli").run()?;
    println!("| Bytes | Figure | peal | UCX | peal over UCX |\n|---|---|---|---|---|");
    for figure in FIGURES {
        let runs = (0..RUNS).map(|_| Ok((peal(figure)?, ucx(&installed, figure)?)));
        let (ours, theirs) = runs.collect::<Result<(Vec<_>, Vec<_>)>>()?;
        let ((ours, our_text), (theirs, their_text)) = (summary(ours), summary(theirs));
        println!("| {} | {} | {our_text} | {their_text} | {:.2} |", figure.bytes, figure.name, ours / theirs);
    }
    Ok(())
}
