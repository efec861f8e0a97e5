//! Cooperative groups of threads: a thread, a warp or a block.

use crate::copy::{self, CopyShare};
use crate::sys::{self, BlockBarrier, BlockScratch, join, split};
use crate::{PathSet, Status, WithPaths};

/// Keeps [`Team`] to peal's own crates, which rely on all that an implementation does.
pub trait Sealed {}

impl Sealed for Thread {}
impl Sealed for Warp {}
impl Sealed for Block {}
impl<T, const LOADS_ALONE: usize> Sealed for Posting<T, LOADS_ALONE> {}

/// A cooperative group of threads, like NCCL's `ncclCoop`, and not a set of ranks.
///
/// Its threads make one call together: a [`Thread`], a [`Warp`], or a [`Block`] or its warpgroup. Only peal implements it.
pub trait Team: Copy + Sealed {
    /// Whether each thread calls for itself, so that lanes may arrive with different arguments.
    #[doc(hidden)]
    const ALONE: bool;
    /// Whether it never has more than one thread.
    #[doc(hidden)]
    const IS_THREAD: bool = Self::ALONE;
    /// Whether it is a block or a warpgroup.
    #[doc(hidden)]
    const IS_BLOCK: bool = false;
    /// The 16-byte loads that each thread keeps in flight during a copy.
    #[doc(hidden)]
    const LOADS_IN_FLIGHT: usize = 4;
    /// Whether the threads can address every region. A host thread cannot address a GPU's.
    #[doc(hidden)]
    const ADDRESSES_MEMORY: bool = true;

    /// The calling thread's index in the team, from 0.
    fn rank(self) -> u32;
    /// How many threads the team has.
    fn size(self) -> u32;
    /// Waits for the whole team, and orders its memory accesses.
    fn sync(self);
    /// Whether any thread passes true.
    #[doc(hidden)]
    fn any(self, vote: bool) -> bool;
    /// The leader's `value`.
    #[doc(hidden)]
    fn share(self, value: u32) -> u32;

    /// The same threads, whose operations are compiled only for `paths`. It should be a constant.
    #[inline(always)]
    fn with_paths(self, paths: PathSet) -> WithPaths<Self> {
        WithPaths { team: self, paths }
    }

    /// The paths that its operations can take.
    #[doc(hidden)]
    #[inline(always)]
    fn paths(self) -> PathSet {
        PathSet::All
    }

    /// Synchronises the team at the start of an operation, unless making the team has just done that.
    #[doc(hidden)]
    #[inline(always)]
    fn enter(self) {
        self.sync();
    }

    /// Synchronises the team, and says whether any thread passes true.
    #[doc(hidden)]
    #[inline(always)]
    fn sync_any(self, vote: bool) -> bool {
        self.sync();
        self.any(vote)
    }

    /// Synchronises the team, and says whether all of its threads are there and pass true.
    #[doc(hidden)]
    #[inline(always)]
    fn sync_all(self, vote: bool) -> bool {
        !self.sync_any(!vote)
    }

    /// The leader's `value`.
    #[doc(hidden)]
    #[inline(always)]
    fn share_wide(self, value: u64) -> u64 {
        let [low, high] = split(value);
        join(self.share(low), self.share(high))
    }

    /// Synchronises the team, and gives it the leader's `value`, if that passes true. The other threads pass false. With
    /// an `Option` as the argument, LLVM would copy the vote into both of the branches that make it.
    #[doc(hidden)]
    #[inline(always)]
    fn sync_and_share(self, has_value: bool, value: u64) -> Option<u64> {
        if self.sync_any(has_value) { Some(self.share_wide(value)) } else { None }
    }

    /// Whether the caller acts for the team: its rank is 0.
    #[inline(always)]
    fn leads(self) -> bool {
        self.rank() == 0
    }

    /// Copies into or out of mapped memory.
    ///
    /// # Safety
    /// Both ranges are valid and do not overlap, and the whole team calls.
    #[doc(hidden)]
    #[inline(always)]
    unsafe fn copy(self, to: u64, from: u64, bytes: u64) -> Result<(), Status> {
        // SAFETY: the caller passes two valid ranges.
        unsafe { copy::copy(CopyShare::of(self), Self::LOADS_IN_FLIGHT, to, from, bytes) };
        Ok(())
    }

    /// Like `copy`, with few loads in flight. With `is_aligned`, it has no code for any other alignment.
    ///
    /// # Safety
    /// As for `copy`. With `is_aligned`, both addresses and `bytes` are multiples of 16.
    #[doc(hidden)]
    #[inline(always)]
    unsafe fn copy_in_few_registers(self, to: u64, from: u64, bytes: u64, is_aligned: bool) -> Result<(), Status> {
        // SAFETY: the caller passes two valid ranges.
        unsafe {
            if !Self::ADDRESSES_MEMORY {
                return self.copy(to, from, bytes);
            }
            copy::copy_as(is_aligned, CopyShare::of(self), Self::LOADS_IN_FLIGHT, to, from, bytes);
        }
        Ok(())
    }

    /// Copies into staging, which has the source's alignment.
    ///
    /// # Safety
    /// As for `copy`, and `to` and `from` are equal modulo 16.
    #[doc(hidden)]
    #[inline(always)]
    unsafe fn stage(self, to: u64, from: u64, bytes: u32) -> Result<(), Status> {
        // SAFETY: the caller passes two valid ranges.
        unsafe { copy::copy_congruent(CopyShare::of(self), Self::LOADS_IN_FLIGHT, to, from, bytes) };
        Ok(())
    }

    /// Writes the low `bytes` of `value` to mapped memory.
    ///
    /// # Safety
    /// The range is valid.
    #[doc(hidden)]
    #[inline(always)]
    unsafe fn write_value(self, to: u64, value: u64, bytes: u32) -> Result<(), Status> {
        // SAFETY: the caller passes a valid range.
        unsafe { copy::write_value(to, value, bytes) };
        Ok(())
    }

    /// Runs `work` in the leader, then synchronises the team and gives it the result.
    #[doc(hidden)]
    #[inline(always)]
    fn by_leader(self, work: impl FnOnce() -> Result<(), Status>) -> Result<(), Status> {
        let status = if self.leads() { Status::of(work()) } else { Status::Ok };
        self.sync();
        Status::from_code(self.share(status as u32)).into_result()
    }

    /// Fails in every thread if the check failed in one: a handle may go stale between two threads' checks.
    #[doc(hidden)]
    #[inline(always)]
    fn agree(self, checked: Result<(), Status>) -> Result<(), Status> {
        if Self::ALONE || !self.any(checked.is_err()) {
            return checked;
        }
        let status = checked.err().unwrap_or(Status::StaleHandle);
        Err(Status::from_code(self.share(status as u32)))
    }
}

/// One thread on its own. Lanes of a warp may call with any mix of arguments, or not at all.
#[derive(Clone, Copy, Debug)]
pub struct Thread;

impl Team for Thread {
    const ALONE: bool = true;

    #[inline(always)]
    fn rank(self) -> u32 {
        0
    }

    #[inline(always)]
    fn size(self) -> u32 {
        1
    }

    #[inline(always)]
    fn sync(self) {}

    #[inline(always)]
    fn any(self, vote: bool) -> bool {
        vote
    }

    #[inline(always)]
    fn share(self, value: u32) -> u32 {
        value
    }
}

/// Lanes of one warp.
#[derive(Clone, Copy, Debug)]
pub struct Warp {
    lanes: u32,
}

impl Warp {
    /// All 32 lanes.
    pub(crate) const WHOLE: Self = Self { lanes: u32::MAX };

    #[inline(always)]
    pub(crate) fn is_whole(self) -> bool {
        self.lanes == Self::WHOLE.lanes
    }

    /// The lanes of the caller's warp that have not exited.
    ///
    /// # Safety
    /// All of them call, and then make each call that takes the team together.
    #[inline(always)]
    pub unsafe fn live() -> Self {
        Self { lanes: sys::ballot(u32::MAX, true) }
    }

    /// The caller's lane, and no other.
    #[inline(always)]
    pub(crate) fn own_lane() -> Self {
        Self { lanes: sys::lanes_below().wrapping_add(1) }
    }

    /// The lanes that happen to arrive together.
    #[inline(always)]
    pub(crate) fn arriving() -> Self {
        Self { lanes: sys::active_lanes() }
    }

    #[inline(always)]
    pub(crate) fn is_one_lane(self) -> bool {
        self.lanes & self.lanes.wrapping_sub(1) == 0
    }

    /// Those of its lanes that pass the same `value` as the caller.
    #[inline(always)]
    pub(crate) fn with(self, value: u64) -> Self {
        Self { lanes: sys::matching_lanes(self.lanes, value) }
    }
}

impl Team for Warp {
    const ALONE: bool = false;

    #[inline(always)]
    fn rank(self) -> u32 {
        (self.lanes & sys::lanes_below()).count_ones()
    }

    #[inline(always)]
    fn size(self) -> u32 {
        self.lanes.count_ones()
    }

    #[inline(always)]
    fn sync(self) {
        sys::sync_lanes(self.lanes);
    }

    #[inline(always)]
    fn any(self, vote: bool) -> bool {
        sys::ballot(self.lanes, vote) != 0
    }

    #[inline(always)]
    fn share(self, value: u32) -> u32 {
        sys::from_lowest_lane(self.lanes, value)
    }

    #[inline(always)]
    unsafe fn copy(self, to: u64, from: u64, bytes: u64) -> Result<(), Status> {
        let share = CopyShare::of(self);
        // SAFETY: the caller passes two valid ranges.
        unsafe {
            if self.is_whole() {
                // With a constant stride the loads share one address, which leaves registers for more of them.
                copy::copy(CopyShare { size: u32::BITS, ..share }, copy::MOST_LOADS_IN_FLIGHT, to, from, bytes);
            } else {
                copy::copy(share, Self::LOADS_IN_FLIGHT, to, from, bytes);
            }
        }
        Ok(())
    }

    #[inline(always)]
    unsafe fn copy_in_few_registers(self, to: u64, from: u64, bytes: u64, is_aligned: bool) -> Result<(), Status> {
        let share = CopyShare::of(self);
        // SAFETY: the caller passes two valid ranges.
        unsafe {
            if self.is_whole() {
                copy::copy_as(
                    is_aligned,
                    CopyShare { size: u32::BITS, ..share },
                    Self::LOADS_IN_FLIGHT,
                    to,
                    from,
                    bytes,
                );
            } else {
                copy::copy_as(is_aligned, share, 1, to, from, bytes);
            }
        }
        Ok(())
    }
}

/// The threads of one block, or of one of its warpgroups. Its calls use a few bytes of shared memory.
#[derive(Clone, Copy, Debug)]
pub struct Block {
    rank: u32,
    size: u32,
    barrier: BlockBarrier,
    scratch: BlockScratch,
    /// Whether it serves one call, and was synchronised when it was made for that.
    is_synced: bool,
}

impl Block {
    /// The threads of the caller's block that have not exited. They use barrier 0, as `__syncthreads` does.
    ///
    /// # Safety
    /// All of them call, and then make each call that takes the team together.
    #[inline(always)]
    pub unsafe fn live() -> Self {
        let (index, launched) = sys::block_position();
        let (barrier, scratch) = (BlockBarrier::WHOLE_BLOCK, BlockScratch::here(0));
        let size = barrier.count(true);
        let mut rank = index;
        if size != launched {
            // SAFETY: the whole block is here.
            rank = unsafe { Warp::live() }.rank();
            let mut warp = 0;
            while warp * 32 < launched {
                let live = barrier.count(index / 32 == warp);
                rank += if warp < index / 32 { live } else { 0 };
                warp += 1;
            }
        }
        Self { rank, size, barrier, scratch, is_synced: false }
    }

    /// [`Block::live`] for the one call that comes next.
    ///
    /// # Safety
    /// As for that.
    #[cfg(all(target_arch = "nvptx64", feature = "c-api"))]
    #[inline(always)]
    pub(crate) unsafe fn for_one_call() -> Self {
        // SAFETY: the caller upholds this function's contract.
        Self { is_synced: true, ..unsafe { Self::live() } }
    }

    /// All the threads with which the caller's block was launched, which takes no barrier to find. If some have exited,
    /// `sync_all` is false, and there may be no leader.
    ///
    /// # Safety
    /// As for [`Block::live`]. The call that takes it copes with that.
    #[cfg(all(target_arch = "nvptx64", feature = "c-api"))]
    #[inline(always)]
    pub(crate) unsafe fn launched() -> Self {
        let (rank, size) = sys::block_position();
        Self { rank, size, barrier: BlockBarrier::WHOLE_BLOCK, scratch: BlockScratch::here(0), is_synced: false }
    }

    /// The caller's warpgroup: 128 threads that start at a multiple of 128 in the block, or as many as are left.
    /// Warpgroup *n* uses barrier 15 - *n*.
    ///
    /// # Safety
    /// All of them call, and then make each call that takes the team together. No other threads use that barrier
    /// meanwhile.
    #[inline(always)]
    pub unsafe fn warpgroup() -> Self {
        const THREADS: u32 = 128;
        let (index, launched) = sys::block_position();
        let (number, rank) = (index / THREADS, index % THREADS);
        let size = (launched - number * THREADS).min(THREADS);
        let barrier = BlockBarrier { id: 15 - number, threads: size.next_multiple_of(32) };
        Self { rank, size, barrier, scratch: BlockScratch::here(number), is_synced: false }
    }
}

impl Team for Block {
    const ALONE: bool = false;
    const IS_BLOCK: bool = true;

    #[inline(always)]
    fn rank(self) -> u32 {
        self.rank
    }

    #[inline(always)]
    fn size(self) -> u32 {
        self.size
    }

    #[inline(always)]
    fn sync(self) {
        self.barrier.sync();
    }

    #[inline(always)]
    fn enter(self) {
        if !self.is_synced {
            self.sync();
        }
    }

    #[inline(always)]
    fn any(self, vote: bool) -> bool {
        self.barrier.count(vote) != 0
    }

    #[inline(always)]
    fn sync_any(self, vote: bool) -> bool {
        self.any(vote)
    }

    #[inline(always)]
    fn sync_all(self, vote: bool) -> bool {
        self.barrier.count(vote) == self.size
    }

    #[inline(always)]
    fn share(self, value: u32) -> u32 {
        self.scratch.share(self.barrier, self.leads(), value).0
    }

    #[inline(always)]
    fn sync_and_share(self, has_value: bool, value: u64) -> Option<u64> {
        let (shared, is_shared) = self.scratch.share_wide(self.barrier, has_value, value);
        is_shared.then_some(shared)
    }

    #[inline(always)]
    fn share_wide(self, value: u64) -> u64 {
        self.scratch.share_wide(self.barrier, self.leads(), value).0
    }

    #[inline(always)]
    unsafe fn stage(self, to: u64, from: u64, bytes: u32) -> Result<(), Status> {
        // Two loads a thread cover a chunk in a block of 256, and more would take the post past 64 registers.
        // SAFETY: the caller passes two valid ranges.
        unsafe { copy::copy_congruent(CopyShare::of(self), 2, to, from, bytes) };
        Ok(())
    }
}

/// A team that waits in the middle of a post. The post's registers are still live, so it applies the inbox with fewer
/// loads in flight.
#[derive(Clone, Copy)]
pub(crate) struct Posting<T, const LOADS_ALONE: usize = 1>(T);

/// The same in a flush or a barrier, where a single thread has the registers for its usual loads.
#[inline(always)]
pub(crate) fn flushing<T>(team: T) -> Posting<T, 4> {
    Posting(team)
}

/// See [`Posting`].
#[inline(always)]
pub(crate) fn posting<T>(team: T) -> Posting<T> {
    Posting(team)
}

impl<T: Team, const LOADS_ALONE: usize> Team for Posting<T, LOADS_ALONE> {
    const ALONE: bool = T::ALONE;
    const IS_THREAD: bool = T::IS_THREAD;
    const LOADS_IN_FLIGHT: usize = if T::ALONE { LOADS_ALONE } else { 2 };

    #[inline(always)]
    fn paths(self) -> PathSet {
        self.0.paths()
    }

    #[inline(always)]
    fn rank(self) -> u32 {
        self.0.rank()
    }

    #[inline(always)]
    fn size(self) -> u32 {
        self.0.size()
    }

    #[inline(always)]
    fn sync(self) {
        self.0.sync();
    }

    #[inline(always)]
    fn any(self, vote: bool) -> bool {
        self.0.any(vote)
    }

    #[inline(always)]
    fn share(self, value: u32) -> u32 {
        self.0.share(value)
    }

    #[inline(always)]
    fn sync_any(self, vote: bool) -> bool {
        self.0.sync_any(vote)
    }

    #[inline(always)]
    fn share_wide(self, value: u64) -> u64 {
        self.0.share_wide(value)
    }
}
