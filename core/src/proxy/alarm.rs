//! Putting an idle proxy to sleep, and waking it.

use std::os::fd::RawFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crate::Result;

/// The poller's token for a wake-up.
pub(super) const TOKEN: mio::Token = mio::Token(usize::MAX);

/// Wakes a sleeping proxy early. A kernel cannot ring it, and a ring may just miss, so every sleep is short.
pub(crate) struct Alarm {
    asleep: AtomicBool,
    waker: mio::Waker,
}

impl Alarm {
    pub(super) fn new(registry: &mio::Registry) -> Result<Self> {
        Ok(Self { asleep: AtomicBool::new(false), waker: mio::Waker::new(registry, TOKEN)? })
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
        if let Err(error) = self.waker.wake() {
            log::error!("waking the proxy: {error}");
        }
    }

    /// Sleeps until the poller has an event, and says whether it has. Its own timeout counts only whole milliseconds.
    pub(super) fn sleep(&self, poller: RawFd, longest: Duration) -> bool {
        let mut watched = libc::pollfd { fd: poller, events: libc::POLLIN, revents: 0 };
        let timeout = libc::timespec { tv_sec: longest.as_secs() as _, tv_nsec: longest.subsec_nanos().into() };
        self.asleep.store(true, Ordering::Relaxed);
        // SAFETY: both pointers are to live values. An error only ends the sleep early.
        let ready = unsafe { libc::ppoll(&mut watched, 1, &timeout, std::ptr::null()) };
        self.asleep.store(false, Ordering::Relaxed);
        ready != 0
    }
}
