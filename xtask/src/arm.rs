//! Builds the host code for 64-bit Arm with Debian's cross compiler, and runs its tests under qemu-user.

use std::env;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use crate::process::Run;
use crate::{debian, tools, workspace};

const TARGET: &str = "aarch64-unknown-linux-gnu";

/// Tests start their own program again, so the emulator is registered with Linux, in a namespace of their own.
const EMULATE: &str = r#"mount -t binfmt_misc none /proc/sys/fs/binfmt_misc &&
printf %s ':arm:M:18:\xb7\x00::'"$0"':F' > /proc/sys/fs/binfmt_misc/register && exec "$@""#;

/// Tests of what qemu-user does not pass on to Linux: `SIOCETHTOOL`, `TCP_INFO` and `ulimit -v`.
const SKIPPED: [&str; 3] = ["hosts_with_more_bridges", "a_stalled_peer_whose_socket", "each_limit_is_named"];

fn cross_compiler() -> Result<PathBuf> {
    debian::unpack("arm-gcc", "gcc-aarch64-linux-gnu libc6-dev-arm64-cross")
}

/// A cargo command for that target.
pub fn cargo(arguments: &str) -> Result<Command> {
    let root = cross_compiler()?;
    let (gcc, libc) = (root.join("usr/bin/aarch64-linux-gnu-gcc"), root.join("usr/aarch64-linux-gnu/lib"));
    let sysroot = format!("--sysroot={}", root.display());
    let paths =
        format!("-Wl,--dynamic-linker={0}/ld-linux-aarch64.so.1,--disable-new-dtags,-rpath={0}", libc.display());
    let mut cargo = workspace::cargo(&format!("{arguments} --target {TARGET}"));
    cargo.env("LD_LIBRARY_PATH", env::join_paths(debian::libraries(&root))?);
    cargo.env(format!("CC_{TARGET}"), &gcc).env(format!("CFLAGS_{TARGET}"), &sysroot);
    cargo.env(format!("AR_{TARGET}"), root.join("usr/bin/aarch64-linux-gnu-ar"));
    let flags = [format!("-Clinker={}", gcc.display()), format!("-Clink-arg={sysroot}"), format!("-Clink-arg={paths}")];
    cargo.env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"));
    if Command::new("rustup").args(["target", "add", TARGET]).read().is_err() {
        cargo.arg("-Zbuild-std").env("RUSTC_BOOTSTRAP", "1");
        cargo.env(tools::RUST_LIBRARY_VARIABLE, tools::rust_src()?.join(tools::RUST_LIBRARY));
    }
    Ok(cargo)
}

/// Runs the tests of the host core, the device code and the conformance suite, with these arguments for libtest.
pub fn test(arguments: &[String]) -> Result<()> {
    let qemu = debian::unpack("qemu-user", "qemu-user-static")?.join("usr/bin/qemu-aarch64-static");
    // Tests compile stand-ins for libraries with `cc`.
    let (root, bin) = (cross_compiler()?, tempfile::tempdir()?);
    let cc = format!("#!/bin/sh\nexec {0}/usr/bin/aarch64-linux-gnu-gcc --sysroot={0} \"$@\"\n", root.display());
    fs::write(bin.path().join("cc"), cc)?;
    fs::set_permissions(bin.path().join("cc"), Permissions::from_mode(0o755))?;
    let path = format!("PATH={}:{}", bin.path().display(), env::var("PATH")?);
    let runner =
        serde_json::json!(["env", path, "unshare", "--user", "--map-root-user", "--mount", "sh", "-c", EMULATE, qemu]);
    let mut command = cargo("test --no-fail-fast --tests --package peal --package peal-device --package peal-tests")?;
    command.args(["--config", &format!("target.'cfg(all())'.runner = {runner}"), "--"]);
    command.env("PEAL_TEST_PATIENCE", "300");
    command.args(SKIPPED.iter().flat_map(|test| ["--skip", test])).args(arguments).run()
}
