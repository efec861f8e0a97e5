//! The tables behind the handles of groups and windows. Each is a region of its own: for a group, a [`BarrierState`]
//! and then a [`Member`] for each rank; for a window, the members alone.

use crate::sys::Word64;
use crate::{GroupHandle, LocalHandle, PeerHandle, RemoteHandle, Status};

/// How many numbered barriers a group has for its kernels.
pub const BARRIERS: u32 = 1024;

/// Each word slows loom.
const STEP_WORDS: usize = if cfg!(loom) { 1 } else { BARRIERS as usize };

/// This rank's state in a group's barriers.
#[repr(C)]
pub struct BarrierState {
    /// For each number: `[barriers finished:62][arrival signalled to every rank][a team is in the barrier]`.
    pub steps: [Word64; STEP_WORDS],
    /// A signal for each number and, within that, each rank: the last barrier that the rank has reached.
    pub arrivals: *const Word64,
    /// This rank's number.
    pub rank: u64,
}

/// One rank of a group or a window, this one included.
#[repr(C, align(16))]
#[derive(Clone, Copy)]
pub struct Member {
    /// The connection to it.
    pub peer: PeerHandle,
    /// Its part of the window, or its [`BarrierState::arrivals`].
    pub remote: RemoteHandle,
}

/// Where the members start in a group's region.
pub const MEMBERS_OFFSET: u64 = size_of::<BarrierState>().next_multiple_of(align_of::<Member>()) as u64;

/// The members of a live group or window.
#[derive(Clone, Copy)]
pub(crate) struct Members {
    first: u64,
    pub size: u32,
}

impl Members {
    /// Those that fill a live table of `length` at `address`, from `offset` on.
    #[inline(always)]
    pub fn new(address: u64, length: u64, offset: u64) -> Self {
        Self { first: address + offset, size: ((length - offset) / size_of::<Member>() as u64) as u32 }
    }

    /// # Safety
    /// The crate's contract covers the handle.
    #[inline(always)]
    pub unsafe fn of_window(window: WindowHandle) -> Result<Self, Status> {
        window.members.check_kind()?;
        // SAFETY: the caller upholds this function's contract.
        let table = unsafe { window.members.read() };
        table.check_live().map(|()| Self::new(table.span(0).address, table.length(), 0))
    }

    /// # Safety
    /// `rank` is below the size, and the table is still live.
    #[inline(always)]
    pub unsafe fn at(self, rank: u32) -> Member {
        // SAFETY: the caller upholds this function's contract.
        unsafe { *(self.first as *const Member).add(rank as usize) }
    }
}

/// Names a window: one region on each rank of a group. Opaque; all zeros is no window. It may be copied freely and used
/// from any thread, but not after its context has been destroyed.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct WindowHandle {
    members: GroupHandle,
    local: LocalHandle,
    pointer: u64,
    rank: u32,
    size: u32,
}

/// The handle of a window with this table, whose own part is `local`, at `pointer`.
pub fn window_handle(members: GroupHandle, local: LocalHandle, pointer: u64, rank: u32, size: u32) -> WindowHandle {
    WindowHandle { members, local, pointer, rank, size }
}

impl WindowHandle {
    /// This rank's number.
    #[inline(always)]
    pub fn rank(self) -> u32 {
        self.rank
    }

    /// How many ranks there are.
    #[inline(always)]
    pub fn size(self) -> u32 {
        self.size
    }

    /// This rank's part.
    #[inline(always)]
    pub fn local(self) -> LocalHandle {
        self.local
    }

    /// The first byte of this rank's part. It is valid until the window is destroyed.
    #[inline(always)]
    pub fn pointer(self) -> *mut u8 {
        self.pointer as *mut u8
    }

    /// # Safety
    /// See [the crate's contract](crate#safety).
    #[inline(always)]
    unsafe fn member(self, rank: u32) -> Option<Member> {
        // SAFETY: the caller upholds this function's contract, and `rank` is checked.
        unsafe { Members::of_window(self).ok().filter(|members| rank < members.size).map(|members| members.at(rank)) }
    }

    /// A rank's part, this rank's too. Past the last rank it is no import, and for a stale window a stale one.
    ///
    /// # Safety
    /// See [the crate's contract](crate#safety).
    #[inline(always)]
    pub unsafe fn at(self, rank: u32) -> RemoteHandle {
        // SAFETY: the caller upholds this function's contract.
        if let Some(member) = unsafe { self.member(rank) } { member.remote } else { self.members.no_import() }
    }

    /// The connection to a rank. Past the last rank it is no peer, and for a stale window a stale one.
    ///
    /// # Safety
    /// See [the crate's contract](crate#safety).
    #[inline(always)]
    pub unsafe fn peer(self, rank: u32) -> PeerHandle {
        // SAFETY: the caller upholds this function's contract.
        if let Some(member) = unsafe { self.member(rank) } { member.peer } else { self.members.no_peer() }
    }
}
