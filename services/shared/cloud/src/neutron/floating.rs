//! Floating IPs.

use serde::Serialize;
use serde_json::json;

use super::Neutron;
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

impl Neutron {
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
