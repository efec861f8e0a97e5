//! A thread for jobs that may wait in the CUDA driver, which the control and proxy threads must never do.

use std::sync::mpsc::{self, Sender};
use std::time::Duration;

use crate::Result;
use crate::sys::thread::Worker;

type Job = Box<dyn FnOnce() -> Result<()> + Send>;

/// Jobs run in order. Those that come after the thread's end are dropped.
#[derive(Clone)]
pub(crate) struct WorkQueue(Sender<Option<Job>>);

impl WorkQueue {
    /// The queue, and its thread, which finishes the jobs that it has when it is dropped.
    pub fn start() -> Result<(Self, Worker)> {
        let (sender, receiver) = mpsc::channel::<Option<Job>>();
        let run = move |_| receiver.iter().map_while(|job| job).for_each(|job| log_failure(job()));
        Ok((Self(sender.clone()), Worker::spawn("peal-work", move || _ = sender.send(None), run)?))
    }

    pub fn run(&self, job: impl FnOnce() -> Result<()> + Send + 'static) {
        _ = self.0.send(Some(Box::new(job)));
    }

    /// Waits for the jobs that were queued so far, or until `timeout` is over.
    pub fn drain(&self, timeout: Duration) {
        let (done, ended) = mpsc::channel::<()>();
        self.run(move || {
            drop(done);
            Ok(())
        });
        _ = ended.recv_timeout(timeout);
    }
}

/// For a failure that has no caller to go to.
pub(crate) fn log_failure(outcome: Result<()>) {
    if let Err(error) = outcome {
        log::error!("{error}");
    }
}
