//! The inbox: what a proxy has received for a GPU, waiting in pinned memory for that GPU's own threads to apply it.
//!
//! The proxy must not depend on the CUDA driver, whose copies stall while another thread frees memory or loads a
//! kernel. So the proxy only fills three rings: values, copies and atomics. The waiting thread that holds the lock
//! applies all the values and copies of a batch, in any order, and then its atomics, in order. It applies a slice at a
//! time, so that a small team keeps its deadline. Only whole batches are acknowledged to the proxy.

mod entry;
mod flagged;
#[cfg(not(target_arch = "nvptx64"))]
mod writer;

pub use entry::{Atomic, AtomicOp, InboxEntry};
#[cfg(not(target_arch = "nvptx64"))]
pub use writer::{InboxRing, Mark, Writer};

use self::flagged::FlaggedEntry;
use crate::Team;
use crate::copy::{CopyShare, write_value};
use crate::sys::{self, Line, Order, Word32, Word64};

const VALUES: u32 = 0;
const COPIES: u32 = 1;
const ATOMICS: u32 = 2;
/// The threads that share one copy.
const TILE: u32 = 32;
/// The limits of a slice: values per thread, copies per thread, and atomics in total. Each takes about a millisecond.
const SLICE: [u32; 3] = if cfg!(loom) { [1; 3] } else { [512, 8, 512] };
/// An inbox counts time in ticks of 2^18 ns.
const TICK_LOG2: u32 = if cfg!(loom) { 0 } else { 18 };
/// For about 70 ms after an arrival, more are expected.
const BUSY_TICKS: u32 = 256;
/// For about 1 ms after a poll that found the inbox empty, the next poll can wait.
const POLL_TICKS: u32 = 4;

/// A position in all three rings, 16 bits for each, so that one store publishes them together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts(pub u64);

impl Counts {
    /// Set in the end position of a slice that does not finish its batch.
    const PARTWAY: u64 = 1 << 48;

    #[inline(always)]
    fn of(self, ring: u32) -> u16 {
        (self.0 >> (16 * ring)) as u16
    }

    /// Whether the slice that ends here leaves its batch unfinished.
    #[inline(always)]
    pub fn is_partway(self) -> bool {
        self.0 & Self::PARTWAY != 0
    }

    /// The end of the slice that a team of `size` takes from here, on the way to the end of `batch`.
    #[inline(always)]
    fn slice(self, batch: Self, size: u32) -> Self {
        let left = |ring| u32::from(batch.of(ring).wrapping_sub(self.of(ring)));
        let (values, copies) = (left(VALUES).min(SLICE[0] * size), left(COPIES).min(SLICE[1] * size));
        let has_all_data = (values == left(VALUES)) & (copies == left(COPIES));
        let atomics = if has_all_data { left(ATOMICS).min(SLICE[2]) } else { 0 };
        let after = |ring, count: u32| u64::from(self.of(ring).wrapping_add(count as u16)) << (16 * ring);
        let end = after(VALUES, values) | after(COPIES, copies) | after(ATOMICS, atomics);
        Self(if end == batch.0 { end } else { end | Self::PARTWAY })
    }
}

/// The words in pinned memory that the proxy and the GPU share.
#[repr(C)]
#[derive(Default)]
pub struct InboxControl {
    /// The `Counts` that the proxy has filled.
    pub filled: Line<Word64>,
    /// A copy of the last batch, if that was small.
    flagged: Line<FlaggedEntry>,
    /// The `Counts` that the GPU has applied.
    pub applied: Line<Word64>,
    /// A copy of the lock, from which the proxy tells whether a waiter is present.
    pub lock_mirror: Line<Word32>,
    /// The sequence number of the last delivery kernel that ended. Querying the driver for this would break the
    /// application's stream captures.
    pub deliveries: Line<Word32>,
}

/// What [`Inbox::poll`] found.
pub enum Arrival {
    /// No entry is pending.
    None,
    /// A small batch, which it has applied.
    Applied,
    /// The end of a slice for the whole team to apply.
    Slice(Counts),
}

/// The GPU's side of an inbox.
#[repr(C, align(128))]
pub struct Inbox {
    /// A sequence lock: odd while held, and incremented by each acquisition and release.
    lock: Word32,
    /// A power of two up to 2^15: the entries of each ring.
    capacity: u32,
    /// The end of the last slice that was applied.
    applied: Word64,
    /// The end of that slice's batch.
    batch: Word64,
    control: *const InboxControl,
    entries: *const InboxEntry,
    /// The ticks in which a slice was last applied, and the lock last released. They are only hints for waiting
    /// threads.
    applied_at: Word32,
    released_at: Word32,
    /// The tick of the last poll by [`Inbox::lock_if_unserved`]; and the lock's sequence number if that poll found
    /// entries, or else an odd number.
    polled_at: Word32,
    unserved_seq: Word32,
}

/// Stores the current tick in `word`. Under loom it does nothing.
#[inline(always)]
fn record_tick(word: &Word32) {
    if !cfg!(loom) {
        word.store((sys::now_ns() >> TICK_LOG2) as u32, Order::Relaxed);
    }
}

// SAFETY: the pointers never change, and the lock guards what they lead to.
unsafe impl Sync for Inbox {}
// SAFETY: as above.
unsafe impl Send for Inbox {}

impl Inbox {
    /// An empty inbox.
    ///
    /// # Safety
    /// `entries` holds three rings of `capacity`. Both pointers outlive the inbox's use, and only a `Writer` on the
    /// same memory fills it.
    pub unsafe fn new(control: *const InboxControl, entries: *const InboxEntry, capacity: u32) -> Self {
        let long_ago = || Word32::new(BUSY_TICKS.wrapping_neg());
        let (lock, applied, batch) = (Word32::new(0), Word64::new(0), Word64::new(0));
        let (applied_at, released_at, polled_at, unserved_seq) = (long_ago(), long_ago(), long_ago(), Word32::new(1));
        Self { lock, capacity, applied, batch, control, entries, applied_at, released_at, polled_at, unserved_seq }
    }

    /// The words that the proxy shares.
    #[inline(always)]
    pub fn control(&self) -> &InboxControl {
        // SAFETY: valid by the contract of `new`.
        unsafe { &*self.control }
    }

    /// The lock's sequence number, which changes whenever a thread takes or releases the lock.
    #[inline(always)]
    pub fn seq(&self) -> u32 {
        self.lock.load(Order::Relaxed)
    }

    /// Whether nothing has been applied for `BUSY_TICKS`, and a thread has polled the inbox within `POLL_TICKS`.
    #[inline(always)]
    pub fn is_quiet(&self, now_ns: u64) -> bool {
        let age = |word: &Word32| ((now_ns >> TICK_LOG2) as u32).wrapping_sub(word.load(Order::Relaxed));
        (age(&self.applied_at) >= BUSY_TICKS) & (age(&self.released_at) < POLL_TICKS)
    }

    /// Takes the lock if it is free, and still at `seq`.
    #[inline(always)]
    pub fn try_lock(&self, seq: u32) -> bool {
        // Pairs with the release in `unlock`.
        let taken = seq.is_multiple_of(2) && self.lock.compare_swap(seq, seq | 1, Order::Acquire) == seq;
        if taken {
            self.control().lock_mirror.store(seq | 1, Order::SysRelaxed);
        }
        taken
    }

    /// Takes the lock if entries have been pending since an earlier tick, and no thread has taken the lock since.
    /// Polling crosses PCIe, so only one caller polls in each tick. The delay gives priority to a waiting team or the
    /// delivery kernel, which have far more threads.
    #[inline(always)]
    pub fn lock_if_unserved(&self) -> bool {
        let (last, tick) = (self.polled_at.load(Order::Relaxed), (sys::now_ns() >> TICK_LOG2) as u32);
        if last == tick || self.polled_at.compare_swap(last, tick, Order::Relaxed) != last {
            return false;
        }
        let (earlier, seq) = (self.unserved_seq.load(Order::Relaxed), self.seq());
        let has_arrivals = self.control().filled.load(Order::SysRelaxed) != self.applied.load(Order::Relaxed);
        self.unserved_seq.store(if has_arrivals { seq } else { 1 }, Order::Relaxed);
        has_arrivals && self.try_lock(earlier)
    }

    /// Releases the lock, and returns its new sequence number.
    ///
    /// # Safety
    /// The caller holds the lock.
    #[inline(always)]
    pub unsafe fn unlock(&self) -> u32 {
        record_tick(&self.released_at);
        let seq = self.seq().wrapping_add(1);
        self.control().lock_mirror.store(seq, Order::SysRelaxed);
        self.lock.store(seq, Order::Release);
        seq
    }

    /// Returns the end of the next slice for a team of `size`, if any entry is pending. The caller holds the lock.
    #[inline(always)]
    pub fn pending(&self, size: u32) -> Option<Counts> {
        self.slice_after(Counts(self.applied.load(Order::Relaxed)), size)
    }

    /// Like [`Inbox::pending`], but applies the next batch itself if the proxy has left a flagged copy of it.
    ///
    /// # Safety
    /// The caller holds the lock.
    #[inline(always)]
    pub unsafe fn poll(&self, size: u32) -> Arrival {
        let (applied, flagged) = (Counts(self.applied.load(Order::Relaxed)), self.control().flagged.load());
        // The copy counts only once `filled` has moved, so that `applied` never passes it.
        match self.slice_after(applied, size) {
            None => Arrival::None,
            Some(slice) if !flagged.follows(applied) => Arrival::Slice(slice),
            Some(_) => {
                // SAFETY: the caller holds the lock, and the copy follows what has been applied.
                self.acknowledge(unsafe { flagged.apply() });
                Arrival::Applied
            }
        }
    }

    #[inline(always)]
    fn slice_after(&self, applied: Counts, size: u32) -> Option<Counts> {
        let mut batch = self.batch.load(Order::Relaxed);
        // Pairs with the release in `Writer::publish`.
        let filled = self.control().filled.load(Order::SysAcquire);
        if !applied.is_partway() {
            if filled == applied.0 {
                return None;
            }
            batch = filled;
            self.batch.store(batch, Order::Relaxed);
        }
        Some(applied.slice(Counts(batch), size))
    }

    #[inline(always)]
    fn entry(&self, ring: u32, first: u16, nth: u32) -> &InboxEntry {
        let index = ring * self.capacity + ((u32::from(first) + nth) & (self.capacity - 1));
        // SAFETY: the mask keeps the index inside its ring.
        unsafe { &*self.entries.add(index as usize) }
    }

    /// Applies everything up to `filled`.
    ///
    /// # Safety
    /// The team's leader holds the lock and got `filled` from [`Inbox::pending`]; the team has synchronised since.
    #[inline(always)]
    pub unsafe fn apply<T: Team>(&self, team: T, filled: Counts) {
        let applied = Counts(self.applied.load(Order::Relaxed));
        let count = |ring| u32::from(filled.of(ring).wrapping_sub(applied.of(ring)));
        let entry = |ring, nth| self.entry(ring, applied.of(ring), nth);
        let (rank, size) = (team.rank(), team.size());

        let tiles = (size / TILE).max(1);
        let share = CopyShare { rank: rank % TILE, size: size.min(TILE) };
        let mut nth = rank / TILE;
        while rank / TILE < tiles && nth < count(COPIES) {
            // SAFETY: the entry is published, and the proxy has checked its addresses. Likewise below.
            unsafe { entry(COPIES, nth).apply_copy::<T>(share) };
            nth += tiles;
        }

        // The first `TILE` threads load one atomic each at the same time, since each load crosses PCIe, and then apply
        // them in order. The first loads overlap those of the values, unless this wait is inside a post and short of
        // registers.
        let (fetches, is_early) = (if size < TILE { 1 } else { TILE }, T::LOADS_IN_FLIGHT > 2);
        let fetch = |atomic: &mut Atomic, first: u32| {
            if rank < fetches && first + rank < count(ATOMICS) {
                // SAFETY: as above.
                *atomic = unsafe { entry(ATOMICS, first + rank).atomic() };
            }
        };
        let mut atomic = Atomic::NONE;
        nth = rank;
        loop {
            let (to, value, bytes) = if nth < count(VALUES) {
                // SAFETY: as above.
                unsafe { entry(VALUES, nth).value() }
            } else {
                (0, 0, 0)
            };
            if is_early && nth == rank {
                fetch(&mut atomic, 0);
            }
            // SAFETY: as above, or there are no bytes.
            unsafe { write_value(to, value, bytes) };
            nth += size;
            if nth >= count(VALUES) {
                break;
            }
        }

        nth = 0;
        while nth < count(ATOMICS) {
            let owner = nth & (fetches - 1);
            if owner == 0 && !(is_early && nth == 0) {
                fetch(&mut atomic, nth);
            }
            // Orders the team's copies, and the previous atomic, before the fence in `Atomic::apply`.
            team.sync();
            if rank == owner {
                // SAFETY: as above.
                unsafe { atomic.apply() };
            }
            nth += 1;
        }

        team.sync();
        if team.leads() {
            self.acknowledge(filled);
        }
    }

    /// Records that everything up to `end` has been applied, and tells the proxy if that ends a batch.
    #[inline(always)]
    fn acknowledge(&self, end: Counts) {
        record_tick(&self.applied_at);
        self.applied.store(end.0, Order::Relaxed);
        if !end.is_partway() {
            // Pairs with the acquire in `Writer::applied`: the data is in place, and the entries are free.
            sys::fence(true);
            self.control().applied.store(end.0, Order::SysRelaxed);
        }
    }
}
