//! A launch: its shape, its programs, the loop that runs one, and what it reports.

use peal_device::internals::sys::{self, Order, Word64};
use peal_device::{Status, Team};

use crate::pattern::Difference;
use crate::{Op, Step};

/// Who calls the operations.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(not(target_arch = "nvptx64"), derive(serde::Serialize, serde::Deserialize))]
pub enum Level {
    /// Each thread of a kernel, on its own.
    Thread,
    /// The warps of a kernel.
    Warp,
    /// The blocks of a kernel.
    Block,
    /// Threads of the host, through the host's own operations.
    Host,
    /// The warpgroups of a kernel.
    Warpgroup,
}

/// How the teams of a launch are laid over a GPU's threads. On the CPU every team is one thread.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(target_arch = "nvptx64"), derive(serde::Serialize, serde::Deserialize))]
pub struct Shape {
    /// What a team is.
    pub level: Level,
    /// How many there are.
    pub teams: u32,
    /// A block's size along x, y and z.
    pub block: [u32; 3],
    /// The lanes of every warp that exit at once.
    pub absent_lanes: u32,
    /// The warps of every block that exit at once.
    pub absent_warps: u32,
}

impl Shape {
    /// The threads of a block.
    #[inline(always)]
    pub fn threads(&self) -> u32 {
        self.block[0] * self.block[1] * self.block[2]
    }

    /// The teams of a block, and the threads that each spans.
    #[inline(always)]
    pub fn teams_and_span(&self) -> (u32, u32) {
        match self.level {
            Level::Block => (1, 1024),
            Level::Warpgroup => (self.threads().div_ceil(128), 128),
            Level::Warp => (self.threads().div_ceil(32), 32),
            Level::Thread | Level::Host => (self.threads(), 1),
        }
    }

    /// The team of a GPU's thread, unless it exits at once.
    #[inline(always)]
    pub fn team_of(&self, block: u32, thread: u32) -> Option<u32> {
        let (teams, span) = self.teams_and_span();
        let team = block * teams + thread / span;
        let absent = (self.absent_lanes >> (thread % 32) | self.absent_warps >> (thread / 32 % 32)) & 1 != 0;
        (team < self.teams && !absent).then_some(team)
    }
}

/// The words in host memory through which a running launch and its case keep step.
#[repr(C)]
#[derive(Default)]
pub struct Mailbox {
    /// Written by [`Op::Mark`].
    pub mark: Word64,
    /// Read by [`Op::Gate`].
    pub gate: Word64,
}

/// What became of a launch. All but the first two fields describe the first fault.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
#[cfg_attr(not(target_arch = "nvptx64"), derive(serde::Serialize, serde::Deserialize))]
pub struct Report<W = u64> {
    /// The threads that ran their programs to the end.
    pub finished: W,
    /// How often a thread met a wrong status, result or byte.
    pub faults: W,
    /// The step's index in the launch.
    pub step: W,
    /// The turn of its loop.
    pub turn: W,
    /// The thread's rank in its team.
    pub thread: W,
    /// The status that the step gave.
    pub status: W,
    /// See [`Difference`].
    pub offset: W,
    /// See [`Difference`].
    pub found: W,
    /// See [`Difference`].
    pub wanted: W,
}

/// Carries out the steps that involve peal or a region.
pub trait Executor {
    /// The operation's result, or 0 if it has none.
    fn operate(&self, step: &Step, turn: u64) -> Result<u64, Status>;
    /// Carries out [`Op::Verify`].
    fn compare(&self, step: &Step, turn: u64) -> Option<Difference>;
}

/// What a launch is given.
#[repr(C)]
pub struct Job {
    /// First, so that the host finds it.
    pub report: Report<Word64>,
    /// Of [`Op::Arrive`].
    pub counter: Word64,
    /// Its teams.
    pub shape: Shape,
    /// The address of every program, end to end.
    pub steps: u64,
    /// The address of a `u32` for each team, and one more: where its program starts.
    pub starts: u64,
    /// The address of a [`Mailbox`].
    pub mailbox: u64,
}

impl Job {
    /// Runs the program of team `number`. A wrong status ends it.
    ///
    /// Nothing here synchronises a team around an operation, which would hide one that fails to.
    ///
    /// # Safety
    /// The job's addresses are valid, and it has such a team.
    #[inline(always)]
    pub unsafe fn run(&self, team: impl Team, number: u32, executor: &impl Executor) {
        // SAFETY: the caller's promise.
        let ([mut index, end], mailbox) = unsafe {
            (*(self.starts as *const u32).add(number as usize).cast::<[u32; 2]>(), &*(self.mailbox as *const Mailbox))
        };
        let mut turn = 0;
        while index < end {
            // SAFETY: the index is within the team's program.
            let step: &Step = unsafe { &*(self.steps as *const Step).add(index as usize) };
            let mut difference = None;
            let mut status = Status::Ok;
            match step.op {
                Op::Repeat => {
                    turn += 1;
                    if turn < step.bytes {
                        index -= step.mode;
                        continue;
                    }
                    turn = 0;
                }
                Op::Arrive | Op::Mark => {
                    team.sync();
                    if team.leads() {
                        // Pairs with the acquire in `reach`, or with the host's.
                        sys::fence(step.op == Op::Mark);
                        match step.op {
                            Op::Mark => mailbox.mark.store(step.value.at(turn), Order::SysRelaxed),
                            _ => _ = self.counter.fetch_add(1, Order::Relaxed),
                        }
                    }
                }
                Op::Await | Op::Gate => {
                    let word = if step.op == Op::Gate { &mailbox.gate } else { &self.counter };
                    status = Status::of(team.by_leader(|| reach(word, step.value.at(turn), step.other.first)));
                }
                Op::Verify => difference = executor.compare(step, turn),
                _ => match executor.operate(step, turn) {
                    Ok(found) if step.checks_result && found != step.result.at(turn) => {
                        difference = Some(Difference { offset: 0, found, wanted: step.result.at(turn) });
                    }
                    result => status = Status::of(result),
                },
            }
            let wrong_status = step.statuses >> status as u32 & 1 == 0;
            if wrong_status || difference.is_some() {
                self.record(index, turn, team.rank(), status, difference);
            }
            if wrong_status {
                return;
            }
            index += 1;
        }
        self.report.finished.fetch_add(1, Order::Relaxed);
    }

    #[inline(always)]
    fn record(&self, step: u32, turn: u64, thread: u32, status: Status, difference: Option<Difference>) {
        let report = &self.report;
        if report.faults.fetch_add(1, Order::Relaxed) == 0 {
            let Difference { offset, found, wanted } =
                difference.unwrap_or(Difference { offset: 0, found: 0, wanted: 0 });
            report.step.store(step.into(), Order::Relaxed);
            report.turn.store(turn, Order::Relaxed);
            report.thread.store(thread.into(), Order::Relaxed);
            report.status.store(status as u64, Order::Relaxed);
            report.offset.store(offset, Order::Relaxed);
            report.found.store(found, Order::Relaxed);
            report.wanted.store(wanted, Order::Relaxed);
        }
    }
}

/// Spins outside peal's waits, so it applies no arrivals.
#[inline(always)]
fn reach(word: &Word64, value: u64, timeout_ns: u64) -> Result<(), Status> {
    let started = sys::now_ns();
    while word.load(Order::SysAcquire) < value {
        let waited = sys::now_ns() - started;
        if waited > timeout_ns {
            return Err(Status::TimedOut);
        }
        sys::pause(waited);
    }
    Ok(())
}
