//! A thread for work that may wait in the CUDA driver, which the control and proxy threads must never do.

use std::sync::mpsc::{self, Sender};
use std::thread::JoinHandle;
use std::time::Duration;

use crate::Result;

type Job = Box<dyn FnOnce() -> Result<()> + Send>;

/// Hands out errands, which run in order. Those that come after the thread's end are dropped.
#[derive(Clone)]
pub(crate) struct WorkQueue(Sender<Option<Job>>);

impl WorkQueue {
    pub fn run(&self, job: impl FnOnce() -> Result<()> + Send + 'static) {
        _ = self.0.send(Some(Box::new(job)));
    }

    /// Waits for those that were handed out so far, or until `timeout` is over.
    pub fn drain(&self, timeout: Duration) {
        let (done, ended) = mpsc::channel::<()>();
        self.run(move || {
            drop(done);
            Ok(())
        });
        _ = ended.recv_timeout(timeout);
    }
}

/// Finishes the errands that it has, and ends, when this is dropped.
pub(crate) struct WorkThread {
    work_queue: WorkQueue,
    thread: Option<JoinHandle<()>>,
}

impl WorkThread {
    pub fn start() -> Result<(WorkQueue, Self)> {
        let (sender, receiver) = mpsc::channel::<Option<Job>>();
        let thread = crate::sys::thread::spawn("peal-errands", move || {
            while let Ok(Some(job)) = receiver.recv() {
                log_failure(job());
            }
        })?;
        Ok((WorkQueue(sender.clone()), Self { work_queue: WorkQueue(sender), thread: Some(thread) }))
    }
}

impl Drop for WorkThread {
    fn drop(&mut self) {
        _ = self.work_queue.0.send(None);
        _ = self.thread.take().map(JoinHandle::join);
    }
}

/// For a failure that has no caller to go to.
pub(crate) fn log_failure(outcome: Result<()>) {
    if let Err(error) = outcome {
        log::error!("{error}");
    }
}
