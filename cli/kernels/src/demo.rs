//! The kernels of `peal demo`.
//!
//! Each sending block has a receiving block of the same number. In a round it puts one message with a signal; the
//! receiver waits for the signal, checks every byte, and signals back.

use peal_device::{Block, Compare, LocalHandle, RemoteHandle, SignalOp, Status, Team};
use peal_device::{put_signal, signal_set, wait_signal};
use zerocopy::{FromBytes, IntoBytes};

use crate::pattern;

/// The bytes between the signals of two blocks: a cache line.
pub const SIGNAL_STRIDE: u64 = 128;

/// Each round's message starts this much further into the source, so that the last round's bytes would be wrong.
const SHIFT: u64 = 16;
const SHIFTS: u64 = 256;
/// How much longer the source is than one message for each block.
pub const SOURCE_SLACK: u64 = SHIFT * SHIFTS;

const TIMEOUT_NS: u64 = 10_000_000_000;

/// What both sides agree on for one launch.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Plan {
    /// The size of a message, a multiple of 8.
    pub bytes: u64,
    /// The rounds of earlier launches, which the signals hold.
    pub first: u64,
    /// The rounds of this launch.
    pub rounds: u64,
    /// The channels that the blocks spread over.
    pub channels: u32,
}

impl Plan {
    #[inline(always)]
    fn source_offset(&self, block: u32, round: u64) -> u64 {
        u64::from(block) * self.bytes + round % SHIFTS * SHIFT
    }

    #[inline(always)]
    fn channel(&self, block: u32) -> u32 {
        block.checked_rem(self.channels).unwrap_or(0)
    }
}

/// What one thread did.
#[repr(C)]
#[derive(Clone, Copy, Default, FromBytes, IntoBytes)]
pub struct Report {
    /// The number of the status that it ended with.
    pub status: u64,
    /// The rounds that it finished.
    pub rounds: u64,
    /// The words that it checked and found right.
    pub right_words: u64,
}

/// What both sides have.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Side {
    /// What to do.
    pub plan: Plan,
    /// The signals that it waits on.
    pub own_signals: LocalHandle,
    /// The signals that the other side waits on.
    pub other_signals: RemoteHandle,
    /// The address of a [`Report`] for each thread.
    pub reports: u64,
}

impl Side {
    /// Runs the rounds until one fails, and writes the thread's report. A round returns the words that it found right.
    #[inline(always)]
    unsafe fn run(&self, team: Block, block: u32, round: impl Fn(u64) -> Result<u64, Status>) {
        let mut report = Report::default();
        while report.rounds < self.plan.rounds && report.status == Status::Ok as u64 {
            match round(self.plan.first + report.rounds) {
                Ok(right) => (report.rounds, report.right_words) = (report.rounds + 1, report.right_words + right),
                Err(status) => report.status = status as u64,
            }
        }
        // SAFETY: the caller gives each thread a report.
        unsafe { (self.reports as *mut Report).add((block * team.size() + team.rank()) as usize).write(report) };
    }
}

/// The sending side's arguments.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Sender {
    /// Its signals and reports.
    pub side: Side,
    /// Filled with [`pattern`].
    pub source: LocalHandle,
    /// Room for one message for each block.
    pub destination: RemoteHandle,
}

/// The receiving side's arguments.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Receiver {
    /// Its signals and reports.
    pub side: Side,
    /// The address of the sender's destination.
    pub destination: u64,
}

/// One block of the sender.
///
/// # Safety
/// The handles and addresses are live, and as long as the launch's blocks and threads need.
pub unsafe fn send(Sender { side, source, destination }: Sender, block: u32) {
    // SAFETY: every thread of the block calls.
    let (team, plan, signal) = (unsafe { Block::live() }, side.plan, u64::from(block) * SIGNAL_STRIDE);
    // SAFETY: the caller's promise. The receiver has finished with a message before the next overwrites it.
    unsafe {
        side.run(team, block, |round| {
            let (to, from) = (u64::from(block) * plan.bytes, plan.source_offset(block, round));
            let (arrived, channel) = (side.other_signals, plan.channel(block));
            put_signal(team, destination, to, source, from, plan.bytes, arrived, signal, SignalOp::Add, 1, channel, 0)?;
            wait_signal(team, side.own_signals, signal, Compare::Gt, round, TIMEOUT_NS).map(|_| 0)
        });
    }
}

/// One block of the receiver.
///
/// # Safety
/// As for [`send`].
pub unsafe fn receive(Receiver { side, destination }: Receiver, block: u32) {
    // SAFETY: every thread of the block calls.
    let (team, plan, signal) = (unsafe { Block::live() }, side.plan, u64::from(block) * SIGNAL_STRIDE);
    let message = (destination + u64::from(block) * plan.bytes) as *const u64;
    // SAFETY: the caller's promise. The wait makes the message readable, and it stays until the answer.
    unsafe {
        side.run(team, block, |round| {
            wait_signal(team, side.own_signals, signal, Compare::Gt, round, TIMEOUT_NS)?;
            let (start, mut word, mut right) = (plan.source_offset(block, round) / 8, u64::from(team.rank()), 0);
            while word < plan.bytes / 8 {
                right += u64::from(message.add(word as usize).read() == pattern(start + word));
                word += u64::from(team.size());
            }
            signal_set(team, side.other_signals, signal, round + 1, plan.channel(block), 0).map(|()| right)
        });
    }
}

#[cfg(all(target_arch = "nvptx64", feature = "demo"))]
mod entries {
    use core::arch::nvptx::_block_idx_x;

    #[unsafe(no_mangle)]
    unsafe extern "ptx-kernel" fn demo_send(sender: super::Sender) {
        // SAFETY: the launcher keeps the contract of `send`.
        unsafe { super::send(sender, _block_idx_x() as u32) }
    }

    #[unsafe(no_mangle)]
    unsafe extern "ptx-kernel" fn demo_receive(receiver: super::Receiver) {
        // SAFETY: the launcher keeps the contract of `receive`.
        unsafe { super::receive(receiver, _block_idx_x() as u32) }
    }
}
