//! Turns GPU memory into handles that another process can import.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use super::descriptors::Server;
use super::layout::{self, Layout};
use crate::proto::error::{Attempt, Refusal};
use crate::proto::wire::share::{Chunk, Extent, Handle, Handles};
use crate::sys::cuda::{Code, DriverError, DriverResult, Gpu, RawPool, Shareable, Sharing};
use crate::{Result, Status};

/// Memory that no handle can name is not an error: it is left to the queued path.
pub(super) fn handles(gpu: &Arc<Gpu>, layout: &Layout) -> Result<Handles> {
    let _entered = gpu.enter()?;
    match *layout {
        Layout::Device { extent, legacy_ipc: true } => {
            Ok(Handles::Legacy { extent, handle: gpu.driver().export_legacy(extent.base)? })
        }
        Layout::Device { .. } => Ok(unshared("the driver has no IPC handle for this GPU memory")),
        Layout::Managed => Ok(unshared("managed memory cannot be shared between processes")),
        Layout::Vmm { ref chunks, handle_types, .. } => {
            let none = "this VMM memory was created with neither fabric nor POSIX fd handles, or has too many of them";
            first_export(handle_types, none, |sharing| vmm(gpu, chunks, sharing))
        }
        Layout::Pool { extent, pool, handle_types } => {
            // The mask that a pool's pointer reports is not documented, so a descriptor is always tried.
            match first_export(handle_types | Sharing::Fd as u32, "", |by| pool_allocation(gpu, extent, pool, by))? {
                Handles::None { why } => Ok(unshared(format!(
                    "its pool cannot be exported ({why}); the default cudaMallocAsync pool never can, and one with \
                     fabric handles needs an IMEX channel, so allocate from one with POSIX fd handles"
                ))),
                shared => Ok(shared),
            }
        }
    }
}

/// The server that exports the memory's descriptors on demand, if an importer may ask for them. An importer that cannot
/// use a fabric handle asks for descriptors too.
pub(super) fn server(gpu: &Arc<Gpu>, layout: &Layout, handles: &Handles) -> Option<Server> {
    let gpu = gpu.clone();
    match (layout, handles) {
        (Layout::Vmm { chunks, handle_types, .. }, Handles::Vmm { .. }) if Sharing::Fd.is_in(*handle_types) => {
            let chunks = chunks.clone();
            Some(Server::new(move |index| {
                let chunk = chunks.get(index).ok_or(Status::OutOfRange)?;
                descriptor(export_chunk(&gpu, chunk, Sharing::Fd)?)
            }))
        }
        (&Layout::Pool { pool, .. }, Handles::Pool { handle: Handle::Fd, .. }) => Some(Server::new(move |_| {
            let _entered = gpu.enter()?;
            // SAFETY: the pool lives while its allocation is registered, and the registration owns the server.
            descriptor(unsafe { gpu.driver().export_pool(pool, Sharing::Fd) })
        })),
        _ => None,
    }
}

fn descriptor(exported: DriverResult<Shareable>) -> Result<OwnedFd> {
    match exported.map_err(DriverError::with_descriptor_limit)? {
        Shareable::Fd(fd) => Ok(fd),
        Shareable::Fabric(_) => Err(Status::Internal.into()),
    }
}

pub(super) fn unshared(why: impl Into<String>) -> Handles {
    Handles::None { why: why.into() }
}

fn first_export(mask: u32, none: &str, export: impl Fn(Sharing) -> Attempt<Handles>) -> Result<Handles> {
    let mut refusals = Vec::new();
    for sharing in [Sharing::Fabric, Sharing::Fd].into_iter().filter(|kind| kind.is_in(mask)) {
        match export(sharing) {
            Ok(exported) => return Ok(exported),
            Err(Refusal::Fatal(error)) => return Err(error),
            Err(Refusal::Skip(error)) => refusals.push(format!("{sharing}: {error}")),
        }
    }
    Ok(unshared(if refusals.is_empty() { none.into() } else { refusals.join("; ") }))
}

fn vmm(gpu: &Arc<Gpu>, extents: &[Extent], sharing: Sharing) -> Attempt<Handles> {
    let mut chunks = Vec::with_capacity(extents.len());
    for extent in extents {
        let handle = match sharing {
            Sharing::Fabric => match export_chunk(gpu, extent, sharing)? {
                Ok(shareable) => handle_of(&shareable),
                Err(error) => return Err(Refusal::Skip(error.into())),
            },
            _ => Handle::Fd,
        };
        chunks.push(Chunk { extent: *extent, handle });
    }
    Ok(Handles::Vmm { chunks })
}

/// The inner error is the export's own.
fn export_chunk(gpu: &Arc<Gpu>, extent: &Extent, sharing: Sharing) -> Result<DriverResult<Shareable>> {
    let _entered = gpu.enter()?;
    let (physical, retained) = layout::retain(gpu, extent.base)?.ok_or_else(|| layout::gone(extent.base))?;
    // SAFETY: the handle is retained.
    let exported = unsafe { gpu.driver().export_physical(physical, sharing) };
    retained.release()?;
    Ok(exported)
}

fn pool_allocation(gpu: &Gpu, extent: Extent, pool: RawPool, sharing: Sharing) -> Attempt<Handles> {
    if sharing == Sharing::Fabric
        && let Err(refusal) = gpu.check_fabric_handles()
    {
        return Err(Refusal::Skip(refusal));
    }
    // SAFETY: the pool lives while its allocation is registered.
    let handle = match unsafe { gpu.driver().export_pool(pool, sharing) } {
        Ok(shareable) => handle_of(&shareable),
        // Running out of descriptors is temporary, so it must not mark the region as unshareable.
        Err(error) if sharing == Sharing::Fd && error.code == Code::OPERATING_SYSTEM => {
            return Err(Refusal::Fatal(error.with_descriptor_limit()));
        }
        Err(error) => return Err(Refusal::Skip(error.into())),
    };
    let pointer = gpu.driver().export_pool_pointer(extent.base)?;
    Ok(Handles::Pool { extent, pool_id: pool.0, handle, pointer })
}

fn handle_of(shareable: &Shareable) -> Handle {
    match *shareable {
        Shareable::Fabric(bytes) => Handle::Fabric(bytes),
        Shareable::Fd(_) => Handle::Fd,
    }
}
