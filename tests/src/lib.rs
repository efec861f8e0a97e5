//! The conformance suite: peal's promises, checked on every path, on CPU ranks and on a GPU.
//!
//! A case is a function of a fixture, and is named `device::fixture::promise::case`. It drives ranks that live in
//! workers, which are this program run again, so it reads the same whether they share a process or a network. A worker
//! that hangs, crashes or fails a case is killed, and later cases get a new one.
//!
//! To add a path, add a row to `fixture::SETUPS`.

mod allocator;
pub mod cases;
mod fixture;
mod launch;
mod program;
mod protocol;
mod rank;
mod site;
mod worker;

use std::cell::Cell;
use std::panic::catch_unwind;
use std::process::ExitCode;
use std::sync::LazyLock;

pub use allocator::CountingAllocator;
pub use fixture::Device;
use fixture::{Fixture, SETUPS};
use libtest_mimic::{Arguments, Trial};

static WHY_NO_GPU: LazyLock<Option<String>> = LazyLock::new(fixture::why_no_gpu);

thread_local!(static PANIC: Cell<String> = const { Cell::new(String::new()) });

/// Runs the cases that the command line selects, with libtest's options; or serves as a worker.
pub fn main(device: Device, cases: impl Iterator<Item = &'static cases::Case>) -> ExitCode {
    if std::env::args().nth(1).as_deref() == Some(worker::ARGUMENT) {
        worker::serve();
    }
    let mut arguments = Arguments::from_args();
    // Kernels of two cases would block each other's frees.
    if device == Device::Gpu {
        arguments.test_threads = Some(1);
    }
    // Failures are listed at the end, and this puts each one's place in the source there too.
    std::panic::set_hook(Box::new(move |panic| {
        // A run on a GPU may be cut short before its end.
        if device == Device::Gpu {
            eprintln!("{panic}");
        }
        PANIC.set(panic.to_string());
    }));
    let cases: Vec<_> = cases.collect();
    let mut trials = Vec::new();
    for setup in SETUPS.iter().filter(|setup| setup.runs_on(device)) {
        for &case in cases.iter().filter(|case| (case.applies)(device, setup)) {
            let name = format!("{}::{}::{}", device.name(), setup.name, case.name());
            trials.push(Trial::test(name.clone(), move || {
                match device {
                    Device::Gpu if let Some(why) = &*WHY_NO_GPU => println!("SKIP[hardware] {name}: {why}"),
                    _ if let Some(why) = setup.why_unavailable() => println!("SKIP {name}: {why}"),
                    _ => {
                        return catch_unwind(|| Fixture::run(device, setup, case.run)).map_err(|_| PANIC.take().into());
                    }
                }
                Ok(())
            }));
        }
    }
    libtest_mimic::run(&arguments, trials).exit_code()
}
