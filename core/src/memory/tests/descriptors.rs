//! Descriptors of GPU memory, which are exported on demand.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::channel;

use super::*;

const EXPORT: &str = "cuMemExportToShareableHandle";
const IMPORT: &str = "cuMemImportFromShareableHandle";

#[test]
fn a_buffer_that_is_registered_200_times_holds_no_descriptor_and_is_mapped_once() {
    let machine = machine(false);
    let (owner, importer) = (Rank::new(&machine, 0), Rank::new(&machine, 0));
    let (allocation, _connection) = (owner.process.map_granules(&[FD; 8]), importer.mapper.connect(owner.me));
    let offers = Vec::from_iter((0..200).map(|_| owner.offer_whole(&allocation)));
    assert_eq!(owner.process.count(EXPORT), 0);
    let mappings = Vec::from_iter(offers.iter().map(|offer| importer.map(offer).unwrap()));
    poke(mappings[199].gpu_addr().unwrap() + allocation.len - 1, b"x");
    assert_eq!(peek(allocation.addr + allocation.len - 1, 1), b"x");
    assert_eq!((owner.process.count(EXPORT), importer.process.count(IMPORT)), (8, 8));
    wait_until(|| machine.open_descriptors() == 0);
}

#[test]
fn many_handles_are_passed_one_at_a_time() {
    let machine = machine(false);
    let (owner, importer) = (Rank::new(&machine, 0), Rank::new(&machine, 0));
    let allocation = owner.process.map_granules(&[FD; 40]);
    let most = Arc::new(AtomicUsize::new(0));
    let (watched, seen) = (machine.clone(), most.clone());
    importer.process.on_call(IMPORT, move || _ = seen.fetch_max(watched.open_descriptors(), Ordering::Relaxed));
    (0..40).for_each(|index| poke(allocation.addr + index * GRANULE, &[index as u8]));
    let mapping = importer.map(&owner.offer_whole(&allocation)).unwrap();
    assert!((0..40).all(|index| peek(mapping.gpu_addr().unwrap() + index * GRANULE, 1) == [index as u8]));
    // The owner may not yet have closed its copy.
    assert!((1..=2).contains(&most.load(Ordering::Relaxed)));
}

#[test]
fn an_owner_that_is_out_of_descriptors_names_the_limit_and_can_be_asked_again() {
    let machine = machine(false);
    let (owner, importer) = (Rank::new(&machine, 0), Rank::new(&machine, 0));
    let _connection = importer.mapper.connect(owner.me);
    let (vmm, pool) = (owner.process.map_granules(&[FD]), owner.process.malloc_async(0, 8, Sharing::Fd));
    owner.process.fail("cuMemPoolExportToShareableHandle", 1, Code::OPERATING_SYSTEM);
    let registration = owner.whole(&pool);
    assert_fails(registration.share(), Status::System, "raise `ulimit -n`, which is ");
    for (offer, call) in
        [(owner.offer_whole(&vmm), EXPORT), (owner.offer(registration).unwrap(), "cuMemPoolExportToShareableHandle")]
    {
        owner.process.fail(call, 1, Code::OPERATING_SYSTEM);
        assert_fails(importer.map(&offer), Status::NotMapped, "raise `ulimit -n`, which is ");
        importer.map(&offer).unwrap();
    }
}

#[test]
fn an_owner_that_is_held_up_in_the_driver_times_the_importer_out() {
    let machine = machine(false);
    let (owner, mut importer) = (Rank::new(&machine, 0), Rank::new(&machine, 0));
    importer.mapper = Mapper::new(importer.me, importer.gpu.clone(), Limits::UNLIMITED, Duration::from_millis(20));
    let (allocation, (finish, finished)) = (owner.process.map_granules(&[FD]), channel::<()>());
    let (offer, finished) = (owner.offer_whole(&allocation), Mutex::new(finished));
    owner.process.on_call(EXPORT, move || _ = finished.lock().recv_timeout(PATIENCE));
    assert_fails(importer.map(&offer), Status::TimedOut, "PEAL_CONNECT_TIMEOUT");
    drop(finish);
}

#[test]
fn a_released_region_exports_nothing_more() {
    let machine = machine(false);
    let (owner, importer) = (Rank::new(&machine, 0), Rank::new(&machine, 0));
    let allocation = owner.process.map_granules(&[FD]);
    let [released, other] = [(); 2].map(|()| owner.offer_whole(&allocation));
    let socket = released.registration.descriptor().unwrap().and_then(Arc::into_inner);
    released.registration.release().unwrap();
    let refused = importer.map_with(&other, socket).unwrap_err().to_string();
    assert!(refused.contains("from its owner") && owner.process.count(EXPORT) == 0, "{refused}");
}
