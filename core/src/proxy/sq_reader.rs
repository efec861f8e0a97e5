//! Reading the WQEs of one send queue, and failing its channel.

use peal_device::internals::staging::STAGING_KEY;
use peal_device::internals::sys::{Order, prefetch};
use peal_device::internals::wqe::{Operands, Syndrome, Wqe};

use crate::Error;
use crate::queues::ConsumerEnd;

/// How many slots ahead of the one being read are fetched.
const LOOKAHEAD: u32 = 32;

/// What went wrong in a session.
pub(crate) enum AsyncError<'a> {
    /// This queue's channel failed.
    Channel(&'a ConsumerEnd, Error),
    /// The link to the peer failed.
    Link(Error),
}

/// Receives a failure before any posting thread can see it. It may run under a shard's lock, so it must not block.
pub(crate) type ErrorSink = Box<dyn Fn(AsyncError) + Send>;

/// Shows a peer's posting threads, on both sides, a count that changes whenever the peer makes progress. A change
/// renews their deadlines.
pub(crate) fn publish_activity(queues: &[SqReader], count: u32) {
    for activity in queues.first().into_iter().chain(queues.last()).map(|queue| queue.end.activity()) {
        if activity.load(Order::SysRelaxed) != count {
            activity.store(count, Order::SysRelaxed);
        }
    }
}

pub(crate) struct SqReader {
    pub end: ConsumerEnd,
    /// The index of the WQE being read, and how many of its bytes have been sent.
    pub next: u32,
    pub offset: u32,
    /// The producer index, as last read from the doorbell record.
    pub db_index: u32,
    pub has_failed: bool,
    /// The bytes of all the puts and gets that have been sent.
    pub bytes: u64,
}

impl SqReader {
    pub fn new(end: ConsumerEnd, start: u32) -> Self {
        Self { end, next: start, offset: 0, db_index: start, has_failed: false, bytes: 0 }
    }

    /// Whether the doorbell record covers a WQE that has not been read.
    #[inline]
    pub fn has_request(&mut self) -> bool {
        if self.next == self.db_index {
            self.db_index = self.end.db_index(self.next);
            (0..self.db_index.wrapping_sub(self.next).min(LOOKAHEAD))
                .for_each(|nth| self.fetch(self.next.wrapping_add(nth)));
        } else {
            self.fetch_beyond(self.next);
        }
        self.next != self.db_index
    }

    /// Prefetches a slot, because a GPU's writes are in no cache of this core.
    #[inline(always)]
    fn fetch(&self, index: u32) {
        prefetch(std::ptr::from_ref(self.end.slot(index)) as u64);
    }

    /// Prefetches the slot `LOOKAHEAD` after this one, unless a posting thread may still be writing it.
    #[inline(always)]
    pub fn fetch_beyond(&self, index: u32) {
        if self.db_index.wrapping_sub(index) > LOOKAHEAD {
            self.fetch(index.wrapping_add(LOOKAHEAD));
        }
    }

    /// Fails it and reports why, unless it has failed before.
    pub fn fail(&mut self, syndrome: Syndrome, why: &str, report: &ErrorSink) {
        if !std::mem::replace(&mut self.has_failed, true) {
            report(AsyncError::Channel(&self.end, Error::new(syndrome.status(), why)));
            self.end.completion().fail(self.next, syndrome);
        }
    }

    /// Fails it because its peer is lost, unless it has failed before.
    pub fn lose(&mut self) {
        if !std::mem::replace(&mut self.has_failed, true) {
            self.end.completion().lose();
        }
    }

    /// The WQE at `next`, unless the slot still holds one from an earlier wrap of the ring.
    #[inline(always)]
    pub fn request(&self) -> Option<Wqe> {
        // SAFETY: callers ask only for a slot that is rung and not completed, or when no thread can post.
        unsafe { self.end.slot(self.next).read() }.filter(|request| request.header.index == self.next & 0xffff)
    }

    /// The staging chunk of the request at `next`, if it has one.
    fn staging_chunk(&self) -> Option<u32> {
        let Operands::Buffer { address, key: STAGING_KEY, bytes } = self.request()?.operands else { return None };
        self.end.chunk_at(address, bytes)
    }

    fn skip_request(&mut self) {
        if let Some(chunk) = self.staging_chunk() {
            self.end.return_chunk(chunk);
        }
        self.next = self.next.wrapping_add(1);
    }

    /// For a failed channel: drops what has been rung, and returns its staging.
    pub fn discard(&mut self) {
        while self.has_request() {
            self.skip_request();
        }
    }

    /// Also returns the staging of requests that were written but never rung, and clears the ring.
    ///
    /// # Safety
    /// No thread can still post to the queue.
    pub unsafe fn sweep(&mut self) {
        (0..self.end.depth()).for_each(|_| self.skip_request());
        // SAFETY: no thread posts to the queue.
        unsafe { self.end.clear() };
    }
}
