//! Whole contexts, each test in processes of its own.

use std::io::Write;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use peal::internals::cuda::{Gpu, Stream};
use peal::internals::memory::MemoryBlock;
use peal::{Config, Context, Flags, MemoryKind, Mode, Path, Region, SignalOp};
use rustix::process::Resource;

use super::driver::{self, Spinner, map_handles};
use super::processes::{Launch, die, open_descriptors, receive, send, set_limit};
use super::{assert_filled, launch};

const PATIENCE: Duration = Duration::from_secs(10);
const PROMPT: Flags = Flags::empty();

fn context_with(change: impl FnOnce(&mut Config)) -> (Context, Arc<Gpu>) {
    let mut config = Config::from_env().unwrap();
    (config.mlx5, config.verbs) = (Mode::No, Mode::No);
    change(&mut config);
    let context = Context::new(&config).unwrap();
    let gpu = peal::internals::gpu_of(&context).unwrap().clone();
    (context, gpu)
}

fn context() -> (Context, Arc<Gpu>) {
    set_limit(Resource::Nofile, 1024);
    context_with(|_| ())
}

fn register(context: &Context, addr: u64, len: u64) -> Region {
    // SAFETY: callers keep the memory to the end of the process.
    unsafe { context.register(addr as *mut u8, len) }.unwrap()
}

fn run(test: &str, parts: &[fn()]) {
    launch(Launch { test: &format!("contexts::{test}"), ..Launch::default() }, parts);
}

/// Has [`write_words`] map the regions, and write its numbers at these offsets of each in turn.
fn have_written(context: &Context, regions: &[Region], offsets: impl Fn(usize) -> Vec<u64>) {
    let before = open_descriptors();
    send(&context.address());
    for (index, region) in regions.iter().enumerate() {
        send(&region.key().unwrap());
        send(zerocopy::IntoBytes::as_bytes(&offsets(index)[..]));
    }
    send(b"");
    receive();
    let places = regions
        .iter()
        .enumerate()
        .flat_map(|(index, region)| offsets(index).into_iter().zip(std::iter::repeat(region)));
    (1..).zip(places).for_each(|(number, (offset, region))| assert_eq!(region.signal_read(offset), Ok(number)));
    assert!(open_descriptors() < before + 20);
    send(b"");
}

fn write_words() {
    let (context, _) = context();
    let peer = context.connect(&receive()).unwrap();
    let (before, mut numbers, mut imports) = (open_descriptors(), 1.., Vec::new());
    for key in std::iter::repeat_with(receive).take_while(|key| !key.is_empty()) {
        let import = peer.import(&key).unwrap();
        assert_eq!((import.path(), import.why_not_mapped()), (Path::Mapped, None));
        for (offset, number) in receive().as_chunks().0.iter().zip(&mut numbers) {
            import.put_value(u64::from_ne_bytes(*offset), number, 8, 0, PROMPT).unwrap();
        }
        imports.push(import);
    }
    peer.flush(0, PATIENCE).unwrap();
    assert!(open_descriptors() < before + 20);
    send(b"");
    receive();
}

#[test]
fn a_buffer_of_8_handles_is_registered_and_mapped_200_times() {
    fn owner() {
        const HANDLE: u64 = 2 << 20;
        let (context, gpu) = context();
        let start = map_handles(&gpu, 8, HANDLE);
        let regions = Vec::from_iter((0..200).map(|_| register(&context, start, 8 * HANDLE)));
        have_written(&context, &regions, |index| vec![index as u64 % 8 * HANDLE + index as u64 * 8]);
    }
    run("a_buffer_of_8_handles_is_registered_and_mapped_200_times", &[owner, write_words]);
}

#[test]
fn a_region_of_4096_handles_is_mapped() {
    fn owner() {
        let (context, gpu) = context();
        // PyTorch's have 20 MiB, and a GPU with less than 90 GiB gets smaller ones.
        let handle = (driver::free_bytes(&gpu) / 10 * 9 / 4096).min(20 << 20) >> 21 << 21;
        eprintln!("4,096 handles of {} MiB", handle >> 20);
        let region = register(&context, map_handles(&gpu, 4096, handle), 4096 * handle);
        have_written(&context, &[region], |_| Vec::from_iter((1..=4096).map(|end| end * handle - 8)));
    }
    run("a_region_of_4096_handles_is_mapped", &[owner, write_words]);
}

#[test]
fn pods_with_their_own_namespaces_map_through_a_socket_in_a_shared_folder() {
    fn owner() {
        let (context, gpu) = context();
        let regions = [register(&context, map_handles(&gpu, 2, 2 << 20), 4 << 20), context.alloc(4 << 20).unwrap()];
        have_written(&context, &regions, |_| vec![0, (4 << 20) - 8]);
    }
    let under = ["unshare", "--user", "--map-root-user", "--pid", "--net", "--fork", "--kill-child", "--mount-proc"];
    let test = "contexts::pods_with_their_own_namespaces_map_through_a_socket_in_a_shared_folder";
    let tried = std::process::Command::new(under[0]).args(&under[1..]).arg("true").output();
    if !super::processes::is_part() && !tried.is_ok_and(|output| output.status.success()) {
        return println!("SKIP[hardware] {test}: this machine lets no user make namespaces");
    }
    let folder = (!super::processes::is_part()).then(|| tempfile::tempdir().unwrap());
    let variables = [("PEAL_SOCKET_DIR", folder.as_ref().map_or("", |folder| folder.path().to_str().unwrap()))];
    launch(Launch { test, under: &under, variables: &variables }, &[owner, write_words]);
}

#[test]
fn a_dead_owners_memory_is_free_with_the_last_import() {
    const HALF: u64 = 6 << 30;
    fn owner() {
        let (context, gpu) = context();
        let plain = gpu.enter().and_then(|_entered| gpu.driver().alloc(HALF)).unwrap();
        let regions = [plain, map_handles(&gpu, 6, HALF / 6)].map(|start| register(&context, start, HALF));
        send(&context.address());
        regions.iter().for_each(|region| send(&region.key().unwrap()));
        receive();
        die();
    }
    fn importer() {
        let (context, gpu) = context();
        let peer = context.connect(&receive()).unwrap();
        let imports = [(); 2].map(|()| peer.import(&receive()).unwrap());
        assert!(imports.iter().all(|import| import.path() == Path::Mapped));
        let before = driver::free_bytes(&gpu);
        send(b"");
        wait_until("the owner is lost", || peer.failure().unwrap().is_some());
        imports.into_iter().for_each(|import| import.release().unwrap());
        wait_until("the memory is free", || driver::free_bytes(&gpu) >= before + 2 * HALF);
        drop(peer);
    }
    run("a_dead_owners_memory_is_free_with_the_last_import", &[owner, importer]);
}

fn wait_until(what: &str, holds: impl Fn() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < PATIENCE, "it never came about that {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

#[test]
fn reusing_a_peers_slot_leaves_a_capture_whole() {
    fn part() {
        let ((context, gpu), (other, _)) = (context_with(|config| config.peers = 1), context());
        context.connect(&other.address()).unwrap().disconnect().unwrap();
        let (running, captured) = (Spinner::new(&gpu), Spinner::new(&gpu));
        let (mark, scratch) = (MemoryBlock::pinned(&gpu, 8).unwrap(), context.alloc(64 << 10).unwrap());
        // It is too long for GDRCopy.
        let copy = || scratch.write(0, &[1; 64 << 10]).unwrap();
        running.launch(mark.addr());
        let nodes = driver::capture(captured.stream(), || {
            captured.launch(mark.addr());
            running.assert_is_awaited(|| drop(context.connect(&other.address()).unwrap()), copy);
            captured.launch(mark.addr());
        });
        assert_eq!(nodes, 2);
    }
    run("reusing_a_peers_slot_leaves_a_capture_whole", &[part]);
}

/// Puts all of `source` to another rank's GPU from the host and from a kernel, mapped and not, and checks each.
/// `more` gets the region, an import of what was put, and a flush.
fn put_on_each_path(addr: u64, len: u64, kind: MemoryKind, more: fn(&Region, &peal::Import, &dyn Fn())) {
    for (mapped, path) in [(Mode::Yes, Path::Mapped), (Mode::No, Path::Loopback)] {
        let ((context, gpu), (other, _)) = (context_with(|config| config.mapped = mapped), self::context());
        let (source, peer) = (register(&context, addr, len), context.connect(&other.address()).unwrap());
        let (signal, stream) = (other.alloc(8).unwrap(), Stream::new(&gpu).unwrap());
        let flag = peer.import(&signal.key().unwrap()).unwrap();
        for by_kernel in [false, true] {
            let target = other.alloc(len).unwrap();
            let to = peer.import(&target.key().unwrap()).unwrap();
            assert_eq!((source.kind(), to.path()), (kind, path));
            if by_kernel {
                // SAFETY: the stream is this GPU's, and is waited for.
                unsafe { to.stream_put_signal(0, &source, 0, len, &flag, 0, SignalOp::Set, 1, 0, stream.raw()) }
                    .unwrap();
                stream.synchronize().and(signal.wait_signal(0, peal::Compare::Eq, 1, PATIENCE)).unwrap();
            } else {
                to.put(0, &source, 0, len, 0, PROMPT).and(peer.flush(0, PATIENCE)).unwrap();
            }
            assert_filled(&contents(&target));
            more(&source, &to, &|| peer.flush(0, PATIENCE).unwrap());
        }
    }
}

fn contents(region: &Region) -> Vec<u8> {
    let mut bytes = vec![0; region.len() as usize];
    region.read(0, &mut bytes).map(|()| bytes).unwrap()
}

fn pattern(len: usize) -> Vec<u8> {
    Vec::from_iter((0..len).map(|index| (index % 251) as u8))
}

#[test]
fn a_read_only_file_is_a_source() {
    fn part() {
        const LEN: usize = 1_000_003;
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(&pattern(LEN)).unwrap();
        // SAFETY: the kernel picks an address that nothing uses.
        let addr =
            unsafe { libc::mmap(std::ptr::null_mut(), LEN, libc::PROT_READ, libc::MAP_SHARED, file.as_raw_fd(), 0) };
        put_on_each_path(addr as u64, LEN as u64, MemoryKind::Host, |source, _, _| assert_filled(&contents(source)));
    }
    run("a_read_only_file_is_a_source", &[part]);
}

#[test]
fn a_pool_that_the_application_pinned_in_four_chunks_is_one_region() {
    fn part() {
        const CHUNK: u64 = 256 << 10;
        let ((_context, gpu), pool) = (context(), MemoryBlock::host(4 * CHUNK).unwrap());
        let (_entered, addr, len) = (gpu.enter().unwrap(), pool.addr() + 7, 4 * CHUNK - 10);
        // SAFETY: all of these ranges lie in the block, which lasts as long as the process uses the GPU.
        unsafe {
            (0..4).for_each(|index| gpu.driver().register_host(pool.addr() + index * CHUNK, CHUNK).unwrap());
            std::ptr::copy(pattern(len as usize).as_ptr(), addr as *mut u8, len as usize);
        }
        put_on_each_path(addr, len, MemoryKind::Pinned, |pool, from, flush| {
            pool.write(0, &vec![0; pool.len() as usize]).unwrap();
            pool.get(0, from, 0, pool.len(), 0, PROMPT).unwrap();
            flush();
            assert_filled(&contents(pool));
        });
        die();
    }
    run("a_pool_that_the_application_pinned_in_four_chunks_is_one_region", &[part]);
}

#[test]
fn a_default_context_takes_the_current_device() {
    fn part() {
        let driver = peal::internals::cuda::load().unwrap();
        let last = Gpu::open(driver.clone(), driver.device_count().unwrap() - 1, Mode::No).unwrap();
        assert_eq!(driver.current_device(), Ok(None));
        let _entered = last.enter().unwrap();
        assert_eq!(
            (driver.current_device(), context().0.gpu_ordinal()),
            (Ok(Some(last.ordinal())), Some(last.ordinal()))
        );
        driver.native_atomics_by_uuid(last.uuid(), last.uuid()).expect("NVML knows the GPU by the driver's UUID");
    }
    run("a_default_context_takes_the_current_device", &[part]);
}
