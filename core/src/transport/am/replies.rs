//! A session's replies, from the request until the link is done with them.

use peal_device::internals::inbox::Mark;

use crate::Result;
use crate::proto::wire::frame::{Frame, FrameKind, MAX_GET_BYTES};
use crate::proxy::{ReplyBuffers, ShardState};
use crate::sys::reserved::{Fifo, ReservedPages};
use crate::transport::link::Link;

const CAPACITY: usize = 1024;
/// How many spare buffers a session owns. Their pages are untouched until the pool has no more to lend the session.
const SPARES: usize = 4;

/// Room for one answer. A GPU can write only the pool's buffers, so an answer always goes there first.
pub(super) struct ReplyBuffer {
    /// `None` once the answer has moved to the spare.
    pub pooled: Option<u64>,
    /// If there is a spare, the answer is sent from it, so that a peer that stops reading holds no pool buffer.
    spare: Option<u64>,
}

/// A reply that waits for the inbox to reach `mark`.
struct Reply {
    frame: Frame,
    mark: Mark,
    /// With the address at which the data or the old value will be.
    buffer: Option<(ReplyBuffer, u64)>,
}

pub(super) struct Replies {
    waiting: Fifo<Reply>,
    /// How many waiting replies are more than a plain `Done`.
    answers: usize,
    /// Counts of requests: those that a reply covers, and those that the peer has been told are accepted.
    pub covered: u64,
    accepted: u64,
    sent: u64,
    /// Buffers that the link still reads, each with the count of frames at which it is done.
    lent: Fifo<(u64, ReplyBuffer)>,
    /// How many of the last of those are empty, because the link reads the answer from its region.
    in_regions: usize,
    /// How many buffers it has that count against the pool's `lendable`.
    borrowed: usize,
    spares: heapless::Vec<u64, SPARES>,
    _spare_memory: ReservedPages<[u8; MAX_GET_BYTES as usize]>,
}

impl Replies {
    /// For a shard that has this many reply buffers.
    pub fn new(pool: usize) -> Self {
        let memory = ReservedPages::new(SPARES);
        let first = memory.as_ptr() as u64;
        Self {
            waiting: Fifo::new(CAPACITY),
            answers: 0,
            covered: 0,
            accepted: 0,
            sent: 0,
            lent: Fifo::new(pool + SPARES),
            in_regions: 0,
            borrowed: 0,
            spares: (0..SPARES as u64).map(|nth| first + nth * MAX_GET_BYTES).collect(),
            _spare_memory: memory,
        }
    }

    pub fn room(&self) -> usize {
        CAPACITY - self.waiting.len()
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty() && self.lent.is_empty()
    }

    /// Whether the link is not yet done with some data, old value or refusal.
    pub fn has_answers(&self) -> bool {
        self.answers != 0 || !self.lent.is_empty()
    }

    /// Whether all that it holds is one acknowledgement.
    pub fn is_one_acknowledgement(&self) -> bool {
        self.waiting.len() == 1 && !self.has_answers()
    }

    /// A buffer for the next answer. The caller must queue it or give it back.
    pub fn take_buffer(&mut self, link: &dyn Link, pool: &mut ReplyBuffers) -> Option<ReplyBuffer> {
        if pool.free.is_empty() {
            return None;
        } else if self.borrowed < pool.cap && pool.lendable > 0 {
            (self.borrowed, pool.lendable) = (self.borrowed + 1, pool.lendable - 1);
            return Some(ReplyBuffer { pooled: pool.free.pop(), spare: None });
        }
        // The pool's buffer comes back when the link takes the reply, so the link must have room for it already.
        if link.room() <= self.waiting.len() {
            return None;
        }
        let spare = self.spares.pop()?;
        Some(ReplyBuffer { pooled: pool.free.pop(), spare: Some(spare) })
    }

    pub fn give_back(&mut self, buffer: ReplyBuffer, pool: &mut ReplyBuffers) {
        pool.free.extend(buffer.pooled);
        match buffer.spare {
            Some(spare) => self.spares.push(spare).expect("a spare comes back to the place that it left"),
            None => (self.borrowed, pool.lendable) = (self.borrowed - 1, pool.lendable + 1),
        }
    }

    /// Queues a reply, which is sent once all that has been written to `shard` is in place.
    pub fn queue(&mut self, frame: Frame, buffer: Option<(ReplyBuffer, u64)>, shard: &ShardState) {
        self.covered = frame.position;
        self.answers += usize::from(frame.kind != FrameKind::Done);
        self.waiting.push(Reply { frame, mark: shard.written(), buffer });
    }

    /// Has the link read a get's answer from its region, which saves a copy, if it can start now. Otherwise it gives
    /// the buffer back to the caller. The buffer takes what the link has not sent by the end of [`Replies::send`].
    ///
    /// # Safety
    /// `from` is readable for the frame's payload until then.
    pub unsafe fn send_from_region(
        &mut self,
        (frame, from): (Frame, u64),
        buffer: ReplyBuffer,
        link: &mut dyn Link,
        shard: &ShardState,
    ) -> Option<ReplyBuffer> {
        let is_due = self.waiting.is_empty() && shard.written() <= shard.applied();
        if !(is_due && buffer.spare.is_none() && link.can_move_payloads() && link.room() > 0) {
            return Some(buffer);
        }
        // SAFETY: the caller keeps the bytes until `send` has moved what is left of them.
        unsafe { link.send(&frame, from as *const u8) };
        (self.covered, self.sent, self.in_regions) = (frame.position, self.sent + 1, self.in_regions + 1);
        self.lent.push((self.sent, buffer));
        None
    }

    /// Whether the link may still read an answer from its region.
    pub fn reads_regions(&self) -> bool {
        self.in_regions != 0
    }

    /// Tells the peer that its first `count` requests are accepted. None of them may have an unsent answer. Returns
    /// whether the peer will receive that even if this process exits now.
    pub fn accept(&mut self, count: u64, link: &mut dyn Link) -> Result<bool> {
        if self.accepted < count {
            if link.room() == 0 {
                return Ok(false);
            }
            link.send_all(&[Frame::reply(FrameKind::Accepted, count)]);
            (self.accepted, self.sent) = (count, self.sent + 1);
        }
        link.commit()
    }

    /// Sends the replies that are due, and says whether there were any.
    pub fn send(&mut self, link: &mut dyn Link, shard: &mut ShardState) -> Result<bool> {
        let (first, in_regions) = (self.sent, self.lent.len() - std::mem::take(&mut self.in_regions)..self.lent.len());
        self.pass_on(link, shard);
        let gone = link.flush()?;
        // A peer that stops reading must not keep a region from ending, or see what is written to it later.
        for (nth, buffer) in self.lent[in_regions].iter().filter(|(nth, _)| *nth > gone) {
            // SAFETY: the buffer holds any answer, and is lent until the link is done with the frame.
            unsafe {
                link.move_payload(*nth, buffer.pooled.expect("only an answer in a spare leaves its buffer") as _)
            };
        }
        while let Some((_, buffer)) = self.lent.pop_if(|(count, _)| *count <= gone) {
            self.give_back(buffer, &mut shard.replies);
        }
        Ok(self.sent != first)
    }

    fn pop_due(&mut self, applied: Mark) -> Option<Reply> {
        let reply = self.waiting.pop_if(|reply| reply.mark <= applied)?;
        self.answers -= usize::from(reply.frame.kind != FrameKind::Done);
        Some(reply)
    }

    fn pass_on(&mut self, link: &mut dyn Link, shard: &mut ShardState) {
        let applied = shard.applied();
        while link.room() > 0
            && let Some(Reply { mut frame, buffer, .. }) = self.pop_due(applied)
        {
            if frame.kind == FrameKind::Done && self.waiting.first().is_some_and(|next| next.mark <= applied) {
                continue;
            }
            self.sent += 1;
            let Some((mut buffer, mut answer)) = buffer else {
                link.send_all(&[frame]);
                continue;
            };
            // SAFETY: the inbox is past the entry that filled the buffer, a spare holds any answer, and whichever has
            // the answer is kept until the link is done with it.
            unsafe {
                if frame.kind == FrameKind::Old {
                    frame.value = (answer as *const u64).read();
                }
                if let Some(spare) = buffer.spare {
                    (spare as *mut u8).copy_from_nonoverlapping(answer as *const u8, frame.payload_len());
                    shard.replies.free.extend(buffer.pooled.take());
                    answer = spare;
                }
                link.send(&frame, answer as *const u8);
            }
            self.lent.push((self.sent, buffer));
        }
    }

    /// For a session whose link has been dropped: gives back the buffers that the inbox no longer writes.
    pub fn discard(&mut self, shard: &mut ShardState) {
        self.in_regions = 0;
        while let Some((_, buffer)) = self.lent.pop() {
            self.give_back(buffer, &mut shard.replies);
        }
        while let Some(reply) = self.pop_due(shard.applied()) {
            if let Some((buffer, _)) = reply.buffer {
                self.give_back(buffer, &mut shard.replies);
            }
        }
    }
}
