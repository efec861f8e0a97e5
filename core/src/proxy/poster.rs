//! The poster's end of a session on the `verbs` path: it hands what its queues hold to a NIC.

use peal_device::internals::wqe::{Header, Operands, Request, Syndrome};

use super::channel::Channel;
use super::initiator::{Reporter, Trouble};
use super::outgoing::Outgoing;
use super::regions::Regions;
use super::target::Target;
use crate::plane::ConsumerEnd;
use crate::verbs::abi::Segment;
use crate::verbs::{Local, Outcome, Sender, Writes};
use crate::{Error, Result, Status};

/// What a chain finishes: the requests of this channel below this index.
#[derive(Default)]
pub(crate) struct Progress {
    channel: usize,
    finishes: u32,
}

type Refusal = (Syndrome, &'static str);

pub(super) struct Poster {
    /// `None` once the peer is lost.
    sender: Option<Box<Sender<Progress>>>,
    channels: Vec<Channel>,
    /// By channel.
    writes: Vec<Writes>,
    /// The channel that goes first, so that of those which share a queue pair none starves.
    turn: usize,
    report: Reporter,
}

/// The host's and the GPU's channels of one number share a queue pair, as do ours if the peer has fewer.
fn lane_of(channel: &Channel, sender: &Sender<Progress>) -> usize {
    channel.end.channel() as usize % sender.lanes()
}

impl Poster {
    pub fn new(sender: Box<Sender<Progress>>, ends: Vec<ConsumerEnd>, start: u32, report: Reporter) -> Self {
        let writes = vec![Writes::default(); ends.len()];
        let channels = ends.into_iter().map(|end| Channel::new(end, start)).collect();
        Self { sender: Some(sender), channels, writes, turn: 0, report }
    }

    fn fail(&mut self, number: usize, (syndrome, why): Refusal) {
        self.channels[number].fail(syndrome, why, &self.report);
    }

    /// Posts one chain for each channel that has requests. Returns whether there was any.
    fn post(&mut self, sender: &mut Sender<Progress>, regions: &Regions) -> Result<bool> {
        let (first, mut posted) = (self.turn, false);
        for number in (first..self.channels.len()).chain(0..first) {
            let channel = &mut self.channels[number];
            if !channel.has_request() {
                continue;
            } else if channel.has_failed {
                channel.discard();
                continue;
            }
            let lane = lane_of(channel, sender);
            if !sender.has_room(lane) {
                continue;
            }
            let mut added = Ok(true);
            while added == Ok(true) && sender.has_room(lane) && channel.has_request() {
                added = add_piece(channel, &mut self.writes[number], sender, regions);
            }
            if sender.post(lane, Progress { channel: number, finishes: channel.next })? {
                (self.turn, posted) = ((number + 1) % self.channels.len(), true);
            }
            added.err().into_iter().for_each(|refusal| self.fail(number, refusal));
        }
        Ok(posted)
    }

    fn finish(&self, Progress { channel, finishes }: Progress) {
        if !self.channels[channel].has_failed {
            self.channels[channel].end.completion().complete(finishes);
        }
    }

    /// Passes the NIC's completions on, and returns whether there were any. It fails if the peer is lost, as `loss` or
    /// the NIC says.
    fn complete(&mut self, sender: &mut Sender<Progress>, mut loss: Option<Error>) -> Result<bool> {
        let before = sender.progress();
        while let Some(outcome) = sender.poll()? {
            match outcome {
                Outcome::Finished(progress) => self.finish(progress),
                Outcome::Lost(why) => _ = loss.get_or_insert_with(|| Error::new(Status::PeerLost, why)),
                Outcome::Failed { lane, syndrome, why } => {
                    let on_lane = self.channels.iter_mut().filter(|channel| lane_of(channel, sender) == lane);
                    on_lane.for_each(|channel| channel.fail(syndrome, why, &self.report));
                }
            }
        }
        let Some(loss) = loss else { return Ok(sender.progress() != before) };
        sender.take_acknowledged().for_each(|progress| self.finish(progress));
        Err(loss)
    }

    /// Makes one pass, which is the last if there is a `loss`.
    fn serve(&mut self, target: &mut Target, loss: Option<Error>) -> bool {
        let Some(mut sender) = self.sender.take() else {
            self.channels.iter_mut().for_each(Channel::discard);
            return false;
        };
        let posted = if loss.is_none() { self.post(&mut sender, &target.regions) } else { Ok(false) };
        let worked = posted.and_then(|posted| Ok(self.complete(&mut sender, loss)? | posted));
        self.sender = Some(sender);
        worked.unwrap_or_else(|error| {
            (self.report)(Trouble::Link(error));
            self.close(target);
            true
        })
    }
}

/// Adds as much of the channel's current request to the chain as one of the NIC's may hold. Returns false, having
/// added nothing, if it must wait for earlier writes.
#[inline]
fn add_piece(
    channel: &mut Channel,
    writes: &mut Writes,
    sender: &mut Sender<Progress>,
    regions: &Regions,
) -> Result<bool, Refusal> {
    let malformed = (Syndrome::LOCAL_OPERATION, "the queue holds a malformed request");
    let Request { header, operands } = channel.request().ok_or(malformed)?;
    let lane = lane_of(channel, sender);
    if sender.must_wait(lane, &header, *writes) {
        return Ok(false);
    }
    let done = u64::from(channel.offset);
    let local = match operands {
        Operands::Buffer { address, key, bytes: total @ 1.. } => {
            let length = (total - channel.offset).min(sender.max_message());
            let found = regions.for_nic(channel.end.side().is_on_gpu(), key, address + done, length);
            channel.offset = (channel.offset + length) % total;
            found.map_err(|why| (Syndrome::LOCAL_PROTECTION, why))?
        }
        Operands::Inline { bytes: length @ 1.., .. } => {
            Local::Inline { bytes: channel.end.slot(channel.next).inline_data(), length }
        }
        Operands::Atomic { operand, compare, result_address, result_key } => {
            Local::Atomic { result: Segment { addr: result_address, length: 8, lkey: result_key }, operand, compare }
        }
        // Posters queue no empty transfer.
        _ => return Err(malformed),
    };
    // SAFETY: inline bytes are in the slot, which is not reused before its request completes.
    unsafe { sender.add(lane, &Header { remote_address: header.remote_address + done, ..header }, local, writes) };
    channel.next = channel.next.wrapping_add(u32::from(channel.offset == 0));
    Ok(true)
}

impl Outgoing for Poster {
    fn channels(&mut self) -> &mut [Channel] {
        &mut self.channels
    }

    fn is_in_flight(&self) -> bool {
        self.sender.as_ref().is_some_and(|sender| !sender.is_idle())
    }

    fn progress(&self) -> u32 {
        self.sender.as_ref().map_or(0, |sender| sender.progress())
    }

    fn end(&mut self, cause: Error, target: &mut Target) {
        self.serve(target, Some(cause));
    }

    fn close(&mut self, _: &mut Target) {
        // This stops the queue pairs, before any poster is told that its buffers are its own again.
        self.sender = None;
        self.channels.iter_mut().for_each(Channel::lose);
    }

    fn poll(&mut self, target: &mut Target) -> bool {
        self.serve(target, None)
    }
}
