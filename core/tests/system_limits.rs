//! CPU ranks under the system's limits on descriptors and memory.

mod processes;

use std::fs::File;
use std::time::Duration;

use peal::{Config, Context, Device, Flags, Mode, Path, Status};
use rustix::process::Resource;

use self::processes::{Launch, open_descriptors, receive, send, set_limit};

fn config() -> Config {
    let mut config = Config::default();
    (config.device, config.mlx5, config.verbs) = (Device::Cpu, Mode::No, Mode::No);
    config
}

#[test]
fn a_thousand_regions_and_their_imports_take_no_descriptor_each() {
    const REGIONS: u64 = 1000;
    fn owner() {
        set_limit(Resource::Nofile, 1024);
        let context = Context::new(&config()).unwrap();
        let before = open_descriptors();
        let regions = Vec::from_iter((0..REGIONS).map(|_| context.alloc(4096).unwrap()));
        let keys = Vec::from_iter(regions.iter().map(|region| region.key().unwrap()));
        assert_eq!(open_descriptors(), before + 1);
        send(&context.address());
        keys.iter().for_each(|key| send(key));
        receive();
        assert!(regions.iter().map(|region| region.signal_read(4088).unwrap()).eq(1..=REGIONS));
        send(b"");
    }
    fn importer() {
        set_limit(Resource::Nofile, 1024);
        let peer = Context::new(&config()).unwrap().connect(&receive()).unwrap();
        let before = open_descriptors();
        let imports = Vec::from_iter((0..REGIONS).map(|_| peer.import(&receive()).unwrap()));
        // The control thread opens one for the peer's process after the connection is made.
        assert!(open_descriptors() <= before + 1);
        for (number, import) in (1..).zip(&imports) {
            assert_eq!(import.path(), Path::Mapped);
            import.put_value(4088, number, 8, 0, Flags::empty()).unwrap();
        }
        peer.flush(0, Duration::from_secs(30)).unwrap();
        send(b"");
        receive();
    }
    let test = "a_thousand_regions_and_their_imports_take_no_descriptor_each";
    Launch { test, ..Launch::default() }.run(&[owner, importer]);
}

#[test]
fn a_forked_child_that_drops_a_region_frees_none_of_its_parents_bytes() {
    fn part() {
        let file = peal::internals::memory::SharedFile::default();
        let block = peal::internals::memory::MemoryBlock::shared_host(&file, 8).unwrap();
        let word = block.addr() as *mut u64;
        // SAFETY: the word is the block's, and the child only makes system calls.
        unsafe {
            word.write_volatile(7);
            if libc::fork() == 0 {
                drop(block);
                libc::_exit(0);
            }
            assert!(libc::wait(std::ptr::null_mut()) > 0);
            assert_eq!(word.read_volatile(), 7);
        }
    }
    let test = "a_forked_child_that_drops_a_region_frees_none_of_its_parents_bytes";
    Launch { test, ..Launch::default() }.run(&[part]);
}

#[test]
fn each_limit_is_named_with_its_value() {
    #[track_caller]
    fn assert_names(error: peal::Error, words: &str) {
        assert!(error.to_string().contains(words), "{error}");
    }
    fn part() {
        let context = Context::new(&config()).unwrap();
        set_limit(Resource::Nofile, 77);
        let files = Vec::from_iter(std::iter::from_fn(|| File::open("/dev/null").ok()));
        assert_names(context.alloc(8).unwrap_err(), "raise `ulimit -n`, which is 77");
        assert_names(Context::new(&config()).unwrap_err(), "raise `ulimit -n`, which is 77");
        drop(files);

        set_limit(Resource::As, 4 << 30);
        assert_names(context.alloc(8 << 30).unwrap_err(), "raise `ulimit -v`, which is 4194304 KiB");
        let mut large = config();
        (large.peers, large.channels, large.queue_depth) = (4096, 256, 32768);
        let error = Context::new(&large).unwrap_err();
        assert_eq!(error.status(), Status::OutOfMemory);
        assert_names(error, "PEAL_CHANNELS=256, PEAL_QUEUE_DEPTH=32768");

        // A thread's own arena would take 64 MiB of address space, at a time of the thread's choosing.
        // SAFETY: it only sets a limit of the allocator.
        unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
        // This leaves room for a default context, and not for any one of these tables.
        let second = Context::new(&config()).unwrap();
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let used_kib = status.lines().find_map(|line| line.strip_prefix("VmSize:")?.strip_suffix("kB")).unwrap();
        drop(second);
        set_limit(Resource::As, (used_kib.trim().parse::<u64>().unwrap() << 10) + (16 << 20));
        for (name, most) in [("REGIONS", "1048576"), ("IMPORTS", "4194304"), ("REQUESTS", "1048576")] {
            let mut large = config();
            large.set(name, most).unwrap();
            assert_names(Context::new(&large).unwrap_err(), &format!("PEAL_{name}={most}"));
        }

        // The limit is on one allocation, and not on their sum.
        set_limit(Resource::Fsize, 1 << 20);
        assert_names(context.alloc(2 << 20).unwrap_err(), "raise `ulimit -f`, which is 1024 KiB");
        let _regions = [(); 3].map(|()| context.alloc(1 << 20).unwrap());
    }
    Launch { test: "each_limit_is_named_with_its_value", ..Launch::default() }.run(&[part]);
}
