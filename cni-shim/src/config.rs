//! The network configuration, which the runtime sends on standard input.

use std::path::Path;

use kuryr_proto::{AGENT_SOCKET, AttachmentId};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::{
    error::{Code, Error},
    result::CniResult,
    version::Version,
};

const VALID_ATTACHMENTS: &str = "cni.dev/valid-attachments";

/// A key is decoded only by the calls that use it, so that one meant for ADD never blocks a DEL.
/// Unknown keys pass, among them `kuryr_conf` and `debug`, which the original's files have.
pub struct Config {
    keys: Map<String, Value>,
}

impl Config {
    pub fn parse(input: &[u8]) -> Result<Self, Error> {
        serde_json::from_slice(input).map(|keys| Self { keys }).map_err(|error| {
            Error::new(Code::Undecodable, format!("the network configuration is not a JSON object: {error}"))
        })
    }

    pub fn version(&self) -> Result<Version, Error> {
        // The specification reads a missing version as its first.
        let name = self.get("cniVersion")?.unwrap_or("0.1.0");
        Version::ALL.into_iter().find(|version| version.name() == name).ok_or_else(|| {
            let supported = Version::ALL.map(Version::name).join(", ");
            Error::new(Code::IncompatibleVersion, format!("cniVersion {name:?} is not one of {supported}"))
        })
    }

    pub fn has_type(&self, name: &str) -> bool {
        self.keys.get("type").is_some_and(|it| it == name)
    }

    pub fn network(&self) -> Result<String, Error> {
        self.get("name")?.filter(|name: &String| !name.is_empty()).ok_or_else(|| missing("name"))
    }

    pub fn socket(&self) -> Result<&Path, Error> {
        let socket = Path::new(self.get("kuryr_socket")?.unwrap_or(AGENT_SOCKET));
        if socket.is_relative() {
            let message = format!("kuryr_socket must be an absolute path, not {socket:?}");
            return Err(Error::new(Code::InvalidConfig, message));
        }
        Ok(socket)
    }

    /// What the plugins before this one in the chain have made.
    pub fn previous_result(&self) -> Result<CniResult, Error> {
        Ok(self.get("prevResult").map_err(|error| error.with_code(Code::Undecodable))?.unwrap_or_default())
    }

    /// What GC must keep. Go writes an empty list as `null`, but no key at all is an error: to take
    /// that for an empty list would unplug every pod.
    pub fn valid_attachments(&self) -> Result<Vec<AttachmentId>, Error> {
        #[derive(Deserialize)]
        struct Attachment {
            #[serde(rename = "containerID")]
            container_id: String,
            ifname: String,
        }

        if !self.keys.contains_key(VALID_ATTACHMENTS) {
            return Err(missing(VALID_ATTACHMENTS));
        }
        let valid: Vec<Attachment> = self.get(VALID_ATTACHMENTS)?.unwrap_or_default();
        Ok(valid
            .into_iter()
            .map(|it| AttachmentId { container_id: it.container_id, ifname: it.ifname })
            .collect())
    }

    fn get<'a, T: Deserialize<'a>>(&'a self, key: &str) -> Result<Option<T>, Error> {
        self.keys.get(key).map_or(Ok(None), Option::deserialize).map_err(|error| {
            Error::new(Code::InvalidConfig, format!("{key} in the network configuration: {error}"))
        })
    }
}

fn missing(key: &str) -> Error {
    Error::new(Code::InvalidConfig, format!("the network configuration has no {key}"))
}
