use super::*;

#[test]
fn interior_pointers_of_every_kind_are_classified_while_a_kernel_runs() {
    let machine = machine(false);
    let rank = Rank::new(&machine, 0);
    let process = &rank.process;
    process.set_kernel_running(true);
    for (allocation, kind, sync_memops) in [
        (process.malloc(0, 4096), MemoryKind::Device, true),
        (process.malloc_async(0, 4096, Sharing::None), MemoryKind::Pool, true),
        (process.map_granules(&[FD, FD]), MemoryKind::Vmm, false),
        (process.malloc_managed(4096), MemoryKind::Managed, false),
        (process.malloc_pinned(4096), MemoryKind::Pinned, true),
    ] {
        let (addr, len) = (allocation.addr + 3, allocation.len - 3);
        let registration = rank.register(addr, len).unwrap();
        assert_eq!((registration.kind(), registration.gpu_addr()), (kind, Some(addr)));
        assert_eq!(registration.cpu_addr(), kind.is_host().then_some(addr));
        assert_eq!(registration.has_sync_memops(), sync_memops, "{kind}");
        assert_eq!(process.has_sync_memops(addr), sync_memops && !kind.is_host(), "{kind}");
        registration.share().unwrap();
        registration.release().unwrap();
    }
    assert_eq!(machine.violations(), [""; 0]);
}

#[test]
fn vmm_has_sync_memops_by_the_contexts_flag() {
    let rank = Rank::new(&machine(false), 0);
    rank.gpu().enable_sync_memops().unwrap();
    assert!(rank.whole(&rank.process.map_granules(&[FD])).has_sync_memops());
}

#[test]
fn one_byte_past_an_allocation_is_refused() {
    let rank = Rank::new(&machine(false), 0);
    let process = &rank.process;
    for allocation in [
        process.malloc(0, 1000),
        process.malloc_async(0, 1000, Sharing::Fd),
        process.map_granules(&[FD, FD]),
        process.malloc_managed(1000),
        process.malloc_pinned(1000),
    ] {
        let words = format!("ends after {} of those bytes", allocation.len - 1);
        assert_fails(rank.register(allocation.addr + 1, allocation.len), Status::OutOfRange, &words);
    }
}

#[test]
fn holes_other_gpus_and_missing_access_are_refused() {
    let rank = Rank::new(&machine(false), 0);
    let register = |allocation: FakeAllocation| rank.register(allocation.addr, allocation.len);
    assert_fails(register(rank.process.map_granules(&[FD, None, FD])), Status::OutOfRange, "ends after 2097152");
    assert_fails(register(rank.process.map_granules(&[None, FD])), Status::InvalidArgument, "inaccessible");
    let elsewhere = "the memory is on GPU 1, and the context on GPU 0";
    assert_fails(register(rank.process.malloc(1, 8)), Status::InvalidArgument, elsewhere);
    let split = rank.process.map_granules(&[FD, Some((1, Sharing::Fd))]);
    assert_fails(register(split), Status::InvalidArgument, elsewhere);
    let closed = rank.process.map_granules(&[FD, FD]);
    rank.process.set_access(closed.addr + GRANULE, MemAccess::None);
    assert_fails(register(closed), Status::InvalidArgument, "cuMemSetAccess");
}

#[test]
fn null_empty_wrapping_and_freed_ranges_are_refused() {
    let process = machine(false).process();
    let freed = process.malloc(0, 64).addr;
    for rank in [Rank::within(&process, Some(0)), Rank::within(&process, None)] {
        assert_fails(rank.register(0, 8), Status::InvalidArgument, "null");
        assert_fails(rank.register(freed, 0), Status::InvalidArgument, "empty");
        assert_fails(rank.register(freed, u64::MAX), Status::InvalidArgument, "end of the address space");
        assert_fails(rank.register(freed, 64), Status::InvalidArgument, "freed");
        assert_fails(rank.register(8, 8), Status::InvalidArgument, "no memory is mapped at 0x8");
    }
}

#[test]
fn a_context_with_no_gpu_refuses_gpu_memory() {
    let process = machine(false).process();
    let (rank, gpu) = (Rank::within(&process, None), process.open(0, Mode::No).unwrap());
    for allocation in [process.malloc(0, 8), process.malloc_managed(8), process.map_granules(&[FD])] {
        assert_fails(rank.register(allocation.addr, 8), Status::InvalidArgument, "the context has no GPU");
    }
    let block = MemoryBlock::device(&gpu, 8, 8, Mode::No).unwrap();
    assert_fails(Registration::from_block(None, block), Status::InvalidArgument, "the context has no GPU");
    let pinned = process.malloc_pinned(8);
    let registration = rank.whole(&pinned);
    assert_eq!((registration.cpu_addr(), registration.gpu_addr()), (Some(pinned.addr), None));
}

#[test]
fn registering_host_memory_does_not_need_a_driver() {
    let mut word = 0_u64;
    let addr = &raw mut word as u64;
    // SAFETY: the word outlives the registration.
    assert_eq!(unsafe { Registration::new(None, addr, 8) }.unwrap().kind(), MemoryKind::Host);
}

#[test]
fn a_failed_legacy_or_pointer_export_is_an_error_and_can_be_tried_again() {
    let rank = Rank::new(&machine(false), 0);
    for (allocation, call) in [
        (rank.process.malloc(0, 8), "cuIpcGetMemHandle"),
        (rank.process.malloc_async(0, 8, Sharing::Fd), "cuMemPoolExportPointer"),
    ] {
        let registration = rank.whole(&allocation);
        rank.process.fail(call, 1, Code::UNKNOWN);
        assert_fails(registration.share(), Status::Driver, call);
        assert!(registration.share().unwrap().handles.method().is_ok());
    }
}
