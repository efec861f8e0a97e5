//! Makes host memory accessible to GPUs.
//!
//! The driver registers a byte at most once in a process, while regions may overlap and belong to any context. So the
//! driver's registrations are *pieces* in one table, and each [`Pin`] shares those that it touches. A piece holds a
//! region's exact bytes where it can: the driver refuses the application's copies that cross the edge of one.

use std::ops::Range;
use std::sync::Arc;

use crate::sys::cuda::{Code, Driver, DriverError, Gpu, Location, MemAccess, Owned, Resource};
use crate::sys::page_size;
use crate::sys::sync::{Condvar, Mutex, MutexGuard};
use crate::{Error, Result, Status};

static TABLE: Mutex<PinTable> = Mutex::new(PinTable { pieces: Vec::new(), next_pin: 0 });
/// Signalled when a closing piece leaves the table.
static CLOSED: Condvar = Condvar::new();

struct PinTable {
    pieces: Vec<PinnedRange>,
    next_pin: u64,
}

struct PinnedRange {
    /// The address of the `Driver`, which identifies it. Only tests have more than one.
    driver: usize,
    range: Range<u64>,
    is_read_only: bool,
    users: Vec<User>,
    /// `None` while it closes.
    registration: Option<Owned>,
}

struct User {
    pin: u64,
    range: Range<u64>,
}

impl PinnedRange {
    /// Whether `range` still has the pages that were registered. A piece that is kept only because another region
    /// shares its edge page has outlived its own region, whose other pages may have been freed and replaced since.
    fn is_current(&self, range: &Range<u64>) -> bool {
        let wanted = range.start.max(self.range.start)..range.end.min(self.range.end);
        self.users.iter().any(|user| {
            let held = pages(&user.range);
            overlap(&user.range, &self.range) || (held.start <= wanted.start && wanted.end <= held.end)
        })
    }
}

/// Keeps a range of host memory accessible to GPUs.
#[derive(Debug)]
pub(super) struct Pin {
    id: u64,
    gpu_addr: u64,
    by_application: bool,
    is_read_only: bool,
}

impl Pin {
    /// Pins `range`, unless the application has. GPUs may only read the parts in `read_only`, which are in order.
    ///
    /// # Safety
    ///
    /// The range is not empty, and stays mapped as it is while the result lives.
    pub(super) unsafe fn new(gpu: &Arc<Gpu>, range: Range<u64>, read_only: &[Range<u64>]) -> Result<Self> {
        let _entered = gpu.enter()?;
        let (driver, near) = (Arc::as_ptr(gpu.driver()).addr(), pages(&range));
        // Declared before the lock is taken, because dropping it on failure takes the lock.
        let mut pin =
            Self { id: lock().new_pin(), gpu_addr: 0, by_application: false, is_read_only: !read_only.is_empty() };
        let is_near = |piece: &PinnedRange| piece.driver == driver && overlap(&piece.range, &near);
        let closing = |table: &mut PinTable| table.pieces.iter().any(|p| is_near(p) && p.registration.is_none());
        let mut table = lock();
        while closing(&mut table) {
            table = CLOSED.wait(table);
        }

        let chunks = table.pinned_by_application(gpu, driver, &range)?;
        for &chunk in &chunks {
            pin.by_application = true;
            pin.is_read_only |= gpu.driver().pointer_access(chunk)? == MemAccess::Read;
        }
        if !pin.by_application {
            let mut claim = PinClaim { table: &mut table, gpu, driver, pin: pin.id, range: range.clone(), read_only };
            match claim.cover(Range::clone)? {
                // This driver registers whole pages, and another piece shares a page with the range.
                Err(DriverError { code: Code::HOST_MEMORY_ALREADY_REGISTERED, .. }) => claim.cover(pages)?,
                outcome => outcome,
            }
            .map_err(explain)?;
        }
        pin.gpu_addr = table.gpu_addr(gpu, &pin, chunks, &range)?;
        Ok(pin)
    }

    /// The range's address in kernels.
    pub(super) fn gpu_addr(&self) -> u64 {
        self.gpu_addr
    }

    /// Whether the memory was pinned already, and not by us.
    pub(super) fn by_application(&self) -> bool {
        self.by_application
    }

    /// Whether GPUs may not write some of the range.
    pub(super) fn is_read_only(&self) -> bool {
        self.is_read_only
    }

    /// Waits for running kernels if that unregisters anything.
    pub(super) fn release(self) -> Result<()> {
        std::mem::ManuallyDrop::new(self).unpin()
    }

    fn unpin(&mut self) -> Result<()> {
        let mut unused = Vec::new();
        for piece in &mut lock().pieces {
            piece.users.retain(|user| user.pin != self.id);
            if piece.users.is_empty() {
                unused.extend(piece.registration.take().map(|owned| (piece.driver, piece.range.start, owned)));
            }
        }
        let mut outcome = Ok(());
        for (driver, start, registration) in unused {
            outcome = outcome.and(registration.release());
            lock().pieces.retain(|piece| (piece.driver, piece.range.start) != (driver, start));
            CLOSED.notify_all();
        }
        Ok(outcome?)
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        if let Err(error) = self.unpin() {
            log::warn!("unpinning host memory: {error}");
        }
    }
}

impl PinTable {
    fn new_pin(&mut self) -> u64 {
        self.next_pin += 1;
        self.next_pin
    }

    /// An address in each of the adjacent chunks in which the application has pinned all of `range`; or none, if it has
    /// not pinned the first byte.
    fn pinned_by_application(&self, gpu: &Gpu, driver: usize, range: &Range<u64>) -> Result<Vec<u64>> {
        let (mut chunks, mut next) = (Vec::new(), range.start);
        while next < range.end {
            match self.applications_bytes_from(gpu, driver, next)? {
                0 if chunks.is_empty() => break,
                0 => {
                    let message = format!("its pinned allocation ends after {} of those bytes", next - range.start);
                    return Err(Error::new(Status::OutOfRange, message));
                }
                left => {
                    chunks.push(next);
                    next += left;
                }
            }
        }
        Ok(chunks)
    }

    /// The bytes from `addr` to the end of the chunk that the application has pinned there.
    fn applications_bytes_from(&self, gpu: &Gpu, driver: usize, addr: u64) -> Result<u64> {
        let info = gpu.driver().pointer_info(addr)?.filter(|info| info.location == Location::Host && !info.managed);
        let Some(info) = info else { return Ok(0) };
        let (offset, page) = (info.offset_of(addr), pages(&(addr..addr + 1)));
        let mut near = self.pieces.iter().filter(|piece| piece.driver == driver && overlap(&piece.range, &page));
        let is_ours = near.any(|piece| piece.range.contains(&addr) || pages(&piece.range).start == addr - offset);
        Ok(if is_ours { 0 } else { info.range.1 - offset })
    }

    fn gpu_addr(&self, gpu: &Gpu, pin: &Pin, chunks: Vec<u64>, range: &Range<u64>) -> Result<u64> {
        let used = self.pieces.iter().filter(|piece| piece.users.iter().any(|user| user.pin == pin.id));
        let mut found = None;
        for addr in used.map(|piece| piece.range.start).chain(chunks) {
            let on_gpu = gpu.driver().pointer_info(addr)?.map_or(0, |info| info.device_pointer);
            let start = on_gpu.wrapping_add(range.start.wrapping_sub(addr));
            if on_gpu == 0 || *found.get_or_insert(start) != start {
                found = None;
                break;
            }
        }
        found.ok_or_else(|| {
            Error::new(Status::Unsupported, format_args!("the pinned memory is not mapped in one piece on {gpu:?}"))
        })
    }
}

/// A new pin's work on the locked table. Registering does not wait for kernels, so the lock may be held.
struct PinClaim<'a> {
    table: &'a mut PinTable,
    gpu: &'a Arc<Gpu>,
    driver: usize,
    pin: u64,
    range: Range<u64>,
    read_only: &'a [Range<u64>],
}

impl PinClaim<'_> {
    /// Shares the pieces that `reach` into the range, and registers the gaps between them.
    fn cover(&mut self, reach: fn(&Range<u64>) -> Range<u64>) -> Result<Result<(), DriverError>> {
        let user = || User { pin: self.pin, range: self.range.clone() };
        let mut covered = Vec::new();
        for piece in self.table.pieces.iter_mut().filter(|piece| piece.driver == self.driver) {
            let reached = reach(&piece.range);
            if overlap(&reached, &self.range) {
                if !piece.is_current(&self.range) {
                    let why = "a region that shares a page with it keeps its earlier pages pinned; deregister that \
                               region first, or align both to pages";
                    return Err(Error::new(Status::Busy, why));
                }
                let wanted = reached.start.max(self.range.start)..reached.end.min(self.range.end);
                let only_reads = self.read_only.iter().any(|part| part.start <= wanted.start && wanted.end <= part.end);
                if piece.is_read_only && !only_reads {
                    let why = "another region has it pinned as read-only; deregister that region first";
                    return Err(Error::new(Status::Busy, why));
                }
                piece.users.push(user());
                covered.push(reached);
            }
        }
        covered.sort_by_key(|range| range.start);
        covered.push(self.range.end..self.range.end);

        let mut next = self.range.start;
        for taken in covered {
            while next < taken.start {
                let (end, is_read_only) = match self.read_only.iter().find(|part| part.end > next) {
                    Some(part) if part.start <= next => (part.end, true),
                    later => (later.map_or(u64::MAX, |part| part.start), false),
                };
                let (range, driver) = (next..end.min(taken.start), self.gpu.driver());
                let register = if is_read_only { Driver::register_read_only } else { Driver::register_host };
                // SAFETY: the gap is part of the pin's range, which stays mapped while the pin lives.
                if let Err(error) = unsafe { register(&**driver, next, range.end - next) } {
                    return Ok(Err(error));
                }
                let registration = Some(Owned::of(self.gpu, Resource::HostRegistration(next)));
                next = range.end;
                let users = vec![user()];
                self.table.pieces.push(PinnedRange { driver: self.driver, range, is_read_only, users, registration });
            }
            next = next.max(taken.end);
        }
        Ok(Ok(()))
    }
}

fn explain(error: DriverError) -> Error {
    if error.code == Code::HOST_MEMORY_ALREADY_REGISTERED {
        let why = "the application has pinned part of it; pin all of it or none";
        return Error::new(Status::InvalidArgument, format_args!("{error}: {why}"));
    }
    error.into()
}

fn lock() -> MutexGuard<'static, PinTable> {
    TABLE.lock()
}

fn pages(range: &Range<u64>) -> Range<u64> {
    let page = page_size();
    range.start / page * page..range.end.saturating_add(page - 1) / page * page
}

fn overlap(a: &Range<u64>, b: &Range<u64>) -> bool {
    a.start < b.end && b.start < a.end
}
