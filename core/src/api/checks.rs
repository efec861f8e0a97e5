//! Host-side checks of an operation's arguments. They give the messages that a kernel's bare status cannot.

use std::sync::Arc;

use super::{Import, Region};
use crate::runtime::exports::Memory;
use crate::runtime::session::Session;
use crate::transport::Caps;
use crate::{Error, Path, RemoteHandle, Result, Status};

impl Import {
    /// Checks a range that is to be read, or with `is_written` changed.
    pub(super) fn check_range(&self, offset: u64, bytes: u64, is_written: bool) -> Result<()> {
        self.session.runtime.owner.check()?;
        // SAFETY: the handle is the host's own, of an import that keeps its context alive.
        unsafe { check_live(self.handles.host) }?;
        if offset.checked_add(bytes).is_none_or(|end| end > self.len()) {
            let why = format_args!("{bytes} bytes at offset {offset} leave the peer's region of {} bytes", self.len());
            return Err(Error::new(Status::OutOfRange, why));
        } else if is_written && self.is_read_only {
            return Err(Error::new(Status::InvalidArgument, "the peer's region is read-only"));
        }
        Ok(())
    }

    /// Checks the word of a signal or an atomic.
    pub(super) fn check_word(&self, offset: u64) -> Result<()> {
        self.check_range(offset, 8, true)?;
        check_aligned(self.skew + offset, offset)
    }

    /// Checks the signal that goes with data for this import.
    pub(super) fn check_signal(&self, signal: &Self, offset: u64) -> Result<()> {
        if !signal.session.has_same_peer(&self.session) {
            return Err(Error::new(Status::InvalidArgument, "the signal and the data belong to different peers"));
        }
        signal.check_word(offset).map_err(|error| error.during("the signal"))
    }

    /// Checks a put to this import, or a get from it. Returns the local range's address for host threads.
    pub(super) fn check_copy(
        &self,
        offset: u64,
        local: &Region,
        local_offset: u64,
        bytes: u64,
        is_get: bool,
    ) -> Result<u64> {
        self.local_handle(local)?;
        let (this_end, local_end) =
            if is_get { ("the source", "the destination") } else { ("the destination", "the source") };
        self.check_range(offset, bytes, !is_get).map_err(|error| error.during(this_end))?;
        let locate = if is_get { Region::locate_writable } else { Region::locate };
        let here = locate(local, local_offset, bytes as usize).map_err(|error| error.during(local_end))?;
        if bytes != 0 && self.path() != Path::Mapped && self.session.has(Caps::ZERO_COPY) {
            let remedy = "register it before connecting, and the peer goes by messages";
            local
                .check_nic_reaches()
                .map_err(|why| Error::new(Status::Unsupported, format_args!("{why}; {remedy}")))?;
        }
        match self.distance(offset, here) {
            Some(distance) if distance != 0 && (distance as i64).unsigned_abs() < bytes => Err(overlap()),
            _ => Ok(here),
        }
    }

    /// The distance from the local address `here` to this import's byte at `offset`, if the import has an address in
    /// this process.
    pub(super) fn distance(&self, offset: u64, here: u64) -> Option<u64> {
        let alias = self.alias.for_threads(false);
        (alias != 0).then(|| alias.wrapping_add(offset).wrapping_sub(here))
    }

    /// The region's host handle, if the region belongs to this import's context. The handle's own check is too weak for
    /// safe code: it tells contexts apart by only 16 bits, and its generation wraps.
    #[inline(always)]
    pub(super) fn local_handle(&self, region: &Region) -> Result<peal_device::LocalHandle> {
        if !Arc::ptr_eq(region.context.runtime(), &self.session.runtime) {
            return Err(Error::new(
                Status::InvalidArgument,
                "the local region and the import belong to different contexts",
            ));
        }
        region.memory().map(Memory::note_use).map(|()| region.handles.host)
    }

    /// Makes the checks of [`Import::local_handle`], unless the region has passed them. A fork is the caller's to check.
    #[inline(always)]
    pub(super) fn check_ready(&self, region: &Region) -> Result<()> {
        if region.is_ready_for(&self.context) { Ok(()) } else { self.local_handle(region).map(|_| region.note_ready()) }
    }
}

impl Session {
    pub(super) fn check_channel(&self, channel: u32) -> Result<()> {
        if channel >= self.runtime.config.channels {
            return Err(self.explain(Status::BadChannel, channel, self.path));
        }
        Ok(())
    }
}

/// # Safety
/// The handle is for host threads, and its context is alive.
#[inline]
pub(super) unsafe fn check_live(import: RemoteHandle) -> Result<()> {
    // SAFETY: the caller upholds this function's contract.
    if unsafe { peal_device::peer_pointer(import, 0, 0) } == Err(Status::StaleHandle) {
        let why = "the import is stale: its owner has revoked the key, or its connection was destroyed";
        return Err(Error::new(Status::StaleHandle, why));
    }
    Ok(())
}

pub(super) fn check_value_length(bytes: u32) -> Result<()> {
    if (1..=8).contains(&bytes) {
        return Ok(());
    }
    Err(Error::new(Status::InvalidArgument, format_args!("a value has 1 to 8 bytes, not {bytes}")))
}

pub(super) fn check_aligned(address: u64, offset: u64) -> Result<()> {
    if address.is_multiple_of(8) {
        return Ok(());
    }
    Err(Error::new(Status::Misaligned, format_args!("the word at offset {offset} is not on an 8-byte boundary")))
}

pub(super) fn overlap() -> Error {
    Error::new(Status::InvalidArgument, "the source and the destination are the same memory, and overlap")
}
