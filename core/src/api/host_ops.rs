//! The host's operations. They are the device crate's, run on the host's own queues.

use std::cell::Cell;

use peal_device::{
    PathSet, SignalOp, Status, Team, Thread, compare_swap, fetch_add, get, put, put_signal, put_value, signal_add,
    signal_set,
};

use super::checks::check_value_length;
use super::{Import, Region};
use crate::proto::layout::HandleParts;
use crate::proxy::Addresses;
use crate::runtime::host_team::{CopyKind, HostTeam};
use crate::sys::profiler;
use crate::{Error, Result};

bitflags::bitflags! {
    /// How an operation is posted.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct Flags: u32 {
        /// It may be held back until a later operation on its channel is posted without this flag, or the channel is
        /// flushed or fills up.
        const DEFER = peal_device::DEFER;
        /// Both addresses and the length of a put or a get are multiples of 16, or else it fails.
        const ALIGNED = peal_device::ALIGNED;
        /// If the import is mapped, the bytes of a put have been written through [`Import::as_ptr`], and are not copied.
        const IN_PLACE = peal_device::IN_PLACE;
        /// No peer makes an atomic on the word of this signal set, so it may go through the mapping even where atomics
        /// must go through a NIC. Other operations ignore it.
        const ONLY_SETS = peal_device::ONLY_SETS;
    }
}

/// A function with the arguments of [`Import::put`].
pub(super) type Put = fn(&Import, u64, &Region, u64, u64, u32, Flags) -> Result<()>;

impl Import {
    /// Makes a copy of an operation that has GPU memory at either end: through GDRCopy, the driver or a kernel.
    ///
    /// # Safety
    /// The ranges are checked, and are those that `kind` says, in the direction of a put or a get.
    unsafe fn copy_for(
        &self,
        local: Option<&Region>,
        is_get: bool,
        kind: CopyKind,
        [to, from, bytes]: [u64; 3],
    ) -> Result<()> {
        let runtime = &self.session.runtime;
        // SAFETY: the caller upholds this function's contract.
        unsafe {
            match (kind, local) {
                (CopyKind::Staged, Some(local)) => local.copy_out(from, to, bytes),
                (CopyKind::Mapped, Some(local)) if self.mapped.cpu != 0 && is_get => local.copy_in(to, from, bytes),
                (CopyKind::Mapped, Some(local)) if self.mapped.cpu != 0 => local.copy_out(from, to, bytes),
                (CopyKind::Mapped, Some(local)) if local.start.cpu == 0 => runtime.copier()?.copy(to, from, bytes),
                _ => runtime.gpu.as_ref().ok_or(Status::Internal)?.copy(to, from, bytes),
            }
        }
    }

    /// The flags of a set of one of its words. A host thread cannot store through a mapping that only the GPU has.
    fn for_set(&self, flags: Flags) -> u32 {
        (if self.mapped.is_gpu_only() { flags - Flags::ONLY_SETS } else { flags }).bits()
    }

    #[inline(always)]
    fn wake_proxy(&self, flags: Flags) {
        let wakeup = &self.wakeup;
        // A deferred post seldom leaves the proxy anything to do.
        if flags.contains(Flags::DEFER) { wakeup.wake_if_sleeping() } else { wakeup.wake_for(self.session.slot.index) }
    }

    #[cold]
    fn explain(&self, cause: Option<Error>, status: Status, channel: u32) -> Error {
        cause.unwrap_or_else(|| self.session.explain(status, channel, self.path()))
    }

    /// Holds a signal or an atomic until the lists that were started on its channel have been posted.
    #[inline]
    fn follow_lists(&self, channel: u32) -> Result<()> {
        self.session.runtime.owner.check().and_then(|()| self.session.await_lists_for_signal(channel))
    }
}

/// Runs a device operation with the team that can address its memory. If it fails, `$check` gives the reason.
macro_rules! operate {
    (
        $remote:ident, $local:expr, $is_get:expr, $channel:ident, $flags:expr, $check:expr,
        $operation:ident($($argument:expr),*)
    ) => {{
        $remote.session.runtime.owner.check()?;
        let _range = profiler::range(stringify!($operation));
        let (local, error): (Option<&Region>, _) = ($local, Cell::new(None));
        let must_reach = $remote.mapped.is_gpu_only() || local.is_some_and(|local| local.start.is_gpu_only());
        // SAFETY: the handles are the host's own, of objects that are borrowed here and keep their contexts alive.
        // The team is given only checked ranges.
        let outcome = unsafe {
            if must_reach {
                let copy = |kind, to, from, bytes| $remote.copy_for(local, $is_get, kind, [to, from, bytes]);
                $operation(HostTeam::new(&copy, &error), $($argument),*)
            } else {
                $operation(Thread, $($argument),*)
            }
        };
        $remote.wake_proxy($flags);
        outcome.map_err(|status| {
            let cause = error.take().or_else(|| $check.err().filter(|error| error.status() == status));
            $remote.explain(cause, status, $channel).during(stringify!($operation))
        })
    }};
}

impl Import {
    /// Writes `bytes` from a local region to this one. The source may be reused after a
    /// [flush](crate::Connection::flush). If the two ranges are of the same memory, they must be equal or apart.
    #[inline]
    pub fn put(
        &self,
        dst_offset: u64,
        src: &Region,
        src_offset: u64,
        bytes: u64,
        channel: u32,
        flags: Flags,
    ) -> Result<()> {
        let is_ready = src.is_ready_for(&self.context) && !self.owner.is_ancestor() && Flags::DEFER.contains(flags);
        let put = if is_ready { self.ready_put } else { Self::put_in_general };
        put(self, dst_offset, src, src_offset, bytes, channel, flags)
    }

    /// The put from a source that [is ready](Region::is_ready_for), for an import that is mapped at these addresses.
    pub(super) fn choose_ready_put(mapped: Addresses) -> Put {
        match mapped {
            Addresses { cpu: 0, gpu: 0 } => Self::put_on_host::<false>,
            Addresses { cpu: 0, .. } => Self::put_in_general,
            _ => Self::put_on_host::<true>,
        }
    }

    /// Fast path: between host memories, from a source of the same context that an earlier put has checked. A mapped
    /// put is compiled without the code for posting, which would crowd its values out of the registers.
    fn put_on_host<const IS_MAPPED: bool>(
        &self,
        dst_offset: u64,
        src: &Region,
        src_offset: u64,
        bytes: u64,
        channel: u32,
        flags: Flags,
    ) -> Result<()> {
        let team = Thread.with_paths(if IS_MAPPED { PathSet::Mapped } else { PathSet::All });
        let ((to, from), bits) = (HandleParts::host_handles(self.parts, src.parts), (flags & Flags::DEFER).bits());
        // SAFETY: the handles are the host's own, of objects that are borrowed here and keep their context alive.
        let outcome = unsafe { put(team, to, dst_offset, from, src_offset, bytes, channel, bits) };
        self.wake_proxy(flags);
        outcome.map_err(move |status| {
            let cause = self.check_copy(dst_offset, src, src_offset, bytes, false).err();
            self.explain(cause.filter(|error| error.status() == status), status, channel).during("put")
        })
    }

    #[inline(never)]
    pub(super) fn put_in_general(
        &self,
        dst_offset: u64,
        src: &Region,
        src_offset: u64,
        bytes: u64,
        channel: u32,
        flags: Flags,
    ) -> Result<()> {
        let (to, from) = (self.handles.host, self.local_handle(src)?);
        src.note_ready();
        operate!(
            self,
            Some(src),
            false,
            channel,
            flags,
            self.check_copy(dst_offset, src, src_offset, bytes, false),
            put(to, dst_offset, from, src_offset, bytes, channel, flags.bits())
        )
    }

    /// A [put](Import::put), then one update of a signal of the same peer, which is seen only after the last byte.
    #[allow(clippy::too_many_arguments, reason = "they are the device operation's, in its order")]
    pub fn put_signal(
        &self,
        dst_offset: u64,
        src: &Region,
        src_offset: u64,
        bytes: u64,
        signal: &Import,
        signal_offset: u64,
        op: SignalOp,
        value: u64,
        channel: u32,
        flags: Flags,
    ) -> Result<()> {
        let (to, from, word) = (self.handles.host, self.local_handle(src)?, signal.handles.host);
        self.follow_lists(channel)?;
        let bits = signal.for_set(flags);
        operate!(
            self,
            Some(src),
            false,
            channel,
            flags,
            self.check_copy(dst_offset, src, src_offset, bytes, false)
                .and_then(|_| self.check_signal(signal, signal_offset)),
            put_signal(to, dst_offset, from, src_offset, bytes, word, signal_offset, op, value, channel, bits)
        )
    }

    /// Writes the low `bytes` of `value`, from 1 to 8.
    pub fn put_value(&self, offset: u64, value: u64, bytes: u32, channel: u32, flags: Flags) -> Result<()> {
        operate!(
            self,
            None,
            false,
            channel,
            flags,
            check_value_length(bytes).and_then(|()| self.check_range(offset, bytes.into(), true)),
            put_value(self.handles.host, offset, value, bytes, channel, flags.bits())
        )
    }

    /// Adds `value` to a signal, after every put and get before it on the channel.
    pub fn signal_add(&self, offset: u64, value: u64, channel: u32, flags: Flags) -> Result<()> {
        self.follow_lists(channel)?;
        operate!(
            self,
            None,
            false,
            channel,
            flags,
            self.check_word(offset),
            signal_add(self.handles.host, offset, value, channel, flags.bits())
        )
    }

    /// Stores `value` in a signal, after every put and get before it on the channel.
    pub fn signal_set(&self, offset: u64, value: u64, channel: u32, flags: Flags) -> Result<()> {
        self.follow_lists(channel)?;
        operate!(
            self,
            None,
            false,
            channel,
            flags,
            self.check_word(offset),
            signal_set(self.handles.host, offset, value, channel, self.for_set(flags))
        )
    }

    /// Adds `value` to a word, and waits for what it held.
    pub fn fetch_add(&self, offset: u64, value: u64, channel: u32) -> Result<u64> {
        self.follow_lists(channel)?;
        operate!(
            self,
            None,
            false,
            channel,
            Flags::empty(),
            self.check_word(offset),
            fetch_add(self.handles.host, offset, value, channel)
        )
    }

    /// Stores `value` in a word if it holds `expected`, and waits for what it held.
    pub fn compare_swap(&self, offset: u64, expected: u64, value: u64, channel: u32) -> Result<u64> {
        self.follow_lists(channel)?;
        operate!(
            self,
            None,
            false,
            channel,
            Flags::empty(),
            self.check_word(offset),
            compare_swap(self.handles.host, offset, expected, value, channel)
        )
    }
}

impl Region {
    /// Reads `bytes` from a peer's region into this one. They are there after a [flush](crate::Connection::flush).
    pub fn get(
        &self,
        dst_offset: u64,
        src: &Import,
        src_offset: u64,
        bytes: u64,
        channel: u32,
        flags: Flags,
    ) -> Result<()> {
        let (to, from) = (src.local_handle(self)?, src.handles.host);
        operate!(
            src,
            Some(self),
            true,
            channel,
            flags,
            src.check_copy(src_offset, self, dst_offset, bytes, true),
            get(to, dst_offset, from, src_offset, bytes, channel, flags.bits())
        )
    }
}
