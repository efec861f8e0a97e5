//! The list put: many puts to one peer, checked as one.

use static_assertions::assert_eq_size;

use super::send::{Transfer, send};
use super::spread::{LANE_BYTES, Signal, conclude, settle, spread};
use super::{check_flags, rings_db};
use crate::descriptor::DescriptorSnapshot;
use crate::wqe::Opcode;
use crate::{LocalHandle, RemoteHandle, Status, Team};

/// One put of a list. It will never gain a field.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct ListElement {
    /// The peer's region. All of a list's belong to one peer.
    pub dst: RemoteHandle,
    /// Where the bytes go in it.
    pub dst_offset: u64,
    /// The local region.
    pub src: LocalHandle,
    /// Where the bytes are in it.
    pub src_offset: u64,
    /// How many there are. An element of none is checked, and skipped.
    pub bytes: u64,
}

assert_eq_size!(ListElement, [u64; 7]);

impl ListElement {
    /// # Safety
    /// The crate's contract covers the element's handles, and `first` is an import.
    #[inline(always)]
    unsafe fn check(&self, first: &DescriptorSnapshot) -> Result<(), Status> {
        self.dst.check_kind().and(self.src.check_kind())?;
        // SAFETY: the crate's contract, and both `dst` and `first` are imports.
        unsafe {
            let (dst, src) = (self.dst.read().within(first.paths), self.src.read());
            self.check_spans(&dst, &src).and(dst.check_same_peer(first)).and(dst.check_data_path())
        }
    }

    #[inline(always)]
    fn check_spans(&self, dst: &DescriptorSnapshot, src: &DescriptorSnapshot) -> Result<(), Status> {
        dst.check_same_context(src)
            .and(dst.check_write(self.dst_offset, self.bytes))
            .and(src.check_read(self.src_offset, self.bytes))
            .and(dst.check_apart(self.dst_offset, src, self.src_offset, self.bytes))
    }
}

/// Checks this thread's share of a list, and sets `has_long` if any of its elements is too long for one lane.
///
/// # Safety
/// `elements` has `count` readable elements, at least one, and the crate's contract covers every handle.
#[inline(always)]
unsafe fn check_share(
    team: impl Team,
    (elements, count): (*const ListElement, u32),
    signal: Option<Signal>,
    channel: u32,
    has_long: &mut bool,
) -> Result<(), Status> {
    // SAFETY: the list has `count` elements; the crate's contract covers their handles.
    unsafe {
        let first = (*elements).dst;
        first.check_kind()?;
        let first = first.read().within(team.paths());
        first.check_live().and(first.check_channel(channel))?;
        if let Some(signal) = signal {
            signal.check(&first)?;
        }
        let mut nth = team.rank();
        while nth < count {
            let element = *elements.add(nth as usize);
            element.check(&first)?;
            *has_long |= element.bytes > LANE_BYTES;
            nth = nth.saturating_add(team.size());
        }
    }
    Ok(())
}

/// Makes `count` puts to one peer, in no order, and then updates the signal if there is one. Every element is checked
/// before any is sent, so an invalid list sends nothing. The list may be reused on return, and its sources after a
/// [`flush`](crate::flush).
///
/// A team gives each element to one of its warps, or to one of its threads if none is over 64 bytes. It cuts elements
/// up if it has more warps than that.
///
/// # Safety
/// See [the crate's contract](crate#safety). `elements` is null, or has `count` elements that every thread of the team
/// can read, and that none changes during the call.
#[inline(always)]
pub unsafe fn put_list(
    team: impl Team,
    elements: *const ListElement,
    count: u32,
    signal: Option<Signal>,
    channel: u32,
    flags: u32,
) -> Result<(), Status> {
    // The team may have written the list.
    team.sync();
    check_flags(flags)?;
    let mut dst = RemoteHandle::default();
    // SAFETY: this function's contract covers the list and its handles, and `settle` leaves the team synchronised.
    unsafe {
        if count != 0 {
            // `is_aligned` counts the bits of a `usize`, which rust-cuda compiles to a trap.
            if elements.is_null() || !elements.addr().is_multiple_of(align_of::<ListElement>()) {
                return Err(Status::InvalidArgument);
            }
            let mut has_long = false;
            settle(team, check_share(team, (elements, count), signal, channel, &mut has_long))?;
            let sent = spread(
                team,
                count,
                !team.any(has_long),
                channel,
                #[inline(always)]
                |nth| *elements.add(nth as usize),
            );
            settle(team, sent)?;
            dst = (*elements).dst;
        } else if signal.is_none() {
            return Ok(());
        }
        conclude(team, dst, signal, channel, flags)
    }
}

/// Puts one element through the peer's queue, even if its import is mapped.
///
/// # Safety
/// See [the crate's contract](crate#safety). The import's descriptor has the key that the peer's queued path needs.
#[inline(always)]
pub unsafe fn put_queued(team: impl Team, element: ListElement, channel: u32, flags: u32) -> Result<(), Status> {
    team.sync();
    element.dst.check_kind().and(element.src.check_kind())?;
    // SAFETY: the crate's contract covers the handles; the rest acts on checked spans, in a synchronised team.
    unsafe {
        let (dst, src) = (element.dst.read(), element.src.read());
        team.agree(element.check_spans(&dst, &src).and(dst.check_channel(channel)).and(check_flags(flags)))?;
        let (remote, local) = (dst.span(element.dst_offset), src.span(element.src_offset));
        let transfer = Transfer { opcode: Opcode::Write, remote, local, bytes: element.bytes };
        send(team, dst.queue(channel), transfer, None, rings_db(flags))
    }
}
