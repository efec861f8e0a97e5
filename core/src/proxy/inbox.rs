//! The proxy's half of a GPU's inbox: it writes entries and their payloads, and notices when no waiter will apply them.

use std::collections::VecDeque;
use std::sync::Arc;

use peal_device::internals::inbox::{InboxRing, Mark, Writer};
use peal_device::internals::sys::{Order, now_ns};

use super::delivery::DeliveryLauncher;
use super::inbox_memory::{ENTRIES, InboxMemory};

/// What one warp copies for one entry.
pub(crate) const ENTRY_BYTES: usize = 8192;
/// A payload has the same offset modulo this as its destination.
const LINE: u64 = 128;
const CHECKPOINTS: usize = 1024;
/// How long arrivals lie unserved before a delivery kernel is launched. This is above a wait's `INBOX_DELAY_NS` (3 µs)
/// and below its `SPIN_NS` (30 µs), so after idle time a delivery kernel may launch although a waiter is spinning.
const UNSERVED_NS: u64 = 10_000;

/// Fills an inbox.
pub(crate) struct InboxProducer {
    /// Dropped first: it waits for the last delivery.
    launcher: DeliveryLauncher,
    memory: Arc<InboxMemory>,
    pub writer: Writer,
    pub applied: Mark,
    /// Positions in the payload ring, which never wrap.
    head: u64,
    tail: u64,
    /// Once the GPU reaches the mark, the ring is free up to the position.
    checkpoints: VecDeque<(Mark, u64)>,
    /// The lock's sequence number when arrivals were first seen unserved, and the time.
    unserved_since: Option<(u32, u64)>,
}

impl InboxProducer {
    /// # Safety
    /// Nothing else fills this inbox.
    pub(super) unsafe fn new(memory: Arc<InboxMemory>, launcher: DeliveryLauncher) -> Self {
        // SAFETY: this is the inbox's only writer, and `self` keeps the memory.
        let writer = unsafe { Writer::new(memory.control as _, memory.entries as _, ENTRIES) };
        let checkpoints = VecDeque::with_capacity(CHECKPOINTS);
        Self { launcher, memory, writer, applied: 0, head: 0, tail: 0, checkpoints, unserved_since: None }
    }

    /// Room for up to `bytes` that are bound for `to`: its address and length, which may be 0.
    pub fn reserve(&mut self, to: u64, bytes: usize) -> (u64, usize) {
        let ring = self.memory.payload_bytes;
        let start = self.head + to.wrapping_sub(self.head) % LINE;
        let room = (self.tail + ring).saturating_sub(start).min(ring - start % ring).min(ring / 8);
        let by_entries = self.writer.room(InboxRing::Copies) as usize * ENTRY_BYTES;
        (self.memory.payloads + start % ring, bytes.min(room as usize).min(by_entries))
    }

    /// Asks for the first `bytes` of the last reservation to be copied to `to`.
    ///
    /// # Safety
    /// The range at `to` stays valid for the GPU until it has been applied.
    pub unsafe fn commit(&mut self, to: u64, from: u64, bytes: usize) {
        if bytes != 0 {
            self.head += to.wrapping_sub(self.head) % LINE + bytes as u64;
            // SAFETY: the destination stays valid until the copy is applied, and the payload until a checkpoint frees
            // it.
            unsafe { self.copy(to, from, bytes) };
        }
    }

    /// Asks for a copy, in pieces that spread over the warps. The ring of copies must have room.
    ///
    /// # Safety
    /// As for [`Writer::push_copy`].
    pub unsafe fn copy(&mut self, to: u64, from: u64, bytes: usize) {
        for at in (0..bytes).step_by(ENTRY_BYTES) {
            // SAFETY: each piece lies within the caller's ranges.
            unsafe { self.writer.push_copy(to + at as u64, from + at as u64, ENTRY_BYTES.min(bytes - at) as u32) };
        }
    }

    /// Whether the GPU's atomics on host memory are atomic against other processors'. If not, only this GPU makes
    /// atomics on the rank's host memory.
    pub fn has_host_atomics(&self) -> bool {
        self.memory.has_host_atomics
    }

    pub fn is_drained(&self) -> bool {
        self.applied == self.writer.written()
    }

    /// Reads how many entries the GPU has applied, and returns whether that has grown.
    pub fn refresh(&mut self) -> bool {
        if self.is_drained() {
            return false;
        }
        let before = std::mem::replace(&mut self.applied, self.writer.applied());
        while let Some((_, position)) = self.checkpoints.pop_front_if(|(mark, _)| *mark <= self.applied) {
            self.tail = position;
        }
        self.applied != before
    }

    /// Publishes the new entries to the GPU.
    pub fn publish(&mut self) {
        if self.head != self.checkpoints.back().map_or(self.tail, |&(_, position)| position) {
            if self.checkpoints.len() == CHECKPOINTS {
                self.checkpoints.pop_back();
            }
            self.checkpoints.push_back((self.writer.written(), self.head));
        }
        self.writer.publish();
    }

    /// Launches the delivery kernel, but only when no waiter is present: a queued kernel that finds no free SM would
    /// hold back the application's later kernels.
    pub fn maybe_launch_delivery(&mut self) {
        let seq =
            if self.is_drained() { None } else { Some(self.memory.control().lock_mirror.load(Order::SysRelaxed)) };
        match (seq.filter(|seq| seq.is_multiple_of(2) && self.launcher.is_free()), self.unserved_since) {
            (None, _) => self.unserved_since = None,
            (Some(seq), Some((earlier, since))) if seq == earlier => {
                if now_ns() - since > UNSERVED_NS {
                    self.launcher.send();
                    self.unserved_since = None;
                }
            }
            (Some(seq), _) => self.unserved_since = Some((seq, now_ns())),
        }
    }
}
