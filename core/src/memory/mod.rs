//! Allocating, registering and sharing memory.

mod block;
pub(crate) mod cache;
mod descriptors;
mod export;
pub(crate) mod holds;
mod host_range;
mod import;
mod layout;
mod mapper;
mod peer_access;
mod pin;
mod pool;
mod registration;
mod shared_file;
#[cfg(test)]
pub(crate) mod tests;

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Weak};

pub use block::{Backing, MemoryBlock};
pub use mapper::{CacheLease, Mapper, Mapping};
pub use pool::{ImportedAllocation, ImportedPool, Pool, PoolOptions};
pub use registration::Registration;
pub use shared_file::SharedFile;

use crate::sys::sync::Mutex;
/// The value that others still hold under `key`, or else a new one.
fn get_or_insert<K: Hash + Eq, V>(table: &Mutex<HashMap<K, Weak<V>>>, key: K, make: impl FnOnce() -> V) -> Arc<V> {
    let mut table = table.lock();
    table.get(&key).and_then(Weak::upgrade).unwrap_or_else(|| {
        let value = Arc::new(make());
        table.retain(|_, value| value.strong_count() > 0);
        table.insert(key, Arc::downgrade(&value));
        value
    })
}
