//! The steps that run the NIC paths on stand-ins: the model NIC, and Soft-RoCE.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::{CHECK_ON_THE_MODEL_NIC, ON_THE_MODEL_NIC, SAME_FEATURES, cargo_test};
use crate::process::Run;
use crate::tally::Tally;
use crate::workspace::{self, cargo};
use crate::{debian, guest, model_nic};

const SUITE: &str = "--package peal-tests --test conformance";
/// Between processes the model is slow, and posters do nothing that they do not within one.
const LONG_RUNS: &str = "--skip processes_mlx5::load --skip processes_mlx5::allocation --skip processes_mlx5::soak";
const REORDERING: &str = "routes_adaptively,relaxes";

/// `cargo test`, which starts each test program through `runner`.
fn test_through(runner: serde_json::Value, tests: &str) -> Command {
    let mut command = cargo(&format!("test --no-fail-fast {SAME_FEATURES} --config"));
    command.arg(format!("target.'cfg(all())'.runner = {runner}")).args(tests.split(' '));
    command
}

fn build_model() -> Result<PathBuf> {
    model_nic::add_to(&workspace::target().join("mlx5"))
}

/// Runs tests on both NIC paths, with these options of the model and these of its devices.
fn over_model(model: &Path, (options, nics): (&str, &str), tests: &str) -> Command {
    let mut command = test_through(serde_json::json!([model]), tests);
    command.env("PEAL_TEST_MODEL", options).env("PEAL_TEST_MLX5", nics).env("PEAL_TEST_NIC", nics);
    command
}

/// The `mlx5` path on the real libibverbs and libmlx5, over a stand-in kernel and a model NIC.
pub fn mlx5(tally: &mut Tally) -> Result<()> {
    let (model, library) = (build_model()?, format!("--package peal --lib {ON_THE_MODEL_NIC} -- --ignored"));
    cargo_test(tally, &mut test_through(serde_json::json!([model]), &library))?;
    let suite = format!("{SUITE} --test allocation mlx5 -- {LONG_RUNS}");
    cargo_test(tally, &mut over_model(&model, (REORDERING, "mlx5_0"), &suite))
}

/// `verbs` on one rail, and both NIC paths on two, while the model reorders all that a NIC may.
pub fn reordering(tally: &mut Tally) -> Result<()> {
    let (model, apart) = (build_model()?, format!("{REORDERING},has_rails_apart"));
    let (one, two) = ((REORDERING, "mlx5_0"), (&*apart, "mlx5_0,mlx5_1"));
    for (nics, path) in [(one, "verbs"), (two, "verbs"), (two, "mlx5")] {
        cargo_test(tally, &mut over_model(&model, nics, &format!("{SUITE} cpu::{path}")))?;
    }

    let faulty = format!("{REORDERING},ignores_strong_order");
    let mut order = over_model(&model, (&faulty, "mlx5_0"), &format!("{SUITE} cpu::mlx5::order::"));
    let (_, output) = order.tee(|_| false)?;
    let has_failed = output.lines().any(|line| line.starts_with("test cpu::mlx5::order::") && line.ends_with("FAILED"));
    let verdict = has_failed.then_some(()).with_context(|| format!("no case noticed:\n{output}"));
    tally.check("the suite fails without strong ordering", verdict);
    Ok(())
}

/// Checks the model with Debian's perftest, for which libmlx5 writes the requests and reads the completions.
pub fn perftest(tally: &mut Tally) -> Result<()> {
    let (model, rdma_core) = (build_model()?, debian::rdma_core()?);
    let perftest = debian::unpack("perftest", "perftest")?;
    let libraries = env::join_paths([debian::libraries(&rdma_core), debian::libraries(&perftest)].concat())?;
    // `ib_write_lat` waits for each write's last byte, so it also shows that the bytes arrive.
    for run in ["ib_write_bw -a", "ib_write_lat", "ib_read_lat", "ib_atomic_bw", "ib_atomic_bw -A CMP_AND_SWAP"] {
        let mut command = Command::new("unshare");
        command
            .args(["--user", "--map-root-user", "--net", "sh"])
            .arg(workspace::root().join("tests/mlx5/perftest.sh"));
        command.arg(&model).arg(perftest.join("usr/bin")).args(run.split(' ')).env("LD_LIBRARY_PATH", &libraries);
        let has_results = |output: String| output.contains("#iterations").then_some(()).context(output);
        tally.check(run, command.read().and_then(has_results));
    }
    Ok(())
}

/// `peal check` between network namespaces, over the model.
pub fn cluster(tally: &mut Tally) -> Result<()> {
    let tests = format!("--test check {CHECK_ON_THE_MODEL_NIC} -- --ignored --test-threads 1");
    cargo_test(tally, &mut test_through(serde_json::json!([build_model()?]), &tests))
}

/// The `verbs` path on Soft-RoCE. Cargo starts each test program through `xtask guest`.
pub fn verbs(tally: &mut Tally) -> Result<()> {
    let runs = [
        "--package peal --lib on_the_nic".into(),
        format!("{SUITE} --test allocation cpu::verbs::"),
        // Mapped data with the NIC's signals differs from both paths alone only in its order.
        format!("{SUITE} cpu::verbs_mapped::order"),
    ];
    for tests in runs {
        let mut command = test_through(serde_json::json!([env::current_exe()?, "guest"]), &tests);
        cargo_test(tally, command.env("PEAL_TEST_NIC", guest::NIC))?;
    }
    Ok(())
}
