//! What peal asks of GDRCopy.

use core::ffi::c_ulong;

use crate::Result;

/// One pin: `gdr_mh_t`, which is passed by value.
#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct GdrHandle(pub(super) c_ulong);

/// An open GDRCopy. All but the copies are serialised by the implementation.
pub(super) trait Api: Send + Sync {
    /// Pins whole pages.
    fn pin(&self, address: u64, len: usize, force_pcie: bool) -> Result<GdrHandle>;

    /// Maps a pin with the back end's own mapping type, the only one that every back end accepts.
    ///
    /// # Safety
    /// `pin` is live, and `len` is its length.
    unsafe fn map(&self, pin: GdrHandle, len: usize) -> Result<*mut u8>;

    /// The device address that the mapping starts at, and its length.
    ///
    /// # Safety
    /// `pin` is live.
    unsafe fn mapped_range(&self, pin: GdrHandle) -> Result<(u64, u64)>;

    /// # Safety
    /// `to` and the `from.len()` bytes after it are in the mapping of `pin`.
    unsafe fn write(&self, pin: GdrHandle, to: *mut u8, from: &[u8]) -> Result<()>;

    /// # Safety
    /// `from` and the `to.len()` bytes after it are in the mapping of `pin`.
    unsafe fn read(&self, pin: GdrHandle, from: *const u8, to: &mut [u8]) -> Result<()>;

    /// # Safety
    /// The arguments are those of a [`Api::map`], and the mapping is not used again.
    unsafe fn unmap(&self, pin: GdrHandle, mapping: *mut u8, len: usize) -> Result<()>;

    /// # Safety
    /// `pin` is live, and is not used again.
    unsafe fn unpin(&self, pin: GdrHandle) -> Result<()>;
}
