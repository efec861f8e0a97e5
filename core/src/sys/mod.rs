//! The operating system, and the libraries that are loaded at run time: bindings and fakes, with no policy.

pub(crate) mod cuda;
pub(crate) mod fork;
pub(crate) mod gdrcopy;
pub(crate) mod ibverbs;
pub(crate) mod limits;
pub(crate) mod mlx5dv;
pub(crate) mod profiler;
pub(crate) mod rendezvous;
pub(crate) mod reserved;
pub(crate) mod shared_copy;
pub(crate) mod stopwatch;
pub(crate) mod sync;
pub(crate) mod thread;

/// The size of a host page.
pub fn page_size() -> u64 {
    // SAFETY: `sysconf` has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as u64 }
}
