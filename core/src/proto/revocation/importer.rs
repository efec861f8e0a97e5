//! The importer's side: one session's imports, and what must be undone when a region is revoked or the peer ends.

use alloc::collections::{BTreeMap, VecDeque};
use alloc::vec::Vec;

use crate::{Error, Result, Status};

/// What the importer must do, in the order in which [`ImporterState::poll_action`] gives them. `K` is a region's key,
/// and `I` names an import.
#[derive(Debug, PartialEq, Eq)]
pub enum ImporterAction<K, I> {
    /// Make this import's handles stale.
    Retire(I),
    /// Close the region's cached mapping.
    Evict(K),
    /// Answer the owner's revocation of this region.
    Acknowledge(u32),
}

/// A region of the peer that has been imported and not revoked, or is still held.
struct ImportedRegion<K, I> {
    /// Set once the owner has granted it, and kept after the last release, since the mapping stays in the cache.
    key: Option<K>,
    /// Imports that wait for the owner's answer, and those that it has granted and that have not ended.
    asking: u32,
    holds: u32,
    live: Vec<I>,
    is_revoked: bool,
}

/// One session's imports, by the numbers of their regions.
pub struct ImporterState<K, I> {
    regions: BTreeMap<u32, ImportedRegion<K, I>>,
    actions: VecDeque<ImporterAction<K, I>>,
    is_disconnected: bool,
    /// The peer will send no revocation, so no mapping of its memory stays in the cache.
    is_lost: bool,
}

impl<K, I> Default for ImporterState<K, I> {
    fn default() -> Self {
        Self { regions: BTreeMap::new(), actions: VecDeque::new(), is_disconnected: false, is_lost: false }
    }
}

impl<K, I: Copy + PartialEq> ImporterState<K, I> {
    /// The next thing to do. Each of the other methods may leave some.
    pub fn poll_action(&mut self) -> Option<ImporterAction<K, I>> {
        self.actions.pop_front()
    }

    /// The imports that have been admitted and not retired by their holder.
    pub fn imports(&self) -> impl Iterator<Item = I> {
        self.regions.values().flat_map(|region| region.live.iter().copied())
    }

    /// Notes an import before its owner is asked, whose revocation may then come at any time. It needs
    /// [`ImporterState::granted`] or [`ImporterState::refused`].
    pub fn begin(&mut self, region: u32) {
        let new = || ImportedRegion { key: None, asking: 0, holds: 0, live: Vec::new(), is_revoked: false };
        self.regions.entry(region).or_insert_with(new).asking += 1;
    }

    /// Notes that the owner has granted a key, whose memory may then be mapped. It needs [`ImporterState::end`].
    pub fn granted(&mut self, region: u32, key: K) {
        self.update(region, |known| {
            (known.key, known.asking, known.holds) = (Some(key), known.asking - 1, known.holds + 1)
        });
    }

    /// Notes that an import got no hold.
    pub fn refused(&mut self, region: u32) {
        self.update(region, |known| known.asking -= 1);
    }

    /// Lets an import's handles become live, unless its region was revoked meanwhile.
    pub fn admit(&mut self, region: u32, import: I) -> Result<()> {
        let known = self.regions.get_mut(&region).filter(|known| !known.is_revoked && !self.is_disconnected);
        let revoked = || Error::new(Status::Revoked, "the key was revoked while it was being imported");
        known.map(|known| known.live.push(import)).ok_or_else(revoked)
    }

    /// Begins to release an import.
    pub fn retire(&mut self, region: u32, import: I) {
        self.update(region, |known| known.live.retain(|&live| live != import));
        self.actions.push_back(ImporterAction::Retire(import));
    }

    /// Ends an import whose mapping has been released. The owner may then be told.
    pub fn end(&mut self, region: u32) {
        self.update(region, |known| known.holds -= 1);
    }

    /// The owner has revoked a region. Its imports keep their mappings until they are released, because a kernel may be
    /// using them.
    pub fn revoked(&mut self, region: u32) {
        let live = self.regions.get(&region).into_iter().flat_map(|known| &known.live);
        self.actions.extend(live.map(|&import| ImporterAction::Retire(import)));
        self.update(region, |known| known.is_revoked = true);
        self.actions.push_back(ImporterAction::Acknowledge(region));
    }

    /// The application has disconnected.
    pub fn disconnect(&mut self) {
        self.is_disconnected = true;
        let live = self.regions.values().flat_map(|known| &known.live);
        self.actions.extend(live.map(|&import| ImporterAction::Retire(import)));
    }

    /// The peer is lost, or the session ends.
    pub fn lose(&mut self) {
        self.is_lost = true;
        for region in Vec::from_iter(self.regions.keys().copied()) {
            self.update(region, |_| {});
        }
    }

    /// Changes a region's entry, and forgets what that leaves of no further use.
    fn update(&mut self, region: u32, change: impl FnOnce(&mut ImportedRegion<K, I>)) {
        let Some(known) = self.regions.get_mut(&region) else { return };
        change(known);
        // An import that is still asking does not keep the mapping: the owner may refuse it, and free the memory.
        if known.holds == 0 && (known.is_revoked || self.is_lost) {
            self.actions.extend(known.key.take().map(ImporterAction::Evict));
        }
        if known.asking == 0 && known.key.is_none() {
            self.regions.remove(&region);
        }
    }
}
