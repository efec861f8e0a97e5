use std::sync::mpsc::channel;

use super::*;

const IMPORTS: [&str; 3] = ["cuIpcOpenMemHandle", "cuMemImportFromShareableHandle", "cuMemPoolImportPointer"];

fn shareable(process: &Arc<Process>) -> [(FakeAllocation, Method); 5] {
    [
        (process.malloc(0, 5000), Method::LegacyIpc),
        (process.map_granules(&[FD; 3]), Method::VmmFd),
        (process.map_granules(&[FABRIC; 3]), Method::VmmFabric),
        (process.malloc_async(0, 5000, Sharing::Fd), Method::PoolFd),
        (process.malloc_async(0, 5000, Sharing::Fabric), Method::PoolFabric),
    ]
}

fn imports(process: &Process) -> usize {
    IMPORTS.iter().map(|call| process.count(call)).sum()
}

#[test]
fn a_pattern_through_an_interior_pointer_reaches_another_process() {
    let machine = machine(true);
    let (owner, importer) = (Rank::new(&machine, 0), machine.process());
    for (allocation, method) in shareable(&owner.process) {
        let (addr, len) = (allocation.addr + 7, allocation.len - 10);
        let offer = owner.offer(owner.register(addr, len).unwrap()).unwrap();
        for device in [0, 1] {
            let mapping = Rank::within(&importer, Some(device)).map(&offer).unwrap();
            assert_eq!((mapping.method(), mapping.same_gpu(), mapping.cpu_addr()), (Some(method), device == 0, None));
            let there = mapping.gpu_addr().unwrap();
            assert!(there != addr && [there, there + len - 1].iter().all(|&a| importer.kernel_may_access(device, a)));
            let pattern = &Vec::from_iter(device as u8..251).repeat(len as usize / 250 + 1)[..len as usize];
            poke(there, pattern);
            assert!(peek(addr, len) == pattern, "{method}");
            mapping.release().unwrap();
        }
    }
    let processes = [owner.process.clone(), importer];
    drop(owner);
    assert_clean(&machine, &processes);
}

#[test]
fn one_process_imports_nothing_and_another_gpu_is_given_access() {
    let owner = Rank::new(&machine(true), 0);
    let process = &owner.process;
    let ranks = [0, 1].map(|device| Rank::within(process, Some(device)));
    process.take_calls();
    let unshareable = [process.malloc_async(0, 8, Sharing::None), process.malloc_managed(8)];
    for allocation in shareable(process).into_iter().map(|(allocation, _)| allocation).chain(unshareable) {
        let offer = owner.offer(owner.register(allocation.addr + 1, allocation.len - 2).unwrap()).unwrap();
        for device in [0, 1, 1] {
            let mapping = ranks[device as usize].map(&offer).unwrap();
            assert_eq!((mapping.gpu_addr(), mapping.method()), (Some(allocation.addr + 1), None));
            assert!(
                process.kernel_may_access(device, allocation.addr + allocation.len - 2) && mapping.native_atomics()
            );
        }
    }
    assert_eq!(imports(process), 0);
}

#[test]
fn host_memory_is_mapped_for_gpus_and_cpus_in_any_process() {
    let machine = machine(false);
    let owner = Rank::within(&machine.process(), None);
    let file = SharedFile::default();
    let [_first, second] = [(); 2].map(|()| MemoryBlock::shared_host(&file, 10_000).unwrap());
    let offer = owner.offer(Registration::from_block(None, second).unwrap()).unwrap();
    let registration = &offer.registration;
    for (process, method) in [(owner.process.clone(), None), (machine.process(), Some(Method::SharedFile))] {
        for device in [None, Some(0)] {
            let mapping = Rank::within(&process, device).map(&offer).unwrap();
            let last = mapping.cpu_addr().unwrap() + 9999;
            assert_eq!((mapping.method(), mapping.native_atomics()), (method, device.is_none()));
            assert_eq!(mapping.gpu_addr(), device.and(mapping.cpu_addr()));
            assert_eq!(process.kernel_may_access(0, last), device.is_some());
            poke(registration.addr() + 9999, b"-");
            poke(last, b"x");
            assert_eq!(peek(registration.addr() + 9999, 1), b"x");
        }
        assert_eq!(process.leaks(), [""; 0]);
    }
}

#[test]
fn what_cannot_be_mapped_says_why_with_no_driver_call() {
    let machine = machine(false);
    let (owner, importer) = (Rank::new(&machine, 0), Rank::new(&machine, 0));
    let process = &owner.process;
    importer.process.take_calls();
    for (allocation, why) in [
        (process.malloc_async(0, 8, Sharing::None), "the default cudaMallocAsync pool never can"),
        (process.malloc_async(0, 8, Sharing::Fabric), "NOT_PERMITTED"),
        (process.map_granules(&[FD, Some((0, Sharing::None))]), "neither fabric nor POSIX fd"),
        (process.malloc_managed(8), "managed memory"),
        (process.malloc_pinned(8), "peal_alloc"),
    ] {
        assert_fails(importer.map(&owner.offer_whole(&allocation)), Status::NotMapped, why);
    }
    let allocation = process.map_granules(&[FD, FD]);
    let mut offer = owner.offer_whole(&allocation);
    for process in [process, &importer.process] {
        assert_fails(Rank::within(process, None).map(&offer), Status::NotMapped, "this context has no GPU");
    }
    assert_fails(importer.map_with(&offer, None), Status::NotMapped, "no Unix socket reaches its owner");
    offer.key.length += 1;
    assert_fails(importer.map(&offer), Status::BadKey, "leaves its allocation");
    assert_eq!(importer.process.take_calls(), [""; 0]);
}

#[test]
fn a_file_that_is_short_or_can_shrink_is_not_mapped() {
    let machine = machine(false);
    let (owner, importer) = (Rank::within(&machine.process(), None), Rank::within(&machine.process(), None));
    let offer = owner.offer(host_region(1)).unwrap();
    let unsealed = std::fs::File::open(std::env::current_exe().unwrap()).unwrap();
    for fd in [shared_file::create().unwrap(), unsealed] {
        assert_fails(importer.map_with(&offer, Some(fd.into())), Status::System, "not sealed memory of 1 bytes");
    }
}

#[test]
fn only_fabric_handles_cross_hosts() {
    let machine = machine(true);
    let (owner, importer) = (Rank::new(&machine, 0), Rank::new(&machine.neighbour(), 0));
    for (allocation, method) in shareable(&owner.process) {
        let mapped = importer.map(&owner.offer_whole(&allocation));
        match method {
            Method::VmmFabric | Method::PoolFabric => assert!(!mapped.unwrap().same_gpu()),
            _ => assert_fails(mapped, Status::NotMapped, "another host"),
        }
    }
}

#[test]
fn gpus_that_do_not_reach_each_other_say_so() {
    let machine = Machine::new(Hardware { devices: 2, peer_access: false, ..Hardware::default() });
    let owner = Rank::new(&machine, 0);
    let allocation = owner.process.malloc(0, 8);
    let offer = owner.offer_whole(&allocation);
    assert_fails(Rank::within(&owner.process, Some(1)).map(&offer), Status::Unsupported, "no peer access");
    assert_fails(Rank::new(&machine, 1).map(&offer), Status::Unsupported, "PEER_ACCESS_UNSUPPORTED");
}

#[test]
fn atomics_on_a_hidden_gpu_are_native_if_nvml_says_so() {
    for (native_atomics, nvml_failures, expected) in [(true, 0, true), (false, 0, false), (true, 1, false)] {
        let machine = Machine::new(Hardware { devices: 3, native_atomics, ..Hardware::default() });
        let owner = Rank::within(&machine.process_seeing(&[1]), Some(0));
        let allocation = owner.process.malloc(0, 8);
        // The importer is on the first GPU that it sees.
        for (visible, same_gpu, is_native, asks) in
            [(&[2][..], false, expected, 1), (&[2, 1], false, native_atomics, 0), (&[1, 0], true, true, 0)]
        {
            let importer = Rank::within(&machine.process_seeing(visible), Some(0));
            importer.process.fail("nvmlDeviceGetP2PStatus", nvml_failures, Code::NOT_FOUND);
            let mapping = importer.map(&owner.offer_whole(&allocation)).unwrap();
            let asked = importer.process.count("nvmlDeviceGetP2PStatus");
            assert_eq!((mapping.same_gpu(), mapping.native_atomics(), asked), (same_gpu, is_native, asks));
        }
    }
}

#[test]
fn fabric_memory_is_mapped_by_descriptor_where_its_fabric_handle_fails_at_either_end() {
    for (at_owner, call) in [(true, "cuMemExportToShareableHandle"), (false, IMPORTS[1])] {
        let machine = machine(true);
        let (owner, importer) = (Rank::new(&machine, 0), Rank::new(&machine, 1));
        let block = MemoryBlock::device(owner.gpu(), 5, 1, Mode::Yes).unwrap();
        poke(block.addr(), b"hello");
        (if at_owner { &owner } else { &importer }).process.fail(call, 1, Code::NOT_PERMITTED);
        let offer = owner.offer(Registration::from_block(owner.gpu.as_ref(), block).unwrap()).unwrap();
        assert_eq!(offer.key.share.handles.method(), Ok(if at_owner { Method::VmmFd } else { Method::VmmFabric }));
        assert_eq!(peek(importer.map(&offer).unwrap().gpu_addr().unwrap(), 5), b"hello");
        assert!(!owner.process.clear_faults() && !importer.process.clear_faults());
    }
}

#[test]
fn memory_for_other_namespaces_is_vmm_and_mapped_by_descriptor() {
    let machine = machine(false);
    let (owner, importer) = (Rank::new(&machine, 0), Rank::new(&machine, 0));
    owner.gpu().allocate_for_other_namespaces();
    let block = MemoryBlock::device(owner.gpu(), 5, 1, Mode::Try).unwrap();
    assert!(matches!(block.backing(), Backing::Vmm { why } if why.contains("IMEX")) && owner.gpu().has_sync_memops());
    let offer = owner.offer(Registration::from_block(owner.gpu.as_ref(), block).unwrap()).unwrap();
    assert_eq!(importer.map(&offer).unwrap().method(), Some(Method::VmmFd));
}

#[test]
fn a_peers_memory_of_every_kind_is_unmapped_only_after_running_kernels() {
    let machine = machine(true);
    let (owner, importer) = (Rank::new(&machine, 0), Rank::new(&machine, 0));
    for (allocation, method) in shareable(&owner.process) {
        let mapping = importer.map(&owner.offer_whole(&allocation)).unwrap();
        importer.process.take_calls();
        mapping.release().unwrap();
        let (early, all) = (importer.process.calls_before_waiting(), importer.process.take_calls());
        assert!(early.len() < all.len() && !early.contains(&"cuMemUnmap"), "{method}: {all:?}");
        assert_eq!(all.contains(&"cuModuleUnload"), method != Method::LegacyIpc, "{method}");
    }
}

#[test]
fn a_cached_mapping_waits_for_kernels_at_its_release_and_not_when_it_is_revoked() {
    let machine = machine(false);
    let (owner, importer) = (Rank::new(&machine, 0), Rank::new(&machine, 0));
    let (allocation, _connection) = (owner.process.map_granules(&[FD]), importer.mapper.connect(owner.me));
    let offer = owner.offer_whole(&allocation);
    drop(importer.map(&offer).unwrap());
    assert_eq!(["cuModuleUnload", "cuMemUnmap"].map(|call| importer.process.count(call)), [1, 0]);
    importer.process.set_kernel_running(true);
    assert_eq!(importer.mapper.evict(&offer.key), Ok(Eviction::Closed));
    assert_eq!((importer.process.count("cuMemUnmap"), machine.violations()), (1, vec![]));
}

#[test]
fn a_failed_import_waits_for_no_kernel() {
    let machine = Machine::new(Hardware { devices: 2, peer_access: false, ..Hardware::default() });
    let (owner, importer) = (Rank::new(&machine, 0), Rank::new(&machine, 1));
    let allocation = owner.process.map_granules(&[FD; 2]);
    importer.process.set_kernel_running(true);
    assert_fails(importer.map(&owner.offer_whole(&allocation)), Status::Unsupported, "cuMemSetAccess");
    assert_eq!(machine.violations(), [""; 0]);
}

#[test]
fn only_a_permanent_failure_is_remembered() {
    let machine = machine(true);
    let (owner, importer) = (Rank::new(&machine, 0), Rank::new(&machine, 0));
    let allocations = [[FABRIC], [FABRIC], [FD]].map(|granules| owner.process.map_granules(&granules));
    let [first, second, by_fd] = allocations.each_ref().map(|allocation| owner.offer_whole(allocation));
    let connection = importer.mapper.connect(owner.me);
    importer.process.take_calls();
    importer.process.fail(IMPORTS[1], 1, Code::OUT_OF_MEMORY);
    importer.process.fail(IMPORTS[1], 1, Code::NOT_PERMITTED);
    assert_fails(importer.map(&first), Status::OutOfMemory, IMPORTS[1]);
    assert_fails(importer.map(&first), Status::NotMapped, "IMEX");
    assert_fails(importer.map(&second), Status::NotMapped, "IMEX");
    assert_eq!(imports(&importer.process), 2);
    importer.map(&by_fd).unwrap();
    connection.close().unwrap();
    importer.map(&second).unwrap();
}

#[test]
fn revoking_closes_the_idle_mapping_before_the_owner_frees() {
    for evict in [true, false] {
        let machine = machine(true);
        let (owner, importer) = (Rank::new(&machine, 0), Rank::new(&machine, 0));
        let connection = importer.mapper.connect(owner.me);
        for (allocation, _) in shareable(&owner.process) {
            let offer = owner.offer_whole(&allocation);
            drop([importer.map(&offer).unwrap(), importer.map(&offer).unwrap()]);
            if evict {
                assert_eq!(importer.mapper.evict(&offer.key), Ok(Eviction::Closed));
            }
        }
        assert_eq!((connection.stats().misses, connection.stats().hits), (5, 5));
        assert_eq!((machine.violations().is_empty(), machine.bytes_in_use() == 0), (evict, evict));
    }
}

#[test]
fn regions_of_one_allocation_share_a_mapping_that_closes_with_the_last() {
    let machine = machine(false);
    let (owner, importer) = (Rank::new(&machine, 0), Rank::new(&machine, 0));
    let _connection = importer.mapper.connect(owner.me);
    let allocation = owner.process.malloc(0, 1000);
    let offers = [0, 600].map(|offset| owner.offer(owner.register(allocation.addr + offset, 400).unwrap()).unwrap());
    let [low, high] = offers.each_ref().map(|offer| importer.map(offer).unwrap());
    assert_eq!((high.gpu_addr().unwrap() - low.gpu_addr().unwrap(), imports(&importer.process)), (600, 1));
    drop(low);
    assert_eq!(importer.mapper.evict(&offers[0].key), Ok(Eviction::Busy));
    assert!(importer.process.kernel_may_access(0, high.gpu_addr().unwrap()));
    importer.process.fail("cuIpcCloseMemHandle", 1, Code::UNKNOWN);
    assert_fails(high.release(), Status::Driver, "cuIpcCloseMemHandle");
}

#[test]
fn a_reused_address_is_imported_anew() {
    let machine = machine(false);
    let (owner, importer) = (Rank::new(&machine, 0), Rank::new(&machine, 0));
    let _connection = importer.mapper.connect(owner.me);
    let addresses = [b"old", b"new"].map(|bytes| {
        let allocation = owner.process.malloc(0, 3);
        poke(allocation.addr, bytes);
        let mapping = importer.map(&owner.offer_whole(&allocation)).unwrap();
        assert_eq!(peek(mapping.gpu_addr().unwrap(), 3), bytes);
        allocation.addr
    });
    assert_eq!((addresses[0], importer.process.count("cuIpcCloseMemHandle")), (addresses[1], 1));
}

#[test]
fn two_contexts_on_one_gpu_open_one_handle_independently() {
    let machine = machine(false);
    let (owner, process) = (Rank::new(&machine, 0), machine.process());
    let allocation = owner.process.malloc(0, 8);
    let [first, second] =
        [(); 2].map(|()| Rank::within(&process, Some(0)).map(&owner.offer_whole(&allocation)).unwrap());
    first.release().unwrap();
    assert!(process.kernel_may_access(0, second.gpu_addr().unwrap()));
    second.release().unwrap();
    assert_eq!(process.leaks(), [""; 0]);
}

#[test]
fn the_last_connection_to_a_process_closes_its_idle_mappings() {
    let machine = machine(false);
    let (owner, importer) = (Rank::new(&machine, 0), Rank::new(&machine, 0));
    let [first, second] = [0, 1].map(|context| importer.mapper.connect(owner.process.identity(context)));
    let allocations = [(); 2].map(|()| owner.process.malloc(0, 8));
    let [idle, busy] = allocations.each_ref().map(|allocation| importer.map(&owner.offer_whole(allocation)).unwrap());
    let closed = || importer.process.count("cuIpcCloseMemHandle");
    drop(idle);
    assert_eq!((first.close(), closed()), (Ok(()), 0));
    assert_eq!((second.close(), closed()), (Ok(()), 1));
    assert_eq!((busy.release(), closed()), (Ok(()), 2));
}

#[test]
fn already_mapped_closes_idle_mappings_and_never_busy_ones() {
    for (refusals, closed, works) in [(1, 0, true), (2, 1, true), (3, 1, false)] {
        let machine = machine(false);
        let (owner, importer) = (Rank::new(&machine, 0), Rank::new(&machine, 0));
        let _connection = importer.mapper.connect(owner.me);
        let allocations = [(); 3].map(|()| owner.process.malloc(0, 8));
        let [idle, busy, new] = allocations.each_ref().map(|allocation| owner.offer_whole(allocation));
        importer.map(&idle).unwrap();
        let busy = importer.map(&busy).unwrap();
        importer.process.fail(IMPORTS[0], refusals, Code::ALREADY_MAPPED);
        assert_eq!((importer.map(&new).is_ok(), importer.process.count("cuIpcCloseMemHandle")), (works, closed));
        assert!(importer.process.kernel_may_access(0, busy.gpu_addr().unwrap()));
        importer.map(&new).unwrap();
    }
}

#[test]
fn a_pool_is_imported_once_for_each_device_and_destroyed_last() {
    let machine = machine(false);
    let (owner, process) = (Rank::new(&machine, 0), machine.process());
    let pool = Pool::on(owner.gpu(), &PoolOptions { sharing: Sharing::Fd, ..Default::default() }).unwrap();
    let offers = [(); 2].map(|()| owner.offer(owner.register(pool.alloc_blocking(8).unwrap(), 8).unwrap()).unwrap());
    for device in [0, 1] {
        let importer = Rank::within(&process, Some(device));
        let connection = importer.mapper.connect(owner.me);
        process.take_calls();
        for offer in &offers {
            assert!(process.kernel_may_access(device, importer.map(offer).unwrap().gpu_addr().unwrap()));
        }
        let calls = ["cuMemPoolImportFromShareableHandle", "cuMemPoolSetAccess", "cuMemPoolImportPointer"];
        assert_eq!(calls.map(|call| process.count(call)), [1, 1, 2]);
        process.fail("cuMemPoolDestroy", 1, Code::UNKNOWN);
        assert_fails(connection.close(), Status::Driver, "cuMemPoolDestroy");
    }
    assert_eq!((process.leaks(), machine.violations()), (vec![], vec![]));
}

#[test]
fn a_slow_import_holds_up_no_other() {
    let machine = machine(false);
    let [slow_peer, other_peer, importer] = [(); 3].map(|()| Rank::new(&machine, 0));
    let _connections = [slow_peer.me, other_peer.me].map(|peer| importer.mapper.connect(peer));
    let slow = slow_peer.process.malloc_async(0, 8, Sharing::Fd);
    let ((entered, has_entered), (finish, finished)) = (channel(), channel());
    let finished = Mutex::new(finished);
    importer.process.on_call("cuMemPoolImportFromShareableHandle", move || {
        entered.send(()).unwrap();
        finished.lock().recv_timeout(Duration::from_secs(60)).unwrap()
    });
    std::thread::scope(|scope| {
        scope.spawn(|| importer.map(&slow_peer.offer_whole(&slow)).unwrap());
        has_entered.recv().unwrap();
        for peer in [&slow_peer, &other_peer] {
            let allocation = peer.process.malloc(0, 8);
            importer.map(&peer.offer_whole(&allocation)).unwrap();
        }
        finish.send(()).unwrap();
    });
}
