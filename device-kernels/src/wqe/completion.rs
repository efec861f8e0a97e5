//! The collapsed CQ: one CQE, which every completion overwrites.

use crate::Status;
use crate::sys::{Order, Word32};

const SYNDROME_WORD: usize = 13;
/// `[index of the newest completed WQE:16][signature:8][opcode:4][owner and format:4]`
const LAST_WORD: usize = 15;

const REQUESTER: u32 = 0x0;
const REQUESTER_ERROR: u32 = 0xd;
const INVALID: u32 = 0xf;

/// The syndrome of an error CQE, in mlx5's numbering.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Syndrome(pub u8);

impl Syndrome {
    /// The WQE itself is malformed.
    pub const LOCAL_OPERATION: Self = Self(0x02);
    /// The lkey does not cover the range.
    pub const LOCAL_PROTECTION: Self = Self(0x04);
    /// The target cannot carry out such a WQE.
    pub const REMOTE_INVALID_REQUEST: Self = Self(0x12);
    /// The rkey does not cover the range.
    pub const REMOTE_ACCESS: Self = Self(0x13);
    /// The target stopped answering.
    pub const RETRIES_EXCEEDED: Self = Self(0x15);
    /// Only from a software consumer: the peer is lost, and the entry's index is of the last WQE that completed.
    pub const PEER_LOST: Self = Self(0xf0);

    /// The status that the posting thread gets.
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

/// The fields of a [`Completion`], as loaded at one time.
#[derive(Clone, Copy)]
pub struct Cqe {
    count: u16,
    /// Why a WQE failed, if one has.
    pub error: Option<Syndrome>,
}

impl Cqe {
    /// The count of WQEs that are known to have completed successfully, given a lower bound that was read before the
    /// entry. An error overwrites the count, unless it is [`Syndrome::PEER_LOST`].
    #[inline(always)]
    pub fn finished_well(self, known: u32) -> u32 {
        let has_count = self.error.is_none_or(|syndrome| syndrome == Syndrome::PEER_LOST);
        known.wrapping_add(if has_count { self.count.wrapping_sub(known as u16).into() } else { 0 })
    }
}

/// A 64-byte CQE. A completion implies all earlier ones.
#[repr(C, align(64))]
#[derive(Default)]
pub struct Completion([Word32; 16]);

impl Completion {
    /// The low 16 bits of the count of completed WQEs, or why one failed.
    #[inline(always)]
    pub fn finished(&self) -> Result<u16, Syndrome> {
        let Cqe { count, error } = self.read();
        error.map_or(Ok(count), Err)
    }

    /// Loads the CQE.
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

    /// For a software consumer: every WQE below `end` has completed.
    #[inline]
    pub fn complete(&self, end: u32) {
        self.write(end.wrapping_sub(1), REQUESTER);
    }

    /// For a software consumer: WQE `index` has failed.
    pub fn fail(&self, index: u32, syndrome: Syndrome) {
        self.0[SYNDROME_WORD].store(u32::from(syndrome.0).to_be(), Order::SysRelaxed);
        self.write(index, REQUESTER_ERROR);
    }

    /// For a software consumer: the peer is lost. The entry goes on telling how many WQEs completed before that.
    pub fn lose(&self) {
        self.fail(self.read().count.wrapping_sub(1).into(), Syndrome::PEER_LOST);
    }

    #[inline]
    fn write(&self, index: u32, opcode: u32) {
        self.0[LAST_WORD].store((index << 16 | opcode << 4).to_be(), Order::SysRelease);
    }
}
