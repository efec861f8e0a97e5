//! The host's tests under valgrind's memcheck.

use anyhow::Result;

use crate::process::Run;
use crate::tools;
use crate::workspace::{self, cargo};

const OPTIONS: &[&str] = &[
    "--quiet",
    "--error-exitcode=99",
    // Some cases kill their workers, whose errors would go unreported.
    "--exit-on-first-error=yes",
    // Waits spin.
    "--fair-sched=yes",
    "--leak-check=full",
    "--errors-for-leak-kinds=definite,indirect",
    // Rust keeps only an interior pointer to a thread's record.
    "--show-possibly-lost=no",
    // Tests start workers, and themselves again; and the system's compiler and tools, which are not ours to check.
    "--trace-children=yes",
    "--trace-children-skip=*/cc,*/ip",
    // So is an `nsenter` that runs `ip`, whose slow start would count against a deadline.
    "--trace-children-skip-by-arg=ip",
];

/// Tests of what valgrind itself changes.
const SKIPPED: &[&str] = &[
    // It takes the memory of the threads that a fork leaves behind for lost.
    "a_forked_child_is_another_process",
    // It refuses to lower the hard limit on descriptors.
    "running_out_of_descriptors",
    // It maps nothing as large as these do.
    "a_host_block_is_committed_as_it_is_touched",
    "impossible_sizes_are_refused",
];

/// Runs the library's tests and the conformance suite, with these arguments for libtest. An error or a leak fails it.
pub fn run(arguments: &[String]) -> Result<()> {
    let valgrind = tools::get("valgrind")?.root().join("bin/valgrind");
    let suppressions = format!("--suppressions={}", workspace::root().join("xtask/src/valgrind.supp").display());
    let runner = serde_json::json!([&[&*valgrind.to_string_lossy(), &suppressions], OPTIONS].concat());
    let mut command = cargo("test --no-fail-fast --package peal --package peal-tests --tests");
    // Unoptimised, the loops over test data take far too long here.
    command.args(["peal", "peal-tests"].map(|name| format!("--config=profile.dev.package.{name}.opt-level=1")));
    command.arg("--config").arg(format!("target.'cfg(all())'.runner = {runner}")).arg("--").args(arguments);
    command.args(SKIPPED.iter().flat_map(|name| ["--skip", name]));
    command.env("PEAL_TEST_PATIENCE", "300").run()
}
