//! The fast path allocates nothing, on CPU ranks.

#[global_allocator]
static ALLOCATOR: peal_tests::CountingAllocator = peal_tests::CountingAllocator;

fn main() -> std::process::ExitCode {
    peal_tests::main(peal_tests::Device::Cpu, peal_tests::cases::allocation())
}
