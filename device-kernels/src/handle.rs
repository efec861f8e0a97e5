//! The 16-byte handles that kernels take by value.

use static_assertions::assert_eq_size;

/// Names one of this rank's regions. Opaque; all zeros is no region. It may be copied freely and used from any
/// thread, but not after its context has been destroyed.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LocalHandle {
    pub(crate) descriptor: u64,
    pub(crate) tag: u64,
}

/// Names a peer's region that this rank has imported. Opaque; all zeros is no region. It may be copied freely and
/// used from any thread, but not after its context has been destroyed.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RemoteHandle {
    pub(crate) descriptor: u64,
    pub(crate) tag: u64,
}

/// Names a connected peer. Opaque; all zeros is no peer. It may be copied freely and used from any thread, but not
/// after its context has been destroyed.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PeerHandle {
    pub(crate) descriptor: u64,
    pub(crate) tag: u64,
}

/// Names a group of ranks. Opaque; all zeros is no group. It may be copied freely and used from any thread, but not
/// after its group has been destroyed.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GroupHandle {
    pub(crate) descriptor: u64,
    pub(crate) tag: u64,
}

assert_eq_size!(GroupHandle, LocalHandle, RemoteHandle, PeerHandle, [u8; 16]);
