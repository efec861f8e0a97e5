use super::*;
use crate::sys::cuda::{RawStream, Stream};

fn pool(rank: &Rank, sharing: Sharing, mode: Mode) -> Result<Pool> {
    Pool::on(rank.gpu(), &PoolOptions { sharing, mode, ..PoolOptions::default() })
}

#[test]
fn the_handle_type_follows_the_mode_and_what_can_be_exported() {
    use Sharing::{Fabric, Fd};
    for (imex, mask, asked, mode, given, why) in [
        (true, Some(9), Fabric, Mode::Yes, Fabric, None),
        (true, Some(9), Fabric, Mode::No, Sharing::None, None),
        (false, Some(9), Fd, Mode::Yes, Fd, None),
        (false, Some(9), Fabric, Mode::Try, Fd, Some("NOT_PERMITTED")),
        (true, Some(1), Fabric, Mode::Try, Fd, Some("no such pools")),
        (true, None, Fabric, Mode::Try, Sharing::None, Some("POSIX fd handles")),
    ] {
        let attributes = [(Attribute::PoolHandleTypes, mask)].into();
        let rank = Rank::new(&Machine::new(Hardware { imex, attributes, ..Hardware::default() }), 0);
        let made = pool(&rank, asked, mode).unwrap();
        assert_eq!((made.sharing(), made.why_fallback().is_some()), (given, why.is_some()));
        if let Some(why) = why {
            assert!(made.why_fallback().unwrap().contains(why), "{made:?}");
            assert_fails(pool(&rank, asked, Mode::Yes), Status::Unsupported, "IMEX");
        }
        assert_eq!(rank.process.count("cuMemPoolCreate") - rank.process.count("cuMemPoolDestroy"), 1);
    }
}

#[test]
fn a_fabric_pool_is_tested_by_an_export_but_never_where_imex_is_known_to_be_missing() {
    let rank = Rank::new(&machine(false), 0);
    assert_fails(pool(&rank, Sharing::Fabric, Mode::Yes), Status::Unsupported, "IMEX");
    assert_eq!(rank.process.count("cuMemPoolCreate"), 0);

    let rank = Rank::new(&machine(true), 0);
    rank.process.fail("cuMemPoolExportToShareableHandle", 1, crate::sys::cuda::Code::NOT_PERMITTED);
    assert_eq!(pool(&rank, Sharing::Fabric, Mode::Try).unwrap().sharing(), Sharing::Fd);
}

#[test]
fn a_gpu_without_pools_says_so() {
    let attributes = [(Attribute::Pools, Some(0))].into();
    let rank = Rank::new(&Machine::new(Hardware { attributes, ..Hardware::default() }), 0);
    assert_fails(pool(&rank, Sharing::None, Mode::Try), Status::Unsupported, "no stream-ordered pools");
}

#[test]
fn the_threshold_and_the_initial_size_reach_the_driver() {
    let machine = machine(false);
    let rank = Rank::new(&machine, 0);
    let default = Pool::on(rank.gpu(), &PoolOptions::default()).unwrap();
    assert_eq!(rank.process.release_threshold(default.cuda_pool()), Some(u64::MAX));
    assert_eq!(rank.process.count("cuMemAllocFromPoolAsync"), 0);

    rank.process.set_kernel_running(true);
    let options = PoolOptions { release_threshold: 77, initial_size: 1 << 20, ..PoolOptions::default() };
    let primed = Pool::on(rank.gpu(), &options).unwrap();
    assert_eq!(rank.process.release_threshold(primed.cuda_pool()), Some(77));
    assert_eq!((rank.process.count("cuMemAllocFromPoolAsync"), machine.bytes_in_use()), (1, 0));
    assert_eq!(machine.violations(), [""; 0]);
    assert_fails(Pool::on(rank.gpu(), &PoolOptions { initial_size: 1 << 50, ..options }), Status::OutOfMemory, "pool");
}

#[test]
fn allocation_uses_the_callers_stream_and_zero_bytes_are_nothing() {
    let machine = machine(false);
    let rank = Rank::new(&machine, 0);
    let (pool, stream) = (pool(&rank, Sharing::None, Mode::Try).unwrap(), Stream::new(rank.gpu()).unwrap());
    // SAFETY: nothing uses the memory, and the fake checks streams.
    unsafe {
        let addr = pool.alloc(100, stream.raw()).unwrap();
        assert_eq!((pool.alloc(0, stream.raw()), machine.bytes_in_use()), (Ok(0), 100));
        assert_fails(pool.alloc(100, RawStream(u64::MAX)), Status::Driver, "INVALID_HANDLE");
        assert_eq!((pool.free(0, stream.raw()), pool.free(addr, stream.raw())), (Ok(()), Ok(())));
    }
    assert_eq!(machine.bytes_in_use(), 0);
}

#[test]
fn access_is_set_for_peers_and_never_for_the_owner() {
    let rank = Rank::new(&machine(false), 0);
    let pool = pool(&rank, Sharing::Fd, Mode::Yes).unwrap();
    let addr = pool.alloc_blocking(8).unwrap();
    let reaches = |device| rank.process.kernel_may_access(device, addr);
    // SAFETY: no kernel runs.
    let revoke = |device| unsafe { pool.revoke(device) };
    pool.grant(0).unwrap();
    assert_fails(revoke(0), Status::InvalidArgument, "owns the pool");
    assert_fails(pool.grant(2), Status::InvalidArgument, "there is no GPU 2");
    assert_eq!((rank.process.count("cuMemPoolSetAccess"), reaches(0), reaches(1)), (0, true, false));
    assert_eq!((pool.grant(1), reaches(1)), (Ok(()), true));
    assert_eq!((revoke(1), reaches(0), reaches(1)), (Ok(()), true, false));
}

#[test]
fn a_pool_is_shared_by_hand() {
    for sharing in [Sharing::Fd, Sharing::Fabric] {
        let machine = machine(true);
        let (owner, importer) = (Rank::new(&machine, 0), Rank::new(&machine, 1));
        let pool = pool(&owner, sharing, Mode::Yes).unwrap();
        let addr = pool.alloc_blocking(5).unwrap();
        assert_fails(pool.export_allocation(addr + 1), Status::InvalidArgument, "no allocation of this pool");
        let imported = ImportedPool::on(importer.gpu(), (&pool.export().unwrap()).into()).unwrap();
        // SAFETY: the fake driver checks the bytes.
        assert_fails(unsafe { imported.import(&[3; 64]) }, Status::Driver, "cuMemPoolImportPointer");
        // SAFETY: the allocation is this pool's, and is freed after its release.
        let allocation = unsafe { imported.import(&pool.export_allocation(addr).unwrap()) }.unwrap();
        drop(imported);
        poke(allocation.address(), b"hello");
        assert!(peek(addr, 5) == b"hello" && importer.process.kernel_may_access(1, allocation.address()));
        allocation.release().unwrap();
        // SAFETY: the import is released.
        unsafe { pool.free_blocking(addr) }.unwrap();
        pool.destroy().unwrap();
        assert_clean(&machine, &[owner, importer].map(|rank| rank.process));
    }
    let private = pool(&Rank::new(&machine(true), 0), Sharing::None, Mode::Try).unwrap();
    assert_fails(private.export(), Status::Unsupported, "cannot be shared");
}
