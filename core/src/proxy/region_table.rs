//! The regions as the proxy knows them, and its checks on each request.

use std::collections::HashMap;

use peal_device::internals::inbox::Mark;

use crate::Result;
use crate::queues::Id;
use crate::sys::ibverbs::abi::Segment;
use crate::transport::verbs::sender::Local;

const INDEX_BITS: u32 = 20;
/// One short of what fits, so that no region's number is all ones.
const GENERATIONS: u32 = u32::MAX >> INDEX_BITS;

pub(crate) const DEREGISTERED: &str = "a request names a local region that was deregistered before a flush";

/// The number by which requests and keys name a region.
pub(crate) fn region_number(id: Id) -> u32 {
    (id.generation % GENERATIONS) << INDEX_BITS | id.index
}

/// Where a range starts for each kind of thread; 0 where it has no address.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Addresses {
    pub cpu: u64,
    pub gpu: u64,
}

impl Addresses {
    /// The address that a poster names.
    pub fn for_poster(self, on_gpu: bool) -> u64 {
        if on_gpu || self.cpu == 0 { self.gpu } else { self.cpu }
    }

    pub(crate) fn plus(self, offset: u64) -> Self {
        let shift = |address| if address == 0 { 0 } else { address + offset };
        Self { cpu: shift(self.cpu), gpu: shift(self.gpu) }
    }
}

/// A checked position in a region.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RegionAddr {
    pub region: u32,
    pub at: Addresses,
}

struct RegionEntry {
    /// `None` once the region takes no new requests.
    number: Option<u32>,
    start: Addresses,
    length: u64,
    is_read_only: bool,
    /// The local key of its NIC registration.
    nic_key: Option<u32>,
    /// A bit for each inbound session that has shown the region's key.
    admitted: Vec<u64>,
    /// Transfers that are part-way through it.
    pins: u32,
    /// The last inbox entry that touches it.
    last_mark: Mark,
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

impl RegionEntry {
    fn window(&self, region: u32, origin: u64) -> RegionView {
        RegionView { start: RegionAddr { region, at: self.start }, origin, length: self.length }
    }
}

/// Indexed like the descriptors.
pub(crate) struct RegionTable {
    entries: Vec<Option<RegionEntry>>,
    sessions: u32,
    /// The numbers of regions that our own requests name by their key at the NIC, as `mlx5` needs.
    aliases: HashMap<u32, u32>,
}

impl RegionTable {
    pub(crate) fn new(capacity: u32, sessions: u32) -> Result<Self> {
        let mut entries = Vec::new();
        entries.try_reserve_exact(capacity as usize)?;
        entries.resize_with(capacity as usize, || None);
        Ok(Self { entries, sessions, aliases: HashMap::new() })
    }

    /// # Safety
    /// The memory stays valid until [`RegionTable::try_remove`] succeeds.
    pub unsafe fn insert(&mut self, id: Id, start: Addresses, length: u64, is_read_only: bool, nic_key: Option<u32>) {
        let (number, admitted) = (Some(region_number(id)), vec![0; self.sessions.div_ceil(64) as usize]);
        self.entries[id.index as usize] =
            Some(RegionEntry { number, start, length, is_read_only, nic_key, admitted, pins: 0, last_mark: 0 });
    }

    /// Lets our own requests name a region by its key at the NIC.
    pub fn alias(&mut self, id: Id, nic_key: u32) {
        self.aliases.insert(nic_key, region_number(id));
    }

    /// Refuses new requests, and forgets the region if no earlier one still uses it.
    pub(crate) fn try_remove(&mut self, id: Id, applied: Mark) -> bool {
        let entry = &mut self.entries[id.index as usize];
        entry.take_if(|entry| {
            if entry.number.take().is_some() {
                entry.nic_key.iter().for_each(|key| _ = self.aliases.remove(key));
            }
            entry.pins == 0 && entry.last_mark <= applied
        });
        entry.is_none()
    }

    /// Lets a session use a region until either ends. The owner may have cut the region's importers off meanwhile.
    pub fn admit(&mut self, id: Id, session: u32) {
        if let Some(entry) =
            self.entries[id.index as usize].as_mut().filter(|entry| entry.number == Some(region_number(id)))
        {
            entry.admitted[session as usize / 64] |= 1 << (session % 64);
        }
    }

    pub(crate) fn forget_session(&mut self, session: u32) {
        self.entries
            .iter_mut()
            .flatten()
            .for_each(|entry| entry.admitted[session as usize / 64] &= !(1 << (session % 64)));
    }

    #[inline]
    fn find(&self, number: u32) -> Option<(u32, &RegionEntry)> {
        let index = number & ((1 << INDEX_BITS) - 1);
        Some((index, self.entries.get(index as usize)?.as_ref().filter(|entry| entry.number == Some(number))?))
    }

    fn entry(&mut self, index: u32) -> &mut RegionEntry {
        self.entries[index as usize].as_mut().expect("a region in use is not removed")
    }

    /// A region that a peer may use, with positions as in a frame.
    #[inline]
    pub(crate) fn for_peer(&self, session: u32, number: u32, is_written: bool) -> Option<RegionView> {
        let (index, entry) = self.find(number)?;
        let is_admitted = entry.admitted[session as usize / 64] >> (session % 64) & 1 != 0;
        (is_admitted && !(is_written && entry.is_read_only))
            .then(|| entry.window(index, entry.start.for_poster(false) % 8))
    }

    /// Checks the local end of one of our own requests.
    #[inline]
    pub(crate) fn for_poster(&self, on_gpu: bool, key: u32, address: u64, bytes: u64) -> Option<RegionAddr> {
        let place = |number| {
            let (index, entry) = self.find(number)?;
            entry.window(index, entry.start.for_poster(on_gpu)).place(address, bytes)
        };
        // A key may be one region's alias and another's number. If both hold the range, they are the same memory.
        self.aliases.get(&key).and_then(|&number| place(number)).or_else(|| place(key))
    }

    /// The same, as a NIC names it. The NIC checks again, so the region needs no pin.
    #[inline]
    pub(crate) fn for_nic(&self, on_gpu: bool, number: u32, address: u64, length: u32) -> Result<Local, &'static str> {
        let place = self.for_poster(on_gpu, number, address, length.into()).ok_or(DEREGISTERED)?;
        let lkey = self.entries[place.region as usize].as_ref().and_then(|entry| entry.nic_key);
        let lkey =
            lkey.ok_or("a request names a local region that the NIC could not register; PEAL_VERBS=no avoids it")?;
        let segment = Segment { addr: place.at.for_poster(false), length, lkey };
        Ok(Local::Registered { segment, in_gpu: place.at.cpu == 0 })
    }

    /// Whether a pinned region has begun to end.
    #[inline]
    pub(crate) fn is_closed(&mut self, region: u32) -> bool {
        self.entry(region).number.is_none()
    }

    #[inline]
    pub(crate) fn pin(&mut self, region: u32) {
        self.entry(region).pins += 1;
    }

    #[inline]
    pub(crate) fn unpin(&mut self, region: u32) {
        self.entry(region).pins -= 1;
    }

    #[inline]
    pub(crate) fn touch(&mut self, region: u32, mark: Mark) {
        self.entry(region).last_mark = mark;
    }
}
