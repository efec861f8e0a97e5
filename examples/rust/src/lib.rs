//! The kernel, and what it shares with the host.
#![no_std]
#![cfg_attr(target_arch = "nvptx64", feature(abi_ptx, stdarch_nvptx))]

use peal_device::{LocalHandle, RemoteHandle};

/// The words that one block sends and adds.
pub const TILE_WORDS: usize = 4096;

/// One rank's handles. Each block has a tile of the data, and a signal.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Link {
    pub words: LocalHandle,
    pub signals: LocalHandle,
    pub other_inbox: RemoteHandle,
    pub other_signals: RemoteHandle,
}

// SAFETY: it is plain data, laid out alike on both sides.
#[cfg(not(target_arch = "nvptx64"))]
unsafe impl cudarc::driver::DeviceRepr for Link {}

#[cfg(target_arch = "nvptx64")]
mod kernels {
    use core::arch::nvptx::_block_idx_x;

    use peal_device::{Block, Compare, SignalOp, Status, Team, put_signal, wait_signal};

    use super::{Link, TILE_WORDS};

    const TILE_BYTES: u64 = (TILE_WORDS * size_of::<u32>()) as u64;
    const TIMEOUT_NS: u64 = 10_000_000_000;

    /// An all-reduce of two ranks: each puts its words into the other's inbox, and adds its own to what arrives.
    ///
    /// # Safety
    /// The handles are live, `words` and `inbox` have a tile for each block, and `statuses` a word.
    #[unsafe(no_mangle)]
    unsafe extern "ptx-kernel" fn all_reduce(link: Link, words: *const u32, inbox: *mut u32, statuses: *mut u32) {
        // SAFETY: the caller's promise. A tile of the inbox is this block's once its signal has come.
        unsafe {
            let (team, block) = (Block::live(), _block_idx_x() as usize);
            let outcome = swap_tiles(team, link, block as u64);
            if outcome.is_ok() {
                for word in (team.rank() as usize..TILE_WORDS).step_by(team.size().max(1) as usize) {
                    let index = block * TILE_WORDS + word;
                    *inbox.add(index) += *words.add(index);
                }
            }
            if team.leads() {
                *statuses.add(block) = Status::of(outcome) as u32;
            }
        }
    }

    /// # Safety
    /// The handles are live, and every thread of the block calls.
    #[inline(always)]
    unsafe fn swap_tiles(team: Block, link: Link, block: u64) -> Result<u64, Status> {
        let Link { words, signals, other_inbox, other_signals } = link;
        let (tile, signal, set) = (block * TILE_BYTES, block * 8, SignalOp::Set);
        let (channel, flags) = (0, 0);
        // SAFETY: the caller's promise.
        unsafe {
            put_signal(
                team,
                other_inbox,
                tile,
                words,
                tile,
                TILE_BYTES,
                other_signals,
                signal,
                set,
                1,
                channel,
                flags,
            )?;
            wait_signal(team, signals, signal, Compare::Eq, 1, TIMEOUT_NS)
        }
    }
}
