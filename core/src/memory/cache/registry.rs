//! Finds the table of each peer process and local device.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use super::table::{CacheTable, PeerCache};
use super::{CachedMapping, Limits};
use crate::sys::sync::Mutex;

/// A peer's per-process id, and the local device that its memory is mapped for.
type TableKey = (u128, Option<u32>);

/// Mappings of other processes' memory. Only [`Cache::connect`] takes a lock that peers share.
pub struct Cache<M> {
    limits: Limits,
    /// Endpoints and guards own the tables. A peer that reconnects while an old guard lives gets the same table, so
    /// an eviction still sees that guard.
    tables: Mutex<BTreeMap<TableKey, Weak<CacheTable<M>>>>,
}

impl<M: CachedMapping> Cache<M> {
    /// An empty cache, with these limits on each table.
    pub fn new(limits: Limits) -> Self {
        Self { limits, tables: Mutex::new(BTreeMap::new()) }
    }

    /// An endpoint on the table of this [process](crate::Identity::process) and local GPU (`None` for the CPU).
    pub fn connect(&self, process: u128, device: Option<u32>) -> PeerCache<M> {
        let mut tables = self.tables.lock();
        let table = tables.get(&(process, device)).and_then(Weak::upgrade).unwrap_or_else(|| {
            let table = Arc::new(CacheTable::new(self.limits));
            tables.retain(|_, table| table.strong_count() > 0);
            tables.insert((process, device), Arc::downgrade(&table));
            table
        });
        drop(tables);
        PeerCache::new(table)
    }

    /// The number of tables that an endpoint or a guard still uses.
    pub fn tables(&self) -> usize {
        self.tables.lock().values().filter(|table| table.strong_count() > 0).count()
    }
}
