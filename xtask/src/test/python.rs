//! The Python package: its linters, and its tests on a wheel that is installed as a user's would be.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::packaged::snapshot;
use crate::process::Run;
use crate::tally::Tally;
use crate::{model_nic, tools, workspace};

const PACKAGE: &str = "bindings/python";
const PYTEST: &str = "pytest --quiet --timeout 120 -p no:cacheprovider";

/// ruff, on all the checkout's Python.
pub fn ruff(arguments: &str) -> Result<Command> {
    let mut ruff = tools::get("python-lint")?.command("ruff");
    ruff.current_dir(workspace::root()).args(arguments.split(' ')).args(["--no-cache", "--quiet"]);
    Ok(ruff)
}

/// The linter on all the code, and the type checker on all but the tests.
pub fn lint(tally: &mut Tally) -> Result<()> {
    for arguments in ["format --check", "check"] {
        tally.check(&format!("ruff {arguments}"), ruff(arguments)?.run());
    }
    let mut mypy = tools::get("python-lint")?.command("mypy");
    mypy.current_dir(workspace::root()).arg(format!("--config-file={PACKAGE}/pyproject.toml"));
    mypy.arg("--cache-dir").arg(workspace::target().join("mypy"));
    tally.check("mypy", mypy.args([&format!("{PACKAGE}/python"), "examples/python", "benches/python"]).run());
    Ok(())
}

/// A virtual environment outside the checkout.
struct Environment(PathBuf);

impl Environment {
    fn new(folder: PathBuf) -> Result<Self> {
        tools::get("python")?.command("python").args(["-m", "venv"]).arg(&folder).run().map(|()| Self(folder))
    }

    fn module(&self, words: &str) -> Command {
        let mut python = Command::new(self.0.join("bin/python"));
        python.current_dir(&self.0).arg("-m").args(words.split(' ')).env("PYTHONDONTWRITEBYTECODE", "1");
        // Both builds use the dependencies that the first has compiled, and neither is optimised.
        python.env("CARGO_TARGET_DIR", workspace::target().join("python")).env("MATURIN_PEP517_ARGS", "--profile dev");
        python
    }

    fn install_and_run_demo(&self, source: impl AsRef<Path>) -> Result<()> {
        self.module("pip install --quiet").arg(source.as_ref()).read()?;
        self.module("peal demo").env("PEAL_DEVICE", "cpu").read().map(drop)
    }
}

/// Installs the package in both ways, and tests it.
pub fn check(tally: &mut Tally) -> Result<()> {
    let (scratch, package) = (tempfile::tempdir()?, workspace::root().join(PACKAGE));
    let (wheels, of_wheel) = (scratch.path().join("wheels"), Environment::new(scratch.path().join("of-wheel"))?);
    of_wheel.module("pip wheel --quiet --no-deps --wheel-dir").arg(&wheels).arg(&package).read()?;
    let wheel = workspace::files_in(&wheels, &["whl"])?.pop().context("pip made no wheel")?;
    tally.check("the demo, from the wheel", of_wheel.install_and_run_demo(wheel));

    of_wheel.module("pip install --quiet pytest pytest-timeout ml_dtypes triton==3.6.*").read()?;
    // It would bring PyTorch and CUDA, which it does not need for host memory.
    of_wheel.module("pip install --quiet --no-deps nixl-cu13==1.5.*").read()?;
    let mut pytest = of_wheel.module(PYTEST);
    tally.check("pytest", pytest.arg(package.join("tests")).env("TRITON_HOME", scratch.path()).run());
    let mut over_nic = Command::new(model_nic::add_to(scratch.path())?);
    over_nic.args(["PYTHONDONTWRITEBYTECODE=1".as_ref(), pytest.get_program()]).current_dir(&of_wheel.0);
    over_nic.args(["-m"].into_iter().chain(PYTEST.split(' '))).args(["-k", "mlx5"]);
    tally.check("pytest over the model NIC", over_nic.arg(package.join("tests/test_ep.py")).run());
    tally.check("the stubs", stubs(&of_wheel));

    let (url, of_git) = (snapshot(scratch.path())?, Environment::new(scratch.path().join("of-git"))?);
    tally.check("the demo, from a git URL", of_git.install_and_run_demo(format!("git+{url}#subdirectory={PACKAGE}")));
    Ok(())
}

/// Compares the native module with its stubs.
fn stubs(environment: &Environment) -> Result<()> {
    environment.module("pip install --quiet mypy==2.3.*").read()?;
    environment.module("mypy.stubtest peal._core").read().map(drop)
}
