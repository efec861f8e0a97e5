//! The owner's side of [revocation](crate::proto::revocation), between threads: the control thread delivers the peers'
//! messages, and the application's thread waits for them. It does no I/O, so loom checks it.

use std::time::Instant;

use crate::Result;
use crate::proto::revocation::{Awaited, OwnerState};
use crate::sys::sync::{Condvar, Mutex, MutexGuard};

/// The holds on all of a context's regions.
pub struct Holds {
    state: Mutex<HoldsState>,
    changed: Condvar,
}

#[derive(Default)]
struct HoldsState {
    owner: OwnerState,
    /// How many threads wait for a change. Notifying takes a system call even if there are none.
    waiters: usize,
}

impl Default for Holds {
    fn default() -> Self {
        Self { state: Mutex::new(HoldsState::default()), changed: Condvar::new() }
    }
}

impl Holds {
    /// Changes the state, and wakes the threads that wait for peers.
    pub fn update<T>(&self, change: impl FnOnce(&mut OwnerState) -> T) -> T {
        let mut state = self.state.lock();
        if state.waiters != 0 {
            self.changed.notify_all();
        }
        change(&mut state.owner)
    }

    fn wait(&self, region: u32, awaited: Awaited) -> MutexGuard<'_, HoldsState> {
        let (started, mut state) = (Instant::now(), self.state.lock());
        while let Some(left) = state.owner.poll_timeout(region, awaited, started.elapsed()) {
            state.waiters += 1;
            state = self.changed.wait_timeout(state, left);
            state.waiters -= 1;
        }
        state
    }

    /// Revokes a region's key, has `send` tell each session that needs it, and waits for their answers. It fails with
    /// `Busy` unless every importer has let go.
    pub fn revoke(&self, region: u32, send: impl Fn(u32)) -> Result<()> {
        let sessions = self.state.lock().owner.revoke(region);
        sessions.into_iter().for_each(send);
        self.wait(region, Awaited::Answers).owner.check_released(region)
    }

    /// Fails with `Busy` if a peer may have a revoked region mapped, after a wait for its release if `waits`.
    pub fn check_unmapped(&self, region: u32, waits: bool) -> Result<()> {
        if waits { self.wait(region, Awaited::Releases) } else { self.state.lock() }.owner.check_unmapped(region)
    }
}
