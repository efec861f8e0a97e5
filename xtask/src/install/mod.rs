//! `cargo xtask install`: the libraries, the headers, the command, and the files by which build systems find them.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::process::Run;
use crate::workspace::{self, VERSION, cargo};

/// What Rust's standard library needs from the system.
const SYSTEM_LIBRARIES: [&str; 3] = ["-lpthread", "-ldl", "-lm"];

const TEMPLATES: &[(&str, &str)] = &[
    ("lib/pkgconfig/peal.pc", include_str!("peal.pc.in")),
    ("lib/cmake/peal/peal-config.cmake", include_str!("peal-config.cmake.in")),
    ("lib/cmake/peal/peal-config-version.cmake", include_str!("peal-config-version.cmake.in")),
];

/// What compatible releases have in common: the major version, and before 1.0 the minor one too.
fn series() -> String {
    VERSION.split('.').take(if VERSION.starts_with("0.") { 2 } else { 1 }).collect::<Vec<_>>().join(".")
}

/// The name by which programs ask the loader for the shared library.
pub fn soname() -> String {
    format!("libpeal.so.{}", series())
}

/// Builds with this Cargo profile, and installs. No file names the prefix, so it may be moved afterwards.
pub fn run(prefix: &Path, profile: &str) -> Result<()> {
    ensure!(!prefix.as_os_str().is_empty(), "the prefix is empty");
    fs::create_dir_all(prefix).with_context(|| format!("cannot make the prefix {}", prefix.display()))?;
    cargo("build --package peal-ffi --package peal-cli --profile").arg(profile).run()?;
    let built = workspace::target().join(if profile == "dev" { "debug" } else { profile });
    let (scratch, real_name) = (tempfile::tempdir()?, format!("libpeal.so.{VERSION}"));
    let (archive, shared) = link(&built, scratch.path())?;

    let copy = |from: &Path, to: &str, mode| {
        place(&prefix.join(to), |new| {
            fs::copy(from, new)?;
            fs::set_permissions(new, PermissionsExt::from_mode(mode))
        })
    };
    copy(&built.join("peal"), "bin/peal", 0o755)?;
    copy(&archive, "lib/libpeal.a", 0o644)?;
    copy(&shared, &format!("lib/{real_name}"), 0o755)?;
    place(&prefix.join("lib").join(soname()), |new| symlink(&real_name, new))?;
    place(&prefix.join("lib/libpeal.so"), |new| symlink(soname(), new))?;
    for header in workspace::files_in(&workspace::root().join("include"), &["h", "inc"])? {
        copy(&header, &header.strip_prefix(workspace::root())?.to_string_lossy(), 0o644)?;
    }
    for licence in ["LICENSE-MIT", "LICENSE-APACHE"] {
        copy(&workspace::root().join(licence), &format!("share/doc/peal/{licence}"), 0o644)?;
    }
    for (path, template) in TEMPLATES {
        let text = template.replace("@VERSION@", VERSION).replace("@SERIES@", &series());
        let filled = scratch.path().join("filled");
        fs::write(&filled, text.replace("@SYSTEM_LIBRARIES@", &SYSTEM_LIBRARIES.join(" ")))?;
        copy(&filled, path, 0o644)?;
    }
    println!("installed peal {VERSION} in {}", prefix.display());
    Ok(())
}

/// Makes the static and the shared library from one object in which only peal's functions are global. Cargo's archive
/// also exposes Rust's runtime, which would clash with another Rust library's, and its shared library has no soname.
fn link(built: &Path, scratch: &Path) -> Result<(PathBuf, PathBuf)> {
    let [object, archive, shared] = ["peal.o", "libpeal.a", "libpeal.so"].map(|name| scratch.join(name));
    let functions = global_symbols(&built.join("libpeal.so"))?;

    let mut ld = Command::new("ld");
    // The final link would keep one copy of each section group, and so might drop the one that our locals are in.
    ld.args(["--relocatable", "--gc-sections", "--force-group-allocation", "--strip-debug", "-o"]).arg(&object);
    ld.args(functions.iter().map(|name| format!("--undefined={name}"))).arg(built.join("libpeal.a")).run()?;
    let mut objcopy = Command::new("objcopy");
    objcopy.args(["--wildcard", "--keep-global-symbol=peal_*", "--remove-section=.llvm*"]);
    // What only discarded code wanted would stay undefined. Rust's own names are kept for backtraces and profilers.
    objcopy.args(["--strip-unneeded", "--keep-symbol=peal_*", "--keep-symbol=_ZN*", "--keep-symbol=_R*"]);
    objcopy.arg(&object).run()?;

    Command::new("ar").arg("crsD").arg(&archive).arg(&object).run()?;
    let mut cc = Command::new("cc");
    cc.arg("-shared").arg(format!("-Wl,-soname,{},-z,defs,-z,relro,-z,now,-z,noexecstack,--as-needed", soname()));
    cc.arg(&object).args(SYSTEM_LIBRARIES).arg("-o").arg(&shared).run()?;
    Ok((archive, shared))
}

/// The names that a static or shared library offers to others, in order.
pub fn global_symbols(library: &Path) -> Result<Vec<String>> {
    let table = if library.extension().is_some_and(|extension| extension == "a") { "-g" } else { "-D" };
    let listing = Command::new("nm").env("LC_ALL", "C").args([table, "--defined-only"]).arg(library).read()?;
    Ok(listing.lines().filter_map(|line| line.split(' ').nth(2)).map(str::to_owned).collect())
}

/// Makes a file beside its place and renames it, since writing into a library would crash the programs that run it.
fn place(path: &Path, make: impl FnOnce(&Path) -> std::io::Result<()>) -> Result<()> {
    let folder = path.parent().context("a file needs a folder")?;
    let attempt = || {
        fs::create_dir_all(folder)?;
        let beside = tempfile::tempdir_in(folder)?;
        let new = beside.path().join("new");
        make(&new)?;
        fs::rename(new, path)
    };
    attempt().with_context(|| format!("cannot install {}", path.display()))
}
