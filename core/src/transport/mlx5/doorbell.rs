//! How a GPU's posts reach the NIC's doorbell: directly, or through a CPU thread.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use peal_device::internals::sys::{self, Order, Word32, Word64};
use peal_device::internals::wqe;

use super::adapter::Adapter;
use super::queue_pair::DevxQp;
use super::rings::Rings;
use crate::sys::cuda::{Gpu, Owned, Resource};
use crate::sys::page_size;
use crate::sys::sync::Mutex;
use crate::{Config, Error, Mode, Result, Status};

const DRIVER_OPTION: &str = "NVreg_RegistryDwords=\"PeerMappingOverride=1;\"";
/// How often the thread looks at the records once it has stopped spinning.
const SHORT_SLEEP: Duration = Duration::from_micros(100);

/// Rings from the CPU, for a record that says `head`.
pub(super) fn ring(adapter: &Adapter, qp_number: u32, head: u32) {
    // Pairs with the NIC's read of the record.
    sys::fence(true);
    // SAFETY: the register is mapped for as long as the adapter lives.
    unsafe { &*(adapter.uar.reg_addr as *const Word64) }.store_mmio(wqe::doorbell(head, qp_number));
}

pub(super) enum GpuDoorbell {
    Mapped { address: u64, _page: Owned, _adapter: Arc<Adapter> },
    ByCpu { why: Error, cpu_doorbell: CpuDoorbellThread },
}

impl GpuDoorbell {
    pub fn new(adapter: &Arc<Adapter>, gpu: &Arc<Gpu>, config: &Config) -> Result<Self> {
        let why = match config.gpu_doorbell {
            Mode::No => Error::new(Status::Unsupported, "PEAL_GPU_DOORBELL is no"),
            mode => match Self::map(adapter, gpu) {
                Ok(mapped) => return Ok(mapped),
                Err(why) => {
                    let why = format!("{why}; the nvidia module needs the option {DRIVER_OPTION}");
                    let why = Error::new(Status::Unsupported, why).during("mapping the doorbell into the GPU");
                    if mode == Mode::Yes { return Err(why.during("PEAL_GPU_DOORBELL is yes")) } else { why }
                }
            },
        };
        Ok(Self::ByCpu { why, cpu_doorbell: CpuDoorbellThread::start(config.proxy_spin)? })
    }

    fn map(adapter: &Arc<Adapter>, gpu: &Arc<Gpu>) -> Result<Self> {
        let (_entered, register) = (gpu.enter()?, adapter.uar.reg_addr);
        let page = register - register % page_size();
        // SAFETY: the page stays mapped, since the adapter is kept.
        unsafe { gpu.driver().register_io(page, page_size()) }?;
        let owned = Owned::of(gpu, Resource::HostRegistration(page));
        let found = gpu.driver().pointer_info(page)?.map(|info| info.device_pointer).filter(|&address| address != 0);
        let found = found.ok_or_else(|| Error::new(Status::Driver, "the driver gave it no address"))?;
        Ok(Self::Mapped { address: found + (register - page), _page: owned, _adapter: adapter.clone() })
    }

    /// The register as kernels address it, or 0.
    pub fn address(&self) -> u64 {
        if let Self::Mapped { address, .. } = self { *address } else { 0 }
    }

    pub fn cpu_doorbell(&self) -> Option<&CpuDoorbellThread> {
        if let Self::ByCpu { cpu_doorbell, .. } = self { Some(cpu_doorbell) } else { None }
    }
}

impl fmt::Display for GpuDoorbell {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Mapped { .. } => f.write_str("the GPU rings the doorbell"),
            Self::ByCpu { why, .. } => write!(f, "a CPU thread rings the doorbell ({why})"),
        }
    }
}

struct WatchedQp {
    rings: Arc<Rings>,
    index: u32,
    qp_number: u32,
    rung: u16,
}

impl WatchedQp {
    fn ring_if_raised(&mut self) -> bool {
        // SAFETY: watched records are in pinned host memory, which the rings keep.
        let record = unsafe { &*(self.rings.record(self.index) as *const Word32) };
        // Pairs with the publisher's fence before the record.
        let head = wqe::recorded(record.load(Order::SysAcquire));
        let is_raised = std::mem::replace(&mut self.rung, head) != head;
        if is_raised {
            ring(&self.rings.adapter, self.qp_number, head.into());
        }
        is_raised
    }
}

struct WatchedQps {
    all: Mutex<Vec<WatchedQp>>,
    stopping: AtomicBool,
}

impl WatchedQps {
    fn run(&self, spin: Duration) {
        let mut last_rung = Instant::now();
        while !self.stopping.load(Ordering::Relaxed) {
            let mut all = self.all.lock();
            let (is_empty, rang) = (all.is_empty(), all.iter_mut().fold(false, |any, one| one.ring_if_raised() | any));
            drop(all);
            match () {
                () if is_empty => thread::park(),
                () if rang => last_rung = Instant::now(),
                () if last_rung.elapsed() < spin => thread::yield_now(),
                () => thread::sleep(SHORT_SLEEP),
            }
        }
    }
}

/// A thread that rings for each record that a GPU raises. It never calls the CUDA driver.
pub(super) struct CpuDoorbellThread {
    watches: Arc<WatchedQps>,
    thread: Option<JoinHandle<()>>,
}

impl CpuDoorbellThread {
    fn start(spin: Duration) -> Result<Self> {
        let watches = Arc::new(WatchedQps { all: Mutex::new(Vec::new()), stopping: AtomicBool::new(false) });
        let served = watches.clone();
        let thread = crate::sys::thread::spawn("peal-doorbell", move || served.run(spin))?;
        Ok(Self { watches, thread: Some(thread) })
    }

    fn wake(&self) {
        self.thread.iter().for_each(|thread| thread.thread().unpark());
    }

    /// Starts to ring for a queue pair whose record says `rung`.
    pub fn watch(&self, pair: &DevxQp, rung: u16) {
        let watch = WatchedQp { rings: pair.rings.clone(), index: pair.index, qp_number: pair.number(), rung };
        self.watches.all.lock().push(watch);
        self.wake();
    }

    pub fn forget(&self, pair: &DevxQp) {
        self.watches.all.lock().retain(|watch| watch.qp_number != pair.number());
    }
}

impl Drop for CpuDoorbellThread {
    fn drop(&mut self) {
        self.watches.stopping.store(true, Ordering::Relaxed);
        self.wake();
        _ = self.thread.take().map(JoinHandle::join);
    }
}
