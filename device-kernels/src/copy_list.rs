//! The copies of a host's mapped list, which one kernel makes.
//!
//! That kernel cannot start while others fill the GPU, and those may be waiting for its data. So the host may cancel a
//! launch that has not started, and make the copies in another way. Once one block has started, it would do all the
//! work even if no other ever ran.

use crate::sys::{self, Order, Word32, Word64};
use crate::{LocalHandle, RemoteHandle, Team};

/// A copy is cut into slices that are multiples of this.
const SLICE_BYTES: u64 = 4096;

/// One copy between checked ranges.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
#[allow(missing_docs)]
pub struct CopyElement {
    pub to: u64,
    pub from: u64,
    pub bytes: u64,
}

/// One page of a prepared list.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Page {
    /// The words of the handle of its region or import.
    handle: [u64; 2],
    /// Where it is in that.
    pub offset: u64,
    /// Its length.
    pub bytes: u64,
    /// Where the GPU's threads have it mapped, if they do.
    pub address: u64,
}

impl Page {
    /// A page of a local region.
    pub fn local(LocalHandle { descriptor, tag }: LocalHandle, offset: u64, bytes: u64, address: u64) -> Self {
        Self { handle: [descriptor, tag], offset, bytes, address }
    }

    /// A page of an import.
    pub fn remote(RemoteHandle { descriptor, tag }: RemoteHandle, offset: u64, bytes: u64, address: u64) -> Self {
        Self { handle: [descriptor, tag], offset, bytes, address }
    }

    /// Its handle, if it is a local region's.
    #[inline(always)]
    pub fn local_handle(&self) -> LocalHandle {
        LocalHandle { descriptor: self.handle[0], tag: self.handle[1] }
    }

    /// Its handle, if it is an import's.
    #[inline(always)]
    pub fn remote_handle(&self) -> RemoteHandle {
        RemoteHandle { descriptor: self.handle[0], tag: self.handle[1] }
    }
}

/// Pages of a prepared list, chosen by an array of indices.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct PageSelection {
    pub pages: *const Page,
    pub page_count: u32,
    pub indices: *const u32,
}

impl PageSelection {
    /// For a list that has no pages.
    pub const NONE: Self = Self { pages: core::ptr::null(), page_count: 0, indices: core::ptr::null() };

    /// The `nth` chosen page, or null if its index is past the list's end.
    ///
    /// # Safety
    /// There are more than `nth` indices.
    #[inline(always)]
    pub(crate) unsafe fn page(&self, nth: u32) -> *const Page {
        // SAFETY: the caller upholds this function's contract.
        let index = unsafe { *self.indices.add(nth as usize) };
        if index < self.page_count { self.pages.wrapping_add(index as usize) } else { core::ptr::null() }
    }
}

/// Checked copies, in one of three forms: an array, pairs of pages, or equal elements at equal distances.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct CopyList {
    /// The array, or null.
    pub elements: *const CopyElement,
    /// The destinations' pages, or [`PageSelection::NONE`].
    pub to: PageSelection,
    /// The sources' pages.
    pub from: PageSelection,
    /// With neither, the first element.
    pub first: CopyElement,
    /// The distances from each destination and source to the next.
    pub strides: [u64; 2],
    /// How many copies there are.
    pub count: u32,
    /// Each is cut into 2 to this power slices.
    pub slices_log2: u32,
}

/// Where a slice of `bytes` starts, and its length, which may be 0. `item` counts all elements' slices.
#[inline(always)]
pub(crate) fn slice_of(item: u32, slices_log2: u32, bytes: u64) -> (u64, u64) {
    let each = ((bytes >> slices_log2) | (SLICE_BYTES - 1)).wrapping_add(1);
    let start = each.wrapping_mul(u64::from(item & ((1 << slices_log2) - 1))).min(bytes);
    (start, each.min(bytes - start))
}

/// How far a launch has come.
#[allow(missing_docs)]
pub mod launch_state {
    pub const QUEUED: u32 = 0;
    pub const STARTED: u32 = 1;
    pub const DONE: u32 = 2;
    /// It was cancelled in time, and copies nothing.
    pub const DECLINED: u32 = 3;
}

/// What the host and one launch share, in pinned memory.
#[repr(C, align(64))]
#[derive(Default)]
pub struct LaunchWords {
    /// A [`launch_state`], which the kernel writes.
    pub state: Word32,
    is_cancelled: Word32,
}

#[cfg(not(target_arch = "nvptx64"))]
impl LaunchWords {
    /// Readies the words for a launch. The last one that used them is done or has declined.
    pub fn reset(&self) {
        self.state.store(launch_state::QUEUED, Order::SysRelaxed);
        self.is_cancelled.store(0, Order::SysRelaxed);
    }

    /// Asks the launch to copy nothing. If this returns true it will not; otherwise its state will tell.
    pub fn cancel(&self) -> bool {
        self.is_cancelled.store(1, Order::SysRelaxed);
        // Pairs with the fence in `may_start`: either that sees the request, or this sees the start.
        sys::fence_seq_cst();
        self.state.load(Order::SysRelaxed) == launch_state::QUEUED
    }
}

/// What the blocks of a launch share, in the GPU's memory. It is zeros between launches.
#[repr(C)]
#[derive(Default)]
pub struct CopyCounters {
    /// The slices that have been taken, and those that are finished.
    taken: Word64,
    finished: Word64,
    /// 0, `DECIDING`, or the [`launch_state`] that the first block has chosen.
    verdict: Word32,
    blocks_ended: Word32,
}

impl CopyCounters {
    /// Whether the launch is to copy. One thread of each block calls this, and all get the same answer.
    #[inline(always)]
    pub fn may_start(&self, words: &LaunchWords) -> bool {
        const DECIDING: u32 = u32::MAX;
        let mut verdict = self.verdict.compare_swap(0, DECIDING, Order::Relaxed);
        if verdict == 0 {
            words.state.store(launch_state::STARTED, Order::SysRelaxed);
            // Pairs with the fence in `cancel`. It also puts this store ahead of another block's store of `DONE`.
            sys::fence_seq_cst();
            verdict = launch_state::STARTED;
            if words.is_cancelled.load(Order::SysRelaxed) != 0 {
                verdict = launch_state::DECLINED;
                words.state.store(verdict, Order::SysRelaxed);
            }
            self.verdict.store(verdict, Order::Relaxed);
        }
        // The thread that decides is running, and waits for nothing.
        while verdict == DECIDING {
            sys::pause(0);
            verdict = self.verdict.load(Order::Relaxed);
        }
        verdict == launch_state::STARTED
    }

    /// One thread of each block calls this last. The last of all clears the counters for the next launch.
    #[inline(always)]
    pub fn end_block(&self, blocks: u32) {
        // The two fences order every block's use of the counters before the clearing.
        sys::fence(false);
        if self.blocks_ended.fetch_add(1, Order::Relaxed) + 1 == blocks {
            sys::fence(false);
            self.taken.store(0, Order::Relaxed);
            self.finished.store(0, Order::Relaxed);
            self.verdict.store(0, Order::Relaxed);
            self.blocks_ended.store(0, Order::Relaxed);
        }
    }
}

impl CopyList {
    /// One of the copies.
    ///
    /// # Safety
    /// `nth` is below the count, and the caller can read the list's arrays, whose indices are checked.
    #[inline(always)]
    pub unsafe fn element(&self, nth: u32) -> CopyElement {
        // SAFETY: the caller upholds this function's contract.
        unsafe {
            if !self.elements.is_null() {
                return *self.elements.add(nth as usize);
            }
            if !self.to.pages.is_null() {
                let (to, from) = (&*self.to.page(nth), &*self.from.page(nth));
                return CopyElement { to: to.address, from: from.address, bytes: to.bytes };
            }
        }
        let CopyElement { to, from, bytes } = self.first;
        CopyElement { to: to + u64::from(nth) * self.strides[0], from: from + u64::from(nth) * self.strides[1], bytes }
    }

    /// Copies slices until none is left. The team that finishes the last tells the host. Nothing of the list is read
    /// after that, so the host may then reuse it.
    ///
    /// # Safety
    /// As for [`CopyList::element`], and the ranges are valid. There is a copy, and the slices number under 2^32.
    #[inline(always)]
    pub unsafe fn copy_slices(&self, team: impl Team, counters: &CopyCounters, words: &LaunchWords) {
        let (slices, mut mine) = (u64::from(self.count << self.slices_log2), 0);
        loop {
            let item = team.share_wide(if team.leads() { counters.taken.fetch_add(1, Order::Relaxed) } else { 0 });
            if item >= slices {
                break;
            }
            // SAFETY: the item is below the count of slices, and a slice lies within its element.
            unsafe {
                let CopyElement { to, from, bytes } = self.element(item as u32 >> self.slices_log2);
                let (start, bytes) = slice_of(item as u32, self.slices_log2, bytes);
                _ = team.copy(to + start, from + start, bytes);
            }
            mine += 1;
        }
        team.sync();
        if team.leads() & (mine != 0) {
            // Pairs with the fence below, in the team that finishes last.
            sys::fence(false);
            if counters.finished.fetch_add(mine, Order::Relaxed) + mine == slices {
                // Pairs with the host's acquire of the state: every team's bytes are in place.
                sys::fence(true);
                words.state.store(launch_state::DONE, Order::SysRelaxed);
            }
        }
    }
}
