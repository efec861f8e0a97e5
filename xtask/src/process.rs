//! Running other programs.

use std::io::{self, BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Command, ExitCode, ExitStatus, Stdio};
use std::sync::{Mutex, OnceLock};
use std::{env, thread};

use anyhow::{Context, Result, ensure};

/// Ways to run a command in which a failure names the command.
pub trait Run {
    /// The command line, for messages.
    fn line(&self) -> String;
    /// Runs it with our own output streams.
    fn run(&mut self) -> Result<()>;
    /// Runs it and returns what it printed. Its error stream is shown only if it fails.
    fn read(&mut self) -> Result<String>;
    /// Runs it and returns all that it prints, showing meanwhile the lines that `show` accepts.
    fn tee(&mut self, show: impl FnMut(&str) -> bool) -> Result<(ExitStatus, String)>;
}

impl Run for Command {
    fn line(&self) -> String {
        let words = [self.get_program()].into_iter().chain(self.get_args());
        words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ")
    }

    fn run(&mut self) -> Result<()> {
        let status = self.stdin(Stdio::null()).status().with_context(|| format!("cannot start `{}`", self.line()))?;
        ensure!(status.success(), "`{}` failed ({status})", self.line());
        Ok(())
    }

    fn read(&mut self) -> Result<String> {
        let output = self.output().with_context(|| format!("cannot start `{}`", self.line()))?;
        let [out, err] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
        ensure!(output.status.success(), "`{}` failed ({})\n{out}{err}", self.line(), output.status);
        Ok(out.into_owned())
    }

    fn tee(&mut self, mut show: impl FnMut(&str) -> bool) -> Result<(ExitStatus, String)> {
        let (reader, writer) = io::pipe()?;
        let child = self.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer).spawn();
        let mut child = child.with_context(|| format!("cannot start `{}`", self.line()))?;
        // The command holds our ends of the pipe, and the reader sees no end of file until they are closed.
        self.stdout(Stdio::inherit()).stderr(Stdio::inherit());
        let mut output = String::new();
        for line in BufReader::new(reader).split(b'\n') {
            let line = String::from_utf8_lossy(&line?).into_owned() + "\n";
            if show(&line) {
                print!("{line}");
            }
            output += &line;
        }
        Ok((child.wait()?, output))
    }
}

/// Where a program is on `PATH`.
pub fn on_path(program: &str) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH")?).map(|folder| folder.join(program)).find(|path| path.is_file())
}

/// Maps `items` on this many threads, or on one for each core, and keeps their order.
pub fn in_parallel<T: Sync, R: Send + Sync>(
    items: &[T],
    threads: Option<usize>,
    work: impl Fn(&T) -> R + Sync,
) -> Vec<R> {
    let threads = threads.unwrap_or_else(|| thread::available_parallelism().map_or(1, usize::from));
    let results: Vec<_> = items.iter().map(|_| OnceLock::new()).collect();
    let queue = Mutex::new(items.iter().zip(&results));
    let next = || queue.lock().ok()?.next();
    thread::scope(|scope| {
        for _ in 0..threads.max(1) {
            scope.spawn(|| {
                while let Some((item, result)) = next() {
                    result.get_or_init(|| work(item));
                }
            });
        }
    });
    results.into_iter().filter_map(OnceLock::into_inner).collect()
}

/// How a program ends, given whether all that it checked was right.
pub fn exit_code(outcome: Result<bool>) -> ExitCode {
    let passed = outcome.inspect_err(|error| eprintln!("error: {error:#}")).unwrap_or(false);
    if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
