//! The initiator's end of a session: it sends its queues' WQEs as frames, and completes each once the target has
//! applied it.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use peal_device::internals::inbox::Mark;
use peal_device::internals::wqe::Syndrome;

use super::framing::{FrameResource, OutgoingFrame, take_piece, take_values};
use super::payload::Payload;
use crate::proto::wire::frame::{Frame, FrameKind};
use crate::proxy::{AsyncError, DEREGISTERED, ErrorSink, ProxyTask, ShardState, SqReader, publish_activity};
use crate::sys::reserved::Fifo;
use crate::sys::stopwatch::Stopwatch;
use crate::transport::link::{Link, RUN};
use crate::{Error, Result, Status};

const IN_FLIGHT: usize = 4096;
/// The most that one pass sends. Batches are short, because a queue's depth must cover a batch's whole round trip.
const FRAMES_PER_PASS: usize = 512;
const FRAMES_PER_TURN: usize = 256;
const BYTES_PER_PASS: u64 = 1 << 20;
/// Puts and gets wait in their queues while this many bytes are in flight, which bounds how long one channel waits
/// behind another. It is twice what Linux lets a socket have in flight by default.
const WINDOW_BYTES: u64 = 8 << 20;
/// How long a peer's last replies may take to come, and to be put in place, once its end is known.
const LAST_REPLIES: Duration = Duration::from_secs(1);

/// Consecutive frames of one channel. Only the last holds a resource.
struct InFlight {
    /// The session's frame count after the last of these.
    upto: u64,
    channel: u16,
    /// The index below which the channel's WQEs are finished when these frames are.
    finishes: u32,
    hold: FrameResource,
    /// What it takes of the window.
    bytes: u32,
    /// For a get: the inbox entry that puts its data in place.
    mark: Mark,
}

/// A peer that has ended, whose last replies still count.
struct Ending {
    cause: Error,
    /// Runs from the last reply.
    timeout: Stopwatch,
}

pub(super) struct Initiator {
    /// `None` once nothing more can be received.
    link: Option<Box<dyn Link>>,
    ending: Option<Ending>,
    channels: Vec<SqReader>,
    /// The channel that goes first, so that a full link starves none.
    turn: usize,
    in_flight: Fifo<InFlight>,
    bytes_in_flight: u64,
    /// How many of the batches in flight the link has finished reading.
    read_batches: usize,
    /// Counts of frames: those sent, those that the target has accepted, and those that it has finished.
    sent: u64,
    accepted: u64,
    answered: u64,
    /// Counts the polls in which something came from the peer.
    receive_count: u32,
    /// A get's data, and the count of frames that it answers.
    incoming: Option<(Payload, u64)>,
    /// Where a run of values is put together.
    run: [Frame; RUN],
    report: ErrorSink,
}

fn out_of_turn(frame: &Frame) -> Error {
    Error::new(Status::PeerLost, format_args!("the peer sent a {:?} frame that answers no request", frame.kind))
}

impl Initiator {
    pub(super) fn new(link: Box<dyn Link>, channels: Vec<SqReader>, report: ErrorSink) -> Self {
        let in_flight = Fifo::new(IN_FLIGHT);
        let run = [Frame::reply(FrameKind::Done, 0); RUN];
        Self {
            link: Some(link),
            ending: None,
            channels,
            turn: 0,
            in_flight,
            bytes_in_flight: 0,
            read_batches: 0,
            sent: 0,
            accepted: 0,
            answered: 0,
            receive_count: 0,
            incoming: None,
            run,
            report,
        }
    }
}

impl ProxyTask for Initiator {
    fn progress(&mut self, shard: &mut ShardState, _: bool) -> bool {
        let worked = self.poll(shard);
        let room_made = self.link.as_ref().map_or(0, |link| link.progress() as u32);
        publish_activity(&self.channels, self.receive_count.wrapping_add(room_made));
        worked
    }

    fn is_idle(&mut self) -> bool {
        self.in_flight.is_empty()
            && !self.channels.iter_mut().any(SqReader::has_request)
            && self.link.as_ref().is_none_or(|link| link.is_idle())
    }

    fn close(&mut self, shard: &mut ShardState) {
        (self.link, self.ending) = (None, None);
        if let Some((mut payload, _)) = self.incoming.take() {
            payload.end(shard);
        }
        self.channels.iter_mut().for_each(SqReader::lose);
        while let Some(batch) = self.in_flight.pop() {
            self.retire(batch, shard);
        }
    }

    fn peer_ended(&mut self, cause: Error, shard: &mut ShardState) {
        if self.link.is_some() {
            self.note_end(cause);
            self.poll(shard);
        }
    }

    fn send_queues(&mut self) -> &mut [SqReader] {
        &mut self.channels
    }

    fn socket(&self) -> Option<BorrowedFd<'_>> {
        self.link.as_ref()?.socket()
    }

    fn socket_ready(&mut self) {
        if let Some(link) = &mut self.link {
            link.socket_ready();
        }
    }
}

impl Initiator {
    fn poll(&mut self, shard: &mut ShardState) -> bool {
        if self.link.is_none() && self.ending.is_none() {
            self.channels.iter_mut().for_each(SqReader::discard);
            return false;
        }
        let sent = self.sent;
        let (gone, received) = self.exchange(shard);
        self.receive_count = self.receive_count.wrapping_add(received.into());
        let worked = self.complete(gone, shard) || received || sent != self.sent;
        let Some(ending) = &mut self.ending else { return worked };
        if worked {
            ending.timeout = Stopwatch::new(LAST_REPLIES);
        }
        // Without a link, only gets whose data is still in the inbox can finish.
        let may_finish = self.in_flight.first().is_some_and(|next| self.link.is_some() || next.upto <= self.answered);
        if may_finish && !ending.timeout.is_over() {
            return worked;
        }
        let cause = ending.cause.clone();
        self.drop_link();
        self.complete(self.sent, shard);
        (self.report)(AsyncError::Link(cause));
        self.close(shard);
        true
    }

    fn note_end(&mut self, cause: Error) {
        self.ending.get_or_insert_with(|| Ending { cause, timeout: Stopwatch::new(LAST_REPLIES) });
    }

    fn drop_link(&mut self) {
        self.link = None;
        self.answered = self.answered.max(self.accepted);
    }

    /// Sends and receives. Returns how many frames the link is done with, and whether anything came.
    fn exchange(&mut self, shard: &mut ShardState) -> (u64, bool) {
        let Some(mut link) = self.link.take() else { return (self.sent, false) };
        if self.ending.is_none() {
            self.send_requests(&mut *link, shard);
        }
        let (answered, flushed) = (self.answered, link.flush());
        if self.ending.is_some() || flushed.is_err() {
            // Replies that came before the peer ended can still be read, even if the poller has not reported them yet.
            link.socket_ready();
        }
        let taken = self.take_replies(&mut *link, shard);
        link.end_receive();
        let has_send_buffer = link.has_send_buffer();
        self.link = Some(link);
        let received = taken == Ok(true) || answered != self.answered;
        let is_over = taken.is_err() || flushed.is_err() && !received && self.incoming.is_none();
        match flushed.and_then(|gone| taken.map(|_| gone)) {
            Ok(gone) => {
                if has_send_buffer {
                    self.return_staging(gone);
                }
                return (gone, received);
            }
            Err(error) => self.note_end(error),
        }
        if is_over {
            self.drop_link();
        }
        // A broken link reads no more payloads.
        (self.sent, received)
    }

    /// Frees the chunks of the first `gone` frames. Waiting for the target's reply would keep each twice as long. A
    /// link with no send buffer does wait for it, which there gives a kernel's puts more bandwidth.
    fn return_staging(&mut self, gone: u64) {
        while let Some(batch) = self.in_flight.get_mut(self.read_batches).filter(|batch| batch.upto <= gone) {
            if let FrameResource::Chunk(chunk) = batch.hold {
                batch.hold = FrameResource::Nothing;
                self.channels[usize::from(batch.channel)].end.return_chunk(chunk);
            }
            self.read_batches += 1;
        }
    }

    fn fail(&mut self, number: usize, syndrome: Syndrome, why: &str) {
        self.channels[number].fail(syndrome, why, &self.report);
    }

    fn send_requests(&mut self, link: &mut dyn Link, shard: &mut ShardState) {
        let (first, started) = (self.turn, self.sent);
        for number in (first..self.channels.len()).chain(0..first) {
            let channel = &mut self.channels[number];
            if channel.has_failed {
                channel.discard();
            } else if channel.has_request() {
                let budget = FRAMES_PER_TURN.min(FRAMES_PER_PASS - (self.sent - started) as usize);
                let most = link.room().min(IN_FLIGHT - self.in_flight.len()).min(budget);
                if most == 0 || self.bytes_in_flight >= WINDOW_BYTES {
                    return;
                }
                self.send_run(number, most, link, shard);
                self.turn = (number + 1) % self.channels.len();
            }
        }
    }

    /// Sends up to `most` frames of one channel. Frames that hold no resource share a batch, and so one completion.
    fn send_run(&mut self, number: usize, most: usize, link: &mut dyn Link, shard: &mut ShardState) {
        let channel = &mut self.channels[number];
        let batch =
            |upto, finishes, hold, bytes| InFlight { upto, channel: number as u16, finishes, hold, bytes, mark: 0 };
        let (mut recorded, last, mut bytes, mut failure) = (self.sent, self.sent + most as u64, 0, None);
        while self.sent < last && bytes < BYTES_PER_PASS && failure.is_none() && channel.has_request() {
            let run = &mut self.run[..RUN.min((last - self.sent) as usize)];
            if let values @ 1.. = take_values(channel, number as u16, run) {
                link.send_all(&run[..values]);
                self.sent += values as u64;
                continue;
            }
            match take_piece(channel, number as u16, &mut shard.regions) {
                Ok(OutgoingFrame { frame, payload, hold }) => {
                    // SAFETY: the payload is in a slot, a chunk or a pinned region, all kept until the batch is
                    // retired.
                    unsafe { link.send(&frame, payload) };
                    let size = if matches!(frame.kind, FrameKind::Put | FrameKind::Get) { frame.size } else { 0 };
                    bytes += size;
                    channel.bytes += size;
                    self.sent += 1;
                    if !matches!(hold, FrameResource::Nothing) {
                        self.in_flight.push(batch(self.sent, channel.next, hold, size as u32));
                        self.bytes_in_flight += size;
                        recorded = self.sent;
                    }
                }
                Err(syndrome) => failure = Some(syndrome),
            }
        }
        if recorded != self.sent {
            self.in_flight.push(batch(self.sent, channel.next, FrameResource::Nothing, 0));
        }
        if let Some(syndrome) = failure {
            self.fail(number, syndrome, DEREGISTERED);
        }
    }

    fn batch_ending_at(&mut self, upto: u64) -> Option<&mut InFlight> {
        let index = self.in_flight.binary_search_by_key(&upto, |batch| batch.upto).ok()?;
        self.in_flight.get_mut(index)
    }

    /// Whether an unanswered frame before the `end`th needs a reply of its own. Those of a failed channel get none.
    fn passes_over_an_answer(&self, end: u64) -> bool {
        let first = self.in_flight.partition_point(|batch| batch.upto <= self.answered.max(self.accepted));
        self.in_flight[first..].iter().take_while(|batch| batch.upto < end).any(|batch| {
            matches!(batch.hold, FrameResource::GetDest(..) | FrameResource::Cell(_))
                && !self.channels[usize::from(batch.channel)].has_failed
        })
    }

    /// Returns whether it took any of a get's data.
    fn take_replies(&mut self, link: &mut dyn Link, shard: &mut ShardState) -> Result<bool> {
        let mut took_data = false;
        loop {
            if let Some((incoming, upto)) = &mut self.incoming {
                let ((took, is_whole), upto) = (incoming.receive(link, shard)?, *upto);
                took_data |= took;
                if !is_whole {
                    return Ok(took_data);
                }
                incoming.end(shard);
                self.incoming = None;
                if let Some(batch) = self.batch_ending_at(upto) {
                    batch.mark = shard.written();
                }
                self.answered = upto;
            }
            let Some(&frame) = link.arrived()?.first() else { return Ok(took_data) };
            link.take(1);
            let upto = frame.position;
            if upto <= self.answered || upto > self.sent {
                return Err(out_of_turn(&frame));
            }
            if self.passes_over_an_answer(upto + u64::from(matches!(frame.kind, FrameKind::Done | FrameKind::Accepted)))
            {
                return Err(Error::new(Status::PeerLost, "the peer passed over a get or an atomic without its answer"));
            }
            let awaited = self.batch_ending_at(upto).map(|batch| (usize::from(batch.channel), batch.hold));
            match (frame.kind, awaited) {
                (FrameKind::Done, _) => {}
                (FrameKind::Accepted, _) => {
                    self.accepted = upto;
                    continue;
                }
                (FrameKind::Data, Some((_, FrameResource::GetDest(place, bytes))))
                    if frame.size == u64::from(bytes) =>
                {
                    self.incoming = Some((Payload::begin(Some(place), bytes as usize, shard), upto));
                    continue;
                }
                (FrameKind::Old, Some((channel, FrameResource::Cell(cell)))) => {
                    self.channels[channel].end.set_result(cell, frame.value)
                }
                (FrameKind::Refused, _)
                    if usize::from(frame.channel) < self.channels.len()
                        && awaited.is_none_or(|(channel, _)| channel == usize::from(frame.channel)) =>
                {
                    let why = "the target refused a request: its region is gone, or does not hold that range";
                    self.fail(frame.channel.into(), Syndrome::REMOTE_ACCESS, why);
                }
                _ => return Err(out_of_turn(&frame)),
            }
            self.answered = upto;
        }
    }

    /// Retires the batches that the target has finished and the link no longer reads. Returns whether there were any.
    fn complete(&mut self, gone: u64, shard: &mut ShardState) -> bool {
        let (before, upto, applied) = (self.in_flight.len(), self.answered.min(gone), shard.applied());
        while let Some(batch) = self.in_flight.pop_if(|batch| batch.upto <= upto && batch.mark <= applied) {
            self.retire(batch, shard);
        }
        self.in_flight.len() != before
    }

    fn retire(&mut self, batch: InFlight, shard: &mut ShardState) {
        self.bytes_in_flight -= u64::from(batch.bytes);
        self.read_batches = self.read_batches.saturating_sub(1);
        let channel = &self.channels[usize::from(batch.channel)];
        match batch.hold {
            FrameResource::Chunk(chunk) => channel.end.return_chunk(chunk),
            FrameResource::Source(region) => shard.regions.unpin(region),
            FrameResource::GetDest(place, _) => shard.regions.unpin(place.region),
            FrameResource::Nothing | FrameResource::Cell(_) => {}
        }
        if !channel.has_failed {
            channel.end.completion().complete(batch.finishes);
        }
    }
}
