//! The initiator's end of a session on the `verbs` path: it turns the WQEs of its send queues into work requests.

use peal_device::internals::wqe::{Header, Operands, Syndrome, Wqe};

use super::sender::{ChainOutcome, ChainSender, Local, Writes, is_signal};
use crate::proxy::{
    AsyncError, DEREGISTERED, ErrorSink, ProxyTask, RegionPins, ShardState, SqReader, publish_activity,
};
use crate::sys::ibverbs::abi::Segment;
use crate::transport::ib::Rails;
use crate::{Error, Result, Status};

/// What a chain finishes: the WQEs of this channel below this index.
#[derive(Default)]
pub(crate) struct ChainTag {
    channel: usize,
    finishes: u32,
}

/// Why a WQE cannot be posted.
type BadWqe = (Syndrome, &'static str);

pub(crate) struct VerbsTask {
    /// By rail. It is empty once the peer is lost.
    senders: Vec<ChainSender<ChainTag>>,
    /// The index of each rail's memory domain.
    domains: Vec<usize>,
    /// By channel: its rail, and its QP among that rail's. The host's and the GPU's channels of one number share a QP.
    qps: Vec<(usize, usize)>,
    channels: Vec<SqReader>,
    /// By channel.
    writes: Vec<Writes>,
    /// The channel that goes first, so that of those which share a queue pair none starves.
    turn: usize,
    report: ErrorSink,
}

impl VerbsTask {
    pub fn new(
        senders: Vec<ChainSender<ChainTag>>,
        rails: &Rails,
        domains: Vec<usize>,
        channels: Vec<SqReader>,
        report: ErrorSink,
    ) -> Self {
        let qp_of = |channel: &SqReader| {
            let (number, rail) = (channel.end.channel(), rails.of_channel(channel.end.channel()));
            (rail, (0..number).filter(|&earlier| rails.of_channel(earlier) == rail).count())
        };
        let (qps, writes) = (channels.iter().map(qp_of).collect(), vec![Writes::default(); channels.len()]);
        Self { senders, domains, qps, channels, writes, turn: 0, report }
    }

    fn fail(&mut self, number: usize, (syndrome, why): BadWqe) {
        self.channels[number].fail(syndrome, why, &self.report);
    }

    /// Posts one chain for each channel that has requests. Returns whether there was any.
    fn post(&mut self, senders: &mut [ChainSender<ChainTag>], regions: &RegionPins) -> Result<bool> {
        let (first, mut posted) = (self.turn, false);
        for number in (first..self.channels.len()).chain(0..first) {
            let channel = &mut self.channels[number];
            if !channel.has_request() {
                continue;
            } else if channel.has_failed {
                channel.discard();
                continue;
            }
            let (rail, qp) = self.qps[number];
            let sender = &mut senders[rail];
            if !sender.has_room(qp) {
                continue;
            }
            let mut added = Ok(true);
            while added == Ok(true) && sender.has_room(qp) && channel.has_request() {
                added = add_piece(channel, &mut self.writes[number], (sender, qp), regions, self.domains[rail]);
            }
            if sender.post(qp, ChainTag { channel: number, finishes: channel.next })? {
                (self.turn, posted) = ((number + 1) % self.channels.len(), true);
            }
            if let Err(bad_wqe) = added {
                self.fail(number, bad_wqe);
            }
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
    fn complete(&mut self, senders: &mut [ChainSender<ChainTag>], mut loss: Option<Error>) -> Result<bool> {
        let mut has_progressed = false;
        for (rail, sender) in senders.iter_mut().enumerate() {
            let before = sender.progress();
            while let Some(outcome) = sender.poll()? {
                match outcome {
                    ChainOutcome::Finished(progress) => self.finish(progress),
                    ChainOutcome::Lost(why) => _ = loss.get_or_insert_with(|| Error::new(Status::PeerLost, why)),
                    ChainOutcome::Failed { qp, syndrome, why } => {
                        let on_qp = self.channels.iter_mut().zip(&self.qps).filter(|(_, its)| **its == (rail, qp));
                        on_qp.for_each(|(channel, _)| channel.fail(syndrome, why, &self.report));
                    }
                }
            }
            has_progressed |= sender.progress() != before;
        }
        let Some(loss) = loss else { return Ok(has_progressed) };
        senders.iter_mut().flat_map(ChainSender::take_acknowledged).for_each(|progress| self.finish(progress));
        Err(loss)
    }

    /// Makes one pass, which is the last if there is a `loss`.
    fn serve(&mut self, shard: &mut ShardState, loss: Option<Error>) -> bool {
        let mut senders = std::mem::take(&mut self.senders);
        if senders.is_empty() {
            self.channels.iter_mut().for_each(SqReader::discard);
            return false;
        }
        let posted = if loss.is_none() { self.post(&mut senders, &shard.regions) } else { Ok(false) };
        let worked = posted.and_then(|posted| Ok(self.complete(&mut senders, loss)? | posted));
        self.senders = senders;
        worked.unwrap_or_else(|error| {
            (self.report)(AsyncError::Link(error));
            self.close(shard);
            true
        })
    }
}

/// Adds as much of the channel's current WQE to the chain as one work request can hold. Returns false, having added
/// nothing, if the WQE must wait for earlier writes.
#[inline]
fn add_piece(
    channel: &mut SqReader,
    writes: &mut Writes,
    (sender, qp): (&mut ChainSender<ChainTag>, usize),
    regions: &RegionPins,
    domain: usize,
) -> Result<bool, BadWqe> {
    let malformed = (Syndrome::LOCAL_OPERATION, "the queue holds a malformed request");
    let Wqe { header, operands } = channel.request().ok_or(malformed)?;
    if sender.must_wait(qp, &header, *writes) {
        return Ok(false);
    }
    let done = u64::from(channel.offset);
    let local = match operands {
        Operands::Buffer { address, key, bytes: total @ 1.. } => {
            let length = (total - channel.offset).min(sender.max_message());
            let found = regions.for_wqe(channel.end.side().is_on_gpu(), key, address + done, length.into());
            channel.offset = (channel.offset + length) % total;
            // The NIC checks the lkey again, so the region needs no pin.
            let (place, lkeys) = found.ok_or((Syndrome::LOCAL_PROTECTION, DEREGISTERED))?;
            let unregistered =
                "a request names a local region that the NIC could not register; PEAL_VERBS=no avoids it";
            let lkey = *lkeys.get(domain).ok_or((Syndrome::LOCAL_PROTECTION, unregistered))?;
            let segment = Segment { addr: place.at.for_threads(false), length, lkey };
            Local::Registered { segment, in_gpu: place.at.cpu == 0 }
        }
        Operands::Inline { bytes: length @ 1.., .. } => {
            Local::Inline { bytes: channel.end.slot(channel.next).inline_data(), length }
        }
        Operands::Atomic { operand, compare, result_address, result_key } => {
            Local::Atomic { result: Segment { addr: result_address, length: 8, lkey: result_key }, operand, compare }
        }
        // No post writes a WQE for an empty transfer.
        _ => return Err(malformed),
    };
    channel.bytes += match local {
        Local::Registered { segment, .. } => segment.length.into(),
        Local::Inline { length, .. } if !is_signal(&header) => length.into(),
        _ => 0,
    };
    // SAFETY: inline bytes are in the slot, which is not reused before its request completes.
    unsafe { sender.add(qp, &Header { remote_address: header.remote_address + done, ..header }, local, writes) };
    channel.next = channel.next.wrapping_add(u32::from(channel.offset == 0));
    Ok(true)
}

impl ProxyTask for VerbsTask {
    fn progress(&mut self, shard: &mut ShardState, _: bool) -> bool {
        let worked = self.serve(shard, None);
        publish_activity(&self.channels, self.senders.iter_mut().map(ChainSender::activity).fold(0, u32::wrapping_add));
        worked
    }

    fn is_idle(&mut self) -> bool {
        self.senders.iter().all(ChainSender::is_idle) && !self.channels.iter_mut().any(SqReader::has_request)
    }

    fn close(&mut self, _: &mut ShardState) {
        // This stops the QPs, before any posting thread is told that its buffers are its own again.
        self.senders.clear();
        self.channels.iter_mut().for_each(SqReader::lose);
    }

    fn peer_ended(&mut self, cause: Error, shard: &mut ShardState) {
        self.serve(shard, Some(cause));
    }

    fn send_queues(&mut self) -> &mut [SqReader] {
        &mut self.channels
    }
}
