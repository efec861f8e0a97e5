//! The installed driver, loaded at run time.

mod abi;
mod calls;

use std::ffi::CStr;
use std::sync::{Arc, LazyLock, OnceLock};

use cudarc::driver::sys;

use super::{Code, Driver, DriverError};
use crate::{Error, Result, Status};

const LIBRARY: &CStr = c"libcuda.so.1";

/// Handed out only once the library is known to be there: cudarc panics otherwise.
struct Installed;

/// One for the process, so that its address identifies it.
static INSTALLED: LazyLock<Arc<dyn Driver>> = LazyLock::new(|| Arc::new(Installed));

/// Loads and initialises the CUDA driver.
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

fn initialise() -> Result<()> {
    // SAFETY: the driver's initialisers may run at any time.
    if !unsafe { sys::is_culib_present() } {
        return Err(Error::new(
            Status::Unsupported,
            "no CUDA driver: libcuda.so.1 could not be loaded. Install the NVIDIA driver, or put its folder in \
             LD_LIBRARY_PATH; a container must be started with access to the GPU",
        ));
    }
    calls::init().map_err(|error| Error::new(Status::Unsupported, format_args!("{error}: {}", remedy(error))))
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
