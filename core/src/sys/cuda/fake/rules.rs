//! What the fake's calls have in common.

use super::state::{FakeMemory, ProcessState};
use super::{Process, pages};
use crate::sys::cuda::{Attribute, Code, DriverResult};
use crate::sys::page_size;

pub(super) fn require(condition: bool, otherwise: Code) -> Result<(), Code> {
    if condition { Ok(()) } else { Err(otherwise) }
}

pub(super) fn valid(condition: bool) -> Result<(), Code> {
    require(condition, Code::INVALID_VALUE)
}

pub(super) fn h100(attribute: Attribute, gpu: u32) -> i32 {
    match attribute {
        Attribute::ClockRateKhz => 1_980_000,
        Attribute::MultiprocessorCount => 132,
        Attribute::MaxThreadsPerMultiprocessor => 2048,
        Attribute::PciBus => 0x10 + gpu as i32,
        Attribute::ComputeCapabilityMajor | Attribute::PoolHandleTypes => 9,
        Attribute::PciDevice | Attribute::PciDomain | Attribute::ComputeCapabilityMinor => 0,
        Attribute::HostNativeAtomics | Attribute::RdmaWritesOrdering => 0,
        _ => 1,
    }
}

/// A copy may not leave the region that it starts in, but for adjacent VMM mappings.
pub(super) fn check_copy(state: &mut ProcessState, mut addr: u64, len: u64) -> Result<(), Code> {
    let (device, end) = (state.device()?, addr + len);
    while let Ok(region) = state.region(addr) {
        let (next, vmm) = (region.base + region.len, matches!(region.kind, FakeMemory::Vmm { .. }));
        valid(!vmm || state.may_access(device, addr))?;
        if end <= next {
            break;
        }
        valid(vmm && state.region(next).is_ok())?;
        addr = next;
    }
    Ok(())
}

impl Process {
    /// Whether the GPU with the ordinal `device` reaches the machine's GPU `home`.
    pub(super) fn check_reach(&self, state: &ProcessState, device: u32, home: u32) -> Result<(), Code> {
        require(state.gpu(device)? == home || self.machine.hardware.peer_access, Code::PEER_ACCESS_UNSUPPORTED)
    }

    pub(super) fn register_as(&self, addr: u64, len: u64, is_read_only: bool) -> DriverResult {
        self.act("cuMemHostRegister", |state, _| {
            state.device().and(valid(len > 0))?;
            let unit = if self.machine.hardware.registers_whole_pages { page_size() } else { 1 };
            let (start, end) = (addr / unit * unit, (addr + len).next_multiple_of(unit));
            let taken = state.regions.range(..end).next_back().is_some_and(|(base, other)| base + other.len > start);
            require(!taken, Code::HOST_MEMORY_ALREADY_REGISTERED)?;
            valid(is_read_only || !pages::is_any_read_only(addr..addr + len))?;
            state.insert(addr, len, FakeMemory::Registered { is_read_only }, None);
            Ok(())
        })
    }

    pub(super) fn allocate_as(&self, call: &'static str, len: u64, kind: FakeMemory) -> DriverResult<u64> {
        self.act(call, |state, shared| {
            valid(len > 0)?;
            let device = state.device()?;
            let object = shared.create(state, device, len, 0, 0)?;
            state.place(object, kind)
        })
    }
}
