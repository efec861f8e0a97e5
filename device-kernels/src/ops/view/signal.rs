//! Signals through views, alone or behind data.

use super::{LocalView, MAPS_SIGNALS, RemoteView, SAME_GPU, holds_once, looks};
use crate::copy::write_value;
use crate::descriptor::have_same_context;
use crate::ops::transfer::{copy, is_one_word};
use crate::ops::{check_copy_flags, check_flags};
use crate::queue::{Glance, Queue};
use crate::sys::{self, Unit};
use crate::{Signal, SignalOp, Status, Team};

impl RemoteView {
    /// Whether this view has a mapped signal at `offset`, for `data` of the same peer.
    #[inline(always)]
    fn can_signal(self, offset: u64, data: Self) -> bool {
        holds_once(self.limit, offset, 8)
            & (self.queues & !SAME_GPU == data.queues & !SAME_GPU | MAPS_SIGNALS)
            & self.pointer.wrapping_add(offset).is_multiple_of(8)
    }

    /// Works out the update of the signal at `offset`. A caller does that while it waits for a load.
    #[inline(always)]
    fn prepare(self, offset: u64, op: SignalOp, value: u64) -> MappedUpdate {
        let address = sys::not_before_wide(sys::unshared(self.pointer.wrapping_add(offset)));
        // The value is left alone: it may come from a load that the fence can overlap.
        MappedUpdate { address, op, value, same_gpu: self.queues & SAME_GPU != 0 }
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
        // Fast path: a single thread's word is all latency, so only the checks that make its load safe come before
        // that. Two aligned words cannot partly overlap.
        if is_one_word(team, 0, 0, bytes) & check_flags(flags).is_ok() {
            let is_loadable = holds_once(src.limit, src_offset, 8) & from.is_multiple_of(8);
            // SAFETY: the source is checked, and the rest is before it is used.
            unsafe {
                let word = sys::load_if(is_loadable, from);
                let update = signal.prepare(signal_offset, op, value);
                if !(is_loadable
                    & self.reaches(dst_offset, 8, channel)
                    & to.is_multiple_of(8)
                    & have_same_context(self.handle.tag, src.handle.tag)
                    & signal.can_signal(signal_offset, self))
                {
                    return false;
                }
                let queue = self.queue(channel);
                return update.apply(
                    queue,
                    #[inline(always)]
                    || {
                        u64::store(to, word);
                        // After the store, because ptxas would make that wait for these loads as well as the word's.
                        look_at(queue)
                    },
                );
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
            let look = if looks(team) { look_at(queue) } else { (Glance::IDLE, 0) };
            let copied = copy(team, to, from, bytes, flags).is_ok();
            // The leader's fence now covers every thread's stores.
            team.sync();
            !team.sync_any(team.leads() && !(copied && signal.prepare(signal_offset, op, value).apply(queue, || look)))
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
        let update = signal.prepare(signal_offset, op, signal_value);
        team.enter();
        let mut is_done = false;
        if team.leads() & is_valid {
            // SAFETY: the range, the signal and the channel are checked.
            unsafe {
                let queue = self.queue(channel);
                write_value(self.pointer + dst_offset, value, bytes);
                is_done = update.apply(queue, || look_at(queue));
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
        if team.leads() && self.reaches(0, 0, channel) & check_flags(flags).is_ok() & self.can_signal(offset, self) {
            // SAFETY: the signal and the channel are checked.
            unsafe {
                let queue = self.queue(channel);
                is_done = self.prepare(offset, op, value).apply(queue, || look_at(queue));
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
}

/// The update of a mapped signal, in registers: the peer waits for every instruction around the fence.
#[derive(Clone, Copy)]
struct MappedUpdate {
    address: u64,
    op: SignalOp,
    value: u64,
    /// Whether the word is in this GPU's memory.
    same_gpu: bool,
}

impl MappedUpdate {
    /// Updates the signal, unless the queue has WQEs that it must follow. Returns whether it did. `look` runs just before
    /// the fence, and after the branch that chooses its scope, so that a load for which `look` waits hides that branch.
    ///
    /// # Safety
    /// [`RemoteView::can_signal`] holds for the word, and `queue` is the channel's.
    #[inline(always)]
    unsafe fn apply(self, queue: &Queue, look: impl Fn() -> Look) -> bool {
        let (Self { address, value, same_gpu, .. }, is_add) = (self, self.op == SignalOp::Add);
        // Pairs with the acquire of whoever waits on the word: every mapped put before this is in place. Its scope does
        // not depend on the look, so the look's loads overlap it.
        let (glance, is_far) = if same_gpu {
            let look = look();
            sys::fence(false);
            look
        } else {
            // Otherwise LLVM moves the look ahead of the branch.
            let is_far = sys::not_before(0);
            let (glance, _) = look();
            sys::fence(true);
            (glance, is_far)
        };
        let (glance, is_far) = (glance.not_before(), sys::not_before(is_far));
        let is_usual = sys::not_before(glance.unless_idle() | is_far) == 0;
        // SAFETY: the word is a checked, aligned one of a mapping. Likewise below.
        unsafe { sys::update_if(is_usual, is_add, address, value) };
        if !is_usual {
            if !glance.has_finished() {
                return false;
            }
            // Pairs with the same acquire, for earlier puts to this peer's memory outside the GPU.
            sys::fence(true);
            // SAFETY: as above.
            unsafe { sys::update_if(true, is_add, address, value) };
        }
        queue.note_mapped_signal();
        true
    }
}

/// A glance at a queue, and a word that is 1 if mapped puts to its peer may have left the GPU. Making that a
/// `bool` would wait for its load.
type Look = (Glance, u32);

#[inline(always)]
fn look_at(queue: &Queue) -> Look {
    (queue.glance(), queue.sys_fence_word())
}
