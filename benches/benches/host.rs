//! What the host's operations cost as a rank gains peers and regions.

mod rig;

use std::cell::LazyCell;
use std::hint::black_box;
use std::time::{Duration, Instant};

use criterion::{Bencher, Criterion};
use peal::internals::wire::key::Key;
use peal::internals::with_proxy_paused;
use peal::{Connection, Flags, HostElement, ListOptions, Path};

use self::rig::{REGION_BYTES, Rank, SCALES, Scale, TIMEOUT, Target};

/// Puts between two flushes. No queue fills.
const BATCH: u64 = 1000;
const LIST_ELEMENTS: usize = 64;
const PENDING_REQUESTS: usize = 64;

/// A deferred 8-byte put to one import.
fn post(bencher: &mut Bencher, rank: &Rank, _: &Target) {
    post_among(bencher, rank, 1);
}

/// The same from each region to each import in turn, so that the processor's caches hide less.
fn post_in_turn(bencher: &mut Bencher, rank: &Rank, _: &Target) {
    post_among(bencher, rank, rank.imports.len());
}

/// The flushes are not timed.
fn post_among(bencher: &mut Bencher, rank: &Rank, imports: usize) {
    let mut pairs = rank.imports[..imports].iter().zip(&rank.regions).cycle();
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
fn put_and_flush(bencher: &mut Bencher, rank: &Rank, _: &Target) {
    bencher.iter(|| {
        rank.imports[0].put(0, &rank.regions[0], 0, 8, 0, Flags::empty()).unwrap();
        rank.peers[0].flush(0, TIMEOUT).unwrap();
    });
}

/// The same to each peer in turn, so that the proxy has left it alone since the last time.
fn put_and_flush_in_turn(bencher: &mut Bencher, rank: &Rank, _: &Target) {
    let mut peers = rank.peers.iter().zip(&rank.imports).cycle();
    bencher.iter(|| {
        let (peer, import) = peers.next().unwrap();
        import.put(0, &rank.regions[0], 0, 8, 0, Flags::empty()).unwrap();
        peer.flush(0, TIMEOUT).unwrap();
    });
}

/// `Context::progress` with no request to look at.
fn progress_idle(bencher: &mut Bencher, rank: &Rank, _: &Target) {
    bencher.iter(|| assert_eq!(rank.context.progress(), 0));
}

/// The same with requests to the peers in turn, none of which can complete while the proxy is paused.
fn progress_pending(bencher: &mut Bencher, rank: &Rank, _: &Target) {
    let post = |(peer, dst): (&Connection, _)| {
        let element = HostElement { dst, dst_offset: 0, src: &rank.regions[0], src_offset: 0, bytes: 8 };
        peer.put_list(&[element], ListOptions::default()).unwrap().request.expect("the source is lent")
    };
    let mut requests = Vec::new();
    with_proxy_paused(&rank.context, || {
        requests.extend(rank.peers.iter().cycle().zip(&rank.imports).take(PENDING_REQUESTS).map(post));
        bencher.iter(|| assert_eq!(rank.context.progress(), 0));
    });
    requests.iter().for_each(|request| request.wait(TIMEOUT).unwrap());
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

const QUEUED: &[Operation] = &[
    ("post", post),
    ("post in turn", post_in_turn),
    ("put and flush", put_and_flush),
    ("put and flush in turn", put_and_flush_in_turn),
    ("progress idle", progress_idle),
    ("progress pending", progress_pending),
    ("list put", list_put),
    ("register", register),
    ("import", import),
];
const MAPPED: &[Operation] = &[("mapped put", post_in_turn), ("mapped import", import)];

fn measure(criterion: &mut Criterion, scale: Scale, path: Path, operations: &[Operation]) {
    // What the filter leaves out is never set up.
    let rig = LazyCell::new(|| {
        let target = Target::new(scale).unwrap();
        let rank = Rank::new(scale, &target, path).unwrap();
        rank.lap(0).unwrap();
        (rank, target)
    });
    for (name, operation) in operations {
        let name = format!("{name}/{} peers/{} regions", scale.peers, scale.regions);
        criterion.bench_function(&name, |bencher| operation(bencher, &rig.0, &rig.1));
    }
}

fn main() {
    let criterion = Criterion::default().warm_up_time(Duration::from_millis(500)).sample_size(20);
    let mut criterion = criterion.measurement_time(Duration::from_secs(1)).configure_from_args();
    for scale in SCALES {
        measure(&mut criterion, scale, Path::Loopback, QUEUED);
        measure(&mut criterion, scale, Path::Mapped, MAPPED);
    }

    let key = Target::new(SCALES[0]).unwrap().keys.remove(0);
    criterion.bench_function("parse a key", |bencher| bencher.iter(|| Key::decode(black_box(&key)).unwrap()));
    criterion.final_summary();
}
