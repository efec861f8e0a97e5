//! Memory that has been checked, classified and made reachable.

use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::{Arc, OnceLock};

use super::descriptors::Server;
use super::layout::Layout;
use super::pin::Pin;
use super::{Backing, MemoryBlock, export, host_range};
use crate::proto::wire::share::{Extent, Handles, MemoryKind, Share};
use crate::sys::cuda::{self, Driver, Gpu, Location};
use crate::{Error, Result, Status};

/// A range of memory of any kind, ready for a context to use.
#[derive(Debug)]
pub struct Registration {
    range: Range<u64>,
    sync_memops: bool,
    is_read_only: bool,
    // Dropped in this order: what exports it, then the pin, then the memory.
    export: OnceLock<Box<Exported>>,
    place: Residence,
    block: Option<MemoryBlock>,
}

#[derive(Debug)]
struct Exported {
    share: Share,
    server: Option<Server>,
}

#[derive(Debug)]
enum Residence {
    Gpu(Arc<Gpu>, Layout),
    /// Pinned if the context has a GPU.
    Host(Option<Pin>),
}

impl Registration {
    /// Registers the application's memory with a context on `gpu`, or on the CPU. It does not wait for kernels.
    ///
    /// # Safety
    ///
    /// If this succeeds, the memory must stay allocated until the registration is released.
    pub unsafe fn new(gpu: Option<&Arc<Gpu>>, addr: u64, len: u64) -> Result<Self> {
        let loaded_driver = if gpu.is_none() { cuda::already_loaded() } else { None };
        // SAFETY: the memory stays allocated until the registration is released.
        unsafe { Self::with_loaded_driver(loaded_driver.as_deref(), gpu, addr, len) }
    }

    /// As [`Registration::new`]. A context with no GPU asks `loaded_driver` whether the address is GPU memory.
    ///
    /// # Safety
    /// If this succeeds, the memory stays allocated until the registration is released.
    pub(crate) unsafe fn with_loaded_driver(
        loaded_driver: Option<&dyn Driver>,
        gpu: Option<&Arc<Gpu>>,
        addr: u64,
        len: u64,
    ) -> Result<Self> {
        let register = || {
            let range = checked_range(addr, len)?;
            let (place, sync_memops, is_read_only) = match gpu {
                // SAFETY: the memory stays allocated until the registration, which holds the pin, is released.
                Some(gpu) => unsafe { place_for_gpu(gpu, &range) }?,
                None => (Residence::Host(None), true, is_read_only_for_cpu(loaded_driver, &range)?),
            };
            Ok(Self { range, sync_memops, is_read_only, export: OnceLock::new(), place, block: None })
        };
        register().map_err(|error: Error| error.during(format_args!("registering {len} bytes at {addr:#x}")))
    }

    /// Registers a block, which is freed when the registration is released.
    pub fn from_block(gpu: Option<&Arc<Gpu>>, block: MemoryBlock) -> Result<Self> {
        if gpu.is_none() && matches!(block.backing(), Backing::Fabric | Backing::Vmm { .. } | Backing::Plain { .. }) {
            return Err(needs_gpu());
        }
        // SAFETY: the registration owns the block, and frees it last.
        let mut registration = unsafe { Self::with_loaded_driver(None, gpu, block.addr(), block.len()) }?;
        registration.block = Some(block);
        Ok(registration)
    }

    /// The address that was registered.
    pub fn addr(&self) -> u64 {
        self.range.start
    }

    /// The number of bytes.
    #[allow(clippy::len_without_is_empty, reason = "a registration is never empty")]
    pub fn len(&self) -> u64 {
        self.range.end - self.range.start
    }

    /// The allocation that holds its first byte, where the driver has told; otherwise its own range.
    pub fn allocation(&self) -> Range<u64> {
        let extent = match &self.place {
            Residence::Gpu(_, Layout::Device { extent, .. } | Layout::Pool { extent, .. }) => Some(extent),
            Residence::Gpu(_, Layout::Vmm { chunks, .. }) => chunks.first(),
            _ => None,
        };
        extent.map_or_else(|| self.range.clone(), |extent| extent.base..extent.base + extent.len)
    }

    /// What kind of memory it is.
    pub fn kind(&self) -> MemoryKind {
        match &self.place {
            Residence::Gpu(_, layout) => layout.kind(),
            Residence::Host(Some(pin)) if pin.by_application() => MemoryKind::Pinned,
            Residence::Host(_) => MemoryKind::Host,
        }
    }

    /// The first byte's address in kernels. A context with a GPU always has one.
    pub fn gpu_addr(&self) -> Option<u64> {
        match &self.place {
            Residence::Gpu(..) => Some(self.range.start),
            Residence::Host(pin) => pin.as_ref().map(Pin::gpu_addr),
        }
    }

    /// The first byte's address on the CPU. Managed memory has none: touching it would wait for the driver.
    pub fn cpu_addr(&self) -> Option<u64> {
        matches!(self.place, Residence::Host(_)).then_some(self.range.start)
    }

    /// Whether the application's blocking copies to this memory have finished when they return, as a NIC needs.
    pub fn has_sync_memops(&self) -> bool {
        self.sync_memops
    }

    /// Whether some of it cannot be written. Such a region can only be the source of puts and of peers' gets.
    pub fn is_read_only(&self) -> bool {
        self.is_read_only
    }

    /// The block that it was made from.
    pub fn block(&self) -> Option<&MemoryBlock> {
        self.block.as_ref()
    }

    /// The part of a key that says how to map the memory. It is made on first use, and holds no descriptor.
    pub fn share(&self) -> Result<&Share> {
        if let Some(export) = self.export.get() {
            return Ok(&export.share);
        }
        let export = self.make_export().map_err(|error| error.during("exporting a region"))?;
        Ok(&self.export.get_or_init(|| Box::new(export)).share)
    }

    /// What one import by another process needs besides the key, for its [`Mapper::map`](super::Mapper::map): a file,
    /// or a socket on which it asks for the memory's descriptors. This neither waits nor calls the driver.
    pub fn descriptor(&self) -> Result<Option<Arc<OwnedFd>>> {
        if let Some((slice, _)) = self.block.as_ref().and_then(MemoryBlock::slice) {
            return Ok(Some(slice.fd.clone()));
        }
        let server = self.export.get().and_then(|export| export.server.as_ref());
        server.map(|server| server.open().map(Arc::new)).transpose()
    }

    fn make_export(&self) -> Result<Exported> {
        let handles = match (&self.place, self.block.as_ref().and_then(MemoryBlock::slice)) {
            // The driver's handles would let the importer map it for writing.
            _ if self.is_read_only => export::unshared("read-only memory is not shared between processes"),
            (Residence::Gpu(gpu, layout), _) => export::handles(gpu, layout)?,
            (Residence::Host(_), Some((slice, buffer_id))) => {
                Handles::File { extent: Extent { base: self.addr(), len: self.len(), buffer_id }, offset: slice.offset }
            }
            (Residence::Host(_), None) => {
                export::unshared("another process can map host memory only if it comes from peal_alloc")
            }
        };
        let (gpu, server) = match &self.place {
            Residence::Gpu(gpu, layout) => (Some(gpu.uuid()), export::server(gpu, layout, &handles)),
            Residence::Host(_) => (None, None),
        };
        Ok(Exported { share: Share { kind: self.kind(), is_read_only: self.is_read_only, gpu, handles }, server })
    }

    /// Attempts every step, and returns the first error. Unpinning and freeing wait for running kernels.
    pub fn release(self) -> Result<()> {
        drop(self.export);
        let unpinned = if let Residence::Host(Some(pin)) = self.place { pin.release() } else { Ok(()) };
        unpinned.and(self.block.map_or(Ok(()), MemoryBlock::free))
    }
}

fn checked_range(addr: u64, len: u64) -> Result<Range<u64>> {
    let why = match addr.checked_add(len) {
        _ if addr == 0 => "the address is null",
        _ if len == 0 => "a region cannot be empty",
        None => "the range passes the end of the address space",
        Some(end) => return Ok(addr..end),
    };
    Err(Error::new(Status::InvalidArgument, why))
}

/// Classifies the range, and pins it if it is host memory. Also returns whether it has sync-memops, and whether it is
/// read-only.
///
/// # Safety
/// The memory stays allocated while the result lives.
unsafe fn place_for_gpu(gpu: &Arc<Gpu>, range: &Range<u64>) -> Result<(Residence, bool, bool)> {
    let _entered = gpu.enter()?;
    let Some(layout) = Layout::of(gpu, range)? else {
        // SAFETY: the range is mapped as was just found, and the caller keeps it so.
        let pin = unsafe { Pin::new(gpu, range.clone(), &host_range::read_only_parts(range)?) }?;
        let is_read_only = pin.is_read_only();
        return Ok((Residence::Host(Some(pin)), true, is_read_only));
    };
    let on_pointer = match layout {
        Layout::Device { .. } | Layout::Pool { .. } => match gpu.driver().set_sync_memops(range.start) {
            Ok(()) => true,
            Err(error) if error.is_refusal() => false,
            Err(error) => return Err(error.into()),
        },
        // These kinds have only the context-wide sync-memops flag, and setting that here would wait for running
        // kernels.
        Layout::Vmm { .. } | Layout::Managed => false,
    };
    let is_read_only = matches!(layout, Layout::Vmm { is_read_only: true, .. });
    Ok((Residence::Gpu(gpu.clone(), layout), on_pointer || gpu.has_sync_memops(), is_read_only))
}

/// Fails unless it is host memory.
fn is_read_only_for_cpu(loaded_driver: Option<&dyn Driver>, range: &Range<u64>) -> Result<bool> {
    // A driver that cannot answer has not been initialised, and so has allocated nothing.
    let info = loaded_driver.and_then(|driver| driver.pointer_info(range.start).ok().flatten());
    if info.is_some_and(|info| info.managed || info.location != Location::Host) {
        return Err(needs_gpu());
    }
    Ok(!host_range::read_only_parts(range)?.is_empty())
}

fn needs_gpu() -> Error {
    Error::new(Status::InvalidArgument, "this is GPU memory, and the context has no GPU")
}
