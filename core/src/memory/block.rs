//! Memory that peal allocates.

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::page_size;
use super::shared_file::{self, FileMapping};
use crate::cuda::{DriverResult, Fabric, Gpu, Owned, Resource, Sharing};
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
}

impl fmt::Display for Backing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fabric => f.write_str("fabric GPU memory"),
            Self::Plain { why } => write!(f, "plain GPU memory ({why})"),
            Self::Pinned => f.write_str("pinned host memory"),
            Self::SharedHost => f.write_str("shared host memory"),
        }
    }
}

/// An allocation that starts as zeros. Dropping it frees it and logs any error; [`Block::free`] returns the error.
#[derive(Debug)]
pub struct Block {
    addr: u64,
    len: u64,
    backing: Backing,
    storage: Storage,
}

#[derive(Debug)]
enum Storage {
    Driver(Owned),
    /// With a number that no other block of this process has had.
    File(FileMapping, OwnedFd, u64),
}

impl Block {
    /// GPU memory at a multiple of `align`, which is a power of two.
    pub fn device(gpu: &Arc<Gpu>, len: u64, align: u64, fabric: Mode) -> Result<Self> {
        check_size(len, align)?;
        let allocate = || {
            let _entered = gpu.enter()?;
            let block = match fabric {
                Mode::No => Self::plain(gpu, len, align, "fabric memory is turned off".into())?,
                Mode::Yes => Self::fabric(gpu, len, align)?.map_err(|why| why.during("fabric memory is required"))?,
                Mode::Try => Self::fabric(gpu, len, align)?.or_else(|why| {
                    log::debug!("falling back to plain GPU memory: {why}");
                    Self::plain(gpu, len, align, why.to_string())
                })?,
            };
            // SAFETY: the block is that long, and no one else has it yet.
            unsafe { gpu.zero(block.addr, len) }?;
            Ok(block)
        };
        allocate().map_err(|error: Error| error.during(format_args!("allocating {len} bytes on {gpu:?}")))
    }

    /// The inner error is a reason to fall back; the outer one is final.
    fn fabric(gpu: &Arc<Gpu>, len: u64, align: u64) -> Result<Result<Self>> {
        let fabric = match gpu.fabric() {
            Ok(fabric) => fabric,
            Err(why) => return Ok(Err(why)),
        };
        let (addr, owned) = match map_fabric(gpu, fabric, len, align) {
            Ok(mapped) => mapped,
            Err(error) => return error.into_refusal(Sharing::Fabric).map(Err),
        };
        Ok(match gpu.driver().pointer_info(addr) {
            Ok(Some(info)) if Sharing::Fabric.is_in(info.handle_types) => {
                Ok(Self { addr, len, backing: Backing::Fabric, storage: Storage::Driver(owned) })
            }
            Ok(_) => Err(Error::new(Status::Unsupported, "the driver gave memory with no fabric handle; check IMEX")),
            Err(error) => Err(error.into()),
        })
    }

    fn plain(gpu: &Arc<Gpu>, len: u64, align: u64, why: String) -> Result<Self> {
        let raw = gpu.driver().alloc(len + align - 1)?;
        let storage = Storage::Driver(Owned::of(gpu, Resource::Memory(raw)));
        gpu.driver().set_sync_memops(raw)?;
        Ok(Self { addr: raw.next_multiple_of(align), len, backing: Backing::Plain { why }, storage })
    }

    /// Plain GPU memory, with the reason why fabric memory will not do.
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

    /// Host memory on a page boundary, which other processes can map. Pages are committed when first touched.
    pub fn host(len: u64) -> Result<Self> {
        static NEXT_SERIAL: AtomicU64 = AtomicU64::new(1);
        check_size(len, page_size())?;
        let allocate = || {
            let fd = shared_file::create(len)?;
            let mapping = FileMapping::new(fd.as_fd(), len)?;
            let (addr, serial) = (mapping.addr(), NEXT_SERIAL.fetch_add(1, Ordering::Relaxed));
            Ok(Self { addr, len, backing: Backing::SharedHost, storage: Storage::File(mapping, fd, serial) })
        };
        allocate().map_err(|error: Error| error.during(format_args!("allocating {len} bytes of host memory")))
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

    /// The file behind a host block, and its serial number.
    pub(super) fn file(&self) -> Option<(BorrowedFd<'_>, u64)> {
        match &self.storage {
            Storage::Driver(_) => None,
            Storage::File(_, fd, serial) => Some((fd.as_fd(), *serial)),
        }
    }

    /// Attempts every step of freeing, and returns the first error. Plain and pinned memory wait for running kernels.
    pub fn free(self) -> Result<()> {
        match self.storage {
            Storage::Driver(owned) => Ok(owned.release()?),
            Storage::File(mapping, ..) => Ok(mapping.release()?),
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

fn map_fabric(gpu: &Arc<Gpu>, fabric: Fabric, len: u64, align: u64) -> DriverResult<(u64, Owned)> {
    let (driver, len) = (gpu.driver(), len.next_multiple_of(fabric.granularity));
    let physical = driver.create_physical(len, fabric.properties)?;
    let mut owned = Owned::of(gpu, Resource::Physical(physical));
    let addr = driver.reserve(len, align.max(fabric.granularity))?;
    owned.push(Resource::Reservation { addr, len });
    // SAFETY: the handle and the reservation were both just made.
    unsafe { driver.map(addr, len, physical) }?;
    owned.push(Resource::Mapping { addr, len });
    driver.grant_access(addr, len, gpu.ordinal())?;
    Ok((addr, owned))
}
