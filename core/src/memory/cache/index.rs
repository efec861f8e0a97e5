//! The entries of one table, and the policy that says which to open and close. It takes no lock and calls nothing.

use alloc::boxed::Box;
use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::hash::BuildHasher;
use core::ops::Range;

use hashbrown::{DefaultHashBuilder, HashTable};
use slab::Slab;

use super::recency::Recency;
use super::{Allocation, Limits, Stats};
use crate::{Error, Result, Status};

/// Names an entry until it is forgotten. Releasing by slot cannot hit a later entry at the same address.
pub type CacheSlot = usize;

/// What the owner of the index must do next.
pub enum CacheStep<V, T> {
    /// Nothing more.
    Done(T),
    /// Ask again after another thread has finished opening or closing.
    Wait,
    /// Close this value, call [`Index::forget`], and ask again.
    Close(CacheSlot, V),
}

/// An entry that [`Index::acquire`] has counted one more user of.
pub enum Acquired {
    /// It is open.
    Hit(CacheSlot),
    /// It is new: open it, and call [`Index::opened`] or [`Index::forget`].
    Miss(CacheSlot),
}

enum EntryState<V> {
    Opening,
    Open(V),
    Closing,
}

/// The usual single id is stored inline, so that comparing it follows no pointer.
enum BufferIds {
    One(u64),
    Many(Box<[u64]>),
}

/// CPU cache misses dominate the cost of a hit in a large table, so an entry is exactly one cache line.
#[repr(align(64))]
struct CacheEntry<V> {
    range: Range<u64>,
    kind: u8,
    buffer_ids: BufferIds,
    state: EntryState<V>,
    users: usize,
    /// False once stale or evicted: it then closes with its last user.
    keep: bool,
}

impl<V> CacheEntry<V> {
    fn is(&self, wanted: &Allocation) -> bool {
        (self.range.start, self.range.end - self.range.start, self.kind) == (wanted.base, wanted.len, wanted.kind)
            && match &self.buffer_ids {
                BufferIds::One(id) => wanted.buffer_ids == [*id],
                BufferIds::Many(ids) => wanted.buffer_ids == &**ids,
            }
    }

    fn overlaps(&self, range: &Range<u64>) -> bool {
        self.range.start < range.end && range.start < self.range.end
    }
}

const _: () = assert!(size_of::<CacheEntry<usize>>() == 64);

/// The mappings of one peer process on one local device.
pub struct Index<V> {
    entries: Slab<CacheEntry<V>>,
    /// The current entries, which never overlap: hashed for hits, and ordered for finding overlaps.
    by_base: HashTable<u32>,
    hasher: DefaultHashBuilder,
    in_order: BTreeMap<u64, CacheSlot>,
    /// The entries that are not current: stale but still in use, or closing. There are few.
    retired: Vec<CacheSlot>,
    /// The open entries with no user.
    idle: Recency,
    limits: Limits,
    endpoints: usize,
    stats: Stats,
}

impl<V> Index<V> {
    /// An empty index with no endpoint.
    pub fn new(limits: Limits) -> Self {
        Self {
            entries: Slab::new(),
            by_base: HashTable::new(),
            hasher: DefaultHashBuilder::default(),
            in_order: BTreeMap::new(),
            retired: Vec::new(),
            idle: Recency::new(),
            limits,
            endpoints: 0,
            stats: Stats::default(),
        }
    }

    /// What it holds and has done.
    pub fn stats(&self) -> Stats {
        self.stats
    }

    /// Counts one more endpoint.
    pub fn connect(&mut self) {
        self.endpoints += 1;
    }

    /// Counts one endpoint fewer. With none left, every idle entry is surplus.
    pub fn disconnect(&mut self) {
        self.endpoints -= 1;
    }

    /// The value of an open entry.
    pub fn value(&self, slot: CacheSlot) -> Option<&V> {
        match &self.entries[slot].state {
            EntryState::Open(value) => Some(value),
            EntryState::Opening | EntryState::Closing => None,
        }
    }

    /// The next step towards holding `wanted`.
    #[inline]
    pub fn acquire(&mut self, wanted: &Allocation) -> Result<CacheStep<V, Acquired>> {
        if let Some(slot) = self.current(wanted.base) {
            let entry = &mut self.entries[slot];
            if matches!(entry.state, EntryState::Open(_)) && entry.is(wanted) {
                if entry.users == 0 {
                    self.idle.remove(slot);
                }
                entry.users += 1;
                self.stats.hits += 1;
                return Ok(CacheStep::Done(Acquired::Hit(slot)));
            }
        }
        self.miss(wanted)
    }

    #[cold]
    fn miss(&mut self, wanted: &Allocation) -> Result<CacheStep<V, Acquired>> {
        let Allocation { base, len, kind, buffer_ids } = *wanted;
        let Some(end) = base.checked_add(len).filter(|_| len > 0) else {
            return Err(Error::new(Status::BadKey, format_args!("no allocation has {len} bytes at {base:#x}")));
        };
        let range = base..end;
        loop {
            let Some(slot) = self.overlapping(&range).next() else { break };
            match &self.entries[slot] {
                CacheEntry { state: EntryState::Opening, .. } => return Ok(CacheStep::Wait),
                CacheEntry { users: 0, .. } => return Ok(self.start_closing(slot)),
                _ => self.retire(slot),
            }
        }
        if self.is_closing(|entry| entry.overlaps(&range)) {
            return Ok(CacheStep::Wait);
        }
        // Room is made first, so that the limits hold while the new mapping opens too.
        if let Some(slot) = self.surplus(1, len) {
            return Ok(self.start_closing(slot));
        }
        let buffer_ids = if let [id] = *buffer_ids { BufferIds::One(id) } else { BufferIds::Many(buffer_ids.into()) };
        let entry = CacheEntry { range, kind, buffer_ids, state: EntryState::Opening, users: 1, keep: true };
        let slot = self.entries.insert(entry);
        self.idle.reserve(slot);
        let hash = |&slot: &u32| self.hasher.hash_one(self.entries[slot as CacheSlot].range.start);
        self.by_base.insert_unique(self.hasher.hash_one(base), slot as u32, hash);
        self.in_order.insert(base, slot);
        self.stats.entries += 1;
        self.stats.bytes += u128::from(len);
        self.stats.misses += 1;
        Ok(CacheStep::Done(Acquired::Miss(slot)))
    }

    /// Publishes the value of an opening entry.
    pub fn opened(&mut self, slot: CacheSlot, value: V) {
        self.entries[slot].state = EntryState::Open(value);
    }

    /// Removes an entry that has closed, or has failed to open.
    pub fn forget(&mut self, slot: CacheSlot) {
        if matches!(self.entries[slot].state, EntryState::Opening) {
            self.write_off(slot);
        }
        self.retired.retain(|&other| other != slot);
        self.entries.remove(slot);
    }

    /// Counts one user fewer, and gives the first step of the [`Index::trim`] that follows.
    #[inline]
    pub fn release(&mut self, slot: CacheSlot) -> CacheStep<V, ()> {
        let entry = &mut self.entries[slot];
        entry.users -= 1;
        if entry.users == 0 {
            self.idle.push(slot);
            if !entry.keep {
                return self.start_closing(slot);
            }
        }
        self.trim()
    }

    /// The next step towards holding the limits.
    #[inline]
    pub fn trim(&mut self) -> CacheStep<V, ()> {
        self.surplus(0, 0).map_or(CacheStep::Done(()), |slot| self.start_closing(slot))
    }

    /// The next step towards having `unwanted` closed. Ends with whether it is still in use.
    pub fn evict(&mut self, unwanted: &Allocation) -> CacheStep<V, bool> {
        if let Some(slot) = self.current(unwanted.base).filter(|&slot| self.entries[slot].is(unwanted)) {
            if self.entries[slot].users == 0 {
                return self.start_closing(slot);
            }
            // It stays current: other keys may name the same allocation, and must not map it a second time.
            self.entries[slot].keep = false;
            return CacheStep::Done(true);
        }
        if self.is_closing(|entry| entry.is(unwanted)) {
            return CacheStep::Wait;
        }
        CacheStep::Done(self.retired.iter().any(|&slot| self.entries[slot].is(unwanted)))
    }

    /// The next step towards having nothing idle or closing in `range`.
    pub fn close_idle(&mut self, range: &Range<u64>) -> CacheStep<V, ()> {
        let oldest = self.idle.oldest().filter(|&slot| self.entries[slot].overlaps(range));
        match oldest.or_else(|| self.overlapping(range).find(|&slot| self.entries[slot].users == 0)) {
            Some(slot) => self.start_closing(slot),
            None if self.is_closing(|entry| entry.overlaps(range)) => CacheStep::Wait,
            None => CacheStep::Done(()),
        }
    }

    #[inline]
    fn current(&self, base: u64) -> Option<CacheSlot> {
        let found =
            self.by_base.find(self.hasher.hash_one(base), |&slot| self.entries[slot as CacheSlot].range.start == base);
        found.map(|&slot| slot as CacheSlot)
    }

    fn overlapping(&self, range: &Range<u64>) -> impl Iterator<Item = CacheSlot> {
        let below_end = self.in_order.range(..range.end).rev().map(|(_, &slot)| slot);
        below_end.take_while(|&slot| self.entries[slot].overlaps(range))
    }

    fn is_closing(&self, matches: impl Fn(&CacheEntry<V>) -> bool) -> bool {
        let mut retired = self.retired.iter().map(|&slot| &self.entries[slot]);
        retired.any(|entry| matches!(entry.state, EntryState::Closing) && matches(entry))
    }

    /// The idle entry to close, if the table would be over its limits with this much more.
    #[inline]
    fn surplus(&self, entries: usize, bytes: u64) -> Option<CacheSlot> {
        let over = self.endpoints == 0
            || self.stats.entries + entries > self.limits.entries
            || self.stats.bytes + u128::from(bytes) > u128::from(self.limits.bytes);
        if over { self.idle.oldest() } else { None }
    }

    /// Takes an entry out of the current ones, unless it has left already.
    fn retire(&mut self, slot: CacheSlot) {
        let entry = &mut self.entries[slot];
        entry.keep = false;
        if let Ok(current) =
            self.by_base.find_entry(self.hasher.hash_one(entry.range.start), |&other| other as CacheSlot == slot)
        {
            current.remove();
            self.in_order.remove(&entry.range.start);
            self.retired.push(slot);
        }
    }

    /// Retires an entry, and stops counting it against the limits.
    fn write_off(&mut self, slot: CacheSlot) {
        self.retire(slot);
        let range = &self.entries[slot].range;
        self.stats.entries -= 1;
        self.stats.bytes -= u128::from(range.end - range.start);
    }

    #[cold]
    fn start_closing<T>(&mut self, slot: CacheSlot) -> CacheStep<V, T> {
        self.idle.remove(slot);
        self.write_off(slot);
        match core::mem::replace(&mut self.entries[slot].state, EntryState::Closing) {
            EntryState::Open(value) => CacheStep::Close(slot, value),
            EntryState::Opening | EntryState::Closing => unreachable!("an idle entry is open"),
        }
    }
}
