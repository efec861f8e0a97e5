//! Loom models of the code that peal ships. They are in `tests/`, and empty unless built like this:
//!
//! ```sh
//! RUSTFLAGS="--cfg loom" cargo test --release -p loom-tests --target-dir target/loom
//! ```
//!
//! A model that cannot fail shows nothing, so [`models!`] also runs each with one operation of the shipped code
//! broken, and asserts that loom objects.
#![cfg(loom)]

use std::env;
use std::path::Path;
use std::process::{self, Command};
use std::rc::Rc;

pub use peal_device::internals::sys::model::Fault;
use peal_device::internals::sys::model::{self, Injection};

/// What loom says of a data race.
pub const RACE: &str = "Causality violation";

/// How far a search goes.
#[derive(Clone, Copy)]
pub struct Bounds {
    /// How often a thread that could go on is switched out.
    pub preemptions: usize,
    /// After this many fruitless polls, an execution follows one fair schedule to its end.
    pub pauses: u64,
}

impl Bounds {
    /// Runs `body` under every schedule and every weak read within the bounds.
    pub fn check(self, injection: Option<Injection>, body: fn()) {
        let mut builder = loom::model::Builder::new();
        builder.preemption_bound = Some(self.preemptions);
        builder.max_branches = 20_000;
        builder.check(move || {
            model::begin(injection, self.pauses);
            body();
        });
    }

    /// Asserts that with the fault `body` fails, with a message that holds one of `symptoms`, which `|` separates.
    ///
    /// Loom cannot unwind a thread that holds one of its locks, so the calling `test` runs again in a process of its
    /// own, which ends at the first panic.
    pub fn assert_caught(self, test: &str, injection: Injection, symptoms: &str, body: fn()) {
        const IN_CHILD: &str = "PEAL_LOOM_INJECT";
        const CAUGHT: i32 = 42;
        if env::var_os(IN_CHILD).is_some() {
            std::panic::set_hook(Box::new(|panic| {
                eprintln!("{panic}");
                process::exit(CAUGHT);
            }));
            return self.check(Some(injection), body);
        }
        let (_crate, test) = test.split_once("::").expect("a test's full path");
        let mut child = Command::new(env::current_exe().unwrap());
        let output = child.args(["--exact", test, "--nocapture"]).env(IN_CHILD, "1").output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(CAUGHT), "loom did not catch {injection:?} {message}");
        assert!(symptoms.split('|').any(|symptom| message.contains(symptom)), "not {symptoms:?}, but {message}");
    }
}

/// Puts `fault` on the first line of `function` that holds `snippet`.
pub fn locate(fault: Fault, file: &'static str, function: &str, snippet: &str) -> Injection {
    let source = std::fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(file)).expect(file);
    let declares = |line: &str| ['(', '<'].iter().any(|next| line.contains(&format!("fn {function}{next}")));
    let mut inside = false;
    let found = source.lines().zip(1..).find(|(line, _)| {
        inside = if line.contains("fn ") { declares(line) } else { inside };
        inside && line.contains(snippet)
    });
    let (_, line) = found.unwrap_or_else(|| panic!("`{function}` in {file} has no `{snippet}` any more"));
    Injection { fault, file, line }
}

/// Runs each of `threads` on `shared`, the first on the caller's own thread, and waits for them all.
pub fn together<T: 'static>(shared: &Rc<T>, threads: &[fn(&T)]) {
    let spawn = |&thread: &fn(&T)| {
        let shared = shared.clone();
        loom::thread::spawn(move || thread(&shared))
    };
    let others: Vec<_> = threads[1..].iter().map(spawn).collect();
    threads[0](shared);
    others.into_iter().for_each(|other| other.join().unwrap());
}

/// For each model, given as `function(preemptions, pauses)`, declares a test that it holds, and a test for each fault
/// that it must catch: `name: Fault(file, function, snippet) => symptom`.
#[macro_export]
macro_rules! models {
    ($($model:ident($preemptions:expr, $pauses:expr) {
        $($name:ident: $fault:ident($($site:expr),+) => $symptom:expr,)*
    })+) => {$(
        mod $model {
            use super::*;

            const BOUNDS: $crate::Bounds = $crate::Bounds { preemptions: $preemptions, pauses: $pauses };

            #[test]
            fn holds() {
                BOUNDS.check(None, $model);
            }

            $(
                #[test]
                fn $name() {
                    let test = concat!(module_path!(), "::", stringify!($name));
                    BOUNDS.assert_caught(test, $crate::locate($crate::Fault::$fault, $($site),+), $symptom, $model);
                }
            )*
        }
    )+};
}
