//! The mapping cache under every interleaving of two threads.
#![cfg(loom)]

use std::sync::Arc;

use loom::sync::atomic::AtomicUsize;
use loom::sync::atomic::Ordering::Relaxed;
use loom::thread;
use loom_tests::models;
use peal::internals::cache::{Allocation, Cache, CachedMapping, Eviction, Guard, Limits, PeerCache};
use peal::{Result, Status};

const TABLE: &str = "core/src/memory/cache/table.rs";
const KEY: Allocation = Allocation { base: 4096, len: 4096, kind: 0, buffer_ids: &[1] };

/// One range of a peer, which cannot be mapped twice at once. The atomics are relaxed, so all order is the cache's.
#[derive(Default)]
struct Range {
    opens: AtomicUsize,
    mapped: AtomicUsize,
}

struct Import(Arc<Range>);

impl CachedMapping for Import {
    fn close(self) -> Result<()> {
        assert_eq!(self.0.mapped.swap(0, Relaxed), 1, "closed twice");
        Ok(())
    }
}

impl Range {
    fn acquire(self: &Arc<Self>, endpoint: &PeerCache<Import>, key: Allocation) -> Guard<Import> {
        let open = || {
            assert_eq!(self.mapped.swap(1, Relaxed), 0, "already mapped");
            self.opens.fetch_add(1, Relaxed);
            Ok(Import(self.clone()))
        };
        endpoint.acquire(&key, open).unwrap()
    }

    fn is_mapped(&self) -> bool {
        self.mapped.load(Relaxed) == 1
    }
}

fn model(limits: Limits, body: fn(Arc<Cache<Import>>, Arc<Range>)) {
    let (cache, range) = (Arc::new(Cache::new(limits)), Arc::new(Range::default()));
    body(cache.clone(), range.clone());
    assert!(!range.is_mapped(), "leaked");
    assert_eq!(cache.tables(), 0);
}

fn two_threads_missing_at_once_share_one_table_and_one_import() {
    model(Limits::UNLIMITED, |cache, range| {
        let miss = {
            let (cache, range) = (cache.clone(), range.clone());
            move || range.acquire(&cache.connect(1, None), KEY)
        };
        let other = thread::spawn(miss.clone());
        let (ours, theirs) = (miss(), other.join().unwrap());
        assert!(std::ptr::eq::<Import>(&*ours, &*theirs));
        assert_eq!((cache.tables(), range.opens.load(Relaxed)), (1, 1));
    });
}

fn a_waiter_opens_for_itself_when_the_opener_fails() {
    model(Limits::UNLIMITED, |cache, range| {
        let (endpoint, failing) = (cache.connect(1, None), cache.connect(1, None));
        let other = thread::spawn(move || drop(failing.acquire(&KEY, || Err(Status::Driver.into()))));
        let _guard = range.acquire(&endpoint, KEY);
        other.join().unwrap();
        assert_eq!((range.opens.load(Relaxed), endpoint.stats().entries), (1, 1));
    });
}

fn release_against_eviction(cache: Arc<Cache<Import>>, range: Arc<Range>) {
    let endpoint = cache.connect(1, None);
    let guard = range.acquire(&endpoint, KEY);
    let user = thread::spawn(move || {
        assert!(guard.0.is_mapped(), "closed under a guard");
        guard.release().unwrap();
    });
    if endpoint.evict(&KEY).unwrap() == Eviction::Closed {
        assert!(!range.is_mapped(), "the owner would free under a mapping");
    }
    user.join().unwrap();
    assert!(!range.is_mapped(), "kept after its eviction");
}

fn release_against_eviction_of_a_kept_entry() {
    model(Limits::UNLIMITED, release_against_eviction);
}

fn release_against_eviction_of_a_closing_entry() {
    model(Limits::OFF, release_against_eviction);
}

fn a_successor_opens_only_after_the_idle_entry_has_closed() {
    model(Limits::UNLIMITED, |cache, range| {
        let (endpoint, evictor) = (cache.connect(1, None), cache.connect(1, None));
        range.acquire(&endpoint, KEY);
        let other = thread::spawn(move || assert_eq!(evictor.evict(&KEY), Ok(Eviction::Closed)));
        let _successor = range.acquire(&endpoint, Allocation { buffer_ids: &[2], ..KEY });
        other.join().unwrap();
        assert!(range.is_mapped(), "closed under a guard");
    });
}

fn destroy_against_acquire() {
    model(Limits::UNLIMITED, |cache, range| {
        let last = cache.connect(1, None);
        range.acquire(&last, KEY);
        let user = thread::spawn(move || {
            let guard = range.acquire(&cache.connect(1, None), KEY);
            assert!(guard.0.is_mapped(), "closed under a guard");
        });
        last.close().unwrap();
        user.join().unwrap();
    });
}

// No model here has as many points of preemption as this bound, or polls.
models! {
    two_threads_missing_at_once_share_one_table_and_one_import(99, 0) {
        needs_the_openers_notice: Omit(TABLE, "open", "notify_all") => "deadlock",
    }
    a_waiter_opens_for_itself_when_the_opener_fails(99, 0) {
        needs_the_notice_of_failure: Omit(TABLE, "drop", "notify_all") => "deadlock",
    }
    release_against_eviction_of_a_kept_entry(99, 0) {}
    release_against_eviction_of_a_closing_entry(99, 0) {
        needs_the_closers_notice: Omit(TABLE, "drop", "notify_all") => "deadlock",
    }
    a_successor_opens_only_after_the_idle_entry_has_closed(99, 0) {
        needs_the_closers_notice: Omit(TABLE, "drop", "notify_all") => "deadlock",
    }
    destroy_against_acquire(99, 0) {
        needs_the_closers_notice: Omit(TABLE, "drop", "notify_all") => "deadlock",
    }
}
