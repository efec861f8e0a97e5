//! What the kernels behind stream-ordered operations do. Each struct is one kernel's parameter.
#![allow(missing_docs, reason = "the fields are the arguments of the operation of the same name")]

use super::atomic::signal;
use super::local::check;
use super::transfer::transfer;
use super::{DEFER, ListElement};
use crate::copy_list::{PageSelection, slice_of};
use crate::descriptor::require;
use crate::queue::Queue;
use crate::sys::Order;
use crate::wqe::Opcode;
use crate::{Compare, LocalHandle, PathSet, PeerHandle, RemoteHandle, SignalOp, Status, Team};

#[inline(always)]
fn opcode(is_get: u32) -> Opcode {
    if is_get != 0 { Opcode::Read } else { Opcode::Write }
}

/// A put or a get. For a get too, `dst` is the import.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct StreamPut {
    pub dst: RemoteHandle,
    pub dst_offset: u64,
    pub src: LocalHandle,
    pub src_offset: u64,
    pub bytes: u64,
    pub signal: RemoteHandle,
    pub signal_offset: u64,
    pub value: u64,
    pub op: SignalOp,
    pub channel: u32,
    /// Not 0 if a proxy or a NIC reads the source after the post has returned.
    pub lends_source: u32,
    pub is_get: u32,
}

impl StreamPut {
    /// Moves the slice that starts at `at`, and ends once a put's source may be reused.
    ///
    /// # Safety
    /// See [the crate's contract](crate#safety).
    #[inline(always)]
    pub unsafe fn move_slice(self, team: impl Team, at: u64, slice: u64) -> Result<(), Status> {
        let (remote, local) = ((self.dst, self.dst_offset + at), (self.src, self.src_offset + at));
        // SAFETY: the crate's contract covers the handles, and a transfer that succeeds has checked the import and the
        // channel.
        unsafe {
            transfer(team, opcode(self.is_get), remote, local, slice.min(self.bytes - at), self.channel, 0)?;
            if self.lends_source != 0 && team.leads() {
                let queue = self.dst.read().queue(self.channel);
                return queue.finish_or_fail(PathSet::All, queue.reserved()).into_result();
            }
        }
        Ok(())
    }

    /// # Safety
    /// See [the crate's contract](crate#safety).
    #[inline(always)]
    pub unsafe fn put_signal(self, team: impl Team) -> Result<(), Status> {
        let Self { dst, dst_offset, src, src_offset, bytes, signal, signal_offset, value, op, channel, .. } = self;
        // SAFETY: the caller upholds this function's contract.
        unsafe {
            crate::put_signal(
                team,
                dst,
                dst_offset,
                src,
                src_offset,
                bytes,
                signal,
                signal_offset,
                op,
                value,
                channel,
                0,
            )
        }
    }
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct StreamWait {
    pub signal: LocalHandle,
    pub offset: u64,
    pub value: u64,
    pub timeout_ns: u64,
    /// With `is_counted`, the word of the same region to which each run adds `value`. The run then waits for the sum.
    pub count_offset: u64,
    pub compare: Compare,
    pub is_counted: u32,
}

impl StreamWait {
    /// # Safety
    /// See [the crate's contract](crate#safety).
    #[inline(always)]
    pub unsafe fn run(self, team: impl Team) -> Result<(), Status> {
        let mut value = self.value;
        // SAFETY: the caller upholds this function's contract.
        unsafe {
            if self.is_counted != 0 {
                let (count, _) = check(team, self.signal, self.count_offset, true)?;
                if team.leads() {
                    value = value.wrapping_add(count.load(Order::SysRelaxed));
                    count.store(value, Order::SysRelaxed);
                }
                value = team.share_wide(value);
            }
            crate::wait_signal(team, self.signal, self.offset, self.compare, value, self.timeout_ns).map(drop)
        }
    }
}

/// A transfer between the pages of two prepared lists.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct StreamPages {
    pub remote: PageSelection,
    pub local: PageSelection,
    pub count: u32,
    /// Each page is cut into 2 to this power slices.
    pub slices_log2: u32,
    pub channel: u32,
    pub is_get: u32,
}

impl StreamPages {
    /// Stores the `nth` pair of pages in `element`.
    ///
    /// # Safety
    /// `nth` is below the count, and the caller can read the pages and the indices.
    #[inline(always)]
    unsafe fn pair(&self, nth: u32, element: &mut ListElement) -> Result<(), Status> {
        // SAFETY: the caller upholds this function's contract, and a page that is not null is in its list.
        let (remote, local) = unsafe {
            let (remote, local) = (self.remote.page(nth), self.local.page(nth));
            require(!remote.is_null() & !local.is_null(), Status::OutOfRange)?;
            (*remote, *local)
        };
        let (dst, src) = (remote.remote_handle(), local.local_handle());
        *element = ListElement { dst, dst_offset: remote.offset, src, src_offset: local.offset, bytes: remote.bytes };
        require(remote.bytes == local.bytes, Status::InvalidArgument)
    }

    /// Checks every `step`th pair of pages from `nth` on.
    ///
    /// # Safety
    /// See [the crate's contract](crate#safety). The caller can read the pages and the indices.
    #[inline(always)]
    pub unsafe fn check(&self, mut nth: u32, step: u32) -> Result<(), Status> {
        let mut element = ListElement::default();
        while nth < self.count {
            // SAFETY: the caller upholds this function's contract, and a prepared list has only real handles.
            unsafe {
                self.pair(nth, &mut element)?;
                element.check_spans(&element.dst.read(), &element.src.read(), opcode(self.is_get))?;
            }
            nth = nth.saturating_add(step);
        }
        Ok(())
    }

    /// Moves every `step`th slice from `item` on, deferred.
    ///
    /// # Safety
    /// As for [`StreamPages::check`]. The slices number under 2^32.
    #[inline(always)]
    pub unsafe fn move_slices(&self, team: impl Team, mut item: u32, step: u32) -> Result<(), Status> {
        let mut element = ListElement::default();
        while item < self.count << self.slices_log2 {
            // SAFETY: the caller upholds this function's contract.
            unsafe {
                team.agree(self.pair(item >> self.slices_log2, &mut element))?;
                let (start, bytes) = slice_of(item, self.slices_log2, element.bytes);
                let (remote, local) =
                    ((element.dst, element.dst_offset + start), (element.src, element.src_offset + start));
                if bytes != 0 {
                    transfer(team, opcode(self.is_get), remote, local, bytes, self.channel, DEFER)?;
                }
            }
            item = item.saturating_add(step);
        }
        Ok(())
    }
}

/// A flush, a signal, or the one after the other.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct StreamFinish {
    /// All zeros for no flush.
    pub peer: PeerHandle,
    pub timeout_ns: u64,
    /// Null, or the queue whose progress keeps the flush waiting, in place of a timeout. It fails if the flush does.
    pub watched: *const Queue,
    /// All zeros for no signal.
    pub signal: RemoteHandle,
    pub signal_offset: u64,
    pub value: u64,
    pub op: SignalOp,
    pub channel: u32,
}

impl StreamFinish {
    /// # Safety
    /// See [the crate's contract](crate#safety). `watched` is null or valid.
    #[inline(always)]
    pub unsafe fn run(self, team: impl Team) -> Result<(), Status> {
        // SAFETY: the caller upholds this function's contract.
        unsafe {
            if self.peer.descriptor != 0 {
                let watched = self.watched.as_ref();
                let status = Queue::while_peer_progresses(
                    watched,
                    team,
                    #[inline(always)]
                    |slice_ns| {
                        let timeout_ns = if watched.is_some() { slice_ns } else { self.timeout_ns };
                        Status::of(super::flush::flush_recording(
                            team,
                            self.peer,
                            self.channel,
                            timeout_ns,
                            watched.is_none(),
                        ))
                    },
                );
                if let Some(queue) = watched.filter(|_| (status != Status::Ok) & team.leads()) {
                    _ = queue.fail_post(status);
                }
                status.into_result()?;
            }
            if self.signal.descriptor != 0 {
                signal(team, self.op.into(), (self.signal, self.signal_offset), self.value, self.channel, 0)?;
            }
        }
        Ok(())
    }
}
