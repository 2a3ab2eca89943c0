//! `cargo install` makes no links, so the program's other names are these small programs.

use std::{
    env,
    os::unix::process::CommandExt,
    process::{Command, ExitCode},
};

pub fn exec() -> ExitCode {
    let kuryr = env::current_exe().unwrap_or_default().with_file_name("kuryr");
    let error = Command::new(&kuryr).arg0(env!("CARGO_BIN_NAME")).args(env::args_os().skip(1)).exec();
    eprintln!("error: cannot run {}: {error}", kuryr.display());
    ExitCode::FAILURE
}
