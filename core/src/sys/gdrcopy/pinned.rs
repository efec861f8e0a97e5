//! A range of GPU memory that is pinned and mapped for the CPU.

use core::ops::Range;
use std::sync::Arc;

use super::api::GdrHandle;
use super::barrier::device_barrier;
use super::{Backend, GdrSession};
use crate::{Error, Mode, Result, Status};

/// The kernel module maps only pins that start on a GPU page, which CUDA's allocators do not promise.
const GPU_PAGE: u64 = 64 << 10;

/// Some GPU memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GpuRange {
    /// Its device address, of any alignment.
    pub address: u64,
    /// Its length in bytes.
    pub len: usize,
    /// The allocation that `address` is in, from `cuMemGetAddressRange`.
    pub allocation: Range<u64>,
}

impl GpuRange {
    /// The whole pages that hold it.
    fn pages(&self, page: u64) -> Result<Range<u64>> {
        let end = self.address.checked_add(self.len as u64).filter(|_| self.len > 0);
        let Some((end, page_end)) = end.and_then(|end| Some((end, end.checked_next_multiple_of(page)?))) else {
            return Err(Error::new(Status::InvalidArgument, "the range is empty, or passes the last address"));
        };
        if self.address < self.allocation.start || end > self.allocation.end {
            return Err(Error::new(Status::Unsupported, "the range is not inside one allocation"));
        }
        Ok(self.address / page * page..page_end)
    }
}

fn page_size(backend: Backend) -> u64 {
    match backend {
        // SAFETY: the call has no precondition.
        Backend::DmaBuf => u64::try_from(unsafe { libc::sysconf(libc::_SC_PAGESIZE) }).unwrap_or(GPU_PAGE),
        Backend::KernelModule | Backend::Unknown => GPU_PAGE,
    }
}

/// GPU memory that the CPU can copy to and from. The copies are not ordered against kernels that are running.
///
/// Ranges that share a page each have their own pin, since either may be freed first, and reach only their own bytes.
pub struct Pinned {
    session: Arc<GdrSession>,
    pin: Option<GdrHandle>,
    mapping: Option<*mut u8>,
    mapping_len: usize,
    /// The part of the mapping that was asked for.
    bytes: Range<usize>,
    forced_pcie: Result<()>,
}

// SAFETY: the mapping belongs to the process, not a thread, and only the library's copy routines touch it.
unsafe impl Send for Pinned {}
// SAFETY: as for `Send`; the copy routines change no state of the library.
unsafe impl Sync for Pinned {}

impl Pinned {
    pub(super) fn new(session: &Arc<GdrSession>, range: &GpuRange) -> Result<Self> {
        let attempt = |forced_pcie| Self::attempt(session, range, forced_pcie);
        let pinned = match session.pcie {
            Mode::No => attempt(Err(Error::new(Status::Unsupported, "forcing PCIe is turned off"))),
            Mode::Try => attempt(Ok(())).or_else(|why| attempt(Err(why))),
            Mode::Yes => attempt(Ok(())),
        };
        let GpuRange { address, len, .. } = range;
        pinned.map_err(|error| error.during(format_args!("mapping {len} bytes at {address:#x} with GDRCopy")))
    }

    fn attempt(session: &Arc<GdrSession>, range: &GpuRange, forced_pcie: Result<()>) -> Result<Self> {
        let pages = range.pages(page_size(session.runtime.backend()))?;
        let mapping_len = (pages.end - pages.start) as usize;
        let api = &session.api;
        let pin = api.pin(pages.start, mapping_len, forced_pcie.is_ok())?;
        let session = Arc::clone(session);
        let mut pinned = Self { session, pin: Some(pin), mapping: None, mapping_len, bytes: 0..0, forced_pcie };
        // SAFETY: the pin was just made, with this length.
        pinned.mapping = Some(unsafe { api.map(pin, mapping_len) }?);
        // SAFETY: the pin is live.
        let (start, len) = unsafe { api.mapped_range(pin) }?;
        let end = (range.address + range.len as u64).wrapping_sub(start);
        if start > range.address || end > len.min(mapping_len as u64) {
            return Err(Error::new(Status::Driver, format_args!("the library mapped {len} bytes at {start:#x}")));
        }
        pinned.bytes = end as usize - range.len..end as usize;
        Ok(pinned)
    }

    /// Whether the mapping was forced over PCIe, or why not.
    pub fn forced_pcie(&self) -> Result<()> {
        self.forced_pcie.clone()
    }

    /// Copies `bytes` to this offset of the range. They are ordered after what this thread did before, and ahead of
    /// what it does next.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let (pin, to) = self.locate(offset, bytes.len())?;
        // The first barrier pairs with the wait of a kernel that takes these bytes as a signal, and the second with the
        // wait for a signal that is sent after them.
        device_barrier();
        // SAFETY: `locate` found the target inside the mapping.
        let written = unsafe { self.session.api.write(pin, to, bytes) };
        device_barrier();
        written
    }

    /// Fills `bytes` from this offset of the range. It is ordered as a write is, so the data that came before
    /// a signal is readable after it. Reads over PCIe are slow: keep them short.
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let (pin, from) = self.locate(offset, bytes.len())?;
        // Each barrier pairs with the release of a signal's writer: the first for a signal that was read before these
        // bytes, and the second for a signal among them.
        device_barrier();
        // SAFETY: `locate` found the source inside the mapping.
        let read = unsafe { self.session.api.read(pin, from, bytes) };
        device_barrier();
        read
    }

    fn locate(&self, offset: usize, len: usize) -> Result<(GdrHandle, *mut u8)> {
        let size = self.bytes.len();
        match self.pin.zip(self.mapping) {
            Some((pin, mapping)) if offset <= size && len <= size - offset => {
                Ok((pin, mapping.wrapping_add(self.bytes.start + offset)))
            }
            _ => Err(Error::new(Status::OutOfRange, format_args!("{len} bytes at offset {offset} of {size} pinned"))),
        }
    }

    /// The same as dropping it, but the first failure is returned, not logged.
    pub fn release(mut self) -> Result<()> {
        self.tear_down()
    }

    fn tear_down(&mut self) -> Result<()> {
        let Some(pin) = self.pin.take() else { return Ok(()) };
        let api = &self.session.api;
        // SAFETY: the mapping and the pin are live, and taking them out of `self` ends their use.
        unsafe {
            let unmapped = self.mapping.take().map_or(Ok(()), |mapping| api.unmap(pin, mapping, self.mapping_len));
            unmapped.and(api.unpin(pin))
        }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        if let Err(error) = self.tear_down() {
            log::warn!("{error}");
        }
    }
}

impl core::fmt::Debug for Pinned {
    fn fmt(&self, formatter: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        formatter.debug_struct("Pinned").field("len", &self.bytes.len()).finish_non_exhaustive()
    }
}
