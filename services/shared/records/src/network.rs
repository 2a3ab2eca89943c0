//! KuryrNetwork: one of a namespace's networks, in the original's format with a few more fields.

use std::collections::BTreeMap;

use kube::CustomResource;
use kuryr_proto::{self as proto, kuryr_network::Usage};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

pub const FINALIZER: &str = "kuryrnetwork.finalizers.kuryr.openstack.org";

/// A spare is a network that waits for a namespace. Its record is here, where no tenant writes.
pub const SPARE_NAMESPACE: &str = "kube-system";
pub const SPARE_PREFIX: &str = "kuryr-spare-";
/// Stands for the namespace's UID in a spare's name in Neutron, so that no pod may use it.
pub const SPARE_UID: &str = "00000000-0000-0000-0000-000000000000";
/// The annotation by which a namespace takes a spare.
pub const TAKEN_BY: &str = "openstack.org/kuryr-taken-by";

pub fn is_spare(record: &proto::KuryrNetwork) -> bool {
    record.namespace == SPARE_NAMESPACE
        && record.name.starts_with(SPARE_PREFIX)
        && record.existing_subnets.is_empty()
}

#[derive(Clone, Debug, Default, PartialEq, CustomResource, Serialize, Deserialize, JsonSchema)]
#[kube(group = "openstack.org", version = "v1", kind = "KuryrNetwork", namespaced, shortname = "kns")]
#[kube(status = "Status", doc = "A network for the pods of its namespace.")]
#[kube(printcolumn = r#"{"name": "CIDR", "type": "string", "jsonPath": ".status.subnetCIDR"}"#)]
#[kube(
    printcolumn = r#"{"name": "Second-CIDR", "type": "string", "jsonPath": ".status.secondSubnetCIDR", "priority": 1}"#
)]
#[kube(printcolumn = r#"{"name": "Used", "type": "integer", "jsonPath": ".status.used"}"#)]
#[kube(printcolumn = r#"{"name": "Free", "type": "integer", "jsonPath": ".status.free"}"#)]
#[kube(printcolumn = r#"{"name": "Problem", "type": "string", "jsonPath": ".status.problem"}"#)]
#[kube(printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = unchangeable()))]
pub struct Spec {
    /// This, projectId and nsLabels are written for the original's sake, and never read.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ns_name: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub project_id: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ns_labels: Option<BTreeMap<String, String>>,
    /// Of the subnet from pod_subnet_pool; no shorter than the pool's default.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 128))]
    pub prefix_length: Option<i32>,
    /// Neutron subnets to use in place of new ones: one, or an IPv4 and an IPv6 subnet of one network.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 2), inner(length(max = 36)))]
    pub existing_subnets: Option<Vec<String>>,
}

fn unchangeable() -> serde_json::Value {
    let rule = |field| {
        json!({
            "rule": format!("has(self.{field}) == has(oldSelf.{field}) && (!has(self.{field}) || self.{field} == oldSelf.{field})"),
            "message": format!("{field} cannot change; add another KuryrNetwork"),
        })
    };
    json!(["prefixLength", "existingSubnets"].map(rule))
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    pub net_id: Option<String>,
    pub subnet_id: Option<String>,
    #[serde(rename = "subnetCIDR")]
    pub subnet_cidr: Option<String>,
    /// Under dual stack.
    pub second_subnet_id: Option<String>,
    #[serde(rename = "secondSubnetCIDR")]
    pub second_subnet_cidr: Option<String>,
    /// Set once the subnets are routed.
    pub router_id: Option<String>,
    pub used: Option<i64>,
    /// With the addresses of idle ports.
    pub free: Option<i64>,
    pub problem: Option<String>,
    /// This and nsLabels are the original's.
    pub populated: Option<bool>,
    pub ns_labels: Option<BTreeMap<String, String>>,
}

impl From<KuryrNetwork> for proto::KuryrNetwork {
    fn from(KuryrNetwork { metadata, spec, status }: KuryrNetwork) -> Self {
        let status = status.unwrap_or_default();
        let usage = status.used.zip(status.free);
        Self {
            taken_by: metadata
                .annotations
                .as_ref()
                .and_then(|all| all.get(TAKEN_BY))
                .cloned()
                .unwrap_or_default(),
            resource_version: crate::version(&metadata),
            has_finalizer: metadata.finalizers.iter().flatten().any(|finalizer| finalizer == FINALIZER),
            deleting: metadata.deletion_timestamp.is_some(),
            created: metadata.creation_timestamp.map_or(0, |time| time.0.as_second()),

            namespace: metadata.namespace.unwrap_or_default(),
            name: metadata.name.unwrap_or_default(),
            uid: metadata.uid.unwrap_or_default(),
            existing_subnets: spec.existing_subnets.iter().flatten().map(|id| id.to_lowercase()).collect(),
            prefix_length: spec.prefix_length.unwrap_or(0).unsigned_abs(),
            network_id: status.net_id.unwrap_or_default(),
            subnets: status.subnet_id.into_iter().chain(status.second_subnet_id).collect(),
            router_id: status.router_id.unwrap_or_default(),
            usage: usage.map(|(used, free)| Usage { used: used.unsigned_abs(), free: free.unsigned_abs() }),
            problem: status.problem.unwrap_or_default(),
        }
    }
}
