//! What the fake's calls have in common.

use super::Process;
use super::state::{Kind, State};
use crate::cuda::{Attribute, Code, DriverResult, Sharing};

pub(super) fn require(condition: bool, otherwise: Code) -> Result<(), Code> {
    if condition { Ok(()) } else { Err(otherwise) }
}

pub(super) fn valid(condition: bool) -> Result<(), Code> {
    require(condition, Code::INVALID_VALUE)
}

pub(super) fn h100(attribute: Attribute, device: u32) -> i32 {
    match attribute {
        Attribute::ClockRateKhz => 1_980_000,
        Attribute::MultiprocessorCount => 132,
        Attribute::MaxThreadsPerMultiprocessor => 2048,
        Attribute::PciBus => 0x10 + device as i32,
        Attribute::ComputeCapabilityMajor | Attribute::PoolHandleTypes => 9,
        Attribute::PciDevice | Attribute::PciDomain | Attribute::ComputeCapabilityMinor => 0,
        Attribute::HostNativeAtomics | Attribute::RdmaWritesOrdering => 0,
        _ => 1,
    }
}

/// A copy may not leave the region that it starts in, but for adjacent VMM mappings.
pub(super) fn check_copy(state: &mut State, mut addr: u64, len: u64) -> Result<(), Code> {
    let (device, end) = (state.device()?, addr + len);
    while let Ok(region) = state.region(addr) {
        let (next, vmm) = (region.base + region.len, matches!(region.kind, Kind::Vmm { .. }));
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
    pub(super) fn check_device(&self, device: u32) -> Result<(), Code> {
        require(device < self.machine.hardware.devices, Code::INVALID_DEVICE)
    }

    pub(super) fn check_reach(&self, device: u32, home: u32) -> Result<(), Code> {
        self.check_device(device)?;
        require(device == home || self.machine.hardware.peer_access, Code::PEER_ACCESS_UNSUPPORTED)
    }

    pub(super) fn allocate_as(&self, call: &'static str, len: u64, kind: Kind) -> DriverResult<u64> {
        self.act(call, |state, shared| {
            valid(len > 0)?;
            let device = state.device()?;
            let object = shared.create(state, device, len, Sharing::None, 0)?;
            state.place(object, kind)
        })
    }
}
