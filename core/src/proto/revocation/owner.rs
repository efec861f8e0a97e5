//! The owner's side: which sessions hold each of its regions, and how long each is worth waiting for.

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::format;
use alloc::vec::Vec;
use core::time::Duration;

use crate::{Error, Result, Status};

/// How long ending a region waits for a peer whose answer it needs, or for requests that make no progress.
pub const LONG_TIMEOUT: Duration = Duration::from_secs(if cfg!(loom) { 3600 } else { 2 });
/// How long ending a region waits for an optional answer, or for a release that the calling thread itself may owe.
pub const SHORT_TIMEOUT: Duration = Duration::from_millis(100);

/// How an importer may be reaching a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
struct Holder {
    has_nic_atomics: bool,
    reach: Reach,
    holds: u32,
    /// Whether it has yet to answer a revocation.
    is_asked: bool,
}

impl Holder {
    /// Whether the memory must stay allocated for this session.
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
            _ if self.is_using() => LONG_TIMEOUT,
            // An idle mapping keeps the memory allocated, so the application's next allocation could not reuse it.
            Reach::Mapping => SHORT_TIMEOUT,
            _ => Duration::ZERO,
        }
    }

    /// How long its release of a mapping is worth waiting for.
    fn timeout_for_release(&self) -> Duration {
        match self.reach {
            _ if !self.is_mapping() => Duration::ZERO,
            Reach::Pointer => SHORT_TIMEOUT,
            _ => LONG_TIMEOUT,
        }
    }
}

#[derive(Default)]
struct RegionHolds {
    sessions: BTreeMap<u32, Holder>,
    is_revoked: bool,
    /// The owner has dropped the region, so it is withdrawn as soon as no importer uses it.
    is_abandoned: bool,
}

impl RegionHolds {
    /// True once, when it is abandoned and the last importer has let go.
    fn take_due(&mut self) -> bool {
        let is_due = self.is_abandoned && !self.sessions.values().any(Holder::is_using);
        self.is_abandoned &= !is_due;
        is_due
    }
}

/// What the owner of a revoked region may wait for.
#[derive(Clone, Copy)]
pub enum Awaited {
    /// The sessions' answers to the revocation.
    Answers,
    /// Their releases of its mappings.
    Releases,
}

/// The holds on all of a context's regions. A method that returns true has left an abandoned region unused, and its
/// caller must finish that region.
#[derive(Default)]
pub struct OwnerState {
    regions: BTreeMap<u32, RegionHolds>,
    /// For each kind of [`Awaited`], the sessions that have timed out. They are not waited for again until they answer
    /// or release something, so one stopped peer does not delay each region in turn.
    lapsed: [BTreeSet<u32>; 2],
}

impl OwnerState {
    /// Adds a region that nobody holds.
    pub fn insert(&mut self, region: u32) {
        self.regions.insert(region, RegionHolds::default());
    }

    /// Forgets a region, and whoever still holds it.
    pub fn remove(&mut self, region: u32) {
        self.regions.remove(&region);
    }

    fn holders(&self, region: u32) -> impl Iterator<Item = (&u32, &Holder)> {
        self.regions.get(&region).into_iter().flat_map(|holds| &holds.sessions)
    }

    fn unrevoked(&mut self, region: u32) -> Result<&mut RegionHolds> {
        let holds = self.regions.get_mut(&region).filter(|holds| !holds.is_revoked);
        holds.ok_or_else(|| Error::new(Status::Revoked, "the key is revoked: its region has been deregistered"))
    }

    /// Fails if the region is revoked or gone.
    pub fn check_unrevoked(&mut self, region: u32) -> Result<()> {
        self.unrevoked(region).map(drop)
    }

    /// Gives a session a hold. With `has_nic_atomics` our NIC makes the session's atomics, and otherwise our GPU or CPU
    /// does.
    pub fn grant(&mut self, session: u32, region: u32, has_nic_atomics: bool, reach: Reach) -> Result<()> {
        let sessions = &mut self.unrevoked(region)?.sessions;
        if sessions.values().any(|other| other.holds != 0 && other.has_nic_atomics != has_nic_atomics) {
            let why = "one peer would reach the region through its owner's NIC and another not, and a NIC's atomics \
                       are not atomic against a CPU's or a GPU's; give each its own region, or all the same settings \
                       of paths";
            return Err(Error::new(Status::Unsupported, why));
        }
        sessions.entry(session).or_insert(Holder { has_nic_atomics, reach, holds: 0, is_asked: false }).holds += 1;
        Ok(())
    }

    fn update(&mut self, session: u32, region: u32, change: impl FnOnce(&mut Holder)) -> bool {
        self.lapsed[Awaited::Answers as usize].remove(&session);
        let Some(holds) = self.regions.get_mut(&region) else { return false };
        let Some(holder) = holds.sessions.get_mut(&session) else { return false };
        change(holder);
        // An importer that lets go of a revoked region closes its cached mapping first.
        if holds.is_revoked && holder.holds == 0 && !holder.is_asked {
            holds.sessions.remove(&session);
        }
        holds.take_due()
    }

    /// A session gives up one hold.
    pub fn release(&mut self, session: u32, region: u32) -> bool {
        self.lapsed[Awaited::Releases as usize].remove(&session);
        self.update(session, region, |holder| holder.holds = holder.holds.saturating_sub(1))
    }

    /// A session answers a revocation.
    pub fn acknowledge(&mut self, session: u32, region: u32) -> bool {
        self.update(session, region, |holder| holder.is_asked = false)
    }

    /// Drops all of a session's holds, and returns the regions that this leaves abandoned and unused.
    pub fn forget_session(&mut self, session: u32) -> Vec<u32> {
        self.lapsed.iter_mut().for_each(|sessions| _ = sessions.remove(&session));
        self.forget_holds(session, |_| true)
    }

    /// The same for an evicted session, whose mappings cannot be cut off and so still hold their regions.
    pub fn forget_queued_holds(&mut self, session: u32) -> Vec<u32> {
        self.forget_holds(session, |holder| holder.reach == Reach::Queued)
    }

    /// How many regions a session may have mapped.
    pub fn mappings_of(&self, session: u32) -> usize {
        self.regions.values().filter(|holds| holds.sessions.get(&session).is_some_and(Holder::is_mapping)).count()
    }

    /// Whether another process may have a region mapped.
    pub fn is_mapped_elsewhere(&self, region: u32) -> bool {
        self.holders(region).any(|(_, holder)| holder.is_mapping() && holder.reach != Reach::Pointer)
    }

    fn forget_holds(&mut self, session: u32, is_gone: impl Fn(&Holder) -> bool) -> Vec<u32> {
        let forget = |(&region, holds): (_, &mut RegionHolds)| {
            let is_removed = holds.sessions.extract_if(session..=session, |_, holder| is_gone(holder)).count() != 0;
            (is_removed && holds.take_due()).then_some(region)
        };
        self.regions.iter_mut().filter_map(forget).collect()
    }

    /// Revokes a region's key, and returns the sessions to send a revocation to. A repeated call returns those that
    /// have answered the previous one, so that a release in flight arrives before the new answer.
    pub fn revoke(&mut self, region: u32) -> Vec<u32> {
        let Some(holds) = self.regions.get_mut(&region) else { return Vec::new() };
        holds.is_revoked = true;
        let ask = |(&session, it): (_, &mut Holder)| (!core::mem::replace(&mut it.is_asked, true)).then_some(session);
        holds.sessions.iter_mut().filter_map(ask).collect()
    }

    /// How much longer a wait that has lasted for `waited` should go on, or `None` if it is over.
    pub fn poll_timeout(&mut self, region: u32, awaited: Awaited, waited: Duration) -> Option<Duration> {
        let timeout = |holder: &Holder| match awaited {
            Awaited::Answers => holder.timeout_for_answer(),
            Awaited::Releases => holder.timeout_for_release(),
        };
        let mut pending: Vec<_> = self.holders(region).map(|(&session, holder)| (session, timeout(holder))).collect();
        let lapsed = &mut self.lapsed[awaited as usize];
        pending.retain(|(session, timeout)| !timeout.is_zero() && !lapsed.contains(session));
        let left =
            pending.iter().map(|(_, timeout)| timeout.saturating_sub(waited)).max().filter(|left| !left.is_zero());
        if left.is_none() {
            lapsed.extend(pending.into_iter().map(|(session, _)| session));
        }
        left
    }

    /// Fails with `Busy` unless every importer of a revoked region has let go.
    pub fn check_released(&self, region: u32) -> Result<()> {
        let users = || self.holders(region).filter(|(_, holder)| holder.is_using());
        let why = match (users().count(), users().filter(|(_, holder)| holder.is_asked).count()) {
            (0, _) => return Ok(()),
            (all, 0) => format!("its key is revoked, but {all} of its peers have yet to release their imports"),
            (_, silent) => format!("{silent} of its peers have yet to answer that its key is revoked"),
        };
        Err(Error::new(Status::Busy, why))
    }

    /// Fails with `Busy` if a peer may have a revoked region mapped.
    pub fn check_unmapped(&self, region: u32) -> Result<()> {
        match self.holders(region).filter(|(_, holder)| holder.is_mapping()).count() {
            0 => Ok(()),
            count => {
                let why = format_args!("{count} of its peers may still have it mapped, and this rank may be one");
                Err(Error::new(Status::Busy, why))
            }
        }
    }

    /// Leaves a revoked region to be finished when its last importer lets go.
    pub fn abandon(&mut self, region: u32) -> bool {
        self.regions.get_mut(&region).is_some_and(|holds| {
            holds.is_abandoned = true;
            holds.take_due()
        })
    }
}
