//! What must hold for any input to a parser. `integration/fuzz` links this with libFuzzer.
#![allow(dead_code, reason = "the included modules have more than their parsers")]

#[path = "../../../services/ipam-port/src/desired/annotations.rs"]
mod annotations;
#[path = "../../../cni-shim/src/call.rs"]
mod call;
#[path = "../../../cni-shim/src/config.rs"]
mod config;
#[path = "../../../cni-shim/src/error.rs"]
mod error;
#[path = "../../../services/agent/src/system/ovsdb.rs"]
mod ovsdb;
#[path = "../../../cni-shim/src/result.rs"]
mod result;
#[path = "../../../services/agent/src/system/switch.rs"]
mod switch;
#[path = "../../../cni-shim/src/version.rs"]
mod version;
#[path = "../../../services/agent/src/index"]
mod index {
    pub mod wiring;
}

use std::{collections::BTreeSet, ffi::OsStr, os::unix::ffi::OsStrExt, sync::LazyLock, time::UNIX_EPOCH};

use kuryr_config::Config;
use kuryr_proto::AddResponse;
use serde_json::Value;
use tokio::io::{AsyncWriteExt, duplex, join, sink};

use crate::call::{Call, Command, Environment};

pub fn target(name: &str) -> fn(&[u8]) {
    match name {
        "kuryr-conf" => kuryr_conf,
        "annotations" => annotation,
        "cni" => cni_call,
        "ovsdb" => ovsdb_replies,
        other => panic!("there is no target {other:?}"),
    }
}

#[expect(unsafe_code, reason = "libFuzzer calls it")]
#[unsafe(no_mangle)]
unsafe extern "C" fn LLVMFuzzerTestOneInput(data: *const u8, length: usize) -> i32 {
    static TARGET: LazyLock<fn(&[u8])> =
        LazyLock::new(|| target(&std::env::var("KURYR_FUZZ").unwrap_or_default()));
    // SAFETY: libFuzzer gives `length` bytes, and never a null pointer.
    TARGET(unsafe { std::slice::from_raw_parts(data, length) });
    0
}

/// What is accepted reads back the same from `kuryr config`.
fn kuryr_conf(input: &[u8]) {
    let settings =
        |text: &str| Vec::from_iter(text.lines().filter(|it| !it.starts_with('#')).map(String::from));
    match Config::from_text(&String::from_utf8_lossy(input)) {
        Ok(config) => {
            let shown = config.effective();
            let again = Config::from_text(&shown).unwrap_or_else(|errors| panic!("{errors}"));
            assert_eq!(settings(&again.effective()), settings(&shown));
        }
        Err(errors) => assert!(!errors.to_string().is_empty()),
    }
}

fn annotation(input: &[u8]) {
    let text = &String::from_utf8_lossy(input);
    let has_one_of_each =
        |ips: &[std::net::IpAddr]| BTreeSet::from_iter(ips.iter().map(|it| it.is_ipv4())).len() == ips.len();
    assert!(
        annotations::names(text)
            .iter()
            .all(|names| names.len() <= 16 && names.iter().all(|it| it.len() < 256))
    );
    assert!(
        [None, Some(0), Some(2)]
            .iter()
            .flat_map(|at| annotations::fixed_ips(text, *at))
            .all(|it| has_one_of_each(&it))
    );
    assert!(annotations::floating_ip(text).iter().flatten().all(|ip| ip.is_ipv4()));
    assert!(annotations::bandwidth(text).iter().all(|kilobits| (1..=2_000_000_000).contains(kilobits)));
    let attachments = annotations::attachments(text, "own", "eth").unwrap_or_default();
    let links = BTreeSet::from_iter(attachments.iter().map(|it| it.interface.as_str()));
    assert!(links.len() == attachments.len() && links.len() <= 16);
    assert!(links.iter().all(|it| is_safe_name(it) && it.len() < 16 && !["eth0", "lo"].contains(it)));
    assert!(
        attachments.iter().all(|it| has_one_of_each(&it.ips) && it.mac.iter().all(|mac| mac.len() == 17))
    );
}

/// As the name of a file or of a link.
fn is_safe_name(name: &str) -> bool {
    !name.contains('/') && !["", ".", ".."].contains(&name)
}

/// The first line is the network configuration, and the others are the environment.
fn cni_call(input: &[u8]) {
    let mut lines = input.split(|byte| *byte == b'\n');
    let stdin = lines.next().unwrap_or_default();
    let variable = |line: &[u8]| {
        let mut parts = line.splitn(2, |byte| *byte == b'=').map(|it| OsStr::from_bytes(it).to_owned());
        parts.next().zip(parts.next())
    };
    let environment = Environment::new(lines.filter_map(variable));
    let read = || {
        let Command::Forward(verb) = environment.command()? else { return Ok(()) };
        let config = config::Config::parse(stdin)?;
        let attachment = match Call::new(verb, &environment, &config, UNIX_EPOCH)? {
            Call::Add(request) => request.attachment,
            Call::Del(request) => request.attachment,
            Call::Check(request) => request.attachment,
            Call::Gc(_) | Call::Status(_) => None,
        };
        assert!(attachment.iter().all(|it| is_safe_name(&it.container_id) && is_safe_name(&it.ifname)));
        assert!(config.socket()?.is_absolute());
        let version = config.version()?;
        let result = config.previous_result()?.extend(version, "/run/netns/a", AddResponse::default());
        assert_eq!(result["cniVersion"], version.name());
        Ok::<_, error::Error>(())
    };
    if let Err(error) = read() {
        assert!(error.to_json(version::Version::LATEST)["msg"].as_str().is_some_and(|it| !it.is_empty()));
    }
}

/// How the stream is cut into reads makes no difference.
fn ovsdb_replies(input: &[u8]) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().expect("a runtime");
    let hear = |piece: usize| {
        let (mut server, client) = duplex(piece);
        let (mut state, mut updates) = (switch::State::default(), Vec::<Value>::new());
        let (_caller, calls) = tokio::sync::mpsc::unbounded_channel();
        let listen = ovsdb::converse(join(client, sink()), Value::Null, calls, |tables| {
            state.update(tables, "node1");
            updates.push(tables.clone());
        });
        let _ =
            runtime.block_on(async { tokio::join!(listen, async move { server.write_all(input).await }) });
        updates
    };
    assert_eq!(hear(input.len() + 1), hear(input.len() / 7 + 1));
    if let Ok(results) = ovsdb::results(serde_json::from_slice(input).unwrap_or_default()) {
        assert!(results.iter().all(|it| it["error"].is_null()));
    }
}
