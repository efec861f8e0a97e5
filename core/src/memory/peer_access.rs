//! Reaching another GPU's memory within this process, where nothing is imported.

use std::ops::Range;
use std::sync::Arc;

use super::layout;
use crate::proto::wire::share::MemoryKind;
use crate::sys::cuda::{Code, DriverError, DriverResult, Gpu, PeerAttribute};
use crate::{Error, Result, Status};

/// The ordinal that a GPU has in this process, if it is visible.
pub(super) fn ordinal_of(gpu: &Gpu, uuid: [u8; 16]) -> DriverResult<Option<u32>> {
    for ordinal in 0..gpu.driver().device_count()? {
        if gpu.driver().device_uuid(ordinal)? == uuid {
            return Ok(Some(ordinal));
        }
    }
    Ok(None)
}

/// Lets `gpu` read and write `range`, which lies on the GPU `owner`. Access is never taken away again: the
/// application may have come to rely on it.
///
/// # Safety
///
/// The range is allocated.
pub(super) unsafe fn grant(gpu: &Arc<Gpu>, owner: [u8; 16], kind: MemoryKind, range: Range<u64>) -> Result<()> {
    let (driver, _entered) = (gpu.driver(), gpu.enter()?);
    let owner = ordinal_of(gpu, owner)?.ok_or_else(|| Error::new(Status::BadKey, "its GPU is not in this process"))?;
    if !driver.peer_attribute(gpu.ordinal(), owner, PeerAttribute::Access)? {
        let message = format!("GPU {} has no peer access to GPU {owner}", gpu.ordinal());
        return Err(Error::new(Status::Unsupported, message));
    }
    match kind {
        MemoryKind::Vmm => {
            let (start, _) = driver.address_range(range.start)?;
            let (last, len) = driver.address_range(range.end - 1)?;
            Ok(driver.grant_access(start, last + len - start, gpu.ordinal())?)
        }
        MemoryKind::Pool => {
            let pool = driver.pointer_info(range.start)?.and_then(|info| info.pool);
            let pool = pool.ok_or_else(|| layout::gone(range.start))?;
            // SAFETY: the pool lives while the range is allocated.
            Ok(unsafe { driver.set_pool_access(pool, gpu.ordinal(), true) }?)
        }
        _ => Ok(enable_context_access(gpu, owner)?),
    }
}

fn enable_context_access(gpu: &Gpu, owner: u32) -> DriverResult {
    let driver = gpu.driver();
    let context = driver.retain_primary_context(owner)?;
    // SAFETY: the context is retained for the first call, and the second undoes only that retain.
    let (enabled, released) = unsafe { (driver.enable_peer_access(context), driver.release_primary_context(owner)) };
    match enabled {
        Ok(()) | Err(DriverError { code: Code::PEER_ACCESS_ALREADY_ENABLED, .. }) => released,
        failed => failed,
    }
}
