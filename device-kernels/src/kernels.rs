//! The library's own kernels. None stays resident, which would hang `cudaDeviceSynchronize`.

use crate::copy_list::{CopyCounters, CopyList, LaunchWords};
use crate::inbox::{Counts, Inbox};
use crate::ops::{StreamFinish, StreamPages, StreamPut, StreamWait};
use crate::queue::Queue;
use crate::sys::{self, Order, Word32, Word64};
use crate::{Block, GroupHandle, Status, Team, Thread, Warp};

/// How long the delivery kernel spins for more entries. Another launch would cost about as much.
const SPIN_NS: u64 = 30_000;
/// The delivery kernel exits after this long even if entries keep arriving, so that calls that wait for an idle device
/// can finish.
const LONGEST_NS: u64 = 2_000_000;

/// The delivery kernel: applies the inbox of a rank in which no thread is waiting. It runs as one block.
///
/// # Safety
/// `inbox` is valid.
#[unsafe(no_mangle)]
pub unsafe extern "ptx-kernel" fn peal_deliver(inbox: *const Inbox, number: u32) {
    const NONE: u64 = u64::MAX;
    // SAFETY: the caller upholds this function's contract.
    let (inbox, team) = unsafe { (&*inbox, Block::live()) };
    let started = sys::now_ns();
    if team.any(team.leads() && inbox.try_lock(inbox.seq())) {
        loop {
            let mut filled = NONE;
            if team.leads() {
                let idle_since = sys::now_ns();
                while filled == NONE && idle_since - started < LONGEST_NS && sys::now_ns() - idle_since < SPIN_NS {
                    filled = inbox.pending(team.size()).map_or(NONE, |filled| filled.0);
                }
            }
            filled = team.share_wide(filled);
            if filled == NONE {
                break;
            }
            // SAFETY: the leader holds the lock, and sharing has synchronised the block.
            unsafe { inbox.apply(team, Counts(filled)) };
        }
        if team.leads() {
            // SAFETY: this thread holds the lock.
            unsafe { inbox.unlock() };
        }
    }
    if team.leads() {
        inbox.control().deliveries.store(number, Order::SysRelease);
    }
}

/// Makes the copies of a host's mapped list, a slice for each warp at a time.
///
/// # Safety
/// As for [`CopyList::copy_slices`]. Both pointers are valid, and no other launch uses the counters meanwhile.
#[unsafe(no_mangle)]
pub unsafe extern "ptx-kernel" fn peal_copy_list(
    list: CopyList,
    counters: *const CopyCounters,
    words: *const LaunchWords,
) {
    // SAFETY: every thread of the block runs this, and the caller upholds this function's contract.
    unsafe {
        let (block, counters, words) = (Block::live(), &*counters, &*words);
        if block.any(block.leads() && counters.may_start(words)) {
            list.copy_slices(Warp::live(), counters, words);
        }
        block.sync();
        if block.leads() {
            counters.end_block(sys::block_count());
        }
    }
}

/// Rings the doorbell for the WQEs that kernels have deferred on one queue. It runs as one thread.
///
/// # Safety
/// `queue` is valid.
#[unsafe(no_mangle)]
pub unsafe extern "ptx-kernel" fn peal_ring_doorbell(queue: *const Queue) {
    // SAFETY: `queue` is valid. A failure stays in the queue, where the host finds it.
    _ = unsafe { &*queue }.publish();
}

/// Stores a doorbell as a posting thread would, to find out whether it reaches the NIC. It runs as one thread.
///
/// # Safety
/// `register` is a NIC's doorbell register, as this GPU addresses it.
#[unsafe(no_mangle)]
pub unsafe extern "ptx-kernel" fn peal_probe_doorbell(register: *const Word64, doorbell: u64) {
    // SAFETY: the caller upholds this function's contract.
    unsafe { &*register }.store_mmio(doorbell);
}

/// Where stream-ordered operations keep their first failure.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct StreamFailure {
    /// In host memory, where the host reads and clears it.
    status: *const Word32,
    /// In the GPU's memory: how many failures there have been, and a count at which the status was found clear. While
    /// they are equal, blocks need not queue up to read the status over PCIe.
    counts: *const [Word32; 2],
}

impl StreamFailure {
    /// # Safety
    /// Both pointers are valid.
    #[inline(always)]
    unsafe fn report(self, team: impl Team, outcome: Result<(), Status>) {
        // SAFETY: the caller upholds this function's contract.
        let (word, [failures, _]) = unsafe { (&*self.status, &*self.counts) };
        if let Err(status) = outcome
            && team.leads()
        {
            if word.load(Order::SysRelaxed) == 0 {
                word.store(status as u32, Order::SysRelaxed);
            }
            // Pairs with the acquire in `is_set`.
            sys::fence(true);
            failures.fetch_add(1, Order::Relaxed);
        }
    }

    /// # Safety
    /// Both pointers are valid.
    #[inline(always)]
    unsafe fn is_set(self) -> bool {
        // SAFETY: the caller upholds this function's contract.
        let (word, [failures, found_clear]) = unsafe { (&*self.status, &*self.counts) };
        let count = failures.load(Order::Acquire);
        if count == found_clear.load(Order::Relaxed) {
            return false;
        }
        let is_set = word.load(Order::SysRelaxed) != 0;
        if !is_set {
            found_clear.store(count, Order::Relaxed);
        }
        is_set
    }
}

/// Defines a kernel that runs `$outcome` in each block and reports for `$team`. After an earlier failure it does
/// nothing: its stream may then hold old data, which must not go out.
macro_rules! stream_kernels {
    ($($(#[$doc:meta])+ fn $name:ident($($argument:ident: $type:ty),+) |$block:ident| $team:expr => $outcome:expr;)+) => {$(
        $(#[$doc])+
        ///
        /// # Safety
        /// As for the method that it calls, and `failure` is valid.
        #[unsafe(no_mangle)]
        pub unsafe extern "ptx-kernel" fn $name($($argument: $type,)+ failure: StreamFailure) {
            // SAFETY: every thread of the block runs this, and the caller upholds this function's contract.
            unsafe {
                let $block = Block::live();
                if !$block.any($block.leads() && failure.is_set()) {
                    failure.report($team, $outcome);
                }
            }
        }
    )+};
}

/// The caller's index in the grid, and the grid's size, in units of so many threads.
#[inline(always)]
fn grid_position(block: Block, unit: u32) -> (u32, u32) {
    let per_block = block.size() / unit;
    (sys::block_index() * per_block + block.rank() / unit, sys::block_count() * per_block)
}

stream_kernels! {
    /// Puts or gets one slice for each block.
    fn peal_run_put(put: StreamPut, slice: u64) |block| block => {
        put.move_slice(block, u64::from(sys::block_index()) * slice, slice)
    };
    /// A put with signal, whose source no proxy or NIC reads after the post. It runs as one block.
    fn peal_run_put_signal(put: StreamPut) |block| block => put.put_signal(block);
    /// Checks all the pairs of a transfer's pages, before the next kernel moves any.
    fn peal_check_pages(pages: StreamPages) |block| Thread => {
        let (nth, step) = grid_position(block, 1);
        pages.check(nth, step)
    };
    /// Moves a slice of a page for each warp at a time.
    fn peal_move_pages(pages: StreamPages) |block| Warp::live() => {
        let (item, step) = grid_position(block, 32);
        pages.move_slices(Warp::live(), item, step)
    };
    /// Flushes, signals, or both. It runs as one block.
    fn peal_run_finish(finish: StreamFinish) |block| block => finish.run(block);
    /// A barrier. It runs as one block.
    fn peal_run_barrier(group: GroupHandle, number: u32, timeout_ns: u64) |block| block => {
        crate::numbered_barrier(block, group, number, timeout_ns)
    };
}

/// Waits for a signal, and applies the inbox meanwhile. It runs as one block.
///
/// # Safety
/// The crate's contract, and `failure` is valid.
#[unsafe(no_mangle)]
pub unsafe extern "ptx-kernel" fn peal_run_wait(wait: StreamWait, failure: StreamFailure) {
    // SAFETY: every thread of the block runs this, and the caller upholds this function's contract.
    unsafe {
        let block = Block::live();
        failure.report(block, wait.run(block));
    }
}
