//! The gRPC API, generated from `kuryr/v1/*.proto`.

tonic::include_proto!("kuryr.v1");

pub mod kubelet {
    tonic::include_proto!("v1");
}

/// The watcher's stream, with each object in bytes. A change is encoded once, however many subscribers get it.
pub mod encoded {
    include!(concat!(env!("OUT_DIR"), "/encoded/kuryr.v1.rs"));

    /// On the wire, the same as [`crate::SubscribeResponse`].
    #[derive(Clone, PartialEq, prost::Message)]
    pub struct SubscribeResponse {
        #[prost(bytes = "vec", repeated, tag = "1")]
        pub upserts: Vec<Vec<u8>>,
        #[prost(message, repeated, tag = "2")]
        pub removals: Vec<crate::Removal>,
        #[prost(bool, tag = "3")]
        pub snapshot_complete: bool,
        #[prost(message, repeated, tag = "4")]
        pub versions: Vec<crate::Version>,
        #[prost(uint32, tag = "5")]
        pub nodes: u32,
        #[prost(int64, tag = "6")]
        pub changed_us: i64,
    }
}

/// The encoded descriptors, for reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

/// Where the agent listens, unless `runtime_dir` is changed.
pub const AGENT_SOCKET: &str = "/run/kuryr/agent/grpc.sock";

impl Pod {
    /// For a view of all pods: decoding leaves room for four in each list. `numbers_of` needs the order.
    pub fn trimmed(mut self) -> Self {
        (self.addresses, self.named_ports) = (self.addresses.to_vec(), self.named_ports.to_vec());
        self.named_ports.sort_by(|a, b| (&a.name, &a.protocol, a.port).cmp(&(&b.name, &b.protocol, b.port)));
        self.named_ports.dedup();
        self
    }

    /// The UID in the pod's CNI calls. It outlives the mirrors of a static pod.
    pub fn runtime_uid(&self) -> &str {
        if self.is_static() { &self.static_uid } else { &self.uid }
    }

    pub fn is_static(&self) -> bool {
        !self.static_uid.is_empty()
    }

    /// The numbers that a policy's named port has on this pod.
    pub fn numbers_of(&self, ports: &network_policy::Ports) -> impl Iterator<Item = u32> {
        let first = self
            .named_ports
            .partition_point(|own| (&own.name, &own.protocol) < (&ports.name, &ports.protocol));
        let named = self.named_ports[first..].iter().take_while(|own| {
            !own.name.is_empty() && own.name == ports.name && own.protocol == ports.protocol
        });
        named.map(|own| own.port)
    }

    /// Its name among the carriers of a KuryrGroupSet.
    pub fn carrier(&self) -> String {
        format!("{}/{}/{}", self.namespace, self.name, self.runtime_uid())
    }

    pub fn object_name(&self) -> ObjectName {
        ObjectName::new(&self.namespace, &self.name)
    }
}

impl KuryrNetwork {
    pub fn subnets(&self) -> &[String] {
        if self.existing_subnets.is_empty() { &self.subnets } else { &self.existing_subnets }
    }
}

impl Selector {
    pub fn matches(&self, labels: &std::collections::BTreeMap<String, String>) -> bool {
        self.terms.iter().all(|term| {
            let allowed = |value| term.values.is_empty() || term.values.contains(value);
            labels.get(&term.key).is_some_and(allowed) != term.negated
        })
    }
}

impl NetworkPolicy {
    pub fn object_name(&self) -> ObjectName {
        ObjectName::new(&self.namespace, &self.name)
    }

    /// Of both directions.
    pub fn rules(&self) -> impl Iterator<Item = &network_policy::Rule> {
        self.ingress.iter().chain(&self.egress).flat_map(|all| &all.rules)
    }

    pub fn selects(&self, pod: &Pod) -> bool {
        pod.namespace == self.namespace && self.pods.as_ref().is_none_or(|pods| pods.matches(&pod.labels))
    }
}

impl cluster_network_policy::Pods {
    /// `namespace` is the labels of the pod's namespace.
    pub fn hold(&self, pod: &Pod, namespace: &std::collections::BTreeMap<String, String>) -> bool {
        self.namespaces.as_ref().is_none_or(|it| it.matches(namespace))
            && self.pods.as_ref().is_none_or(|it| it.matches(&pod.labels))
    }
}

impl KuryrIdentity {
    pub fn selects(&self, pod: &Pod) -> bool {
        pod.namespace == self.namespace && self.pods.as_ref().is_some_and(|pods| pods.matches(&pod.labels))
    }
}

impl network_policy::Peer {
    pub fn is_pods(&self) -> bool {
        self.cidr.is_empty() && self.groups.is_empty()
    }
}

impl StatefulSet {
    pub fn has(&self, ordinal: u32) -> bool {
        ordinal.checked_sub(self.first_ordinal).is_some_and(|index| index < self.replicas)
    }
}

/// What names an object in a stream. Names get reused, so this proves no identity.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Key {
    pub kind: Kind,
    pub namespace: String,
    pub name: String,
}

/// The name of a namespaced object of a known kind.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ObjectName {
    pub namespace: String,
    pub name: String,
}

impl ObjectName {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self { namespace: namespace.to_owned(), name: name.to_owned() }
    }
}

impl From<Key> for ObjectName {
    fn from(Key { namespace, name, .. }: Key) -> Self {
        Self { namespace, name }
    }
}

impl std::fmt::Display for ObjectName {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

impl object::Body {
    pub fn key(&self) -> Key {
        let (kind, namespace, name) = self.identity();
        Key { kind, namespace: namespace.to_owned(), name: name.to_owned() }
    }

    pub fn kind(&self) -> Kind {
        self.identity().0
    }

    /// Its kind, namespace and name.
    pub fn identity(&self) -> (Kind, &str, &str) {
        match self {
            Self::Pod(pod) => (Kind::Pod, pod.namespace.as_str(), &pod.name),
            Self::Node(node) => (Kind::Node, "", &node.name),
            Self::KuryrNode(ledger) => (Kind::KuryrNode, "", &ledger.name),
            Self::KuryrPort(port) => (Kind::KuryrPort, port.namespace.as_str(), &port.name),
            Self::Service(service) => (Kind::Service, service.namespace.as_str(), &service.name),
            Self::EndpointSlice(slice) => (Kind::EndpointSlice, slice.namespace.as_str(), &slice.name),
            Self::KuryrLoadBalancer(record) => {
                (Kind::KuryrLoadBalancer, record.namespace.as_str(), &record.name)
            }
            Self::Namespace(namespace) => (Kind::Namespace, "", &namespace.name),
            Self::KuryrNetwork(record) => (Kind::KuryrNetwork, record.namespace.as_str(), &record.name),
            Self::AttachmentDefinition(each) => {
                (Kind::AttachmentDefinition, each.namespace.as_str(), &each.name)
            }
            Self::StatefulSet(set) => (Kind::StatefulSet, set.namespace.as_str(), &set.name),
            Self::Machine(machine) => (Kind::Machine, machine.namespace.as_str(), &machine.name),
            Self::Ingress(each) => (Kind::Ingress, each.namespace.as_str(), &each.name),
            Self::IngressClass(class) => (Kind::IngressClass, "", &class.name),
            Self::OpenshiftRoute(each) => (Kind::OpenshiftRoute, each.namespace.as_str(), &each.name),
            Self::KuryrRouter(record) => (Kind::KuryrRouter, "", &record.name),
            Self::ClusterNetworkPolicy(policy) => (Kind::ClusterNetworkPolicy, "", &policy.name),
            Self::KuryrIdentity(each) => (Kind::KuryrIdentity, each.namespace.as_str(), &each.name),
            Self::KuryrGroupSet(record) => (Kind::KuryrGroupSet, "", &record.name),
            Self::NetworkPolicy(policy) => (Kind::NetworkPolicy, policy.namespace.as_str(), &policy.name),
        }
    }

    /// The node that the object belongs to; empty if there is none.
    pub fn node(&self) -> &str {
        match self {
            Self::Pod(pod) => &pod.node,
            Self::Node(node) => &node.name,
            Self::KuryrNode(ledger) => &ledger.name,
            Self::KuryrPort(port) => &port.node,
            _ => "",
        }
    }
}

impl From<Key> for Removal {
    fn from(Key { kind, namespace, name }: Key) -> Self {
        Self { kind: kind.into(), namespace, name }
    }
}

impl From<Removal> for Key {
    fn from(removal: Removal) -> Self {
        Self { kind: removal.kind(), namespace: removal.namespace, name: removal.name }
    }
}
