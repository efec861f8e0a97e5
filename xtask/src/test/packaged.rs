//! Installs the command with `cargo install`, from the crates as they would be published and from a git URL. Checks
//! what else a registry would build of those crates.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::process::Run;
use crate::tally::Tally;
use crate::workspace::{self, VERSION, cargo};

const PUBLISHED: &[&str] =
    &["peal-device", "peal", "peal-ep-kernels", "peal-ep", "peal-ffi", "peal-demo-kernels", "peal-cli"];

pub fn check(tally: &mut Tally) -> Result<()> {
    let folder = workspace::target().join("packaged");
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    let crates = folder.join("crates");
    unpack(&crates)?;
    let command = ["--offline", "--path", &format!("peal-cli-{VERSION}")];
    tally.check("the demo, from the packaged crates", install_and_run(&crates, &command));
    tally.check("the packaged peal-ffi", in_unpacked(&crates, "check --package peal-ffi").read().map(drop));
    let mut doc = in_unpacked(&crates, "doc --no-deps --package peal --package peal-device");
    tally.check("the packaged crates' documentation", doc.env("RUSTDOCFLAGS", "-Dwarnings").read().map(drop));
    tally.check("the demo, from a git URL", from_git(&folder.join("git")));
    Ok(())
}

/// Makes a workspace of the crates as they would be published.
fn unpack(folder: &Path) -> Result<()> {
    // Cargo's own verification would compile every dependency again.
    let mut package = cargo("package --quiet --offline --no-verify --allow-dirty");
    package.args(PUBLISHED.iter().flat_map(|name| ["--package", name])).read()?;

    fs::create_dir_all(folder)?;
    let mut manifest = "[workspace]\nresolver = \"3\"\nmembers = [\"peal-*\"]\n[patch.crates-io]\n".to_owned();
    for name in PUBLISHED {
        let archive = workspace::target().join(format!("package/{name}-{VERSION}.crate"));
        // With the archive's fixed times, Cargo would take an earlier build to be fresh.
        Command::new("tar").current_dir(folder).args(["--touch", "-xzf"]).arg(archive).run()?;
        for file in ["README.md", "LICENSE-MIT", "LICENSE-APACHE"] {
            ensure!(folder.join(format!("{name}-{VERSION}/{file}")).is_file(), "the package {name} lacks {file}");
        }
        manifest += &format!("{name} = {{ path = \"{name}-{VERSION}\" }}\n");
    }
    // With the checkout's profile and versions, the dependencies that it has built serve here too.
    fs::write(folder.join("Cargo.toml"), manifest + &workspace::dev_profile(&[])?)?;
    fs::copy(workspace::root().join("Cargo.lock"), folder.join("Cargo.lock"))?;
    Ok(())
}

fn in_unpacked(folder: &Path, arguments: &str) -> Command {
    let mut cargo = cargo(arguments);
    cargo.args(["--quiet", "--offline", "--target-dir"]).arg(workspace::target()).current_dir(folder);
    cargo
}

fn from_git(folder: &Path) -> Result<()> {
    install_and_run(folder, &["--git", &snapshot(folder)?, "peal-cli"])
}

/// The URL of a new repository in `folder` that holds the files as they are now, committed or not.
pub fn snapshot(folder: &Path) -> Result<String> {
    let repository = folder.join("peal.git");
    fs::create_dir_all(&repository)?;
    for arguments in ["init --quiet", "add --all", "commit --quiet --message=peal"] {
        let mut git = Command::new("git");
        git.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path))).current_dir(workspace::root());
        // Equal files give an equal commit, which Cargo then need not check out or build again.
        git.envs(["GIT_AUTHOR_DATE", "GIT_COMMITTER_DATE"].map(|name| (name, "2000-01-01T00:00:00Z")));
        git.args(["-c", "user.name=peal", "-c", "user.email=", "--work-tree=.", "--git-dir"]).arg(&repository);
        git.args(arguments.split(' ')).read()?;
    }
    Ok(format!("file://{}", repository.display()))
}

fn install_and_run(folder: &Path, source: &[&str]) -> Result<()> {
    let mut install = cargo("install --quiet --locked --debug --root .");
    install.args(source).arg("--target-dir").arg(workspace::target()).current_dir(folder).read()?;
    Command::new(folder.join("bin/peal")).arg("demo").env("PEAL_DEVICE", "cpu").read().map(drop)
}
