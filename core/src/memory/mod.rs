//! Allocating, registering and sharing memory.

mod block;
mod shared_file;

pub use block::{Backing, Block};

/// The size of a host page.
pub fn page_size() -> u64 {
    // SAFETY: `sysconf` has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as u64 }
}
