//! The host memory and the descriptors behind the fake.

use std::ffi::CString;
use std::fs::{self, File};
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd};
use std::path::Path;

use crate::sys::cuda::Code;

const TOKEN: &str = "peal-fake-";

/// An empty anonymous file whose name holds `token`, so that copies of its descriptor can be recognised.
pub fn file(token: u64) -> Result<File, Code> {
    let name = CString::new(format!("{TOKEN}{token}")).expect("a number has no zero byte");
    // SAFETY: the name is a C string, and a descriptor that comes back is ours.
    unsafe {
        let fd = libc::memfd_create(name.as_ptr(), libc::MFD_CLOEXEC);
        if fd < 0 { Err(Code::OPERATING_SYSTEM) } else { Ok(File::from_raw_fd(fd)) }
    }
}

pub fn token_of(fd: BorrowedFd<'_>) -> Option<u64> {
    token_at(format!("/proc/self/fd/{}", fd.as_raw_fd()))
}

pub fn open_tokens() -> impl Iterator<Item = u64> {
    fs::read_dir("/proc/self/fd").expect("/proc is mounted").filter_map(|entry| token_at(entry.ok()?.path()))
}

fn token_at(link: impl AsRef<Path>) -> Option<u64> {
    fs::read_link(link).ok()?.to_str()?.split_once(TOKEN)?.1.split(' ').next()?.parse().ok()
}

/// Whether the process may not write some byte of `range`.
pub fn is_any_read_only(range: Range<u64>) -> bool {
    let maps = fs::read("/proc/self/maps").expect("/proc is mounted");
    String::from_utf8_lossy(&maps).lines().any(|line| {
        let fields = Vec::from_iter(line.split([' ', '-']).take(2).map(|hex| u64::from_str_radix(hex, 16).unwrap()));
        fields[0] < range.end && range.start < fields[1] && line.contains(" r-")
    })
}

/// Address space that faults on access, but for what is mapped into it.
#[derive(Debug)]
pub struct PageSpan {
    pub addr: u64,
    pub len: u64,
    padded: (u64, u64),
}

impl PageSpan {
    const EMPTY: i32 = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;

    pub fn new(len: u64, align: u64) -> Result<Self, Code> {
        let padded = len.checked_add(2 * align).ok_or(Code::OUT_OF_MEMORY)?;
        // SAFETY: the kernel picks an address that nothing uses.
        let start = unsafe { libc::mmap(std::ptr::null_mut(), padded as usize, libc::PROT_NONE, Self::EMPTY, -1, 0) };
        if start == libc::MAP_FAILED {
            return Err(Code::OUT_OF_MEMORY);
        }
        Ok(Self { addr: (start as u64).next_multiple_of(align), len, padded: (start as u64, padded) })
    }

    pub fn holds(&self, addr: u64, len: u64) -> bool {
        self.addr <= addr && addr + len <= self.addr + self.len
    }

    /// Shows `file` at `addr`, or nothing.
    pub fn show(&self, addr: u64, len: u64, file: Option<&File>) {
        assert!(self.holds(addr, len));
        let (access, flags, fd) = match file {
            Some(file) => (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED, file.as_raw_fd()),
            None => (libc::PROT_NONE, Self::EMPTY, -1),
        };
        // SAFETY: only pages of this span are replaced.
        let shown = unsafe { libc::mmap(addr as *mut _, len as usize, access, flags | libc::MAP_FIXED, fd, 0) };
        assert_eq!(shown as u64, addr, "{}", std::io::Error::last_os_error());
    }
}

impl Drop for PageSpan {
    fn drop(&mut self) {
        // SAFETY: the pages are this span's.
        unsafe { libc::munmap(self.padded.0 as *mut _, self.padded.1 as usize) };
    }
}
