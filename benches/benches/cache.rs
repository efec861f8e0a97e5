//! The cost of a hit in the mapping cache: one acquire and its release.

use std::hint::black_box;
use std::sync::mpsc;
use std::thread;

use criterion::Criterion;
use peal::Result;
use peal::internals::cache::{Allocation, Cache, CachedMapping, Limits, PeerCache};

struct Address(u64);

impl CachedMapping for Address {
    fn close(self) -> Result<()> {
        Ok(())
    }
}

fn acquire(endpoint: &PeerCache<Address>, number: u64, open: impl FnOnce() -> Result<Address>) -> u64 {
    let wanted = Allocation { base: 0x7f00_0000_0000 + (number << 21), len: 1 << 21, kind: 0, buffer_ids: &[number] };
    endpoint.acquire(black_box(&wanted), open).unwrap().0
}

/// Hits are spread at random over all the entries, so that the processor's caches hide nothing.
fn hits(criterion: &mut Criterion, name: &str, cache: &Cache<Address>, entries: u64) {
    let endpoint = cache.connect(1, Some(0));
    for number in 0..entries {
        acquire(&endpoint, number, || Ok(Address(number)));
    }
    let mut random = 1_u64;
    criterion.bench_function(name, |bencher| {
        bencher.iter(|| {
            random = random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            acquire(&endpoint, ((random >> 32) * entries) >> 32, || unreachable!("a miss"))
        });
    });
}

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    let cache = Cache::new(Limits::UNLIMITED);
    hits(&mut criterion, "cache hit/1 entry", &cache, 1);
    hits(&mut criterion, "cache hit/10000 entries", &cache, 10_000);

    thread::scope(|scope| {
        let (entered, importing) = mpsc::channel();
        let (_until_measured, blocked) = mpsc::channel::<()>();
        let slow_peer = cache.connect(2, Some(0));
        scope.spawn(move || {
            acquire(&slow_peer, 0, || {
                entered.send(()).unwrap();
                blocked.recv().unwrap_err();
                Ok(Address(0))
            })
        });
        importing.recv().unwrap();
        hits(&mut criterion, "cache hit/while another peer's import is blocked", &cache, 1);
    });
    criterion.final_summary();
}
