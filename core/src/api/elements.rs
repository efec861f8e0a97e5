//! Checking the elements of a host's list, and writing them down for whatever will move them.
//!
//! Most elements share their region and import with the one before. So a [`Pair`] is checked once, and each element
//! costs only a look at its ranges.

use peal_device::internals::copy_list::CopyElement;
use peal_device::{ListElement, LocalHandle, RemoteHandle};

use super::{Import, Region};
use crate::proto::list_protocol::CopyEngines;
use crate::proxy::Addresses;
use crate::runtime::copier::ListSize;
use crate::runtime::feed::{FeedElement, GpuEnds};
use crate::transport::Caps;
use crate::{Path, Result};

/// What a list needs to know of a local region.
#[derive(Clone, Copy)]
pub(super) struct LocalEnd {
    pub handle: LocalHandle,
    pub len: u64,
    pub start: Addresses,
    pub is_read_only: bool,
    pub has_mr: bool,
}

/// What a list needs to know of an import.
#[derive(Clone, Copy)]
pub(super) struct RemoteEnd {
    pub handle: RemoteHandle,
    pub len: u64,
    /// Zeros if it is not mapped.
    pub mapped: Addresses,
    /// Its address for this process's host threads, or 0.
    pub alias: u64,
    pub is_read_only: bool,
    /// What carries it if it is not mapped.
    pub queued_by: Option<CopyEngines>,
    /// Whether the proxy counts its bytes.
    pub has_proxy: bool,
}

impl Region {
    /// It has been found live.
    #[inline]
    pub(super) fn end_of_list(&self) -> Result<LocalEnd> {
        let memory = self.memory()?;
        let (is_read_only, has_mr) = (memory.registration.is_read_only(), memory.mrs.is_ok());
        Ok(LocalEnd { handle: self.handles.host, len: self.len(), start: self.start, is_read_only, has_mr })
    }
}

impl Import {
    pub(super) fn end_of_list(&self) -> RemoteEnd {
        let engine = if self.session.has(Caps::ZERO_COPY) { CopyEngines::NIC } else { CopyEngines::MESSAGES };
        RemoteEnd {
            handle: self.handles.host,
            len: self.len(),
            mapped: self.mapped,
            alias: self.alias.for_threads(false),
            is_read_only: self.is_read_only,
            queued_by: (self.path() != Path::Mapped).then_some(engine),
            has_proxy: !self.session.has(Caps::GDAKI),
        }
    }
}

/// An import and a local region.
#[derive(Clone, Copy)]
pub(super) struct Pair {
    pub remote: RemoteEnd,
    pub local: LocalEnd,
    pub engine: CopyEngines,
    gpu_ends: GpuEnds,
}

/// One element: its offsets in the import and in the local region, and its length.
#[derive(Clone, Copy)]
pub(super) struct Ranges {
    pub remote: u64,
    pub local: u64,
    pub bytes: u64,
}

impl Pair {
    #[inline]
    pub fn new(remote: RemoteEnd, local: LocalEnd) -> Self {
        let gpu_ends = match (remote.queued_by.is_none() && remote.mapped.cpu == 0, local.start.cpu == 0) {
            (false, false) => GpuEnds::Neither,
            (true, true) => GpuEnds::Both,
            _ => GpuEnds::One,
        };
        let needs_kernel = gpu_ends != GpuEnds::Neither && remote.mapped.gpu != 0 && local.start.gpu != 0;
        let engine = remote.queued_by.unwrap_or(if needs_kernel { CopyEngines::KERNEL } else { CopyEngines::CPU });
        Self { remote, local, engine, gpu_ends }
    }

    /// Whether both ranges are inside, and are the same or apart.
    #[inline]
    pub fn holds(&self, Ranges { remote, local, bytes }: Ranges) -> bool {
        let is_inside = |offset: u64, len: u64| (offset <= len) & (bytes <= len.wrapping_sub(offset));
        let here = self.local.start.for_threads(false).wrapping_add(local);
        let distance = (self.remote.alias.wrapping_add(remote).wrapping_sub(here) as i64).unsigned_abs();
        let is_apart = (self.remote.alias == 0) | (distance == 0) | (distance >= bytes);
        is_inside(remote, self.remote.len) & is_inside(local, self.local.len) & is_apart
    }

    /// Whether the NIC would have to reach local memory that it has refused.
    #[inline]
    pub fn lacks_mr(&self) -> bool {
        (self.engine == CopyEngines::NIC) & !self.local.has_mr
    }

    #[inline]
    pub fn for_kernel(&self, ranges: Ranges, is_get: bool) -> CopyElement {
        let (remote, local) = (self.remote.mapped.gpu + ranges.remote, self.local.start.gpu + ranges.local);
        let (to, from) = if is_get { (local, remote) } else { (remote, local) };
        CopyElement { to, from, bytes: ranges.bytes }
    }

    #[inline]
    pub fn for_feed(&self, Ranges { remote, local, bytes }: Ranges) -> FeedElement {
        let element = ListElement {
            dst: self.remote.handle,
            dst_offset: remote,
            src: self.local.handle,
            src_offset: local,
            bytes,
        };
        FeedElement { element, gpu_ends: self.gpu_ends, is_mapped: self.remote.queued_by.is_none() }
    }
}

/// A list in any form.
pub(super) trait Elements {
    fn count(&self) -> usize;

    /// Checks each element in turn, and gives `visit` those that are not empty until it returns false. It visits no more
    /// than [`Elements::count`]. Says whether it came to the end.
    fn check_each(&self, visit: impl FnMut(&Pair, Ranges) -> bool) -> Result<bool>;
}

/// What the elements of a list that are not empty have in common.
#[derive(Clone, Copy, Default)]
pub(super) struct Summary {
    pub size: ListSize,
    pub engines: CopyEngines,
    pub touches_gpu: bool,
    /// The bytes that are mapped, and those that go to a NIC with no proxy in between.
    pub mapped_bytes: u64,
    pub gdaki_bytes: u64,
}

impl Summary {
    /// Adds `count` elements of `bytes` each.
    #[inline]
    pub fn add(&mut self, pair: &Pair, bytes: u64, count: u32) {
        let (size, total) = (&mut self.size, bytes.saturating_mul(count.into()));
        *size = ListSize {
            count: size.count + count,
            bytes: size.bytes.saturating_add(total),
            longest: size.longest.max(bytes),
        };
        self.engines |= pair.engine;
        self.touches_gpu |= pair.gpu_ends != GpuEnds::Neither;
        match pair.remote.queued_by {
            None => self.mapped_bytes = self.mapped_bytes.saturating_add(total),
            Some(_) if !pair.remote.has_proxy => self.gdaki_bytes = self.gdaki_bytes.saturating_add(total),
            Some(_) => {}
        }
    }
}
