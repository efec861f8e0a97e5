//! Telling a proxy which sessions need it, putting it to sleep when none does, and waking it.

use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering, fence};
use std::time::Duration;

use rustix::event::{EventfdFlags, eventfd};

use crate::Result;

/// Names a session by its direction and slot. It is also its socket's token.
#[derive(Clone, Copy)]
pub(crate) struct SessionToken(pub usize);

impl SessionToken {
    /// Which of 64 seats in a row are of each direction.
    pub const OUTBOUND: u64 = 0x5555_5555_5555_5555;
    pub const INBOUND: u64 = !Self::OUTBOUND;

    pub fn outbound(slot: u32) -> Self {
        Self((slot as usize) << 1)
    }

    pub fn inbound(slot: u32) -> Self {
        Self((slot as usize) << 1 | 1)
    }

    pub fn slot(self) -> usize {
        self.0 >> 1
    }

    pub fn is_inbound(self) -> bool {
        self.0 & 1 != 0
    }
}

/// Calls a proxy to one session.
pub(crate) struct SessionWaker(pub Arc<Wakeup>, pub SessionToken);

impl SessionWaker {
    /// The caller needs a `SeqCst` fence after its news, which pairs with the one in [`Wakeup::deactivate`].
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

/// Wakes a sleeping proxy early. A kernel cannot ring it, and a ring may just miss, so a sleep is short unless the
/// proxy [may doze](Alarm::try_doze).
pub(crate) struct Wakeup {
    /// Set before a sleep, and cleared only by a ring or an event.
    asleep: AtomicBool,
    /// Set under the engine's lock, so whoever takes that next sees it.
    in_long_sleep: AtomicBool,
    /// Whether a handle has been given out, whose posts ring nothing.
    has_device_posters: AtomicBool,
    /// Not in the poller, where an assistant's pass would take a ring that is meant for the proxy.
    waker: OwnedFd,
    /// A bit for each seat that passes visit.
    active: Box<[AtomicU64]>,
    /// The rows up to the last that has ever had a seat called. Passes read no others.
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

    /// Has passes visit a session until it is dismissed.
    #[inline]
    pub(crate) fn activate(&self, token: SessionToken) {
        if !self.is_active(token) {
            let (word, bit) = self.bit(token);
            word.fetch_or(bit, Ordering::Release);
            // A session's first call is made under the engine's lock, so every later pass sees its row.
            if token.0 / 64 >= self.rows() {
                self.rows.fetch_max(token.0 / 64 + 1, Ordering::Relaxed);
            }
        }
    }

    /// Ends the visits, if the session is quiet both before and after that. Returns whether it did.
    pub(crate) fn deactivate_if(&self, token: SessionToken, mut is_quiet: impl FnMut() -> bool) -> bool {
        let is_inactive = is_quiet() && {
            self.deactivate(token);
            is_quiet()
        };
        if !is_inactive {
            self.activate(token);
        }
        is_inactive
    }

    pub(crate) fn deactivate(&self, token: SessionToken) {
        let (word, bit) = self.bit(token);
        // Acquires the news of a call that this undoes.
        word.fetch_and(!bit, Ordering::Acquire);
        // Pairs with the fence before a bell's ring: either that sees the bit clear, or the last look sees its news.
        fence(Ordering::SeqCst);
    }

    /// How many rows of 64 seats are in use.
    #[inline]
    pub(crate) fn rows(&self) -> usize {
        self.rows.load(Ordering::Relaxed)
    }

    /// The called seats of one row and direction.
    #[inline]
    pub(crate) fn active_in(&self, row: usize, direction: u64) -> impl Iterator<Item = SessionToken> + use<> {
        let mut bits = self.active[row].load(Ordering::Relaxed) & direction;
        std::iter::from_fn(move || {
            let token = SessionToken(row * 64 + bits.trailing_zeros() as usize);
            bits &= bits.checked_sub(1)?;
            Some(token)
        })
    }

    /// For a host thread that sends to the peer in `slot`. If the call just misses, the lookout finds the post.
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

    /// From now on posts may come that ring nothing.
    pub fn expect_device_posts(&self) {
        if !self.has_device_posters() && !self.has_device_posters.swap(true, Ordering::Relaxed) {
            self.wake();
        }
    }

    /// After a pass that found nothing, with the engine still locked: whether the next sleep may be long. It may if
    /// every post rings, and the flag that posters read has been set since before the last sleep.
    pub(crate) fn try_long_sleep(&self) -> bool {
        let is_still = self.asleep.load(Ordering::Relaxed)
            && !self.has_device_posters()
            && self.active[..self.rows()].iter().all(|row| row.load(Ordering::Relaxed) == 0);
        self.in_long_sleep.store(is_still, Ordering::Relaxed);
        is_still
    }

    /// Ends a long sleep. For whoever has locked the engine, and may leave the proxy something to do.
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

    /// Sleeps until a ring, or until the poller has an event. Its own timeout counts only whole milliseconds.
    pub(crate) fn sleep(&self, poller: RawFd, longest: Duration) -> WakeCause {
        let mut watched =
            [self.waker.as_raw_fd(), poller].map(|fd| libc::pollfd { fd, events: libc::POLLIN, revents: 0 });
        let timeout = libc::timespec { tv_sec: longest.as_secs() as _, tv_nsec: longest.subsec_nanos().into() };
        self.asleep.store(true, Ordering::Relaxed);
        // SAFETY: both pointers are to live values. An error only ends the sleep early.
        if unsafe { libc::ppoll(watched.as_mut_ptr(), 2, &timeout, std::ptr::null()) } != 0 {
            self.asleep.store(false, Ordering::Relaxed);
        }
        self.in_long_sleep.store(false, Ordering::Relaxed);
        let [was_woken, has_events] = watched.map(|watched| watched.revents != 0);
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
            wakeup.activate(SessionToken::inbound(slot));
            wakeup.rows()
        };
        assert_eq!([0, 31, 32, 5, 65535].map(rows_after), [1, 1, 2, 2, 2048]);
    }
}
