//! Packages the crates as for publishing, and installs and runs the command from those packages alone.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result};

use crate::process::Run;
use crate::tally::Tally;
use crate::workspace::{self, VERSION, cargo};

const PUBLISHED: &[&str] = &["peal-device", "peal", "peal-ffi", "peal-demo-kernels", "peal-cli"];

pub fn check(tally: &mut Tally) -> Result<()> {
    // Cargo's own verification would compile every dependency again.
    let mut package = cargo("package --quiet --offline --no-verify --allow-dirty");
    package.args(PUBLISHED.iter().flat_map(|name| ["--package", name])).read()?;

    let folder = workspace::target().join("packaged");
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    fs::create_dir(&folder)?;
    let mut manifest = "[workspace]\nresolver = \"3\"\nmembers = [\"peal-*\"]\n[patch.crates-io]\n".to_owned();
    for name in PUBLISHED {
        let archive = workspace::target().join(format!("package/{name}-{VERSION}.crate"));
        // With the archive's fixed times, Cargo would take an earlier build to be fresh.
        Command::new("tar").current_dir(&folder).args(["--touch", "-xzf"]).arg(archive).run()?;
        manifest += &format!("{name} = {{ path = \"{name}-{VERSION}\" }}\n");
    }
    // With the checkout's profiles and versions, the dependencies that it has built serve here too.
    let ours = workspace::read(&workspace::root().join("Cargo.toml"))?;
    manifest += &ours[ours.find("[profile.").context("the workspace has no profile")?..];
    fs::write(folder.join("Cargo.toml"), manifest)?;
    fs::copy(workspace::root().join("Cargo.lock"), folder.join("Cargo.lock"))?;

    let mut install = cargo("install --quiet --offline --locked --debug --root . --path");
    install.arg(format!("peal-cli-{VERSION}")).arg("--target-dir").arg(workspace::target());
    install.current_dir(&folder).read()?;
    let demo = Command::new(folder.join("bin/peal")).arg("demo").env("PEAL_DEVICE", "cpu").read();
    tally.check("the demo, from the packaged crates", demo.map(drop));
    Ok(())
}
