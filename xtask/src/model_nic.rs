//! Builds the model of a ConnectX NIC in `tests/mlx5`, and the surroundings in which rdma-core finds it.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};

use crate::process::Run;
use crate::{debian, workspace};

/// What libibverbs reads of sysfs, for one ConnectX-7.
const SYSFS: &[(&str, &str)] = &[
    ("infiniband/mlx5_0/device/modalias", PCI_IDS),
    ("infiniband/mlx5_0/node_guid", "0002:c903:0000:0001"),
    ("infiniband/mlx5_0/node_type", "1: CA"),
    ("infiniband_verbs/abi_version", "6"),
    ("infiniband_verbs/uverbs0/abi_version", "1"),
    ("infiniband_verbs/uverbs0/dev", "231:192"),
    ("infiniband_verbs/uverbs0/device/modalias", PCI_IDS),
    ("infiniband_verbs/uverbs0/ibdev", "mlx5_0"),
];
const PCI_IDS: &str = "pci:v000015B3d00001021sv000015B3sd00000001bc02sc07i00";
const FLAGS: &str = "-O2 -g -shared -fPIC -fvisibility=hidden -fno-strict-aliasing -pthread -Wall -Wextra -Werror";

/// The folder of Linux's `mlx5_ifc.h`.
pub fn linux_include() -> Result<PathBuf> {
    let unpacked = debian::unpack("linux-headers", "linux-headers-amd64")?.join("usr/src");
    // A package that this machine has installed is not fetched.
    let trees = [&unpacked, Path::new("/usr/src")].into_iter().flat_map(fs::read_dir).flatten().flatten();
    let mut folders = trees.map(|tree| tree.path().join("include/linux/mlx5"));
    folders.find(|folder| folder.join("mlx5_ifc.h").exists()).context("Debian's Linux headers have no mlx5_ifc.h")
}

/// Builds the model, and gives the words that run a program over it.
pub fn runner() -> Result<Vec<String>> {
    let (rdma_core, folder) = (debian::rdma_core()?, workspace::target().join("model-nic"));
    let (library, sysfs) = (folder.join("model.so"), folder.join("sys"));
    for (path, line) in SYSFS {
        workspace::write_if_changed(&sysfs.join("class").join(path), &format!("{line}\n"))?;
    }
    let mut cc = Command::new("cc");
    cc.args(FLAGS.split(' ')).arg("-isystem").arg(rdma_core.join("usr/include")).arg("-isystem").arg(linux_include()?);
    cc.args(workspace::files_in(&workspace::root().join("tests/mlx5"), &["c"])?).arg("-o").arg(&library).run()?;

    let variables = [
        ("LD_PRELOAD", library),
        ("LD_LIBRARY_PATH", env::join_paths(debian::libraries(&rdma_core))?.into()),
        ("SYSFS_PATH", sysfs),
        ("RDMAV_DRIVERS", "mlx5".into()),
        ("PEAL_TEST_MLX5", "mlx5_0".into()),
    ];
    let assignments = variables.map(|(name, value)| format!("{name}={}", value.display()));
    Ok(["env".into()].into_iter().chain(assignments).collect())
}
