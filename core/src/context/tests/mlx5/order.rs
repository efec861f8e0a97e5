//! What goes before a signal. The model holds back all that nothing pushes, so whatever is in memory was pushed.

use super::*;
use crate::SignalOp;
use crate::cuda::Attribute;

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
    assert_eq!(peer.session.link.lock().as_ref().unwrap().wait_until_idle(PATIENCE), Ok(true));
    assert_eq!(signal.signal_read(0), Ok(0), "the model holds the signal back");
    let seen = (rig.nic.requests.load(SeqCst) - before, bytes(&data, 0, 64) == pattern(64, 0));
    peer.flush(1, PATIENCE).unwrap();
    assert_eq!((signal.signal_read(0), bytes(&data, 0, 64)), (Ok(7), pattern(64, 0)));
    seen
}

#[test]
#[ignore = "needs the model NIC: run `cargo xtask test mlx5`"]
fn data_in_the_other_kind_of_memory_is_pushed_in_before_a_signal() {
    for kinds in [[IN_GPU, IN_HOST], [IN_HOST, IN_GPU]] {
        for (op, is_one_call) in [SignalOp::Set, SignalOp::Add].into_iter().flat_map(|op| [(op, false), (op, true)]) {
            assert_eq!(put_and_signal(true, kinds, op, is_one_call), (4, true), "{op:?} in one call: {is_one_call}");
        }
    }
}

#[test]
#[ignore = "needs the model NIC: run `cargo xtask test mlx5`"]
fn data_is_pushed_in_before_a_set_if_the_gpu_keeps_no_order() {
    for is_one_call in [false, true] {
        assert_eq!(put_and_signal(false, [IN_GPU; 2], SignalOp::Set, is_one_call), (4, true));
        assert_eq!(put_and_signal(false, [IN_GPU; 2], SignalOp::Add, is_one_call), (2, true));
    }
}

#[test]
#[ignore = "needs the model NIC: run `cargo xtask test mlx5`"]
fn a_signal_on_the_same_ordered_way_takes_no_more_requests() {
    assert_eq!(put_and_signal(true, [IN_GPU; 2], SignalOp::Set, true), (2, false));
    assert_eq!(put_and_signal(false, [IN_HOST; 2], SignalOp::Set, true), (2, false));
}
