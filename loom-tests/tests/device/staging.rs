//! Staging: posting threads take chunks within their peer's cap, and the proxy gives them back.

use std::cell::Cell;
use std::rc::Rc;

use loom_tests::{RACE, models, together};
use peal_device::internals::staging::{Credit, FreeWord, StagingPool, return_chunk};
use peal_device::internals::sys::model::Watched;
use peal_device::internals::sys::{self, Word32, Word64};

use crate::rig::{self, TIMEOUT_NS};

const STAGING: &str = "device-kernels/src/staging.rs";

struct Staging {
    pool: StagingPool,
    cap: u32,
    credit: Credit,
    returned: Rc<([Word64; 1], Word32)>,
    chunks: Vec<Rc<Watched>>,
    /// A bit for each chunk that is out. Loom does not see it, so it orders nothing.
    held: Cell<u32>,
    _free_word: Rc<FreeWord>,
}

impl Staging {
    /// The peer's counts start just below their wrap.
    fn new(chunks: u32, cap: u32) -> Rc<Self> {
        let count = || Word32::new(u32::MAX);
        let free_word = Rc::new(FreeWord { free: Word64::new((1 << chunks) - 1), ..FreeWord::default() });
        let returned = Rc::new(([Word64::new(0)], count()));
        let empty = rig::context(0).staging;
        Rc::new(Self {
            pool: StagingPool {
                free_words: Rc::as_ptr(&free_word),
                returned: returned.0.as_ptr(),
                words: 1,
                cap: Word32::new(cap),
                ..empty
            },
            cap,
            credit: Credit { taken: count(), known_returned: count(), polling: Word32::new(0), returned: &returned.1 },
            returned,
            chunks: (0..chunks).map(|_| Watched::new()).collect(),
            held: Cell::new(0),
            _free_word: free_word,
        })
    }

    fn try_take(&self) -> Option<u32> {
        // SAFETY: `self` owns all that the pool and the credit point to.
        let chunk = unsafe { self.pool.try_take(&self.credit) }?;
        assert_eq!(self.held.replace(self.held.get() | 1 << chunk) & 1 << chunk, 0, "handed out twice");
        assert!(self.held.get().count_ones() <= self.cap, "over the cap");
        self.chunks[chunk as usize].write(7);
        Some(chunk)
    }

    fn take(&self) -> u32 {
        loop {
            if let Some(chunk) = self.try_take() {
                return chunk;
            }
            assert!(sys::now_ns() < TIMEOUT_NS, "a chunk or a credit leaked");
            sys::pause(0);
        }
    }

    /// Acts as a thread whose post fails.
    fn take_and_give_back(&self) {
        let chunk = self.take();
        self.held.set(self.held.get() & !(1 << chunk));
        // SAFETY: the chunk was taken for this credit.
        unsafe { self.pool.give_back(&self.credit, chunk) };
    }

    fn proxy_reads<const CHUNK: u32>(&self) {
        assert_eq!(self.chunks[CHUNK as usize].read().0, 7);
        self.held.set(self.held.get() & !(1 << CHUNK));
        return_chunk(&self.returned.0, &self.returned.1, CHUNK);
    }

    /// Takes all that is left, and finds it to be exactly what the cap and the pool allow.
    fn assert_nothing_leaked(&self) {
        loom::skip_branch();
        while self.held.get().count_ones() < self.cap.min(self.chunks.len() as u32) {
            self.take();
        }
        (0..3).for_each(|_| assert_eq!(self.try_take(), None));
    }
}

fn a_peer_never_holds_more_than_its_cap() {
    let staging = Staging::new(3, 2);
    assert_eq!(staging.take(), 0);
    let try_twice = |staging: &Staging| _ = (staging.try_take(), staging.try_take());
    together(&staging, &[try_twice, try_twice, Staging::proxy_reads::<0>]);
    staging.assert_nothing_leaked();
}

fn one_chunk_passes_from_the_proxy_through_two_threads() {
    let staging = Staging::new(1, 2);
    staging.take();
    together(&staging, &[Staging::proxy_reads::<0>, Staging::take_and_give_back, Staging::take_and_give_back]);
    staging.assert_nothing_leaked();
}

models! {
    a_peer_never_holds_more_than_its_cap(3, 4) {
        needs_one_atomic_to_count: Split(STAGING, "try_take", "fetch_add") => "over the cap",
    }
    one_chunk_passes_from_the_proxy_through_two_threads(2, 2) {
        needs_one_atomic_to_pick: Split(STAGING, "pick", "fetch_and") => "handed out twice|leaked",
        needs_the_proxys_release: Relax(STAGING, "return_chunk", "SysRelease") => RACE,
        needs_the_release_of_reclaimed_chunks: Relax(STAGING, "reclaim", "Order::Release") => RACE,
        needs_the_release_of_an_unused_chunk: Relax(STAGING, "give_back", "Order::Release") => RACE,
        needs_the_reclaim_locks_release: Relax(STAGING, "exclusively", "Order::Release") => "handed out twice",
    }
}
