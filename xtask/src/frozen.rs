//! The programs in `tests/frozen`, which follow an earlier release's manual and must keep working. The Rust ones
//! are among the tests.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};

use crate::process::Run;
use crate::tally::{Skip, Tally};
use crate::{bundle, tools, workspace};

/// Each release's folder, and its name.
pub fn releases() -> Result<Vec<(String, PathBuf)>> {
    let folders = fs::read_dir(workspace::root().join("tests/frozen"))?;
    folders
        .map(|folder| Ok(folder.map(|folder| (folder.file_name().to_string_lossy().into(), folder.path()))?))
        .collect()
}

/// Builds a release's CUDA program for the GPU that `target`, an option of nvcc's, names. Its device code takes
/// megabytes unless compressed.
pub fn build_cuda(release: &Path, target: &str, lib: &Path, output: &Path) -> Result<()> {
    let (mut nvcc, include) = (tools::get("cuda")?.nvcc(), workspace::root().join("include"));
    nvcc.args([target, "-Xfatbin", "-compress-all", "-Xlinker", "--strip-all,--gc-sections"]);
    bundle::link_with_peal(&mut nvcc, &release.join("device.cu"), &include, lib, output)
}

/// Builds and runs the programs against `built`, the folder of the library and the command.
pub fn check(tally: &mut Tally, built: &Path, cuda_target: &str) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let (host, device) = (scratch.path().join("host"), scratch.path().join("device"));
    for (name, folder) in releases()? {
        let mut cc = Command::new("cc");
        cc.args(["-std=c11", "-Wall", "-Wextra", "-Wpedantic", "-Werror"]);
        let include = workspace::root().join("include");
        let compiled = bundle::link_with_peal(&mut cc, &folder.join("host.c"), &include, built, &host);
        run(tally, &format!("the C program of {name}"), compiled, &mut command(&host, built));
        let compiled = build_cuda(&folder, cuda_target, built, &device);
        run(tally, &format!("the CUDA program of {name}"), compiled, &mut command(&device, built));
        let mut script = command("bash".as_ref(), built);
        run(
            tally,
            &format!("the script of {name}"),
            Ok(()),
            script.arg(folder.join("command.sh")).arg(built.join("peal")),
        );
    }
    Ok(())
}

/// A command that finds the library, and sees none of the developer's settings.
fn command(program: &Path, built: &Path) -> Command {
    let mut command = Command::new("timeout");
    command.arg("120").arg(program).env_clear().envs(env::var_os("PATH").map(|path| ("PATH", path)));
    command.env("LD_LIBRARY_PATH", built);
    command
}

fn run(tally: &mut Tally, name: &str, compiled: Result<()>, program: &mut Command) {
    let output = compiled.and_then(|()| program.read());
    match output.as_deref().ok().and_then(Skip::announced) {
        Some(skip) => tally.skipped.push(skip),
        None => tally.check(name, output.and_then(|text| (text == "passed\n").then_some(()).context(text))),
    }
}
