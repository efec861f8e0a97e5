//! The word in which posting threads reserve slots, and which holds the doorbell lock.

use super::ready_bits::SLOTS_PER_WORD;

/// `[reserved:32][backlog:29][FAILED][DB_PENDING][DB_LOCKED]`, where the backlog counts slots that are reserved but not
/// rung.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct QueueState(pub u64);

/// The doorbell lock. Only its holder writes the doorbell record and the doorbell register.
pub const DB_LOCKED: u64 = 1;
/// A thread will take the doorbell lock next, and has not yet scanned the ready bitmap.
pub const DB_PENDING: u64 = 2;
/// A reservation was abandoned. From then on the counts mean nothing.
pub const FAILED: u64 = 4;
/// One slot of backlog.
pub const ONE_BACKLOG: u64 = 8;
/// What reserving one slot adds.
pub const ONE_SLOT: u64 = (1 << 32) + ONE_BACKLOG;

impl QueueState {
    #[inline(always)]
    pub const fn empty(start: u32) -> Self {
        Self((start as u64) << 32)
    }

    #[inline(always)]
    pub const fn has(self, bit: u64) -> bool {
        self.0 & bit != 0
    }

    /// Whether no slot is waiting for a doorbell, and no thread holds or waits for the doorbell lock.
    #[inline(always)]
    pub const fn is_quiet(self) -> bool {
        self.0 as u32 == 0
    }

    #[inline(always)]
    pub const fn reserved(self) -> u32 {
        (self.0 >> 32) as u32
    }

    #[inline(always)]
    pub const fn backlog(self) -> u32 {
        self.0 as u32 / ONE_BACKLOG as u32
    }

    #[inline(always)]
    pub const fn db_index(self) -> u32 {
        self.reserved().wrapping_sub(self.backlog())
    }

    /// An index below which every WQE will be covered by a CQE, with no further doorbell.
    ///
    /// A post that spans two words of the ready bitmap is marked in two steps, so the doorbell may cover only its first
    /// half. Only its last WQE is signalled.
    #[inline(always)]
    pub const fn signalled_db_index(self) -> u32 {
        let may_be_cut = self.backlog() != 0 && self.db_index().is_multiple_of(SLOTS_PER_WORD);
        self.db_index().wrapping_sub(if may_be_cut { SLOTS_PER_WORD - 1 } else { 0 })
    }

    #[inline(always)]
    pub const fn after_reserving(self, slots: u32) -> Self {
        Self(self.0.wrapping_add(slots as u64 * ONE_SLOT))
    }
}
