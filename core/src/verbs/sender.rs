//! The initiator's end of a session: it chains requests, and adds those that make their effects visible.
//!
//! A NIC acknowledges a write before the bytes have crossed PCIe, and writes to host and to GPU memory cross it by
//! different ways. A read of the same memory cannot pass them. So each chain ends by reading a scratch word in each
//! kind of memory that it wrote, and the one completion that it asks for means that all of it is visible.

use std::collections::VecDeque;
use std::time::{Duration, Instant};
use std::{io, thread};

use peal_device::internals::wqe::{FENCE, Header, Opcode, Syndrome};

use super::abi;
use super::greeting::{Greeting, Scratch};
use super::pool::{DEPTH, Lease};
use crate::{Error, Result, Status};

/// Set in a request's remote address if that is in GPU memory. No address of a process has this bit.
pub(crate) const IN_GPU: u64 = 1 << 63;

const CHAIN: usize = 64;
/// The most requests that one of the caller's becomes, and the most that end a chain.
const EXPANSION: usize = 3;
/// A chain ends at this many bytes, so that a slow link still frees room in the queue often.
const CHAIN_BYTES: u64 = 4 << 20;
const PROBE_PATIENCE: Duration = Duration::from_secs(2);

/// The local end of a request.
#[derive(Clone, Copy)]
pub(crate) enum Local {
    Registered { segment: abi::Segment, in_gpu: bool },
    Inline { bytes: *const u8, length: u32 },
    Atomic { result: abi::Segment, operand: u64, compare: u64 },
}

/// What the chain so far has written and not yet pushed into memory.
#[derive(Clone, Copy, Default)]
struct Unsettled {
    peer_host: bool,
    peer_gpu: bool,
    own_gpu: bool,
}

/// What became of a chain.
pub(crate) enum Outcome<T> {
    /// All of the chain that was posted with this tag is visible.
    Finished(T),
    /// This queue pair has failed, and with it its chains.
    Failed { lane: usize, syndrome: Syndrome, why: &'static str },
}

/// The state of one queue pair.
struct Lane<T> {
    /// Each chain under way, with its length.
    chains: VecDeque<(T, usize)>,
    room: usize,
    has_failed: bool,
}

/// Connected queue pairs. One chain is built at a time, and `T` is the caller's tag for it.
pub(crate) struct Sender<T> {
    lease: Lease,
    peer: Greeting,
    max_message: u32,
    lanes: Vec<Lane<T>>,
    under_way: usize,
    requests: Vec<abi::SendRequest>,
    segments: Vec<abi::Segment>,
    bytes: u64,
    unsettled: Unsettled,
}

// SAFETY: the pointers in `requests` are set and followed only within `post`.
unsafe impl<T: Send> Send for Sender<T> {}

impl<T: Default> Sender<T> {
    /// Connects to the queue pairs that a welcome describes, and checks that each reaches the peer's memory.
    pub fn connect(mut lease: Lease, welcome: &[u8]) -> Result<Self> {
        let (peer, route) = lease.connect(welcome)?;
        let lane =
            |_| Lane { chains: VecDeque::with_capacity(DEPTH as usize), room: DEPTH as usize, has_failed: false };
        let mut sender = Self {
            lanes: lease.pairs().iter().map(lane).collect(),
            lease,
            peer,
            max_message: route.max_message,
            under_way: 0,
            requests: Vec::with_capacity(CHAIN),
            segments: Vec::with_capacity(CHAIN),
            bytes: 0,
            unsettled: Unsettled::default(),
        };
        let no_answer = |why| Error::new(Status::Unreachable, format_args!("probing the peer's NIC: {why}"));
        sender.probe().map_err(no_answer)?;
        Ok(sender)
    }

    fn probe(&mut self) -> Result<(), String> {
        for lane in 0..self.lanes.len() {
            self.unsettled = Unsettled { peer_host: true, peer_gpu: true, own_gpu: true };
            self.post(lane, T::default()).map_err(|error| format!("ibv_post_send: {error}"))?;
        }
        let started = Instant::now();
        while !self.is_idle() {
            // Read before the poll, so that a thread that was held up does not blame the NIC.
            let is_late = started.elapsed() > PROBE_PATIENCE;
            match self.poll().map_err(|error| format!("ibv_poll_cq: {error}"))? {
                Some(Outcome::Failed { why, .. }) => return Err(why.into()),
                Some(Outcome::Finished(_)) => {}
                None if is_late => {
                    return Err(format!("no answer in {PROBE_PATIENCE:?} to {}", self.lease.station().nic));
                }
                None => thread::sleep(Duration::from_micros(50)),
            }
        }
        Ok(())
    }
}

impl<T> Sender<T> {
    /// How many queue pairs there are.
    pub fn lanes(&self) -> usize {
        self.lanes.len()
    }

    /// The most bytes in one request.
    pub fn max_message(&self) -> u32 {
        self.max_message
    }

    /// Whether no chain is under way.
    pub fn is_idle(&self) -> bool {
        self.under_way == 0
    }

    /// Whether the chain can take another request, if it is to go on this lane.
    #[inline]
    pub fn has_room(&self, lane: usize) -> bool {
        self.requests.len() + 2 * EXPANSION <= self.lanes[lane].room.min(CHAIN) && self.bytes < CHAIN_BYTES
    }

    /// Adds a request to a chain that has room.
    ///
    /// # Safety
    /// Inline bytes stay readable until the chain is posted.
    #[inline]
    pub unsafe fn add(&mut self, header: &Header, local: Local) {
        let (remote_addr, rkey) = (header.remote_address & !IN_GPU, header.remote_key);
        let (to_gpu, is_fenced) = (header.remote_address & IN_GPU != 0, header.flags & FENCE != 0);
        if is_fenced {
            // A signal must not be seen before data that takes another way. The fence holds it until these reads end.
            self.read_back(to_gpu, !to_gpu || self.peer.gpu_orders_writes == 0);
        }
        let (is_get, mut flags) = (header.opcode == Opcode::Read, if is_fenced { abi::SEND_FENCE } else { 0 });
        let mut opcode = if is_get { abi::WR_RDMA_READ } else { abi::WR_RDMA_WRITE };
        let mut target = abi::Target { rdma: abi::RdmaTarget { remote_addr, rkey } };
        let segment = match local {
            Local::Registered { segment, in_gpu } => {
                self.unsettled.own_gpu |= is_get && in_gpu;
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
                target = abi::Target { atomic: abi::AtomicTarget { remote_addr, compare_add, swap, rkey } };
                result
            }
        };
        self.unsettled.peer_gpu |= !is_get && to_gpu;
        self.unsettled.peer_host |= !is_get && !to_gpu;
        self.push(opcode, flags, target, segment);
    }

    #[inline]
    fn push(&mut self, opcode: u32, send_flags: u32, target: abi::Target, segment: abi::Segment) {
        self.requests.push(abi::SendRequest { opcode, send_flags, target, ..Default::default() });
        self.segments.push(segment);
        self.bytes += u64::from(segment.length);
    }

    fn push_for_scratch(&mut self, opcode: u32, flags: u32, theirs: Scratch, ours: abi::Segment) {
        let rdma = abi::RdmaTarget { remote_addr: theirs.address.get(), rkey: theirs.key.get() };
        self.push(opcode, flags, abi::Target { rdma }, ours);
    }

    /// Reads those of the peer's two kinds of memory that are asked for and have been written.
    #[inline]
    fn read_back(&mut self, host: bool, gpu: bool) {
        let host = host && std::mem::take(&mut self.unsettled.peer_host);
        let gpu = gpu && std::mem::take(&mut self.unsettled.peer_gpu);
        for (wanted, scratch) in [(host, self.peer.in_host), (gpu, self.peer.in_gpu)] {
            if wanted && scratch.address != 0 {
                self.push_for_scratch(abi::WR_RDMA_READ, 0, scratch, self.lease.station().in_host.segment());
            }
        }
    }

    /// Ends the chain and posts it with one call, unless it is empty. After an error the lane must not be used.
    pub fn post(&mut self, lane: usize, tag: T) -> io::Result<()> {
        if let Some(ours) = self.lease.station().in_gpu.as_ref().filter(|_| self.unsettled.own_gpu) {
            // Once the gets have ended, this makes our own NIC read our GPU, which pushes their data into it.
            self.push_for_scratch(abi::WR_RDMA_WRITE, abi::SEND_FENCE, self.peer.in_host, ours.segment());
        }
        self.read_back(true, true);
        let Some(last) = self.requests.last_mut() else { return Ok(()) };
        last.send_flags |= abi::SEND_SIGNALED;
        // Any request may be the one that reports a failure.
        self.requests.iter_mut().for_each(|request| request.wr_id = lane as u64);
        // SAFETY: the promise of `add`.
        let posted = unsafe { self.lease.pairs()[lane].post(&mut self.requests, &mut self.segments) };
        self.lanes[lane].room -= self.requests.len();
        self.lanes[lane].chains.push_back((tag, self.requests.len()));
        self.under_way += 1;
        self.drop_chain();
        posted.inspect_err(|_| self.abandon(lane))
    }

    fn drop_chain(&mut self) {
        self.requests.clear();
        self.segments.clear();
        (self.bytes, self.unsettled) = Default::default();
    }

    fn abandon(&mut self, lane: usize) {
        self.lanes[lane].has_failed = true;
        self.under_way -= self.lanes[lane].chains.drain(..).count();
    }

    /// The next outcome, if there is one yet. A lane's come in order, and end with its first failure.
    #[inline]
    pub fn poll(&mut self) -> io::Result<Option<Outcome<T>>> {
        let mut room = [abi::Completion::default()];
        while !self.is_idle()
            && let &[abi::Completion { wr_id, status, .. }] = self.lease.completions().poll(&mut room)?
        {
            let Some(lane) = self.lanes.get_mut(wr_id as usize).filter(|lane| !lane.has_failed) else { continue };
            if status != abi::WC_SUCCESS {
                let (syndrome, why) = explain(status);
                self.abandon(wr_id as usize);
                return Ok(Some(Outcome::Failed { lane: wr_id as usize, syndrome, why }));
            }
            if let Some((tag, length)) = lane.chains.pop_front() {
                lane.room += length;
                self.under_way -= 1;
                return Ok(Some(Outcome::Finished(tag)));
            }
        }
        Ok(None)
    }
}

/// What a completion's status means to a poster, and to a person.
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
