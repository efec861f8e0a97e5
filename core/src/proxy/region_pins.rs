//! One shard's use of the region table: its checks on requests, and the regions that its transfers keep from ending.

use std::sync::Arc;

use peal_device::internals::inbox::Mark;

use super::region_table::{RegionAddr, RegionTable, RegionView};
use crate::Result;

#[derive(Clone, Copy, Default)]
struct RegionUse {
    /// How many transfers are in progress on the region.
    pins: u32,
    /// The last inbox entry that touches it.
    last_mark: Mark,
}

/// This is accessed only under the shard's lock, which makes its reads of the table sound.
pub(crate) struct RegionPins {
    table: Arc<RegionTable>,
    /// By the region's index.
    uses: Vec<RegionUse>,
}

impl RegionPins {
    pub(super) fn new(table: Arc<RegionTable>) -> Result<Self> {
        let mut uses = Vec::new();
        uses.try_reserve_exact(table.capacity())?;
        uses.resize(table.capacity(), RegionUse::default());
        Ok(Self { table, uses })
    }

    /// A region that the peer of an inbound session may use, with positions as in a frame.
    #[inline]
    pub fn for_peer(&self, session: u32, number: u32, is_written: bool) -> Option<RegionView> {
        self.table.for_peer(session, number, is_written)
    }

    /// Checks the local end of one of our own WQEs, and gives its region's lkeys too.
    #[inline]
    pub fn for_wqe(&self, on_gpu: bool, key: u32, address: u64, bytes: u64) -> Option<(RegionAddr, &[u32])> {
        self.table.for_wqe(on_gpu, key, address, bytes)
    }

    /// [`RegionInfo::first_rkey`](super::RegionInfo::first_rkey) of a region that is pinned, or was found in this pass.
    pub fn first_rkey(&self, region: u32) -> Option<u64> {
        self.table.first_rkey(region)
    }

    /// Whether a pinned region has begun to end.
    #[inline]
    pub fn is_closed(&self, region: u32) -> bool {
        self.table.is_closed(region)
    }

    #[inline]
    pub fn pin(&mut self, region: u32) {
        self.uses[region as usize].pins += 1;
    }

    #[inline]
    pub fn unpin(&mut self, region: u32) {
        self.uses[region as usize].pins -= 1;
    }

    /// Keeps the region until the GPU has applied the inbox up to `mark`.
    #[inline]
    pub fn touch(&mut self, region: u32, mark: Mark) {
        self.uses[region as usize].last_mark = mark;
    }

    pub(super) fn is_unused(&self, region: u32, applied: Mark) -> bool {
        let RegionUse { pins, last_mark } = self.uses[region as usize];
        pins == 0 && last_mark <= applied
    }
}
