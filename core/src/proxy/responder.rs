//! The target's end of a session: it checks each request, carries it out, and replies once its effect is in place.

use std::collections::VecDeque;

use peal_device::internals::inbox::{AtomicOp, Mark};

use super::link::Link;
use super::target::{Incoming, Target};
use crate::wire::frame::{Frame, Kind};
use crate::{Error, Result, Status};

const REPLIES: usize = 1024;
/// What one pass takes from one session before the others have their turn.
const FRAMES_PER_PASS: u64 = 512;
const BYTES_PER_PASS: usize = 256 << 10;

/// A reply that waits for the inbox to reach `mark`.
struct Reply {
    frame: Frame,
    mark: Mark,
    /// A reply buffer, and where in it the data or the old value is.
    buffer: Option<(u64, u64)>,
}

pub(crate) struct Responder {
    /// `None` once the session has ended, while the inbox may still write to its reply buffers.
    link: Option<Box<dyn Link>>,
    slot: u32,
    /// For each of the initiator's channels, whether a request of it was refused.
    failed: Vec<bool>,
    incoming: Option<Incoming>,
    /// Counts of requests: those carried out, and those that a reply covers.
    taken: u64,
    covered: u64,
    replies: VecDeque<Reply>,
    replies_sent: u64,
    /// Reply buffers that the link still reads, each with the count of replies at which it is done.
    lent: VecDeque<(u64, u64)>,
    buffers_held: usize,
}

impl Responder {
    pub(super) fn new(link: Box<dyn Link>, slot: u32, channels: u32, target: &Target) -> Self {
        Self {
            link: Some(link),
            slot,
            failed: vec![false; channels as usize],
            incoming: None,
            taken: 0,
            covered: 0,
            replies: VecDeque::with_capacity(REPLIES),
            replies_sent: 0,
            lent: VecDeque::with_capacity(target.replies.count),
            buffers_held: 0,
        }
    }

    pub(super) fn wake(&mut self) {
        self.link.iter_mut().for_each(|link| link.wake());
    }

    /// Ends the session. It must be polled until it [is spent](Self::is_spent).
    pub(super) fn close(&mut self, target: &mut Target) {
        if let Some(mut link) = self.link.take() {
            // An acknowledgement may have been held back. If the link takes it no more, nobody waits for it.
            _ = self.send_replies(&mut *link, target);
        }
        target.end(self.incoming.take());
        self.lent.drain(..).for_each(|(_, buffer)| target.replies.give_back(buffer));
    }

    pub(super) fn is_closed(&self) -> bool {
        self.link.is_none()
    }

    pub(super) fn is_spent(&self) -> bool {
        self.is_closed() && self.replies.is_empty()
    }

    /// Whether it has nothing to do until its link says so.
    pub(super) fn is_quiet(&self) -> bool {
        let is_done = self.incoming.is_none() && self.replies.is_empty() && self.lent.is_empty();
        is_done && self.covered == self.taken && self.link.as_ref().is_some_and(|link| link.is_quiet())
    }

    /// Returns whether it did anything. A session that breaks the rules is closed.
    ///
    /// With `may_hold_back`, a new and mere acknowledgement waits for the next call.
    pub(super) fn poll(&mut self, target: &mut Target, may_hold_back: bool) -> bool {
        let Some(mut link) = self.link.take() else {
            while let Some(reply) = self.replies.pop_front_if(|reply| reply.mark <= target.applied()) {
                reply.buffer.iter().for_each(|&(buffer, _)| target.replies.give_back(buffer));
            }
            return false;
        };
        let may_hold_back = may_hold_back && self.replies.is_empty() && self.lent.is_empty();
        let took = self.take_requests(&mut *link, target);
        link.rest();
        let outcome = took.and_then(|took| {
            target.arrivals.iter_mut().for_each(|arrivals| arrivals.publish());
            let holds_back = may_hold_back && self.replies.len() == 1 && self.replies[0].frame.kind == Kind::Done;
            Ok(holds_back || self.send_replies(&mut *link, target)? | took)
        });
        self.link = outcome.is_ok().then_some(link);
        outcome.unwrap_or_else(|error| {
            log::debug!("closing inbound session {}: {error}", self.slot);
            self.close(target);
            true
        })
    }

    fn take_requests(&mut self, link: &mut dyn Link, target: &mut Target) -> Result<bool> {
        let (first, mut took_payload, mut bytes) = (self.taken, false, 0);
        loop {
            if let Some(incoming) = &mut self.incoming {
                let (took, is_whole) = target.take_in(link, incoming)?;
                took_payload |= took;
                if !is_whole {
                    break;
                }
                target.end(self.incoming.take());
                self.taken += 1;
            }
            // One place is kept for the reply that covers the rest.
            if self.replies.len() >= REPLIES - 1 || bytes >= BYTES_PER_PASS || self.taken - first >= FRAMES_PER_PASS {
                break;
            }
            let frames = link.arrived()?;
            let Some(&frame) = frames.first() else { break };
            if let values @ 1.. = self.write_values(frames, target) {
                link.take(values);
                self.taken += values as u64;
                continue;
            }
            if !self.carry_out(&frame, target)? {
                break;
            }
            link.take(1);
            bytes += frame.payload_len();
            self.taken += u64::from(self.incoming.is_none());
        }
        if self.covered < self.taken && self.replies.len() < REPLIES {
            self.queue(Frame::reply(Kind::Done, self.taken), None, target);
        }
        Ok(took_payload || self.taken != first || self.incoming.is_some() && bytes != 0)
    }

    fn queue(&mut self, frame: Frame, buffer: Option<(u64, u64)>, target: &Target) {
        self.covered = frame.position;
        self.replies.push_back(Reply { frame, mark: target.written(), buffer });
    }

    /// Carries out the sound values for one channel and region with which `frames` begin, and returns their count.
    #[inline]
    fn write_values(&self, frames: &[Frame], target: &mut Target) -> usize {
        let Frame { kind: Kind::Value, channel, region, .. } = frames[0] else { return 0 };
        let is_sound = self.failed.get(usize::from(channel)) == Some(&false);
        let Some(window) = target.regions.for_peer(self.slot, region).filter(|_| is_sound) else { return 0 };
        let values = frames.iter().map_while(|frame| {
            let is_alike = frame.kind == Kind::Value && frame.channel == channel && frame.region == region;
            Some((window.offset(frame.position, frame.size).filter(|_| is_alike)?, frame.value, frame.size as u32))
        });
        // SAFETY: the window checks each range.
        unsafe { target.write_values(window.start, values) }
    }

    /// Returns false, having done nothing, if there is no room for the request yet.
    #[inline(always)]
    fn carry_out(&mut self, frame: &Frame, target: &mut Target) -> Result<bool> {
        let op = match frame.kind {
            Kind::Put | Kind::Value | Kind::Get => None,
            Kind::Set => Some(AtomicOp::Set),
            Kind::Add | Kind::FetchAdd => Some(AtomicOp::Add),
            Kind::CompareSwap => Some(AtomicOp::CompareSwap),
            reply => return Err(Error::new(Status::PeerLost, format_args!("the peer sent {reply:?} as a request"))),
        };
        let Some(failed) = self.failed.get_mut(usize::from(frame.channel)) else {
            return Err(Error::new(Status::PeerLost, format_args!("the peer has no channel {}", frame.channel)));
        };
        let bytes = if op.is_some() { 8 } else { frame.size };
        let place =
            target.regions.for_peer(self.slot, frame.region).and_then(|window| window.place(frame.position, bytes));
        let place = place.filter(|_| !*failed && (op.is_none() || frame.position.is_multiple_of(8)));
        if place.is_none() && !std::mem::replace(failed, true) {
            self.queue(Frame { channel: frame.channel, ..Frame::reply(Kind::Refused, self.taken + 1) }, None, target);
        }
        if frame.kind == Kind::Put {
            self.incoming = Some(target.begin(place, frame.payload_len()));
            return Ok(true);
        }
        let Some(place) = place else { return Ok(true) };
        match (frame.kind, op) {
            // A sound one comes here only if `write_values` had no room for it.
            (Kind::Value, _) => return Ok(false),
            (Kind::Set | Kind::Add, Some(op)) => return Ok(target.update(place, op, frame.value, 0, 0)),
            _ => {}
        }

        let Some(buffer) = (self.buffers_held < target.replies.cap).then(|| target.replies.take()).flatten() else {
            return Ok(false);
        };
        let (kind, answer) = match op {
            Some(op) => (Kind::Old, target.update(place, op, frame.value, frame.size, buffer).then_some(buffer)),
            None => (Kind::Data, target.read(place, bytes as usize, buffer)),
        };
        let Some(answer) = answer else {
            target.replies.give_back(buffer);
            return Ok(false);
        };
        self.buffers_held += 1;
        self.queue(Frame { size: bytes, ..Frame::reply(kind, self.taken + 1) }, Some((buffer, answer)), target);
        Ok(true)
    }

    fn send_replies(&mut self, link: &mut dyn Link, target: &mut Target) -> Result<bool> {
        let (first, applied) = (self.replies_sent, target.applied());
        while link.room() > 0
            && let Some(Reply { mut frame, buffer, .. }) = self.replies.pop_front_if(|reply| reply.mark <= applied)
        {
            if frame.kind == Kind::Done && self.replies.front().is_some_and(|next| next.mark <= applied) {
                continue;
            }
            let answer = buffer.map_or(0, |(_, answer)| answer);
            // SAFETY: the inbox is past the entry that filled the buffer, which is kept until the link is done with it.
            unsafe {
                if frame.kind == Kind::Old {
                    frame.value = (answer as *const u64).read();
                }
                link.send(&frame, answer as *const u8);
            }
            self.replies_sent += 1;
            self.lent.extend(buffer.map(|(buffer, _)| (self.replies_sent, buffer)));
        }
        let gone = link.flush()?;
        while let Some((_, buffer)) = self.lent.pop_front_if(|(count, _)| *count <= gone) {
            target.replies.give_back(buffer);
            self.buffers_held -= 1;
        }
        Ok(self.replies_sent != first)
    }
}
