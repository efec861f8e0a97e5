//! The `peal` program.

fn main() -> std::process::ExitCode {
    peal_cli::main(std::env::args_os()).into()
}
