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
fn adaptive_routing_is_told_to_keep_order_or_else_the_nic_is_passed_over() {
    let rig = Rig::new(Hardware::default());
    rig.nic.routes_adaptively.store(1, SeqCst);
    let either = Config { mlx5: Mode::Try, tcp: Mode::No, peers: 2, ..on(CPU) };
    let unable = rig.open(&either).unwrap();
    rig.nic.can_force_order.store(1, SeqCst);
    let able = rig.open(&either).unwrap();
    for (near, far) in [(&able, &unable), (&unable, &able)] {
        let peer = near.connect(&far.address()).unwrap();
        assert!(peer.why_not(Path::Mlx5).unwrap().contains("places data out of order"));
    }

    let Pair { to, peer, source, target } = &Pair::new(&rig, &on(CPU));
    to.put_signal(8, source, 0, 64, to, 0, SignalOp::Set, 7, 0, PROMPT).unwrap();
    assert_eq!(wait_until_idle(peer), Ok(true));
    assert_eq!(bytes(target, 0, 72), [0; 72], "the signal overtook its data");
}
