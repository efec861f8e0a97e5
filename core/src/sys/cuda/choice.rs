//! Which GPU a rank runs on.

use std::sync::Arc;

use super::{Driver, DriverResult, Gpu, PeerAttribute};
use crate::{Config, Device, Error, Result, Status};

/// The GPU of a context with these settings, or `None` for a CPU rank. `driver` is [`load`](super::load) or a stand-in.
///
/// `auto` means the CPU only where there is no driver or no visible GPU. A driver that fails is an error, because the
/// application's kernels could not use a CPU rank's handles.
pub(crate) fn open_for(config: &Config, driver: impl FnOnce() -> Result<Arc<dyn Driver>>) -> Result<Option<Arc<Gpu>>> {
    let (driver, ordinal) = match config.device {
        Device::Cpu => return Ok(None),
        Device::Gpu(ordinal) => (driver()?, ordinal),
        Device::CurrentGpu => {
            let driver = driver()?;
            let ordinal = current_ordinal(&*driver)?;
            (driver, ordinal)
        }
        Device::Auto => match current(driver).map_err(broken)? {
            Some(found) => found,
            None => return Ok(None),
        },
    };
    let gpu = Gpu::open(driver, ordinal, config.fabric)?;
    // VMM and managed memory have only the context-wide flag, and setting it at registration would wait for kernels.
    match gpu.enable_sync_memops() {
        Err(old) if old.status() == Status::Unsupported => {
            log::warn!("a blocking copy to VMM or managed memory may return before its bytes are there: {old}");
        }
        enabled => enabled?,
    }
    if config.socket_dir.is_some() {
        gpu.allocate_for_other_namespaces();
    }
    gpu.load_spare_modules()?;
    Ok(Some(gpu))
}

fn current(driver: impl FnOnce() -> Result<Arc<dyn Driver>>) -> Result<Option<(Arc<dyn Driver>, u32)>> {
    let driver = match driver() {
        Err(absent) if absent.status() == Status::Unsupported => {
            log::debug!("this is a CPU rank: {absent}");
            return Ok(None);
        }
        driver => driver?,
    };
    if driver.device_count()? == 0 {
        return Ok(None);
    }
    let ordinal = current_ordinal(&*driver)?;
    Ok(Some((driver, ordinal)))
}

fn broken(error: Error) -> Error {
    let message = format_args!("the CUDA driver is installed and fails: {error}; for a CPU rank, set PEAL_DEVICE=cpu");
    Error::new(error.status(), message)
}

/// What `cudaGetDevice` gives: a thread that has chosen no GPU is on the first.
fn current_ordinal(driver: &dyn Driver) -> DriverResult<u32> {
    Ok(driver.current_device()?.unwrap_or(0))
}

/// The GPUs that a job's ranks take in turn, from the calling thread's current one. With `must_map`, a GPU is left out
/// unless it and those before it have peer access to each other.
pub fn gpus_for_ranks(driver: &dyn Driver, must_map: bool) -> Result<Vec<u32>> {
    let (first, count) = (current_ordinal(driver)?, driver.device_count()?);
    let reaches = |from, to| driver.peer_attribute(from, to, PeerAttribute::Access);
    let mut chosen = Vec::new();
    for gpu in (first..count).chain(0..first) {
        let mut fits = true;
        for &other in chosen.iter().filter(|_| must_map) {
            fits &= reaches(gpu, other)? && reaches(other, gpu)?;
        }
        chosen.extend(fits.then_some(gpu));
    }
    Ok(chosen)
}
