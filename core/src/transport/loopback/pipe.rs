//! One direction of the in-process link: a ring of frames from one proxy to another.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, fence};
use std::sync::{Arc, OnceLock};

use peal_device::internals::sys::{Line, prefetch, prefetch_for_write};

use crate::proto::wire::frame::Frame;
use crate::proxy::SessionWaker;
use crate::sys::reserved::ReservedPages;
use crate::transport::link::RUN;

/// The frames that it holds.
const CAPACITY: usize = 4096;
/// Each line passes between two cores, so both ends fetch this many frames ahead.
const LOOKAHEAD: u64 = 2 * RUN as u64;
const FRAMES_PER_LINE: usize = 64 / size_of::<Frame>();

pub(super) struct Pipe {
    frames: ReservedPages<Frame>,
    /// Counts of frames: those that the receiver may read, and those that it is done with.
    published: Line<AtomicU64>,
    freed: Line<AtomicU64>,
    /// Set while the receiver may read the sender's memory. A sender that is dropped waits until it is clear. A lock
    /// for each payload would drain the streaming stores each time.
    pub is_read: Line<AtomicBool>,
    /// The receiver's.
    pub waker: OnceLock<SessionWaker>,
}

// SAFETY: the two counts give each frame to one end at a time, and there is one of each end.
unsafe impl Sync for Pipe {}

impl Pipe {
    fn frame(&self, count: u64) -> *mut Frame {
        self.frames.as_ptr().wrapping_add(count as usize % CAPACITY)
    }

    /// Has the receiver's proxy look at what has been stored.
    pub fn wake_receiver(&self) {
        // Pairs with the fence in `Wakeup::deactivate`.
        fence(SeqCst);
        if let Some(waker) = self.waker.get() {
            waker.wake();
        }
    }
}

/// How many frames lie from this one to the end of the ring.
fn to_the_end(count: u64) -> usize {
    CAPACITY - count as usize % CAPACITY
}

/// Both ends of an empty pipe.
pub(super) fn new() -> (PipeSender, PipeReceiver) {
    let frames = ReservedPages::new(CAPACITY);
    let (published, freed, is_read, waker) = Default::default();
    let pipe = Arc::new(Pipe { frames, published, freed, is_read, waker });
    (
        PipeSender { pipe: pipe.clone(), written: 0, freed: 0 },
        PipeReceiver { pipe, freed: 0, taken: 0, fetched: 0, published: 0 },
    )
}

pub(super) struct PipeSender {
    pub pipe: Arc<Pipe>,
    written: u64,
    /// As last read.
    freed: u64,
}

impl PipeSender {
    pub fn room(&self) -> usize {
        CAPACITY - (self.written - self.freed) as usize
    }

    pub fn written(&self) -> u64 {
        self.written
    }

    #[inline]
    pub fn write(&mut self, frames: &[Frame]) {
        assert!(self.room() >= frames.len(), "the link is full");
        let (first, wrapped) = frames.split_at(frames.len().min(to_the_end(self.written)));
        // SAFETY: the receiver has freed these slots, and each part lies inside the ring.
        unsafe {
            self.pipe.frame(self.written).copy_from_nonoverlapping(first.as_ptr(), first.len());
            if !wrapped.is_empty() {
                self.pipe.frame(0).copy_from_nonoverlapping(wrapped.as_ptr(), wrapped.len());
            }
        }
        // Prefetch only free slots: the receiver has yet to read the others.
        for nth in (0..frames.len().min(self.room().saturating_sub(LOOKAHEAD as usize))).step_by(FRAMES_PER_LINE) {
            prefetch_for_write(self.pipe.frame(self.written + LOOKAHEAD + nth as u64) as u64);
        }
        self.written += frames.len() as u64;
    }

    /// Shows the receiver the frames that have been written.
    pub fn publish(&mut self) {
        // Pairs with the acquire in `PipeReceiver::refresh`.
        self.pipe.published.store(self.written, Release);
        self.pipe.wake_receiver();
    }

    /// What [`PipeSender::freed`] last gave.
    pub fn known_freed(&self) -> u64 {
        self.freed
    }

    /// Reads how many frames the receiver is done with.
    pub fn freed(&mut self) -> u64 {
        if self.freed != self.written {
            // Pairs with the release in `PipeReceiver::free_all_but`.
            self.freed = self.pipe.freed.load(Acquire);
        }
        self.freed
    }
}

/// `freed <= taken <= fetched <= published`, all counts of frames.
pub(super) struct PipeReceiver {
    pub pipe: Arc<Pipe>,
    freed: u64,
    taken: u64,
    fetched: u64,
    /// As last read.
    published: u64,
}

impl PipeReceiver {
    /// Looks for more frames, if it knows of none.
    #[inline]
    pub fn refresh(&mut self) {
        if self.taken == self.published {
            self.published = self.pipe.published.load(Acquire);
        }
        let end = self.published.min(self.taken + LOOKAHEAD);
        (self.fetched..end).step_by(FRAMES_PER_LINE).for_each(|count| prefetch(self.pipe.frame(count) as u64));
        self.fetched = end;
    }

    /// The next contiguous frames that are published, as of the last refresh.
    #[inline]
    pub fn frames(&self) -> &[Frame] {
        let count = ((self.published - self.taken) as usize).min(to_the_end(self.taken)).min(RUN);
        // SAFETY: they are published and not freed, and lie inside the ring.
        unsafe { std::slice::from_raw_parts(self.pipe.frame(self.taken), count) }
    }

    #[inline]
    pub fn take(&mut self, count: usize) {
        self.taken = self.published.min(self.taken + count as u64);
    }

    /// Tells the sender that this end is done with the frames that it took, and their payloads, but for the last
    /// `kept`.
    pub fn free_all_but(&mut self, kept: u64) {
        if self.freed < self.taken - kept {
            self.freed = self.taken - kept;
            self.pipe.freed.store(self.freed, Release);
        }
    }

    /// Whether it has freed all that was published.
    pub fn is_empty(&self) -> bool {
        self.pipe.published.load(Relaxed) == self.freed
    }
}
