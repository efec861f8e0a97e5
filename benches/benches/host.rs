//! What the host's operations cost as a rank gains peers and regions.

mod rig;

use std::cell::LazyCell;
use std::hint::black_box;
use std::time::{Duration, Instant};

use criterion::{Bencher, Criterion};
use peal::internals::wire::key::Key;
use peal::{Flags, HostElement, ListOptions, Path};

use self::rig::{REGION_BYTES, Rank, SCALES, Target};

const TIMEOUT: Duration = Duration::from_secs(10);
/// Puts between two flushes. No queue fills.
const BATCH: u64 = 1000;
const LIST_ELEMENTS: usize = 64;

/// A deferred 8-byte put, from each region to each import in turn. The flushes are not timed.
fn post(bencher: &mut Bencher, rank: &Rank, _: &Target) {
    let mut pairs = rank.imports.iter().zip(&rank.regions).cycle();
    bencher.iter_custom(|puts| {
        let batch = |first: u64| {
            let start = Instant::now();
            for (import, region) in pairs.by_ref().take(BATCH.min(puts - first) as usize) {
                import.put(0, region, 0, 8, 0, Flags::DEFER).unwrap();
            }
            let posting = start.elapsed();
            rank.peers.iter().for_each(|peer| peer.flush(0, TIMEOUT).unwrap());
            posting
        };
        (0..puts).step_by(BATCH as usize).map(batch).sum()
    });
}

/// A put and its flush, through the proxy, while the other peers are idle.
fn progress(bencher: &mut Bencher, rank: &Rank, _: &Target) {
    bencher.iter(|| {
        rank.imports[0].put(0, &rank.regions[0], 0, 8, 0, Flags::empty()).unwrap();
        rank.peers[0].flush(0, TIMEOUT).unwrap();
    });
}

/// The same to each peer in turn, so that the proxy has left it alone since the last time.
fn progress_in_turn(bencher: &mut Bencher, rank: &Rank, _: &Target) {
    let mut peers = rank.peers.iter().zip(&rank.imports).cycle();
    bencher.iter(|| {
        let (peer, import) = peers.next().unwrap();
        import.put(0, &rank.regions[0], 0, 8, 0, Flags::empty()).unwrap();
        peer.flush(0, TIMEOUT).unwrap();
    });
}

/// A list of 8-byte puts from different regions, and the wait for its request.
fn list_put(bencher: &mut Bencher, rank: &Rank, _: &Target) {
    let element = |src| HostElement { dst: &rank.imports[0], dst_offset: 0, src, src_offset: 0, bytes: 8 };
    let elements: Vec<_> = rank.regions[..LIST_ELEMENTS].iter().map(element).collect();
    bencher.iter(|| {
        let posted = rank.peers[0].put_list(&elements, ListOptions::default()).unwrap();
        posted.request.expect("the sources are lent").wait(TIMEOUT).unwrap();
    });
}

/// Registering one more region, and deregistering it.
fn register(bencher: &mut Bencher, rank: &Rank, _: &Target) {
    let mut memory = [0; REGION_BYTES as usize];
    // SAFETY: the region ends before its memory.
    bencher.iter(|| unsafe { rank.context.register(memory.as_mut_ptr(), REGION_BYTES) }.unwrap().deregister().unwrap());
}

/// Importing one more key, and releasing it.
fn import(bencher: &mut Bencher, rank: &Rank, target: &Target) {
    bencher.iter(|| rank.peers[0].import(&target.keys[0]).unwrap().release().unwrap());
}

type Operation = (&'static str, fn(&mut Bencher, &Rank, &Target));

const OPERATIONS: &[Operation] = &[
    ("post", post),
    ("progress", progress),
    ("progress in turn", progress_in_turn),
    ("list put", list_put),
    ("register", register),
    ("import", import),
];

fn main() {
    let criterion = Criterion::default().warm_up_time(Duration::from_millis(500)).sample_size(20);
    let mut criterion = criterion.measurement_time(Duration::from_secs(1)).configure_from_args();
    for scale in SCALES {
        // A scale that the filter leaves out is never set up.
        let rig = LazyCell::new(|| {
            let target = Target::new(scale).unwrap();
            let rank = Rank::new(scale, &target).unwrap();
            assert!(rank.imports.iter().all(|import| import.path() == Path::Loopback));
            // The first lap of a queue pays for its pages.
            for (peer, import) in rank.peers.iter().zip(&rank.imports) {
                (0..rank.context.config().queue_depth)
                    .for_each(|_| import.put_value(0, 0, 8, 0, Flags::DEFER).unwrap());
                peer.flush(0, TIMEOUT).unwrap();
            }
            (rank, target)
        });
        for (name, operation) in OPERATIONS {
            let name = format!("{name}/{} peers/{} regions", scale.peers, scale.regions);
            criterion.bench_function(&name, |bencher| operation(bencher, &rig.0, &rig.1));
        }
    }

    let key = Target::new(SCALES[0]).unwrap().keys.remove(0);
    criterion.bench_function("parse a key", |bencher| bencher.iter(|| Key::decode(black_box(&key)).unwrap()));
    criterion.final_summary();
}
