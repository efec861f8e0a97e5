//! Ending every wait of a context.
//!
//! A hung kernel often has a thread stuck behind it in `cudaFree`, and then no driver copy can reach the kernel. So the
//! word also goes through the inbox, which the waiters apply themselves.

use std::sync::atomic::{AtomicBool, Ordering};

use peal_device::inbox::Mark;

use super::Context;
use crate::sync::Mutex;
use crate::{Error, Result, Status};

pub(super) struct Abort {
    is_on: AtomicBool,
    /// The last inbox entry that sets the word.
    last_entry: Mutex<Mark>,
}

impl Abort {
    pub fn new() -> Self {
        Self { is_on: AtomicBool::new(false), last_entry: Mutex::new(0) }
    }

    pub fn is_on(&self) -> bool {
        self.is_on.load(Ordering::Relaxed)
    }
}

impl Context {
    /// Ends every wait of this context, running or later, with [`Status::Aborted`], until [`Context::resume_waits`].
    /// A post that was waiting fails its channel.
    pub fn abort_waits(&self) -> Result<()> {
        let shared = self.shared();
        shared.abort.is_on.store(true, Ordering::Relaxed);
        shared.sides.host.set_aborted(true)?;
        let Some(side) = &shared.sides.gpu else { return Ok(()) };
        // If the inbox stays full there is no waiter, and the copy is enough.
        shared.proxy.wait_until(shared.config.timeout, |engine| {
            // SAFETY: whoever can apply the inbox keeps its side.
            let entry = unsafe { engine.store_on_gpu(side.aborted_word(), 1) };
            entry.map(|entry| *shared.abort.last_entry.lock() = entry).is_some()
        });
        shared.proxy.alarm().ring_surely();
        side.set_aborted(true)
    }

    /// Lets waits run again.
    pub fn resume_waits(&self) -> Result<()> {
        let shared = self.shared();
        let entry = *shared.abort.last_entry.lock();
        if !shared.proxy.wait_until(shared.config.timeout, |engine| engine.has_applied(entry)) {
            return Err(Error::new(Status::Busy, "the GPU has yet to take in the abort; let its kernels end"));
        }
        shared.abort.is_on.store(false, Ordering::Relaxed);
        shared.sides.try_each(|side| side.set_aborted(false))
    }
}
