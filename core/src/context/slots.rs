//! Peer slots, and when a used one is safe to give to another peer.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError};

use super::meeting::Neighbour;
use super::shared::Shared;
use crate::plane::{Id, Ids};
use crate::proxy::Remains;
use crate::sync::Mutex;
use crate::{Error, Result, Status};

/// A slot whose peer is gone. A kernel that passed its checks just before may still write its rings.
pub(super) struct Retired {
    pub id: Id,
    /// If not, no handle of it was ever given out.
    pub was_open: bool,
    pub remains: Option<Remains>,
    /// Such a kernel may also still look at this one's inbox.
    pub neighbour: Option<Neighbour>,
}

pub(super) struct Slots {
    free: Mutex<Ids>,
    retired: Mutex<Vec<Retired>>,
    /// Held while retired slots are on their way to being free, so that nobody finds both lists empty.
    recycling: Mutex<Option<Outlasting>>,
}

/// A wait for the kernels that ran when it began. One that is overdue is taken up again by the next connect.
struct Outlasting {
    /// How many slots had been retired by then.
    count: usize,
    ended: Receiver<Result<()>>,
}

impl Slots {
    pub fn new(capacity: u32) -> Self {
        let free = Mutex::new(Ids::new(capacity, "PEAL_PEERS"));
        Self { free, retired: Mutex::new(Vec::new()), recycling: Mutex::new(None) }
    }

    pub fn retire(&self, retired: Retired) {
        if retired.was_open { self.retired.lock().push(retired) } else { self.free.lock().give_back(retired.id) }
    }

    /// A slot that no poster can write. Used ones are taken only when there is no other, and only once every kernel
    /// that ran when they were retired has ended.
    pub fn take(&self, shared: &Shared) -> Result<Id> {
        let mut recycling = self.recycling.lock();
        let taken = self.free.lock().take();
        let count = self.retired.lock().len();
        if taken.is_ok() || count == 0 {
            return taken.map_err(|error| error.during("the context's peers"));
        }
        let Outlasting { count, ended } = recycling.take().map_or_else(|| outlast_kernels(shared, count), Ok)?;
        match ended.recv_timeout(shared.config.connect_timeout) {
            Ok(outcome) => outcome?,
            Err(RecvTimeoutError::Disconnected) => return Err(Status::Internal.into()),
            Err(RecvTimeoutError::Timeout) => {
                *recycling = Some(Outlasting { count, ended });
                let why = "the only free queues are a former peer's, and a kernel that may still write them is \
                           running; let it end, or raise PEAL_PEERS";
                return Err(Error::new(Status::Busy, why));
            }
        }
        let retired: Vec<_> = self.retired.lock().drain(..count).collect();
        for Retired { id, remains, neighbour, .. } in retired {
            // SAFETY: the kernels have ended, and host threads post only through a live peer.
            remains.into_iter().for_each(|remains| unsafe { shared.proxy.engine().sweep(remains) });
            drop(neighbour);
            self.free.lock().give_back(id);
        }
        self.free.lock().take()
    }
}

/// The driver's wait has no deadline, so a thread of its own makes it.
fn outlast_kernels(shared: &Shared, count: usize) -> Result<Outlasting> {
    let (sender, ended) = mpsc::channel();
    match shared.gpu.clone() {
        Some(gpu) => _ = crate::threads::spawn("peal-sync", move || sender.send(gpu.synchronize()))?,
        None => _ = sender.send(Ok(())),
    }
    Ok(Outlasting { count, ended })
}
