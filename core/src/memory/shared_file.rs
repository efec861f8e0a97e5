//! Host memory that another process can map.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

/// Makes an anonymous file of zeros. It is sealed against shrinking, which would fault those who have it mapped.
pub(crate) fn create(len: u64) -> io::Result<OwnedFd> {
    // SAFETY: the name is a C string.
    let fd = checked(unsafe { libc::memfd_create(c"peal".as_ptr(), libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING) })?;
    // SAFETY: the descriptor is new, and ours.
    let file = unsafe { File::from_raw_fd(fd) };
    file.set_len(len)?;
    // SAFETY: this command takes an integer.
    checked(unsafe { libc::fcntl(fd, libc::F_ADD_SEALS, libc::F_SEAL_SHRINK | libc::F_SEAL_SEAL) })?;
    Ok(file.into())
}

/// Fails unless a peer's file has `len` bytes, and always will.
pub(crate) fn check_holds(fd: BorrowedFd<'_>, len: u64) -> io::Result<()> {
    // SAFETY: this command takes no argument.
    let seals = checked(unsafe { libc::fcntl(fd.as_raw_fd(), libc::F_GET_SEALS) }).unwrap_or(0);
    if seals & libc::F_SEAL_SHRINK == 0 || File::from(fd.try_clone_to_owned()?).metadata()?.len() < len {
        return Err(io::Error::other(format!("the owner's file is not sealed memory of {len} bytes")));
    }
    Ok(())
}

fn checked(result: i32) -> io::Result<i32> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// A shared, writable mapping of a file.
#[derive(Debug)]
pub(crate) struct FileMapping {
    addr: u64,
    len: u64,
}

impl FileMapping {
    pub(crate) fn new(fd: BorrowedFd<'_>, len: u64) -> io::Result<Self> {
        let (access, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED | libc::MAP_NORESERVE);
        // SAFETY: the kernel picks an address that nothing uses.
        let addr = unsafe { libc::mmap(std::ptr::null_mut(), len as usize, access, flags, fd.as_raw_fd(), 0) };
        if addr == libc::MAP_FAILED { Err(io::Error::last_os_error()) } else { Ok(Self { addr: addr as u64, len }) }
    }

    pub(crate) fn addr(&self) -> u64 {
        self.addr
    }

    pub(crate) fn release(self) -> io::Result<()> {
        std::mem::ManuallyDrop::new(self).unmap()
    }

    fn unmap(&mut self) -> io::Result<()> {
        // SAFETY: the mapping is ours, and this is its last use.
        checked(unsafe { libc::munmap(self.addr as *mut _, self.len as usize) }).map(drop)
    }
}

impl Drop for FileMapping {
    fn drop(&mut self) {
        if let Err(error) = self.unmap() {
            log::warn!("unmapping shared host memory: {error}");
        }
    }
}
