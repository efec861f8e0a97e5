//! Several proxy threads, which share a rank's regions, staging and inbox.

use super::fake_gpu::process;
use super::*;
use crate::{Compare, SignalOp, Status};

const THREADS: u32 = 3;
const QUEUED: [Path; 2] = [Path::Loopback, Path::Tcp];

/// Runs `test` on two CPU ranks, and then on two ranks of the fake GPU.
fn on_each_device(path: Path, test: impl Fn(&Context, &Context)) {
    let (machine, process) = process();
    for device in [Device::Cpu, Device::Gpu(0)] {
        let config = Config { device, gdrcopy: Mode::No, proxy_threads: THREADS, ..config(path) };
        let [a, b] = [(); 2].map(|()| Context::with_driver(&config, process.clone()).unwrap());
        test(&a, &b);
    }
    assert_eq!((process.leaks(), machine.violations()), (vec![], vec![]));
}

#[test]
fn a_stopped_thread_holds_up_only_its_own_connections() {
    for path in QUEUED {
        on_each_device(path, |a, b| {
            let (word, peers) = (b.alloc(8).unwrap(), [(); 4].map(|()| a.connect(&b.address()).unwrap()));
            let imports = peers.each_ref().map(|peer| peer.import(&word.key().unwrap()).unwrap());
            assert!(imports.iter().all(|import| import.path() == path));
            for (round, stopped) in [a, b].into_iter().enumerate() {
                let pause = stopped.runtime().proxy.pause(0);
                imports.iter().for_each(|import| import.signal_add(0, 1, 0, PROMPT).unwrap());
                let flush = |nth: usize, time| peers[nth].flush(0, time).map_err(|error| error.status());
                assert_eq!([1, 2].map(|nth| flush(nth, PATIENCE)), [Ok(()); 2]);
                assert_eq!([0, 3].map(|nth| flush(nth, Duration::from_millis(20))), [Err(Status::TimedOut); 2]);
                assert_eq!(word.signal_read(0), Ok(4 * round as u64 + 2));
                drop(pause);
                assert_eq!([0, 3].map(|nth| flush(nth, PATIENCE)), [Ok(()); 2]);
            }
        });
    }
}

#[test]
fn connections_on_all_threads_keep_their_order_and_lose_no_add() {
    const LEN: u64 = 300_007;
    const ROUNDS: u64 = 12;
    const ADDS: u64 = 300;
    for path in QUEUED {
        on_each_device(path, |a, b| {
            let total = b.alloc(8).unwrap();
            let run = |seed: usize| {
                let peer = a.connect(&b.address()).unwrap();
                let [source, back] = [(); 2].map(|()| a.alloc(LEN).unwrap());
                let (target, signal) = (b.alloc(LEN).unwrap(), b.alloc(8).unwrap());
                let [to, flag, sum] = [&target, &signal, &total].map(|it| peer.import(&it.key().unwrap()).unwrap());
                assert_eq!(to.path(), path);
                for round in 1..=ROUNDS {
                    let data = pattern(LEN as usize, seed * 50 + round as usize);
                    source.write(0, &data).unwrap();
                    to.put(0, &source, 0, LEN - 5, 0, PROMPT).unwrap();
                    to.put_signal(LEN - 5, &source, LEN - 5, 5, &flag, 0, SignalOp::Set, round, 0, PROMPT).unwrap();
                    (0..ADDS).for_each(|_| sum.signal_add(0, 1, 1, PROMPT).unwrap());
                    signal.wait_signal(0, Compare::Eq, round, PATIENCE).unwrap();
                    assert!(contents(&target) == data, "a signal passed its data over {path}");
                    back.get(0, &to, 0, LEN, 1, PROMPT).unwrap();
                    peer.flush(crate::ALL_CHANNELS, PATIENCE).unwrap();
                    assert!(contents(&back) == data, "a get was wrong over {path}");
                }
            };
            std::thread::scope(|scope| (0..4).for_each(|seed| _ = scope.spawn(move || run(seed))));
            assert_eq!(total.signal_read(0), Ok(4 * ROUNDS * ADDS));
        });
    }
}
