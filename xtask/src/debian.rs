//! Unpacks Debian packages into `target/tools`. It installs nothing, needs no root, and keeps its own package lists.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::process::Run;
use crate::workspace;

/// libibverbs and libmlx5 with their headers and providers.
pub fn rdma_core() -> Result<PathBuf> {
    unpack("rdma-core", "libibverbs1 libibverbs-dev ibverbs-providers")
}

/// A folder, laid out like `/`, that holds these packages and those of their dependencies that this machine lacks.
pub fn unpack(name: &str, packages: &str) -> Result<PathBuf> {
    let tools = workspace::target().join("tools");
    fs::create_dir_all(&tools)?;
    let tools = tools.canonicalize()?;
    let lock = File::create(tools.join("debian.lock"))?;
    lock.lock()?;

    let root = tools.join(name);
    let stamp = root.join(".fetched");
    if workspace::read(&stamp).is_ok_and(|fetched| fetched == packages) {
        return Ok(root);
    }
    eprintln!("fetching {name} into {}", root.display());
    if root.exists() {
        fs::remove_dir_all(&root)?;
    }
    let state = tempfile::tempdir_in(&tools)?;
    let archives = download(state.path(), packages).with_context(|| format!("{name} comes from Debian's packages"))?;
    for archive in archives {
        Command::new("dpkg-deb").arg("--extract").arg(archive).arg(&root).read()?;
    }
    fs::write(&stamp, packages)?;
    Ok(root)
}

/// Where an unpacked folder keeps shared libraries, the providers of libibverbs among them.
pub fn libraries(root: &Path) -> [PathBuf; 3] {
    ["usr/lib/x86_64-linux-gnu", "lib/x86_64-linux-gnu", "usr/lib/x86_64-linux-gnu/libibverbs"]
        .map(|folder| root.join(folder))
}

fn download(state: &Path, packages: &str) -> Result<Vec<PathBuf>> {
    for folder in ["lists/partial", "archives/partial"] {
        fs::create_dir_all(state.join(folder))?;
    }
    // The machine's hooks act on its own lists, and need root.
    let settings = format!(
        "#clear APT::Update::Pre-Invoke;\n#clear APT::Update::Post-Invoke;\n#clear APT::Update::Post-Invoke-Success;\n\
         Dir::State::Lists \"{0}/lists\";\nDir::Cache \"{0}\";\nDir::Cache::Archives \"{0}/archives\";\n\
         Dir::State::extended_states \"{0}/states\";\nDir::Log \"{0}\";\n\
         Debug::NoLocking true;\nAcquire::Languages none;\nAcquire::Retries 3;\n",
        state.display()
    );
    fs::write(state.join("apt.conf"), settings)?;
    let apt = |arguments: &str| {
        Command::new("apt-get").arg("-c").arg(state.join("apt.conf")).args(arguments.split_whitespace()).read()
    };
    apt("update")?;
    apt(&format!("install --download-only --reinstall --no-install-recommends --yes {packages}"))?;
    workspace::files_in(&state.join("archives"), &["deb"])
}
