//! A thread for jobs that may wait in the CUDA driver, which the control and proxy threads must never do.

use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use crate::Result;
use crate::sys::thread::Worker;

type Job = Box<dyn FnOnce() -> Result<()> + Send>;

/// Jobs run in order. Those that come after the thread's end are dropped.
#[derive(Clone)]
pub(crate) struct WorkQueue(Sender<Option<Job>>);

/// The jobs of a queue that has no thread yet.
pub(crate) struct Jobs(Receiver<Option<Job>>);

impl WorkQueue {
    pub fn new() -> (Self, Jobs) {
        let (sender, receiver) = mpsc::channel();
        (Self(sender), Jobs(receiver))
    }

    /// Starts the thread, which finishes the jobs that it has when it is dropped.
    pub fn start(&self, jobs: Jobs) -> Result<Worker> {
        let run = move |_| jobs.0.iter().map_while(|job| job).for_each(|job| log_failure(job()));
        let sender = self.0.clone();
        Worker::spawn("peal-work", move || _ = sender.send(None), run)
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
