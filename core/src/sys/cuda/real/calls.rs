//! Each method of [`Driver`] as a call into the library.

use std::ffi::{CStr, c_char, c_void};
use std::os::fd::OwnedFd;
use std::ptr::null_mut;
use std::sync::OnceLock;

use cudarc::driver::sys::{self, CUjit_option, CUpointer_attribute};

use super::abi::{self, AccessDesc, AllocationProp, IpcHandle, MemLocation, PoolProps};
use super::{Installed, LOADED, nvml};
use crate::Result;
use crate::sys::cuda::{
    Attribute, Code, Driver, DriverError, DriverResult, Location, MemAccess, Opaque, PeerAttribute, PhysicalProperties,
    PointerInfo, RawContext, RawFunction, RawModule, RawPhysical, RawPool, RawStream, Shareable, ShareableRef, Sharing,
};

/// Calls a driver function, giving each argument's C type. cudarc's own wrappers panic on a missing symbol, and
/// return an enum that a newer driver's codes do not fit.
macro_rules! call {
    ($symbol:ident($($argument:expr => $type:ty),*)) => {{
        type Function = unsafe extern "C" fn($($type),*) -> u32;
        static FUNCTION: OnceLock<Option<Function>> = OnceLock::new();
        let name = stringify!($symbol);
        // SAFETY: the library stays loaded, and the types are those that `cuda.h` declares.
        let function = FUNCTION.get_or_init(|| unsafe { LOADED.as_ref().ok()?.get::<Function>(name).ok().map(|f| *f) });
        // SAFETY: pointers are to the method's own variables, or are covered by the contract of `Driver`.
        let code = function.map_or(Code::MISSING_SYMBOL, |function| Code(unsafe { function($($argument),*) }));
        if code.0 == 0 { Ok(()) } else { Err(DriverError { call: name.trim_end_matches("_v2"), code }) }
    }};
}

/// As `call!`, for a function whose first argument receives its result.
macro_rules! get {
    ($symbol:ident($($argument:expr => $type:ty),*) -> $result:ty) => {{
        let mut result: $result = Default::default();
        call!($symbol(&raw mut result => *mut $result $(, $argument => $type)*)).map(|()| result)
    }};
}

const PORTABLE_AND_MAPPED: u32 = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
static_assertions::const_assert_eq!(
    PORTABLE_AND_MAPPED,
    sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP
);

pub fn init() -> DriverResult {
    call!(cuInit(0 => u32))
}

fn device(ordinal: u32) -> DriverResult<i32> {
    get!(cuDeviceGet(ordinal => u32) -> i32)
}

fn text(buffer: &[u8]) -> String {
    String::from_utf8_lossy(buffer.split(|&byte| byte == 0).next().unwrap_or_default()).into_owned()
}

// SAFETY: each method is the driver's own function.
unsafe impl Driver for Installed {
    fn version(&self) -> DriverResult<u32> {
        get!(cuDriverGetVersion() -> u32)
    }

    fn device_count(&self) -> DriverResult<u32> {
        get!(cuDeviceGetCount() -> u32)
    }

    fn device_name(&self, ordinal: u32) -> DriverResult<String> {
        let (device, mut name) = (device(ordinal)?, [0; 256]);
        call!(cuDeviceGetName(name.as_mut_ptr() => *mut u8, name.len() as i32 => i32, device => i32))?;
        Ok(text(&name))
    }

    fn device_uuid(&self, ordinal: u32) -> DriverResult<[u8; 16]> {
        let device = device(ordinal)?;
        get!(cuDeviceGetUuid_v2(device => i32) -> [u8; 16])
    }

    fn attribute(&self, ordinal: u32, attribute: Attribute) -> DriverResult<i32> {
        let device = device(ordinal)?;
        get!(cuDeviceGetAttribute(attribute => Attribute, device => i32) -> i32)
    }

    fn peer_attribute(&self, ordinal: u32, peer: u32, attribute: PeerAttribute) -> DriverResult<bool> {
        let (from, to) = (device(ordinal)?, device(peer)?);
        Ok(get!(cuDeviceGetP2PAttribute(attribute => PeerAttribute, from => i32, to => i32) -> i32)? != 0)
    }

    fn native_atomics_by_uuid(&self, device: [u8; 16], peer: [u8; 16]) -> Result<bool> {
        nvml::has_native_atomics(device, peer)
    }

    fn current_device(&self) -> DriverResult<Option<u32>> {
        let current = match get!(cuCtxGetDevice() -> i32) {
            Err(DriverError { code: Code::INVALID_CONTEXT, .. }) => return Ok(None),
            current => current?,
        };
        Ok((0..self.device_count()?).find(|&ordinal| device(ordinal) == Ok(current)))
    }

    fn retain_primary_context(&self, ordinal: u32) -> DriverResult<RawContext> {
        let device = device(ordinal)?;
        get!(cuDevicePrimaryCtxRetain(device => i32) -> RawContext)
    }

    unsafe fn release_primary_context(&self, ordinal: u32) -> DriverResult {
        let device = device(ordinal)?;
        call!(cuDevicePrimaryCtxRelease_v2(device => i32))
    }

    unsafe fn push_context(&self, context: RawContext) -> DriverResult {
        call!(cuCtxPushCurrent_v2(context => RawContext))
    }

    fn pop_context(&self) -> DriverResult {
        get!(cuCtxPopCurrent_v2() -> RawContext).map(drop)
    }

    fn context_flags(&self) -> DriverResult<u32> {
        get!(cuCtxGetFlags() -> u32)
    }

    fn set_context_flags(&self, flags: u32) -> DriverResult {
        call!(cuCtxSetFlags(flags => u32))
    }

    unsafe fn enable_peer_access(&self, peer: RawContext) -> DriverResult {
        call!(cuCtxEnablePeerAccess(peer => RawContext, 0 => u32))
    }

    fn exchange_capture_mode(&self, mut mode: u32) -> DriverResult<u32> {
        call!(cuThreadExchangeStreamCaptureMode(&raw mut mode => *mut u32))?;
        Ok(mode)
    }

    fn create_stream(&self, priority: i32) -> DriverResult<RawStream> {
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        get!(cuStreamCreateWithPriority(flags => u32, priority => i32) -> RawStream)
    }

    unsafe fn destroy_stream(&self, stream: RawStream) -> DriverResult {
        call!(cuStreamDestroy_v2(stream => RawStream))
    }

    unsafe fn synchronize_stream(&self, stream: RawStream) -> DriverResult {
        call!(cuStreamSynchronize(stream => RawStream))
    }

    unsafe fn copy_async(&self, dst: u64, src: u64, len: u64, stream: RawStream) -> DriverResult {
        call!(cuMemcpyAsync(dst => u64, src => u64, len => u64, stream => RawStream))
    }

    unsafe fn load_module(&self, image: &[u8], log: &mut String) -> DriverResult<RawModule> {
        // A cubin must be aligned, and PTX must end in a zero.
        let mut copy = vec![0_u64; image.len() / 8 + 1];
        zerocopy::IntoBytes::as_mut_bytes(&mut copy[..])[..image.len()].copy_from_slice(image);
        let mut errors = vec![0_u8; 16 << 10];
        let mut options = [CUjit_option::CU_JIT_ERROR_LOG_BUFFER, CUjit_option::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES];
        let mut values = [errors.as_mut_ptr() as u64, errors.len() as u64];
        let module = get!(cuModuleLoadDataEx(
            copy.as_ptr() => *const u64,
            options.len() as u32 => u32,
            options.as_mut_ptr() => *mut CUjit_option,
            values.as_mut_ptr() => *mut u64
        ) -> RawModule);
        *log = text(&errors);
        module
    }

    unsafe fn unload_module(&self, module: RawModule) -> DriverResult {
        call!(cuModuleUnload(module => RawModule))
    }

    unsafe fn load_function(&self, module: RawModule, name: &CStr) -> DriverResult<RawFunction> {
        let function = get!(cuModuleGetFunction(module => RawModule, name.as_ptr() => *const c_char) -> RawFunction)?;
        match call!(cuFuncLoad(function => RawFunction)) {
            // Before CUDA 12.4, asking for an attribute is the way to finish loading.
            Err(DriverError { code: Code::MISSING_SYMBOL, .. }) => {
                let registers = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_NUM_REGS as u32;
                get!(cuFuncGetAttribute(registers => u32, function => RawFunction) -> i32).map(|_| function)
            }
            loaded => loaded.map(|()| function),
        }
    }

    unsafe fn launch(
        &self,
        function: RawFunction,
        stream: RawStream,
        grid: u32,
        block: u32,
        arguments: &mut [*mut c_void],
    ) -> DriverResult {
        let arguments = if arguments.is_empty() { null_mut() } else { arguments.as_mut_ptr() };
        call!(cuLaunchKernel(
            function => RawFunction,
            grid => u32, 1 => u32, 1 => u32,
            block => u32, 1 => u32, 1 => u32,
            0 => u32,
            stream => RawStream,
            arguments => *mut *mut c_void,
            null_mut() => *mut *mut c_void
        ))
    }

    fn alloc(&self, len: u64) -> DriverResult<u64> {
        get!(cuMemAlloc_v2(len => u64) -> u64)
    }

    unsafe fn free(&self, addr: u64) -> DriverResult {
        call!(cuMemFree_v2(addr => u64))
    }

    fn alloc_pinned(&self, len: u64) -> DriverResult<u64> {
        get!(cuMemHostAlloc(len => u64, PORTABLE_AND_MAPPED => u32) -> u64)
    }

    unsafe fn free_pinned(&self, addr: u64) -> DriverResult {
        call!(cuMemFreeHost(addr => u64))
    }

    unsafe fn register_host(&self, addr: u64, len: u64) -> DriverResult {
        call!(cuMemHostRegister_v2(addr => u64, len => u64, PORTABLE_AND_MAPPED => u32))
    }

    unsafe fn register_read_only(&self, addr: u64, len: u64) -> DriverResult {
        let flags = PORTABLE_AND_MAPPED | sys::CU_MEMHOSTREGISTER_READ_ONLY;
        call!(cuMemHostRegister_v2(addr => u64, len => u64, flags => u32))
    }

    unsafe fn register_io(&self, addr: u64, len: u64) -> DriverResult {
        let flags = PORTABLE_AND_MAPPED | sys::CU_MEMHOSTREGISTER_IOMEMORY;
        call!(cuMemHostRegister_v2(addr => u64, len => u64, flags => u32))
    }

    unsafe fn unregister_host(&self, addr: u64) -> DriverResult {
        call!(cuMemHostUnregister(addr => u64))
    }

    fn pointer_info(&self, addr: u64) -> DriverResult<Option<PointerInfo>> {
        use CUpointer_attribute::*;
        let mut attributes = [
            CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
            CU_POINTER_ATTRIBUTE_IS_MANAGED,
            CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE,
            CU_POINTER_ATTRIBUTE_BUFFER_ID,
            CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
            CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES,
            CU_POINTER_ATTRIBUTE_DEVICE_POINTER,
            CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
            CU_POINTER_ATTRIBUTE_RANGE_SIZE,
        ];
        // `cuda.h` gives no width for several of these. A zeroed little-endian word suits any.
        let mut values = [0_u64; 10];
        let mut slots = values.each_mut().map(std::ptr::from_mut);
        call!(cuPointerGetAttributes(
            attributes.len() as u32 => u32,
            attributes.as_mut_ptr() => *mut CUpointer_attribute,
            slots.as_mut_ptr() => *mut *mut u64,
            addr => u64
        ))?;
        let [memory_type, ordinal, managed, pool, buffer_id, legacy_ipc, handle_types, device_pointer, start, len] =
            values;
        let on_host = memory_type == sys::CUmemorytype::CU_MEMORYTYPE_HOST as u64;
        Ok((memory_type != 0).then_some(PointerInfo {
            location: if on_host { Location::Host } else { Location::Device(ordinal as u32) },
            managed: managed != 0,
            pool: (pool != 0).then_some(RawPool(pool)),
            buffer_id,
            legacy_ipc: legacy_ipc != 0,
            handle_types: handle_types as u32,
            device_pointer,
            range: (start, len),
        }))
    }

    fn pointer_access(&self, addr: u64) -> DriverResult<MemAccess> {
        let attribute = CUpointer_attribute::CU_POINTER_ATTRIBUTE_ACCESS_FLAGS;
        get!(cuPointerGetAttribute(attribute => CUpointer_attribute, addr => u64) -> u64).map(abi::access)
    }

    fn address_range(&self, addr: u64) -> DriverResult<(u64, u64)> {
        let mut len = 0;
        let start = get!(cuMemGetAddressRange_v2(&raw mut len => *mut u64, addr => u64) -> u64)?;
        Ok((start, len))
    }

    fn set_sync_memops(&self, addr: u64) -> DriverResult {
        let attribute = CUpointer_attribute::CU_POINTER_ATTRIBUTE_SYNC_MEMOPS;
        call!(cuPointerSetAttribute(&1 => *const u64, attribute => CUpointer_attribute, addr => u64))
    }

    fn export_dma_buf(&self, addr: u64, len: u64, over_pcie: bool) -> DriverResult<OwnedFd> {
        // `CU_MEM_RANGE_FLAG_DMA_BUF_MAPPING_TYPE_PCIE` is 1.
        let flags = u64::from(over_pcie);
        let kind = sys::CUmemRangeHandleType::CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD as u32;
        let fd = get!(cuMemGetHandleForAddressRange(addr => u64, len => u64, kind => u32, flags => u64) -> i32)?;
        // SAFETY: the driver has opened it for us.
        Ok(unsafe { abi::adopt_fd(fd) })
    }

    fn export_legacy(&self, base: u64) -> DriverResult<Opaque> {
        let handle = get!(cuIpcGetMemHandle(base => u64) -> [u64; 8])?;
        Ok(zerocopy::transmute!(handle))
    }

    fn open_legacy(&self, handle: &Opaque) -> DriverResult<u64> {
        let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        get!(cuIpcOpenMemHandle_v2(IpcHandle(*handle) => IpcHandle, flags => u32) -> u64)
    }

    unsafe fn close_legacy(&self, base: u64) -> DriverResult {
        call!(cuIpcCloseMemHandle(base => u64))
    }

    fn granularity(&self, properties: PhysicalProperties) -> DriverResult<u64> {
        let properties = AllocationProp::from(properties);
        let minimum = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM as u32;
        get!(cuMemGetAllocationGranularity(&properties => *const AllocationProp, minimum => u32) -> u64)
    }

    fn create_physical(&self, len: u64, properties: PhysicalProperties) -> DriverResult<RawPhysical> {
        let properties = AllocationProp::from(properties);
        get!(cuMemCreate(len => u64, &properties => *const AllocationProp, 0 => u64) -> RawPhysical)
    }

    fn retain_physical(&self, addr: u64) -> DriverResult<RawPhysical> {
        get!(cuMemRetainAllocationHandle(addr => u64) -> RawPhysical)
    }

    unsafe fn release_physical(&self, physical: RawPhysical) -> DriverResult {
        call!(cuMemRelease(physical => RawPhysical))
    }

    unsafe fn describe_physical(&self, physical: RawPhysical) -> DriverResult<(Location, u32)> {
        let AllocationProp { location, handle_types, .. } =
            get!(cuMemGetAllocationPropertiesFromHandle(physical => RawPhysical) -> AllocationProp)?;
        Ok((if location.kind == abi::ON_DEVICE { Location::Device(location.id) } else { Location::Host }, handle_types))
    }

    unsafe fn export_physical(&self, physical: RawPhysical, kind: Sharing) -> DriverResult<Shareable> {
        let export = |room| {
            call!(cuMemExportToShareableHandle(
                room => *mut c_void, physical => RawPhysical, kind => Sharing, 0 => u64
            ))
        };
        // SAFETY: that call writes a new handle of the type that it is given.
        unsafe { abi::receive(kind, export) }
    }

    fn import_physical(&self, shareable: ShareableRef<'_>) -> DriverResult<RawPhysical> {
        let (handle, kind) = abi::import_arguments(shareable);
        get!(cuMemImportFromShareableHandle(handle => u64, kind => u32) -> RawPhysical)
    }

    fn reserve(&self, len: u64, align: u64) -> DriverResult<u64> {
        get!(cuMemAddressReserve(len => u64, align => u64, 0 => u64, 0 => u64) -> u64)
    }

    unsafe fn unreserve(&self, addr: u64, len: u64) -> DriverResult {
        call!(cuMemAddressFree(addr => u64, len => u64))
    }

    unsafe fn map(&self, addr: u64, len: u64, physical: RawPhysical) -> DriverResult {
        call!(cuMemMap(addr => u64, len => u64, 0 => u64, physical => RawPhysical, 0 => u64))
    }

    unsafe fn unmap(&self, addr: u64, len: u64) -> DriverResult {
        call!(cuMemUnmap(addr => u64, len => u64))
    }

    fn grant_access(&self, addr: u64, len: u64, device: u32) -> DriverResult {
        let access = AccessDesc::new(device, true);
        call!(cuMemSetAccess(addr => u64, len => u64, &access => *const AccessDesc, 1 => usize))
    }

    fn access(&self, addr: u64, device: u32) -> DriverResult<MemAccess> {
        let location = MemLocation::device(device);
        get!(cuMemGetAccess(&location => *const MemLocation, addr => u64) -> u64).map(abi::access)
    }

    fn create_pool(&self, device: u32, sharing: Sharing) -> DriverResult<RawPool> {
        let properties = PoolProps::new(device, sharing);
        get!(cuMemPoolCreate(&properties => *const PoolProps) -> RawPool)
    }

    unsafe fn destroy_pool(&self, pool: RawPool) -> DriverResult {
        call!(cuMemPoolDestroy(pool => RawPool))
    }

    unsafe fn set_release_threshold(&self, pool: RawPool, mut bytes: u64) -> DriverResult {
        let threshold = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD as u32;
        call!(cuMemPoolSetAttribute(pool => RawPool, threshold => u32, &raw mut bytes => *mut u64))
    }

    unsafe fn set_pool_access(&self, pool: RawPool, device: u32, allowed: bool) -> DriverResult {
        let access = AccessDesc::new(device, allowed);
        call!(cuMemPoolSetAccess(pool => RawPool, &access => *const AccessDesc, 1 => usize))
    }

    unsafe fn alloc_async(&self, pool: RawPool, len: u64, stream: RawStream) -> DriverResult<u64> {
        get!(cuMemAllocFromPoolAsync(len => u64, pool => RawPool, stream => RawStream) -> u64)
    }

    unsafe fn free_async(&self, addr: u64, stream: RawStream) -> DriverResult {
        call!(cuMemFreeAsync(addr => u64, stream => RawStream))
    }

    unsafe fn export_pool(&self, pool: RawPool, kind: Sharing) -> DriverResult<Shareable> {
        let export = |room| {
            call!(cuMemPoolExportToShareableHandle(
                room => *mut c_void, pool => RawPool, kind => Sharing, 0 => u64
            ))
        };
        // SAFETY: that call writes a new handle of the type that it is given.
        unsafe { abi::receive(kind, export) }
    }

    fn import_pool(&self, shareable: ShareableRef<'_>) -> DriverResult<RawPool> {
        let (handle, kind) = abi::import_arguments(shareable);
        get!(cuMemPoolImportFromShareableHandle(handle => u64, kind => u32, 0 => u64) -> RawPool)
    }

    fn export_pool_pointer(&self, base: u64) -> DriverResult<Opaque> {
        let pointer = get!(cuMemPoolExportPointer(base => u64) -> [u64; 8])?;
        Ok(zerocopy::transmute!(pointer))
    }

    unsafe fn import_pool_pointer(&self, pool: RawPool, pointer: &Opaque) -> DriverResult<u64> {
        let mut pointer: [u64; 8] = zerocopy::transmute!(*pointer);
        get!(cuMemPoolImportPointer(pool => RawPool, &raw mut pointer => *mut [u64; 8]) -> u64)
    }
}
