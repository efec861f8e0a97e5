//! Runs `peal bench` as two processes.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use serde_json::Value;

fn bench(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_peal"));
    command.env_clear().args(["bench", "--device", "cpu", "--json"]).args(arguments).stdout(Stdio::piped());
    command
}

/// The waiting side, and its ticket.
fn waiting(arguments: &[&str]) -> (Child, String) {
    let mut child = bench(arguments).stderr(Stdio::null()).spawn().unwrap();
    let line = BufReader::new(child.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    (child, serde_json::from_str::<Value>(&line).unwrap()["ticket"].as_str().unwrap().to_owned())
}

#[test]
fn two_processes_measure_each_size_on_the_path_that_they_name() {
    for (flags, path) in
        [(&[][..], "mapped"), (&["--unmapped"], "tcp"), (&["--unmapped", "--listen", "127.0.0.1"], "tcp")]
    {
        let (mut other, ticket) = waiting(flags);
        let pasted = format!(" {}\r\n{} ", ticket[..50].to_uppercase(), &ticket[50..]);
        let output = bench(flags).args([&pasted, "--sizes", "8, 7K,2 MiB", "--seconds", "0.02"]).output().unwrap();
        if !output.status.success() {
            other.kill().unwrap();
        }
        assert!(output.status.success() && other.wait().unwrap().success(), "{output:?}");
        let rows: Vec<Value> =
            output.stdout.lines().map(|line| serde_json::from_str(&line.unwrap()).unwrap()).collect();
        assert_eq!(rows.iter().map(|row| row["bytes"].as_u64().unwrap()).collect::<Vec<_>>(), [8, 7168, 2 << 20]);
        for row in rows {
            let [p50, p99] = ["p50", "p99"].map(|name| row["latency_us"][name].as_f64().unwrap());
            assert!(
                row["path"] == path && 0.0 < p50 && p50 <= p99 && row["puts_per_second"].as_f64() > Some(0.0),
                "{row}"
            );
        }
    }
}

#[test]
fn a_short_ticket_or_a_dead_other_side_is_explained() {
    let (mut other, ticket) = waiting(&[]);
    other.kill().and_then(|()| other.wait()).unwrap();
    for (ticket, words) in [(&ticket[..ticket.len() - 8], "cut short"), (&ticket, "connecting to a peer")] {
        let output = bench(&[ticket]).output().unwrap();
        assert!(
            output.status.code() == Some(1) && String::from_utf8_lossy(&output.stderr).contains(words),
            "{output:?}"
        );
    }
}
