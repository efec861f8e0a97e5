//! The context's regions as the proxy checks requests against them. Shards read it without a lock, so registering and
//! importing never hold up the data path.
//!
//! An entry is published by a release store of its number. It is rewritten only after every shard, under its own lock,
//! has let go of the region that it held.

use std::cell::UnsafeCell;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use crate::Result;
use crate::proto::layout::Id;
use crate::sys::sync::Mutex;

const INDEX_BITS: u32 = 20;
/// One less than the bits allow, so that no region's number is [`NO_REGION`].
const GENERATIONS: u32 = u32::MAX >> INDEX_BITS;
/// No region has this number or index.
pub(crate) const NO_REGION: u32 = u32::MAX;

pub(crate) const DEREGISTERED: &str = "a request names a local region that was deregistered before a flush";

/// The number by which requests and keys name a region.
pub(crate) fn region_number(id: Id) -> u32 {
    (id.generation % GENERATIONS) << INDEX_BITS | id.index
}

/// Where a range starts for each kind of thread; 0 where it has no address.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Addresses {
    pub cpu: u64,
    pub gpu: u64,
}

impl Addresses {
    /// The address that a posting thread puts in a WQE.
    pub fn for_threads(self, on_gpu: bool) -> u64 {
        if on_gpu || self.cpu == 0 { self.gpu } else { self.cpu }
    }

    /// Whether it is mapped for the GPU's threads, and not for the host's.
    #[inline]
    pub fn is_gpu_only(self) -> bool {
        self.cpu == 0 && self.gpu != 0
    }

    pub fn plus(self, offset: u64) -> Self {
        let shift = |address| if address == 0 { 0 } else { address + offset };
        Self { cpu: shift(self.cpu), gpu: shift(self.gpu) }
    }
}

/// What the proxy knows of a region.
#[derive(Default)]
pub(crate) struct RegionInfo {
    pub start: Addresses,
    pub length: u64,
    pub is_read_only: bool,
    /// By memory domain. It is empty if a NIC could not register the region.
    pub lkeys: Vec<u32>,
    /// What peers name it by in the first memory domain, if it has MRs.
    pub first_rkey: Option<u64>,
    /// The lkey by which our own WQEs name it, in place of its number, in a context whose threads drive a NIC.
    pub alias: Option<u32>,
}

/// A checked position in a region.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RegionAddr {
    /// The region's index.
    pub region: u32,
    pub at: Addresses,
}

/// A region as one requester sees it, which checks any number of its requests.
#[derive(Clone, Copy)]
pub(crate) struct RegionView {
    /// The region's first byte.
    pub start: RegionAddr,
    /// The position by which requests name that byte.
    origin: u64,
    length: u64,
}

impl RegionView {
    #[inline]
    fn new(region: u32, info: &RegionInfo, origin: u64) -> Self {
        Self { start: RegionAddr { region, at: info.start }, origin, length: info.length }
    }

    /// The offset of a range, if the region holds it.
    #[inline]
    pub fn offset(&self, position: u64, bytes: u64) -> Option<u64> {
        let offset = position.checked_sub(self.origin)?;
        (offset.checked_add(bytes)? <= self.length).then_some(offset)
    }

    #[inline]
    pub fn place(&self, position: u64, bytes: u64) -> Option<RegionAddr> {
        self.offset(position, bytes).map(|offset| RegionAddr { at: self.start.at.plus(offset), ..self.start })
    }
}

#[derive(Default)]
struct LiveRegion {
    info: RegionInfo,
    /// A bit for each inbound session that has shown the region's key.
    admitted: Box<[AtomicU64]>,
}

struct RegionEntry {
    /// [`NO_REGION`] unless the region takes new requests.
    number: AtomicU32,
    /// The index of the next region in its alias's bucket.
    next_alias: AtomicU32,
    region: UnsafeCell<LiveRegion>,
}

/// Indexed like the descriptors.
pub(crate) struct RegionTable {
    entries: Vec<RegionEntry>,
    /// A hash table of aliases: the index of each bucket's first region.
    alias_buckets: Box<[AtomicU32]>,
    sessions: u32,
    /// Serialises writers. No shard takes it.
    writing: Mutex<()>,
}

// SAFETY: an entry's cell is written only under `writing`, before its number is published, and is read only under
// `writing` or by a shard that has seen that number.
unsafe impl Sync for RegionTable {}

impl RegionTable {
    pub(super) fn new(capacity: u32, sessions: u32) -> Result<Self> {
        let (mut entries, none) = (Vec::new(), || AtomicU32::new(NO_REGION));
        entries.try_reserve_exact(capacity as usize)?;
        let entry = || RegionEntry { number: none(), next_alias: none(), region: UnsafeCell::default() };
        entries.resize_with(capacity as usize, entry);
        let alias_buckets = (0..capacity).map(|_| none()).collect();
        Ok(Self { entries, alias_buckets, sessions, writing: Mutex::default() })
    }

    pub(super) fn capacity(&self) -> usize {
        self.entries.len()
    }

    /// # Safety
    /// The index is unused, or [`Proxy::try_remove_region`](super::Proxy::try_remove_region) has removed its last
    /// region. The memory stays valid until that succeeds for this one.
    pub unsafe fn insert(&self, id: Id, info: RegionInfo) {
        let admitted = (0..self.sessions.div_ceil(64)).map(|_| AtomicU64::new(0)).collect();
        let (entry, alias, _writing) = (&self.entries[id.index as usize], info.alias, self.writing.lock());
        // SAFETY: no shard has a number for this entry, and other writers are locked out.
        unsafe { *entry.region.get() = LiveRegion { info, admitted } };
        // Pairs with the acquire in `find`.
        entry.number.store(region_number(id), Release);
        if let Some(bucket) = alias.map(|lkey| self.bucket(lkey)) {
            entry.next_alias.store(bucket.load(Relaxed), Relaxed);
            // Pairs with the acquire in `with_alias`.
            bucket.store(id.index, Release);
        }
    }

    /// Makes the region refuse new requests.
    pub(super) fn close(&self, id: Id) {
        let _writing = self.writing.lock();
        let Some((_, region)) = self.find(region_number(id)) else { return };
        let entry = &self.entries[id.index as usize];
        entry.number.store(NO_REGION, Relaxed);
        if let Some(mut link) = region.info.alias.map(|lkey| self.bucket(lkey)) {
            while link.load(Relaxed) != id.index {
                link = &self.entries[link.load(Relaxed) as usize].next_alias;
            }
            // The entry keeps its own link, for a shard whose lookup is at this entry now.
            link.store(entry.next_alias.load(Relaxed), Release);
        }
    }

    /// Lets an inbound session use a region until either ends. It does nothing if the region has begun to end.
    pub fn admit(&self, id: Id, session: u32) {
        let _writing = self.writing.lock();
        if let Some((_, region)) = self.find(region_number(id)) {
            region.admitted[session as usize / 64].fetch_or(1 << (session % 64), Relaxed);
        }
    }

    /// Takes back an inbound session's access to every region.
    pub fn forget_session(&self, session: u32) {
        let _writing = self.writing.lock();
        for (_, region) in self.entries.iter().filter_map(|entry| self.find(entry.number.load(Relaxed))) {
            region.admitted[session as usize / 64].fetch_and(!(1 << (session % 64)), Relaxed);
        }
    }

    #[inline]
    fn bucket(&self, lkey: u32) -> &AtomicU32 {
        // A NIC's keys differ in few bits, which the multiplication spreads.
        let hash = u64::from(lkey.wrapping_mul(0x9e37_79b9));
        &self.alias_buckets[((hash * self.alias_buckets.len() as u64) >> 32) as usize]
    }

    /// A live region and its index. The caller holds `writing` or a shard's lock for as long as it uses the result.
    #[inline]
    fn find(&self, number: u32) -> Option<(u32, &LiveRegion)> {
        let index = number & ((1 << INDEX_BITS) - 1);
        let entry = self.entries.get(index as usize)?;
        // SAFETY: the number was published after the cell was written, and either lock keeps it from being rewritten.
        (number != NO_REGION && entry.number.load(Acquire) == number).then(|| (index, unsafe { &*entry.region.get() }))
    }

    #[inline]
    fn with_alias(&self, lkey: u32) -> Option<(u32, &LiveRegion)> {
        let mut link = self.bucket(lkey);
        loop {
            let entry = self.entries.get(link.load(Acquire) as usize)?;
            match self.find(entry.number.load(Relaxed)) {
                Some(found) if found.1.info.alias == Some(lkey) => return Some(found),
                _ => link = &entry.next_alias,
            }
        }
    }

    /// A region that a peer may use, with positions as in a frame.
    #[inline]
    pub(super) fn for_peer(&self, session: u32, number: u32, is_written: bool) -> Option<RegionView> {
        let (index, LiveRegion { info, admitted }) = self.find(number)?;
        let is_admitted = admitted[session as usize / 64].load(Relaxed) >> (session % 64) & 1 != 0;
        (is_admitted && !(is_written && info.is_read_only))
            .then(|| RegionView::new(index, info, info.start.for_threads(false) % 16))
    }

    /// Checks the local end of one of our own WQEs, and gives its region's lkeys too.
    #[inline]
    pub(super) fn for_wqe(&self, on_gpu: bool, key: u32, address: u64, bytes: u64) -> Option<(RegionAddr, &[u32])> {
        let place = |found| {
            let (index, LiveRegion { info, .. }): (u32, &LiveRegion) = found?;
            let view = RegionView::new(index, info, info.start.for_threads(on_gpu));
            Some((view.place(address, bytes)?, &info.lkeys[..]))
        };
        // A key may be one region's alias and another's number. If both hold the range, they are the same memory.
        place(self.with_alias(key)).or_else(|| place(self.find(key)))
    }

    /// For a region that the calling shard has found, and has pinned if it has released its lock since.
    pub(super) fn first_rkey(&self, index: u32) -> Option<u64> {
        // SAFETY: an entry is rewritten only after every shard has let go of its region.
        unsafe { &*self.entries[index as usize].region.get() }.info.first_rkey
    }

    /// Whether the region at this index has begun to end.
    #[inline]
    pub(super) fn is_closed(&self, index: u32) -> bool {
        self.entries[index as usize].number.load(Relaxed) == NO_REGION
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn aliases_that_share_buckets_are_found_whichever_others_have_ended() {
        const REGIONS: u32 = 8;
        let table = RegionTable::new(REGIONS, 1).unwrap();
        let lkeys: Vec<u32> = (1..).filter(|&lkey| std::ptr::eq(table.bucket(lkey), table.bucket(0))).take(8).collect();
        let id = |index| Id { index, generation: 1 };
        for (index, &lkey) in (0..).zip(&lkeys) {
            let start = Addresses { cpu: 0x1000 * u64::from(index + 1), gpu: 0 };
            // SAFETY: the index is unused, and nothing follows the address.
            unsafe {
                table.insert(id(index), RegionInfo { start, length: 8, alias: Some(lkey), ..Default::default() })
            };
        }
        let found = || {
            let find = |index: u32| table.for_wqe(false, lkeys[index as usize], 0x1000 * u64::from(index + 1), 8);
            (0..REGIONS).filter_map(find).map(|(place, _)| place.region).collect::<Vec<_>>()
        };
        assert_eq!(found(), [0, 1, 2, 3, 4, 5, 6, 7]);
        [7, 3, 0, 3].into_iter().for_each(|index| table.close(id(index)));
        assert_eq!(found(), [1, 2, 4, 5, 6]);
    }
}
