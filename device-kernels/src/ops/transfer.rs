//! Put, get, put with signal, and put of a value.

use super::atomic::{SignalOp, Update};
use super::is_prompt;
use super::send::{Transfer, fill, send};
use crate::descriptor::{Reading, Span};
use crate::queue::Queue;
use crate::sys::split;
use crate::wqe::{Opcode, Operands};
use crate::{LocalHandle, RemoteHandle, Status, Team};

/// Scopes `?` to the checks, whose failure a team must agree on before any thread returns.
#[inline(always)]
fn attempt<T>(checks: impl FnOnce() -> Result<T, Status>) -> Result<T, Status> {
    checks()
}

/// # Safety
/// `remote` is an import's reading, and `local` a region's.
#[inline(always)]
unsafe fn check<'a>(
    opcode: Opcode,
    (remote, remote_offset): (&Reading, u64),
    (local, local_offset): (&Reading, u64),
    bytes: u64,
    channel: u32,
) -> Result<(&'a Queue, Transfer), Status> {
    remote.check_same_context(local)?;
    let transfer =
        Transfer { opcode, remote: remote.span(remote_offset, bytes)?, local: local.span(local_offset, bytes)?, bytes };
    // SAFETY: `span` found the import live.
    Ok((unsafe { remote.queue(channel) }?, transfer))
}

/// Moves the bytes at once if the import is mapped, and returns what is left for the queue.
#[inline(always)]
unsafe fn copy_if_mapped(team: impl Team, transfer: Transfer) -> Result<Transfer, Status> {
    let (Span { mapped, .. }, Span { address, .. }) = (transfer.remote, transfer.local);
    if mapped == 0 {
        return Ok(transfer);
    }
    let (to, from) = if transfer.opcode == Opcode::Write { (mapped, address) } else { (address, mapped) };
    // SAFETY: the caller's promise that both spans are checked.
    unsafe { team.copy(to, from, transfer.bytes) }?;
    team.sync();
    Ok(Transfer { bytes: 0, ..transfer })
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
    // SAFETY: the crate's contract covers the handles; the rest acts on checked spans, after `agree` has synchronised.
    unsafe {
        let checked = attempt(
            #[inline(always)]
            || {
                let (remote, local) = (remote.read()?, local.read()?);
                Ok((
                    check(opcode, (&remote, remote_offset), (&local, local_offset), bytes, channel)?,
                    is_prompt(flags)?,
                ))
            },
        );
        let ((queue, transfer), prompt) = team.agree(checked)?;
        send(team, queue, copy_if_mapped(team, transfer)?, None, prompt)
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
    // SAFETY: the crate's contract covers the handles; the rest acts on checked spans, after `agree` has synchronised.
    unsafe {
        let checked = attempt(
            #[inline(always)]
            || {
                let (dst, src, signal) = (dst.read()?, src.read()?, signal.read()?);
                let data = check(Opcode::Write, (&dst, dst_offset), (&src, src_offset), bytes, channel)?;
                let update = Update { op: op.into(), word: signal.word(signal_offset)?, operand: value, compare: 0 };
                signal.check_same_peer(&dst)?;
                Ok((data, update, is_prompt(flags)?))
            },
        );
        let ((queue, transfer), update, prompt) = team.agree(checked)?;
        let rest = copy_if_mapped(team, transfer)?;
        if rest.bytes != 0 || !update.is_mapped() {
            send(team, queue, rest, (!update.is_mapped()).then_some(update), prompt)?;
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
            // SAFETY: the crate's contract.
            let dst = unsafe { dst.read() }?;
            let (span, prompt) = (dst.span(dst_offset, u64::from(bytes))?, is_prompt(flags)?);
            // SAFETY: `span` found the import live.
            let queue = unsafe { dst.queue(channel) }?;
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
