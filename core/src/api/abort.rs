//! Ending every wait of a context.
//!
//! While a kernel hangs, another thread is often blocked in `cudaFree`, and then no driver copy can reach the kernel.
//! So the abort flag is in host memory, where waiting threads poll it.

use std::sync::atomic::Ordering;

use super::Context;
use crate::Result;

impl Context {
    /// Ends every wait of this context, running or later, with [`Status::Aborted`](crate::Status::Aborted), until
    /// [`Context::resume_waits`]. A post that was waiting fails its channel.
    pub fn abort_waits(&self) -> Result<()> {
        self.set_aborted(true)
    }

    /// Lets waits run again.
    pub fn resume_waits(&self) -> Result<()> {
        self.set_aborted(false)
    }

    fn set_aborted(&self, aborted: bool) -> Result<()> {
        self.runtime().owner.check()?;
        self.runtime().aborted.store(aborted, Ordering::Relaxed);
        self.runtime().sides.iter().for_each(|side| side.set_aborted(aborted));
        Ok(())
    }
}
