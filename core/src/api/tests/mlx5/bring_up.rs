//! Making and connecting queue pairs, and failing to.

use super::*;
use crate::Backing;
use crate::sys::cuda::Code;
use crate::sys::cuda::fake::GRANULE;

#[test]
#[ignore = "needs the model NIC: run `cargo xtask test mlx5`"]
fn infiniband_and_roce_both_connect() {
    let roce = format!("RoCE over IPv4, GID 1 ({})", std::net::Ipv4Addr::from(10 << 24 | std::process::id()));
    for (is_infiniband, network) in [(1, "InfiniBand, LID 42, partition index 1, ooo_sl_mask 0x0"), (0, &roce)] {
        let rig = Rig::new(Hardware::default());
        rig.nic.is_infiniband.store(is_infiniband, SeqCst);
        let pair = Pair::new(&rig, &on(CPU));
        let expected = format!("mlx5_0 port 1, {network}; rings in host memory");
        assert_eq!(pair.peer.context.describe_path(Path::Mlx5), Ok(expected));
        pair.assert_works();
        Pair::new(&rig, &by(Path::Verbs, CPU)).assert_works();
    }
}

#[test]
#[ignore = "needs the model NIC: run `cargo xtask test mlx5`"]
fn a_limited_partition_is_taken_only_if_it_is_named() {
    let rig = Rig::new(Hardware::default());
    rig.nic.is_infiniband.store(1, SeqCst);
    let open = |index| rig.open(&Config { pkey_index: Some(index), peer_timeout: Duration::from_secs(1), ..on(CPU) });
    let limited = open(0).unwrap();
    assert_eq!(limited.connect(&limited.address()).unwrap_err().status(), Status::Unreachable);
    assert!(open(2).unwrap_err().to_string().contains("no partition key at index 2"));
}

#[test]
#[ignore = "needs the model NIC: run `cargo xtask test mlx5`"]
fn the_traffic_class_of_the_port_is_the_default() {
    for path in NIC_PATHS {
        for (nic, traffic_class, asked) in [("mlx5_0", 0, 0), ("mlx5_1", 0, 104), ("mlx5_1", 32, 32)] {
            let rig = Rig::new(Hardware::default());
            Pair::new(&rig, &Config { nic: Some(nic.into()), traffic_class, ..by(path, CPU) }).assert_works();
            assert_eq!(rig.nic.traffic_class.load(SeqCst), asked, "{path} on {nic}");
        }
    }
}

#[test]
#[ignore = "needs the model NIC: run `cargo xtask test mlx5`"]
fn the_channels_of_a_bond_take_all_its_links() {
    for (is_bonded, links) in [(0, 0), (1, 0b110)] {
        let rig = Rig::new(Hardware::default());
        rig.nic.is_bonded.store(is_bonded, SeqCst);
        Pair::new(&rig, &on(CPU)).assert_works();
        assert_eq!(rig.nic.bond_links_used.load(SeqCst), links);
    }
}

#[test]
#[ignore = "needs the model NIC: run `cargo xtask test mlx5`"]
fn the_service_level_and_the_traffic_class_reach_the_firmware() {
    for (is_infiniband, needs_global_route, expected) in [(0, 0, [5, 104, 1]), (1, 0, [5, 0, 0]), (1, 1, [5, 104, 1])] {
        let rig = Rig::new(Hardware::default());
        rig.nic.is_infiniband.store(is_infiniband, SeqCst);
        rig.nic.needs_global_route.store(needs_global_route, SeqCst);
        Pair::new(&rig, &Config { service_level: 5, traffic_class: 104, ..on(CPU) }).assert_works();
        let asked = [&rig.nic.service_level, &rig.nic.traffic_class, &rig.nic.has_global_route];
        assert_eq!(asked.map(|field| field.load(SeqCst)), expected);
    }
}

#[test]
#[ignore = "needs the model NIC: run `cargo xtask test mlx5`"]
fn by_default_it_is_taken_to_a_peer_that_may_have_peers_on_other_hosts() {
    let rig = Rig::new(Hardware::default());
    for (listen, path) in [("127.0.0.2", Path::Mlx5), ("127.0.0.1", Path::Loopback)] {
        let mut config = Config { device: CPU, ..Config::default() };
        config.set("listen", listen).unwrap();
        let context = rig.open(&config).unwrap();
        let peer = context.connect(&context.address()).unwrap();
        assert_eq!(peer.path(), path);
        assert_eq!(peer.why_not(Path::Mlx5).is_some_and(|why| why.contains("only on this host")), path != Path::Mlx5);
    }
}

#[test]
#[ignore = "needs the model NIC: run `cargo xtask test mlx5`"]
fn every_backing_goes_with_every_registration() {
    let modes = [Mode::No, Mode::Try, Mode::Yes];
    for (fabric, dma_buf) in modes.into_iter().flat_map(|fabric| modes.map(|dma_buf| (fabric, dma_buf))) {
        for (imex, takes_dma_buf) in [(false, false), (false, true), (true, false), (true, true)] {
            let rig = Rig::new(Hardware { imex, ..Hardware::default() }).with_peer_memory(Refused::Nothing);
            rig.nic.lacks_dma_buf.store((!takes_dma_buf).into(), SeqCst);
            let case = format!("fabric {fabric:?} with IMEX {imex}, dma-buf {dma_buf:?} taken {takes_dma_buf}");
            let opened = rig.open(&Config { fabric, dma_buf, ..on(FAKE_GPU) });
            let must_fail = fabric == Mode::Yes && !imex || dma_buf == Mode::Yes && !takes_dma_buf;
            assert_eq!(opened.is_err(), must_fail, "{case}: {opened:?}");
            let Ok(context) = opened else { continue };
            let told = context.describe_path(Path::Mlx5).unwrap();
            assert_eq!(told.contains("rings in fabric GPU memory"), imex && fabric != Mode::No, "{case}: {told}");
            assert_eq!(told.contains(" by dma-buf"), takes_dma_buf && dma_buf != Mode::No, "{case}: {told}");
            Pair::between(&context, &context).unwrap().assert_works();
        }
    }
}

#[test]
#[ignore = "needs the model NIC: run `cargo xtask test mlx5`"]
fn refused_fabric_memory_is_retried_as_plain_only_under_try() {
    for (refused, call) in [(Refused::Rings, "mlx5dv_devx_umem_reg_ex"), (Refused::Anything, "ibv_reg_mr")] {
        let rig = Rig::new(Hardware { imex: true, ..Hardware::default() }).with_peer_memory(refused);
        let why = rig.open(&Config { fabric: Mode::Yes, ..on(FAKE_GPU) }).unwrap_err().to_string();
        assert!(why.contains(call), "{why}");
        let pair = Pair::new(&rig, &on(FAKE_GPU));
        let told = pair.peer.context.describe_path(Path::Mlx5).unwrap();
        assert!(told.contains("rings in plain GPU memory (the NIC refused fabric memory"), "{told}");
        match pair.target.backing().unwrap() {
            Backing::Plain { why } => assert!(refused == Refused::Anything && why.contains(call), "{why}"),
            other => assert!(refused == Refused::Rings && *other == Backing::Fabric),
        }
        pair.assert_works();
    }
}

#[test]
#[ignore = "needs the model NIC: run `cargo xtask test mlx5`"]
fn a_cpu_thread_rings_where_the_gpu_may_not() {
    let rig = Rig::new(Hardware::default());
    let told = |config: &Config| {
        let context = rig.open(config)?;
        Pair::between(&context, &context)?.assert_works();
        context.describe_path(Path::Mlx5)
    };
    assert!(told(&on(FAKE_GPU)).unwrap().ends_with("the GPU rings the doorbell"));
    let turned_off = told(&Config { gpu_doorbell: Mode::No, ..on(FAKE_GPU) }).unwrap();
    assert!(turned_off.ends_with("a CPU thread rings the doorbell (PEAL_GPU_DOORBELL is no)"), "{turned_off}");

    rig.process.fail("cuMemHostRegister", 2, Code::NOT_PERMITTED);
    let refused = told(&on(FAKE_GPU)).unwrap();
    assert!(refused.contains("a CPU thread rings") && refused.contains("PeerMappingOverride=1"), "{refused}");
    let required = told(&Config { gpu_doorbell: Mode::Yes, ..on(FAKE_GPU) }).unwrap_err().to_string();
    assert!(required.contains("PEAL_GPU_DOORBELL is yes") && required.contains("PeerMappingOverride=1"), "{required}");
}

#[test]
#[ignore = "needs the model NIC: run `cargo xtask test mlx5`"]
fn a_cpu_thread_rings_where_a_kernels_doorbell_is_not_heard() {
    let rig = Rig::new(Hardware::default());
    rig.process.define_kernel("peal_probe_doorbell", |_| {});
    let context = rig.open(&Config { mlx5: Mode::Try, tcp: Mode::No, ..on(FAKE_GPU) }).unwrap();
    Pair::between(&context, &context).unwrap().assert_works();
    let told = context.describe_path(Path::Mlx5).unwrap();
    assert!(told.contains("a CPU thread rings the doorbell (mlx5_0 did not hear a kernel's doorbell"), "{told}");
    let required = Config { gpu_doorbell: Mode::Yes, connect_timeout: Duration::from_millis(50), ..on(FAKE_GPU) };
    assert!(rig.open(&required).unwrap_err().to_string().contains("did not hear"));
}

#[test]
#[ignore = "needs the model NIC: run `cargo xtask test mlx5`"]
fn a_failure_of_the_nic_at_any_step_leaves_nothing_behind() {
    let (rig, mut errors) = (Rig::new(Hardware::default()), String::new());
    let config = Config {
        channels: 1,
        nic: Some("mlx5_0".into()),
        relaxed_ordering: Mode::Yes,
        dma_buf: Mode::Yes,
        gpu_doorbell: Mode::No,
        ..on(FAKE_GPU)
    };
    for step in 1.. {
        rig.nic.failing_call.store(step, SeqCst);
        let outcome = rig.open(&config).and_then(|context| Pair::between(&context, &context));
        let was_reached = rig.nic.failing_call.swap(0, SeqCst) == 0;
        match outcome {
            // libmlx5 recovers from one failure itself: it asks twice for the UAR.
            Ok(pair) => assert!(step == 1 || !was_reached, "step {step} failed unnoticed on {:?}", pair.peer),
            Err(error) if was_reached => errors += &error.to_string(),
            Err(error) => panic!("{error}"),
        }
        rig.assert_nothing_is_left();
        if !was_reached {
            break;
        }
    }
    let steps = "QUERY_HCA_CAP ibv_alloc_pd ibv_reg_mr ibv_reg_dmabuf_mr query_eqn umem_reg CREATE_CQ \
                 CREATE_QP ibv_create_ah RST2INIT_QP INIT2RTR_QP RTR2RTS_QP 0xbad5eed";
    steps.split(' ').for_each(|step| assert!(errors.contains(step), "no error names {step}: {errors}"));
}

#[test]
#[ignore = "needs the model NIC: run `cargo xtask test mlx5`"]
fn a_nic_with_no_doorbell_left_is_refused() {
    let rig = Rig::new(Hardware::default());
    rig.nic.lacks_uars.store(1, SeqCst);
    let why = rig.open(&on(FAKE_GPU)).unwrap_err().to_string();
    assert!(why.contains("mlx5dv_devx_alloc_uar"), "{why}");
}

#[test]
#[ignore = "needs the model NIC: run `cargo xtask test mlx5`"]
fn queue_pairs_that_cannot_be_reset_are_destroyed_and_never_used_again() {
    const TO_RST_QP: u64 = 0x50a;
    let rig = Rig::new(Hardware::default());
    let (near, far) = (rig.open(&on(CPU)).unwrap(), rig.open(&on(CPU)).unwrap());
    let (peer, before) = (near.connect(&far.address()).unwrap(), rig.nic.live_objects.load(SeqCst));
    rig.nic.refused_command.store(TO_RST_QP, SeqCst);
    peer.disconnect().unwrap();
    // Two channels and the keepalive each have a QP and a CQ, and the keepalive has its ring. The other end has three QPs,
    // one CQ and their rings.
    eventually(|| rig.nic.live_objects.load(SeqCst) == before - 12);
    let why = near.connect(&far.address()).unwrap_err().to_string();
    assert!(why.contains("could not be reset"), "{why}");
}

#[test]
#[ignore = "needs the model NIC: run `cargo xtask test mlx5`"]
fn a_nic_with_only_real_time_stamps_takes_the_queue_pairs() {
    for is_infiniband in [0, 1] {
        let rig = Rig::new(Hardware::default());
        rig.nic.is_infiniband.store(is_infiniband, SeqCst);
        rig.nic.has_only_real_time_stamps.store(1, SeqCst);
        Pair::new(&rig, &on(CPU)).assert_works();
    }
}

#[test]
#[ignore = "needs the model NIC: run `cargo xtask test mlx5`"]
fn a_failure_of_the_driver_at_any_step_leaves_nothing_behind() {
    let rig = Rig::new(Hardware { imex: true, ..Hardware::default() });
    for step in 0.. {
        rig.process.fail_after(step, Code::OUT_OF_MEMORY);
        let outcome = rig.open(&Config { channels: 1, ..on(FAKE_GPU) });
        let was_reached = !rig.process.clear_faults();
        assert!(was_reached || outcome.is_ok() && step > 50, "step {step}: {outcome:?}");
        drop(outcome);
        rig.assert_nothing_is_left();
        if !was_reached {
            break;
        }
    }
}

#[test]
#[ignore = "needs the model NIC: run `cargo xtask test mlx5`"]
fn many_queue_pairs_take_their_summed_size_and_at_most_one_granule_more() {
    let rig = Rig::new(Hardware { imex: true, ..Hardware::default() });
    let used = |mlx5| {
        let _context = rig.open(&Config { mlx5, peers: 16, channels: 16, queue_depth: 1024, ..on(FAKE_GPU) }).unwrap();
        rig.machine.bytes_in_use()
    };
    // The flush buffer's page, which `verbs` shares, is an allocation of its own.
    let (summed, taken) = (256 * (1024 * 64 + 4096), used(Mode::Yes) - used(Mode::No) - GRANULE);
    assert!((summed..=summed + GRANULE).contains(&taken), "{taken} bytes for {summed}");
}

#[test]
#[ignore = "needs the model NIC: run `cargo xtask test mlx5`"]
fn a_nic_with_big_endian_atomics_is_passed_over() {
    let rig = Rig::new(Hardware::default());
    rig.nic.has_big_endian_atomics.store(1, SeqCst);
    assert!(rig.open(&on(CPU)).unwrap_err().to_string().contains("mlx5_0: its atomics are big-endian"));
    let context = rig.open(&Config { mlx5: Mode::Try, ..on(CPU) }).unwrap();
    let peer = context.connect(&context.address()).unwrap();
    assert_eq!(peer.path(), Path::Loopback);
    assert!(peer.why_not(Path::Mlx5).unwrap().contains("big-endian"));
}

#[test]
#[ignore = "needs the model NIC: run `cargo xtask test mlx5`"]
fn a_nic_that_does_not_answer_is_found_at_connect() {
    let rig = Rig::new(Hardware::default());
    let brief = Config { peer_timeout: Duration::from_secs(1), ..on(CPU) };
    let (near, far) = (rig.open(&brief).unwrap(), rig.open(&Config { peers: 2, ..on(CPU) }).unwrap());
    rig.nic.is_silent.store(1, SeqCst);
    let error = near.connect(&far.address()).unwrap_err();
    assert!(error.status() == Status::Unreachable && error.to_string().contains("no answer in 2.0s"), "{error}");
    rig.nic.is_silent.store(0, SeqCst);
    Pair::between(&near, &far).unwrap().assert_works();
}

#[test]
#[ignore = "needs the model NIC: run `cargo xtask test mlx5`"]
fn the_probe_and_the_self_test_report_the_nic() {
    let rig = Rig::new(Hardware::default());
    let found = crate::probe_path(Path::Mlx5, &on(CPU));
    assert!(found.available && found.detail.contains("mlx5_0 port 1"), "{found:?}");
    let rows = crate::api::self_test(&Config { device: CPU, ..Config::default() }).unwrap();
    assert_eq!(
        Vec::from_iter(rows.iter().map(|row| (row.name, row.available))),
        [("mlx5", true), ("verbs", true)].repeat(2)
    );
    rig.nic.has_big_endian_atomics.store(1, SeqCst);
    assert!(
        !crate::probe_path(Path::Mlx5, &on(CPU)).available && !crate::api::self_test(&on(CPU)).unwrap()[0].available
    );
}

#[test]
#[ignore = "needs the model NIC: run `cargo xtask test mlx5`"]
fn the_self_tests_kernels_add_and_set_on_both_connections() {
    use peal_device::Thread;
    use peal_device::internals::stream::StreamPut;
    let (rig, ops) = (Rig::new(Hardware::default()), Arc::new(Mutex::new(Vec::new())));
    rig.nic.placement_ns.store(100_000, SeqCst);
    let seen = ops.clone();
    // SAFETY: that is the kernel's first parameter, and all that it leads to is this process's memory.
    rig.process.define_kernel("peal_run_put", |arguments| unsafe {
        let StreamPut { dst, dst_offset, src, src_offset, bytes, channel, .. } =
            arguments[0].cast::<StreamPut>().read();
        peal_device::put(Thread, for_host(dst), dst_offset, for_host(src), src_offset, bytes, channel, 0).unwrap();
    });
    // SAFETY: as above.
    rig.process.define_kernel("peal_run_put_signal", move |arguments| unsafe {
        let StreamPut { bytes, signal, signal_offset, value, op, channel, .. } =
            arguments[0].cast::<StreamPut>().read();
        assert_eq!(bytes, 0, "a NIC reads the source in place, so the data goes by the other kernel");
        let update = if op == crate::SignalOp::Set { peal_device::signal_set } else { peal_device::signal_add };
        update(Thread, for_host(signal), signal_offset, value, channel, 0).unwrap();
        seen.lock().unwrap().push(op);
    });
    let report = crate::api::self_test::exercise(&rig.open(&on(FAKE_GPU)).unwrap()).unwrap();
    assert!(report.contains("kernels' puts with signal work"), "{report}");
    let ops = ops.lock().unwrap();
    assert_eq!((ops.len(), ops.iter().filter(|&&op| op == crate::SignalOp::Set).count()), (32, 2));
}

#[test]
#[ignore = "needs the model NIC: run `cargo xtask test mlx5`"]
fn queue_pairs_are_made_only_for_the_peers_and_the_path_that_are_used() {
    let rig = Rig::new(Hardware::default());
    let made = || (rig.nic.queue_pairs.swap(0, SeqCst), rig.nic.verbs_queue_pairs.swap(0, SeqCst));
    let open = |device, listen: &str| {
        let either = Config { mlx5: Mode::Try, verbs: Mode::Try, listen: Some(listen.into()), ..on(device) };
        rig.open(&Config { peers: 100, ..either }).unwrap()
    };
    let alone = open(FAKE_GPU, "127.0.0.1");
    assert_eq!(alone.connect(&alone.address()).unwrap().path(), Path::Loopback);
    assert_eq!(made(), (0, 0));
    // Each side has two channels, and there is a keepalive. A GPU's first connect probes its doorbell.
    for (device, each_end, probe) in [(CPU, 3, 0), (FAKE_GPU, 5, 1)] {
        let (near, far) = (open(device, "127.0.0.2"), open(device, "127.0.0.2"));
        assert_eq!(made(), (0, 0));
        let _peers: Vec<_> = (0..20).map(|_| near.connect(&far.address()).unwrap()).collect();
        assert_eq!(made(), (20 * 2 * each_end + probe, 0));
        Pair::between(&near, &far).unwrap().assert_works();
        made();
    }
}

#[test]
#[ignore = "needs the model NIC: run `cargo xtask test mlx5`"]
fn no_connect_times_out_behind_others_that_a_slow_nic_is_accepting() {
    let rig = Rig::new(Hardware::default());
    let config = Config { channels: 1, peers: 24, connect_timeout: Duration::from_millis(1500), ..on(CPU) };
    let (far, callers) = (rig.open(&config).unwrap(), Vec::from_iter((0..24).map(|_| rig.open(&config).unwrap())));
    // Each then has its own queue pairs, so that the commands are the acceptor's.
    callers.iter().for_each(|near| drop(near.connect(&near.address()).unwrap()));
    rig.nic.command_ns.store(8_000_000, SeqCst);
    let started = std::time::Instant::now();
    let peers: Vec<_> = std::thread::scope(|scope| {
        let threads = Vec::from_iter(callers.iter().map(|near| scope.spawn(|| near.connect(&far.address()))));
        threads.into_iter().map(|thread| thread.join().unwrap().unwrap()).collect()
    });
    rig.nic.command_ns.store(0, SeqCst);
    assert!(started.elapsed() > config.connect_timeout && peers.iter().all(|peer| peer.path() == Path::Mlx5));
}

#[test]
#[ignore = "needs the model NIC: run `cargo xtask test mlx5`"]
fn a_peer_with_more_channels_is_accepted_with_no_call_of_the_driver() {
    let rig = Rig::new(Hardware::default());
    let (near, far) = (rig.open(&Config { channels: 20, ..on(CPU) }).unwrap(), rig.open(&on(FAKE_GPU)).unwrap());
    let target = far.alloc(8).unwrap();
    rig.process.take_calls();
    let peer = near.connect(&far.address()).unwrap();
    assert_eq!((peer.path(), rig.process.take_calls()), (Path::Mlx5, vec![]));
    assert_eq!(peer.import(&target.key().unwrap()).unwrap().fetch_add(0, 1, 19), Ok(0));
}
