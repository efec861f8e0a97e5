//! Waits that must end although the host can tell them nothing, or much is left to do.

mod rig;

use std::ptr::{from_ref, null};

use peal_device::internals::descriptor::{Descriptor, MAPPED_ATOMICS, Mint, group_handle, stamp};
use peal_device::internals::group::{Member, Roster};
use peal_device::internals::inbox::{Atomic, AtomicOp, Entry, Exchange, Inbox, Writer};
use peal_device::internals::sys::{Order, Word64};
use peal_device::internals::wait::{Rank, wait};
use peal_device::internals::wqe::Syndrome;
use peal_device::{Status, Thread, barrier};
use rig::{Rig, Shape, TIMEOUT_NS};

fn address<T>(value: &T) -> u64 {
    from_ref(value) as u64
}

#[test]
fn a_lone_waiter_applies_a_large_batch_in_slices_and_its_signals_last() {
    const WORDS: u64 = 2000;
    const COPIED: u64 = 100;
    const CAPACITY: u32 = 2048;
    let (exchange, entries) = (Exchange::default(), Vec::from_iter((0..3 * CAPACITY).map(|_| Entry::default())));
    let [source, target] = [1, 0].map(|on| Vec::from_iter((1..=WORDS).map(|word| Word64::new(word * on))));
    let signal = Word64::new(0);
    // SAFETY: three rings, which outlive both.
    let (inbox, mut writer) = unsafe {
        (Inbox::new(&exchange, entries.as_ptr(), CAPACITY), Writer::new(&exchange, entries.as_ptr(), CAPACITY))
    };
    for (word, (from, to)) in (1..).zip(source.iter().zip(&target)) {
        // SAFETY: every word outlives the inbox's use, and both vectors are aligned alike.
        unsafe {
            if word <= COPIED {
                writer.push_copy(address(to), address(from), 8)
            } else {
                assert_eq!(writer.push_values([(address(to), word, 8)]), 1)
            }
            writer.push_atomic(Atomic::new(AtomicOp::Add, address(&signal), false, 1, 0, 0));
        }
    }
    writer.publish();

    let rank = Rank { inbox: &inbox, ..rig::rank(0) };
    let mut looks = 0;
    while writer.applied() == 0 {
        assert!(signal.load(Order::Relaxed) < WORDS && looks < 100, "the proxy was never told");
        assert_eq!(wait(Thread, &rank, &null(), 0, || None), Status::TimedOut);
        let has_all_data = (1..).zip(&target).all(|(word, to)| to.load(Order::Relaxed) == word);
        assert!(has_all_data || signal.load(Order::Relaxed) == 0, "a signal overtook data");
        looks += 1;
    }
    assert!(looks > 10, "it took only {looks} slices");
    assert_eq!((writer.applied(), signal.load(Order::Relaxed)), (2 * WORDS, WORDS));
}

#[test]
fn a_barrier_hears_of_a_lost_rank_from_the_consumer() {
    #[repr(C)]
    struct Group(Roster, Member);

    let (rig, ours, theirs) = (Rig::new(Shape::new(2, 0)), Word64::new(0), Word64::new(0));
    let mint = Mint { on_gpu: false, channels: 1, context: 1 };
    let describe = |address, owner| Descriptor {
        address,
        length: 8,
        owner,
        key: 0,
        stamp: stamp(1, MAPPED_ATOMICS),
        mapped: address,
    };
    let (rank, queue) = (address(&rig.memory.rank), address(&*rig.queue));
    let (local, remote) = (describe(address(&ours), rank), describe(address(&theirs), queue));
    let group = Group(
        Roster { arrivals: mint.local(address(&local), 1), barriers: Word64::new(0), rank: 0, size: 1 },
        Member { peer: mint.peer(address(&remote), 1), arrivals: mint.remote(address(&remote), 1) },
    );
    let roster = describe(address(&group), rank);

    rig.memory.completion.fail(0, Syndrome::RETRIES_EXCEEDED);
    // SAFETY: the descriptors, and all that they point to, outlive the call.
    let outcome = unsafe { barrier(Thread, group_handle(mint.local(address(&roster), 1)), TIMEOUT_NS) };
    assert_eq!((outcome, theirs.load(Order::Relaxed)), (Err(Status::PeerLost), 1));
}
