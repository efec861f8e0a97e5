//! Two ranks, their memory, and the checking of what their kernels report.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use peal::{Config, Connection, Context, Device, Import, Path, Region, Status};
use peal_demo_kernels::demo::{Plan, Receiver, Report, SIGNAL_STRIDE, SOURCE_SLACK, Sender, Side};
use peal_demo_kernels::pattern;
use zerocopy::IntoBytes;

use super::processor::{Processor, Shape};

/// Launches grow until one takes this long, which bounds the demo's time on a slow or busy machine too.
const LONG_ENOUGH: Duration = Duration::from_millis(80);

struct Rank {
    context: Context,
    other: Connection,
}

/// Two ranks that are connected both ways.
pub struct Ranks {
    sender: Rank,
    receiver: Rank,
    path: Path,
}

impl Ranks {
    /// A sender and a receiver on these devices, whose every import must take `path`.
    pub fn connect(config: &Config, devices: [Device; 2], path: Path) -> Result<Self> {
        let [first, second] = devices.map(|device| {
            let mut config = config.clone();
            config.device = device;
            Context::new(&config)
        });
        let (first, second) = (first?, second?);
        let sender = Rank { other: first.connect(&second.address())?, context: first };
        let receiver = Rank { other: second.connect(&sender.context.address())?, context: second };
        Ok(Self { sender, receiver, path })
    }

    fn import(&self, importer: &Rank, region: &Region) -> Result<Import> {
        let remote = importer.other.import(&region.key()?)?;
        ensure!(remote.path() == self.path, "an import took the path {}", remote.path());
        Ok(remote)
    }
}

/// What each of the two kernels has.
struct End {
    name: &'static str,
    other_signals: Import,
    reports: Region,
}

/// The memory for messages of one size. Imports come first, so that they are dropped before their regions.
pub struct Exchange<'a> {
    remote_destination: Import,
    ends: [End; 2],
    signals: [Region; 2],
    source: Region,
    destination: Region,
    ranks: &'a Ranks,
    shape: Shape,
    plan: Plan,
}

/// The longest launch.
pub struct Timing {
    pub elapsed: Duration,
    pub rounds: u64,
    pub bytes: u64,
    /// In all launches.
    pub verified_bytes: u64,
}

impl<'a> Exchange<'a> {
    pub fn new(ranks: &'a Ranks, shape: Shape, bytes: u64) -> Result<Self> {
        let (Ranks { sender, receiver, .. }, blocks) = (ranks, u64::from(shape.blocks));
        let source = sender.context.alloc(blocks * bytes + SOURCE_SLACK)?;
        source.write(0, (0..source.len() / 8).map(pattern).collect::<Vec<_>>().as_bytes())?;
        let destination = receiver.context.alloc(blocks * bytes)?;
        let signals = [sender.context.alloc(blocks * SIGNAL_STRIDE)?, receiver.context.alloc(blocks * SIGNAL_STRIDE)?];
        let end = |name, rank: &Rank, other_signals| {
            let reports = rank.context.alloc(blocks * u64::from(shape.threads) * size_of::<Report>() as u64)?;
            anyhow::Ok(End { name, other_signals: ranks.import(rank, other_signals)?, reports })
        };
        Ok(Self {
            remote_destination: ranks.import(sender, &destination)?,
            ends: [end("sender", sender, &signals[1])?, end("receiver", receiver, &signals[0])?],
            plan: Plan { bytes, first: 0, rounds: 0, channels: sender.context.config().channels },
            signals,
            source,
            destination,
            ranks,
            shape,
        })
    }

    /// Launches ever more rounds. The first launch only warms up.
    pub fn time(&mut self, processor: &Processor) -> Result<Timing> {
        let (mut rounds, mut verified_bytes) = (2, self.launch(processor, 1)?.1);
        loop {
            let (elapsed, bytes) = self.launch(processor, rounds)?;
            verified_bytes += bytes;
            if elapsed >= LONG_ENOUGH {
                return Ok(Timing { elapsed, rounds, bytes, verified_bytes });
            }
            rounds *= 2;
        }
    }

    /// How long the rounds took, and the bytes that the receiver found right, which are all that were sent.
    fn launch(&mut self, processor: &Processor, rounds: u64) -> Result<(Duration, u64)> {
        self.plan = Plan { first: self.plan.first + self.plan.rounds, rounds, ..self.plan };
        let side = |index: usize| Side {
            plan: self.plan,
            own_signals: self.signals[index].handle(),
            other_signals: self.ends[index].other_signals.handle(),
            reports: self.ends[index].reports.as_ptr() as u64,
        };
        let sender =
            Sender { side: side(0), source: self.source.handle(), destination: self.remote_destination.handle() };
        let receiver = Receiver { side: side(1), destination: self.destination.as_ptr() as u64 };
        let started = Instant::now();
        // SAFETY: `new` sized the regions for this shape, and `self` holds them until the kernels have ended.
        unsafe { processor.run(self.shape, sender, receiver) }?;
        let elapsed = started.elapsed();

        for rank in [&self.ranks.sender, &self.ranks.receiver] {
            if let Some(failure) = rank.other.failure()? {
                bail!("channel {} failed: {}", failure.channel, failure.message);
            }
        }
        let right = match self.ends.each_ref().map(|end| end.right_bytes(rounds)) {
            [Ok(_), Ok(right)] => right,
            [Err(sender), Err(receiver)] => bail!("{sender:#}; {receiver:#}"),
            [Err(error), _] | [_, Err(error)] => return Err(error),
        };
        let sent = rounds * u64::from(self.shape.blocks) * self.plan.bytes;
        ensure!(right == sent, "of {sent} bytes, the receiver found {right} right");
        Ok((elapsed, right))
    }
}

impl End {
    /// The bytes that its threads found right, if they all finished.
    fn right_bytes(&self, rounds: u64) -> Result<u64> {
        let mut reports = vec![Report::default(); self.reports.len() as usize / size_of::<Report>()];
        self.reports.read(0, reports.as_mut_bytes())?;
        if let Some((thread, report)) = reports.iter().enumerate().find(|(_, report)| report.rounds != rounds) {
            let status = Status::from_code(report.status as u32);
            bail!("thread {thread} of the {} ended after {} of {rounds} rounds: {status}", self.name, report.rounds);
        }
        Ok(reports.iter().map(|report| report.right_words * 8).sum())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_exchange(test: impl FnOnce(Exchange)) {
        let ranks = Ranks::connect(&Config::default(), [Device::Cpu; 2], Path::Mapped).unwrap();
        test(Exchange::new(&ranks, Processor::Cpu.narrow(), 4096).unwrap());
    }

    #[test]
    fn one_wrong_byte_fails_the_demo() {
        with_exchange(|mut exchange| {
            assert_eq!(exchange.launch(&Processor::Cpu, 2).unwrap().1, 8192);
            exchange.source.write(1001, &[!pattern(125).to_ne_bytes()[1]]).unwrap();
            let error = exchange.launch(&Processor::Cpu, 1).unwrap_err();
            assert_eq!(error.to_string(), "of 4096 bytes, the receiver found 4088 right");
        });
    }

    #[test]
    fn a_failed_wait_fails_the_demo() {
        with_exchange(|mut exchange| {
            exchange.plan.first = 5;
            for rank in [&exchange.ranks.sender, &exchange.ranks.receiver] {
                rank.context.abort_waits().unwrap();
            }
            let error = exchange.launch(&Processor::Cpu, 3).unwrap_err().to_string();
            assert!(error.ends_with("thread 0 of the receiver ended after 0 of 3 rounds: aborted"), "{error}");
        });
    }

    #[test]
    fn another_path_fails_the_demo() {
        let ranks = Ranks::connect(&Config::default(), [Device::Cpu; 2], Path::Tcp).unwrap();
        let error = Exchange::new(&ranks, Processor::Cpu.narrow(), 8).err().unwrap();
        assert_eq!(error.to_string(), "an import took the path mapped");
    }
}
