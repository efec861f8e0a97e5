//! Peer slots: adding more, and when a used one is safe to give to another peer.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

use super::local_peer::LocalPeer;
use crate::proto::config::PEERS_PER_BLOCK;
use crate::proto::layout::Id;
use crate::proxy::ClosedTask;
use crate::queues::Ids;
use crate::sys::cuda::Gpu;
use crate::sys::sync::Mutex;
use crate::transport::SendQueues;
use crate::{Config, Error, Result, Status};

/// How long a connect waits for running kernels so as to reuse a slot, when it could add a block of slots instead.
const BEFORE_GROWING: Duration = Duration::from_millis(20);

/// A slot whose peer is gone. A kernel that passed its handle checks just before may still write the slot's send
/// queues.
pub(crate) struct Retired {
    pub id: Id,
    pub closed: Option<ClosedTask>,
    /// Such a kernel may also still read this peer's inbox.
    pub local_peer: Option<LocalPeer>,
}

pub(crate) struct Slots {
    limit: u32,
    connect_timeout: Duration,
    gpu: Option<Arc<Gpu>>,
    queues: SendQueues,
    free: Mutex<Ids>,
    retired: Mutex<Vec<Retired>>,
    /// Held while retired slots move to `free`, so that no other connect finds both lists empty.
    recycling: Mutex<Option<PendingSync>>,
}

/// A wait for the kernels that were running when it began. If it times out, the next connect resumes it.
struct PendingSync {
    /// How many slots had been retired by then.
    count: usize,
    ended: Receiver<Result<()>>,
}

impl Slots {
    pub fn new(config: &Config, gpu: Option<Arc<Gpu>>, queues: SendQueues) -> Result<Self> {
        let (limit, connect_timeout) = (config.peers, config.connect_timeout);
        let free = Mutex::new(Ids::new(limit.min(PEERS_PER_BLOCK), "PEAL_PEERS")?);
        Ok(Self { limit, connect_timeout, gpu, queues, free, retired: Mutex::default(), recycling: Mutex::default() })
    }

    /// Frees a slot for which no handle was ever given out.
    pub fn give_back(&self, id: Id) {
        self.free.lock().give_back(id);
    }

    pub fn retire(&self, retired: Retired) {
        self.retired.lock().push(retired);
    }

    /// A slot that no thread can post to. If none is free, used ones are taken once every kernel that ran when they
    /// were retired has ended. Failing that a block is added, so memory follows the peers that are connected at once.
    pub fn take(&self) -> Result<Id> {
        let mut recycling = self.recycling.lock();
        if let Ok(id) = self.free.lock().take() {
            return Ok(id);
        }
        let (capacity, limit) = (self.free.lock().capacity(), self.limit);
        let timeout = if capacity < limit { BEFORE_GROWING } else { self.connect_timeout };
        if !self.recycle(&mut recycling, timeout)? {
            if capacity < limit {
                self.queues.sides.try_each(|side| side.make_room_for(capacity))?;
                self.free.lock().grow_to(limit.min(capacity + PEERS_PER_BLOCK))?;
            } else if recycling.is_some() {
                let why = "the only free queues are a former peer's, and a kernel that may still write them is \
                           running; let it end, or raise PEAL_PEERS";
                return Err(Error::new(Status::Busy, why));
            }
        }
        self.free.lock().take().map_err(|error| error.during("the context's peers"))
    }

    /// Frees the retired slots if their kernels end within `timeout`, and says whether it freed any.
    fn recycle(&self, recycling: &mut Option<PendingSync>, timeout: Duration) -> Result<bool> {
        let count @ 1.. = self.retired.lock().len() else { return Ok(false) };
        let PendingSync { count, ended } =
            recycling.take().map_or_else(|| spawn_device_sync(self.gpu.clone(), count), Ok)?;
        match ended.recv_timeout(timeout) {
            Ok(outcome) => outcome?,
            Err(RecvTimeoutError::Disconnected) => return Err(Status::Internal.into()),
            Err(RecvTimeoutError::Timeout) => {
                *recycling = Some(PendingSync { count, ended });
                return Ok(false);
            }
        }
        let retired: Vec<_> = self.retired.lock().drain(..count).collect();
        for Retired { id, closed, local_peer, .. } in retired {
            if let Some(closed) = closed {
                // SAFETY: the kernels have ended, and host threads post only through a live peer.
                unsafe { closed.sweep() };
            }
            drop(local_peer);
            self.free.lock().give_back(id);
        }
        Ok(true)
    }
}

/// The driver's wait has no timeout, so it runs on a thread of its own.
fn spawn_device_sync(gpu: Option<Arc<Gpu>>, count: usize) -> Result<PendingSync> {
    let (sender, ended) = mpsc::channel();
    match gpu {
        Some(gpu) => _ = crate::sys::thread::spawn("peal-sync", move || sender.send(gpu.synchronize()))?,
        None => _ = sender.send(Ok(())),
    }
    Ok(PendingSync { count, ended })
}
