//! The protocol of a step, which is one dispatch or one combine. The kernels count steps themselves, for graphs' sake.
//!
//! Each rank has a progress signal at every rank. Once it has written its slot for step `n` there, it sets the signal
//! to `2n`. Once it has also received all steps before `n`, it sets it to `2n + 1`, which lets the others send step `n
//! + 1` into the slots of step `n - 1`. Usually one signal says both, so no sender waits, and nothing is flushed.
//!
//! A rank that waits for a silent one would itself seem silent to those that are a step ahead. So it adds to a second
//! signal at each of them, and a rank is masked only when that has stood still too.

use peal_device::{Compare, LocalHandle, PathSet, Status, Team, Thread, Warp};

use crate::block::{Known, Presence, Step};
use crate::failure::{Failure, Field};
use crate::layout::{Header, LINE, MAX_TOP_K, Peer, SIGNAL_STRIDE};
use crate::strided;
use crate::sys::{self, LANES};

/// A signal follows only its own channel's data, and each rank sends one.
pub(crate) const CHANNEL: u32 = 0;
const HEARTBEAT: u64 = 8;
/// The timeout is cut into so many slices, after each of which heartbeats are sent and read.
const SLICES: u32 = 8;
/// Ranks whose calls wait for each other would exchange heartbeats for ever.
const MOST_SLICES: u32 = 4 * SLICES;
/// How often a thread looks at a mapped rank's signal before its block turns to a wait with a deadline.
const POLLS: u32 = 64;
const NO_RANK: u32 = u32::MAX;

/// Sets the progress signal of a rank that is not masked, or with no `progress` adds to its heartbeat. It is one
/// function for the code's size.
#[inline(never)]
unsafe fn signal(peer: *const Peer, mask: *const i32, sender: u32, progress: Option<u64>) -> Result<(), Status> {
    // SAFETY: the state holds a view of each rank's live window.
    unsafe {
        let (view, offset) = ((&raw const (*peer).view).read_volatile(), u64::from(sender) * SIGNAL_STRIDE);
        match (mask.read_volatile(), progress) {
            (0, Some(value)) => view.signal_set(Thread, offset, value, CHANNEL, peal_device::ONLY_SETS),
            (0, None) => view.signal_add(Thread, offset + HEARTBEAT, 1, CHANNEL, 0),
            _ => Ok(()),
        }
    }
}

impl Step {
    /// Tells the host, unless it has yet to take an earlier failure.
    #[inline(always)]
    pub unsafe fn report(self, failure: Failure) {
        // SAFETY: the word lasts as long as the state.
        unsafe {
            let word = self.head().failure as *mut u64;
            if word.read_volatile() == 0 {
                word.write_volatile(failure.encode());
            }
        }
    }

    /// Leaves a rank out of later steps.
    #[inline(always)]
    pub unsafe fn mask(self, rank: u32, status: Status) {
        // SAFETY: the state is valid.
        unsafe {
            if self.mask_of(rank).read_volatile() == 0 && self.head().may_shrink == 0 {
                self.report(Failure::Lost { rank, status });
            }
            self.mask_of(rank).write_volatile(1);
        }
    }

    /// Reads one of a rank's signals, after which the data that came before it is readable.
    #[inline(always)]
    unsafe fn read_signal(self, rank: u32, which: u64) -> u64 {
        let (thread, offset) = (Thread.with_paths(PathSet::Mapped), u64::from(rank) * SIGNAL_STRIDE + which);
        // SAFETY: the view is of the live window.
        unsafe { self.head().view.wait_signal(thread, offset, Compare::Ge, 0, 0) }.unwrap_or(0)
    }

    #[inline(always)]
    unsafe fn count_wait(self, rank: u32, started: u64) {
        if self.nth_block == 0 {
            // SAFETY: a barrier lies between two threads' turns.
            unsafe { *(&raw mut (*self.state).waited_ns).cast::<u64>().add(rank as usize) += sys::now_ns() - started };
        }
    }

    /// Looks whether a rank's progress has reached `least`, and at a mapped rank's for a short while.
    #[inline(always)]
    unsafe fn poll(self, rank: u32, least: u64) -> Presence {
        // SAFETY: the rank is this thread's.
        unsafe {
            let (mut looks, mut started) = (0, 0);
            loop {
                let (is_masked, has_come) =
                    (self.mask_of(rank).read_volatile() != 0, self.read_signal(rank, 0) >= least);
                if is_masked | has_come | (looks == POLLS) | !self.is_mapped(rank) {
                    if looks != 0 {
                        self.count_wait(rank, started);
                    }
                    return if is_masked {
                        Presence::Masked
                    } else if has_come {
                        Presence::Here
                    } else {
                        Presence::Awaited
                    };
                } else if looks == 0 {
                    started = sys::now_ns();
                }
                looks += 1;
            }
        }
    }

    /// Waits until each rank's progress has reached `least`, or the rank is masked. It synchronises.
    #[inline(always)]
    unsafe fn await_ranks(self, least: u64) {
        // SAFETY: each thread has ranks of its own, and the barriers keep the uses of the shared word apart.
        unsafe {
            let (block, missing) = (self.block, self.word());
            for rank in self.each(self.ranks) {
                *self.known(rank) =
                    Known { presence: Presence::Awaited, quiet_slices: 0, heartbeat: 0, top_k: 0, tokens: 0 };
            }
            let (mut slices, mut has_slice_ended) = (0, false);
            loop {
                if block.leads() {
                    missing.write_volatile(NO_RANK);
                }
                block.sync();
                for rank in self.each(self.ranks) {
                    if has_slice_ended {
                        self.end_slice(rank, least, slices);
                    }
                    let known = self.known(rank);
                    if (*known).presence == Presence::Awaited {
                        (*known).presence = self.poll(rank, least);
                        if (*known).presence == Presence::Awaited {
                            // Any of the missing ranks will do.
                            missing.write_volatile(rank);
                        }
                    }
                }
                // Passes each thread's acquire on to the block.
                block.sync();
                let rank = missing.read_volatile();
                if rank == NO_RANK {
                    return;
                }
                has_slice_ended = self.wait_a_slice(rank, least);
                slices += u32::from(has_slice_ended);
            }
        }
    }

    /// Waits for one rank as a block, which applies what arrives through a proxy. Says whether that timed out.
    #[inline(always)]
    unsafe fn wait_a_slice(self, rank: u32, least: u64) -> bool {
        // SAFETY: the handles are live, and the whole block is here.
        unsafe {
            let (started, offset) = (sys::now_ns(), u64::from(rank) * SIGNAL_STRIDE);
            let (window, peer, slice_ns) =
                (self.head().window.handle, (*self.peer(rank)).connection, self.head().timeout_ns / u64::from(SLICES));
            let outcome =
                peal_device::wait_signal_from_peer(self.block, window, offset, Compare::Ge, least, peer, slice_ns);
            if self.block.leads() {
                self.count_wait(rank, started);
                match outcome {
                    Ok(_) | Err(Status::TimedOut) => {}
                    Err(status) => self.mask(rank, status),
                }
            }
            outcome == Err(Status::TimedOut)
        }
    }

    /// Sends a heartbeat to a rank that is here, or reads that of one that is awaited.
    #[inline(always)]
    unsafe fn end_slice(self, rank: u32, least: u64, slices: u32) {
        // SAFETY: the rank is this thread's.
        unsafe {
            let known = self.known(rank);
            if (*known).presence == Presence::Masked {
                return;
            } else if self.read_signal(rank, 0) >= least {
                if self.nth_block == 0 {
                    // If this fails, so will the next step's signal.
                    _ = self.signal(rank, None);
                }
                return;
            }
            let heartbeat = self.read_signal(rank, HEARTBEAT) as u16;
            let quiet_slices =
                if (heartbeat == (*known).heartbeat) | (slices == 1) { (*known).quiet_slices + 1 } else { 0 };
            ((*known).heartbeat, (*known).quiet_slices) = (heartbeat, quiet_slices);
            if (u32::from(quiet_slices) >= SLICES) | (slices >= MOST_SLICES) {
                self.mask(rank, Status::TimedOut);
            }
        }
    }

    #[inline(always)]
    unsafe fn signal(self, rank: u32, progress: Option<u64>) -> Result<(), Status> {
        // SAFETY: the state is valid.
        unsafe { signal(self.peer(rank), self.mask_of(rank), self.head().rank, progress) }
    }

    /// Sets this rank's progress at every rank that is not masked.
    #[inline(always)]
    unsafe fn announce(self, progress: u64) {
        for rank in self.each(self.ranks) {
            // SAFETY: the state is valid.
            unsafe {
                if let Err(status) = self.signal(rank, Some(progress)) {
                    self.mask(rank, status);
                }
            }
        }
    }

    /// Waits until the ranks' slots for the next step are free, and gives its number. It synchronises.
    #[inline(always)]
    pub unsafe fn begin_send(self) -> u64 {
        // SAFETY: only the block that ends last changes the counts.
        unsafe {
            let sent = self.head().sent;
            // The host has queued the receipt of all steps but the last.
            if (self.nth_block == 0) & (self.head().owes_credit != 0) {
                self.announce(2 * sent + 1);
            }
            self.await_ranks(2 * sent + 1);
            sent + 1
        }
    }

    /// Writes a header for each of this block's ranks, with so many bytes of table that `fill` writes at the address
    /// that it is given. It synchronises.
    #[inline(always)]
    pub unsafe fn send_headers(self, header: Header, table_bytes: u32, fill: impl Fn(u64)) {
        // The last blocks have the fewest tokens.
        for rank in strided(self.blocks - 1 - self.nth_block, self.ranks, self.blocks) {
            // SAFETY: the slot is free, and has room for a header and a table.
            unsafe {
                if self.is_here(rank) {
                    let slot = self.outbound(header.step, rank, rank);
                    if self.block.leads() {
                        *(slot as *mut Header) = header;
                    }
                    fill(slot + LINE);
                    if !self.is_mapped(rank) {
                        self.block.sync();
                        if self.warp_position().0 == 0 {
                            self.put_staged(header.step, (rank, rank), 0, LINE + u64::from(table_bytes));
                        }
                    }
                }
            }
        }
    }

    /// Puts part of a slot of staging to the same part of this rank's slot at a peer.
    #[inline(always)]
    pub unsafe fn put_staged(self, step: u64, (rank, staging_slot): (u32, u32), offset: u64, bytes: u64) {
        // SAFETY: the state is valid.
        unsafe {
            self.put(step, rank, offset, (self.head().staging.handle, self.slot(step, staging_slot) + offset), bytes)
        }
    }

    /// Puts bytes to this rank's slot at a peer, as a warp.
    #[inline(always)]
    pub unsafe fn put(self, step: u64, rank: u32, offset: u64, (src, from): (LocalHandle, u64), bytes: u64) {
        #[inline(never)]
        unsafe fn put(peer: *const Peer, to: u64, src: LocalHandle, from: u64, bytes: u64) -> Result<(), Status> {
            // SAFETY: the whole warp is here, and the handles are live.
            unsafe { peal_device::put(Warp::live(), (*peer).window, to, src, from, bytes, CHANNEL, 0) }
        }
        // SAFETY: the state is valid.
        unsafe {
            let to = self.slot(step, self.head().rank) + offset;
            let Err(status) = put(self.peer(rank), to, src, from, bytes) else { return };
            self.mask(rank, status);
            // The put has taken a whole timeout, and another peer may yet take one more.
            if status == Status::TimedOut {
                for other in strided(self.warp.rank(), self.ranks, LANES) {
                    _ = self.signal(other, None);
                }
            }
        }
    }

    /// Counts this block by `increment`, and says whether it is the last of its kernel. One thread calls.
    #[inline(always)]
    unsafe fn count_block(self, increment: unsafe fn(*mut u32) -> u32) -> bool {
        // SAFETY: no block counts after the last.
        unsafe {
            let counted = (&raw mut (*self.state).blocks_counted).cast::<u32>();
            let is_last = increment(counted) + 1 == self.blocks;
            if is_last {
                *counted = 0;
            }
            is_last
        }
    }

    /// Tells the ranks that this one has sent the step, once all blocks have. It synchronises.
    #[inline(always)]
    pub unsafe fn end_send(self, step: u64) {
        // SAFETY: the other blocks have copied the head, and the barriers keep the uses of the shared word apart.
        unsafe {
            let (has_received_all, is_last) = (self.head().received + 1 == step, self.word());
            self.block.sync();
            if self.block.leads() {
                // This orders every block's work before the last block's signals.
                is_last.write_volatile(self.count_block(sys::increment_in_order).into());
            }
            self.block.sync();
            if is_last.read_volatile() != 0 {
                self.announce(2 * step + u64::from(has_received_all));
                if self.block.leads() {
                    ((*self.state).head.sent, (*self.state).head.owes_credit) = (step, (!has_received_all).into());
                }
            }
        }
    }

    /// Waits for the ranks' slots of the next step, and gives its number. A rank whose header differs from `ours` is
    /// masked. It synchronises.
    #[inline(always)]
    pub unsafe fn begin_receive(self, ours: Header) -> u64 {
        // SAFETY: each thread has ranks of its own, and reads only slots that have been sent.
        unsafe {
            let step = self.head().received + 1;
            // Every block that has been counted has copied the head. The last thread has no rank to look at meanwhile.
            if self.block.rank() + 1 == self.block.size() && self.count_block(sys::increment) {
                (*self.state).head.received = step;
            }
            self.await_ranks(2 * step);
            for rank in self.each(self.ranks) {
                if self.is_here(rank) {
                    let (known, theirs) = (self.known(rank), *(self.inbound(step, rank) as *const Header));
                    ((*known).tokens, (*known).top_k) = (theirs.tokens, theirs.top_k.min(MAX_TOP_K));
                    if let Some((field, theirs, ours)) = difference(theirs, Header { step, ..ours }) {
                        self.report(Failure::Mismatch { rank, field, theirs, ours });
                        self.mask_of(rank).write_volatile(1);
                        (*known).presence = Presence::Masked;
                    }
                }
            }
            self.block.sync();
            step
        }
    }
}

/// The first field in which two headers must agree and do not, with both values.
#[inline(always)]
fn difference(theirs: Header, ours: Header) -> Option<(Field, u32, u32)> {
    let differs = |field, theirs: u32, ours: u32| (theirs != ours).then_some((field, theirs, ours));
    (theirs.step != ours.step)
        .then_some((Field::Step, theirs.step as u32, ours.step as u32))
        .or(differs(Field::Call, theirs.call, ours.call))
        .or(differs(Field::MaxTokens, theirs.shape.max_tokens, ours.shape.max_tokens))
        .or(differs(Field::Hidden, theirs.shape.hidden, ours.shape.hidden))
        .or(differs(Field::Experts, theirs.shape.experts, ours.shape.experts))
        .or(differs(Field::Handle, theirs.dispatch, ours.dispatch))
}
