//! Publishing: the thread that holds the doorbell lock rings for every ready WQE, on behalf of all posting threads.

use super::state::{DB_LOCKED, DB_PENDING, FAILED, ONE_BACKLOG, QueueState};
use super::{Queue, Ring};
use crate::sys::{self, Order};
use crate::{Status, wqe};

impl Queue {
    /// Ensures that the doorbell is rung for every slot reserved so far, once that slot is written.
    ///
    /// It waits for at most one other holder of the doorbell lock, and takes the lock at most once, however much other
    /// threads post.
    #[inline(always)]
    pub fn publish(&self) -> Result<(), Status> {
        let ring = self.ring;
        // Pairs with the acquire below: the next holder of the doorbell lock sees this thread's ready bits.
        let mut state = QueueState(self.state.fetch_or(DB_PENDING, Order::Release));
        if state.has(DB_PENDING) {
            return Ok(());
        }
        if state.has(DB_LOCKED) && !self.spin_until(|| !QueueState(self.state.load(Order::Relaxed)).has(DB_LOCKED)) {
            return Err(self.abandon(Status::TimedOut));
        }
        // No other thread can take the lock while `DB_PENDING` is set. Pairs with the releases above and in
        // `unlock_doorbell`.
        state = QueueState(self.state.fetch_xor(DB_PENDING | DB_LOCKED, Order::Acquire));
        let tail = state.db_index();
        let head = if state.has(FAILED) { tail } else { ring.ready_prefix(tail, state.reserved()) };
        if head != tail {
            // Pairs with each posting thread's fence in `commit`, and passes their WQEs on to the consumer.
            sys::fence(ring.is_in_host_memory());
            ring.ring_doorbell(head);
        }
        self.unlock_doorbell(head.wrapping_sub(tail));
        Ok(())
    }

    #[inline(always)]
    pub(super) fn unlock_doorbell(&self, slots_rung: u32) {
        let change = sys::unshared((u64::from(slots_rung) * ONE_BACKLOG + DB_LOCKED).wrapping_neg());
        // Pairs with the next holder's acquire. It orders this thread's doorbell record and doorbell before that
        // holder's, so that neither goes backwards.
        self.state.fetch_add(change, Order::Release);
    }

    /// Whether any reserved slot has yet to be rung.
    #[inline(always)]
    pub fn has_backlog(&self) -> bool {
        self.backlog() != 0
    }

    /// How many reserved slots have yet to be rung.
    #[inline(always)]
    pub fn backlog(&self) -> u32 {
        QueueState(self.state.load(Order::Relaxed)).backlog()
    }
}

impl Ring {
    /// Writes the doorbell record, and then the doorbell register if there is one. The caller holds the doorbell lock,
    /// and has fenced since it wrote the WQEs below `head` or read their ready bits.
    #[inline(always)]
    pub(super) fn ring_doorbell(&self, head: u32) {
        // SAFETY: both are valid by the contract of `Queue::new`.
        let (record, doorbell) = unsafe { (&*self.record, self.doorbell.as_ref()) };
        record.store(wqe::record(head), Order::SysRelaxed);
        if let Some(doorbell) = doorbell {
            // Pairs with the consumer's read of the doorbell record, which it makes on seeing the doorbell.
            sys::fence(self.is_in_host_memory());
            doorbell.store_mmio(wqe::doorbell(head, self.qp_number));
        }
    }
}
