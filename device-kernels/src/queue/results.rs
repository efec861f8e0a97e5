//! The cells that take the old values of atomics.
//!
//! A cell is claimed apart from the slot, which a later lap may reuse before a slow posting thread has read its result.

use super::Queue;
use crate::sys::{Order, Word64};
use crate::{PathSet, Status, Team, Thread};

/// How many fetching atomics one queue can have in flight.
pub const RESULT_CELLS: u32 = 32;

impl Queue {
    /// Returns cell `index` and its lkey. Index [`RESULT_CELLS`] is the cell for results that nobody reads.
    #[inline(always)]
    pub(crate) fn result_cell(&self, index: u32) -> (&Word64, u32) {
        // SAFETY: `results` has one word more than `RESULT_CELLS`, and no caller passes more.
        (unsafe { &*self.links.results.add(index as usize) }, self.links.results_key)
    }

    #[inline(always)]
    fn try_claim_cell(&self) -> Option<u32> {
        let mut in_use = self.claims.result_cells.load(Order::Relaxed);
        while in_use != u32::MAX {
            let cell = in_use.trailing_ones();
            // Pairs with `release_cell`: the last owner has read its result.
            in_use = self.claims.result_cells.fetch_or(1 << cell, Order::Acquire);
            if in_use & 1 << cell == 0 {
                return Some(cell);
            }
        }
        None
    }

    /// Waits for a free cell. Like any post, it fails the channel if it times out.
    #[inline(always)]
    pub fn claim_cell(&self, paths: PathSet) -> Result<u32, Status> {
        let mut cell = 0;
        let status = self.wait_in_post(
            Thread.with_paths(paths),
            #[inline(always)]
            || {
                self.check().err().or_else(|| {
                    cell = self.try_claim_cell()?;
                    Some(Status::Ok)
                })
            },
        );
        if status == Status::Ok { Ok(cell) } else { Err(self.fail_post(status)) }
    }

    /// Reads the result of a finished atomic, and frees its cell.
    #[inline(always)]
    pub fn release_cell(&self, cell: u32) -> u64 {
        let result = self.result_cell(cell).0.load(Order::SysRelaxed);
        self.claims.result_cells.fetch_and(!(1 << cell), Order::Release);
        result
    }
}
