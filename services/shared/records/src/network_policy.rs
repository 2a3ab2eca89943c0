//! KuryrNetworkPolicy: a policy's main group, in the original's format. It mirrors the KuryrGroupSet.

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// Only the original sets it, on both the policy and this record.
pub const FINALIZER: &str = "kuryr.openstack.org/networkpolicy-finalizer";
/// An annotation that the original needs: the policy's path in the API.
pub const LINK: &str = "networkPolicyLink";

#[derive(Clone, Debug, PartialEq, CustomResource, Serialize, Deserialize, JsonSchema)]
#[kube(group = "openstack.org", version = "v1", kind = "KuryrNetworkPolicy", namespaced, shortname = "knp")]
#[kube(status = "Status", doc = "The security group of the NetworkPolicy with the same name.")]
#[kube(printcolumn = r#"{"name": "SG-ID", "type": "string", "jsonPath": ".status.securityGroupId"}"#)]
#[kube(printcolumn = r#"{"name": "Types", "type": "string", "jsonPath": ".spec.policyTypes"}"#)]
#[kube(printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#)]
#[serde(rename_all = "camelCase")]
pub struct Spec {
    #[schemars(schema_with = "crate::any_object")]
    pub pod_selector: Value,
    pub policy_types: Vec<String>,
    /// The rules are listed only by the original: they change with every pod, and Neutron has them.
    #[schemars(schema_with = "objects")]
    pub ingress_sg_rules: Vec<Value>,
    #[schemars(schema_with = "objects")]
    pub egress_sg_rules: Vec<Value>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    #[serde(default)]
    pub security_group_id: String,
    #[schemars(schema_with = "objects")]
    pub security_group_rules: Vec<Value>,
    #[serde(default)]
    #[schemars(schema_with = "crate::any_object")]
    pub pod_selector: Value,
}

fn objects(generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
    schemars::json_schema!({"type": "array", "items": crate::any_object(generator)})
}
