//! The calls that peal makes to libibverbs.

use std::ffi::c_void;
use std::io;
use std::os::fd::BorrowedFd;
use std::path::PathBuf;

use super::abi;
use crate::{Error, Result, Status};

/// The address of one of the library's objects, such as an `ibv_context` or an `ibv_pd`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Raw(pub usize);

impl Raw {
    /// As the pointer that C takes.
    pub fn as_ptr<T>(self) -> *mut T {
        self.0 as *mut T
    }
}

/// What a [`Raw`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum ObjectKind {
    Context,
    Domain,
    Memory,
    CompletionQueue,
    QueuePair,
}

/// An RDMA device that this process can see.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listed {
    /// Such as `mlx5_0`.
    pub name: String,
    /// Its folder in sysfs.
    pub folder: PathBuf,
    /// Whether it speaks InfiniBand's transport, as RoCE does and iWARP does not.
    pub infiniband_transport: bool,
}

/// Stands in for `ibv_open_device`: takes an `ibv_device`, and gives an `ibv_context`, or null with `errno` set.
pub type Opener<'a> = &'a dyn Fn(*mut c_void) -> *mut c_void;

/// Memory to register. Requests name its bytes by `address`.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Pages<'a> {
    pub address: u64,
    pub len: u64,
    /// A dma-buf that holds it, and where in that it starts.
    pub dma_buf: Option<(BorrowedFd<'a>, u64)>,
    /// Whether the NIC reaches the dma-buf through its Data Direct device. The memory must then start the dma-buf.
    pub is_data_direct: bool,
}

/// The keys of an MR.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Keys {
    /// The lkey.
    pub local: u32,
    /// The rkey.
    pub remote: u32,
}

/// libibverbs, or a fake of it.
///
/// Every unsafe method needs each [`Raw`] to be a live object of the right kind from the same implementation.
#[allow(clippy::missing_safety_doc, reason = "said once, above")]
pub trait Verbs: Send + Sync {
    /// `ibv_get_device_list`
    fn devices(&self) -> Result<Vec<Listed>>;
    /// `ibv_open_device`, or the opener in its place, which must keep to its description.
    unsafe fn open(&self, name: &str, opener: Option<Opener<'_>>) -> Result<Raw>;
    /// `ibv_query_device`
    unsafe fn query_device(&self, context: Raw) -> Result<abi::DeviceAttributes>;
    /// `ibv_query_port`
    unsafe fn query_port(&self, context: Raw, port: u8) -> Result<abi::PortAttributes>;
    /// `ibv_query_gid_ex`. An empty entry gives `None`.
    unsafe fn query_gid(&self, context: Raw, port: u8, index: u8) -> Result<Option<abi::GidEntry>>;
    /// `ibv_query_pkey`
    unsafe fn query_pkey(&self, context: Raw, port: u8, index: u16) -> Result<u16>;
    /// `mlx5dv_get_data_direct_sysfs_path`: the folder of the NIC's second PCIe device, which is beside a GPU.
    unsafe fn data_direct_device(&self, context: Raw) -> Option<PathBuf>;
    /// `ibv_alloc_pd`
    unsafe fn alloc_domain(&self, context: Raw) -> Result<Raw>;
    /// `ibv_reg_mr`, `ibv_reg_dmabuf_mr` or `mlx5dv_reg_dmabuf_mr`. The NIC may use the memory until the registration is destroyed.
    unsafe fn register(&self, domain: Raw, pages: Pages<'_>, access: u32) -> Result<(Raw, Keys)>;
    /// `ibv_create_cq`
    unsafe fn create_cq(&self, context: Raw, entries: u32) -> Result<Raw>;
    /// `ibv_create_qp`, for a reliable connection. Gives its number too.
    unsafe fn create_qp(&self, domain: Raw, cq: Raw, capacity: abi::QpCapacity) -> Result<(Raw, u32)>;
    /// `ibv_modify_qp`
    unsafe fn modify_qp(&self, qp: Raw, attributes: &abi::QpAttributes, mask: u32) -> Result<()>;
    /// `ibv_post_send`. The chain and its segments are readable, and inline segments too. It does not allocate.
    unsafe fn post_send(&self, qp: Raw, first: *mut abi::SendRequest) -> io::Result<()>;
    /// `ibv_poll_cq`. It does not allocate.
    unsafe fn poll_cq(&self, cq: Raw, completions: &mut [abi::WorkCompletion]) -> io::Result<usize>;
    /// Closes, frees or destroys an object that nothing depends on any more.
    unsafe fn destroy(&self, kind: ObjectKind, object: Raw) -> Result<()>;
}

/// The error of a call that failed.
pub fn failure(call: &str, error: io::Error) -> Error {
    if error.raw_os_error() == Some(libc::ENOMEM) {
        Error::new(Status::OutOfMemory, format_args!("{call}: {error}; is the limit of `ulimit -l` too low?"))
    } else {
        Error::new(Status::Driver, format_args!("{call}: {error}"))
    }
}
