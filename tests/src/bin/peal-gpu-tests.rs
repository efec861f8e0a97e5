//! The conformance suite on a GPU. It reads its kernels from the folder that `PEAL_TEST_PTX_DIR` names.

use peal_tests::{CountingAllocator, Device, cases};

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

fn main() -> std::process::ExitCode {
    peal_tests::main(Device::Gpu, cases::promises().chain(cases::allocation()))
}
