//! Signals and atomics on a peer's 64-bit words. Each follows everything before it on its channel.

use super::{ONLY_SETS, check_flags, rings_db};
use crate::descriptor::{DescriptorFlags, DescriptorSnapshot, Span};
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
    /// An update of the word at `offset`, which may be checked later.
    #[inline(always)]
    pub fn new(import: &DescriptorSnapshot, offset: u64, channel: u32, op: AtomicOp, operand: u64) -> Self {
        // Every atomic goes by the first rail, which is channel 0's.
        Self { op, word: import.word(offset, if op == AtomicOp::Set { channel } else { 0 }), operand, compare: 0 }
    }

    /// Whether these flags let it go through the mapping, although atomics on its import do not.
    #[inline(always)]
    pub fn may_map(&self, flags: u32) -> bool {
        (flags & ONLY_SETS != 0) & (self.op == AtomicOp::Set) & (self.word.mapped != 0)
    }

    /// The same update, through the mapping if it [may](Self::may_map) and no queued operation is still on its way.
    #[inline(always)]
    pub fn mapped_if_allowed(self, queue: &Queue, flags: u32) -> Self {
        if self.may_map(flags) && !self.word.has(DescriptorFlags::TWO_PATHS) && queue.is_settled() {
            Self { word: self.word.with_mapped_atomics(), ..self }
        } else {
            self
        }
    }

    /// The queue that must carry it, if it is an atomic and its channel leads to another NIC than the peer's first.
    #[inline(always)]
    pub fn first_rail<'a>(&self, queue: &'a Queue) -> Option<&'a Queue> {
        if self.word.has(DescriptorFlags::RAILS) & (self.op != AtomicOp::Set) { queue.first_rail() } else { None }
    }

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
    /// two, and those of `queue` if the update is mapped or `changes_rail`. A wait is much code, so all go through one.
    #[inline(always)]
    fn await_earlier_wqes(&self, queue: &Queue, changes_rail: bool) -> Result<(), Status> {
        let mut is_own = !self.word.has(DescriptorFlags::TWO_PATHS);
        let mut next = if is_own { queue } else { queue.twin() };
        loop {
            if changes_rail | !is_own {
                next.post_flush_or_fail().into_result()?;
            }
            if (self.is_mapped() | changes_rail | !is_own)
                && let Some(end) = next.unfinished()
            {
                next.finish_or_fail(self.word.paths, end).into_result()?;
            }
            if is_own {
                return Ok(());
            }
            (next, is_own) = (queue, true);
        }
    }

    /// Applies the update after everything before it on the channel. With `fetches`, it waits for the old value.
    ///
    /// An atomic that changes rail is flushed on both sides, since nothing else orders two NICs' writes.
    #[inline(always)]
    fn apply(&self, mut queue: &Queue, gather: bool, fetches: bool, ring_db: bool) -> Result<u64, Status> {
        let needs_sys_scope = self.is_mapped() && self.covers_other_memory(queue);
        let (changes_rail, mut is_posted, mut old) = (self.first_rail(queue).is_some(), false, 0);
        loop {
            self.await_earlier_wqes(queue, changes_rail)?;
            if is_posted {
                return Ok(old);
            } else if self.is_mapped() {
                old = self.apply_mapped(queue, needs_sys_scope);
                if fetches {
                    // Pairs with the fence before the update that `old` came from, so that atomics can make a lock.
                    sys::fence(needs_sys_scope);
                }
                return Ok(old);
            }
            if changes_rail {
                queue = queue.first_rail().unwrap_or(queue);
            }
            // After a failure the consumer may still write the cell, so it stays claimed until the peer is
            // disconnected.
            let cell = if fetches { queue.claim_cell(self.word.paths)? } else { RESULT_CELLS };
            let end = self.post(queue, gather, cell, ring_db | self.word.never_defers())?;
            if fetches {
                queue.finish_or_fail(self.word.paths, end).into_result()?;
                old = queue.release_cell(cell);
            }
            if !changes_rail {
                return Ok(old);
            }
            is_posted = true;
        }
    }

    /// Applies the update as a signal, after everything before it on the channel.
    #[inline(always)]
    pub fn signal(self, queue: &Queue, gather: bool, flags: u32) -> Result<(), Status> {
        self.mapped_if_allowed(queue, flags).apply(queue, gather, false, rings_db(flags)).map(drop)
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
    /// A set is a write, which only strong ordering keeps behind earlier ones. That flag also lets a proxy tell it from
    /// an 8-byte put. An atomic stays behind writes by itself, and the fence bit orders it after RDMA READs.
    #[inline(always)]
    pub fn fill(&self, slot: WqeSlot, (first, count): (u32, u32), queue: &Queue, cell: u32) {
        let (flushes_left, is_behind_flush) = (count - 1 - slot.nth, slot.nth != first);
        if flushes_left != 0 {
            return queue.fill_flush_wqe(slot, flushes_left, !is_behind_flush);
        }
        let Self { operand, compare, .. } = *self;
        if self.op == AtomicOp::Set {
            let [low, high] = split(operand);
            let operands = Operands::Inline { words: [low, high, 0, 0, 0, 0, 0], bytes: 8 };
            return slot.fill(Opcode::Write, WqeFlags::STRONG_ORDER, &self.word, operands);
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
        queue.fence_before_signal();
        let posted = queue.post(
            self.word.paths,
            gather,
            count + flushes_after,
            ring_db,
            #[inline(always)]
            |slot| {
                if flushes_after != 0 && slot.nth == count {
                    queue.fill_nth_flush_wqe(slot, 0, false);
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
    (op, operand): (AtomicOp, u64),
    work: impl FnOnce(&Queue, Update) -> Result<(), Status>,
) -> Result<(), Status> {
    team.sync();
    team.by_leader(
        #[inline(always)]
        || {
            dst.check_kind()?;
            // SAFETY: the crate's contract covers the handle, and `check_word` finds it live.
            unsafe {
                let dst = dst.read().within(team.paths());
                let update = Update::new(&dst, offset, channel, op, operand);
                dst.check_word(offset, true).and(dst.check_channel(channel)).and(check_flags(flags))?;
                dst.check_word_path()?;
                work(dst.queue(channel), update)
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
            (op, operand),
            #[inline(always)]
            |queue, update| update.signal(queue, T::ALONE, flags),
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
            (op, operand),
            #[inline(always)]
            |queue, update| Update { compare, ..update }.apply(queue, T::ALONE, true, true).map(|found| old = found),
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
