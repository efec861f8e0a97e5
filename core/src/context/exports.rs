//! The owner's record of its regions: who has imported each, and revoking them.

use std::collections::{BTreeMap, HashMap};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use subtle::ConstantTimeEq;

use super::errands::log_failure;
use super::shared::Shared;
use crate::control::Control;
use crate::gdr::ShortCopy;
use crate::memory::Registration;
use crate::plane::{Id, Ids, Table};
use crate::proxy::region_number;
use crate::verbs::{Keys, MemoryRegion};
use crate::{Config, Error, Result, Status};

/// How long deregistering waits for importers to answer, and then for requests in flight.
const PATIENCE: Duration = Duration::from_secs(2);
/// How long one turn at a busy, abandoned region holds up the other errands.
const TURN: Duration = Duration::from_millis(2);

/// A region's memory. Importers in this process share it, so that it outlives their mappings whatever the owner does.
pub(super) struct Memory {
    /// Its registration with the context's NIC, or why that failed. Released before the memory.
    pub nic: Result<Option<MemoryRegion>>,
    /// How the host makes short copies, if it is GPU memory. Released before the memory.
    pub short_copy: Option<ShortCopy>,
    pub registration: Registration,
}

impl Memory {
    /// The keys of its NIC registration.
    pub fn nic_keys(&self) -> Option<Keys> {
        self.nic.as_ref().ok()?.as_ref().map(MemoryRegion::keys)
    }

    fn release(self) -> Result<()> {
        drop(self.nic);
        let unpinned = if let Some(ShortCopy::Gdr(pinned)) = self.short_copy { pinned.release() } else { Ok(()) };
        unpinned.and(self.registration.release())
    }
}

/// A session that has imported a region, and so may have it mapped or cached.
#[derive(Default)]
struct Importer {
    /// Whether our NIC makes its atomics. Those of other sessions are made by our kind of thread.
    is_by_nic: bool,
    holds: u32,
    unanswered_revokes: u32,
}

struct Export {
    id: Id,
    secret: u128,
    memory: Arc<Memory>,
    fds: Vec<Arc<OwnedFd>>,
    importers: BTreeMap<u32, Importer>,
    is_revoked: bool,
    /// Its owner has let go, so it is finished as soon as nobody uses it.
    is_abandoned: bool,
}

struct Book {
    ids: Ids,
    /// By their numbers.
    exports: HashMap<u32, Export>,
    /// The memory of abandoned regions that are finished. On a GPU, freeing waits for running kernels and holds up
    /// every driver copy meanwhile, so it is left for a call of the application's that has that effect anyway.
    leftovers: Vec<Arc<Memory>>,
}

pub(super) struct Exports {
    book: Mutex<Book>,
    answered: Condvar,
}

impl Exports {
    pub fn new(config: &Config) -> Self {
        let ids = Ids::new(config.regions, "PEAL_REGIONS");
        let book = Book { ids, exports: HashMap::new(), leftovers: Vec::new() };
        Self { book: Mutex::new(book), answered: Condvar::new() }
    }

    fn book(&self) -> MutexGuard<'_, Book> {
        self.book.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn insert(&self, secret: u128, memory: Arc<Memory>) -> Result<Id> {
        let mut book = self.book();
        let id = book.ids.take().map_err(|error| error.during("the context's regions"))?;
        let (fds, importers) = Default::default();
        let export = Export { id, secret, memory, fds, importers, is_revoked: false, is_abandoned: false };
        book.exports.insert(region_number(id), export);
        Ok(id)
    }

    /// Records what importers in other processes are sent, unless the region is revoked.
    pub fn offer(&self, id: Id, fds: &[Arc<OwnedFd>]) -> Result<()> {
        let mut book = self.book();
        let export = book.exports.get_mut(&region_number(id)).filter(|export| !export.is_revoked);
        export
            .map(|export| export.fds = fds.to_vec())
            .ok_or_else(|| Error::new(Status::Revoked, "the region is revoked"))
    }

    /// Gives an inbound session a hold on a region.
    pub fn import(&self, slot: u32, is_by_nic: bool, number: u32, secret: u128) -> Result<(Id, Vec<Arc<OwnedFd>>)> {
        let mut book = self.book();
        let Some(export) = book.exports.get_mut(&number).filter(|export| !export.is_revoked) else {
            return Err(Error::new(Status::Revoked, "the key is revoked: its region has been deregistered"));
        };
        if !bool::from(export.secret.to_le_bytes().ct_eq(&secret.to_le_bytes())) {
            return Err(Error::new(Status::BadKey, "the key's owner does not recognise it"));
        }
        if let (true, Err(why)) = (is_by_nic, &export.memory.nic) {
            let remedy =
                "register it before this peer connects, which then goes by tcp, or set PEAL_MLX5=no and PEAL_VERBS=no";
            return Err(Error::new(Status::Unsupported, format_args!("{why}; {remedy}")));
        }
        // An importer is listed until its session ends, since what it posted before a release may still arrive.
        if export.importers.values().any(|importer| importer.is_by_nic != is_by_nic) {
            let why = "one peer would reach the region through its owner's NIC and another not, and a NIC's atomics \
                       are not atomic against a CPU's or a GPU's; give each its own region, or all the same \
                       PEAL_MLX5 and PEAL_VERBS";
            return Err(Error::new(Status::Unsupported, why));
        }
        export.importers.entry(slot).or_insert(Importer { is_by_nic, ..Default::default() }).holds += 1;
        Ok((export.id, export.fds.clone()))
    }

    /// Fails, with the cause, if the NIC could not register one of the regions.
    pub fn check_nic_reaches_all(&self) -> Result<()> {
        self.book().exports.values().find_map(|export| export.memory.nic.as_ref().err().cloned()).map_or(Ok(()), Err)
    }

    /// The memory of a region that the caller holds.
    pub fn memory(&self, number: u32) -> Option<Arc<Memory>> {
        self.book().exports.get(&number).map(|export| export.memory.clone())
    }

    /// Applies a peer's message, and returns the region if that leaves it abandoned and unused.
    fn hear(&self, slot: u32, number: u32, change: impl FnOnce(&mut Importer)) -> Option<Id> {
        let mut book = self.book();
        let export = book.exports.get_mut(&number)?;
        let importer = export.importers.get_mut(&slot)?;
        change(importer);
        // An importer that lets go of a revoked region closes its cached mapping first.
        if export.is_revoked && importer.holds == 0 && importer.unanswered_revokes == 0 {
            export.importers.remove(&slot);
        }
        self.answered.notify_all();
        (export.is_abandoned && export.importers.is_empty()).then_some(export.id)
    }

    pub fn release(&self, slot: u32, number: u32) -> Option<Id> {
        self.hear(slot, number, |importer| importer.holds = importer.holds.saturating_sub(1))
    }

    pub fn acknowledge(&self, slot: u32, number: u32) -> Option<Id> {
        self.hear(slot, number, |importer| importer.unanswered_revokes = importer.unanswered_revokes.saturating_sub(1))
    }

    /// Drops all of a session's holds, and returns the regions that this leaves abandoned and unused.
    pub fn forget_session(&self, slot: u32) -> Vec<Id> {
        let mut book = self.book();
        let freed = book.exports.values_mut().filter_map(|export| {
            export.importers.remove(&slot)?;
            (export.is_abandoned && export.importers.is_empty()).then_some(export.id)
        });
        let freed = freed.collect();
        self.answered.notify_all();
        freed
    }

    /// Revokes the key, and fails with `Busy` unless every importer has let go. Each call asks them anew, so that a
    /// release which is on its way is heard before the answer.
    pub fn revoke(&self, id: Id, control: &Control) -> Result<()> {
        let (number, mut book) = (region_number(id), self.book());
        let Some(export) = book.exports.get_mut(&number) else { return Ok(()) };
        export.is_revoked = true;
        export.importers.values_mut().for_each(|importer| importer.unanswered_revokes += 1);
        let slots: Vec<u32> = export.importers.keys().copied().collect();
        drop(book);
        slots.into_iter().for_each(|slot| control.revoke(slot, number));

        let count = |book: &Book, which: fn(&&Importer) -> bool| {
            book.exports.get(&number).map_or(0, |export| export.importers.values().filter(which).count())
        };
        let is_silent: fn(&&Importer) -> bool = |importer| importer.unanswered_revokes != 0;
        let waited = self.answered.wait_timeout_while(self.book(), PATIENCE, |book| count(book, is_silent) != 0);
        let (book, _) = waited.unwrap_or_else(PoisonError::into_inner);
        let why = match (count(&book, |_| true), count(&book, is_silent)) {
            (0, _) => return Ok(()),
            (all, 0) => format!("its key is revoked, but {all} of its peers have yet to release their imports"),
            (_, silent) => format!("{silent} of its peers have yet to answer that its key is revoked"),
        };
        Err(Error::new(Status::Busy, why))
    }

    /// Leaves a revoked region to be finished when its last importer lets go. Returns whether that has happened.
    pub fn abandon(&self, id: Id) -> bool {
        self.book().exports.get_mut(&region_number(id)).is_some_and(|export| {
            export.is_abandoned = true;
            export.importers.is_empty()
        })
    }

    /// Takes a region that no peer holds out of use, and returns its memory. `Busy` while requests are in flight.
    pub fn withdraw(&self, id: Id, shared: &Shared) -> Result<Option<Arc<Memory>>> {
        shared.sides.try_each(|side| side.retire(Table::Regions, id))?;
        self.take_unused(id, shared, PATIENCE)
    }

    fn take_unused(&self, id: Id, shared: &Shared, patience: Duration) -> Result<Option<Arc<Memory>>> {
        if !shared.proxy.wait_until(patience, |engine| engine.try_remove_region(id)) {
            return Err(Error::new(Status::Busy, "requests that use it are still in flight; flush them first"));
        }
        let mut book = self.book();
        let Some(export) = book.exports.remove(&region_number(id)) else { return Ok(None) };
        book.ids.give_back(id);
        Ok(Some(export.memory))
    }

    /// Frees what abandoned regions have left, and says whether there was any.
    pub fn free_leftovers(&self) -> bool {
        let leftovers = std::mem::take(&mut self.book().leftovers);
        let had_any = !leftovers.is_empty();
        leftovers.into_iter().for_each(|memory| log_failure(release(Some(memory))));
        had_any
    }

    /// Empties the record, when the context ends.
    pub fn take_all(&self) -> Vec<Arc<Memory>> {
        let Book { exports, leftovers, .. } = &mut *self.book();
        exports.drain().map(|(_, export)| export.memory).chain(leftovers.drain(..)).collect()
    }
}

/// Releases the memory if this is the last hold on it, so that an error has a caller to go to.
pub(super) fn release(memory: Option<Arc<Memory>>) -> Result<()> {
    memory.and_then(Arc::into_inner).map_or(Ok(()), Memory::release)
}

/// Has the errand thread finish an abandoned region, once the requests in flight are done with it.
pub(super) fn finish_later(shared: &Arc<Shared>, id: Id) {
    let owner = shared.clone();
    shared.errands.run(move || {
        owner.sides.try_each(|side| side.retire(Table::Regions, id))?;
        finish_when_unused(owner, id)
    });
}

/// While the region is busy it goes to the back of the errands, which revocations and lost peers also need.
fn finish_when_unused(shared: Arc<Shared>, id: Id) -> Result<()> {
    if let Ok(memory) = shared.exports.take_unused(id, &shared, Duration::ZERO) {
        if shared.gpu.is_none() {
            return release(memory);
        }
        shared.exports.book().leftovers.extend(memory);
        return Ok(());
    }
    std::thread::sleep(TURN);
    shared.errands.clone().run(move || finish_when_unused(shared, id));
    Ok(())
}
