//! Put, get, put with signal, and put of a value.

use super::atomic::{SignalOp, Update};
use super::send::{Transfer, fill, send};
use super::{check_flags, is_prompt};
use crate::descriptor::{Reading, Span};
use crate::sys::split;
use crate::wqe::{Opcode, Operands};
use crate::{LocalHandle, RemoteHandle, Status, Team};

#[inline(always)]
fn check(
    (remote, remote_offset): (&Reading, u64),
    (local, local_offset): (&Reading, u64),
    bytes: u64,
    channel: u32,
) -> Result<(), Status> {
    remote
        .check_same_context(local)
        .and(remote.check_span(remote_offset, bytes))
        .and(local.check_span(local_offset, bytes))
        .and(remote.check_channel(channel))
}

/// Moves the bytes at once if the import is mapped, which leaves nothing of `transfer` for the queue.
#[inline(always)]
unsafe fn copy_if_mapped(team: impl Team, transfer: &mut Transfer) -> Result<(), Status> {
    let Transfer { opcode, remote: Span { mapped, .. }, local: Span { address, .. }, bytes } = *transfer;
    if mapped == 0 {
        return Ok(());
    }
    // Keeping the spans would hold registers all through the copy.
    *transfer = Transfer { opcode, remote: Span::default(), local: Span::default(), bytes: 0 };
    let (to, from) = if opcode == Opcode::Write { (mapped, address) } else { (address, mapped) };
    // SAFETY: the caller's promise that both spans are checked.
    unsafe { team.copy(to, from, bytes) }?;
    team.sync();
    Ok(())
}

#[inline(always)]
unsafe fn transfer(
    team: impl Team,
    opcode: Opcode,
    (remote, remote_offset): (RemoteHandle, u64),
    (local, local_offset): (LocalHandle, u64),
    bytes: u64,
    channel: u32,
    flags: u32,
) -> Result<(), Status> {
    team.sync();
    remote.check_kind().and(local.check_kind())?;
    // SAFETY: the crate's contract covers the handles; the rest acts on checked spans, in a synchronised team.
    unsafe {
        let (remote, local) = (remote.read(), local.read());
        team.agree(check((&remote, remote_offset), (&local, local_offset), bytes, channel).and(check_flags(flags)))?;
        let queue = remote.queue(channel);
        let mut transfer =
            Transfer { opcode, remote: remote.span(remote_offset), local: local.span(local_offset), bytes };
        copy_if_mapped(team, &mut transfer)?;
        send(team, queue, transfer, None, is_prompt(flags))
    }
}

/// Writes `bytes` from a local region to a peer's. The source may be reused after a [`flush`](crate::flush).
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
    // SAFETY: the caller's promise.
    unsafe { transfer(team, Opcode::Write, (dst, dst_offset), (src, src_offset), bytes, channel, flags) }
}

/// Reads `bytes` from a peer's region into a local one. They are there after a [`flush`](crate::flush).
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
    // SAFETY: the caller's promise.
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
    dst.check_kind().and(src.check_kind()).and(signal.check_kind())?;
    // SAFETY: the crate's contract covers the handles; the rest acts on checked spans, in a synchronised team.
    unsafe {
        let (dst, src, signal) = (dst.read(), src.read(), signal.read());
        team.agree(
            check((&dst, dst_offset), (&src, src_offset), bytes, channel)
                .and(signal.check_word(signal_offset))
                .and(signal.check_same_peer(&dst))
                .and(check_flags(flags)),
        )?;
        let queue = dst.queue(channel);
        let update = Update { op: op.into(), word: signal.span(signal_offset), operand: value, compare: 0 };
        let mut transfer =
            Transfer { opcode: Opcode::Write, remote: dst.span(dst_offset), local: src.span(src_offset), bytes };
        copy_if_mapped(team, &mut transfer)?;
        if transfer.bytes != 0 || !update.is_mapped() {
            send(team, queue, transfer, (!update.is_mapped()).then_some(update), is_prompt(flags))?;
        }
        if update.is_mapped() {
            team.by_leader(
                #[inline(always)]
                || update.apply_mapped(queue).map(drop),
            )
        } else {
            Ok(())
        }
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
            let dst = unsafe { dst.read() };
            dst.check_span(dst_offset, u64::from(bytes)).and(check_flags(flags)).and(dst.check_channel(channel))?;
            // SAFETY: `check_span` found the import live.
            let (queue, span, prompt) = (unsafe { dst.queue(channel) }, dst.span(dst_offset), is_prompt(flags));
            let must_publish = if span.mapped == 0 {
                let [low, high] = split(value);
                let operands = Operands::Inline { words: [low, high, 0, 0, 0, 0, 0], bytes };
                let posted = queue.post(
                    T::ALONE,
                    1,
                    prompt,
                    #[inline(always)]
                    |place| fill(place, Opcode::Write, 0, &span, operands),
                );
                posted.status.into_result()?;
                posted.must_publish
            } else {
                queue.check()?;
                // SAFETY: the span is checked.
                unsafe { team.write_value(span.mapped, value, bytes) }?;
                prompt && queue.has_backlog()
            };
            if must_publish { queue.publish() } else { Ok(()) }
        },
    )
}
