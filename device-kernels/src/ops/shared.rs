//! The put from shared memory, or from any other that no NIC or proxy can read.

use super::check_flags;
use super::view::{LocalView, RemoteView};
use crate::copy::{CopyShare, VECTOR};
use crate::descriptor::{channels_of, require};
use crate::sys::{self, Unit};
use crate::{PathSet, Status, Team};

#[repr(C, align(16))]
#[derive(Clone, Copy)]
struct Vector([u32; 4]);

/// Copies the caller's share in units of `U`, which `store` writes.
///
/// # Safety
/// Both ranges are valid for `bytes`, and the size of `U` divides both addresses and `bytes`.
#[inline(always)]
unsafe fn copy_units<U: Copy>(share: CopyShare, to: u64, from: *const u8, bytes: u32, store: impl Fn(u64, U)) {
    let unit = size_of::<U>() as u64;
    let mut at = u64::from(share.rank) * unit;
    while at < u64::from(bytes) {
        // SAFETY: the unit is aligned, and inside the source.
        store(to + at, unsafe { from.add(at as usize).cast::<U>().read() });
        at += u64::from(share.size) * unit;
    }
}

/// Copies from a generic address to global memory. The team is not synchronised on return.
///
/// # Safety
/// Both ranges are valid, and the team has synchronised since each thread called `fence_before_bulk_copy`.
#[inline(always)]
unsafe fn copy_generic(team: impl Team, to: u64, from: *const u8, bytes: u32) {
    let (share, alignment) = (CopyShare::of(team), to | from as u64 | u64::from(bytes));
    // SAFETY: the ranges are valid, and each unit divides their addresses and length.
    unsafe {
        if !alignment.is_multiple_of(4) {
            copy_units(share, to, from, bytes, |to, byte: u8| u8::store(to, byte.into()));
        } else if !alignment.is_multiple_of(VECTOR.into()) {
            copy_units(share, to, from, bytes, |to, word: u32| u32::store(to, word.into()));
        } else if !sys::can_bulk_copy(from as u64) {
            copy_units(share, to, from, bytes, |to, Vector(vector)| sys::store_vector(to, vector));
        } else if team.leads() & (bytes != 0) {
            sys::bulk_copy(to, from as u64, bytes);
        }
    }
}

impl RemoteView {
    /// Copies the bytes to where [`Self::put_pointer`] says. Gives the outcome, unless they have yet to be put from
    /// `src`.
    ///
    /// # Safety
    /// As for [`Self::put_shared`].
    #[inline(always)]
    pub(crate) unsafe fn try_put_shared(
        self,
        team: impl Team,
        dst_offset: u64,
        shared: *const u8,
        (src, src_offset): (LocalView, u64),
        bytes: u32,
        channel: u32,
        flags: u32,
    ) -> Option<Result<(), Status>> {
        let is_mapped = self.reaches(dst_offset, bytes.into(), channel);
        // SAFETY: the caller upholds this function's contract, and `put_pointer` checks the handle's kind.
        let to = unsafe {
            self.put_pointer(dst_offset, src, src_offset, bytes.into()).and_then(
                #[inline(always)]
                |to| {
                    if !is_mapped && team.paths() != PathSet::All {
                        self.handle.read().within(team.paths()).check_data_path()?;
                    }
                    let has_channel = channel < channels_of(self.handle.tag);
                    require(has_channel, Status::BadChannel).and(check_flags(flags))?;
                    require(!shared.is_null(), Status::InvalidArgument).map(|()| to as u64)
                },
            )
        };
        sys::fence_before_bulk_copy();
        if team.sync_any(to.is_err()) {
            return Some(team.agree(to.map(drop)));
        }
        // SAFETY: `put_pointer` has checked the range, and the team is synchronised.
        unsafe { copy_generic(team, to.unwrap_or(0), shared, bytes) };
        if team.sync_any(!is_mapped) {
            return None;
        }
        Some(team.by_leader(
            #[inline(always)]
            // SAFETY: the view reaches this channel.
            || unsafe { self.conclude(channel, flags) },
        ))
    }

    /// Puts `bytes` of shared memory, which may be reused on return. If the import is not mapped they pass through
    /// `src`, which may be reused after a [`flush`](crate::flush).
    ///
    /// In a kernel compiled for sm_90 or later, one thread starts a TMA bulk copy if the addresses and the length are
    /// multiples of 16. That waits for the thread's own bulk copies too.
    ///
    /// # Safety
    /// See [the crate's contract](crate#safety). `shared` is null, or has `bytes` that the whole team can read.
    #[inline(always)]
    pub unsafe fn put_shared(
        self,
        team: impl Team,
        dst_offset: u64,
        shared: *const u8,
        src: LocalView,
        src_offset: u64,
        bytes: u32,
        channel: u32,
        flags: u32,
    ) -> Result<(), Status> {
        // SAFETY: the caller upholds this function's contract.
        unsafe {
            match self.try_put_shared(team, dst_offset, shared, (src, src_offset), bytes, channel, flags) {
                Some(outcome) => outcome,
                None => crate::put(team, self.handle, dst_offset, src.handle, src_offset, bytes.into(), channel, flags),
            }
        }
    }
}
