//! What a context keeps for the `verbs` path.

use std::sync::Arc;

use super::shared::Both;
use crate::cuda::Gpu;
use crate::memory::Registration;
use crate::plane::Side;
use crate::verbs::{Access, MemoryRegion, Nic, Pool, Station, Verbs};
use crate::{Config, Error, MemoryKind, Mode, Result, Status};

pub(super) struct Rdma {
    station: Arc<Station>,
    pub pool: Arc<Pool>,
    /// The cells in which the NIC leaves the old values of atomics.
    results: Both<(MemoryRegion, Arc<Side>)>,
}

impl Rdma {
    /// The inner error is why the context does without; the outer one is final.
    pub fn open(
        verbs: impl FnOnce() -> Result<Arc<dyn Verbs>>,
        config: &Config,
        gpu: Option<&Arc<Gpu>>,
        sides: &Both<Arc<Side>>,
    ) -> Result<Result<Self>> {
        if config.verbs == Mode::No {
            return Ok(Err(Error::new(Status::Unsupported, "PEAL_VERBS is no")));
        }
        let opened = verbs().and_then(|verbs| Nic::choose(&verbs, config, gpu.map(|gpu| &**gpu))).and_then(|nic| {
            let station = Station::on(nic, config, gpu)?;
            let results = sides.try_map(|side| {
                let (address, len) = side.result_cells();
                // SAFETY: the side is kept beside the registration, and the cells are there for a consumer to write.
                Ok((unsafe { MemoryRegion::host(&station.nic.domain, address, len, Access::Local) }?, side.clone()))
            })?;
            Ok(Self { pool: Pool::new(&station, config)?, station, results })
        });
        match opened {
            Err(why) if config.verbs == Mode::Yes => Err(why.during("PEAL_VERBS is yes")),
            opened => Ok(opened),
        }
    }

    /// The key of a side's result cells.
    pub fn results_key(&self, side: &Side) -> u32 {
        let (region, _) = if side.is_on_gpu() { self.results.for_kernels() } else { &self.results.host };
        region.keys().local
    }

    /// Gives a region's memory to the NIC.
    ///
    /// # Safety
    /// What this returns is dropped before the registration.
    pub unsafe fn register(
        &self,
        memory: &Registration,
        gpu: Option<&Arc<Gpu>>,
        dma_buf: Mode,
    ) -> Result<MemoryRegion> {
        let (domain, address, len) = (&self.station.nic.domain, memory.addr(), memory.len());
        // SAFETY: the caller's promise, and a region is there for peers to change.
        let registered = unsafe {
            match gpu.filter(|_| memory.cpu_addr().is_none()) {
                None => MemoryRegion::host(domain, address, len, Access::Remote),
                Some(_) if memory.kind() == MemoryKind::Managed => {
                    Err(Error::new(Status::Unsupported, "it is managed memory"))
                }
                Some(gpu) => MemoryRegion::gpu(domain, gpu, (address, len), Access::Remote, dma_buf),
            }
        };
        let nic = self.station.nic.device().name();
        registered.map_err(|error| error.during(format_args!("{nic} cannot register a region of {len} bytes")))
    }
}
