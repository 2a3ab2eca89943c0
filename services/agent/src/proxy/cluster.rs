//! What the proxy knows of the cluster, kept small, since every node holds all of it. No I/O.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::IpAddr,
};

use kuryr_bpf::id_of;
use kuryr_proto::{EndpointSlice, Key, Kind, Node, Pod, Service, ServicePort, object::Body};
use kuryr_runtime::{multimap::MultiMap, stream::Change};

#[derive(Default)]
pub struct Cluster {
    pub services: HashMap<Key, Box<Service>>,
    /// Those with hostPorts.
    pub pods: HashMap<Key, Box<Pod>>,
    pub nodes: BTreeMap<String, Node>,
    /// By their Service, which need not exist, and then by name.
    slices: HashMap<Key, HashMap<String, Slice>>,
    service_of_slice: HashMap<Key, String>,
    /// By number and protocol.
    pub node_ports: MultiMap<(u32, String), Key>,
}

pub struct Slice {
    /// Empty unless a Service owns it.
    pub service_uid: String,
    pub ports: Vec<ServicePort>,
    pub endpoints: Vec<Endpoint>,
}

/// Nodes and zones are given by `id_of` their names.
pub struct Endpoint {
    pub address: IpAddr,
    pub ready: bool,
    /// It terminates, and still serves.
    pub draining: bool,
    /// No node port may lead to it.
    pub is_foreign: bool,
    pub node: Option<u64>,
    pub hints: Option<Box<Hints>>,
}

pub struct Hints {
    pub nodes: Vec<u64>,
    pub zones: Vec<u64>,
}

impl From<EndpointSlice> for Slice {
    fn from(slice: EndpointSlice) -> Self {
        let ids = |names: &[String]| names.iter().map(|name| id_of(name)).collect();
        let mut endpoints = Vec::with_capacity(slice.endpoints.len());
        endpoints.extend(slice.endpoints.iter().filter_map(|it| {
            let is_hinted = !it.for_nodes.is_empty() || !it.for_zones.is_empty();
            Some(Endpoint {
                address: it.address.parse::<IpAddr>().ok()?.to_canonical(),
                ready: it.ready,
                draining: it.serving && it.terminating,
                is_foreign: it.foreign,
                node: (!it.node.is_empty()).then(|| id_of(&it.node)),
                hints: is_hinted
                    .then(|| Box::new(Hints { nodes: ids(&it.for_nodes), zones: ids(&it.for_zones) })),
            })
        }));
        Self { service_uid: slice.service_uid, ports: slice.ports.to_vec(), endpoints }
    }
}

/// What changes have outdated.
#[derive(Debug, Default, PartialEq)]
pub struct Outdated {
    /// Services and pods.
    pub owners: BTreeSet<Key>,
    pub nodes: bool,
}

impl Cluster {
    pub fn slices_of<'a>(&'a self, key: &Key, uid: &'a str) -> impl Iterator<Item = &'a Slice> + use<'a> {
        let named = self.slices.get(key).into_iter().flat_map(HashMap::values);
        named.filter(move |slice| slice.service_uid.is_empty() || slice.service_uid == uid)
    }

    pub fn zone_of(&self, node: &str) -> Option<u64> {
        self.nodes.get(node).filter(|node| !node.zone.is_empty()).map(|node| id_of(&node.zone))
    }

    /// Whether this node is the one to tell of what every node sees.
    pub fn is_reporter(&self, node: &str) -> bool {
        self.nodes.values().find(|node| node.ready).is_none_or(|first| first.name == node)
    }

    pub fn apply(&mut self, change: Change, own_node: &str, outdated: &mut Outdated) {
        let (key, body) = match change {
            Change::Upsert(body) => (body.key(), Some(body)),
            Change::Remove(key) => (key, None),
        };
        if key.kind == Kind::Service {
            self.set_node_ports(&key, body.as_ref(), outdated);
        }
        match (key.kind, body) {
            (_, Some(Body::Service(service))) => drop(self.services.insert(key.clone(), Box::new(service))),
            (_, Some(Body::Pod(pod))) => drop(self.pods.insert(key.clone(), Box::new(pod))),
            (Kind::Service, _) => drop(self.services.remove(&key)),
            (Kind::Pod, _) => drop(self.pods.remove(&key)),
            (Kind::EndpointSlice, body) => return self.set_slice(key, body, outdated),
            (Kind::Node, body) => {
                let zone = self.zone_of(own_node);
                match body {
                    Some(Body::Node(node)) => self.nodes.insert(key.name, node),
                    _ => self.nodes.remove(&key.name),
                };
                if zone != self.zone_of(own_node) {
                    outdated.owners.extend(self.services.keys().cloned());
                }
                outdated.nodes = true;
                return;
            }
            _ => return,
        }
        outdated.owners.insert(key);
    }

    fn set_node_ports(&mut self, key: &Key, body: Option<&Body>, outdated: &mut Outdated) {
        let after = if let Some(Body::Service(service)) = body { Some(service) } else { None };
        let [before, after] = [self.services.get(key).map(|it| &**it), after].map(|service| {
            BTreeSet::from_iter(
                service.iter().flat_map(|it| &it.node_ports).map(|it| (it.node_port, it.protocol.clone())),
            )
        });
        let changed = &before ^ &after;
        changed.iter().for_each(|port| self.node_ports.set(port, key, after.contains(port)));
        let clashes = |pod: &Pod| {
            pod.host_ports.iter().any(|it| changed.iter().any(|(number, _)| *number == it.host_port))
        };
        if !changed.is_empty() {
            outdated.owners.extend(self.pods.iter().filter(|it| clashes(it.1)).map(|it| it.0.clone()));
        }
    }

    fn set_slice(&mut self, key: Key, body: Option<Body>, outdated: &mut Outdated) {
        let service = |name| Key { kind: Kind::Service, namespace: key.namespace.clone(), name };
        if let Some(old) = self.service_of_slice.remove(&key).map(service) {
            if self.slices.get_mut(&old).is_some_and(|all| all.remove(&key.name).is_some() && all.is_empty())
            {
                self.slices.remove(&old);
            }
            outdated.owners.insert(old);
        }
        if let Some(Body::EndpointSlice(slice)) = body {
            let owner = service(slice.service.clone());
            self.slices.entry(owner.clone()).or_default().insert(key.name.clone(), slice.into());
            self.service_of_slice.insert(key, owner.name.clone());
            outdated.owners.insert(owner);
        }
    }
}
