//! `Gpu`, `Stream` and `Module`, on the fake driver.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::fake::{Hardware, Machine, Process};
use super::*;
use crate::memory::MemoryBlock;
use crate::{Config, Device, Mode, Status};

fn process(imex: bool) -> Arc<Process> {
    Machine::new(Hardware { imex, devices: 2, ..Hardware::default() }).process()
}

#[test]
fn the_context_flag_is_set_once_and_keeps_the_applications_flags() {
    let process = process(true);
    process.preset_flags(0, 0x04);
    let gpus = [process.open(0, Mode::Try).unwrap(), process.open(0, Mode::Yes).unwrap()];
    assert_eq!((process.flags(0), process.count("cuCtxSetFlags")), (0x84, 1));
    assert!(gpus.iter().all(|gpu| gpu.has_sync_memops() && gpu.why_no_fabric().is_none()));
}

#[test]
fn the_context_flag_is_left_alone_when_no_fabric_memory_will_be_made() {
    for (imex, mode, why) in [(true, Mode::No, "turned off"), (false, Mode::Try, "IMEX")] {
        let process = process(imex);
        let gpu = process.open(0, mode).unwrap();
        assert_eq!((process.flags(0), gpu.has_sync_memops()), (0, false));
        assert!(gpu.why_no_fabric().unwrap().to_string().contains(why));
    }
}

#[test]
fn required_fabric_without_a_channel_names_imex() {
    let old_driver = Hardware { attributes: [(Attribute::FabricHandles, None)].into(), ..Hardware::default() };
    for process in [process(false), Machine::new(old_driver).process()] {
        let error = process.open(0, Mode::Yes).unwrap_err();
        assert!(error.status() == Status::Unsupported && error.to_string().contains("IMEX"), "{error}");
        assert_eq!(process.leaks(), [""; 0]);
    }
}

#[test]
fn a_missing_gpu_is_named() {
    let error = process(false).open(2, Mode::No).unwrap_err();
    assert_eq!(error.status(), Status::InvalidArgument);
    assert_eq!(error.to_string(), "there is no GPU 2: this process sees 2");
}

#[test]
fn the_callers_context_comes_back() {
    let process = process(false);
    process.preset_flags(1, 0x02);
    let (ours, callers) = (process.open(0, Mode::No).unwrap(), process.open(1, Mode::No).unwrap());
    let entered = callers.enter().unwrap();
    ours.synchronize().unwrap();
    assert_eq!(process.context_flags(), Ok(0x02));
    drop(entered);
    assert_eq!(process.context_flags().unwrap_err().code, Code::INVALID_CONTEXT);
}

#[test]
fn copies_disturb_neither_a_running_kernel_nor_a_capture() {
    let machine = Machine::new(Hardware::default());
    let process = machine.process();
    let gpu = process.open(0, Mode::Try).unwrap();
    process.set_kernel_running(true);
    process.set_capturing(true);
    let block = MemoryBlock::device(&gpu, 16, 8, Mode::Try).unwrap();
    let mut bytes = [9; 8];
    // SAFETY: all of these lie in the block.
    unsafe {
        gpu.write(block.addr(), b"abcdef").unwrap();
        gpu.copy(block.addr() + 9, block.addr(), 6).unwrap();
        gpu.zero(block.addr() + 11, 2).unwrap();
        gpu.read(block.addr() + 8, &mut bytes).unwrap();
    }
    assert_eq!(&bytes, b"\0ab\0\0ef\0");
    assert_eq!((machine.violations(), process.is_capture_broken()), (vec![], false));
    assert_eq!(process.alloc(1).unwrap_err().code, Code::STREAM_CAPTURE_UNSUPPORTED);
    assert!(process.is_capture_broken());
}

#[test]
fn synchronizing_leaves_a_capture_whole_and_loads_modules_only_when_it_has_none() {
    let machine = Machine::new(Hardware::default());
    let process = machine.process();
    let gpu = open_for(&Config::default(), || Ok(process.clone())).unwrap().unwrap();
    process.set_kernel_running(true);
    process.set_capturing(true);
    gpu.synchronize().unwrap();
    assert_eq!(machine.violations(), ["cuModuleUnload waits for a running kernel"]);
    let loads = |_: &u32| {
        process.take_calls();
        gpu.synchronize().unwrap();
        assert_eq!(process.count("cuModuleUnload"), 1);
        process.count("cuModuleLoadDataEx") > 0
    };
    assert_eq!(Vec::from_iter((2..=70).filter(loads)), [33, 66]);
    drop(gpu);
    assert_eq!((process.leaks(), process.is_capture_broken()), (vec![], false));
}

fn chosen(process: &Arc<Process>, device: Device) -> crate::Result<Option<u32>> {
    let gpu = open_for(&Config { device, ..Config::default() }, || Ok(process.clone()))?;
    Ok(gpu.map(|gpu| gpu.ordinal()))
}

#[test]
fn auto_is_the_calling_threads_current_device() {
    let process = Machine::new(Hardware { devices: 4, ..Hardware::default() }).process_seeing(&[3, 1, 2]);
    process.set_device(2);
    assert_eq!((chosen(&process, Device::Auto), chosen(&process, Device::Gpu(1))), (Ok(Some(2)), Ok(Some(1))));
    assert_eq!(chosen(&process, Device::CurrentGpu), Ok(Some(2)));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            assert_eq!(chosen(&process, Device::Auto), Ok(Some(0)));
            process.set_device(1);
            assert_eq!(chosen(&process, Device::Auto), Ok(Some(1)));
        });
    });
    assert_eq!((chosen(&process, Device::Auto), process.leaks()), (Ok(Some(2)), vec![]));
}

#[test]
fn auto_is_the_cpu_with_no_visible_gpu_and_an_error_with_a_driver_that_fails() {
    assert_eq!(chosen(&Machine::new(Hardware::default()).process_seeing(&[]), Device::Auto), Ok(None));
    for call in ["cuDeviceGetCount", "cuCtxGetDevice", "cuDevicePrimaryCtxRetain", "cuCtxSetFlags"] {
        let process = process(false);
        process.fail(call, 1, Code::NOT_INITIALIZED);
        assert!(chosen(&process, Device::Auto).unwrap_err().to_string().contains(call));
    }
}

#[test]
fn a_context_makes_blocking_copies_to_vmm_memory_finish_with_no_fabric_or_nic() {
    let process = process(false);
    process.preset_flags(0, 0x04);
    assert_eq!((chosen(&process, Device::Auto), process.flags(0)), (Ok(Some(0)), 0x84));
}

#[test]
fn ranks_take_the_gpus_in_turn_from_the_current_one() {
    for (peer_access, mapped) in [(true, &[1, 2, 0][..]), (false, &[1])] {
        let process =
            Machine::new(Hardware { devices: 4, peer_access, ..Hardware::default() }).process_seeing(&[3, 0, 2]);
        process.set_device(1);
        assert_eq!(gpus_for_ranks(&*process, false).unwrap(), [1, 2, 0]);
        assert_eq!(gpus_for_ranks(&*process, true).unwrap(), mapped);
    }
    assert_eq!(gpus_for_ranks(&*Machine::new(Hardware::default()).process(), true).unwrap(), [0]);
}

#[test]
fn any_failure_of_the_fabric_trial_falls_back_under_try() {
    let codes =
        [Code::INVALID_DEVICE, Code::OPERATING_SYSTEM, Code::SYSTEM_NOT_READY, Code::UNKNOWN, Code::NOT_PERMITTED];
    for step in ["cuMemCreate", "cuMemExportToShareableHandle", "cuMemImportFromShareableHandle"] {
        for code in codes {
            let process = process(true);
            process.fail(step, 2, code);
            let why = process.open(0, Mode::Try).unwrap().why_no_fabric().unwrap().to_string();
            assert!(why.contains(step) && why.contains("IMEX"), "{why}");
            assert!(process.open(0, Mode::Yes).unwrap_err().to_string().contains(step));
            assert_eq!(process.leaks(), [""; 0]);
        }
    }
}

#[test]
fn a_long_fill_stops_at_its_last_byte() {
    let gpu = process(false).open(0, Mode::No).unwrap();
    let mut bytes = vec![1_u8; (16 << 20) + 5];
    // SAFETY: the range lies in the vector.
    unsafe { gpu.zero(bytes.as_mut_ptr() as u64 + 1, (16 << 20) + 3) }.unwrap();
    let mut expected = vec![0; bytes.len()];
    (expected[0], expected[(16 << 20) + 4]) = (1, 1);
    assert!(bytes == expected);
}

#[test]
fn a_kernel_keeps_its_module_and_a_borrowed_stream_is_not_destroyed() {
    let process = process(false);
    let seen = Arc::new(AtomicU64::new(0));
    let record = seen.clone();
    // SAFETY: the launch below passes one `u64`.
    process.define_kernel("record", move |arguments| record.store(unsafe { *arguments[0].cast() }, Ordering::Relaxed));
    let gpu = process.open(0, Mode::No).unwrap();
    let stream = Stream::new(&gpu).unwrap();
    // SAFETY: the image is PTX, and the argument suits the kernel.
    unsafe {
        let kernel = Module::load(&gpu, b".version 8.0").unwrap().kernel("record").unwrap();
        kernel.launch(stream.raw(), 1, 32, &mut [std::ptr::from_mut(&mut 42_u64).cast()]).unwrap();
    }
    stream.synchronize().unwrap();
    assert_eq!(seen.load(Ordering::Relaxed), 42);
    drop((stream, gpu));
    assert_eq!(process.leaks(), [""; 0]);
}

#[test]
fn load_errors_carry_the_log_and_the_name() {
    let gpu = process(false).open(0, Mode::No).unwrap();
    // SAFETY: both images are text.
    let (bad, good) = unsafe { (Module::load(&gpu, b"nonsense"), Module::load(&gpu, b".version 8.0")) };
    assert!(bad.unwrap_err().to_string().ends_with("INVALID_PTX (218)\nfatal: missing .version directive"));
    assert!(good.unwrap().kernel("absent").unwrap_err().to_string().starts_with("loading the kernel absent"));
}

#[test]
fn the_installed_driver_loads_or_says_what_to_do() {
    match load() {
        Ok(driver) => assert!(driver.version().unwrap() >= 11_000 && already_loaded().is_some()),
        Err(error) => {
            assert!(["LD_LIBRARY_PATH", "check", "reload"].iter().any(|remedy| error.to_string().contains(remedy)));
        }
    }
}
