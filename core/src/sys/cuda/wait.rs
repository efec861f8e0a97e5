//! Waiting for the kernels that are running, without breaking another thread's stream capture.
//!
//! `cuCtxSynchronize` and `cuCtxRecordEvent` invalidate every capture of the context, whatever the thread's capture
//! mode. Loading a module and unloading one each wait for the context's kernels, and leave captures whole. Loading also
//! holds up other threads' copies and launches meanwhile, as `cuMemFree` does, and unloading does not.

use super::{DriverResult, Gpu, RawModule};
use crate::Result;

const IDLE_MODULE: &[u8] = b".version 7.0\n.target sm_75\n.address_size 64\n.visible .entry idle() { ret; }\n";
const SPARE_MODULES: usize = 32;

impl Gpu {
    /// Waits for the work that is in the context now, the application's too. Other threads may go on copying and
    /// launching, except during a call that finds no spare module and loads more.
    pub fn synchronize(&self) -> Result<()> {
        let _entered = self.enter()?;
        let spare = self.spare_modules().pop();
        let module = spare.map_or_else(|| self.load_spare_modules().and_then(|()| self.load_idle_module()), Ok)?;
        // SAFETY: nothing uses the module.
        Ok(unsafe { self.driver().unload_module(module) }?)
    }

    /// Prepares for [`Gpu::synchronize`]. This waits for running kernels, so a context does it when it is made.
    pub(super) fn load_spare_modules(&self) -> DriverResult {
        let _entered = self.enter()?;
        (0..SPARE_MODULES).try_for_each(|_| self.load_idle_module().map(|module| self.spare_modules().push(module)))
    }

    /// Waits as `cuMemFree` does, and needs no free memory.
    pub(super) fn wait_as_free_does(&self) -> DriverResult {
        // SAFETY: nothing uses the module.
        self.load_idle_module().and_then(|module| unsafe { self.driver().unload_module(module) })
    }

    fn load_idle_module(&self) -> DriverResult<RawModule> {
        // SAFETY: the image is PTX text.
        unsafe { self.driver().load_module(IDLE_MODULE, &mut String::new()) }
    }
}
