//! How a port reaches its node, and the port that a node has for itself. Both are parts of the ledger.

use std::net::IpAddr;

use ipnet::IpNet;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::is_default;

/// The link of the port that a node has for itself.
pub const HOST_LINK: &str = "kuryr0";

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Binding {
    /// Empty for the node's ovs_bridge.
    pub bridge: String,
    /// A Linux bridge stands between the switch and the pod, or its VM. No group filters a subport then.
    pub hybrid: bool,
    /// OVN serves the port, and tells the node when its flows are in place.
    pub ovn: bool,
    pub port_filter: bool,
    /// Absent for a veth on the node's Open vSwitch.
    #[serde(skip_serializing_if = "is_default")]
    pub kind: Kind,
    /// Of a subport or a virtual function.
    #[serde(skip_serializing_if = "is_default")]
    pub vlan: u16,
    /// The ID of the trunk, of the VM's port or of the server that it hangs on.
    #[serde(skip_serializing_if = "is_default")]
    pub carrier: String,
    /// That of the VM's own port.
    #[serde(skip_serializing_if = "is_default")]
    pub parent_mac: String,
    /// The switch listens on the vhost-user socket, and the pod connects.
    #[serde(skip_serializing_if = "is_default")]
    pub vhost_client: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub physnet: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Kind {
    #[default]
    Veth,
    VhostUser,
    Vlan,
    Macvlan,
    Dpdk,
    Sriov,
}

impl Kind {
    pub fn is_on_switch(self) -> bool {
        matches!(self, Self::Veth | Self::VhostUser)
    }

    pub fn is_nested(self) -> bool {
        matches!(self, Self::Vlan | Self::Macvlan | Self::Dpdk)
    }
}

/// The port through which a node reaches pods and Services.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Host {
    pub port_id: String,
    pub mac: String,
    pub mtu: u32,
    pub binding: Binding,
    pub addresses: Vec<LinkAddress>,
    /// The sources of what the node forwards for others. Policy does not take them for the node's.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(with = "Vec<String>")]
    pub forwarding: Vec<IpAddr>,
    #[schemars(with = "Vec<String>")]
    pub routes: Vec<IpNet>,
    /// The operator made it, so it is never deleted.
    #[serde(default, skip_serializing_if = "is_default")]
    pub adopted: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct LinkAddress {
    #[schemars(with = "String")]
    pub address: IpNet,
    #[schemars(with = "Option<String>")]
    pub gateway: Option<IpAddr>,
}
