//! Installs peal, and builds and runs the examples against it as a project outside the checkout would.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Result, ensure};

use crate::process::Run;
use crate::tally::Tally;
use crate::{install, tools, workspace};

pub fn check(tally: &mut Tally) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let [staged, prefix, folder] = ["staged", "prefix", "project"].map(|name| scratch.path().join(name));
    install::run(&staged, "dev")?;
    // As a package manager would move it.
    fs::rename(&staged, &prefix)?;
    fs::create_dir(&folder)?;
    for file in ["CMakeLists.txt", "check_status.h", "host_ranks.c", "mpi_group.c", "put_signal.cu"] {
        fs::copy(workspace::root().join("examples").join(file), folder.join(file))?;
    }

    let project = Project { prefix, folder };
    tally.check("the installed libraries' symbols", project.symbols());
    tally.check("the installed command", project.command(project.prefix.join("bin/peal")).arg("info").read().map(drop));
    tally.check("a CMake project", project.with_cmake());
    tally.check("a pkg-config project", project.with_pkg_config());
    tally.check("a CUDA program with pkg-config", project.with_nvcc());
    tally.check("a group under mpirun", project.under_mpirun());
    Ok(())
}

struct Project {
    prefix: PathBuf,
    folder: PathBuf,
}

impl Project {
    /// A command in the project's folder that sees none of the developer's settings, nor Cargo's library path.
    fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        command.current_dir(&self.folder).env_clear().envs(env::var_os("PATH").map(|path| ("PATH", path)));
        command.env("HOME", &self.folder).env("PEAL_DEVICE", "cpu");
        command
    }

    fn tool(&self, tool: &str, program: &str) -> Result<Command> {
        Ok(self.command(tools::get(tool)?.command(program).get_program()))
    }

    fn symbols(&self) -> Result<()> {
        for library in ["libpeal.so", "libpeal.a"] {
            let names = install::global_symbols(&self.prefix.join("lib").join(library))?;
            let (ours, others): (Vec<_>, Vec<_>) = names.iter().partition(|name| name.starts_with("peal_"));
            ensure!(!ours.is_empty(), "{library} exports none of peal's functions");
            ensure!(others.is_empty(), "{library} exports {others:?}");
        }
        Ok(())
    }

    fn with_cmake(&self) -> Result<()> {
        let configure = ["-S.", "-Bbuild", &format!("-DCMAKE_PREFIX_PATH={}", self.prefix.display())];
        self.tool("cmake", "cmake")?.args(configure).read()?;
        self.tool("cmake", "cmake")?.args(["--build", "build"]).read()?;
        self.run_host_ranks("build/host_ranks", true)?;
        self.run_host_ranks("build/host_ranks_static", false)
    }

    fn with_pkg_config(&self) -> Result<()> {
        self.compile(self.command("cc").args(["host_ranks.c", "-o", "shared"]), &[])?;
        self.run_host_ranks("shared", true)?;
        let arguments = ["host_ranks.c", "-o", "static", "-l:libpeal.a", "-Wl,--as-needed"];
        self.compile(self.command("cc").args(arguments), &["--static"])?;
        self.run_host_ranks("static", false)
    }

    /// Running it takes a GPU.
    fn with_nvcc(&self) -> Result<()> {
        let mut nvcc = self.tool("cuda", "nvcc")?;
        nvcc.args(tools::get("cuda")?.nvcc().get_args()).args([super::PTX_ONLY, "put_signal.cu", "-o", "put_signal"]);
        nvcc.args(self.flags(&[])?.split_whitespace()).read().map(drop)
    }

    fn flags(&self, options: &[&str]) -> Result<String> {
        let mut pkg_config = self.tool("pkg-config", "pkg-config")?;
        pkg_config.env("PKG_CONFIG_PATH", self.prefix.join("lib/pkgconfig"));
        pkg_config.args(options).args(["--cflags", "--libs", "peal"]).read()
    }

    fn compile(&self, compiler: &mut Command, options: &[&str]) -> Result<()> {
        compiler.args(self.flags(options)?.split_whitespace()).args(["-std=c11", "-Wall", "-Wextra", "-Werror"]);
        compiler.arg(format!("-Wl,-rpath,{}/lib", self.prefix.display())).read().map(drop)
    }

    fn run_host_ranks(&self, program: &str, shared: bool) -> Result<()> {
        let dynamic = self.command("readelf").args(["--dynamic", program]).read()?;
        let needed = dynamic.split(['[', ']']).find(|name| name.starts_with("libpeal"));
        ensure!(needed == shared.then(install::soname).as_deref(), "{program} asks the loader for {needed:?}");
        let output = self.command(self.folder.join(program)).read()?;
        ensure!(output == "100000 of 100000 words arrived over mapped\n", "{program} printed {output:?}");
        Ok(())
    }

    fn under_mpirun(&self) -> Result<()> {
        let mut mpicc = self.tool("openmpi", "mpicc")?;
        self.compile(mpicc.env("OMPI_CC", "cc").args(["mpi_group.c", "-o", "mpi_group"]), &[])?;
        // MPI keeps to shared memory and loopback, and takes more ranks than there are cores.
        let options = "-n 4 --host localhost:4 --bind-to none --allow-run-as-root --timeout 120 --mca pml ob1 \
                       --mca btl self,vader --mca plm isolated --mca oob_tcp_if_include lo";
        for (path, mapped) in [("mapped", "try"), ("tcp", "no")] {
            let mut mpirun = self.tool("openmpi", "mpirun")?;
            mpirun
                .args(options.split_whitespace())
                .env("PEAL_MAPPED", mapped)
                .envs([("PEAL_MLX5", "no"), ("PEAL_VERBS", "no")]);
            let output = mpirun.arg("./mpi_group").read()?;
            for rank in 0..4 {
                let line = format!("rank {rank}: 4 of 4 words arrived; the next rank is over {path}\n");
                ensure!(output.contains(&line), "no line {line:?} in:\n{output}");
            }
        }
        Ok(())
    }
}
