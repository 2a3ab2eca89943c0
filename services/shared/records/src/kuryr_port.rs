//! KuryrPort: a pod's port, in the original's format.

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub const FINALIZER: &str = "kuryr.openstack.org/kuryrport-finalizer";
pub const NODE_LABEL: &str = "kuryr.openstack.org/nodeName";

#[derive(Clone, Debug, PartialEq, CustomResource, Serialize, Deserialize, JsonSchema)]
#[kube(group = "openstack.org", version = "v1", kind = "KuryrPort", namespaced, shortname = "kp")]
#[kube(status = "Status", doc = "The Neutron port of the pod with the same name.")]
#[kube(printcolumn = r#"{"name": "PodUID", "type": "string", "jsonPath": ".spec.podUid"}"#)]
#[kube(printcolumn = r#"{"name": "Nodename", "type": "string", "jsonPath": ".spec.podNodeName"}"#)]
#[kube(
    printcolumn = r#"{"name": "Port", "type": "string", "jsonPath": ".status.vifs.eth0.vif.versioned_object\\.data.id"}"#
)]
#[kube(
    printcolumn = r#"{"name": "Active", "type": "boolean", "jsonPath": ".status.vifs.eth0.vif.versioned_object\\.data.active"}"#
)]
#[serde(rename_all = "camelCase")]
pub struct Spec {
    pub pod_uid: String,
    pub pod_node_name: String,
    /// Absent in the original's older records.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pod_static: Option<bool>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Status {
    /// Interfaces by name, as os-vif objects.
    #[schemars(schema_with = "crate::any_object")]
    pub vifs: Value,
}
