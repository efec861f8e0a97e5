//! What the poster's end of a session does on every path.

use peal_device::internals::sys::Order;

use super::shard_state::ShardState;
use super::sq_reader::SqReader;
use crate::Error;

/// Serves one peer's queues.
pub(crate) trait ProxyTask: Send {
    fn channels(&mut self) -> &mut [SqReader];

    /// Whether any request has been sent and not finished.
    fn is_in_flight(&self) -> bool;

    /// A wrapping count that changes when the peer acknowledges anything, delivers any of a get's data, or makes room in
    /// the link.
    fn progress(&self) -> u32;

    /// Does what can be done without waiting, and says whether that was anything.
    fn poll(&mut self, target: &mut ShardState) -> bool;

    /// The peer has ended. What it had finished still completes; then the loss is reported, and the session closed.
    fn end(&mut self, cause: Error, target: &mut ShardState);

    /// Drops the link, and fails every channel.
    fn close(&mut self, target: &mut ShardState);

    /// Shows [`ProxyTask::progress`] to the host's posters and the GPU's. A change renews their deadlines.
    fn publish_progress(&mut self) {
        let (progress, channels) = (self.progress(), self.channels());
        for channel in channels.first().into_iter().chain(channels.last()) {
            let activity = channel.end.activity();
            if activity.load(Order::SysRelaxed) != progress {
                activity.store(progress, Order::SysRelaxed);
            }
        }
    }

    /// Its socket is ready.
    fn wake(&mut self) {}

    /// Whether everything that was rung has finished or failed.
    fn is_idle(&mut self) -> bool {
        !self.is_in_flight() && !self.channels().iter_mut().any(SqReader::has_request)
    }

    /// Whether it has nothing to do until a poster or its link says so.
    fn is_quiet(&mut self) -> bool {
        self.is_idle()
    }
}
