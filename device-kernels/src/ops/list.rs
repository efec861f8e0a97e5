//! Lists: many puts to one peer, or many gets from it, checked as one.

use static_assertions::assert_eq_size;

use super::check_flags;
use super::spread::{LANE_BYTES, Signal, conclude, settle, spread};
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

/// One get of a list. It will never gain a field.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct GetElement {
    /// The local region.
    pub dst: LocalHandle,
    /// Where the bytes go in it.
    pub dst_offset: u64,
    /// The peer's region. All of a list's belong to one peer.
    pub src: RemoteHandle,
    /// Where the bytes are in it.
    pub src_offset: u64,
    /// How many there are. An element of none is checked, and skipped.
    pub bytes: u64,
}

/// An element of either kind of list.
trait Element: Copy {
    const OPCODE: Opcode;

    /// The put between the same two ranges.
    fn as_put(self) -> ListElement;
}

impl Element for ListElement {
    const OPCODE: Opcode = Opcode::Write;

    #[inline(always)]
    fn as_put(self) -> Self {
        self
    }
}

impl Element for GetElement {
    const OPCODE: Opcode = Opcode::Read;

    #[inline(always)]
    fn as_put(self) -> ListElement {
        let Self { dst, dst_offset, src, src_offset, bytes } = self;
        ListElement { dst: src, dst_offset: src_offset, src: dst, src_offset: dst_offset, bytes }
    }
}

impl ListElement {
    /// # Safety
    /// The crate's contract covers the element's handles, and `first` is an import.
    #[inline(always)]
    unsafe fn check(&self, first: &DescriptorSnapshot, opcode: Opcode) -> Result<(), Status> {
        self.dst.check_kind().and(self.src.check_kind())?;
        // SAFETY: the crate's contract, and both `dst` and `first` are imports.
        unsafe {
            let (dst, src) = (self.dst.read().within(first.paths), self.src.read());
            self.check_spans(&dst, &src, opcode).and(dst.check_same_peer(first)).and(dst.check_data_path())
        }
    }

    /// Checks its two ranges, for a put or for the get between them.
    #[inline(always)]
    pub(super) fn check_spans(
        &self,
        remote: &DescriptorSnapshot,
        local: &DescriptorSnapshot,
        opcode: Opcode,
    ) -> Result<(), Status> {
        remote
            .check_same_context(local)
            .and(remote.check_access(self.dst_offset, self.bytes, opcode == Opcode::Write))
            .and(local.check_access(self.src_offset, self.bytes, opcode == Opcode::Read))
            .and(remote.check_apart(self.dst_offset, local, self.src_offset, self.bytes))
    }
}

/// Checks this thread's share of a list, and sets `has_long` if any of its elements is too long for one lane.
///
/// # Safety
/// `elements` has `count` readable elements, at least one, and the crate's contract covers every handle.
#[inline(always)]
unsafe fn check_share<E: Element>(
    team: impl Team,
    (elements, count): (*const E, u32),
    signal: Option<Signal>,
    channel: u32,
    has_long: &mut bool,
) -> Result<(), Status> {
    // SAFETY: the list has `count` elements; the crate's contract covers their handles.
    unsafe {
        let first = (*elements).as_put().dst;
        first.check_kind()?;
        let first = first.read().within(team.paths());
        first.check_live().and(first.check_channel(channel))?;
        if let Some(signal) = signal {
            signal.check(&first)?;
        }
        let mut nth = team.rank();
        while nth < count {
            let element = (*elements.add(nth as usize)).as_put();
            element.check(&first, E::OPCODE)?;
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
    // SAFETY: the caller upholds this function's contract.
    unsafe { post_list(team, (elements, count), signal, channel, flags) }
}

/// Makes `count` gets from one peer, as [`put_list`] makes puts. The bytes are there after a [`flush`](crate::flush).
///
/// # Safety
/// As for [`put_list`].
#[inline(always)]
pub unsafe fn get_list(
    team: impl Team,
    elements: *const GetElement,
    count: u32,
    signal: Option<Signal>,
    channel: u32,
    flags: u32,
) -> Result<(), Status> {
    // SAFETY: the caller upholds this function's contract.
    unsafe { post_list(team, (elements, count), signal, channel, flags) }
}

/// # Safety
/// As for [`put_list`].
#[inline(always)]
unsafe fn post_list<E: Element>(
    team: impl Team,
    (elements, count): (*const E, u32),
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
            if elements.is_null() || !elements.addr().is_multiple_of(align_of::<E>()) {
                return Err(Status::InvalidArgument);
            }
            let mut has_long = false;
            settle(team, check_share(team, (elements, count), signal, channel, &mut has_long))?;
            let sent = spread(
                team,
                count,
                !team.any(has_long),
                (E::OPCODE, channel),
                #[inline(always)]
                |nth| (*elements.add(nth as usize)).as_put(),
            );
            settle(team, sent)?;
            dst = (*elements).as_put().dst;
        } else if signal.is_none() {
            return Ok(());
        }
        conclude(team, dst, signal, channel, flags)
    }
}
