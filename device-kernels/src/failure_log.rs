//! The records that failed waits leave for the host.

use crate::sys::{self, Order, Word32, Word64, join};
use crate::{Compare, PeerHandle, Status};

/// How many records a log has. A new one replaces the oldest.
pub const FAILURE_RECORDS: usize = 16;

/// What a failed wait was part of. The numbers never change, and later releases may add more.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum WaitKind {
    /// A wait for one signal.
    Signal = 1,
    /// A wait for any of several signals. The record has the last of them.
    AnySignal = 2,
    /// A wait for a packet. The values are flags.
    Packet = 3,
    /// A barrier. The record has the first rank that had not arrived, and the values count barriers.
    Barrier = 4,
    /// A flush. The values count the channel's requests.
    Flush = 5,
    /// A post that waited for room, for earlier requests or for an answer. The values are as for a flush.
    Post = 6,
}

/// What a wait was for, and what it found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Awaited {
    /// The operation.
    pub kind: WaitKind,
    /// The address of a queue to the peer that it names, or 0.
    pub queue: u64,
    /// The address of the word that it polled, or 0.
    pub word: u64,
    /// How `seen` had to compare with `wanted`.
    pub compare: Compare,
    /// The value that it was given.
    pub wanted: u64,
    /// The last value that it read.
    pub seen: u64,
}

/// One record, in host memory: its ticket, which is 0 while it is being written, `[block:32][status:16][compare:8]
/// [kind:8]`, and the other fields of [`Awaited`].
#[repr(C, align(64))]
#[derive(Default)]
pub struct FailureRecord([Word64; 6]);

/// Where one kind of posting thread records its failed waits.
#[repr(C)]
pub struct FailureLog {
    /// [`FAILURE_RECORDS`] records, or null.
    records: *const FailureRecord,
    tickets: Word32,
    /// A bit for each record that a thread is writing.
    writing: Word32,
}

impl FailureLog {
    /// For the records at that address, or for none.
    pub fn new(records: *const FailureRecord) -> Self {
        Self { records, tickets: Word32::new(0), writing: Word32::new(0) }
    }

    /// Leaves a record, unless so many threads fail at once that another is writing the same one.
    ///
    /// `describe` runs late, and its values are stored first, so that a kernel holds few of them in registers at once.
    #[inline(always)]
    pub fn record(&self, status: Status, describe: impl FnOnce() -> Awaited) {
        if self.records.is_null() {
            return;
        }
        let ticket = self.tickets.fetch_add(1, Order::Relaxed).wrapping_add(1);
        let index = ticket % FAILURE_RECORDS as u32;
        // Pairs with the release below.
        if self.writing.fetch_or(1 << index, Order::Acquire) & 1 << index != 0 {
            return;
        }
        // SAFETY: the index is below the number of records, which live as long as the context.
        let [number, head, queue, word, wanted, seen] = &unsafe { &*self.records.add(index as usize) }.0;
        number.store(0, Order::SysRelaxed);
        // Pairs with the fence in `read`: a reader that sees a new field then sees that the ticket has changed.
        sys::fence(true);
        let awaited = describe();
        seen.store(awaited.seen, Order::SysRelaxed);
        wanted.store(awaited.wanted, Order::SysRelaxed);
        word.store(awaited.word, Order::SysRelaxed);
        queue.store(awaited.queue, Order::SysRelaxed);
        let kinds = awaited.kind as u32 | (awaited.compare as u32) << 8 | (status as u32) << 16;
        head.store(join(kinds, sys::block_index()), Order::SysRelaxed);
        // Pairs with the acquire in `read`.
        number.store(ticket.into(), Order::SysRelease);
        self.writing.fetch_and(!(1 << index), Order::Release);
    }
}

#[cfg(not(target_arch = "nvptx64"))]
impl FailureRecord {
    /// The record's ticket, which counts from 1, its status, its block and the rest; unless it is empty or changing.
    pub fn read(&self) -> Option<(u64, Status, u32, Awaited)> {
        use WaitKind::*;
        let ticket = self.0[0].load(Order::SysAcquire);
        let [head, queue, word, wanted, seen] = [1, 2, 3, 4, 5].map(|nth| self.0[nth].load(Order::SysRelaxed));
        sys::fence(true);
        if ticket == 0 || self.0[0].load(Order::SysRelaxed) != ticket {
            return None;
        }
        let [kinds, block] = sys::split(head);
        let kind = [Signal, AnySignal, Packet, Barrier, Flush, Post].into_iter().find(|&it| it as u8 == kinds as u8)?;
        let compare = Compare::from_code(kinds >> 8 & 0xff).ok()?;
        Some((ticket, Status::from_code(kinds >> 16), block, Awaited { kind, queue, word, compare, wanted, seen }))
    }
}

impl Awaited {
    /// A wait for a signal, which names no peer.
    #[inline(always)]
    pub(crate) fn signal(word: &Word64, compare: Compare, wanted: u64, seen: u64) -> Self {
        Self { kind: WaitKind::Signal, queue: 0, word: core::ptr::from_ref(word) as u64, compare, wanted, seen }
    }

    /// The same wait, for this peer if that is a live one.
    ///
    /// # Safety
    /// The crate's contract covers the handle.
    #[inline(always)]
    pub(crate) unsafe fn naming_peer(mut self, peer: PeerHandle) -> Self {
        if peer.check_kind().is_ok() {
            // SAFETY: the caller upholds this function's contract, and a live peer has a channel 0.
            unsafe {
                let peer = peer.read();
                if peer.check_live().is_ok() {
                    self.queue = core::ptr::from_ref(peer.queue(0)) as u64;
                }
            }
        }
        self
    }
}
