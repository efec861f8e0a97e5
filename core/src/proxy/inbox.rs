//! One shard's part of a GPU's inbox: its ring of payloads, and its share of the entries.
//!
//! Its marks count only its own entries.

use std::collections::VecDeque;
use std::sync::Arc;

use peal_device::internals::inbox::{Atomic, InboxRing, Mark};

use super::inbox_memory::{ENTRIES, InboxMemory};
use super::inbox_rings::{InboxRings, RingAccess};
use crate::sys::shared_copy::fence_streaming_stores;

/// What one warp copies for one entry.
pub(crate) const ENTRY_BYTES: usize = 8192;
/// A payload has the same offset modulo this as its destination.
const LINE: u64 = 128;
const CHECKPOINTS: usize = 1024;

/// How far a shard has come. None of the counts wraps.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Position {
    /// By [`InboxRing`].
    entries: [u64; 3],
    payload: u64,
}

impl Position {
    fn mark(&self) -> Mark {
        self.entries.iter().sum()
    }
}

/// Fills an inbox.
pub(crate) struct InboxProducer {
    /// Dropped first: it waits for the last delivery.
    rings: RingAccess,
    memory: Arc<InboxMemory>,
    payloads: u64,
    /// The most entries of each ring that this shard may have pending, so that the rings never fill.
    quota: u32,
    written: Position,
    applied: Position,
    /// Once the GPU has applied so many of all shards' entries, it has reached the position.
    checkpoints: VecDeque<(Mark, Position)>,
    /// Each copy's `(to, from, bytes)`. Another shard may publish the rings at any time, so a copy enters them only
    /// after a fence for its payload.
    copies: Vec<(u64, u64, u32)>,
}

impl InboxProducer {
    /// One for each shard.
    pub(super) fn for_shards(memory: &Arc<InboxMemory>, rings: InboxRings, shards: u32) -> impl Iterator<Item = Self> {
        let quota = ENTRIES / shards;
        rings.share_among(shards).into_iter().zip(0..).map(move |(rings, shard)| Self {
            rings,
            memory: memory.clone(),
            payloads: memory.payloads + shard * memory.payload_bytes,
            quota,
            written: Position::default(),
            applied: Position::default(),
            checkpoints: VecDeque::with_capacity(CHECKPOINTS),
            copies: Vec::with_capacity(quota as usize),
        })
    }

    /// What [`InboxProducer::applied`] reaches once every entry so far has been applied.
    #[inline]
    pub fn written(&self) -> Mark {
        self.written.mark()
    }

    #[inline]
    pub fn applied(&self) -> Mark {
        self.applied.mark()
    }

    /// How many more entries the ring takes from this shard.
    #[inline]
    pub fn room(&self, ring: InboxRing) -> usize {
        self.quota as usize - (self.written.entries[ring as usize] - self.applied.entries[ring as usize]) as usize
    }

    /// Room for up to `bytes` that are bound for `to`: its address and length, which may be 0.
    pub fn reserve(&mut self, to: u64, bytes: usize) -> (u64, usize) {
        let (ring, head) = (self.memory.payload_bytes, self.written.payload);
        let start = head + to.wrapping_sub(head) % LINE;
        let room = (self.applied.payload + ring).saturating_sub(start).min(ring - start % ring).min(ring / 8);
        (self.payloads + start % ring, bytes.min(room as usize).min(self.room(InboxRing::Copies) * ENTRY_BYTES))
    }

    /// Asks for the first `bytes` of the last reservation to be copied to `to`.
    ///
    /// # Safety
    /// The range at `to` stays valid for the GPU until it has been applied.
    pub unsafe fn commit(&mut self, to: u64, from: u64, bytes: usize) {
        if bytes != 0 {
            self.written.payload += to.wrapping_sub(self.written.payload) % LINE + bytes as u64;
            // SAFETY: the destination stays valid until the copy is applied, and the payload until a checkpoint frees
            // it.
            unsafe { self.copy(to, from, bytes) };
        }
    }

    /// Asks for a copy, in pieces that spread over the warps. The ring of copies must have room.
    ///
    /// # Safety
    /// Both ranges stay valid for the GPU until the copy is applied, and their addresses are equal modulo 16.
    pub unsafe fn copy(&mut self, to: u64, from: u64, bytes: usize) {
        for at in (0..bytes).step_by(ENTRY_BYTES) {
            self.copies.push((to + at as u64, from + at as u64, ENTRY_BYTES.min(bytes - at) as u32));
            self.written.entries[InboxRing::Copies as usize] += 1;
        }
    }

    /// Asks for as many `(to, value, bytes)` to be written as there is room for, and returns that count.
    ///
    /// # Safety
    /// The ranges stay valid for the GPU until the entries are applied.
    #[inline]
    pub unsafe fn push_values(&mut self, values: impl Iterator<Item = (u64, u64, u32)>) -> usize {
        let values = values.take(self.room(InboxRing::Values));
        // SAFETY: the caller keeps the ranges valid.
        let count = self.rings.with(|rings| unsafe { rings.writer.push_values(values) });
        self.written.entries[InboxRing::Values as usize] += u64::from(count);
        count as usize
    }

    /// Asks for an atomic, after every earlier entry. Its ring must have room.
    ///
    /// # Safety
    /// Its addresses stay valid for the GPU until the entry is applied.
    #[inline]
    pub unsafe fn push_atomic(&mut self, atomic: Atomic) {
        // SAFETY: the caller keeps the addresses valid.
        self.after_copies(|rings| unsafe { rings.writer.push_atomic(atomic) });
        self.written.entries[InboxRing::Atomics as usize] += 1;
    }

    /// Moves the copies into their ring, and then runs `work`.
    #[inline]
    fn after_copies<T>(&mut self, work: impl FnOnce(&mut InboxRings) -> T) -> T {
        if !self.copies.is_empty() {
            // Puts the payloads ahead of the release in `Writer::publish`, whichever shard makes it.
            fence_streaming_stores();
        }
        self.rings.with(|rings| {
            // SAFETY: the callers of `copy` keep the ranges valid.
            self.copies.drain(..).for_each(|(to, from, bytes)| unsafe { rings.writer.push_copy(to, from, bytes) });
            work(rings)
        })
    }

    /// Whether the GPU's atomics on host memory are atomic against other processors'. If not, only this GPU makes
    /// atomics on the rank's host memory.
    pub fn has_host_atomics(&self) -> bool {
        self.memory.has_host_atomics
    }

    /// Reads how many entries the GPU has applied, and returns whether that has grown.
    pub fn refresh(&mut self) -> bool {
        if self.checkpoints.is_empty() {
            return false;
        }
        let (before, applied) = (self.applied, self.rings.try_with(|rings| rings.writer.applied()).unwrap_or(0));
        while let Some((_, position)) = self.checkpoints.pop_front_if(|(mark, _)| *mark <= applied) {
            self.applied = position;
        }
        self.applied != before
    }

    /// Publishes the new entries to the GPU.
    pub fn publish(&mut self) {
        if self.written != self.checkpoints.back().map_or(self.applied, |&(_, position)| position) {
            let mark = self.after_copies(|rings| {
                rings.writer.publish();
                rings.writer.written()
            });
            if self.checkpoints.len() == CHECKPOINTS {
                self.checkpoints.pop_back();
            }
            self.checkpoints.push_back((mark, self.written));
        }
    }

    /// Has a kernel apply this shard's entries if no waiter does.
    pub fn maybe_launch_delivery(&mut self) {
        if !self.checkpoints.is_empty() {
            self.rings.try_with(InboxRings::maybe_launch_delivery);
        }
    }
}
