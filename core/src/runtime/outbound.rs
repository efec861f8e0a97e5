//! An outbound session: what a peer and its imports share, and what becomes of it when things end.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use peal_device::internals::descriptor::DescriptorFlags;

use super::Runtime;
use super::local_peer::LocalPeer;
use super::slots::Retired;
use super::work_queue::log_failure;
use crate::control::Outbound;
use crate::memory::CacheLease;
use crate::proto::wire::key::Key;
use crate::queues::{DescriptorTable, Id};
use crate::sys::sync::Mutex;
use crate::transport::am::initiator::{AsyncError, ErrorSink};
use crate::transport::loopback::link::Faults;
use crate::transport::mlx5;
use crate::{Error, Identity, Path, Result, Status};

/// A region of the peer that has been imported and not revoked, or is still held.
#[derive(Default)]
struct ImportEntry {
    /// Set once the owner has granted it, and kept after the last release, since the mapping stays in the cache.
    key: Option<Key>,
    /// Imports that are live, or on their way.
    holds: u32,
    /// The descriptors of the live ones.
    imports: Vec<Id>,
    is_revoked: bool,
}

#[derive(Default)]
struct ImportTable {
    regions: HashMap<u32, ImportEntry>,
    is_disconnected: bool,
    /// The peer will send no revocation, so no mapping of its memory stays in the cache.
    is_lost: bool,
    /// The flags that each of its imports has.
    flags: DescriptorFlags,
}

/// Why channels failed, in words.
#[derive(Default)]
pub(crate) struct Causes {
    pub link: Option<Error>,
    pub channels: HashMap<u32, Error>,
    /// The channels whose failure a host call has returned, and whether that was the peer's loss.
    pub reported: HashSet<u32>,
    pub is_loss_reported: bool,
}

/// It lasts until the peer is disconnected and its last import released, since until then the owner must keep what
/// this rank has mapped.
pub(crate) struct Session {
    pub runtime: Arc<Runtime>,
    pub slot: Id,
    pub identity: Identity,
    pub path: Path,
    /// The paths that came before it, and why each was not taken.
    pub passed_over: Vec<(Path, String)>,
    pub local_peer: Option<LocalPeer>,
    pub faults: Option<Faults>,
    /// Why nothing of this peer is mapped, if a setting says so.
    pub why_never_mapped: Option<&'static str>,
    pub causes: Arc<Mutex<Causes>>,
    /// On `mlx5`, its queue pairs until the peer is disconnected.
    pub link: Mutex<Option<mlx5::PeerQps>>,
    /// If it is the fallback of a session through a NIC, that one's number.
    primary: OnceLock<u64>,
    is_open: AtomicBool,
    /// Held while descriptors change, so that a revocation cannot slip past an import.
    import_table: Mutex<ImportTable>,
    /// Declared before `outbound`: cached mappings close before the owner hears that its regions are free.
    _cache: CacheLease,
    pub outbound: Outbound,
}

/// What a session is made from.
pub(crate) struct SessionParams {
    pub slot: Id,
    pub identity: Identity,
    pub path: Path,
    pub passed_over: Vec<(Path, String)>,
    pub local_peer: Option<LocalPeer>,
    pub faults: Option<Faults>,
    pub why_never_mapped: Option<&'static str>,
    pub outbound: Outbound,
}

impl Session {
    /// From here on the slot is the session's to retire.
    pub fn new(runtime: &Arc<Runtime>, opening: SessionParams) -> Arc<Self> {
        let SessionParams { slot, identity, path, passed_over, local_peer, faults, why_never_mapped, outbound } =
            opening;
        let session = Arc::new(Self {
            runtime: runtime.clone(),
            slot,
            identity,
            path,
            passed_over,
            local_peer,
            faults,
            why_never_mapped,
            causes: Arc::new(Mutex::new(Causes::default())),
            link: Mutex::new(None),
            primary: OnceLock::new(),
            is_open: AtomicBool::new(false),
            import_table: Mutex::new(ImportTable::default()),
            _cache: runtime.mapper.connect(identity),
            outbound,
        });
        runtime.sessions.lock().insert(session.outbound.id(), Arc::downgrade(&session));
        session
    }

    /// Whether its queues are open, and it has not been disconnected.
    pub fn is_open(&self) -> bool {
        // Pairs with the release in `set_open`.
        self.is_open.load(Ordering::Acquire)
    }

    pub fn set_open(&self, is_open: bool) {
        self.is_open.store(is_open, Ordering::Release);
    }

    /// Whether both belong to one connection.
    pub fn has_same_peer(&self, other: &Self) -> bool {
        let connection = |session: &Self| session.primary.get().copied().unwrap_or(session.outbound.id());
        Arc::ptr_eq(&self.runtime, &other.runtime) && connection(self) == connection(other)
    }

    /// Gives each channel a second queue: that of a new session by messages with the same peer.
    pub fn adopt_fallback(&self, fallback: &Self) -> Result<()> {
        let sides = &self.runtime.sides;
        sides.try_each(|side| side.link_twins(self.slot.index, fallback.slot.index))?;
        _ = fallback.primary.set(self.outbound.id());
        fallback.import_table.lock().flags = DescriptorFlags::TWO_PATHS;
        let mut import_table = self.import_table.lock();
        import_table.flags = DescriptorFlags::TWO_PATHS;
        let imports =
            import_table.regions.values().flat_map(|known| &known.imports).map(|&id| (DescriptorTable::Imports, id));
        let mut descriptors = imports.chain([(DescriptorTable::Peers, self.slot)]);
        descriptors
            .try_for_each(|(table, id)| sides.try_each(|side| side.add_flag(table, id, DescriptorFlags::TWO_PATHS)))
    }

    /// Sends what is deferred on a channel of the GPU's threads, or of the host's.
    pub fn ring(&self, on_gpu: bool, channel: u32) -> Result<()> {
        match self.runtime.stream_kernels.as_ref().filter(|_| on_gpu) {
            // SAFETY: the queue is open, and its slot is reused only after running kernels have ended.
            Some(kernels) => unsafe { kernels.ring(self.runtime.sides.for_kernels().queue(self.slot.index, channel)) }?,
            // A failure stays in the queue.
            None => _ = self.host_queue(channel).publish(),
        }
        self.runtime.proxy.wakeup().wake_for(self.slot.index);
        Ok(())
    }

    /// Tells posters of what the proxy or the pulse finds, so that they fail at once and not only at their next wait.
    pub fn error_sink(self: &Arc<Self>) -> ErrorSink {
        let (session, work_queue, causes) =
            (Arc::downgrade(self), self.runtime.work_queue.clone(), self.causes.clone());
        Box::new(move |async_error| {
            let session: Weak<Self> = session.clone();
            // Recorded here and now, since a flush may ask before the errand has run.
            let (queue, error) = match async_error {
                AsyncError::Channel(end, error) => {
                    causes.lock().channels.entry(end.channel()).or_insert_with(|| error.clone());
                    (Some((end.side().clone(), end.channel())), error)
                }
                AsyncError::Link(error) => {
                    causes.lock().link.get_or_insert_with(|| error.clone());
                    (None, error)
                }
            };
            work_queue.run(move || match (session.upgrade(), queue) {
                (Some(session), Some((side, channel))) => {
                    side.fail_channel(session.slot.index, channel, error.status())
                }
                (Some(session), None) => session.lose(error),
                (None, _) => Ok(()),
            });
        })
    }

    /// Fails every channel with "peer lost", and closes the mappings of the peer's memory that no import holds.
    pub fn lose(&self, error: Error) -> Result<()> {
        self.causes.lock().link.get_or_insert(error);
        self.runtime.stop_outbound(self.outbound.id());
        let failed = self.runtime.sides.try_each(|side| side.fail_peer(self.slot.index, Status::PeerLost));
        let mut import_table = self.import_table.lock();
        import_table.is_lost = true;
        let idle = import_table.regions.extract_if(|_, known| known.holds == 0);
        idle.map(|(_, known)| self.evict(known)).fold(failed, Result::and)
    }

    /// Closes a region's cached mapping. If that is busy, another region of the same allocation is mapped, and it is
    /// closed with that one.
    fn evict(&self, known: ImportEntry) -> Result<()> {
        known.key.map_or(Ok(()), |key| self.runtime.mapper.evict(&key).map(drop))
    }

    /// Makes the peer's handles and its imports' stale, and ends the waits that involve it.
    pub fn disconnect(&self) -> Result<()> {
        self.set_open(false);
        let mut import_table = self.import_table.lock();
        import_table.is_disconnected = true;
        let imports = import_table.regions.values().flat_map(|known| &known.imports);
        let stale = imports
            .map(|&id| self.retire(DescriptorTable::Imports, id))
            .fold(self.retire(DescriptorTable::Peers, self.slot), Result::and);
        drop(import_table);
        *self.link.lock() = None;
        stale.and(self.lose(Error::new(Status::PeerLost, "the peer was disconnected")))
    }

    fn retire(&self, table: DescriptorTable, id: Id) -> Result<()> {
        self.runtime.sides.try_each(|side| side.retire(table, id))
    }

    /// Notes an import before its owner is asked, whose revocation may then come at any time. It needs
    /// [`Session::end_import`].
    pub fn begin_import(&self, region: u32) {
        self.import_table.lock().regions.entry(region).or_default().holds += 1;
    }

    /// Notes that the owner has confirmed a key, whose memory may then be mapped.
    pub fn note_granted(&self, key: &Key) {
        self.import_table.lock().regions.entry(key.region).and_modify(|known| known.key = Some(key.clone()));
    }

    /// Lets `describe` bring an import's descriptors to life with the session's flags, unless it was revoked meanwhile.
    pub fn admit_import<T>(
        &self,
        region: u32,
        id: Id,
        describe: impl FnOnce(DescriptorFlags) -> Result<T>,
    ) -> Result<T> {
        let ImportTable { regions, is_disconnected, flags, .. } = &mut *self.import_table.lock();
        let Some(known) = regions.get_mut(&region).filter(|known| !known.is_revoked && !*is_disconnected) else {
            return Err(Error::new(Status::Revoked, "the key was revoked while it was being imported"));
        };
        known.imports.push(id);
        describe(*flags)
    }

    /// Makes an import's handles stale.
    pub fn retire_import(&self, region: u32, id: Id) -> Result<()> {
        let mut import_table = self.import_table.lock();
        import_table.regions.get_mut(&region).into_iter().for_each(|known| known.imports.retain(|&live| live != id));
        self.retire(DescriptorTable::Imports, id)
    }

    /// Ends an import whose mapping has been released.
    pub fn end_import(&self, region: u32) -> Result<()> {
        self.update(region, |known| known.holds -= 1)
    }

    /// Marks a region's imports stale. Their mappings stay until they are released: a kernel may be using them.
    pub fn revoke(&self, region: u32) -> Result<()> {
        let mut stale = Ok(());
        let evicted = self.update(region, |known| {
            known.is_revoked = true;
            stale = known.imports.iter().map(|&id| self.retire(DescriptorTable::Imports, id)).fold(Ok(()), Result::and);
        });
        self.outbound.acknowledge_revoke(region);
        stale.and(evicted)
    }

    /// Changes a region's entry, and forgets it if that leaves it unheld and of no further use.
    fn update(&self, region: u32, change: impl FnOnce(&mut ImportEntry)) -> Result<()> {
        let ImportTable { regions, is_lost, .. } = &mut *self.import_table.lock();
        let Entry::Occupied(mut entry) = regions.entry(region) else { return Ok(()) };
        change(entry.get_mut());
        let ImportEntry { holds, is_revoked, key, .. } = entry.get();
        if *holds == 0 && (*is_revoked || *is_lost || key.is_none()) { self.evict(entry.remove()) } else { Ok(()) }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let runtime = &self.runtime;
        runtime.sessions.lock().remove(&self.outbound.id());
        log_failure(runtime.share_staging());
        // Other sessions with that process keep its cache, but only this one would hear of these revocations.
        self.import_table.lock().regions.drain().for_each(|(_, known)| log_failure(self.evict(known)));
        let closed = runtime.proxy.shard().remove_outbound(self.slot.index);
        // The queue pairs go back before their slot does.
        *self.link.lock() = None;
        let was_open = closed.is_some() || self.path == Path::Mlx5;
        runtime.slots.retire(Retired { id: self.slot, was_open, closed, local_peer: self.local_peer.take() });
    }
}
