//! The programs in `tests/frozen`, which each release leaves to all later ones. The Rust ones are among the tests.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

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
    let (scratch, mut sources) = (tempfile::tempdir()?, String::new());
    let (host, device) = (scratch.path().join("host"), scratch.path().join("device"));
    for (name, folder) in releases()? {
        let unchanged = Command::new("sha256sum").args(["--check", "SHA256SUMS"]).current_dir(&folder).read();
        tally.check(&format!("the programs of {name} are unchanged"), unchanged.map(drop));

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

        for file in workspace::files_in(&folder, &["c", "h", "cu", "rs"])? {
            sources += &workspace::read(&file)?;
        }
    }
    tally.check("the frozen programs use the whole interface", covers(&sources, built));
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

/// Whatever joins the header or the settings is promised with the next release, and so needs a program.
fn covers(sources: &str, built: &Path) -> Result<()> {
    let header = workspace::read(&workspace::root().join("include/peal.h"))?;
    let info: serde_json::Value =
        serde_json::from_str(&command(&built.join("peal"), built).args(["info", "--json"]).read()?)?;
    let settings = info["settings"].as_object().context("`peal info --json` gave no settings")?;
    let mut unused = unused_names(&header, sources);
    unused.extend(settings.keys().filter(|name| !sources.contains(&format!("\"{name}\""))).map(String::as_str));
    ensure!(unused.is_empty(), "no program in tests/frozen uses {unused:?}; add them in the next release's folder");
    Ok(())
}

/// The names that a header declares and the sources lack. The sources may paste a level onto a function's name.
fn unused_names<'a>(header: &'a str, sources: &str) -> Vec<&'a str> {
    fn words(text: &str) -> impl Iterator<Item = &str> {
        text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_')
    }
    let used: Vec<_> = words(sources).collect();
    let code =
        header.lines().filter(|line| !line.trim_start().starts_with(['/', '*']) && !line.starts_with("#include"));
    let is_offered =
        |name: &&str| name.to_lowercase().starts_with("peal_") && !["PEAL_H", "PEAL_DEVICE"].contains(name);
    let is_unused = |name: &&str| !used.contains(&name.trim_end_matches("_warp").trim_end_matches("_block"));
    code.flat_map(words).filter(is_offered).filter(is_unused).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_that_no_program_uses_is_found() {
        let header = "/** peal_gone */\nint peal_put_warp(int);\nint peal_put_list(int);\n#define PEAL_NEW 1\n";
        assert_eq!(
            unused_names(header, "peal_put##LEVEL(1); peal_put_lists(PEAL_NEWER);"),
            ["peal_put_list", "PEAL_NEW"]
        );
    }
}
