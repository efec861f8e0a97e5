//! Wraps the initiator's end of any link, and makes it delay, pause and fail as a network does.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, fence};
use std::time::Duration;

use peal_device::internals::sys::now_ns;

use super::link::{Link, Sink};
use crate::proto::wire::frame::Frame;
use crate::proxy::{NO_REGION, SessionWaker};
use crate::sys::reserved::Fifo;
use crate::sys::stopwatch::nanoseconds;
use crate::sys::sync::Mutex;
use crate::{Error, Result, Status};

/// The most frames that it holds back.
const CAPACITY: usize = 4096;

/// Makes a connection that goes by messages misbehave, to show what a kernel does on a real network. Clones steer the
/// same link.
#[derive(Clone, Default)]
pub struct Faults(Arc<Switches>);

#[derive(Default)]
struct Switches {
    /// Set for good by the first fault. Until then frames pass straight through.
    is_used: AtomicBool,
    delay_ns: AtomicU64,
    is_paused: AtomicBool,
    is_cut: AtomicBool,
    /// Counts down to the request that is refused.
    refusal: AtomicU64,
    /// Tells an idle link of a cut.
    waker: Mutex<Option<SessionWaker>>,
}

impl Faults {
    fn switches(&self) -> &Switches {
        self.0.is_used.store(true, Release);
        &self.0
    }

    /// Holds each message that is sent from now on for this long, in both directions.
    pub fn delay(&self, one_way: Duration) {
        self.switches().delay_ns.store(nanoseconds(one_way), Relaxed);
    }

    /// Delivers no new request, and no reply, until [`Faults::resume`]. Nothing is lost.
    pub fn pause(&self) {
        self.switches().is_paused.store(true, Release);
    }

    /// Ends a pause.
    pub fn resume(&self) {
        self.0.is_paused.store(false, Release);
    }

    /// Breaks the link for good: the peer is lost.
    pub fn cut(&self) {
        self.switches().is_cut.store(true, Release);
        // Pairs with the fence in `Wakeup::deactivate`.
        fence(SeqCst);
        if let Some(waker) = &*self.0.waker.lock() {
            waker.wake();
        }
    }

    /// Has the target refuse the `nth` request from now, counting from 1, which fails its channel; 0 refuses none. A
    /// signal is a request of its own, and a transfer of over 8,000 bytes may be several.
    pub fn fail_request(&self, nth: u64) {
        self.switches().refusal.store(nth, Release);
    }
}

impl std::fmt::Debug for Faults {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Switches { delay_ns, is_paused, is_cut, .. } = &*self.0;
        f.debug_struct("Faults").field("delay_ns", delay_ns).field("paused", is_paused).field("cut", is_cut).finish()
    }
}

struct HeldFrame {
    frame: Frame,
    payload: usize,
    due_ns: u64,
}

pub(super) struct FaultInjector<L> {
    link: L,
    switches: Arc<Switches>,
    held: Fifo<HeldFrame>,
    /// How many frames the link has been given.
    passed_on: u64,
    /// The replies to the request with this number, and to later ones, wait until this time.
    replies_due: Fifo<(u64, u64)>,
}

impl<L: Link> FaultInjector<L> {
    pub fn new(link: L, faults: &Faults) -> Self {
        let (held, replies_due) = (Fifo::new(CAPACITY), Fifo::new(CAPACITY));
        Self { link, switches: faults.0.clone(), held, passed_on: 0, replies_due }
    }

    #[inline]
    fn is_used(&self) -> bool {
        self.switches.is_used.load(Acquire)
    }

    #[cold]
    fn hold(&mut self, frame: &Frame, payload: *const u8) {
        let is_refused = self.switches.refusal.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)) == Ok(1);
        let frame = Frame { region: if is_refused { NO_REGION } else { frame.region }, ..*frame };
        let delay_ns = self.switches.delay_ns.load(Relaxed);
        let due_ns = if delay_ns == 0 { 0 } else { now_ns().saturating_add(delay_ns) };
        self.held.push(HeldFrame { frame, payload: payload as usize, due_ns });
    }

    /// Gives the link the frames that are due, and flushes it.
    #[cold]
    fn flush_held(&mut self) -> Result<u64> {
        if self.switches.is_cut.load(Acquire) {
            return Err(Error::new(Status::PeerLost, "the link was cut"));
        }
        let (now, is_paused) = (now_ns(), self.switches.is_paused.load(Acquire));
        let delay_ns = self.switches.delay_ns.load(Relaxed);
        while !is_paused
            && self.link.room() > 0
            && self.replies_due.len() < CAPACITY
            && let Some(HeldFrame { frame, payload, .. }) = self.held.pop_if(|held| held.due_ns <= now)
        {
            // SAFETY: the sender keeps the payload until a flush counts the frame, and only the inner link's flush
            // counts it.
            unsafe { self.link.send(&frame, payload as *const u8) };
            self.passed_on += 1;
            let reply_due_ns = now.saturating_add(delay_ns);
            if delay_ns != 0 && self.replies_due.last().is_none_or(|&(_, last_ns)| last_ns < reply_due_ns) {
                self.replies_due.push((self.passed_on, reply_due_ns));
            }
        }
        // Once the link has failed, stop delaying replies: the peer's last ones are read now or never.
        self.link.flush().inspect_err(|_| self.replies_due.clear())
    }

    /// The replies that have come and are due.
    #[cold]
    fn due_replies(&mut self) -> Result<&[Frame]> {
        if self.switches.is_paused.load(Acquire) {
            return Ok(&[]);
        }
        let now = now_ns();
        while self.replies_due.pop_if(|(_, due_ns)| *due_ns <= now).is_some() {}
        let first_held = self.replies_due.first().map_or(u64::MAX, |&(request, _)| request);
        let replies = self.link.arrived()?;
        Ok(&replies[..replies.iter().take_while(|reply| reply.position < first_held).count()])
    }
}

impl<L: Link> Link for FaultInjector<L> {
    #[inline]
    fn room(&self) -> usize {
        if self.is_used() { CAPACITY - self.held.len() } else { self.link.room().min(CAPACITY) }
    }

    #[inline]
    unsafe fn send(&mut self, frame: &Frame, payload: *const u8) {
        if self.is_used() {
            return self.hold(frame, payload);
        }
        self.passed_on += 1;
        // SAFETY: the payload stays valid until a flush counts the frame, and this link reports the inner link's count.
        unsafe { self.link.send(frame, payload) }
    }

    #[inline]
    fn send_all(&mut self, frames: &[Frame]) {
        if self.is_used() {
            return frames.iter().for_each(|frame| self.hold(frame, std::ptr::null()));
        }
        self.passed_on += frames.len() as u64;
        self.link.send_all(frames);
    }

    fn flush(&mut self) -> Result<u64> {
        if self.is_used() { self.flush_held() } else { self.link.flush() }
    }

    fn has_send_buffer(&self) -> bool {
        self.link.has_send_buffer()
    }

    fn commit(&mut self) -> Result<bool> {
        Ok(self.link.commit()? && self.held.is_empty())
    }

    fn progress(&self) -> u64 {
        self.link.progress()
    }

    #[inline]
    fn arrived(&mut self) -> Result<&[Frame]> {
        if self.is_used() { self.due_replies() } else { self.link.arrived() }
    }

    fn take(&mut self, count: usize) {
        self.link.take(count);
    }

    unsafe fn receive_payload(&mut self, sink: Sink, bytes: usize) -> Result<usize> {
        // SAFETY: the sink takes `bytes`, and the payload, which is the inner link's own, has that many left.
        unsafe { self.link.receive_payload(sink, bytes) }
    }

    fn end_receive(&mut self) {
        self.link.end_receive();
    }

    fn is_idle(&self) -> bool {
        self.held.is_empty() && !self.switches.is_cut.load(Acquire) && self.link.is_idle()
    }

    fn set_waker(&mut self, waker: SessionWaker) {
        *self.switches.waker.lock() = Some(waker.clone());
        self.link.set_waker(waker);
    }

    fn socket(&self) -> Option<BorrowedFd<'_>> {
        self.link.socket()
    }

    fn socket_ready(&mut self) {
        self.link.socket_ready();
    }
}

impl<L> Drop for FaultInjector<L> {
    fn drop(&mut self) {
        // The application may keep its `Faults`, which must not keep the proxy's eventfd open.
        *self.switches.waker.lock() = None;
    }
}
