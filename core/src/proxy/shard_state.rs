//! This rank's memory, as tasks read and write it: at once where the CPU can, and otherwise through the inbox.
//!
//! On a rank with a GPU every atomic goes through the inbox, even one on host memory. That orders it behind the data,
//! and means that only the GPU makes atomics on the rank's words.

use peal_device::internals::copy::write_value;
use peal_device::internals::inbox::{Atomic, AtomicOp, InboxRing, Mark};
use peal_device::internals::sys::{self, Word64};

use super::inbox::{ENTRY_BYTES, InboxProducer};
use super::region_pins::RegionPins;
use super::region_table::RegionAddr;
use crate::Result;
use crate::memory::MemoryBlock;
use crate::proto::layout::peer_share;
use crate::proto::wire::frame::MAX_GET_BYTES;
use crate::sys::shared_copy::copy_shared;

/// Leaves room to give a reply the same offset modulo 16 as its source.
const REPLY_STRIDE: u64 = MAX_GET_BYTES + 128;

/// Buffers that hold a get's data until its reply is sent, because a later signal may let the owner overwrite the
/// source.
pub(crate) struct ReplyBuffers {
    _block: MemoryBlock,
    pub free: Vec<u64>,
    pub count: usize,
    /// How many more buffers may be held until a peer has read them. The rest are freed whatever any peer does.
    pub lendable: usize,
    /// The most buffers that one session may hold until its peer has read them.
    pub cap: usize,
}

impl ReplyBuffers {
    /// At least `bytes` of buffers, in a block from `allocate`.
    pub fn new(bytes: u64, allocate: impl FnOnce(u64) -> Result<MemoryBlock>) -> Result<Self> {
        let count = bytes / MAX_GET_BYTES;
        let block = allocate(count * REPLY_STRIDE)?;
        let free = (0..count).rev().map(|index| block.addr() + index * REPLY_STRIDE).collect();
        let count = count as usize;
        Ok(Self { _block: block, free, count, lendable: count - count / 4, cap: 0 })
    }

    pub fn share_among(&mut self, sessions: usize) {
        self.cap = peer_share(self.count, sessions);
    }
}

/// Each method that returns `false` or `None` has done nothing, because the inbox is full.
pub(crate) struct ShardState {
    pub inbox: Option<InboxProducer>,
    pub regions: RegionPins,
    pub replies: ReplyBuffers,
}

impl ShardState {
    /// What [`ShardState::applied`] must reach before everything so far is in place.
    #[inline]
    pub fn written(&self) -> Mark {
        self.inbox.as_ref().map_or(0, InboxProducer::written)
    }

    #[inline]
    pub fn applied(&self) -> Mark {
        self.inbox.as_ref().map_or(0, InboxProducer::applied)
    }

    /// Runs `push` if the ring has room for `entries`, and keeps the region until they are applied.
    #[inline]
    fn enqueue(&mut self, region: u32, ring: InboxRing, entries: usize, push: impl FnOnce(&mut InboxProducer)) -> bool {
        let inbox = self.inbox.as_mut().expect("only a rank with a GPU has memory that the CPU cannot address");
        let has_room = inbox.room(ring) >= entries;
        if has_room {
            push(inbox);
            self.regions.touch(region, inbox.written());
        }
        has_room
    }

    /// Writes the low `bytes` of each `(offset, value, bytes)`, while there is room. Returns how many it wrote.
    ///
    /// # Safety
    /// Each is a checked range of the region that begins at `start`.
    #[inline]
    pub unsafe fn write_values(&mut self, start: RegionAddr, values: impl Iterator<Item = (u64, u64, u32)>) -> usize {
        let RegionAddr { region, at } = start;
        let Some(inbox) = self.inbox.as_mut().filter(|_| at.cpu == 0) else {
            // SAFETY: each range is inside the region, which the CPU can address here: only a rank with a GPU has
            // memory that it cannot.
            return values.map(|(offset, value, bytes)| unsafe { write_value(at.cpu + offset, value, bytes) }).count();
        };
        // SAFETY: each range is inside the region, which stays until the inbox has applied the entries.
        let count = unsafe { inbox.push_values(values.map(|(offset, value, bytes)| (at.gpu + offset, value, bytes))) };
        self.regions.touch(region, inbox.written());
        count
    }

    /// Changes an aligned word, after all that came before. The old value goes to `result`, a reply buffer or 0.
    #[inline]
    pub fn update(
        &mut self,
        RegionAddr { region, at }: RegionAddr,
        op: AtomicOp,
        operand: u64,
        compare: u64,
        result: u64,
    ) -> bool {
        if let Some(inbox) = &self.inbox {
            let atomic = Atomic::new(op, at.gpu, at.cpu != 0, operand, compare, result);
            let atomic = if at.cpu != 0 && !inbox.has_host_atomics() { atomic.within_gpu() } else { atomic };
            // SAFETY: the address is checked, and its region and the reply buffer are kept until the entry is applied.
            return self.enqueue(region, InboxRing::Atomics, 1, |inbox| unsafe { inbox.push_atomic(atomic) });
        }
        // Pairs with the acquire of whoever waits on the word: what arrived before it is in place.
        sys::fence(true);
        // SAFETY: a checked, aligned word of host memory.
        let old = op.apply(unsafe { &*(at.cpu as *const Word64) }, operand, compare);
        if result != 0 {
            // SAFETY: `result` is a reply buffer that the caller holds, which is aligned and has room for a word.
            unsafe { (result as *mut u64).write(old) };
        }
        true
    }

    /// Copies a get's bytes into a reply buffer, and returns where in it they will be.
    pub fn read(&mut self, RegionAddr { region, at }: RegionAddr, bytes: usize, buffer: u64) -> Option<u64> {
        // SAFETY: as in `update`, and a frame asks for no more than a buffer holds.
        unsafe {
            if at.cpu != 0 {
                copy_shared(buffer as _, at.cpu as _, bytes);
                return Some(buffer);
            }
            let to = buffer + at.gpu % 16;
            self.enqueue(region, InboxRing::Copies, bytes.div_ceil(ENTRY_BYTES), |inbox| inbox.copy(to, at.gpu, bytes))
                .then_some(to)
        }
    }
}
