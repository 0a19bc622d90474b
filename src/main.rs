//! The `solocron` program.

fn main() -> std::process::ExitCode {
    solocron::cli::main()
}
