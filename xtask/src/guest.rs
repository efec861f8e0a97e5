//! Runs a program of this machine in an emulated Debian kernel that has a Soft-RoCE device.
//!
//! The guest sees this machine's files read-only, and can write in `$TMPDIR`. It has no network beyond itself.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, iter};

use anyhow::{Context, Result, bail, ensure};

use crate::{debian, workspace};

/// The guest's RDMA device.
pub const NIC: &str = "rxe0";

const PACKAGES: &str = "qemu-system-x86 qemu-system-common qemu-system-data seabios busybox-static iproute2 \
                        linux-image-amd64";
/// Soft-RoCE asks for its checksum at run time, so no module names `crc32_generic` as a dependency.
const MODULES: &[&str] = &["virtio_pci", "9pnet_virtio", "9p", "overlay", "crc32_generic", "dummy", "rdma_rxe"];
/// The plainest processor is the fastest to emulate, and with one no thread spins while another waits for a real core.
const MACHINE: &str = "-accel tcg -cpu qemu64 -smp 1 -m 3072 -nic none -nodefaults -display none -no-reboot";
const KERNEL_OPTIONS: &str =
    "console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests tsc=reliable clocksource=tsc";

/// Runs the command's program, with its arguments, folder and variables, and with the `PEAL_` and `RUST_` variables
/// of this process. Shows its output as it comes, and returns its exit code.
pub fn run(command: &Command, limit: Duration) -> Result<u8> {
    let (system, rdma_core) = (debian::unpack("guest", PACKAGES)?, debian::rdma_core()?);
    let scratch = tempfile::tempdir()?;
    let (io, console) = (scratch.path().join("io"), scratch.path().join("console"));
    fs::create_dir(&io)?;
    fs::write(io.join("command"), script(command, &system, &rdma_core)?)?;

    let mut qemu = Command::new("timeout");
    qemu.arg("--foreground").arg(limit.as_secs().to_string()).arg(system.join("usr/bin/qemu-system-x86_64"));
    qemu.env(
        "LD_LIBRARY_PATH",
        env::join_paths(debian::libraries(&system).iter().chain(&debian::libraries(&rdma_core)))?,
    );
    qemu.env("QEMU_MODULE_DIR", debian::libraries(&system)[0].join("qemu"));
    for firmware in ["usr/share/qemu", "usr/share/seabios"] {
        qemu.arg("-L").arg(system.join(firmware));
    }
    qemu.args(MACHINE.split(' ')).args(["-append", KERNEL_OPTIONS]);
    qemu.arg("-kernel").arg(kernel(&system)?).arg("-initrd").arg(initial_files(&system, scratch.path())?);
    qemu.args(["-serial", &format!("file:{}", console.display()), "-serial", "stdio"]);
    qemu.args(["-virtfs", "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap"]);
    qemu.args(["-virtfs", &format!("local,path={},mount_tag=io,security_model=none", io.display())]);

    let status = qemu.stdin(Stdio::null()).status().context("cannot start `timeout`")?;
    if let Some(code) = workspace::read(&io.join("status")).ok().and_then(|code| code.trim().parse().ok()) {
        return Ok(code);
    }
    let why = if status.code() == Some(124) { format!("ran for over {limit:?}") } else { format!("ended ({status})") };
    bail!("the guest {why} with no result. Its console:\n{}", workspace::read(&console).unwrap_or_default())
}

/// A shell script that runs its own arguments if it has any, and else the command.
fn script(command: &Command, system: &Path, rdma_core: &Path) -> Result<String> {
    let programs = ["/usr/sbin", "/usr/bin", "/sbin", "/bin"].map(PathBuf::from);
    let programs = programs.into_iter().chain(["usr/bin", "bin", "sbin"].map(|folder| system.join(folder)));
    let ours = [
        ("PATH", env::join_paths(programs)?),
        ("LD_LIBRARY_PATH", env::join_paths([rdma_core, system].into_iter().flat_map(debian::libraries))?),
        ("TMPDIR", "/dev/shm".into()),
    ];
    let inherited = env::vars_os().filter(|(name, _)| {
        name.to_str().is_some_and(|name| name.starts_with("PEAL_") || name.starts_with("RUST_") || name == "CI")
    });
    let given = command.get_envs().filter_map(|(name, value)| Some((name.to_owned(), value?.to_owned())));
    let mut script = String::from("set -e\n");
    for (name, value) in ours.into_iter().map(|(name, value)| (name.into(), value)).chain(inherited).chain(given) {
        script += &format!("export {}={}\n", quoted(&name)?, quoted(&value)?);
    }
    let folder = command.get_current_dir().map_or_else(env::current_dir, Path::canonicalize)?;
    let words = iter::once(command.get_program()).chain(command.get_args()).map(quoted);
    let words = words.collect::<Result<Vec<_>>>()?.join(" ");
    Ok(script + &format!("[ $# = 0 ] || exec \"$@\"\ncd {}\nexec {words}\n", quoted(folder.as_os_str())?))
}

fn quoted(word: &OsStr) -> Result<String> {
    let word = word.to_str().with_context(|| format!("{} is not UTF-8", word.display()))?;
    Ok(format!("'{}'", word.replace('\'', r"'\''")))
}

fn kernel(system: &Path) -> Result<PathBuf> {
    let is_kernel = |path: &PathBuf| path.file_name().is_some_and(|name| name.to_string_lossy().starts_with("vmlinuz"));
    workspace::files_in(&system.join("boot"), &[])?.into_iter().find(is_kernel).context("no kernel was unpacked")
}

/// Makes the archive that the kernel starts from, in `scratch`.
fn initial_files(system: &Path, scratch: &Path) -> Result<PathBuf> {
    let (root, busybox, archive) = (scratch.join("root"), system.join("bin/busybox"), scratch.join("initrd"));
    for folder in ["bin", "dev", "host", "io", "modules", "proc"] {
        fs::create_dir_all(root.join(folder))?;
    }
    fs::copy(&busybox, root.join("bin/busybox"))?;
    fs::write(root.join("init"), include_str!("guest.sh"))?;
    fs::set_permissions(root.join("init"), fs::Permissions::from_mode(0o755))?;

    let (all, mut ordered) = (workspace::files_in(&system.join("lib/modules"), &["ko"])?, Vec::new());
    for name in MODULES {
        add_module(name, &all, &mut ordered)?;
    }
    for (position, module) in ordered.iter().enumerate() {
        fs::copy(module, root.join(format!("modules/{position:02}.ko")))?;
    }
    let mut pack = Command::new(&busybox);
    pack.args(["sh", "-c", r#""$0" find . | "$0" cpio -o -H newc"#]).arg(&busybox).current_dir(&root);
    let packed = pack.stdout(File::create(&archive)?).output()?;
    ensure!(packed.status.success(), "cannot pack the guest's files: {}", String::from_utf8_lossy(&packed.stderr));
    Ok(archive)
}

/// Appends a kernel module after those that it depends on.
fn add_module<'a>(name: &str, all: &'a [PathBuf], ordered: &mut Vec<&'a PathBuf>) -> Result<()> {
    let plain = |name: &str| name.replace('-', "_");
    let module =
        all.iter().find(|path| path.file_stem().is_some_and(|stem| plain(&stem.to_string_lossy()) == plain(name)));
    let module = module.with_context(|| format!("the guest's kernel has no module {name}"))?;
    if !ordered.contains(&module) {
        let bytes = fs::read(module)?;
        let depends = bytes.split(|&byte| byte == 0).find_map(|field| field.strip_prefix(b"depends="));
        for dependency in String::from_utf8_lossy(depends.unwrap_or_default()).split_terminator(',') {
            add_module(dependency, all, ordered)?;
        }
        ordered.push(module);
    }
    Ok(())
}
