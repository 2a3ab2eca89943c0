#[path = "../alias.rs"]
mod alias;

fn main() -> std::process::ExitCode {
    alias::exec()
}
