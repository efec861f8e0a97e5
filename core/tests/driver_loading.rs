//! Which libraries are loaded, and what their failures mean, with mocks of the CUDA driver and NVML.

mod processes;

use std::process::Command;

use peal::internals::cuda;
use peal::{Config, Context, Device, Status};
use tempfile::TempDir;

use self::processes::{Launch, is_part};

/// `cuInit` returns `MOCK_CODE`.
const DRIVER: &str = "
#include <stdlib.h>
int cuInit(unsigned flags) { return atoi(getenv(\"MOCK_CODE\")); }";

/// It has two GPUs, and the thread is on the second. Opening one fails with 100 × its ordinal + 1.
const TWO_GPUS: &str = "
int cuInit(unsigned flags) { return 0; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = 70 + ordinal; return 0; }
int cuCtxGetDevice(int *device) { *device = 71; return 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) { return 100 * (device - 70) + 1; }";

const STUB: &str = "
#include <stdlib.h>
__attribute__((constructor)) static void loaded(void) { abort(); }";

/// It has two GPUs, whose atomics are native from the first to the second alone.
const NVML: &str = "
#include <string.h>
static int is_started;
int nvmlInit_v2(void) { is_started = 1; return 0; }
int nvmlDeviceGetHandleByUUID(const char *uuid, long *device) {
    *device = !strcmp(uuid, \"GPU-00010203-0405-0607-0809-0a0b0c0d0e0f\") ? 1
            : !strcmp(uuid, \"GPU-ffffffff-ffff-ffff-ffff-ffffffffffff\") ? 2 : 0;
    return !is_started ? 1 : *device ? 0 : 6;
}
int nvmlDeviceGetP2PStatus(long from, long to, int index, int *status) {
    *status = from == 1 && to == 2 && index == 3 ? 0 : 5;
    return 0;
}";

/// A folder of these libraries and the toolkit's stub. A source of no bytes gives a library that is damaged.
fn libraries(sources: &[(&str, &str)]) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for (name, source) in sources.iter().chain([&("libcuda.so", STUB)]) {
        let (library, file) = (folder.path().join(name), folder.path().join("source.c"));
        std::fs::write(if source.is_empty() { &library } else { &file }, source).unwrap();
        if !source.is_empty() {
            assert!(
                Command::new("cc").args(["-shared", "-fPIC", "-o"]).args([library, file]).status().unwrap().success()
            );
        }
    }
    folder
}

/// Runs `part` once for each of `codes`, with these libraries ahead of the machine's own.
fn run(test: &str, sources: &[(&str, &str)], codes: &[&str], part: fn()) {
    let folder = (!is_part()).then(|| libraries(sources));
    let path = folder.as_ref().map_or("", |folder| folder.path().to_str().unwrap());
    for code in codes {
        let variables = [("LD_LIBRARY_PATH", path), ("MOCK_CODE", code), ("CUDA_VISIBLE_DEVICES", "")];
        Launch { test, variables: &variables, ..Launch::default() }.run(&[part]);
    }
}

fn is_a_cpu_rank() {
    assert_eq!(Context::new(&Config::default()).unwrap().gpu_ordinal(), None);
}

#[test]
fn the_stub_is_not_loaded_where_it_is_the_only_library() {
    run("the_stub_is_not_loaded_where_it_is_the_only_library", &[], &[""], is_a_cpu_rank);
}

#[test]
fn a_driver_with_no_visible_gpu_gives_a_cpu_rank() {
    run("a_driver_with_no_visible_gpu_gives_a_cpu_rank", &[("libcuda.so.1", DRIVER)], &["100"], || {
        is_a_cpu_rank();
        assert!(cuda::load().err().unwrap().to_string().contains("no GPU is visible"));
    });
}

fn fails_unless_the_cpu_is_asked_for(cause: &str) {
    let mut config = Config::default();
    let error = Context::new(&config).unwrap_err();
    let message = error.to_string();
    assert!(
        error.status() == Status::Driver && message.contains(cause) && message.contains("PEAL_DEVICE=cpu"),
        "{error}"
    );
    config.device = Device::Cpu;
    Context::new(&config).unwrap();
}

#[test]
fn a_driver_that_fails_is_an_error() {
    run("a_driver_that_fails_is_an_error", &[("libcuda.so.1", DRIVER)], &["34", "101", "801", "803", "999"], || {
        fails_unless_the_cpu_is_asked_for(&format!("({})", std::env::var("MOCK_CODE").unwrap()));
    });
}

#[test]
fn a_damaged_driver_is_an_error() {
    run("a_damaged_driver_is_an_error", &[("libcuda.so.1", "")], &[""], || {
        fails_unless_the_cpu_is_asked_for("/libcuda.so.1");
    });
}

#[test]
fn a_default_context_opens_the_current_device() {
    run("a_default_context_opens_the_current_device", &[("libcuda.so.1", TWO_GPUS)], &[""], || {
        let error = Context::new(&Config::default()).unwrap_err().to_string();
        assert!(error.contains("cuDeviceGetAttribute") && error.contains("(101)"), "{error}");
    });
}

#[test]
fn nvml_is_asked_by_uuid() {
    run("nvml_is_asked_by_uuid", &[("libcuda.so.1", DRIVER), ("libnvidia-ml.so.1", NVML)], &["0"], || {
        let (driver, first, second) = (cuda::load().unwrap(), std::array::from_fn(|index| index as u8), [0xff; 16]);
        let ask = |from, to| driver.native_atomics_by_uuid(from, to);
        assert_eq!([ask(first, second), ask(second, first), ask(first, second)], [Ok(true), Ok(false), Ok(true)]);
        assert!(ask(first, [9; 16]).unwrap_err().to_string().contains("nvmlDeviceGetHandleByUUID"));
    });
}
