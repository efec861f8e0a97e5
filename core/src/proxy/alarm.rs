//! Telling a proxy which sessions need it, putting it to sleep when none does, and waking it.

use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering, fence};
use std::time::Duration;

use rustix::event::{EventfdFlags, eventfd};

use crate::Result;

/// Names a session by its direction and slot. It is also its socket's token.
#[derive(Clone, Copy)]
pub(super) struct Seat(pub usize);

impl Seat {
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
pub(super) struct Bell(pub Arc<Alarm>, pub Seat);

impl Bell {
    /// The caller needs a `SeqCst` fence after its news, which pairs with the one in [`Alarm::dismiss`].
    pub fn ring(&self) {
        self.0.call(self.1);
        self.0.ring();
    }
}

/// What ended a sleep, besides its time.
pub(super) struct Waking {
    pub was_rung: bool,
    pub has_events: bool,
}

/// Wakes a sleeping proxy early. A kernel cannot ring it, and a ring may just miss, so a sleep is short unless the
/// proxy [may doze](Alarm::try_doze).
pub(crate) struct Alarm {
    /// Set before a sleep, and cleared only by a ring or an event.
    asleep: AtomicBool,
    /// Set under the engine's lock, so whoever takes that next sees it.
    dozing: AtomicBool,
    /// Whether a handle has been given out, whose posts ring nothing.
    has_silent_posters: AtomicBool,
    /// Not in the poller, where an assistant's pass would take a ring that is meant for the proxy.
    waker: OwnedFd,
    /// A bit for each seat that passes visit.
    called: Box<[AtomicU64]>,
    /// The rows up to the last that has ever had a seat called. Passes read no others.
    rows: AtomicUsize,
}

impl Alarm {
    pub(super) fn new(peers: u32, has_silent_posters: bool) -> Result<Self> {
        Ok(Self {
            asleep: AtomicBool::new(false),
            dozing: AtomicBool::new(false),
            has_silent_posters: AtomicBool::new(has_silent_posters),
            waker: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).map_err(std::io::Error::from)?,
            called: (0..(2 * peers).div_ceil(64)).map(|_| AtomicU64::new(0)).collect(),
            rows: AtomicUsize::new(0),
        })
    }

    #[inline]
    fn bit(&self, seat: Seat) -> (&AtomicU64, u64) {
        (&self.called[seat.0 / 64], 1 << (seat.0 % 64))
    }

    #[inline]
    pub(super) fn is_called(&self, seat: Seat) -> bool {
        let (word, bit) = self.bit(seat);
        word.load(Ordering::Relaxed) & bit != 0
    }

    /// Has passes visit a session until it is dismissed.
    #[inline]
    pub(super) fn call(&self, seat: Seat) {
        if !self.is_called(seat) {
            let (word, bit) = self.bit(seat);
            word.fetch_or(bit, Ordering::Release);
            // A session's first call is made under the engine's lock, so every later pass sees its row.
            if seat.0 / 64 >= self.rows() {
                self.rows.fetch_max(seat.0 / 64 + 1, Ordering::Relaxed);
            }
        }
    }

    /// Ends the visits, if the session is quiet both before and after that. Returns whether it did.
    pub(super) fn dismiss_if(&self, seat: Seat, mut is_quiet: impl FnMut() -> bool) -> bool {
        let is_dismissed = is_quiet() && {
            self.dismiss(seat);
            is_quiet()
        };
        if !is_dismissed {
            self.call(seat);
        }
        is_dismissed
    }

    pub(super) fn dismiss(&self, seat: Seat) {
        let (word, bit) = self.bit(seat);
        // Acquires the news of a call that this undoes.
        word.fetch_and(!bit, Ordering::Acquire);
        // Pairs with the fence before a bell's ring: either that sees the bit clear, or the last look sees its news.
        fence(Ordering::SeqCst);
    }

    /// How many rows of 64 seats are in use.
    #[inline]
    pub(super) fn rows(&self) -> usize {
        self.rows.load(Ordering::Relaxed)
    }

    /// The called seats of one row and direction.
    #[inline]
    pub(super) fn called_in(&self, row: usize, direction: u64) -> impl Iterator<Item = Seat> + use<> {
        let mut bits = self.called[row].load(Ordering::Relaxed) & direction;
        std::iter::from_fn(move || {
            let seat = Seat(row * 64 + bits.trailing_zeros() as usize);
            bits &= bits.checked_sub(1)?;
            Some(seat)
        })
    }

    /// For a host thread that sends to the peer in `slot`. If the call just misses, the lookout finds the post.
    #[inline]
    pub fn call_for(&self, slot: u32) {
        self.call(Seat::outbound(slot));
    }

    /// The same, and wakes the proxy.
    #[inline]
    pub fn ring_for(&self, slot: u32) {
        self.call_for(slot);
        self.ring();
    }

    /// Costs one load unless the proxy sleeps.
    #[inline]
    pub fn ring(&self) {
        if self.asleep.load(Ordering::Relaxed) && self.asleep.swap(false, Ordering::Relaxed) {
            self.ring_surely();
        }
    }

    /// Ends the proxy's sleep, or its next one.
    pub fn ring_surely(&self) {
        if let Err(error) = rustix::io::write(&self.waker, &1_u64.to_ne_bytes()) {
            log::error!("waking the proxy: {error}");
        }
    }

    #[inline]
    pub(super) fn has_silent_posters(&self) -> bool {
        self.has_silent_posters.load(Ordering::Relaxed)
    }

    /// From now on posts may come that ring nothing.
    pub fn expect_silent_posts(&self) {
        if !self.has_silent_posters() && !self.has_silent_posters.swap(true, Ordering::Relaxed) {
            self.ring_surely();
        }
    }

    /// After a pass that found nothing, with the engine still locked: whether the next sleep may be long. It may if
    /// every post rings, and the flag that posters read has been set since before the last sleep.
    pub(super) fn try_doze(&self) -> bool {
        let is_still = self.asleep.load(Ordering::Relaxed)
            && !self.has_silent_posters()
            && self.called[..self.rows()].iter().all(|row| row.load(Ordering::Relaxed) == 0);
        self.dozing.store(is_still, Ordering::Relaxed);
        is_still
    }

    /// Ends a long sleep. For whoever has locked the engine, and may leave the proxy something to do.
    #[inline]
    pub(super) fn rouse(&self) {
        if self.is_dozing() {
            self.dozing.store(false, Ordering::Relaxed);
            self.ring_surely();
        }
    }

    #[inline]
    pub fn is_dozing(&self) -> bool {
        self.dozing.load(Ordering::Relaxed)
    }

    /// Sleeps until a ring, or until the poller has an event. Its own timeout counts only whole milliseconds.
    pub(super) fn sleep(&self, poller: RawFd, longest: Duration) -> Waking {
        let mut watched =
            [self.waker.as_raw_fd(), poller].map(|fd| libc::pollfd { fd, events: libc::POLLIN, revents: 0 });
        let timeout = libc::timespec { tv_sec: longest.as_secs() as _, tv_nsec: longest.subsec_nanos().into() };
        self.asleep.store(true, Ordering::Relaxed);
        // SAFETY: both pointers are to live values. An error only ends the sleep early.
        if unsafe { libc::ppoll(watched.as_mut_ptr(), 2, &timeout, std::ptr::null()) } != 0 {
            self.asleep.store(false, Ordering::Relaxed);
        }
        self.dozing.store(false, Ordering::Relaxed);
        let [was_rung, has_events] = watched.map(|watched| watched.revents != 0);
        if was_rung {
            _ = rustix::io::read(&self.waker, &mut [0; 8]);
        }
        Waking { was_rung, has_events }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pass_reads_only_the_rows_of_peers_that_have_come() {
        let alarm = Alarm::new(65536, false).unwrap();
        let rows_after = |slot| {
            alarm.call(Seat::inbound(slot));
            alarm.rows()
        };
        assert_eq!([0, 31, 32, 5, 65535].map(rows_after), [1, 1, 2, 2, 2048]);
    }
}
