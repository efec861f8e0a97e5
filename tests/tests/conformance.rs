//! The conformance suite on CPU ranks.

fn main() -> std::process::ExitCode {
    peal_tests::main(peal_tests::Device::Cpu, peal_tests::cases::promises())
}
