//! A send queue with its memory, and a consumer that checks it. The loom models use it too.
#![allow(dead_code, reason = "each test uses a part")]

mod consumer;
mod lanes;

use std::ptr::null;

use peal_device::internals::failure_log::FailureLog;
use peal_device::internals::queue::{
    Links, Queue, RESULT_CELLS, Ring, RingFlags, WqeSlot, initial_ready_bits, ready_words,
};
use peal_device::internals::staging::StagingPool;
use peal_device::internals::sys::{Word32, Word64};
use peal_device::internals::wait::{Abort, DeviceContext};
use peal_device::internals::wqe::{self, Completion, Header, Opcode, Operands, Wqe, Wqebb};
use peal_device::{Status, Team, Thread};

#[allow(unused_imports, reason = "each test uses a part")]
pub use self::{consumer::Consumer, lanes::Lanes};

pub const QP_NUMBER: u32 = 0x1234;
pub const RING_DB: bool = true;
pub const DEFERRED: bool = false;
/// Long enough that only a hang reaches it. Loom's clock counts pauses.
pub const TIMEOUT_NS: u64 = if cfg!(loom) { 100 } else { 60_000_000_000 };

/// How a queue is made.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub depth: u32,
    pub start: u32,
    pub flags: RingFlags,
    pub has_doorbell: bool,
    pub timeout_ns: u64,
}

impl Shape {
    pub const fn new(depth: u32, start: u32) -> Self {
        Self { depth, start, flags: RingFlags::empty(), has_doorbell: false, timeout_ns: TIMEOUT_NS }
    }
}

/// A device context with no inbox and no staging.
pub fn context(timeout_ns: u64) -> DeviceContext {
    let staging = StagingPool {
        chunks: 0,
        free_words: null(),
        returned: null(),
        words: 0,
        cap: Word32::new(0),
        next_ticket: Word32::new(0),
    };
    DeviceContext {
        timeout_ns,
        heartbeat: null(),
        inbox: null(),
        abort: Abort::new(null()),
        idle_hook: None,
        idle_argument: null(),
        staging,
        failures: FailureLog::new(null()),
    }
}

pub struct Memory {
    pub slots: Vec<Wqebb>,
    ready_bits: Vec<Word64>,
    pub record: Word32,
    pub doorbell: Word64,
    pub completion: Completion,
    pub activity: Word32,
    pub results: Vec<Word64>,
    pub context: DeviceContext,
}

pub struct Rig {
    pub queue: Box<Queue>,
    pub memory: std::rc::Rc<Memory>,
    pub shape: Shape,
}

// SAFETY: the context's pointers are null, the `Rc` is never cloned, and the rest is made to be shared.
unsafe impl Sync for Rig {}

impl Rig {
    pub fn new(shape: Shape) -> Self {
        Self::with_first_rail(shape, null())
    }

    /// `first_rail` is null, or the queue that carries this one's atomics, which must outlive it.
    pub fn with_first_rail(shape: Shape, first_rail: *const Queue) -> Self {
        let Shape { depth, start, flags, has_doorbell, timeout_ns } = shape;
        // No model has more than two atomics in flight, and each word slows loom.
        let cells = if cfg!(loom) { 2 } else { RESULT_CELLS + 1 };
        let memory = std::rc::Rc::new(Memory {
            slots: (0..depth).map(|_| Wqebb::default()).collect(),
            ready_bits: (0..ready_words(depth))
                .map(|word| Word64::new(initial_ready_bits(word, start, depth)))
                .collect(),
            record: Word32::new(wqe::record(start)),
            doorbell: Word64::new(wqe::doorbell(start, QP_NUMBER)),
            completion: Completion::default(),
            activity: Word32::new(0),
            results: (0..cells).map(|_| Word64::new(0)).collect(),
            context: context(timeout_ns),
        });
        memory.completion.reset(start);
        let ring = Ring {
            slots: memory.slots.as_ptr(),
            ready_bits: memory.ready_bits.as_ptr(),
            record: &memory.record,
            doorbell: if has_doorbell { &memory.doorbell } else { null() },
            depth,
            qp_number: QP_NUMBER,
            flags,
        };
        let links = Links {
            completion: &memory.completion,
            activity: &memory.activity,
            rank: &memory.context,
            credit: null(),
            first_rail,
            peer_inbox: null(),
            results: memory.results.as_ptr(),
            results_key: 0,
        };
        // SAFETY: the memory is set for `start`, never moves, and lives as long as the queue.
        Self { queue: Box::new(unsafe { Queue::new(ring, links, start) }), memory, shape }
    }

    /// Posts as the operations do: `each` empty writes, to the addresses from `tag` up. Returns the index after them.
    pub fn try_post(&self, team: impl Team, tag: u64, each: u32, ring_db: bool) -> Result<u32, Status> {
        self.post_slowly(team, tag, each, ring_db, || ())
    }

    /// The same, but `meanwhile` runs before each WQE is written.
    pub fn post_slowly(
        &self,
        team: impl Team,
        tag: u64,
        each: u32,
        ring_db: bool,
        meanwhile: impl Fn(),
    ) -> Result<u32, Status> {
        let posted = self.queue.post_as(team, each, ring_db, &|WqeSlot { slot, nth, index, qp_number, flags }| {
            meanwhile();
            let remote_address = tag + u64::from(nth);
            let header = Header { opcode: Opcode::Write, index, qp_number, flags, remote_address, remote_key: 0 };
            // SAFETY: the slot is reserved, and its previous WQE has completed.
            unsafe { slot.write(Wqe { header, operands: Operands::None }) };
        });
        posted.status.into_result()?;
        if posted.must_publish {
            self.queue.publish()?;
        }
        Ok(posted.end)
    }

    /// A single thread's post, which must work.
    pub fn post(&self, tag: u64, each: u32, ring_db: bool) -> u32 {
        self.try_post(Thread, tag, each, ring_db).expect("a post failed")
    }

    pub fn flush(&self) -> Status {
        self.queue.unfinished().map_or(Status::Ok, |end| self.queue.wait_until_finished(Thread, end, TIMEOUT_NS))
    }
}
