//! Chooses a context's NICs.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use super::device::{Domain, IbDevice};
use super::port::Port;
use super::topology::GpuPlace;
use crate::sys::cuda::Gpu;
use crate::sys::ibverbs::abi;
use crate::sys::ibverbs::{Listed, Verbs};
use crate::{Config, Error, Mode, Result, Status};

/// A device with an active port and a protection domain.
#[derive(Clone)]
pub struct Nic {
    pub domain: Arc<Domain>,
    pub port: Port,
    /// The folder of the Data Direct device through which it reaches GPU memory, if it does.
    pub data_direct: Option<PathBuf>,
    /// Whether all of its keys have relaxed ordering.
    pub is_only_relaxed: bool,
}

fn unusable<T>(why: String) -> Result<T> {
    Err(Error::new(Status::Unsupported, why))
}

impl Nic {
    /// The NICs that the settings name, or else the GPU's share of the nearest that can be used.
    pub fn choose(verbs: &Arc<dyn Verbs>, config: &Config, gpu: Option<&Gpu>) -> Result<Vec<Self>> {
        Self::choose_with(verbs, config, gpu, |listed| Self::on(&IbDevice::open(verbs, listed)?, config))
    }

    /// The same, among the devices that `open` accepts.
    pub fn choose_with(
        verbs: &Arc<dyn Verbs>,
        config: &Config,
        gpu: Option<&Gpu>,
        open: impl Fn(&Listed) -> Result<Self>,
    ) -> Result<Vec<Self>> {
        let mut devices = verbs.devices()?;
        if devices.is_empty() {
            return unusable("this machine has no RDMA device".into());
        }
        devices.sort_by(|a, b| a.name.cmp(&b.name));
        let open = |listed: &Listed| {
            let nic = if listed.infiniband_transport {
                open(listed)
            } else {
                unusable("it is neither InfiniBand nor RoCE".into())
            };
            let data_direct =
                |nic: &Self| gpu.filter(|_| config.dma_buf != Mode::No).and_then(|_| nic.device().data_direct_device());
            nic.map(|nic| Self { data_direct: data_direct(&nic), ..nic })
                .or_else(|why| unusable(format!("{}: {why}", listed.name)))
        };
        if let Some(wanted) = &config.nic {
            let named = |name: &str| match devices.iter().find(|device| device.name.eq_ignore_ascii_case(name)) {
                Some(listed) => open(listed),
                None => {
                    let names = devices.iter().map(|device| &*device.name).collect::<Vec<_>>().join(", ");
                    unusable(format!("no RDMA device is named {name}; there are {names}"))
                }
            };
            return wanted.split(',').map(named).collect();
        }
        // Only an open device tells of its Data Direct device, which decides how near it is.
        let (place, mut reasons) = (gpu.and_then(GpuPlace::of), Vec::new());
        let usable = devices.iter().filter_map(|listed| open(listed).map_err(|why| reasons.push(why.to_string())).ok());
        let usable: Vec<_> = usable.take(if place.is_some() { usize::MAX } else { 1 }).collect();
        match place {
            _ if usable.is_empty() => unusable(reasons.join("; ")),
            Some(place) => Ok(Self::nearest(usable, &place)),
            None => Ok(usable),
        }
    }

    fn nearest(mut nics: Vec<Self>, gpu: &GpuPlace) -> Vec<Self> {
        nics.sort_by_cached_key(|nic| gpu.distance(&nic.pci_device()));
        // A NIC on another kind of network, or of another speed, is there for something else.
        let kind = |nic: &Self| (gpu.distance(&nic.pci_device()), nic.port.address.network(), nic.port.rate);
        let best = kind(&nics[0]);
        nics.retain(|nic| kind(nic) == best);
        gpu.share(&nics[0].pci_device(), nics.len()).into_iter().map(|nth| nics[nth].clone()).collect()
    }

    /// The folder of the PCI device through which it reaches a GPU.
    fn pci_device(&self) -> PathBuf {
        self.data_direct.clone().unwrap_or_else(|| self.device().folder().join("device"))
    }

    /// The NIC of one open device.
    pub fn on(device: &Arc<IbDevice>, config: &Config) -> Result<Self> {
        if device.attributes().atomic_cap == abi::ATOMIC_NONE {
            return unusable("it has no atomics, which signals need".into());
        }
        Ok(Self {
            port: Port::choose(device, config)?,
            domain: Domain::new(device)?,
            data_direct: None,
            is_only_relaxed: false,
        })
    }

    /// Its device.
    pub fn device(&self) -> &Arc<IbDevice> {
        self.domain.device()
    }
}

impl fmt::Display for Nic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.device().name(), self.port)?;
        self.data_direct.as_ref().map_or(Ok(()), |_| f.write_str(", Data Direct"))
    }
}
