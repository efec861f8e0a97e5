//! Prepared lists.

use std::mem::MaybeUninit;

use peal::internals::{prepare_local, prepare_remote};
use peal::{PreparedList, Status};

use crate::boundary::{array, create, destroy, dropped};
use crate::connection::peal_connection_t;
use crate::context::peal_context_t;
use crate::import::peal_import_t;
use crate::list::{options_of, peal_list_options_t, peal_posted_t, post};
use crate::region::peal_region_t;

/// Pages of this rank's regions, or of one peer's, that transfers name by their indices. It keeps no region or import
/// alive: once one has ended, its transfers give `PEAL_STALE_HANDLE`. Any threads may use it at once.
pub struct peal_prepared_t(pub(crate) PreparedList);

/// A page of one of this rank's regions. It will never gain a field.
#[repr(C)]
pub struct peal_local_page_t {
    /// The region.
    pub region: *const peal_region_t,
    /// Where the page starts in it.
    pub offset: u64,
    /// The page's length.
    pub bytes: u64,
}

/// A page of a peer's region. It will never gain a field.
#[repr(C)]
pub struct peal_remote_page_t {
    /// The region.
    pub imported: *const peal_import_t,
    /// Where the page starts in it.
    pub offset: u64,
    /// The page's length.
    pub bytes: u64,
}

/// Prepares a list of this rank's pages. The array is not kept. End the list with `peal_prepared_destroy`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_prepare_local(
    context: Option<&peal_context_t>,
    pages: *const peal_local_page_t,
    count: u32,
    prepared: Option<&mut MaybeUninit<Option<Box<peal_prepared_t>>>>,
) -> Status {
    create("prepared", prepared, || {
        // SAFETY: `pages` is null, or has `count` entries.
        let pages = unsafe { array("pages", pages, count as usize) }?.iter().map(|page| {
            // SAFETY: each entry's pointer is null or live.
            let region = unsafe { page.region.as_ref() };
            Ok((&required!(region).region, page.offset, page.bytes))
        });
        prepare_local(&required!(context).0, pages).map(peal_prepared_t)
    })
}

/// The same for a list of one peer's pages.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_prepare_remote(
    connection: Option<&peal_connection_t>,
    pages: *const peal_remote_page_t,
    count: u32,
    prepared: Option<&mut MaybeUninit<Option<Box<peal_prepared_t>>>>,
) -> Status {
    create("prepared", prepared, || {
        // SAFETY: `pages` is null, or has `count` entries.
        let pages = unsafe { array("pages", pages, count as usize) }?.iter().map(|page| {
            // SAFETY: each entry's pointer is null or live.
            let imported = unsafe { page.imported.as_ref() };
            Ok((&required!(imported).remote, page.offset, page.bytes))
        });
        prepare_remote(&required!(connection).0, pages).map(peal_prepared_t)
    })
}

/// Ends a prepared list. The host's transfers that were started with it go on. On a GPU it waits for running kernels.
#[unsafe(no_mangle)]
pub extern "C" fn peal_prepared_destroy(prepared: Option<Box<peal_prepared_t>>) -> Status {
    destroy(prepared, dropped)
}

/// Copies page `src_indices[i]` of `src` to page `dst_indices[i]` of `dst`, for each `i` below `count`. Those two have one
/// length. It is `peal_host_put_list` if `dst` is a peer's list, and `peal_host_get_list` if `src` is. The indices are not
/// kept.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_host_transfer(
    dst: Option<&peal_prepared_t>,
    dst_indices: *const u32,
    src: Option<&peal_prepared_t>,
    src_indices: *const u32,
    count: u32,
    options: Option<&peal_list_options_t>,
    posted: Option<&mut MaybeUninit<peal_posted_t>>,
) -> Status {
    post(posted, || {
        // SAFETY: each array is null or has `count` indices. The options' pointers are null or valid, and any thread may
        // call their callback.
        let (to, from, options) = unsafe {
            let count = count as usize;
            (array("dst_indices", dst_indices, count)?, array("src_indices", src_indices, count)?, options_of(options)?)
        };
        required!(dst).0.transfer(to, &required!(src).0, from, options)
    })
}
