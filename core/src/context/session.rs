//! An outbound session: what a peer and its imports share, and what becomes of it when things end.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Arc, Weak};

use super::errands::log_failure;
use super::meeting::Neighbour;
use super::shared::Shared;
use super::slots::Retired;
use crate::control::Outbound;
use crate::memory::Connection;
use crate::plane::{Id, Table};
use crate::proxy::{Faults, Reporter, Trouble};
use crate::sync::Mutex;
use crate::wire::key::Key;
use crate::{Error, Identity, Path, Result, Status, mlx5};

/// A region of the peer that has been imported and not revoked, or is still held.
struct Known {
    /// Kept after the last release, since the mapping stays in the cache.
    key: Key,
    /// Imports that are live, or on their way.
    holds: u32,
    /// The descriptors of the live ones.
    imports: Vec<Id>,
    is_revoked: bool,
}

#[derive(Default)]
struct Ledger {
    regions: HashMap<u32, Known>,
    is_disconnected: bool,
}

/// Why channels failed, in words.
#[derive(Default)]
pub(super) struct Causes {
    pub link: Option<Error>,
    pub channels: HashMap<u32, Error>,
}

/// It lasts until the peer is disconnected and its last import released, since until then the owner must keep what
/// this rank has mapped.
pub(super) struct Session {
    pub shared: Arc<Shared>,
    pub slot: Id,
    pub identity: Identity,
    pub path: Path,
    /// The paths that came before it, and why each was not taken.
    pub passed_over: Vec<(Path, String)>,
    pub neighbour: Option<Neighbour>,
    pub faults: Option<Faults>,
    /// Why nothing of this peer is mapped, if a setting says so.
    pub why_never_mapped: Option<&'static str>,
    pub causes: Arc<Mutex<Causes>>,
    /// On `mlx5`, its queue pairs until the peer is disconnected.
    pub link: Mutex<Option<mlx5::Link>>,
    /// Held while descriptors change, so that a revocation cannot slip past an import.
    ledger: Mutex<Ledger>,
    /// Declared before `outbound`: cached mappings close before the owner hears that its regions are free.
    _cache: Connection,
    pub outbound: Outbound,
}

/// What a session is made from.
pub(super) struct Opening {
    pub slot: Id,
    pub identity: Identity,
    pub path: Path,
    pub passed_over: Vec<(Path, String)>,
    pub neighbour: Option<Neighbour>,
    pub faults: Option<Faults>,
    pub why_never_mapped: Option<&'static str>,
    pub outbound: Outbound,
}

impl Session {
    /// From here on the slot is the session's to retire.
    pub fn new(shared: &Arc<Shared>, opening: Opening) -> Arc<Self> {
        let Opening { slot, identity, path, passed_over, neighbour, faults, why_never_mapped, outbound } = opening;
        let session = Arc::new(Self {
            shared: shared.clone(),
            slot,
            identity,
            path,
            passed_over,
            neighbour,
            faults,
            why_never_mapped,
            causes: Arc::new(Mutex::new(Causes::default())),
            link: Mutex::new(None),
            ledger: Mutex::new(Ledger::default()),
            _cache: shared.mapper.connect(identity),
            outbound,
        });
        shared.sessions.lock().insert(session.outbound.id(), Arc::downgrade(&session));
        session
    }

    /// Tells posters of what the proxy or the pulse finds, so that they fail at once and not only at their next wait.
    pub fn reporter(self: &Arc<Self>) -> Reporter {
        let (session, errands, causes) = (Arc::downgrade(self), self.shared.errands.clone(), self.causes.clone());
        Box::new(move |trouble| {
            let session: Weak<Self> = session.clone();
            // Recorded here and now, since a flush may ask before the errand has run.
            let (queue, error) = match trouble {
                Trouble::Channel(end, error) => {
                    causes.lock().channels.entry(end.channel()).or_insert_with(|| error.clone());
                    (Some((end.side().clone(), end.channel())), error)
                }
                Trouble::Link(error) => {
                    causes.lock().link.get_or_insert_with(|| error.clone());
                    (None, error)
                }
            };
            errands.run(move || match (session.upgrade(), queue) {
                (Some(session), Some((side, channel))) => {
                    side.fail_channel(session.slot.index, channel, error.status())
                }
                (Some(session), None) => session.lose(error),
                (None, _) => Ok(()),
            });
        })
    }

    /// Fails every channel with "peer lost".
    pub fn lose(&self, error: Error) -> Result<()> {
        self.causes.lock().link.get_or_insert(error);
        self.shared.stop_outbound(self.outbound.id());
        self.shared.sides.try_each(|side| side.fail_peer(self.slot.index, Status::PeerLost))
    }

    /// Makes the peer's handles and its imports' stale, and ends the waits that involve it.
    pub fn disconnect(&self) -> Result<()> {
        let mut ledger = self.ledger.lock();
        ledger.is_disconnected = true;
        let imports = ledger.regions.values().flat_map(|known| &known.imports);
        let stale =
            imports.map(|&id| self.retire(Table::Imports, id)).fold(self.retire(Table::Peers, self.slot), Result::and);
        *self.link.lock() = None;
        stale.and(self.lose(Error::new(Status::PeerLost, "the peer was disconnected")))
    }

    fn retire(&self, table: Table, id: Id) -> Result<()> {
        self.shared.sides.try_each(|side| side.retire(table, id))
    }

    /// Notes an import before its owner is asked, whose revocation may then come at any time. It needs
    /// [`Session::end_import`].
    pub fn begin_import(&self, key: &Key) {
        let fresh = || Known { key: key.clone(), holds: 0, imports: Vec::new(), is_revoked: false };
        self.ledger.lock().regions.entry(key.region).or_insert_with(fresh).holds += 1;
    }

    /// Lets `describe` bring an import's descriptors to life, unless it was revoked meanwhile.
    pub fn admit_import<T>(&self, key: &Key, id: Id, describe: impl FnOnce() -> Result<T>) -> Result<T> {
        let mut ledger = self.ledger.lock();
        let is_disconnected = ledger.is_disconnected;
        let Some(known) = ledger.regions.get_mut(&key.region).filter(|known| !known.is_revoked && !is_disconnected)
        else {
            return Err(Error::new(Status::Revoked, "the key was revoked while it was being imported"));
        };
        // Only now is it certain that this key, and not an old one with its number, is the region's.
        known.key = key.clone();
        known.imports.push(id);
        describe()
    }

    /// Makes an import's handles stale.
    pub fn retire_import(&self, region: u32, id: Id) -> Result<()> {
        let mut ledger = self.ledger.lock();
        ledger.regions.get_mut(&region).into_iter().for_each(|known| known.imports.retain(|&live| live != id));
        self.retire(Table::Imports, id)
    }

    /// Ends an import whose mapping has been released, and gives up its hold on the region if it had one.
    pub fn end_import(&self, region: u32, was_granted: bool) -> Result<()> {
        let evicted = self.update(region, |known| known.holds -= 1);
        if was_granted {
            self.outbound.release(region);
        }
        evicted
    }

    /// Marks a region's imports stale. Their mappings stay until they are released: a kernel may be using them.
    pub fn revoke(&self, region: u32) -> Result<()> {
        let mut stale = Ok(());
        let evicted = self.update(region, |known| {
            known.is_revoked = true;
            stale = known.imports.iter().map(|&id| self.retire(Table::Imports, id)).fold(Ok(()), Result::and);
        });
        self.outbound.acknowledge_revoke(region);
        stale.and(evicted)
    }

    /// Changes a region's entry, and closes its cached mapping if that leaves it revoked and unheld.
    fn update(&self, region: u32, change: impl FnOnce(&mut Known)) -> Result<()> {
        let mut ledger = self.ledger.lock();
        let Entry::Occupied(mut entry) = ledger.regions.entry(region) else { return Ok(()) };
        change(entry.get_mut());
        if entry.get().is_revoked && entry.get().holds == 0 {
            // If it is busy, another region of the same allocation is mapped, and that one's revocation closes it.
            _ = self.shared.mapper.evict(&entry.remove().key)?;
        }
        Ok(())
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let shared = &self.shared;
        shared.sessions.lock().remove(&self.outbound.id());
        log_failure(shared.share_staging());
        // Other sessions with that process keep its cache, but only this one would hear of these revocations.
        for known in self.ledger.lock().regions.values() {
            log_failure(shared.mapper.evict(&known.key).map(drop));
        }
        let remains = shared.proxy.engine().remove_outbound(self.slot.index);
        // The queue pairs go back before their slot does.
        *self.link.lock() = None;
        let was_open = remains.is_some() || self.path == Path::Mlx5;
        shared.slots.retire(Retired { id: self.slot, was_open, remains, neighbour: self.neighbour.take() });
    }
}
