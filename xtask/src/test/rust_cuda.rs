//! The three rules that should let a rust-cuda kernel depend on the device crate, checked on what rustc makes of it.

use std::process::Command;

use anyhow::{Result, ensure};

use crate::process::Run;
use crate::tally::Tally;
use crate::{ptx, workspace};

/// `static_assertions` has only macros, and `compiler_builtins` comes with `core`.
const ALLOWED_CRATES: &[&str] = &["core", "compiler_builtins", "static_assertions"];

pub fn check(tally: &mut Tally) -> Result<()> {
    // Cargo does not know of these files, so they live and die with a folder that it does know.
    let folder = ptx::folder().join(ptx::TARGET).join("gpu");
    std::fs::create_dir_all(&folder)?;
    let (mir, metadata) = (folder.join("rust-cuda.mir"), folder.join("librust_cuda.rmeta"));
    // Unlike PTX, this MIR has the generic and inline functions too, and names each callee in full.
    let mut build = ptx::cargo("rustc", "peal-device")?;
    build.args(["--", "-Zinline-mir=no", "-Ztrim-diagnostic-paths=no"]);
    build.arg(format!("--emit=mir={},metadata={}", mir.display(), metadata.display())).run()?;
    let list = |what: &str| {
        let mut rustc = Command::new("rustc");
        rustc.env("RUSTC_BOOTSTRAP", "1").arg(format!("-Zls={what}")).arg(&metadata).read()
    };
    tally.check("the device crate uses only core", only_core(&list("root")?));
    tally.check("the device crate has no panic handler by default", no_panic_handler(&list("lang_items")?));
    tally.check("the device crate does not call core's fence", no_core_fence(&workspace::read(&mir)?));
    Ok(())
}

fn only_core(listing: &str) -> Result<()> {
    let rows = listing.lines().skip_while(|line| !line.contains("External Dependencies")).skip(1);
    let crates: Vec<_> = rows.filter_map(|row| row.split([' ', '-']).nth(1)).collect();
    ensure!(crates.contains(&"core"), "cannot read rustc's list of dependencies:\n{listing}");
    ensure!(crates.iter().all(|name| ALLOWED_CRATES.contains(name)), "it depends on {crates:?}");
    Ok(())
}

fn no_panic_handler(listing: &str) -> Result<()> {
    ensure!(listing.contains("Lang items"), "cannot read rustc's list of language items:\n{listing}");
    ensure!(!listing.contains("panic_impl"), "it defines one:\n{listing}");
    Ok(())
}

fn no_core_fence(mir: &str) -> Result<()> {
    ensure!(mir.contains("sys::gpu_sync::fence("), "the MIR does not show even our own fence");
    let call = mir.lines().find(|line| line.contains("core::sync::atomic::") && line.contains("fence"));
    ensure!(call.is_none(), "use `sys::fence` in place of {call:?}");
    Ok(())
}
