//! What the control thread asks of its context.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use crate::proto::wire::control::{Hello, Welcome};
use crate::{Error, Identity, Path, Result};

/// The most file descriptors that one import carries.
pub const MAX_DESCRIPTORS: usize = 1 << 16;

/// What an owner gives with a hold on a region.
#[derive(Debug)]
pub struct Grant<Fd> {
    /// One for each memory domain of the session's path.
    pub rkeys: Vec<u64>,
    /// What the importer needs to map it.
    pub fds: Vec<Fd>,
}

/// What a context does about its peers' messages.
///
/// Every call but a slow accept is made on the control thread, in the order of the session's messages and with no control lock held. A
/// call may use the one-way sends, but must not wait for a peer. None is made once the [`Control`](super::Control) has
/// been dropped, not even for the sessions that this closes.
pub trait Handler: Send + Sync + 'static {
    /// A peer with the token asks for a session. The slot names it until [`Handler::inbound_closed`].
    fn accept(&self, from: Identity, hello: Hello) -> Result<Welcome>;
    /// Whether accepting this hello takes so long that another thread should do it.
    fn is_slow_to_accept(&self, _hello: &Hello) -> bool {
        false
    }
    /// Whether sessions on this path go through an RDMA NIC, and so outlast a longer silence.
    fn is_by_nic(&self, _path: Path) -> bool {
        false
    }
    /// The peer asks for a hold on a region. The grant's descriptors go to it if the session can carry them.
    fn import(&self, slot: u32, region: u32, secret: u128) -> Result<Grant<Arc<OwnedFd>>>;
    /// The peer gives up one hold. `region` is untrusted, and may be one that the peer does not hold.
    fn release(&self, slot: u32, region: u32);
    /// The peer has seen a [`Control::revoke`](super::Control::revoke).
    fn revoke_acknowledged(&self, slot: u32, region: u32);
    /// The peer opened a data stream. It is non-blocking, with `TCP_NODELAY` set.
    fn data_stream(&self, slot: u32, stream: OwnedFd);
    /// The session has ended, and its holds with it. Comes once for each accepted session, and last.
    fn inbound_closed(&self, slot: u32);
    /// The responder revoked a region. This can come while [`Outbound::import`](super::Outbound::import) of that region
    /// has yet to return.
    fn revoked(&self, outbound: u64, region: u32);
    /// The responder asks what this context holds back. [`Outbound::tell_deferred`](super::Outbound::tell_deferred)
    /// answers.
    fn probed(&self, _outbound: u64, _number: u64) {}
    /// A heartbeat of an outbound session, for checking the link that its data takes.
    fn tick(&self, _outbound: u64) {}
    /// A session that was not dropped has ended. This can come before [`Control::connect`](super::Control::connect) has
    /// returned it: look at [`Outbound::check`](super::Outbound::check) once it is recorded.
    fn outbound_lost(&self, outbound: u64, error: Error);
}
