//! The VMM memory that peal allocates, and the trial that shows whether other processes could map it.

use super::{Attribute, DriverResult, Gpu, PhysicalProperties, Sharing};
use crate::{Error, Result, Status};

/// How to allocate VMM memory that can be exported.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Vmm {
    /// The type of handle that it was tried with.
    pub(crate) sharing: Sharing,
    pub(crate) properties: PhysicalProperties,
    pub(crate) granularity: u64,
}

impl Vmm {
    /// Makes, exports and imports one granule. The attributes prove nothing: the one for fabric handles is set even
    /// without an IMEX channel, and with a channel but no IMEX daemon the memory can be made but not exported.
    pub(crate) fn try_out(gpu: &Gpu, sharing: Sharing) -> Result<Self> {
        let has_fds = gpu.supports(Attribute::PosixFdHandles)?;
        let (is_offered, needs) = match sharing {
            Sharing::Fabric => (gpu.supports(Attribute::FabricHandles)?, ", which need CUDA 12.4 and an IMEX channel"),
            _ => (has_fds, ""),
        };
        if !is_offered || !gpu.supports(Attribute::Vmm)? {
            return Err(Error::new(Status::Unsupported, format_args!("this GPU or driver has no {sharing}{needs}")));
        }
        // A process on this host that has no IMEX channel can still map it by descriptor.
        let handle_types = sharing as u32 | if has_fds { Sharing::Fd as u32 } else { 0 };
        let rdma = gpu.supports(Attribute::RdmaWithVmm)?;
        let properties = PhysicalProperties { device: gpu.ordinal(), handle_types, rdma };
        let granularity = share_one_granule(gpu, properties, sharing).map_err(|error| error.with_remedy(sharing))?;
        Ok(Self { sharing, properties, granularity })
    }
}

fn share_one_granule(gpu: &Gpu, properties: PhysicalProperties, sharing: Sharing) -> DriverResult<u64> {
    let (driver, _entered) = (gpu.driver(), gpu.enter()?);
    let granularity = driver.granularity(properties)?;
    let made = driver.create_physical(granularity, properties)?;
    // SAFETY: each handle was just made, nothing else uses it, and it is released once.
    unsafe {
        let imported =
            driver.export_physical(made, sharing).and_then(|handle| driver.import_physical((&handle).into()));
        let shared = imported.and_then(|imported| driver.release_physical(imported));
        shared.and(driver.release_physical(made)).map(|()| granularity)
    }
}
