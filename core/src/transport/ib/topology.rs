//! Which NICs are near a GPU on PCIe, and which of those are its share.

use std::fs;
use std::path::{Path, PathBuf};

use peal_device::internals::descriptor::MAX_RAILS;

use crate::sys::cuda::{Attribute, Gpu};

const PCI_DEVICES: &str = "/sys/bus/pci/devices";

/// How far a NIC is from a GPU: the levels up to the deepest bridge in common, and whether their NUMA nodes differ.
pub(super) type Distance = (usize, bool);

/// A GPU among all of the machine's, by their folders in sysfs, whose paths name every bridge above them.
pub(super) struct GpuPlace {
    own: PathBuf,
    /// In the order of their PCI addresses. They come from sysfs, which `CUDA_VISIBLE_DEVICES` does not change.
    all: Vec<PathBuf>,
}

fn distance(gpu: &Path, nic: &Path) -> Distance {
    let node = |folder: &Path| fs::read_to_string(folder.join("numa_node")).ok();
    let Ok(nic) = nic.canonicalize() else { return (usize::MAX, true) };
    let shared = gpu.components().zip(nic.components()).take_while(|(a, b)| a == b).count();
    (gpu.components().count() - shared, node(gpu) != node(&nic))
}

impl GpuPlace {
    pub fn of(gpu: &Gpu) -> Option<Self> {
        let [domain, bus, device] =
            [Attribute::PciDomain, Attribute::PciBus, Attribute::PciDevice].map(|part| gpu.attribute(part).ok());
        Self::among(Path::new(PCI_DEVICES), &format!("{:04x}:{:02x}:{:02x}.0", domain?, bus?, device?))
    }

    fn among(devices: &Path, address: &str) -> Option<Self> {
        let begins =
            |device: &Path, file, text| fs::read_to_string(device.join(file)).is_ok_and(|it| it.starts_with(text));
        let mut all: Vec<_> = fs::read_dir(devices).ok()?.flatten().map(|entry| entry.path()).collect();
        // These are NVIDIA's display and 3D controllers.
        all.retain(|device| begins(device, "vendor", "0x10de") && begins(device, "class", "0x03"));
        all.sort();
        let all = all.iter().filter_map(|device| device.canonicalize().ok()).collect();
        Some(Self { own: devices.join(address).canonicalize().ok()?, all })
    }

    /// `nic` is the folder of a NIC's PCI device.
    pub fn distance(&self, nic: &Path) -> Distance {
        distance(&self.own, nic)
    }

    /// The positions of this GPU's NICs among `count` that are all as near as `nic`. GPUs that are equally near take
    /// different ones. Only NICs behind the GPU's own bridge are taken several at a time: others may well serve storage.
    pub fn share(&self, nic: &Path, count: usize) -> Vec<usize> {
        let near = self.distance(nic);
        let rivals: Vec<_> = self.all.iter().filter(|gpu| distance(gpu, nic) == near).collect();
        let turn = rivals.iter().position(|&gpu| *gpu == self.own).unwrap_or(0);
        // A root complex has a name such as `pci0000:10`, and a bridge an address.
        let meeting = self.own.ancestors().nth(near.0).and_then(Path::file_name).and_then(|name| name.to_str());
        let is_behind_bridge = meeting.is_some_and(|name| name.contains(':') && !name.starts_with("pci"));
        let each = if is_behind_bridge { (count / rivals.len().max(1)).clamp(1, MAX_RAILS) } else { 1 };
        (0..each).map(|rail| (turn * each + rail) % count).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Sysfs(tempfile::TempDir);

    impl Sysfs {
        fn add(&self, path: &str, node: &str, class: &str) -> PathBuf {
            let (folder, links) = (self.0.path().join(path), self.0.path().join("by-address"));
            [&folder, &links].into_iter().for_each(|folder| fs::create_dir_all(folder).unwrap());
            for (file, text) in [("numa_node", node), ("class", class), ("vendor", "0x10de")] {
                fs::write(folder.join(file), text).unwrap();
            }
            std::os::unix::fs::symlink(&folder, links.join(folder.file_name().unwrap())).unwrap();
            folder
        }

        fn gpu(&self, address: &str) -> GpuPlace {
            GpuPlace::among(&self.0.path().join("by-address"), address).unwrap()
        }
    }

    const GPU: &str = "0x030200";
    const NIC: &str = "0x020700";

    #[test]
    fn the_nic_under_the_same_switch_is_nearest() {
        let sysfs = Sysfs(tempfile::tempdir().unwrap());
        sysfs.add("pci0000:10/10:01.0/11:00.0/12:00.0/13:00.0", "0", GPU);
        let nics = [
            sysfs.add("pci0000:10/10:01.0/11:00.0/12:01.0/14:00.0", "0", NIC),
            sysfs.add("pci0000:10/10:02.0/15:00.0", "0", NIC),
            sysfs.add("pci0000:20/20:01.0/21:00.0", "0", NIC),
            sysfs.add("pci0000:80/80:01.0/81:00.0", "1", NIC),
            "/nonexistent".into(),
        ];
        let distances = nics.map(|nic| sysfs.gpu("13:00.0").distance(&nic));
        assert_eq!(distances, [(2, false), (4, false), (5, false), (5, true), (usize::MAX, true)]);
    }

    #[test]
    fn equally_near_gpus_divide_the_nics_by_their_pci_addresses() {
        let sysfs = Sysfs(tempfile::tempdir().unwrap());
        let switch = "pci0000:10/10:01.0/11:00.0";
        sysfs.add(&format!("{switch}/12:01.0/14:00.0"), "0", GPU);
        sysfs.add(&format!("{switch}/12:00.0/13:00.0"), "0", GPU);
        sysfs.add("pci0000:00/00:01.0/01:00.0", "0", GPU);
        let nic = sysfs.add(&format!("{switch}/12:02.0/15:00.0"), "0", NIC);
        let shares = |count| ["13:00.0", "14:00.0"].map(|gpu| sysfs.gpu(gpu).share(&nic, count));
        assert_eq!(shares(1), [[0], [0]]);
        assert_eq!(shares(2), [[0], [1]]);
        assert_eq!(shares(5), [[0, 1], [2, 3]]);
        assert_eq!(sysfs.gpu("01:00.0").share(&nic, 4), [0], "NICs behind another root complex are taken singly");
    }
}
