//! Loads GDRCopy at run time.

use core::ffi::{c_int, c_ulong, c_void};
use core::{mem, ptr};
use std::error::Error as _;
use std::io;
use std::path::Path;

use super::api::{Api, GdrHandle};
use super::qualify::{Backend, GdrAttribute, GdrRuntime};
use crate::sys::sync::Mutex;
use crate::{Error, Result, Status};

const PIN_FLAG_FORCE_PCIE: u32 = 1;
const ATTRIBUTE_USING_DMA_BUF: c_int = 3;

/// `gdr_t`.
type GdrState = *mut c_void;
type GetInfo = unsafe extern "C" fn(GdrState, GdrHandle, *mut Info) -> c_int;

/// `gdr_info_v2_t`. The first version is a prefix of it.
#[repr(C)]
#[derive(Default)]
struct Info {
    address: u64,
    mapped_size: u64,
    page_size: u32,
    deprecated_cycles: u64,
    deprecated_rate: u32,
    flags: u32,
    mapping_type: c_int,
}

const _: () = assert!(size_of::<Info>() == 48 && mem::offset_of!(Info, mapping_type) == 40);

/// GDRCopy keeps process-wide counters with no lock of its own.
pub(super) fn serialised<T>(call: impl FnOnce() -> T) -> T {
    static LOCK: Mutex<()> = Mutex::new(());
    let _held = LOCK.lock();
    call()
}

fn check(call: &str, code: c_int) -> Result<()> {
    match code {
        0 => Ok(()),
        _ => Err(Error::new(Status::Driver, format_args!("{call}: {}", io::Error::from_raw_os_error(code)))),
    }
}

fn unusable(why: impl core::fmt::Display) -> Error {
    Error::new(Status::Unsupported, why).during("GDRCopy is unavailable")
}

/// Looks symbols up in one library alone: `dlsym` would also search those that it depends on.
struct Symbols(libloading::Library);

impl Symbols {
    /// Where the library that defines `name` is loaded.
    fn home(&self, name: &str) -> Option<*mut c_void> {
        // SAFETY: any symbol can be taken as an address, and `dladdr` only fills in `info`, for which zeros are valid.
        unsafe {
            let address = *self.0.get::<*const c_void>(name).ok()?;
            let mut info: libc::Dl_info = mem::zeroed();
            (libc::dladdr(address, &mut info) != 0).then_some(info.dli_fbase)
        }
    }

    /// # Safety
    /// `F` is the type of the function `name`, and is not called once `self` is dropped.
    unsafe fn optional<F: Copy>(&self, name: &str) -> Option<F> {
        if self.home(name).is_none_or(|home| Some(home) != self.home("gdr_open")) {
            log::debug!("GDRCopy has no {name}");
            return None;
        }
        // SAFETY: `F` is the function's type, and it is not called once the library is unloaded.
        unsafe { self.0.get::<F>(name) }.ok().map(|symbol| *symbol)
    }

    /// # Safety
    /// As for [`Symbols::optional`].
    unsafe fn required<F: Copy>(&self, name: &str) -> Result<F> {
        // SAFETY: `F` is the function's type, and it is not called once the library is unloaded.
        unsafe { self.optional(name) }.ok_or_else(|| unusable(format_args!("the library has no {name}")))
    }
}

/// `gdr_driver_get_version` is left out on purpose: it aborts the process on the dma-buf back end.
struct Calls {
    open: unsafe extern "C" fn() -> GdrState,
    close: unsafe extern "C" fn(GdrState) -> c_int,
    pin: unsafe extern "C" fn(GdrState, c_ulong, usize, u64, u32, *mut GdrHandle) -> c_int,
    unpin: unsafe extern "C" fn(GdrState, GdrHandle) -> c_int,
    map: unsafe extern "C" fn(GdrState, GdrHandle, *mut *mut u8, usize) -> c_int,
    unmap: unsafe extern "C" fn(GdrState, GdrHandle, *mut u8, usize) -> c_int,
    copy_to: unsafe extern "C" fn(GdrHandle, *mut u8, *const u8, usize) -> c_int,
    copy_from: unsafe extern "C" fn(GdrHandle, *mut u8, *const u8, usize) -> c_int,
    version: Option<unsafe extern "C" fn(*mut c_int, *mut c_int)>,
    attribute: Option<unsafe extern "C" fn(GdrState, c_int, *mut c_int) -> c_int>,
    pin_v2: Option<unsafe extern "C" fn(GdrState, c_ulong, usize, u32, *mut GdrHandle) -> c_int>,
    info_v1: Option<GetInfo>,
    info_v2: Option<GetInfo>,
}

impl Calls {
    /// # Safety
    /// The library is GDRCopy 2, and outlives the result.
    unsafe fn find(symbols: &Symbols) -> Result<Self> {
        // SAFETY: each field has the type that `gdrapi.h` declares for its symbol.
        unsafe {
            Ok(Self {
                open: symbols.required("gdr_open")?,
                close: symbols.required("gdr_close")?,
                pin: symbols.required("gdr_pin_buffer")?,
                unpin: symbols.required("gdr_unpin_buffer")?,
                map: symbols.required("gdr_map")?,
                unmap: symbols.required("gdr_unmap")?,
                copy_to: symbols.required("gdr_copy_to_mapping")?,
                copy_from: symbols.required("gdr_copy_from_mapping")?,
                version: symbols.optional("gdr_runtime_get_version"),
                attribute: symbols.optional("gdr_get_attribute"),
                pin_v2: symbols.optional("gdr_pin_buffer_v2"),
                info_v1: symbols.optional("gdr_get_info"),
                info_v2: symbols.optional("gdr_get_info_v2"),
            })
        }
    }
}

/// A loaded and opened GDRCopy.
pub(super) struct GdrLibrary {
    state: GdrState,
    calls: Calls,
    _loaded: Symbols,
}

// SAFETY: `state` is tied to no thread, and every call that takes it is serialised.
unsafe impl Send for GdrLibrary {}
// SAFETY: as for `Send`.
unsafe impl Sync for GdrLibrary {}

impl GdrLibrary {
    /// # Safety
    /// As for [`super::Gdr::open_at`].
    pub(super) unsafe fn open(path: &Path) -> Result<Self> {
        // SAFETY: a library at `path` is sound to load.
        let symbols = Symbols(unsafe { libloading::Library::new(path) }.map_err(|error| match error.source() {
            Some(cause) => unusable(cause),
            None => unusable(format_args!("{}: {error}", path.display())),
        })?);
        // SAFETY: the library's `gdr_` symbols are those of GDRCopy 2, and it is kept beside the calls.
        let calls = unsafe { Calls::find(&symbols) }?;
        // SAFETY: the call has no precondition.
        let state = serialised(|| unsafe { (calls.open)() });
        if state.is_null() {
            return Err(unusable("gdr_open found neither /dev/gdrdrv nor a CUDA driver that can map a dma-buf"));
        }
        let mut library = Self { state, calls, _loaded: symbols };
        if library.runtime().backend() != Backend::KernelModule {
            // `gdr_get_info` calls the kernel module whatever the back end is.
            library.calls.info_v1 = None;
        }
        library.info_call()?;
        Ok(library)
    }

    pub(super) fn runtime(&self) -> GdrRuntime {
        let version = self.calls.version.map(|call| {
            let (mut major, mut minor) = (0, 0);
            // SAFETY: both pointers are to live integers.
            unsafe { call(&mut major, &mut minor) };
            (major, minor)
        });
        let dma_buf = self.calls.attribute.map_or(GdrAttribute::Missing, |call| {
            let mut value = 0;
            // SAFETY: `state` is open, and the pointer is to a live integer.
            match serialised(|| unsafe { call(self.state, ATTRIBUTE_USING_DMA_BUF, &mut value) }) {
                0 => GdrAttribute::Value(value),
                code => GdrAttribute::Failed(code),
            }
        });
        GdrRuntime { version, dma_buf }
    }

    pub(super) fn can_force_pcie(&self) -> bool {
        self.calls.pin_v2.is_some()
    }

    fn info_call(&self) -> Result<GetInfo> {
        self.calls.info_v2.or(self.calls.info_v1).ok_or_else(|| unusable("the library has no gdr_get_info_v2"))
    }
}

impl Api for GdrLibrary {
    fn pin(&self, address: u64, len: usize, force_pcie: bool) -> Result<GdrHandle> {
        let mut pin = GdrHandle(0);
        let code = if force_pcie {
            let missing = || Error::new(Status::Unsupported, "the library has no gdr_pin_buffer_v2");
            let call = self.calls.pin_v2.ok_or_else(missing)?;
            // SAFETY: `state` is open, and the library checks the range.
            serialised(|| unsafe { call(self.state, address, len, PIN_FLAG_FORCE_PCIE, &mut pin) })
        } else {
            // SAFETY: as above.
            serialised(|| unsafe { (self.calls.pin)(self.state, address, len, 0, 0, &mut pin) })
        };
        check("gdr_pin_buffer", code).map(|()| pin)
    }

    unsafe fn map(&self, pin: GdrHandle, len: usize) -> Result<*mut u8> {
        let mut mapping = ptr::null_mut();
        // SAFETY: `state` is open, the pin is live, and `len` is its length.
        let code = serialised(|| unsafe { (self.calls.map)(self.state, pin, &mut mapping, len) });
        check("gdr_map", code).map(|()| mapping)
    }

    unsafe fn mapped_range(&self, pin: GdrHandle) -> Result<(u64, u64)> {
        let (call, mut info) = (self.info_call()?, Info::default());
        // SAFETY: `state` is open, the pin is live, and `info` is large enough for either version.
        let code = serialised(|| unsafe { call(self.state, pin, &mut info) });
        check("gdr_get_info", code).map(|()| (info.address, info.mapped_size))
    }

    unsafe fn write(&self, pin: GdrHandle, to: *mut u8, from: &[u8]) -> Result<()> {
        // SAFETY: the target range is inside the pin's mapping.
        check("gdr_copy_to_mapping", unsafe { (self.calls.copy_to)(pin, to, from.as_ptr(), from.len()) })
    }

    unsafe fn read(&self, pin: GdrHandle, from: *const u8, to: &mut [u8]) -> Result<()> {
        // SAFETY: the source range is inside the pin's mapping.
        check("gdr_copy_from_mapping", unsafe { (self.calls.copy_from)(pin, to.as_mut_ptr(), from, to.len()) })
    }

    unsafe fn unmap(&self, pin: GdrHandle, mapping: *mut u8, len: usize) -> Result<()> {
        // SAFETY: `state` is open, and the mapping is this pin's and is not used again.
        check("gdr_unmap", serialised(|| unsafe { (self.calls.unmap)(self.state, pin, mapping, len) }))
    }

    unsafe fn unpin(&self, pin: GdrHandle) -> Result<()> {
        // SAFETY: `state` is open, and the pin is live and is not used again.
        check("gdr_unpin_buffer", serialised(|| unsafe { (self.calls.unpin)(self.state, pin) }))
    }
}

impl Drop for GdrLibrary {
    fn drop(&mut self) {
        // SAFETY: `state` is open, and is not used again.
        if let Err(error) = check("gdr_close", serialised(|| unsafe { (self.calls.close)(self.state) })) {
            log::warn!("{error}");
        }
    }
}
