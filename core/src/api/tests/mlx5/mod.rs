//! The `mlx5` path on the real libibverbs and libmlx5, over the model NIC of `tests/mlx5`, with CPU ranks and the fake
//! GPU. `cargo xtask test mlx5` preloads the model and runs these.

mod as_on_every_path;
mod bring_up;
mod cuts;
mod data;
mod order;
mod stalls;

use std::any::Any;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::*;
use crate::sys::cuda::fake::{Hardware, Machine, Process};
use crate::sys::cuda::{Driver, Location, Sharing};
use crate::sys::stopwatch::nanoseconds;
use crate::transport::mlx5::{Mlx5Endpoint, Mlx5Transport};
use crate::{Connection, Import, Region, Result, Status};

/// `struct options` of the model.
#[repr(C)]
struct Options {
    is_infiniband: AtomicU64,
    needs_global_route: AtomicU64,
    has_big_endian_atomics: AtomicU64,
    lacks_dma_buf: AtomicU64,
    has_only_real_time_stamps: AtomicU64,
    lacks_uars: AtomicU64,
    routes_adaptively: AtomicU64,
    can_force_order: AtomicU64,
    gpu_keeps_no_order: AtomicU64,
    is_silent: AtomicU64,
    is_cut: AtomicU64,
    last_request: AtomicU64,
    refused_command: AtomicU64,
    placement_ns: AtomicU64,
    failing_call: AtomicU64,
    live_objects: AtomicU64,
    requests: AtomicU64,
    fenced_requests: AtomicU64,
    service_level: AtomicU64,
    traffic_class: AtomicU64,
    has_global_route: AtomicU64,
    classify: AtomicU64,
}

/// What the NIC does not take fabric memory for.
#[derive(Clone, Copy, PartialEq)]
enum Refused {
    Nothing,
    Rings,
    Anything,
}

/// The fake GPU of the test in hand.
static GPU: Mutex<Option<(Arc<Process>, Refused)>> = Mutex::new(None);

extern "C" fn classify(address: u64, for_firmware: bool) -> i32 {
    let (process, refused) = GPU.lock().unwrap().clone().unwrap();
    let refuses_fabric = refused == Refused::Anything || refused == Refused::Rings && for_firmware;
    match process.pointer_info(address).unwrap().filter(|info| info.location != Location::Host) {
        Some(info) if refuses_fabric && Sharing::Fabric.is_in(info.handle_types) => -1,
        found => found.is_some().into(),
    }
}

/// Sole use of the model, and a fake GPU. Dropping it checks that nothing is left on either.
struct Rig {
    nic: &'static Options,
    machine: Machine,
    process: Arc<Process>,
    _turn: MutexGuard<'static, ()>,
}

impl Rig {
    fn new(hardware: Hardware) -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the symbol is that structure, and lasts as long as the process.
        let nic = unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"model_options".as_ptr()).cast::<Options>().as_ref() };
        let nic = nic.expect("the model NIC is not loaded: run `cargo xtask test mlx5`");
        let kind = [&nic.is_infiniband, &nic.has_big_endian_atomics, &nic.has_only_real_time_stamps, &nic.classify];
        let order = [&nic.routes_adaptively, &nic.can_force_order, &nic.gpu_keeps_no_order];
        let lacks = [&nic.lacks_dma_buf, &nic.lacks_uars, &nic.needs_global_route];
        let faults = [&nic.is_silent, &nic.is_cut, &nic.last_request, &nic.refused_command, &nic.failing_call];
        [&kind[..], &order, &lacks, &faults].concat().iter().for_each(|option| option.store(0, SeqCst));
        // No write reaches memory until it is flushed.
        nic.placement_ns.store(u64::MAX, SeqCst);
        let machine = Machine::new(hardware);
        let process = machine.process();
        process.define_library_kernels();
        Self { nic, machine, process, _turn: turn }
    }

    /// Lets the model tell GPU memory by its address.
    fn with_peer_memory(self, refused: Refused) -> Self {
        *GPU.lock().unwrap() = Some((self.process.clone(), refused));
        self.nic.classify.store(classify as *const () as u64, SeqCst);
        self
    }

    fn open(&self, config: &Config) -> Result<Context> {
        Context::with_verbs(config, self.process.clone(), crate::sys::ibverbs::load().unwrap())
    }

    #[track_caller]
    fn assert_nothing_is_left(&self) {
        assert_eq!(self.nic.live_objects.load(SeqCst), 0);
        assert_eq!((self.process.leaks(), self.machine.violations()), (vec![], vec![]));
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.assert_nothing_is_left();
        }
    }
}

fn on(device: Device) -> Config {
    // No heartbeat comes in time to be counted among a test's requests.
    let peer_timeout = Duration::from_secs(3600);
    let paths = Config { mlx5: Mode::Yes, verbs: Mode::No, peer_timeout, ..config(Path::Loopback) };
    Config { device, gdrcopy: Mode::No, peers: 1, channels: 2, queue_depth: 8, timeout: PATIENCE, ..paths }
}

const CPU: Device = Device::Cpu;
const FAKE_GPU: Device = Device::Gpu(0);
const LEN: u64 = 4096;

/// A rank that can write to a region of another.
struct Pair {
    to: Import,
    peer: Connection,
    source: Region,
    target: Region,
}

impl Pair {
    fn between(near: &Context, far: &Context) -> Result<Self> {
        let (source, target, peer) = (near.alloc(LEN)?, far.alloc(LEN)?, near.connect(&far.address())?);
        source.write(0, &pattern(LEN as usize, 0))?;
        let to = peer.import(&target.key()?)?;
        assert_eq!(to.path(), Path::Mlx5);
        Ok(Self { to, peer, source, target })
    }

    fn new(rig: &Rig, config: &Config) -> Self {
        Self::between(&rig.open(config).unwrap(), &rig.open(config).unwrap()).unwrap()
    }

    /// A put, a get and an atomic, on the host's queues and then on those of kernels.
    #[track_caller]
    fn assert_works(&self) {
        use peal_device::{Thread, fetch_add, flush, get, put};
        let Self { to, peer, source, target } = self;
        let data = pattern(LEN as usize, 0);
        target.write(0, &[0; LEN as usize]).unwrap();
        source.write(0, &data).unwrap();
        to.put(8, source, 0, 100, 0, PROMPT).unwrap();
        peer.flush(0, PATIENCE).unwrap();
        assert_eq!(bytes(target, 8, 100), data[..100]);
        assert_eq!((to.fetch_add(0, 5, 1), to.compare_swap(0, 5, 7, 1)), (Ok(0), Ok(5)));

        // The fake GPU's memory is the host's, so this thread can play a kernel once the handles say it may.
        let (to, from, peer) = (for_host(to.handle()), for_host(source.handle()), for_host(peer.handle()));
        let timeout_ns = nanoseconds(PATIENCE);
        // SAFETY: the handles' objects are alive, and all that they lead to is this process's memory.
        unsafe {
            // More than the ring holds.
            (0..20).for_each(|nth| put(Thread, to, 1000 + nth * 10, from, nth * 10, 10, 1, 0).unwrap());
            flush(Thread, peer, 1, timeout_ns).unwrap();
            assert_eq!(bytes(target, 1000, 200), data[..200]);
            get(Thread, from, 2000, to, 8, 100, 0, 0).unwrap();
            flush(Thread, peer, 0, timeout_ns).unwrap();
            assert_eq!(bytes(source, 2000, 100), data[..100]);
            assert_eq!(fetch_add(Thread, to, 0, 1, 0), Ok(7));
            flush(Thread, peer, 0, timeout_ns).unwrap();
        }
        assert_eq!(target.signal_read(0), Ok(8));
    }
}

fn bytes(region: &Region, offset: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    region.read(offset, &mut bytes).unwrap();
    bytes
}

/// Waits until all that was rung for the peer has finished or failed, without a flush.
fn wait_until_idle(peer: &Connection) -> Result<bool> {
    let endpoint: &dyn Any = &*peer.session.endpoint;
    endpoint.downcast_ref::<Mlx5Endpoint>().unwrap().wait_until_idle(PATIENCE)
}
