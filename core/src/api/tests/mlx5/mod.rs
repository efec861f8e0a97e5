//! The `mlx5` and `verbs` paths on the real libibverbs and libmlx5, over the model NIC of `tests/mlx5`, with CPU ranks and the fake
//! GPU. `cargo xtask test mlx5` preloads the model and runs these.

mod as_on_every_path;
mod bring_up;
mod cuts;
mod data;
mod groups;
mod order;
mod rails;
mod stalls;

use std::any::Any;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::*;
use crate::sys::cuda::fake::{Hardware, Machine, Process};
use crate::sys::cuda::{Driver, Location, Sharing};
use crate::sys::stopwatch::nanoseconds;
use crate::transport::mlx5::Mlx5Endpoint;
use crate::{Connection, Import, Region, Result, Status};

macro_rules! options {
    ($($name:ident)+) => {
        /// The model's options and counts, which `tests/mlx5/model.h` describes.
        struct Options { $($name: &'static AtomicU64,)+ }

        impl Options {
            /// Gives each its default.
            fn reset() -> Self {
                // SAFETY: the model exports these functions, and its options last as long as the process.
                unsafe {
                    let model = libloading::os::unix::Library::this();
                    let reset = model.get::<extern "C" fn()>(c"model_reset");
                    reset.expect("the model NIC is not loaded: run `cargo xtask test mlx5`")();
                    let find = model.get::<extern "C" fn(*const u8) -> Option<&'static AtomicU64>>(c"model_option").unwrap();
                    Self { $($name: find(concat!(stringify!($name), "\0").as_ptr()).unwrap(),)+ }
                }
            }
        }
    };
}

options! {
    is_infiniband needs_global_route has_big_endian_atomics lacks_dma_buf has_only_real_time_stamps lacks_uars is_bonded
    routes_adaptively has_out_of_order relaxes has_only_relaxed_keys ignores_strong_order gpu_keeps_no_order is_silent
    is_cut has_rails_apart last_request refused_command placement_ns failing_call command_ns live_objects requests
    second_device_requests fenced_requests relaxed_writes verbs_queue_pairs out_of_order_queue_pairs bond_links_used
    service_level traffic_class has_global_route classify queue_pairs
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
    nic: Options,
    machine: Machine,
    process: Arc<Process>,
    _turn: MutexGuard<'static, ()>,
}

impl Rig {
    fn new(hardware: Hardware) -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        let nic = Options::reset();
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

/// The same for either path through the NIC.
fn by(path: Path, device: Device) -> Config {
    if path == Path::Mlx5 { on(device) } else { Config { mlx5: Mode::No, verbs: Mode::Yes, ..on(device) } }
}

const NIC_PATHS: [Path; 2] = [Path::Mlx5, Path::Verbs];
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
        assert_eq!(to.path(), if near.config().verbs == Mode::Yes { Path::Verbs } else { Path::Mlx5 });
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
