//! The send queue (SQ) that the `mlx5`, `verbs`, `tcp` and `loopback` paths share. It has many posting threads and one
//! consumer, which is a NIC or the proxy.
//!
//! A post reserves slots, waits for room, writes its WQEs and sets their bits in the ready bitmap. It never waits for
//! an earlier post: the thread that holds the doorbell lock rings once for the whole ready prefix. Progress follows
//! from one rule:
//!
//! > Once [`Queue::publish`] has returned, every slot reserved before the call goes out with no further call.
//!
//! Indices are 32 bits wide, and wrap.

mod deadline;
mod flush_wqe;
mod glance;
mod outcome;
mod post;
mod progress;
mod publish;
mod ready_bits;
mod results;
mod state;
mod twin;

use core::mem::offset_of;

pub use deadline::SLICES;
pub use flush_wqe::{FlushWqe, NicState, SignalFlush};
pub(crate) use glance::Glance;
pub use outcome::Flushed;
pub use post::{PostOutcome, WqeSlot};
pub use ready_bits::{initial_ready_bits, ready_words};
pub use results::RESULT_CELLS;

use self::state::QueueState;
use crate::inbox::Inbox;
use crate::staging::Credit;
use crate::sys::{self, Line, Order, Word32, Word64, join};
use crate::wait::DeviceContext;
use crate::wqe::{Completion, Wqebb};

/// The smallest ring.
pub const MIN_DEPTH: u32 = 2;
/// The largest ring: WQE indices have 16 bits.
pub const MAX_DEPTH: u32 = 1 << 15;

/// The properties of a [`Ring`].
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RingFlags(u32);

bitflags::bitflags! {
    impl RingFlags: u32 {
        /// The WQEs, the doorbell record and the CQE are in host memory. Fences need system scope, and only one thread
        /// at a time polls the CQE.
        const IN_HOST_MEMORY = 1;
    }
}

/// The fields that every post reads. They do not change while the peer is connected.
#[repr(C, align(16))]
#[derive(Clone, Copy)]
pub struct Ring {
    /// The WQE buffer, of `depth` slots.
    pub slots: *const Wqebb,
    /// The ready bitmap: [`ready_words`] words, set by [`initial_ready_bits`].
    pub ready_bits: *const Word64,
    /// The doorbell record.
    pub record: *const Word32,
    /// The doorbell register in the NIC's UAR page, or null if the consumer polls the doorbell record.
    pub doorbell: *const Word64,
    /// A power of two from [`MIN_DEPTH`] to [`MAX_DEPTH`].
    pub depth: u32,
    /// The QP number, which WQEs and doorbells carry.
    pub qp_number: u32,
    /// Where the ring is.
    pub flags: RingFlags,
}

/// The fields that only waits, atomics and staged puts read.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Links {
    /// The collapsed CQE, which the consumer writes.
    pub completion: *const Completion,
    /// A count in host memory that changes whenever the peer makes progress on any channel, or null.
    pub activity: *const Word32,
    /// The context whose threads post here.
    pub rank: *const DeviceContext,
    /// Null if this queue leads to the peer's first NIC, which makes all of the peer's atomics. Otherwise channel 0's
    /// queue, which does.
    pub first_rail: *const Queue,
    /// The peer's share of staging. Needed if its imports are staged.
    pub credit: *const Credit,
    /// The peer's inbox if this rank's threads can apply it, or null.
    pub peer_inbox: *const Inbox,
    /// [`RESULT_CELLS`] words for the results of atomics, and one more for results that nobody reads.
    pub results: *const Word64,
    /// The lkey of `results`.
    pub results_key: u32,
}

/// The send queue of one channel to one peer.
#[repr(C)]
pub struct Queue {
    /// See [`QueueState`]. Only read-modify-writes change it, so an acquire sees every earlier release.
    state: Line<Word64>,
    ring: Ring,
    links: Links,
    nic: NicState,
    /// A [`SignalFlush`], which the host may raise at any time.
    signal_flush: Word32,
    /// See [`Queue::twin`].
    twin: Word64,
    progress: Line<ProgressLine>,
    claims: Line<Claims>,
}

#[repr(C)]
struct ProgressLine {
    /// `[first failure:32][a lower bound on the count of completed WQEs:32]`
    word: Word64,
    /// Set by the host once a signal may announce stores that a fence of the GPU's scope does not cover. Here the puts
    /// before a signal have brought it into the L2 cache.
    needs_sys_fence: Word32,
}

#[derive(Default)]
struct Claims {
    /// Held by the one thread that reads a CQE in host memory.
    polling: Word32,
    /// A bit for each result cell in use.
    result_cells: Word32,
    /// How many flushes are waiting for room for their WQEs.
    flush_waiters: Word32,
    /// Set by the first get, and never cleared.
    has_carried_get: Word32,
    /// Set once a flush, or a post that waited, has returned the channel's failure.
    is_reported: Word32,
    /// `[the index after the last set of flush WQEs:32][the index of its first:32]`
    last_flush: Word64,
    /// `[1:32][the index that the last flush reached:32]`, or 0 after a mapped signal.
    flushed: Word64,
    /// See [`Queue::stalled_ns`].
    stalled_ns: Word64,
}

// SAFETY: posting threads share a queue by design; the pointers never change, and all else is atomic.
unsafe impl Sync for Queue {}
// SAFETY: as above.
unsafe impl Send for Queue {}

impl Queue {
    /// Where the status of the first failure lies, as a `u32`, for a host that cannot address the queue.
    pub const FAILURE_OFFSET: usize = offset_of!(Self, progress) + 4;
    /// Where its [`SignalFlush`] lies, as a `u32`.
    pub const SIGNAL_FLUSH_OFFSET: usize = offset_of!(Self, signal_flush);

    /// Where the host stores 1, as a `u32`, before it hands out a mapping of memory outside the posting threads' GPU,
    /// or lets a NIC read what those threads write there.
    pub const NEEDS_SYS_FENCE_OFFSET: usize = offset_of!(Self, progress) + offset_of!(ProgressLine, needs_sys_fence);

    /// An empty queue whose first index is `start`.
    ///
    /// # Safety
    /// Every pointer is valid, for the threads that will post, for as long as they use the queue. The ready bitmap, the
    /// doorbell record and the CQE are initialised for `start`.
    pub unsafe fn new(ring: Ring, links: Links, start: u32) -> Self {
        let (state, progress) = (Word64::new(QueueState::empty(start).0), Word64::new(join(start, 0)));
        Self {
            state: Line(state),
            ring,
            links,
            nic: NicState::NONE,
            signal_flush: Word32::new(SignalFlush::Never as u32),
            twin: Word64::new(0),
            progress: Line(ProgressLine { word: progress, needs_sys_fence: Word32::new(0) }),
            claims: Line(Claims { flushed: Word64::new(join(start, 1)), ..Claims::default() }),
        }
    }

    #[inline(always)]
    pub(crate) fn is_in_host_memory(&self) -> bool {
        self.ring.is_in_host_memory()
    }

    /// Orders this thread's stores to memory outside its GPU before its next post: stores to a source in host memory,
    /// and mapped puts. If the ring is in host memory, the post's own fence already has system scope.
    #[inline(always)]
    pub(crate) fn fence_sys_before_post(&self) {
        if !self.is_in_host_memory() {
            // Pairs with the consumer's read of the source, and by way of it with the acquire of a signal's waiter.
            sys::fence(true);
        }
    }

    /// The same before a signal, if there may be such stores for it to announce.
    #[inline(always)]
    pub(crate) fn fence_before_signal(&self) {
        if self.needs_sys_fence() {
            self.fence_sys_before_post();
        }
    }

    /// The queue that carries this channel's atomics, if that is another.
    #[inline(always)]
    pub(crate) fn first_rail(&self) -> Option<&Self> {
        // SAFETY: null, or valid by the contract of `new`.
        unsafe { self.links.first_rail.as_ref() }
    }

    /// Whether a mapped put to this peer may have gone where a fence of the GPU's scope does not reach.
    #[inline(always)]
    pub fn needs_sys_fence(&self) -> bool {
        self.sys_fence_word() != 0
    }

    #[inline(always)]
    pub(crate) fn sys_fence_word(&self) -> u32 {
        self.progress.needs_sys_fence.load(Order::Relaxed)
    }

    #[inline(always)]
    pub(crate) fn context(&self) -> &DeviceContext {
        // SAFETY: valid by the contract of `new`.
        unsafe { &*self.links.rank }
    }

    #[inline(always)]
    pub(crate) fn credit(&self) -> *const Credit {
        self.links.credit
    }
}

impl Ring {
    /// See [`RingFlags::IN_HOST_MEMORY`].
    #[inline(always)]
    pub fn is_in_host_memory(&self) -> bool {
        self.flags.contains(RingFlags::IN_HOST_MEMORY)
    }

    #[inline(always)]
    fn slot(&self, index: u32) -> &Wqebb {
        // SAFETY: the mask keeps the index below `depth`.
        unsafe { &*self.slots.add((index & (self.depth - 1)) as usize) }
    }
}
