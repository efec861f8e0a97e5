//! What the host core, the tests and the benchmarks need of this crate. Any release may change it.
//!
//! Each export is listed by name, so that the compiler can report the code that nothing uses.

pub use crate::team::Sealed;

pub mod copy {
    pub use crate::copy::write_value;
}

pub mod copy_list {
    pub use crate::copy_list::{CopyCounters, CopyElement, CopyList, LaunchWords, Page, PageSelection, launch_state};
}

pub mod descriptor {
    pub use crate::descriptor::{
        Descriptor, DescriptorFlags, HandleEncoder, LAST_GENERATION, LAYOUT, MAX_RAILS, gen_flags, group_handle,
    };
}

pub mod failure_log {
    pub use crate::failure_log::{Awaited, FAILURE_RECORDS, FailureLog, FailureRecord};
}

#[cfg(not(target_arch = "nvptx64"))]
pub mod feed {
    pub use crate::ops::{Direction, can_signal_at_once, try_post_piece};
}

pub mod group {
    pub use crate::group::{BarrierState, MEMBERS_OFFSET, Member, window_handle};
}

pub mod inbox {
    pub use crate::inbox::{Arrival, Atomic, AtomicOp, Inbox, InboxControl, InboxEntry};
    #[cfg(not(target_arch = "nvptx64"))]
    pub use crate::inbox::{InboxRing, Mark, Writer};
}

pub mod queue {
    pub use crate::queue::{
        FlushWqe, Flushed, Links, MAX_DEPTH, MIN_DEPTH, NicState, Queue, RESULT_CELLS, Ring, RingFlags, SLICES,
        SignalFlush, WqeSlot, initial_ready_bits, ready_words,
    };
}

pub mod staging {
    #[cfg(not(target_arch = "nvptx64"))]
    pub use crate::staging::return_chunk;
    pub use crate::staging::{CHUNK_BYTES, CHUNKS_PER_WORD, Credit, FreeWord, STAGING_KEY, StagingPool};
}

pub mod stream {
    pub use crate::ops::{StreamFinish, StreamPages, StreamPut, StreamWait};
}

pub mod sys {
    #[cfg(loom)]
    pub use crate::sys::model;
    pub use crate::sys::{
        IdleHook, Line, Order, Unit, Word32, Word64, before, block_position, fence, join, now_ns, pause, split,
    };
    #[cfg(not(target_arch = "nvptx64"))]
    pub use crate::sys::{prefetch, prefetch_for_write};
}

pub mod wait {
    pub use crate::wait::{Abort, DeviceContext, apply_unserved, spin, wait};
}

pub mod wqe {
    pub use crate::wqe::{
        Completion, Header, MAX_INLINE_BYTES, MAX_REQUEST_BYTES, Opcode, Operands, Syndrome, Wqe, WqeFlags, Wqebb,
        doorbell, record, recorded,
    };
}
