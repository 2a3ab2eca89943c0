//! Neutron's resources, cut down to the fields in use.
//!
//! Neutron leaves out what an extension or its policy does not provide, and sends `null` for much that is
//! empty. Both read as the empty value. Only what identifies a resource is required.

use std::collections::{BTreeMap, HashSet};
use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Trunk;
use crate::call::{or_empty, resources};

resources! {
    pub struct Port {
        pub id: String,
        ..
        pub name: String,
        pub description: String,
        pub network_id: String,
        pub project_id: String,
        pub mac_address: String,
        pub device_owner: String,
        pub device_id: String,
        pub status: String,
        #[serde(rename = "binding:host_id")]
        pub host: String,
        #[serde(rename = "binding:vif_type")]
        pub vif_type: String,
        #[serde(rename = "binding:vif_details")]
        pub vif_details: VifDetails,
        pub fixed_ips: Vec<FixedIp>,
        pub security_groups: Vec<String>,
        pub tags: Vec<String>,
        pub admin_state_up: bool,
        pub revision_number: u64,
        /// As in `2025-04-02T09:30:00Z`.
        pub created_at: String,
        pub qos_policy_id: String,
        pub allowed_address_pairs: Vec<AddressPair>,
        pub port_security_enabled: Option<bool>,
        pub extra_dhcp_opts: Vec<Value>,
        pub dns_name: String,
        #[serde(rename = "binding:vnic_type")]
        pub vnic_type: String,
        /// The trunk whose parent it is.
        #[serde(rename = "trunk_details")]
        pub trunk: Option<Trunk>,
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct AddressPair {
    /// Or a prefix.
    pub ip_address: String,
    #[serde(default, deserialize_with = "or_empty")]
    pub mac_address: String,
}

impl Port {
    /// The `device_owner` of a router's port on one of its subnets.
    pub const ROUTER_OWNERS: [&str; 3] = [
        "network:router_interface",
        "network:router_interface_distributed",
        "network:ha_router_replicated_interface",
    ];

    pub fn is_router_interface(&self) -> bool {
        Self::ROUTER_OWNERS.contains(&self.device_owner.as_str())
    }

    /// Whether it has something that Kuryr never gives a pod's port, and that the next pod must not get.
    pub fn has_additions(&self) -> bool {
        !(self.allowed_address_pairs.is_empty()
            && self.extra_dhcp_opts.is_empty()
            && self.dns_name.is_empty())
            || self.trunk.is_some()
    }

    /// Then no group filters it, and Neutron refuses to give it one.
    pub fn is_unfiltered(&self) -> bool {
        self.port_security_enabled == Some(false)
    }

    pub fn lacks_any_of(&self, groups: &[String]) -> bool {
        !self.is_unfiltered() && !groups.iter().all(|id| self.security_groups.contains(id))
    }

    pub fn address_on(&self, subnet: &str) -> Option<IpAddr> {
        self.fixed_ips.iter().find(|ip| ip.subnet_id == subnet).map(|ip| ip.ip_address)
    }

    /// Whether the set has its ID, or one of its addresses.
    pub fn is_among(&self, signs: &HashSet<String>) -> bool {
        signs.contains(&self.id) || self.fixed_ips.iter().any(|ip| signs.contains(&ip.ip_address.to_string()))
    }

    /// What a listing asks for: every field above.
    pub(super) const FIELDS: [&str; 25] = [
        "id",
        "name",
        "description",
        "network_id",
        "project_id",
        "mac_address",
        "device_owner",
        "device_id",
        "status",
        "binding:host_id",
        "binding:vif_type",
        "binding:vif_details",
        "fixed_ips",
        "security_groups",
        "tags",
        "admin_state_up",
        "revision_number",
        "created_at",
        "qos_policy_id",
        "allowed_address_pairs",
        "port_security_enabled",
        "extra_dhcp_opts",
        "dns_name",
        "binding:vnic_type",
        "trunk_details",
    ];
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct VifDetails {
    pub bridge_name: Option<String>,
    #[serde(deserialize_with = "or_empty")]
    pub ovs_hybrid_plug: bool,
    #[serde(deserialize_with = "or_empty")]
    pub port_filter: bool,
    /// The mechanism driver at each binding level, such as `{"0": "ovn"}`.
    #[serde(deserialize_with = "or_empty")]
    pub bound_drivers: BTreeMap<String, String>,
    /// The pod's role: `client` or `server`.
    pub vhostuser_mode: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct FixedIp {
    pub subnet_id: String,
    pub ip_address: IpAddr,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct WantedIp {
    pub subnet_id: String,
    /// `None` leaves the choice to Neutron.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ip_address: Option<IpAddr>,
}

/// What is empty, apart from the groups, leaves the choice to Neutron.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NewPort {
    pub project_id: String,
    pub network_id: String,
    pub addresses: Vec<WantedIp>,
    pub mac_address: String,
    pub qos_policy_id: String,
    pub name: String,
    pub description: String,
    pub device_owner: String,
    pub device_id: String,
    pub host: String,
    pub vnic_type: String,
    pub disabled: bool,
    /// Sent even if empty, or Neutron would add the project's default group.
    pub security_groups: Vec<String>,
    pub tags: Vec<String>,
}

impl NewPort {
    pub(super) fn body(&self, with_tags: bool) -> Value {
        let mut body = json!({
            "network_id": self.network_id,
            "name": self.name,
            "description": self.description,
            "device_owner": self.device_owner,
            "device_id": self.device_id,
            "security_groups": self.security_groups,
        });
        let optional = [
            ("project_id", &self.project_id),
            ("mac_address", &self.mac_address),
            ("qos_policy_id", &self.qos_policy_id),
            ("binding:host_id", &self.host),
            ("binding:vnic_type", &self.vnic_type),
        ];
        for (key, value) in optional.into_iter().filter(|(_, value)| !value.is_empty()) {
            body[key] = json!(value);
        }
        if self.disabled {
            body["admin_state_up"] = json!(false);
        }
        // Neutron refuses groups on a network without port security. With none, the port would be wide open.
        if self.security_groups.is_empty() {
            body["port_security_enabled"] = json!(true);
        }
        if !self.addresses.is_empty() {
            body["fixed_ips"] = json!(self.addresses);
        }
        if with_tags {
            body["tags"] = json!(self.tags);
        }
        body
    }
}

/// `None` leaves a field as it is.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct PortChange {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub description: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub device_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none", rename = "binding:host_id")]
    pub host: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub security_groups: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub admin_state_up: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub port_security_enabled: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub qos_policy_id: Option<Option<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub device_owner: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fixed_ips: Option<Vec<WantedIp>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allowed_address_pairs: Option<Vec<AddressPair>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
pub struct Quota {
    /// Negative if there is none.
    pub limit: i64,
    #[serde(default, deserialize_with = "or_empty")]
    pub used: i64,
    #[serde(default, deserialize_with = "or_empty")]
    pub reserved: i64,
}

/// The counts saturate: an IPv6 subnet has more addresses than they hold.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AddressUse {
    pub total: u64,
    pub used: u64,
}

#[derive(Deserialize)]
pub(super) struct Availability {
    #[serde(default, deserialize_with = "or_empty")]
    subnet_ip_availability: Vec<SubnetAvailability>,
}

#[derive(Deserialize)]
struct SubnetAvailability {
    subnet_id: String,
    total_ips: f64,
    used_ips: f64,
}

impl Availability {
    pub fn of(&self, subnet: &str) -> Option<AddressUse> {
        let found = self.subnet_ip_availability.iter().find(|entry| entry.subnet_id == subnet)?;
        Some(AddressUse { total: found.total_ips as u64, used: found.used_ips as u64 })
    }
}

#[derive(Deserialize)]
pub(super) struct Alias {
    pub alias: String,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Agent {
    pub host: String,
    pub agent_type: String,
    pub alive: bool,
}
