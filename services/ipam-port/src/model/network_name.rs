//! How a namespace's networks are named in Neutron.

use kuryr_proto::ObjectName;

/// The name of a network and its subnets in Neutron. That of a namespace's first is the original's.
#[derive(Clone, Debug, PartialEq)]
pub struct NetworkName {
    pub namespace_uid: String,
    pub record: ObjectName,
}

impl NetworkName {
    /// With a UID and a namespace, this fits Neutron's 255 characters.
    pub const LONGEST_RECORD_NAME: usize = 150;

    pub fn parse(name: &str) -> Option<Self> {
        let (uid, rest) = name.split_once('/').filter(|(uid, _)| uid.len() == 36)?;
        let (namespace, record) = rest.split_once('/').unwrap_or((rest, rest));
        Some(Self { namespace_uid: uid.to_owned(), record: ObjectName::new(namespace, record) })
    }
}

impl std::fmt::Display for NetworkName {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self.record.name == self.record.namespace {
            true => write!(f, "{}/{}", self.namespace_uid, self.record.name),
            false => write!(f, "{}/{}", self.namespace_uid, self.record),
        }
    }
}
