//! What a context keeps for the two paths through a NIC. They share its device, and so its regions' keys.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use super::PerSide;
use crate::memory::Registration;
use crate::queues::QueueSet;
use crate::sys::cuda::Gpu;
use crate::sys::ibverbs::Verbs;
use crate::sys::sync::Mutex;
use crate::transport::ib::{Access, IbDomain, MemoryRegion, Nic};
use crate::transport::mlx5;
use crate::transport::verbs::pool::QpPool;
use crate::{Config, Error, MemoryKind, Mode, Path, Result, Status};

/// Each path is there, or has a reason why not. At least one is there.
pub(crate) struct Rdma {
    ib: Arc<IbDomain>,
    pub mlx5: Result<Arc<mlx5::DevxQpPool>>,
    pub verbs: Result<Proxied>,
}

/// The `verbs` path.
pub(crate) struct Proxied {
    pub pool: Arc<QpPool>,
    ib: Arc<IbDomain>,
    /// The cells in which the NIC leaves the old values of atomics, for each block of peer slots, by their address.
    results: Mutex<HashMap<u64, (MemoryRegion, Arc<QueueSet>)>>,
}

impl Proxied {
    fn new(ib: &Arc<IbDomain>, config: &Config, sides: &PerSide<Arc<QueueSet>>) -> Result<Self> {
        let results = Mutex::new(HashMap::new());
        let proxied = Self { pool: QpPool::new(ib, config)?, ib: ib.clone(), results };
        sides.try_map(|side| proxied.results_key(side, 0)).map(|_| proxied)
    }

    /// The key of the result cells of a side's queues to the peer in a slot. They are registered on first use.
    pub fn results_key(&self, side: &Arc<QueueSet>, peer: u32) -> Result<u32> {
        let ((address, len), mut results) = (side.result_cells(peer), self.results.lock());
        let (region, _) = match results.entry(address) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(unknown) => {
                // SAFETY: the side is kept beside the registration, and the cells are there for a consumer to write.
                let region = unsafe { MemoryRegion::host(&self.ib.nic.domain, address, len, Access::Local) }?;
                unknown.insert((region, side.clone()))
            }
        };
        Ok(region.keys().local)
    }
}

/// Opens a path as far as its setting asks. The inner error is why the context does without; the outer one is final.
fn open_if<T>(mode: Mode, variable: &str, open: impl FnOnce() -> Result<T>) -> Result<Result<T>> {
    match mode {
        Mode::No => Ok(Err(Error::new(Status::Unsupported, format_args!("{variable} is no")))),
        Mode::Try => Ok(open()),
        Mode::Yes => open().map(Ok).map_err(|why| why.during(format_args!("{variable} is yes"))),
    }
}

impl Rdma {
    /// The inner error is why the context does without a NIC; the outer one is final.
    pub fn open(
        verbs: impl FnOnce() -> Result<Arc<dyn Verbs>>,
        config: &Config,
        gpu: Option<&Arc<Gpu>>,
        sides: &PerSide<Arc<QueueSet>>,
    ) -> Result<Result<Self>> {
        let (library, near) = (std::cell::LazyCell::new(verbs), gpu.map(|gpu| &**gpu));
        let direct = open_if(config.mlx5, "PEAL_MLX5", || {
            if (config.mlx5, config.verbs) == (Mode::Try, Mode::Yes) {
                return Err(Error::new(Status::Unsupported, "PEAL_VERBS is yes"));
            }
            let ib = IbDomain::on(mlx5::choose_nic(&(*library).clone()?, config, near)?, config, gpu)?;
            // SAFETY: that is where the NIC came from.
            Ok((unsafe { mlx5::DevxQpPool::new(&ib, config, gpu) }?, ib))
        })?;
        let mut ib = direct.as_ref().ok().map(|(_, ib)| ib.clone());
        let verbs = open_if(config.verbs, "PEAL_VERBS", || {
            let runtime = match ib.clone() {
                Some(runtime) => runtime,
                None => IbDomain::on(Nic::choose(&(*library).clone()?, config, near)?, config, gpu)?,
            };
            Proxied::new(&runtime, config, sides).inspect(|_| ib = Some(runtime))
        })?;
        Ok(match (ib, direct.map(|(pool, _)| pool), verbs) {
            (Some(ib), mlx5, verbs) => Ok(Self { ib, mlx5, verbs }),
            // What keeps a NIC from `verbs` keeps it from `mlx5` too.
            (None, Err(why), _) if config.mlx5 != Mode::No && config.verbs == Mode::No => Err(why),
            (None, _, verbs) => Err(verbs.err().ok_or(Status::Internal)?),
        })
    }

    /// Why the context lacks `mlx5` or `verbs`, if it does.
    pub fn why_not(&self, path: Path) -> Option<&Error> {
        if path == Path::Mlx5 { self.mlx5.as_ref().err() } else { self.verbs.as_ref().err() }
    }

    /// Why regions must not be fabric memory, if the NIC has refused that.
    pub fn why_no_fabric(&self) -> Option<&str> {
        self.ib.why_no_fabric.as_deref()
    }

    /// Connects queue pairs to those of a peer's hello. Gives what keeps them so, and their part of the welcome.
    pub fn accept(&self, path: Path, hello: &[u8]) -> Result<(Box<dyn Send>, Vec<u8>)> {
        match path {
            Path::Mlx5 => self.mlx5.clone()?.accept(hello).map(|(pairs, welcome)| (Box::new(pairs) as _, welcome)),
            _ => self.verbs()?.pool.accept(hello).map(|(pairs, welcome)| (Box::new(pairs) as _, welcome)),
        }
    }

    pub fn verbs(&self) -> Result<&Proxied> {
        self.verbs.as_ref().map_err(Clone::clone)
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
        let (domain, address, len) = (&self.ib.nic.domain, memory.addr(), memory.len());
        let access = if memory.is_read_only() { Access::ReadOnly } else { Access::Remote };
        // SAFETY: the caller's promise, and a region is there for peers to change.
        let registered = unsafe {
            match gpu.filter(|_| memory.cpu_addr().is_none()) {
                None => MemoryRegion::host(domain, address, len, access),
                Some(_) if memory.kind() == MemoryKind::Managed => {
                    Err(Error::new(Status::Unsupported, "it is managed memory"))
                }
                Some(gpu) => MemoryRegion::gpu(domain, gpu, (address, len), access, dma_buf),
            }
        };
        let nic = self.ib.nic.device().name();
        registered.map_err(|error| error.during(format_args!("{nic} cannot register a region of {len} bytes")))
    }
}
