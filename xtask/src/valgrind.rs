//! The host's tests under valgrind's memcheck.

use anyhow::Result;

use crate::process::Run;
use crate::tools;
use crate::workspace::cargo;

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
];

/// Runs the library's tests and the conformance suite, with these arguments for libtest. An error or a leak fails it.
pub fn run(arguments: &[String]) -> Result<()> {
    let valgrind = tools::get("valgrind")?.root().join("bin/valgrind");
    let runner = serde_json::json!([&[&*valgrind.to_string_lossy()], OPTIONS].concat());
    let mut command = cargo("test --no-fail-fast --package peal --package peal-tests --tests");
    // Unoptimised, the loops over test data take far too long here.
    command.args(["peal", "peal-tests"].map(|name| format!("--config=profile.dev.package.{name}.opt-level=1")));
    command.arg("--config").arg(format!("target.'cfg(all())'.runner = {runner}")).arg("--").args(arguments);
    command.env("PEAL_TEST_PATIENCE", "300").run()
}
