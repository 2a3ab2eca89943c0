//! Which sandbox has which port, on disk, so that DEL and CHECK need nothing but the node.

use std::{
    collections::HashMap,
    fs, io,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use kuryr_proto::AttachmentId;
use kuryr_records::binding::Kind;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::index::wiring::{Tag, Wiring};

/// The newest that this release reads. It writes the oldest that can hold an attachment.
const FORMAT: u32 = 2;
/// In place of a sandbox's ID, for the node's own port. No runtime's IDs have a slash.
pub const HOST: &str = "host/";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Attachment {
    pub format: u32,
    pub container_id: String,
    /// The runtime's name for the whole attachment, and the name of its main interface.
    pub ifname: String,
    /// The link's name, if the port is one of the pod's other interfaces.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub extra: Option<String>,
    /// The name in the CNI configuration.
    pub network: String,
    pub pod_uid: String,
    /// namespace/name
    pub pod: String,
    /// The version of the ledger that gave the pod this port.
    pub ledger_version: u64,
    pub wiring: Wiring,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub device: Option<Device>,
}

/// A PCI device that a pod has, as it was before.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Device {
    pub address: String,
    /// Empty for none.
    pub driver: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub function: Option<Function>,
}

/// What a card keeps for one of its virtual functions.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Function {
    pub mac: String,
    pub vlan: u32,
    pub spoof_check: Option<bool>,
}

fn least_format(container_id: &str, wiring: &Wiring) -> u32 {
    if wiring.kind == Kind::Veth && container_id != HOST { 1 } else { 2 }
}

impl Attachment {
    pub fn new(container_id: String, ifname: String, wiring: Wiring, ledger_version: u64) -> Self {
        let format = least_format(&container_id, &wiring);
        Self { format, container_id, ifname, ledger_version, wiring, ..Self::default() }
    }

    pub fn id(&self) -> AttachmentId {
        AttachmentId { container_id: self.container_id.clone(), ifname: self.ifname.clone() }
    }

    pub fn link_name(&self) -> &str {
        self.extra.as_ref().unwrap_or(&self.ifname)
    }

    pub fn is_hosts(&self) -> bool {
        self.container_id == HOST
    }

    /// Of the file that tells a pod about a port without a link.
    pub fn file_name(&self) -> String {
        format!("{}-{}", self.container_id, self.link_name())
    }

    pub fn device(&self) -> Result<&Device> {
        let port = &self.wiring.port_id;
        self.device.as_ref().with_context(|| format!("no device is recorded for the port {port}"))
    }

    /// Whether two ports need something that only one can have.
    pub fn contends_with(&self, other: &Self) -> bool {
        let vlan = |it: &Self| (it.wiring.kind == Kind::Vlan).then_some(it.wiring.vlan);
        let device = |it: &Self| it.device.as_ref().map(|device| device.address.clone());
        self.wiring.port_id != other.wiring.port_id
            && ((vlan(self).is_some() && vlan(self) == vlan(other))
                || (device(self).is_some() && device(self) == device(other))
                || (self.is_hosts() && other.is_hosts()))
    }
}

/// One file for each port that is in a sandbox, so no port can be recorded in two.
pub struct Attachments {
    dir: PathBuf,
    by_port: Mutex<HashMap<Tag, Attachment>>,
}

impl Attachments {
    pub fn open(dir: PathBuf) -> Result<Self> {
        let unusable = || format!("cannot use {}; run as root, or set [DEFAULT] state_dir", dir.display());
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&dir).with_context(unusable)?;
        let mut by_port = HashMap::new();
        for entry in fs::read_dir(&dir).with_context(unusable)? {
            let path = entry?.path();
            let unreadable = || format!("cannot read {}", path.display());
            if path.extension().is_some_and(|extension| extension == "json")
                && let Some(attachment) = read(&path).with_context(unreadable)?
            {
                by_port.insert(attachment.wiring.tag(), attachment);
            }
        }
        Ok(Self { dir, by_port: Mutex::new(by_port) })
    }

    pub fn all(&self) -> Vec<Attachment> {
        self.by_port.lock().values().cloned().collect()
    }

    pub fn of_port(&self, tag: &Tag) -> Option<Attachment> {
        self.by_port.lock().get(tag).cloned()
    }

    /// One for each of the sandbox's ports.
    pub fn find(&self, id: &AttachmentId) -> Vec<Attachment> {
        let own = |each: &&Attachment| each.container_id == id.container_id && each.ifname == id.ifname;
        self.by_port.lock().values().filter(own).cloned().collect()
    }

    /// There is no sync: a crash of the node ends every sandbox too.
    pub fn save(&self, attachment: Attachment) -> Result<()> {
        let (tag, text) = (attachment.wiring.tag(), serde_json::to_vec_pretty(&attachment)?);
        let (path, part) = (self.path(&tag), self.dir.join(format!("{tag}.part")));
        let written = fs::write(&part, text).and_then(|()| fs::rename(part, &path));
        written.with_context(|| format!("cannot write {}", path.display()))?;
        self.by_port.lock().insert(tag, attachment);
        Ok(())
    }

    pub fn remove(&self, tag: &Tag) -> Result<()> {
        match fs::remove_file(self.path(tag)) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                return Err(error).with_context(|| format!("cannot remove {}", self.path(tag).display()));
            }
            _ => self.by_port.lock().remove(tag),
        };
        Ok(())
    }

    fn path(&self, tag: &Tag) -> PathBuf {
        self.dir.join(format!("{tag}.json"))
    }
}

/// A damaged file, as a power cut leaves, is set aside. Its port is still cleaned up by the ledger.
fn read(path: &Path) -> Result<Option<Attachment>> {
    let value = serde_json::from_slice::<serde_json::Value>(&fs::read(path)?);
    let format = value.as_ref().ok().and_then(|value| value["format"].as_u64());
    if let Some(format) = format.filter(|format| *format > FORMAT.into()) {
        bail!(
            "a later release wrote it, in format {format}; run that release, or drain the node and remove the file"
        );
    }
    match value.and_then(serde_json::from_value) {
        Ok(attachment) => Ok(Some(attachment)),
        Err(error) => {
            tracing::warn!("setting {} aside: {error}", path.display());
            fs::rename(path, path.with_extension("damaged"))?;
            Ok(None)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FORMAT_1: &str = include_str!("../../tests/fixtures/attachment-1.json");
    const FORMAT_2: &str = include_str!("../../tests/fixtures/attachment-2.json");

    #[test]
    fn each_format_opens_whole_and_survives_a_restart_until_it_is_removed() {
        for text in [FORMAT_1, FORMAT_2] {
            let dir = tempfile::tempdir().unwrap();
            let open = || Attachments::open(dir.path().into()).unwrap();
            let attachment: Attachment = serde_json::from_str(text).unwrap();
            assert_eq!(serde_json::to_string_pretty(&attachment).unwrap(), text.trim_end());
            assert_eq!(least_format(&attachment.container_id, &attachment.wiring), attachment.format);
            open().save(attachment.clone()).unwrap();
            assert_eq!(open().find(&attachment.id()), std::slice::from_ref(&attachment));
            open().remove(&attachment.wiring.tag()).unwrap();
            assert_eq!(open().all(), []);
        }
    }

    #[test]
    fn ports_contend_for_a_subport_s_vlan_or_a_device_but_share_a_provider_s_vlan() {
        let port = |id: &str, kind, device: Option<&str>| {
            let mut port: Attachment = serde_json::from_str(FORMAT_2).unwrap();
            (port.wiring.port_id, port.wiring.kind) = (id.into(), kind);
            port.device =
                port.device.zip(device).map(|(old, address)| Device { address: address.into(), ..old });
            port
        };
        let (subport, function) = (port("a", Kind::Vlan, None), port("a", Kind::Sriov, Some("x")));
        assert!(subport.contends_with(&port("b", Kind::Vlan, None)) && !subport.contends_with(&subport));
        assert!(function.contends_with(&port("b", Kind::Sriov, Some("x"))));
        assert!(![subport, function].iter().any(|it| it.contends_with(&port("b", Kind::Sriov, Some("y")))));
    }

    #[test]
    fn a_torn_file_is_set_aside_and_a_newer_format_is_refused() {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("torn.json"), &FORMAT_1[..40]).unwrap();
        assert_eq!(Attachments::open(dir.path().into()).unwrap().all(), []);
        assert!(dir.path().join("torn.damaged").exists());
        fs::write(dir.path().join("new.json"), r#"{"format": 3}"#).unwrap();
        assert!(format!("{:#}", Attachments::open(dir.path().into()).err().unwrap()).contains("format 3"));
    }
}
