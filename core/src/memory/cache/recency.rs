//! A list of slots in order of last use, with constant-time insertion and removal.

use alloc::vec;
use alloc::vec::Vec;

#[derive(Clone, Copy, Default)]
struct LruNode {
    older: u32,
    newer: u32,
}

/// A circular list through node 0; slot `n` is node `n + 1`. The links are stored apart from the entries, so that
/// updating an adjacent node seldom misses the CPU's cache.
pub(super) struct Recency(Vec<LruNode>);

impl Recency {
    pub(super) fn new() -> Self {
        Self(vec![LruNode::default()])
    }

    /// Makes room for `slot`, so that `push` never allocates.
    pub(super) fn reserve(&mut self, slot: usize) {
        assert!(slot < u32::MAX as usize, "too many mappings");
        self.0.resize(self.0.len().max(slot + 2), LruNode::default());
    }

    /// Adds an unlisted slot as the most recent.
    #[inline]
    pub(super) fn push(&mut self, slot: usize) {
        let node = slot as u32 + 1;
        let older = core::mem::replace(&mut self.0[0].older, node);
        self.0[older as usize].newer = node;
        self.0[slot + 1] = LruNode { older, newer: 0 };
    }

    /// Removes a listed slot.
    #[inline]
    pub(super) fn remove(&mut self, slot: usize) {
        let LruNode { older, newer } = self.0[slot + 1];
        self.0[older as usize].newer = newer;
        self.0[newer as usize].older = older;
    }

    #[inline]
    pub(super) fn oldest(&self) -> Option<usize> {
        (self.0[0].newer as usize).checked_sub(1)
    }
}
