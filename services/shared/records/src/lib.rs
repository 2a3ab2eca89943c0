//! The records that the services keep in Kubernetes, and their CRDs.
//!
//! ```text
//! Node ── KuryrNode (the ledger: the truth about ports) ── mirrored per pod in ──> KuryrPort ── Pod
//! Service ── KuryrLoadBalancer
//! Ingresses and Routes ── KuryrRouter
//! Namespace ── KuryrNetworks
//! NetworkPolicy ── KuryrGroupSet (the truth about groups) ── mirrored in ──> KuryrNetworkPolicy
//! KuryrIdentity, or all ClusterNetworkPolicies ── KuryrGroupSet
//! ```

pub mod annotations;
pub mod binding;
pub mod grants;
pub mod group_set;
pub mod guardrails;
pub mod identity;
pub mod kuryr_port;
pub mod ledger;
pub mod load_balancer;
pub mod membership;
pub mod network;
pub mod network_policy;
pub mod prefixes;
mod record;
pub mod router;
pub mod vif;
mod wire;

use k8s_openapi::{
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference},
};
use kube::CustomResourceExt;

pub use group_set::KuryrGroupSet;
pub use identity::KuryrIdentity;
pub use kuryr_port::KuryrPort;
pub use ledger::{KuryrNode, Ledger};
pub use load_balancer::KuryrLoadBalancer;
pub use network::KuryrNetwork;
pub use network_policy::KuryrNetworkPolicy;
pub use record::{Record, StoredLedger, StoredRouter};
pub use router::KuryrRouter;

/// The condition of a pod that says that its load balancers have it as a member.
pub const READINESS_GATE: &str = "openstack.org/kuryr-load-balancer-member";
/// Keeps a pod until its port is released.
pub const POD_FINALIZER: &str = "kuryr.openstack.org/pod-finalizer";

/// Keeps a Service until its load balancer is gone, so that its cluster IP is not given out before.
pub const SERVICE_FINALIZER: &str = "kuryr.openstack.org/service-finalizer";

/// On a Node: the number of idle ports that it keeps, whatever the configuration says.
pub const POOL_SIZE_ANNOTATION: &str = "openstack.org/kuryr-pool-size";

/// On a Node: the label that chooses its VIF driver.
pub const VIF_DRIVER_LABEL: &str = "pod_vif";

/// More than any node can run pods, and few enough for one ledger.
pub const LARGEST_POOL: u32 = 1000;

/// Why a record cannot be read.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Unreadable(pub String);

pub fn crds() -> Vec<CustomResourceDefinition> {
    let mut crds = vec![
        KuryrGroupSet::crd(),
        KuryrLoadBalancer::crd(),
        KuryrNetwork::crd(),
        KuryrNetworkPolicy::crd(),
        KuryrNode::crd(),
        KuryrPort::crd(),
        KuryrRouter::crd(),
    ];
    for version in crds.iter_mut().flat_map(|crd| &mut crd.spec.versions) {
        // The original writes status with the object, and a ledger changes in one compare-and-swap.
        version.subresources = None;
    }
    crds.push(KuryrIdentity::crd());
    crds
}

/// A reference to an object of the core group, as the original writes it.
pub fn owner(kind: &str, name: &str, uid: &str) -> OwnerReference {
    OwnerReference {
        api_version: "v1".into(),
        kind: kind.into(),
        name: name.into(),
        uid: uid.into(),
        ..Default::default()
    }
}

/// Within one kind, a larger resource version is a later one, unless etcd has been restored in between.
pub fn version(metadata: &ObjectMeta) -> u64 {
    metadata.resource_version.as_deref().and_then(|text| text.parse().ok()).unwrap_or_default()
}

/// For fields that are stored only when they say something.
pub fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

fn any_object(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
    schemars::json_schema!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})
}
