//! KuryrIdentity: a set of pods that a VM's rule can name. Its namespace's users write it.

use std::collections::BTreeMap;

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Keeps an identity until its group is gone.
pub const FINALIZER: &str = "kuryr.openstack.org/identity-finalizer";

#[derive(Clone, Debug, PartialEq, CustomResource, Serialize, Deserialize, JsonSchema)]
#[kube(group = "openstack.org", version = "v1", kind = "KuryrIdentity", plural = "kuryridentities")]
#[kube(namespaced, shortname = "kid", status = "Status")]
#[kube(doc = "A set of pods, and a lasting security group with no rules whose members are their ports.")]
#[kube(printcolumn = r#"{"name": "Group", "type": "string", "jsonPath": ".status.securityGroupId"}"#)]
#[kube(printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#)]
#[serde(rename_all = "camelCase")]
pub struct Spec {
    /// Among the pods of this namespace. An empty one selects them all.
    pub pod_selector: Selector,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Selector {
    #[schemars(extend("maxProperties" = 100))]
    pub match_labels: Option<BTreeMap<String, String>>,
    #[schemars(length(max = 100))]
    pub match_expressions: Option<Vec<Requirement>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Requirement {
    pub key: String,
    pub operator: Operator,
    #[schemars(length(max = 100))]
    pub values: Option<Vec<String>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    /// What a rule names as its remote group.
    pub security_group_id: Option<String>,
}
