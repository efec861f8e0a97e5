//! Builds the programs in `c/` as users do, against the committed header and each library, and runs them on CPU ranks.

use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::LazyLock;
use std::{env, fs};

const PACKAGE: &str = env!("CARGO_MANIFEST_DIR");
const SCRATCH: &str = env!("CARGO_TARGET_TMPDIR");

/// The folder of the libraries. Cargo builds no C library for a test, so this asks it to.
static LIBRARIES: LazyLock<PathBuf> = LazyLock::new(|| {
    let target = Path::new(SCRATCH).parent().unwrap();
    // With the command's features, the host core that the workspace's tests have built serves here too.
    let build = "build --lib --package peal-ffi --package peal-cli --target-dir";
    succeed(Command::new(env!("CARGO")).args(build.split(' ')).arg(target));
    target.join("debug")
});

#[derive(Clone, Copy, Debug)]
enum Link {
    Shared,
    Static,
}

fn succeed(command: &mut Command) -> Output {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let (stdout, stderr) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success(), "{command:?}: {}\n{stdout}{stderr}", output.status);
    output
}

/// Builds `c/NAME.c`. Tests run at once, so each has a file of its own.
fn build(name: &str, link: Link) -> PathBuf {
    let test = std::thread::current().name().unwrap_or("main").to_owned();
    let program = Path::new(SCRATCH).join(format!("{test}-{}-{link:?}", name.replace('/', "-")));
    let mut cc = Command::new("cc");
    cc.current_dir(PACKAGE).args(["-std=c11", "-g", "-Wall", "-Wextra", "-Wpedantic", "-Werror", "-I../include"]);
    cc.arg(format!("tests/c/{name}.c")).arg("-pthread").arg("-o").arg(&program);
    match link {
        Link::Shared => cc.arg("-L").arg(&*LIBRARIES).arg("-lpeal"),
        Link::Static => cc.arg(LIBRARIES.join("libpeal.a")).args(["-ldl", "-lm", "-Wl,--strip-debug"]),
    };
    succeed(&mut cc);
    program
}

/// A command that finds the shared library, and sees none of the developer's settings.
fn command(program: impl AsRef<Path>) -> Command {
    let mut command = Command::new(program.as_ref());
    command.env_clear().envs(env::var_os("PATH").map(|path| ("PATH", path)));
    command.env("LD_LIBRARY_PATH", &*LIBRARIES).env("PEAL_DEVICE", "cpu");
    command
}

fn passes_in_silence(name: &str, link: Link) {
    let output = succeed(&mut command(build(name, link)));
    assert_eq!(String::from_utf8_lossy(&output.stdout), "passed\n");
    assert_eq!(String::from_utf8_lossy(&output.stderr), "");
}

#[test]
fn every_operation_works_with_the_shared_library() {
    passes_in_silence("operations", Link::Shared);
}

#[test]
fn threads_form_a_group() {
    passes_in_silence("group", Link::Shared);
}

#[test]
fn experts_get_their_tokens_and_return_their_results() {
    passes_in_silence("ep", Link::Shared);
}

#[test]
fn every_operation_works_with_the_static_library() {
    passes_in_silence("operations", Link::Static);
}

#[test]
fn bad_input_gives_a_status_and_a_message() {
    passes_in_silence("bad_input", Link::Shared);
}

#[test]
fn a_header_of_another_release_is_refused() {
    passes_in_silence("mismatch", Link::Shared);
}

#[test]
fn faults_and_aborts_are_reported() {
    passes_in_silence("faults", Link::Shared);
}

#[test]
fn lists_complete_through_requests_and_callbacks() {
    passes_in_silence("lists", Link::Shared);
}

#[test]
fn an_engines_calls_work() {
    passes_in_silence("engine", Link::Shared);
}

#[test]
fn host_calls_are_ranges_for_a_profiler() {
    let profiler = Path::new(SCRATCH).join("libprofiler.so");
    succeed(
        Command::new("cc").current_dir(PACKAGE).args(["-shared", "-fPIC", "tests/c/profiler.c", "-o"]).arg(&profiler),
    );
    let output = succeed(command(build("lists", Link::Shared)).env("NVTX_INJECTION64_PATH", profiler));
    let ranges = String::from_utf8(output.stderr).unwrap();
    assert!(ranges.contains("[peal put_list][peal wait_signal][peal request wait]"), "{ranges}");
    assert_eq!(ranges.matches('[').count(), ranges.matches(']').count());
}

#[test]
fn a_fork_and_the_applications_signals_are_left_alone() {
    passes_in_silence("guest", Link::Shared);
}

/// A GPU bundle runs it on a GPU.
#[test]
fn a_null_stream_is_the_threads_own_where_the_caller_asks_for_that() {
    let output = succeed(command(build("per_thread_stream", Link::Shared)).env_remove("PEAL_DEVICE"));
    print!("{}", String::from_utf8_lossy(&output.stdout));
}

/// A GPU bundle runs it on a GPU.
#[test]
fn the_example_of_a_kv_pull_replaces_its_prefill_rank() {
    let program = build("../../../examples/kv_pull", Link::Shared);
    for (mapped, path) in [("try", "mapped"), ("no", "tcp")] {
        let output = succeed(command(&program).env("PEAL_MAPPED", mapped));
        let output = String::from_utf8(output.stdout).unwrap();
        assert!(output.contains("prefill-0 is lost") && output.contains(&format!("prefill-1 over {path}")), "{output}");
        assert!(output.ends_with("16 requests arrived whole\n"), "{output}");
    }
}

#[test]
fn the_log_goes_only_where_it_is_asked_to() {
    let program = build("logging", Link::Shared);
    let stderr = |level: &str| {
        let output = succeed(command(&program).env("PEAL_CHANELS", "2").env("PEAL_LOG", level));
        String::from_utf8(output.stderr).unwrap()
    };
    let warning = "peal WARN: no setting is named \"PEAL_CHANELS\"; the nearest is PEAL_CHANNELS\n";
    assert_eq!(stderr(""), "");
    assert_eq!(stderr("error"), "");
    assert_eq!(stderr(" Warn\r"), warning);
    assert!(stderr("loud").starts_with("peal WARN: PEAL_LOG cannot be \"loud\""));
}

#[test]
fn valgrind_finds_no_error_and_no_leak() {
    let program = env::var_os("PEAL_TEST_VALGRIND").unwrap_or("valgrind".into());
    if Command::new(&program).arg("--version").output().is_err() {
        return println!("SKIP valgrind_finds_no_error_and_no_leak: valgrind is not installed");
    }
    for name in ["operations", "bad_input", "faults", "lists", "engine"] {
        let mut valgrind = command(&program);
        // Waits spin, so they need fair scheduling. Rust keeps only an interior pointer to the main thread's record.
        valgrind.args(["--error-exitcode=99", "--fair-sched=yes", "--leak-check=full", "--show-possibly-lost=no"]);
        succeed(valgrind.arg("--errors-for-leak-kinds=definite,indirect").arg(build(name, Link::Shared)));
    }
}

#[test]
fn the_shared_library_exports_what_the_header_declares_and_no_more() {
    let header = fs::read_to_string(format!("{PACKAGE}/../include/peal.h")).unwrap();
    let host_side = header.split("/* ---- The ").find(|part| part.starts_with("host side")).unwrap();
    let code =
        host_side.lines().filter(|line| !line.starts_with([' ', '/', '#']) && !line.starts_with("static inline"));
    let mut declared: Vec<_> = code.filter_map(|line| line.split_once('(')?.0.rsplit([' ', '*']).next()).collect();
    declared.sort_unstable();

    let mut nm = Command::new("nm");
    nm.env("LC_ALL", "C").args(["--dynamic", "--defined-only"]).arg(LIBRARIES.join("libpeal.so"));
    let symbols = String::from_utf8(succeed(&mut nm).stdout).unwrap();
    let exported: Vec<_> = symbols.lines().filter_map(|line| line.rsplit(' ').next()).collect();
    assert!(exported.contains(&"peal_context_create"));
    assert_eq!(exported, declared);
}
