//! Reduces API objects to the fields in use. The rest is never even parsed.

mod guardrails;
mod machines;
mod networks;
mod policies;
mod pruning;
mod routing;
mod services;

use k8s_openapi::api::core::v1::{ContainerPort, PodReadinessGate};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kuryr_proto::{
    self as proto, Kind,
    object::Body,
    pod::{Gate, HostPort, Life},
};
use kuryr_records::{
    Ledger, POD_FINALIZER, POOL_SIZE_ANNOTATION, READINESS_GATE, VIF_DRIVER_LABEL, annotations, vif,
};
use kuryr_runtime::k8s::version;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, value::RawValue};

pub use guardrails::ClusterNetworkPolicy;
pub use machines::Machine;
pub use networks::{AttachmentDefinition, KuryrNetwork, Namespace, StatefulSet};
pub use policies::{KuryrGroupSet, KuryrIdentity, NetworkPolicy};
pub use routing::{Ingress, IngressClass, KuryrRouter, OpenshiftRoute};
pub use services::{EndpointSlice, KuryrLoadBalancer, Service};

/// Each can cost a security group.
const MOST_NAMED_PORTS: usize = 1000;

pub trait OfKind {
    const KIND: Kind;
    fn metadata(&self) -> &ObjectMeta;
}

/// Each type has the name of its kind.
macro_rules! kinds {
    ($($kind:ident: $group:literal, $plural:literal;)*) => {
        /// The API group and the plural name of a kind.
        pub fn resource(kind: Kind) -> Option<(&'static str, &'static str)> {
            match kind {
                $(Kind::$kind => Some(($group, $plural)),)*
                Kind::Unspecified => None,
            }
        }

        $(impl OfKind for $kind {
            const KIND: Kind = Kind::$kind;

            fn metadata(&self) -> &ObjectMeta {
                &self.metadata
            }
        })*
    };
}

kinds! {
    Pod: "", "pods";
    Node: "", "nodes";
    KuryrNode: "openstack.org", "kuryrnodes";
    KuryrPort: "openstack.org", "kuryrports";
    Ingress: "networking.k8s.io", "ingresses";
    IngressClass: "networking.k8s.io", "ingressclasses";
    OpenshiftRoute: "route.openshift.io", "routes";

    KuryrRouter: "openstack.org", "kuryrrouters";
    Service: "", "services";
    EndpointSlice: "discovery.k8s.io", "endpointslices";
    KuryrLoadBalancer: "openstack.org", "kuryrloadbalancers";
    Namespace: "", "namespaces";
    KuryrNetwork: "openstack.org", "kuryrnetworks";
    AttachmentDefinition: "k8s.cni.cncf.io", "network-attachment-definitions";
    StatefulSet: "apps", "statefulsets";
    NetworkPolicy: "networking.k8s.io", "networkpolicies";
    KuryrGroupSet: "openstack.org", "kuryrgroupsets";
    ClusterNetworkPolicy: "policy.networking.k8s.io", "clusternetworkpolicies";
    KuryrIdentity: "openstack.org", "kuryridentities";
    Machine: "machine.openshift.io", "machines";
}

pub trait Watched: OfKind + DeserializeOwned + Clone + Send + 'static {
    const VERSION: &str = "v1";
    /// Without its CRD, it has no objects.
    const IS_OPTIONAL: bool = false;

    /// Never fails: one bad record must not stop the stream of the others.
    fn normalize(self) -> Body;
}

#[derive(Clone, Deserialize)]
pub struct Object<Spec, Status> {
    #[serde(deserialize_with = "pruning::metadata")]
    metadata: ObjectMeta,
    #[serde(default)]
    spec: Spec,
    #[serde(default)]
    status: Status,
}

pub type Pod = Object<PodSpec, PodStatus>;
pub type Node = Object<NodeSpec, NodeStatus>;
pub type KuryrNode = Object<Option<Box<RawValue>>, Unused>;
/// As far as `status.vifs.NAME.vif.DATA.id`.
pub type KuryrPort = Object<Value, pruning::Shallow<5>>;

#[derive(Clone, Default, Deserialize)]
pub struct Unused {}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSpec {
    node_name: String,
    host_network: bool,
    containers: Vec<Container>,
    init_containers: Vec<Container>,
    readiness_gates: Vec<PodReadinessGate>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Container {
    ports: Vec<ContainerPort>,
    restart_policy: String,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct PodStatus {
    phase: String,
    #[serde(rename = "podIPs")]
    addresses: Vec<PodIp>,
    conditions: Vec<Condition>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct PodIp {
    ip: String,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct NodeSpec {
    unschedulable: bool,
    #[serde(rename = "providerID")]
    provider_id: String,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct NodeStatus {
    conditions: Vec<Condition>,
    addresses: Vec<NodeAddress>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct NodeAddress {
    r#type: String,
    address: String,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct Condition {
    r#type: String,
    status: String,
}

fn annotation(metadata: &ObjectMeta, key: &str) -> String {
    metadata.annotations.as_ref().and_then(|all| all.get(key)).cloned().unwrap_or_default()
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}

fn protocol(protocol: Option<String>) -> String {
    protocol.unwrap_or_else(|| "TCP".into())
}

fn holds(conditions: &[Condition], name: &str) -> bool {
    conditions.iter().any(|condition| condition.r#type == name && condition.status == "True")
}

fn label(metadata: &ObjectMeta, key: &str) -> String {
    metadata.labels.as_ref().and_then(|all| all.get(key)).cloned().unwrap_or_default()
}

fn gate(gates: &[PodReadinessGate], conditions: &[Condition]) -> Gate {
    let (ours, others): (Vec<_>, Vec<_>) =
        gates.iter().map(|gate| gate.condition_type.as_str()).partition(|name| *name == READINESS_GATE);
    if ours.is_empty() {
        Gate::None
    } else if holds(conditions, READINESS_GATE) {
        Gate::Open
    } else if others.into_iter().chain(["ContainersReady"]).all(|name| holds(conditions, name)) {
        Gate::Awaited
    } else {
        Gate::Closed
    }
}

impl Watched for Pod {
    fn normalize(self) -> Body {
        let Self { metadata, spec, status } = self;
        let (mut static_uid, mut problem) = (annotation(&metadata, annotations::MIRROR), String::new());
        if static_uid.len() > annotations::LONGEST_MIRROR {
            problem = format!("{} has over {} bytes", annotations::MIRROR, annotations::LONGEST_MIRROR);
            static_uid = String::new();
        }
        // Deleting a mirror does not stop its static pod.
        let deleted = metadata.deletion_timestamp.is_some() && static_uid.is_empty();
        let life = match status.phase.as_str() {
            "Succeeded" | "Failed" => Life::Finished,
            _ if deleted && metadata.deletion_grace_period_seconds.unwrap_or_default() == 0 => Life::Finished,
            _ if deleted => Life::Terminating,
            _ => Life::Live,
        };
        let mut annotations = metadata.annotations.unwrap_or_default();
        annotations.retain(|key, _| annotations::OF_PODS.contains(&key.as_str()));
        let mut owners = metadata.owner_references.into_iter().flatten();
        let set = owners.find(|owner| owner.kind == "StatefulSet" && owner.api_version == "apps/v1");
        let sidecars =
            spec.init_containers.into_iter().filter(|container| container.restart_policy == "Always");
        let ports = Vec::from_iter(spec.containers.into_iter().chain(sidecars).flat_map(|it| it.ports));
        let host_ports = Vec::from_iter(ports.iter().filter(|_| !spec.host_network).filter_map(|port| {
            Some(HostPort {
                host_port: port.host_port.filter(|number| *number > 0)?.unsigned_abs(),
                protocol: protocol(port.protocol.clone()),
                port: port.container_port.unsigned_abs(),
                host_ip: port.host_ip.clone().unwrap_or_default(),
            })
        }));
        let is_exposed = annotations.contains_key(annotations::FLOATING_IP);
        let named_ports = ports.into_iter().filter_map(|port| {
            let name = Some(port.name.unwrap_or_default()).filter(|name| is_exposed || !name.is_empty())?;
            let (protocol, port) = (protocol(port.protocol), port.container_port.unsigned_abs());
            Some(proto::ServicePort { name, protocol, port, target: String::new() })
        });
        let mut named_ports = Vec::from_iter(named_ports);
        if named_ports.len() > MOST_NAMED_PORTS {
            (problem, named_ports) =
                (format!("it has over {MOST_NAMED_PORTS} named or public ports"), Vec::new());
        }
        Body::Pod(
            proto::Pod {
                named_ports,
                host_ports,
                gate: gate(&spec.readiness_gates, &status.conditions).into(),
                annotations,
                labels: metadata.labels.unwrap_or_default(),
                stateful_set: set.map(|owner| owner.name).unwrap_or_default(),
                has_finalizer: metadata
                    .finalizers
                    .iter()
                    .flatten()
                    .any(|finalizer| finalizer == POD_FINALIZER),
                created: metadata.creation_timestamp.map_or(0, |time| time.0.as_second()),
                namespace: metadata.namespace.unwrap_or_default(),
                name: metadata.name.unwrap_or_default(),
                uid: metadata.uid.unwrap_or_default(),
                node: spec.node_name,
                host_network: spec.host_network,
                static_uid,
                problem,
                life: life.into(),
                addresses: status.addresses.into_iter().map(|address| address.ip).collect(),
            }
            .trimmed(),
        )
    }
}

/// OpenStack's cloud controller lists a server's subports, which are pods, after its own ports. So of a longer list
/// only the first is certain, and ipam-port has the others from Neutron.
fn own_addresses(all: Vec<NodeAddress>, is_server: bool) -> Vec<String> {
    let is_internal = |it: &NodeAddress| it.r#type == "InternalIP";
    let families = Vec::from_iter(all.iter().filter(|it| is_internal(it)).map(|it| it.address.contains(':')));
    let (is_certain, mut is_first) = (!is_server || matches!(families[..], [a, b] if a != b), true);
    let own = all.into_iter().filter(|it| match is_internal(it) {
        true => std::mem::take(&mut is_first) || is_certain,
        false => it.r#type == "ExternalIP",
    });
    own.map(|it| it.address).collect()
}

impl Watched for Node {
    fn normalize(self) -> Body {
        let Self { metadata, spec, status } = self;
        // The region may stand between the slashes.
        let server = spec.provider_id.strip_prefix("openstack://").and_then(|rest| rest.rsplit('/').next());
        let addresses = own_addresses(status.addresses, server.is_some());
        Body::Node(proto::Node {
            server: server.unwrap_or_default().to_owned(),
            vif_driver: label(&metadata, VIF_DRIVER_LABEL),
            zone: label(&metadata, "topology.kubernetes.io/zone"),
            more_addresses: annotation(&metadata, annotations::NODE_ADDRESSES),
            pool_size: annotation(&metadata, POOL_SIZE_ANNOTATION),
            name: metadata.name.unwrap_or_default(),
            uid: metadata.uid.unwrap_or_default(),
            ready: holds(&status.conditions, "Ready"),
            cordoned: spec.unschedulable,
            labels: metadata.labels.unwrap_or_default(),
            addresses,
        })
    }
}

impl Watched for KuryrNode {
    fn normalize(self) -> Body {
        let (resource_version, name) = (version(&self.metadata), self.metadata.name.unwrap_or_default());
        Body::KuryrNode(match Ledger::from_json(self.spec.as_deref().map_or("null", RawValue::get)) {
            Ok(ledger) => ledger.to_wire(name, resource_version),
            Err(problem) => {
                proto::KuryrNode { name, resource_version, problem: problem.0, ..Default::default() }
            }
        })
    }
}

impl Watched for KuryrPort {
    fn normalize(self) -> Body {
        let Self { metadata, spec, status: pruning::Shallow(status) } = self;

        let mut port = proto::KuryrPort {
            deleting: metadata.deletion_timestamp.is_some(),
            namespace: metadata.namespace.unwrap_or_default(),
            name: metadata.name.unwrap_or_default(),
            uid: metadata.uid.unwrap_or_default(),
            pod_uid: text(&spec["podUid"]),
            node: text(&spec["podNodeName"]),
            extra_ports: vif::extra_ports(&status["vifs"]),
            ..Default::default()
        };
        match vif::main_interface(&status["vifs"]) {
            Ok(Some(main)) => (port.port_id, port.active) = (main.port_id, main.active),
            Ok(None) => {}
            Err(problem) => port.problem = problem.0,
        }
        Body::KuryrPort(port)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn normalized<T: Watched>(object: Value) -> Body {
        serde_json::from_value::<T>(object).unwrap().normalize()
    }

    #[test]
    fn a_pod_is_finished_only_when_nothing_of_it_can_still_run() {
        let deleted = |grace: u32| json!({"deletionTimestamp": "2026-01-01T00:00:00Z", "deletionGracePeriodSeconds": grace});
        let mut deleted_mirror = deleted(0);
        deleted_mirror["annotations"] = json!({"kubernetes.io/config.mirror": "hash"});
        for (metadata, phase, life) in [
            (json!({}), "Pending", Life::Live),
            (json!({}), "Unknown", Life::Live),
            (json!({}), "Succeeded", Life::Finished),
            (deleted(30), "Running", Life::Terminating),
            (deleted(30), "Failed", Life::Finished),
            (deleted(0), "Running", Life::Finished),
            (deleted_mirror, "Running", Life::Live),
        ] {
            let Body::Pod(pod) = normalized::<Pod>(json!({"metadata": metadata, "status": {"phase": phase}}))
            else {
                panic!("not a pod")
            };
            assert_eq!(pod.life(), life, "{metadata} {phase}");
        }
    }

    #[test]
    fn changes_to_unused_fields_vanish() {
        let node = |beat: &str| {
            let conditions = json!([{"type": "Ready", "status": "True", "lastHeartbeatTime": beat}]);
            normalized::<Node>(
                json!({"metadata": {"name": "n", "resourceVersion": beat}, "status": {"conditions": conditions}}),
            )
        };
        assert_eq!(node("1"), node("2"));
    }

    #[test]
    fn the_pods_that_a_cloud_controller_lists_are_not_their_node_s_addresses() {
        let addresses = |provider: &str, internal: &[&str]| {
            let mut all =
                Vec::from_iter(internal.iter().map(|ip| json!({"type": "InternalIP", "address": ip})));
            all.push(json!({"type": "ExternalIP", "address": "192.0.2.1"}));
            let node =
                json!({"metadata": {}, "spec": {"providerID": provider}, "status": {"addresses": all}});
            let Body::Node(node) = normalized::<Node>(node) else { unreachable!() };
            node.addresses.join(" ")
        };
        let server = "openstack:///id";
        assert_eq!(addresses(server, &["10.6.0.5", "10.128.0.9"]), "10.6.0.5 192.0.2.1");
        assert_eq!(addresses(server, &["10.6.0.5", "fd00::9", "10.128.0.9"]), "10.6.0.5 192.0.2.1");
        assert_eq!(addresses(server, &["10.6.0.5", "fd00::5"]), "10.6.0.5 fd00::5 192.0.2.1");
        assert_eq!(addresses("other://id", &["10.6.0.5", "10.7.0.5"]), "10.6.0.5 10.7.0.5 192.0.2.1");
    }

    #[test]
    fn a_damaged_ledger_is_reported_and_never_taken_for_an_empty_one() {
        let object = json!({"metadata": {"name": "n"}, "spec": {"format": 1, "ports": [{"id": 7}]}});
        let Body::KuryrNode(node) = normalized::<KuryrNode>(object) else { panic!("not a ledger") };
        assert!(Ledger::from_wire(node).unwrap_err().0.contains("expected a string"));
    }

    #[test]
    fn a_pod_at_a_limit_is_served_and_one_past_it_has_a_problem() {
        let problem = |mirror: usize, ports: usize| {
            let metadata = json!({"annotations": {annotations::MIRROR: "m".repeat(mirror)}});
            let containers = vec![json!({"ports": [{"name": "a", "containerPort": 80}]}); ports];
            let pod = Pod::deserialize(json!({"metadata": metadata, "spec": {"containers": containers}}));
            let Body::Pod(pod) = pod.unwrap().normalize() else { unreachable!() };
            assert!(pod.named_ports.len() <= 1 && pod.static_uid.len() <= 128);
            pod.problem
        };
        assert_eq!(problem(128, 1000), "");
        assert!(problem(129, 1).contains("128 bytes") && problem(0, 1001).contains("1000 named"));
    }
}
