//! Loads libmlx5 at run time.

use std::ffi::{c_int, c_void};
use std::io;
use std::sync::OnceLock;

use super::abi;
use crate::proto::devx::field::query_hca_cap_out::{STATUS, SYNDROME};
use crate::sys::ibverbs::abi::AddressVector;
use crate::sys::ibverbs::{SharedObject, failure};
use crate::{Error, Result, Status};

pub(crate) type DevxObject = *mut c_void;
pub(crate) type DevxDestroy = unsafe extern "C" fn(DevxObject) -> c_int;
type Execute<T> = unsafe extern "C" fn(DevxObject, *const u8, usize, *mut u8, usize) -> T;

pub(crate) struct Mlx5Library {
    pub is_supported: unsafe extern "C" fn(DevxObject) -> bool,
    pub open_device: unsafe extern "C" fn(DevxObject, *mut abi::ContextAttributes) -> DevxObject,
    pub init_obj: unsafe extern "C" fn(*mut abi::Objects, u64) -> c_int,
    pub query_eqn: unsafe extern "C" fn(DevxObject, u32, *mut u32) -> c_int,
    pub alloc_uar: unsafe extern "C" fn(DevxObject, u32) -> *mut abi::Uar,
    pub free_uar: unsafe extern "C" fn(*mut abi::Uar),
    pub umem_reg: unsafe extern "C" fn(DevxObject, *mut abi::UmemRequest) -> *mut abi::Umem,
    pub umem_dereg: DevxDestroy,
    pub general_cmd: Execute<c_int>,
    pub obj_create: Execute<DevxObject>,
    pub obj_modify: Execute<c_int>,
    pub obj_destroy: DevxDestroy,
    pub create_ah: unsafe extern "C" fn(DevxObject, *mut AddressVector) -> DevxObject,
    pub destroy_ah: DevxDestroy,
}

/// The machine's libmlx5, which must be of rdma-core 35 or later.
pub(crate) fn load() -> Result<&'static Mlx5Library> {
    static LOADED: OnceLock<Result<Mlx5Library>> = OnceLock::new();
    let load = || {
        let (verbs, mlx5) = (SharedObject::open("libibverbs.so.1")?, SharedObject::open("libmlx5.so.1")?);
        let devx = c"MLX5_1.7";
        // SAFETY: each field has the type that the header gives its function.
        unsafe {
            Ok(Mlx5Library {
                is_supported: mlx5.function(c"mlx5dv_is_supported", c"MLX5_1.8")?,
                open_device: mlx5.function(c"mlx5dv_open_device", devx)?,
                init_obj: mlx5.function(c"mlx5dv_init_obj", c"MLX5_1.2")?,
                query_eqn: mlx5.function(c"mlx5dv_devx_query_eqn", devx)?,
                alloc_uar: mlx5.function(c"mlx5dv_devx_alloc_uar", devx)?,
                free_uar: mlx5.function(c"mlx5dv_devx_free_uar", devx)?,
                umem_reg: mlx5.function(c"mlx5dv_devx_umem_reg_ex", c"MLX5_1.19")?,
                umem_dereg: mlx5.function(c"mlx5dv_devx_umem_dereg", devx)?,
                general_cmd: mlx5.function(c"mlx5dv_devx_general_cmd", devx)?,
                obj_create: mlx5.function(c"mlx5dv_devx_obj_create", devx)?,
                obj_modify: mlx5.function(c"mlx5dv_devx_obj_modify", devx)?,
                obj_destroy: mlx5.function(c"mlx5dv_devx_obj_destroy", devx)?,
                create_ah: verbs.function(c"ibv_create_ah", c"IBVERBS_1.1")?,
                destroy_ah: verbs.function(c"ibv_destroy_ah", c"IBVERBS_1.1")?,
            })
        }
    };
    LOADED.get_or_init(load).as_ref().map_err(Clone::clone)
}

/// What a call has just made, or else the error that it left in `errno`.
pub(crate) fn made<T>(call: &str, object: *mut T) -> Result<*mut T> {
    if object.is_null() { Err(failure(call, io::Error::last_os_error())) } else { Ok(object) }
}

/// For a call that returns an error number.
pub(crate) fn check(call: &str, code: c_int) -> Result<()> {
    if code == 0 { Ok(()) } else { Err(failure(call, io::Error::from_raw_os_error(code.saturating_abs()))) }
}

/// Adds the firmware's status and syndrome to the error of a command, if it was the firmware that refused.
pub(crate) fn with_reply(error: Error, reply: &[u8]) -> Error {
    match (STATUS.get(reply), SYNDROME.get(reply)) {
        (0, _) => error,
        (status, syndrome) => {
            Error::new(Status::Driver, format_args!("{error}: firmware status {status:#x}, syndrome {syndrome:#x}"))
        }
    }
}

/// Destroys one of the library's objects when dropped. An owner lists it before what the object depends on.
pub(crate) struct OwnedDevx {
    pub raw: DevxObject,
    pub destroy: DevxDestroy,
}

// SAFETY: rdma-core's objects may be used from any thread.
unsafe impl Send for OwnedDevx {}
// SAFETY: as above.
unsafe impl Sync for OwnedDevx {}

impl Drop for OwnedDevx {
    fn drop(&mut self) {
        // SAFETY: the object is ours, and whatever depended on it kept its owner alive.
        if let Err(error) = check("destroying an object of the NIC", unsafe { (self.destroy)(self.raw) }) {
            log::warn!("{error}");
        }
    }
}
