//! KuryrRouter: the load balancer that serves Ingresses and Routes, and who has which host on it.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
};

use kube::CustomResource;
use kuryr_proto::{self as proto, kuryr_router::Backend};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Of the one record, of the IngressClass, and of the router in a Route's status.
pub const NAME: &str = "kuryr";

/// Only the lb service writes it. It is not namespaced, so that no tenant can.
#[derive(Clone, Debug, Default, PartialEq, CustomResource, Serialize, Deserialize, JsonSchema)]
#[kube(group = "openstack.org", version = "v1", kind = "KuryrRouter")]
#[kube(doc = "The Octavia load balancer that serves Ingresses and Routes.")]
#[kube(printcolumn = r#"{"name": "Address", "type": "string", "jsonPath": ".spec.address"}"#)]
#[kube(printcolumn = r#"{"name": "Load-balancer", "type": "string", "jsonPath": ".spec.loadBalancerId"}"#)]
#[kube(printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    /// Written before anything is added to that load balancer.
    pub load_balancer_id: String,
    /// Its floating IP, or else its VIP.
    pub address: String,
    /// The addresses from which it calls its members.
    #[schemars(with = "Vec<String>")]
    pub sources: Vec<IpAddr>,
    /// By namespace, each ADDRESS:PORT that is a member or may become one. No other pod is given such an address.
    #[schemars(with = "BTreeMap<String, Vec<String>>")]
    pub backends: BTreeMap<String, BTreeSet<SocketAddr>>,
    /// The namespace that has each host. `*` stands for all hosts that nobody has.
    pub hosts: BTreeMap<String, String>,
    /// The certificates in Barbican, oldest first.
    pub certificates: Vec<Certificate>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Certificate {
    /// The SHA-256 of its chain.
    pub id: String,
    /// Its URL in Barbican.
    pub reference: String,
    /// The hosts for which it is valid.
    pub names: Vec<String>,
    /// The objects that it came from, as NAMESPACE/secret/NAME or NAMESPACE/route/NAME.
    #[schemars(with = "Vec<String>")]
    pub origins: BTreeSet<String>,
    /// Whether a listener has worked with it.
    pub proven: bool,
}

impl From<KuryrRouter> for proto::KuryrRouter {
    fn from(KuryrRouter { metadata, spec }: KuryrRouter) -> Self {
        let backends = spec.backends.iter().flat_map(|(namespace, sockets)| {
            sockets.iter().map(|socket| Backend {
                namespace: namespace.clone(),
                address: socket.ip().to_string(),
                port: socket.port().into(),
            })
        });
        Self {
            resource_version: crate::version(&metadata),
            name: metadata.name.unwrap_or_default(),
            backends: backends.collect(),
            sources: spec.sources.iter().map(ToString::to_string).collect(),
        }
    }
}
