//! A launch under way: a kernel on the GPU, or a few threads.

use std::sync::Arc;
use std::thread::{self, JoinHandle};

use peal::Result;
use peal_device::Thread;
use peal_device::internals::sys::{Order, Word64};
use peal_test_kernels::{Job, Level, Mailbox, Report, Shape, Step};

use super::Objects;
use super::gpu::Slot;

/// Each thread takes its teams in order, so in a larger launch a team may wait only for those before it.
const MOST_THREADS: u32 = 8;

#[allow(clippy::large_enum_variant, reason = "a worker has only a few launches")]
pub enum Running {
    Kernel(Slot),
    Threads(Arc<HostJob>, Vec<JoinHandle<()>>),
}

/// A job, with the memory that it points to.
pub struct HostJob {
    job: Job,
    mailbox: Box<Mailbox>,
    _programs: (Vec<Step>, Vec<u32>),
}

pub fn job(shape: Shape, steps: u64, starts: u64, mailbox: u64) -> Job {
    Job { report: Report::default(), counter: Word64::new(0), shape, steps, starts, mailbox }
}

impl Running {
    pub(super) fn start(
        gpu: Option<u32>,
        shape: Shape,
        steps: &[Step],
        starts: &[u32],
        all: &Arc<Objects>,
    ) -> Result<Self> {
        if let Some(gpu) = gpu.filter(|_| shape.level != Level::Host) {
            return Slot::launch(gpu, shape, steps, starts).map(Self::Kernel);
        }
        let (steps, starts, mailbox) = (steps.to_vec(), starts.to_vec(), Box::<Mailbox>::default());
        let job = job(shape, steps.as_ptr() as u64, starts.as_ptr() as u64, &raw const *mailbox as u64);
        let shared = Arc::new(HostJob { job, mailbox, _programs: (steps, starts) });
        let spawn = |first| {
            let (shared, objects) = (shared.clone(), all.clone());
            thread::spawn(move || {
                for number in (first..shape.teams).step_by(MOST_THREADS as usize) {
                    // SAFETY: `shared` holds the job's memory, and a case keeps its regions until it has joined.
                    unsafe {
                        match shape.level {
                            Level::Host => shared.job.run(Thread, number, &*objects),
                            _ => peal_test_kernels::run_on_cpu(&shared.job, number),
                        }
                    }
                }
            })
        };
        let threads = (0..shape.teams.min(MOST_THREADS)).map(spawn).collect();
        Ok(Self::Threads(shared, threads))
    }

    /// Opens the gate this far, and returns the mark. It makes no driver call.
    pub fn exchange(&self, gate: u64) -> u64 {
        let mailbox = match self {
            Self::Kernel(slot) => slot.mailbox(),
            Self::Threads(shared, _) => &shared.mailbox,
        };
        mailbox.gate.store(gate.max(mailbox.gate.load(Order::Relaxed)), Order::SysRelease);
        mailbox.mark.load(Order::SysAcquire)
    }

    pub fn join(self) -> Result<Report> {
        match self {
            Self::Kernel(slot) => slot.join(),
            Self::Threads(shared, threads) => {
                threads.into_iter().for_each(|thread| thread.join().unwrap());
                // SAFETY: a `Word64` is a `u64`, and its writers have ended.
                Ok(unsafe { (&raw const shared.job.report).cast::<Report>().read() })
            }
        }
    }
}
