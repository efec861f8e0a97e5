//! GDRCopy's loader, pins and path selection, against stand-in libraries. No GPU takes part.
#![cfg(feature = "std")]

use std::cell::RefCell;
use std::path::Path;
use std::thread;

use log::Level;
use peal::internals::gdr::stand_in::{Build, StandIn};
use peal::internals::gdr::{Backend, Gdr, GdrAttribute, GpuRange, PinKind, Pinned, ShortCopy};
use peal::{Mode, Result, Status};

const PAGE: usize = 65536;
const EIO: i32 = 5;

/// Three GPU pages of one allocation.
struct Memory {
    base: u64,
    _bytes: Vec<u8>,
}

impl Memory {
    fn new() -> Self {
        let mut bytes = vec![0; 4 * PAGE];
        Self { base: bytes.as_mut_ptr().expose_provenance().next_multiple_of(PAGE) as u64, _bytes: bytes }
    }

    fn range(&self, offset: usize, len: usize) -> GpuRange {
        GpuRange { address: self.base + offset as u64, len, allocation: self.base..self.base + 3 * PAGE as u64 }
    }

    fn pin(&self, gdr: &Gdr, offset: usize, len: usize) -> Result<Pinned> {
        // SAFETY: every test drops its pins before its memory.
        unsafe { gdr.pin(&self.range(offset, len), true) }
    }

    fn select(&self, gdr: &Gdr, kind: PinKind, driver: u32, quiet: bool) -> Result<ShortCopy> {
        // SAFETY: as in `pin`.
        unsafe { ShortCopy::select(gdr, kind, Some(driver), &self.range(0, 8), quiet) }
    }

    fn at<const N: usize>(&self, offset: usize) -> [u8; N] {
        assert!(offset + N <= 3 * PAGE);
        // SAFETY: the bytes are in the vector.
        unsafe { *std::ptr::with_exposed_provenance(self.base as usize + offset) }
    }

    fn pin_call(&self, offset: usize, len: usize, flags: u32) -> String {
        format!("pin {:#x} {len} {flags}", self.base + offset as u64)
    }
}

fn opened(library: &StandIn, mode: Mode, pcie: Mode) -> Gdr {
    let gdr = library.open(mode, pcie).unwrap();
    library.take_calls();
    gdr
}

#[track_caller]
fn assert_fails<T>(result: Result<T>, status: Status, cause: &str) {
    let error = result.err().expect("an error");
    assert!(error.status() == status && error.to_string().contains(cause), "{error:?}");
}

#[track_caller]
fn assert_driver(path: Result<ShortCopy>, cause: &str) {
    assert!(matches!(&path, Ok(ShortCopy::Driver { why }) if why.to_string().contains(cause)), "{path:?}");
}

/// What this thread logs during `action`.
fn logged(action: impl FnOnce()) -> Vec<(Level, String)> {
    thread_local!(static LINES: RefCell<Vec<(Level, String)>> = const { RefCell::new(Vec::new()) });
    struct Recorder;
    impl log::Log for Recorder {
        fn enabled(&self, _: &log::Metadata) -> bool {
            true
        }
        fn log(&self, record: &log::Record) {
            LINES.with_borrow_mut(|lines| lines.push((record.level(), record.args().to_string())));
        }
        fn flush(&self) {}
    }
    let _ = log::set_logger(&Recorder);
    log::set_max_level(log::LevelFilter::Trace);
    LINES.take();
    action();
    LINES.take()
}

#[test]
fn an_unaligned_range_is_pinned_by_whole_pages_and_reaches_only_its_own_bytes() {
    let (library, memory) = (StandIn::new(Build::KERNEL_MODULE), Memory::new());
    let gdr = opened(&library, Mode::Yes, Mode::No);
    let pinned = memory.pin(&gdr, 2 * PAGE - 3, 6).unwrap();
    assert_eq!(library.take_calls(), [&memory.pin_call(PAGE, 2 * PAGE, 0), "map", "info"]);

    pinned.write(1, b"peal!").unwrap();
    assert_eq!(&memory.at(2 * PAGE - 4), b"\0\0peal!\0");
    let mut back = [0; 3];
    pinned.read(2, &mut back).unwrap();
    assert_eq!(&back, b"eal");
    pinned.write(6, &[]).unwrap();
    for (offset, len) in [(0, 7), (6, 1), (7, 0), (usize::MAX, 2)] {
        assert_fails(pinned.write(offset, &vec![1; len]), Status::OutOfRange, "of 6");
        assert_fails(pinned.read(offset, &mut vec![1; len]), Status::OutOfRange, "of 6");
    }
    assert_eq!(library.copies(), 3);

    drop(gdr);
    pinned.write(0, b"!").unwrap();
    drop(pinned);
    assert_eq!(library.take_calls(), ["unmap", "unpin", "close"]);
}

#[test]
fn ranges_that_share_a_page_outlive_each_other() {
    let (library, memory) = (StandIn::new(Build::KERNEL_MODULE), Memory::new());
    let gdr = opened(&library, Mode::Yes, Mode::No);
    let (first, second) = (memory.pin(&gdr, 0, 512).unwrap(), memory.pin(&gdr, 512, 512).unwrap());
    first.write(511, b"a").unwrap();
    first.release().unwrap();
    second.write(0, b"b").unwrap();
    assert_eq!(&memory.at(511), b"ab");
}

#[test]
fn bad_ranges_never_reach_the_library() {
    let (library, memory) = (StandIn::new(Build::KERNEL_MODULE), Memory::new());
    let gdr = opened(&library, Mode::Try, Mode::Try);
    assert_fails(memory.pin(&gdr, 3 * PAGE - 1, 2), Status::Unsupported, "one allocation");
    assert_fails(memory.pin(&gdr, 0, 0), Status::InvalidArgument, "empty");
    assert_fails(memory.pin(&gdr, 0, usize::MAX), Status::InvalidArgument, "last address");
    assert_eq!(library.take_calls(), [""; 0]);
}

#[test]
fn a_mapping_that_does_not_hold_the_range_is_refused() {
    let (library, memory) = (StandIn::new(Build::KERNEL_MODULE), Memory::new());
    let gdr = opened(&library, Mode::Yes, Mode::No);
    for skew in [8, -8] {
        library.skew(skew);
        assert_fails(memory.pin(&gdr, 0, PAGE), Status::Driver, "the library mapped");
    }
}

#[test]
fn the_dma_buf_back_end_gets_host_pages_and_no_call_for_the_kernel_module() {
    let (library, memory) = (StandIn::new(Build::DMA_BUF), Memory::new());
    let gdr = opened(&library, Mode::Yes, Mode::No);
    assert_eq!(gdr.runtime().unwrap().backend(), Backend::DmaBuf);
    // SAFETY: the call has no precondition.
    let host_page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    memory.pin(&gdr, host_page + 5, 2).unwrap().write(0, b"ok").unwrap();
    assert_eq!(&memory.at(host_page + 5), b"ok");
    assert_eq!(library.take_calls(), [&memory.pin_call(host_page, host_page, 0), "map", "info", "unmap", "unpin"]);

    for omit in [&["gdr_get_info_v2"][..], &["gdr_get_info_v2", "gdr_get_attribute"]] {
        let library = StandIn::new(Build { omit, ..Build::DMA_BUF });
        assert_fails(library.open(Mode::Yes, Mode::No), Status::Unsupported, "gdr_get_info_v2");
    }
}

#[test]
fn each_optional_symbol_may_be_missing() {
    let of_2_3 = ["gdr_get_attribute", "gdr_pin_buffer_v2", "gdr_get_info_v2"];
    let table: [(&[&str], _, _, _, _, _); 6] = [
        (&["gdr_runtime_get_version"], (2, 6), None, GdrAttribute::Value(0), 1, "info"),
        (&["gdr_get_attribute"], (2, 6), Some((2, 6)), GdrAttribute::Missing, 1, "info"),
        (&["gdr_pin_buffer_v2"], (2, 6), Some((2, 6)), GdrAttribute::Value(0), 0, "info"),
        (&["gdr_get_info"], (2, 5), Some((2, 5)), GdrAttribute::Failed(22), 1, "info"),
        (&["gdr_get_info_v2"], (2, 6), Some((2, 6)), GdrAttribute::Value(0), 1, "info_v1"),
        (&of_2_3, (2, 3), Some((2, 3)), GdrAttribute::Missing, 0, "info_v1"),
    ];
    for (omit, version, told, dma_buf, flags, info) in table {
        let (library, memory) = (StandIn::new(Build { omit, version, ..Build::KERNEL_MODULE }), Memory::new());
        let gdr = opened(&library, Mode::Yes, Mode::Try);
        let runtime = gdr.runtime().unwrap();
        assert_eq!((runtime.version, runtime.dma_buf), (told, dma_buf), "without {omit:?}");
        memory.pin(&gdr, 9, 2).unwrap().write(0, b"ok").unwrap();
        assert_eq!(&memory.at(9), b"ok");
        assert_eq!(library.take_calls(), [&memory.pin_call(0, PAGE, flags), "map", info, "unmap", "unpin"]);
    }
}

#[test]
fn a_symbol_of_another_library_is_not_taken() {
    let other = StandIn::new(Build::DMA_BUF);
    let library = StandIn::new(Build { omit: &["gdr_get_attribute"], needs: Some(&other), ..Build::KERNEL_MODULE });
    assert_eq!(library.open(Mode::Yes, Mode::No).unwrap().runtime().unwrap().dma_buf, GdrAttribute::Missing);
}

#[test]
fn an_unusable_library_is_recorded_under_try_and_an_error_under_yes() {
    let (incomplete, closed) =
        (StandIn::new(Build { omit: &["gdr_map"], ..Build::DMA_BUF }), StandIn::new(Build::DMA_BUF));
    closed.fail("open", EIO, 2);
    let absent = Path::new("/nonexistent/libgdrapi.so.2");
    for (path, cause) in [(absent, "/nonexistent/"), (incomplete.path(), "no gdr_map"), (closed.path(), "gdrdrv")] {
        // SAFETY: these are stand-ins, or nothing.
        let open = |mode| unsafe { Gdr::open_at(path, mode, Mode::No) };
        assert_fails(open(Mode::Yes), Status::Unsupported, cause);
        assert_driver(Memory::new().select(&open(Mode::Try).unwrap(), PinKind::Device, 13050, false), cause);
    }
    closed.take_calls();
    assert_fails(closed.open(Mode::No, Mode::Yes).unwrap().runtime(), Status::Unsupported, "turned off");
    assert_eq!(closed.take_calls(), [""; 0]);
}

#[test]
fn pcie_modes() {
    let (library, memory) = (StandIn::new(Build::KERNEL_MODULE), Memory::new());
    let table: [(_, _, &[u32], _); 5] = [
        (Mode::No, 0, &[0], Some(false)),
        (Mode::Try, 0, &[1], Some(true)),
        (Mode::Try, 1, &[1, 0], Some(false)),
        (Mode::Yes, 0, &[1], Some(true)),
        (Mode::Yes, 1, &[1], None),
    ];
    for (pcie, failures, flags, forced) in table {
        let gdr = opened(&library, Mode::Yes, pcie);
        library.fail("pin", EIO, failures);
        assert_eq!(memory.pin(&gdr, 0, 8).ok().map(|pinned| pinned.forced_pcie().is_ok()), forced);
        let pins: Vec<_> = library.take_calls().into_iter().filter(|call| call.starts_with("pin")).collect();
        assert_eq!(pins, flags.iter().map(|&flags| memory.pin_call(0, PAGE, flags)).collect::<Vec<_>>());
    }
    let old = StandIn::new(Build { omit: &["gdr_pin_buffer_v2"], ..Build::KERNEL_MODULE });
    assert_fails(old.open(Mode::Try, Mode::Yes), Status::BadSetting, "gdr_pin_buffer_v2");
}

#[test]
fn a_failed_step_is_undone_and_quiet_changes_only_the_log_level() {
    let (library, memory) = (StandIn::new(Build::KERNEL_MODULE), Memory::new());
    let steps: [(_, _, &[&str]); 3] = [
        ("pin", "gdr_pin_buffer", &[]),
        ("map", "gdr_map", &["map", "unpin"]),
        ("info", "gdr_get_info", &["map", "info", "unmap", "unpin"]),
    ];
    for (step, cause, after_pin) in steps {
        for mode in [Mode::Try, Mode::Yes] {
            let gdr = opened(&library, mode, Mode::No);
            let [quiet, loud] = [true, false].map(|quiet| {
                library.fail(step, EIO, 1);
                let lines = logged(|| match (mode, memory.select(&gdr, PinKind::Device, 13050, quiet)) {
                    (Mode::Yes, path) => assert_fails(path, Status::Driver, cause),
                    (_, path) => assert_driver(path, cause),
                });
                assert_eq!(library.take_calls()[1..], *after_pin);
                lines
            });
            let message = &quiet[0].1;
            assert!(message.contains(cause), "{message}");
            assert_eq!(quiet, [(Level::Debug, message.clone())]);
            assert_eq!(loud, [(Level::Error, message.clone())]);
        }
    }
}

#[test]
fn a_failed_release_is_returned_and_the_other_step_still_runs() {
    let (library, memory) = (StandIn::new(Build::KERNEL_MODULE), Memory::new());
    let gdr = opened(&library, Mode::Yes, Mode::No);
    for (step, cause) in [("unmap", "gdr_unmap"), ("unpin", "gdr_unpin_buffer")] {
        library.fail(step, EIO, 1);
        assert_fails(memory.pin(&gdr, 0, 8).unwrap().release(), Status::Driver, cause);
        assert_eq!(library.take_calls()[3..], ["unmap", "unpin"]);
    }
}

#[test]
fn stream_ordered_memory_is_pinned_only_when_it_qualifies() {
    let (library, memory) = (StandIn::new(Build::DMA_BUF), Memory::new());
    let pool = |gdr: &Gdr, driver| memory.select(gdr, PinKind::StreamOrdered, driver, true);
    let (gdr, required) = (opened(&library, Mode::Try, Mode::No), opened(&library, Mode::Yes, Mode::No));
    assert_driver(pool(&gdr, 13040), "13040 is older");
    assert_fails(pool(&required, 13040), Status::Unsupported, "13040 is older");
    assert_driver(memory.select(&gdr, PinKind::Managed, 13050, true), "managed");
    assert_eq!(library.take_calls(), [""; 0]);

    assert!(matches!(pool(&gdr, 13050), Ok(ShortCopy::Gdr(_))));
    library.fail("pin", EIO, 1);
    assert_driver(pool(&gdr, 13050), "gdr_pin_buffer");

    for (build, cause) in [
        (Build::KERNEL_MODULE, "kernel module"),
        (Build { version: (2, 5), ..Build::KERNEL_MODULE }, "2.5 is older than 2.6"),
        (Build { omit: &["gdr_get_attribute"], ..Build::DMA_BUF }, "no gdr_get_attribute"),
    ] {
        let library = StandIn::new(build);
        let gdr = opened(&library, Mode::Try, Mode::No);
        assert_driver(pool(&gdr, 13050), cause);
        assert!(matches!(memory.select(&gdr, PinKind::Device, 12000, true), Ok(ShortCopy::Gdr(_))));
    }
}

/// The stand-in yields inside each call, and reports any other call that enters meanwhile.
#[test]
fn calls_are_serialised_across_sessions() {
    let (library, memory) = (StandIn::new(Build::KERNEL_MODULE), Memory::new());
    thread::scope(|scope| {
        for offset in 0..4 {
            let (library, memory) = (&library, &memory);
            scope.spawn(move || {
                for round in 1..=20 {
                    let gdr = library.open(Mode::Yes, Mode::No).unwrap();
                    memory.pin(&gdr, offset, 1).unwrap().write(0, &[round]).unwrap();
                }
            });
        }
    });
    assert_eq!(memory.at(0), [20, 20, 20, 20, 0]);
}
