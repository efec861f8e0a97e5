//! The mapping cache, holding mappings that only record that they closed.
#![cfg(feature = "std")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::Duration;

use peal::internals::cache::{Allocation, Cache, CachedMapping, Eviction, Guard, Limits, PeerCache};
use peal::{Error, Result, Status};

type OnClose = Box<dyn FnOnce() -> Result<()> + Send + Sync>;

struct Named(&'static str, OnClose);

impl CachedMapping for Named {
    fn close(self) -> Result<()> {
        self.1()
    }
}

/// The names of the mappings that have closed.
#[derive(Clone, Default)]
struct Closed(Arc<Mutex<Vec<&'static str>>>);

impl Closed {
    /// A mapping that fails to close if its name starts with "bad".
    fn mapping(&self, name: &'static str) -> Named {
        let closed = self.clone();
        let close = move || {
            closed.0.lock().unwrap().push(name);
            if name.starts_with("bad") { Err(Error::new(Status::Driver, name)) } else { Ok(()) }
        };
        Named(name, Box::new(close))
    }

    /// Acquires `wanted`, which must miss.
    #[track_caller]
    fn open(&self, endpoint: &PeerCache<Named>, wanted: Allocation, name: &'static str) -> Guard<Named> {
        let guard = endpoint.acquire(&wanted, || Ok(self.mapping(name))).unwrap();
        assert_eq!(guard.0, name);
        guard
    }

    #[track_caller]
    fn were(&self, names: &[&str]) {
        assert_eq!(std::mem::take(&mut *self.0.lock().unwrap()), names);
    }
}

fn hit(endpoint: &PeerCache<Named>, wanted: Allocation) -> Guard<Named> {
    endpoint.acquire(&wanted, || panic!("{wanted:?} missed")).unwrap()
}

const fn at(base: u64, len: u64, buffer_ids: &[u64]) -> Allocation<'_> {
    Allocation { base, len, kind: 0, buffer_ids }
}

const A: Allocation = at(100, 100, &[1]);
const B: Allocation = at(200, 100, &[2]);
const C: Allocation = at(300, 100, &[3]);
const ONE: Limits = Limits { entries: 1, ..Limits::UNLIMITED };

fn table(limits: Limits) -> (PeerCache<Named>, Closed) {
    (Cache::new(limits).connect(1, Some(0)), Closed::default())
}

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every request goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: `GlobalAlloc::alloc` is given only layouts of non-zero size.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: `alloc` got the pointer from `System`, with this layout.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[test]
fn a_hit_allocates_nothing() {
    let (endpoint, closed) = table(Limits::UNLIMITED);
    let chunks = at(0, 30, &[7, 8, 9]);
    let start = ALLOCATIONS.get();
    let first = closed.open(&endpoint, chunks, "a");
    let opened = ALLOCATIONS.get();
    assert!(opened > start);
    drop(first);
    drop([hit(&endpoint, chunks), hit(&endpoint, chunks)]);
    assert_eq!(ALLOCATIONS.get(), opened);
    assert_eq!((endpoint.stats().hits, endpoint.stats().misses), (2, 1));
}

#[test]
fn any_difference_at_one_address_is_stale() {
    let old = at(100, 100, &[1, 4]);
    let same_sum = at(100, 100, &[2, 3]);
    let others = [same_sum, at(100, 100, &[1]), at(100, 100, &[1, 4, 5]), at(100, 50, &[1, 4]), at(101, 99, &[1, 4])];
    for new in others.into_iter().chain([Allocation { kind: 1, ..old }]) {
        let (endpoint, closed) = table(Limits::UNLIMITED);
        closed.open(&endpoint, old, "old");
        let open = || {
            closed.were(&["old"]);
            Ok(closed.mapping("new"))
        };
        assert_eq!(endpoint.acquire(&new, open).unwrap().0, "new");
    }
}

#[test]
fn one_range_replaces_all_that_it_overlaps_and_no_neighbour() {
    let (endpoint, closed) = table(Limits::UNLIMITED);
    let (below, above) = (at(0, 100, &[8]), at(400, 100, &[9]));
    for (wanted, name) in [(below, "below"), (A, "a"), (B, "b"), (C, "c"), (above, "above")] {
        closed.open(&endpoint, wanted, name);
    }
    let busy = hit(&endpoint, B);
    closed.open(&endpoint, at(199, 201, &[4]), "new");
    closed.were(&["c", "a"]);
    drop(busy);
    closed.were(&["b"]);
    assert_eq!((hit(&endpoint, below).0, hit(&endpoint, above).0), ("below", "above"));
    assert_eq!((endpoint.stats().entries, endpoint.stats().bytes), (3, 401));
}

#[test]
fn a_late_release_or_eviction_spares_the_successor() {
    let (endpoint, closed) = table(Limits::UNLIMITED);
    let successor = at(100, 100, &[2]);
    let old = closed.open(&endpoint, A, "old");
    closed.open(&endpoint, successor, "new");
    assert_eq!((old.0, endpoint.evict(&A)), ("old", Ok(Eviction::Busy)));
    closed.were(&[]);
    drop(old);
    assert_eq!(endpoint.evict(&A), Ok(Eviction::Closed));
    closed.were(&["old"]);
    assert_eq!(hit(&endpoint, successor).0, "new");
}

#[test]
fn equal_keys_of_other_processes_or_for_other_devices_are_apart() {
    let (cache, closed) = (Cache::new(Limits::UNLIMITED), Closed::default());
    let peers = [(1, Some(0), "a"), (1 | 1 << 100, Some(0), "b"), (1, Some(1), "c"), (1, None, "d")];
    let _endpoints = peers.map(|(process, device, name)| {
        let endpoint = cache.connect(process, device);
        closed.open(&endpoint, A, name);
        endpoint
    });
    for (process, device, name) in peers {
        assert_eq!(hit(&cache.connect(process, device), A).0, name);
    }
    assert_eq!(cache.tables(), 4);
}

#[test]
fn the_least_recently_used_goes_first() {
    for limits in [Limits { entries: 2, ..Limits::UNLIMITED }, Limits { bytes: 200, ..Limits::UNLIMITED }] {
        let (endpoint, closed) = table(limits);
        closed.open(&endpoint, A, "a");
        closed.open(&endpoint, B, "b");
        hit(&endpoint, A);
        closed.were(&[]);
        let _held = closed.open(&endpoint, C, "c");
        closed.were(&["b"]);
    }
}

#[test]
fn busy_entries_exceed_the_limit_until_released() {
    let (endpoint, closed) = table(ONE);
    let (a, b) = (closed.open(&endpoint, A, "a"), closed.open(&endpoint, B, "b"));
    closed.were(&[]);
    assert_eq!((a.0, b.0, endpoint.stats().entries), ("a", "b", 2));
    drop((b, a));
    closed.were(&["b"]);
    assert_eq!((hit(&endpoint, A).0, endpoint.stats().entries), ("a", 1));
}

#[test]
fn with_caching_off_a_mapping_closes_with_its_last_guard() {
    let (endpoint, closed) = table(Limits::OFF);
    let (first, second) = (closed.open(&endpoint, A, "a"), hit(&endpoint, A));
    drop(first);
    closed.were(&[]);
    drop(second);
    closed.were(&["a"]);
}

#[test]
fn eviction_closes_now_or_with_the_last_guard() {
    let (endpoint, closed) = table(Limits::UNLIMITED);
    closed.open(&endpoint, A, "idle");
    let busy = closed.open(&endpoint, B, "busy");
    assert_eq!(
        [A, B, C].map(|key| endpoint.evict(&key).unwrap()),
        [Eviction::Closed, Eviction::Busy, Eviction::Closed]
    );
    assert_eq!(hit(&endpoint, B).0, "busy");
    closed.were(&["idle"]);
    drop(busy);
    closed.were(&["busy"]);
}

#[test]
fn an_opener_can_close_idle_entries_and_no_others() {
    let (endpoint, closed) = table(Limits::UNLIMITED);
    closed.open(&endpoint, A, "a");
    closed.open(&endpoint, B, "b");
    let _busy = closed.open(&endpoint, C, "c");
    let ladder = || {
        endpoint.close_idle_overlaps(200..600)?;
        closed.were(&["b"]);
        endpoint.close_idle()?;
        closed.were(&["a"]);
        Ok(closed.mapping("new"))
    };
    assert_eq!(endpoint.acquire(&at(500, 100, &[5]), ladder).unwrap().0, "new");
}

#[test]
fn a_table_outlives_its_endpoints_only_for_its_guards() {
    let (cache, closed) = (Cache::new(Limits::UNLIMITED), Closed::default());
    let (first, second) = (cache.connect(1, None), cache.connect(1, None));
    closed.open(&first, A, "idle");
    let busy = closed.open(&first, B, "busy");
    first.close().unwrap();
    closed.were(&[]);
    second.close().unwrap();
    closed.were(&["idle"]);
    assert_eq!((busy.0, cache.tables()), ("busy", 1));
    assert_eq!(hit(&cache.connect(1, None), B).0, "busy");
    busy.release().unwrap();
    closed.were(&["busy"]);
    assert_eq!(cache.tables(), 0);
}

#[test]
fn a_failed_open_or_a_bad_range_caches_nothing() {
    let (endpoint, closed) = table(Limits::UNLIMITED);
    assert_eq!(endpoint.acquire(&A, || Err(Status::Driver.into())).err(), Some(Status::Driver.into()));
    assert!(catch_unwind(AssertUnwindSafe(|| hit(&endpoint, A))).is_err());
    for bad in [at(100, 0, &[1]), at(u64::MAX, 1, &[1])] {
        assert_eq!(endpoint.acquire(&bad, || unreachable!()).err().unwrap().status(), Status::BadKey);
    }
    assert_eq!((endpoint.stats().entries, endpoint.stats().bytes), (0, 0));
    closed.open(&endpoint, A, "a");
}

#[test]
fn a_failed_close_reaches_the_caller_and_stops_no_other() {
    let failure = |name| Some(Error::new(Status::Driver, name));
    let (endpoint, closed) = table(Limits::OFF);
    assert_eq!(closed.open(&endpoint, A, "bad").release().err(), failure("bad"));

    let (endpoint, closed) = table(Limits::UNLIMITED);
    closed.open(&endpoint, A, "bad");
    assert_eq!(endpoint.evict(&A).err(), failure("bad"));
    closed.open(&endpoint, A, "bad");
    assert_eq!(endpoint.acquire(&at(100, 100, &[2]), || unreachable!()).err(), failure("closing an old mapping: bad"));
    closed.were(&["bad", "bad"]);
    for (wanted, name) in [(A, "bad 1"), (B, "bad 2"), (C, "c")] {
        closed.open(&endpoint, wanted, name);
    }
    assert_eq!(endpoint.close().err(), failure("bad 1"));
    closed.were(&["bad 1", "bad 2", "c"]);
}

#[test]
fn no_lock_is_held_across_an_open_or_a_close() {
    let (cache, closed) = (Arc::new(Cache::new(Limits::OFF)), Closed::default());
    let others_go_on = {
        let (cache, closed) = (cache.clone(), closed.clone());
        move || {
            let (cache, closed, (done, finished)) = (cache.clone(), closed.clone(), mpsc::channel());
            thread::spawn(move || {
                for process in [1, 2] {
                    let endpoint = cache.connect(process, None);
                    drop((closed.open(&endpoint, B, "b"), hit(&endpoint, B)));
                }
                done.send(())
            });
            finished.recv_timeout(Duration::from_secs(60)).map_err(|_| Error::from(Status::TimedOut))
        }
    };
    let open = || others_go_on.clone()().map(|()| Named("slow", Box::new(others_go_on)));
    cache.connect(1, None).acquire(&A, open).unwrap().release().unwrap();
    closed.were(&["b"; 4]);
}
