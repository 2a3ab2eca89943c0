//! `kuryr`: every service and the operator's commands, in one program.

mod cli;
mod commands;
mod estate;
mod operator;
mod snapshot;
mod terminal;
mod waits;

use std::process::ExitCode;

fn main() -> ExitCode {
    use_built_in_name_services();
    let command = cli::parse(std::env::args_os());
    let failure = command.code_of_errors();
    commands::run(command).unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::from(failure)
    })
}

/// A static program can crash on loading the host's NSS modules, which belong to another glibc.
#[allow(unsafe_code)]
fn use_built_in_name_services() {
    #[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
    {
        use std::ffi::{c_char, c_int};
        unsafe extern "C" {
            fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
        }
        // SAFETY: both arguments are static C strings, and no other thread runs yet.
        unsafe { __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr()) };
    }
}
