//! The driver's structures, with integers where cudarc has enums: the driver returns values that those do not list.

use std::ffi::c_void;
use std::mem::offset_of;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use cudarc::driver::sys;
use static_assertions::const_assert_eq;

use crate::sys::cuda::{DriverResult, MemAccess, Opaque, PhysicalProperties, Shareable, ShareableRef, Sharing};

const PINNED: u32 = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED as u32;
pub const ON_DEVICE: u32 = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as u32;
const READ: u32 = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READ as u32;
const READ_WRITE: u32 = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE as u32;

#[repr(C)]
#[derive(Default)]
pub struct MemLocation {
    pub kind: u32,
    pub id: u32,
}

impl MemLocation {
    pub fn device(id: u32) -> Self {
        Self { kind: ON_DEVICE, id }
    }
}

#[repr(C)]
#[derive(Default)]
pub struct AllocationProp {
    kind: u32,
    pub handle_types: u32,
    pub location: MemLocation,
    win32: u64,
    compression: u8,
    rdma: u8,
    reserved: [u8; 6],
}

impl From<PhysicalProperties> for AllocationProp {
    fn from(PhysicalProperties { device, handle_types, rdma }: PhysicalProperties) -> Self {
        let location = MemLocation::device(device);
        Self { kind: PINNED, handle_types, location, rdma: rdma.into(), ..Self::default() }
    }
}

#[repr(C)]
pub struct PoolProps {
    kind: u32,
    handle_types: u32,
    location: MemLocation,
    reserved: [u64; 9],
}

impl PoolProps {
    pub fn new(device: u32, sharing: Sharing) -> Self {
        Self { kind: PINNED, handle_types: sharing as u32, location: MemLocation::device(device), reserved: [0; 9] }
    }
}

#[repr(C)]
pub struct AccessDesc {
    location: MemLocation,
    flags: u32,
}

impl AccessDesc {
    pub fn new(device: u32, allowed: bool) -> Self {
        Self { location: MemLocation::device(device), flags: if allowed { READ_WRITE } else { 0 } }
    }
}

/// Reads `CUmemAccess_flags`, or a pointer's access flags, which have the same numbers.
pub fn access(flags: u64) -> MemAccess {
    match flags as u32 {
        READ => MemAccess::Read,
        READ_WRITE => MemAccess::ReadWrite,
        _ => MemAccess::None,
    }
}

/// `cuIpcOpenMemHandle` takes this by value.
#[repr(C)]
pub struct IpcHandle(pub Opaque);

const_assert_eq!(size_of::<usize>(), size_of::<u64>());
const_assert_eq!(size_of::<IpcHandle>(), size_of::<sys::CUipcMemHandle>());
const_assert_eq!(size_of::<Opaque>(), size_of::<sys::CUmemFabricHandle>());
const_assert_eq!(size_of::<Opaque>(), size_of::<sys::CUmemPoolPtrExportData>());
const_assert_eq!(size_of::<AccessDesc>(), size_of::<sys::CUmemAccessDesc>());
const_assert_eq!(size_of::<PoolProps>(), size_of::<sys::CUmemPoolProps>());
const_assert_eq!(offset_of!(PoolProps, location), offset_of!(sys::CUmemPoolProps, location));
const_assert_eq!(size_of::<AllocationProp>(), size_of::<sys::CUmemAllocationProp>());
const_assert_eq!(offset_of!(AllocationProp, location), offset_of!(sys::CUmemAllocationProp, location));
const_assert_eq!(
    offset_of!(AllocationProp, rdma),
    offset_of!(sys::CUmemAllocationProp, allocFlags.gpuDirectRDMACapable)
);

/// Gives an export call room for a handle of this type.
///
/// # Safety
///
/// If `export` succeeds, it has written such a handle there, and a descriptor is the caller's to close.
pub unsafe fn receive(sharing: Sharing, export: impl FnOnce(*mut c_void) -> DriverResult) -> DriverResult<Shareable> {
    let mut room = [0_u64; 8];
    export(room.as_mut_ptr().cast())?;
    let bytes: Opaque = zerocopy::transmute!(room);
    if sharing != Sharing::Fd {
        return Ok(Shareable::Fabric(bytes));
    }
    // SAFETY: `export` succeeded, so it wrote an open descriptor that nothing else closes.
    Ok(Shareable::Fd(unsafe { adopt_fd(i32::from_ne_bytes([bytes[0], bytes[1], bytes[2], bytes[3]])) }))
}

/// Owns a descriptor from the driver, and keeps it from the application's children, which would hold the memory.
///
/// # Safety
///
/// `fd` is open, and nothing else closes it.
pub unsafe fn adopt_fd(fd: i32) -> OwnedFd {
    // SAFETY: `fd` is open, and nothing else closes it.
    unsafe {
        libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC);
        OwnedFd::from_raw_fd(fd)
    }
}

/// The handle and type arguments of an import. A descriptor goes by value, and a fabric handle by address.
pub fn import_arguments(shareable: ShareableRef<'_>) -> (u64, u32) {
    match shareable {
        ShareableRef::Fd(fd) => (fd.as_raw_fd() as u64, Sharing::Fd as u32),
        ShareableRef::Fabric(bytes) => (bytes.as_ptr() as u64, Sharing::Fabric as u32),
    }
}
