//! KuryrNetworkPolicy: a policy's main group, in the original's format. It mirrors the KuryrGroupSet.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::{CustomResource, ResourceExt};
use kuryr_proto::NetworkPolicy;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// The original's, on both the policy and this record.
pub const FINALIZER: &str = "kuryr.openstack.org/networkpolicy-finalizer";
/// An annotation that the original needs: the policy's path in the API.
const LINK: &str = "networkPolicyLink";
/// All our writes apply under one name, so that each replaces the last one whole.
pub const MANAGER: &str = "kuryr-policy";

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

impl KuryrNetworkPolicy {
    /// With no rules, and with the selector marked as applied.
    pub fn of(policy: &NetworkPolicy, pod_selector: Value, security_group_id: String) -> Self {
        let NetworkPolicy { namespace, name, uid, .. } = policy;
        let types = [policy.ingress.as_ref().map(|_| "Ingress"), policy.egress.as_ref().map(|_| "Egress")];
        let spec = Spec {
            pod_selector: pod_selector.clone(),
            policy_types: types.into_iter().flatten().map(str::to_owned).collect(),
            ingress_sg_rules: Vec::new(),
            egress_sg_rules: Vec::new(),
        };
        let mut record = Self::new(name, spec);
        let link = format!("/apis/networking.k8s.io/v1/namespaces/{namespace}/networkpolicies/{name}");
        record.annotations_mut().insert(LINK.to_owned(), link);
        let owner = crate::owner("NetworkPolicy", name, uid);
        record
            .owner_references_mut()
            .push(OwnerReference { api_version: "networking.k8s.io/v1".into(), ..owner });
        record.status = Some(Status { security_group_id, security_group_rules: Vec::new(), pod_selector });
        record
    }
}

fn objects(generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
    schemars::json_schema!({"type": "array", "items": crate::any_object(generator)})
}
