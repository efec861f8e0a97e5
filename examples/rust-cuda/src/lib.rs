//! An all-reduce of two ranks, as a rust-cuda kernel. Its host program is that of `examples/rust`, which runs it from
//! the PTX that rust-cuda or `cargo xtask` has made:
//!
//! ```sh
//! cargo xtask ptx rust-cuda
//! cargo run --release --manifest-path examples/rust/Cargo.toml -- --ptx target/ptx/rust-cuda.ptx
//! ```
#![cfg_attr(target_os = "cuda", no_std)]

use cuda_std::{kernel, thread};
use peal_device::{
    Block, Compare, LocalHandle, PeerHandle, RemoteHandle, Status, fetch_add, flush, put, signal_add, wait_signal,
};

/// The words that one block sends and adds.
const TILE_WORDS: usize = 4096;
const TILE_BYTES: u64 = (TILE_WORDS * size_of::<u32>()) as u64;
const TIMEOUT_NS: u64 = 10_000_000_000;

/// One rank's handles, as the host program lays them out. The signals are a count of the tiles that blocks have taken,
/// and then one for each tile.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Link {
    pub words: LocalHandle,
    pub signals: LocalHandle,
    pub other: PeerHandle,
    pub other_inbox: RemoteHandle,
    pub other_signals: RemoteHandle,
}

/// Each rank puts its words into the other's inbox, and adds what arrives in its own to them.
///
/// # Safety
/// The handles are live, `words` and `inbox` have a tile for each block, and `statuses` a word.
#[kernel]
pub unsafe fn all_reduce(link: Link, words: *mut u32, inbox: *const u32, statuses: *mut u32) {
    // SAFETY: the caller's promise. Once a tile is swapped, its words and its part of the inbox are this block's.
    unsafe {
        let swapped = swap_tile(Block::live(), link);
        if let Ok(tile) = swapped {
            for word in (thread::thread_idx_x() as usize..TILE_WORDS).step_by(thread::block_dim_x() as usize) {
                let index = tile as usize * TILE_WORDS + word;
                *words.add(index) += *inbox.add(index);
            }
        }
        if thread::thread_idx_x() == 0 {
            *statuses.add(thread::block_idx_x() as usize) = Status::of(swapped) as u32;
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
    let (channel, flags) = (0, 0);
    // SAFETY: the caller's promise.
    unsafe {
        let tile = fetch_add(team, other_signals, 0, 1, channel)?;
        let (start, signal) = (tile * TILE_BYTES, 8 + tile * 8);
        put(team, other_inbox, start, words, start, TILE_BYTES, channel, flags)?;
        // A signal lands after the puts that came before it on its channel.
        signal_add(team, other_signals, signal, 1, channel, flags)?;
        // The put may read its source until a flush returns, and the sums overwrite that.
        flush(team, other, channel, TIMEOUT_NS)?;
        wait_signal(team, signals, signal, Compare::Eq, 1, TIMEOUT_NS)?;
        Ok(tile)
    }
}
