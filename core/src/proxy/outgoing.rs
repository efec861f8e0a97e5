//! What the poster's end of a session does on every path.

use peal_device::internals::sys::Order;

use super::channel::Channel;
use super::target::Target;

/// Serves one peer's queues.
pub(super) trait Outgoing: Send {
    fn channels(&mut self) -> &mut [Channel];

    /// Whether any request has been sent and not finished.
    fn is_in_flight(&self) -> bool;

    /// Does what can be done without waiting, and says whether that was anything.
    fn poll(&mut self, target: &mut Target) -> bool;

    /// Drops the link, and fails every channel.
    fn close(&mut self, target: &mut Target);

    /// Tells posters on both sides that the peer is not stalled, which renews their deadlines.
    fn note_progress(&mut self) {
        let channels = self.channels();
        for channel in channels.first().into_iter().chain(channels.last()) {
            let activity = channel.end.activity();
            activity.store(activity.load(Order::SysRelaxed).wrapping_add(1), Order::SysRelaxed);
        }
    }

    /// Its socket is ready.
    fn wake(&mut self) {}

    /// Whether everything that was rung has finished or failed.
    fn is_idle(&mut self) -> bool {
        !self.is_in_flight() && !self.channels().iter_mut().any(Channel::has_request)
    }

    /// Whether it has nothing to do until a poster or its link says so.
    fn is_quiet(&mut self) -> bool {
        self.is_idle()
    }
}
