//! The thread that launches the delivery kernel. A launch can block in the driver, so the proxy never makes one.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use peal_device::internals::sys::Order;

use super::inbox_memory::InboxMemory;
use crate::Result;
use crate::queues::QueueSet;
use crate::sys::cuda::{Gpu, Kernel, Stream};
use crate::sys::thread::{StopFlag, Worker};

/// Enough warps to fill PCIe, in a block that fits beside most kernels.
const THREADS: u32 = 512;
/// How long a launch has to end before it is made again, on another stream.
const RETRY: Duration = Duration::from_millis(20);
/// A process's streams share a few hardware queues, and a kernel that waits holds up all the streams of its queue. It may
/// be waiting for what follows from this delivery, so a late delivery is tried on up to so many streams.
const STREAMS: usize = 4;

/// Deliveries are numbered.
#[derive(Default)]
struct Numbers {
    /// The last that was asked for.
    wanted: AtomicU32,
    /// The last that the thread has seen end. A late launch of an earlier one may overwrite the kernels' own word.
    ended: AtomicU32,
}

pub(super) struct DeliveryLauncher {
    memory: Arc<InboxMemory>,
    numbers: Arc<Numbers>,
    thread: Worker,
}

/// What the thread owns.
struct Launches {
    kernel: Kernel,
    side: Arc<QueueSet>,
    /// The first is the one in use.
    streams: heapless::Vec<Stream, STREAMS>,
}

impl Launches {
    fn launch(&mut self, mut number: u32, is_retry: bool) -> Result<()> {
        if is_retry {
            log::debug!("delivery {number} has not ended in {RETRY:?}, and is launched on another stream");
            if !self.streams.is_full() {
                _ = self.streams.push(Stream::new(self.streams[0].gpu())?);
            }
            self.streams.rotate_right(1);
        }
        let mut inbox = self.side.memory.inbox();
        let mut arguments = [(&raw mut inbox).cast::<c_void>(), (&raw mut number).cast()];
        // SAFETY: these are the kernel's parameters, and the inbox is kept until the streams are idle.
        unsafe { self.kernel.launch(self.streams[0].raw(), 1, THREADS, &mut arguments) }
    }

    fn run(mut self, memory: &InboxMemory, numbers: &Numbers, stop: &StopFlag) {
        let (mut launched, mut launched_at, mut tries) = (0, Instant::now(), 0);
        while !stop.is_set() {
            let number = numbers.wanted.load(Ordering::Acquire);
            if number != launched {
                (launched, tries) = (number, 0);
            } else if memory.control().deliveries.load(Order::SysAcquire) == number {
                numbers.ended.store(number, Ordering::Release);
            }
            if numbers.ended.load(Ordering::Relaxed) == number {
                thread::park();
                continue;
            } else if tries == 0 || tries < STREAMS && launched_at.elapsed() >= RETRY {
                if let Err(error) = self.launch(number, tries != 0) {
                    log::error!("launching the delivery kernel: {error}");
                    thread::park_timeout(5 * RETRY);
                    numbers.ended.store(number, Ordering::Release);
                }
                (launched_at, tries) = (Instant::now(), tries + 1);
            }
            thread::park_timeout(RETRY);
        }
        for error in self.streams.iter().filter_map(|stream| stream.synchronize().err()) {
            log::debug!("waiting for the last delivery: {error}");
        }
    }
}

impl DeliveryLauncher {
    pub fn start(gpu: &Arc<Gpu>, kernel: Kernel, side: Arc<QueueSet>, memory: Arc<InboxMemory>) -> Result<Self> {
        let launches = Launches { kernel, side, streams: [Stream::new(gpu)?].into_iter().collect() };
        let numbers = Arc::<Numbers>::default();
        let (its_memory, its_numbers) = (memory.clone(), numbers.clone());
        let run = move |stop: StopFlag| launches.run(&its_memory, &its_numbers, &stop);
        Ok(Self { memory, numbers, thread: Worker::spawn("peal-delivery", || {}, run)? })
    }

    /// Whether the last delivery has ended.
    pub fn is_free(&self) -> bool {
        let wanted = self.numbers.wanted.load(Ordering::Relaxed);
        self.memory.control().deliveries.load(Order::SysAcquire) == wanted
            || self.numbers.ended.load(Ordering::Acquire) == wanted
    }

    /// Asks for one delivery, without waiting.
    pub fn send(&self) {
        self.numbers.wanted.fetch_add(1, Ordering::Release);
        self.thread.unpark();
    }
}
