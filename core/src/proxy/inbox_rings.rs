//! The entry rings of a GPU's inbox, which all shards fill, and noticing when no waiter will apply them.

use std::sync::Arc;

use peal_device::internals::inbox::Writer;
use peal_device::internals::sys::{Order, now_ns};

use super::delivery::DeliveryLauncher;
use super::inbox_memory::{ENTRIES, InboxMemory};
use crate::sys::sync::Mutex;

/// How long arrivals lie unserved before a delivery kernel is launched. This is above a wait's `INBOX_DELAY_NS` (3 µs)
/// and below its `SPIN_NS` (30 µs), so after idle time a delivery kernel may launch although a waiter is spinning.
const UNSERVED_NS: u64 = 10_000;

pub(super) struct InboxRings {
    /// It keeps the memory, and waits for the last delivery when it is dropped.
    launcher: DeliveryLauncher,
    pub writer: Writer,
    /// The lock's sequence number when arrivals were first seen unserved, and the time.
    unserved_since: Option<(u32, u64)>,
}

impl InboxRings {
    /// # Safety
    /// Nothing else fills this inbox, which is the launcher's.
    pub unsafe fn new(memory: &InboxMemory, launcher: DeliveryLauncher) -> Self {
        // SAFETY: this is the inbox's only writer, and the launcher keeps the memory.
        let writer = unsafe { Writer::new(memory.control as _, memory.entries as _, ENTRIES) };
        Self { launcher, writer, unserved_since: None }
    }

    /// For a shard whose entries have not been applied. It launches the delivery kernel, but only when no waiter is
    /// present: a queued kernel that finds no free SM would hold back the application's later kernels.
    pub fn maybe_launch_delivery(&mut self) {
        let seq = self.writer.control().lock_mirror.load(Order::SysRelaxed);
        match self.unserved_since {
            _ if !seq.is_multiple_of(2) || !self.launcher.is_free() => self.unserved_since = None,
            Some((earlier, since)) if seq == earlier => {
                if now_ns() - since > UNSERVED_NS {
                    self.launcher.send();
                    self.unserved_since = None;
                }
            }
            _ => self.unserved_since = Some((seq, now_ns())),
        }
    }

    /// Gives each of so many shards its way to the rings.
    pub fn share_among(self, shards: u32) -> Vec<RingAccess> {
        if shards == 1 {
            return vec![RingAccess::Exclusive(self)];
        }
        let shared = Arc::new(Mutex::new(self));
        (0..shards).map(|_| RingAccess::Shared(shared.clone())).collect()
    }
}

/// A single shard takes no lock, which would drain its store buffer for each run of values.
pub(super) enum RingAccess {
    Exclusive(InboxRings),
    Shared(Arc<Mutex<InboxRings>>),
}

impl RingAccess {
    #[inline]
    pub fn with<T>(&mut self, work: impl FnOnce(&mut InboxRings) -> T) -> T {
        match self {
            Self::Exclusive(rings) => work(rings),
            Self::Shared(rings) => work(&mut rings.lock()),
        }
    }

    /// For polling, which the next pass repeats: it does nothing if another shard has the rings.
    #[inline]
    pub fn try_with<T>(&mut self, work: impl FnOnce(&mut InboxRings) -> T) -> Option<T> {
        match self {
            Self::Exclusive(rings) => Some(work(rings)),
            Self::Shared(rings) => rings.try_lock().map(|mut rings| work(&mut rings)),
        }
    }
}
