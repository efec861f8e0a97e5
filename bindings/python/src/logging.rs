//! The library's log, for Python's `logging`. Its threads must never wait for the GIL, so records wait in a queue for the
//! next call.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{LazyLock, Mutex};

use log::{Level, LevelFilter, Log, Metadata, Record};
use pyo3::prelude::*;

/// Records past this many are dropped until the queue has been read.
const MOST_RECORDS: usize = 4096;

struct Queue {
    sender: SyncSender<(Level, String)>,
    receiver: Mutex<Receiver<(Level, String)>>,
    /// Counts only whole records, so that a forked child never waits for one that a thread was writing.
    waiting: AtomicUsize,
}

static QUEUE: LazyLock<Queue> = LazyLock::new(|| {
    let (sender, receiver) = mpsc::sync_channel(MOST_RECORDS);
    Queue { sender, receiver: Mutex::new(receiver), waiting: AtomicUsize::new(0) }
});

impl Log for Queue {
    fn enabled(&self, _: &Metadata) -> bool {
        true
    }

    fn log(&self, record: &Record) {
        if self.sender.try_send((record.level(), record.args().to_string())).is_ok() {
            self.waiting.fetch_add(1, Ordering::Relaxed);
        }
    }

    fn flush(&self) {}
}

pub fn install() {
    if log::set_logger(&*QUEUE).is_ok() {
        log::set_max_level(LevelFilter::Debug);
    }
}

/// Hands the waiting records to the logger `peal`.
pub fn forward(py: Python<'_>) -> PyResult<()> {
    if QUEUE.waiting.load(Ordering::Relaxed) == 0 {
        return Ok(());
    }
    let records = QUEUE
        .receiver
        .try_lock()
        .map(|receiver| Vec::from_iter(receiver.try_iter().take(QUEUE.waiting.swap(0, Ordering::Relaxed))));
    let logger = py.import("logging")?.call_method1("getLogger", ("peal",))?;
    records.unwrap_or_default().into_iter().try_for_each(|(level, message)| {
        let method = if level == Level::Warn { "warning".into() } else { level.as_str().to_lowercase() };
        logger.call_method1(method, ("%s", message)).map(drop)
    })
}
