//! Runs the parts of a test in processes of their own.
#![allow(dead_code, reason = "each test program uses some of it")]

use std::io::{self, BufRead};
use std::process::{Command, Stdio};
use std::time::Duration;

use data_encoding::HEXLOWER;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

const PART: &str = "TEST_PART";
/// Not 0, which a process that found no such test would give too.
const PASSED: i32 = 42;
/// Tells messages from the test harness's own output.
const MARK: &str = "message:";

/// How the processes of the test called `test` are started.
#[derive(Default)]
pub struct Launch<'a> {
    pub test: &'a str,
    /// The command that each runs under.
    pub under: &'a [&'a str],
    pub variables: &'a [(&'a str, &'a str)],
}

/// Whether this process is one of a test's parts.
pub fn is_part() -> bool {
    std::env::var_os(PART).is_some()
}

impl Launch<'_> {
    /// Runs one part, or two that can [`send`] to each other. Each process runs the test again as far as this call.
    pub fn run(&self, parts: &[fn()]) {
        if let Ok(index) = std::env::var(PART) {
            std::thread::spawn(|| {
                std::thread::sleep(Duration::from_secs(50));
                eprintln!("the test ran out of time");
                std::process::exit(1)
            });
            parts[index.parse::<usize>().unwrap()]();
            die();
        }
        let ((first_in, second_out), (second_in, first_out)) = (io::pipe().unwrap(), io::pipe().unwrap());
        // The harness writes to its output before the part runs, so the readers outlast the processes.
        let _readers = (first_in.try_clone().unwrap(), second_in.try_clone().unwrap());
        let ends = [(first_in, first_out), (second_in, second_out)];
        let start = |(index, (input, output)): (usize, (io::PipeReader, io::PipeWriter))| {
            let program = std::env::current_exe().unwrap();
            let mut words = self.under.iter().map(AsRef::as_ref).chain([program.as_os_str()]);
            let mut command = Command::new(words.next().unwrap());
            command.args(words).args(["--exact", self.test, "--nocapture"]);
            command.envs(self.variables.iter().copied()).env(PART, index.to_string());
            command.stdin(input).stdout(output).stderr(Stdio::inherit()).spawn().unwrap()
        };
        let children = Vec::from_iter(ends.into_iter().take(parts.len()).enumerate().map(start));
        let codes = Vec::from_iter(children.into_iter().map(|mut child| child.wait().unwrap().code()));
        assert_eq!(codes, vec![Some(PASSED); parts.len()], "{:?}", self.variables);
    }
}

/// Ends a part that has passed, and runs no destructor or exit handler.
pub fn die() -> ! {
    // SAFETY: the call has no precondition.
    unsafe { libc::_exit(PASSED) }
}

pub fn send(bytes: &[u8]) {
    println!("{MARK}{}", HEXLOWER.encode(bytes));
}

pub fn receive() -> Vec<u8> {
    let mut lines = io::stdin().lock().lines().map(Result::unwrap);
    let message = lines.find_map(|line| Some(line.split_once(MARK)?.1.to_owned())).expect("the other part has ended");
    HEXLOWER.decode(message.as_bytes()).unwrap()
}

/// `ulimit`
pub fn set_limit(resource: Resource, limit: u64) {
    setrlimit(resource, Rlimit { current: Some(limit), ..getrlimit(resource) }).unwrap();
}

pub fn open_descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}
