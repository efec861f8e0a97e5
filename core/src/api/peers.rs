//! Names, the peers that have connected to a context, and their notifications.

use super::start::check_notification;
use super::{Connection, Context};
use crate::control::Notification;
use crate::sys::profiler;
use crate::{Error, Result, Status};

/// A context that has connected to this one.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Peer {
    /// Its [id](Context::id).
    pub id: u64,
    /// Its name.
    pub name: String,
    /// Whether it has been [evicted](Context::evict). It is listed until it disconnects or ends.
    pub is_evicted: bool,
    /// How many of this context's regions it may have mapped.
    pub mapped_regions: usize,
}

impl Context {
    /// What peers know it by: the setting `name`. Names need not be unique.
    pub fn name(&self) -> &str {
        self.control().name()
    }

    /// A number that tells it from every other context, a restarted one of the same name too.
    pub fn id(&self) -> u64 {
        self.runtime().identity.id()
    }

    /// The contexts that are connected to this one now.
    pub fn peers(&self) -> Result<Vec<Peer>> {
        self.runtime().owner.check()?;
        let mut peers = Vec::<Peer>::new();
        for initiator in self.control().initiators() {
            let (id, is_evicted) = (initiator.identity().id(), initiator.is_evicted());
            let mapped_regions = self.runtime().exports.holds.update(|holds| holds.mappings_of(initiator.slot));
            match peers.iter_mut().find(|peer| peer.id == id) {
                Some(peer) => peer.mapped_regions += mapped_regions,
                None => peers.push(Peer { id, name: initiator.name().into(), is_evicted, mapped_regions }),
            }
        }
        Ok(peers)
    }

    /// Cuts off one of its [peers](Context::peers), even one that is stopped. On return nothing more of that peer's
    /// arrives by any queued path or NIC, notifications included, and it cannot connect again. Its imports by those paths
    /// hold no region any longer. This context's own connection to it is not touched.
    ///
    /// A mapping cannot be taken away. The peer's calls fail once it runs again and hears of this, but until it releases
    /// its mappings or ends, it may store through them, and they hold their regions. [`Peer::mapped_regions`] tells.
    pub fn evict(&self, id: u64) -> Result<()> {
        self.runtime().owner.check()?;
        let _range = profiler::range("evict");
        if !self.control().evict(id) {
            return Err(Error::new(Status::InvalidArgument, format_args!("no peer with the id {id} is connected")));
        }
        self.0.handler.evict(id)
    }

    /// Moves the next notification to the start of `buffer`, if there is one. It never waits. Each connection's come in
    /// order, and connections take turns. One that is longer than the buffer stays, and gives [`Status::OutOfRange`].
    pub fn take_notification(&self, buffer: &mut [u8]) -> Result<Option<Notification>> {
        self.runtime().owner.check().and_then(|()| self.control().take_notification(buffer))
    }
}

impl Connection {
    /// The peer's [name](Context::name).
    pub fn peer_name(&self) -> &str {
        self.session.outbound.name()
    }

    /// The peer's [id](Context::id).
    pub fn peer_id(&self) -> u64 {
        self.session.identity.id()
    }

    /// Sends up to [`MAX_NOTIFICATION`](crate::MAX_NOTIFICATION) bytes to the peer's mailbox, without waiting. It gives
    /// [`Status::Busy`], and sends nothing, while the mailbox is full. For one that follows data, see
    /// [`ListOptions::notification`](crate::ListOptions::notification).
    pub fn notify(&self, bytes: &[u8]) -> Result<()> {
        let (session, _range) = (&self.session, profiler::range("notify"));
        session.runtime.owner.check().and_then(|()| check_notification(bytes))?;
        let failed = |status, why: &dyn std::fmt::Display| {
            Error::new(status, format_args!("notifying {}: {why}", session.label()))
        };
        if let Err(ended) = session.outbound.check() {
            return Err(failed(ended.status(), &ended));
        }
        session.outbound.notify(bytes).map(drop).ok_or_else(|| failed(Status::Busy, &"its mailbox is full"))
    }
}
