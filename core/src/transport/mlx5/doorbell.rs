//! How a GPU's posts reach the NIC's doorbell: directly, or through a CPU thread.

use std::fmt;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use peal_device::internals::sys::Order;
use peal_device::internals::wqe;

use super::adapter::Adapter;
use super::queue_pair::DevxQp;
use super::rings::Rings;
use crate::sys::cuda::{Gpu, Owned, Resource};
use crate::sys::page_size;
use crate::sys::sync::Mutex;
use crate::sys::thread::{StopFlag, Worker};
use crate::{Config, Error, Mode, Result, Status};

const DRIVER_OPTION: &str = "NVreg_RegistryDwords=\"PeerMappingOverride=1;\"";
/// How often the thread looks at the records once it has stopped spinning.
const SHORT_SLEEP: Duration = Duration::from_micros(100);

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
    db_index: u16,
}

impl WatchedQp {
    fn ring_if_raised(&mut self) -> bool {
        // SAFETY: watched records are in pinned host memory, which the rings keep.
        let record = unsafe { &*self.rings.buffers(self.index).sq().record };
        // Pairs with the posting thread's fence before it writes the doorbell record.
        let head = wqe::recorded(record.load(Order::SysAcquire));
        let is_raised = std::mem::replace(&mut self.db_index, head) != head;
        if is_raised {
            self.rings.adapter.ring_doorbell(self.qp_number, head.into());
        }
        is_raised
    }
}

fn ring_for(watched: &Mutex<Vec<WatchedQp>>, spin: Duration, stop: &StopFlag) {
    let mut last_rung = Instant::now();
    while !stop.is_set() {
        let mut all = watched.lock();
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

/// A thread that rings for each doorbell record that a GPU raises. It never calls the CUDA driver.
pub(super) struct CpuDoorbellThread {
    watched: Arc<Mutex<Vec<WatchedQp>>>,
    thread: Worker,
}

impl CpuDoorbellThread {
    fn start(spin: Duration) -> Result<Self> {
        let watched = Arc::<Mutex<_>>::default();
        let served = watched.clone();
        Ok(Self { watched, thread: Worker::spawn("peal-doorbell", || {}, move |stop| ring_for(&served, spin, &stop))? })
    }

    /// Starts to ring for a QP whose doorbell record holds `db_index`.
    pub fn watch(&self, pair: &DevxQp, db_index: u16) {
        let watch = WatchedQp { rings: pair.rings.clone(), index: pair.index, qp_number: pair.number(), db_index };
        self.watched.lock().push(watch);
        self.thread.unpark();
    }

    pub fn forget(&self, pair: &DevxQp) {
        self.watched.lock().retain(|watch| watch.qp_number != pair.number());
    }
}
