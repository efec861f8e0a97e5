//! How a GPU's posts reach the NIC's doorbell: directly, or through a CPU thread.

use std::fmt;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use peal_device::internals::sys::Order;
use peal_device::internals::wqe;

use super::adapter::Adapter;
use super::adapters::Adapters;
use super::peer_qps::flush_wqe;
use super::queue_pair::{DevxQp, connect_all, rail_info};
use super::rings::Rings;
use crate::proxy::Wakeup;
use crate::sys::cuda::{Gpu, Owned, Resource};
use crate::sys::page_size;
use crate::sys::sync::Mutex;
use crate::sys::thread::{StopFlag, Worker};
use crate::transport::ib::Access;
use crate::{Error, Mode, Result, Status};

const DRIVER_OPTION: &str = "NVreg_RegistryDwords=\"PeerMappingOverride=1;\"";
/// How often the thread looks at the records once it has stopped spinning.
const SHORT_SLEEP: Duration = Duration::from_micros(100);
/// How long a kernel's doorbell has to be heard, if a CPU thread may ring instead.
const PROBE_TIMEOUT: Duration = Duration::from_secs(2);

/// A NIC's doorbell register in a GPU's address space.
struct MappedRegister {
    address: u64,
    /// Unmapping it waits for running kernels, so a probe that is late still finds the page and its QP.
    _page: Owned,
    probe: Option<DevxQp>,
    adapter: Arc<Adapter>,
}

impl MappedRegister {
    fn new(adapter: &Arc<Adapter>, gpu: &Arc<Gpu>) -> Result<Self> {
        let (_entered, register) = (gpu.enter()?, adapter.uar.reg_addr);
        let page = register - register % page_size();
        // SAFETY: the page stays mapped, since the adapter is kept.
        unsafe { gpu.driver().register_io(page, page_size()) }?;
        let owned = Owned::of(gpu, Resource::HostRegistration(page));
        let found = gpu.driver().pointer_info(page)?.map(|info| info.device_pointer).filter(|&address| address != 0);
        let found = found.ok_or_else(|| Error::new(Status::Driver, "the driver gave it no address"))?;
        Ok(Self { address: found + (register - page), _page: owned, probe: None, adapter: adapter.clone() })
    }

    /// Has a kernel ring for one read on a QP that is connected to itself. A PCIe switch or an IOMMU can drop a GPU's
    /// stores to a page that the driver has mapped without complaint.
    fn probe(&mut self, adapters: &Adapters, timeout: Duration) -> Result<()> {
        let (pair, ib) = (&*self.probe.insert(DevxQp::new(&Rings::small(&self.adapter, 1)?, 0)?), &self.adapter.ib);
        let read = heapless::Vec::from_array([flush_wqe(ib.conn_info.in_host, ib.in_host.segment(), false)]);
        // SAFETY: the QP is new, and nothing else posts to it.
        unsafe {
            pair.buffers().clear(&*pair.rings)?;
            connect_all(&[pair], &rail_info(&[pair]), Access::Remote)?;
            pair.buffers().post_probe(&*pair.rings, pair.number(), &read)?;
        }
        adapters.ring_from_gpu.as_ref().ok_or(Status::Internal)?(self.address, wqe::doorbell(1, pair.number()))?;
        if !pair.wait_until_idle(Instant::now() + timeout, || false)? {
            let why = format!(
                "{} did not hear a kernel's doorbell in {timeout:?}; check PCIe ACS and the IOMMU",
                ib.nic.device().name()
            );
            return Err(Error::new(Status::Unsupported, why));
        }
        self.probe = None;
        Ok(())
    }
}

pub(super) struct GpuDoorbell {
    /// Why a CPU thread rings, if one does.
    by_cpu: Option<(Error, CpuDoorbellThread)>,
    /// By rail.
    registers: Vec<MappedRegister>,
}

impl GpuDoorbell {
    pub fn new(adapters: &Adapters, gpu: &Arc<Gpu>) -> Result<Self> {
        let (config, mut registers) = (&adapters.config, Vec::new());
        let timeout = if config.gpu_doorbell == Mode::Yes { config.connect_timeout } else { PROBE_TIMEOUT };
        let mut map = |(adapter, _)| {
            let mut register = MappedRegister::new(adapter, gpu).map_err(|why| {
                let why = format!("{why}; the nvidia module needs the option {DRIVER_OPTION}");
                Error::new(Status::Unsupported, why).during("mapping the doorbell into the GPU")
            })?;
            let probed = register.probe(adapters, timeout);
            registers.push(register);
            probed.inspect_err(|why| log::warn!("probing the GPU's doorbell: {why}"))
        };
        let why = match config.gpu_doorbell {
            Mode::No => Some(Error::new(Status::Unsupported, "PEAL_GPU_DOORBELL is no")),
            Mode::Try => adapters.in_use().try_for_each(&mut map).err(),
            Mode::Yes => adapters
                .in_use()
                .try_for_each(&mut map)
                .map(|()| None)
                .map_err(|why| why.during("PEAL_GPU_DOORBELL is yes"))?,
        };
        let start =
            |why| CpuDoorbellThread::start(config.proxy_spin, adapters.wakeup.clone()).map(|thread| (why, thread));
        Ok(Self { by_cpu: why.map(start).transpose()?, registers })
    }

    /// A rail's register as kernels address it, or 0.
    pub fn address(&self, rail: usize) -> u64 {
        if self.by_cpu.is_some() { 0 } else { self.registers[rail].address }
    }

    pub fn cpu_doorbell(&self) -> Option<&CpuDoorbellThread> {
        self.by_cpu.as_ref().map(|(_, thread)| thread)
    }
}

impl fmt::Display for GpuDoorbell {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.by_cpu {
            None => f.write_str("the GPU rings the doorbell"),
            Some((why, _)) => write!(f, "a CPU thread rings the doorbell ({why})"),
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

fn ring_for(watched: &Mutex<Vec<WatchedQp>>, spin: Duration, wakeup: &Wakeup, stop: &StopFlag) {
    let mut last_rung = Instant::now();
    while !stop.is_set() {
        let mut all = watched.lock();
        let (is_empty, rang) = (all.is_empty(), all.iter_mut().fold(false, |any, one| one.ring_if_raised() | any));
        drop(all);
        match () {
            () if is_empty => thread::park(),
            () if rang => last_rung = Instant::now(),
            // A kernel cannot wake this thread, and may post at any time once it has a handle.
            () if wakeup.has_device_posters() || last_rung.elapsed() < spin => thread::yield_now(),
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
    fn start(spin: Duration, wakeup: Arc<Wakeup>) -> Result<Self> {
        let watched = Arc::<Mutex<_>>::default();
        let served = watched.clone();
        Ok(Self {
            watched,
            thread: Worker::spawn("peal-doorbell", || {}, move |stop| ring_for(&served, spin, &wakeup, &stop))?,
        })
    }

    /// Starts to ring for a QP whose doorbell record holds `db_index`.
    pub fn watch(&self, pair: &DevxQp, db_index: u16) {
        let watch = WatchedQp { rings: pair.rings.clone(), index: pair.index, qp_number: pair.number(), db_index };
        self.watched.lock().push(watch);
        self.thread.unpark();
    }

    pub fn forget(&self, pair: &DevxQp) {
        self.watched.lock().retain(|watch| !Arc::ptr_eq(&watch.rings, &pair.rings) || watch.index != pair.index);
    }
}
