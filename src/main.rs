//! The `soprof` command.

fn main() -> std::process::ExitCode {
    soprof::main()
}
