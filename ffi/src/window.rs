//! Windows.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use peal::internals::{make_window, window_from_parts, window_into_parts};
use peal::{Context, Region, Result, Status, WindowHandle};

use crate::boundary::{create, destroy, guard, null};
use crate::communicator::peal_communicator_t;
use crate::import::peal_import_t;
use crate::region::{peal_region_t, wrap};

/// This rank's share of a window: a region of its own, and an import of each rank's. Any threads may use it at once.
pub struct peal_win_t {
    handle: WindowHandle,
    table: Region,
    imports: Vec<peal_import_t>,
    region: peal_region_t,
}

fn make(
    communicator: Option<&peal_communicator_t>,
    mut win: Option<&mut MaybeUninit<Option<Box<peal_win_t>>>>,
    region: impl FnOnce(&Context) -> Result<Region>,
) -> Status {
    if win.is_none() {
        // The other ranks are still told.
        return guard(|| make_window(&required!(communicator).0, |_| Err(null("win"))).map(drop));
    }
    let status = create("win", win.as_deref_mut(), || {
        let (handle, table, imports, region) = window_into_parts(make_window(&required!(communicator).0, region)?);
        Ok(peal_win_t { handle, table, imports: imports.into_iter().map(Into::into).collect(), region: wrap(region) })
    });
    // SAFETY: `create` has written to `win`.
    win.and_then(|win| unsafe { win.assume_init_ref() }.as_ref()).inspect(|win| win.region.make_findable());
    status
}

/// Makes a window of zeros, with `bytes` on this rank, as `peal_alloc` does. Every rank calls this, each with a size of
/// its own. If one rank fails, all do, unless its `communicator` is null. End it with `peal_win_destroy`.
#[unsafe(no_mangle)]
pub extern "C" fn peal_win_alloc(
    communicator: Option<&peal_communicator_t>,
    bytes: u64,
    win: Option<&mut MaybeUninit<Option<Box<peal_win_t>>>>,
) -> Status {
    make(communicator, win, |context| context.alloc(bytes))
}

/// The same, of memory that each rank has, as `peal_register` takes it. The memory must stay valid until
/// `peal_win_destroy` has returned `PEAL_OK`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_win_register(
    communicator: Option<&peal_communicator_t>,
    pointer: *mut c_void,
    bytes: u64,
    win: Option<&mut MaybeUninit<Option<Box<peal_win_t>>>>,
) -> Status {
    // SAFETY: the application keeps the memory allocated until the window and the peers' imports are gone.
    make(communicator, win, |context| unsafe { context.register(pointer.cast(), bytes) })
}

/// Ends the window's imports and then its region, as `peal_import_destroy` and `peal_region_destroy` do, once this
/// rank's kernels that use it have ended. Pass a barrier first, so that no rank still uses this one's part.
#[unsafe(no_mangle)]
pub extern "C" fn peal_win_destroy(win: Option<Box<peal_win_t>>) -> Status {
    destroy(win, |peal_win_t { handle, table, imports, region }| {
        let imports = imports.into_iter().map(|imported| imported.remote).collect();
        window_from_parts((handle, table, imports, region.region)).destroy()
    })
}

/// The handle that this rank's kernels take. It is all zeros if `win` is null.
#[unsafe(no_mangle)]
pub extern "C" fn peal_win_handle(win: Option<&peal_win_t>) -> WindowHandle {
    win.map(|win| win.handle).unwrap_or_default()
}

/// This rank's part, which the window owns. It is null if `win` is.
#[unsafe(no_mangle)]
pub extern "C" fn peal_win_region(win: Option<&peal_win_t>) -> *const peal_region_t {
    win.map_or(std::ptr::null(), |win| &win.region)
}

/// The import of a rank's part, which the window owns. It is null if `win` is, or has no such rank.
#[unsafe(no_mangle)]
pub extern "C" fn peal_win_import(win: Option<&peal_win_t>, rank: u32) -> *const peal_import_t {
    win.and_then(|win| win.imports.get(rank as usize)).map_or(std::ptr::null(), |imported| imported)
}
