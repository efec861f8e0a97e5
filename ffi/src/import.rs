//! Imports.

use std::ffi::{CString, c_char, c_void};
use std::mem::MaybeUninit;

use peal::{Import, Path, RemoteHandle, Status};

use crate::boundary::{bytes, c_string, create, destroy, guard, lend};
use crate::connection::peal_connection_t;

/// A peer's region that this rank can name. Any threads may use it at once.
pub struct peal_import_t {
    pub(crate) remote: Import,
    why_not_mapped: Option<CString>,
}

impl From<Import> for peal_import_t {
    fn from(remote: Import) -> Self {
        Self { why_not_mapped: remote.why_not_mapped().map(c_string), remote }
    }
}

/// Imports the peer's region whose `peal_region_key` these bytes are, mapping it if it can. They are not kept. End the
/// import with `peal_import_destroy`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_import(
    connection: Option<&peal_connection_t>,
    key: *const c_void,
    size: usize,
    imported: Option<&mut MaybeUninit<Option<Box<peal_import_t>>>>,
) -> Status {
    create("imported", imported, || {
        // SAFETY: `key` is null, or has `size` readable bytes.
        required!(connection).0.import(unsafe { bytes("key", key, size) }?).map(peal_import_t::from)
    })
}

/// Releases an import, once this rank's kernels that use it have ended. Its handle goes stale, and its owner
/// may deregister the region. What was posted before still goes out, deferred or not, and the owner learns of the
/// release only after it. The call waits for that unless the peer stalls.
#[unsafe(no_mangle)]
pub extern "C" fn peal_import_destroy(imported: Option<Box<peal_import_t>>) -> Status {
    destroy(imported, |imported| imported.remote.release())
}

/// The handle that this rank's kernels take. It is all zeros if `imported` is null.
#[unsafe(no_mangle)]
pub extern "C" fn peal_import_handle(imported: Option<&peal_import_t>) -> RemoteHandle {
    imported.map(|imported| imported.remote.handle()).unwrap_or_default()
}

/// The size of the peer's region in bytes. It is 0 if `imported` is null.
#[unsafe(no_mangle)]
pub extern "C" fn peal_import_size(imported: Option<&peal_import_t>) -> u64 {
    imported.map_or(0, |imported| imported.remote.len())
}

/// The first byte of the peer's region as the context's kernels have it mapped, for a tensor or a TMA descriptor. Stores
/// through it count as puts on every channel. It is valid until the import is destroyed. It is null if the import is not
/// mapped, or `imported` is null.
#[unsafe(no_mangle)]
pub extern "C" fn peal_import_pointer(imported: Option<&peal_import_t>) -> *mut c_void {
    imported.and_then(|imported| imported.remote.as_ptr()).map_or(std::ptr::null_mut(), |start| start.as_ptr().cast())
}

/// Gives the path that puts and gets on the import take. It never changes.
#[unsafe(no_mangle)]
pub extern "C" fn peal_import_path(imported: Option<&peal_import_t>, path: Option<&mut MaybeUninit<Path>>) -> Status {
    guard(|| {
        required!(path).write(required!(imported).remote.path());
        Ok(())
    })
}

/// Gives the path that kernels' signals and atomics on the import take. A mapped import queues them where the mapping's
/// would not be atomic against its other users'.
#[unsafe(no_mangle)]
pub extern "C" fn peal_import_signal_path(
    imported: Option<&peal_import_t>,
    path: Option<&mut MaybeUninit<Path>>,
) -> Status {
    guard(|| {
        required!(path).write(required!(imported).remote.signal_path());
        Ok(())
    })
}

/// Why the import is not mapped, in a string that lives as long as the import. It is null if the import is mapped, or
/// `imported` is null.
#[unsafe(no_mangle)]
pub extern "C" fn peal_import_why_not_mapped(imported: Option<&peal_import_t>) -> *const c_char {
    lend(imported.and_then(|imported| imported.why_not_mapped.as_ref()))
}
