//! The thread that launches the delivery kernel. A launch can block in the driver, so the proxy never makes one.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::thread;
use std::time::Duration;

use peal_device::internals::sys::Order;

use super::inbox_memory::InboxMemory;
use crate::Result;
use crate::queues::QueueSet;
use crate::sys::cuda::{Gpu, Kernel, Stream};
use crate::sys::thread::{StopFlag, Worker};

/// Enough warps to fill PCIe, in a block that fits beside most kernels.
const THREADS: u32 = 512;
const RETRY: Duration = Duration::from_millis(100);

pub(super) struct DeliveryLauncher {
    memory: Arc<InboxMemory>,
    /// The number of the last delivery that was asked for.
    wanted: Arc<AtomicU32>,
    thread: Worker,
}

impl DeliveryLauncher {
    pub fn start(gpu: &Arc<Gpu>, kernel: Kernel, side: Arc<QueueSet>, memory: Arc<InboxMemory>) -> Result<Self> {
        let (stream, wanted) = (Stream::new(gpu)?, Arc::<AtomicU32>::default());
        let (asked_for, inbox_memory) = (wanted.clone(), memory.clone());
        let run = move |stop: StopFlag| {
            let mut launched = 0;
            while !stop.is_set() {
                let (mut inbox, mut number) = (side.memory.inbox(), asked_for.load(Ordering::Acquire));
                if number == launched {
                    thread::park();
                    continue;
                }
                launched = number;
                let mut arguments = [(&raw mut inbox).cast::<c_void>(), (&raw mut number).cast()];
                // SAFETY: these are the kernel's parameters, and this thread keeps the inbox until the stream is idle.
                if let Err(error) = unsafe { kernel.launch(stream.raw(), 1, THREADS, &mut arguments) } {
                    log::error!("launching the delivery kernel: {error}");
                    thread::park_timeout(RETRY);
                    inbox_memory.control().deliveries.store(number, Order::SysRelease);
                }
            }
            if let Err(error) = stream.synchronize() {
                log::debug!("waiting for the last delivery: {error}");
            }
        };
        Ok(Self { memory, wanted, thread: Worker::spawn("peal-delivery", || {}, run)? })
    }

    /// Whether the last delivery has ended.
    pub fn is_free(&self) -> bool {
        self.memory.control().deliveries.load(Order::SysAcquire) == self.wanted.load(Ordering::Relaxed)
    }

    /// Asks for one delivery, without waiting.
    pub fn send(&self) {
        self.wanted.fetch_add(1, Ordering::Release);
        self.thread.unpark();
    }
}
