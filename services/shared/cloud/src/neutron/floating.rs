//! Floating IPs.

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Neutron, Resource};
use crate::Error;
use crate::call::or_empty;

pub(super) const FLOATING_IP: Resource = Resource {
    one: "floatingip",
    many: "floatingips",
    tags: "floatingip_tags",
    not_found: "FloatingIPNotFound",
};

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct FloatingIp {
    pub id: String,
    #[serde(default, deserialize_with = "or_empty")]
    pub floating_ip_address: String,
    #[serde(default, deserialize_with = "or_empty")]
    pub project_id: String,
    #[serde(default, deserialize_with = "or_empty")]
    pub description: String,
    #[serde(default, deserialize_with = "or_empty")]
    pub status: String,
    pub port_id: Option<String>,
    #[serde(default, deserialize_with = "or_empty")]
    pub tags: Vec<String>,
    #[serde(default, deserialize_with = "or_empty")]
    pub revision_number: u64,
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
    /// All floating IPs that match. A `limit` among the filters sets the size of a page.
    pub async fn floating_ips(&self, filters: &[(&str, &str)]) -> Result<Vec<FloatingIp>, Error> {
        self.list(FLOATING_IP, filters.to_vec()).await
    }

    /// A missing network, port or router is `Invalid`.
    pub async fn create_floating_ip(&self, new: &NewFloatingIp) -> Result<FloatingIp, Error> {
        self.create(FLOATING_IP, json!(new)).await
    }

    /// Points it at the port, or at none. Neutron would also take it from another port: with `if_revision`,
    /// that fails as `Stale`. `NotFound` means that it is gone; a missing port or router is `Invalid`.
    pub async fn attach_floating_ip(
        &self,
        id: &str,
        port: Option<&str>,
        if_revision: Option<u64>,
    ) -> Result<FloatingIp, Error> {
        self.update(FLOATING_IP, id, json!({ "port_id": port }), if_revision).await
    }
}
