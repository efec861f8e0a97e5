//! `peal check`.

mod findings;
mod launch;
mod star;
mod steps;
mod text;
mod verdicts;

use std::fs;
use std::io::Write;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use anyhow::{Context as _, Result, ensure};
use peal::Config;
use serde::Serialize;
use serde_json::json;

use self::findings::RankReport;
use self::launch::{Launch, LaunchOptions};
use self::star::Star;
use self::steps::{SharedStar, lock};
use self::verdicts::Report;

#[derive(clap::Args)]
pub struct CheckOptions {
    #[command(flatten)]
    launch: LaunchOptions,
    /// Where rank 0 writes the whole report
    #[arg(long, value_name = "FILE", default_value = "peal-check.json")]
    json: PathBuf,
}

fn save(options: &CheckOptions, report: &impl Serialize) -> Result<()> {
    let path = &options.json;
    fs::write(path, serde_json::to_vec_pretty(report)?).with_context(|| format!("writing {}", path.display()))
}

/// Replaces any earlier report, which may say that the cluster is sound.
fn save_failure(options: &CheckOptions, why: &str) -> Result<()> {
    save(options, &json!({ "version": env!("CARGO_PKG_VERSION"), "passed": false, "error": why }))
}

/// Says whether the check has passed.
fn check(
    options: &CheckOptions,
    launch: &Launch,
    config: Config,
    star: &SharedStar,
    out: &mut impl Write,
) -> Result<bool> {
    let (mine, why_no_group) = steps::run(launch, config, star)?;
    let parts = lock(star).gather(&serde_json::to_vec(&mine)?)?;
    if launch.rank != 0 {
        return Ok(lock(star).broadcast(Vec::new(), 1)? == [[1]]);
    }
    let reports: Vec<RankReport> = parts.iter().map(|part| serde_json::from_slice(part)).collect::<Result<_, _>>()?;
    let is_whole = |(from, report): (u32, &RankReport)| {
        report.sent.iter().map(|pair| (pair.from, pair.to)).eq((0..launch.ranks).map(|to| (from, to)))
    };
    ensure!((0..).zip(&reports).all(is_whole), "a rank's findings are malformed");
    let report = Report::new(reports, why_no_group);
    text::write(&report, out)?;
    save(options, &report)?;
    writeln!(out, "The whole report is in {}.", options.json.display())?;
    // A launcher ends all ranks when one fails, so the others hear of it only now.
    out.flush()?;
    lock(star).broadcast(vec![vec![report.passed.into()]], 1)?;
    Ok(report.passed)
}

pub fn run(options: &CheckOptions, config: Config, out: &mut impl Write) -> Result<()> {
    let launch = Launch::find(&options.launch)?;
    let note_failure = |why: &str| if launch.rank == 0 { save_failure(options, why) } else { Ok(()) };
    // If that cannot be written, the other ranks are still told why.
    let begun = note_failure("the check has not finished");
    let outcome = Star::meet(&launch).and_then(|star| {
        let star = Arc::new(Mutex::new(star));
        begun.and_then(|()| check(options, &launch, config, &star, out)).inspect_err(|why| lock(&star).give_up(why))
    });
    let has_passed = outcome.inspect_err(|why| _ = note_failure(&format!("{why:#}")))?;
    ensure!(has_passed, "the check failed; rank 0 has the report");
    Ok(())
}
