//! Runs steps side by side, since most keep only one core busy.

use std::path::Path;
use std::process::Command;
use std::time::Instant;
use std::{env, fs, thread};

use anyhow::{Context, Result};

use super::{AFTER_TESTS, NICS, SOURCES, Step, TESTS};
use crate::process::Run;
use crate::tally::Tally;

/// Runs the wanted steps. Those with deadlines in their tests go one at a time, and the rest yield the cores to them.
pub fn run(wanted: &[&Step]) -> Result<Tally> {
    let program = env::current_exe()?;
    let lane = |steps: &[Step], niceness| -> Tally {
        let steps = steps.iter().filter(|step| wanted.iter().any(|wanted| wanted.0 == step.0));
        steps.map(|step| in_a_process(&program, step.0, niceness)).sum()
    };
    Ok(thread::scope(|scope| {
        let sources = scope.spawn(|| lane(SOURCES, "10"));
        let tests = lane(TESTS, "0");
        let after_tests = scope.spawn(|| lane(AFTER_TESTS, "10"));
        let nics = lane(NICS, "0");
        let [sources, after_tests] = [sources, after_tests].map(|lane| lane.join().expect("a lane does not panic"));
        [sources, tests, after_tests, nics].into_iter().sum()
    }))
}

/// Holds back what the step prints until it ends, so that it stands together.
fn in_a_process(program: &Path, step: &str, niceness: &str) -> Tally {
    println!("== {step}");
    let start = Instant::now();
    let run = || -> Result<(Tally, String)> {
        let report = tempfile::NamedTempFile::new()?;
        let mut command = Command::new("nice");
        command.args(["-n", niceness]).arg(program).args(["test", step, "--report"]).arg(report.path());
        let (status, output) = command.tee(|_| false)?;
        let tally = serde_json::from_slice(&fs::read(&report)?);
        Ok((tally.with_context(|| format!("it ended ({status}) with no report\n{output}"))?, output))
    };
    let (tally, output) = run().unwrap_or_else(|error| {
        let mut tally = Tally::default();
        tally.check(step, Err(error));
        (tally, String::new())
    });
    let verdict = if tally.failed.is_empty() { "ok" } else { "FAILED" };
    println!("{output}== {step}: {verdict} ({:.0?})", start.elapsed());
    tally
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_that_ends_with_no_report_has_failed() {
        assert_eq!(in_a_process(Path::new("true"), "fmt", "0").failed, ["fmt"]);
    }
}
