use super::*;

const FABRIC_STEPS: [&str; 5] =
    ["cuMemCreate", "cuMemAddressReserve", "cuMemMap", "cuMemSetAccess", "cuPointerGetAttributes"];

fn why_plain(block: &MemoryBlock) -> &str {
    match block.backing() {
        Backing::Plain { why } => why,
        other => panic!("{other}"),
    }
}

#[test]
fn each_mode_gives_its_backing_zeroed_and_aligned() {
    for (imex, mode, why) in [
        (true, Mode::Yes, None),
        (true, Mode::Try, None),
        (true, Mode::No, Some("turned off")),
        (false, Mode::Try, Some("cuMemCreate failed with CUDA_ERROR_NOT_PERMITTED")),
    ] {
        let rank = Rank::new(&machine(imex), 0);
        for align in [1, 4096, 4 * GRANULE] {
            let block = MemoryBlock::device(rank.gpu(), 1000, align, mode).unwrap();
            assert_eq!((block.addr() % align, peek(block.addr(), block.len())), (0, vec![0; 1000]));
            assert!(rank.process.kernel_may_access(0, block.addr() + 999));
            match why {
                Some(why) => assert!(why_plain(&block).contains(why) && rank.process.has_sync_memops(block.addr())),
                None => assert_eq!(block.backing(), &Backing::Fabric),
            }
        }
    }
    assert_fails(
        MemoryBlock::device(Rank::new(&machine(false), 0).gpu(), 1, 1, Mode::Yes),
        Status::Unsupported,
        "IMEX",
    );
}

#[test]
fn one_granule_takes_one() {
    let machine = machine(true);
    let rank = Rank::new(&machine, 0);
    for (len, taken) in [(1, GRANULE), (GRANULE, GRANULE), (GRANULE + 1, 2 * GRANULE)] {
        let _block = MemoryBlock::device(rank.gpu(), len, 4096, Mode::Yes).unwrap();
        assert_eq!(machine.bytes_in_use(), taken);
    }
}

#[test]
fn a_failed_step_falls_back_to_the_unrounded_length_only_under_try() {
    let refusals = [1, 2, 101, 304, 800, 801, 802, 999, Code::MISSING_SYMBOL.0].map(Code);
    let machine = machine(true);
    let rank = Rank::new(&machine, 0);
    for (step, code) in FABRIC_STEPS.into_iter().flat_map(|step| refusals.map(|code| (step, code))) {
        rank.process.fail(step, 2, code);
        let block = MemoryBlock::device(rank.gpu(), 1000, 1, Mode::Try).unwrap();
        assert!(why_plain(&block).contains(step));
        assert!(MemoryBlock::device(rank.gpu(), 1000, 1, Mode::Yes).unwrap_err().to_string().contains(step));
        assert_eq!(machine.bytes_in_use(), 1000);
    }
}

#[test]
fn memory_of_every_backing_is_freed_only_after_running_kernels() {
    let rank = Rank::new(&machine(true), 0);
    let gpu = rank.gpu();
    for block in [
        MemoryBlock::device(gpu, 1, 1, Mode::Yes),
        MemoryBlock::device(gpu, 1, 1, Mode::No),
        MemoryBlock::pinned(gpu, 1),
    ] {
        rank.process.take_calls();
        block.unwrap().free().unwrap();
        let (early, all) = (rank.process.calls_before_waiting(), rank.process.take_calls());
        assert!(early.len() < all.len() && !early.iter().any(|call| call.starts_with("cuMem")), "{all:?}");
    }
}

#[test]
fn memory_without_the_fabric_bit_is_not_fabric_memory() {
    let machine = Machine::new(Hardware { imex: true, drops_fabric_bit: true, ..Hardware::default() });
    let rank = Rank::new(&machine, 0);
    assert!(why_plain(&MemoryBlock::device(rank.gpu(), 1, 1, Mode::Try).unwrap()).contains("no fabric handle"));
    assert_fails(MemoryBlock::device(rank.gpu(), 1, 1, Mode::Yes), Status::Unsupported, "no fabric handle");
}

#[test]
fn the_rdma_flag_is_asked_for_only_where_it_exists() {
    let attributes = [(Attribute::RdmaWithVmm, Some(0))].into();
    let rank = Rank::new(&Machine::new(Hardware { imex: true, attributes, ..Hardware::default() }), 0);
    assert!(!rank.gpu().fabric().unwrap().properties.rdma);
    assert!(Rank::new(&machine(true), 0).gpu().fabric().unwrap().properties.rdma);
}

#[test]
fn without_the_context_flag_try_gives_plain_memory_and_yes_fails() {
    for code in [Code::MISSING_SYMBOL, Code::UNKNOWN] {
        let process = machine(true).process();
        process.fail("cuCtxSetFlags", usize::MAX, code);
        assert!(process.open(0, Mode::Yes).unwrap_err().to_string().contains("sync-memops"));
        let block = MemoryBlock::device(&process.open(0, Mode::Try).unwrap(), 8, 8, Mode::Try).unwrap();
        assert!(why_plain(&block).contains("cuCtxSetFlags") && process.has_sync_memops(block.addr()));
    }
}

#[test]
fn free_takes_every_step_and_returns_the_first_error() {
    let steps = ["cuMemUnmap", "cuMemAddressFree", "cuMemRelease"];
    for first in 0..steps.len() {
        let machine = machine(true);
        let process = machine.process();
        let block = MemoryBlock::device(&process.open(0, Mode::Yes).unwrap(), 1, 1, Mode::Yes).unwrap();
        steps[first..].iter().for_each(|step| process.fail(step, 1, Code::UNKNOWN));
        assert_fails(block.free(), Status::Driver, steps[first]);
        assert_clean(&machine, &[process]);
    }
}

#[test]
fn a_driver_that_has_shut_down_is_no_error() {
    let rank = Rank::new(&machine(false), 0);
    rank.process.fail("cuMemFreeHost", 1, Code::DEINITIALIZED);
    MemoryBlock::pinned(rank.gpu(), 1).unwrap().free().unwrap();
    rank.process.fail("cuMemFreeHost", 1, Code::UNKNOWN);
    assert_fails(MemoryBlock::pinned(rank.gpu(), 1).unwrap().free(), Status::Driver, "cuMemFreeHost");
}

#[test]
fn host_blocks_are_zeroed_and_on_pages() {
    let rank = Rank::new(&machine(false), 0);
    for block in [MemoryBlock::pinned(rank.gpu(), 5000).unwrap(), MemoryBlock::host(5000).unwrap()] {
        assert_eq!((block.addr() % page_size(), peek(block.addr(), block.len())), (0, vec![0; 5000]));
        block.free().unwrap();
    }
}

#[test]
fn a_host_block_is_committed_as_it_is_touched() {
    let block = MemoryBlock::shared_host(&SharedFile::default(), 64 << 30).unwrap();
    poke(block.addr() + (60 << 30), b"x");
    assert!(committed(&file_of(&block)) <= GRANULE && file_of(&block).set_len(1).is_err());
}

fn file_of(block: &MemoryBlock) -> std::fs::File {
    block.slice().unwrap().0.fd.try_clone().unwrap().into()
}

fn committed(file: &std::fs::File) -> u64 {
    std::os::unix::fs::MetadataExt::blocks(&file.metadata().unwrap()) * 512
}

#[test]
fn a_freed_host_block_gives_back_its_own_pages_until_the_context_ends() {
    let file = SharedFile::default();
    let filled = |byte| {
        let block = MemoryBlock::shared_host(&file, 4 * GRANULE).unwrap();
        assert!(peek(block.addr(), block.len()) == vec![0; 4 * GRANULE as usize]);
        poke(block.addr(), &vec![byte; block.len() as usize]);
        block
    };
    let [first, second, third] = [1, 2, 3].map(filled);
    let peers_view = file_of(&first);
    assert_eq!(committed(&peers_view), 12 * GRANULE);
    second.free().unwrap();
    assert_eq!(committed(&peers_view), 8 * GRANULE);
    assert_eq!((peek(first.addr() + first.len() - 1, 1), peek(third.addr(), 1)), (vec![1], vec![3]));
    drop(filled(4));
    file.close();
    drop([first, third]);
    assert_eq!(committed(&peers_view), 8 * GRANULE);
}

#[test]
fn impossible_sizes_are_refused() {
    let rank = Rank::new(&machine(true), 0);
    for mode in [Mode::No, Mode::Try, Mode::Yes] {
        assert_fails(MemoryBlock::device(rank.gpu(), 0, 1, mode), Status::InvalidArgument, "0 bytes");
        assert_fails(MemoryBlock::device(rank.gpu(), 1, 24, mode), Status::InvalidArgument, "power of two");
        assert_fails(MemoryBlock::device(rank.gpu(), u64::MAX, 2, mode), Status::OutOfMemory, "no memory holds");
        assert_fails(MemoryBlock::device(rank.gpu(), 1 << 40, 2, mode), Status::OutOfMemory, "OUT_OF_MEMORY");
    }
    assert_fails(MemoryBlock::pinned(rank.gpu(), u64::MAX), Status::OutOfMemory, "no memory holds");
    assert_fails(MemoryBlock::host(1 << 61), Status::OutOfMemory, "host memory");
}
