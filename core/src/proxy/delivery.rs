//! The thread that launches the delivery kernel. A launch can block in the driver, so the proxy never makes one.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use peal_device::internals::sys::Order;

use super::inbox::InboxMemory;
use crate::Result;
use crate::queues::QueueSet;
use crate::sys::cuda::{Gpu, Kernel, Stream};

/// Enough warps to fill PCIe, in a block that fits beside most kernels.
const THREADS: u32 = 512;
const RETRY: Duration = Duration::from_millis(100);

#[derive(Default)]
struct LaunchState {
    /// The number of the last delivery asked for.
    wanted: AtomicU32,
    stopping: AtomicBool,
}

pub(crate) struct DeliveryLauncher {
    memory: Arc<InboxMemory>,
    orders: Arc<LaunchState>,
    thread: Option<JoinHandle<()>>,
}

impl DeliveryLauncher {
    pub fn start(gpu: &Arc<Gpu>, kernel: Kernel, side: Arc<QueueSet>, memory: Arc<InboxMemory>) -> Result<Self> {
        let (stream, orders) = (Stream::new(gpu)?, Arc::new(LaunchState::default()));
        let (my_orders, my_memory) = (orders.clone(), memory.clone());
        let run = move || {
            let mut launched = 0;
            while !my_orders.stopping.load(Ordering::Acquire) {
                let (mut inbox, mut number) = (side.inbox(), my_orders.wanted.load(Ordering::Acquire));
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
                    my_memory.control().deliveries.store(number, Order::SysRelease);
                }
            }
            if let Err(error) = stream.synchronize() {
                log::debug!("waiting for the last delivery: {error}");
            }
        };
        let thread = crate::sys::thread::spawn("peal-courier", run)?;
        Ok(Self { memory, orders, thread: Some(thread) })
    }

    /// Whether the last delivery has ended.
    pub fn is_free(&self) -> bool {
        self.memory.control().deliveries.load(Order::SysAcquire) == self.orders.wanted.load(Ordering::Relaxed)
    }

    /// Asks for one delivery, without waiting.
    pub fn send(&self) {
        self.orders.wanted.fetch_add(1, Ordering::Release);
        self.thread.iter().for_each(|thread| thread.thread().unpark());
    }
}

impl Drop for DeliveryLauncher {
    fn drop(&mut self) {
        self.orders.stopping.store(true, Ordering::Release);
        if let Some(thread) = self.thread.take() {
            thread.thread().unpark();
            _ = thread.join();
        }
    }
}
