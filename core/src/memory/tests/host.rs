//! Ordinary host memory on a context with a GPU.

use std::sync::mpsc::channel;
use std::time::Duration;

use proptest::collection::vec;
use proptest::prelude::*;

use super::*;
use crate::cuda::Driver;

fn with_pages(whole_pages: bool) -> (Machine, Arc<Process>, Block) {
    let machine = Machine::new(Hardware { devices: 2, registers_whole_pages: whole_pages, ..Hardware::default() });
    let process = machine.process();
    (machine, process, Block::host(8 * page_size()).unwrap())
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
fn an_unpin_that_waits_for_a_kernel_holds_up_only_its_own_pages() {
    let (machine, process, memory) = with_pages(false);
    let rank = Rank::within(&process, Some(0));
    let registration = rank.register(memory.addr(), 8).unwrap();
    let ((entered, has_entered), (finish, finished)) = (channel(), channel::<()>());
    let finished = Mutex::new(finished);
    process.on_call("cuMemHostUnregister", move || {
        let _ = entered.send(());
        let outcome = finished.lock().unwrap().recv_timeout(Duration::from_secs(60));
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
