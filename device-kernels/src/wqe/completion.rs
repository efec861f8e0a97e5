//! The collapsed completion entry, which every completion overwrites.

use crate::Status;
use crate::sys::{Order, Word32};

const SYNDROME_WORD: usize = 13;
/// `[index of the newest finished request:16][signature:8][opcode:4][owner and format:4]`
const LAST_WORD: usize = 15;

const REQUESTER: u32 = 0x0;
const REQUESTER_ERROR: u32 = 0xd;
const INVALID: u32 = 0xf;

/// Why a request failed, as a NIC numbers it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Syndrome(pub u8);

impl Syndrome {
    /// The request itself is malformed.
    pub const LOCAL_OPERATION: Self = Self(0x02);
    /// The local key does not cover the range.
    pub const LOCAL_PROTECTION: Self = Self(0x04);
    /// The target cannot carry out such a request.
    pub const REMOTE_INVALID_REQUEST: Self = Self(0x12);
    /// The remote key does not cover the range.
    pub const REMOTE_ACCESS: Self = Self(0x13);
    /// The target stopped answering.
    pub const RETRIES_EXCEEDED: Self = Self(0x15);
    /// Only from a software consumer: the peer is lost, and the entry's index is of the last request that finished.
    pub const PEER_LOST: Self = Self(0xf0);

    /// What the poster is told.
    #[inline(always)]
    pub const fn status(self) -> Status {
        if self.0 == Self::RETRIES_EXCEEDED.0 || self.0 == Self::PEER_LOST.0 {
            Status::PeerLost
        } else if self.0 == Self::REMOTE_ACCESS.0 || self.0 == Self::REMOTE_INVALID_REQUEST.0 {
            Status::RemoteAccess
        } else {
            Status::ChannelFailed
        }
    }
}

/// One reading of a [`Completion`].
#[derive(Clone, Copy)]
pub struct Cqe {
    count: u16,
    /// Why a request failed, if one has.
    pub error: Option<Syndrome>,
}

impl Cqe {
    /// The count of requests that are known to have finished well, given a lower bound that was read before the entry.
    /// An error overwrites the count, unless it is [`Syndrome::PEER_LOST`].
    #[inline(always)]
    pub fn finished_well(self, known: u32) -> u32 {
        let has_count = self.error.is_none_or(|syndrome| syndrome == Syndrome::PEER_LOST);
        known.wrapping_add(if has_count { self.count.wrapping_sub(known as u16).into() } else { 0 })
    }
}

/// A 64-byte completion entry. A completion implies all earlier ones.
#[repr(C, align(64))]
#[derive(Default)]
pub struct Completion([Word32; 16]);

impl Completion {
    /// The low 16 bits of the count of finished requests, or why one failed.
    #[inline(always)]
    pub fn finished(&self) -> Result<u16, Syndrome> {
        let Cqe { count, error } = self.read();
        error.map_or(Ok(count), Err)
    }

    /// What the entry says now.
    #[inline(always)]
    pub fn read(&self) -> Cqe {
        // Pairs with the release in `write`: the consumer is done with the slots, and has delivered the results.
        let word = u32::from_be(self.0[LAST_WORD].load(Order::SysAcquire));
        let syndrome = || Syndrome(u32::from_be(self.0[SYNDROME_WORD].load(Order::SysRelaxed)) as u8);
        Cqe { count: ((word >> 16) as u16).wrapping_add(1), error: (word >> 4 & 0xf == REQUESTER_ERROR).then(syndrome) }
    }

    /// Makes this the entry of an unused queue whose first index is `start`.
    pub fn reset(&self, start: u32) {
        self.write(start.wrapping_sub(1), INVALID);
    }

    /// For a software consumer: every request below `end` has finished.
    #[inline]
    pub fn complete(&self, end: u32) {
        self.write(end.wrapping_sub(1), REQUESTER);
    }

    /// For a software consumer: request `index` has failed.
    pub fn fail(&self, index: u32, syndrome: Syndrome) {
        self.0[SYNDROME_WORD].store(u32::from(syndrome.0).to_be(), Order::SysRelaxed);
        self.write(index, REQUESTER_ERROR);
    }

    /// For a software consumer: the peer is lost. The entry goes on telling how many requests finished before that.
    pub fn lose(&self) {
        self.fail(self.read().count.wrapping_sub(1).into(), Syndrome::PEER_LOST);
    }

    #[inline]
    fn write(&self, index: u32, opcode: u32) {
        self.0[LAST_WORD].store((index << 16 | opcode << 4).to_be(), Order::SysRelease);
    }
}
