//! A connected peer.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use peal_device::{PeerHandle, Thread};

use super::dial::Consumer;
use super::errands::log_failure;
use super::session::Session;
use super::shared::Both;
use super::slots::Retired;
use super::{Context, Import, dial};
use crate::plane::QueueOptions;
use crate::proxy::{Faults, Outlet, Trouble};
use crate::wire::Address;
use crate::{Error, Path, Result, Status, mlx5};

/// How long disconnecting waits for what has been posted to arrive.
const LINGER: Duration = Duration::from_secs(1);

/// Why a channel has failed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Failure {
    /// Which of the peer's channels.
    pub channel: u32,
    /// The cause.
    pub status: Status,
    /// The cause in words.
    pub message: String,
}

/// This rank's channels to one peer. It is one-way: the peer needs none of its own to be a target. Dropping it
/// disconnects it.
pub struct Connection {
    pub(super) session: Arc<Session>,
    pub(super) handles: Both<PeerHandle>,
    is_connected: bool,
    pub(super) context: Context,
}

impl Connection {
    pub(super) fn connect(context: &Context, address: &Address, no_nic: Option<&str>) -> Result<Self> {
        let shared = context.shared();
        // An errand may be the last holder of a disconnected peer's places, here and at the other end.
        shared.errands.catch_up(LINGER);
        let slot = shared.slots.take(shared)?;
        let unused = Retired { id: slot, was_open: false, remains: None, neighbour: None };
        let (opening, consumer) =
            dial::open(context, address, slot, no_nic).inspect_err(|_| shared.slots.retire(unused))?;
        let session = Session::new(shared, opening);
        // SAFETY: a slot is handed out only when nothing of its last peer is left.
        unsafe {
            match consumer {
                Consumer::Proxy(outlet) => session.open_for_proxy(outlet),
                Consumer::Nic(link) => session.open_for_nic(link),
            }
        }?;
        // A loss before this point may have found no queue to fail.
        session.outbound.check()?;
        shared.share_staging()?;
        let handles = shared.sides.try_map(|side| side.describe_peer(slot))?;
        Ok(Self { session, handles, is_connected: true, context: context.clone() })
    }

    /// What the context's kernels name this peer by.
    pub fn handle(&self) -> PeerHandle {
        self.session.shared.proxy.alarm().expect_silent_posts();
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
        Import::new(self, key, self.session.why_never_mapped).map_err(|error| error.during("importing a key"))
    }

    /// Waits until all that host threads posted before it on the channel, or on [`ALL_CHANNELS`](crate::ALL_CHANNELS),
    /// is visible at the peer, its sources may be reused and its gets are readable. Timing out harms nothing.
    pub fn flush(&self, channel: u32, timeout: Duration) -> Result<()> {
        self.session.shared.proxy.alarm().call_for(self.session.slot.index);
        // SAFETY: the handle is this peer's, which keeps its context alive.
        unsafe { peal_device::flush(Thread, self.handles.host, channel, crate::nanoseconds(timeout)) }
            .map_err(|status| self.session.explain(status, channel).during("flushing"))
    }

    /// The first channel that has failed, for kernels or for host threads, and why.
    pub fn failure(&self) -> Result<Option<Failure>> {
        self.session.hear_nic()?;
        let found = self.session.shared.sides.try_map(|side| side.first_failure(self.session.slot.index))?;
        let first = found.iter().flatten().min_by_key(|(channel, _)| *channel);
        Ok(first.map(|&(channel, status)| Failure { channel, status, message: self.session.cause(status, channel) }))
    }

    /// The switches of a `loopback` link.
    pub fn faults(&self) -> Result<Faults> {
        self.session.faults.clone().ok_or_else(|| {
            Error::new(
                Status::Unsupported,
                format_args!("only a loopback link takes faults, and this is {}", self.path()),
            )
        })
    }

    /// Gives what has been posted a second to arrive, then makes the peer's handles and its imports' stale. Waits that
    /// involve it end with [`Status::PeerLost`]. Its place among the context's peers is free once its imports are
    /// released too.
    ///
    /// [`Status::TimedOut`] tells that operations were dropped: they were still deferred, or had not arrived by then.
    /// The peer is disconnected all the same. Channels that had failed before are not reported again.
    pub fn disconnect(mut self) -> Result<()> {
        self.end()
    }

    fn end(&mut self) -> Result<()> {
        if !std::mem::take(&mut self.is_connected) {
            return Ok(());
        }
        let lingered = self.session.linger();
        self.session.disconnect().and(lingered).map_err(|error| error.during("disconnecting"))
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        log_failure(self.end());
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

impl Session {
    /// # Safety
    /// Nothing of the slot's last peer is left.
    unsafe fn open_for_proxy(self: &Arc<Self>, outlet: Outlet) -> Result<()> {
        let (shared, mut ends) = (&self.shared, Vec::new());
        let verbs = shared.rdma.as_ref().ok().and_then(|rdma| rdma.verbs.as_ref().ok());
        let (start, verbs) = (shared.first_index, verbs.filter(|_| self.path == Path::Verbs));
        for side in shared.sides.iter() {
            let neighbour = self.neighbour.as_ref().filter(|_| side.is_on_gpu());
            let peer_inbox = neighbour.map_or(std::ptr::null(), |neighbour| neighbour.inbox());
            let results_key = verbs.map_or(0, |verbs| verbs.results_key(side));
            let options = QueueOptions { start, peer_inbox, results_key };
            // SAFETY: the caller's promise.
            ends.extend(unsafe { side.open_queues(self.slot.index, options) }?);
        }
        shared.proxy.engine().add_outbound(
            self.outbound.id(),
            self.slot.index,
            outlet,
            ends,
            start,
            self.reporter(),
        )?;
        shared.proxy.alarm().ring_surely();
        Ok(())
    }

    /// # Safety
    /// As above.
    unsafe fn open_for_nic(self: &Arc<Self>, link: mlx5::Link) -> Result<()> {
        let start = link.start(self.shared.first_index);
        self.shared.sides.try_each(|side| {
            // SAFETY: the caller's promise, and the context keeps the rings.
            unsafe { side.open_nic_queues(self.slot.index, &link.ends(side.is_on_gpu()), start) }
        })?;
        let report = self.reporter();
        link.arm(self.outbound.id(), Box::new(move |error| report(Trouble::Link(error))));
        *self.link.lock() = Some(link);
        Ok(())
    }

    /// Waits for what has been posted to arrive, and fails if some of it will not.
    fn linger(&self) -> Result<()> {
        let (shared, peer) = (&self.shared, self.slot.index);
        let dropped = |what: fmt::Arguments| Err(Error::new(Status::TimedOut, format_args!("{what}; flush first")));
        if !(shared.proxy.wait_until(LINGER, |engine| engine.is_outbound_idle(peer))
            && self.link.lock().as_ref().map_or(Ok(true), |link| link.wait_until_idle(LINGER))?)
        {
            return dropped(format_args!(
                "operations to peer {peer} had not arrived after {LINGER:?}, and may be lost"
            ));
        }
        match shared.sides.try_map(|side| side.first_with_backlog(peer))?.iter().flatten().min() {
            Some(channel) => dropped(format_args!("deferred operations on channel {channel} to peer {peer} are lost")),
            None => Ok(()),
        }
    }

    /// Fails the channels that the NIC has failed, and records why. No proxy watches them.
    fn hear_nic(&self) -> Result<()> {
        let failed = self.link.lock().as_ref().map_or(Ok(Vec::new()), mlx5::Link::failed_channels)?;
        for (on_gpu, channel, error) in failed {
            let side = if on_gpu { self.shared.sides.for_kernels() } else { &self.shared.sides.host };
            side.fail_channel(self.slot.index, channel, error.status())?;
            self.causes.lock().channels.entry(channel).or_insert(error);
        }
        Ok(())
    }

    /// Why a channel failed with this status.
    fn cause(&self, status: Status, channel: u32) -> String {
        // The control thread stops the queues before an errand records why.
        let (ended, causes) = (self.outbound.check().err(), self.causes.lock());
        let link = causes.link.as_ref().or(ended.as_ref());
        // What the consumer found later is not why a poster failed the channel.
        let of_channel =
            causes.channels.get(&channel).filter(|_| !matches!(status, Status::TimedOut | Status::Aborted));
        let recorded = if status == Status::PeerLost { link } else { of_channel };
        match (recorded, status) {
            (Some(error), Status::PeerLost) => format!("{status}: {error}"),
            (Some(error), _) => error.to_string(),
            (None, Status::TimedOut) => {
                format!("a post waited longer than PEAL_TIMEOUT ({:?})", self.shared.config.timeout)
            }
            (None, _) => status.to_string(),
        }
    }

    /// The error of a host operation on one of this peer's channels.
    pub(super) fn explain(&self, status: Status, channel: u32) -> Error {
        match status {
            Status::PeerLost | Status::RemoteAccess | Status::ChannelFailed => {
                log_failure(self.hear_nic());
                let failed = self.shared.sides.host.first_failure(self.slot.index).ok().flatten();
                let channel = failed.filter(|_| channel == crate::ALL_CHANNELS).map_or(channel, |(first, _)| first);
                let cause = self.cause(status, channel);
                Error::new(
                    status,
                    format_args!("channel {channel} to peer {} over {}: {cause}", self.slot.index, self.path),
                )
            }
            Status::BadChannel => {
                let channels = self.shared.config.channels;
                Error::new(status, format_args!("there is no channel {channel}: PEAL_CHANNELS is {channels}"))
            }
            _ => status.into(),
        }
    }
}
