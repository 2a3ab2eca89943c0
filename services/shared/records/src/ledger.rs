//! KuryrNode: the ledger of one node's ports.

use std::{
    net::IpAddr,
    ops::{Deref, DerefMut},
    sync::Arc,
};

use ipnet::IpNet;
use jiff::Timestamp;
use kube::CustomResource;
use kuryr_proto::ObjectName;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    Unreadable,
    binding::{Binding, Host, Kind},
    is_default,
};

/// The newest format that this release reads.
pub const FORMAT: u32 = 2;

/// The Neutron ports of one node. Only ipam-port writes it.
#[derive(Clone, Debug, PartialEq, CustomResource, Serialize, Deserialize, JsonSchema)]
#[kube(group = "openstack.org", version = "v1", kind = "KuryrNode", shortname = "knode")]
#[kube(status = "Counts", doc = "The ledger of one node's Neutron ports.")]
#[kube(printcolumn = r#"{"name": "Held", "type": "integer", "jsonPath": ".status.held"}"#)]
#[kube(printcolumn = r#"{"name": "Idle", "type": "integer", "jsonPath": ".status.idle"}"#)]
#[kube(printcolumn = r#"{"name": "In-transit", "type": "integer", "jsonPath": ".status.inTransit"}"#)]
#[kube(printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#)]
pub struct Ledger {
    /// A release leaves alone a ledger whose format is newer than its own.
    pub format: u32,
    /// The subnets of the ports' addresses.
    #[serde(default)]
    pub subnets: Vec<Subnet>,
    #[serde(default)]
    pub ports: Vec<Port>,
    /// The node's VIF driver, if a label chooses it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub driver: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub host: Option<Host>,
    /// The node's forwarding addresses, if `host` has none: allowed address pairs of the port that it came with.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(with = "Vec<String>")]
    pub forwarding: Vec<IpAddr>,
    /// The addresses of a VM's own ports. Its Node can lack them, or list its pods' too.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(with = "Vec<String>")]
    pub addresses: Vec<IpAddr>,
}

/// The ports by state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Counts {
    /// Held or kept.
    pub held: u32,
    pub idle: u32,
    /// Changing, cooling or deleting.
    pub in_transit: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Subnet {
    pub id: String,
    pub network_id: String,
    #[serde(default)]
    pub network_name: String,
    /// 0 if Neutron reports none.
    pub mtu: u32,
    #[schemars(with = "String")]
    pub cidr: IpNet,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub gateway: Option<IpAddr>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "Vec<String>")]
    pub dns: Vec<IpAddr>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub routes: Vec<Route>,
    /// This and what follows let pods start from the pool after a restart, with Neutron down.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub project: String,
    /// The UID of the namespace for which it was taken from the pool.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub namespace: String,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub external: bool,
    /// The addresses in its allocation pools.
    #[serde(default, skip_serializing_if = "is_default")]
    pub size: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Route {
    #[schemars(with = "String")]
    pub destination: IpNet,
    /// Absent for a destination on the link.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub gateway: Option<IpAddr>,
}

// Versions of a ledger share the ports that they have in common, so those cost next to nothing to copy, compare or drop.
// Borrowing one mutably copies it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct Port(Arc<PortFields>);

impl Deref for Port {
    type Target = PortFields;

    fn deref(&self) -> &PortFields {
        &self.0
    }
}

impl DerefMut for Port {
    fn deref_mut(&mut self) -> &mut PortFields {
        Arc::make_mut(&mut self.0)
    }
}

impl From<PortFields> for Port {
    fn from(fields: PortFields) -> Self {
        Self(Arc::new(fields))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PortFields {
    pub id: String,
    pub mac: String,
    pub addresses: Vec<Address>,
    pub project: String,
    /// Security group IDs, sorted.
    #[serde(default)]
    pub groups: Arc<[String]>,
    pub binding: Arc<Binding>,
    pub state: State,
    /// Present exactly while the port is held.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub holder: Option<Holder>,
    /// Neutron has reported ACTIVE since the port was last plugged; not tracked on a node that runs OVN.
    /// For MACVLAN: the VM's port has its address pair.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub active: bool,
    /// When the state began.
    #[schemars(with = "String")]
    pub since: Timestamp,
    /// The port's name in Neutron.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub name: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub qos_policy: String,
    /// Made for one pod, and never put into the pool.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub bespoke: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub keep: Option<Box<Keep>>,
    /// Written before it is attached, and removed after it is detached.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub floating: Option<Floating>,
    /// The ledger was lost or restored. If the port cools, a running pod may yet turn out to have it. If it is held, it
    /// has a group that is not its pod's, and enters no new sandbox.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub recovered: bool,
    /// It is held, and enters no sandbox until the rules of its pod's peers name it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub unadmitted: bool,
}

/// The member of a StatefulSet that a port stays with.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Keep {
    pub namespace: String,
    pub stateful_set: String,
    pub ordinal: u32,
    /// The node to whose ledger the port is passing. This one will not use it again.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub moving_to: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Floating {
    /// Absent for an address that Kuryr allocates.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub named: Option<IpAddr>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub attached: Option<IpAddr>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub struct Address {
    pub subnet: String,
    #[schemars(with = "String")]
    pub ip: IpAddr,
}

// Idle or Kept → Held or Changing → Cooling → Idle or Kept, and any but Held → Deleting.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum State {
    Idle,
    Changing,
    Held,
    Cooling,
    Deleting,
    Kept,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Holder {
    pub namespace: String,
    pub name: String,
    /// The UID in the pod's CNI calls: for a static pod, not that of its mirror.
    pub uid: String,
    #[serde(default, rename = "static", skip_serializing_if = "std::ops::Not::not")]
    pub is_static: bool,
    /// Absent for the main interface.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub interface: String,
    /// The namespace/name of an extra interface's definition.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub attachment: String,
}

impl Default for Ledger {
    fn default() -> Self {
        Self {
            format: 1,
            subnets: Vec::new(),
            ports: Vec::new(),
            driver: String::new(),
            host: None,
            forwarding: Vec::new(),
            addresses: Vec::new(),
        }
    }
}

impl Ledger {
    /// Reads a record's spec. What is returned is safe to act on and to write back whole.
    pub fn read(spec: &serde_json::Value) -> Result<Self, Unreadable> {
        Self::check_format(spec["format"].as_u64().unwrap_or(0))?;
        Self::deserialize(spec).map_err(|error| Unreadable(error.to_string()))?.checked()
    }

    /// As `read`. Each pod's start passes here, so only what cannot be read at once goes by way of a `Value`.
    pub fn from_json(spec: &str) -> Result<Self, Unreadable> {
        match serde_json::from_str::<Self>(spec) {
            Ok(ledger) => ledger.checked(),
            Err(_) => Self::read(&serde_json::from_str(spec).unwrap_or_default()),
        }
    }

    fn check_format(format: u64) -> Result<(), Unreadable> {
        let why = || Unreadable(format!("it has format {format}, and this release reads up to {FORMAT}"));
        if format > FORMAT.into() { Err(why()) } else { Ok(()) }
    }

    /// The oldest format that can hold it, so that a release stays able to follow one that used nothing new.
    pub fn least_format(&self) -> u32 {
        let only_veths = self.ports.iter().all(|port| port.binding.kind == Kind::Veth);
        if only_veths && self.host.is_none() && self.driver.is_empty() { 1 } else { 2 }
    }

    /// Whether there is nothing to store.
    pub fn is_empty(&self) -> bool {
        self.ports.is_empty()
            && self.host.is_none()
            && self.driver.is_empty()
            && self.forwarding.is_empty()
            && self.addresses.is_empty()
    }

    pub(crate) fn checked(self) -> Result<Self, Unreadable> {
        Self::check_format(self.format.into())?;
        // An ID becomes part of link names and URLs.
        let is_id = |id: &str| id.len() >= 11 && id.bytes().all(|b| b.is_ascii_hexdigit() || b == b'-');
        if let Some(host) = self.host.as_ref().filter(|host| !is_id(&host.port_id)) {
            return Err(Unreadable(format!("the host's port {:?} has an ID that is no UUID", host.port_id)));
        }
        let mut ids = std::collections::HashSet::with_capacity(self.ports.len());
        for port in &self.ports {
            let fault = if !is_id(&port.id) {
                "has an ID that is no UUID"
            } else if !ids.insert(&port.id) {
                "is listed twice"
            } else if port.holder.is_some() != (port.state == State::Held) {
                "must have a holder exactly while it is Held"
            } else if port.addresses.iter().any(|address| self.subnet(&address.subnet).is_none()) {
                "has an address on a subnet that is not listed"
            } else {
                continue;
            };
            return Err(Unreadable(format!("port {:?} {fault}", port.id)));
        }
        Ok(self)
    }

    /// For one that is kept in memory. Most ports are like a few others, and decoding leaves spare room.
    pub(crate) fn compacted(mut self) -> Self {
        fn twin<T: Eq + ?Sized>(own: &Arc<T>, known: &mut Vec<Arc<T>>) -> Arc<T> {
            let same = known.iter().rev().take(8).find(|other| *other == own).cloned();
            same.unwrap_or_else(|| known.push_mut(own.clone()).clone())
        }
        let (mut groups, mut bindings) = (Vec::new(), Vec::new());
        self.ports.shrink_to_fit();
        // One that an earlier version has too has been through this.
        for port in &mut self.ports {
            let twins = (twin(&port.groups, &mut groups), twin(&port.binding, &mut bindings));
            if let Some(port) = Arc::get_mut(&mut port.0) {
                (port.groups, port.binding) = twins;
                port.addresses.shrink_to_fit();
            }
        }
        self
    }

    pub fn port(&self, id: &str) -> Option<&Port> {
        self.ports.iter().find(|port| port.id == id)
    }

    /// The ports of a pod: the main one first, then by their interfaces' names. All are given in one write.
    pub fn held_by(&self, pod: &ObjectName, uid: &str) -> Vec<&Port> {
        let own = |holder: &Holder| {
            holder.uid == uid && holder.name == pod.name && holder.namespace == pod.namespace
        };
        let mut ports: Vec<_> =
            self.ports.iter().filter(|port| port.holder.as_ref().is_some_and(own)).collect();
        ports.sort_by_key(|port| port.interface());
        ports
    }

    pub fn subnet(&self, id: &str) -> Option<&Subnet> {
        self.subnets.iter().find(|subnet| subnet.id == id)
    }

    /// Each address of a port, with its subnet.
    pub fn addresses<'a>(&'a self, port: &'a Port) -> impl Iterator<Item = (IpAddr, &'a Subnet)> {
        port.addresses.iter().filter_map(|address| Some((address.ip, self.subnet(&address.subnet)?)))
    }

    pub fn counts(&self) -> Counts {
        let mut counts = Counts::default();
        for port in &self.ports {
            match port.state {
                State::Held | State::Kept => counts.held += 1,
                State::Idle => counts.idle += 1,
                State::Changing | State::Cooling | State::Deleting => counts.in_transit += 1,
            }
        }
        counts
    }
}

impl Subnet {
    /// If so, a namespace may have taken it since this was read.
    pub fn is_spare(&self) -> bool {
        self.namespace == crate::network::SPARE_UID
    }
}

impl Holder {
    pub fn pod(&self) -> ObjectName {
        ObjectName::new(&self.namespace, &self.name)
    }
}

impl Keep {
    pub fn pod(&self) -> ObjectName {
        ObjectName::new(&self.namespace, &format!("{}-{}", self.stateful_set, self.ordinal))
    }
}

impl PortFields {
    /// An entry with nothing known of it but its ID.
    pub fn idle(id: String, since: Timestamp) -> Self {
        Self {
            id,
            mac: String::new(),
            addresses: Vec::new(),
            project: String::new(),
            groups: Arc::default(),
            binding: Arc::default(),
            state: State::Idle,
            holder: None,
            active: false,
            since,
            name: String::new(),
            qos_policy: String::new(),
            bespoke: false,
            keep: None,
            floating: None,
            recovered: false,
            unadmitted: false,
        }
    }

    /// Empty unless the port is a pod's extra interface.
    pub fn interface(&self) -> &str {
        self.holder.as_ref().map_or("", |holder| &holder.interface)
    }

    pub fn is_held_by(&self, uid: &str) -> bool {
        self.holder.as_ref().is_some_and(|holder| holder.uid == uid)
    }
}

/// The name that Neutron's agents expect of one of a port's links: `tap`, `qbr`, `qvb` or `qvo`, then the ID's start.
pub fn link_name(prefix: &str, port_id: &str) -> String {
    prefix.chars().chain(port_id.chars().take(11)).collect()
}

/// Whether a pod's interface can have this name, which also becomes part of paths under /proc/sys.
pub fn is_link_name(name: &str) -> bool {
    let plain = name.bytes().all(|byte| byte.is_ascii_graphic() && !b"/:%".contains(&byte));
    plain && (1..16).contains(&name.len()) && ![".", "..", "all", "default"].contains(&name)
}
