//! What peal asks of the CUDA driver.

use std::ffi::{CStr, c_void};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use super::DriverResult;
use crate::Result;

macro_rules! raw_handles {
    ($($(#[$doc:meta])* $name:ident,)*) => {$(
        $(#[$doc])*
        #[repr(transparent)]
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
        pub struct $name(pub u64);
    )*};
}

raw_handles! {
    /// A `CUcontext`.
    RawContext,
    /// A `CUstream` or `cudaStream_t`. Zero is the legacy default stream.
    RawStream,
    /// A `CUmodule`.
    RawModule,
    /// A `CUfunction`.
    RawFunction,
    /// A `CUmemGenericAllocationHandle`: physical memory of the virtual memory management (VMM) calls.
    RawPhysical,
    /// A `CUmemoryPool`.
    RawPool,
}

impl From<*mut c_void> for RawStream {
    fn from(stream: *mut c_void) -> Self {
        Self(stream as u64)
    }
}

/// A legacy IPC handle, a fabric handle, or the export data of a pool allocation.
pub type Opaque = [u8; 64];

/// The values of `CUdevice_attribute` that peal reads.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "each is documented in cuda.h")]
pub enum Attribute {
    ClockRateKhz = 13,
    MultiprocessorCount = 16,
    PciBus = 33,
    PciDevice = 34,
    MaxThreadsPerMultiprocessor = 39,
    UnifiedAddressing = 41,
    PciDomain = 50,
    ComputeCapabilityMajor = 75,
    ComputeCapabilityMinor = 76,
    HostNativeAtomics = 86,
    Vmm = 102,
    PosixFdHandles = 103,
    RdmaWithVmm = 110,
    Pools = 115,
    GpuDirectRdma = 116,
    RdmaWritesOrdering = 118,
    PoolHandleTypes = 119,
    DmaBuf = 124,
    FabricHandles = 128,
}

/// The values of `CUdevice_P2PAttribute` that peal reads.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PeerAttribute {
    /// Loads and stores reach the peer.
    Access = 2,
    /// Atomics on the peer's memory are native.
    NativeAtomics = 3,
}

/// How memory can be handed to another process. The numbers are the bits of `CUmemAllocationHandleType`.
#[repr(u32)]
#[non_exhaustive]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Sharing {
    /// It cannot.
    #[default]
    None = 0,
    /// By a file descriptor, on one host.
    Fd = 1,
    /// By a fabric handle, among processes that share an IMEX channel.
    Fabric = 8,
}

impl Sharing {
    /// Whether a mask of handle types holds this one.
    pub(crate) fn is_in(self, mask: u32) -> bool {
        mask & self as u32 == self as u32
    }
}

impl std::fmt::Display for Sharing {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::None => "no handles",
            Self::Fd => "POSIX fd handles",
            Self::Fabric => "fabric handles",
        })
    }
}

/// An exported pool, or exported physical memory.
#[derive(Debug)]
#[non_exhaustive]
pub enum Shareable {
    /// To be passed over a Unix socket.
    Fd(OwnedFd),
    /// To be sent in any way.
    Fabric(Opaque),
}

/// A borrowed [`Shareable`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum ShareableRef<'a> {
    /// A file descriptor.
    Fd(BorrowedFd<'a>),
    /// A fabric handle.
    Fabric(&'a Opaque),
}

impl<'a> From<&'a Shareable> for ShareableRef<'a> {
    fn from(shareable: &'a Shareable) -> Self {
        match shareable {
            Shareable::Fd(fd) => Self::Fd(fd.as_fd()),
            Shareable::Fabric(bytes) => Self::Fabric(bytes),
        }
    }
}

/// Where memory lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Location {
    /// On the GPU with this ordinal.
    Device(u32),
    /// In host memory.
    Host,
}

/// What a GPU may do with memory: `CUmemAccess_flags`, and `CUDA_POINTER_ATTRIBUTE_ACCESS_FLAGS`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each is documented in cuda.h")]
pub enum MemAccess {
    None,
    Read,
    ReadWrite,
}

/// What to ask of `cuMemCreate`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PhysicalProperties {
    /// The GPU's ordinal.
    pub device: u32,
    /// How it may be exported: a mask of [`Sharing`]s.
    pub handle_types: u32,
    /// Whether a NIC may register it.
    pub rdma: bool,
}

/// What the driver knows of an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PointerInfo {
    /// Where the memory lies.
    pub location: Location,
    /// Whether it is managed memory.
    pub managed: bool,
    /// The pool that it came from.
    pub pool: Option<RawPool>,
    /// Never reused within one process.
    pub buffer_id: u64,
    /// Whether `cuIpcGetMemHandle` takes it.
    pub legacy_ipc: bool,
    /// A mask of [`Sharing`]s.
    pub handle_types: u32,
    /// Its address in kernels of the current context, or 0.
    pub device_pointer: u64,
    /// The start and length of the allocation; for VMM, of the reservation.
    pub range: (u64, u64),
}

impl PointerInfo {
    /// How far `addr`, which was asked about, is into `range`. The driver may give that in either address space.
    pub(crate) fn offset_of(&self, addr: u64) -> u64 {
        let (start, len) = self.range;
        let offset = addr.wrapping_sub(start).min(self.device_pointer.wrapping_sub(start));
        if offset < len { offset } else { 0 }
    }
}

/// The driver calls that peal makes, one method each. Devices are named by ordinal.
///
/// # Safety
///
/// An implementation must do what `cuda.h` says of each call: callers dereference the addresses that it returns.
///
/// The `unsafe` methods share one contract. Each handle that is passed is live and came from this driver; memory that
/// is read or written is valid for that; and whatever is freed, unmapped or made inaccessible is no longer in use.
#[allow(clippy::missing_safety_doc, reason = "the contract is given once, above")]
pub unsafe trait Driver: Send + Sync {
    /// `cuDriverGetVersion`: 1000 × major + 10 × minor.
    fn version(&self) -> DriverResult<u32>;
    /// `cuDeviceGetCount`
    fn device_count(&self) -> DriverResult<u32>;
    /// `cuDeviceGetName`
    fn device_name(&self, device: u32) -> DriverResult<String>;
    /// `cuDeviceGetUuid`
    fn device_uuid(&self, device: u32) -> DriverResult<[u8; 16]>;
    /// `cuDeviceGetAttribute`
    fn attribute(&self, device: u32, attribute: Attribute) -> DriverResult<i32>;
    /// `cuDeviceGetP2PAttribute`
    fn peer_attribute(&self, device: u32, peer: u32, attribute: PeerAttribute) -> DriverResult<bool>;
    /// `nvmlDeviceGetP2PStatus`, for atomics between two GPUs of this host that need not be visible.
    fn native_atomics_by_uuid(&self, device: [u8; 16], peer: [u8; 16]) -> Result<bool>;

    /// `cuCtxGetDevice`: `None` if the thread has no current context.
    fn current_device(&self) -> DriverResult<Option<u32>>;
    /// `cuDevicePrimaryCtxRetain`
    fn retain_primary_context(&self, device: u32) -> DriverResult<RawContext>;
    /// `cuDevicePrimaryCtxRelease`
    unsafe fn release_primary_context(&self, device: u32) -> DriverResult;
    /// `cuCtxPushCurrent`
    unsafe fn push_context(&self, context: RawContext) -> DriverResult;
    /// `cuCtxPopCurrent`
    fn pop_context(&self) -> DriverResult;
    /// `cuCtxGetFlags`
    fn context_flags(&self) -> DriverResult<u32>;
    /// `cuCtxSetFlags`. It waits for running kernels.
    fn set_context_flags(&self, flags: u32) -> DriverResult;
    /// `cuCtxEnablePeerAccess`
    unsafe fn enable_peer_access(&self, peer: RawContext) -> DriverResult;
    /// `cuThreadExchangeStreamCaptureMode`: returns the mode that the thread had.
    fn exchange_capture_mode(&self, mode: u32) -> DriverResult<u32>;

    /// `cuStreamCreateWithPriority`, non-blocking. 0 is normal, lower numbers go first, and the driver clamps them.
    fn create_stream(&self, priority: i32) -> DriverResult<RawStream>;
    /// `cuStreamDestroy`
    unsafe fn destroy_stream(&self, stream: RawStream) -> DriverResult;
    /// `cuStreamSynchronize`
    unsafe fn synchronize_stream(&self, stream: RawStream) -> DriverResult;
    /// `cuMemcpyAsync`
    unsafe fn copy_async(&self, dst: u64, src: u64, len: u64, stream: RawStream) -> DriverResult;

    /// `cuModuleLoadDataEx`. It waits for running kernels. The compiler's errors are put in `log`.
    unsafe fn load_module(&self, image: &[u8], log: &mut String) -> DriverResult<RawModule>;
    /// `cuModuleUnload`. It waits for running kernels.
    unsafe fn unload_module(&self, module: RawModule) -> DriverResult;
    /// `cuModuleGetFunction`, and whatever else it takes so that the first launch loads nothing.
    unsafe fn load_function(&self, module: RawModule, name: &CStr) -> DriverResult<RawFunction>;
    /// `cuLaunchKernel`, in one dimension and with no dynamic shared memory.
    unsafe fn launch(
        &self,
        function: RawFunction,
        stream: RawStream,
        grid: u32,
        block: u32,
        arguments: &mut [*mut c_void],
    ) -> DriverResult;

    /// `cuMemAlloc`
    fn alloc(&self, len: u64) -> DriverResult<u64>;
    /// `cuMemFree`. It waits for running kernels, unless the memory is a pool's.
    unsafe fn free(&self, addr: u64) -> DriverResult;
    /// `cuMemHostAlloc`, portable and mapped.
    fn alloc_pinned(&self, len: u64) -> DriverResult<u64>;
    /// `cuMemFreeHost`. It waits for running kernels.
    unsafe fn free_pinned(&self, addr: u64) -> DriverResult;
    /// `cuMemHostRegister`, portable and mapped.
    unsafe fn register_host(&self, addr: u64, len: u64) -> DriverResult;
    /// The same for memory that the GPU only reads.
    unsafe fn register_read_only(&self, addr: u64, len: u64) -> DriverResult;
    /// The same for a device's registers, which the driver allows only with an option of its kernel module.
    unsafe fn register_io(&self, addr: u64, len: u64) -> DriverResult;
    /// `cuMemHostUnregister`. It waits for running kernels.
    unsafe fn unregister_host(&self, addr: u64) -> DriverResult;
    /// `cuPointerGetAttributes`: `None` if the driver does not know the address.
    fn pointer_info(&self, addr: u64) -> DriverResult<Option<PointerInfo>>;
    /// `cuPointerGetAttribute(ACCESS_FLAGS)`, for the current context's GPU.
    fn pointer_access(&self, addr: u64) -> DriverResult<MemAccess>;
    /// `cuMemGetAddressRange`: the start and length of the allocation; for VMM, of one handle's mapping.
    fn address_range(&self, addr: u64) -> DriverResult<(u64, u64)>;
    /// `cuPointerSetAttribute(SYNC_MEMOPS, 1)`
    fn set_sync_memops(&self, addr: u64) -> DriverResult;
    /// `cuMemGetHandleForAddressRange`. The range is in whole host pages. With `over_pcie` it is mapped through the
    /// GPU's PCIe BAR, even where the GPU has a coherent link.
    fn export_dma_buf(&self, addr: u64, len: u64, over_pcie: bool) -> DriverResult<OwnedFd>;

    /// `cuIpcGetMemHandle`
    fn export_legacy(&self, base: u64) -> DriverResult<Opaque>;
    /// `cuIpcOpenMemHandle`, enabling peer access as needed.
    fn open_legacy(&self, handle: &Opaque) -> DriverResult<u64>;
    /// `cuIpcCloseMemHandle`. It waits for running kernels.
    unsafe fn close_legacy(&self, base: u64) -> DriverResult;

    /// `cuMemGetAllocationGranularity(MINIMUM)`
    fn granularity(&self, properties: PhysicalProperties) -> DriverResult<u64>;
    /// `cuMemCreate`
    fn create_physical(&self, len: u64, properties: PhysicalProperties) -> DriverResult<RawPhysical>;
    /// `cuMemRetainAllocationHandle`
    fn retain_physical(&self, addr: u64) -> DriverResult<RawPhysical>;
    /// `cuMemRelease`
    unsafe fn release_physical(&self, physical: RawPhysical) -> DriverResult;
    /// `cuMemGetAllocationPropertiesFromHandle`: the location, and the mask of handle types.
    unsafe fn describe_physical(&self, physical: RawPhysical) -> DriverResult<(Location, u32)>;
    /// `cuMemExportToShareableHandle`
    unsafe fn export_physical(&self, physical: RawPhysical, sharing: Sharing) -> DriverResult<Shareable>;
    /// `cuMemImportFromShareableHandle`
    fn import_physical(&self, shareable: ShareableRef<'_>) -> DriverResult<RawPhysical>;
    /// `cuMemAddressReserve`. An alignment of 0 is the driver's default.
    fn reserve(&self, len: u64, align: u64) -> DriverResult<u64>;
    /// `cuMemAddressFree`
    unsafe fn unreserve(&self, addr: u64, len: u64) -> DriverResult;
    /// `cuMemMap`
    unsafe fn map(&self, addr: u64, len: u64, physical: RawPhysical) -> DriverResult;
    /// `cuMemUnmap`. It does not wait for running kernels.
    unsafe fn unmap(&self, addr: u64, len: u64) -> DriverResult;
    /// `cuMemSetAccess`, to read and write.
    fn grant_access(&self, addr: u64, len: u64, device: u32) -> DriverResult;
    /// `cuMemGetAccess`
    fn access(&self, addr: u64, device: u32) -> DriverResult<MemAccess>;

    /// `cuMemPoolCreate`
    fn create_pool(&self, device: u32, sharing: Sharing) -> DriverResult<RawPool>;
    /// `cuMemPoolDestroy`
    unsafe fn destroy_pool(&self, pool: RawPool) -> DriverResult;
    /// `cuMemPoolSetAttribute(RELEASE_THRESHOLD)`
    unsafe fn set_release_threshold(&self, pool: RawPool, bytes: u64) -> DriverResult;
    /// `cuMemPoolSetAccess`, to read and write or to nothing.
    unsafe fn set_pool_access(&self, pool: RawPool, device: u32, allowed: bool) -> DriverResult;
    /// `cuMemAllocFromPoolAsync`
    unsafe fn alloc_async(&self, pool: RawPool, len: u64, stream: RawStream) -> DriverResult<u64>;
    /// `cuMemFreeAsync`
    unsafe fn free_async(&self, addr: u64, stream: RawStream) -> DriverResult;
    /// `cuMemPoolExportToShareableHandle`
    unsafe fn export_pool(&self, pool: RawPool, sharing: Sharing) -> DriverResult<Shareable>;
    /// `cuMemPoolImportFromShareableHandle`
    fn import_pool(&self, shareable: ShareableRef<'_>) -> DriverResult<RawPool>;
    /// `cuMemPoolExportPointer`
    fn export_pool_pointer(&self, base: u64) -> DriverResult<Opaque>;
    /// `cuMemPoolImportPointer`
    unsafe fn import_pool_pointer(&self, pool: RawPool, pointer: &Opaque) -> DriverResult<u64>;
}
