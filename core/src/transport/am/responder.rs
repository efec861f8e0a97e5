//! The target's end of a session: it checks each request, carries it out, and replies once its effect is in place.
//!
//! A process may end as soon as it sees a signal, before any reply could be sent. So the signals of a pass are applied
//! at its end, once the `Accepted` frame is sure to reach the peer.

use std::os::fd::BorrowedFd;

use peal_device::internals::inbox::AtomicOp;

use super::payload::Payload;
use super::replies::Replies;
use super::updater::Updater;
use crate::proto::wire::frame::{Frame, FrameKind};
use crate::proxy::{ProxyTask, RegionAddr, ShardState};
use crate::sys::reserved::Fifo;
use crate::transport::link::Link;
use crate::{Error, Result, Status};

/// What one pass takes from one session before the others have their turn.
const FRAMES_PER_PASS: u64 = 512;
const BYTES_PER_PASS: usize = 256 << 10;
/// A longer put may not overtake pending signals, because it would delay them.
const PASSING_BYTES: u64 = 64 << 10;

/// A signal that has been checked, and waits to be applied. Its region is pinned.
struct PendingSignal {
    place: RegionAddr,
    op: AtomicOp,
    value: u64,
}

pub(super) struct Responder {
    /// `None` once the session has ended, while the inbox may still write to its reply buffers. It is dropped before
    /// the replies, which it reads.
    link: Option<Box<dyn Link>>,
    slot: u32,
    /// For each of the initiator's channels, whether a request of it was refused.
    failed: Vec<bool>,
    /// A put's payload, and its channel.
    incoming: Option<(Payload, u16)>,
    /// The count of requests that have been carried out, or are among the signals.
    taken: u64,
    signals: Fifo<PendingSignal>,
    updater: Updater,
    replies: Replies,
}

impl Responder {
    pub(super) fn new(link: Box<dyn Link>, slot: u32, channels: u32, reply_buffers: usize, updater: Updater) -> Self {
        Self {
            link: Some(link),
            slot,
            failed: vec![false; channels as usize],
            incoming: None,
            taken: 0,
            signals: Fifo::new(FRAMES_PER_PASS as usize),
            updater,
            replies: Replies::new(reply_buffers),
        }
    }
}

impl ProxyTask for Responder {
    fn close(&mut self, shard: &mut ShardState) {
        self.apply_last_signals(shard);
        if let Some(mut link) = self.link.take() {
            // Send any delayed acknowledgement. If the link no longer takes it, nobody is waiting for it.
            _ = self.replies.send(&mut *link, shard);
        }
        if let Some((mut payload, _)) = self.incoming.take() {
            payload.end(shard);
        }
        self.replies.discard(shard);
    }

    fn is_done(&self) -> bool {
        self.link.is_none()
    }

    fn is_idle(&mut self) -> bool {
        self.replies.is_empty()
            && match &self.link {
                Some(link) => self.incoming.is_none() && self.replies.covered == self.taken && link.is_idle(),
                None => self.signals.is_empty(),
            }
    }

    fn socket(&self) -> Option<BorrowedFd<'_>> {
        self.link.as_ref()?.socket()
    }

    fn socket_ready(&mut self) {
        if let Some(link) = &mut self.link {
            link.socket_ready();
        }
    }

    /// A session that breaks the protocol is closed.
    fn progress(&mut self, shard: &mut ShardState, may_delay_ack: bool) -> bool {
        let Some(mut link) = self.link.take() else {
            self.replies.discard(shard);
            return self.apply_last_signals(shard);
        };
        let may_delay_ack = may_delay_ack && self.replies.is_empty();
        let took = self.take_requests(&mut *link, shard);
        link.end_receive();
        let outcome = took.and_then(|took| Ok(self.finish_pass(&mut *link, shard, may_delay_ack)? | took));
        self.link = outcome.is_ok().then_some(link);
        outcome.unwrap_or_else(|error| {
            log::debug!("closing inbound session {}: {error}", self.slot);
            self.close(shard);
            true
        })
    }
}

impl Responder {
    fn take_requests(&mut self, link: &mut dyn Link, shard: &mut ShardState) -> Result<bool> {
        let (first, mut took_payload, mut bytes) = (self.taken, false, 0);
        // Take no new request while signals from an earlier pass wait for the peer or the GPU: it would delay them
        // further.
        let most = if self.signals.is_empty() { FRAMES_PER_PASS } else { 0 };
        loop {
            if let Some((incoming, channel)) = &mut self.incoming {
                let (took, is_whole) = incoming.receive(link, shard)?;
                took_payload |= took;
                // A sender that stalls in a payload must not keep the region from ending.
                if !is_whole && self.signals.is_empty() && self.replies.room() > 0 && incoming.cut_off(shard) {
                    let channel = *channel;
                    self.refuse(channel, shard);
                }
                let Some((mut payload, _)) = self.incoming.take_if(|_| is_whole) else { break };
                payload.end(shard);
                self.taken += 1;
            }
            // Keep room for the `Done` reply that covers the rest.
            if self.replies.room() <= 1 || bytes >= BYTES_PER_PASS || self.taken - first >= most {
                break;
            }
            let frames = link.arrived()?;
            let Some(&frame) = frames.first() else { break };
            if frame.kind != FrameKind::Get && self.replies.reads_regions() {
                break;
            } else if let values @ 1.. = self.write_values(frames, shard) {
                link.take(values);
                self.taken += values as u64;
                continue;
            }
            if !self.carry_out(&frame, link, shard)? {
                break;
            }
            link.take(1);
            bytes += if frame.kind == FrameKind::Get { frame.size as usize } else { frame.payload_len() };
            self.taken += u64::from(self.incoming.is_none());
        }
        Ok(took_payload || self.taken != first || self.incoming.is_some() && bytes != 0)
    }

    /// Applies the signals if it may, and replies. Returns whether it did either.
    fn finish_pass(&mut self, link: &mut dyn Link, shard: &mut ShardState, may_delay_ack: bool) -> Result<bool> {
        let signalled = !self.signals.is_empty() && self.replies.accept(self.taken, link)? && self.apply_signals(shard);
        self.check_updater()?;
        if self.signals.is_empty() && self.replies.covered < self.taken && self.replies.room() > 0 {
            self.replies.queue(Frame::reply(FrameKind::Done, self.taken), None, shard);
        }
        if let Some(inbox) = &mut shard.inbox {
            inbox.publish();
        }
        let delays_ack = may_delay_ack && self.replies.is_one_acknowledgement();
        Ok(delays_ack && self.replies.accept(self.taken, link)? || self.replies.send(link, shard)? | signalled)
    }

    /// Applies as many as the inbox takes, and says whether that was any.
    fn apply_signals(&mut self, shard: &mut ShardState) -> bool {
        let before = self.signals.len();
        while let Some(signal) =
            self.signals.pop_if(|next| self.updater.update(shard, next.place, next.op, [next.value, 0], 0))
        {
            shard.regions.unpin(signal.place.region);
        }
        self.signals.len() != before
    }

    /// The same, for a session that has ended.
    fn apply_last_signals(&mut self, shard: &mut ShardState) -> bool {
        let has_applied = self.apply_signals(shard);
        if self.signals.is_empty() {
            self.updater.close(shard);
        }
        has_applied
    }

    fn check_updater(&self) -> Result<()> {
        self.updater.failure.clone().inspect(|error| log::error!("{error}")).map_or(Ok(()), Err)
    }

    /// Applies the leading `Value` frames that are valid and share one channel and region, and returns their count.
    #[inline]
    fn write_values(&self, frames: &[Frame], shard: &mut ShardState) -> usize {
        let Frame { kind: FrameKind::Value, channel, region, .. } = frames[0] else { return 0 };
        let is_sound = self.failed.get(usize::from(channel)) == Some(&false);
        let Some(window) = shard.regions.for_peer(self.slot, region, true).filter(|_| is_sound) else { return 0 };
        let values = frames.iter().map_while(|frame| {
            let is_alike = frame.kind == FrameKind::Value && frame.channel == channel && frame.region == region;
            Some((window.offset(frame.position, frame.size).filter(|_| is_alike)?, frame.value, frame.size as u32))
        });
        // SAFETY: the window checks each range.
        unsafe { shard.write_values(window.start, values) }
    }

    /// Fails the current request's channel, and tells the peer unless it had failed before.
    fn refuse(&mut self, channel: u16, shard: &ShardState) {
        if !std::mem::replace(&mut self.failed[usize::from(channel)], true) {
            self.replies.queue(Frame { channel, ..Frame::reply(FrameKind::Refused, self.taken + 1) }, None, shard);
        }
    }

    /// Returns false, having done nothing, if there is no room for the request yet.
    #[inline(always)]
    fn carry_out(&mut self, frame: &Frame, link: &mut dyn Link, shard: &mut ShardState) -> Result<bool> {
        let op = match frame.kind {
            FrameKind::Put | FrameKind::Value | FrameKind::Get => None,
            FrameKind::Set => Some(AtomicOp::Set),
            FrameKind::Add | FrameKind::FetchAdd => Some(AtomicOp::Add),
            FrameKind::CompareSwap => Some(AtomicOp::CompareSwap),
            reply => return Err(Error::new(Status::PeerLost, format_args!("the peer sent {reply:?} as a request"))),
        };
        let Some(&failed) = self.failed.get(usize::from(frame.channel)) else {
            return Err(Error::new(Status::PeerLost, format_args!("the peer has no channel {}", frame.channel)));
        };
        let bytes = if op.is_some() { 8 } else { frame.size };
        let window = shard.regions.for_peer(self.slot, frame.region, frame.kind != FrameKind::Get);
        let place = window.and_then(|window| window.place(frame.position, bytes));
        let place = place.filter(|_| !failed && (op.is_none() || frame.position.is_multiple_of(8)));
        // With no signal pending, an unfinished update is this request's, and goes on even if its region has begun to end.
        let place = self.updater.unfinished().filter(|_| self.signals.is_empty()).or(place);
        // A reply says that all earlier requests have finished, so only a request with no reply of its own may overtake
        // signals.
        let passes = matches!(frame.kind, FrameKind::Put | FrameKind::Set | FrameKind::Add) && bytes <= PASSING_BYTES;
        if !(self.signals.is_empty() || passes && place.is_some()) {
            return Ok(false);
        }
        if place.is_none() {
            self.refuse(frame.channel, shard);
        }
        if frame.kind == FrameKind::Put {
            self.incoming = Some((Payload::begin(place, frame.payload_len(), shard), frame.channel));
            return Ok(true);
        }
        let Some(place) = place else { return Ok(true) };
        match (frame.kind, op) {
            // A valid value comes here only if `write_values` had no room for it.
            (FrameKind::Value, _) => return Ok(false),
            // Send earlier gets' data first: this process may exit as soon as it sees the signal.
            (FrameKind::Set | FrameKind::Add, _) if self.replies.has_answers() => return Ok(false),
            (FrameKind::Set | FrameKind::Add, Some(op)) => {
                shard.regions.pin(place.region);
                self.signals.push(PendingSignal { place, op, value: frame.value });
                return Ok(true);
            }
            _ => {}
        }

        let Some(mut buffer) = self.replies.take_buffer(link, &mut shard.replies) else { return Ok(false) };
        let reply = Frame::reply(if op.is_some() { FrameKind::Old } else { FrameKind::Data }, self.taken + 1);
        let reply = Frame { size: bytes, ..reply };
        if op.is_none() && place.at.cpu != 0 {
            // SAFETY: the range is checked. No region ends during a pass, and this one ends by sending its replies or
            // dropping its link.
            match unsafe { self.replies.send_from_region((reply, place.at.cpu), buffer, link, shard) } {
                Some(unused) => buffer = unused,
                None => return Ok(true),
            }
        }
        let answer = buffer.pooled.and_then(|to| match op {
            Some(op) => self.updater.update(shard, place, op, [frame.value, frame.size], to).then_some(to),
            None => shard.read(place, bytes as usize, to),
        });
        let Some(answer) = answer else {
            self.replies.give_back(buffer, &mut shard.replies);
            return self.check_updater().map(|()| false);
        };
        self.replies.queue(reply, Some((buffer, answer)), shard);
        Ok(true)
    }
}
