//! The kernel, and what it shares with the host.
#![no_std]
#![cfg_attr(target_arch = "nvptx64", feature(abi_ptx, stdarch_nvptx))]

use peal_device::{LocalHandle, PeerHandle, RemoteHandle};

/// The words that one block sends and adds.
pub const TILE_WORDS: usize = 4096;

/// One rank's handles. The signals are a count of the tiles that blocks have taken, and then one for each tile.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Link {
    pub words: LocalHandle,
    pub signals: LocalHandle,
    pub other: PeerHandle,
    pub other_inbox: RemoteHandle,
    pub other_signals: RemoteHandle,
}

// SAFETY: it is plain data, laid out alike on both sides.
#[cfg(not(target_arch = "nvptx64"))]
unsafe impl cudarc::driver::DeviceRepr for Link {}

#[cfg(target_arch = "nvptx64")]
mod kernels {
    use core::arch::nvptx::_block_idx_x;

    use peal_device::{Block, Compare, SignalOp, Status, Team, fetch_add, flush, put_signal, wait_signal};

    use super::{Link, TILE_WORDS};

    const TILE_BYTES: u64 = (TILE_WORDS * size_of::<u32>()) as u64;
    const TIMEOUT_NS: u64 = 10_000_000_000;

    /// An all-reduce of two ranks: each puts its words into the other's inbox, and adds what arrives to them.
    ///
    /// # Safety
    /// The handles are live, `words` and `inbox` have a tile for each block, and `statuses` a word.
    #[unsafe(no_mangle)]
    unsafe extern "ptx-kernel" fn all_reduce(link: Link, words: *mut u32, inbox: *const u32, statuses: *mut u32) {
        // SAFETY: the caller's promise. Once a tile is swapped, its words and its part of the inbox are this block's.
        unsafe {
            let team = Block::live();
            let swapped = swap_tile(team, link);
            if let Ok(tile) = swapped {
                for word in (team.rank() as usize..TILE_WORDS).step_by(team.size().max(1) as usize) {
                    let index = tile as usize * TILE_WORDS + word;
                    *words.add(index) += *inbox.add(index);
                }
            }
            if team.leads() {
                *statuses.add(_block_idx_x() as usize) = Status::of(swapped) as u32;
            }
        }
    }

    /// Takes the next tile, sends it, waits for the other rank's, and returns its number.
    ///
    /// # Safety
    /// The handles are live, and every thread of the block calls.
    #[inline(always)]
    unsafe fn swap_tile(team: Block, link: Link) -> Result<u64, Status> {
        let Link { words, signals, other, other_inbox, other_signals } = link;
        let (set, channel, flags) = (SignalOp::Set, 0, 0);
        // SAFETY: the caller's promise.
        unsafe {
            let tile = fetch_add(team, other_signals, 0, 1, channel)?;
            let (at, signal) = (tile * TILE_BYTES, 8 + tile * 8);
            put_signal(team, other_inbox, at, words, at, TILE_BYTES, other_signals, signal, set, 1, channel, flags)?;
            // The put may read its source until a flush returns, and the sums overwrite that.
            flush(team, other, channel, TIMEOUT_NS)?;
            wait_signal(team, signals, signal, Compare::Eq, 1, TIMEOUT_NS)?;
            Ok(tile)
        }
    }
}
