//! Calls into the library: without the GIL, with its errors as exceptions, and open to Ctrl-C.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use peal::{Error, Result, Status};
use pyo3::prelude::*;

use crate::logging;

/// How long a wait goes without looking for Ctrl-C.
const SLICE: Duration = Duration::from_millis(50);
/// How long a wait polls before it begins to sleep.
const SPIN: Duration = Duration::from_micros(200);

pub fn exception(py: Python<'_>, error: &Error) -> PyErr {
    let arguments = (error.status() as u32, error.to_string());
    let made = py.import("peal.errors").and_then(|errors| errors.call_method1("_from_status", arguments));
    made.map_or_else(|failure| failure, PyErr::from_value)
}

/// Runs a call that does not wait for a peer.
pub fn call<T: Send>(py: Python<'_>, work: impl FnOnce() -> Result<T> + Send) -> PyResult<T> {
    let outcome = py.detach(work);
    logging::forward(py)?;
    outcome.map_err(|error| exception(py, &error))
}

/// Runs a call that waits for a peer and cannot be polled. After Ctrl-C it goes on to its own end, on another thread.
pub fn call_aside<T: Send + 'static>(py: Python<'_>, work: impl FnOnce() -> Result<T> + Send + 'static) -> PyResult<T> {
    let (sender, mut receiver) = mpsc::channel();
    thread::Builder::new().name("peal-call".into()).spawn(move || drop(sender.send(work())))?;
    loop {
        let waiting = &mut receiver;
        match py.detach(move || waiting.recv_timeout(SLICE)) {
            Ok(outcome) => return call(py, || outcome),
            Err(RecvTimeoutError::Timeout) => py.check_signals()?,
            Err(RecvTimeoutError::Disconnected) => return call(py, || Err(Status::Internal.into())),
        }
    }
}

/// Seconds that the package has checked. Infinity never passes.
pub fn duration(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)
}

/// Makes a wait out of polls, which leave no record of failure. The last try has a timeout, and so explains itself.
pub fn wait<T: Send>(py: Python<'_>, seconds: f64, attempt: impl Fn(Duration) -> Result<T> + Sync) -> PyResult<T> {
    let (started, timeout) = (Instant::now(), duration(seconds));
    loop {
        let slice_end = started.elapsed() + SLICE;
        let outcome = call(py, || {
            loop {
                let waited = started.elapsed();
                if waited >= timeout {
                    return attempt(timeout.min(Duration::from_nanos(1))).map(Some);
                }
                match attempt(Duration::ZERO) {
                    Err(error) if error.status() == Status::TimedOut => {}
                    outcome => return outcome.map(Some),
                }
                match waited {
                    _ if waited >= slice_end => return Ok(None),
                    _ if waited < SPIN => thread::yield_now(),
                    _ => thread::sleep((waited / 32).min(Duration::from_millis(1))),
                }
            }
        })?;
        match outcome {
            Some(value) => return Ok(value),
            None => py.check_signals()?,
        }
    }
}
