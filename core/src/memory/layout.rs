//! Finds out what a range of GPU memory is made of.

use std::ops::Range;
use std::sync::Arc;

use crate::proto::wire::share::{Extent, MAX_CHUNKS, MemoryKind};
use crate::sys::cuda::{
    Code, DriverError, DriverResult, Gpu, Location, MemAccess, Owned, PointerInfo, RawPhysical, RawPool, Resource,
};
use crate::{Error, Result, Status};

/// The allocations that hold a range.
#[derive(Debug)]
pub(super) enum Layout {
    Device { extent: Extent, legacy_ipc: bool },
    Pool { extent: Extent, pool: RawPool, handle_types: u32 },
    Vmm { chunks: Vec<Extent>, handle_types: u32, is_read_only: bool },
    Managed,
}

impl Layout {
    /// Checks that all of `range` is allocated on `gpu`, which is entered. `None` means that it is host memory.
    pub(super) fn of(gpu: &Arc<Gpu>, range: &Range<u64>) -> Result<Option<Self>> {
        let Some(info) = gpu.driver().pointer_info(range.start)? else { return Ok(None) };
        if info.managed {
            let (base, len) = info.range;
            check_holds(base + len, range)?;
            return Ok(Some(Self::Managed));
        }
        if info.pool.is_none() && !info.legacy_ipc && retain(gpu, range.start)?.is_some() {
            return Self::vmm(gpu, range).map(Some);
        }
        if info.location == Location::Host {
            return Ok(None);
        }
        check_location(gpu, info.location)?;
        let extent = extent(gpu, range.start, &info)?;
        check_holds(extent.base + extent.len, range)?;
        Ok(Some(match info.pool {
            Some(pool) => Self::Pool { extent, pool, handle_types: info.handle_types },
            None => Self::Device { extent, legacy_ipc: info.legacy_ipc },
        }))
    }

    /// One reservation may map many handles, with holes between them.
    fn vmm(gpu: &Arc<Gpu>, range: &Range<u64>) -> Result<Self> {
        let driver = gpu.driver();
        let (mut chunks, mut handle_types, mut next) = (Vec::new(), u32::MAX, range.start);
        let mut is_read_only = false;
        while next < range.end {
            let (Some((physical, retained)), Some(info)) = (retain(gpu, next)?, driver.pointer_info(next)?) else {
                return Err(ends_early(next, range));
            };
            // SAFETY: the handle is retained.
            let (location, types) = unsafe { driver.describe_physical(physical) }?;
            retained.release()?;
            check_location(gpu, location)?;
            let access = driver.access(next, gpu.ordinal())?;
            if access == MemAccess::None {
                let message = format!("{gpu:?} has no access at {next:#x}; call cuMemSetAccess first");
                return Err(Error::new(Status::InvalidArgument, message));
            }
            is_read_only |= access == MemAccess::Read;
            let chunk = extent(gpu, next, &info)?;
            next = chunk.base + chunk.len;
            handle_types &= types | info.handle_types;
            chunks.push(chunk);
        }
        Ok(Self::Vmm { handle_types: if chunks.len() > MAX_CHUNKS { 0 } else { handle_types }, chunks, is_read_only })
    }

    pub(super) fn kind(&self) -> MemoryKind {
        match self {
            Self::Device { .. } => MemoryKind::Device,
            Self::Pool { .. } => MemoryKind::Pool,
            Self::Vmm { .. } => MemoryKind::Vmm,
            Self::Managed => MemoryKind::Managed,
        }
    }
}

/// The VMM handle that is mapped at `addr`, if one is.
pub(super) fn retain(gpu: &Arc<Gpu>, addr: u64) -> DriverResult<Option<(RawPhysical, Owned)>> {
    match gpu.driver().retain_physical(addr) {
        Ok(physical) => Ok(Some((physical, Owned::of(gpu, Resource::Physical(physical))))),
        Err(DriverError { code: Code::INVALID_VALUE | Code::INVALID_HANDLE | Code::NOT_FOUND, .. }) => Ok(None),
        Err(error) if error.is_refusal() => Ok(None),
        Err(error) => Err(error),
    }
}

fn extent(gpu: &Gpu, addr: u64, info: &PointerInfo) -> Result<Extent> {
    let (base, len) = gpu.driver().address_range(addr)?;
    if !(base..base + len).contains(&addr) {
        return Err(Error::new(Status::Driver, format_args!("the driver puts {addr:#x} in {len} bytes at {base:#x}")));
    }
    Ok(Extent { base, len, buffer_id: info.buffer_id })
}

fn check_location(gpu: &Gpu, location: Location) -> Result<()> {
    match location {
        Location::Device(other) if other != gpu.ordinal() => Err(Error::new(
            Status::InvalidArgument,
            format_args!("the memory is on GPU {other}, and the context on GPU {}", gpu.ordinal()),
        )),
        _ => Ok(()),
    }
}

fn check_holds(end: u64, range: &Range<u64>) -> Result<()> {
    if range.end > end { Err(ends_early(end, range)) } else { Ok(()) }
}

pub(super) fn gone(addr: u64) -> Error {
    Error::new(Status::InvalidArgument, format_args!("the memory at {addr:#x} was freed while it was registered"))
}

fn ends_early(end: u64, range: &Range<u64>) -> Error {
    let held = end.saturating_sub(range.start);
    Error::new(Status::OutOfRange, format_args!("its allocation ends after {held} of those bytes"))
}
