//! Memory that peal allocates.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::shared_file::{FileMapping, SharedFile, Slice};
use crate::sys::cuda::{DriverResult, Gpu, Owned, Resource, Sharing, Vmm};
use crate::sys::page_size;
use crate::{Error, Mode, Result, Status};

/// What memory that peal allocated is made of, and why.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backing {
    /// GPU memory with a fabric handle.
    Fabric,
    /// GPU memory from `cuMemAlloc`.
    Plain {
        /// Why it is not fabric memory.
        why: String,
    },
    /// Pinned host memory.
    Pinned,
    /// Host memory that other processes can map.
    SharedHost,
    /// GPU memory with a POSIX fd handle, which processes in other containers can map.
    Vmm {
        /// Why it is not fabric memory.
        why: String,
    },
}

impl fmt::Display for Backing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fabric => f.write_str("fabric GPU memory"),
            Self::Plain { why } => write!(f, "plain GPU memory ({why})"),
            Self::Vmm { why } => write!(f, "VMM GPU memory with a POSIX fd handle ({why})"),
            Self::Pinned => f.write_str("pinned host memory"),
            Self::SharedHost => f.write_str("shared host memory"),
        }
    }
}

/// An allocation that starts as zeros. Dropping it frees it and logs any error; [`MemoryBlock::free`] returns the
/// error.
#[derive(Debug)]
pub struct MemoryBlock {
    addr: u64,
    len: u64,
    backing: Backing,
    storage: Storage,
}

#[derive(Debug)]
enum Storage {
    Driver(Owned),
    Unnamed(FileMapping),
    /// With a number that no other block of this process has had.
    Shared(Box<Slice>, u64),
}

impl MemoryBlock {
    /// GPU memory at a multiple of `align`, which is a power of two.
    pub fn device(gpu: &Arc<Gpu>, len: u64, align: u64, fabric: Mode) -> Result<Self> {
        check_size(len, align)?;
        let allocate = || {
            let _entered = gpu.enter()?;
            let block = match fabric {
                Mode::No => Self::plain(gpu, len, align, "fabric memory is turned off".into())?,
                Mode::Yes => Self::fabric(gpu, len, align).map_err(|why| why.during("fabric memory is required"))?,
                Mode::Try => {
                    Self::fabric(gpu, len, align).or_else(|why| Self::instead_of_fabric(gpu, len, align, why))?
                }
            };
            // SAFETY: the block is that long, and no one else has it yet.
            unsafe { gpu.zero(block.addr, len) }?;
            Ok(block)
        };
        allocate().map_err(|error: Error| error.during(format_args!("allocating {len} bytes on {gpu:?}")))
    }

    fn fabric(gpu: &Arc<Gpu>, len: u64, align: u64) -> Result<Self> {
        Self::vmm(gpu, gpu.fabric()?, len, align, Backing::Fabric)
    }

    fn instead_of_fabric(gpu: &Arc<Gpu>, len: u64, align: u64, why: Error) -> Result<Self> {
        log::debug!("allocating without a fabric handle: {why}");
        let Some(vmm) = gpu.by_descriptor() else { return Self::plain(gpu, len, align, why.to_string()) };
        Self::vmm(gpu, vmm, len, align, Backing::Vmm { why: why.to_string() })
            .or_else(|why| Self::plain(gpu, len, align, why.to_string()))
    }

    fn vmm(gpu: &Arc<Gpu>, vmm: Vmm, len: u64, align: u64, backing: Backing) -> Result<Self> {
        let (addr, mut owned) = map_vmm(gpu, vmm, len, align).map_err(|error| error.with_remedy(vmm.sharing))?;
        if !gpu.driver().pointer_info(addr)?.is_some_and(|info| vmm.sharing.is_in(info.handle_types)) {
            let check = if vmm.sharing == Sharing::Fabric { "; check IMEX" } else { "" };
            let why = format_args!("the driver gave memory with no {}{check}", vmm.sharing);
            return Err(Error::new(Status::Unsupported, why));
        }
        owned.push(Resource::KernelUse);
        Ok(Self { addr, len, backing, storage: Storage::Driver(owned) })
    }

    fn plain(gpu: &Arc<Gpu>, len: u64, align: u64, why: String) -> Result<Self> {
        let raw = gpu.driver().alloc(len + align - 1)?;
        let storage = Storage::Driver(Owned::of(gpu, Resource::Memory(raw)));
        gpu.driver().set_sync_memops(raw)?;
        Ok(Self { addr: raw.next_multiple_of(align), len, backing: Backing::Plain { why }, storage })
    }

    /// Plain GPU memory, with the reason why fabric memory cannot be used.
    #[cfg(not(loom))]
    pub(crate) fn plain_because(gpu: &Arc<Gpu>, len: u64, align: u64, why: &str) -> Result<Self> {
        Ok(Self { backing: Backing::Plain { why: why.into() }, ..Self::device(gpu, len, align, Mode::No)? })
    }

    /// Pinned host memory on a page boundary, which has one address on the CPU and on every GPU.
    pub fn pinned(gpu: &Arc<Gpu>, len: u64) -> Result<Self> {
        let page = page_size();
        check_size(len, page)?;
        let _entered = gpu.enter()?;
        // The driver packs small allocations together, off page boundaries.
        let raw = gpu
            .driver()
            .alloc_pinned(len + page - 1)
            .map_err(|error| Error::from(error).during(format_args!("allocating {len} bytes of pinned memory")))?;
        let (addr, storage) = (raw.next_multiple_of(page), Storage::Driver(Owned::of(gpu, Resource::Pinned(raw))));
        // SAFETY: the range lies in the new allocation, which the CPU can write.
        unsafe { std::ptr::write_bytes(addr as *mut u8, 0, len as usize) };
        Ok(Self { addr, len, backing: Backing::Pinned, storage })
    }

    /// Host memory on a page boundary, for this process alone. Pages are committed when first touched.
    pub fn host(len: u64) -> Result<Self> {
        Self::on_host(len, || FileMapping::unnamed(len).map(|mapping| (mapping.addr(), Storage::Unnamed(mapping))))
    }

    /// The same in `file`, so that other processes can map it.
    pub fn shared_host(file: &SharedFile, len: u64) -> Result<Self> {
        static NEXT_SERIAL: AtomicU64 = AtomicU64::new(1);
        Self::on_host(len, || {
            let slice = file.allocate(len)?;
            Ok((slice.mapping.addr(), Storage::Shared(Box::new(slice), NEXT_SERIAL.fetch_add(1, Ordering::Relaxed))))
        })
    }

    fn on_host(len: u64, allocate: impl FnOnce() -> std::io::Result<(u64, Storage)>) -> Result<Self> {
        check_size(len, page_size())?;
        let (addr, storage) = allocate()
            .map_err(|error| Error::from(error).during(format_args!("allocating {len} bytes of host memory")))?;
        Ok(Self { addr, len, backing: Backing::SharedHost, storage })
    }

    /// The address of the first byte.
    pub fn addr(&self) -> u64 {
        self.addr
    }

    /// The length that was asked for.
    #[allow(clippy::len_without_is_empty, reason = "a block is never empty")]
    pub fn len(&self) -> u64 {
        self.len
    }

    /// What the block is made of, and why.
    pub fn backing(&self) -> &Backing {
        &self.backing
    }

    /// Where a block that other processes can map lies in its file, and its serial number.
    pub(super) fn slice(&self) -> Option<(&Slice, u64)> {
        if let Storage::Shared(slice, serial) = &self.storage { Some((slice, *serial)) } else { None }
    }

    /// Attempts every step of freeing, and returns the first error. GPU and pinned memory wait for running kernels.
    pub fn free(self) -> Result<()> {
        match self.storage {
            Storage::Driver(owned) => Ok(owned.release()?),
            Storage::Unnamed(mapping) => Ok(mapping.release()?),
            Storage::Shared(..) => Ok(()),
        }
    }
}

/// After this, padding or rounding `len` cannot overflow.
fn check_size(len: u64, align: u64) -> Result<()> {
    const TOO_LARGE: u64 = 1 << 62;
    if len == 0 {
        Err(Error::new(Status::InvalidArgument, "cannot allocate 0 bytes"))
    } else if !align.is_power_of_two() {
        Err(Error::new(Status::InvalidArgument, format_args!("the alignment {align} is not a power of two")))
    } else if len.max(align) >= TOO_LARGE {
        Err(Error::new(Status::OutOfMemory, format_args!("no memory holds {len} bytes aligned to {align}")))
    } else {
        Ok(())
    }
}

fn map_vmm(gpu: &Arc<Gpu>, vmm: Vmm, len: u64, align: u64) -> DriverResult<(u64, Owned)> {
    let (driver, len) = (gpu.driver(), len.next_multiple_of(vmm.granularity));
    let physical = driver.create_physical(len, vmm.properties)?;
    let mut owned = Owned::of(gpu, Resource::Physical(physical));
    let addr = driver.reserve(len, align.max(vmm.granularity))?;
    owned.push(Resource::Reservation { addr, len });
    // SAFETY: the handle and the reservation were both just made.
    unsafe { driver.map(addr, len, physical) }?;
    owned.push(Resource::Mapping { addr, len });
    driver.grant_access(addr, len, gpu.ordinal())?;
    Ok((addr, owned))
}
