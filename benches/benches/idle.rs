//! What an idle proxy costs, and how soon it notices a post by a host call, or one through a handle. Like a kernel's
//! post, the latter cannot wake it.

use std::time::{Duration, Instant};
use std::{fs, thread};

use peal::{Config, Context, Device, Flags, Mode, Path};
use peal_device::Thread;

const WATCHED: Duration = Duration::from_secs(5);
const POSTS: u64 = 500;

/// The time that each proxy thread has run for.
fn proxy_times() -> Vec<Duration> {
    let threads = fs::read_dir("/proc/self/task").unwrap().map(|thread| thread.unwrap().path());
    let proxies = threads.filter(|thread| fs::read_to_string(thread.join("comm")).unwrap().trim() == "peal-proxy");
    let statistics = proxies.map(|thread| fs::read_to_string(thread.join("schedstat")).unwrap());
    statistics.map(|line| Duration::from_nanos(line.split(' ').next().unwrap().parse().unwrap())).collect()
}

fn main() {
    for by_handle in [false, true] {
        measure(Path::Tcp, 1, by_handle);
        measure(Path::Loopback, 256, by_handle);
    }
}

fn measure(path: Path, peers: u32, by_handle: bool) {
    let mut config = Config::default();
    (config.device, config.mapped, config.peers) = (Device::Cpu, Mode::No, peers);
    config.loopback = if path == Path::Loopback { Mode::Yes } else { Mode::No };
    let (sender, receiver) = (Context::new(&config).unwrap(), Context::new(&config).unwrap());
    let peers: Vec<_> = (0..peers).map(|_| sender.connect(&receiver.address()).unwrap()).collect();
    let signal = receiver.alloc(8).unwrap();
    let remote = peers[peers.len() / 2].import(&signal.key().unwrap()).unwrap();
    assert_eq!(remote.path(), path);
    let handle = by_handle.then(|| remote.handle());
    println!("{} connected over {path}, posting by {}", peers.len(), if by_handle { "handle" } else { "host call" });

    thread::sleep(config.proxy_spin * 10);
    let before = proxy_times();
    thread::sleep(WATCHED);
    let busiest = proxy_times().iter().zip(before).map(|(after, before)| *after - before).max().unwrap();
    println!("the busier of two idle proxies: {:.2}% of a core", busiest.div_duration_f64(WATCHED) * 100.0);

    let arrival = |count: u64| {
        // Long enough for both proxies to sleep, and out of step with their timers.
        thread::sleep(config.proxy_spin * 3 + Duration::from_micros(count * 37 % 1000));
        let posted = Instant::now();
        match handle {
            // SAFETY: the import and its context outlive the call.
            Some(handle) => unsafe { peal_device::signal_add(Thread, handle, 0, 1, 0, 0) }.unwrap(),
            None => remote.signal_add(0, 1, 0, Flags::empty()).unwrap(),
        }
        // Not a wait, which would do the proxy's work.
        while signal.signal_read(0).unwrap() < count {
            assert!(posted.elapsed() < WATCHED, "the signal never came");
            thread::yield_now();
        }
        posted.elapsed()
    };
    let mut delays: Vec<_> = (1..=POSTS).map(arrival).collect();
    delays.sort();
    let [p50, p99, longest] = [500, 990, 999].map(|permille| delays[delays.len() * permille / 1000].as_micros());
    println!("from a post to its arrival, both proxies asleep: p50 {p50} us, p99 {p99} us, longest {longest} us");
}
