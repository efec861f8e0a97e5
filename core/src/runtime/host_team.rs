//! The team of a host thread that operates on GPU memory. Unlike the proxy, such a thread may block in the driver.

use std::cell::Cell;

use peal_device::Team;

use crate::{Error, Result, Status};

/// What the device crate asks a host thread to copy.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum CopyKind {
    /// Between the local region and the mapping, in the operation's direction.
    Mapped,
    /// From the local region to a chunk of the host's staging.
    Staged,
    /// From a variable to the mapping.
    Value,
}

#[derive(Clone, Copy)]
pub(crate) struct HostTeam<'a> {
    /// Copies so many bytes to the first address from the second. Both ranges are checked.
    copy: &'a dyn Fn(CopyKind, u64, u64, u64) -> Result<()>,
    /// Keeps the full error, because the device crate passes on only a status.
    error: &'a Cell<Option<Error>>,
}

impl<'a> HostTeam<'a> {
    pub fn new(copy: &'a dyn Fn(CopyKind, u64, u64, u64) -> Result<()>, error: &'a Cell<Option<Error>>) -> Self {
        Self { copy, error }
    }

    fn run(self, kind: CopyKind, to: u64, from: u64, bytes: u64) -> Result<(), Status> {
        (self.copy)(kind, to, from, bytes).map_err(|error| {
            let status = error.status();
            self.error.set(Some(error));
            status
        })
    }
}

impl peal_device::internals::Sealed for HostTeam<'_> {}

impl Team for HostTeam<'_> {
    const ALONE: bool = true;
    const ADDRESSES_MEMORY: bool = false;

    fn rank(self) -> u32 {
        0
    }

    fn size(self) -> u32 {
        1
    }

    fn sync(self) {}

    fn any(self, vote: bool) -> bool {
        vote
    }

    fn share(self, value: u32) -> u32 {
        value
    }

    unsafe fn copy(self, to: u64, from: u64, bytes: u64) -> Result<(), Status> {
        self.run(CopyKind::Mapped, to, from, bytes)
    }

    unsafe fn stage(self, to: u64, from: u64, bytes: u32) -> Result<(), Status> {
        self.run(CopyKind::Staged, to, from, bytes.into())
    }

    unsafe fn write_value(self, to: u64, value: u64, bytes: u32) -> Result<(), Status> {
        self.run(CopyKind::Value, to, (&raw const value) as u64, bytes.into())
    }
}
