//! Signals and atomics on a peer's 64-bit words. Each follows everything before it on its channel.

use super::{check_flags, rings_db};
use crate::descriptor::{DescriptorFlags, Span};
use crate::inbox::AtomicOp;
use crate::queue::{Queue, RESULT_CELLS, WqeSlot};
use crate::sys::{self, Word64, split};
use crate::wqe::{Opcode, Operands, WqeFlags};
use crate::{RemoteHandle, Status, Team};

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
        self.word.has(DescriptorFlags::MAPPED_ATOMICS)
    }

    /// Whether the word lies beyond the poster's GPU.
    #[inline(always)]
    pub fn is_far(&self) -> bool {
        !self.word.has(DescriptorFlags::SAME_GPU)
    }

    /// Whether the channel has one queue, and [`Update::await_turn`] would return [`Update::is_far`] at once.
    #[inline(always)]
    pub fn is_clear(&self, queue: &Queue) -> bool {
        !self.word.has(DescriptorFlags::TWO_PATHS)
            & (!queue.needs_sys_fence() | self.is_far())
            & queue.unfinished().is_none()
    }

    /// Waits until whatever is queued on the channel has arrived. Returns whether the word, or any mapped data that it
    /// may vouch for, lies beyond the poster's GPU.
    #[inline(always)]
    pub fn await_turn(&self, queue: &Queue) -> Result<bool, Status> {
        let is_far = queue.needs_sys_fence() | self.is_far() | self.word.has(DescriptorFlags::TWO_PATHS);
        if let Some(end) = queue.unfinished() {
            queue.finish_or_fail(end).into_result()?;
        }
        Ok(is_far)
    }

    /// The queue of the word's own path, given either of its channel's.
    #[inline(always)]
    pub fn own_queue<'a>(&self, queue: &'a Queue) -> &'a Queue {
        if self.word.has(DescriptorFlags::TWO_PATHS) && queue.is_fallback() != self.word.has(DescriptorFlags::STAGED) {
            queue.twin()
        } else {
            queue
        }
    }

    /// Waits until whatever took the channel's other path, if it has one, is visible at the peer.
    #[inline(always)]
    fn follow_other_path(&self, queue: &Queue) -> Result<(), Status> {
        if self.word.has(DescriptorFlags::TWO_PATHS) { queue.twin().flush_or_fail().into_result() } else { Ok(()) }
    }

    /// Carries it out as a signal, after all that came before it on the channel.
    #[inline(always)]
    pub fn signal(&self, queue: &Queue, gather: bool, ring_db: bool) -> Result<(), Status> {
        self.follow_other_path(queue)?;
        if self.is_mapped() {
            self.apply_mapped(queue, self.await_turn(queue)?);
            Ok(())
        } else {
            self.post(queue, gather, RESULT_CELLS, ring_db | self.word.never_defers()).map(drop)
        }
    }

    /// Carries it out through the mapping, in its turn.
    #[inline(always)]
    pub fn apply_mapped(&self, queue: &Queue, is_far: bool) -> u64 {
        // Pairs with the acquire of whoever waits on the word: every mapped put before this is in place.
        sys::fence(is_far);
        // SAFETY: the span is a checked, aligned word of a mapping.
        let old = self.op.apply(unsafe { &*(self.word.mapped as *const Word64) }, self.operand, self.compare);
        queue.note_mapped_signal();
        old
    }

    /// How many requests it takes. Its own is the last.
    #[inline(always)]
    pub fn requests(&self, queue: &Queue) -> u32 {
        queue.flushes_before(self.op == AtomicOp::Set) + 1
    }

    /// Writes one of them, which are those from `first` to before `count` of a post. The old value goes to that cell.
    ///
    /// The fence keeps it behind earlier reads, and tells a proxy a signal from a put of eight bytes.
    #[inline(always)]
    pub fn fill(&self, place: WqeSlot, (first, count): (u32, u32), queue: &Queue, cell: u32) {
        let (flushes_left, is_behind_flush) = (count - 1 - place.nth, place.nth != first);
        if flushes_left != 0 {
            return queue.fill_flush_wqe(place, flushes_left);
        }
        let Self { operand, compare, .. } = *self;
        if self.op == AtomicOp::Set {
            let [low, high] = split(operand);
            let operands = Operands::Inline { words: [low, high, 0, 0, 0, 0, 0], bytes: 8 };
            return place.fill(Opcode::Write, WqeFlags::FENCE, &self.word, operands);
        }
        let opcode = if self.op == AtomicOp::Add { Opcode::FetchAdd } else { Opcode::CompareSwap };
        let (result, result_key) = queue.result_cell(cell);
        let result_address = core::ptr::from_ref(result) as u64;
        let flags = if is_behind_flush | queue.fences_atomics() { WqeFlags::FENCE } else { WqeFlags::empty() };
        place.fill(opcode, flags, &self.word, Operands::Atomic { operand, compare, result_address, result_key });
    }

    /// Posts it, and returns the index after it.
    #[inline(always)]
    fn post(&self, queue: &Queue, gather: bool, cell: u32, ring_db: bool) -> Result<u32, Status> {
        let count = self.requests(queue);
        let flushes_after = if cell == RESULT_CELLS { 0 } else { queue.flushes_after_fetch() };
        queue.fence_sys_before_post();
        let posted = queue.post(
            gather,
            count + flushes_after,
            ring_db,
            #[inline(always)]
            |place| {
                if flushes_after != 0 && place.nth == count {
                    queue.fill_nth_flush_wqe(place, 0);
                } else {
                    self.fill(place, (0, count), queue, cell);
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

/// Synchronises the team, and has its leader check a word of an import, and do `work` on it.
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
                let dst = dst.read();
                dst.check_word(offset, true).and(dst.check_channel(channel)).and(check_flags(flags))?;
                work(dst.queue(channel), dst.span(offset))
            }
        },
    )
}

#[inline(always)]
pub(super) unsafe fn signal<T: Team>(
    team: T,
    op: AtomicOp,
    dst: (RemoteHandle, u64),
    operand: u64,
    channel: u32,
    flags: u32,
) -> Result<(), Status> {
    // SAFETY: the caller's promise.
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
    // SAFETY: the caller's promise.
    unsafe {
        with_word(
            team,
            dst,
            channel,
            0,
            #[inline(always)]
            |queue, word| {
                let update = Update { op, word, operand, compare };
                update.follow_other_path(queue)?;
                if update.is_mapped() {
                    let is_far = update.await_turn(queue)?;
                    old = update.apply_mapped(queue, is_far);
                    // Pairs with the fence before the update that `old` came from, so that atomics can make a lock.
                    sys::fence(is_far);
                } else {
                    // A cell that a failure leaves claimed may yet be written, so it stays so until the peer is disconnected.
                    let cell = queue.claim_cell()?;
                    queue.finish_or_fail(update.post(queue, T::ALONE, cell, true)?).into_result()?;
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
    // SAFETY: the caller's promise.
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
    // SAFETY: the caller's promise.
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
    // SAFETY: the caller's promise.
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
    // SAFETY: the caller's promise.
    unsafe { fetch(team, AtomicOp::CompareSwap, (dst, offset), value, expected, channel) }
}
