//! Allocation, registration and mapping on the installed driver. Each test skips if there is no GPU.

#[path = "memory_gpu/contexts.rs"]
mod contexts;
#[path = "memory_gpu/driver.rs"]
mod driver;
mod processes;

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard};
use std::time::Duration;

use data_encoding::HEXLOWER;
use peal::internals::Identity;
use peal::internals::cache::{Eviction, Limits};
use peal::internals::cuda::{self, Gpu, Module, PhysicalProperties, Stream};
use peal::internals::memory::{Mapper, MemoryBlock, Registration, SharedFile};
use peal::internals::page_size;
use peal::internals::wire::key::Key;
use peal::internals::wire::share::Method;
use peal::{Backing, MemoryKind, Mode, Pool, PoolOptions, Sharing, Status};

use self::driver::Spinner;
use self::processes::Launch;

/// Sets byte `i` of a range to `i % 251`.
const FILL: &str = "
.version 7.0
.target sm_75
.address_size 64
.visible .entry fill(.param .u64 start, .param .u64 len) {
    .reg .u64 %start, %len, %i, %addr, %value;
    .reg .u32 %block, %thread;
    .reg .pred %inside;
    ld.param.u64 %start, [start];
    ld.param.u64 %len, [len];
    mov.u32 %block, %ctaid.x;
    mov.u32 %thread, %tid.x;
    cvt.u64.u32 %i, %thread;
    mad.wide.u32 %i, %block, 256, %i;
    setp.lt.u64 %inside, %i, %len;
    rem.u64 %value, %i, 251;
    add.u64 %addr, %start, %i;
    @%inside st.global.u8 [%addr], %value;
    ret;
}";

/// Carries a key and its descriptors to the importing process.
const OFFER: &str = "MEMORY_GPU_OFFER";
const OWNER: Identity = Identity { host: 1, process: 1, context: 0 };

/// Tests in processes of their own have the GPU to themselves, since they fill it or measure its free memory.
static TURN: RwLock<()> = RwLock::new(());

type Turn = RwLockReadGuard<'static, ()>;

fn gpu() -> Option<(Turn, Arc<Gpu>)> {
    let (driver, turn) = (installed()?, TURN.read().unwrap_or_else(PoisonError::into_inner));
    Some((turn, Gpu::open(driver, 0, Mode::Try).unwrap()))
}

fn installed() -> Option<Arc<dyn cuda::Driver>> {
    let name = std::thread::current().name().unwrap_or("memory_gpu").to_owned();
    cuda::load().inspect_err(|why| println!("SKIP[hardware] {name}: {why}")).ok()
}

fn launch(launch: Launch, parts: &[fn()]) {
    // A part must find the driver even in its namespaces, and then loads it by itself.
    if processes::is_part() || installed().is_some() {
        let _turn = TURN.write().unwrap_or_else(PoisonError::into_inner);
        launch.run(parts);
    }
}

fn fill(gpu: &Arc<Gpu>, mut addr: u64, mut len: u64) {
    let (stream, grid) = (Stream::new(gpu).unwrap(), len.div_ceil(256) as u32);
    // SAFETY: the image is PTX, the arguments suit the kernel, and callers pass memory that the GPU may write.
    unsafe {
        let kernel = Module::load(gpu, FILL.as_bytes()).unwrap().kernel("fill").unwrap();
        kernel.launch(stream.raw(), grid, 256, &mut [(&raw mut addr).cast(), (&raw mut len).cast()]).unwrap();
        stream.synchronize().unwrap();
    }
}

fn read(gpu: &Gpu, addr: u64, len: u64) -> Vec<u8> {
    let mut bytes = vec![0xff; len as usize];
    // SAFETY: callers pass allocated memory.
    unsafe { gpu.read(addr, &mut bytes) }.unwrap();
    bytes
}

#[track_caller]
fn assert_filled(bytes: &[u8]) {
    assert_eq!(bytes.iter().enumerate().position(|(i, &byte)| usize::from(byte) != i % 251), None);
}

fn register(gpu: &Arc<Gpu>, addr: u64, len: u64) -> peal::Result<Registration> {
    // SAFETY: callers release the registration before the memory.
    unsafe { Registration::new(Some(gpu), addr, len) }
}

/// Has a kernel of another process fill the region. That process runs `test`, up to `as_importer_or_gpu`.
fn fill_from_another_process(gpu: &Arc<Gpu>, test: &str, region: Registration, kind: MemoryKind, method: Method) {
    let (address, length, share) = (region.addr(), region.len(), region.share().unwrap().clone());
    assert_eq!((region.kind(), share.handles.method()), (kind, Ok(method)));
    let key = Key { owner: OWNER, region: 0, secret: 0, length, address, flags: Default::default(), share };
    let one_for_each_import = [(); 2].map(|()| region.descriptor().unwrap().map(|fd| fd.try_clone().unwrap()));
    let fds = Vec::from_iter(one_for_each_import.iter().flatten().map(AsRawFd::as_raw_fd));
    let offer = fds.iter().fold(HEXLOWER.encode(&key.encode()), |offer, fd| format!("{offer} {fd}"));

    let mut importer = Command::new(std::env::current_exe().unwrap());
    importer.args(["--exact", test, "--nocapture"]).env(OFFER, offer);
    // SAFETY: `fcntl` and `alarm` may be called between fork and exec.
    unsafe {
        importer.pre_exec(move || {
            for &fd in &fds {
                libc::fcntl(fd, libc::F_SETFD, 0);
            }
            libc::alarm(45);
            Ok(())
        })
    };
    let output = importer.output().unwrap();
    assert!(output.status.success(), "{}: {}", output.status, String::from_utf8_lossy(&output.stderr));
    assert_filled(&read(gpu, address, length));
    region.release().unwrap();
}

/// The GPU, in the owning process. In the importing one, this does its part and gives `None`.
fn as_importer_or_gpu() -> Option<(Turn, Arc<Gpu>)> {
    let (turn, gpu) = gpu()?;
    let Ok(offer) = std::env::var(OFFER) else { return Some((turn, gpu)) };
    let mut words = offer.split(' ');
    let key = Key::decode(&HEXLOWER.decode(words.next().unwrap().as_bytes()).unwrap()).unwrap();
    // SAFETY: the parent left these open for us.
    let mut fds = words.map(|fd| unsafe { OwnedFd::from_raw_fd(fd.parse().unwrap()) });
    let mut map = |context| {
        let me = Identity { process: 2, context, ..OWNER };
        let mapper = Mapper::new(me, Some(gpu.clone()), Limits::UNLIMITED, Duration::from_secs(10));
        let (connection, fds) = (mapper.connect(OWNER), Vec::from_iter(fds.next()));
        // SAFETY: the parent keeps the region until we end.
        let mapping = unsafe { mapper.map(&key, fds) }.unwrap_or_else(|why| panic!("context {context}: {why}"));
        (mapper, connection, mapping)
    };
    // Two contexts hold it at once, and the second's mapping must outlive the first's release.
    for (mapper, connection, mapping) in [map(0), map(1)] {
        fill(&gpu, mapping.gpu_addr().unwrap(), key.length);
        mapping.release().unwrap();
        assert_eq!(mapper.evict(&key), Ok(Eviction::Closed));
        connection.close().unwrap();
    }
    None
}

#[test]
fn cuda_malloc_is_mapped() {
    let Some((_turn, gpu)) = as_importer_or_gpu() else { return };
    // The driver packs small allocations together, so the second does not start its block.
    let blocks = [(); 2].map(|()| MemoryBlock::device(&gpu, 10_000, 1, Mode::No).unwrap());
    assert_eq!(register(&gpu, blocks[1].addr(), 1 << 30).unwrap_err().status(), Status::OutOfRange);
    let region = register(&gpu, blocks[1].addr() + 7, 9000).unwrap();
    fill_from_another_process(&gpu, "cuda_malloc_is_mapped", region, MemoryKind::Device, Method::LegacyIpc);
}

#[test]
fn vmm_over_three_handles_is_mapped() {
    let Some((_turn, gpu)) = as_importer_or_gpu() else { return };
    let (driver, _entered) = (gpu.driver(), gpu.enter().unwrap());
    let properties = PhysicalProperties { device: 0, handle_types: Sharing::Fd as u32, rdma: false };
    let granule = driver.granularity(properties).unwrap();
    let start = driver.reserve(5 * granule, 0).unwrap();
    for (offset, len) in [(0, granule), (granule, 2 * granule), (3 * granule, granule)] {
        let physical = driver.create_physical(len, properties).unwrap();
        // SAFETY: the handle and the reservation were just made. The memory is left to the end of the process.
        unsafe { driver.map(start + offset, len, physical).and(driver.release_physical(physical)) }.unwrap();
    }
    assert!(register(&gpu, start, 8).is_err(), "it has no access yet");
    driver.grant_access(start, 4 * granule, 0).unwrap();
    assert_eq!(register(&gpu, start, 4 * granule + 1).unwrap_err().status(), Status::OutOfRange);
    let region = register(&gpu, start + 7, 4 * granule - 10).unwrap();
    assert_eq!(region.share().unwrap().handles.extents().count(), 3);
    fill_from_another_process(&gpu, "vmm_over_three_handles_is_mapped", region, MemoryKind::Vmm, Method::VmmFd);
}

#[test]
fn an_fd_pool_is_mapped() {
    let Some((_turn, gpu)) = as_importer_or_gpu() else { return };
    let mut options = PoolOptions::default();
    (options.sharing, options.initial_size) = (Sharing::Fd, 1 << 20);
    let pool = Pool::new(0, &options).unwrap();
    let allocations = [(); 2].map(|()| pool.alloc_blocking(10_000).unwrap());
    let region = register(&gpu, allocations[1] + 7, 9000).unwrap();
    fill_from_another_process(&gpu, "an_fd_pool_is_mapped", region, MemoryKind::Pool, Method::PoolFd);
    // SAFETY: the importer has ended.
    allocations.into_iter().for_each(|addr| unsafe { pool.free_blocking(addr) }.unwrap());
    pool.destroy().unwrap();
}

#[test]
fn a_host_block_is_mapped() {
    let Some((_turn, gpu)) = as_importer_or_gpu() else { return };
    let region =
        Registration::from_block(Some(&gpu), MemoryBlock::shared_host(&SharedFile::default(), 10_000).unwrap())
            .unwrap();
    fill_from_another_process(&gpu, "a_host_block_is_mapped", region, MemoryKind::Host, Method::SharedFile);
}

#[test]
fn fabric_is_used_or_names_imex() {
    let Some((_turn, gpu)) = gpu() else { return };
    let block = MemoryBlock::device(&gpu, 5000, 4096, Mode::Try).unwrap();
    assert_eq!((block.addr() % 4096, read(&gpu, block.addr(), 5000)), (0, vec![0; 5000]));
    let mut options = PoolOptions::default();
    options.sharing = Sharing::Fabric;
    let pool = Pool::new(0, &options).unwrap();
    println!("{gpu:?} gives {}, and a pool with {}", block.backing(), pool.sharing());
    match MemoryBlock::device(&gpu, 1, 1, Mode::Yes) {
        Ok(_) => assert_eq!((block.backing(), pool.sharing()), (&Backing::Fabric, Sharing::Fabric)),
        Err(error) => {
            assert!(error.to_string().contains("IMEX") && *block.backing() != Backing::Fabric, "{error}");
            assert_eq!(pool.sharing(), Sharing::Fd, "{pool:?}");
        }
    }
    block.free().unwrap();
}

#[test]
fn a_pool_with_no_handles_is_registered_and_not_shared() {
    let Some((_turn, gpu)) = gpu() else { return };
    let pool = Pool::new(0, &PoolOptions::default()).unwrap();
    let region = register(&gpu, pool.alloc_blocking(100).unwrap(), 100).unwrap();
    assert!(region.kind() == MemoryKind::Pool && region.share().unwrap().handles.method().is_err());
    // SAFETY: the allocation is never freed.
    let without_gpu = unsafe { Registration::new(None, region.addr(), 100) };
    assert!(without_gpu.unwrap_err().to_string().contains("no GPU"));
}

#[test]
fn pinned_memory_is_recognised() {
    let Some((_turn, gpu)) = gpu() else { return };
    let block = MemoryBlock::pinned(&gpu, 5000).unwrap();
    let region = register(&gpu, block.addr() + 7, 4000).unwrap();
    assert_eq!((region.kind(), region.gpu_addr()), (MemoryKind::Pinned, Some(region.addr())));
    fill(&gpu, region.addr(), 4000);
    assert_filled(&read(&gpu, region.addr(), 4000));
}

#[test]
fn host_regions_may_overlap_and_share_pages() {
    let Some((_turn, gpu)) = gpu() else { return };
    let page = page_size() as usize;
    let mut memory = vec![0_u8; 8 * page];
    let (base, first) = (memory.as_mut_ptr(), memory.as_ptr().align_offset(page) + 100);
    let ranges = [first..first + 200, first + 200..first + 2 * page, first + page..first + 5 * page];
    let regions = ranges.clone().map(|range| register(&gpu, base as u64 + range.start as u64, range.len() as u64));
    // Each is used after those before it have been released.
    for (region, range) in regions.map(Result::unwrap).into_iter().zip(ranges) {
        assert_eq!(region.kind(), MemoryKind::Host);
        fill(&gpu, region.gpu_addr().unwrap(), region.len());
        // SAFETY: the range lies in the vector, and the kernel has ended.
        assert_filled(unsafe { std::slice::from_raw_parts(base.add(range.start), range.len()) });
        region.release().unwrap();
    }
}

#[test]
fn vmm_and_pool_memory_are_freed_only_after_running_kernels() {
    fn part() {
        let gpu = Gpu::open(cuda::load().unwrap(), 0, Mode::Try).unwrap();
        gpu.allocate_for_other_namespaces();
        let (block, pool) =
            (MemoryBlock::device(&gpu, 8, 8, Mode::Try).unwrap(), Pool::new(0, &PoolOptions::default()).unwrap());
        assert!(matches!(block.backing(), Backing::Fabric | Backing::Vmm { .. }), "{}", block.backing());
        let (spinners, pooled) = ([(); 2].map(|()| Spinner::new(&gpu)), pool.alloc_blocking(8).unwrap());
        spinners[0].launch(block.addr());
        spinners[0].assert_is_awaited(|| block.free().unwrap(), || ());
        spinners[1].launch(pooled);
        // SAFETY: the call waits for the kernel.
        spinners[1].assert_is_awaited(|| unsafe { pool.free_blocking(pooled) }.unwrap(), || ());
    }
    launch(Launch { test: "vmm_and_pool_memory_are_freed_only_after_running_kernels", ..Launch::default() }, &[part]);
}
