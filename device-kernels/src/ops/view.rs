//! Views: handles that have been checked once, and are then a pointer and a length in registers.
//!
//! Each operation first tries a short way that serves only valid calls on the mapped path. If that does not finish the
//! call, the handle's own operation starts over, and gives any status.

use super::atomic::SignalOp;
use super::transfer::{copy, is_one_word};
use super::{ALIGNED, DEFER, IN_PLACE, check_copy_flags, check_flags, rings_db};
use crate::copy::{CopyShare, ROUND_BYTES, copy_by_warps, write_value};
use crate::descriptor::{DescriptorFlags, channels_of, have_same_context};
use crate::queue::{Glance, Queue};
use crate::sys::{self, Unit};
use crate::{Compare, LocalHandle, PathSet, RemoteHandle, Signal, Status, Team};

/// The low bits of [`RemoteView::queues`].
const MAPS_SIGNALS: u64 = 1;
const SAME_GPU: u64 = 2;

/// How often a wait polls before it goes on as the handle's, which has a deadline and applies the inbox. A poll takes
/// about 2^8 ns.
#[inline(always)]
fn eager_polls(paths: PathSet, timeout_ns: u64) -> u32 {
    let most = if paths == PathSet::All { 16 } else { 128 };
    if cfg!(loom) | (timeout_ns >> 8 < most) { 1 } else { most as u32 }
}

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

    /// Whether this view has a mapped signal at `offset`, for `data` of the same peer.
    #[inline(always)]
    fn can_signal(self, offset: u64, data: Self) -> bool {
        holds(self.limit, offset, 8)
            & (self.queues & !SAME_GPU == data.queues & !SAME_GPU | MAPS_SIGNALS)
            & self.pointer.wrapping_add(offset).is_multiple_of(8)
    }

    /// Updates a mapped signal, unless the glance has shown WQEs that it must follow. Returns whether it did.
    ///
    /// # Safety
    /// [`Self::can_signal`] holds, and `queue` is the channel's.
    #[inline(always)]
    unsafe fn update(self, offset: u64, op: SignalOp, value: u64, queue: &Queue, (glance, is_far): Look) -> bool {
        let address = sys::unshared(self.pointer + offset);
        // Pairs with the acquire of whoever waits on the word: every mapped put before this is in place. Its scope does
        // not depend on the look, so the look's loads overlap it.
        sys::fence(self.queues & SAME_GPU == 0);
        let (glance, is_far) = (glance.not_before(), sys::not_before(is_far) != 0);
        let is_add = op == SignalOp::Add;
        let needs_system_scope = is_far & (self.queues & SAME_GPU != 0);
        // SAFETY: the word is a checked, aligned one of a mapping. Likewise below.
        unsafe { sys::update_if(glance.has_finished() & !needs_system_scope, is_add, address, value) };
        if glance.has_finished() {
            if needs_system_scope {
                // Pairs with the same acquire, for earlier puts to this peer's memory outside the GPU.
                sys::fence(true);
                // SAFETY: as above.
                unsafe { sys::update_if(true, is_add, address, value) };
            }
            queue.note_mapped_signal();
        }
        glance.has_finished()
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
        // checks the arguments. The others check that their own copies of the views are not of a stale handle.
        if T::IS_BLOCK & (flags & !DEFER == ALIGNED) & team.size().is_multiple_of(32) & (bytes <= ROUND_BYTES) {
            let is_valid = match team.rank() {
                0..32 => is_valid(sys::not_before_wide(dst_offset)),
                _ => (self.limit != 0) & (src.limit != 0),
            };
            if !team.sync_all(sys::not_before(is_valid.into()) != 0) {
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
        // Threads that each made the view can disagree, if the import went stale in between.
        if !team.sync_all(is_valid(dst_offset)) {
            return false;
        }
        // SAFETY: both ranges and the channel are checked, and the team is synchronised.
        unsafe {
            let glance = if team.leads() { self.queue(channel).glance() } else { Glance::IDLE };
            let copied = copy_word_or_more(team, to, from, bytes, flags);
            !team.sync_any(!(glance.is_clear_for_put(rings_db(flags)) & copied))
        }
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

    /// Like [`Self::try_put`]. It updates the signal only if it finishes the call.
    ///
    /// # Safety
    /// See [the crate's contract](crate#safety).
    #[inline(always)]
    pub(crate) unsafe fn try_put_signal(
        self,
        team: impl Team,
        dst_offset: u64,
        src: LocalView,
        src_offset: u64,
        bytes: u64,
        (signal, signal_offset): (Self, u64),
        (op, value): (SignalOp, u64),
        channel: u32,
        flags: u32,
    ) -> bool {
        let (to, from) = (self.pointer.wrapping_add(dst_offset), src.pointer.wrapping_add(src_offset));
        // Fast path: a single thread's word is all latency, so only the checks that make the loads safe come before
        // them. Two aligned words cannot partly overlap.
        if is_one_word(team, 0, 0, bytes) & check_flags(flags).is_ok() {
            if !(src.holds(src_offset, 8) & from.is_multiple_of(8) & self.reaches(0, 0, channel)) {
                return false;
            }
            // SAFETY: the source and the channel are checked, and the rest is before it is used.
            unsafe {
                let (word, queue) = (u64::load(from), self.queue(channel));
                let look = look_at(queue);
                if !(holds(self.limit, dst_offset, 8)
                    & to.is_multiple_of(8)
                    & have_same_context(self.handle.tag, src.handle.tag)
                    & signal.can_signal(signal_offset, self))
                {
                    return false;
                }
                u64::store(to, word);
                return signal.update(signal_offset, op, value, queue, look);
            }
        }
        let is_valid = self.can_copy(dst_offset, src, src_offset, bytes, channel)
            & check_copy_flags(flags, true, to | from | bytes).is_ok()
            & signal.can_signal(signal_offset, self);
        if !team.sync_all(is_valid) {
            return false;
        }
        // SAFETY: the ranges, the signal and the channel are checked, and the team is synchronised.
        unsafe {
            let queue = self.queue(channel);
            let look = if team.leads() { look_at(queue) } else { (Glance::IDLE, 0) };
            let copied = copy(team, to, from, bytes, flags).is_ok();
            // The leader's fence now covers every thread's stores.
            team.sync();
            !team.sync_any(team.leads() && !(copied && signal.update(signal_offset, op, value, queue, look)))
        }
    }

    /// [`put_signal`](crate::put_signal), through views.
    ///
    /// # Safety
    /// See [the crate's contract](crate#safety).
    #[inline(always)]
    pub unsafe fn put_signal(
        self,
        team: impl Team,
        dst_offset: u64,
        src: LocalView,
        src_offset: u64,
        bytes: u64,
        signal: Self,
        signal_offset: u64,
        op: SignalOp,
        value: u64,
        channel: u32,
        flags: u32,
    ) -> Result<(), Status> {
        let (dst, word, at) = (self.handle, signal.handle, signal_offset);
        // SAFETY: the caller upholds this function's contract.
        unsafe {
            if self.try_put_signal(team, dst_offset, src, src_offset, bytes, (signal, at), (op, value), channel, flags)
            {
                return Ok(());
            }
            crate::put_signal(team, dst, dst_offset, src.handle, src_offset, bytes, word, at, op, value, channel, flags)
        }
    }

    /// Like [`Self::try_put_signal`].
    ///
    /// # Safety
    /// See [the crate's contract](crate#safety).
    #[inline(always)]
    pub(crate) unsafe fn try_put_value_signal(
        self,
        team: impl Team,
        dst_offset: u64,
        (value, bytes): (u64, u32),
        (signal, signal_offset): (Self, u64),
        (op, signal_value): (SignalOp, u64),
        channel: u32,
        flags: u32,
    ) -> bool {
        let is_valid = self.reaches(dst_offset, bytes.into(), channel)
            & (1..=8).contains(&bytes)
            & check_flags(flags).is_ok()
            & signal.can_signal(signal_offset, self);
        team.enter();
        let mut is_done = false;
        if team.leads() & is_valid {
            // SAFETY: the range, the signal and the channel are checked.
            unsafe {
                let queue = self.queue(channel);
                let look = look_at(queue);
                write_value(self.pointer + dst_offset, value, bytes);
                is_done = signal.update(signal_offset, op, signal_value, queue, look);
            }
        }
        team.sync_any(is_done)
    }

    /// [`put_value_signal`](crate::put_value_signal), through views.
    ///
    /// # Safety
    /// See [the crate's contract](crate#safety).
    #[inline(always)]
    pub unsafe fn put_value_signal(
        self,
        team: impl Team,
        dst_offset: u64,
        value: u64,
        bytes: u32,
        signal: Self,
        signal_offset: u64,
        op: SignalOp,
        signal_value: u64,
        channel: u32,
        flags: u32,
    ) -> Result<(), Status> {
        let (word, update) = ((signal, signal_offset), (op, signal_value));
        // SAFETY: the caller upholds this function's contract.
        unsafe {
            if self.try_put_value_signal(team, dst_offset, (value, bytes), word, update, channel, flags) {
                return Ok(());
            }
            let signal = Signal { remote: signal.handle, offset: signal_offset, op, value: signal_value };
            crate::put_value_signal(team, self.handle, dst_offset, value, bytes, signal, channel, flags)
        }
    }

    /// Like [`Self::try_put_signal`].
    ///
    /// # Safety
    /// See [the crate's contract](crate#safety).
    #[inline(always)]
    pub(crate) unsafe fn try_signal(
        self,
        team: impl Team,
        offset: u64,
        (op, value): (SignalOp, u64),
        channel: u32,
        flags: u32,
    ) -> bool {
        team.enter();
        let mut is_done = false;
        if team.leads() && self.reaches(offset, 8, channel) & check_flags(flags).is_ok() & self.can_signal(offset, self)
        {
            // SAFETY: the signal and the channel are checked.
            unsafe {
                let queue = self.queue(channel);
                is_done = self.update(offset, op, value, queue, look_at(queue));
            }
        }
        team.sync_any(is_done)
    }

    /// [`signal_add`](crate::signal_add), through a view.
    ///
    /// # Safety
    /// See [the crate's contract](crate#safety).
    #[inline(always)]
    pub unsafe fn signal_add(
        self,
        team: impl Team,
        offset: u64,
        value: u64,
        channel: u32,
        flags: u32,
    ) -> Result<(), Status> {
        // SAFETY: the caller upholds this function's contract.
        unsafe {
            if self.try_signal(team, offset, (SignalOp::Add, value), channel, flags) {
                return Ok(());
            }
            crate::signal_add(team, self.handle, offset, value, channel, flags)
        }
    }

    /// [`signal_set`](crate::signal_set), through a view.
    ///
    /// # Safety
    /// See [the crate's contract](crate#safety).
    #[inline(always)]
    pub unsafe fn signal_set(
        self,
        team: impl Team,
        offset: u64,
        value: u64,
        channel: u32,
        flags: u32,
    ) -> Result<(), Status> {
        // SAFETY: the caller upholds this function's contract.
        unsafe {
            if self.try_signal(team, offset, (SignalOp::Set, value), channel, flags) {
                return Ok(());
            }
            crate::signal_set(team, self.handle, offset, value, channel, flags)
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

/// A glance at a queue, and a word that is not 0 if mapped puts to its peer may have left the GPU. Making that a
/// `bool` would wait for its load.
type Look = (Glance, u32);

#[inline(always)]
fn look_at(queue: &Queue) -> Look {
    (queue.glance(), queue.sys_fence_word())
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

    /// Calls `is_met` a few times, and says whether it became true.
    #[inline(always)]
    pub(super) fn poll_eagerly(paths: PathSet, timeout_ns: u64, mut is_met: impl FnMut() -> bool) -> bool {
        let mut left = eager_polls(paths, timeout_ns);
        while !is_met() {
            // Otherwise LLVM unrolls the loop.
            left = sys::not_before(left - 1);
            if left == 0 {
                return false;
            }
        }
        true
    }

    /// Polls a signal for a short time, and gives its value if it compared as asked.
    ///
    /// # Safety
    /// See [the crate's contract](crate#safety).
    #[inline(always)]
    pub(crate) unsafe fn try_wait_signal<T: Team>(
        self,
        team: T,
        offset: u64,
        compare: Compare,
        value: u64,
        timeout_ns: u64,
    ) -> Option<u64> {
        let poll = |offset: u64| {
            let address = self.pointer.wrapping_add(offset);
            let (polls, word) = (self.holds(offset, 8) & address.is_multiple_of(8), sys::unshared(address));
            // After a branch round the loop, the warp would have to converge, which delays what waits for the signal.
            let mut left = if polls { eager_polls(team.paths(), timeout_ns) } else { 1 };
            loop {
                // SAFETY: the word is checked if it is read. The load pairs with the fence before each signal's update.
                let seen = unsafe { sys::acquire_if(polls, word) };
                // Otherwise LLVM unrolls the loop.
                left = sys::not_before(left - 1);
                if compare.holds(seen, value) | (left == 0) {
                    return (compare.holds(seen, value) & polls, seen);
                }
            }
        };
        team.enter();
        // A team's other threads would all run the checks, in the leader's way.
        let (is_met, seen) = match (T::ALONE, team.leads()) {
            (true, _) => poll(offset),
            (false, true) => poll(sys::not_before_wide(offset)),
            (false, false) => (false, 0),
        };
        // Passes the leader's acquire on to the team.
        team.sync_and_share(if T::ALONE { is_met } else { sys::not_before(is_met.into()) != 0 }, seen)
    }

    /// [`wait_signal`](crate::wait_signal), through a view.
    ///
    /// # Safety
    /// See [the crate's contract](crate#safety).
    #[inline(always)]
    pub unsafe fn wait_signal(
        self,
        team: impl Team,
        offset: u64,
        compare: Compare,
        value: u64,
        timeout_ns: u64,
    ) -> Result<u64, Status> {
        // SAFETY: the caller upholds this function's contract.
        unsafe {
            match self.try_wait_signal(team, offset, compare, value, timeout_ns) {
                Some(seen) => Ok(seen),
                None => crate::wait_signal(team, self.handle, offset, compare, value, timeout_ns),
            }
        }
    }
}
