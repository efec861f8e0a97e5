//! Signals and atomics on a peer's 64-bit words. Each follows everything before it on its channel.

use super::{check_flags, rings_db};
use crate::descriptor::{DescriptorFlags, Span};
use crate::inbox::AtomicOp;
use crate::queue::{Queue, RESULT_CELLS, WqeSlot};
use crate::sys::{self, Word64, split};
use crate::wqe::{Opcode, Operands, WqeFlags};
use crate::{PathSet, RemoteHandle, Status, Team};

/// How a put changes its signal.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SignalOp {
    /// Store the value.
    Set = 0,
    /// Add the value, wrapping.
    Add = 1,
}

impl SignalOp {
    /// The operation with this number, which may come from C.
    #[inline(always)]
    pub const fn from_code(code: u32) -> Result<Self, Status> {
        match code {
            0 => Ok(Self::Set),
            1 => Ok(Self::Add),
            _ => Err(Status::InvalidArgument),
        }
    }
}

impl From<SignalOp> for AtomicOp {
    #[inline(always)]
    fn from(op: SignalOp) -> Self {
        match op {
            SignalOp::Set => Self::Set,
            SignalOp::Add => Self::Add,
        }
    }
}

/// A change to a checked word of an import.
#[derive(Clone, Copy)]
pub(super) struct Update {
    pub op: AtomicOp,
    pub word: Span,
    pub operand: u64,
    pub compare: u64,
}

impl Update {
    #[inline(always)]
    pub fn is_mapped(&self) -> bool {
        (self.word.paths == PathSet::Mapped) | self.word.has(DescriptorFlags::MAPPED_ATOMICS)
    }

    /// Whether the word is outside the posting thread's GPU, so that fences need system scope.
    #[inline(always)]
    pub fn needs_sys_scope(&self) -> bool {
        !self.word.has(DescriptorFlags::SAME_GPU)
    }

    /// Whether the channel has one queue, with no WQE to wait for, and a fence of [the word's
    /// scope](Update::needs_sys_scope) is enough.
    #[inline(always)]
    pub fn is_clear(&self, queue: &Queue) -> bool {
        !self.word.has(DescriptorFlags::TWO_PATHS)
            & (!queue.needs_sys_fence() | self.needs_sys_scope())
            & queue.unfinished().is_none()
    }

    /// Whether the fence before a mapped update needs system scope, because the word, or mapped data that the signal
    /// covers, is outside the posting thread's GPU.
    #[inline(always)]
    fn covers_other_memory(&self, queue: &Queue) -> bool {
        queue.needs_sys_fence() | self.needs_sys_scope() | self.word.has(DescriptorFlags::TWO_PATHS)
    }

    /// Given either queue of the channel, returns the one whose path reaches the word.
    #[inline(always)]
    pub fn own_queue<'a>(&self, queue: &'a Queue) -> &'a Queue {
        if self.word.has(DescriptorFlags::TWO_PATHS) && queue.is_fallback() != self.word.has(DescriptorFlags::STAGED) {
            queue.twin()
        } else {
            queue
        }
    }

    /// Waits for the WQEs that the update would not follow by itself: those of the channel's other queue, if it has
    /// two, and for a mapped update those of `queue`. A wait is much code, so both go through one.
    #[inline(always)]
    fn await_earlier_wqes(&self, queue: &Queue) -> Result<(), Status> {
        let mut next = queue;
        if self.word.has(DescriptorFlags::TWO_PATHS) {
            next = queue.twin();
            next.post_flush_or_fail().into_result()?;
        }
        loop {
            let is_own = core::ptr::eq(next, queue);
            if (self.is_mapped() | !is_own)
                && let Some(end) = next.unfinished()
            {
                next.finish_or_fail(self.word.paths, end).into_result()?;
            }
            if is_own {
                return Ok(());
            }
            next = queue;
        }
    }

    /// Applies the update as a signal, after everything before it on the channel.
    #[inline(always)]
    pub fn signal(&self, queue: &Queue, gather: bool, ring_db: bool) -> Result<(), Status> {
        let needs_sys_scope = self.is_mapped() && self.covers_other_memory(queue);
        self.await_earlier_wqes(queue)?;
        if self.is_mapped() {
            self.apply_mapped(queue, needs_sys_scope);
            Ok(())
        } else {
            self.post(queue, gather, RESULT_CELLS, ring_db | self.word.never_defers()).map(drop)
        }
    }

    /// Applies the update through the mapping. Earlier WQEs on the channel must have completed.
    #[inline(always)]
    pub fn apply_mapped(&self, queue: &Queue, needs_sys_scope: bool) -> u64 {
        let operand = sys::unshared(self.operand);
        // Pairs with the acquire of whoever waits on the word: every mapped put before this is in place.
        sys::fence(needs_sys_scope);
        // SAFETY: the span is a checked, aligned word of a mapping.
        let old = self.op.apply(unsafe { &*(self.word.mapped as *const Word64) }, operand, self.compare);
        queue.note_mapped_signal();
        old
    }

    /// How many WQEs the update takes: any flush READs, and then its own.
    #[inline(always)]
    pub fn wqe_count(&self, queue: &Queue) -> u32 {
        queue.flushes_before(self.op == AtomicOp::Set) + 1
    }

    /// Writes one of those WQEs, which are numbers `first..count` of a post. An atomic's old value goes to `cell`.
    ///
    /// The fence bit orders the update after earlier RDMA READs. It also lets a proxy tell a signal from an 8-byte put.
    #[inline(always)]
    pub fn fill(&self, slot: WqeSlot, (first, count): (u32, u32), queue: &Queue, cell: u32) {
        let (flushes_left, is_behind_flush) = (count - 1 - slot.nth, slot.nth != first);
        if flushes_left != 0 {
            return queue.fill_flush_wqe(slot, flushes_left);
        }
        let Self { operand, compare, .. } = *self;
        if self.op == AtomicOp::Set {
            let [low, high] = split(operand);
            let operands = Operands::Inline { words: [low, high, 0, 0, 0, 0, 0], bytes: 8 };
            return slot.fill(Opcode::Write, WqeFlags::FENCE, &self.word, operands);
        }
        let opcode = if self.op == AtomicOp::Add { Opcode::FetchAdd } else { Opcode::CompareSwap };
        let (result, result_key) = queue.result_cell(cell);
        let result_address = core::ptr::from_ref(result) as u64;
        let flags = if is_behind_flush | queue.fences_atomics() { WqeFlags::FENCE } else { WqeFlags::empty() };
        slot.fill(opcode, flags, &self.word, Operands::Atomic { operand, compare, result_address, result_key });
    }

    /// Posts the update, and returns the index after its last WQE.
    #[inline(always)]
    pub fn post(&self, queue: &Queue, gather: bool, cell: u32, ring_db: bool) -> Result<u32, Status> {
        let count = self.wqe_count(queue);
        let flushes_after = if cell == RESULT_CELLS { 0 } else { queue.flushes_after_fetch() };
        queue.fence_sys_before_post();
        let posted = queue.post(
            self.word.paths,
            gather,
            count + flushes_after,
            ring_db,
            #[inline(always)]
            |slot| {
                if flushes_after != 0 && slot.nth == count {
                    queue.fill_nth_flush_wqe(slot, 0);
                } else {
                    self.fill(slot, (0, count), queue, cell);
                }
            },
        );
        posted.status.into_result()?;
        if posted.must_publish {
            queue.publish()?;
        }
        Ok(posted.end)
    }
}

/// Synchronises the team. Its leader then checks a word of an import, and runs `work` on it.
///
/// # Safety
/// See [the crate's contract](crate#safety).
#[inline(always)]
unsafe fn with_word(
    team: impl Team,
    (dst, offset): (RemoteHandle, u64),
    channel: u32,
    flags: u32,
    work: impl FnOnce(&Queue, Span) -> Result<(), Status>,
) -> Result<(), Status> {
    team.sync();
    team.by_leader(
        #[inline(always)]
        || {
            dst.check_kind()?;
            // SAFETY: the crate's contract covers the handle, and `check_word` finds it live.
            unsafe {
                let dst = dst.read().within(team.paths());
                dst.check_word(offset, true).and(dst.check_channel(channel)).and(check_flags(flags))?;
                dst.check_word_path()?;
                work(dst.queue(channel), dst.span(offset))
            }
        },
    )
}

/// # Safety
/// See [the crate's contract](crate#safety).
#[inline(always)]
pub(super) unsafe fn signal<T: Team>(
    team: T,
    op: AtomicOp,
    dst: (RemoteHandle, u64),
    operand: u64,
    channel: u32,
    flags: u32,
) -> Result<(), Status> {
    // SAFETY: the caller upholds this function's contract.
    unsafe {
        with_word(
            team,
            dst,
            channel,
            flags,
            #[inline(always)]
            |queue, word| Update { op, word, operand, compare: 0 }.signal(queue, T::ALONE, rings_db(flags)),
        )
    }
}

/// # Safety
/// See [the crate's contract](crate#safety).
#[inline(always)]
unsafe fn fetch<T: Team>(
    team: T,
    op: AtomicOp,
    dst: (RemoteHandle, u64),
    operand: u64,
    compare: u64,
    channel: u32,
) -> Result<u64, Status> {
    let mut old = 0;
    // SAFETY: the caller upholds this function's contract.
    unsafe {
        with_word(
            team,
            dst,
            channel,
            0,
            #[inline(always)]
            |queue, word| {
                let update = Update { op, word, operand, compare };
                let needs_sys_scope = update.is_mapped() && update.covers_other_memory(queue);
                update.await_earlier_wqes(queue)?;
                if update.is_mapped() {
                    old = update.apply_mapped(queue, needs_sys_scope);
                    // Pairs with the fence before the update that `old` came from, so that atomics can make a lock.
                    sys::fence(needs_sys_scope);
                } else {
                    // After a failure the consumer may still write the cell, so it stays claimed until the peer is
                    // disconnected.
                    let cell = queue.claim_cell(word.paths)?;
                    queue.finish_or_fail(word.paths, update.post(queue, T::ALONE, cell, true)?).into_result()?;
                    old = queue.release_cell(cell);
                }
                Ok(())
            },
        )
    }?;
    Ok(team.share_wide(old))
}

/// Adds `value` to a peer's signal, once for the team, after every put and get before it on the channel.
///
/// # Safety
/// See [the crate's contract](crate#safety).
#[inline(always)]
pub unsafe fn signal_add(
    team: impl Team,
    dst: RemoteHandle,
    offset: u64,
    value: u64,
    channel: u32,
    flags: u32,
) -> Result<(), Status> {
    // SAFETY: the caller upholds this function's contract.
    unsafe { signal(team, AtomicOp::Add, (dst, offset), value, channel, flags) }
}

/// Stores `value` in a peer's signal, after every put and get before it on the channel.
///
/// # Safety
/// See [the crate's contract](crate#safety).
#[inline(always)]
pub unsafe fn signal_set(
    team: impl Team,
    dst: RemoteHandle,
    offset: u64,
    value: u64,
    channel: u32,
    flags: u32,
) -> Result<(), Status> {
    // SAFETY: the caller upholds this function's contract.
    unsafe { signal(team, AtomicOp::Set, (dst, offset), value, channel, flags) }
}

/// Adds `value` to a peer's word, once for the team, and waits for what it held.
///
/// # Safety
/// See [the crate's contract](crate#safety).
#[inline(always)]
pub unsafe fn fetch_add(
    team: impl Team,
    dst: RemoteHandle,
    offset: u64,
    value: u64,
    channel: u32,
) -> Result<u64, Status> {
    // SAFETY: the caller upholds this function's contract.
    unsafe { fetch(team, AtomicOp::Add, (dst, offset), value, 0, channel) }
}

/// Stores `value` in a peer's word if it holds `expected`, once for the team, and waits for what it held.
///
/// # Safety
/// See [the crate's contract](crate#safety).
#[inline(always)]
pub unsafe fn compare_swap(
    team: impl Team,
    dst: RemoteHandle,
    offset: u64,
    expected: u64,
    value: u64,
    channel: u32,
) -> Result<u64, Status> {
    // SAFETY: the caller upholds this function's contract.
    unsafe { fetch(team, AtomicOp::CompareSwap, (dst, offset), value, expected, channel) }
}
