//! What a transport gives the proxy to run: one end of one session.

use std::os::fd::BorrowedFd;

use super::shard_state::ShardState;
use super::sq_reader::SqReader;
use crate::Error;

/// Consumes the send queues to one peer, or serves that peer's requests.
///
/// Every call is made under the shard's lock. None may wait, allocate or call the CUDA driver.
pub(crate) trait ProxyTask: Send {
    /// Does what can be done now, and says whether that was anything. With `may_delay_ack`, a new acknowledgement may
    /// wait for the next call.
    fn progress(&mut self, shard: &mut ShardState, may_delay_ack: bool) -> bool;

    /// Whether it has nothing to do until a doorbell record changes, its socket is ready or its waker is called.
    fn is_idle(&mut self) -> bool;

    /// Drops the link, and fails every channel. It is then run until it is idle.
    fn close(&mut self, shard: &mut ShardState);

    /// The peer has ended. What it had finished still completes; then the task reports the loss, and closes.
    fn peer_ended(&mut self, _cause: Error, shard: &mut ShardState) {
        self.close(shard);
    }

    /// Whether the proxy should remove it, because the peer that it served is gone.
    fn is_done(&self) -> bool {
        false
    }

    /// The send queues that it consumes, each side's in the order of their channels.
    fn send_queues(&mut self) -> &mut [SqReader] {
        &mut []
    }

    /// The socket that the proxy should watch for it.
    fn socket(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// Says that the socket may be ready again.
    fn socket_ready(&mut self) {}
}
