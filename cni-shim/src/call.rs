//! Turns the runtime's environment and configuration into a request to the agent.

use std::{
    collections::BTreeMap,
    ffi::{OsStr, OsString},
    time::SystemTime,
};

use kuryr_proto::{AddRequest, AttachmentId, CheckRequest, DelRequest, GcRequest, StatusRequest};

use crate::{
    config::Config,
    error::{Code, Error},
    version::Version,
};

/// The kernel's limit, in bytes.
const MAX_IFNAME: usize = 15;

pub enum Command {
    Version,
    Forward(Verb),
}

/// A command that the agent carries out.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verb {
    Add,
    Del,
    Check,
    Gc,
    Status,
}

impl Verb {
    fn introduced_in(self) -> Version {
        match self {
            Self::Add | Self::Del => Version::V0_3_0,
            Self::Check => Version::V0_4_0,
            Self::Gc | Self::Status => Version::V1_1_0,
        }
    }
}

pub enum Call {
    Add(AddRequest),
    Del(DelRequest),
    Check(CheckRequest),
    Gc(GcRequest),
    Status(StatusRequest),
}

impl Call {
    pub fn new(verb: Verb, env: &Environment, config: &Config, started: SystemTime) -> Result<Self, Error> {
        let (version, needed) = (config.version()?, verb.introduced_in());
        if version < needed {
            let command = env.required("CNI_COMMAND")?;
            let message =
                format!("{command} needs cniVersion {} or later, not {}", needed.name(), version.name());
            return Err(Error::new(Code::IncompatibleVersion, message));
        }
        Ok(match verb {
            Verb::Add => Self::Add(AddRequest {
                attachment: Some(env.attachment()?),
                network: config.network()?,
                netns: env.required("CNI_NETNS")?.to_owned(),
                pod_namespace: env.required_argument("K8S_POD_NAMESPACE")?.to_owned(),
                pod_name: env.required_argument("K8S_POD_NAME")?.to_owned(),
                pod_uid: env.argument("K8S_POD_UID")?.unwrap_or_default().to_owned(),
                shim_started_ns: unix_nanoseconds(started),
            }),
            Verb::Del => Self::Del(DelRequest { attachment: Some(env.attachment()?) }),
            Verb::Check => Self::Check(CheckRequest {
                attachment: Some(env.attachment()?),
                netns: env.required("CNI_NETNS")?.to_owned(),
            }),
            Verb::Gc => {
                Self::Gc(GcRequest { network: config.network()?, valid: config.valid_attachments()? })
            }
            Verb::Status => Self::Status(StatusRequest {}),
        })
    }
}

pub struct Environment(BTreeMap<OsString, OsString>);

impl Environment {
    pub fn new(variables: impl Iterator<Item = (OsString, OsString)>) -> Self {
        Self(variables.collect())
    }

    pub fn command(&self) -> Result<Command, Error> {
        let about = concat!(
            "this is Kuryr's CNI plugin ",
            env!("CARGO_PKG_VERSION"),
            ", which container runtimes call"
        );
        let verb = match self.required("CNI_COMMAND").map_err(|error| error.with_details(about))? {
            "VERSION" => return Ok(Command::Version),
            "ADD" => Verb::Add,
            "DEL" => Verb::Del,
            "CHECK" => Verb::Check,
            "GC" => Verb::Gc,
            "STATUS" => Verb::Status,
            other => {
                return Err(invalid(format!(
                    "CNI_COMMAND {other:?} is not ADD, DEL, CHECK, GC, STATUS or VERSION"
                )));
            }
        };
        Ok(Command::Forward(verb))
    }

    pub fn required(&self, name: &str) -> Result<&str, Error> {
        self.optional(name)?.ok_or_else(|| invalid(format!("{name} is not set")))
    }

    /// Runtimes set a variable that has no value to the empty string.
    fn optional(&self, name: &str) -> Result<Option<&str>, Error> {
        let value = self.0.get(OsStr::new(name)).filter(|value| !value.is_empty());
        value.map(|value| value.to_str().ok_or_else(|| invalid(format!("{name} is not UTF-8")))).transpose()
    }

    fn attachment(&self) -> Result<AttachmentId, Error> {
        let (container_id, ifname) = (self.required("CNI_CONTAINERID")?, self.required("CNI_IFNAME")?);
        if !is_container_id(container_id) {
            return Err(invalid(format!(
                "CNI_CONTAINERID {container_id:?} must be a letter or digit, then letters, digits, '_', '.' or '-'"
            )));
        }
        if !is_ifname(ifname) {
            return Err(invalid(format!(
                "CNI_IFNAME {ifname:?} must be a link name: up to {MAX_IFNAME} bytes, without '/', ':' or spaces"
            )));
        }
        Ok(AttachmentId { container_id: container_id.to_owned(), ifname: ifname.to_owned() })
    }

    /// Looks in `CNI_ARGS`, which is `KEY=value;KEY=value` and also holds keys for other plugins.
    fn argument(&self, key: &str) -> Result<Option<&str>, Error> {
        let mut pairs = self.optional("CNI_ARGS")?.unwrap_or_default().split(';');
        Ok(pairs.find_map(|pair| pair.strip_prefix(key)?.strip_prefix('=')).filter(|value| !value.is_empty()))
    }

    fn required_argument(&self, key: &str) -> Result<&str, Error> {
        self.argument(key)?
            .ok_or_else(|| invalid(format!("CNI_ARGS has no {key}, and Kuryr serves only pods")))
    }
}

fn invalid(message: String) -> Error {
    Error::new(Code::InvalidEnvironment, message)
}

fn is_container_id(id: &str) -> bool {
    id.starts_with(|c: char| c.is_ascii_alphanumeric())
        && id.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c))
}

fn is_ifname(name: &str) -> bool {
    name.len() <= MAX_IFNAME
        && !matches!(name, "." | "..")
        && !name.contains(|c: char| c.is_whitespace() || "/:".contains(c))
}

/// Zero if the clock is absurd: the time serves only tracing.
fn unix_nanoseconds(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_nanos().try_into().unwrap_or_default()
}
