//! The poster's end of a session on the `verbs` path: it hands what its queues hold to a NIC.

use peal_device::internals::wqe::{Header, Operands, Syndrome, Wqe};

use super::sender::{ChainOutcome, ChainSender, Local, Writes};
use crate::proxy::region_table::RegionTable;
use crate::proxy::shard_state::ShardState;
use crate::proxy::sq_reader::SqReader;
use crate::proxy::task::ProxyTask;
use crate::queues::ConsumerEnd;
use crate::sys::ibverbs::abi::Segment;
use crate::transport::am::initiator::{AsyncError, ErrorSink};
use crate::{Error, Result, Status};

/// What a chain finishes: the requests of this channel below this index.
#[derive(Default)]
pub(crate) struct ChainTag {
    channel: usize,
    finishes: u32,
}

type Refusal = (Syndrome, &'static str);

pub(crate) struct VerbsTask {
    /// `None` once the peer is lost.
    sender: Option<Box<ChainSender<ChainTag>>>,
    channels: Vec<SqReader>,
    /// By channel.
    writes: Vec<Writes>,
    /// The channel that goes first, so that of those which share a queue pair none starves.
    turn: usize,
    report: ErrorSink,
}

/// The host's and the GPU's channels of one number share a queue pair, as do ours if the peer has fewer.
fn qp_of(channel: &SqReader, sender: &ChainSender<ChainTag>) -> usize {
    channel.end.channel() as usize % sender.qps()
}

impl VerbsTask {
    pub fn new(sender: Box<ChainSender<ChainTag>>, ends: Vec<ConsumerEnd>, start: u32, report: ErrorSink) -> Self {
        let writes = vec![Writes::default(); ends.len()];
        let channels = ends.into_iter().map(|end| SqReader::new(end, start)).collect();
        Self { sender: Some(sender), channels, writes, turn: 0, report }
    }

    fn fail(&mut self, number: usize, (syndrome, why): Refusal) {
        self.channels[number].fail(syndrome, why, &self.report);
    }

    /// Posts one chain for each channel that has requests. Returns whether there was any.
    fn post(&mut self, sender: &mut ChainSender<ChainTag>, regions: &RegionTable) -> Result<bool> {
        let (first, mut posted) = (self.turn, false);
        for number in (first..self.channels.len()).chain(0..first) {
            let channel = &mut self.channels[number];
            if !channel.has_request() {
                continue;
            } else if channel.has_failed {
                channel.discard();
                continue;
            }
            let qp = qp_of(channel, sender);
            if !sender.has_room(qp) {
                continue;
            }
            let mut added = Ok(true);
            while added == Ok(true) && sender.has_room(qp) && channel.has_request() {
                added = add_piece(channel, &mut self.writes[number], sender, regions);
            }
            if sender.post(qp, ChainTag { channel: number, finishes: channel.next })? {
                (self.turn, posted) = ((number + 1) % self.channels.len(), true);
            }
            added.err().into_iter().for_each(|refusal| self.fail(number, refusal));
        }
        Ok(posted)
    }

    fn finish(&self, ChainTag { channel, finishes }: ChainTag) {
        if !self.channels[channel].has_failed {
            self.channels[channel].end.completion().complete(finishes);
        }
    }

    /// Passes the NIC's completions on, and returns whether there were any. It fails if the peer is lost, as `loss` or
    /// the NIC says.
    fn complete(&mut self, sender: &mut ChainSender<ChainTag>, mut loss: Option<Error>) -> Result<bool> {
        let before = sender.progress();
        while let Some(outcome) = sender.poll()? {
            match outcome {
                ChainOutcome::Finished(progress) => self.finish(progress),
                ChainOutcome::Lost(why) => _ = loss.get_or_insert_with(|| Error::new(Status::PeerLost, why)),
                ChainOutcome::Failed { qp, syndrome, why } => {
                    let on_qp = self.channels.iter_mut().filter(|channel| qp_of(channel, sender) == qp);
                    on_qp.for_each(|channel| channel.fail(syndrome, why, &self.report));
                }
            }
        }
        let Some(loss) = loss else { return Ok(sender.progress() != before) };
        sender.take_acknowledged().for_each(|progress| self.finish(progress));
        Err(loss)
    }

    /// Makes one pass, which is the last if there is a `loss`.
    fn serve(&mut self, target: &mut ShardState, loss: Option<Error>) -> bool {
        let Some(mut sender) = self.sender.take() else {
            self.channels.iter_mut().for_each(SqReader::discard);
            return false;
        };
        let posted = if loss.is_none() { self.post(&mut sender, &target.regions) } else { Ok(false) };
        let worked = posted.and_then(|posted| Ok(self.complete(&mut sender, loss)? | posted));
        self.sender = Some(sender);
        worked.unwrap_or_else(|error| {
            (self.report)(AsyncError::Link(error));
            self.close(target);
            true
        })
    }
}

/// Adds as much of the channel's current request to the chain as one of the NIC's may hold. Returns false, having
/// added nothing, if it must wait for earlier writes.
#[inline]
fn add_piece(
    channel: &mut SqReader,
    writes: &mut Writes,
    sender: &mut ChainSender<ChainTag>,
    regions: &RegionTable,
) -> Result<bool, Refusal> {
    let malformed = (Syndrome::LOCAL_OPERATION, "the queue holds a malformed request");
    let Wqe { header, operands } = channel.request().ok_or(malformed)?;
    let qp = qp_of(channel, sender);
    if sender.must_wait(qp, &header, *writes) {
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
    unsafe { sender.add(qp, &Header { remote_address: header.remote_address + done, ..header }, local, writes) };
    channel.next = channel.next.wrapping_add(u32::from(channel.offset == 0));
    Ok(true)
}

impl ProxyTask for VerbsTask {
    fn channels(&mut self) -> &mut [SqReader] {
        &mut self.channels
    }

    fn is_in_flight(&self) -> bool {
        self.sender.as_ref().is_some_and(|sender| !sender.is_idle())
    }

    fn progress(&self) -> u32 {
        self.sender.as_ref().map_or(0, |sender| sender.progress())
    }

    fn end(&mut self, cause: Error, target: &mut ShardState) {
        self.serve(target, Some(cause));
    }

    fn close(&mut self, _: &mut ShardState) {
        // This stops the queue pairs, before any poster is told that its buffers are its own again.
        self.sender = None;
        self.channels.iter_mut().for_each(SqReader::lose);
    }

    fn poll(&mut self, target: &mut ShardState) -> bool {
        self.serve(target, None)
    }
}
