//! What lists and strided puts share: dividing the elements among a team, and the signal after the last one.

use super::atomic::{SignalOp, signal};
use super::transfer::transfer;
use super::{DEFER, rings_db};
use crate::copy_list::slice_of;
use crate::descriptor::DescriptorSnapshot;
use crate::wqe::Opcode;
use crate::{ListElement, RemoteHandle, Status, Team, Warp};

/// One lane puts an element of up to this length, and a whole warp puts a longer one.
pub(super) const LANE_BYTES: u64 = 64;
const WARP_LOG2: u32 = 5;

/// One update of a peer's signal, which is seen only after the last byte of the put that carries it.
#[derive(Clone, Copy, Debug)]
pub struct Signal {
    /// The import that holds the signal, of the same peer as the data.
    pub remote: RemoteHandle,
    /// Where the signal is in it.
    pub offset: u64,
    /// How it changes.
    pub op: SignalOp,
    /// What is stored or added.
    pub value: u64,
}

impl Signal {
    /// # Safety
    /// The crate's contract covers the handle.
    #[inline(always)]
    pub(super) unsafe fn check(&self, data: &DescriptorSnapshot) -> Result<(), Status> {
        self.remote.check_kind()?;
        // SAFETY: the crate's contract covers the handle, and both descriptors are imports.
        unsafe {
            let word = self.remote.read().within(data.paths);
            word.check_word(self.offset, true).and(word.check_same_peer(data)).and(word.check_word_path())
        }
    }
}

/// The lanes that put one element together: a warp, or a single lane.
#[derive(Clone, Copy)]
struct Tile {
    warp: Warp,
    /// A single lane skips warp instructions: with a different mask in each lane, they would run one lane at a time.
    is_one_lane: bool,
}

impl crate::team::Sealed for Tile {}

impl Team for Tile {
    // Single lanes that arrive together can then reserve their slots with one atomic.
    const ALONE: bool = true;
    const IS_THREAD: bool = false;

    #[inline(always)]
    fn rank(self) -> u32 {
        self.warp.rank()
    }

    #[inline(always)]
    fn size(self) -> u32 {
        self.warp.size()
    }

    #[inline(always)]
    fn sync(self) {
        if !self.is_one_lane {
            self.warp.sync();
        }
    }

    #[inline(always)]
    fn any(self, vote: bool) -> bool {
        if self.is_one_lane { vote } else { self.warp.any(vote) }
    }

    #[inline(always)]
    fn share(self, value: u32) -> u32 {
        if self.is_one_lane { value } else { self.warp.share(value) }
    }

    #[inline(always)]
    fn agree(self, checked: Result<(), Status>) -> Result<(), Status> {
        if self.is_one_lane { checked } else { self.warp.agree(checked) }
    }

    #[inline(always)]
    unsafe fn copy(self, to: u64, from: u64, bytes: u64) -> Result<(), Status> {
        // SAFETY: the caller upholds this function's contract.
        unsafe { self.warp.copy(to, from, bytes) }
    }

    #[inline(always)]
    unsafe fn copy_in_few_registers(self, to: u64, from: u64, bytes: u64, is_aligned: bool) -> Result<(), Status> {
        // SAFETY: the caller upholds this function's contract.
        unsafe { self.warp.copy_in_few_registers(to, from, bytes, is_aligned) }
    }
}

/// One tile's share of a team's work items. An item is a slice of an element.
#[derive(Clone, Copy, Debug)]
struct WorkRange {
    first: u32,
    step: u32,
    end: u32,
    slices_log2: u32,
}

impl WorkRange {
    /// The share of the tile that has the thread ranks `tile` in a team of `size`. No tile is wider than
    /// `1 << width_log2`.
    ///
    /// A tile gets work if it contains a rank that is a multiple of that width. It contains at most one, whichever
    /// threads have exited.
    #[inline(always)]
    fn new(tile: core::ops::Range<u32>, size: u32, width_log2: u32, count: u32) -> Self {
        let workers_below = |rank: u32| (rank + (1 << width_log2) - 1) >> width_log2;
        let (worker, workers) = (workers_below(tile.start), workers_below(size));
        let count_log2 = u32::BITS - count.saturating_sub(1).leading_zeros();
        let slices_log2 = (31 - (workers | 1).leading_zeros()).saturating_sub(count_log2);
        let end = if worker == workers_below(tile.end) { 0 } else { count << slices_log2 };
        Self { first: worker, step: workers, end, slices_log2 }
    }

    /// Where an item's slice starts in an element of `bytes`, and its length, which may be 0.
    #[inline(always)]
    fn slice(&self, item: u32, bytes: u64) -> (u64, u64) {
        slice_of(item, self.slices_log2, bytes)
    }
}

/// Puts or gets `count` checked elements, deferred. Returns this thread's outcome, with the team not synchronised.
///
/// # Safety
/// The crate's contract covers the elements, and the team is synchronised.
#[inline(always)]
pub(super) unsafe fn spread<T: Team>(
    team: T,
    count: u32,
    are_short: bool,
    (opcode, channel): (Opcode, u32),
    element: impl Fn(u32) -> ListElement,
) -> Result<(), Status> {
    if T::ALONE {
        // SAFETY: the caller upholds this function's contract.
        return unsafe { post_items(team, WorkRange::new(0..1, 1, 0, count), (opcode, channel), element) };
    }
    // SAFETY: the whole team is here, with equal arguments.
    let warp = if are_short { Warp::own_lane() } else { unsafe { Warp::live() } };
    let tile = Tile { warp, is_one_lane: are_short };
    let first = team.rank() - tile.rank();
    let work_range =
        WorkRange::new(first..first + tile.size(), team.size(), if are_short { 0 } else { WARP_LOG2 }, count);
    // SAFETY: the caller upholds this function's contract.
    unsafe { post_items(tile.with_paths(team.paths()), work_range, (opcode, channel), element) }
}

/// # Safety
/// The crate's contract covers the elements, and every thread of the tile calls with equal arguments.
#[inline(always)]
unsafe fn post_items(
    tile: impl Team,
    work_range: WorkRange,
    (opcode, channel): (Opcode, u32),
    element: impl Fn(u32) -> ListElement,
) -> Result<(), Status> {
    let mut item = work_range.first;
    while item < work_range.end {
        let ListElement { dst, dst_offset, src, src_offset, bytes } = element(item >> work_range.slices_log2);
        let (start, bytes) = work_range.slice(item, bytes);
        if bytes != 0 {
            let (there, here) = (dst_offset.wrapping_add(start), src_offset.wrapping_add(start));
            // SAFETY: the caller upholds this function's contract.
            unsafe { transfer(tile, opcode, (dst, there), (src, here), bytes, channel, DEFER) }?;
        }
        item = item.saturating_add(work_range.step);
    }
    Ok(())
}

/// Synchronises the team, and gives all of it the failure with the lowest number that any thread has.
#[inline(always)]
pub(super) fn settle<T: Team>(team: T, mine: Result<(), Status>) -> Result<(), Status> {
    team.sync();
    if T::ALONE || !team.any(mine.is_err()) {
        return mine;
    }
    let mut code = 1;
    while !team.any(Status::of(mine) as u32 == code) {
        code += 1;
    }
    Err(Status::from_code(code))
}

/// Sends the signal after the elements. With no signal, rings the doorbell for them unless `flags` defers that.
///
/// # Safety
/// The crate's contract covers the handles. `flags` are checked, and with no signal so are `dst` and `channel`.
#[inline(always)]
pub(super) unsafe fn conclude(
    team: impl Team,
    dst: RemoteHandle,
    update: Option<Signal>,
    channel: u32,
    flags: u32,
) -> Result<(), Status> {
    if let Some(Signal { remote, offset, op, value }) = update {
        // SAFETY: the caller upholds this function's contract.
        return unsafe { signal(team, op.into(), (remote, offset), value, channel, flags) };
    }
    team.by_leader(
        #[inline(always)]
        || {
            // SAFETY: the caller has checked `dst` and `channel`, and `check_live` finds the import still live.
            let queue = unsafe {
                let dst = dst.read();
                dst.check_live()?;
                dst.queue(channel)
            };
            queue.check()?;
            if rings_db(flags) && queue.has_backlog() { queue.publish() } else { Ok(()) }
        },
    )
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::vec::Vec;

    use super::*;

    /// Each tile's slices as (element, start, length), for a team whose tiles have these sizes.
    fn slices_by_tile(tiles: &[u32], width_log2: u32, count: u32, bytes: u64) -> Vec<Vec<(u32, u64, u64)>> {
        let work_range_of = |tile: usize| {
            let first: u32 = tiles[..tile].iter().sum();
            let work_range = WorkRange::new(first..first + tiles[tile], tiles.iter().sum(), width_log2, count);
            let items = (work_range.first..work_range.end).step_by(work_range.step as usize);
            let slices = items.map(|item| (item >> work_range.slices_log2, work_range.slice(item, bytes)));
            slices.map(|(element, (start, bytes))| (element, start, bytes)).filter(|slice| slice.2 != 0).collect()
        };
        (0..tiles.len()).map(work_range_of).collect()
    }

    #[test]
    fn every_byte_goes_to_one_tile_whichever_threads_have_exited() {
        let warps: [&[u32]; 7] = [&[1], &[32], &[32; 32], &[32, 1], &[1; 4], &[31, 31, 31, 7], &[16, 32, 8, 32, 32]];
        let teams = warps.into_iter().map(|tiles| (tiles, WARP_LOG2)).chain([(&[1; 100][..], 0), (&[1], 0)]);
        for (tiles, width_log2) in teams {
            for (count, bytes) in [0, 1, 2, 3, 5, 33, 257].into_iter().flat_map(|count| {
                [1, 4095, 4096, 4097, 8192, 131_071, 131_073, (1 << 32) + 1].map(|bytes| (count, bytes))
            }) {
                let mut slices = slices_by_tile(tiles, width_log2, count, bytes).concat();
                slices.sort_unstable();
                let mut next = (0, 0);
                for (element, start, length) in slices {
                    assert_eq!((element, start), next, "{count} of {bytes} among {tiles:?}");
                    next = if start + length == bytes { (element + 1, 0) } else { (element, start + length) };
                }
                assert_eq!(next, (count, 0), "{count} of {bytes} among {tiles:?}");
            }
        }
    }

    #[test]
    fn every_warp_of_a_block_has_work() {
        assert!(slices_by_tile(&[32; 32], WARP_LOG2, 256, 32 << 10).iter().all(|slices| slices.len() == 8));
        assert!(slices_by_tile(&[32; 32], WARP_LOG2, 2, 64 << 20).iter().all(|slices| slices.len() == 1));
    }
}
