//! The parameters of the kernels behind stream-ordered operations.
#![allow(missing_docs, reason = "the fields are the arguments of the operation of the same name")]

use crate::{Compare, LocalHandle, RemoteHandle, SignalOp};

#[repr(C)]
#[derive(Clone, Copy)]
pub struct StreamPut {
    pub dst: RemoteHandle,
    pub dst_offset: u64,
    pub src: LocalHandle,
    pub src_offset: u64,
    pub bytes: u64,
    pub signal: RemoteHandle,
    pub signal_offset: u64,
    pub value: u64,
    pub op: SignalOp,
    pub channel: u32,
    /// Not 0 if a proxy or a NIC reads the source after the post has returned.
    pub lends_source: u32,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct StreamWait {
    pub signal: LocalHandle,
    pub offset: u64,
    pub value: u64,
    pub timeout_ns: u64,
    pub compare: Compare,
}
