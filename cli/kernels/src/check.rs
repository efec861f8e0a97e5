//! The kernels of `peal check`. In each step a rank sends to one rank, and receives from another.
//!
//! The sender makes atomics, then sends messages with signals, which the receiver checks as each signal comes, and then
//! puts and gets as much as its time allows.

use peal_device::internals::sys::now_ns;
use peal_device::{ALL_CHANNELS, Block, Compare, SignalOp, Status, Team, WindowHandle};
use zerocopy::{FromBytes, IntoBytes};

use crate::pattern;

/// A rank's window starts with a word that every rank adds to.
pub const SHARED_WORD: u64 = 0;
/// What each rank adds to it.
pub const SHARED_ADDS: u64 = 2;
const MESSAGE: u64 = 128;
const MESSAGE_BYTES: u64 = 2048;
/// After the message come three words for each rank.
const WORDS: u64 = MESSAGE + MESSAGE_BYTES;
const ARRIVED: u64 = 0;
const ANSWERED: u64 = 8;
const COUNTER: u64 = 16;
const WORDS_STRIDE: u64 = 32;
/// The last signal of a step has this bit, and the count of bytes that were put.
const DONE: u64 = 1 << 62;
/// Each message starts this much further into the source, so that the last one's bytes would be wrong.
const SHIFT: u64 = 16;
const SHIFTS: u64 = 256;
const FIRST_BULK_BYTES: u64 = 32 << 10;

/// Where a window's three long buffers are.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Layout {
    /// How many ranks there are.
    pub ranks: u64,
    /// The length of each: a power of two, and at least 32 KiB.
    pub bulk_bytes: u64,
}

impl Layout {
    /// The buffer that holds [`source_word`]s.
    #[inline(always)]
    pub fn source(self) -> u64 {
        (WORDS + self.ranks * WORDS_STRIDE + 4095) & !4095
    }

    #[inline(always)]
    fn put_target(self) -> u64 {
        self.source() + self.bulk_bytes
    }

    #[inline(always)]
    fn get_target(self) -> u64 {
        self.put_target() + self.bulk_bytes
    }

    /// The window's length.
    #[inline(always)]
    pub fn bytes(self) -> u64 {
        self.get_target() + self.bulk_bytes
    }
}

/// What a rank's source holds in its word of this index.
#[inline(always)]
pub fn source_word(rank: u32, index: u64) -> u64 {
    pattern(u64::from(rank) << 32 | index)
}

/// What one block found.
#[repr(C)]
#[derive(Clone, Copy, Default, FromBytes, IntoBytes)]
pub struct Findings {
    /// The number of the status that it ended with.
    pub status: u64,
    /// How many messages it sent or checked.
    pub messages: u64,
    /// How many of those had wrong bytes when their signal came.
    pub early_signals: u64,
    /// How many long puts, or long gets, left wrong bytes.
    pub wrong_transfers: u64,
    /// How many atomics gave a wrong old value.
    pub wrong_atomics: u64,
    /// The fastest fetch-add.
    pub round_trip_ns: u64,
    /// The length of the put with the best rate, and its time with its flush.
    pub put_bytes: u64,
    #[allow(missing_docs)]
    pub put_ns: u64,
}

/// One rank's part in a step.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Step {
    /// Laid out by `layout`.
    pub window: WindowHandle,
    #[allow(missing_docs)]
    pub layout: Layout,
    /// The rank that it sends to, and the one that it receives from.
    pub to: u32,
    #[allow(missing_docs)]
    pub from: u32,
    /// How many channels there are.
    pub channels: u32,
    /// Not 0 if it does nothing but add to every rank's [`SHARED_WORD`].
    pub adds_to_all: u32,
    /// The time for each of the three parts of sending, once their minimum is done.
    pub part_ns: u64,
    /// How long any wait may take.
    pub timeout_ns: u64,
    /// The address of two [`Findings`]: the sender's, and the receiver's.
    pub findings: u64,
}

/// One block of a step. Operations that it makes in several places are functions, for the code's size.
///
/// Only [`play`] makes one, so its window is live and laid out as `layout` says. Every thread takes the same branches.
struct Player {
    team: Block,
    step: Step,
    found: Findings,
}

#[inline(always)]
fn words_of(rank: u32) -> u64 {
    WORDS + u64::from(rank) * WORDS_STRIDE
}

impl Player {
    #[inline(always)]
    fn channel(&self, nth: u64) -> u32 {
        (nth as u32).checked_rem(self.step.channels).unwrap_or(0)
    }

    /// Whether the leader's clock is within the part that began at `started`.
    #[inline(always)]
    fn has_time(&self, started: u64) -> bool {
        self.team.any(self.team.leads() && now_ns() - started < self.step.part_ns)
    }

    /// Whether the bytes at `offset` differ from those at `source_offset` in a rank's source.
    #[inline(always)]
    fn differs(&self, offset: u64, (rank, source_offset): (u32, u64), bytes: u64) -> bool {
        let (words, mut nth, mut differs) =
            (self.step.window.pointer().wrapping_add(offset as usize).cast::<u64>(), self.team.rank(), false);
        while u64::from(nth) < bytes / 8 {
            // SAFETY: the range is in this rank's window.
            differs |= unsafe { words.add(nth as usize).read_volatile() }
                != source_word(rank, source_offset / 8 + u64::from(nth));
            nth += self.team.size();
        }
        self.team.any(differs)
    }

    #[inline(never)]
    fn fetch_add(&self, rank: u32, offset: u64, channel: u32) -> Result<u64, Status> {
        // SAFETY: as for the type.
        unsafe { peal_device::fetch_add(self.team, self.step.window.at(rank), offset, 1, channel) }
    }

    #[inline(never)]
    fn flush(&self, rank: u32) -> Result<(), Status> {
        // SAFETY: as for the type.
        unsafe { peal_device::flush(self.team, self.step.window.peer(rank), ALL_CHANNELS, self.step.timeout_ns) }
    }

    /// Waits for one of the words that a rank signals to pass `value`.
    #[inline(never)]
    fn wait(&self, rank: u32, word: u64, value: u64) -> Result<u64, Status> {
        let Step { window, timeout_ns, .. } = self.step;
        // SAFETY: as for the type.
        unsafe {
            peal_device::wait_signal(self.team, window.local(), words_of(rank) + word, Compare::Gt, value, timeout_ns)
        }
    }

    /// Puts bytes of the source as a message, and then updates one of this rank's words there.
    #[inline(never)]
    fn send(
        &self,
        rank: u32,
        (from, bytes): (u64, u64),
        (word, op, value): (u64, SignalOp, u64),
        channel: u32,
    ) -> Result<(), Status> {
        let (window, from) = (self.step.window, self.step.layout.source() + from);
        // SAFETY: as for the type.
        unsafe {
            let (there, signal) = (window.at(rank), words_of(window.rank()) + word);
            peal_device::put_signal(
                self.team,
                there,
                MESSAGE,
                window.local(),
                from,
                bytes,
                there,
                signal,
                op,
                value,
                channel,
                0,
            )
        }
    }

    #[inline(always)]
    fn check_atomics(&mut self) -> Result<(), Status> {
        let (Step { window, to, .. }, started, mut count) = (self.step, now_ns(), 0);
        let counter = words_of(window.rank()) + COUNTER;
        self.found.round_trip_ns = u64::MAX;
        while count < 3 || count < 1000 && self.has_time(started) {
            let before = now_ns();
            self.found.wrong_atomics += u64::from(self.fetch_add(to, counter, self.channel(count))? != count);
            self.found.round_trip_ns = self.found.round_trip_ns.min(now_ns() - before);
            count += 1;
        }
        // SAFETY: as for the type.
        let old = unsafe { peal_device::compare_swap(self.team, window.at(to), counter, count, DONE, 0) }?;
        self.found.wrong_atomics += u64::from(old != count) + u64::from(self.fetch_add(to, counter, 0)? != DONE);
        Ok(())
    }

    #[inline(always)]
    fn send_messages(&mut self) -> Result<(), Status> {
        let started = now_ns();
        // Four reach every rail.
        while self.found.messages < 4 || self.has_time(started) {
            let round = self.found.messages;
            let signal = if round % 3 == 2 { (ARRIVED, SignalOp::Add, 1) } else { (ARRIVED, SignalOp::Set, round + 1) };
            self.send(self.step.to, (round % SHIFTS * SHIFT, MESSAGE_BYTES), signal, self.channel(round))?;
            self.wait(self.step.to, ANSWERED, round)?;
            self.found.messages += 1;
        }
        Ok(())
    }

    /// Puts or gets the first `bytes` of a source, spread over the channels, and flushes.
    #[inline(always)]
    fn transfer(&self, bytes: u64, is_get: bool) -> Result<(), Status> {
        const PIECES: u64 = 4;
        let (Step { window, layout, to, .. }, piece, mut nth) = (self.step, bytes / PIECES, 0);
        while nth < PIECES {
            let (at, channel) = (nth * piece, self.channel(nth));
            // SAFETY: as for the type.
            unsafe {
                let (there, here, source) = (window.at(to), window.local(), layout.source() + at);
                match is_get {
                    true => {
                        peal_device::get(self.team, here, layout.get_target() + at, there, source, piece, channel, 0)
                    }
                    false => {
                        peal_device::put(self.team, there, layout.put_target() + at, here, source, piece, channel, 0)
                    }
                }
            }?;
            nth += 1;
        }
        self.flush(to)
    }

    /// Gives the length of the longest put.
    #[inline(always)]
    fn check_transfers(&mut self) -> Result<u64, Status> {
        let (started, mut bytes, mut at_most) = (now_ns(), FIRST_BULK_BYTES, 0);
        loop {
            let before = now_ns();
            self.transfer(bytes, false)?;
            let taken = (now_ns() - before).max(1);
            if bytes * self.found.put_ns >= self.found.put_bytes * taken {
                (self.found.put_bytes, self.found.put_ns) = (bytes, taken);
            }
            at_most += u32::from(bytes == self.step.layout.bulk_bytes);
            if at_most == 8 || !self.has_time(started) {
                break;
            }
            bytes = (2 * bytes).min(self.step.layout.bulk_bytes);
        }
        self.transfer(bytes, true)?;
        self.found.wrong_transfers += u64::from(self.differs(self.step.layout.get_target(), (self.step.to, 0), bytes));
        Ok(bytes)
    }

    #[inline(always)]
    fn add_to_all(&self) -> Result<(), Status> {
        let mut nth = 0;
        while nth < SHARED_ADDS * u64::from(self.step.window.size()) {
            self.fetch_add((nth / SHARED_ADDS) as u32, SHARED_WORD, self.channel(nth))?;
            if nth % SHARED_ADDS == SHARED_ADDS - 1 {
                self.flush((nth / SHARED_ADDS) as u32)?;
            }
            nth += 1;
        }
        Ok(())
    }

    #[inline(always)]
    fn run_sender(&mut self) -> Result<(), Status> {
        let to = self.step.to;
        self.check_atomics()?;
        self.send_messages()?;
        let bytes = self.check_transfers()?;
        self.send(to, (0, 0), (ARRIVED, SignalOp::Set, DONE | bytes), 0)?;
        self.flush(to)
    }

    #[inline(always)]
    fn run_receiver(&mut self) -> Result<(), Status> {
        let from = self.step.from;
        loop {
            let round = self.found.messages;
            let signal = self.wait(from, ARRIVED, round)?;
            if signal & DONE != 0 {
                let bytes = (signal & !DONE).min(self.step.layout.bulk_bytes);
                self.found.wrong_transfers += u64::from(self.differs(self.step.layout.put_target(), (from, 0), bytes));
                return Ok(());
            }
            self.found.early_signals += u64::from(self.differs(MESSAGE, (from, round % SHIFTS * SHIFT), MESSAGE_BYTES));
            self.found.messages += 1;
            self.send(from, (0, 0), (ANSWERED, SignalOp::Set, round + 1), 0)?;
        }
    }
}

/// Block 0 sends, and block 1 receives. They must run at once.
///
/// # Safety
/// Every thread of the block calls. The window is live and laid out as `layout` says, and `findings` can be written.
#[inline(always)]
pub unsafe fn play(step: Step, block: u32) {
    // SAFETY: every thread of the block calls.
    let mut player = Player { team: unsafe { Block::live() }, step, found: Findings::default() };
    player.found.status = Status::of(match (block, step.adds_to_all) {
        (0, 0) => player.run_sender(),
        (0, _) => player.add_to_all(),
        (_, 0) => player.run_receiver(),
        _ => Ok(()),
    }) as u64;
    if player.team.leads() {
        // SAFETY: there is room for each block's findings.
        unsafe { (step.findings as *mut Findings).add(block as usize).write(player.found) };
    }
}

#[cfg(all(target_arch = "nvptx64", feature = "check"))]
#[unsafe(no_mangle)]
unsafe extern "ptx-kernel" fn check_step(step: Step) {
    // SAFETY: the launcher keeps the contract of `play`.
    unsafe { play(step, core::arch::nvptx::_block_idx_x() as u32) }
}
