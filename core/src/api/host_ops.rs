//! The host's operations. They are the device crate's, run on the host's own queues.

use std::cell::Cell;

use peal_device::internals::put_queued;
use peal_device::{
    ListElement, SignalOp, Status, Team, Thread, compare_swap, fetch_add, get, put, put_signal, put_value, signal_add,
    signal_set,
};

use super::checks::check_value_length;
use super::{Import, Region};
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
    }
}

/// The team of a host thread that operates on GPU memory, through GDRCopy or the driver. Unlike the proxy, the calling
/// thread may block in the driver.
#[derive(Clone, Copy)]
struct HostGpuAccess<'a> {
    remote: &'a Import,
    local: Option<&'a Region>,
    is_get: bool,
    /// Keeps the full error, because the device crate passes on only a status.
    error: &'a Cell<Option<Error>>,
}

impl HostGpuAccess<'_> {
    fn report(self, outcome: Result<()>) -> Result<(), Status> {
        outcome.map_err(|error| {
            let status = error.status();
            self.error.set(Some(error));
            status
        })
    }

    /// # Safety
    /// `from` is valid for reads and `to` for writes of `bytes`, and the ranges do not overlap.
    unsafe fn copy_by_driver(self, to: u64, from: u64, bytes: u64) -> Result<()> {
        // SAFETY: both ranges are valid for `bytes`, and do not overlap.
        unsafe { self.remote.context.gpu().ok_or(Status::Internal)?.copy(to, from, bytes) }
    }
}

impl peal_device::internals::Sealed for HostGpuAccess<'_> {}

impl Team for HostGpuAccess<'_> {
    const ALONE: bool = true;
    const ADDRESSES_MEMORY: bool = false;

    fn rank(self) -> u32 {
        0
    }

    fn size(self) -> u32 {
        1
    }

    fn sync(self) {}

    fn any(self, vote: bool) -> bool {
        vote
    }

    fn share(self, value: u32) -> u32 {
        value
    }

    unsafe fn copy(self, to: u64, from: u64, bytes: u64) -> Result<(), Status> {
        // SAFETY: the caller passes checked ranges of the local region and the mapping, in the operation's direction.
        self.report(unsafe {
            match self.local.filter(|_| self.remote.mapped.cpu != 0) {
                Some(local) if self.is_get => local.copy_in(to, from, bytes),
                Some(local) => local.copy_out(from, to, bytes),
                None => self.copy_by_driver(to, from, bytes),
            }
        })
    }

    unsafe fn stage(self, to: u64, from: u64, bytes: u32) -> Result<(), Status> {
        // SAFETY: the caller passes a checked range of the local region, and a chunk of the host's staging.
        self.report(unsafe { self.local.ok_or(Status::Internal)?.copy_out(from, to, bytes.into()) })
    }

    unsafe fn write_value(self, to: u64, value: u64, bytes: u32) -> Result<(), Status> {
        // SAFETY: the caller passes a checked range of the mapping, of at most eight bytes.
        self.report(unsafe { self.copy_by_driver(to, (&raw const value) as u64, bytes.into()) })
    }
}

/// Runs a device operation with the team that can address its memory. If it fails, `$check` gives the reason.
macro_rules! operate {
    (
        $remote:ident, $local:expr, $is_get:expr, $channel:ident, $flags:expr, $check:expr,
        $operation:ident($($argument:expr),*)
    ) => {{
        $remote.session.runtime.owner.check()?;
        let (local, error): (Option<&Region>, _) = ($local, Cell::new(None));
        let is_on_gpu = |cpu: u64, gpu: u64| cpu == 0 && gpu != 0;
        let must_reach = is_on_gpu($remote.mapped.cpu, $remote.mapped.gpu)
            || local.is_some_and(|local| is_on_gpu(local.start.cpu, local.start.gpu));
        // SAFETY: the handles are the host's own, of objects that are borrowed here and keep their contexts alive.
        let outcome = unsafe {
            if must_reach {
                let team = HostGpuAccess { remote: $remote, local, is_get: $is_get, error: &error };
                $operation(team, $($argument),*)
            } else {
                $operation(Thread, $($argument),*)
            }
        };
        let wakeup = &$remote.session.wakeup;
        // A deferred post seldom leaves the proxy anything to do.
        if $flags.contains(Flags::DEFER) {
            wakeup.wake_if_sleeping()
        } else {
            wakeup.wake_for($remote.session.slot.index)
        }
        outcome.map_err(|status| {
            let cause = error.take().or_else(|| $check.err().filter(|error| error.status() == status));
            cause
                .unwrap_or_else(|| $remote.session.explain(status, $channel, $remote.path()))
                .during(stringify!($operation))
        })
    }};
}

impl Import {
    /// Writes `bytes` from a local region to this one. The source may be reused after a
    /// [flush](crate::Connection::flush). If the two ranges are of the same memory, they must be equal or apart.
    pub fn put(
        &self,
        dst_offset: u64,
        src: &Region,
        src_offset: u64,
        bytes: u64,
        channel: u32,
        flags: Flags,
    ) -> Result<()> {
        let (to, from) = (self.handles.host, self.local_handle(src)?);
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

    /// A [put](Import::put) that takes the peer's queued path even if this import is mapped.
    pub(super) fn put_queued(
        &self,
        dst_offset: u64,
        src: &Region,
        src_offset: u64,
        bytes: u64,
        channel: u32,
        flags: Flags,
    ) -> Result<()> {
        let element =
            ListElement { dst: self.handles.host, dst_offset, src: self.local_handle(src)?, src_offset, bytes };
        operate!(
            self,
            Some(src),
            false,
            channel,
            flags,
            self.check_copy(dst_offset, src, src_offset, bytes, false),
            put_queued(element, channel, flags.bits())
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
        operate!(
            self,
            Some(src),
            false,
            channel,
            flags,
            self.check_copy(dst_offset, src, src_offset, bytes, false)
                .and_then(|_| self.check_signal(signal, signal_offset)),
            put_signal(to, dst_offset, from, src_offset, bytes, word, signal_offset, op, value, channel, flags.bits())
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
        operate!(
            self,
            None,
            false,
            channel,
            flags,
            self.check_word(offset),
            signal_set(self.handles.host, offset, value, channel, flags.bits())
        )
    }

    /// Adds `value` to a word, and waits for what it held.
    pub fn fetch_add(&self, offset: u64, value: u64, channel: u32) -> Result<u64> {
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
