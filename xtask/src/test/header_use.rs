//! Compiles the committed header in each way that users do, with a kernel that calls each device function.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::process::Command;
use std::{fs, ptr};

use anyhow::{Context, Result, ensure};
use libloading::Library;

use crate::header::{self, Signature};
use crate::process::{Run, in_parallel};
use crate::tally::Tally;
use crate::tools::{self, Installed};
use crate::workspace;

/// CUDA source with a kernel `probe_<number>` for each function, which calls it once with the kernel's own arguments.
pub fn probes<'a>(functions: impl IntoIterator<Item = &'a Signature>) -> String {
    let probe = |(number, function): (usize, &Signature)| {
        let mut declared: Vec<_> = function.arguments.iter().map(|(kind, name)| format!("{kind} {name}")).collect();
        let passed: Vec<_> = function.arguments.iter().map(|(_, name)| name.as_str()).collect();
        let mut call = format!("{}({})", function.name, passed.join(", "));
        if function.returns != "void" {
            declared.push(format!("{} *returned", function.returns));
            call = format!("*returned = {call}");
        }
        format!("extern \"C\" __global__ void probe_{number}({}) {{ {call}; }}\n", declared.join(", "))
    };
    "#include <peal.h>\n".to_owned() + &functions.into_iter().enumerate().map(probe).collect::<String>()
}

/// NVRTC has no `<stdint.h>`, so programs define what they need of it, and not always as libcu++ does.
const OWN_TYPES: &str = "typedef unsigned long uint64_t;\ntypedef long int64_t;\n#include <peal.h>\n\
    __global__ void read(peal_local_t flags, unsigned long *seen, uint32_t *status) {\n\
        *status = peal_signal_read(flags, 0, seen);\n}\n";

pub fn check(tally: &mut Tally) -> Result<()> {
    let (cuda, mut functions) = (tools::get("cuda")?, header::device_functions()?);
    // A warpgroup's function has the block's body.
    functions.retain(|function| function.level() != "_warpgroup" || function.name.contains("wait"));
    let folder = workspace::target().join("probes");
    let all = probes(&functions) + "__device__ uint64_t constants[] = {PEAL_DEFER, PEAL_FOREVER, PEAL_ALL_CHANNELS};\n";
    // The same function again in a second unit shows that the header defines nothing twice.
    let again = probes(functions.first()).replace("probe_", "again_") + "int main() {}\n";
    // Optimising every function takes minutes, and even the debug build is slow, so it has one level of each operation.
    let one_level = probes(functions.iter().filter(|function| function.level() == "_block"));
    let only_rma = probes(functions.iter().filter(|function| function.name == "peal_put_shared_block"));
    let files = [("all.cu", &all), ("again.cu", &again), ("one-level.cu", &one_level), ("rma.cu", &only_rma)];
    for (name, text) in
        files.map(|(name, text)| (name, text.as_str())).into_iter().chain([("host.c", "#include <peal.h>\n")])
    {
        workspace::write_if_changed(&folder.join(name), text)?;
    }

    let strict = "-fsyntax-only -Wall -Wextra -Wpedantic -Werror";
    let compile = |mut compiler: Command, arguments: &str| {
        compiler.current_dir(&folder).arg("-I").arg(workspace::root().join("include"));
        compiler.args(arguments.split(' ')).read().map(drop)
    };
    let ways: [(&str, &(dyn Fn() -> Result<()> + Sync)); _] = [
        ("C11", &|| compile(Command::new("cc"), &format!("-std=c11 {strict} host.c"))),
        ("C++17", &|| compile(Command::new("c++"), &format!("-std=c++17 {strict} -xc++ host.c"))),
        ("two CUDA units", &|| compile(cuda.nvcc(), "--Werror=all-warnings -arch=compute_90 all.cu again.cu -o ptx")),
        ("CUDA with -G", &|| compile(cuda.nvcc(), "-G one-level.cu again.cu -o debug")),
        ("CUDA for mapped", &|| {
            compile(cuda.nvcc(), "-DPEAL_PATHS=PEAL_PATHS_MAPPED -arch=compute_75 -c all.cu -o mapped")
        }),
        ("CUDA for a NIC", &|| {
            compile(cuda.nvcc(), "-DPEAL_PATHS=PEAL_PATHS_MAPPED_AND_NIC -arch=compute_90 -c all.cu -o nic")
        }),
        ("CUDA with one family", &|| compile(cuda.nvcc(), "-DPEAL_OPS=PEAL_OPS_RMA -arch=sm_90 -c rma.cu -o rma")),
        ("NVRTC", &|| compile_with_nvrtc(&cuda, &all)),
        ("NVRTC after a program's own integer types", &|| compile_with_nvrtc(&cuda, OWN_TYPES)),
    ];
    for ((name, _), result) in ways.iter().zip(in_parallel(&ways, None, |(_, compile)| compile())) {
        tally.check(&format!("peal.h as {name}"), result);
    }
    Ok(())
}

/// Loads the toolkit's library whose name begins so, for the life of the process.
fn load(cuda: &Installed, name: &str) -> Result<&'static Library> {
    let folders = ["lib", "lib64"].into_iter().flat_map(|folder| fs::read_dir(cuda.root().join(folder)));
    let file = folders.flatten().flatten().find(|entry| entry.file_name().to_string_lossy().starts_with(name));
    let path = file.with_context(|| format!("{} has no {name}", cuda.root().display()))?.path();
    // SAFETY: NVRTC's libraries may be loaded at any time and from any thread.
    Ok(Box::leak(Box::new(unsafe { Library::new(path) }?)))
}

fn compile_with_nvrtc(cuda: &Installed, source: &str) -> Result<()> {
    // NVRTC opens its built-ins by name, which finds them outside the loader's path only if they are loaded already.
    load(cuda, "libnvrtc-builtins.so")?;
    let nvrtc = load(cuda, "libnvrtc.so")?;

    let source = CString::new(source)?;
    let include = CString::new(format!("-I{}", workspace::root().join("include").display()))?;
    let options = [include.as_ptr(), c"-arch=compute_90".as_ptr()];
    type Program = *mut c_void;
    type Text = *const c_char;
    // SAFETY: the signatures are nvrtc.h's, the strings outlive the calls, and the log has the size that NVRTC gave.
    let (status, log) = unsafe {
        let create = nvrtc
            .get::<unsafe extern "C" fn(&mut Program, Text, Text, c_int, *const Text, *const Text) -> c_int>(
                "nvrtcCreateProgram",
            )?;
        let compile = nvrtc.get::<unsafe extern "C" fn(Program, c_int, *const Text) -> c_int>("nvrtcCompileProgram")?;
        let log_size = nvrtc.get::<unsafe extern "C" fn(Program, &mut usize) -> c_int>("nvrtcGetProgramLogSize")?;
        let read_log = nvrtc.get::<unsafe extern "C" fn(Program, *mut u8) -> c_int>("nvrtcGetProgramLog")?;
        let destroy = nvrtc.get::<unsafe extern "C" fn(&mut Program) -> c_int>("nvrtcDestroyProgram")?;

        let (mut program, mut size) = (ptr::null_mut(), 1);
        let created = create(&mut program, source.as_ptr(), c"all.cu".as_ptr(), 0, ptr::null(), ptr::null());
        ensure!(created == 0, "nvrtcCreateProgram gave {created}");
        let status = compile(program, options.len() as c_int, options.as_ptr());
        log_size(program, &mut size);
        let mut log = vec![0; size];
        read_log(program, log.as_mut_ptr());
        destroy(&mut program);
        (status, log)
    };
    ensure!(status == 0, "NVRTC gave {status}:\n{}", CStr::from_bytes_until_nul(&log)?.to_string_lossy());
    Ok(())
}
