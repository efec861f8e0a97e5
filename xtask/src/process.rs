//! Running other programs.

use std::env;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

/// Ways to run a command in which a failure names the command.
pub trait Run {
    /// The command line, for messages.
    fn line(&self) -> String;
    /// Runs it with our own output streams.
    fn run(&mut self) -> Result<()>;
    /// Runs it and returns what it printed. Its error stream is shown only if it fails.
    fn read(&mut self) -> Result<String>;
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
}

/// Where a program is on `PATH`.
pub fn on_path(program: &str) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH")?).map(|folder| folder.join(program)).find(|path| path.is_file())
}
