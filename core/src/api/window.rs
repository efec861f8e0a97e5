//! Windows: one region on each rank of a group, with every rank's import of each.

use std::fmt;
use std::time::{Duration, Instant};

use peal_device::WindowHandle;
use peal_device::internals::descriptor::group_handle;
use peal_device::internals::group::window_handle;

use super::communicator::member_table;
use super::{Communicator, Context, Import, Region};
use crate::proto::revocation::LONG_TIMEOUT;
use crate::{Result, Status};

/// This rank's share of a window: a region of its own, and an import of each rank's. The regions may differ in size.
///
/// It must not be dropped while a kernel uses its handle. Dropping it [destroys](Window::destroy) it, but does not wait
/// for peers to release their mappings.
pub struct Window {
    handle: WindowHandle,
    // Dropped in this order, so that the handle goes stale before what its table names.
    table: Region,
    imports: Vec<Import>,
    region: Region,
}

impl Communicator {
    /// Makes a window of zeros, with `bytes` on this rank, as [`Context::alloc`] does. Every rank calls this, and if
    /// one fails, all do.
    pub fn alloc_window(&self, bytes: u64) -> Result<Window> {
        self.window(|context| context.alloc(bytes))
    }

    /// Makes a window of memory that each rank has. Every rank calls this, and if one fails, all do.
    ///
    /// # Safety
    /// As for [`Context::register`], with [`Window::destroy`] in place of the region's.
    pub unsafe fn register_window(&self, start: *mut u8, bytes: u64) -> Result<Window> {
        // SAFETY: the caller upholds this function's contract.
        self.window(|context| unsafe { context.register(start, bytes) })
    }

    /// The same, for memory that [`owner` keeps allocated](Context::register_owned).
    ///
    /// # Safety
    /// As for [`Context::register_owned`].
    pub unsafe fn register_window_owned(
        &self,
        start: *mut u8,
        bytes: u64,
        owner: impl Send + 'static,
    ) -> Result<Window> {
        // SAFETY: the caller upholds this function's contract.
        self.window(|context| unsafe { context.register_owned(start, bytes, owner) })
    }

    /// A rank that has no region takes part all the same, so that the others fail too.
    pub(super) fn window(&self, region: impl FnOnce(&Context) -> Result<Region>) -> Result<Window> {
        let make = || {
            let context = &self.connections()[0].context;
            let region = region(context);
            let imports = self.exchange(region.as_ref().map_err(Clone::clone))?;
            let (region, on_gpu) = (region?, context.gpu().is_some());
            let table = self.agree(member_table(self.connections(), &imports, 0, on_gpu))?;
            let (members, pointer) =
                (group_handle(table.handles.for_threads(on_gpu)), region.start.for_threads(on_gpu));
            let handle = window_handle(members, region.handles.for_threads(on_gpu), pointer, self.rank(), self.size());
            Ok(Window { handle, table, imports, region })
        };
        make().map_err(|error: crate::Error| error.during("making a window"))
    }
}

impl Window {
    /// The handle by which the context's kernels name this window.
    pub fn handle(&self) -> WindowHandle {
        // Kernels can reach these handles through the window's, so the context must know that they have been given out.
        _ = (self.region.handle(), self.imports[0].handle());
        self.handle
    }

    /// This rank's part.
    pub fn region(&self) -> &Region {
        &self.region
    }

    /// Each rank's part, this one's included, by number.
    pub fn imports(&self) -> &[Import] {
        &self.imports
    }

    /// [Releases](Import::release) the imports, and then [destroys](Region::destroy) this rank's part. Pass a barrier
    /// first, so that no rank still uses that part. Returns the first failure.
    pub fn destroy(mut self) -> Result<()> {
        let stale = self.table.destroy();
        let released = self.imports.into_iter().map(Import::release).fold(Ok(()), Result::and);
        // Ranks of this process get little time to release a mapping, since that could be this very thread's job. Here
        // each rank has a call of its own to make, so registered memory waits for them as for any other.
        let started = Instant::now();
        while self.region.backing().is_none()
            && self.region.deregister().is_err_and(|error| error.status() == Status::Busy)
            && started.elapsed() < LONG_TIMEOUT
        {
            std::thread::sleep(Duration::from_millis(1));
        }
        stale.and(released).and(self.region.destroy())
    }
}

/// A window's handle, table, imports and region.
pub type WindowParts = (WindowHandle, Region, Vec<Import>, Region);

/// Takes a window apart, so that C can have objects of its own types for the parts.
pub fn window_into_parts(window: Window) -> WindowParts {
    (window.handle(), window.table, window.imports, window.region)
}

/// The inverse of [`window_into_parts`].
pub fn window_from_parts((handle, table, imports, region): WindowParts) -> Window {
    Window { handle, table, imports, region }
}

impl fmt::Debug for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Window")
            .field("region", &self.region)
            .field("size", &self.imports.len())
            .finish_non_exhaustive()
    }
}
