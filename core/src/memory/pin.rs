//! Makes host memory accessible to GPUs.
//!
//! The driver registers a byte at most once in a process, while regions may overlap and belong to any context. So the
//! driver's registrations are *pieces* in one table, and each [`Pin`] shares those that it touches. A piece holds a
//! region's exact bytes where it can: the driver refuses the application's copies that cross the edge of one.

use std::ops::Range;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use super::page_size;
use crate::cuda::{Code, DriverError, Gpu, Owned, Resource};
use crate::{Error, Result, Status};

static TABLE: Mutex<Table> = Mutex::new(Table { pieces: Vec::new(), next_pin: 0 });
/// Signalled when a closing piece leaves the table.
static CLOSED: Condvar = Condvar::new();

struct Table {
    pieces: Vec<Piece>,
    next_pin: u64,
}

struct Piece {
    /// The driver's address. Only a fake makes more than one.
    driver: usize,
    range: Range<u64>,
    users: Vec<User>,
    /// `None` while it closes.
    registration: Option<Owned>,
}

struct User {
    pin: u64,
    range: Range<u64>,
}

impl Piece {
    /// Whether `range` still has the pages that were registered. A piece that is kept only for a neighbour on its
    /// edge page has outlived its own region, whose other pages may have been freed and replaced since.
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
}

impl Pin {
    /// Pins `range`, unless the application has.
    ///
    /// # Safety
    ///
    /// The range is not empty, and stays mapped and writable while the result lives.
    pub(super) unsafe fn new(gpu: &Arc<Gpu>, range: Range<u64>) -> Result<Self> {
        let _entered = gpu.enter()?;
        let (driver, near) = (Arc::as_ptr(gpu.driver()).addr(), pages(&range));
        // Declared before the lock is taken, because dropping it on failure takes the lock.
        let mut pin = Self { id: lock().new_pin(), gpu_addr: 0, by_application: false };
        let is_near = |piece: &Piece| piece.driver == driver && overlap(&piece.range, &near);
        let closing = |table: &mut Table| table.pieces.iter().any(|p| is_near(p) && p.registration.is_none());
        let mut table = CLOSED.wait_while(lock(), closing).unwrap_or_else(PoisonError::into_inner);

        pin.by_application = table.pinned_by_application(gpu, driver, &range)?;
        if !pin.by_application {
            let mut claim = Claim { table: &mut table, gpu, driver, pin: pin.id, range: range.clone() };
            match claim.cover(Range::clone)? {
                // This driver counts whole pages, and a neighbour has one of ours.
                Err(DriverError { code: Code::HOST_MEMORY_ALREADY_REGISTERED, .. }) => claim.cover(pages)?,
                outcome => outcome,
            }
            .map_err(explain)?;
        }
        pin.gpu_addr = table.gpu_addr(gpu, &pin, &range)?;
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

impl Table {
    fn new_pin(&mut self) -> u64 {
        self.next_pin += 1;
        self.next_pin
    }

    fn pinned_by_application(&self, gpu: &Gpu, driver: usize, range: &Range<u64>) -> Result<bool> {
        let first_byte = pages(&(range.start..range.start + 1));
        let mut near = self.pieces.iter().filter(|p| p.driver == driver && overlap(&p.range, &first_byte));
        let Some(info) = gpu.driver().pointer_info(range.start)? else { return Ok(false) };
        // The driver may give the allocation's range in either address space.
        let (start, len) = info.range;
        let offset = [range.start, info.device_pointer].map(|addr| addr.wrapping_sub(start)).into_iter().min();
        let offset = offset.filter(|&offset| offset < len).unwrap_or(0);
        if near.any(|piece| piece.range.contains(&range.start) || pages(&piece.range).start == range.start - offset) {
            return Ok(false);
        }
        let left = len - offset;
        if range.end - range.start > left {
            let message = format!("its pinned allocation ends after {left} of those bytes");
            return Err(Error::new(Status::OutOfRange, message));
        }
        Ok(true)
    }

    fn gpu_addr(&self, gpu: &Gpu, pin: &Pin, range: &Range<u64>) -> Result<u64> {
        let used = self.pieces.iter().filter(|piece| piece.users.iter().any(|user| user.pin == pin.id));
        let mut found = None;
        for addr in used.map(|piece| piece.range.start).chain(pin.by_application.then_some(range.start)) {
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
struct Claim<'a> {
    table: &'a mut Table,
    gpu: &'a Arc<Gpu>,
    driver: usize,
    pin: u64,
    range: Range<u64>,
}

impl Claim<'_> {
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
                piece.users.push(user());
                covered.push(reached);
            }
        }
        covered.sort_by_key(|range| range.start);
        covered.push(self.range.end..self.range.end);

        let mut next = self.range.start;
        for taken in covered {
            if next < taken.start {
                // SAFETY: the gap is part of the range, which the caller of `Pin::new` vouches for.
                if let Err(error) = unsafe { self.gpu.driver().register_host(next, taken.start - next) } {
                    return Ok(Err(error));
                }
                let registration = Some(Owned::of(self.gpu, Resource::HostRegistration(next)));
                let piece = Piece { driver: self.driver, range: next..taken.start, users: vec![user()], registration };
                self.table.pieces.push(piece);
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

fn lock() -> MutexGuard<'static, Table> {
    TABLE.lock().unwrap_or_else(PoisonError::into_inner)
}

fn pages(range: &Range<u64>) -> Range<u64> {
    let page = page_size();
    range.start / page * page..range.end.saturating_add(page - 1) / page * page
}

fn overlap(a: &Range<u64>, b: &Range<u64>) -> bool {
    a.start < b.end && b.start < a.end
}
