//! The initiator's end of a session. No proxy watches its send queues, so a keepalive notices a lost peer.

use std::sync::Arc;

use peal_device::internals::sys::Order;

use super::keepalive::Keepalive;
use super::peer_qps::PeerQps;
use super::target_memory::TargetMemory;
use crate::proto::error::Attempt;
use crate::proxy::{AsyncError, ClosedTask, ErrorSink};
use crate::queues::{PerSide, QueueSet};
use crate::sys::sync::Mutex;
use crate::transport::ib::RailMap;
use crate::transport::interface::{Connecting, Endpoint, Opening, RemoteAccess, RemoteRegion};
use crate::{Error, Result, Status};

impl Connecting for PeerQps {
    fn probe(&mut self, welcome: &[u8]) -> Result<()> {
        self.connect(welcome)
    }

    fn finish(mut self: Box<Self>, opening: Opening) -> Attempt<Box<dyn Endpoint>> {
        let (Opening { slot, queues, errors, .. }, welcomed) = (opening, self.welcomed.take().ok_or(Status::Internal)?);
        let (keepalives, map) = (self.await_probes(&welcomed)?, welcomed.map);
        let start = self.first_index(queues.first_index);
        // SAFETY: `PeerQps::new` was given an unused slot, which keeps its rings as long as the context lasts.
        queues.sides.try_each(|side| unsafe {
            side.open_for_nic(slot, start, self.queues(side.is_on_gpu()), map.other_rails())
        })?;
        let qps = Arc::<PeerQps>::from(self);
        Ok(Box::new(Mlx5Endpoint {
            monitor: Mutex::new(Some(Monitor { qps: qps.clone(), keepalives, errors })),
            qps: Mutex::new(Some(qps)),
            target_memory: Mutex::new(TargetMemory::of(&welcomed.rails)),
            sides: queues.sides.clone(),
            map,
            slot,
            start,
        }))
    }
}

/// What the control thread needs to notice a lost peer, and to tell the posting threads.
struct Monitor {
    qps: Arc<PeerQps>,
    /// By rail.
    keepalives: Vec<Keepalive>,
    errors: ErrorSink,
}

impl Monitor {
    fn announce_loss(&self) {
        // Pairs with the acquire of a posting thread that has seen an error CQE, or is in a barrier.
        self.qps.loss_word().store(1, Order::SysRelease);
        self.qps.fail_all();
    }
}

pub(crate) struct Mlx5Endpoint {
    /// `None` once the peer is lost or disconnected. This lock is never held across a call of the CUDA driver.
    monitor: Mutex<Option<Monitor>>,
    /// `None` once the peer is disconnected.
    qps: Mutex<Option<Arc<PeerQps>>>,
    target_memory: Mutex<TargetMemory>,
    sides: PerSide<Arc<QueueSet>>,
    map: RailMap,
    slot: u32,
    start: u32,
}

#[cfg(test)]
impl Mlx5Endpoint {
    /// Waits until all that was rung has finished or failed, and says whether it did.
    pub fn wait_until_idle(&self, timeout: std::time::Duration) -> Result<bool> {
        self.qps.lock().as_ref().map_or(Ok(true), |qps| qps.wait_until_idle(std::time::Instant::now() + timeout))
    }
}

impl Endpoint for Mlx5Endpoint {
    fn first_index(&self) -> Option<u32> {
        Some(self.start)
    }

    fn import(&self, region: &RemoteRegion) -> Result<RemoteAccess> {
        let access = self.map.access(region.address, region.rkeys)?;
        if region.holds_data {
            let tell = |flush| self.sides.try_each(|side| side.set_signal_flush(self.slot, flush));
            self.target_memory.lock().note_import(region.is_in_gpu, tell)?;
        }
        Ok(access)
    }

    fn fail(&self) {
        let mut monitor = self.monitor.lock();
        if let Some(monitor) = monitor.take() {
            monitor.announce_loss();
        }
    }

    /// A loss that this finds leaves the control connection open, so the holds on memory that is mapped here remain.
    fn keepalive(&self) {
        let mut monitor = self.monitor.lock();
        let Some(Monitor { qps, keepalives, errors }) = &mut *monitor else { return };
        // SAFETY: the QPs are connected, no posting thread has them, and the lock keeps other ticks out.
        let mut ticks =
            keepalives.iter_mut().zip(qps.keepalive_qps()).map(|(keepalive, qp)| unsafe { keepalive.tick(qp) });
        match ticks.try_fold(true, |all, is_answered| is_answered.map(|is_answered| all & is_answered)) {
            Ok(true) => {}
            // The link may return, so posts that wait must not time out yet.
            Ok(false) => {
                self.sides.iter().for_each(|side| _ = side.peer(self.slot).activity().fetch_add(1, Order::SysRelaxed))
            }
            Err(error) => {
                errors(AsyncError::Link(error));
                drop(monitor);
                self.fail();
            }
        }
    }

    fn poll_errors(&self) -> Result<Vec<(bool, u32, Error)>> {
        self.qps.lock().as_ref().map_or(Ok(Vec::new()), |qps| qps.failed_channels())
    }

    /// Resets the QPs, and returns them to their slot.
    fn disconnect(&self) {
        *self.monitor.lock() = None;
        *self.qps.lock() = None;
    }

    fn close(&self) -> Option<ClosedTask> {
        self.disconnect();
        None
    }
}
