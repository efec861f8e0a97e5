//! Starting programs on a rank, and checking what became of them.

use std::time::{Duration, Instant};

use peal::Status;
use peal_test_kernels::{Level, Report, Shape, Step};

use crate::program::{Line, Program};
use crate::protocol::Command;
use crate::rank::Rank;

/// `count` teams, in blocks small enough for any number of registers.
pub fn teams(level: Level, count: u64) -> Shape {
    Shape { level, teams: count as u32, block: [256, 1, 1], absent_lanes: 0, absent_warps: 0 }
}

#[must_use]
pub struct Launch<'a> {
    rank: Rank<'a>,
    number: u32,
    shape: Shape,
    lines: Vec<Line>,
    starts: Vec<u32>,
}

impl<'a> Rank<'a> {
    /// Starts a launch in which `write` gives each team its program.
    #[track_caller]
    pub fn start_teams(&self, shape: Shape, mut write: impl FnMut(u64, &mut Program)) -> Launch<'a> {
        let (mut program, mut starts) =
            (Program { lines: Vec::new(), patience: self.fixture.patience(), window: 0 }, vec![0]);
        for team in 0..shape.teams {
            write(team.into(), &mut program);
            starts.push(program.lines.len() as u32);
        }
        let steps = program.lines.iter().map(|line| line.step).collect();
        let number = self.site.call(Command::Launch { context: self.context, shape, steps, starts: starts.clone() });
        Launch { rank: self.clone(), number, shape, lines: program.lines, starts }
    }

    /// Starts one team.
    #[track_caller]
    pub fn start(&self, level: Level, mut write: impl FnMut(&mut Program)) -> Launch<'a> {
        self.start_teams(teams(level, 1), |_, program| write(program))
    }

    /// Queues operations, and fills with zeros, on the rank's stream.
    #[track_caller]
    pub fn enqueue(&self, write: impl FnOnce(&mut Program)) {
        self.try_enqueue(write).unwrap();
    }

    #[track_caller]
    pub fn try_enqueue(&self, write: impl FnOnce(&mut Program)) -> Result<(), Status> {
        let steps = self.steps(write);
        self.site.try_call(Command::Enqueue { context: self.context, steps }).map_err(|refusal| refusal.status())
    }

    #[track_caller]
    fn steps(&self, write: impl FnOnce(&mut Program)) -> Vec<Step> {
        let mut program = Program { lines: Vec::new(), patience: self.fixture.patience(), window: 0 };
        write(&mut program);
        program.lines.iter().map(|line| line.step).collect()
    }

    /// Captures operations in a graph, which [`Rank::replay`] queues on the rank's stream.
    #[track_caller]
    pub fn capture(&self, write: impl FnOnce(&mut Program)) {
        self.site.call(Command::Capture { context: self.context, steps: self.steps(write) })
    }

    #[track_caller]
    pub fn replay(&self) {
        self.site.call(Command::Replay(self.context))
    }

    /// Prepares the pages of each of these lists, for the rest of the case.
    #[track_caller]
    pub fn prepare(&self, write: impl FnOnce(&mut Program)) {
        self.steps(write).into_iter().for_each(|step| self.site.call(Command::Prepare(Box::new(step))));
    }

    /// Waits for the rank's stream, and takes its failure.
    #[track_caller]
    pub fn drain(&self) -> Result<(), Status> {
        self.site.try_call(Command::Drain { context: self.context }).map_err(|refusal| refusal.status())
    }

    /// Runs one team to its end.
    #[track_caller]
    pub fn run(&self, level: Level, write: impl FnMut(&mut Program)) {
        finish([self.start(level, write)]);
    }
}

/// Waits for launches to end, and fails the case with the faults of them all: one is often the cause of the rest.
#[track_caller]
pub fn finish<'a>(launches: impl IntoIterator<Item = Launch<'a>>) {
    let mut faults = Vec::new();
    for launch in launches {
        faults.extend(launch.join().err());
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

impl Launch<'_> {
    /// Opens the gate this far, and returns the last mark.
    #[track_caller]
    pub fn open(&self, gate: u64) -> u64 {
        self.rank.site.call(Command::Mailbox { launch: self.number, gate })
    }

    #[track_caller]
    pub fn await_mark(&self, mark: u64) {
        self.await_mark_within(mark, self.rank.fixture.patience());
    }

    #[track_caller]
    pub fn await_mark_within(&self, mark: u64, patience: Duration) {
        let started = Instant::now();
        while self.open(0) < mark {
            if started.elapsed() > patience {
                self.open(u64::MAX);
                panic!("the launch did not reach mark {mark}: {}", self.join().err().unwrap_or("it came late".into()));
            }
            std::thread::sleep(Duration::from_micros(200));
        }
    }

    /// Waits for the end, and describes the first fault.
    #[track_caller]
    pub fn join(&self) -> Result<(), String> {
        let report: Report = self.rank.site.call(Command::Join(self.number));
        let (Report { finished, faults, step, turn, thread, offset, found, wanted, .. }, shape) = (report, self.shape);
        if faults == 0 {
            let threads = self.threads();
            return if finished == threads {
                Ok(())
            } else {
                Err(format!("{finished} of {threads} ended in {shape:?}"))
            };
        }
        let (Line { step: what, source }, status) =
            (&self.lines[step as usize], Status::from_code(report.status as u32));
        let problem = if what.statuses >> status as u32 & 1 == 0 {
            let right = (0..32).filter(|code| what.statuses >> code & 1 != 0).map(Status::from_code);
            format!("gave {status:?}, not {:?}", right.collect::<Vec<_>>())
        } else {
            format!("found {found:#x}, not {wanted:#x}, {offset} bytes in")
        };
        let team = self.starts.partition_point(|&start| u64::from(start) <= step) - 1;
        let (here, there) = (what.local.offset.at(turn), what.remote.offset.at(turn));
        Err(format!(
            "{source}: {:?} {problem} (local offset {here}, remote offset {there}, {} bytes, channel {}, turn {turn})\n  \
             in thread {thread} of team {team}, the first of {faults} faults in {shape:?}",
            what.op, what.bytes, what.channel
        ))
    }

    fn threads(&self) -> u64 {
        let shape = self.shape;
        if !self.rank.on_gpu || shape.level == Level::Host {
            return shape.teams.into();
        }
        let blocks = 0..shape.teams.div_ceil(shape.teams_and_span().0);
        blocks.flat_map(|block| (0..shape.threads()).filter_map(move |thread| shape.team_of(block, thread))).count()
            as u64
    }
}
