//! Builds Rust crates to PTX with rustc's own NVPTX back end.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

use crate::process::Run;
use crate::{cuda_std, tools, workspace};

/// The oldest architecture of CUDA 13, and what its nvcc compiles for by default.
pub const ARCHITECTURE: &str = "sm_75";

/// One PTX module.
pub struct Product {
    /// Its name on the command line and in `target/ptx`.
    pub name: &'static str,
    /// The crate that it is built from.
    pub package: &'static str,
    /// That crate's features, with commas between.
    pub features: &'static str,
    /// Where it is committed, if users' builds need it.
    pub committed: Option<&'static str>,
    /// More flags for that crate alone.
    flags: &'static [&'static str],
    /// [`cargo`], or its like for a crate outside the workspace.
    cargo: fn(subcommand: &str, package: &str) -> Result<Command>,
}

/// The device functions from which the header's bodies are generated.
pub const C_API: Product = Product {
    name: "c-api",
    package: "peal-device",
    features: "c-api,panic-handler",
    // For size alone: jump threading makes two copies of nearly all of `peal_put_signal`.
    flags: &["-Zmir-enable-passes=-JumpThreading"],
    ..Product::PLAIN
};

/// The same functions for the two smaller path sets.
pub const C_API_NIC: Product = Product { name: "c-api-nic", features: "c-api-nic,panic-handler", ..C_API };
/// See [`C_API_NIC`].
pub const C_API_MAPPED: Product = Product { name: "c-api-mapped", features: "c-api-mapped,panic-handler", ..C_API };

/// The kernel of `examples/rust-cuda`.
pub const RUST_CUDA: Product =
    Product { name: "rust-cuda", package: "peal-rust-cuda-example", cargo: cuda_std::cargo, ..Product::PLAIN };

/// Every PTX module of the project, but for those of the smaller path sets, which differ only in a constant.
pub const PRODUCTS: &[Product] = &[
    C_API,
    Product {
        name: "kernels",
        package: "peal-device",
        features: "kernels,panic-handler",
        committed: Some("core/src/sys/cuda/kernels.ptx"),
        ..Product::PLAIN
    },
    Product {
        name: "demo",
        package: "peal-demo-kernels",
        features: "demo,peal-device/panic-handler",
        committed: Some("cli/src/demo/kernels.ptx"),
        ..Product::PLAIN
    },
    Product {
        name: "check",
        package: "peal-demo-kernels",
        features: "check,peal-device/panic-handler",
        committed: Some("cli/src/check/kernels.ptx"),
        ..Product::PLAIN
    },
    Product {
        name: "ep",
        package: "peal-ep-kernels",
        features: "peal-device/panic-handler",
        committed: Some("ep/src/kernels.ptx"),
        ..Product::PLAIN
    },
    Product { name: "conformance", package: "peal-test-kernels", features: "panic-handler", ..Product::PLAIN },
    RUST_CUDA,
];

/// The modules that hold kernels.
pub fn kernel_products() -> impl Iterator<Item = &'static Product> {
    PRODUCTS.iter().filter(|product| product.name != C_API.name)
}

/// Tells tests, as they are built and as they run, which folder has the modules that are not committed.
pub const FOLDER_VARIABLE: &str = "PEAL_TEST_PTX_DIR";

/// Where the modules are built.
pub fn folder() -> PathBuf {
    workspace::target().join("ptx")
}

impl Product {
    /// What a row leaves unsaid.
    const PLAIN: Self = Self { name: "", package: "", features: "", committed: None, flags: &[], cargo };

    /// Where [`Self::build`] leaves the module.
    pub fn path(&self) -> PathBuf {
        folder().join(format!("{}.ptx", self.name))
    }

    /// Builds the module. The text depends on the source and the compiler's release, and on no path.
    pub fn build(&self) -> Result<String> {
        let text = tidy(&self.compile("plain", &[])?);
        let undefined = undefined_symbols(&text);
        ensure!(
            undefined.is_empty(),
            "the PTX of `{}` needs symbols that no GPU module defines (`==` on slices, copies of unknown length and \
             128-bit division are the usual causes):\n  {}",
            self.name,
            undefined.join("\n  ")
        );
        let banner = format!("{} from {}. Do not edit.", generated_by()?, self.package);
        let text = format!("// {banner}\n{text}");
        workspace::write_if_changed(&self.path(), &text)?;
        Ok(text)
    }

    /// Builds the module with `.loc` lines that say where each instruction came from.
    pub fn build_with_source_lines(&self) -> Result<String> {
        Ok(tidy(&self.compile("lines", &["-Cdebuginfo=line-tables-only"])?))
    }

    /// Lints the code that only the GPU target compiles.
    pub fn clippy(&self) -> Result<()> {
        self.cargo("clippy")?.args(["--", "-Dwarnings"]).run()
    }

    /// A cargo command for its crate and features.
    pub fn cargo(&self, subcommand: &str) -> Result<Command> {
        let mut cargo = (self.cargo)(subcommand, self.package)?;
        cargo.args(["--features", self.features]);
        Ok(cargo)
    }

    fn compile(&self, variant: &str, flags: &[&str]) -> Result<String> {
        let output = side_folder()?.join(format!("{}.{variant}.s", self.name));
        let mut cargo = self.cargo("rustc")?;
        cargo.args(["--crate-type", "staticlib", "--"]);
        cargo.arg(format!("--emit=asm={}", output.display())).args(self.flags).args(flags).run()?;
        workspace::read(&output)
    }
}

/// Where rustc writes the files that Cargo does not know of, so that they live and die with a folder that it does know.
pub fn side_folder() -> Result<PathBuf> {
    let folder = folder().join(TARGET).join("gpu");
    fs::create_dir_all(&folder)?;
    Ok(folder)
}

/// Has ptxas read a module, without optimising it.
pub fn assemble(module: &Path) -> Result<()> {
    let mut ptxas = tools::get("cuda")?.command("ptxas");
    ptxas.args(["--gpu-name", ARCHITECTURE, "--opt-level", "0", "--output-file"]);
    ptxas.arg(module.with_extension("cubin")).arg(module).run()
}

/// rustc's name for the GPU.
pub const TARGET: &str = "nvptx64-nvidia-cuda";

/// How generated files name the compiler, whose release decides their text.
pub fn generated_by() -> Result<String> {
    Ok(format!("Generated by `cargo xtask header` with rustc {}", workspace::rustc_release()?))
}

/// A cargo command for one library on the GPU target. All share a folder, so `core` and `alloc` are built once.
pub fn cargo(subcommand: &str, package: &str) -> Result<Command> {
    let sysroot = tools::rust_src()?;
    let flags = [
        format!("-Ctarget-cpu={ARCHITECTURE}"),
        // Else a `match` may become a table in global memory, which the header cannot hold.
        "-Cjump-tables=no".to_owned(),
        // Loops that the source leaves rolled wait on memory: unrolling them only costs registers.
        "-Cllvm-args=-unroll-runtime=false".to_owned(),
        // What is hoisted out of a loop holds a register all through it, and most of ours run once.
        "-Cllvm-args=-opt-disable=licm".to_owned(),
        "-Cllvm-args=-disable-machine-licm".to_owned(),
        // For the comments that `spare_registers` reads.
        "-Zverbose-asm".to_owned(),
        // Cargo hashes `core`'s path into symbol names, relative to the sysroot.
        format!("--sysroot={}", sysroot.display()),
        // Panic locations would bring this machine's paths.
        "-Zlocation-detail=none".to_owned(),
    ];
    let mut cargo = workspace::cargo(&format!(
        "{subcommand} --quiet --package {package} --lib --profile gpu --target {TARGET} -Zbuild-std=core,alloc"
    ));
    cargo.arg("--target-dir").arg(folder());
    cargo.env("RUSTC_BOOTSTRAP", "1").env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"));
    cargo.env(tools::RUST_LIBRARY_VARIABLE, sysroot.join(tools::RUST_LIBRARY));
    Ok(cargo)
}

/// LLVM does not read `asm!`, so it declares too old a version. This is the newest that CUDA 12.3's driver reads.
const VERSION: &str = ".version 8.3";

/// Drops LLVM's comments, padding and empty lines, and sets the version.
fn tidy(ptx: &str) -> String {
    let ptx: String = ptx.lines().map(|line| spare_registers(line) + "\n").collect();
    let lines = ptx.lines().map(|line| line.split("//").next().unwrap_or_default());
    let lines = lines.map(|line| if line.starts_with(".version") { VERSION } else { line });
    let lines = lines.map(|line| line.split_whitespace().collect::<Vec<_>>().join(" "));
    lines.filter(|line| !line.is_empty()).map(|line| line + "\n").collect()
}

/// Tells ptxas two things that LLVM says only in comments.
fn spare_registers(line: &str) -> String {
    // ptxas would unroll the loop itself.
    if line.contains("Loop Header: Depth=") {
        return format!("{}\n.pragma \"nounroll\";", line.split("//").next().unwrap_or_default());
    }
    // A value that does not matter, such as the payload of a `None`, would be live from the kernel's start.
    let Some(register) = line.trim().strip_prefix("// implicit-def: ") else { return line.to_owned() };
    let kind = match register.trim_end_matches(|c: char| c.is_ascii_digit()) {
        "%p" => "pred",
        "%rs" => "b16",
        "%r" => "b32",
        "%rd" => "b64",
        _ => return line.to_owned(),
    };
    format!("mov.{kind} {register}, 0;")
}

/// The `.extern` declarations, but for dynamic shared memory, which the launch supplies.
fn undefined_symbols(ptx: &str) -> Vec<String> {
    let declarations = ptx.lines().filter(|line| line.starts_with(".extern") && !line.starts_with(".extern .shared"));
    declarations.map(demangle).collect()
}

/// Whether some PTX declares a variable in memory. In an opcode, a state space never begins a word.
pub fn declares_memory(ptx: &str) -> bool {
    let mut words = ptx.split(|c: char| c.is_whitespace() || matches!(c, '{' | '}' | ';' | ':'));
    words.any(|word| [".shared", ".local", ".global", ".const"].iter().any(|space| word.starts_with(space)))
}

/// A line of PTX with its Rust symbols made readable.
pub fn demangle(line: &str) -> String {
    let readable = |word: &str| {
        let symbol = word.trim_end_matches([',', ';', '(']);
        format!("{:#}{}", rustc_demangle::demangle(symbol), &word[symbol.len()..])
    };
    line.split(' ').map(readable).collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tidying_keeps_only_code() {
        let ptx = "//\n// Generated\n.version 6.3\n\n\tmov.b32 \t%r1, 0; // why\n\t// begin inline asm\n\t/* peal.out */ st.u64 [a], b;\n";
        assert_eq!(tidy(ptx), ".version 8.3\nmov.b32 %r1, 0;\n/* peal.out */ st.u64 [a], b;\n");
    }

    #[test]
    fn a_register_that_llvm_leaves_undefined_gets_a_value() {
        let ptx = "\t// implicit-def: %rd12\n    // implicit-def: %p3\n";
        assert_eq!(tidy(ptx), "mov.b64 %rd12, 0;\nmov.pred %p3, 0;\n");
    }

    #[test]
    fn a_loop_is_kept_rolled() {
        let ptx = "$L__BB0_1: // =>This Inner Loop Header: Depth=1\n$L__BB0_2: // in Loop: Header=BB0_1 Depth=1\n";
        assert_eq!(tidy(ptx), "$L__BB0_1:\n.pragma \"nounroll\";\n$L__BB0_2:\n");
    }

    #[test]
    fn undefined_symbols_are_found_and_named() {
        let ptx = ".extern .func (.param .b32 r) memcmp\n.extern .shared .b8 dynamic[];\n\
                   .extern .func _ZN4core9panicking5panic17h0123456789abcdefE\n.visible .func f()\n";
        assert_eq!(
            undefined_symbols(ptx),
            [".extern .func (.param .b32 r) memcmp", ".extern .func core::panicking::panic"]
        );
    }
}
