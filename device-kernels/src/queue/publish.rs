//! The publisher's role: ringing for whatever is ready, on behalf of every poster.

use super::state::{DB_LOCKED, DB_PENDING, FAILED, ONE_BACKLOG, QueueState};
use super::{Queue, Ring};
use crate::sys::{self, Order};
use crate::{Status, wqe};

impl Queue {
    /// Sees to it that every slot reserved so far goes out once it is written.
    ///
    /// Waits for one other publisher's round at most, and does one round at most, however much others post.
    #[inline(always)]
    pub fn publish(&self) -> Result<(), Status> {
        let ring = self.ring;
        // Pairs with the acquire below: it hands our marks to the heir, whoever that is.
        let mut state = QueueState(self.state.fetch_or(DB_PENDING, Order::Release));
        if state.has(DB_PENDING) {
            return Ok(());
        }
        if state.has(DB_LOCKED) && !self.await_poster(|| !QueueState(self.state.load(Order::Relaxed)).has(DB_LOCKED)) {
            return Err(self.abandon(Status::TimedOut));
        }
        // Nobody else can take the role while HEIR is set. Pairs with the releases above and in `unlock_doorbell`.
        state = QueueState(self.state.fetch_xor(DB_PENDING | DB_LOCKED, Order::Acquire));
        let tail = state.db_index();
        let head = if state.has(FAILED) { tail } else { ring.ready_prefix(tail, state.reserved()) };
        if head != tail {
            // Pairs with each poster's fence in `commit`, and passes their requests on to the consumer.
            sys::fence(ring.is_in_host_memory());
            ring.ring(head);
        }
        self.unlock_doorbell(head.wrapping_sub(tail));
        Ok(())
    }

    #[inline(always)]
    pub(super) fn unlock_doorbell(&self, slots_rung: u32) {
        let change = sys::unshared((u64::from(slots_rung) * ONE_BACKLOG + DB_LOCKED).wrapping_neg());
        // Orders our record and doorbell before the next publisher's, so that neither goes backwards.
        self.state.fetch_add(change, Order::Release);
    }

    /// Whether any reserved slot has yet to be rung.
    #[inline(always)]
    pub fn has_backlog(&self) -> bool {
        QueueState(self.state.load(Order::Relaxed)).backlog() != 0
    }
}

impl Ring {
    /// Needs the role, and a fence since the requests below `head` were written or their marks read.
    #[inline(always)]
    pub(super) fn ring(&self, head: u32) {
        // SAFETY: both are valid by the contract of `Queue::new`.
        let (record, doorbell) = unsafe { (&*self.record, self.doorbell.as_ref()) };
        record.store(wqe::record(head), Order::SysRelaxed);
        if let Some(doorbell) = doorbell {
            // Pairs with the consumer's read of the record, which it makes on seeing the doorbell.
            sys::fence(self.is_in_host_memory());
            doorbell.store_mmio(wqe::doorbell(head, self.qp_number));
        }
    }
}
