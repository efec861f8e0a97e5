//! The export table: the memory of each of this context's regions, and the key that was given out for it.

use std::collections::{BTreeMap, HashMap};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use peal_device::LocalHandle;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use super::work_queue::log_failure;
use crate::control::Grant;
use crate::memory::Registration;
use crate::memory::holds::Holds;
use crate::proto::layout::Id;
use crate::proto::revocation::Reach;
use crate::proto::wire::share::Method;
use crate::proxy::region_number;
use crate::queues::Ids;
use crate::sys::gdrcopy::ShortCopy;
use crate::sys::sync::Mutex;
use crate::transport::Mr;
use crate::{Config, Error, Result, Status};

/// A region's memory. Importers in this process share it, so that it outlives their mappings whatever the owner does.
pub(crate) struct Memory {
    /// Its MR in each of the context's memory domains, or why a NIC refused it. Released before the memory.
    pub mrs: Result<Vec<Box<dyn Mr>>>,
    /// How the host makes short copies, if it is GPU memory. Released before the memory.
    pub short_copy: Option<ShortCopy>,
    pub registration: Registration,
    /// Whether an operation has named it, or a handle has been given out. Only then can a queue hold a WQE for it.
    pub may_be_posted: AtomicBool,
    /// Set when its region begins to end. Prepared lists share it.
    pub has_ended: Arc<AtomicBool>,
    /// What keeps the application's memory allocated, if peal was given that. Dropped last.
    pub owner: Option<Mutex<Box<dyn Send>>>,
}

impl Memory {
    /// Its MRs, which are none if a NIC refused it.
    pub fn mrs(&self) -> &[Box<dyn Mr>] {
        self.mrs.as_deref().unwrap_or_default()
    }

    /// Notes that a WQE may name it. Relaxed is enough: ending the region needs `&mut`, which orders that after this.
    #[inline]
    pub fn note_use(&self) {
        if !self.may_be_posted.load(Ordering::Relaxed) {
            self.may_be_posted.store(true, Ordering::Relaxed);
        }
    }

    /// Whether peal decides when the memory is freed.
    pub fn is_ours(&self) -> bool {
        self.registration.block().is_some() || self.owner.is_some()
    }

    /// Whether releasing it may wait for running kernels, and hold up every driver copy meanwhile.
    pub fn release_may_wait(&self) -> bool {
        let Self { registration, .. } = self;
        registration.gpu_addr().is_some() && (self.owner.is_none() || registration.cpu_addr().is_some())
    }

    fn release(self) -> Result<()> {
        drop(self.mrs);
        let unpinned = if let Some(ShortCopy::Gdr(pinned)) = self.short_copy { pinned.release() } else { Ok(()) };
        unpinned.and(self.registration.release())
    }
}

/// What an importer shows the owner: a digest of the whole key, which the key's secret makes unguessable. A match
/// therefore confirms the address, the length and the handles too.
pub(crate) fn proof_of(key: &[u8]) -> u128 {
    u128::from_le_bytes(*Sha256::digest(key).first_chunk().expect("a digest has 32 bytes"))
}

/// An inbound session.
#[derive(Default)]
pub(crate) struct InboundPeer {
    /// Whether our NIC makes its atomics, on the regions that the NIC has registered.
    pub has_nic_atomics: bool,
    /// The memory domains of its path.
    pub domains: Vec<usize>,
    pub may_map: bool,
    pub is_in_process: bool,
    pub is_on_host: bool,
}

impl InboundPeer {
    /// How this peer may reach a region that other processes map by `method`, or with `None` cannot map.
    fn reach(&self, method: Option<Method>) -> Reach {
        match method.filter(|method| self.is_on_host || method.crosses_hosts()) {
            _ if !self.may_map => Reach::Queued,
            _ if self.is_in_process => Reach::Pointer,
            None => Reach::Queued,
            Some(Method::LegacyIpc | Method::PoolFd | Method::PoolFabric) => Reach::Ipc,
            Some(_) => Reach::Mapping,
        }
    }
}

/// What the owner records about a key that it has given out.
#[derive(Clone, Copy)]
pub(crate) struct Offer {
    pub proof: u128,
    /// How another process maps it, if one can.
    pub method: Option<Method>,
}

struct ExportEntry {
    id: Id,
    memory: Arc<Memory>,
    /// `None` until a key is made.
    offer: Option<Offer>,
}

/// A region that can be found by an address.
#[derive(Clone, Copy)]
pub(crate) struct Findable {
    pub len: u64,
    /// The handle for the context's kernels.
    pub handle: LocalHandle,
    /// The address of the object that C has for it, or 0.
    pub c_object: usize,
}

struct ExportTable {
    ids: Ids,
    /// The regions that have not begun to end, by their addresses and numbers; and the longest that there has been.
    by_address: BTreeMap<(u64, u32), Findable>,
    longest: u64,
    /// By their numbers.
    exports: HashMap<u32, ExportEntry>,
    /// The memory of abandoned regions that have been withdrawn. On a GPU, freeing waits for running kernels and blocks
    /// every driver copy meanwhile, so it is left for an application call that would do that anyway.
    leftovers: Vec<Arc<Memory>>,
}

pub(crate) struct Exports {
    table: Mutex<ExportTable>,
    pub holds: Holds,
}

impl Exports {
    pub fn new(config: &Config) -> Result<Self> {
        let table = ExportTable {
            ids: Ids::new(config.regions, "PEAL_REGIONS")?,
            by_address: BTreeMap::new(),
            longest: 0,
            exports: HashMap::new(),
            leftovers: Vec::new(),
        };
        Ok(Self { table: Mutex::new(table), holds: Holds::default() })
    }

    pub fn insert(&self, memory: Arc<Memory>) -> Result<Id> {
        let mut table = self.table.lock();
        let id = table.ids.take().map_err(|error| error.during("the context's regions"))?;
        table.exports.insert(region_number(id), ExportEntry { id, memory, offer: None });
        self.holds.update(|holds| holds.insert(region_number(id)));
        Ok(id)
    }

    /// Lets a region be found by its addresses, or with `None` no longer.
    pub fn set_findable(&self, start: u64, id: Id, region: Option<Findable>) {
        let (mut table, key) = (self.table.lock(), (start, region_number(id)));
        table.longest = table.longest.max(region.map_or(0, |region| region.len));
        _ = if let Some(region) = region {
            table.by_address.insert(key, region)
        } else {
            table.by_address.remove(&key)
        };
    }

    /// The region that holds a range, and where the range starts in it. Of several, it is the one that starts last.
    pub fn find_range(&self, address: u64, bytes: u64) -> Option<(Findable, u64)> {
        let (table, end) = (self.table.lock(), address.checked_add(bytes.max(1))?);
        let mut near = table.by_address.range((address.saturating_sub(table.longest), 0)..=(address, u32::MAX)).rev();
        let ((start, number), region) = near.find(|((start, _), region)| end <= start + region.len)?;
        table.exports.get(number)?.memory.note_use();
        Some((*region, address - start))
    }

    /// The address of a region that holds a word of the GPU's threads or the host's, and the word's offset.
    pub fn locate_word(&self, word: u64, on_gpu: bool) -> Option<(u64, u64)> {
        self.table.lock().exports.values().find_map(|ExportEntry { memory, .. }| {
            let registration = &memory.registration;
            let start = if on_gpu { registration.gpu_addr()? } else { registration.addr() };
            word.checked_sub(start)
                .filter(|&offset| offset < registration.len())
                .map(|offset| (registration.addr(), offset))
        })
    }

    /// Records a key that is being given out, unless the region is revoked.
    pub fn offer(&self, id: Id, offer: Offer) -> Result<()> {
        self.holds.update(|holds| holds.check_unrevoked(region_number(id)))?;
        self.table.lock().exports.entry(region_number(id)).and_modify(|export| export.offer = Some(offer));
        Ok(())
    }

    /// Gives an inbound session a hold on a region.
    pub fn import(&self, slot: u32, peer: &InboundPeer, number: u32, proof: u128) -> Result<(Id, Grant<Arc<OwnedFd>>)> {
        let table = self.table.lock();
        self.holds.update(|holds| holds.check_unrevoked(number))?;
        let export = &table.exports[&number];
        let is_proven = |offer: &&Offer| offer.proof.to_le_bytes().ct_eq(&proof.to_le_bytes()).into();
        let Some(offer) = export.offer.as_ref().filter(is_proven) else {
            return Err(Error::new(
                Status::BadKey,
                "the key's owner does not recognise it: it is corrupt, or was edited",
            ));
        };
        let rkey = |&domain: &usize| export.memory.mrs.as_ref().map(|mrs| mrs[domain].rkey());
        let rkeys = peer.domains.iter().map(rkey).collect::<Result<_, _>>();
        let rkeys = rkeys.map_err(|why| Error::new(Status::Unsupported, why))?;
        let needs_fd = peer.may_map && peer.is_on_host && !peer.is_in_process;
        let fd = if needs_fd { export.memory.registration.descriptor()? } else { None };
        let (has_nic_atomics, reach) = (peer.has_nic_atomics && export.memory.mrs.is_ok(), peer.reach(offer.method));
        self.holds.update(|holds| holds.grant(slot, number, has_nic_atomics, reach))?;
        Ok((export.id, Grant { rkeys, fds: Vec::from_iter(fd) }))
    }

    /// Fails, with the cause, if the NIC could not register one of the regions.
    pub fn check_nic_reaches_all(&self) -> Result<()> {
        self.table
            .lock()
            .exports
            .values()
            .find_map(|export| export.memory.mrs.as_ref().err().cloned())
            .map_or(Ok(()), Err)
    }

    /// The id and the memory of a region.
    pub fn find(&self, number: u32) -> Option<(Id, Arc<Memory>)> {
        self.table.lock().exports.get(&number).map(|export| (export.id, export.memory.clone()))
    }

    /// Forgets a region that the proxy has let go of, and returns its memory.
    pub fn remove(&self, id: Id) -> Option<Arc<Memory>> {
        let mut table = self.table.lock();
        self.holds.update(|holds| holds.remove(region_number(id)));
        let export = table.exports.remove(&region_number(id))?;
        table.ids.give_back(id);
        Some(export.memory)
    }

    /// Keeps memory for [`Exports::free_leftovers`].
    pub fn leave_over(&self, memory: Arc<Memory>) {
        self.table.lock().leftovers.push(memory);
    }

    /// Frees what abandoned regions have left, and says whether there was any.
    pub fn free_leftovers(&self) -> bool {
        let leftovers = std::mem::take(&mut self.table.lock().leftovers);
        let had_any = !leftovers.is_empty();
        leftovers.into_iter().for_each(|memory| log_failure(release(Some(memory))));
        had_any
    }

    /// Empties the table, when the context ends.
    pub fn take_all(&self) -> Vec<Arc<Memory>> {
        let ExportTable { exports, leftovers, .. } = &mut *self.table.lock();
        let is_mapped = |number| self.holds.update(|holds| holds.is_mapped_elsewhere(number));
        for (_, export) in exports.extract_if(|&number, export| export.memory.owner.is_some() && is_mapped(number)) {
            // Its owner would reuse it under that process's stores.
            log::warn!("another process still has a region mapped, so its owner is not released");
            std::mem::forget(export);
        }
        exports.drain().map(|(_, export)| export.memory).chain(leftovers.drain(..)).collect()
    }
}

/// Releases the memory if this is the last reference. Unlike a drop, it returns the error.
pub(crate) fn release(memory: Option<Arc<Memory>>) -> Result<()> {
    memory.and_then(Arc::into_inner).map_or(Ok(()), Memory::release)
}
