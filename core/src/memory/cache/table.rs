//! One table, shared between threads: its lock is never held while a mapping opens or closes.

use core::ops::{Deref, Range};
use core::ptr::NonNull;
use core::{fmt, mem};
use std::sync::Arc;

use super::index::{Acquired, CacheSlot, CacheStep, Index};
use super::{Allocation, CachedMapping, Eviction, Limits, Stats};
use crate::Result;
use crate::sys::sync::{Condvar, Mutex, MutexGuard};

/// Each mapping is in an `Arc` that is never cloned. Unlike a `Box`, it may move while guards point into it.
type Entries<M> = Index<Arc<M>>;

pub(super) struct CacheTable<M> {
    index: Mutex<Entries<M>>,
    /// Signalled when an entry stops opening or closing.
    settled: Condvar,
}

/// An entry that is opening or closing. Dropping it forgets the entry, so that not even a panic strands a waiter.
struct TransitionGuard<'a, M>(&'a CacheTable<M>, CacheSlot);

impl<M> Drop for TransitionGuard<'_, M> {
    fn drop(&mut self) {
        self.0.index.lock().forget(self.1);
        self.0.settled.notify_all();
    }
}

impl<M: CachedMapping> CacheTable<M> {
    pub(super) fn new(limits: Limits) -> Self {
        Self { index: Mutex::new(Index::new(limits)), settled: Condvar::new() }
    }

    fn close(&self, index: MutexGuard<'_, Entries<M>>, slot: CacheSlot, mapping: Arc<M>) -> Result<()> {
        drop(index);
        let _closing = TransitionGuard(self, slot);
        Arc::into_inner(mapping).expect("the table is a mapping's only owner").close()
    }

    /// Takes steps until there is none left. A failed close stops nothing, and the first failure is returned.
    #[inline]
    fn run<T>(&self, mut next: impl FnMut(&mut Entries<M>) -> CacheStep<Arc<M>, T>) -> Result<T> {
        let mut closed = Ok(());
        let mut index = self.index.lock();
        loop {
            match next(&mut index) {
                CacheStep::Done(outcome) => return closed.map(|()| outcome),
                CacheStep::Wait => index = self.settled.wait(index),
                CacheStep::Close(slot, mapping) => {
                    closed = closed.and(self.close(index, slot, mapping));
                    index = self.index.lock();
                }
            }
        }
    }
}

/// A share in a table that must be given back once: by a call that returns the error, or else on drop.
struct MappingRef<M: CachedMapping> {
    table: Arc<CacheTable<M>>,
    held: Option<HeldMapping>,
}

enum HeldMapping {
    Endpoint,
    Entry(CacheSlot),
}

impl<M: CachedMapping> MappingRef<M> {
    #[inline]
    fn give_back(&mut self) -> Result<()> {
        if self.held.is_none() {
            return Ok(());
        }
        self.table.run(|index| match self.held.take() {
            Some(HeldMapping::Entry(slot)) => index.release(slot),
            Some(HeldMapping::Endpoint) => {
                index.disconnect();
                index.trim()
            }
            None => index.trim(),
        })
    }
}

impl<M: CachedMapping> Drop for MappingRef<M> {
    #[inline]
    fn drop(&mut self) {
        if let Err(error) = self.give_back() {
            log::warn!("closing a peer's mapping: {error}");
        }
    }
}

/// One connection's use of a table. When the last one closes, idle mappings close, and busy ones with their guards.
pub struct PeerCache<M: CachedMapping>(MappingRef<M>);

impl<M: CachedMapping> PeerCache<M> {
    pub(super) fn new(table: Arc<CacheTable<M>>) -> Self {
        table.index.lock().connect();
        Self(MappingRef { table, held: Some(HeldMapping::Endpoint) })
    }

    /// The mapping of `wanted`, from the table or else from `open`. A hit allocates nothing.
    ///
    /// Before `open` runs, idle mappings that overlap `wanted` or exceed the limits are closed; if that fails, so does
    /// this call. Other threads that want this range wait meanwhile. `open` may call [`PeerCache::close_idle`] and
    /// [`PeerCache::close_idle_overlaps`], but must not acquire from this table.
    #[inline]
    pub fn acquire(&self, wanted: &Allocation, open: impl FnOnce() -> Result<M>) -> Result<Guard<M>> {
        let table = &*self.0.table;
        let mut index = table.index.lock();
        loop {
            match index.acquire(wanted)? {
                CacheStep::Done(Acquired::Hit(slot)) => return Ok(self.guard(&index, slot)),
                CacheStep::Done(Acquired::Miss(slot)) => {
                    drop(index);
                    return self.open(slot, open);
                }
                CacheStep::Wait => index = table.settled.wait(index),
                CacheStep::Close(slot, mapping) => {
                    table.close(index, slot, mapping).map_err(|error| error.during("closing an old mapping"))?;
                    index = table.index.lock();
                }
            }
        }
    }

    #[cold]
    fn open(&self, slot: CacheSlot, open: impl FnOnce() -> Result<M>) -> Result<Guard<M>> {
        let table = &*self.0.table;
        let opening = TransitionGuard(table, slot);
        let mapping = Arc::new(open()?);
        mem::forget(opening);
        let mut index = table.index.lock();
        index.opened(slot, mapping);
        table.settled.notify_all();
        Ok(self.guard(&index, slot))
    }

    #[inline]
    fn guard(&self, index: &Entries<M>, slot: CacheSlot) -> Guard<M> {
        let mapping = NonNull::from(&**index.value(slot).expect("an acquired entry is open"));
        Guard { mapping, share: MappingRef { table: Arc::clone(&self.0.table), held: Some(HeldMapping::Entry(slot)) } }
    }

    /// Closes the mapping of `unwanted` now, or else with its last guard. A successor at its address is left alone.
    pub fn evict(&self, unwanted: &Allocation) -> Result<Eviction> {
        let busy = self.0.table.run(|index| index.evict(unwanted))?;
        Ok(if busy { Eviction::Busy } else { Eviction::Closed })
    }

    /// Closes the idle mappings that overlap `range`, and waits for those that other threads are closing.
    pub fn close_idle_overlaps(&self, range: Range<u64>) -> Result<()> {
        self.0.table.run(|index| index.close_idle(&range))
    }

    /// Closes every idle mapping, and waits for those that other threads are closing.
    pub fn close_idle(&self) -> Result<()> {
        self.close_idle_overlaps(0..u64::MAX)
    }

    /// What the table holds and has done.
    pub fn stats(&self) -> Stats {
        self.0.table.index.lock().stats()
    }

    /// The same as dropping it, but a failure to close a mapping is returned, not logged.
    pub fn close(mut self) -> Result<()> {
        self.0.give_back()
    }
}

/// Keeps one mapping open. It may outlive its endpoint and the cache.
pub struct Guard<M: CachedMapping> {
    mapping: NonNull<M>,
    share: MappingRef<M>,
}

// SAFETY: a guard lends `&M` and may close the mapping on any thread, as an `Arc<M>` would; `M` is `Send + Sync`.
unsafe impl<M: CachedMapping> Send for Guard<M> {}
// SAFETY: as for `Send`.
unsafe impl<M: CachedMapping> Sync for Guard<M> {}

impl<M: CachedMapping> Guard<M> {
    /// The same as dropping it, but a failure to close a mapping is returned, not logged.
    #[inline]
    pub fn release(mut self) -> Result<()> {
        self.share.give_back()
    }
}

impl<M: CachedMapping> Deref for Guard<M> {
    type Target = M;

    fn deref(&self) -> &M {
        // SAFETY: the guard keeps the table alive and counts as a user of the entry, and the index gives up a mapping
        // only when it has no user.
        unsafe { self.mapping.as_ref() }
    }
}

impl<M: CachedMapping + fmt::Debug> fmt::Debug for Guard<M> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        M::fmt(self, formatter)
    }
}
