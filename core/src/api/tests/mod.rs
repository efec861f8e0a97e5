//! Contexts on the CPU and on the fake driver. The conformance suite has what kernels see.

mod capacity;
mod copies;
mod deadlines;
mod diagnosis;
mod fake_gpu;
mod fallback;
mod groups;
mod lifetimes;
mod limits;
mod lists;
mod lists_by_nic;
mod messages;
mod mlx5;
mod notifications;
mod owners;
mod prepared;
mod processes;
mod proxy_threads;
mod puts;
mod queued_lists;
mod quiet;
mod random_frames;
mod read_only;
mod requests;
mod stalls;
mod strangers;
mod streams;
mod teardown;
mod verbs;

use std::time::{Duration, Instant};

use crate::sys::cuda::fake::for_host;
use crate::{Config, Context, Device, Flags, Mode, Path, Region};

const PATIENCE: Duration = Duration::from_secs(30);
const PROMPT: Flags = Flags::empty();
const PATHS: [Path; 3] = [Path::Mapped, Path::Loopback, Path::Tcp];

/// Small contexts whose imports take `path`.
fn config(path: Path) -> Config {
    let mode = |wanted| if wanted { Mode::Try } else { Mode::No };
    let mut config = Config { device: Device::Cpu, peers: 4, channels: 2, queue_depth: 64, ..Config::default() };
    (config.mapped, config.loopback) = (mode(path == Path::Mapped), mode(path != Path::Tcp));
    (config.staging, config.inbox, config.regions, config.imports) = (512 << 10, 256 << 10, 16, 16);
    config
}

fn pair(path: Path) -> (Context, Context) {
    (Context::new(&config(path)).unwrap(), Context::new(&config(path)).unwrap())
}

fn pattern(len: usize, seed: usize) -> Vec<u8> {
    (0..len).map(|i| ((i + seed) % 251) as u8 + 1).collect()
}

/// For what another thread brings about.
#[track_caller]
fn eventually(mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < PATIENCE, "it never came about");
        std::thread::sleep(Duration::from_millis(1));
    }
}

fn contents(region: &Region) -> Vec<u8> {
    let mut bytes = vec![0; region.len() as usize];
    region.read(0, &mut bytes).unwrap();
    bytes
}

/// Registers zeros that are never freed, so that a test can look at them after the region's end.
fn registered(context: &Context, len: usize) -> Region {
    let memory = vec![0_u64; len.div_ceil(8)].leak();
    // SAFETY: the memory is leaked.
    unsafe { context.register(memory.as_mut_ptr().cast(), len as u64) }.unwrap()
}
