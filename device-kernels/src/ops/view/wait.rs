//! Waits through views.

use super::{LocalView, holds_once};
use crate::{Compare, PathSet, Status, Team, sys};

/// How often a wait polls before it goes on as the handle's, which has a deadline and applies the inbox. A poll takes
/// up to 2^8 ns.
#[inline(always)]
fn eager_polls(paths: PathSet, timeout_ns: u64) -> u32 {
    let most = if paths == PathSet::All { 24 } else { 128 };
    if cfg!(loom) | (timeout_ns >> 8 < most) { 1 } else { most as u32 }
}

impl LocalView {
    /// Calls `is_met` a few times, and says whether it became true.
    #[inline(always)]
    pub(in crate::ops) fn poll_eagerly(paths: PathSet, timeout_ns: u64, mut is_met: impl FnMut() -> bool) -> bool {
        let mut left = eager_polls(paths, timeout_ns);
        while !is_met() {
            // Otherwise LLVM unrolls the loop.
            left = sys::not_before(left - 1);
            if left == 0 {
                return false;
            }
        }
        true
    }

    /// Polls a signal for a short time, and gives its value if it compared as asked.
    ///
    /// # Safety
    /// See [the crate's contract](crate#safety).
    #[inline(always)]
    pub(crate) unsafe fn try_wait_signal<T: Team>(
        self,
        team: T,
        offset: u64,
        compare: Compare,
        value: u64,
        timeout_ns: u64,
    ) -> Option<u64> {
        let poll = |offset: u64| {
            let address = self.pointer.wrapping_add(offset);
            let (is_valid, mut seen) = (holds_once(self.limit, offset, 8) & address.is_multiple_of(8), 0);
            let mut left = eager_polls(team.paths(), timeout_ns);
            // The loop has one exit, since each taken branch after the last poll delays the caller's answer.
            let (mut goes_on, mut is_met) = (is_valid, false);
            while goes_on {
                // SAFETY: the word is checked.
                seen = unsafe { sys::poll(address) };
                // Otherwise LLVM unrolls the loop.
                left = sys::not_before(left - 1);
                is_met = compare.holds(seen, value);
                goes_on = !is_met & (left != 0);
            }
            // Pairs with the fence before each signal's update.
            sys::acquire_polled();
            (is_met, seen)
        };
        team.enter();
        // A team's other threads would all run the checks, in the leader's way.
        let (is_met, seen) = match (T::ALONE, team.leads()) {
            (true, _) => poll(offset),
            (false, true) => poll(sys::not_before_wide(offset)),
            (false, false) => (false, 0),
        };
        // Passes the leader's acquire on to the team.
        team.sync_and_share(if T::ALONE { is_met } else { sys::not_before(is_met.into()) != 0 }, seen)
    }

    /// [`wait_signal`](crate::wait_signal), through a view.
    ///
    /// # Safety
    /// See [the crate's contract](crate#safety).
    #[inline(always)]
    pub unsafe fn wait_signal(
        self,
        team: impl Team,
        offset: u64,
        compare: Compare,
        value: u64,
        timeout_ns: u64,
    ) -> Result<u64, Status> {
        // SAFETY: the caller upholds this function's contract.
        unsafe {
            match self.try_wait_signal(team, offset, compare, value, timeout_ns) {
                Some(seen) => Ok(seen),
                None => crate::wait_signal(team, self.handle, offset, compare, value, timeout_ns),
            }
        }
    }
}
