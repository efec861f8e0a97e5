//! The mapping cache: a peer's allocation is mapped once, however many keys name it.
//!
//! `index` decides what to open and close, and needs only `alloc`. `table` carries that out with no lock held, and
//! `registry` finds the table of each peer process and local device.

pub mod index;
mod recency;
#[cfg(feature = "std")]
mod registry;
#[cfg(feature = "std")]
mod table;

#[cfg(feature = "std")]
pub use registry::Cache;
#[cfg(feature = "std")]
pub use table::{Guard, PeerCache};

use crate::Result;

/// What the cache holds: something opened that must be closed.
pub trait CachedMapping: Send + Sync + Sized {
    /// Called exactly once, with no lock held. The cache forgets the mapping whatever the result.
    fn close(self) -> Result<()>;
}

/// One allocation of a peer, as its key describes it. A hit needs every field to be equal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Allocation<'a> {
    /// Where it starts in the peer's address space.
    pub base: u64,
    /// Its length in bytes.
    pub len: u64,
    /// How it is shared, in the caller's numbering.
    pub kind: u8,
    /// The buffer id of each chunk. These tell an allocation from an earlier one at the same address.
    pub buffer_ids: &'a [u64],
}

/// How much one table keeps mapped. Mappings in use count, but only idle ones are closed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// The number of mappings.
    pub entries: usize,
    /// The sum of their lengths.
    pub bytes: u64,
}

impl Limits {
    /// Keeps everything. The default.
    pub const UNLIMITED: Self = Self { entries: usize::MAX, bytes: u64::MAX };
    /// Caching off: a mapping closes with its last guard.
    pub const OFF: Self = Self { entries: 0, bytes: 0 };
}

impl Default for Limits {
    fn default() -> Self {
        Self::UNLIMITED
    }
}

/// What became of an evicted allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Eviction {
    /// It is not mapped any more, or never was.
    Closed,
    /// It is in use, and closes with its last guard.
    Busy,
}

/// What a table holds and has done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stats {
    /// Mappings that are open or opening, stale ones included.
    pub entries: usize,
    /// The sum of their lengths. A peer chooses these, so it is wide enough not to overflow.
    pub bytes: u128,
    /// Acquires that found their mapping.
    pub hits: u64,
    /// Acquires that had to open it.
    pub misses: u64,
}
