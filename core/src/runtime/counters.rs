//! A channel's counts. They are read from the queues and the proxy, so posting pays nothing for them.

use std::sync::atomic::Ordering;
use std::time::Duration;

use super::session::Session;
use crate::Result;

/// What has gone over one channel to one peer, from kernels and from host threads together.
///
/// A mapped operation makes no request. So mapped operations, and the bytes of `mlx5`'s, count only in the host's lists.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Work requests that have been posted. It is right if it is read once in every 2^32 of them.
    pub posted: u64,
    /// Those that have completed.
    pub completed: u64,
    /// Those that are deferred now, and have not been rung.
    pub deferred: u64,
    /// The bytes of the puts and gets that have been sent.
    pub bytes: u64,
    /// For how long posts, flushes and lists have waited for the peer, summed over their callers. Short waits, and those
    /// that are still going on in a post or a flush, are left out.
    pub stalled: Duration,
}

impl Session {
    /// By channel, for its connection's sessions together.
    pub(crate) fn counters(&self) -> Result<Vec<Counters>> {
        let of_lists = |channel| {
            let (bytes, stalled_ns) = (&self.lists(channel).bytes, &self.lists(channel).stalled_ns);
            let stalled = Duration::from_nanos(stalled_ns.load(Ordering::Relaxed));
            Counters { bytes: bytes.load(Ordering::Relaxed), stalled, ..Counters::default() }
        };
        let mut counters = Vec::from_iter((0..self.runtime.config.channels).map(of_lists));
        self.add_queues(&mut counters)?;
        self.twin().map_or(Ok(()), |twin| twin.add_queues(&mut counters)).map(|()| counters)
    }

    fn add_queues(&self, counters: &mut [Counters]) -> Result<()> {
        let (runtime, mut known) = (&self.runtime, self.posts_counted.lock());
        let first_index = self.endpoint.first_index().unwrap_or(runtime.first_index);
        known.resize(2 * counters.len(), 0);
        for (side, known) in runtime.sides.iter().zip(known.chunks_mut(counters.len())) {
            for ((queue, posted), sum) in side.snapshots(self.slot.index)?.iter().zip(known).zip(&mut *counters) {
                *posted += u64::from(queue.reserved.wrapping_sub(first_index).wrapping_sub(*posted as u32));
                // A CQE that is read after its queue may be ahead of it.
                let unfinished = (queue.reserved.wrapping_sub(queue.finished) as i32).max(0) as u64;
                sum.posted += *posted;
                sum.completed += posted.saturating_sub(unfinished);
                sum.deferred += if queue.failure.is_none() { queue.backlog.into() } else { 0 };
                sum.stalled += Duration::from_nanos(queue.stalled_ns);
            }
        }
        (0..).zip(counters).for_each(|(channel, sum)| sum.bytes += runtime.proxy.bytes_sent(self.slot.index, channel));
        Ok(())
    }
}
