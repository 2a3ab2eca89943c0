//! KuryrLoadBalancer: a Service's load balancer, in the original's format.

use std::collections::BTreeSet;

use kube::CustomResource;
use kuryr_proto::{self as proto, kuryr_load_balancer};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub const FINALIZER: &str = "kuryr.openstack.org/kuryrloadbalancer-finalizers";

/// The addresses that are members or about to be, with commas between. ipam-port reuses none of them.
pub const MEMBER_ADDRESSES: &str = "openstack.org/kuryr-member-addresses";
/// An annotation: the addresses from which the load balancer calls its members, once its listeners enforce policy.
pub const GUARDED_ADDRESSES: &str = "openstack.org/kuryr-guarded-addresses";

#[derive(Clone, Debug, Default, PartialEq, CustomResource, Serialize, Deserialize, JsonSchema)]
#[kube(group = "openstack.org", version = "v1", kind = "KuryrLoadBalancer", namespaced, shortname = "klb")]
#[kube(status = "Status", doc = "The Octavia load balancer of the Service with the same name.")]
#[kube(printcolumn = r#"{"name": "Cluster-IP", "type": "string", "jsonPath": ".spec.ip"}"#)]
#[kube(
    printcolumn = r#"{"name": "Floating-IP", "type": "string", "jsonPath": ".status.service_pub_ip_info.ip_addr"}"#
)]
#[kube(
    printcolumn = r#"{"name": "Provider", "type": "string", "jsonPath": ".status.loadbalancer.provider"}"#
)]
#[kube(printcolumn = r#"{"name": "Load-balancer", "type": "string", "jsonPath": ".status.loadbalancer.id"}"#)]
#[kube(printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#)]
pub struct Spec {
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub ip: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lb_ip: Option<String>,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub r#type: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub project_id: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub subnet_id: String,
    #[serde(default)]
    pub security_groups_ids: Vec<String>,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub provider: String,
    #[serde(default)]
    pub timeout_client_data: u32,
    #[serde(default)]
    pub timeout_member_data: u32,
    #[serde(default)]
    pub ports: Vec<ServicePort>,
    /// Left out for a large Service.
    #[serde(default, rename = "endpointSlices", skip_serializing_if = "Vec::is_empty")]
    pub endpoint_slices: Vec<Slice>,
}

impl Spec {
    /// The keys that come and go.
    pub const OPTIONAL: [&str; 2] = ["lb_ip", "endpointSlices"];
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ServicePort {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    pub port: u32,
    pub protocol: String,
    #[serde(rename = "targetPort")]
    pub target_port: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Slice {
    pub ports: Vec<SlicePort>,
    pub endpoints: Vec<Endpoint>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SlicePort {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    pub port: u32,
    pub protocol: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Endpoint {
    pub addresses: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "crate::any_object")]
    pub conditions: Option<Value>,
    #[serde(default, rename = "targetRef", skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "crate::any_object")]
    pub target_ref: Option<Value>,
}

impl Endpoint {
    /// `pod` is a namespace and a name.
    pub fn ready(address: String, pod: Option<(&str, &str)>) -> Self {
        Self {
            addresses: vec![address],
            conditions: Some(serde_json::json!({"ready": true})),
            target_ref: pod.map(
                |(namespace, name)| serde_json::json!({"kind": "Pod", "namespace": namespace, "name": name}),
            ),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Status {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub loadbalancer: Option<Balancer>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub listeners: Vec<Listener>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pools: Vec<Pool>,
    /// Left out for a large Service.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub members: Vec<Member>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub service_pub_ip_info: Option<FloatingIp>,
}

impl Status {
    /// The keys that come and go.
    pub const OPTIONAL: [&str; 4] = ["listeners", "pools", "members", "service_pub_ip_info"];
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Part {
    pub id: String,
    pub name: String,
    pub project_id: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Balancer {
    #[serde(flatten)]
    pub part: Part,
    pub ip: String,
    pub subnet_id: String,
    pub port_id: String,
    pub provider: String,
    pub security_groups: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Listener {
    #[serde(flatten)]
    pub part: Part,
    pub loadbalancer_id: String,
    pub protocol: String,
    pub port: u32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timeout_client_data: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timeout_member_data: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Pool {
    #[serde(flatten)]
    pub part: Part,
    pub loadbalancer_id: String,
    pub listener_id: String,
    pub protocol: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Member {
    #[serde(flatten)]
    pub part: Part,
    pub pool_id: String,
    pub subnet_id: String,
    pub ip: String,
    pub port: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct FloatingIp {
    pub ip_id: String,
    pub ip_addr: String,
    pub alloc_method: Allocation,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Allocation {
    Pool,
    User,
}

/// The same for the same content, whatever the order of keys.
pub fn digest(spec: &Value, status: &Value) -> Vec<u8> {
    let content = serde_json::to_vec(&[spec, status]).expect("values are JSON");
    ring::digest::digest(&ring::digest::SHA256, &content).as_ref()[..16].to_vec()
}

/// What the services need of a whole record. A part that is missing or malformed counts as not recorded.
pub fn summarize(record: &Value) -> proto::KuryrLoadBalancer {
    let (metadata, status) = (&record["metadata"], &record["status"]);
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let owner =
        metadata["ownerReferences"].as_array().into_iter().flatten().find(|owner| owner["kind"] == "Service");
    // The original's records have no annotation.
    let addresses: BTreeSet<_> = match metadata["annotations"][MEMBER_ADDRESSES].as_str() {
        Some(list) => list.split_terminator(',').map(str::to_owned).collect(),
        None => {
            status["members"].as_array().into_iter().flatten().map(|member| text(&member["ip"])).collect()
        }
    };
    let floating_ip = FloatingIp::deserialize(&status["service_pub_ip_info"]).ok().map(|ip| {
        kuryr_load_balancer::FloatingIp {
            id: ip.ip_id,
            address: ip.ip_addr,
            allocated: ip.alloc_method == Allocation::Pool,
        }
    });
    let guarded = text(&metadata["annotations"][GUARDED_ADDRESSES]);
    proto::KuryrLoadBalancer {
        namespace: text(&metadata["namespace"]),
        name: text(&metadata["name"]),
        uid: text(&metadata["uid"]),
        resource_version: text(&metadata["resourceVersion"]).parse().unwrap_or_default(),
        service_uid: owner.map(|owner| text(&owner["uid"])).unwrap_or_default(),
        deleting: !metadata["deletionTimestamp"].is_null(),
        ip: text(&record["spec"]["ip"]),
        load_balancer_id: text(&status["loadbalancer"]["id"]),
        vip_port_id: text(&status["loadbalancer"]["port_id"]),
        floating_ip,
        provider: text(&record["spec"]["provider"]),
        guarded_addresses: guarded.split_terminator(',').map(str::to_owned).collect(),
        member_addresses: addresses.into_iter().collect(),
        digest: digest(&record["spec"], status),
    }
}

/// Under which lb writes a Service's status.
pub const FIELD_MANAGER: &str = "kuryr-lb";

/// The controller whose addresses are in the Service's status, unless that is lb or the original.
pub fn other_writer(service: &k8s_openapi::api::core::v1::Service) -> Option<&str> {
    // The API server names a client that gives no name after its HTTP library, if it can.
    const OURS: [&str; 3] = [FIELD_MANAGER, "unknown", "python-requests"];
    service.status.as_ref()?.load_balancer.as_ref()?.ingress.as_ref()?.first()?;
    let mut entries = service.metadata.managed_fields.iter().flatten();
    let writer = entries.find(|it| {
        it.fields_v1.as_ref().is_some_and(|it| it.0["f:status"]["f:loadBalancer"]["f:ingress"].is_object())
    });
    writer?.manager.as_deref().filter(|name| !OURS.contains(name))
}
