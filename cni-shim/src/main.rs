//! The CNI plugin, which forwards each call to the node's agent.
//!
//! It runs for every pod, so it reads no file, starts no thread and links no TLS.

mod agent;
mod call;
mod config;
mod error;
mod loopback;
mod result;
mod version;

use std::{
    env,
    io::{self, Read, Write},
    process::ExitCode,
    time::SystemTime,
};

use serde_json::{Value, json};

use crate::{
    agent::Patience,
    call::{Call, Command, Environment, Verb},
    config::Config,
    error::{Code, Error},
    result::CniResult,
    version::Version,
};

fn main() -> ExitCode {
    let mut version = Version::LATEST;
    let (output, status) = match run(&mut version) {
        Ok(None) => return ExitCode::SUCCESS,
        Ok(Some(result)) => (result, ExitCode::SUCCESS),
        Err(error) => (error.to_json(version), ExitCode::FAILURE),
    };
    match writeln!(io::stdout(), "{output}") {
        Ok(()) => status,
        Err(_) => ExitCode::FAILURE,
    }
}

/// Sets `version` as soon as the configuration names it, so that errors are reported in it too.
fn run(version: &mut Version) -> Result<Option<Value>, Error> {
    let started = SystemTime::now();
    let environment = Environment::new(env::vars_os());
    // Before the input, for which someone who runs the program by hand would be left waiting.
    let command = environment.command()?;
    let mut input = Vec::new();
    io::stdin()
        .read_to_end(&mut input)
        .map_err(|error| Error::new(Code::Io, format!("cannot read the network configuration: {error}")))?;
    let Command::Forward(verb) = command else {
        return Ok(Some(supported_versions(&input)));
    };
    let config = Config::parse(&input)?;
    *version = config.version()?;
    if config.has_type(loopback::TYPE) {
        return loopback::run(verb, &environment, *version);
    }
    let call = Call::new(verb, &environment, &config, started)?;
    let previous = if verb == Verb::Add { config.previous_result()? } else { CniResult::default() };

    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .map_err(|error| Error::new(Code::Io, format!("cannot start the event loop: {error}")))?;
    let added = runtime
        .block_on(agent::forward(config.socket()?, call, Patience::of(verb)))
        .map_err(|error| if verb == Verb::Status { error.with_code(Code::NotAvailable) } else { error })?;
    added.map(|added| Ok(previous.extend(*version, environment.required("CNI_NETNS")?, added))).transpose()
}

/// A runtime asks in order to learn what to send, so no input is wrong.
fn supported_versions(input: &[u8]) -> Value {
    let input: Value = serde_json::from_slice(input).unwrap_or_default();
    json!({
        "cniVersion": input["cniVersion"].as_str().unwrap_or(Version::LATEST.name()),
        "supportedVersions": Version::ALL.map(Version::name),
    })
}
