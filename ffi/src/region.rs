//! Regions.

use std::ffi::{CString, c_char, c_void};
use std::mem::MaybeUninit;
use std::ptr;

use peal::internals::{find_c_object, set_c_object};
use peal::{Error, LocalHandle, MemoryKind, Region, Result, Status};

use crate::boundary::{bytes as readable, bytes_mut, c_string, copy_out, create, destroy, give, guard, lend};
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

impl peal_region_t {
    /// Lets `peal_find_region` give its address, which must not change again.
    pub(crate) fn make_findable(&self) {
        set_c_object(&self.region, ptr::from_ref(self) as usize);
    }
}

type RegionOut<'a> = Option<&'a mut MaybeUninit<Option<Box<peal_region_t>>>>;

fn create_region(mut out: RegionOut, make: impl FnOnce() -> Result<Region>) -> Status {
    let status = create("region", out.as_deref_mut(), || make().map(wrap));
    // SAFETY: `create` has written to `out`.
    out.and_then(|out| unsafe { out.assume_init_ref() }.as_ref()).inspect(|region| region.make_findable());
    status
}

/// Allocates a region of zeros that peers on this host can map: GPU memory on a GPU context, else host memory. End it
/// with `peal_region_destroy`.
#[unsafe(no_mangle)]
pub extern "C" fn peal_alloc(
    context: Option<&peal_context_t>,
    bytes: u64,
    region: Option<&mut MaybeUninit<Option<Box<peal_region_t>>>>,
) -> Status {
    create_region(region, || required!(context).0.alloc(bytes))
}

/// Allocates a region of zeros in host memory, which is pinned on a GPU context. End it with `peal_region_destroy`.
#[unsafe(no_mangle)]
pub extern "C" fn peal_alloc_host(
    context: Option<&peal_context_t>,
    bytes: u64,
    region: Option<&mut MaybeUninit<Option<Box<peal_region_t>>>>,
) -> Status {
    create_region(region, || required!(context).0.alloc_host(bytes))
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
    create_region(region, || unsafe { required!(context).0.register(pointer.cast(), bytes) })
}

/// Frees what keeps a region's memory allocated. It may run on one of peal's threads, so it must not call peal.
pub type peal_release_t = Option<unsafe extern "C" fn(argument: *mut c_void)>;

/// Calls the function with its argument when it is dropped.
struct Release(unsafe extern "C" fn(*mut c_void), usize);

impl Drop for Release {
    fn drop(&mut self) {
        // SAFETY: the caller of `peal_register_owned` lets any thread make this call once.
        unsafe { (self.0)(self.1 as *mut c_void) }
    }
}

/// `peal_register`, for memory that stays valid until `release` is called. The region may then be destroyed at any time:
/// `release` is called once, with `argument`, when no operation and no peer can touch the memory; or before this returns,
/// if it fails. If another process still has the memory mapped when the context ends, it is never called.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_register_owned(
    context: Option<&peal_context_t>,
    pointer: *mut c_void,
    bytes: u64,
    release: peal_release_t,
    argument: *mut c_void,
    region: Option<&mut MaybeUninit<Option<Box<peal_region_t>>>>,
) -> Status {
    let release = release.map(|function| Release(function, argument as usize));
    // SAFETY: the application keeps the memory allocated until its function is called.
    create_region(region, || unsafe { required!(context).0.register_owned(pointer.cast(), bytes, required!(release)) })
}

/// Gives the context's region that holds these bytes, and their `offset` in it, which may be null. Of several such regions
/// it gives the one that starts last. With none it gives null, and `PEAL_OUT_OF_RANGE`.
#[unsafe(no_mangle)]
pub extern "C" fn peal_find_region(
    context: Option<&peal_context_t>,
    pointer: *const c_void,
    bytes: u64,
    region: Option<&mut MaybeUninit<*mut peal_region_t>>,
    offset: Option<&mut MaybeUninit<u64>>,
) -> Status {
    guard(|| {
        let region = required!(region).write(ptr::null_mut());
        let found = find_c_object(&required!(context).0, pointer as u64, bytes)?.filter(|(object, _)| *object != 0);
        let none = || Error::new(Status::OutOfRange, format_args!("no region holds the {bytes} bytes at {pointer:p}"));
        let (object, at) = found.ok_or_else(none)?;
        *region = object as *mut peal_region_t;
        give(offset, at);
        Ok(())
    })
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
    guard(|| unsafe { copy_out(&required!(region).region.key()?, buffer.cast(), capacity, size) })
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
