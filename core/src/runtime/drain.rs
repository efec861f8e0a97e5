//! Waiting for what has been posted, before an object that it needs is ended.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use peal_device::internals::sys::Order;
use peal_device::internals::wqe::Wqe;

use super::resources::Runtime;
use super::session::Session;
use crate::Result;
use crate::sys::stopwatch::{Stopwatch, nanoseconds};

/// The longest that a drain waits for a stalled peer while the context's waits are aborted.
pub(super) const WHILE_ABORTED: Duration = Duration::from_secs(1);
/// How long one poll of a deferred drain blocks the work queue.
const TURN: Duration = Duration::from_millis(2);

/// The unfinished WQEs of one side's queues to one peer.
struct Backlog {
    /// Weak, so that a drain never keeps a disconnected peer's slot.
    session: Weak<Session>,
    on_gpu: bool,
    /// Channels, each with the index below which its WQEs must finish.
    ends: Vec<(usize, u32)>,
}

/// The WQEs to wait for, all of which were posted before this was made.
#[derive(Default)]
pub(crate) struct Drain(Vec<Backlog>);

impl Drain {
    /// Finds the unfinished WQEs to these peers that are wanted, and rings the doorbell for deferred ones.
    pub fn of<'a>(
        sessions: impl IntoIterator<Item = &'a Arc<Session>>,
        is_wanted: impl Fn(&Wqe) -> bool,
    ) -> Result<Self> {
        let mut backlogs = Vec::new();
        for session in sessions {
            for side in session.runtime.sides.iter() {
                let (mut ends, on_gpu) = (Vec::new(), side.is_on_gpu());
                for (channel, queue) in side.snapshots(session.slot.index)?.iter().enumerate() {
                    let Some(end) = side.end_of_last(queue, &is_wanted)? else { continue };
                    ends.push((channel, end));
                    if queue.backlog != 0 {
                        session.ring(on_gpu, channel as u32)?;
                    }
                }
                if !ends.is_empty() {
                    backlogs.push(Backlog { session: Arc::downgrade(session), on_gpu, ends });
                }
            }
        }
        Ok(Self(backlogs))
    }

    /// Forgets the WQEs that have finished or failed. Returns a number that changes whenever a peer with unfinished
    /// WQEs makes progress.
    fn poll(&mut self) -> Result<u32> {
        let mut progress = 0_u32;
        for Backlog { session, on_gpu, ends } in &mut self.0 {
            let Some(session) = session.upgrade() else {
                ends.clear();
                continue;
            };
            let (side, peer) = (session.runtime.sides.of_threads(*on_gpu), session.slot.index);
            let queues = side.snapshots(peer)?;
            ends.retain(|&(channel, end)| !queues[channel].is_settled(end));
            let counts = ends.iter().map(|&(channel, _)| queues[channel].finished);
            progress = counts
                .fold(progress, u32::wrapping_add)
                .wrapping_add(side.peer(peer).activity().load(Order::SysRelaxed));
        }
        self.0.retain(|backlog| !backlog.ends.is_empty());
        Ok(progress)
    }

    /// Waits until all have finished or failed, and says whether they did before their peers stalled for `timeout`.
    pub fn wait(&mut self, runtime: &Runtime, timeout: Duration) -> Result<bool> {
        if self.0.is_empty() {
            return Ok(true);
        }
        let (started, mut seen, mut since_progress) = (Instant::now(), None, Stopwatch::new(timeout));
        loop {
            let progress = Some(self.poll()?);
            if std::mem::replace(&mut seen, progress) != progress {
                since_progress = Stopwatch::new(timeout);
            }
            let stalled = since_progress.elapsed();
            let is_aborted = runtime.aborted.load(Ordering::Relaxed) && stalled >= WHILE_ABORTED;
            if self.0.is_empty() || stalled >= timeout || is_aborted {
                return Ok(self.0.is_empty());
            }
            runtime.proxy.idle(nanoseconds(started.elapsed()));
        }
    }

    /// Has the work queue try `finish` once all have finished or failed, and again until that says it is done.
    /// Between tries it goes to the back of that queue, which revocations and lost peers also need.
    pub fn then(
        mut self,
        runtime: &Arc<Runtime>,
        mut finish: impl FnMut(&Arc<Runtime>) -> Result<bool> + Send + 'static,
    ) {
        let owner = runtime.clone();
        runtime.work_queue.run(move || {
            self.poll()?;
            if !(self.0.is_empty() && finish(&owner)?) {
                std::thread::sleep(TURN);
                self.then(&owner, finish);
            }
            Ok(())
        });
    }
}
