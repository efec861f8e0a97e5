//! Telling a proxy which sessions need it, putting it to sleep when none does, and waking it.

use std::os::fd::{BorrowedFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering, fence};
use std::time::Duration;

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

use crate::Result;

/// Names a session by its direction and slot. It is also its socket's token.
#[derive(Clone, Copy)]
pub(crate) struct SessionToken(pub usize);

impl SessionToken {
    /// Which of the 64 tokens in a row are of each direction.
    pub const OUTBOUND: u64 = 0x5555_5555_5555_5555;
    pub const INBOUND: u64 = !Self::OUTBOUND;

    pub fn outbound(slot: u32) -> Self {
        Self((slot as usize) << 1)
    }

    pub fn inbound(slot: u32) -> Self {
        Self((slot as usize) << 1 | 1)
    }

    pub fn slot(self) -> u32 {
        (self.0 >> 1) as u32
    }

    pub fn is_inbound(self) -> bool {
        self.0 & 1 != 0
    }
}

/// Activates one task, and wakes its shard.
#[derive(Clone)]
pub(crate) struct SessionWaker(pub(super) Arc<Wakeup>, pub(super) SessionToken);

impl SessionWaker {
    /// The caller needs a `SeqCst` fence after it publishes its data, which pairs with the one in
    /// [`Wakeup::deactivate`].
    pub fn wake(&self) {
        self.0.activate(self.1);
        self.0.wake_if_sleeping();
    }
}

/// What ended a sleep, besides its time.
pub(crate) struct WakeCause {
    pub was_woken: bool,
    pub has_events: bool,
}

/// Wakes a sleeping shard early. A kernel cannot do that, and a host thread's wake-up can be missed, so a sleep is
/// short unless [`Wakeup::try_long_sleep`] allows more.
pub(crate) struct Wakeup {
    /// Set before a sleep, and cleared only by a wake-up or an event.
    asleep: AtomicBool,
    /// Set under the shard's lock, so the lock's next holder sees it.
    in_long_sleep: AtomicBool,
    /// Whether a handle has been given out. Posts through a handle do not wake the proxy.
    has_device_posters: AtomicBool,
    /// An eventfd. It is not in the poller, where a host thread's pass would take a wake-up meant for the proxy thread.
    waker: OwnedFd,
    /// A bit for each task that passes visit.
    active: Box<[AtomicU64]>,
    /// The rows up to the last that has ever had a task. Passes read no others.
    rows: AtomicUsize,
}

impl Wakeup {
    pub(crate) fn new(peers: u32, has_device_posters: bool) -> Result<Self> {
        Ok(Self {
            asleep: AtomicBool::new(false),
            in_long_sleep: AtomicBool::new(false),
            has_device_posters: AtomicBool::new(has_device_posters),
            waker: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).map_err(std::io::Error::from)?,
            active: (0..(2 * peers).div_ceil(64)).map(|_| AtomicU64::new(0)).collect(),
            rows: AtomicUsize::new(0),
        })
    }

    #[inline]
    fn bit(&self, token: SessionToken) -> (&AtomicU64, u64) {
        (&self.active[token.0 / 64], 1 << (token.0 % 64))
    }

    #[inline]
    pub(crate) fn is_active(&self, token: SessionToken) -> bool {
        let (word, bit) = self.bit(token);
        word.load(Ordering::Relaxed) & bit != 0
    }

    /// Has passes visit a task until it is deactivated.
    #[inline]
    pub(crate) fn activate(&self, token: SessionToken) {
        if !self.is_active(token) {
            let (word, bit) = self.bit(token);
            word.fetch_or(bit, Ordering::Release);
        }
    }

    /// Activates a new task. The caller holds the shard's lock, so every later pass sees the task's row.
    pub(super) fn add(&self, token: SessionToken) {
        self.rows.fetch_max(token.0 / 64 + 1, Ordering::Relaxed);
        self.activate(token);
    }

    /// Deactivates a task, if it is idle both before and after that. Returns whether it did.
    pub(crate) fn deactivate_if(&self, token: SessionToken, mut is_idle: impl FnMut() -> bool) -> bool {
        let is_inactive = is_idle() && {
            self.deactivate(token);
            is_idle()
        };
        if !is_inactive {
            self.activate(token);
        }
        is_inactive
    }

    pub(crate) fn deactivate(&self, token: SessionToken) {
        let (word, bit) = self.bit(token);
        // Pairs with the release in `activate`, in case this undoes one.
        word.fetch_and(!bit, Ordering::Acquire);
        // Pairs with the fence before `SessionWaker::wake`: either that sees the bit clear, or the last check sees its
        // data.
        fence(Ordering::SeqCst);
    }

    /// How many rows of 64 tokens are in use.
    #[inline]
    pub(crate) fn rows(&self) -> usize {
        self.rows.load(Ordering::Relaxed)
    }

    /// How many tasks a pass visits.
    #[cfg(test)]
    pub fn active_tasks(&self) -> usize {
        (0..self.rows()).map(|row| self.active_in(row, u64::MAX).count()).sum()
    }

    /// The active tasks of one row and direction.
    #[inline]
    pub(crate) fn active_in(&self, row: usize, direction: u64) -> impl Iterator<Item = SessionToken> + use<> {
        let mut bits = self.active[row].load(Ordering::Relaxed) & direction;
        std::iter::from_fn(move || {
            let token = SessionToken(row * 64 + bits.trailing_zeros() as usize);
            bits &= bits.checked_sub(1)?;
            Some(token)
        })
    }

    /// For a host thread that sends to the peer in `slot`. If this races with a deactivation, the scanner finds the
    /// WQE.
    #[inline]
    pub fn activate_outbound(&self, slot: u32) {
        self.activate(SessionToken::outbound(slot));
    }

    /// The same, and wakes the proxy.
    #[inline]
    pub fn wake_for(&self, slot: u32) {
        self.activate_outbound(slot);
        self.wake_if_sleeping();
    }

    /// Costs one load unless the proxy sleeps.
    #[inline]
    pub fn wake_if_sleeping(&self) {
        if self.asleep.load(Ordering::Relaxed) && self.asleep.swap(false, Ordering::Relaxed) {
            self.wake();
        }
    }

    /// Ends the proxy's sleep, or its next one.
    pub fn wake(&self) {
        if let Err(error) = rustix::io::write(&self.waker, &1_u64.to_ne_bytes()) {
            log::error!("waking the proxy: {error}");
        }
    }

    #[inline]
    pub(crate) fn has_device_posters(&self) -> bool {
        self.has_device_posters.load(Ordering::Relaxed)
    }

    /// Notes that a handle has been given out, so posts may now come without a wake-up.
    pub fn expect_device_posts(&self) {
        if !self.has_device_posters() && !self.has_device_posters.swap(true, Ordering::Relaxed) {
            self.wake();
        }
    }

    /// Whether the next sleep may be long. Call it after an idle pass, with the shard still locked. The sleep may be
    /// long if every post wakes the shard, and `asleep` has been set since before the last sleep.
    pub(crate) fn try_long_sleep(&self) -> bool {
        let is_still = self.asleep.load(Ordering::Relaxed)
            && !self.has_device_posters()
            && self.active[..self.rows()].iter().all(|row| row.load(Ordering::Relaxed) == 0);
        self.in_long_sleep.store(is_still, Ordering::Relaxed);
        is_still
    }

    /// Ends a long sleep. For whoever has locked the shard, and may leave the proxy something to do.
    #[inline]
    pub(crate) fn wake_from_long_sleep(&self) {
        if self.is_in_long_sleep() {
            self.in_long_sleep.store(false, Ordering::Relaxed);
            self.wake();
        }
    }

    #[inline]
    pub fn is_in_long_sleep(&self) -> bool {
        self.in_long_sleep.load(Ordering::Relaxed)
    }

    /// Sleeps until a wake-up, or until the poller has an event. The poller's own timeout counts only milliseconds.
    ///
    /// # Safety
    /// `poller` stays open during the call.
    pub(super) unsafe fn sleep(&self, poller: RawFd, longest: Duration) -> WakeCause {
        // SAFETY: `poller` stays open during the call, which the borrow does not outlive.
        let poller = unsafe { BorrowedFd::borrow_raw(poller) };
        let mut watched = [PollFd::new(&self.waker, PollFlags::IN), PollFd::new(&poller, PollFlags::IN)];
        self.asleep.store(true, Ordering::Relaxed);
        // An error only ends the sleep early.
        if poll(&mut watched, Timespec::try_from(longest).ok().as_ref()) != Ok(0) {
            self.asleep.store(false, Ordering::Relaxed);
        }
        self.in_long_sleep.store(false, Ordering::Relaxed);
        let [was_woken, has_events] = watched.map(|watched| !watched.revents().is_empty());
        if was_woken {
            _ = rustix::io::read(&self.waker, &mut [0; 8]);
        }
        WakeCause { was_woken, has_events }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pass_reads_only_the_rows_of_peers_that_have_come() {
        let wakeup = Wakeup::new(65536, false).unwrap();
        let rows_after = |slot| {
            wakeup.add(SessionToken::inbound(slot));
            wakeup.rows()
        };
        assert_eq!([0, 31, 32, 5, 65535].map(rows_after), [1, 1, 2, 2, 2048]);
    }
}
