//! Host memory that another process can map.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};
use rustix::process::{Resource, getrlimit};

use crate::sys::page_size;
use crate::sys::sync::{Mutex, MutexGuard};

/// Makes an empty anonymous file. It is sealed against shrinking, which would fault those who have it mapped.
pub(super) fn create() -> io::Result<File> {
    let fd = fs::memfd_create(c"peal", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    fs::fcntl_add_seals(&fd, SealFlags::SHRINK | SealFlags::SEAL)?;
    Ok(fd.into())
}

/// Fails unless a peer's file has `len` bytes at `offset`, and always will.
pub(super) fn check_holds(fd: BorrowedFd<'_>, offset: u64, len: u64) -> io::Result<()> {
    let is_sealed = fs::fcntl_get_seals(fd).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
    if !is_sealed || (fs::fstat(fd)?.st_size as u64).saturating_sub(offset) < len {
        return Err(io::Error::other(format!("the owner's file is not sealed memory of {len} bytes")));
    }
    Ok(())
}

/// The most bytes that a file may have. Growing one past `ulimit -f` would kill the process with a signal.
fn max_file_len() -> u64 {
    getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX).min(i64::MAX as u64)
}

fn punch_hole(fd: &OwnedFd, offset: u64, len: u64) -> io::Result<()> {
    Ok(fs::fallocate(fd, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, offset, len)?)
}

/// The file that one context's allocations share, so that they take one descriptor in all.
///
/// No offset is used twice, so a peer's stale mapping never shows a later allocation.
#[derive(Debug, Default)]
pub struct SharedFile {
    /// The file while it has allocations, and where the next one goes.
    current: Mutex<(Weak<OwnedFd>, u64)>,
    is_closed: Arc<AtomicBool>,
}

impl SharedFile {
    pub(super) fn allocate(&self, len: u64) -> io::Result<Slice> {
        let (len, limit) = (len.next_multiple_of(page_size()), max_file_len());
        if len > limit {
            return Err(io::Error::from_raw_os_error(libc::EFBIG));
        }
        let mut current = self.current();
        let (fd, offset) = match current.0.upgrade().filter(|_| current.1 <= limit - len) {
            Some(fd) => (fd, current.1),
            None => (Arc::new(create()?.into()), 0),
        };
        let mapping = FileMapping::new(fd.as_fd(), offset, len)?;
        fs::ftruncate(&fd, offset + len)?;
        // Where a part of a file cannot be freed, as under gVisor, each allocation keeps a file to itself.
        let is_shared = offset > 0 || punch_hole(&fd, 0, len).is_ok();
        if is_shared {
            *current = (Arc::downgrade(&fd), offset + len);
        }
        let is_kept = if is_shared { self.is_closed.clone() } else { Arc::new(AtomicBool::new(true)) };
        Ok(Slice { mapping, fd, offset, is_kept, owner: std::process::id() })
    }

    /// Makes later frees keep their pages for as long as a peer has the file mapped. Call it when the context ends,
    /// even if peers still hold imports, so that no peer reads zeros before it learns of that end.
    pub fn close(&self) {
        self.is_closed.store(true, Ordering::Relaxed);
    }

    fn current(&self) -> MutexGuard<'_, (Weak<OwnedFd>, u64)> {
        self.current.lock()
    }
}

/// One allocation in a [`SharedFile`]. Dropping it gives its pages back to the system.
#[derive(Debug)]
pub(super) struct Slice {
    pub(super) mapping: FileMapping,
    pub(super) fd: Arc<OwnedFd>,
    pub(super) offset: u64,
    /// Whether its pages stay until the whole file goes.
    is_kept: Arc<AtomicBool>,
    /// A forked child shares the file, and must not free its parent's pages.
    owner: u32,
}

impl Drop for Slice {
    fn drop(&mut self) {
        if !self.is_kept.load(Ordering::Relaxed)
            && self.owner == std::process::id()
            && let Err(error) = punch_hole(&self.fd, self.offset, self.mapping.len)
        {
            log::warn!("freeing shared host memory: {error}");
        }
    }
}

/// A shared, writable mapping of a part of a file. It needs no descriptor.
#[derive(Debug)]
pub(super) struct FileMapping {
    addr: u64,
    len: u64,
}

impl FileMapping {
    pub(super) fn new(fd: BorrowedFd<'_>, offset: u64, len: u64) -> io::Result<Self> {
        let (access, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED | libc::MAP_NORESERVE);
        // SAFETY: the kernel picks an address that nothing uses.
        let addr =
            unsafe { libc::mmap(std::ptr::null_mut(), len as usize, access, flags, fd.as_raw_fd(), offset as i64) };
        if addr == libc::MAP_FAILED { Err(io::Error::last_os_error()) } else { Ok(Self { addr: addr as u64, len }) }
    }

    /// Zeros in a file of their own, which no other process is given.
    pub(super) fn unnamed(len: u64) -> io::Result<Self> {
        if len > max_file_len() {
            return Err(io::Error::from_raw_os_error(libc::EFBIG));
        }
        let file = create()?;
        file.set_len(len)?;
        Self::new(file.as_fd(), 0, len)
    }

    pub(super) fn addr(&self) -> u64 {
        self.addr
    }

    pub(super) fn release(self) -> io::Result<()> {
        std::mem::ManuallyDrop::new(self).unmap()
    }

    fn unmap(&mut self) -> io::Result<()> {
        // SAFETY: the mapping is ours, and this is its last use.
        let failed = unsafe { libc::munmap(self.addr as *mut _, self.len as usize) } != 0;
        if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
    }
}

impl Drop for FileMapping {
    fn drop(&mut self) {
        if let Err(error) = self.unmap() {
            log::warn!("unmapping shared host memory: {error}");
        }
    }
}
