//! The initiator's end of a session: it chains work requests, and adds the flush reads that make them visible.
//!
//! A NIC acknowledges a write before the bytes have crossed PCIe, and writes to host and to GPU memory take different
//! PCIe routes. A later RDMA READ of the same memory flushes them. So a chain is followed by a read of the flush buffer
//! in each kind of memory that it wrote, and their completion means that the whole chain is visible.
//!
//! Under adaptive routing, reads and writes can pass earlier writes, and the fence flag does not wait for writes. Only
//! atomics stay behind them. So those reads, and a signal that is a write, are posted only once the writes have
//! completed.

use std::collections::VecDeque;
use std::thread;
use std::time::{Duration, Instant};

use peal_device::internals::wqe::{Header, Opcode, Syndrome, WqeFlags};

use super::qp_set::{DEPTH, QpSet};
use crate::proto::error::Attempt;
use crate::sys::ibverbs::abi;
use crate::transport::ib::{Access, ConnFlags, ConnInfo, FlushBuffer, RailInfo, no_answer};
use crate::{Error, Result, Status};

/// Set in a request's remote address if that is in GPU memory. No address of a process has this bit.
pub(crate) const IN_GPU: u64 = 1 << 63;

const CHAIN: usize = 64;
/// The most flush requests that end or follow a chain.
const CLOSING: usize = 3;
/// A chain ends at this many bytes, so that a slow link still frees room in the queue often.
const CHAIN_BYTES: u64 = 4 << 20;
/// How often a link that is silent, but that the NIC has not given up on, counts as progress in each of its tries.
const BEATS_PER_TRY: u32 = 4;

/// Whether a WQE is a signal or an atomic, as opposed to a put or a get.
pub(crate) fn is_signal(header: &Header) -> bool {
    header.flags.intersects(WqeFlags::FENCE | WqeFlags::STRONG_ORDER)
}

/// The local end of a request.
#[derive(Clone, Copy)]
pub(crate) enum Local {
    Registered { segment: abi::Segment, in_gpu: bool },
    Inline { bytes: *const u8, length: u32 },
    Atomic { result: abi::Segment, operand: u64, compare: u64 },
}

/// A flag for each kind of the peer's memory: the host's, then the GPU's.
type TargetKinds = [bool; 2];

/// Keeps one channel's signals behind its data. For each kind of the peer's memory, it holds how many of the QP's
/// chains must complete before all the channel's writes there have.
#[derive(Clone, Copy, Default)]
pub(crate) struct Writes([u64; 2]);

/// What became of a chain.
pub(crate) enum ChainOutcome<T> {
    /// All of the chain that was posted with this tag is visible.
    Finished(T),
    /// The peer is gone.
    Lost(&'static str),
    /// This queue pair has failed, and with it its chains.
    Failed { qp: usize, syndrome: Syndrome, why: &'static str },
}

/// A chain that is under way.
struct Chain<T> {
    tag: T,
    /// The send queue entries that it takes, with its flush reads.
    length: usize,
    written: TargetKinds,
    is_visible: bool,
}

/// The state of one queue pair. Its chains are numbered from 0.
struct QpState<T> {
    chains: VecDeque<Chain<T>>,
    /// Counts of chains: those whose outcome has been taken, and those that have completed apart from their flush
    /// reads.
    retired: u64,
    completed: u64,
    /// For each CQE that is due: `None` for a chain's own, or the number of the chain whose flush reads it ends.
    awaited: VecDeque<Option<u64>>,
    room: usize,
    has_failed: bool,
}

impl<T> QpState<T> {
    fn new() -> Self {
        let room = DEPTH as usize;
        let (chains, awaited) = (VecDeque::with_capacity(room), VecDeque::with_capacity(room));
        Self { chains, retired: 0, completed: 0, awaited, room, has_failed: false }
    }

    fn chain(&mut self, number: u64) -> &mut Chain<T> {
        &mut self.chains[(number - self.retired) as usize]
    }

    fn retire_if(&mut self, is_finished: impl FnOnce(&mut Chain<T>) -> bool) -> Option<T> {
        let chain = self.chains.pop_front_if(is_finished)?;
        (self.room, self.retired) = (self.room + chain.length, self.retired + 1);
        Some(chain.tag)
    }
}

/// Connected queue pairs. One chain is built at a time, and `T` is the caller's tag for it.
pub(crate) struct ChainSender<T> {
    qp_set: QpSet,
    /// When the present wait for the peer began, and the count of completions then.
    last_answer: (Instant, u32),
    peer: ConnInfo,
    max_message: u32,
    qps: Vec<QpState<T>>,
    under_way: usize,
    /// The QP of the last completion, which may have finished several chains.
    last_qp: usize,
    completions: u32,
    requests: heapless::Vec<abi::SendRequest, CHAIN>,
    segments: heapless::Vec<abi::Segment, CHAIN>,
    bytes: u64,
    /// What the chain so far writes at the peer, and whether it reads into our GPU.
    written: TargetKinds,
    fills_own_gpu: bool,
}

// SAFETY: the pointers in `requests` are set and followed only within `post`.
unsafe impl<T: Send> Send for ChainSender<T> {}

impl<T: Default> ChainSender<T> {
    /// Connects to the peer's queue pairs, and posts a probe of its memory on each.
    pub fn connect(qp_set: QpSet, theirs: &RailInfo) -> Result<Self> {
        let (peer, route) = (theirs.nic, qp_set.connect(theirs, Access::Local)?);
        let mut sender = Self {
            qps: qp_set.pairs.iter().map(|_| QpState::new()).collect(),
            qp_set,
            last_answer: (Instant::now(), 0),
            peer,
            max_message: route.max_message,
            under_way: 0,
            last_qp: 0,
            completions: 0,
            requests: heapless::Vec::new(),
            segments: heapless::Vec::new(),
            bytes: 0,
            written: [false; 2],
            fills_own_gpu: false,
        };
        for qp in 0..sender.qps.len() {
            (sender.written, sender.fills_own_gpu) = ([true; 2], true);
            sender.push_flush_read(sender.peer.in_host);
            sender.post(qp, T::default())?;
        }
        Ok(sender)
    }

    pub fn await_probe(&mut self) -> Attempt<()> {
        let nic = self.qp_set.ib.nic.clone();
        let (timeout, mut answered) = (nic.port.probe_timeout(), (self.last_answer.0, 0));
        while !self.is_idle() {
            // Read the clock before the poll, so that a descheduled thread does not report a false timeout.
            let is_late = answered.0.elapsed() > timeout;
            match self.poll().map_err(|error| no_answer(&nic, error))? {
                Some(ChainOutcome::Failed { why, .. } | ChainOutcome::Lost(why)) => return Err(no_answer(&nic, why)),
                Some(ChainOutcome::Finished(_)) => {}
                // The poll may have posted flush reads only now.
                None if self.completions != answered.1 => answered = (Instant::now(), self.completions),
                None if is_late => return Err(no_answer(&nic, format_args!("no answer in {timeout:.1?}"))),
                None => thread::sleep(Duration::from_micros(50)),
            }
        }
        Ok(())
    }
}

impl<T> ChainSender<T> {
    /// The most bytes in one request.
    pub fn max_message(&self) -> u32 {
        self.max_message
    }

    /// Whether no chain is under way.
    pub fn is_idle(&self) -> bool {
        self.under_way == 0
    }

    /// Whether the chain can take another request, if it is to go on this QP.
    #[inline]
    pub fn has_room(&self, qp: usize) -> bool {
        self.requests.len() + CLOSING < self.qps[qp].room.min(CHAIN) && self.bytes < CHAIN_BYTES
    }

    /// A wrapping count of completions.
    pub fn progress(&self) -> u32 {
        self.completions
    }

    /// A count that changes with each completion, and also while the NIC still retries over a silent link, so that posts
    /// outlast a link flap.
    pub fn activity(&mut self) -> u32 {
        if self.last_answer.1 != self.completions {
            self.last_answer = (Instant::now(), self.completions);
        }
        if self.is_idle() {
            return self.completions;
        }
        let port = &self.qp_set.ib.nic.port;
        let beats =
            self.last_answer.0.elapsed().min(port.link_timeout()).div_duration_f32(port.try_time() / BEATS_PER_TRY);
        self.completions.wrapping_add(beats as u32)
    }

    /// Whether the request is a signal that could pass a write of its channel, and so cannot be added yet.
    #[inline]
    pub fn must_wait(&self, qp: usize, header: &Header, Writes(writes): Writes) -> bool {
        // An atomic stays behind writes that take the same PCIe route. Other writes need their flush reads, which the
        // atomic's fence flag waits for.
        let (is_set, to_gpu) = (header.opcode == Opcode::Write, header.remote_address & IN_GPU != 0);
        let awaits = [is_set || to_gpu, is_set || !to_gpu || !self.peer.flags.contains(ConnFlags::GPU_ORDERS_WRITES)];
        is_signal(header) && (0..2).any(|kind| awaits[kind] && writes[kind] > self.qps[qp].completed)
    }

    /// Adds a request that need not wait to a chain that has room, and that is to go on this QP.
    ///
    /// # Safety
    /// Inline bytes stay readable until the chain is posted.
    #[inline]
    pub unsafe fn add(&mut self, qp: usize, header: &Header, local: Local, writes: &mut Writes) {
        let (remote_addr, rkey) = (header.remote_address & !IN_GPU, header.remote_key);
        let (to_gpu, is_fenced) = (header.remote_address & IN_GPU != 0, is_signal(header));
        let (is_get, mut flags) = (header.opcode == Opcode::Read, if is_fenced { abi::SEND_FENCE } else { 0 });
        let mut opcode = if is_get { abi::WR_RDMA_READ } else { abi::WR_RDMA_WRITE };
        let mut target = abi::WrTarget { rdma: abi::RdmaTarget { remote_addr, rkey } };
        let segment = match local {
            Local::Registered { segment, in_gpu } => {
                self.fills_own_gpu |= is_get && in_gpu;
                segment
            }
            Local::Inline { bytes, length } => {
                flags |= abi::SEND_INLINE;
                abi::Segment { addr: bytes as u64, length, lkey: 0 }
            }
            Local::Atomic { result, operand, compare } => {
                let is_add = header.opcode == Opcode::FetchAdd;
                let (compare_add, swap) = if is_add { (operand, 0) } else { (compare, operand) };
                opcode = if is_add { abi::WR_ATOMIC_FETCH_AND_ADD } else { abi::WR_ATOMIC_CMP_AND_SWP };
                target = abi::WrTarget { atomic: abi::AtomicTarget { remote_addr, compare_add, swap, rkey } };
                result
            }
        };
        if !is_get {
            let QpState { retired, chains, .. } = &self.qps[qp];
            self.written[usize::from(to_gpu)] = true;
            writes.0[usize::from(to_gpu)] = retired + chains.len() as u64 + 1;
        }
        self.push(opcode, flags, target, segment);
    }

    #[inline]
    fn push(&mut self, opcode: u32, send_flags: u32, target: abi::WrTarget, segment: abi::Segment) {
        let request = abi::SendRequest { opcode, send_flags, target, ..Default::default() };
        let has_room = self.requests.push(request).is_ok() & self.segments.push(segment).is_ok();
        assert!(has_room, "the chain is full");
        self.bytes += u64::from(segment.length);
    }

    fn push_flush(&mut self, opcode: u32, flags: u32, theirs: FlushBuffer, ours: abi::Segment) {
        let rdma = abi::RdmaTarget { remote_addr: theirs.address.get(), rkey: theirs.key.get() };
        self.push(opcode, flags, abi::WrTarget { rdma }, ours);
    }

    fn push_flush_read(&mut self, flush_buffer: FlushBuffer) {
        self.push_flush(abi::WR_RDMA_READ, 0, flush_buffer, self.qp_set.ib.in_host.segment());
    }

    /// Ends the chain and posts it with one call, and says whether it had anything. After an error the peer is lost.
    pub fn post(&mut self, qp: usize, tag: T) -> Result<bool> {
        let (mut written, fills_own_gpu) = (std::mem::take(&mut self.written), std::mem::take(&mut self.fills_own_gpu));
        if let Some(ours) = self.qp_set.ib.in_gpu.as_ref().filter(|_| fills_own_gpu) {
            // Once the gets have completed, this write makes our NIC read our GPU, which flushes their data into it.
            self.push_flush(abi::WR_RDMA_WRITE, abi::SEND_FENCE, self.peer.in_host, ours.segment());
        }
        if self.requests.is_empty() {
            return Ok(false);
        }
        written[1] &= self.peer.in_gpu.address != 0;
        let length = self.requests.len() + written.iter().filter(|&&is_written| is_written).count();
        self.qps[qp].room -= length;
        self.qps[qp].chains.push_back(Chain { tag, length, written, is_visible: false });
        if self.is_idle() {
            self.last_answer = (Instant::now(), self.completions);
        }
        self.under_way += 1;
        self.send(qp, None).map(|()| true)
    }

    /// Posts the requests, and asks for one completion.
    fn send(&mut self, qp: usize, reads_of: Option<u64>) -> Result<()> {
        if let Some(last) = self.requests.last_mut() {
            last.send_flags |= abi::SEND_SIGNALED;
        }
        // Any request may be the one that reports a failure.
        self.requests.iter_mut().for_each(|request| request.wr_id = qp as u64);
        // SAFETY: the caller of `add` keeps inline bytes readable until now.
        let posted = unsafe { self.qp_set.pairs[qp].post(&mut self.requests, &mut self.segments) };
        self.qps[qp].awaited.push_back(reads_of);
        self.requests.clear();
        self.segments.clear();
        self.bytes = 0;
        posted.map_err(|error| Error::new(Status::PeerLost, format_args!("ibv_post_send: {error}")))
    }

    /// Handles a successful CQE. If it ends a chain, this posts the chain's flush reads.
    fn advance(&mut self, number: usize) -> Result<()> {
        let qp = &mut self.qps[number];
        let Some(reads_of) = qp.awaited.pop_front() else { return Ok(()) };
        let nth = reads_of.unwrap_or(qp.completed);
        qp.completed += u64::from(reads_of.is_none());
        let chain = qp.chain(nth);
        chain.is_visible = reads_of.is_some() || chain.written == [false; 2];
        if chain.is_visible {
            return Ok(());
        }
        for (is_written, flush_buffer) in chain.written.into_iter().zip([self.peer.in_host, self.peer.in_gpu]) {
            if is_written {
                self.push_flush_read(flush_buffer);
            }
        }
        self.send(number, Some(nth))
    }

    /// The next outcome, if there is one yet. A QP's come in order, and end with its first failure. No chain may be
    /// part-built. After an error the peer is lost.
    #[inline]
    pub fn poll(&mut self) -> Result<Option<ChainOutcome<T>>> {
        let mut room = [abi::WorkCompletion::default()];
        while !self.is_idle() {
            if let Some(tag) = self.qps[self.last_qp].retire_if(|chain| chain.is_visible) {
                self.under_way -= 1;
                return Ok(Some(ChainOutcome::Finished(tag)));
            }
            let polled = self.qp_set.completions.poll(&mut room);
            let polled = polled.map_err(|error| Error::new(Status::PeerLost, format_args!("ibv_poll_cq: {error}")))?;
            let &[abi::WorkCompletion { wr_id, status, .. }] = polled else { break };
            let Some(qp) = self.qps.get_mut(wr_id as usize).filter(|qp| !qp.has_failed) else { continue };
            (self.last_qp, self.completions) = (wr_id as usize, self.completions.wrapping_add(1));
            if status == abi::WC_SUCCESS {
                self.advance(self.last_qp)?;
                continue;
            }
            qp.has_failed = true;
            let (syndrome, why) = explain(status);
            // A flush buffer lasts as long as its context, so a refused flush read means that the peer is gone.
            let has_no_flush_buffer =
                syndrome == Syndrome::REMOTE_ACCESS && matches!(qp.awaited.front(), Some(Some(_)));
            if syndrome == Syndrome::RETRIES_EXCEEDED || has_no_flush_buffer {
                return Ok(Some(ChainOutcome::Lost(why)));
            }
            self.under_way -= qp.chains.drain(..).count();
            return Ok(Some(ChainOutcome::Failed { qp: self.last_qp, syndrome, why }));
        }
        Ok(None)
    }

    /// For a lost peer: the tags of the chains that it has acknowledged. The peer may have seen their signal and exited
    /// before their flush reads arrived.
    pub fn take_acknowledged(&mut self) -> impl Iterator<Item = T> {
        self.qps.iter_mut().flat_map(|qp| {
            std::iter::from_fn(|| {
                let is_acknowledged = qp.retired < qp.completed;
                qp.retire_if(|_| is_acknowledged)
            })
        })
    }
}

/// What a completion's status means to a posting thread, and to a person.
fn explain(status: u32) -> (Syndrome, &'static str) {
    match status {
        abi::WC_RETRY_EXC_ERR | abi::WC_RNR_RETRY_EXC_ERR | abi::WC_RESP_TIMEOUT_ERR => {
            (Syndrome::RETRIES_EXCEEDED, "the peer's NIC does not answer")
        }
        abi::WC_REM_ACCESS_ERR => (
            Syndrome::REMOTE_ACCESS,
            "the peer's NIC refused a request: its region is gone, or does not hold that range",
        ),
        abi::WC_REM_INV_REQ_ERR | abi::WC_REM_OP_ERR => {
            (Syndrome::REMOTE_INVALID_REQUEST, "the peer's NIC could not carry out a request")
        }
        abi::WC_LOC_PROT_ERR | abi::WC_LOC_ACCESS_ERR => {
            (Syndrome::LOCAL_PROTECTION, "the NIC cannot reach a local region; was it deregistered before a flush?")
        }
        abi::WC_WR_FLUSH_ERR => (Syndrome::LOCAL_OPERATION, "the NIC stopped the queue pair"),
        _ => (Syndrome::LOCAL_OPERATION, "the NIC could not carry out a request"),
    }
}
