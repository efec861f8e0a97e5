//! Builds the model of a ConnectX NIC in `tests/mlx5`, and the surroundings in which rdma-core finds it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::process::Run;
use crate::{debian, workspace};

/// What libibverbs reads of sysfs for each of two ConnectX-7s, where `#` is the device's number.
const SYSFS: &[(&str, &str)] = &[
    ("infiniband/mlx5_#/device/modalias", PCI_IDS),
    ("infiniband/mlx5_#/node_guid", "0002:c903:0000:00#1"),
    ("infiniband/mlx5_#/node_type", "1: CA"),
    ("infiniband/mlx5_#/ports/1/pkeys/0", "0x7fff"),
    ("infiniband/mlx5_#/ports/1/pkeys/1", "0x8001"),
    ("infiniband_verbs/abi_version", "6"),
    ("infiniband_verbs/uverbs#/abi_version", "1"),
    ("infiniband_verbs/uverbs#/device/modalias", PCI_IDS),
    ("infiniband_verbs/uverbs#/ibdev", "mlx5_#"),
];
/// The files that differ between them. An administrator has given the second a traffic class.
const OWN_SYSFS: &[(&str, &str)] = &[
    ("infiniband_verbs/uverbs0/dev", "231:192"),
    ("infiniband_verbs/uverbs1/dev", "231:193"),
    ("infiniband/mlx5_1/tc/1/traffic_class", "Global tclass=104"),
];
const PCI_IDS: &str = "pci:v000015B3d00001021sv000015B3sd00000001bc02sc07i00";
/// What the node of a GPU bundle may lack, or have in another release.
const LIBRARIES: &[&str] = &["libibverbs.so.1", "libmlx5.so.1", "libnl-3.so.200", "libnl-route-3.so.200"];
const FLAGS: &str = "-O2 -g -shared -fPIC -fvisibility=hidden -fno-strict-aliasing -pthread -Wall -Wextra -Werror";

/// The folder of Linux's `mlx5_ifc.h`.
pub fn linux_include() -> Result<PathBuf> {
    let unpacked = debian::unpack("linux-headers", "linux-headers-amd64")?.join("usr/src");
    // A package that this machine has installed is not fetched.
    let trees = [&unpacked, Path::new("/usr/src")].into_iter().flat_map(fs::read_dir).flatten().flatten();
    let mut folders = trees.map(|tree| tree.path().join("include/linux/mlx5"));
    folders.find(|folder| folder.join("mlx5_ifc.h").exists()).context("Debian's Linux headers have no mlx5_ifc.h")
}

/// Builds the model into `model-nic/` of a folder, and gives the program in its `bin/` that runs a command over it.
pub fn add_to(top: &Path) -> Result<PathBuf> {
    let (rdma_core, folder, sources) =
        (debian::rdma_core()?, top.join("model-nic"), workspace::root().join("tests/mlx5"));
    for ((path, line), device) in SYSFS.iter().chain(OWN_SYSFS).flat_map(|file| [(file, "0"), (file, "1")]) {
        let path = folder.join("sys/class").join(path.replace('#', device));
        workspace::write_if_changed(&path, &format!("{}\n", line.replace('#', device)))?;
    }
    let mut cc = Command::new("cc");
    cc.args(FLAGS.split(' ')).arg("-isystem").arg(rdma_core.join("usr/include")).arg("-isystem").arg(linux_include()?);
    cc.args(workspace::files_in(&sources, &["c"])?).arg("-o").arg(folder.join("libmodel-nic.so")).run()?;

    // A package that this machine has installed is not fetched.
    let places = [debian::libraries(&rdma_core), debian::libraries(Path::new("/"))].concat();
    for name in LIBRARIES {
        let found = places.iter().map(|place| place.join(name)).find(|file| file.exists());
        fs::copy(found.with_context(|| format!("rdma-core came without {name}"))?, folder.join(name))?;
    }
    let runner = top.join("bin/over-model-nic");
    fs::create_dir_all(top.join("bin"))?;
    fs::copy(sources.join("over-model-nic.sh"), &runner)?;
    Ok(runner)
}
