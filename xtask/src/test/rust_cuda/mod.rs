//! The rules that let a rust-cuda kernel depend on the device crate, checked on what rustc makes of all device code;
//! and the build of the rust-cuda example.

mod ir;

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::process::Run;
use crate::tally::Tally;
use crate::{cuda_std, ptx, rust_example, workspace};

const DEVICE_CRATE: &str = "peal-device";
/// `bitflags` and `static_assertions` are macros over `core`, and `compiler_builtins` comes with `core`.
const ALLOWED_CRATES: &[&str] = &["core", "compiler_builtins", "bitflags", "static_assertions"];

pub fn check(tally: &mut Tally) -> Result<()> {
    let mut build = ptx::cargo("rustc", DEVICE_CRATE)?;
    build.args(["--features", &features_but_panic_handler()?]);
    let metadata = check_code(tally, DEVICE_CRATE, build)?;
    let list = |what: &str| {
        let mut rustc = Command::new("rustc");
        rustc.env("RUSTC_BOOTSTRAP", "1").arg(format!("-Zls={what}")).arg(&metadata).read()
    };
    tally.check("the device crate uses only core", only_core(&list("root")?));
    tally.check("the device crate has a panic handler only on request", no_panic_handler(&list("lang_items")?));

    for product in ptx::PRODUCTS.iter().filter(|product| product.package != DEVICE_CRATE) {
        check_code(tally, product.package, product.cargo("rustc")?)?;
    }
    let (package, copy) = ("peal-rust-example", workspace::target().join("rust-cuda/rust-example"));
    rust_example::copy_with_lock(&copy)?;
    let mut build = ptx::cargo("rustc", package)?;
    build.current_dir(copy);
    check_code(tally, package, build)?;

    tally.check("the rust-cuda example", example());
    tally.check("the stand-in for rust-cuda refuses shared memory", shared_memory_is_refused());
    Ok(())
}

fn features_but_panic_handler() -> Result<String> {
    let metadata: serde_json::Value =
        serde_json::from_str(&workspace::cargo("metadata --no-deps --format-version 1").read()?)?;
    let package = metadata["packages"].as_array().into_iter().flatten().find(|package| package["name"] == DEVICE_CRATE);
    let features = package.and_then(|package| package["features"].as_object()).context("Cargo lists no features")?;
    Ok(features.keys().map(String::as_str).filter(|name| *name != "panic-handler").collect::<Vec<_>>().join(","))
}

/// Holds the code that a `cargo rustc` builds to each rule, and returns the file of the crate's metadata.
fn check_code(tally: &mut Tally, package: &str, mut build: Command) -> Result<PathBuf> {
    let folder = ptx::side_folder()?;
    let (code, metadata) = (folder.join(format!("{package}.ll")), folder.join(format!("lib{package}.rmeta")));
    // This is what a back end is given: each function that the crate's exports reach, `core`'s too, and not optimised.
    build.args(["--crate-type", "rlib", "--", "-Zinline-mir=no", "-Cno-prepopulate-passes"]);
    if package == DEVICE_CRATE {
        // A user's kernel may reach what none of ours does.
        build.arg("-Clink-dead-code");
    }
    build.arg(format!("--emit=llvm-ir={},metadata={}", code.display(), metadata.display())).run()?;
    let code = workspace::read(&code)?;
    for rule in ir::RULES {
        tally.check(&format!("{package} {}", rule.name), rule.check(&code));
    }
    Ok(metadata)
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

fn example() -> Result<()> {
    ensure!(ptx::RUST_CUDA.build()?.contains(".visible .entry all_reduce("), "`#[kernel]` made no kernel");
    ptx::assemble(&ptx::RUST_CUDA.path())
}

fn shared_memory_is_refused() -> Result<()> {
    let source = "pub fn tile() -> *mut u32 { cuda_std::shared_array![u32; 4] }";
    let refusal = cuda_std::cargo_with("check", ptx::RUST_CUDA.package, source)?.read().err();
    let refusal = format!("{:#}", refusal.context("it compiled")?);
    ensure!(refusal.contains("only rust-cuda's own back end can compile `addrspace"), "{refusal}");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dependency_beyond_core_is_found() {
        let listing = "=External Dependencies=\n1 core-1a hash 2\n2 compiler_builtins-3b hash 4\n";
        only_core(listing).unwrap();
        let error = only_core(&format!("{listing}3 alloc-5c hash 6\n")).unwrap_err();
        assert!(error.to_string().contains("\"alloc\""), "{error}");
    }

    #[test]
    fn a_panic_handler_is_found() {
        no_panic_handler("=Lang items=\n").unwrap();
        let error = no_panic_handler("=Lang items=\npanic_impl = crate::panic\n").unwrap_err();
        assert!(error.to_string().contains("defines one"), "{error}");
    }
}
