//! Turns GPU memory into handles that another process can import.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use super::layout::{self, Layout};
use crate::Result;
use crate::cuda::{Code, DriverError, DriverResult, Gpu, RawPool, Shareable, Sharing};
use crate::wire::share::{Chunk, Extent, Handle, Handles, Share};

/// What a peer needs to map a region.
#[derive(Debug)]
pub struct Export {
    /// Goes in the key.
    pub share: Share,
    /// Go over the control connection, in this order: one for each [`Handle::Fd`] or file in `share`.
    pub fds: Vec<OwnedFd>,
}

/// Memory that no handle can name is not an error: it is left to the queued path.
pub(super) fn handles(gpu: &Arc<Gpu>, layout: &Layout) -> Result<(Handles, Vec<OwnedFd>)> {
    let _entered = gpu.enter()?;
    match *layout {
        Layout::Device { extent, legacy_ipc: true } => {
            Ok((Handles::Legacy { extent, handle: gpu.driver().export_legacy(extent.base)? }, Vec::new()))
        }
        Layout::Device { .. } => Ok(unshared("the driver has no IPC handle for this GPU memory")),
        Layout::Managed => Ok(unshared("managed memory cannot be shared between processes")),
        Layout::Vmm { ref chunks, handle_types } => {
            let none = "this VMM memory was created with neither fabric nor POSIX fd handles, or has too many of them";
            first_export(handle_types, none, |sharing| vmm(gpu, chunks, sharing))
        }
        Layout::Pool { extent, pool, handle_types } => {
            // The mask that a pool's pointer reports is not documented, so a descriptor is always tried.
            let exported = first_export(handle_types | Sharing::Fd as u32, "", |sharing| {
                if sharing == Sharing::Fabric
                    && let Some(refusal) = gpu.fabric_refusal()
                {
                    return Ok(Err(refusal));
                }
                pool_allocation(gpu, extent, pool, sharing)
            });
            match exported? {
                (Handles::None { why }, _) => Ok(unshared(format!(
                    "its pool cannot be exported ({why}); the default cudaMallocAsync pool never can, and one with \
                     fabric handles needs an IMEX channel, so allocate from one with POSIX fd handles"
                ))),
                shared => Ok(shared),
            }
        }
    }
}

pub(super) fn unshared(why: impl Into<String>) -> (Handles, Vec<OwnedFd>) {
    (Handles::None { why: why.into() }, Vec::new())
}

/// The outer error is final. The inner one means that this type of handle is not to be had.
type Attempt = Result<DriverResult<(Handles, Vec<OwnedFd>)>>;

fn first_export(mask: u32, none: &str, export: impl Fn(Sharing) -> Attempt) -> Result<(Handles, Vec<OwnedFd>)> {
    let mut refusals = Vec::new();
    for sharing in [Sharing::Fabric, Sharing::Fd].into_iter().filter(|kind| kind.is_in(mask)) {
        match export(sharing)? {
            Ok(exported) => return Ok(exported),
            Err(error @ DriverError { code: Code::OPERATING_SYSTEM, .. }) => {
                refusals.push(format!("{sharing}: {error}; each handle takes a descriptor, so check ulimit -n"));
            }
            Err(error) => refusals.push(format!("{sharing}: {error}")),
        }
    }
    Ok(unshared(if refusals.is_empty() { none.into() } else { refusals.join("; ") }))
}

fn vmm(gpu: &Arc<Gpu>, extents: &[Extent], sharing: Sharing) -> Attempt {
    let (mut chunks, mut fds) = (Vec::with_capacity(extents.len()), Vec::new());
    for &extent in extents {
        let (physical, retained) = layout::retain(gpu, extent.base)?.ok_or_else(|| layout::gone(extent.base))?;
        // SAFETY: the handle is retained.
        match unsafe { gpu.driver().export_physical(physical, sharing) } {
            Ok(shareable) => chunks.push(Chunk { extent, handle: set_aside(shareable, &mut fds) }),
            Err(error) => return Ok(Err(error)),
        }
        retained.release()?;
    }
    Ok(Ok((Handles::Vmm { chunks }, fds)))
}

fn pool_allocation(gpu: &Gpu, extent: Extent, pool: RawPool, sharing: Sharing) -> Attempt {
    let mut fds = Vec::new();
    // SAFETY: the pool lives while its allocation is registered.
    let handle = match unsafe { gpu.driver().export_pool(pool, sharing) } {
        Ok(shareable) => set_aside(shareable, &mut fds),
        Err(error) => return Ok(Err(error)),
    };
    let pointer = gpu.driver().export_pool_pointer(extent.base)?;
    Ok(Ok((Handles::Pool { extent, pool_id: pool.0, handle, pointer }, fds)))
}

fn set_aside(shareable: Shareable, fds: &mut Vec<OwnedFd>) -> Handle {
    match shareable {
        Shareable::Fabric(bytes) => Handle::Fabric(bytes),
        Shareable::Fd(fd) => {
            fds.push(fd);
            Handle::Fd
        }
    }
}
