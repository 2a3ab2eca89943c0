//! KuryrGroupSet: the security groups that policy keeps for one owner, and their keys.

use std::collections::{BTreeMap, BTreeSet};

use kube::CustomResource;
use kuryr_proto::{self as proto, NetworkPolicy, network_policy::Ports};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The key of a set's only group.
pub const SOLE: &str = "all";
/// The keys of the two halves of `pod_security_groups`.
pub const INGRESS: &str = "ingress";
pub const EGRESS: &str = "egress";

/// The key of the group that admits Services' clients to the hosts' own ports.
pub const HOSTS: &str = "hosts";

/// Among the cluster's carriers, the name of the list of its classes' groups. Their keys start with it too.
pub const CLASSES: &str = "peers";

/// Only the policy service writes it. It is not namespaced, so that no tenant can.
#[derive(Clone, Debug, Default, PartialEq, CustomResource, Serialize, Deserialize, JsonSchema)]
#[kube(group = "openstack.org", version = "v1", kind = "KuryrGroupSet", shortname = "kgs")]
#[kube(doc = "The security groups of one policy, identity, node or namespace.")]
#[kube(printcolumn = r#"{"name": "Subject", "type": "string", "jsonPath": ".spec.subject"}"#)]
#[kube(printcolumn = r#"{"name": "Groups", "type": "string", "jsonPath": ".spec.groups"}"#)]
#[kube(printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    /// The owner's name, with its namespace if it has one.
    pub subject: String,
    /// That of the policy, when its rules were last complete.
    pub generation: i64,
    /// The IDs of the groups that pods can carry, by key.
    pub groups: BTreeMap<String, String>,
    /// The IDs of address groups, and of groups that go once no port has them.
    pub others: Vec<String>,
    /// Each pod address that a rule names, or is about to. None of these is given to another pod.
    pub addresses: Vec<String>,
    /// For a Service: the sources that all backends admit, by PROTOCOL/PORT. Other ports admit nobody.
    /// For the cluster: the ranges of pods and of Services, and the addresses among the pods' that are no pod's.
    pub sources: BTreeMap<String, Vec<String>>,
    /// The keys of the groups that a pod carries where no selector says so, by NAMESPACE/NAME/UID; and of those that
    /// stand in for a group of pod_security_groups, by its ID. For the cluster: the IDs of the groups that classes of peers
    /// have or had.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub carriers: BTreeMap<String, Vec<String>>,
    /// Those of the addresses that still lack a rule.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub pending: Vec<String>,
    /// Why rules are missing, if they are not simply on their way.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub problem: String,
}

impl From<KuryrGroupSet> for proto::KuryrGroupSet {
    fn from(KuryrGroupSet { metadata, spec }: KuryrGroupSet) -> Self {
        let Spec { subject, generation, groups, others, addresses, sources, carriers, pending, problem } =
            spec;
        let sources = sources.into_iter().map(|(port, prefixes)| (port, proto::Prefixes { prefixes }));
        Self {
            resource_version: crate::version(&metadata),
            name: metadata.name.unwrap_or_default(),
            sources: sources.collect(),
            carriers: carriers.into_iter().map(|(pod, keys)| (pod, proto::GroupKeys { keys })).collect(),
            subject,
            generation,
            groups,
            others,
            addresses,
            pending,
            problem,
        }
    }
}

impl From<proto::KuryrGroupSet> for Spec {
    fn from(record: proto::KuryrGroupSet) -> Self {
        let proto::KuryrGroupSet { subject, generation, groups, others, addresses, sources, .. } = record;
        let sources = sources.into_iter().map(|(port, sources)| (port, sources.prefixes)).collect();
        let carriers = record.carriers.into_iter().map(|(pod, carried)| (pod, carried.keys)).collect();
        let (pending, problem) = (record.pending, record.problem);
        Self { subject, generation, groups, others, addresses, sources, carriers, pending, problem }
    }
}

/// Whose set it is, by UID. Written out, it is the record's name.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Owner {
    Defaults,
    /// What stands in for `pod_security_groups` on ports that outside can reach.
    Exposed,
    Router,
    /// What the ClusterNetworkPolicies come to, all together.
    Cluster,
    Identity(String),
    Node(String),
    Namespace(String),
    Policy(String),
    Service(String),
}

impl Owner {
    pub fn parse(name: &str) -> Option<Self> {
        match name.split_once('.').map(|(kind, uid)| (kind, uid.to_owned())) {
            Some(("node", uid)) => Some(Self::Node(uid)),
            Some(("namespace", uid)) => Some(Self::Namespace(uid)),
            Some(("policy", uid)) => Some(Self::Policy(uid)),
            Some(("service", uid)) => Some(Self::Service(uid)),
            Some(("identity", uid)) => Some(Self::Identity(uid)),
            _ if name == "cluster" => Some(Self::Cluster),
            _ if name == "exposed" => Some(Self::Exposed),
            _ if name == "router" => Some(Self::Router),
            _ => (name == "defaults").then_some(Self::Defaults),
        }
    }
}

impl std::fmt::Display for Owner {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Defaults => f.write_str("defaults"),
            Self::Exposed => f.write_str("exposed"),
            Self::Router => f.write_str("router"),
            Self::Cluster => f.write_str("cluster"),
            Self::Identity(uid) => write!(f, "identity.{uid}"),
            Self::Node(uid) => write!(f, "node.{uid}"),
            Self::Namespace(uid) => write!(f, "namespace.{uid}"),
            Self::Policy(uid) => write!(f, "policy.{uid}"),
            Self::Service(uid) => write!(f, "service.{uid}"),
        }
    }
}

/// What a port that outside can reach carries in place of these groups. `None` until the record of `Owner::Exposed` says.
pub fn stand_ins(exposed: Option<&proto::KuryrGroupSet>, defaults: &[String]) -> Option<BTreeSet<String>> {
    let mut groups = BTreeSet::new();
    for id in defaults {
        let keys = &exposed?.carriers.get(id)?.keys;
        groups.extend(keys.is_empty().then(|| id.clone()));
        for key in keys {
            groups.insert(exposed?.groups.get(key)?.clone());
        }
    }
    Some(groups)
}

/// Short, and the same in every release.
pub fn digest(content: &serde_json::Value) -> String {
    let hash = ring::digest::digest(&ring::digest::SHA256, content.to_string().as_bytes());
    hash.as_ref()[..8].iter().map(|byte| format!("{byte:02x}")).collect()
}

pub fn terms(selector: Option<&proto::Selector>) -> serde_json::Value {
    let term = |term: &proto::selector::Term| serde_json::json!([term.key, term.values, term.negated]);
    selector.map(|selector| selector.terms.iter().map(term).collect()).unwrap_or_default()
}

pub(crate) fn named_ingress_ports(policy: &NetworkPolicy) -> impl Iterator<Item = &Ports> {
    let rules = policy.ingress.iter().flat_map(|ingress| &ingress.rules);
    rules.flat_map(|rule| &rule.ports).filter(|ports| !ports.name.is_empty())
}

/// The key of a policy's main group. It changes with whatever changes the groups that pods carry, so that such an
/// edit is one swap on each port, and never a moment with new rules on old members.
pub fn policy_key(policy: &NetworkPolicy) -> String {
    let names = BTreeSet::from_iter(named_ingress_ports(policy).map(|it| (&it.name, &it.protocol)));
    let pods = terms(policy.pods.as_ref());
    digest(&serde_json::json!([pods, policy.ingress.is_some(), policy.egress.is_some(), names]))
}

pub fn named_port_key(policy_key: &str, ports: &Ports, number: u32) -> String {
    format!("{policy_key}-{}-{}-{number}", ports.name, ports.protocol)
}
