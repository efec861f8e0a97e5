//! Regions.

use std::ffi::{CString, c_char, c_void};
use std::mem::MaybeUninit;
use std::ptr;

use peal::{LocalHandle, MemoryKind, Region, Status};

use crate::boundary::{bytes as readable, bytes_mut, c_string, copy_out, create, destroy, guard, lend};
use crate::context::peal_context_t;

/// Memory of this rank that operations can name. Any threads may use it at once, but for `peal_deregister`.
pub struct peal_region_t {
    pub(crate) region: Region,
    backing: Option<CString>,
    why_no_gdrcopy: Option<CString>,
}

pub(crate) fn wrap(region: Region) -> peal_region_t {
    let backing = region.backing().map(|backing| c_string(&backing.to_string()));
    peal_region_t { backing, why_no_gdrcopy: region.why_no_gdrcopy().map(|why| c_string(&why.to_string())), region }
}

/// Allocates a region of zeros that peers on this host can map: GPU memory on a GPU context, else host memory. End it
/// with `peal_region_destroy`.
#[unsafe(no_mangle)]
pub extern "C" fn peal_alloc(
    context: Option<&peal_context_t>,
    bytes: u64,
    region: Option<&mut MaybeUninit<Option<Box<peal_region_t>>>>,
) -> Status {
    create("region", region, || required!(context).0.alloc(bytes).map(wrap))
}

/// Allocates a region of zeros in host memory, which is pinned on a GPU context. End it with `peal_region_destroy`.
#[unsafe(no_mangle)]
pub extern "C" fn peal_alloc_host(
    context: Option<&peal_context_t>,
    bytes: u64,
    region: Option<&mut MaybeUninit<Option<Box<peal_region_t>>>>,
) -> Status {
    create("region", region, || required!(context).0.alloc_host(bytes).map(wrap))
}

/// Makes a region of the caller's GPU or host memory, which may be part of an allocation. The memory must stay valid
/// until `peal_deregister` or `peal_region_destroy` has returned `PEAL_OK`. Read-only memory can only be a source. End
/// the region with `peal_region_destroy`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_register(
    context: Option<&peal_context_t>,
    pointer: *mut c_void,
    bytes: u64,
    region: Option<&mut MaybeUninit<Option<Box<peal_region_t>>>>,
) -> Status {
    // SAFETY: the application keeps the memory allocated until the region and its imports are gone.
    create("region", region, || unsafe { required!(context).0.register(pointer.cast(), bytes) }.map(wrap))
}

/// Revokes the region's key, makes its handles stale, and delivers this rank's operations that use it. It returns
/// `PEAL_BUSY` until every peer has destroyed its imports of it, or while such an operation is stalled: call it again.
/// After `PEAL_OK` nothing touches the memory, and only `peal_region_destroy` is left to call. No other thread may use
/// the region meanwhile.
#[unsafe(no_mangle)]
pub extern "C" fn peal_deregister(region: Option<&mut peal_region_t>) -> Status {
    guard(|| required!(region).region.deregister())
}

/// Ends a region, once this rank's kernels that use it have ended, and revokes its key. This rank's operations that use
/// it are delivered. Memory from `peal_alloc` is freed when no peer has it imported, which may wait for running
/// kernels. Registered memory is yours again after `PEAL_OK`: peers that reach it through a queue are cut off.
/// `PEAL_BUSY` says that a peer may still have it mapped after a short wait, or that an operation that uses it is
/// stalled. It must then outlast the context and those imports; to wait for them instead, call `peal_deregister` first.
#[unsafe(no_mangle)]
pub extern "C" fn peal_region_destroy(region: Option<Box<peal_region_t>>) -> Status {
    destroy(region, |region| region.region.destroy())
}

/// The handle that this rank's kernels take. It is all zeros if `region` is null.
#[unsafe(no_mangle)]
pub extern "C" fn peal_region_handle(region: Option<&peal_region_t>) -> LocalHandle {
    region.map(|region| region.region.handle()).unwrap_or_default()
}

/// The region's first byte, on the GPU or the host, until the region is deregistered. It is null if `region` is.
#[unsafe(no_mangle)]
pub extern "C" fn peal_region_pointer(region: Option<&peal_region_t>) -> *mut c_void {
    region.map_or(ptr::null_mut(), |region| region.region.as_ptr().cast())
}

/// The region's size in bytes. It is 0 if `region` is null.
#[unsafe(no_mangle)]
pub extern "C" fn peal_region_size(region: Option<&peal_region_t>) -> u64 {
    region.map_or(0, |region| region.region.len())
}

/// Gives the kind of memory that the region was found to be.
#[unsafe(no_mangle)]
pub extern "C" fn peal_region_kind(
    region: Option<&peal_region_t>,
    kind: Option<&mut MaybeUninit<MemoryKind>>,
) -> Status {
    guard(|| {
        required!(kind).write(required!(region).region.kind());
        Ok(())
    })
}

/// What peal allocated the region from, and why not from fabric memory, in a string that lives as long as the region.
/// It is null for registered memory, or if `region` is null.
#[unsafe(no_mangle)]
pub extern "C" fn peal_region_backing(region: Option<&peal_region_t>) -> *const c_char {
    lend(region.and_then(|region| region.backing.as_ref()))
}

/// Why the host's short copies of this GPU memory do not go through GDRCopy, in a string that lives as long as the
/// region. It is null if they do, for host memory, or if `region` is null.
#[unsafe(no_mangle)]
pub extern "C" fn peal_region_why_no_gdrcopy(region: Option<&peal_region_t>) -> *const c_char {
    lend(region.and_then(|region| region.why_no_gdrcopy.as_ref()))
}

/// Copies out the bytes that a peer passes to `peal_import`. Their size is variable. They let a connected peer read and
/// write the whole region, until it is deregistered.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_region_key(
    region: Option<&peal_region_t>,
    buffer: *mut c_void,
    capacity: usize,
    size: Option<&mut MaybeUninit<usize>>,
) -> Status {
    // SAFETY: `buffer` is null, or has `capacity` writable bytes.
    guard(|| unsafe { copy_out(&required!(region).region.key()?, buffer, capacity, size) })
}

/// Copies host memory into the region, whatever its kind. It does not wait for running kernels.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_region_write(
    region: Option<&peal_region_t>,
    offset: u64,
    src: *const c_void,
    bytes: usize,
) -> Status {
    // SAFETY: `src` is null, or has `bytes` readable bytes.
    guard(|| required!(region).region.write(offset, unsafe { readable("src", src, bytes) }?))
}

/// Copies from the region, whatever its kind, into host memory. It does not wait for running kernels.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_region_read(
    region: Option<&peal_region_t>,
    offset: u64,
    dst: *mut c_void,
    bytes: usize,
) -> Status {
    // SAFETY: `dst` is null, or has `bytes` writable bytes that nothing else uses during the call.
    guard(|| required!(region).region.read(offset, unsafe { bytes_mut("dst", dst, bytes) }?))
}
