//! Ordinary host memory on a context with a GPU.

use std::sync::mpsc::channel;

use proptest::collection::vec;
use proptest::prelude::*;

use super::*;
use crate::sys::cuda::Driver;

fn with_pages(whole_pages: bool) -> (Machine, Arc<Process>, MemoryBlock) {
    let machine = Machine::new(Hardware { devices: 2, registers_whole_pages: whole_pages, ..Hardware::default() });
    let process = machine.process();
    (machine, process, MemoryBlock::host(8 * page_size()).unwrap())
}

#[test]
fn a_region_is_pinned_in_one_piece_until_its_last_user_goes() {
    let (_, process, memory) = with_pages(false);
    let (first, second) = (Rank::within(&process, Some(0)), Rank::within(&process, Some(1)));
    let addr = memory.addr() + 100;
    let outer = first.register(addr, 10_000).unwrap();
    let inner = second.register(addr + 5000, 8).unwrap();
    assert_eq!((outer.kind(), inner.kind()), (MemoryKind::Host, MemoryKind::Host));
    assert_eq!((inner.gpu_addr(), inner.cpu_addr()), (Some(addr + 5000), Some(addr + 5000)));
    assert_eq!(process.count("cuMemHostRegister"), 1);
    // The driver refuses a copy that crosses the edge of a registration.
    // SAFETY: both ranges lie in the block.
    unsafe { first.gpu().zero(addr, 10_000).and(first.gpu().zero(addr + 10_000, 10_000)) }.unwrap();
    outer.release().unwrap();
    assert!(process.kernel_may_access(1, addr + 5000));
    inner.release().unwrap();
    assert!(!process.kernel_may_access(1, addr + 5000));
}

#[test]
fn pages_that_may_have_been_replaced_are_never_reused() {
    let (_, process, memory) = with_pages(true);
    let rank = Rank::within(&process, Some(0));
    let len = 2 * page_size() + 8;
    let big = rank.register(memory.addr(), len).unwrap();
    let neighbour = rank.register(memory.addr() + len, 8).unwrap();
    drop(big);
    assert!(process.kernel_may_access(0, neighbour.addr()));
    assert_fails(rank.register(memory.addr(), len), Status::Busy, "shares a page");
    rank.register(memory.addr() + len - 8, 8).unwrap();
    drop(neighbour);
    rank.register(memory.addr(), len).unwrap();
}

#[test]
fn the_applications_own_pinning_is_left_alone() {
    let (_, process, memory) = with_pages(false);
    let rank = Rank::within(&process, Some(0));
    let (addr, page) = (memory.addr() + page_size(), page_size());
    let _entered = rank.gpu().enter().unwrap();
    // SAFETY: the page lies in the block.
    unsafe { process.register_host(addr, page) }.unwrap();
    assert_eq!(rank.register(addr, page).unwrap().kind(), MemoryKind::Pinned);
    assert_fails(rank.register(addr - 1, page), Status::InvalidArgument, "pinned part of it");
    assert_eq!(process.count("cuMemHostUnregister"), 0);
}

#[test]
fn chunks_that_the_application_pinned_are_one_region_that_the_driver_copies_exactly() {
    let (_, process, memory) = with_pages(false);
    let (rank, chunk) = (Rank::within(&process, Some(0)), page_size() + 100);
    let (gpu, on_gpu) = (rank.gpu(), process.malloc(0, 5 * chunk));
    let _entered = gpu.enter().unwrap();
    // SAFETY: the chunks lie in the block.
    (0..4).for_each(|index| unsafe { process.register_host(memory.addr() + index * chunk, chunk) }.unwrap());
    let region = rank.register(memory.addr() + 3, 4 * chunk - 3).unwrap();
    assert_eq!(
        (region.kind(), region.gpu_addr(), region.is_read_only()),
        (MemoryKind::Pinned, Some(region.addr()), false)
    );

    // These copies cross three seams, and then leave the pinned memory.
    let data = Vec::from_iter((0..5 * chunk).map(|index| (index % 251) as u8));
    poke(on_gpu.addr, &data);
    // SAFETY: the ranges lie in the two allocations.
    unsafe {
        gpu.copy(region.addr(), on_gpu.addr, on_gpu.len).and(gpu.zero(on_gpu.addr, on_gpu.len)).unwrap();
        gpu.copy(on_gpu.addr, region.addr(), on_gpu.len).unwrap();
    }
    assert!(
        peek(on_gpu.addr, on_gpu.len) == data
            && peek(memory.addr(), data.len() as u64 + 4) == [&[0; 3], &data[..], &[0]].concat()
    );

    // What peal pins next to it may be unpinned at any time, so it is not one of the chunks.
    let _ours = rank.register(memory.addr() + 4 * chunk, 8).unwrap();
    assert_fails(rank.register(memory.addr(), 4 * chunk + 1), Status::OutOfRange, &format!("after {}", 4 * chunk));
}

#[test]
fn a_read_only_file_is_pinned_for_reading_and_no_process_can_map_it() {
    let (machine, process, _) = with_pages(false);
    let file = ReadOnlyFile::new(&[7; 10_000]);
    for device in [None, Some(0)] {
        let owner = Rank::within(&process, device);
        let offer = owner.offer(owner.register(file.addr + 5, 9000).unwrap()).unwrap();
        assert!(offer.registration.is_read_only() && offer.key.share.is_read_only);
        let mapping = Rank::within(&process, Some(1)).map(&offer).unwrap();
        let last = mapping.gpu_addr().unwrap() + 8999;
        assert!(process.kernel_may_access(1, last) && !process.kernel_may_write(1, last));
        assert_fails(Rank::new(&machine, 0).map(&offer), Status::NotMapped, "read-only");
    }
    assert_clean(&machine, &[process]);
}

#[test]
fn the_writable_pages_of_a_read_only_region_stay_writable_for_other_regions() {
    let (_, process, memory) = with_pages(false);
    let (rank, page) = (Rank::within(&process, Some(0)), page_size());
    // SAFETY: the page lies in the block, and nothing writes it.
    let protect = |access| assert_eq!(unsafe { libc::mprotect((memory.addr() + page) as _, page as usize, access) }, 0);
    protect(libc::PROT_READ);
    let whole = rank.register(memory.addr() + 8, 3 * page).unwrap();
    let last = rank.register(memory.addr() + 2 * page, page).unwrap();
    assert!(whole.is_read_only() && !last.is_read_only());
    assert_eq!([0, 1, 2].map(|index| process.kernel_may_write(0, whole.addr() + index * page)), [true, false, true]);
    protect(libc::PROT_READ | libc::PROT_WRITE);
    assert_fails(rank.register(memory.addr() + page, 8), Status::Busy, "pinned as read-only");
}

#[test]
fn what_the_application_gave_its_gpu_only_for_reading_is_read_only() {
    let (machine, process, memory) = with_pages(false);
    let (rank, vmm) = (Rank::within(&process, Some(0)), process.map_granules(&[FD; 2]));
    let _entered = rank.gpu().enter().unwrap();
    // SAFETY: the range lies in the block.
    unsafe { process.register_read_only(memory.addr(), 8) }.unwrap();
    assert!(rank.register(memory.addr(), 8).unwrap().is_read_only());
    process.set_access(vmm.addr + GRANULE, MemAccess::Read);
    let offer = rank.offer_whole(&vmm);
    assert!(offer.key.share.is_read_only && rank.map(&offer).is_ok());
    for other in [Rank::within(&process, Some(1)), Rank::new(&machine, 0)] {
        assert_fails(other.map(&offer), Status::NotMapped, "read-only");
    }
}

#[test]
fn an_unpin_that_waits_for_a_kernel_holds_up_only_its_own_pages() {
    let (machine, process, memory) = with_pages(false);
    let rank = Rank::within(&process, Some(0));
    let registration = rank.register(memory.addr(), 8).unwrap();
    let ((entered, has_entered), (finish, finished)) = (channel(), channel::<()>());
    let finished = Mutex::new(finished);
    process.on_call("cuMemHostUnregister", move || {
        let _ = entered.send(());
        let outcome = finished.lock().recv_timeout(Duration::from_secs(60));
        assert_ne!(outcome, Err(std::sync::mpsc::RecvTimeoutError::Timeout));
    });
    std::thread::scope(|scope| {
        scope.spawn(|| registration.release().unwrap());
        has_entered.recv().unwrap();
        let same = scope.spawn(|| rank.register(memory.addr(), 8).unwrap());
        let _elsewhere = rank.register(memory.addr() + page_size(), 8).unwrap();
        assert!(!same.is_finished());
        drop(finish);
        let same = same.join().unwrap();
        assert!(process.kernel_may_access(0, same.addr()) && same.kind() == MemoryKind::Host);
    });
    drop(rank);
    assert_clean(&machine, &[process]);
}

proptest! {
    #![proptest_config(crate::seeded::config())]

    #[test]
    fn regions_that_overlap_or_share_pages_all_stay_accessible(
        whole_pages in any::<bool>(),
        steps in vec((0..4_usize, 0..16_u64, 1..12_u64, 0..2_u32), 1..10),
    ) {
        let (machine, process, memory) = with_pages(whole_pages);
        let quarter = page_size() / 4;
        let mut regions = [const { None }; 4];
        for (slot, start, len, device) in steps {
            regions[slot] = None;
            match Rank::within(&process, Some(device)).register(memory.addr() + start * quarter, len * quarter) {
                Ok(region) => regions[slot] = Some(region),
                Err(error) => prop_assert!(whole_pages && error.status() == Status::Busy, "{}", error),
            }
            for region in regions.iter().flatten() {
                prop_assert_eq!((region.kind(), region.gpu_addr()), (MemoryKind::Host, Some(region.addr())));
                let mut quarters = (region.addr()..region.addr() + region.len()).step_by(quarter as usize);
                prop_assert!(quarters.all(|addr| process.kernel_may_access(0, addr)));
            }
        }
        drop(regions);
        prop_assert_eq!((process.leaks(), machine.violations()), (vec![], vec![]));
    }
}
