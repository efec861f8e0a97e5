//! The queued half of a put or a get: staging, splitting and posting.

use super::atomic::Update;
use crate::descriptor::{DescriptorFlags, DescriptorSnapshot, Span};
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

/// Where the consumer reads the payload: in the source region, inline in the WQE, or in a staging chunk.
#[repr(u32)]
#[derive(Clone, Copy, PartialEq, Eq)]
enum PayloadMode {
    InPlace,
    Inline,
    Staged,
}

impl Transfer {
    /// Gives it the keys of the channel's NICs, if its import has rails. A proxy translates the lkey itself.
    #[inline(always)]
    pub fn take_rail_keys(&mut self, [remote, local]: [&DescriptorSnapshot; 2], queue: &Queue, channel: u32) {
        if remote.has_rails() {
            self.remote.key = remote.key_on(channel);
            if queue.has_flush_wqes() {
                self.local.key = local.key_on(channel);
            }
        }
    }

    /// The first fragment: as many bytes as one WQE can move.
    #[inline(always)]
    fn first_fragment(&self) -> Fragment {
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

/// The local buffer of one WQE: its address, lkey and length.
#[derive(Clone, Copy)]
struct Fragment {
    address: u64,
    key: u32,
    bytes: u32,
}

impl Fragment {
    #[inline(always)]
    fn fill(self, slot: WqeSlot, transfer: &Transfer) {
        let Self { address, key, bytes } = self;
        slot.fill(transfer.opcode, WqeFlags::empty(), &transfer.remote, Operands::Buffer { address, key, bytes });
    }

    /// # Safety
    /// As for [`inline_words`], of the fragment.
    #[inline(always)]
    unsafe fn fill_inline(self, slot: WqeSlot, transfer: &Transfer) {
        let bytes = sys::not_before(self.bytes);
        // SAFETY: the caller upholds this function's contract.
        let words = unsafe { inline_words(self.address, bytes) };
        slot.fill(Opcode::Write, WqeFlags::empty(), &transfer.remote, Operands::Inline { words, bytes });
    }

    /// Finishes the fragment's post: frees its staging chunk if the post failed, and otherwise rings the doorbell if
    /// that is needed.
    ///
    /// # Safety
    /// If `payload_mode` is `Staged`, [`stage`] made this fragment for `queue`.
    #[inline(always)]
    unsafe fn conclude(self, queue: &Queue, payload_mode: PayloadMode, posted: PostOutcome) -> Result<(), Status> {
        if posted.status != Status::Ok && payload_mode == PayloadMode::Staged {
            // SAFETY: this thread took the chunk, and the failed post wrote no WQE that points to it.
            unsafe { unstage(queue, self.address) };
        }
        posted.status.into_result()?;
        if posted.must_publish { queue.publish() } else { Ok(()) }
    }
}

/// Queues `transfer`, which may be empty, with `signal` behind its last byte. The team is synchronised on return.
///
/// With nothing to queue it still reports a failed channel, and with `ring_db` it rings the doorbell for deferred WQEs.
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
    let mut fragment = Fragment { bytes: transfer.bytes as u32, ..transfer.first_fragment() };
    if transfer.opcode == Opcode::Read && transfer.bytes != 0 && team.leads() {
        queue.note_get();
    }
    let is_from_host = (transfer.opcode == Opcode::Write) & transfer.local.has(DescriptorFlags::CONSUMER_READS);
    // Fast path: skip staging and splitting when the NIC can read the source. One thread has no other warps to hide
    // this latency.
    let is_unusual = transfer.remote.has(DescriptorFlags::STAGED | DescriptorFlags::TWO_PATHS)
        | transfer.local.has(DescriptorFlags::NIC_REFUSED)
        | is_from_host
        | (transfer.bytes > u64::from(MAX_REQUEST_BYTES));
    // A single thread begins its usual post here, since the jumps to the general one below take a tenth of its time.
    let (is_one_wqe, mut begun) = (T::IS_THREAD && signal.is_none(), None);
    if is_one_wqe && !sys::ON_GPU && transfer.payload_mode::<T>() == PayloadMode::Inline {
        (payload_mode, ring_db) = (PayloadMode::Inline, ring_db | transfer.remote.never_defers());
        // SAFETY: the bytes are whole, aligned words of the checked local span.
        let write = inlined(
            #[inline(always)]
            |slot| unsafe { fragment.fill_inline(slot, &transfer) },
        );
        match queue.begin_post(1, ring_db, &write) {
            post if post.is_complete() => return Ok(()),
            post => begun = Some(post),
        }
    } else if is_one_wqe && !is_unusual & (transfer.bytes != 0) {
        match queue.begin_post(
            1,
            ring_db,
            &inlined(
                #[inline(always)]
                |slot| fragment.fill(slot, &transfer),
            ),
        ) {
            post if post.is_complete() => return Ok(()),
            post => begun = Some(post),
        }
    } else if is_unusual {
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
        // A deferred WQE would hold a staging chunk that a thread on another channel may be waiting for.
        ring_db |= (payload_mode == PayloadMode::Staged) | transfer.remote.never_defers();
        loop {
            fragment = transfer.first_fragment();
            if payload_mode == PayloadMode::Staged {
                fragment.bytes = fragment.bytes.min(CHUNK_BYTES - fragment.address as u32 % 16);
                // SAFETY: the bytes are part of the checked local span.
                unsafe { stage(team, queue, &mut fragment) }?;
            }
            if u64::from(fragment.bytes) == transfer.bytes {
                break;
            }
            // Earlier fragments have this separate post, so that the last fragment, which is nearly always the only
            // one, is posted outside the loop.
            team.by_leader(
                #[inline(always)]
                || {
                    let posted = queue.post(
                        team.paths(),
                        false,
                        1,
                        ring_db,
                        #[inline(always)]
                        |slot| fragment.fill(slot, &transfer),
                    );
                    // SAFETY: the fragment was staged above if `payload_mode` says so.
                    unsafe { fragment.conclude(queue, payload_mode, posted) }
                },
            )?;
            transfer.bytes -= u64::from(fragment.bytes);
            transfer.local.address += u64::from(fragment.bytes);
            transfer.remote.address += u64::from(fragment.bytes);
        }
    }
    team.by_leader(
        #[inline(always)]
        || {
            let data_wqes = u32::from(fragment.bytes != 0);
            let count = if let Some(signal) = signal { data_wqes + signal.wqe_count(queue) } else { data_wqes };
            let posted = if count == 0 {
                let must_publish = queue.has_backlog() && ring_db;
                PostOutcome { status: Status::of(queue.check()), end: 0, must_publish }
            } else {
                if signal.is_some() {
                    queue.fence_before_signal();
                }
                let write = inlined(
                    #[inline(always)]
                    |slot| match signal {
                        Some(signal) if slot.nth >= data_wqes => {
                            signal.fill(slot, (data_wqes, count), queue, RESULT_CELLS)
                        }
                        // SAFETY: the bytes are whole, aligned words of the checked local span.
                        _ if payload_mode == PayloadMode::Inline => unsafe { fragment.fill_inline(slot, &transfer) },
                        _ => fragment.fill(slot, &transfer),
                    },
                );
                if T::ALONE {
                    let begun = if let Some(begun) = begun { begun } else { queue.begin_post(count, ring_db, &write) };
                    queue.finish_post(team.paths(), count, begun, &write)
                } else {
                    queue.post(team.paths(), false, count, ring_db, write)
                }
            };
            // SAFETY: as above.
            unsafe { fragment.conclude(queue, payload_mode, posted) }
        },
    )
}

/// Gives a closure its type, and a place for its attribute, which only an argument can have.
#[inline(always)]
fn inlined<F: Fn(WqeSlot)>(write: F) -> F {
    write
}

/// # Safety
/// `address` is 4-byte aligned and readable for `bytes`, which is a multiple of 4.
#[inline(always)]
unsafe fn inline_words(address: u64, bytes: u32) -> [u32; 7] {
    // SAFETY: only words below `bytes` are read.
    let word = |nth: u32| if nth * 4 < bytes { unsafe { u32::load(address + u64::from(nth) * 4) as u32 } } else { 0 };
    [word(0), word(1), word(2), word(3), word(4), word(5), word(6)]
}

/// Copies `fragment` into a staging chunk, and points it there. The chunk is taken before a send queue slot: a thread
/// that held a slot while it waited would block the very WQEs whose completion frees chunks.
///
/// # Safety
/// The fragment is part of a checked local span, and fits a chunk at its own offset from a 16-byte boundary. The
/// queue's imports are staged, and the whole team calls.
#[inline(always)]
unsafe fn stage(team: impl Team, queue: &Queue, fragment: &mut Fragment) -> Result<(), Status> {
    let Fragment { address: from, bytes, .. } = *fragment;
    let mut chunk = 0;
    let status = queue.wait_in_post(
        team,
        #[inline(always)]
        || {
            queue.check().err().or_else(|| {
                // SAFETY: a staged queue has a credit, and its context has a pool.
                chunk = unsafe { queue.context().staging.try_take(&*queue.credit()) }?;
                Some(Status::Ok)
            })
        },
    );
    if status != Status::Ok {
        team.by_leader(|| Err(queue.fail_post(status)))?;
    }
    let to = queue.context().staging.address(team.share(chunk)) + from % 16;
    // SAFETY: the chunk is ours, and the caller has cut `bytes` to fit it.
    if let Err(cause) = unsafe { team.stage(to, from, bytes) } {
        // SAFETY: no WQE points to the chunk. Only the copy of a single host thread can fail, so the chunk is freed
        // once.
        unsafe { unstage(queue, to) };
        return Err(queue.fail_post(cause));
    }
    team.sync();
    *fragment = Fragment { address: to, key: STAGING_KEY, bytes };
    Ok(())
}

/// # Safety
/// The caller took the chunk at `address` for this queue, and no WQE points to it.
#[inline(always)]
unsafe fn unstage(queue: &Queue, address: u64) {
    let pool = &queue.context().staging;
    // SAFETY: the caller took the chunk at `address` for this queue.
    unsafe { pool.give_back(&*queue.credit(), ((address - pool.chunks) / u64::from(CHUNK_BYTES)) as u32) };
}
