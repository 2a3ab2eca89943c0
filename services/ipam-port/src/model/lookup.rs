//! What must be learnt from Neutron before a user's choice can be granted.

use std::{fmt, net::IpAddr};

use kuryr_records::ledger::{Address, Subnet};

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Lookup {
    /// By its ID.
    Subnet(String),
    /// `name` may be an ID, and is then looked for in every project.
    Group { project: String, name: String },
    /// In any project.
    FloatingIp(IpAddr),
    /// Asking claims the address for the namespace, if no other has it.
    Claim { address: Address, namespace: String, uid: String },
    /// Asking makes the policy if there is none.
    QosPolicy { project: String, limits: Bandwidth },
}

/// In kilobits a second.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Bandwidth {
    pub ingress: Option<u32>,
    pub egress: Option<u32>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Answer {
    Subnet(Subnet),
    Resource(Resource),
    /// The fixed address is the asker's. If not, why.
    Claim(Result<(), String>),
    Missing,
    Failed(String),
}

impl Answer {
    pub fn is_spare(&self) -> bool {
        matches!(self, Self::Subnet(subnet) if subnet.is_spare())
    }
}

/// A security group, floating IP or QoS policy.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Resource {
    pub id: String,
    pub project: String,
    /// Some Kuryr made it for a purpose of its own.
    pub managed: bool,
    /// The port that a floating IP leads to.
    pub port: Option<String>,
    pub tags: Vec<String>,
    /// A rule names the group as its remote.
    pub is_trusted: bool,
}

impl fmt::Display for Lookup {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Subnet(id) => write!(f, "the subnet {id:?}"),
            Self::Group { name, .. } => write!(f, "the security group {name:?}"),
            Self::Claim { address, .. } => write!(f, "the address {}", address.ip),
            Self::FloatingIp(address) => write!(f, "the floating IP {address}"),
            Self::QosPolicy { project, .. } => write!(f, "a QoS policy of the project {project}"),
        }
    }
}
