//! The queued half of a put or a get: staging, splitting and posting.

use super::atomic::Update;
use crate::descriptor::{CONSUMER_READS, Span};
use crate::queue::{Place, Queue};
use crate::staging::{CHUNK_BYTES, STAGING_KEY};
use crate::sys::Unit;
use crate::wqe::{Header, MAX_INLINE_BYTES, MAX_REQUEST_BYTES, Opcode, Operands, Request};
use crate::{Status, Team};

/// Bytes that have yet to be queued.
#[derive(Clone, Copy)]
pub(super) struct Transfer {
    pub opcode: Opcode,
    pub remote: Span,
    pub local: Span,
    pub bytes: u64,
}

/// How the consumer comes by the bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Carriage {
    InPlace,
    Inline,
    Staged,
}

impl Transfer {
    #[inline(always)]
    fn carriage<T: Team>(&self, queue: &Queue) -> Carriage {
        if self.opcode != Opcode::Write || self.bytes == 0 || !queue.is_staged() {
            return Carriage::InPlace;
        }
        let whole_words = (self.local.address | self.bytes).is_multiple_of(4);
        if T::ADDRESSES_MEMORY && self.bytes <= u64::from(MAX_INLINE_BYTES) && whole_words {
            Carriage::Inline
        } else if self.local.has(CONSUMER_READS) {
            Carriage::InPlace
        } else {
            Carriage::Staged
        }
    }
}

/// Writes a request into its place.
#[inline(always)]
pub(super) fn fill(place: Place, opcode: Opcode, flags: u32, remote: &Span, operands: Operands) {
    let Place { slot, index, qp_number, .. } = place;
    let (remote_address, remote_key) = (remote.address, remote.key);
    let header = Header { opcode, index, qp_number, flags: place.flags | flags, remote_address, remote_key };
    // SAFETY: a place is a reserved slot that has room.
    unsafe { slot.write(Request { header, operands }) };
}

/// Queues `transfer`, which may be empty, with `signal` behind its last byte. The team is synchronised on return.
///
/// With nothing to queue it still reports a failed channel, and pushes out deferred requests if it is `prompt`.
///
/// # Safety
/// The spans are checked, and the team is synchronised.
#[inline(always)]
pub(super) unsafe fn send<T: Team>(
    team: T,
    queue: &Queue,
    mut transfer: Transfer,
    signal: Option<Update>,
    prompt: bool,
) -> Result<(), Status> {
    let carriage = transfer.carriage::<T>(queue);
    // Deferred requests would hold staging that a poster on another channel may be waiting for.
    let prompt = prompt || carriage == Carriage::Staged;
    loop {
        let (mut address, mut key) = (transfer.local.address, transfer.local.key);
        let mut bytes = transfer.bytes.min(u64::from(MAX_REQUEST_BYTES)) as u32;
        if carriage == Carriage::Staged {
            bytes = bytes.min(CHUNK_BYTES - address as u32 % 16);
            // SAFETY: the bytes are part of the checked local span.
            (address, key) = (unsafe { stage(team, queue, address, bytes) }?, STAGING_KEY);
        }
        let is_last = u64::from(bytes) == transfer.bytes;
        team.by_leader(
            #[inline(always)]
            || {
                let signal = signal.filter(|_| is_last);
                let count = u32::from(bytes != 0) + u32::from(signal.is_some());
                let must_publish = if count == 0 {
                    let has_backlog = queue.has_backlog();
                    queue.check()?;
                    prompt && has_backlog
                } else {
                    if signal.is_some() {
                        Update::follow_mapped_data(queue);
                    }
                    let posted = queue.post(
                        T::ALONE,
                        count,
                        prompt,
                        #[inline(always)]
                        |place| match signal {
                            Some(signal) if place.nth + 1 == count => signal.fill_unread(place, queue),
                            _ if carriage == Carriage::Inline => {
                                // SAFETY: the bytes are whole, aligned words of the checked local span.
                                let words = unsafe { inline_words(address, bytes) };
                                fill(place, Opcode::Write, 0, &transfer.remote, Operands::Inline { words, bytes });
                            }
                            _ => fill(
                                place,
                                transfer.opcode,
                                0,
                                &transfer.remote,
                                Operands::Buffer { address, key, bytes },
                            ),
                        },
                    );
                    if posted.status != Status::Ok && carriage == Carriage::Staged {
                        // SAFETY: the chunk is ours, and no request names it.
                        unsafe { unstage(queue, address) };
                    }
                    posted.status.into_result()?;
                    posted.must_publish
                };
                if must_publish { queue.publish() } else { Ok(()) }
            },
        )?;
        if is_last {
            return Ok(());
        }
        transfer.bytes -= u64::from(bytes);
        transfer.local.address += u64::from(bytes);
        transfer.remote.address += u64::from(bytes);
    }
}

#[inline(always)]
unsafe fn inline_words(address: u64, bytes: u32) -> [u32; 7] {
    // SAFETY: only words below `bytes` are read.
    let word = |nth: u32| if nth * 4 < bytes { unsafe { u32::load(address + u64::from(nth) * 4) as u32 } } else { 0 };
    [word(0), word(1), word(2), word(3), word(4), word(5), word(6)]
}

/// Copies `bytes` into a chunk, and returns where they are. Staging is taken before a slot: a poster that held a slot
/// while it waited would block the very requests whose completion frees staging.
#[inline(always)]
unsafe fn stage(team: impl Team, queue: &Queue, from: u64, bytes: u32) -> Result<u64, Status> {
    let mut chunk = 0;
    let status = queue.wait(
        team,
        queue.rank().timeout_ns,
        #[inline(always)]
        || {
            queue.check().err().or_else(|| {
                // SAFETY: a staged queue has a credit, and its rank a pool.
                chunk = unsafe { queue.rank().staging.try_take(&*queue.credit()) }?;
                Some(Status::Ok)
            })
        },
    );
    if status != Status::Ok {
        team.by_leader(|| Err(queue.fail(status)))?;
    }
    let to = queue.rank().staging.address(team.share(chunk)) + from % 16;
    // SAFETY: the chunk is ours, and the caller has cut `bytes` to fit it.
    if let Err(cause) = unsafe { team.stage(to, from, bytes) } {
        // SAFETY: no request names the chunk. Only a lone host thread's copy can fail.
        unsafe { unstage(queue, to) };
        return Err(queue.fail(cause));
    }
    team.sync();
    Ok(to)
}

#[inline(always)]
unsafe fn unstage(queue: &Queue, address: u64) {
    let pool = &queue.rank().staging;
    // SAFETY: the caller's promise that it took the chunk at `address` for this queue.
    unsafe { pool.give_back(&*queue.credit(), ((address - pool.chunks) / u64::from(CHUNK_BYTES)) as u32) };
}
