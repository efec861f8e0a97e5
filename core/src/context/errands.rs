//! A thread for work that may wait in the CUDA driver, which the control and proxy threads must never do.

use std::sync::mpsc::{self, Sender};
use std::thread::JoinHandle;
use std::time::Duration;

use crate::Result;

type Errand = Box<dyn FnOnce() -> Result<()> + Send>;

/// Hands out errands, which run in order. Those that come after the thread's end are dropped.
#[derive(Clone)]
pub(super) struct Errands(Sender<Option<Errand>>);

impl Errands {
    pub fn run(&self, errand: impl FnOnce() -> Result<()> + Send + 'static) {
        _ = self.0.send(Some(Box::new(errand)));
    }

    /// Waits for those that were handed out so far, or until `patience` is over.
    pub fn catch_up(&self, patience: Duration) {
        let (done, ended) = mpsc::channel::<()>();
        self.run(move || {
            drop(done);
            Ok(())
        });
        _ = ended.recv_timeout(patience);
    }
}

/// Finishes the errands that it has, and ends, when this is dropped.
pub(super) struct ErrandThread {
    errands: Errands,
    thread: Option<JoinHandle<()>>,
}

impl ErrandThread {
    pub fn start() -> Result<(Errands, Self)> {
        let (sender, receiver) = mpsc::channel::<Option<Errand>>();
        let thread = crate::threads::spawn("peal-errands", move || {
            while let Ok(Some(errand)) = receiver.recv() {
                log_failure(errand());
            }
        })?;
        Ok((Errands(sender.clone()), Self { errands: Errands(sender), thread: Some(thread) }))
    }
}

impl Drop for ErrandThread {
    fn drop(&mut self) {
        _ = self.errands.0.send(None);
        _ = self.thread.take().map(JoinHandle::join);
    }
}

/// For a failure that has no caller to go to.
pub(super) fn log_failure(outcome: Result<()>) {
    if let Err(error) = outcome {
        log::error!("{error}");
    }
}
