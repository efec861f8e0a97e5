//! Contexts on the `verbs` path, over a fake GPU, and a fake NIC that reorders writes and acknowledges them early.
//!
//! The conformance suite runs the same path on Soft-RoCE, which has neither those habits nor GPU memory.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::{contents, registered};
use crate::sys::cuda::fake::{self as cuda, Machine, Process};
use crate::sys::cuda::{Attribute, Driver, Location};
use crate::sys::ibverbs::fake::{Fabric, NicHardware};
use crate::sys::ibverbs::{ObjectKind, Verbs};
use crate::{Compare, Config, Connection, Context, Flags, Path, Region, Result, SignalOp, Status};

const PATIENCE: Duration = Duration::from_secs(30);
const NOW: Flags = Flags::empty();
const MAX_MESSAGE: u32 = 4096;
pub(super) const ON_GPU: (&str, &str) = ("device", "0");
/// Under `try`, a peer gets `verbs` if it listens anywhere but in the default place.
pub(super) const REACHABLE: (&str, &str) = ("listen", "127.0.0.2");

pub(super) struct Rig {
    pub fabric: Arc<Fabric>,
    verbs: Arc<dyn Verbs>,
    pub process: Arc<Process>,
}

impl Rig {
    pub fn new() -> Self {
        Self::with(&[], true)
    }

    fn with(attributes: &[(Attribute, i32)], peer_memory: bool) -> Self {
        Self::with_nic(attributes, NicHardware { peer_memory, ..Default::default() })
    }

    fn with_nic(attributes: &[(Attribute, i32)], hardware: NicHardware) -> Self {
        let attributes = attributes.iter().map(|&(attribute, value)| (attribute, Some(value))).collect();
        let process = Machine::new(cuda::Hardware { attributes, ..Default::default() }).process();
        process.define_library_kernels();
        let driver = process.clone();
        let is_gpu_memory = Arc::new(move |address| {
            driver.pointer_info(address).unwrap().is_some_and(|info| info.location != Location::Host)
        });
        let mut hardware = NicHardware { holds_writes: true, reorders_writes: true, is_gpu_memory, ..hardware };
        hardware.ports[0].max_msg_sz = MAX_MESSAGE;
        let (fabric, verbs) = Fabric::new(hardware);
        Self { fabric, verbs, process }
    }

    fn try_context(&self, settings: &[(&str, &str)]) -> Result<Context> {
        let mut config = Config::default();
        let usual = [
            ("device", "cpu"),
            ("verbs", "yes"),
            ("mapped", "no"),
            ("loopback", "no"),
            ("peers", "2"),
            ("channels", "2"),
        ];
        usual.iter().chain(settings).try_for_each(|(name, value)| config.set(name, value))?;
        Context::with_verbs(&config, self.process.clone(), self.verbs.clone())
    }

    pub fn context(&self, settings: &[(&str, &str)]) -> Context {
        self.try_context(settings).unwrap()
    }

    /// Two contexts, and the second as a peer of the first.
    fn pair(&self, settings: &[(&str, &str)]) -> (Context, Context, Connection) {
        let (near, far) = (self.context(settings), self.context(settings));
        let peer = near.connect(&far.address()).unwrap();
        assert_eq!(peer.path(), Path::Verbs);
        (near, far, peer)
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            assert_eq!((self.fabric.live_objects(), self.fabric.violations()), (0, vec![]));
        }
    }
}

fn alloc(context: &Context, in_gpu: bool, bytes: u64) -> Region {
    if in_gpu { context.alloc(bytes) } else { context.alloc_host(bytes) }.unwrap()
}

#[test]
fn a_flush_means_visible_for_all_four_pairs_of_memory() {
    let rig = Rig::new();
    let (near, far, peer) = rig.pair(&[ON_GPU]);
    let bytes = 3 * u64::from(MAX_MESSAGE) + 5;
    let pattern: Vec<u8> = (0..bytes).map(|index| (index % 251) as u8 + 1).collect();
    for (local_in_gpu, remote_in_gpu) in [(false, false), (false, true), (true, false), (true, true)] {
        let [source, get_dest] = [(); 2].map(|()| alloc(&near, local_in_gpu, bytes));
        let target = alloc(&far, remote_in_gpu, bytes + 3);
        let remote = peer.import(&target.key().unwrap()).unwrap();
        source.write(0, &pattern).unwrap();
        remote.put(3, &source, 0, bytes, 1, NOW).unwrap();
        peer.flush(1, PATIENCE).unwrap();
        assert!(contents(&target) == [&[0; 3][..], &pattern].concat(), "put, {local_in_gpu} to {remote_in_gpu}");
        get_dest.get(0, &remote, 3, bytes, 1, NOW).unwrap();
        peer.flush(1, PATIENCE).unwrap();
        assert!(contents(&get_dest) == pattern, "get, {remote_in_gpu} to {local_in_gpu}");
    }
}

#[test]
fn a_signal_is_never_seen_before_data_in_the_other_kind_of_memory() {
    let rig = Rig::new();
    let (near, far, peer) = rig.pair(&[ON_GPU]);
    let source = near.alloc(8).unwrap();
    source.write(0, &7_u64.to_ne_bytes()).unwrap();
    for (data_in_gpu, op) in
        [(true, SignalOp::Add), (true, SignalOp::Set), (false, SignalOp::Add), (false, SignalOp::Set)]
    {
        let (data, signal) = (alloc(&far, data_in_gpu, 8), alloc(&far, !data_in_gpu, 8));
        let [to_data, to_signal] = [&data, &signal].map(|region| peer.import(&region.key().unwrap()).unwrap());
        let (seen, words) = (Arc::new(Mutex::new(Vec::new())), [data.as_ptr() as usize, signal.as_ptr() as usize]);
        let log = seen.clone();
        // SAFETY: the fake GPU's memory is the host's, and the observer is removed before the regions are dropped.
        let observer =
            move || log.lock().unwrap().push(words.map(|word| unsafe { (word as *const u64).read_volatile() }));
        rig.fabric.observe(Some(Box::new(observer)));
        to_data.put_signal(0, &source, 0, 8, &to_signal, 0, op, 1, 0, NOW).unwrap();
        peer.flush(0, PATIENCE).unwrap();
        rig.fabric.observe(None);
        let mut seen = seen.lock().unwrap();
        seen.dedup();
        assert_eq!(*seen, [[0, 0], [7, 0], [7, 1]]);
    }
}

#[test]
fn a_signal_set_is_never_seen_before_data_that_it_could_pass() {
    let rig = Rig::with(&[(Attribute::RdmaWritesOrdering, 100)], true);
    let (_near, far, peer) = rig.pair(&[ON_GPU]);
    for in_gpu in [false, true] {
        let target = alloc(&far, in_gpu, 16);
        let (remote, words) = (peer.import(&target.key().unwrap()).unwrap(), target.as_ptr() as usize);
        let seen = Arc::new(Mutex::new(Vec::new()));
        let log = seen.clone();
        // SAFETY: the fake GPU's memory is the host's, and the observer is removed before the region is dropped.
        let observer = move || log.lock().unwrap().push(unsafe { (words as *const [u64; 2]).read_volatile() });
        rig.fabric.observe(Some(Box::new(observer)));
        // Deferred, the two are read in one pass; otherwise mostly in two.
        for (value, flags) in (1..=20).zip([Flags::DEFER, NOW].into_iter().cycle()) {
            remote.put_value(0, value, 8, 0, flags).and_then(|()| remote.signal_set(8, value, 0, NOW)).unwrap();
            peer.flush(0, PATIENCE).unwrap();
        }
        rig.fabric.observe(None);
        let mut seen = seen.lock().unwrap();
        seen.dedup();
        let wanted = (1..=20).flat_map(|value| [[value, value - 1], [value, value]]);
        assert_eq!(*seen, [[0, 0]].into_iter().chain(wanted).collect::<Vec<_>>());
    }
}

#[test]
fn a_gpu_that_does_not_order_writes_is_read_before_each_signal() {
    for (ordering, requests) in [(100, 3), (0, 4)] {
        let rig = Rig::with(&[(Attribute::RdmaWritesOrdering, ordering)], true);
        let (near, far, peer) = rig.pair(&[ON_GPU]);
        let (source, target) = (near.alloc(8).unwrap(), far.alloc(16).unwrap());
        let remote = peer.import(&target.key().unwrap()).unwrap();
        rig.fabric.take_posted();
        remote.put_signal(0, &source, 0, 8, &remote, 8, SignalOp::Add, 1, 0, NOW).unwrap();
        peer.flush(0, PATIENCE).unwrap();
        assert_eq!(rig.fabric.take_posted().requests, requests);
    }
}

#[test]
fn atomics_work_and_a_signal_waits_for_an_earlier_get() {
    let rig = Rig::new();
    let (near, far, peer) = rig.pair(&[]);
    let (get_dest, target) = (near.alloc(8).unwrap(), far.alloc(8).unwrap());
    let remote = peer.import(&target.key().unwrap()).unwrap();
    assert_eq!([remote.fetch_add(0, 0x1ff, 0), remote.fetch_add(0, 1, 1)], [Ok(0), Ok(0x1ff)]);
    assert_eq!([remote.compare_swap(0, 1, 5, 0), remote.compare_swap(0, 0x200, 6, 0)], [Ok(0x200), Ok(0x200)]);
    get_dest.get(0, &remote, 0, 8, 0, Flags::DEFER).unwrap();
    remote.signal_set(0, 9, 0, NOW).unwrap();
    // It arrives with no further call, though this NIC holds writes back.
    assert_eq!(target.wait_signal(0, Compare::Eq, 9, PATIENCE), Ok(9));
    peer.flush(0, PATIENCE).unwrap();
    assert_eq!(get_dest.signal_read(0), Ok(6));
}

#[test]
fn requests_are_chained_and_more_than_a_queue_pair_holds_get_through() {
    let rig = Rig::new();
    let (_near, far, peer) = rig.pair(&[]);
    let target = far.alloc(1000).unwrap();
    let remote = peer.import(&target.key().unwrap()).unwrap();
    rig.fabric.take_posted();
    (0..1000).for_each(|offset| remote.put_value(offset, 1, 1, 0, Flags::DEFER).unwrap());
    peer.flush(0, PATIENCE).unwrap();
    assert_eq!(contents(&target), [1; 1000]);
    let posted = rig.fabric.take_posted();
    assert!(posted.calls <= 80 && posted.requests == 1000 + posted.calls / 2, "{posted:?}");
}

#[test]
fn a_peer_with_fewer_channels_is_reached_on_all_of_ours() {
    let rig = Rig::new();
    let (near, far) = (rig.context(&[("channels", "5")]), rig.context(&[]));
    let (peer, target) = (near.connect(&far.address()).unwrap(), far.alloc(8).unwrap());
    let remote = peer.import(&target.key().unwrap()).unwrap();
    (0..500).for_each(|round| remote.signal_add(0, 1, round % 5, NOW).unwrap());
    peer.flush(crate::ALL_CHANNELS, PATIENCE).unwrap();
    assert_eq!((remote.path(), target.signal_read(0)), (Path::Verbs, Ok(500)));
}

#[test]
fn a_refusal_fails_one_channel_and_the_next_connection_works() {
    let rig = Rig::new();
    let (near, far, peer) = rig.pair(&[("peers", "1")]);
    let (doomed, target) = (registered(&far, 8), far.alloc(8).unwrap());
    let remote = peer.import(&doomed.key().unwrap()).unwrap();
    (0..50).for_each(|_| remote.put_value(0, 1, 8, 0, Flags::DEFER).unwrap());
    doomed.destroy().unwrap();
    assert_eq!(peer.flush(0, PATIENCE).unwrap_err().status(), Status::RemoteAccess);
    drop(remote);
    assert_eq!(peer.import(&target.key().unwrap()).unwrap().fetch_add(0, 1, 1), Ok(0));

    peer.disconnect().unwrap();
    let peer = near.connect(&far.address()).unwrap();
    assert_eq!(peer.import(&target.key().unwrap()).unwrap().fetch_add(0, 1, 0), Ok(1));
    assert_eq!((peer.path(), rig.fabric.made(ObjectKind::QueuePair)), (Path::Verbs, 8));
}

#[test]
fn queue_pairs_are_made_as_peers_come_and_go_with_them() {
    let rig = Rig::new();
    let [near, far] = [(); 2].map(|()| rig.context(&[("peers", "100")]));
    assert_eq!(rig.fabric.made(ObjectKind::QueuePair), 0);
    let (target, mut peers) = (far.alloc(8).unwrap(), vec![near.connect(&far.address()).unwrap()]);
    let with_one = rig.fabric.live_objects();
    peers.resize_with(10, || near.connect(&far.address()).unwrap());
    // There are two channels, with a queue pair at each end.
    assert_eq!(rig.fabric.made(ObjectKind::QueuePair), 40);
    for (peer, nth) in peers.iter().zip(0..) {
        let remote = peer.import(&target.key().unwrap()).unwrap();
        assert_eq!((remote.path(), remote.fetch_add(0, 1, 1)), (Path::Verbs, Ok(nth)));
    }
    peers.truncate(1);
    super::eventually(|| rig.fabric.live_objects() == with_one);
}

#[test]
fn gpu_memory_goes_by_data_direct_where_the_nic_has_it_and_the_driver_allows() {
    for (settings, has_dma_buf, is_used) in
        [(&[ON_GPU][..], 1, true), (&[ON_GPU], 0, false), (&[ON_GPU, ("dma_buf", "no")], 1, false)]
    {
        let rig = Rig::with_nic(
            &[(Attribute::DmaBuf, has_dma_buf)],
            NicHardware { has_data_direct: true, ..Default::default() },
        );
        let (near, far, peer) = rig.pair(settings);
        let (source, memory) = (near.alloc(8).unwrap(), rig.process.malloc(0, 8192));
        // SAFETY: the allocation outlives the contexts.
        let target = unsafe { far.register((memory.addr + 24) as *mut u8, 5000) }.unwrap();
        let remote = peer.import(&target.key().unwrap()).unwrap();
        source.write(0, &7_u64.to_ne_bytes()).unwrap();
        remote.put(4992, &source, 0, 8, 0, NOW).and_then(|()| peer.flush(0, PATIENCE)).unwrap();
        assert_eq!(target.signal_read(4992), Ok(7));
        // Each context has a flush page, and each region two MRs.
        assert_eq!(rig.fabric.data_direct_regions(), if is_used { 6 } else { 0 });
        assert_eq!(near.describe_path(Path::Verbs).unwrap().ends_with("Data Direct"), is_used);
    }
}

#[test]
fn a_signal_that_the_peer_has_acknowledged_completes_though_the_peer_then_ends() {
    let rig = Rig::new();
    let (_near, far, peer) = rig.pair(&[]);
    let target = far.alloc(8).unwrap();
    let remote = peer.import(&target.key().unwrap()).unwrap();
    // The add is carried out, and the read that follows it is never answered.
    rig.fabric.fall_silent_after(1);
    remote.signal_add(0, 1, 0, NOW).unwrap();
    assert_eq!(target.wait_signal(0, Compare::Eq, 1, PATIENCE), Ok(1));
    assert_eq!(peer.flush(0, Duration::from_millis(20)).unwrap_err().status(), Status::TimedOut);
    drop(remote);
    drop((target, far));
    assert_eq!(peer.flush(0, PATIENCE), Ok(()));
}

#[test]
fn a_post_that_the_nic_refuses_loses_the_peer() {
    let rig = Rig::new();
    let (_near, far, peer) = rig.pair(&[]);
    let target = far.alloc(8).unwrap();
    let remote = peer.import(&target.key().unwrap()).unwrap();
    rig.fabric.fail("ibv_post_send", libc::EIO);
    assert_eq!(remote.fetch_add(0, 1, 0).unwrap_err().status(), Status::PeerLost);
    assert_eq!(remote.fetch_add(0, 1, 1).unwrap_err().status(), Status::PeerLost);
}

/// Connects under `try`, and expects `tcp` for a reason that has these words.
#[track_caller]
fn falls_back(near: &Context, far: &Context, words: &str) {
    let peer = near.connect(&far.address()).unwrap();
    let why = peer.why_not(Path::Verbs).unwrap();
    assert!(peer.path() == Path::Tcp && why.contains(words), "{peer:?}: {why}");
}

#[test]
fn a_silent_nic_is_found_at_connect() {
    let rig = Rig::new();
    let (hopeful, strict) =
        (rig.context(&[("verbs", "try"), ("peer_timeout", "1s")]), rig.context(&[("peer_timeout", "1s")]));
    let far = rig.context(&[REACHABLE]);
    rig.fabric.set_silent(true);
    falls_back(&hopeful, &far, "no answer in 2.0s");
    let error = strict.connect(&far.address()).unwrap_err();
    assert!(error.status() == Status::Unreachable && error.to_string().contains("no answer"), "{error}");
}

#[test]
fn under_try_the_nic_is_for_peers_that_other_hosts_can_reach() {
    let rig = Rig::new();
    let near = rig.context(&[("verbs", "try")]);
    falls_back(&near, &rig.context(&[]), "listens only on this host");
    falls_back(&near, &rig.context(&[("verbs", "no")]), "not offered by the peer");
    let far = rig.context(&[REACHABLE]);
    assert_eq!(near.connect(&far.address()).unwrap().path(), Path::Verbs);
}

#[test]
fn gpu_memory_goes_by_dma_buf_else_peer_memory_else_tcp() {
    // Whether there are dma-bufs and peer memory, the setting, and whether the NIC then has a dma-buf.
    let rows = [
        (true, false, "try", Some(true)),
        (true, true, "try", Some(true)),
        (false, true, "try", Some(false)),
        (true, true, "no", Some(false)),
        (false, true, "yes", None),
        (false, false, "try", None),
    ];
    for (dma_buf, peer_memory, setting, expected) in rows {
        let rig = Rig::with(&[(Attribute::DmaBuf, dma_buf.into())], peer_memory);
        let settings = [ON_GPU, REACHABLE, ("verbs", "try"), ("dma_buf", setting)];
        let Some(by_dma_buf) = expected else {
            falls_back(&rig.context(&settings), &rig.context(&[REACHABLE]), "this GPU or driver exports none");
            assert_eq!(rig.try_context(&[ON_GPU, ("dma_buf", setting)]).unwrap_err().status(), Status::Unsupported);
            continue;
        };
        let (_near, far, peer) = rig.pair(&settings);
        rig.process.take_calls();
        let target = far.alloc(8).unwrap();
        assert_eq!(rig.process.count("cuMemGetHandleForAddressRange"), usize::from(by_dma_buf));
        assert_eq!(peer.import(&target.key().unwrap()).unwrap().fetch_add(0, 1, 0), Ok(0));
    }
}

#[test]
fn a_region_that_the_nic_refuses_goes_by_tcp_and_is_no_source_for_the_nic() {
    let rig = Rig::new();
    let managed = rig.process.malloc_managed(4096);
    let (near, far, earlier) = rig.pair(&[ON_GPU, REACHABLE, ("verbs", "try"), ("peers", "3")]);
    let back = far.connect(&near.address()).unwrap();
    // SAFETY: the allocation outlives the contexts.
    let region = unsafe { far.register(managed.addr as *mut u8, managed.len) }.unwrap();
    falls_back(&near, &far, "managed memory");
    falls_back(&far, &near, "managed memory");
    assert_eq!((earlier.import(&region.key().unwrap()).unwrap().path(), earlier.path()), (Path::Tcp, Path::Verbs));

    let target = near.alloc(8).unwrap();
    let remote = back.import(&target.key().unwrap()).unwrap();
    let error = remote.put(0, &region, 0, 8, 0, NOW).unwrap_err();
    assert!(error.status() == Status::Unsupported && error.to_string().contains("managed memory"), "{error}");
    assert_eq!((remote.fetch_add(0, 1, 0), back.flush(0, PATIENCE)), (Ok(0), Ok(())));
}

#[test]
fn one_kind_of_agent_makes_all_atomics_on_a_region() {
    let rig = Rig::new();
    let (_near, far, by_nic) = rig.pair(&[("mapped", "try")]);
    let by_threads = rig.context(&[("verbs", "no"), ("mapped", "try")]).connect(&far.address()).unwrap();
    for (first, second) in [(&by_nic, &by_threads), (&by_threads, &by_nic)] {
        let target = far.alloc(8).unwrap();
        let remote = first.import(&target.key().unwrap()).unwrap();
        rig.fabric.take_posted();
        assert_eq!((remote.path(), remote.fetch_add(0, 1, 0)), (Path::Mapped, Ok(0)));
        assert_eq!(rig.fabric.take_posted().calls != 0, first.path() == Path::Verbs);
        let error = second.import(&target.key().unwrap()).unwrap_err();
        assert!(error.status() == Status::Unsupported && error.to_string().contains("atomics"), "{error}");
    }
}

#[test]
fn a_failure_at_any_step_is_an_error_and_leaves_nothing_behind() {
    for skip in 0.. {
        let rig = Rig::new();
        rig.fabric.fail_after(skip, libc::EIO);
        let outcome = rig
            .try_context(&[("peers", "1"), ("channels", "1"), ("gid_index", "1"), ("relaxed_ordering", "yes")])
            .and_then(|context| {
                let (peer, region) = (context.connect(&context.address())?, context.alloc(8)?);
                let added = peer.import(&region.key()?)?.fetch_add(0, 1, 0);
                added.map(|_| rig.fabric.clear_fault())
            });
        if let Ok(was_spared) = outcome {
            assert!(was_spared && skip > 20, "failure {skip} went unnoticed");
            break;
        }
    }
}

#[test]
fn a_list_is_one_batch_for_the_nic_and_is_never_emulated() {
    use crate::ListProtocol::{Batch, Emulation, PerElement};
    let rig = Rig::new();
    for memories in [(false, false), (false, true), (true, false), (true, true)] {
        let open = || rig.context(&[ON_GPU, ("queue_depth", "16")]);
        let ends = super::lists::Ends::new((open(), open()), memories, 100_000);
        let limit = u64::from(MAX_MESSAGE);
        let list = ends.list(&[0, 1, limit - 1, limit, limit + 1, 0].repeat(6));
        ends.assert_carries(&list, None, Batch);
        ends.assert_carries(&list, Some(PerElement), PerElement);
        ends.assert_refuses(&list, ends.signalled().protocol(Emulation), Status::Unsupported, "no messages");
    }
}

#[test]
fn the_self_test_reconnects_with_room_for_one_peer() {
    let rig = Rig::new();
    let report = crate::api::self_test::exercise(&rig.context(&[("peers", "1"), ("channels", "1")]));
    assert_eq!(report.as_deref(), Ok("put, get and atomics work in host memory"));
}
