//! Visibility, errors and reuse.

use super::*;
use crate::{ALL_CHANNELS, Compare};

#[test]
#[ignore = "needs the model NIC: run `cargo xtask test mlx5`"]
fn a_flush_makes_visible_what_the_nic_has_only_acknowledged() {
    let rig = Rig::new(Hardware::default());
    let context = rig.open(&on(FAKE_GPU)).unwrap();
    let (far, alloc) = (rig.open(&on(FAKE_GPU)).unwrap(), [Context::alloc, Context::alloc_host]);
    let Pair { peer, source, .. } = Pair::between(&context, &far).unwrap();
    for (here, there) in alloc.into_iter().flat_map(|here| alloc.map(|there| (here, there))) {
        let (get_dest, target) = (here(&context, LEN).unwrap(), there(&far, LEN).unwrap());
        let to = peer.import(&target.key().unwrap()).unwrap();
        to.put(0, &source, 0, 64, 0, PROMPT).unwrap();
        assert_eq!(wait_until_idle(&peer), Ok(true));
        assert_eq!(bytes(&target, 0, 64), [0; 64], "the model holds acknowledged data back");
        peer.flush(0, PATIENCE).unwrap();
        assert_eq!(bytes(&target, 0, 64), pattern(64, 0));
        get_dest.get(0, &to, 0, 64, 1, PROMPT).unwrap();
        peer.flush(1, PATIENCE).unwrap();
        assert_eq!(bytes(&get_dest, 0, 64), pattern(64, 0));
    }
}

#[test]
#[ignore = "needs the model NIC: run `cargo xtask test mlx5`"]
fn a_flush_adds_requests_only_to_channels_that_were_used_since_the_last() {
    let rig = Rig::new(Hardware::default());
    let pair = Pair::new(&rig, &on(CPU));
    let before = rig.nic.requests.load(SeqCst);
    pair.to.put_value(0, 1, 8, 1, PROMPT).unwrap();
    (0..3).for_each(|_| pair.peer.flush(ALL_CHANNELS, PATIENCE).unwrap());
    assert_eq!((rig.nic.requests.load(SeqCst) - before, pair.target.signal_read(0)), (2, Ok(1)));
}

#[test]
#[ignore = "needs the model NIC: run `cargo xtask test mlx5`"]
fn an_error_completion_fails_one_channel_and_its_queue_pair_is_used_again() {
    let rig = Rig::new(Hardware::default());
    for device in [CPU, FAKE_GPU] {
        // Each has room for one peer, so the same queue pairs serve every round.
        let (near, far) = (rig.open(&on(device)).unwrap(), rig.open(&on(device)).unwrap());
        // The second round gets the queue pair that the first has failed.
        for _ in 0..2 {
            let pair = Pair::between(&near, &far).unwrap();
            pair.assert_works();
            let target = registered(&far, 8);
            let to = pair.peer.import(&target.key().unwrap()).unwrap();
            to.put(0, &pair.source, 0, 8, 1, Flags::DEFER).unwrap();
            target.destroy().unwrap();

            let error = pair.peer.flush(1, PATIENCE).unwrap_err();
            assert!(error.status() == Status::RemoteAccess && error.to_string().contains("is gone"), "{error}");
            let failure = pair.peer.failure().unwrap().map(|failure| (failure.channel, failure.status));
            assert_eq!(failure, Some((1, Status::RemoteAccess)));
            assert_eq!(pair.to.fetch_add(0, 0, 0), Ok(8));
            drop((to, pair));
        }
    }
}

#[test]
#[ignore = "needs the model NIC: run `cargo xtask test mlx5`"]
fn a_kernels_channel_keeps_its_first_failure_when_the_nic_reports_another() {
    let rig = Rig::new(Hardware::default());
    let config = Config { timeout: Duration::from_millis(50), ..on(FAKE_GPU) };
    let Pair { to, peer, mut source, target: _target } = Pair::new(&rig, &config);
    let requests = rig.nic.requests.load(SeqCst);
    rig.nic.last_request.store(requests, SeqCst);
    // SAFETY: as in `assert_works`.
    let put = |_| unsafe {
        peal_device::put(peal_device::Thread, for_host(to.handle()), 0, for_host(source.handle()), 0, 100, 0, 0)
    };
    assert_eq!((0..20).try_for_each(put), Err(Status::TimedOut));
    source.deregister().unwrap();
    rig.nic.last_request.store(0, SeqCst);
    eventually(|| !peer.session.endpoint.poll_errors().unwrap().is_empty());
    let failure = peer.failure().unwrap().unwrap();
    assert!(failure.status == Status::TimedOut && failure.message.contains("PEAL_TIMEOUT"), "{failure:?}");
}

#[test]
#[ignore = "needs the model NIC: run `cargo xtask test mlx5`"]
fn a_region_serves_peers_on_this_path_and_on_a_proxys() {
    let rig = Rig::new(Hardware::default());
    rig.nic.placement_ns.store(0, SeqCst);
    let either = Config { mlx5: Mode::Try, tcp: Mode::No, peers: 2, ..on(CPU) };
    let (near, other) = (rig.open(&either).unwrap(), rig.open(&Config { mlx5: Mode::No, ..either.clone() }).unwrap());
    let pair = Pair::between(&near, &rig.open(&either).unwrap()).unwrap();
    let (peer, target) = (near.connect(&other.address()).unwrap(), other.alloc(LEN).unwrap());
    let to = peer.import(&target.key().unwrap()).unwrap();
    assert_eq!(to.path(), Path::Loopback);
    for (to, target) in [(&to, &target), (&pair.to, &pair.target)] {
        to.put_signal(8, &pair.source, 0, 1000, to, 0, crate::SignalOp::Set, 1, 0, PROMPT).unwrap();
        assert_eq!(target.wait_signal(0, Compare::Eq, 1, PATIENCE), Ok(1));
        assert_eq!(bytes(target, 8, 1000), pattern(1000, 0));
    }
}

#[test]
#[ignore = "needs the model NIC: run `cargo xtask test mlx5`"]
fn a_put_of_over_a_gibibyte_is_split() {
    const LONG: u64 = (1 << 30) + 4099;
    let rig = Rig::new(Hardware::default());
    let context = rig.open(&on(CPU)).unwrap();
    let (source, target) = (context.alloc(LONG).unwrap(), context.alloc(LONG).unwrap());
    let (peer, offsets) = (context.connect(&context.address()).unwrap(), [0, (1 << 30) - 50, LONG - 100]);
    offsets.iter().for_each(|&at| source.write(at, &pattern(100, at as usize)).unwrap());
    peer.import(&target.key().unwrap()).unwrap().put(0, &source, 0, LONG, 0, PROMPT).unwrap();
    peer.flush(0, 4 * PATIENCE).unwrap();
    offsets.iter().for_each(|&at| assert_eq!(bytes(&target, at, 100), pattern(100, at as usize)));
}

#[test]
#[ignore = "needs the model NIC: run `cargo xtask test mlx5`"]
fn a_list_longer_than_the_ring_completes_with_no_proxy() {
    let rig = Rig::new(Hardware::default());
    let Pair { to, peer, source, target } = &Pair::new(&rig, &on(FAKE_GPU));
    let element =
        |nth: u64| crate::HostElement { dst: to, dst_offset: nth * 7, src: source, src_offset: nth * 7, bytes: 7 };
    let list: Vec<_> = (0..30).map(element).collect();
    let posted = peer.put_list(&list, crate::ListOptions::default().no_immediate_completion()).unwrap();
    assert_eq!((posted.request.unwrap().wait(PATIENCE), peer.flush(0, PATIENCE)), (Ok(()), Ok(())));
    assert_eq!(bytes(target, 0, 211), [pattern(210, 0), vec![0]].concat());
}
