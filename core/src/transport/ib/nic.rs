//! Chooses a NIC.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::device::{Domain, IbDevice};
use super::port::Port;
use crate::sys::cuda::{Attribute, Gpu};
use crate::sys::ibverbs::abi;
use crate::sys::ibverbs::{Listed, Verbs};
use crate::{Config, Error, Result, Status};

/// A device with an active port and a protection domain.
#[derive(Clone)]
pub struct Nic {
    pub domain: Arc<Domain>,
    pub port: Port,
}

impl Nic {
    /// The NIC that the settings name, or else the nearest to the GPU that can be used.
    pub fn choose(verbs: &Arc<dyn Verbs>, config: &Config, gpu: Option<&Gpu>) -> Result<Self> {
        Self::choose_with(verbs, config, gpu, |listed| IbDevice::open(verbs, &listed.name))
    }

    /// The same, among the devices that `open` accepts.
    pub fn choose_with(
        verbs: &Arc<dyn Verbs>,
        config: &Config,
        gpu: Option<&Gpu>,
        open: impl Fn(&Listed) -> Result<Arc<IbDevice>>,
    ) -> Result<Self> {
        let mut devices = verbs.devices()?;
        let unusable = |why: String| Err(Error::new(Status::Unsupported, why));
        if devices.is_empty() {
            return unusable("this machine has no RDMA device".into());
        }
        devices.sort_by(|a, b| a.name.cmp(&b.name));
        if let Some(wanted) = &config.nic {
            let names = devices.iter().map(|device| &*device.name).collect::<Vec<_>>().join(", ");
            devices.retain(|device| device.name.eq_ignore_ascii_case(wanted));
            if devices.is_empty() {
                return unusable(format!("no RDMA device is named {wanted}; there are {names}"));
            }
        }
        if let Some((gpu, place)) = gpu.and_then(|gpu| Some((gpu, place_of(gpu)?))) {
            sort_by_distance(&mut devices, &place, gpu.ordinal() as usize);
        }
        let mut reasons = Vec::new();
        for listed in &devices {
            let device = if listed.infiniband_transport {
                open(listed)
            } else {
                Err(Error::new(Status::Unsupported, "it is neither InfiniBand nor RoCE"))
            };
            match device.and_then(|device| Self::on(&device, config)) {
                Ok(nic) => return Ok(nic),
                Err(why) => reasons.push(format!("{}: {why}", listed.name)),
            }
        }
        unusable(reasons.join("; "))
    }

    /// The NIC of one open device.
    pub fn on(device: &Arc<IbDevice>, config: &Config) -> Result<Self> {
        if device.attributes().atomic_cap == abi::ATOMIC_NONE {
            return Err(Error::new(Status::Unsupported, "it has no atomics, which signals need"));
        }
        Ok(Self { port: Port::choose(device, config)?, domain: Domain::new(device)? })
    }

    /// Its device.
    pub fn device(&self) -> &Arc<IbDevice> {
        self.domain.device()
    }
}

impl fmt::Display for Nic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.device().name(), self.port)
    }
}

/// The GPU's folder in sysfs, whose path names every bridge above it.
fn place_of(gpu: &Gpu) -> Option<PathBuf> {
    let [domain, bus, device] =
        [Attribute::PciDomain, Attribute::PciBus, Attribute::PciDevice].map(|part| gpu.attribute(part).ok());
    Path::new(&format!("/sys/bus/pci/devices/{:04x}:{:02x}:{:02x}.0", domain?, bus?, device?)).canonicalize().ok()
}

/// Nearest first: under the deepest bridge in common, then on the same NUMA node. Ties are rotated by `turn`, so that
/// GPUs under one switch spread over its NICs.
fn sort_by_distance(devices: &mut [Listed], gpu: &Path, turn: usize) {
    let node = |folder: &Path| std::fs::read_to_string(folder.join("numa_node")).ok();
    let distance = |device: &Listed| {
        let Ok(nic) = device.folder.join("device").canonicalize() else { return (usize::MAX, true) };
        let shared = gpu.components().zip(nic.components()).take_while(|(a, b)| a == b).count();
        (gpu.components().count() - shared, node(gpu) != node(&nic))
    };
    devices.sort_by_cached_key(distance);
    for equals in devices.chunk_by_mut(|a, b| distance(a) == distance(b)) {
        equals.rotate_left(turn % equals.len());
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn the_nic_under_the_same_switch_comes_first() {
        let sysfs = tempfile::tempdir().unwrap();
        let root = sysfs.path().canonicalize().unwrap();
        let function = |path: &str, node: &str| {
            fs::create_dir_all(root.join(path)).unwrap();
            fs::write(root.join(path).join("numa_node"), node).unwrap();
            root.join(path)
        };
        let gpu = function("pci0000:10/bridge/switch/down0/gpu", "0");
        let nics = [
            ("software", None),
            ("other_socket", Some(function("pci0000:80/bridge/nic", "1"))),
            ("same_socket", Some(function("pci0000:20/bridge/nic", "0"))),
            ("same_root", Some(function("pci0000:10/other/nic", "0"))),
            ("switch_a", Some(function("pci0000:10/bridge/switch/down1/nic", "0"))),
            ("switch_b", Some(function("pci0000:10/bridge/switch/down2/nic", "0"))),
        ];
        let devices = nics.map(|(name, function)| {
            let folder = root.join(name);
            fs::create_dir(&folder).unwrap();
            if let Some(function) = function {
                std::os::unix::fs::symlink(function, folder.join("device")).unwrap();
            }
            Listed { name: name.into(), folder, infiniband_transport: true }
        });
        let order = |turn| {
            let mut devices = devices.clone();
            sort_by_distance(&mut devices, &gpu, turn);
            devices.map(|device| device.name)
        };
        assert_eq!(order(0), ["switch_a", "switch_b", "same_root", "same_socket", "other_socket", "software"]);
        assert_eq!(order(1)[..3], ["switch_b", "switch_a", "same_root"]);
    }
}
