//! A connected peer.

use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use peal_device::{PeerHandle, Thread};

use super::{Context, Import};
use crate::proto::wire::Address;
use crate::queues::PerSide;
use crate::runtime::connect::{ConnectOptions, Connector};
use crate::runtime::drain::Drain;
use crate::runtime::failure::{Failure, deliver};
use crate::runtime::session::Session;
use crate::runtime::transfer::Used;
use crate::runtime::work_queue::log_failure;
use crate::sys::profiler;
use crate::sys::stopwatch::nanoseconds;
use crate::sys::sync::Mutex;
use crate::transport::Faults;
use crate::{Error, Path, Result, Status};

/// This rank's channels to one peer. It is one-way: the peer needs none of its own to be a target. Dropping it
/// disconnects it.
pub struct Connection {
    pub(super) session: Arc<Session>,
    pub(super) handles: PerSide<PeerHandle>,
    address: Address,
    /// A second connection, by messages, for the regions that the peer's NIC could not register.
    fallback: OnceLock<Box<Self>>,
    /// Whether the queues of both are linked. It is held while the fallback is being opened.
    is_linked: Mutex<bool>,
    pub(super) context: Context,
}

impl Connection {
    pub(super) fn connect(context: &Context, address: &Address, options: ConnectOptions) -> Result<Self> {
        let _range = profiler::range("connect");
        Self::finish(context, &mut Self::start(context, address.clone(), options)?)
    }

    pub(super) fn start(context: &Context, address: Address, options: ConnectOptions) -> Result<Connector<'_>> {
        context.runtime().owner.check()?;
        Connector::start(context.sessions(), context.control(), address, options)
    }

    pub(super) fn finish(context: &Context, connector: &mut Connector) -> Result<Self> {
        let (runtime, session) = (context.runtime(), connector.finish()?);
        let handles = runtime.sides.try_map(|side| side.peer(session.slot.index).describe(&**side, session.slot))?;
        _ = session.handles.set(handles);
        session.set_open(true);
        let (address, fallback, is_linked) = (connector.address.clone(), OnceLock::new(), Mutex::new(false));
        let connection = Self { session, handles, address, fallback, is_linked, context: context.clone() };
        context.sessions().fence_signals_if_needed(&connection.session).map(|()| connection)
    }

    /// The connection by messages to the same peer, which is made on first use. Flushes and signals cover both.
    pub(super) fn fallback(&self) -> Result<&Self> {
        let mut is_linked = self.is_linked.lock();
        let fallback = match self.fallback.get() {
            Some(fallback) => fallback,
            None => {
                let options = ConnectOptions { no_nic: Some("cannot reach the region"), ..Default::default() };
                let fallback = Self::connect(&self.context, &self.address, options).map_err(|error| {
                    error.during("the peer's NIC could not register the region, so it needs messages")
                })?;
                self.fallback.get_or_init(|| Box::new(fallback))
            }
        };
        // Kernels may follow the queues' twin pointers even if this fails, so the fallback is kept for the next try.
        if !*is_linked {
            self.session.adopt_fallback(&fallback.session)?;
            // Ring for deferred WQEs now: a later post on one queue would not ring for those on its twin.
            Drain::of([&self.session], |_| true)?;
            *is_linked = true;
        }
        Ok(fallback)
    }

    /// Its session, and its fallback's if it has one.
    fn sessions(&self) -> impl Iterator<Item = &Arc<Session>> {
        [&self.session].into_iter().chain(self.fallback.get().map(|fallback| &fallback.session))
    }

    /// The handle by which the context's kernels name this peer.
    pub fn handle(&self) -> PeerHandle {
        self.session.runtime.proxy.expect_device_posts();
        *self.handles.for_kernels()
    }

    /// The path of whatever is not mapped.
    pub fn path(&self) -> Path {
        self.session.path
    }

    /// Why a queued path that comes before [`Connection::path`] in the order of choice was passed over.
    pub fn why_not(&self, path: Path) -> Option<&str> {
        self.session.passed_over.iter().find(|(passed, _)| *passed == path).map(|(_, why)| &**why)
    }

    /// Imports one of the peer's regions from its key. It is mapped if it can be, and [`Import::path`] tells.
    pub fn import(&self, key: &[u8]) -> Result<Import> {
        let _range = profiler::range("import");
        Import::new(self, key, self.session.why_never_mapped).map_err(|error| error.during("importing a key"))
    }

    /// Waits until all that host threads posted before it on the channel, or on [`ALL_CHANNELS`](crate::ALL_CHANNELS),
    /// is visible at the peer, its sources may be reused and its gets are readable. Timing out harms nothing.
    /// If the peer is lost, the one flush of operations that had all arrived before then still succeeds.
    pub fn flush(&self, channel: u32, timeout: Duration) -> Result<()> {
        self.session.runtime.owner.check()?;
        let (_range, mut left) = (profiler::range("flush"), timeout);
        let flushed = self.session.await_lists_for_flush(channel, &mut left).and_then(|()| {
            self.session.wakeup.activate_outbound(self.session.slot.index);
            // SAFETY: the handle is this peer's, which keeps its context alive.
            unsafe { peal_device::flush(Thread, self.handles.host, channel, nanoseconds(left)) }?;
            self.session.lost_list(channel).map_or(Ok(()), |(_, status)| Err(status))
        });
        flushed.map_err(|status| {
            let has_failed = |session: &&Arc<Session>| session.has_failed_on_host(channel);
            let session = self.sessions().find(has_failed).unwrap_or(&self.session);
            session.explain(status, channel, session.path).during("flushing")
        })
    }

    /// The first channel that has failed, for kernels or for host threads, and why.
    pub fn failure(&self) -> Result<Option<Failure>> {
        self.session.runtime.owner.check()?;
        self.sessions().find_map(|session| session.first_failure().transpose()).transpose()
    }

    /// The fault injector of its link, if it goes by messages: on `loopback` or `tcp`.
    pub fn faults(&self) -> Result<Faults> {
        self.session.runtime.owner.check()?;
        self.session.endpoint.faults().cloned().ok_or_else(|| {
            let why = format_args!("only a link that carries messages takes faults, and this is {}", self.path());
            Error::new(Status::Unsupported, why)
        })
    }

    /// Delivers what has been posted, deferred operations too, then makes the peer's handles and its imports' stale.
    /// Waits that involve it end with [`Status::PeerLost`]. Its peer slot is free once its imports are released too.
    ///
    /// It waits for as long as the peer makes progress. It fails if an operation was lost and no call has said so yet:
    /// with the channel's failure, or with [`Status::TimedOut`] if the peer stalled for the setting `timeout`. The peer
    /// is disconnected all the same.
    pub fn disconnect(self) -> Result<()> {
        Self::disconnect_all(std::slice::from_ref(&self))
    }

    /// Disconnects those that are still connected, with one wait for all.
    pub(super) fn disconnect_all(peers: &[Self]) -> Result<()> {
        let sessions = peers.iter().flat_map(Self::sessions);
        let open: Vec<_> =
            sessions.filter(|session| session.is_open() && !session.runtime.owner.is_ancestor()).cloned().collect();
        let Some(Self { context, .. }) = peers.first().filter(|_| !open.is_empty()) else { return Ok(()) };
        let _range = profiler::range("disconnect");
        let delivered = deliver(context.transfers(), &open);
        // Imports and prepared lists do not borrow their connection, so another thread may have started a list since.
        context.end(|| open.iter().for_each(|session| session.set_open(false)));
        context.transfers().settle_or_fail(Used::Sessions(&open));
        open.iter().for_each(|session| context.runtime().requests.note_successes(session));
        let ended = open.iter().map(|session| session.disconnect()).fold(Ok(()), Result::and);
        delivered.and(ended).map_err(|error| error.during("disconnecting"))
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        if self.session.runtime.owner.is_ancestor() {
            return std::mem::forget(self.session.clone());
        }
        log_failure(Self::disconnect_all(std::slice::from_ref(self)));
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection")
            .field("slot", &self.session.slot.index)
            .field("path", &self.path())
            .finish_non_exhaustive()
    }
}
