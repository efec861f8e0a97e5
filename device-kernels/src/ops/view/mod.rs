//! Views: handles that have been checked once, and are then a pointer and a length in registers.
//!
//! Each operation first tries a short way that serves only valid calls on the mapped path. If that does not finish the
//! call, the handle's own operation starts over, and gives any status.

mod signal;
mod wait;

use super::transfer::{copy, is_one_word};
use super::{ALIGNED, DEFER, IN_PLACE, check_copy_flags, rings_db};
use crate::copy::{CopyShare, ROUND_BYTES, copy_by_warps};
use crate::descriptor::{DescriptorFlags, channels_of, have_same_context};
use crate::queue::{Glance, Queue};
use crate::sys::{self, Unit};
use crate::{LocalHandle, RemoteHandle, Status, Team};

/// The low bits of [`RemoteView::queues`].
const MAPS_SIGNALS: u64 = 1;
const SAME_GPU: u64 = 2;

/// How many lines of its source a block's put has brought into the L2 cache while it checks its arguments.
const PREFETCHED_LINES: u32 = 256;

/// An import that has been checked once. Opaque. Like a peer pointer it is valid until the import is released, and may
/// be kept from one kernel to the next. It works on every path, and saves time on `mapped`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RemoteView {
    pub(crate) pointer: u64,
    pub(crate) limit: u64,
    pub(crate) queues: u64,
    pub(crate) handle: RemoteHandle,
}

/// One of this rank's regions that has been checked once. Opaque. It is valid until the region is deregistered, and may
/// be kept from one kernel to the next.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LocalView {
    pub(crate) pointer: u64,
    pub(crate) limit: u64,
    pub(crate) handle: LocalHandle,
}

/// A view's `limit` is one more than its length, so that a limit of 0 holds no range, not even an empty one.
#[inline(always)]
fn holds(limit: u64, offset: u64, bytes: u64) -> bool {
    // With a constant length, all but one comparison is the same for each use of the view.
    offset < limit.saturating_sub(bytes)
}

/// The same, for a check that other work waits for: it has more instructions, but fewer that depend on each other.
#[inline(always)]
fn holds_once(limit: u64, offset: u64, bytes: u64) -> bool {
    // A limit is below 2^63, so the sum wraps only if one of its terms fails the first two tests. Without the barrier
    // LLVM compares the greater of the two offsets.
    (offset < limit) & (bytes as i64 >= 0) & (offset.wrapping_add(bytes) < sys::not_before_wide(limit))
}

/// Whether this thread loads the queue's state before a copy. A warp's lanes share one access. If only some loaded,
/// ptxas would merge their registers with the others', and so wait for the loads before the copy.
#[inline(always)]
fn looks<T: Team>(team: T) -> bool {
    !T::IS_BLOCK || team.leads()
}

impl RemoteHandle {
    /// Checks the import once. If it is not valid, each use of the view says why.
    ///
    /// # Safety
    /// See [the crate's contract](crate#safety).
    #[inline(always)]
    pub unsafe fn view(self) -> RemoteView {
        let mut view = RemoteView { handle: self, ..RemoteView::default() };
        if self.check_kind().is_ok() {
            // SAFETY: the caller upholds this function's contract.
            let import = unsafe { self.read() };
            if import.check_write(0, 0).is_ok() & import.span(0).is_mapped() {
                // SAFETY: the import was found live, and every peer has a channel 0.
                view.queues = core::ptr::from_ref(unsafe { import.queue(0) }) as u64
                    | if import.maps_signals() { MAPS_SIGNALS } else { 0 }
                    | if import.has(DescriptorFlags::SAME_GPU) { SAME_GPU } else { 0 };
                (view.pointer, view.limit) = (import.span(0).mapped, import.length() + 1);
            }
        }
        view
    }
}

impl LocalHandle {
    /// Checks the region once. If it is not valid, each use of the view says why.
    ///
    /// # Safety
    /// See [the crate's contract](crate#safety).
    #[inline(always)]
    pub unsafe fn view(self) -> LocalView {
        let mut view = LocalView { handle: self, ..LocalView::default() };
        if self.check_kind().is_ok() {
            // SAFETY: the caller upholds this function's contract.
            let region = unsafe { self.read() };
            if region.check_live().is_ok() {
                (view.pointer, view.limit) = (region.span(0).address, region.length() + 1);
            }
        }
        view
    }
}

impl RemoteView {
    /// Whether the range is mapped and writable, and the channel exists.
    #[inline(always)]
    pub(super) fn reaches(self, offset: u64, bytes: u64, channel: u32) -> bool {
        holds(self.limit, offset, bytes) & (channel < channels_of(self.handle.tag))
    }

    /// # Safety
    /// The view [reaches](Self::reaches) something on this channel.
    #[inline(always)]
    unsafe fn queue<'a>(self, channel: u32) -> &'a Queue {
        // SAFETY: a peer has a queue for each channel, side by side, for as long as its context lives.
        unsafe { &*((self.queues & !(MAPS_SIGNALS | SAME_GPU)) as *const Queue).add(channel as usize) }
    }

    /// Ends a put whose bytes are written: reports a failed channel, and rings for deferred WQEs unless `flags` defers.
    ///
    /// # Safety
    /// As for [`Self::queue`].
    #[inline(always)]
    pub(super) unsafe fn conclude(self, channel: u32, flags: u32) -> Result<(), Status> {
        // SAFETY: the caller upholds this function's contract.
        let queue = unsafe { self.queue(channel) };
        if queue.glance().is_clear_for_put(rings_db(flags)) {
            return Ok(());
        }
        queue.check()?;
        queue.publish()
    }

    /// Whether a put is valid, and mapped.
    #[inline(always)]
    fn can_copy(self, offset: u64, src: LocalView, src_offset: u64, bytes: u64, channel: u32) -> bool {
        let distance = self.pointer.wrapping_add(offset).wrapping_sub(src.pointer.wrapping_add(src_offset));
        self.reaches(offset, bytes, channel)
            & holds(src.limit, src_offset, bytes)
            & have_same_context(self.handle.tag, src.handle.tag)
            & (distance >= bytes)
            & (distance.wrapping_neg() >= bytes)
    }

    /// Does all of a put, or else nothing that a second try would not do again.
    ///
    /// # Safety
    /// See [the crate's contract](crate#safety).
    #[inline(always)]
    pub(crate) unsafe fn try_put<T: Team>(
        self,
        team: T,
        dst_offset: u64,
        src: LocalView,
        src_offset: u64,
        bytes: u64,
        channel: u32,
        flags: u32,
    ) -> bool {
        let (to, from) = (self.pointer.wrapping_add(dst_offset), src.pointer.wrapping_add(src_offset));
        let is_valid = |dst_offset| {
            self.can_copy(dst_offset, src, src_offset, bytes, channel)
                & check_copy_flags(flags, true, to | from | bytes).is_ok()
        };
        // A block's warps all wait at the same barriers, so no other work hides their instructions. Only the first
        // checks the arguments, while the next few have the source fetched. The rest check that their own copies of the
        // views are not of a stale handle.
        if T::IS_BLOCK & (flags & !DEFER == ALIGNED) & team.size().is_multiple_of(32) & (bytes <= ROUND_BYTES) {
            let mut is_valid_here = sys::not_before(((self.limit != 0) & (src.limit != 0)).into());
            if team.rank() < 32 + PREFETCHED_LINES {
                let start = sys::not_before(team.rank()).wrapping_sub(32).wrapping_mul(128);
                if team.rank() < 32 {
                    is_valid_here = is_valid(sys::not_before_wide(dst_offset)).into();
                } else if (start < bytes as u32) & holds_once(src.limit, sys::not_before_wide(src_offset), bytes) {
                    sys::prefetch(from + u64::from(start));
                }
            }
            if !team.sync_all(sys::not_before(is_valid_here) != 0) {
                return false;
            }
            // SAFETY: both ranges and the channel are checked, and the team is synchronised.
            unsafe {
                // The last thread is the least likely to have bytes.
                let glance = if team.rank() + 1 == team.size() { self.queue(channel).glance() } else { Glance::IDLE };
                copy_by_warps(CopyShare::of(team), to, from, bytes as u32);
                return team.sync_all(glance.not_before().is_clear_for_put(rings_db(flags)));
            }
        }
        // Threads that each made the view can disagree, if the import went stale in between. A warp's vote costs little,
        // so it has two, and its glance overlaps the other checks.
        if !team.sync_all(if T::IS_BLOCK { is_valid(dst_offset) } else { self.reaches(0, 0, channel) }) {
            return false;
        }
        // SAFETY: the view reaches the channel.
        let found = if looks(team) { unsafe { self.queue(channel) }.glance() } else { Glance::IDLE };
        if !T::IS_BLOCK && team.any(!is_valid(dst_offset)) {
            return false;
        }
        // SAFETY: both ranges are checked, and the team is synchronised.
        let copied = unsafe { copy_word_or_more(team, to, from, bytes, flags) };
        !team.sync_any(!(found.not_before().is_clear_for_put(rings_db(flags)) & copied))
    }

    /// [`put`](crate::put), through views. A put on a failed channel may write its bytes before it reports that.
    ///
    /// # Safety
    /// See [the crate's contract](crate#safety).
    #[inline(always)]
    pub unsafe fn put(
        self,
        team: impl Team,
        dst_offset: u64,
        src: LocalView,
        src_offset: u64,
        bytes: u64,
        channel: u32,
        flags: u32,
    ) -> Result<(), Status> {
        // SAFETY: the caller upholds this function's contract.
        unsafe {
            if self.try_put(team, dst_offset, src, src_offset, bytes, channel, flags) {
                return Ok(());
            }
            crate::put(team, self.handle, dst_offset, src.handle, src_offset, bytes, channel, flags)
        }
    }

    /// Where to write the bytes of a put: in the peer's memory if that is mapped, and otherwise in `src`. Write them
    /// there, and then make that put, or a put with signal, with the flag [`IN_PLACE`].
    ///
    /// # Safety
    /// See [the crate's contract](crate#safety).
    #[inline(always)]
    pub unsafe fn put_pointer(
        self,
        dst_offset: u64,
        src: LocalView,
        src_offset: u64,
        bytes: u64,
    ) -> Result<*mut u8, Status> {
        if self.can_copy(dst_offset, src, src_offset, bytes, 0) {
            return Ok((self.pointer + dst_offset) as *mut u8);
        }
        self.handle.check_kind().and(src.handle.check_kind())?;
        // SAFETY: the caller upholds this function's contract.
        let (dst, src) = unsafe { (self.handle.read(), src.handle.read()) };
        let there = dst.span(dst_offset);
        dst.check_same_context(&src)
            .and(dst.check_write(dst_offset, bytes))
            .and(src.check_access(src_offset, bytes, !there.is_mapped()))
            .and(dst.check_apart(dst_offset, &src, src_offset, bytes))?;
        Ok(if there.is_mapped() { there.mapped } else { src.span(src_offset).address } as *mut u8)
    }
}

/// Returns whether it worked.
///
/// # Safety
/// As for [`copy`].
#[inline(always)]
unsafe fn copy_word_or_more(team: impl Team, to: u64, from: u64, bytes: u64, flags: u32) -> bool {
    // SAFETY: the caller upholds this function's contract.
    unsafe {
        if is_one_word(team, to, from, bytes) & (flags & IN_PLACE == 0) {
            u64::store(to, u64::load(from));
            return true;
        }
        copy(team, to, from, bytes, flags).is_ok()
    }
}

impl LocalView {
    /// Whether the range lies in the region.
    #[inline(always)]
    pub(super) fn holds(self, offset: u64, bytes: u64) -> bool {
        holds(self.limit, offset, bytes)
    }
}
