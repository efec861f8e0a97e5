//! Ownership of what the driver hands out.

use std::sync::Arc;

use super::{Code, DriverError, DriverResult, Gpu, RawModule, RawPhysical, RawPool, RawStream};

/// Something that must be given back to the driver.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Resource {
    Memory(u64),
    Pinned(u64),
    HostRegistration(u64),
    LegacyImport(u64),
    Physical(RawPhysical),
    Reservation {
        addr: u64,
        len: u64,
    },
    Mapping {
        addr: u64,
        len: u64,
    },
    Pool(RawPool),
    Stream(RawStream),
    Module(RawModule),
    /// Waits for running kernels, which may be using the memory that is released next. `cuMemUnmap` does not wait, nor
    /// does `cuMemFree` for a pool's memory.
    KernelUse,
}

/// Resources that are given back together, the last first.
#[derive(Debug)]
pub(crate) struct Owned {
    gpu: Arc<Gpu>,
    /// Kept apart, so that the stream of a context's first list takes no allocation.
    first: Option<Resource>,
    later: Vec<Resource>,
}

impl Owned {
    /// Owns one resource, which the caller has just had from this GPU's driver.
    pub(crate) fn of(gpu: &Arc<Gpu>, resource: Resource) -> Self {
        Self { gpu: gpu.clone(), first: Some(resource), later: Vec::new() }
    }

    /// Owns an allocation from a pool, which kernels may use.
    pub(crate) fn of_pool_memory(gpu: &Arc<Gpu>, addr: u64) -> Self {
        Self { gpu: gpu.clone(), first: Some(Resource::Memory(addr)), later: vec![Resource::KernelUse] }
    }

    /// Owns one more.
    pub(crate) fn push(&mut self, resource: Resource) {
        self.later.push(resource);
    }

    pub(crate) fn gpu(&self) -> &Arc<Gpu> {
        &self.gpu
    }

    /// Attempts every step, and returns the first error.
    pub(crate) fn release(mut self) -> DriverResult {
        self.give_back()
    }

    fn give_back(&mut self) -> DriverResult {
        let Some(first) = self.first.take() else { return Ok(()) };
        // Most of these calls work with no context, so they are made even if it cannot be entered.
        let entered = self.gpu.enter();
        let mut outcome = entered.as_ref().map(drop).map_err(|error| *error);
        let driver = self.gpu.driver();
        for resource in self.later.drain(..).rev().chain([first]) {
            // SAFETY: the resource is ours alone and is given back once, and its holder has finished with it.
            let step = unsafe {
                match resource {
                    Resource::Memory(addr) => driver.free(addr),
                    Resource::Pinned(addr) => driver.free_pinned(addr),
                    Resource::HostRegistration(addr) => driver.unregister_host(addr),
                    Resource::LegacyImport(addr) => driver.close_legacy(addr),
                    Resource::Physical(physical) => driver.release_physical(physical),
                    Resource::Reservation { addr, len } => driver.unreserve(addr, len),
                    Resource::Mapping { addr, len } => driver.unmap(addr, len),
                    Resource::Pool(pool) => driver.destroy_pool(pool),
                    Resource::Stream(stream) => driver.destroy_stream(stream),
                    Resource::Module(module) => driver.unload_module(module),
                    Resource::KernelUse => self.gpu.wait_as_free_does(),
                }
            };
            outcome = outcome.and(step);
        }
        unless_exiting(outcome)
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        log_release(self.give_back());
    }
}

/// A driver that has shut down with the process has taken everything back itself.
fn unless_exiting(outcome: DriverResult) -> DriverResult {
    match outcome {
        Err(DriverError { code: Code::DEINITIALIZED, .. }) => Ok(()),
        outcome => outcome,
    }
}

/// Reports a failure that has no caller to go to.
pub(super) fn log_release(outcome: DriverResult) {
    if let Err(error) = unless_exiting(outcome) {
        log::warn!("releasing a CUDA resource: {error}");
    }
}
