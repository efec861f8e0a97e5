//! The link between two contexts of one process.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Release, SeqCst};

use super::pipe::{self, PipeReceiver, PipeSender};
use crate::proto::wire::frame::Frame;
use crate::proxy::SessionWaker;
use crate::sys::shared_copy::{copy_shared, fence_streaming_stores};
use crate::transport::link::{Link, Sink};
use crate::{Error, Result, Status};

/// One end of the link. A frame with a payload carries that payload's address as its value, and the receiver copies
/// straight from the sender's memory.
pub(super) struct LoopbackLink {
    /// Set when either end is dropped.
    is_closed: Arc<AtomicBool>,
    is_initiator: bool,
    outward: PipeSender,
    flushed: u64,
    inward: PipeReceiver,
    /// The address and length of what is left of the current payload.
    payload: (u64, usize),
    is_reading: bool,
}

impl LoopbackLink {
    /// The initiator's end, and the responder's.
    pub fn pair() -> (Self, Self) {
        let ((to_responder, from_initiator), (to_initiator, from_responder)) = (pipe::new(), pipe::new());
        let is_closed = Arc::<AtomicBool>::default();
        let end = |is_initiator, outward, inward| Self {
            is_closed: is_closed.clone(),
            is_initiator,
            outward,
            flushed: 0,
            inward,
            payload: (0, 0),
            is_reading: false,
        };
        (end(true, to_responder, from_responder), end(false, to_initiator, from_initiator))
    }

    fn check(&self) -> Result<()> {
        if self.is_closed.load(SeqCst) {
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
        self.outward.write(frames);
    }

    fn flush(&mut self) -> Result<u64> {
        self.check()?;
        self.inward.free_all_but(u64::from(self.payload.1 != 0));
        let written = self.outward.written();
        if std::mem::replace(&mut self.flushed, written) != written {
            self.outward.publish();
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
        Ok(self.inward.frames())
    }

    fn take(&mut self, count: usize) {
        let last = &self.inward.frames()[count - 1];
        self.payload = (last.value, last.payload_len());
        self.inward.take(count);
    }

    fn is_idle(&self) -> bool {
        self.inward.is_empty() && !self.is_closed.load(SeqCst)
    }

    fn set_waker(&mut self, waker: SessionWaker) {
        _ = self.inward.pipe.waker.set(waker);
    }

    unsafe fn receive_payload(&mut self, sink: Sink, bytes: usize) -> Result<usize> {
        let (from, left) = self.payload;
        if !std::mem::replace(&mut self.is_reading, true) {
            // Pairs with the sender's drop: either this sees the link closed, or the sender sees this.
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

    fn end_receive(&mut self) {
        if std::mem::take(&mut self.is_reading) {
            // Puts the streaming stores ahead of the release that publishes the inbox.
            fence_streaming_stores();
            self.inward.pipe.is_read.store(false, Release);
        }
    }
}

impl Drop for LoopbackLink {
    fn drop(&mut self) {
        self.end_receive();
        // A responder's `commit` reported that its replies will arrive, so publish them.
        if !self.is_initiator {
            self.outward.publish();
        }
        self.is_closed.store(true, SeqCst);
        self.outward.pipe.wake_receiver();
        while self.outward.pipe.is_read.load(SeqCst) {
            std::thread::yield_now();
        }
    }
}

/// Copies with streaming stores, which skip reading the lines that they replace and so make a copy for a GPU 1.5 times
/// as fast. Payloads are too short for the hardware prefetcher, so this prefetches, on into the payload at `next`.
///
/// # Safety
/// Both ranges are valid, and apart. Nothing reads `to` before [`Link::end_receive`].
#[cfg(target_arch = "x86_64")]
unsafe fn copy_past_cache(to: *mut u8, from: *const u8, bytes: usize, next: u64) {
    use peal_device::internals::sys::prefetch;

    /// How far ahead a long copy fetches.
    const AHEAD: usize = 2048;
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
    // SAFETY: both ranges are valid, and do not overlap.
    unsafe { copy_shared(to, from, bytes) }
}

/// # Safety
/// Both ranges are valid, and apart.
#[cfg(not(target_arch = "x86_64"))]
unsafe fn copy_past_cache(to: *mut u8, from: *const u8, bytes: usize, _next: u64) {
    // SAFETY: the caller upholds this function's contract.
    unsafe { copy_shared(to, from, bytes) }
}
