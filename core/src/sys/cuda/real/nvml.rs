//! NVML, which comes with the driver and also knows the GPUs that `CUDA_VISIBLE_DEVICES` hides.

use std::collections::HashMap;
use std::ffi::{CString, c_char, c_void};
use std::sync::LazyLock;

use data_encoding::HEXLOWER;
use libloading::Library;

use crate::sys::sync::Mutex;
use crate::{Error, Result, Status};

const P2P_CAPS_INDEX_ATOMICS: u32 = 3;
const P2P_STATUS_OK: u32 = 0;

type Uuid = [u8; 16];
type NvmlDevice = *mut c_void;

struct Nvml {
    device_by_uuid: unsafe extern "C" fn(*const c_char, *mut NvmlDevice) -> u32,
    p2p_status: unsafe extern "C" fn(NvmlDevice, NvmlDevice, u32, *mut u32) -> u32,
    /// Cached, because every import asks and the links between GPUs do not change.
    answers: Mutex<HashMap<(Uuid, Uuid), bool>>,
    _library: Library,
}

/// Whether atomics of the GPU `from` on the memory of the GPU `to` are native.
pub(super) fn has_native_atomics(from: Uuid, to: Uuid) -> Result<bool> {
    static NVML: LazyLock<Result<Nvml>> = LazyLock::new(Nvml::load);
    let nvml = NVML.as_ref().map_err(Clone::clone)?;
    let mut answers = nvml.answers.lock();
    if let Some(&answer) = answers.get(&(from, to)) {
        return Ok(answer);
    }
    let (devices, mut status) = ((nvml.device(from)?, nvml.device(to)?), 0);
    // SAFETY: both handles are NVML's, and the status is a live integer.
    let code = unsafe { (nvml.p2p_status)(devices.0, devices.1, P2P_CAPS_INDEX_ATOMICS, &raw mut status) };
    check("nvmlDeviceGetP2PStatus", code)?;
    Ok(*answers.entry((from, to)).or_insert(status == P2P_STATUS_OK))
}

impl Nvml {
    fn load() -> Result<Self> {
        let missing = |error| Error::new(Status::Unsupported, format_args!("loading libnvidia-ml.so.1: {error}"));
        // SAFETY: the library's initialisers may run at any time, the types are those of `nvml.h`, and the functions
        // are kept beside their library.
        unsafe {
            let library = Library::new("libnvidia-ml.so.1").map_err(missing)?;
            check("nvmlInit", library.get::<unsafe extern "C" fn() -> u32>("nvmlInit_v2").map_err(missing)?())?;
            Ok(Self {
                device_by_uuid: *library.get("nvmlDeviceGetHandleByUUID").map_err(missing)?,
                p2p_status: *library.get("nvmlDeviceGetP2PStatus").map_err(missing)?,
                answers: Mutex::default(),
                _library: library,
            })
        }
    }

    fn device(&self, uuid: Uuid) -> Result<NvmlDevice> {
        let groups = [0..4, 4..6, 6..8, 8..10, 10..16].map(|bytes| HEXLOWER.encode(&uuid[bytes]));
        let name = CString::new(format!("GPU-{}", groups.join("-"))).expect("hex digits have no zero byte");
        let mut device = std::ptr::null_mut();
        // SAFETY: the name is a C string, and the handle is a live pointer.
        check("nvmlDeviceGetHandleByUUID", unsafe { (self.device_by_uuid)(name.as_ptr(), &raw mut device) })?;
        Ok(device)
    }
}

fn check(call: &str, code: u32) -> Result<()> {
    if code == 0 {
        Ok(())
    } else {
        Err(Error::new(Status::Driver, format_args!("{call} failed with NVML error {code}")))
    }
}
