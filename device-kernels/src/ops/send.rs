//! The queued half of a put or a get: staging, splitting and posting.

use super::atomic::Update;
use crate::descriptor::{DescriptorFlags, Span};
use crate::queue::{PostOutcome, Queue, RESULT_CELLS, WqeSlot};
use crate::staging::{CHUNK_BYTES, STAGING_KEY};
use crate::sys::{self, Unit};
use crate::wqe::{MAX_INLINE_BYTES, MAX_REQUEST_BYTES, Opcode, Operands, WqeFlags};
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
#[repr(u32)]
#[derive(Clone, Copy, PartialEq, Eq)]
enum PayloadMode {
    InPlace,
    Inline,
    Staged,
}

impl Transfer {
    /// As much as one request can move.
    #[inline(always)]
    fn first_piece(&self) -> Fragment {
        let Span { address, key, .. } = self.local;
        Fragment { address, key, bytes: self.bytes.min(u64::from(MAX_REQUEST_BYTES)) as u32 }
    }

    #[inline(always)]
    fn payload_mode<T: Team>(&self) -> PayloadMode {
        if self.opcode != Opcode::Write || self.bytes == 0 || !self.remote.has(DescriptorFlags::STAGED) {
            return PayloadMode::InPlace;
        }
        let whole_words = (self.local.address | self.bytes).is_multiple_of(4);
        if T::ADDRESSES_MEMORY && self.bytes <= u64::from(MAX_INLINE_BYTES) && whole_words {
            PayloadMode::Inline
        } else if self.local.has(DescriptorFlags::CONSUMER_READS) {
            PayloadMode::InPlace
        } else {
            PayloadMode::Staged
        }
    }
}

/// The local end of one request.
#[derive(Clone, Copy)]
struct Fragment {
    address: u64,
    key: u32,
    bytes: u32,
}

impl Fragment {
    #[inline(always)]
    fn fill(self, place: WqeSlot, transfer: &Transfer) {
        let Self { address, key, bytes } = self;
        place.fill(transfer.opcode, WqeFlags::empty(), &transfer.remote, Operands::Buffer { address, key, bytes });
    }

    /// Does what the piece's post has left to its caller.
    #[inline(always)]
    unsafe fn conclude(self, queue: &Queue, payload_mode: PayloadMode, posted: PostOutcome) -> Result<(), Status> {
        if posted.status != Status::Ok && payload_mode == PayloadMode::Staged {
            // SAFETY: the caller's promise that the chunk is ours; no request names it.
            unsafe { unstage(queue, self.address) };
        }
        posted.status.into_result()?;
        if posted.must_publish { queue.publish() } else { Ok(()) }
    }
}

/// Queues `transfer`, which may be empty, with `signal` behind its last byte. The team is synchronised on return.
///
/// With nothing to queue it still reports a failed channel, and pushes out deferred requests if it is `ring_db`.
///
/// # Safety
/// The spans are checked, and the team is synchronised.
#[inline(always)]
pub(super) unsafe fn send<T: Team>(
    team: T,
    queue: &Queue,
    mut transfer: Transfer,
    signal: Option<Update>,
    mut ring_db: bool,
) -> Result<(), Status> {
    let mut payload_mode = PayloadMode::InPlace;
    let mut piece = Fragment { bytes: transfer.bytes as u32, ..transfer.first_piece() };
    if transfer.opcode == Opcode::Read && transfer.bytes != 0 && team.leads() {
        queue.note_get();
    }
    let is_from_host = (transfer.opcode == Opcode::Write) & transfer.local.has(DescriptorFlags::CONSUMER_READS);
    // Fast path: skip all this when a NIC can read the source. One thread has no other warps to hide its latency.
    let is_unusual = transfer.local.has(DescriptorFlags::NIC_REFUSED)
        | is_from_host
        | (transfer.bytes > u64::from(MAX_REQUEST_BYTES));
    if transfer.remote.has(DescriptorFlags::STAGED | DescriptorFlags::TWO_PATHS) | is_unusual {
        if transfer.local.has(DescriptorFlags::NIC_REFUSED)
            & !transfer.remote.has(DescriptorFlags::STAGED)
            & (transfer.bytes != 0)
        {
            return Err(Status::Unsupported);
        }
        if is_from_host & !transfer.remote.has(DescriptorFlags::STAGED) && team.leads() {
            queue.fence_sys_before_post();
        }
        payload_mode = transfer.payload_mode::<T>();
        // Deferred requests would hold staging that a poster on another channel may be waiting for.
        ring_db |= (payload_mode == PayloadMode::Staged) | transfer.remote.never_defers();
        loop {
            piece = transfer.first_piece();
            if payload_mode == PayloadMode::Staged {
                piece.bytes = piece.bytes.min(CHUNK_BYTES - piece.address as u32 % 16);
                // SAFETY: the bytes are part of the checked local span.
                unsafe { stage(team, queue, &mut piece) }?;
            }
            if u64::from(piece.bytes) == transfer.bytes {
                break;
            }
            // A post of its own keeps the last one, which is nearly always the only one, out of any loop.
            team.by_leader(
                #[inline(always)]
                || {
                    let posted = queue.post(
                        false,
                        1,
                        ring_db,
                        #[inline(always)]
                        |place| piece.fill(place, &transfer),
                    );
                    // SAFETY: the piece was staged if the carriage says so.
                    unsafe { piece.conclude(queue, payload_mode, posted) }
                },
            )?;
            transfer.bytes -= u64::from(piece.bytes);
            transfer.local.address += u64::from(piece.bytes);
            transfer.remote.address += u64::from(piece.bytes);
        }
    }
    team.by_leader(
        #[inline(always)]
        || {
            let pieces = u32::from(piece.bytes != 0);
            let count = if let Some(signal) = signal { pieces + signal.requests(queue) } else { pieces };
            let posted = if count == 0 {
                let must_publish = queue.has_backlog() && ring_db;
                PostOutcome { status: Status::of(queue.check()), end: 0, must_publish }
            } else {
                if signal.is_some() {
                    queue.fence_sys_before_post();
                }
                queue.post(
                    T::ALONE,
                    count,
                    ring_db,
                    #[inline(always)]
                    |place| match signal {
                        Some(signal) if place.nth >= pieces => signal.fill(place, (pieces, count), queue, RESULT_CELLS),
                        _ if payload_mode == PayloadMode::Inline => {
                            let (address, bytes) = (piece.address, sys::not_before(piece.bytes));
                            // SAFETY: the bytes are whole, aligned words of the checked local span.
                            let words = unsafe { inline_words(address, bytes) };
                            place.fill(
                                Opcode::Write,
                                WqeFlags::empty(),
                                &transfer.remote,
                                Operands::Inline { words, bytes },
                            );
                        }
                        _ => piece.fill(place, &transfer),
                    },
                )
            };
            // SAFETY: as above.
            unsafe { piece.conclude(queue, payload_mode, posted) }
        },
    )
}

#[inline(always)]
unsafe fn inline_words(address: u64, bytes: u32) -> [u32; 7] {
    // SAFETY: only words below `bytes` are read.
    let word = |nth: u32| if nth * 4 < bytes { unsafe { u32::load(address + u64::from(nth) * 4) as u32 } } else { 0 };
    [word(0), word(1), word(2), word(3), word(4), word(5), word(6)]
}

/// Copies `piece` into a chunk, and points it there. Staging is taken before a slot: a poster that held a slot
/// while it waited would block the very requests whose completion frees staging.
#[inline(always)]
unsafe fn stage(team: impl Team, queue: &Queue, piece: &mut Fragment) -> Result<(), Status> {
    let Fragment { address: from, bytes, .. } = *piece;
    let mut chunk = 0;
    let status = queue.wait_in_post(
        team,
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
    *piece = Fragment { address: to, key: STAGING_KEY, bytes };
    Ok(())
}

#[inline(always)]
unsafe fn unstage(queue: &Queue, address: u64) {
    let pool = &queue.rank().staging;
    // SAFETY: the caller's promise that it took the chunk at `address` for this queue.
    unsafe { pool.give_back(&*queue.credit(), ((address - pool.chunks) / u64::from(CHUNK_BYTES)) as u32) };
}
