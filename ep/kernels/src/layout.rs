//! Where everything lies.
//!
//! A rank's window has two signals for each rank, and then two slots for each, which steps use in turn. Only that rank
//! writes them, so one that was given up for lost cannot spoil another's data. Staging has the same slots, by
//! destination.

use peal_device::{LocalHandle, LocalView, PeerHandle, RemoteHandle, RemoteView};

/// The most ranks.
pub const MAX_RANKS: u32 = 256;
/// The most experts that a token chooses.
pub const MAX_TOP_K: u32 = 16;
/// The channels that share a scale.
pub const GROUP: u32 = 128;

pub(crate) const SIGNAL_STRIDE: u64 = 32;
/// What comes before a window's slots.
pub const SIGNAL_BYTES: u64 = MAX_RANKS as u64 * SIGNAL_STRIDE;
/// Every slot, and each of its parts, starts at a multiple of this.
pub const LINE: u64 = 128;

/// The sizes on which all ranks agree for a call.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    /// The most tokens that any rank dispatches.
    pub max_tokens: u32,
    /// The channels of a token: a multiple of 128.
    pub hidden: u32,
    /// The experts of all ranks. Each rank has as many as the others, with consecutive ids.
    pub experts: u32,
}

/// A shape, for so many ranks. A slot has a header, a table of each token's experts, and rows.
#[derive(Clone, Copy)]
pub struct Layout {
    pub(crate) shape: Shape,
    pub(crate) local_experts: u32,
    /// The rows that each expert has room for.
    pub(crate) capacity: u32,
    ranks: u32,
}

impl Layout {
    /// For a shape that has been checked.
    #[inline(always)]
    pub fn new(shape: Shape, ranks: u32) -> Self {
        Self {
            shape,
            local_experts: crate::Divisor::new(ranks).divide(shape.experts).0,
            capacity: ranks * shape.max_tokens,
            ranks,
        }
    }

    /// The most results that one rank returns for a token.
    #[inline(always)]
    fn results_of_token(self) -> u32 {
        self.local_experts.min(MAX_TOP_K)
    }

    /// The row of a slot that takes an expert's result. `choice` is where the token first named that expert.
    #[inline(always)]
    pub(crate) fn result_row(self, token: u32, local_expert: u32, choice: u32) -> u32 {
        token * self.results_of_token() + if self.local_experts <= MAX_TOP_K { local_expert } else { choice }
    }

    /// The bytes of a token in BF16.
    #[inline(always)]
    pub(crate) fn row_bytes(self) -> u64 {
        2 * u64::from(self.shape.hidden)
    }

    /// Where a row is in a slot.
    #[inline(always)]
    pub(crate) fn row(self, row: u32) -> u64 {
        let table = u64::from(self.shape.max_tokens * MAX_TOP_K) * size_of::<u16>() as u64;
        LINE + ((table + LINE - 1) & !(LINE - 1)) + u64::from(row) * self.row_bytes()
    }

    /// The least that a slot must have.
    pub fn slot_bytes(self) -> u64 {
        self.row(self.shape.max_tokens * self.results_of_token())
    }

    /// The bytes of all the rows of a rank's experts, in BF16.
    pub fn expert_bytes(self) -> u64 {
        u64::from(self.local_experts) * u64::from(self.capacity) * self.row_bytes()
    }

    /// The bytes of a handle.
    pub fn handle_bytes(self) -> u64 {
        let routes = u64::from(self.ranks) * u64::from(self.shape.max_tokens * self.results_of_token());
        self.routes(core::ptr::null_mut()) as u64 + routes * size_of::<Route>() as u64
    }

    /// A handle's record of one choice of one of this rank's tokens.
    #[inline(always)]
    pub(crate) fn choice(self, handle: *mut Handle, token: u32, choice: u32) -> *mut u32 {
        handle.wrapping_add(1).cast::<u32>().wrapping_add((token * MAX_TOP_K + choice) as usize)
    }

    /// A handle's routes, which follow the choices.
    #[inline(always)]
    pub(crate) fn routes(self, handle: *mut Handle) -> *mut Route {
        self.choice(handle, self.shape.max_tokens, 0).cast()
    }
}

/// The start of what a dispatch leaves for its combine.
#[repr(C, align(16))]
pub(crate) struct Handle {
    pub shape: Shape,
    pub tokens: u32,
    pub top_k: u32,
    /// The low half of the dispatch's step.
    pub step: u32,
    /// How many rows this rank's experts have received.
    pub routes: u32,
}

/// The record of a choice that named no expert. That of any other is `[NOT_SENT][the token's first choice of that
/// expert:14][the expert:16]`.
pub(crate) const NO_EXPERT: u32 = u32::MAX;
/// The record of an id that is out of range.
pub(crate) const BAD_EXPERT: u32 = u32::MAX - 1;
/// In the record of an expert whose rank was masked.
pub(crate) const NOT_SENT: u32 = 1 << 30;

/// Where the result of one row of an expert's goes.
#[repr(C, align(8))]
#[derive(Clone, Copy)]
pub(crate) struct Route {
    /// The row, among those of all this rank's experts.
    pub from: u32,
    /// `[rank:8][the row of the slot:24]`
    pub to: u32,
}

/// The start of a slot. All but the last two fields must equal the receiver's own.
#[repr(C, align(16))]
#[derive(Clone, Copy)]
pub(crate) struct Header {
    pub step: u64,
    /// A dispatch's format, or [`Header::COMBINE`].
    pub call: u32,
    /// For a combine, its handle's step.
    pub dispatch: u32,
    pub shape: Shape,
    pub tokens: u32,
    pub top_k: u32,
}

impl Header {
    pub const COMBINE: u32 = 4;
}

/// A region, and its first byte.
#[repr(C)]
#[derive(Clone, Copy, Default)]
#[allow(missing_docs)]
pub struct Memory {
    pub handle: LocalHandle,
    pub address: u64,
}

/// One rank, this one included.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Peer {
    /// The connection to it.
    pub connection: PeerHandle,
    /// Its window.
    pub window: RemoteHandle,
    /// Opening the state makes it.
    pub view: RemoteView,
}

/// The part of the state that each block copies as it starts. Every acquire would make it read the original again.
#[repr(C)]
pub struct Head {
    /// This rank's number.
    pub rank: u32,
    /// How many ranks there are.
    pub ranks: u32,
    /// This rank's window.
    pub window: Memory,
    /// Opening the state makes it.
    pub view: LocalView,
    /// Where data for ranks that are not mapped is put together, if there are any.
    pub staging: Memory,
    /// The length of each slot.
    pub slot_bytes: u64,
    /// How long a rank may show no sign of life before it is masked.
    pub timeout_ns: u64,
    /// The address of a word in host memory for a [`Failure`](crate::failure::Failure).
    pub failure: u64,
    /// Not 0 if a masked rank is no failure.
    pub may_shrink: u32,
    /// Not 0 if the peers have yet to hear that the slots for the next step are free.
    pub owes_credit: u32,
    /// The last step that was sent.
    pub sent: u64,
    /// The last step that was received.
    pub received: u64,
}

/// All that the kernels keep. It stays at one address when ranks join again, so captured graphs stay valid.
#[repr(C)]
pub struct State {
    /// See [`Head`].
    pub head: Head,
    /// How many blocks of the running kernel have been counted.
    pub blocks_counted: u64,
    /// Where each rank's window is mapped, or 0.
    pub mapped: [u64; MAX_RANKS as usize],
    /// Not 0 for each rank that is left out.
    pub masked: [i32; MAX_RANKS as usize],
    /// For how long each rank has been waited for.
    pub waited_ns: [u64; MAX_RANKS as usize],
    /// By rank.
    pub peers: [Peer; MAX_RANKS as usize],
}
