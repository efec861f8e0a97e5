//! One rank's part in the check: forming the group, and running a step with each distance between ranks.

use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{ptr, thread};

use anyhow::{Result, anyhow};
use peal::internals::cuda::{self, Kernel, Module, Stream};
use peal::{Communicator, Config, Context, Device, Status};
use peal_demo_kernels::check::{Findings, Layout, SHARED_ADDS, SHARED_WORD, Step, play, source_word};
use zerocopy::IntoBytes;

use super::findings::{Arrivals, PairFacts, RankFacts, RankReport, Verdict};
use super::launch::Launch;
use super::star::Star;

const PTX: &[u8] = include_bytes!("kernels.ptx");
const THREADS: u32 = 512;
/// The time that all steps together spend on each of their three parts, and the most that one step does.
const PARTS: Duration = Duration::from_secs(4);
const LONGEST_PART: Duration = Duration::from_millis(100);

pub type SharedStar = Arc<Mutex<Star>>;

pub fn lock(star: &SharedStar) -> std::sync::MutexGuard<'_, Star> {
    star.lock().expect("no thread panics with the lock")
}

/// Unless the settings name a GPU, the ranks of a host take its GPUs in turn.
fn choose_device(launch: &Launch, config: &mut Config) {
    let count = || cuda::load().ok()?.device_count().ok();
    if let (Device::Auto | Device::CurrentGpu, Some(local_rank)) = (config.device, launch.local_rank)
        && let Some(count @ 2..) = count()
    {
        config.device = Device::Gpu(local_rank % count);
    }
}

struct Player {
    /// `None` on a CPU.
    kernel: Option<(Kernel, Stream)>,
    findings: peal::Region,
}

impl Player {
    fn new(context: &Context) -> Result<Self> {
        // SAFETY: the image is PTX text.
        let load = |gpu| anyhow::Ok((unsafe { Module::load(gpu, PTX) }?.kernel("check_step")?, Stream::new(gpu)?));
        let kernel = peal::internals::gpu_of(context).map(load).transpose()?;
        Ok(Self { kernel, findings: context.alloc(size_of::<[Findings; 2]>() as u64)? })
    }

    /// Gives what the sender and the receiver found.
    ///
    /// # Safety
    /// The step's window is live, and laid out as it says.
    unsafe fn run(&self, step: Step) -> Result<[Findings; 2]> {
        let mut step = Step { findings: self.findings.as_ptr() as u64, ..step };
        // SAFETY: the kernel takes that one structure, and both blocks end before this returns.
        unsafe {
            match &self.kernel {
                Some((kernel, stream)) => {
                    kernel.launch(stream.raw(), 2, THREADS, &mut [ptr::from_mut(&mut step).cast()])?;
                    stream.synchronize()?;
                }
                None => thread::scope(|scope| {
                    scope.spawn(move || play(step, 1));
                    play(step, 0);
                }),
            }
        }
        let mut found = [Findings::default(); 2];
        self.findings.read(0, found.as_mut_bytes())?;
        Ok(found)
    }
}

/// Why a block ended early, if it did.
fn error_of(found: &Findings, group: &Communicator, rank: u32) -> Option<String> {
    let status = Status::from_code(found.status as u32).into_result().err()?;
    let failure = group.connections()[rank as usize].failure().ok().flatten();
    Some(failure.map_or_else(|| status.to_string(), |failure| failure.message))
}

fn exercise(
    group: &Communicator,
    (context, player): (&Context, &Player),
    star: &SharedStar,
    report: &mut RankReport,
) -> Result<()> {
    let (rank, ranks) = (group.rank(), group.size());
    // A CPU rank's memory counts against `ulimit -l`, which is often 8 MiB.
    let layout =
        Layout { ranks: ranks.into(), bulk_bytes: if context.gpu_ordinal().is_some() { 16 << 20 } else { 1 << 20 } };
    let window = group.alloc_window(layout.bytes())?;
    let source = Vec::from_iter((0..layout.bulk_bytes / 8).map(|index| source_word(rank, index)));
    window.region().write(layout.source(), source.as_bytes())?;
    report.received.resize_with(ranks as usize, Arrivals::default);
    for distance in 0..ranks {
        lock(star).all_gather(&[])?;
        if rank == 0 && distance % ranks.div_ceil(8) == 0 {
            eprintln!("step {} of {ranks}", distance + 1);
        }
        let (to, from) = ((rank + distance) % ranks, (rank + ranks - distance) % ranks);
        let step = Step {
            window: window.handle(),
            layout,
            to,
            from,
            channels: context.config().channels,
            adds_to_all: 0,
            part_ns: (PARTS / ranks).min(LONGEST_PART).as_nanos() as u64,
            timeout_ns: context.config().timeout.as_nanos() as u64,
            findings: 0,
        };
        // SAFETY: the window was made with this layout.
        let [sent, received] = unsafe { player.run(step) }?;
        let pair = &mut report.sent[to as usize];
        pair.note_connection(&group.connections()[to as usize]);
        pair.note_import(&window.imports()[to as usize]);
        (pair.error, pair.wrong_gets, pair.wrong_atomics) =
            (error_of(&sent, group, to), sent.wrong_transfers, sent.wrong_atomics);
        pair.round_trip_us = (sent.round_trip_ns != u64::MAX).then(|| sent.round_trip_ns as f64 / 1e3);
        pair.put_gb_per_s = (sent.put_ns != 0).then(|| sent.put_bytes as f64 / sent.put_ns as f64);
        let Findings { messages: signals_checked, early_signals, wrong_transfers: wrong_puts, .. } = received;
        report.received[from as usize] =
            Arrivals { signals_checked, early_signals, wrong_puts, error: error_of(&received, group, from) };
        if distance + 1 == ranks {
            lock(star).all_gather(&[])?;
            // SAFETY: as above.
            let [added, _] = unsafe { player.run(Step { adds_to_all: 1, ..step }) }?;
            // A rank that failed has had a pair fail too, and has not made all its adds.
            if lock(star).all_gather(&[(added.status != 0).into()])?.concat().iter().all(|&failed| failed == 0) {
                report.facts.lost_adds =
                    (SHARED_ADDS * u64::from(ranks)).wrapping_sub(window.region().signal_read(SHARED_WORD)?) as i64;
            }
        }
    }
    // No rank leaves while another reads.
    lock(star).all_gather(&[]).map(drop)
}

/// For a group that did not form: finds the pairs that cannot connect.
fn connect_singly(context: &Context, star: &SharedStar, report: &mut RankReport) -> Result<()> {
    let addresses = lock(star).all_gather(&context.address())?;
    // Each may wait out a probe.
    thread::scope(|scope| {
        for (pair, address) in report.sent.iter_mut().zip(&addresses) {
            scope.spawn(move || {
                pair.verdict = Verdict::Untested;
                match context.connect(address) {
                    Ok(peer) => pair.note_connection(&peer),
                    Err(error) => pair.error = Some(error.to_string()),
                }
            });
        }
    });
    lock(star).all_gather(&[]).map(drop)
}

/// Gives this rank's findings, and why the group did not form, if it did not.
pub fn run(launch: &Launch, mut config: Config, star: &SharedStar) -> Result<(RankReport, Option<String>)> {
    let &Launch { rank, ranks, .. } = launch;
    choose_device(launch, &mut config);
    let context = Context::new(&config)?;
    let player = Player::new(&context)?;
    let sent = (0..ranks).map(|to| PairFacts { from: rank, to, ..Default::default() }).collect();
    let (mut report, shared) = (RankReport { sent, ..Default::default() }, star.clone());
    let all_gather = move |mine: &[u8], all: &mut [u8]| {
        let parts = lock(&shared).all_gather(mine).map(|parts| parts.concat());
        let whole = parts.and_then(|parts| {
            if parts.len() == all.len() { Ok(parts) } else { Err(anyhow!("the ranks are out of step")) }
        });
        whole
            .map(|parts| all.copy_from_slice(&parts))
            .map_err(|why| peal::Error::new(Status::PeerLost, format_args!("{why:#}")))
    };
    if rank == 0 {
        eprintln!("connecting ranks 0 to {}", ranks - 1);
    }
    let why_no_group = match Communicator::new(&context, rank, ranks, all_gather) {
        Ok(group) => exercise(&group, (&context, &player), star, &mut report).map(|()| None),
        Err(error) if error.status() == Status::PeerLost => Err(error.into()),
        Err(error) => connect_singly(&context, star, &mut report).map(|()| Some(error.to_string())),
    }?;
    report.facts = RankFacts { lost_adds: report.facts.lost_adds, ..RankFacts::of(rank, &context) };
    Ok((report, why_no_group))
}
