//! Which sessions hold each of a context's regions, and getting them to let go. It knows regions and sessions only by
//! number and does no I/O, so loom checks it.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::{Duration, Instant};

use crate::sys::sync::{Condvar, Mutex, MutexGuard};
use crate::{Error, Result, Status};

/// How long ending a region waits for a peer whose answer it needs, or for requests that make no progress.
pub const PATIENCE: Duration = Duration::from_secs(if cfg!(loom) { 3600 } else { 2 });
/// How long it waits for an answer that it can do without, or for a thread that may be the caller itself.
pub const BRIEF: Duration = Duration::from_millis(100);

/// How an importer may be reaching a region.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    /// Only through the proxy or the NIC, where the owner can cut it off.
    Queued,
    /// By a pointer within this process, which is gone with its last import.
    Pointer,
    /// By a mapping that may stay in its cache, and that keeps the memory alive if the owner frees it.
    Mapping,
    /// The same, but CUDA lets the owner free the memory only after the mapping is closed.
    Ipc,
}

/// A session that has imported a region, and so may have it mapped or cached.
struct Importer {
    is_by_nic: bool,
    reach: Reach,
    holds: u32,
    /// Whether it has yet to answer a revocation.
    is_asked: bool,
}

impl Importer {
    /// Whether the memory must stay for it.
    fn is_using(&self) -> bool {
        self.holds != 0 || self.is_asked && self.reach == Reach::Ipc
    }

    /// Whether it can write the memory after the owner has cut it off, or be harmed when that is freed.
    fn is_mapping(&self) -> bool {
        self.is_using() && self.reach != Reach::Queued
    }

    /// How long its answer to a revocation is worth waiting for.
    fn timeout_for_answer(&self) -> Duration {
        match self.reach {
            _ if !self.is_asked => Duration::ZERO,
            _ if self.is_using() => PATIENCE,
            // Its idle mapping would keep the memory from the application's next allocation.
            Reach::Mapping => BRIEF,
            _ => Duration::ZERO,
        }
    }

    /// How long its release of a mapping is worth waiting for.
    fn timeout_for_release(&self) -> Duration {
        match self.reach {
            _ if !self.is_mapping() => Duration::ZERO,
            Reach::Pointer => BRIEF,
            _ => PATIENCE,
        }
    }
}

#[derive(Default)]
struct Holders {
    importers: BTreeMap<u32, Importer>,
    is_revoked: bool,
    /// Its owner has let go, so it is finished as soon as nobody uses it.
    is_abandoned: bool,
}

impl Holders {
    /// True once, when it is abandoned and the last importer has let go.
    fn take_due(&mut self) -> bool {
        let is_due = self.is_abandoned && !self.importers.values().any(Importer::is_using);
        self.is_abandoned &= !is_due;
        is_due
    }
}

#[derive(Default)]
struct HoldTable {
    regions: HashMap<u32, Holders>,
    /// The sessions that have let a wait for their answer run out, and a wait for their release. They are not waited
    /// for again until they answer or release something, so one stopped peer does not delay each region in turn.
    silent: HashSet<u32>,
    holding: HashSet<u32>,
}

impl HoldTable {
    fn importers(&self, region: u32) -> impl Iterator<Item = (&u32, &Importer)> {
        self.regions.get(&region).into_iter().flat_map(|holders| &holders.importers)
    }

    fn unrevoked(&mut self, region: u32) -> Result<&mut Holders> {
        let holders = self.regions.get_mut(&region).filter(|holders| !holders.is_revoked);
        holders.ok_or_else(|| Error::new(Status::Revoked, "the key is revoked: its region has been deregistered"))
    }
}

/// The holds on all of a context's regions. A method that returns true has left an abandoned region unused, and its
/// caller must finish that region.
pub struct Holds {
    table: Mutex<HoldTable>,
    answered: Condvar,
}

impl Default for Holds {
    fn default() -> Self {
        Self { table: Mutex::new(HoldTable::default()), answered: Condvar::new() }
    }
}

impl Holds {
    /// Adds a region that nobody holds.
    pub fn insert(&self, region: u32) {
        self.table.lock().regions.insert(region, Holders::default());
    }

    /// Forgets a region, and whoever still holds it.
    pub fn remove(&self, region: u32) {
        self.table.lock().regions.remove(&region);
    }

    /// Fails if the region is revoked or gone.
    pub fn check_unrevoked(&self, region: u32) -> Result<()> {
        self.table.lock().unrevoked(region).map(drop)
    }

    /// Gives a session a hold. With `is_by_nic` our NIC makes its atomics, and otherwise our kind of thread does.
    pub fn grant(&self, session: u32, region: u32, is_by_nic: bool, reach: Reach) -> Result<()> {
        let mut table = self.table.lock();
        let importers = &mut table.unrevoked(region)?.importers;
        if importers.values().any(|importer| importer.holds != 0 && importer.is_by_nic != is_by_nic) {
            let why = "one peer would reach the region through its owner's NIC and another not, and a NIC's atomics \
                       are not atomic against a CPU's or a GPU's; give each its own region, or all the same \
                       PEAL_MLX5 and PEAL_VERBS";
            return Err(Error::new(Status::Unsupported, why));
        }
        importers.entry(session).or_insert(Importer { is_by_nic, reach, holds: 0, is_asked: false }).holds += 1;
        Ok(())
    }

    fn hear(&self, table: &mut HoldTable, session: u32, region: u32, change: impl FnOnce(&mut Importer)) -> bool {
        table.silent.remove(&session);
        self.answered.notify_all();
        let Some(holders) = table.regions.get_mut(&region) else { return false };
        let Some(importer) = holders.importers.get_mut(&session) else { return false };
        change(importer);
        // An importer that lets go of a revoked region closes its cached mapping first.
        if holders.is_revoked && importer.holds == 0 && !importer.is_asked {
            holders.importers.remove(&session);
        }
        holders.take_due()
    }

    /// A session gives up one hold.
    pub fn release(&self, session: u32, region: u32) -> bool {
        let mut table = self.table.lock();
        table.holding.remove(&session);
        self.hear(&mut table, session, region, |importer| importer.holds = importer.holds.saturating_sub(1))
    }

    /// A session answers a revocation.
    pub fn acknowledge(&self, session: u32, region: u32) -> bool {
        self.hear(&mut self.table.lock(), session, region, |importer| importer.is_asked = false)
    }

    /// Drops all of a session's holds, and returns the regions that this leaves abandoned and unused.
    pub fn forget_session(&self, session: u32) -> Vec<u32> {
        let HoldTable { regions, silent, holding } = &mut *self.table.lock();
        silent.remove(&session);
        holding.remove(&session);
        self.answered.notify_all();
        let forget = |(&region, holders): (_, &mut Holders)| {
            (holders.importers.remove(&session).is_some() && holders.take_due()).then_some(region)
        };
        regions.iter_mut().filter_map(forget).collect()
    }

    /// Waits for each importer for as long as `timeout` gives it, unless it is among the `lapsed`, which it then joins.
    fn await_importers(
        &self,
        region: u32,
        timeout: fn(&Importer) -> Duration,
        lapsed: fn(&mut HoldTable) -> &mut HashSet<u32>,
    ) -> MutexGuard<'_, HoldTable> {
        let (started, mut table) = (Instant::now(), self.table.lock());
        loop {
            let mut awaited: Vec<_> = table.importers(region).map(|(&session, it)| (session, timeout(it))).collect();
            awaited.retain(|(session, timeout)| !timeout.is_zero() && !lapsed(&mut table).contains(session));
            let left = awaited.iter().filter_map(|(_, timeout)| timeout.checked_sub(started.elapsed())).max();
            let Some(left) = left else {
                lapsed(&mut table).extend(awaited.into_iter().map(|(session, _)| session));
                return table;
            };
            table = self.answered.wait_timeout(table, left);
        }
    }

    /// Revokes a region's key, and fails with `Busy` unless every importer has let go. Each call has `ask` tell those
    /// that have answered the last, so that a release which is on its way is heard before the answer.
    pub fn revoke(&self, region: u32, ask: impl Fn(u32)) -> Result<()> {
        let mut table = self.table.lock();
        let Some(holders) = table.regions.get_mut(&region) else { return Ok(()) };
        holders.is_revoked = true;
        let to_ask =
            |(&session, it): (_, &mut Importer)| (!std::mem::replace(&mut it.is_asked, true)).then_some(session);
        let sessions: Vec<u32> = holders.importers.iter_mut().filter_map(to_ask).collect();
        drop(table);
        sessions.into_iter().for_each(ask);

        let table = self.await_importers(region, Importer::timeout_for_answer, |table| &mut table.silent);
        let users = || table.importers(region).filter(|(_, importer)| importer.is_using());
        let why = match (users().count(), users().filter(|(_, importer)| importer.is_asked).count()) {
            (0, _) => return Ok(()),
            (all, 0) => format!("its key is revoked, but {all} of its peers have yet to release their imports"),
            (_, silent) => format!("{silent} of its peers have yet to answer that its key is revoked"),
        };
        Err(Error::new(Status::Busy, why))
    }

    /// Fails with `Busy` if a peer may have a revoked region mapped, after a wait for its release if `waits`.
    pub fn check_unmapped(&self, region: u32, waits: bool) -> Result<()> {
        let timeout = if waits { Importer::timeout_for_release } else { |_: &_| Duration::ZERO };
        let table = self.await_importers(region, timeout, |table| &mut table.holding);
        match table.importers(region).filter(|(_, importer)| importer.is_mapping()).count() {
            0 => Ok(()),
            count => Err(Error::new(Status::Busy, format_args!("{count} of its peers may still have it mapped"))),
        }
    }

    /// Leaves a revoked region to be finished when its last importer lets go.
    pub fn abandon(&self, region: u32) -> bool {
        self.table.lock().regions.get_mut(&region).is_some_and(|holders| {
            holders.is_abandoned = true;
            holders.take_due()
        })
    }
}
