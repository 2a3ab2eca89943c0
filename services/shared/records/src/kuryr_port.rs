//! KuryrPort: a pod's port, in the original's format.

use kube::CustomResource;
use kuryr_proto::Pod;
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
#[kube(printcolumn = r#"{"name": "Address", "type": "string", "jsonPath":
    ".status.vifs.eth0.vif.versioned_object\\.data.network.versioned_object\\.data.subnets.versioned_object\\.data.objects[0].versioned_object\\.data.ips.versioned_object\\.data.objects[0].versioned_object\\.data.address"}"#)]
#[kube(printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#)]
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

impl KuryrPort {
    pub fn of(pod: &Pod, vifs: Value) -> Self {
        let spec = Spec {
            pod_uid: pod.uid.clone(),
            pod_node_name: pod.node.clone(),
            pod_static: Some(pod.is_static()),
        };
        let mut record = Self::new(&pod.name, spec);
        record.status = Some(Status { vifs });
        record.metadata.finalizers = Some(vec![FINALIZER.to_owned()]);
        // A node's name can be longer than a label's value.
        let label = (pod.node.len() <= 63).then(|| (NODE_LABEL.to_owned(), pod.node.clone()));
        record.metadata.labels = Some(label.into_iter().collect());
        record.metadata.owner_references = Some(vec![crate::owner("Pod", &pod.name, &pod.uid)]);
        record
    }
}
