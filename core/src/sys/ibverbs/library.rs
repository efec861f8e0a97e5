//! Loads libibverbs at run time.

use std::ffi::{CStr, c_int, c_void};
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::{io, mem, ptr, slice};

use libloading::os::unix as dl;

use super::abi;
use super::api::{Keys, Listed, ObjectKind, Opener, Pages, Raw, Verbs, failure};
use crate::{Error, Result, Status};

const SONAME: &str = "libibverbs.so.1";

type VerbsObject = *mut c_void;
type Destroy = unsafe extern "C" fn(VerbsObject) -> c_int;

/// One of rdma-core's libraries. It stays loaded, because its providers register themselves in it for good.
pub struct SharedObject(VerbsObject, &'static str);

impl SharedObject {
    /// Loads the library with this file name.
    pub fn open(name: &'static str) -> Result<Self> {
        // SAFETY: rdma-core's initialisers have no preconditions.
        match unsafe { dl::Library::open(Some(name), dl::RTLD_NOW | dl::RTLD_LOCAL) } {
            Ok(library) => Ok(Self(library.into_raw(), name)),
            Err(error) => {
                let why = std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string);
                Err(Error::new(Status::Unsupported, format_args!("rdma-core is not installed: {why}")))
            }
        }
    }

    /// One version of a function. Plain `dlsym` could give an older one that takes other structures.
    ///
    /// # Safety
    /// `F` is the type of a pointer to that function.
    pub unsafe fn function<F: Copy>(&self, name: &CStr, version: &CStr) -> Result<F> {
        // SAFETY: the handle is open, and both strings end in a zero.
        let address = unsafe { libc::dlvsym(self.0, name.as_ptr(), version.as_ptr()) };
        if address.is_null() {
            let message = format!("{} is too old: it has no {name:?} of version {version:?}", self.1);
            return Err(Error::new(Status::Unsupported, message));
        }
        // SAFETY: `F` is the type of a pointer to this function, and the address is not null.
        Ok(unsafe { mem::transmute_copy(&address) })
    }
}

/// The calls of libmlx5 for Data Direct, which came with rdma-core 54.
#[derive(Clone, Copy)]
struct DataDirect {
    is_mlx5: unsafe extern "C" fn(*mut abi::IbvDevice) -> bool,
    sysfs_path: unsafe extern "C" fn(VerbsObject, *mut u8, usize) -> c_int,
    reg_dmabuf_mr: unsafe extern "C" fn(VerbsObject, u64, usize, u64, c_int, u32, c_int) -> *mut abi::Mr,
}

impl DataDirect {
    /// `MLX5DV_REG_DMABUF_ACCESS_DATA_DIRECT`
    const ACCESS: c_int = 1;

    fn load() -> Result<Self> {
        let (library, version) = (SharedObject::open("libmlx5.so.1")?, c"MLX5_1.25");
        // SAFETY: each field has the type that the header gives its function.
        unsafe {
            Ok(Self {
                is_mlx5: library.function(c"mlx5dv_is_supported", c"MLX5_1.8")?,
                sysfs_path: library.function(c"mlx5dv_get_data_direct_sysfs_path", version)?,
                reg_dmabuf_mr: library.function(c"mlx5dv_reg_dmabuf_mr", version)?,
            })
        }
    }
}

/// Before Linux 5.12 a fork makes pinned pages copy-on-write, which detaches them from the NIC at the parent's next
/// store. libibverbs can keep them out of children instead.
fn prepare_for_forks(library: &SharedObject) -> Result<()> {
    // SAFETY: both have these types in the header, and neither has a precondition.
    unsafe {
        let status = library.function::<extern "C" fn() -> u32>(c"ibv_is_fork_initialized", c"IBVERBS_1.13");
        if status.is_ok_and(|status| status() != abi::FORK_DISABLED) {
            return Ok(());
        }
        check("ibv_fork_init", library.function::<extern "C" fn() -> c_int>(c"ibv_fork_init", c"IBVERBS_1.1")?())
    }
}

struct VerbsLibrary {
    /// Run when the first device is opened: it changes what later forks inherit.
    before_first_open: std::sync::Once,
    get_device_list: unsafe extern "C" fn(*mut c_int) -> *mut *mut abi::IbvDevice,
    free_device_list: unsafe extern "C" fn(*mut *mut abi::IbvDevice),
    open_device: unsafe extern "C" fn(VerbsObject) -> VerbsObject,
    query_device: unsafe extern "C" fn(VerbsObject, *mut abi::DeviceAttributes) -> c_int,
    query_port: unsafe extern "C" fn(VerbsObject, u8, *mut abi::PortAttributes) -> c_int,
    query_gid: unsafe extern "C" fn(VerbsObject, u32, u32, *mut abi::GidEntry, u32, usize) -> c_int,
    query_pkey: unsafe extern "C" fn(VerbsObject, u8, c_int, *mut u16) -> c_int,
    alloc_pd: unsafe extern "C" fn(VerbsObject) -> VerbsObject,
    reg_mr: unsafe extern "C" fn(VerbsObject, u64, usize, u64, u32) -> *mut abi::Mr,
    data_direct: Result<DataDirect>,
    reg_dmabuf_mr: Result<unsafe extern "C" fn(VerbsObject, u64, usize, u64, c_int, u32) -> *mut abi::Mr>,
    create_cq: unsafe extern "C" fn(VerbsObject, u32, VerbsObject, VerbsObject, c_int) -> VerbsObject,
    create_qp: unsafe extern "C" fn(VerbsObject, *mut abi::QpInitAttributes) -> *mut abi::Qp,
    modify_qp: unsafe extern "C" fn(VerbsObject, *mut abi::QpAttributes, u32) -> c_int,
    close_device: Destroy,
    dealloc_pd: Destroy,
    dereg_mr: Destroy,
    destroy_cq: Destroy,
    destroy_qp: Destroy,
}

/// The machine's libibverbs, which must be of rdma-core 32 or later.
pub fn load() -> Result<Arc<dyn Verbs>> {
    static LOADED: OnceLock<Result<Arc<dyn Verbs>>> = OnceLock::new();
    LOADED.get_or_init(|| Ok(Arc::new(VerbsLibrary::load()?))).clone()
}

impl VerbsLibrary {
    fn load() -> Result<Self> {
        let (library, base) = (SharedObject::open(SONAME)?, c"IBVERBS_1.1");
        // SAFETY: each field has the type that the header gives its function.
        unsafe {
            Ok(Self {
                before_first_open: std::sync::Once::new(),
                data_direct: DataDirect::load(),
                query_pkey: library.function(c"ibv_query_pkey", base)?,
                get_device_list: library.function(c"ibv_get_device_list", base)?,
                free_device_list: library.function(c"ibv_free_device_list", base)?,
                open_device: library.function(c"ibv_open_device", base)?,
                query_device: library.function(c"ibv_query_device", base)?,
                query_port: library.function(c"ibv_query_port", base)?,
                query_gid: library.function(c"_ibv_query_gid_ex", c"IBVERBS_1.11")?,
                alloc_pd: library.function(c"ibv_alloc_pd", base)?,
                reg_mr: library.function(c"ibv_reg_mr_iova2", c"IBVERBS_1.8")?,
                reg_dmabuf_mr: library.function(c"ibv_reg_dmabuf_mr", c"IBVERBS_1.12"),
                create_cq: library.function(c"ibv_create_cq", base)?,
                create_qp: library.function(c"ibv_create_qp", base)?,
                modify_qp: library.function(c"ibv_modify_qp", base)?,
                close_device: library.function(c"ibv_close_device", base)?,
                dealloc_pd: library.function(c"ibv_dealloc_pd", base)?,
                dereg_mr: library.function(c"ibv_dereg_mr", base)?,
                destroy_cq: library.function(c"ibv_destroy_cq", base)?,
                destroy_qp: library.function(c"ibv_destroy_qp", base)?,
            })
        }
    }

    fn with_devices<T>(&self, action: impl FnOnce(&[*mut abi::IbvDevice]) -> Result<T>) -> Result<T> {
        let mut count = 0;
        // SAFETY: the call only writes the count.
        let list = unsafe { (self.get_device_list)(&raw mut count) };
        if list.is_null() {
            return match io::Error::last_os_error() {
                // The kernel has no RDMA support.
                error if error.raw_os_error() == Some(libc::ENOSYS) => action(&[]),
                error => Err(failure("ibv_get_device_list", error)),
            };
        }
        // SAFETY: the list holds `count` devices until it is freed.
        let result = action(unsafe { slice::from_raw_parts(list, count as usize) });
        // SAFETY: the list is not used again; a device that was opened stays valid.
        unsafe { (self.free_device_list)(list) };
        result
    }
}

/// The text in a C array.
pub(crate) fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next().unwrap_or_default()).into_owned()
}

fn made<T>(call: &str, object: *mut T) -> Result<Raw> {
    if object.is_null() { Err(failure(call, io::Error::last_os_error())) } else { Ok(Raw(object as usize)) }
}

/// Most calls return an error number, some its negative, and some -1 with `errno` set.
fn outcome(code: c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        _ => Err(io::Error::from_raw_os_error(code.saturating_abs())),
    }
}

fn check(call: &str, code: c_int) -> Result<()> {
    outcome(code).map_err(|error| failure(call, error))
}

impl Verbs for VerbsLibrary {
    fn devices(&self) -> Result<Vec<Listed>> {
        let listed = |&device: &*mut abi::IbvDevice| {
            // SAFETY: the list keeps its devices alive.
            let abi::IbvDevice { name, ibdev_path, transport_type, .. } = unsafe { *device };
            let infiniband_transport = transport_type == abi::TRANSPORT_IB;
            Listed { name: text(&name), folder: text(&ibdev_path).into(), infiniband_transport }
        };
        self.with_devices(|devices| Ok(devices.iter().map(listed).collect()))
    }

    unsafe fn open(&self, name: &str, opener: Option<Opener<'_>>) -> Result<Raw> {
        self.before_first_open.call_once(|| {
            if let Err(why) = SharedObject::open(SONAME).and_then(|library| prepare_for_forks(&library)) {
                log::warn!("a fork may detach host regions from the NIC; set RDMAV_FORK_SAFE=1: {why}");
            }
        });
        self.with_devices(|devices| {
            // SAFETY: the list keeps its devices alive.
            let device = devices.iter().find(|&&device| text(unsafe { &(*device).name }) == name);
            let device = device.ok_or_else(|| Error::new(Status::Unsupported, "it is gone"))?.cast();
            // SAFETY: as above.
            made("ibv_open_device", opener.map_or_else(|| unsafe { (self.open_device)(device) }, |open| open(device)))
        })
    }

    unsafe fn query_device(&self, context: Raw) -> Result<abi::DeviceAttributes> {
        let mut attributes = Default::default();
        // SAFETY: the context is open, and the structure is the header's.
        check("ibv_query_device", unsafe { (self.query_device)(context.as_ptr(), &raw mut attributes) })?;
        Ok(attributes)
    }

    unsafe fn query_port(&self, context: Raw, port: u8) -> Result<abi::PortAttributes> {
        let mut attributes = Default::default();
        // SAFETY: the context is open. The exported function writes a prefix of the structure in every release.
        check("ibv_query_port", unsafe { (self.query_port)(context.as_ptr(), port, &raw mut attributes) })?;
        Ok(attributes)
    }

    unsafe fn query_gid(&self, context: Raw, port: u8, index: u8) -> Result<Option<abi::GidEntry>> {
        let (mut entry, size) = (abi::GidEntry::default(), size_of::<abi::GidEntry>());
        // SAFETY: the context is open, and the call is told the structure's size.
        match unsafe { (self.query_gid)(context.as_ptr(), port.into(), index.into(), &raw mut entry, 0, size) } {
            libc::ENODATA => Ok(None),
            code => check("ibv_query_gid_ex", code).map(|()| Some(entry)),
        }
    }

    unsafe fn query_pkey(&self, context: Raw, port: u8, index: u16) -> Result<u16> {
        let mut pkey = 0;
        // SAFETY: the context is open, and the call writes one key.
        check("ibv_query_pkey", unsafe { (self.query_pkey)(context.as_ptr(), port, index.into(), &raw mut pkey) })?;
        Ok(u16::from_be(pkey))
    }

    unsafe fn data_direct_device(&self, context: Raw) -> Option<PathBuf> {
        let (calls, mut path) = (self.data_direct.as_ref().ok()?, [0; libc::PATH_MAX as usize]);
        // SAFETY: the context is open and is libmlx5's, and the call is told the buffer's length.
        let is_found = unsafe {
            (calls.is_mlx5)((*context.as_ptr::<abi::IbvContext>()).device)
                && (calls.sysfs_path)(context.as_ptr(), path.as_mut_ptr(), path.len()) == 0
        };
        is_found.then(|| format!("/sys{}", text(&path)).into())
    }

    unsafe fn alloc_domain(&self, context: Raw) -> Result<Raw> {
        // SAFETY: the context is open.
        made("ibv_alloc_pd", unsafe { (self.alloc_pd)(context.as_ptr()) })
    }

    unsafe fn register(&self, domain: Raw, pages: Pages<'_>, access: u32) -> Result<(Raw, Keys)> {
        let (domain, address, len) = (domain.as_ptr(), pages.address, pages.len as usize);
        // SAFETY: the PD is live, the NIC may use the memory while the MR lives, and what the call made is an `ibv_mr`.
        unsafe {
            let raw = match pages.dma_buf {
                None => made("ibv_reg_mr", (self.reg_mr)(domain, address, len, address, access))?,
                Some((fd, offset)) if pages.is_data_direct => {
                    let (register, fd) = (self.data_direct.clone()?.reg_dmabuf_mr, fd.as_raw_fd());
                    made(
                        "mlx5dv_reg_dmabuf_mr",
                        register(domain, offset, len, address, fd, access, DataDirect::ACCESS),
                    )?
                }
                Some((fd, offset)) => {
                    let register = self.reg_dmabuf_mr.clone()?;
                    made("ibv_reg_dmabuf_mr", register(domain, offset, len, address, fd.as_raw_fd(), access))?
                }
            };
            let abi::Mr { lkey, rkey, .. } = *raw.as_ptr();
            Ok((raw, Keys { local: lkey, remote: rkey }))
        }
    }

    unsafe fn create_cq(&self, context: Raw, entries: u32) -> Result<Raw> {
        let none = ptr::null_mut();
        // SAFETY: the context is open.
        made("ibv_create_cq", unsafe { (self.create_cq)(context.as_ptr(), entries, none, none, 0) })
    }

    unsafe fn create_qp(&self, domain: Raw, cq: Raw, cap: abi::QpCapacity) -> Result<(Raw, u32)> {
        let (send_cq, recv_cq) = (cq.as_ptr(), cq.as_ptr());
        let mut wanted = abi::QpInitAttributes { send_cq, recv_cq, cap, qp_type: abi::QPT_RC, ..Default::default() };
        // SAFETY: the PD and the CQ are live, and what the call made is an `ibv_qp`.
        unsafe {
            let raw = made("ibv_create_qp", (self.create_qp)(domain.as_ptr(), &raw mut wanted))?;
            Ok((raw, (*raw.as_ptr::<abi::Qp>()).qp_num))
        }
    }

    unsafe fn modify_qp(&self, qp: Raw, attributes: &abi::QpAttributes, mask: u32) -> Result<()> {
        let mut attributes = *attributes;
        // SAFETY: the QP is live, and the attributes are a local copy.
        check("ibv_modify_qp", unsafe { (self.modify_qp)(qp.as_ptr(), &raw mut attributes, mask) })
    }

    unsafe fn post_send(&self, qp: Raw, first: *mut abi::SendRequest) -> io::Result<()> {
        let (qp, mut refused) = (qp.as_ptr::<abi::Qp>(), ptr::null_mut());
        // SAFETY: the QP is live, and the chain is readable. This is what the header's inline function does.
        unsafe {
            outcome((*(*qp).context).ops.post_send.ok_or(io::ErrorKind::Unsupported)?(qp, first, &raw mut refused))
        }
    }

    unsafe fn poll_cq(&self, cq: Raw, completions: &mut [abi::WorkCompletion]) -> io::Result<usize> {
        let (cq, room) = (cq.as_ptr::<abi::Cq>(), completions.len().try_into().unwrap_or(c_int::MAX));
        // SAFETY: the CQ is live, and the slice has that much room. This is what the header's inline function does.
        let count = unsafe {
            (*(*cq).context).ops.poll_cq.ok_or(io::ErrorKind::Unsupported)?(cq, room, completions.as_mut_ptr())
        };
        count.try_into().map_err(|_| io::ErrorKind::Other.into())
    }

    unsafe fn destroy(&self, kind: ObjectKind, object: Raw) -> Result<()> {
        let (call, destroy) = match kind {
            ObjectKind::Context => ("ibv_close_device", self.close_device),
            ObjectKind::Domain => ("ibv_dealloc_pd", self.dealloc_pd),
            ObjectKind::Memory => ("ibv_dereg_mr", self.dereg_mr),
            ObjectKind::CompletionQueue => ("ibv_destroy_cq", self.destroy_cq),
            ObjectKind::QueuePair => ("ibv_destroy_qp", self.destroy_qp),
        };
        // SAFETY: the object is live and of this kind, and nothing depends on it any more.
        check(call, unsafe { destroy(object.as_ptr()) })
    }
}
