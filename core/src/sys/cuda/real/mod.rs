//! The installed driver, loaded at run time.

mod abi;
mod calls;
mod nvml;

use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::sync::{Arc, LazyLock, OnceLock};

use libloading::Library;

use super::{Code, Driver, DriverError};
use crate::{Error, Result, Status};

const LIBRARY: &CStr = c"libcuda.so.1";

/// Loaded by its full name: `libcuda.so` may be the toolkit's stub, which would then serve the application too.
static LOADED: LazyLock<Result<Library>> = LazyLock::new(open_library);

struct Installed;

/// One for the process, so that its address identifies it.
static INSTALLED: LazyLock<Arc<dyn Driver>> = LazyLock::new(|| Arc::new(Installed));

/// Loads and initialises the CUDA driver. The status is `Unsupported` only if there is none, or it shows no GPU.
pub fn load() -> Result<Arc<dyn Driver>> {
    static OUTCOME: OnceLock<Result<()>> = OnceLock::new();
    OUTCOME.get_or_init(initialise).clone()?;
    Ok(INSTALLED.clone())
}

/// The driver, if something in this process has loaded it. This neither loads nor initialises it.
pub fn already_loaded() -> Option<Arc<dyn Driver>> {
    // SAFETY: with `RTLD_NOLOAD` no code is loaded or run. The reference is never dropped, so the library stays.
    let library = unsafe { libc::dlopen(LIBRARY.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
    (!library.is_null()).then(|| INSTALLED.clone())
}

fn open_library() -> Result<Library> {
    // SAFETY: the driver's initialisers may run at any time.
    unsafe { Library::new(OsStr::from_bytes(LIBRARY.to_bytes())) }.map_err(|error| {
        let cause = std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string);
        // The loader gives the bare name only if it found no such file. Otherwise it gives a path, or a dependency.
        if !cause.starts_with("libcuda.so.1:") {
            return Error::new(Status::Driver, format_args!("loading libcuda.so.1: {cause}"));
        }
        Error::new(
            Status::Unsupported,
            "no CUDA driver: libcuda.so.1 could not be loaded. Install the NVIDIA driver, or put its folder in \
             LD_LIBRARY_PATH; a container must be started with access to the GPU",
        )
    })
}

fn initialise() -> Result<()> {
    LOADED.as_ref().map_err(Clone::clone)?;
    calls::init().map_err(|error| {
        let status = if error.code == Code::NO_DEVICE { Status::Unsupported } else { Status::Driver };
        Error::new(status, format_args!("{error}: {}", remedy(error)))
    })
}

fn remedy(error: DriverError) -> &'static str {
    match error.code {
        Code::NO_DEVICE => "no GPU is visible; check CUDA_VISIBLE_DEVICES and nvidia-smi",
        Code::STUB_LIBRARY => "this is the toolkit's stub of the driver; take its stubs folder out of LD_LIBRARY_PATH",
        Code::SYSTEM_DRIVER_MISMATCH => "the driver's library and kernel module differ in version; reload the module",
        Code::SYSTEM_NOT_READY => "check that nvidia-fabricmanager is running",
        _ => "check that nvidia-smi works",
    }
}
