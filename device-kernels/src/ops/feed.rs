//! Posting a host's list piece by piece, without waiting for the peer.

use super::send::{Transfer, send};
use super::transfer::transfer;
use super::{DEFER, ListElement};
use crate::descriptor::DescriptorFlags;
use crate::queue::Queue;
use crate::staging::CHUNK_BYTES;
use crate::wqe::{MAX_REQUEST_BYTES, Opcode};
use crate::{RemoteHandle, Status, Team};

/// The longest piece of a mapped element, so that other lists get their turn.
const MAPPED_PIECE_BYTES: u64 = 1 << 20;
/// The most WQEs that a signal takes.
const SIGNAL_WQES: u32 = 3;

/// What a list does with its elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Direction {
    /// It reads the import and writes the local region, although an element calls the import `dst`.
    pub is_get: bool,
    /// It goes through the peer's queue even where the import is mapped.
    pub is_queued: bool,
}

/// Posts, deferred, as much of the start of an element as one WQE takes, and returns how many bytes that was. That is 0
/// if the post would have to wait; it has then rung the doorbell.
///
/// # Safety
/// See [the crate's contract](crate#safety). With `is_queued`, the import has the key that its queued path needs.
#[inline(always)]
pub unsafe fn try_post_piece(
    team: impl Team,
    element: ListElement,
    to: Direction,
    channel: u32,
) -> Result<u64, Status> {
    let ListElement { dst: remote, dst_offset: there, src: local, src_offset: here, bytes } = element;
    let opcode = if to.is_get { Opcode::Read } else { Opcode::Write };
    remote.check_kind().and(local.check_kind())?;
    // SAFETY: the crate's contract covers the handles, and the rest acts on checked spans.
    unsafe {
        let (import, region) = (remote.read(), local.read());
        if import.span(0).is_mapped() && !to.is_queued {
            let bytes = bytes.min(MAPPED_PIECE_BYTES);
            return transfer(team, opcode, (remote, there), (local, here), bytes, channel, DEFER).map(|()| bytes);
        }
        element.check_spans(&import, &region, opcode).and(import.check_channel(channel))?;
        let (queue, remote, local) = (import.queue(channel), import.span(there), region.span(here));
        let is_staged =
            !to.is_get && remote.has(DescriptorFlags::STAGED) && !local.has(DescriptorFlags::CONSUMER_READS);
        if !queue.has_room(1)? || is_staged && !has_staging(queue) {
            return ring(queue).map(|()| 0);
        }
        let most = if is_staged { CHUNK_BYTES - local.address as u32 % 16 } else { MAX_REQUEST_BYTES };
        let bytes = bytes.min(most.into());
        let mut transfer = Transfer { opcode, remote, local, bytes };
        transfer.take_rail_keys([&import, &region], queue, channel);
        send(team, queue, transfer, None, false).map(|()| bytes)
    }
}

fn ring(queue: &Queue) -> Result<(), Status> {
    if queue.has_backlog() { queue.publish() } else { Ok(()) }
}

/// # Safety
/// The queue's imports are staged.
unsafe fn has_staging(queue: &Queue) -> bool {
    // SAFETY: a staged queue has a credit, and its context has a pool. No WQE points to the chunk.
    unsafe {
        let (pool, credit) = (&queue.context().staging, &*queue.credit());
        // A try that finds the peer at its cap reloads what the proxy has returned.
        let chunk = pool.try_take(credit).or_else(|| pool.try_take(credit));
        chunk.inspect(|&chunk| pool.give_back(credit, chunk)).is_some()
    }
}

/// Whether a signal on this import can be posted without waiting. If not, it has rung for what the signal waits for.
///
/// # Safety
/// See [the crate's contract](crate#safety).
pub unsafe fn can_signal_at_once(signal: RemoteHandle, channel: u32) -> Result<bool, Status> {
    signal.check_kind()?;
    // SAFETY: the caller upholds this function's contract, and the import is found live.
    let (import, queue) = unsafe {
        let import = signal.read();
        import.check_live().and(import.check_channel(channel))?;
        (import, import.queue(channel))
    };
    let has_finished = |queue: &Queue| match queue.outcome(queue.reserved()) {
        Some(status) => status.into_result().map(|()| true),
        None => ring(queue).map(|()| false),
    };
    let is_clear = match import.has(DescriptorFlags::MAPPED_ATOMICS) || queue.first_rail().is_some() {
        true => has_finished(queue)?,
        false => queue.has_room(SIGNAL_WQES)? || ring(queue).map(|()| false)?,
    };
    Ok(is_clear & (!import.has(DescriptorFlags::TWO_PATHS) || has_finished(queue.twin())?))
}
