//! What a bundle's `run` does on the GPU node.

use std::io::{Read, Seek};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::time::Instant;
use std::{env, fmt, thread};

use anyhow::{Context, Result, bail, ensure};

use super::entries::Entry;
use super::{cuda_programs, link_with_peal, workloads};
use crate::process::{Run, in_parallel};
use crate::tally::{Skip, Tally};
use crate::{ptx, workspace};

/// Begins the name in `bin/` of a program from `benches/`.
pub const BENCHMARK_PREFIX: &str = "bench-";

/// The extension of a file that stands in for a benchmark which could not be built, and says why.
pub const LACKING: &str = "lacking";

/// Where the lines for people go.
#[derive(Clone, Copy)]
pub enum Report {
    /// With everything else.
    Stdout,
    /// Apart, so that stdout holds only the benchmarks' results.
    Stderr,
}

impl Report {
    /// Prints a line.
    pub fn say(self, line: impl fmt::Display) {
        match self {
            Self::Stdout => println!("{line}"),
            Self::Stderr => eprintln!("{line}"),
        }
    }
}

/// Which entries run, and how.
#[derive(clap::Args, Default)]
pub struct Options {
    /// Run only what has one of these in its name
    pub filters: Vec<String>,
    /// Leave out what has this in its name
    #[arg(long)]
    pub skip: Vec<String>,
    /// Print the names and run nothing
    #[arg(long)]
    pub list: bool,
    /// How many cases of a suite run at once
    #[arg(long, short, default_value_t = 4)]
    pub jobs: usize,
    /// The seconds that each may take, instead of its own limit
    #[arg(long)]
    pub timeout: Option<u32>,
    /// Show the output of cases that pass too
    #[arg(long, short)]
    pub verbose: bool,
    /// How long the workloads run
    #[command(flatten)]
    pub length: workloads::Length,
    /// More arguments for each program
    #[arg(last = true)]
    pub arguments: Vec<String>,
}

/// One process to run.
struct Job {
    name: String,
    words: Vec<String>,
    seconds: u32,
}

/// Runs a bundle's entries.
pub struct Runner {
    bundle: PathBuf,
    options: Options,
    report: Report,
    tally: Mutex<Tally>,
}

impl Runner {
    /// A runner for the bundle in this folder.
    pub fn new(bundle: &Path, options: Options, report: Report) -> Self {
        Self { bundle: bundle.to_owned(), options, report, tally: Mutex::default() }
    }

    /// Runs these tests, and then the examples, which compile meanwhile.
    pub fn test(self, entries: &[Entry]) -> Result<Tally> {
        let built = tempfile::tempdir()?;
        let examples = cuda_programs(&self.bundle.join("examples")).into_iter();
        let examples = examples.map(|(name, source)| {
            let program = built.path().join(&name);
            (self.jobs_of_example(&name, &program), source, program)
        });
        let examples: Vec<_> = examples.filter(|(jobs, ..)| !jobs.is_empty()).collect();
        let compile = |(_, source, output): &(Vec<Job>, PathBuf, PathBuf)| {
            if self.options.list {
                return Ok(());
            }
            let (include, lib) = (self.bundle.join("include"), self.bundle.join("lib"));
            // With the GPU's own code in the program, the driver has nothing to compile when it runs.
            link_with_peal(self.command("nvcc")?.arg("-arch=native"), source, &include, &lib, output)
        };
        let compiled = thread::scope(|scope| {
            let compiling = scope.spawn(|| in_parallel(&examples, None, compile));
            entries.iter().for_each(|entry| self.run_entry(entry));
            compiling.join().expect("compiling does not panic")
        });
        for ((jobs, ..), compiled) in examples.iter().zip(compiled) {
            match compiled {
                Ok(()) => jobs.iter().for_each(|job| self.run(job, true)),
                failure => self.tally().check(&jobs[0].name, failure),
            }
        }
        Ok(self.tally.into_inner()?)
    }

    /// The wanted runs of an example.
    fn jobs_of_example(&self, example: &str, program: &Path) -> Vec<Job> {
        let length = self.options.length;
        let jobs = workloads::runs(example, &program.display().to_string(), length).into_iter();
        let jobs = jobs.map(|(name, words)| Job { name, words, seconds: length.seconds() });
        jobs.filter(|job| self.wants(&job.name)).collect()
    }

    /// Runs these benchmarks, and then those that came from `benches/`.
    pub fn bench(self, entries: &[Entry]) -> Result<Tally> {
        entries.iter().for_each(|entry| self.run_entry(entry));
        for program in workspace::files_in(&self.bundle.join("bin"), &[])? {
            let name = program.file_stem().and_then(|name| name.to_str()?.strip_prefix(BENCHMARK_PREFIX));
            let Some(name) = name.filter(|name| self.wants(name)).map(str::to_owned) else { continue };
            if program.extension().is_some_and(|extension| extension == LACKING) {
                let text = format!("{name}: {}", workspace::read(&program)?);
                self.tally().skipped.push(Skip { text, hardware: false });
            } else {
                self.run(&Job { name, words: vec![program.display().to_string()], seconds: 180 }, true);
            }
        }
        Ok(self.tally.into_inner()?)
    }

    fn tally(&self) -> std::sync::MutexGuard<'_, Tally> {
        self.tally.lock().expect("counting does not panic")
    }

    fn wants(&self, name: &str) -> bool {
        let any = |parts: &[String]| parts.iter().any(|part| name.contains(part));
        (self.options.filters.is_empty() || any(&self.options.filters)) && !any(&self.options.skip)
    }

    /// A program in an environment that finds the bundle's programs, libraries and PTX first.
    fn command(&self, program: &str) -> Result<Command> {
        let mut command = Command::new(program);
        let toolkit = PathBuf::from(env::var_os("CUDA_HOME").unwrap_or("/usr/local/cuda".into()));
        for (variable, ours, last) in [("PATH", "bin", Some(toolkit.join("bin"))), ("LD_LIBRARY_PATH", "lib", None)] {
            let theirs = env::var_os(variable);
            let folders = [self.bundle.join(ours)].into_iter().chain(theirs.iter().flat_map(env::split_paths));
            command.env(variable, env::join_paths(folders.chain(last))?);
        }
        command.env(ptx::FOLDER_VARIABLE, self.bundle.join("ptx"));
        Ok(command)
    }

    fn run_entry(&self, entry: &Entry) {
        let job = |name, extra: &[&str]| {
            let words = entry.under.split_whitespace().chain(entry.command.split_whitespace());
            let words = words.map(|word| word.replace("{bundle}", &self.bundle.to_string_lossy()));
            let words = words.chain(extra.iter().map(|&word| word.to_owned())).collect();
            Job { name, words, seconds: entry.seconds }
        };
        let Some(part) = entry.cases else { return self.run(&job(entry.name.to_owned(), &[]), true) };
        match self.cases(entry, part) {
            Ok(cases) => {
                let run = |case: &String| {
                    self.run(&job(format!("{}/{case}", entry.name), &["--exact", case, "--nocapture"]), false)
                };
                in_parallel(&cases, Some(self.options.jobs), run);
            }
            Err(error) => self.tally().check(entry.name, Err(error)),
        }
    }

    fn cases(&self, entry: &Entry, part: &str) -> Result<Vec<String>> {
        let list = self.limited(entry.seconds)?.args(entry.command.split_whitespace()).arg("--list").read()?;
        let cases = list.lines().filter_map(|line| line.strip_suffix(": test")).filter(|case| case.contains(part));
        let cases: Vec<_> = cases.map(str::to_owned).collect();
        ensure!(!cases.is_empty(), "`{} --list` gave no case with `{part}` in its name", entry.command);
        Ok(cases)
    }

    /// `timeout`, which ends the program's children too.
    fn limited(&self, seconds: u32) -> Result<Command> {
        let mut timeout = self.command("timeout")?;
        timeout.args(["--kill-after=2", &seconds.to_string()]);
        Ok(timeout)
    }

    /// Runs a job if it is wanted, and prints and counts the outcome.
    fn run(&self, job: &Job, show_output: bool) {
        if !self.wants(&job.name) {
            return;
        }
        if self.options.list {
            return println!("{}", job.name);
        }
        let (start, mut output) = (Instant::now(), String::new());
        let result = self.execute(job, &mut output);
        let skips = output.lines().filter_map(|line| Skip::announced(line).or_else(|| Skip::ignored(line)));
        let skips: Vec<_> = skips.collect();

        let mut tally = self.tally();
        let (name, seconds) = (&job.name, start.elapsed().as_secs_f64());
        match &result {
            Err(error) => {
                self.report.say(format_args!("FAILED  {name} ({seconds:.1} s): {error:#}"));
                tally.failed.push(name.clone());
            }
            Ok(()) if skips.is_empty() => {
                self.report.say(format_args!("ok      {name} ({seconds:.1} s)"));
                tally.passed += 1;
            }
            Ok(()) => {
                self.report.say(format_args!("skipped {name} ({seconds:.1} s)"));
                tally.skipped.extend(skips);
            }
        }
        if result.is_err() || show_output || self.options.verbose {
            output.lines().filter(|line| !line.is_empty()).for_each(|line| {
                // A benchmark's results stay as they are, for the programs that read them.
                if line.starts_with('{') { println!("{line}") } else { self.report.say(format_args!("    {line}")) }
            });
        }
    }

    fn execute(&self, job: &Job, output: &mut String) -> Result<()> {
        let seconds = self.options.timeout.unwrap_or(job.seconds);
        // A file, because a child that outlives the job would hold a pipe open.
        let mut log = tempfile::tempfile()?;
        let mut command = self.limited(seconds)?;
        command.args(&job.words).args(&self.options.arguments).stdin(Stdio::null());
        let start = Instant::now();
        let status =
            command.stdout(log.try_clone()?).stderr(log.try_clone()?).status().context("cannot start `timeout`")?;
        let mut bytes = Vec::new();
        log.rewind()?;
        log.read_to_end(&mut bytes)?;
        *output = String::from_utf8_lossy(&bytes).into_owned();
        match status.success() {
            true => Ok(()),
            false if start.elapsed().as_secs() >= seconds.into() => bail!("timed out"),
            false => bail!("{status}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A suite with a case of each outcome.
    const SUITE: &str = r#"case "$1$2" in
        --list) printf '%s: test\n' a::passes a::fails b::hangs b::skips; echo '4 tests' ;;
        --exacta::passes) test "$3" = --nocapture ;;
        --exactb::hangs) sleep 600 ;;
        --exactb::skips) echo 'SKIP[hardware] skips: no NIC' ;;
        *) exit 3 ;;
    esac"#;

    fn run_suite(cases: &'static str, options: Options) -> Tally {
        let bundle = tempfile::tempdir().unwrap();
        let script = bundle.path().join("suite");
        std::fs::write(&script, SUITE).unwrap();
        let command = format!("sh {}", script.display()).leak();
        let entry = Entry { name: "suite", command, cases: Some(cases), ..Entry::PLAIN };
        Runner::new(bundle.path(), options, Report::Stdout).test(&[entry]).unwrap()
    }

    #[test]
    fn each_case_is_counted_by_its_outcome() {
        let tally = run_suite("", Options { skip: vec!["hangs".into()], ..Options::default() });
        assert_eq!(
            tally.to_string(),
            "SKIP[hardware] skips: no NIC\nFAILED suite/a::fails\n1 passed, 1 failed, 1 skipped"
        );
    }

    #[test]
    fn a_benchmark_that_the_bundle_lacks_is_a_skip() {
        let bundle = tempfile::tempdir().unwrap();
        workspace::write_if_changed(&bundle.path().join("bin/bench-post-ucx.lacking"), "no headers").unwrap();
        let tally = Runner::new(bundle.path(), Options::default(), Report::Stderr).bench(&[]).unwrap();
        assert_eq!(tally.to_string(), "SKIP post-ucx: no headers\n0 passed, 0 failed, 1 skipped");
    }

    #[test]
    fn a_case_that_hangs_fails() {
        let tally = run_suite("", Options { filters: vec!["b::h".into()], timeout: Some(1), ..Options::default() });
        assert_eq!(tally.to_string(), "FAILED suite/b::hangs\n0 passed, 1 failed, 0 skipped");
    }

    #[test]
    fn a_suite_with_none_of_the_wanted_cases_fails() {
        assert_eq!(run_suite("c::", Options::default()).failed, ["suite"]);
    }
}
