//! The link between two contexts of one process, which can delay, pause and fail as a network does.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use peal_device::internals::sys::{now_ns, prefetch};

use super::pipe::{self, CAPACITY, Pipe, PipeReceiver, PipeSender};
use crate::proto::wire::frame::Frame;
use crate::proxy::wakeup::SessionWaker;
use crate::sys::shared_copy::copy_shared;
use crate::transport::am::link::{Link, Sink};
use crate::{Error, Result, Status};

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
    /// Both ends hear of a cut through these.
    pipes: OnceLock<[Weak<Pipe>; 2]>,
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
        self.0.pipes.get().into_iter().flatten().filter_map(Weak::upgrade).for_each(|pipe| pipe.ring());
    }

    /// Has the target refuse the `nth` request from now, counting from 1, which fails its channel; 0 refuses none. A
    /// signal is a request of its own, and a transfer of over 8,000 bytes may be several.
    pub fn fail_request(&self, nth: u64) {
        self.0.refusal.store(nth, Release);
    }
}

/// One end of the link. A frame with a payload carries that payload's address as its value, and the receiver copies
/// straight from the sender's memory.
pub(crate) struct LoopbackLink {
    faults: Faults,
    is_initiator: bool,
    outward: PipeSender,
    /// Counts of frames that a delay holds back, each with the time at which it is due.
    delayed: VecDeque<(u64, u64)>,
    flushed: u64,
    inward: PipeReceiver,
    /// The address and length of what is left of the current payload.
    payload: (u64, usize),
    is_reading: bool,
}

impl LoopbackLink {
    /// The initiator's end, and the responder's. `faults` must be new.
    pub fn pair(faults: &Faults) -> (Self, Self) {
        let ((to_responder, from_initiator), (to_initiator, from_responder)) = (pipe::new(), pipe::new());
        _ = faults.0.pipes.set([&to_responder.pipe, &to_initiator.pipe].map(Arc::downgrade));
        let end = |is_initiator, outward, inward| Self {
            faults: faults.clone(),
            is_initiator,
            outward,
            delayed: VecDeque::with_capacity(CAPACITY),
            flushed: 0,
            inward,
            payload: (0, 0),
            is_reading: false,
        };
        (end(true, to_responder, from_responder), end(false, to_initiator, from_initiator))
    }

    /// Names the bell to ring when a frame comes to this end, or the link is cut.
    pub(crate) fn wake_on_arrival(&self, waker: SessionWaker) {
        _ = self.inward.pipe.waker.set(waker);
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
        self.outward.room()
    }

    unsafe fn send(&mut self, frame: &Frame, payload: *const u8) {
        self.send_all(&[if frame.payload_len() == 0 { *frame } else { Frame { value: payload as u64, ..*frame } }]);
    }

    #[inline]
    fn send_all(&mut self, frames: &[Frame]) {
        let refusal = &self.faults.0.refusal;
        if !self.is_initiator || refusal.load(Relaxed) == 0 {
            return self.outward.write(frames);
        }
        for frame in frames {
            let is_refused = refusal.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)) == Ok(1);
            self.outward.write(&[Frame { region: if is_refused { NO_REGION } else { frame.region }, ..*frame }]);
        }
    }

    fn flush(&mut self) -> Result<u64> {
        self.check()?;
        self.inward.free_all_but(u64::from(self.payload.1 != 0));
        let written = self.outward.written();
        if std::mem::replace(&mut self.flushed, written) != written {
            match self.faults.0.delay_ns.load(Relaxed) {
                0 if self.delayed.is_empty() => self.outward.publish(written),
                delay => self.delayed.push_back((written, now_ns().saturating_add(delay))),
            }
        }
        while let Some((count, _)) = self.delayed.pop_front_if(|(_, due_ns)| *due_ns <= now_ns()) {
            self.outward.publish(count);
        }
        Ok(self.outward.freed())
    }

    fn commit(&mut self) -> Result<bool> {
        // Dropping this end publishes the frames.
        Ok(true)
    }

    fn progress(&self) -> u64 {
        self.outward.known_freed()
    }

    fn arrived(&mut self) -> Result<&[Frame]> {
        self.inward.refresh();
        Ok(if self.faults.0.paused.load(Acquire) { &[] } else { self.inward.frames() })
    }

    fn take(&mut self, count: usize) {
        let last = &self.inward.frames()[count - 1];
        self.payload = (last.value, last.payload_len());
        self.inward.take(count);
    }

    fn is_quiet(&self) -> bool {
        self.delayed.is_empty() && self.inward.is_empty() && !self.faults.0.cut.load(SeqCst)
    }

    unsafe fn receive_payload(&mut self, sink: Sink, bytes: usize) -> Result<usize> {
        let (from, left) = self.payload;
        if !std::mem::replace(&mut self.is_reading, true) {
            // Pairs with the sender's drop: either this sees the cut, or the sender sees this.
            self.inward.pipe.is_read.store(true, SeqCst);
        }
        self.check()?;
        let next = self.inward.frames().first().filter(|next| bytes == left && next.payload_len() != 0);
        // SAFETY: the sender keeps the payload while it lives, and the caller's sink takes `bytes` of it.
        unsafe {
            match sink {
                Sink::Cached(to) => copy_shared(to, from as *const u8, bytes),
                Sink::Streamed(to) => {
                    copy_past_cache(to, from as *const u8, bytes, next.map_or(from + bytes as u64, |next| next.value))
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
            self.inward.pipe.is_read.store(false, Release);
        }
    }
}

impl Drop for LoopbackLink {
    fn drop(&mut self) {
        self.rest();
        if !self.is_initiator && !self.faults.0.cut.load(SeqCst) {
            self.outward.publish(self.outward.written());
        }
        self.faults.cut();
        while self.outward.pipe.is_read.load(SeqCst) {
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
        let head = to.align_offset(64);
        let tail = bytes - (bytes - head) % 64;
        // SAFETY: the three parts cover the caller's ranges, and the middle one is aligned at `to`.
        unsafe {
            copy_shared(to, from, head);
            for line in (head..tail).step_by(64) {
                let ahead = (line + AHEAD) as u64;
                prefetch(ahead.checked_sub(bytes as u64).map_or(from as u64 + ahead, |beyond| next + beyond));
                for at in [line, line + 16, line + 32, line + 48] {
                    // Not intrinsics, for the reason that `copy_shared` gives.
                    std::arch::asm!(
                        "movups {vector}, [{from}]",
                        "movntps [{to}], {vector}",
                        from = in(reg) from.add(at),
                        to = in(reg) to.add(at),
                        vector = out(xmm_reg) _,
                        options(nostack, preserves_flags),
                    );
                }
            }
            copy_shared(to.add(tail), from.add(tail), bytes - tail);
        }
        return;
    }
    // SAFETY: the caller's promise.
    unsafe { copy_shared(to, from, bytes) }
}
