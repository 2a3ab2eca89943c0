//! Floating IPs.

use serde::Serialize;
use serde_json::{Value, json};

use super::{Kind, Neutron, Port};
use crate::call::resources;
use crate::error::Result;

resources! {
    pub struct FloatingIp {
        pub id: String,
        ..
        pub floating_ip_address: String,
        pub project_id: String,
        pub description: String,
        pub status: String,
        pub port_id: Option<String>,
        pub tags: Vec<String>,
        pub revision_number: u64,
        pub port_forwardings: Vec<Value>,
    }
}

/// An empty `project_id` leaves the choice to Neutron, and an empty `port_id` attaches it to nothing.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct NewFloatingIp {
    #[serde(skip_serializing_if = "String::is_empty")]
    pub project_id: String,
    #[serde(rename = "floating_network_id")]
    pub network_id: String,
    pub description: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub port_id: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub subnet_id: Option<String>,
}

impl FloatingIp {
    /// As a whole, or by one of its forwarded ports.
    pub fn leads_to(&self, port: &Port) -> bool {
        let has = |address: &Value| port.fixed_ips.iter().any(|ip| *address == ip.ip_address.to_string());
        self.port_id.as_ref() == Some(&port.id)
            || self.port_forwardings.iter().any(|it| has(&it["internal_ip_address"]))
    }
}

impl Neutron {
    /// Notes on a user's floating IP that the namespace with this UID has used it.
    pub async fn claim_floating_ip(&self, ip: &FloatingIp, namespace: &str) -> Result<()> {
        let Some(tags) = kuryr_records::grants::claimed(&ip.tags, namespace) else { return Ok(()) };
        match self.set_tags(FloatingIp::RESOURCE, &ip.id, &tags).await {
            // The address is then the operator's to reserve.
            Err(error) if error.is_unknown_or_forbidden() => Ok(()),
            tagged => tagged,
        }
    }
    /// A missing network, port or router is `Invalid`.
    pub async fn create_floating_ip(&self, new: &NewFloatingIp) -> Result<FloatingIp> {
        self.create(json!(new)).await
    }

    /// Points it at the port, or at none. Neutron would also take it from another port: with `if_revision`,
    /// that fails as `Stale`. `NotFound` means that it is gone; a missing port or router is `Invalid`.
    pub async fn attach_floating_ip(
        &self,
        id: &str,
        port: Option<&str>,
        if_revision: Option<u64>,
    ) -> Result<FloatingIp> {
        self.update(id, json!({ "port_id": port }), if_revision).await
    }
}
