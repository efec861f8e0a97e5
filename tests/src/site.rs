//! A worker, as its case sees it.

use std::cell::{Cell, RefCell};
use std::io;
use std::os::fd::AsRawFd;
use std::process::{self, Child, Stdio};
use std::time::Instant;

use serde::de::DeserializeOwned;

use crate::protocol::{self, Command, Refusal};
use crate::worker;

/// Dropping it kills the process.
pub struct Site {
    child: RefCell<Child>,
    was_killed: Cell<bool>,
    /// When the case's time is up.
    pub deadline: Cell<Instant>,
}

impl Site {
    /// Starts a worker, by way of the command `under` if that is not empty.
    pub fn spawn(under: &[&str]) -> Self {
        let program = std::env::current_exe().unwrap();
        let mut words = under.iter().map(AsRef::as_ref).chain([program.as_os_str(), worker::ARGUMENT.as_ref()]);
        let mut command = process::Command::new(words.next().unwrap());
        // Several ranks' streams would otherwise share the driver's eight connections, and queue behind each other.
        command.args(words).env("CUDA_DEVICE_MAX_CONNECTIONS", "32");
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().expect("starting a worker");
        Self { child: RefCell::new(child), was_killed: Cell::new(false), deadline: Cell::new(Instant::now()) }
    }

    pub fn id(&self) -> u32 {
        self.child.borrow().id()
    }

    /// The worker's answer. This is the watchdog too: it fails the case if the deadline comes first.
    #[track_caller]
    pub fn try_call<T: DeserializeOwned>(&self, command: Command) -> Result<T, Refusal> {
        let child = &mut *self.child.borrow_mut();
        let mut exchange = || {
            protocol::send(child.stdin.as_mut().unwrap(), &command)?;
            let answers = child.stdout.as_mut().unwrap();
            let mut watched = libc::pollfd { fd: answers.as_raw_fd(), events: libc::POLLIN, revents: 0 };
            let left = self.deadline.get().saturating_duration_since(Instant::now());
            // SAFETY: one valid entry.
            match unsafe { libc::poll(&raw mut watched, 1, left.as_millis() as i32) } {
                0 => Err(io::Error::other("the case ran out of time")),
                _ => protocol::receive(answers),
            }
        };
        match exchange() {
            Ok(answer) => answer,
            Err(error) => {
                _ = child.kill();
                panic!("no answer from the worker: {error}; it ended with {}", child.wait().unwrap())
            }
        }
    }

    #[track_caller]
    pub fn call<T: DeserializeOwned>(&self, command: Command) -> T {
        self.try_call(command).unwrap()
    }

    /// Stops every thread of the worker, or lets them go on.
    pub fn set_stopped(&self, stopped: bool) {
        let id = self.id() as libc::pid_t;
        // SAFETY: the id is that of our own child, which has not been reaped.
        unsafe {
            assert_eq!(libc::kill(id, if stopped { libc::SIGSTOP } else { libc::SIGCONT }), 0);
            assert!(!stopped || libc::waitpid(id, std::ptr::null_mut(), libc::WUNTRACED) == id);
        }
    }

    /// Lets an idle worker exit, which is when valgrind looks for its leaks.
    pub fn finish(self) {
        // Waiting closes its pipe first.
        let ended = self.child.borrow_mut().wait().unwrap();
        assert!(ended.success(), "the worker ended with {ended}");
    }

    pub fn kill(&self) {
        self.was_killed.set(true);
        let mut child = self.child.borrow_mut();
        _ = child.kill().and_then(|()| child.wait());
    }

    /// A worker that ended in any other way fails the next call.
    pub fn was_killed(&self) -> bool {
        self.was_killed.get()
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        self.kill();
    }
}
