//! An outbound session: what a connection and its imports share, and what becomes of it when things end.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use peal_device::PeerHandle;
use peal_device::internals::descriptor::DescriptorFlags;
use peal_device::internals::queue::Queue;

use super::list_order::ChannelLists;
use super::local_peer::LocalPeer;
use super::resources::Runtime;
use super::slots::Retired;
use super::work_queue::log_failure;
use crate::control::Outbound;
use crate::memory::CacheLease;
use crate::proto::layout::Id;
use crate::proto::revocation::{ImporterAction, ImporterState};
use crate::proto::wire::key::Key;
use crate::proxy::{AsyncError, ErrorSink, Wakeup};
use crate::queues::{DescriptorTable, PerSide};
use crate::sys::sync::Mutex;
use crate::transport::{Caps, Endpoint};
use crate::{Error, Identity, Path, Result, Status};

/// Why channels failed, in words.
#[derive(Default)]
pub(crate) struct Causes {
    pub link: Option<Error>,
    pub channels: HashMap<u32, Error>,
    /// The channels whose failure a host call has returned, and whether that was the peer's loss.
    pub reported: HashSet<u32>,
    pub is_loss_reported: bool,
}

/// A session, and the endpoint that it posts to.
type SessionEntry = (Weak<Session>, Arc<dyn Endpoint>);

/// A context's outbound sessions, by the number of their control connection.
pub(crate) struct Sessions {
    pub runtime: Arc<Runtime>,
    /// Each endpoint is kept beside its session, so that the control thread never holds a session: dropping the last
    /// reference to one may block in the CUDA driver.
    table: Mutex<HashMap<u64, SessionEntry>>,
    /// The most chunks of staging that one peer may hold, as posting threads were last told.
    staging_share: Mutex<u32>,
    shares_host_memory: AtomicBool,
}

impl Sessions {
    pub fn new(runtime: Arc<Runtime>) -> Arc<Self> {
        let staging_share = Mutex::new(runtime.sides.host.memory.staging_share(0));
        Arc::new(Self { runtime, table: Mutex::default(), staging_share, shares_host_memory: false.into() })
    }

    /// The sessions that may have been posted to.
    pub fn open(&self) -> Vec<Arc<Session>> {
        // A session that ends takes the lock, so none may be dropped under it.
        let mut sessions: Vec<_> = self.table.lock().values().filter_map(|(session, _)| session.upgrade()).collect();
        sessions.retain(|session| session.is_open());
        sessions
    }

    pub fn endpoint(&self, id: u64) -> Option<Arc<dyn Endpoint>> {
        self.table.lock().get(&id).map(|(_, endpoint)| endpoint.clone())
    }

    /// Has the work queue run `job` on a session, unless that has ended by then.
    pub fn later(&self, id: u64, job: impl FnOnce(&Session) -> Result<()> + Send + 'static) {
        let session = self.table.lock().get(&id).map(|(session, _)| session.clone()).unwrap_or_default();
        self.runtime.work_queue.run(move || session.upgrade().map_or(Ok(()), |session| job(&session)));
    }

    /// Notes that peers can read host memory which kernels write. A signal may announce those stores.
    pub fn share_host_memory(&self) -> Result<()> {
        // Pairs with the load in `fence_signals_if_needed`: either finds the other's session or flag.
        self.shares_host_memory.store(true, Ordering::SeqCst);
        self.open().iter().try_for_each(|session| self.fence_signals_if_needed(session))
    }

    /// For a session that has been opened. A proxy's queues have that fence anyway.
    pub fn fence_signals_if_needed(&self, session: &Session) -> Result<()> {
        let is_needed = self.shares_host_memory.load(Ordering::SeqCst) && session.has(Caps::GDAKI);
        if is_needed { self.runtime.sides.for_kernels().require_sys_fence(session.slot.index) } else { Ok(()) }
    }

    /// Divides the staging among the sessions that there are now.
    pub fn share_staging(&self) -> Result<()> {
        let (sides, mut told) = (&self.runtime.sides, self.staging_share.lock());
        let share = sides.host.memory.staging_share(self.table.lock().len());
        if share != *told {
            sides.try_each(|side| side.memory.set_staging_share(&**side, share))?;
            *told = share;
        }
        Ok(())
    }

    /// Records the failures that a session's endpoint finds, and marks its queues, so that posts there fail at once and
    /// not only at their next wait.
    pub fn error_sink(self: &Arc<Self>, id: u64, causes: Arc<Mutex<Causes>>) -> ErrorSink {
        let sessions = Arc::downgrade(self);
        Box::new(move |async_error| {
            // The cause is recorded now, since a flush may ask for it before the job has run.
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
            let Some(sessions) = sessions.upgrade() else { return };
            sessions.later(id, move |session| match queue {
                Some((side, channel)) => side.fail_channel(session.slot.index, channel, error.status()),
                None => session.lose(error),
            });
        })
    }
}

#[derive(Default)]
struct Imports {
    /// The keys are boxed because they are large, and its map has about twice as many places as entries.
    state: ImporterState<Box<Key>, Id>,
    /// The flags that every import's descriptor has.
    flags: DescriptorFlags,
}

/// A session lasts until the peer is disconnected and its last import released, since until then the owner must keep
/// what this rank has mapped.
pub(crate) struct Session {
    pub runtime: Arc<Runtime>,
    sessions: Arc<Sessions>,
    pub slot: Id,
    /// That of the shard that serves the slot.
    pub wakeup: Arc<Wakeup>,
    pub identity: Identity,
    pub path: Path,
    caps: Caps,
    pub endpoint: Arc<dyn Endpoint>,
    /// The paths that came before it, and why each was not taken.
    pub passed_over: Vec<(Path, String)>,
    pub local_peer: Option<LocalPeer>,
    /// Why nothing of this peer is mapped, if a setting says so.
    pub why_never_mapped: Option<&'static str>,
    pub causes: Arc<Mutex<Causes>>,
    /// If this is the fallback of a session through a NIC, the id of that session, and its lists.
    primary: OnceLock<(u64, Arc<[ChannelLists]>)>,
    /// The other of those two sessions.
    twin: OnceLock<Weak<Session>>,
    lists: Arc<[ChannelLists]>,
    /// Set once its queues are open.
    pub handles: OnceLock<PerSide<PeerHandle>>,
    /// The peer's number, if this is a group's connection.
    pub rank: OnceLock<u32>,
    /// For each of its queues, the count of posts when that was last read.
    pub posts_counted: Mutex<Vec<u64>>,
    is_open: AtomicBool,
    /// Held while descriptors change, so that a revocation cannot slip past an import.
    imports: Mutex<Imports>,
    /// Declared before `outbound`: cached mappings close before the owner learns that its regions are free.
    _cache: CacheLease,
    pub outbound: Outbound,
}

/// A path that has been opened to a peer.
pub(crate) struct OpenPath {
    pub path: Path,
    pub caps: Caps,
    pub endpoint: Box<dyn Endpoint>,
    pub causes: Arc<Mutex<Causes>>,
    pub local_peer: Option<LocalPeer>,
    pub outbound: Outbound,
}

impl Session {
    /// From here on the slot is the session's to retire.
    pub fn new(
        sessions: &Arc<Sessions>,
        slot: Id,
        identity: Identity,
        path: OpenPath,
        passed_over: Vec<(Path, String)>,
        why_never_mapped: Option<&'static str>,
    ) -> Arc<Self> {
        let (OpenPath { path, caps, endpoint, causes, local_peer, outbound }, runtime) = (path, &sessions.runtime);
        let session = Arc::new(Self {
            wakeup: runtime.proxy.wakeup(slot.index).clone(),
            runtime: runtime.clone(),
            sessions: sessions.clone(),
            slot,
            identity,
            path,
            caps,
            endpoint: endpoint.into(),
            passed_over,
            local_peer,
            why_never_mapped,
            causes,
            primary: OnceLock::new(),
            twin: OnceLock::new(),
            lists: (0..runtime.config.channels).map(|_| ChannelLists::default()).collect(),
            handles: OnceLock::new(),
            rank: OnceLock::new(),
            posts_counted: Mutex::default(),
            is_open: AtomicBool::new(false),
            imports: Mutex::default(),
            _cache: runtime.mapper.connect(identity),
            outbound,
        });
        sessions.table.lock().insert(session.outbound.id(), (Arc::downgrade(&session), session.endpoint.clone()));
        session
    }

    /// Whether its path has these capabilities.
    #[inline]
    pub fn has(&self, caps: Caps) -> bool {
        self.caps.contains(caps)
    }

    /// Whether its queues are open, and it has not been disconnected.
    pub fn is_open(&self) -> bool {
        // Pairs with the store in `set_open`.
        self.is_open.load(Ordering::SeqCst)
    }

    pub fn set_open(&self, is_open: bool) {
        self.is_open.store(is_open, Ordering::SeqCst);
    }

    /// The host's queue of a channel.
    pub fn host_queue(&self, channel: u32) -> &Queue {
        assert!(channel < self.runtime.config.channels);
        // SAFETY: the slot's queues are in host memory, and open for as long as its session lives.
        unsafe { &*self.runtime.sides.host.peer(self.slot.index).queue(channel) }
    }

    /// Whether both belong to one connection.
    pub fn has_same_peer(&self, other: &Self) -> bool {
        let connection = |session: &Self| session.primary.get().map_or(session.outbound.id(), |(id, _)| *id);
        Arc::ptr_eq(&self.runtime, &other.runtime) && connection(self) == connection(other)
    }

    /// The host's lists on a channel of its connection.
    #[inline]
    pub fn lists(&self, channel: u32) -> &ChannelLists {
        &self.primary.get().map_or(&self.lists, |(_, lists)| lists)[channel as usize]
    }

    /// Its connection's other session, if that has two.
    #[inline]
    pub fn twin(&self) -> Option<Arc<Self>> {
        self.twin.get()?.upgrade()
    }

    pub fn is_fallback(&self) -> bool {
        self.primary.get().is_some()
    }

    /// Its connection's first session, or itself once that has ended.
    pub fn primary(self: &Arc<Self>) -> Arc<Self> {
        self.twin().filter(|_| self.is_fallback()).unwrap_or_else(|| self.clone())
    }

    /// Gives each channel a second queue: that of a new session by messages with the same peer.
    pub fn adopt_fallback(self: &Arc<Self>, fallback: &Arc<Self>) -> Result<()> {
        let sides = &self.runtime.sides;
        sides.try_each(|side| side.link_twins(self.slot.index, fallback.slot.index))?;
        _ = fallback.primary.set((self.outbound.id(), self.lists.clone()));
        _ = (self.twin.set(Arc::downgrade(fallback)), fallback.twin.set(Arc::downgrade(self)));
        fallback.imports.lock().flags = DescriptorFlags::TWO_PATHS;
        let mut imports = self.imports.lock();
        imports.flags = DescriptorFlags::TWO_PATHS;
        let imports = imports.state.imports().map(|id| (DescriptorTable::Imports, id));
        let mut descriptors = imports.chain([(DescriptorTable::Peers, self.slot)]);
        descriptors
            .try_for_each(|(table, id)| sides.try_each(|side| side.add_flag(table, id, DescriptorFlags::TWO_PATHS)))
    }

    /// Rings the doorbell for what is deferred on a channel of the GPU's threads, or of the host's.
    pub fn ring(&self, on_gpu: bool, channel: u32) -> Result<()> {
        match self.runtime.stream_kernels.as_ref().filter(|_| on_gpu) {
            Some(kernels) => {
                let queue = self.runtime.sides.for_kernels().peer(self.slot.index).queue(channel);
                // SAFETY: the queue is open, and its slot is reused only after running kernels have ended.
                unsafe { kernels.ring(queue) }?;
            }
            // A failure stays in the queue.
            None => _ = self.host_queue(channel).publish(),
        }
        self.wakeup.wake_for(self.slot.index);
        Ok(())
    }

    /// Fails every channel with "peer lost", and closes the mappings of the peer's memory that no import holds.
    pub fn lose(&self, error: Error) -> Result<()> {
        self.causes.lock().link.get_or_insert(error);
        self.endpoint.fail();
        let failed = self.runtime.sides.try_each(|side| side.fail_peer(self.slot.index, Status::PeerLost));
        failed.and(self.update_imports(ImporterState::lose))
    }

    /// Makes the peer's handles and its imports' stale, and ends the waits that involve it.
    pub fn disconnect(&self) -> Result<()> {
        self.set_open(false);
        let stale = self.retire(DescriptorTable::Peers, self.slot).and(self.update_imports(ImporterState::disconnect));
        self.endpoint.disconnect();
        stale.and(self.lose(Error::new(Status::PeerLost, "the peer was disconnected")))
    }

    fn retire(&self, table: DescriptorTable, id: Id) -> Result<()> {
        self.runtime.sides.try_each(|side| side.retire(table, id))
    }

    /// Changes the state of its imports, and does all that this calls for. Returns the first error.
    pub fn update_imports(&self, change: impl FnOnce(&mut ImporterState<Box<Key>, Id>)) -> Result<()> {
        let Imports { state, .. } = &mut *self.imports.lock();
        change(state);
        let act = |action: ImporterAction<Box<Key>, Id>| match action {
            ImporterAction::Retire(id) => self.retire(DescriptorTable::Imports, id),
            // A mapping that is busy holds another region of the same allocation, and is closed with that one.
            ImporterAction::Evict(key) => self.runtime.mapper.evict(&key).map(drop),
            ImporterAction::Acknowledge(region) => {
                self.outbound.acknowledge_revoke(region);
                Ok(())
            }
        };
        std::iter::from_fn(|| state.poll_action()).map(act).fold(Ok(()), Result::and)
    }

    /// Lets `describe` make an import's descriptors live with the session's flags, unless it was revoked meanwhile.
    pub fn admit_import<T>(
        &self,
        region: u32,
        id: Id,
        describe: impl FnOnce(DescriptorFlags) -> Result<T>,
    ) -> Result<T> {
        let Imports { state, flags } = &mut *self.imports.lock();
        state.admit(region, id).and_then(|()| describe(*flags))
    }
}

/// How messages name a peer: by its rank if it has one, and by its name.
pub(crate) struct PeerLabel<'a>(pub Option<u32>, pub &'a str);

impl fmt::Display for PeerLabel<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Some(rank) => write!(f, "rank {rank} ({:?})", self.1),
            None => write!(f, "peer {:?}", self.1),
        }
    }
}

impl Session {
    pub fn label(&self) -> PeerLabel<'_> {
        let rank = self.rank.get().copied().or_else(|| self.twin()?.rank.get().copied());
        PeerLabel(rank, self.outbound.name())
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.sessions.table.lock().remove(&self.outbound.id());
        log_failure(self.sessions.share_staging());
        // Other sessions with that process keep its cache alive, but only this one would get the revocations of these
        // regions, so evict their mappings.
        log_failure(self.update_imports(ImporterState::lose));
        let closed = self.endpoint.close();
        self.runtime.slots.retire(Retired { id: self.slot, closed, local_peer: self.local_peer.take() });
    }
}
