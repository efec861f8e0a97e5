//! The poster's end of a session: it sends what its queues hold, and completes each request when the target has.

use std::collections::VecDeque;

use peal_device::internals::inbox::Mark;
use peal_device::internals::wqe::Syndrome;

use super::channel::{Channel, Hold, Piece};
use super::link::{Link, RUN};
use super::outgoing::Outgoing;
use super::regions::DEREGISTERED;
use super::target::{Incoming, Target};
use crate::plane::ConsumerEnd;
use crate::wire::frame::{Frame, Kind};
use crate::{Error, Result, Status};

const IN_FLIGHT: usize = 4096;
/// What one pass sends. A queue's depth must cover the time round the whole path, so batches are kept short.
const FRAMES_PER_PASS: usize = 512;
const FRAMES_PER_TURN: usize = 256;
const BYTES_PER_PASS: u64 = 1 << 20;

/// What went wrong in a session.
pub(crate) enum Trouble<'a> {
    /// This queue's channel failed.
    Channel(&'a ConsumerEnd, Error),
    /// The link did.
    Link(Error),
}

/// Hears of trouble before any poster can. It runs under the proxy's lock, so it must not wait.
pub(crate) type Reporter = Box<dyn Fn(Trouble) + Send>;

/// Frames in a row from one channel. Only the last holds anything.
struct Flight {
    /// The count of frames up to and with these.
    upto: u64,
    channel: u16,
    /// The index below which the channel's requests are finished when these are.
    finishes: u32,
    hold: Hold,
    /// For a get: the inbox entry that puts its data in place.
    mark: Mark,
}

pub(crate) struct Initiator {
    /// `None` once the peer is lost.
    link: Option<Box<dyn Link>>,
    channels: Vec<Channel>,
    /// The channel that goes first, so that a full link starves none.
    turn: usize,
    flights: VecDeque<Flight>,
    /// Counts of frames: those sent, and those that the target has finished.
    sent: u64,
    answered: u64,
    /// A get's data, and the count of frames that it answers.
    incoming: Option<(Incoming, u64)>,
    /// Where a run of values is put together.
    run: [Frame; RUN],
    report: Reporter,
}

fn out_of_turn(frame: &Frame) -> Error {
    Error::new(Status::PeerLost, format_args!("the peer sent a {:?} frame that answers no request", frame.kind))
}

impl Initiator {
    pub(super) fn new(link: Box<dyn Link>, ends: Vec<ConsumerEnd>, start: u32, report: Reporter) -> Self {
        let channels = ends.into_iter().map(|end| Channel::new(end, start)).collect();
        let flights = VecDeque::with_capacity(IN_FLIGHT);
        let run = [Frame::reply(Kind::Done, 0); RUN];
        Self { link: Some(link), channels, turn: 0, flights, sent: 0, answered: 0, incoming: None, run, report }
    }
}

impl Outgoing for Initiator {
    fn channels(&mut self) -> &mut [Channel] {
        &mut self.channels
    }

    fn is_in_flight(&self) -> bool {
        !self.flights.is_empty()
    }

    fn is_quiet(&mut self) -> bool {
        self.is_idle() && self.link.as_ref().is_none_or(|link| link.is_quiet())
    }

    fn wake(&mut self) {
        self.link.iter_mut().for_each(|link| link.wake());
    }

    fn close(&mut self, target: &mut Target) {
        self.link = None;
        target.end(self.incoming.take().map(|(incoming, _)| incoming));
        self.channels.iter_mut().for_each(Channel::lose);
        while let Some(flight) = self.flights.pop_front() {
            self.land(flight, target);
        }
    }

    fn poll(&mut self, target: &mut Target) -> bool {
        let Some(mut link) = self.link.take() else {
            self.channels.iter_mut().for_each(Channel::discard);
            return false;
        };
        let before = (self.sent, self.answered);
        self.send_requests(&mut *link, target);
        let outcome = link.flush().and_then(|gone| Ok((gone, self.take_replies(&mut *link, target)?)));
        link.rest();
        self.link = Some(link);
        match outcome {
            Ok((gone, took_data)) => self.complete(gone, target) || took_data || before != (self.sent, self.answered),
            Err(error) => {
                self.complete(self.answered, target);
                (self.report)(Trouble::Link(error));
                self.close(target);
                true
            }
        }
    }
}

impl Initiator {
    fn fail(&mut self, number: usize, syndrome: Syndrome, why: &str) {
        self.channels[number].fail(syndrome, why, &self.report);
    }

    fn send_requests(&mut self, link: &mut dyn Link, target: &mut Target) {
        let (first, started) = (self.turn, self.sent);
        for number in (first..self.channels.len()).chain(0..first) {
            let channel = &mut self.channels[number];
            if channel.has_failed {
                channel.discard();
            } else if channel.has_request() {
                let budget = FRAMES_PER_TURN.min(FRAMES_PER_PASS - (self.sent - started) as usize);
                let most = link.room().min(IN_FLIGHT - self.flights.len()).min(budget);
                if most == 0 {
                    return;
                }
                self.send_run(number, most, link, target);
                self.turn = (number + 1) % self.channels.len();
            }
        }
    }

    /// Sends up to `most` frames of one channel. Those that hold nothing share a flight, and so a completion.
    fn send_run(&mut self, number: usize, most: usize, link: &mut dyn Link, target: &mut Target) {
        let channel = &mut self.channels[number];
        let flight = |upto, finishes, hold| Flight { upto, channel: number as u16, finishes, hold, mark: 0 };
        let (mut recorded, last, mut bytes, mut failure) = (self.sent, self.sent + most as u64, 0, None);
        while self.sent < last && bytes < BYTES_PER_PASS && failure.is_none() && channel.has_request() {
            let run = &mut self.run[..RUN.min((last - self.sent) as usize)];
            if let values @ 1.. = channel.take_values(number as u16, run) {
                link.send_all(&run[..values]);
                self.sent += values as u64;
                continue;
            }
            match channel.take_piece(number as u16, &mut target.regions) {
                Ok(Piece { frame, payload, hold }) => {
                    // SAFETY: the payload is in a slot, a chunk or a pinned region, all kept until the flight lands.
                    unsafe { link.send(&frame, payload) };
                    bytes += frame.payload_len() as u64;
                    self.sent += 1;
                    if !matches!(hold, Hold::Nothing) {
                        self.flights.push_back(flight(self.sent, channel.next, hold));
                        recorded = self.sent;
                    }
                }
                Err(syndrome) => failure = Some(syndrome),
            }
        }
        if recorded != self.sent {
            self.flights.push_back(flight(self.sent, channel.next, Hold::Nothing));
        }
        failure.into_iter().for_each(|syndrome| self.fail(number, syndrome, DEREGISTERED));
    }

    fn flight_ending_at(&mut self, upto: u64) -> Option<&mut Flight> {
        let index = self.flights.binary_search_by_key(&upto, |flight| flight.upto).ok()?;
        self.flights.get_mut(index)
    }

    /// Whether an unanswered frame before the `end`th needs a reply of its own. Those of a failed channel get none.
    fn passes_over_an_answer(&self, end: u64) -> bool {
        let first = self.flights.partition_point(|flight| flight.upto <= self.answered);
        self.flights.range(first..).take_while(|flight| flight.upto < end).any(|flight| {
            matches!(flight.hold, Hold::Landing(..) | Hold::Cell(_))
                && !self.channels[usize::from(flight.channel)].has_failed
        })
    }

    /// Returns whether it took any of a get's data.
    fn take_replies(&mut self, link: &mut dyn Link, target: &mut Target) -> Result<bool> {
        let mut took_data = false;
        loop {
            if let Some((incoming, upto)) = &mut self.incoming {
                let ((took, is_whole), upto) = (target.take_in(link, incoming)?, *upto);
                took_data |= took;
                if !is_whole {
                    return Ok(took_data);
                }
                target.end(self.incoming.take().map(|(incoming, _)| incoming));
                self.flight_ending_at(upto).into_iter().for_each(|flight| flight.mark = target.written());
                self.answered = upto;
            }
            let Some(&frame) = link.arrived()?.first() else { return Ok(took_data) };
            link.take(1);
            let upto = frame.position;
            if upto <= self.answered || upto > self.sent {
                return Err(out_of_turn(&frame));
            }
            if self.passes_over_an_answer(upto + u64::from(frame.kind == Kind::Done)) {
                return Err(Error::new(Status::PeerLost, "the peer passed over a get or an atomic without its answer"));
            }
            let awaited = self.flight_ending_at(upto).map(|flight| (usize::from(flight.channel), flight.hold));
            match (frame.kind, awaited) {
                (Kind::Done, _) => {}
                (Kind::Data, Some((_, Hold::Landing(place, bytes)))) if frame.size == u64::from(bytes) => {
                    self.incoming = Some((target.begin(Some(place), bytes as usize), upto));
                    continue;
                }
                (Kind::Old, Some((channel, Hold::Cell(cell)))) => {
                    self.channels[channel].end.set_result(cell, frame.value)
                }
                (Kind::Refused, _)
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

    /// Lands the flights that the target has finished and the link no longer reads. Returns whether there were any.
    fn complete(&mut self, gone: u64, target: &mut Target) -> bool {
        let (before, upto, applied) = (self.flights.len(), self.answered.min(gone), target.applied());
        while let Some(flight) = self.flights.pop_front_if(|flight| flight.upto <= upto && flight.mark <= applied) {
            self.land(flight, target);
        }
        self.flights.len() != before
    }

    fn land(&self, flight: Flight, target: &mut Target) {
        let channel = &self.channels[usize::from(flight.channel)];
        match flight.hold {
            Hold::Chunk(chunk) => channel.end.return_chunk(chunk),
            Hold::Source(region) => target.regions.unpin(region),
            Hold::Landing(place, _) => target.regions.unpin(place.region),
            Hold::Nothing | Hold::Cell(_) => {}
        }
        if !channel.has_failed {
            channel.end.completion().complete(flight.finishes);
        }
    }
}
