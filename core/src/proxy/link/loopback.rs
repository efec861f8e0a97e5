//! The link between two contexts of one process, which can delay, pause and fail as a network does.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use peal_device::sys::{Line, now_ns, prefetch};

use super::{Link, Sink};
use crate::proxy::alarm::Alarm;
use crate::sync::Mutex;
use crate::wire::frame::Frame;
use crate::{Error, Result, Status};

/// The frames that one direction holds.
const CAPACITY: usize = 4096;
/// How far ahead a long copy fetches.
const AHEAD: usize = 2048;
/// No region has this number.
const NO_REGION: u32 = u32::MAX;

/// Makes a `loopback` link misbehave, to show what a kernel does on a real network. Clones steer the same link.
#[derive(Clone, Debug, Default)]
pub struct Faults(Arc<Switches>);

#[derive(Debug, Default)]
struct Switches {
    delay_ns: AtomicU64,
    paused: AtomicBool,
    cut: AtomicBool,
    /// Counts down to the request that is refused.
    refusal: AtomicU64,
}

impl Faults {
    /// Holds each message that is sent from now on for this long, in both directions.
    pub fn delay(&self, one_way: Duration) {
        self.0.delay_ns.store(crate::nanoseconds(one_way), Relaxed);
    }

    /// Delivers nothing until [`Faults::resume`]. Nothing is lost.
    pub fn pause(&self) {
        self.0.paused.store(true, Release);
    }

    /// Ends a pause.
    pub fn resume(&self) {
        self.0.paused.store(false, Release);
    }

    /// Breaks the link for good: the peer is lost.
    pub fn cut(&self) {
        self.0.cut.store(true, SeqCst);
    }

    /// Has the target refuse the `nth` request from now, counting from 1, which fails its channel; 0 refuses none. A
    /// signal is a request of its own, and a transfer of over 8,000 bytes may be several.
    pub fn fail_request(&self, nth: u64) {
        self.0.refusal.store(nth, Release);
    }
}

/// A frame, and the address of its payload, which the receiver copies straight from the sender's memory.
#[derive(Clone, Copy)]
struct Parcel {
    frame: Frame,
    payload: u64,
    due_ns: u64,
}

/// Parcels pass between two cores, so each is fetched some way ahead of its turn.
fn prefetch_beyond(parcel: &Parcel) {
    prefetch(std::ptr::from_ref(parcel).wrapping_add(24) as u64);
}

/// One direction.
struct Pipe {
    parcels: Mutex<VecDeque<Parcel>>,
    /// How many parcels have been put in, so that an idle receiver needs no lock.
    sent: Line<AtomicU64>,
    /// How many parcels the receiver is done with.
    taken: Line<AtomicU64>,
    /// Set while the receiver may read the sender's memory, which a departing sender waits out. A lock for each payload
    /// would drain the streaming stores each time.
    is_read: Line<AtomicBool>,
    receiver: Mutex<Option<Arc<Alarm>>>,
}

impl Pipe {
    fn new() -> Arc<Self> {
        Arc::new(Self {
            parcels: Mutex::new(VecDeque::with_capacity(CAPACITY)),
            sent: Line::default(),
            taken: Line::default(),
            is_read: Line::default(),
            receiver: Mutex::new(None),
        })
    }
}

/// One end of the link.
pub(crate) struct LoopbackLink {
    faults: Faults,
    is_initiator: bool,
    outward: Arc<Pipe>,
    unsent: VecDeque<Parcel>,
    sent: u64,
    peer_took: u64,
    inward: Arc<Pipe>,
    arrived: VecDeque<Parcel>,
    taken: u64,
    /// The address and length of what is left of the current payload.
    payload: (u64, usize),
    is_reading: bool,
}

impl LoopbackLink {
    /// The initiator's end, and the responder's.
    pub fn pair(faults: &Faults) -> (Self, Self) {
        let (there, back) = (Pipe::new(), Pipe::new());
        let end = |is_initiator, outward: &Arc<Pipe>, inward: &Arc<Pipe>| Self {
            faults: faults.clone(),
            is_initiator,
            outward: outward.clone(),
            unsent: VecDeque::with_capacity(CAPACITY),
            sent: 0,
            peer_took: 0,
            inward: inward.clone(),
            arrived: VecDeque::with_capacity(CAPACITY),
            taken: 0,
            payload: (0, 0),
            is_reading: false,
        };
        (end(true, &there, &back), end(false, &back, &there))
    }

    /// Names the proxy to wake when a frame comes to this end.
    pub fn wake_on_arrival(&self, alarm: Arc<Alarm>) {
        *self.inward.receiver.lock() = Some(alarm);
    }

    fn check(&self) -> Result<()> {
        if self.faults.0.cut.load(SeqCst) {
            Err(Error::new(Status::PeerLost, "the loopback link is closed"))
        } else {
            Ok(())
        }
    }
}

impl Link for LoopbackLink {
    fn room(&self) -> usize {
        CAPACITY - self.unsent.len() - (self.sent - self.peer_took) as usize
    }

    unsafe fn send(&mut self, frame: &Frame, payload: *const u8) {
        let (Switches { delay_ns, refusal, .. }, mut frame) = (&*self.faults.0, *frame);
        if self.is_initiator && refusal.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)) == Ok(1) {
            frame.region = NO_REGION;
        }
        let due_ns = match delay_ns.load(Relaxed) {
            0 => 0,
            delay => now_ns().saturating_add(delay),
        };
        self.unsent.push_back(Parcel { frame, payload: payload as u64, due_ns });
        self.unsent.back().into_iter().for_each(prefetch_beyond);
    }

    fn flush(&mut self) -> Result<u64> {
        self.check()?;
        if self.payload.1 == 0 && self.inward.taken.load(Relaxed) != self.taken {
            // Pairs with the acquire below: this end has finished reading those payloads.
            self.inward.taken.store(self.taken, Release);
        }
        if !self.unsent.is_empty() {
            self.sent += self.unsent.len() as u64;
            let mut parcels = self.outward.parcels.lock();
            if parcels.is_empty() {
                std::mem::swap(&mut *parcels, &mut self.unsent);
            } else {
                parcels.append(&mut self.unsent);
            }
            drop(parcels);
            self.outward.sent.store(self.sent, Relaxed);
            self.outward.receiver.lock().iter().for_each(|alarm| alarm.ring());
        }
        if self.peer_took != self.sent {
            self.peer_took = self.outward.taken.load(Acquire);
        }
        Ok(self.peer_took)
    }

    fn receive(&mut self) -> Result<Option<Frame>> {
        if self.arrived.is_empty() && self.inward.sent.load(Relaxed) > self.taken {
            std::mem::swap(&mut *self.inward.parcels.lock(), &mut self.arrived);
        }
        self.arrived.front().into_iter().for_each(prefetch_beyond);
        let is_due = |parcel: &mut Parcel| parcel.due_ns == 0 || parcel.due_ns <= now_ns();
        if self.faults.0.paused.load(Acquire) {
            return Ok(None);
        }
        let Some(Parcel { frame, payload, .. }) = self.arrived.pop_front_if(is_due) else { return Ok(None) };
        self.payload = (payload, frame.payload_len());
        self.taken += 1;
        Ok(Some(frame))
    }

    unsafe fn receive_payload(&mut self, sink: Sink, bytes: usize) -> Result<usize> {
        let (from, left) = self.payload;
        if !std::mem::replace(&mut self.is_reading, true) {
            // Pairs with the sender's drop: either this sees the cut, or the sender sees this.
            self.inward.is_read.store(true, SeqCst);
        }
        self.check()?;
        let next = self.arrived.front().filter(|next| bytes == left && next.frame.payload_len() != 0);
        // SAFETY: the sender keeps the payload while it lives, and the caller's sink takes `bytes` of it.
        unsafe {
            match sink {
                Sink::Cached(to) => to.copy_from(from as *const u8, bytes),
                Sink::Streamed(to) => {
                    copy_past_cache(to, from as *const u8, bytes, next.map_or(from + bytes as u64, |next| next.payload))
                }
                Sink::Discard => {}
            }
        }
        self.payload = (from + bytes as u64, left - bytes);
        Ok(bytes)
    }

    fn rest(&mut self) {
        if std::mem::take(&mut self.is_reading) {
            // SAFETY: only a fence. It puts the streaming stores ahead of the release that publishes the inbox.
            #[cfg(target_arch = "x86_64")]
            unsafe {
                std::arch::x86_64::_mm_sfence();
            }
            self.inward.is_read.store(false, Release);
        }
    }
}

impl Drop for LoopbackLink {
    fn drop(&mut self) {
        self.rest();
        self.faults.cut();
        while self.outward.is_read.load(SeqCst) {
            std::thread::yield_now();
        }
    }
}

/// Streaming stores skip reading the lines that they replace, which makes a copy for a GPU half as fast again.
/// Payloads are too short for the processor's own prefetcher, so this fetches ahead, on into the one at `next`.
///
/// # Safety
/// Both ranges are valid, and apart. Nothing reads `to` before [`Link::rest`].
unsafe fn copy_past_cache(to: *mut u8, from: *const u8, bytes: usize, next: u64) {
    #[cfg(target_arch = "x86_64")]
    if bytes >= AHEAD {
        use std::arch::x86_64::{_mm_loadu_si128, _mm_stream_si128};
        let head = to.align_offset(64);
        let tail = bytes - (bytes - head) % 64;
        // SAFETY: the three parts cover the caller's ranges, and the middle one is aligned at `to`.
        unsafe {
            to.copy_from_nonoverlapping(from, head);
            for line in (head..tail).step_by(64) {
                let ahead = (line + AHEAD) as u64;
                prefetch(ahead.checked_sub(bytes as u64).map_or(from as u64 + ahead, |beyond| next + beyond));
                for at in [line, line + 16, line + 32, line + 48] {
                    _mm_stream_si128(to.add(at).cast(), _mm_loadu_si128(from.add(at).cast()));
                }
            }
            to.add(tail).copy_from_nonoverlapping(from.add(tail), bytes - tail);
        }
        return;
    }
    // SAFETY: the caller's promise.
    unsafe { to.copy_from_nonoverlapping(from, bytes) }
}
