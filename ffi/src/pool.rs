//! Stream-ordered pools.

use std::ffi::{CString, c_char, c_void};
use std::mem::MaybeUninit;
use std::ptr;

use peal::{Mode, Pool, PoolOptions, Sharing, Status};

use crate::boundary::{c_string, choice, create, destroy, guard, lend};

/// GPU memory that is allocated and freed in stream order, as by `cudaMallocAsync`. Unlike the default pool's, it can
/// be mapped by other processes once it is registered. It belongs to no context. Any threads may use it at once.
pub struct peal_pool_t {
    pool: Pool,
    why_fallback: Option<CString>,
}

/// How other processes can map a pool's memory.
#[repr(u32)]
pub enum peal_sharing_t {
    /// They cannot.
    None = 0,
    /// By file descriptor, on this host.
    Fd = 1,
    /// By fabric handle, on the hosts of an NVLink domain that share an IMEX channel.
    Fabric = 2,
}

/// A number that has yet to be checked. The header shows it as `peal_sharing_t`.
pub type SharingCode = u32;
/// A number that has yet to be checked. The header shows it as `peal_mode_t`.
pub type ModeCode = u32;

const SHARINGS: [Sharing; 3] = [Sharing::None, Sharing::Fd, Sharing::Fabric];
const MODES: [Mode; 3] = [Mode::No, Mode::Yes, Mode::Try];

/// Makes a pool on the GPU with this CUDA ordinal. Under `PEAL_MODE_TRY`, `sharing` falls back from fabric to fd to
/// none. End the pool with `peal_pool_destroy`.
#[unsafe(no_mangle)]
pub extern "C" fn peal_pool_create(
    gpu: u32,
    sharing: SharingCode,
    mode: ModeCode,
    pool: Option<&mut MaybeUninit<Option<Box<peal_pool_t>>>>,
) -> Status {
    create("pool", pool, || {
        let mut options = PoolOptions::default();
        (options.sharing, options.mode) = (choice("sharing", sharing, &SHARINGS)?, choice("mode", mode, &MODES)?);
        let pool = Pool::new(gpu, &options)?;
        Ok(peal_pool_t { why_fallback: pool.why_fallback().map(c_string), pool })
    })
}

/// Ends a pool. Allocations that are left stay valid until `cudaFreeAsync`, and the last takes the pool's memory along.
#[unsafe(no_mangle)]
pub extern "C" fn peal_pool_destroy(pool: Option<Box<peal_pool_t>>) -> Status {
    destroy(pool, |pool| pool.pool.destroy())
}

/// The `cudaMemPool_t`, for `cudaDeviceSetMemPool` and the like, until the pool is destroyed. It is null if `pool` is.
#[unsafe(no_mangle)]
pub extern "C" fn peal_pool_cuda_pool(pool: Option<&peal_pool_t>) -> *mut c_void {
    pool.map_or(ptr::null_mut(), |pool| pool.pool.cuda_pool().0 as *mut c_void)
}

/// The sharing that the pool has. It is `PEAL_SHARING_NONE` if `pool` is null.
#[unsafe(no_mangle)]
pub extern "C" fn peal_pool_sharing(pool: Option<&peal_pool_t>) -> SharingCode {
    pool.and_then(|pool| SHARINGS.iter().position(|&sharing| sharing == pool.pool.sharing())).unwrap_or(0) as u32
}

/// Why that is not the sharing that was asked for, in a string that lives as long as the pool. It is null if the pool
/// did not fall back, or `pool` is null.
#[unsafe(no_mangle)]
pub extern "C" fn peal_pool_why_fallback(pool: Option<&peal_pool_t>) -> *const c_char {
    lend(pool.and_then(|pool| pool.why_fallback.as_ref()))
}

/// Sets how many bytes the pool keeps at a synchronisation; unused ones beyond are freed. A new pool keeps all.
#[unsafe(no_mangle)]
pub extern "C" fn peal_pool_set_release_threshold(pool: Option<&peal_pool_t>, bytes: u64) -> Status {
    guard(|| required!(pool).pool.set_release_threshold(bytes))
}

/// Allocates memory, not cleared, for the later work of `stream`: a `cudaStream_t` of the pool's GPU, or null for the
/// default stream. 0 bytes give a null pointer. Free it with `peal_pool_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_pool_alloc(
    pool: Option<&peal_pool_t>,
    bytes: u64,
    stream: *mut c_void,
    pointer: Option<&mut MaybeUninit<*mut c_void>>,
) -> Status {
    guard(|| {
        let pointer = required!(pointer).write(ptr::null_mut());
        // SAFETY: the caller passes a live stream of that GPU.
        *pointer = unsafe { required!(pool).pool.alloc(bytes, stream.into()) }? as *mut c_void;
        Ok(())
    })
}

/// Frees an allocation after the work that is in `stream`. Deregister it first. A null pointer is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_pool_free(
    pool: Option<&peal_pool_t>,
    pointer: *mut c_void,
    stream: *mut c_void,
) -> Status {
    // SAFETY: the caller passes a live stream, and an allocation that nothing uses after that stream's work.
    guard(|| unsafe { required!(pool).pool.free(pointer as u64, stream.into()) })
}

/// Lets another GPU of this process read and write all the pool's memory.
#[unsafe(no_mangle)]
pub extern "C" fn peal_pool_grant(pool: Option<&peal_pool_t>, gpu: u32) -> Status {
    guard(|| required!(pool).pool.grant(gpu))
}

/// Takes that access away, once that GPU no longer uses the memory. The pool's own GPU cannot lose it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_pool_revoke(pool: Option<&peal_pool_t>, gpu: u32) -> Status {
    // SAFETY: the caller has waited for that GPU, as said above.
    guard(|| unsafe { required!(pool).pool.revoke(gpu) })
}
