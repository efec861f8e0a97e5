//! What goes before a signal. The model holds back every write until it is flushed, so data in memory shows a flush.

use super::*;
use crate::SignalOp;
use crate::sys::cuda::Attribute;

type Allocate = fn(&Context, u64) -> Result<Region>;
const IN_GPU: Allocate = Context::alloc;
const IN_HOST: Allocate = Context::alloc_host;

/// The requests that a put and a signal take, and whether the data was in memory before the signal had left the NIC.
fn put_and_signal(gpu_keeps_order: bool, kinds: [Allocate; 2], op: SignalOp, is_one_call: bool) -> (u64, bool) {
    let attributes = [(Attribute::RdmaWritesOrdering, Some(if gpu_keeps_order { 100 } else { 0 }))].into();
    let rig = Rig::new(Hardware { attributes, ..Hardware::default() });
    let (near, far) = (rig.open(&Config { queue_depth: 4, ..on(CPU) }).unwrap(), rig.open(&on(FAKE_GPU)).unwrap());
    let (source, peer) = (near.alloc(64).unwrap(), near.connect(&far.address()).unwrap());
    source.write(0, &pattern(64, 0)).unwrap();
    let [data, signal] = kinds.map(|allocate| allocate(&far, 64).unwrap());
    // The signal's import comes first, and so must learn of the other later.
    let [to_signal, to_data] = [&signal, &data].map(|region| peer.import(&region.key().unwrap()).unwrap());

    let before = rig.nic.requests.load(SeqCst);
    if is_one_call {
        to_data.put_signal(0, &source, 0, 64, &to_signal, 0, op, 7, 1, PROMPT).unwrap();
    } else {
        to_data.put(0, &source, 0, 64, 1, Flags::DEFER).unwrap();
        drop(to_data);
        if op == SignalOp::Set { to_signal.signal_set(0, 7, 1, PROMPT) } else { to_signal.signal_add(0, 7, 1, PROMPT) }
            .unwrap();
    }
    assert_eq!(wait_until_idle(&peer), Ok(true));
    assert_eq!(signal.signal_read(0), Ok(0), "the model holds the signal back");
    let seen = (rig.nic.requests.load(SeqCst) - before, bytes(&data, 0, 64) == pattern(64, 0));
    peer.flush(1, PATIENCE).unwrap();
    assert_eq!((signal.signal_read(0), bytes(&data, 0, 64)), (Ok(7), pattern(64, 0)));
    seen
}

#[test]
#[ignore = "needs the model NIC: run `cargo xtask test mlx5`"]
fn data_in_the_other_kind_of_memory_is_flushed_before_a_signal() {
    for kinds in [[IN_GPU, IN_HOST], [IN_HOST, IN_GPU]] {
        for (op, is_one_call) in [SignalOp::Set, SignalOp::Add].into_iter().flat_map(|op| [(op, false), (op, true)]) {
            assert_eq!(put_and_signal(true, kinds, op, is_one_call), (4, true), "{op:?} in one call: {is_one_call}");
        }
    }
}

#[test]
#[ignore = "needs the model NIC: run `cargo xtask test mlx5`"]
fn data_is_flushed_before_a_set_if_the_gpu_keeps_no_order() {
    for is_one_call in [false, true] {
        assert_eq!(put_and_signal(false, [IN_GPU; 2], SignalOp::Set, is_one_call), (4, true));
        assert_eq!(put_and_signal(false, [IN_GPU; 2], SignalOp::Add, is_one_call), (2, true));
    }
}

#[test]
#[ignore = "needs the model NIC: run `cargo xtask test mlx5`"]
fn a_signal_on_the_same_ordered_route_takes_no_more_requests() {
    assert_eq!(put_and_signal(true, [IN_GPU; 2], SignalOp::Set, true), (2, false));
    assert_eq!(put_and_signal(false, [IN_HOST; 2], SignalOp::Set, true), (2, false));
}

#[test]
#[ignore = "needs the model NIC: run `cargo xtask test mlx5`"]
fn a_group_leaves_signals_as_cheap_as_they_were() {
    let rig = Rig::new(Hardware::default());
    let (source, group) = {
        let context = rig.open(&on(FAKE_GPU)).unwrap();
        let alone = |mine: &[u8], all: &mut [u8]| {
            all.copy_from_slice(mine);
            Ok(())
        };
        (context.alloc(128).unwrap(), crate::Communicator::new(&context, 0, 1, alone).unwrap())
    };
    let (to, peer) = (&group.import_all(&source).unwrap()[0], &group.connections()[0]);
    let before = rig.nic.requests.load(SeqCst);
    to.put_signal(64, &source, 8, 8, to, 0, SignalOp::Add, 1, 0, PROMPT).unwrap();
    assert_eq!(wait_until_idle(peer), Ok(true));
    assert_eq!((to.path(), rig.nic.requests.load(SeqCst) - before), (Path::Mlx5, 2));
}

#[test]
#[ignore = "needs the model NIC: run `cargo xtask test mlx5`"]
fn an_atomic_is_fenced_only_behind_a_get_or_flush_wqes() {
    let rig = Rig::new(Hardware::default());
    let Pair { to, peer, source, target } = &Pair::new(&rig, &on(CPU));
    let fences_of_add = |to: &Import, peer: &Connection, channel| {
        let before = rig.nic.fenced_requests.load(SeqCst);
        to.signal_add(0, 1, channel, PROMPT).and_then(|()| peer.flush(channel, PATIENCE)).unwrap();
        rig.nic.fenced_requests.load(SeqCst) - before
    };
    assert_eq!(fences_of_add(to, peer, 0), 0);
    source.get(0, to, 0, 8, 0, Flags::DEFER).unwrap();
    assert_eq!(fences_of_add(to, peer, 0), 1);
    assert_eq!((source.signal_read(0), target.signal_read(0)), (Ok(1), Ok(2)), "the add passed the get");
    assert_eq!(fences_of_add(to, peer, 1), 0);

    let far = rig.open(&on(FAKE_GPU)).unwrap();
    let Pair { to, peer, .. } = &Pair::between(&rig.open(&on(CPU)).unwrap(), &far).unwrap();
    let in_host = far.alloc_host(8).unwrap();
    drop(peer.import(&in_host.key().unwrap()).unwrap());
    assert_eq!(fences_of_add(to, peer, 0), 1);
}

#[test]
#[ignore = "needs the model NIC: run `cargo xtask test mlx5`"]
fn a_fetched_value_is_flushed_if_the_gpu_keeps_no_order() {
    for (keeps_order, requests) in [(true, 2), (false, 4)] {
        let attributes = [(Attribute::RdmaWritesOrdering, Some(if keeps_order { 100 } else { 0 }))].into();
        let rig = Rig::new(Hardware { attributes, ..Hardware::default() });
        rig.nic.gpu_keeps_no_order.store((!keeps_order).into(), SeqCst);
        let pair = Pair::new(&rig, &on(FAKE_GPU));
        pair.target.write(0, &5_u64.to_ne_bytes()).unwrap();
        let (to, before) = (for_host(pair.to.handle()), rig.nic.requests.load(SeqCst));
        // SAFETY: the import is alive, and all that it leads to is this process's memory.
        let olds = [(); 2].map(|()| unsafe { peal_device::fetch_add(peal_device::Thread, to, 0, 1, 0) });
        assert_eq!((olds, rig.nic.requests.load(SeqCst) - before), ([Ok(5), Ok(6)], requests));
    }
}

#[test]
#[ignore = "needs the model NIC: run `cargo xtask test mlx5`"]
fn out_of_order_placement_is_asked_for_if_both_nics_have_it() {
    let rig = Rig::new(Hardware::default());
    let unable = rig.open(&Config { peers: 2, ..on(CPU) }).unwrap();
    rig.nic.has_out_of_order.store(1, SeqCst);
    let able = rig.open(&Config { peers: 3, ..on(CPU) }).unwrap();
    for (near, far, queue_pairs) in [(&able, &unable, 0), (&unable, &able, 0), (&able, &able, 6)] {
        Pair::between(near, far).unwrap().assert_works();
        assert_eq!(rig.nic.out_of_order_queue_pairs.load(SeqCst), queue_pairs);
    }
}

#[test]
#[ignore = "needs the model NIC: run `cargo xtask test mlx5`"]
fn a_signal_arrives_while_relaxed_writes_keep_passing_it() {
    let rig = Rig::new(Hardware::default());
    rig.nic.relaxes.store(1, SeqCst);
    rig.nic.placement_ns.store(400_000_000, SeqCst);
    let config = Config { relaxed_ordering: Mode::Yes, ..by(Path::Mlx5, CPU) };
    let Pair { to, source, target, .. } = &Pair::new(&rig, &config);
    to.put_signal(8, source, 0, 64, to, 0, SignalOp::Set, 1, 0, PROMPT).unwrap();
    let started = std::time::Instant::now();
    while target.wait_signal(0, crate::Compare::Eq, 1, std::time::Duration::from_millis(1)).is_err() {
        assert!(started.elapsed() < PATIENCE, "later writes held the signal back for ever");
        to.put(8, source, 0, 64, 0, PROMPT).unwrap();
    }
    assert!(rig.nic.relaxed_writes.load(SeqCst) > 1, "no write passed the signal");
}

/// Whether a signal set came before its data, on a NIC that reorders all it may.
fn passes_data(rig: &Rig, path: Path) -> bool {
    [rig.nic.routes_adaptively, rig.nic.relaxes].iter().for_each(|option| option.store(1, SeqCst));
    rig.nic.placement_ns.store(20_000_000, SeqCst);
    let Pair { to, peer, source, target } = &Pair::new(rig, &Config { relaxed_ordering: Mode::Yes, ..by(path, CPU) });
    let is_late = |round: u64| {
        source.write(0, &pattern(64, round as usize)).unwrap();
        to.put_signal(8, source, 0, 64, to, 0, SignalOp::Set, round, 0, PROMPT).unwrap();
        target.wait_signal(0, crate::Compare::Eq, round, PATIENCE).unwrap();
        let is_late = bytes(target, 8, 64) != pattern(64, round as usize);
        peer.flush(0, PATIENCE).unwrap();
        is_late
    };
    let is_passed = (1..=10).any(is_late);
    assert!(rig.nic.relaxed_writes.load(SeqCst) > 0, "the data did not go by a key with relaxed ordering");
    is_passed
}

#[test]
#[ignore = "needs the model NIC: run `cargo xtask test mlx5`"]
fn a_signal_set_stays_behind_data_that_is_routed_adaptively_and_relaxed() {
    for path in NIC_PATHS {
        for has_only_relaxed_keys in [0, u64::from(path == Path::Mlx5)] {
            let rig = Rig::new(Hardware::default());
            rig.nic.has_only_relaxed_keys.store(has_only_relaxed_keys, SeqCst);
            assert!(!passes_data(&rig, path), "{path}, with only relaxed keys: {has_only_relaxed_keys}");
        }
    }
    let rig = Rig::new(Hardware::default());
    rig.nic.ignores_strong_order.store(1, SeqCst);
    assert!(passes_data(&rig, Path::Mlx5), "the model shows nothing");
}

#[test]
#[ignore = "needs the model NIC: run `cargo xtask test mlx5`"]
fn a_flush_of_all_channels_posts_every_channels_reads_before_it_waits_for_any() {
    let rig = Rig::new(Hardware::default());
    let Pair { to, peer, .. } = &Pair::new(&rig, &Config { channels: 4, ..on(FAKE_GPU) });
    (0..4).for_each(|channel| to.put_value(0, 1, 8, channel, PROMPT).unwrap());
    assert_eq!(wait_until_idle(peer), Ok(true));
    let posted = || [0, 1, 2, 3].map(|channel| peer.session.host_queue(channel).reserved());
    let before = posted();
    rig.nic.is_silent.store(1, SeqCst);
    assert_eq!(peer.flush(crate::ALL_CHANNELS, Duration::from_millis(20)).unwrap_err().status(), Status::TimedOut);
    // No get has gone, so there are only the reads of the peer's two kinds of memory.
    assert_eq!(posted(), before.map(|index| index + 2));
    rig.nic.is_silent.store(0, SeqCst);
    assert_eq!((peer.flush(crate::ALL_CHANNELS, PATIENCE), posted()), (Ok(()), before.map(|index| index + 2)));
}

#[test]
#[ignore = "needs the model NIC: run `cargo xtask test mlx5`"]
fn a_word_that_takes_only_sets_is_stored_through_the_mapping_once_the_queue_is_flushed() {
    use peal_device::{ONLY_SETS, Thread, signal_add, signal_set};
    let rig = Rig::new(Hardware::default());
    let [near, far] = [(); 2].map(|()| rig.open(&Config { mapped: Mode::Try, ..on(CPU) }).unwrap());
    let (peer, target) = (near.connect(&far.address()).unwrap(), far.alloc(16).unwrap());
    let to = peer.import(&target.key().unwrap()).unwrap();
    let requests_of = |post: &dyn Fn() -> Result<(), Status>| {
        let before = rig.nic.requests.load(SeqCst);
        assert_eq!((post(), wait_until_idle(&peer)), (Ok(()), Ok(true)));
        (rig.nic.requests.load(SeqCst) - before, target.signal_read(0).unwrap())
    };
    // SAFETY: the import is alive, and its memory is this process's.
    let set = |value, flags| requests_of(&|| unsafe { signal_set(Thread, to.handle(), 0, value, 0, flags) });
    assert_eq!([set(1, ONLY_SETS), set(2, 0), set(3, ONLY_SETS)], [(0, 1), (1, 1), (1, 1)]);
    peer.flush(0, PATIENCE).unwrap();
    assert_eq!(set(4, ONLY_SETS), (0, 4));
    // SAFETY: as above.
    assert_eq!(requests_of(&|| unsafe { signal_add(Thread, to.handle(), 8, 1, 0, ONLY_SETS) }), (1, 4));
}

#[test]
#[ignore = "needs the model NIC: run `cargo xtask test mlx5`"]
fn a_host_thread_stores_such_a_word_only_if_it_has_the_mapping() {
    // That GPU keeps no order, so two flush reads go before a set.
    for (device, requests) in [(CPU, 0), (FAKE_GPU, 3)] {
        let rig = Rig::new(Hardware::default());
        let [near, far] = [(); 2].map(|()| rig.open(&Config { mapped: Mode::Try, ..on(device) }).unwrap());
        let (peer, target) = (near.connect(&far.address()).unwrap(), far.alloc(16).unwrap());
        let (to, source) = (peer.import(&target.key().unwrap()).unwrap(), near.alloc(8).unwrap());
        assert_eq!((to.path(), to.signal_path()), (Path::Mapped, Path::Mlx5));
        let posts: [&dyn Fn() -> Result<()>; 2] = [&|| to.signal_set(0, 1, 0, Flags::ONLY_SETS), &|| {
            to.put_signal(8, &source, 0, 8, &to, 0, SignalOp::Set, 2, 0, Flags::ONLY_SETS)
        }];
        for (post, value) in posts.into_iter().zip(1..) {
            let before = rig.nic.requests.load(SeqCst);
            assert_eq!((post(), wait_until_idle(&peer)), (Ok(()), Ok(true)));
            assert_eq!(rig.nic.requests.load(SeqCst) - before, requests);
            peer.flush(0, PATIENCE).unwrap();
            assert_eq!(target.signal_read(0), Ok(value));
        }
    }
}

#[test]
#[ignore = "needs the model NIC: run `cargo xtask test mlx5`"]
fn a_kernels_signals_fence_the_system_only_once_they_may_announce_stores_outside_its_gpu() {
    let rig = Rig::new(Hardware::default());
    let context = rig.open(&Config { peers: 3, ..on(FAKE_GPU) }).unwrap();
    let fences = |peer: &Connection| {
        let queue = context.runtime().sides.for_kernels().peer(peer.session.slot.index).queue(1);
        // SAFETY: the queue is open, and the fake GPU's memory is the host's.
        unsafe { &*queue }.needs_sys_fence()
    };
    let (earlier, in_host) = (Pair::between(&context, &context).unwrap(), context.alloc_host(8).unwrap());
    assert!(!fences(&earlier.peer));
    in_host.key().unwrap();
    assert!(fences(&earlier.peer) && fences(&context.connect(&context.address()).unwrap()));
}
