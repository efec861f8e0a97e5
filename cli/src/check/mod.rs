//! `peal check`.

mod findings;
mod launch;
mod star;
mod steps;
mod text;
mod verdicts;

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use anyhow::{Context as _, Result, ensure};
use peal::Config;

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

/// Says whether the check has passed.
fn check(
    options: &CheckOptions,
    launch: &Launch,
    config: Config,
    star: &SharedStar,
    out: &mut impl Write,
) -> Result<bool> {
    let writing = || format!("writing {}", options.json.display());
    if launch.rank == 0 {
        // A bad name fails now, and an earlier report stays until there is a new one.
        File::options().append(true).create(true).open(&options.json).with_context(writing)?;
    }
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
    let write_json = || {
        let mut file = BufWriter::new(File::create(&options.json)?);
        serde_json::to_writer_pretty(&mut file, &report)?;
        file.flush()
    };
    write_json().with_context(writing)?;
    writeln!(out, "The whole report is in {}.", options.json.display())?;
    // A launcher ends all ranks when one fails, so the others hear of it only now.
    out.flush()?;
    lock(star).broadcast(vec![vec![report.passed.into()]], 1)?;
    Ok(report.passed)
}

pub fn run(options: &CheckOptions, config: Config, out: &mut impl Write) -> Result<()> {
    let launch = Launch::find(&options.launch)?;
    let star = Arc::new(Mutex::new(Star::meet(&launch)?));
    let has_passed = check(options, &launch, config, &star, out).inspect_err(|why| lock(&star).give_up(why))?;
    ensure!(has_passed, "the check failed; rank 0 has the report");
    Ok(())
}
