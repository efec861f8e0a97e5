//! Put, get, put with signal, and put of a value.

use super::atomic::{self, SignalOp, Update};
use super::send::{Transfer, send};
use super::spread::Signal;
use super::{ALIGNED, DEFER, IN_PLACE, check_copy_flags, check_flags, rings_db};
use crate::descriptor::{DescriptorFlags, Span, ensure};
use crate::queue::Queue;
use crate::sys::{Unit, split};
use crate::wqe::{Opcode, Operands, WqeFlags};
use crate::{LocalHandle, RemoteHandle, Status, Team, Thread};

/// Whether a single thread copies one aligned word.
#[inline(always)]
pub(super) fn is_one_word<T: Team>(team: T, to: u64, from: u64, bytes: u64) -> bool {
    (T::ALONE && T::ADDRESSES_MEMORY && team.size() == 1) & (bytes == 8) & (to | from).is_multiple_of(8)
}

/// Copies between checked ranges, as the flags of a put or a get say. The team is not synchronised on return.
///
/// # Safety
/// As for [`Team::copy`], and the flags are checked.
#[inline(always)]
pub(super) unsafe fn copy(team: impl Team, to: u64, from: u64, bytes: u64, flags: u32) -> Result<(), Status> {
    // SAFETY: the caller upholds this function's contract.
    unsafe {
        if flags & IN_PLACE != 0 {
            Ok(())
        } else if flags & ALIGNED != 0 {
            team.copy_in_few_registers(to, from, bytes, true)
        } else {
            team.copy(to, from, bytes)
        }
    }
}

impl Transfer {
    /// The low bits of its addresses and its length, or-ed together.
    #[inline(always)]
    fn alignment(&self) -> u64 {
        self.remote.address | self.remote.mapped | self.local.address | self.bytes
    }
}

/// Copies the bytes of a mapped import directly, unless the channel has failed, and empties `transfer`.
///
/// Returns the leader's `is_clear` from before the copy. True means that the channel has not failed, and that its queue
/// needs no further work.
///
/// # Safety
/// Both spans of `transfer` are checked, the remote one is mapped, and the team is synchronised.
#[inline(always)]
unsafe fn copy_mapped<T: Team>(
    team: T,
    queue: &Queue,
    transfer: &mut Transfer,
    flags: u32,
    is_clear: impl FnOnce() -> bool,
) -> Result<bool, Status> {
    let Transfer { opcode, remote: Span { mapped, .. }, local: Span { address, .. }, bytes } = *transfer;
    // Keeping the spans would hold registers all through the copy.
    *transfer = Transfer { opcode, remote: Span::empty(team.paths()), local: Span::empty(team.paths()), bytes: 0 };
    let (to, from) = if opcode == Opcode::Write { (mapped, address) } else { (address, mapped) };
    // A single thread's 8-byte put is all latency, so its load overlaps those of the queue's state, and it skips the
    // copy loops. A get cannot load that early: a lost peer's memory may fault.
    let is_word = (opcode == Opcode::Write) & (flags & IN_PLACE == 0) & is_one_word(team, to, from, bytes);
    // SAFETY: both spans are checked, by this function's contract. Likewise below.
    let word = if is_word { unsafe { u64::load(from) } } else { 0 };
    let is_clear = team.any(team.leads() && is_clear());
    if !is_clear {
        team.by_leader(
            #[inline(always)]
            || queue.check(),
        )?;
    }
    // SAFETY: as above.
    unsafe { if is_word { u64::store(to, word) } else { copy(team, to, from, bytes, flags)? } };
    team.sync();
    Ok(is_clear)
}

/// # Safety
/// See [the crate's contract](crate#safety).
#[inline(always)]
pub(super) unsafe fn transfer(
    team: impl Team,
    opcode: Opcode,
    (remote, remote_offset): (RemoteHandle, u64),
    (local, local_offset): (LocalHandle, u64),
    bytes: u64,
    channel: u32,
    flags: u32,
) -> Result<(), Status> {
    team.sync();
    ensure!(Thread; remote.check_kind(), local.check_kind());
    // SAFETY: the crate's contract covers the handles; the rest acts on checked spans, in a synchronised team.
    unsafe {
        let (remote, local) = (remote.read().within(team.paths()), local.read());
        let mut transfer =
            Transfer { opcode, remote: remote.span(remote_offset), local: local.span(local_offset), bytes };
        ensure!(team;
            remote.check_same_context(&local),
            remote.check_access(remote_offset, bytes, opcode == Opcode::Write),
            local.check_access(local_offset, bytes, opcode == Opcode::Read),
            remote.check_channel(channel),
            check_copy_flags(flags, opcode == Opcode::Write, transfer.alignment()),
            remote.check_data_path(),
        );
        let queue = remote.queue(channel);
        // A post to another process by one NIC passes all three with one branch.
        if transfer.remote.is_mapped() | remote.has(DescriptorFlags::HAS_ALIAS | DescriptorFlags::RAILS) {
            remote.check_apart(remote_offset, &local, local_offset, bytes)?;
            transfer.take_rail_keys([&remote, &local], queue, channel);
            let is_clear = || queue.check().is_ok() & !(queue.has_backlog() & rings_db(flags));
            if transfer.remote.is_mapped() && copy_mapped(team, queue, &mut transfer, flags, is_clear)? {
                return Ok(());
            }
        }
        send(team, queue, transfer, None, rings_db(flags))
    }
}

/// Writes `bytes` from a local region to a peer's. The source may be reused after a [`flush`](crate::flush). If the two
/// ranges are of the same memory, they must be equal or apart.
///
/// # Safety
/// See [the crate's contract](crate#safety).
#[inline(always)]
pub unsafe fn put(
    team: impl Team,
    dst: RemoteHandle,
    dst_offset: u64,
    src: LocalHandle,
    src_offset: u64,
    bytes: u64,
    channel: u32,
    flags: u32,
) -> Result<(), Status> {
    // SAFETY: the caller upholds this function's contract.
    unsafe { transfer(team, Opcode::Write, (dst, dst_offset), (src, src_offset), bytes, channel, flags) }
}

/// Reads `bytes` from a peer's region into a local one. They are there after a [`flush`](crate::flush). To read what
/// an earlier put or signal wrote, flush between them.
///
/// # Safety
/// See [the crate's contract](crate#safety).
#[inline(always)]
pub unsafe fn get(
    team: impl Team,
    dst: LocalHandle,
    dst_offset: u64,
    src: RemoteHandle,
    src_offset: u64,
    bytes: u64,
    channel: u32,
    flags: u32,
) -> Result<(), Status> {
    // SAFETY: the caller upholds this function's contract.
    unsafe { transfer(team, Opcode::Read, (src, src_offset), (dst, dst_offset), bytes, channel, flags) }
}

/// A [`put`], then one update of a signal of the same peer, which is seen only after the last byte.
///
/// # Safety
/// See [the crate's contract](crate#safety).
#[inline(always)]
pub unsafe fn put_signal(
    team: impl Team,
    dst: RemoteHandle,
    dst_offset: u64,
    src: LocalHandle,
    src_offset: u64,
    bytes: u64,
    signal: RemoteHandle,
    signal_offset: u64,
    op: SignalOp,
    value: u64,
    channel: u32,
    flags: u32,
) -> Result<(), Status> {
    team.sync();
    ensure!(Thread; dst.check_kind(), src.check_kind(), signal.check_kind());
    // SAFETY: the crate's contract covers the handles; the rest acts on checked spans, in a synchronised team.
    unsafe {
        let (dst, src, signal) = (dst.read().within(team.paths()), src.read(), signal.read().within(team.paths()));
        let update = Update::new(&signal, signal_offset, channel, op.into(), value);
        let mut transfer =
            Transfer { opcode: Opcode::Write, remote: dst.span(dst_offset), local: src.span(src_offset), bytes };
        // Fast path: a single thread's mapped word and signal are all latency, so they go before every other branch.
        // Only the checks that make the loads safe come before the loads. Two aligned words cannot partly overlap.
        let (to, from) = (transfer.remote.mapped, transfer.local.address);
        let is_loadable = dst.check_same_context(&src).is_ok()
            & dst.check_live().is_ok()
            & dst.check_channel(channel).is_ok()
            & src.check_read(src_offset, 8).is_ok();
        if is_one_word(team, to, from, bytes) & (to != 0) & is_loadable {
            let (queue, word) = (dst.queue(channel), u64::load(from));
            if update.is_clear(queue)
                & signal.maps_signals()
                & dst.check_write(dst_offset, 8).is_ok()
                & signal.check_word(signal_offset, true).is_ok()
                & signal.has_same_queues(&dst)
                & check_flags(flags).is_ok()
            {
                u64::store(to, word);
                update.apply_mapped(queue, update.needs_sys_scope());
                return Ok(());
            }
        }
        ensure!(team;
            dst.check_same_context(&src),
            dst.check_write(dst_offset, bytes),
            src.check_read(src_offset, bytes),
            dst.check_channel(channel),
            signal.check_word(signal_offset, true),
            signal.check_same_peer(&dst),
            check_copy_flags(flags, true, transfer.alignment()),
            dst.check_data_path(),
            signal.check_word_path(),
        );
        dst.check_apart(dst_offset, &src, src_offset, bytes)?;
        let queue = dst.queue(channel);
        transfer.take_rail_keys([&dst, &src], queue, channel);
        let is_clear =
            transfer.remote.is_mapped() && copy_mapped(team, queue, &mut transfer, flags, || update.is_clear(queue))?;
        // The host may set the flag between two threads' reads of it.
        let is_separate = update.is_mapped()
            || update.may_map(flags)
            || update.first_rail(queue).is_some()
            || team.any(update.word.has(DescriptorFlags::TWO_PATHS));
        if transfer.bytes != 0 || !is_separate {
            send(team, queue, transfer, (!is_separate).then_some(update), rings_db(flags))?;
        }
        if !is_separate {
            return Ok(());
        }
        team.by_leader(
            #[inline(always)]
            || {
                if is_clear & update.is_mapped() {
                    update.apply_mapped(queue, update.needs_sys_scope());
                    return Ok(());
                }
                update.signal(update.own_queue(queue), false, flags & !DEFER)
            },
        )
    }
}

/// Writes the low `bytes` of `value`, from 1 to 8, to a peer's region. An aligned four or eight are never torn.
///
/// # Safety
/// See [the crate's contract](crate#safety).
#[inline(always)]
pub unsafe fn put_value<T: Team>(
    team: T,
    dst: RemoteHandle,
    dst_offset: u64,
    value: u64,
    bytes: u32,
    channel: u32,
    flags: u32,
) -> Result<(), Status> {
    team.sync();
    team.by_leader(
        #[inline(always)]
        || {
            if !(1..=8).contains(&bytes) {
                return Err(Status::InvalidArgument);
            }
            dst.check_kind()?;
            // SAFETY: the crate's contract.
            let dst = unsafe { dst.read() }.within(team.paths());
            dst.check_write(dst_offset, u64::from(bytes)).and(check_flags(flags)).and(dst.check_channel(channel))?;
            dst.check_data_path()?;
            // SAFETY: `check_write` found the import live.
            let (queue, mut span) = (unsafe { dst.queue(channel) }, dst.span(dst_offset));
            if dst.has_rails() {
                span.key = dst.key_on(channel);
            }
            let ring_db = rings_db(flags) | span.never_defers();
            let must_publish = if !span.is_mapped() {
                let [low, high] = split(value);
                let operands = Operands::Inline { words: [low, high, 0, 0, 0, 0, 0], bytes };
                let posted = queue.post(
                    team.paths(),
                    T::ALONE,
                    1,
                    ring_db,
                    #[inline(always)]
                    |slot| slot.fill(Opcode::Write, WqeFlags::empty(), &span, operands),
                );
                posted.status.into_result()?;
                posted.must_publish
            } else {
                queue.check()?;
                // SAFETY: the span is checked.
                unsafe { team.write_value(span.mapped, value, bytes) }?;
                ring_db && queue.has_backlog()
            };
            if must_publish { queue.publish() } else { Ok(()) }
        },
    )
}

/// A [`put_value`], then one update of a signal of the same peer, which is seen only after the value.
///
/// # Safety
/// See [the crate's contract](crate#safety).
#[inline(always)]
pub unsafe fn put_value_signal(
    team: impl Team,
    dst: RemoteHandle,
    dst_offset: u64,
    value: u64,
    bytes: u32,
    signal: Signal,
    channel: u32,
    flags: u32,
) -> Result<(), Status> {
    dst.check_kind().and(check_flags(flags))?;
    // SAFETY: the caller upholds this function's contract.
    unsafe {
        let data = dst.read().within(team.paths());
        team.agree(data.check_live().and(signal.check(&data)))?;
        put_value(team, dst, dst_offset, value, bytes, channel, DEFER)?;
        atomic::signal(team, signal.op.into(), (signal.remote, signal.offset), signal.value, channel, flags)
    }
}
