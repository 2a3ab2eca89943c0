//! `kuryr`: every service and the operator's commands, in one program.

mod cli;
mod commands;
mod distribution;
mod installation;
mod inventory;
mod kube_proxy;
mod node_groups;
mod node_local_dns;
mod operator;
mod parts;
mod platform;
mod pods;
mod snapshot;
mod terminal;
mod waits;
mod way;

use std::process::ExitCode;

fn main() -> ExitCode {
    platform::use_built_in_name_services();
    let command = cli::parse(std::env::args_os());
    let failure = command.code_of_errors();
    commands::run(command).unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::from(failure)
    })
}
