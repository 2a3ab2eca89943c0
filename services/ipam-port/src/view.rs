//! The cluster as the watcher shows it, by node.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    fmt,
};

use kuryr_proto::{Key, Kind, KuryrPort, Node, Pod, object::Body, pod::Life};
use kuryr_records::{
    Ledger, Unreadable,
    ledger::{Holder, Port},
};
use kuryr_runtime::subscription::Change;

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PodKey {
    pub namespace: String,
    pub name: String,
}

impl PodKey {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self { namespace: namespace.to_owned(), name: name.to_owned() }
    }

    pub fn of(holder: &Holder) -> Self {
        Self::new(&holder.namespace, &holder.name)
    }
}

impl fmt::Display for PodKey {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

/// A ledger as the API server has it.
#[derive(Clone, Debug, PartialEq)]
pub struct Stored {
    pub version: u64,
    pub ledger: Result<Ledger, Unreadable>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeView {
    pub node: Option<Node>,
    pub stored: Option<Stored>,
    /// Without those on the host's network.
    pub pods: BTreeMap<PodKey, Pod>,
    pub records: BTreeMap<PodKey, KuryrPort>,
}

impl NodeView {
    pub fn ledger(&self) -> Option<&Ledger> {
        self.stored.as_ref()?.ledger.as_ref().ok()
    }

    pub fn ports(&self) -> &[Port] {
        self.ledger().map_or(&[], |ledger| &ledger.ports)
    }

    pub fn pod_of(&self, holder: &Holder) -> Option<&Pod> {
        self.pods.get(&PodKey::of(holder)).filter(|pod| pod.runtime_uid() == holder.uid)
    }

    /// The pods that can still run and hold none of `ports`.
    pub fn portless<'a>(&'a self, ports: &[Port]) -> Vec<&'a Pod> {
        let holders = ports.iter().filter_map(|port| port.holder.as_ref());
        let holders: HashSet<_> =
            holders.map(|holder| (&*holder.namespace, &*holder.name, &*holder.uid)).collect();
        let portless = |pod: &&Pod| !holders.contains(&(&*pod.namespace, &*pod.name, pod.runtime_uid()));
        self.pods.values().filter(|pod| pod.life() != Life::Finished).filter(portless).collect()
    }

    pub fn waiting(&self) -> Vec<&Pod> {
        let mut pods = self.portless(self.ports());
        pods.retain(|pod| pod.life() == Life::Live && self.node.is_some());
        pods
    }

    fn holders(&self) -> HashSet<(PodKey, String, bool)> {
        let held = self.ports().iter().filter_map(|port| Some((port.holder.as_ref()?, port)));
        held.map(|(holder, port)| (PodKey::of(holder), port.id.clone(), port.active)).collect()
    }
}

/// What needs another look.
#[derive(Debug, Default)]
pub struct Touched {
    pub nodes: BTreeSet<String>,
    pub pods: BTreeSet<PodKey>,
    pub lost_ledgers: Vec<String>,
}

#[derive(Default)]
pub struct View {
    /// Unscheduled pods are under the empty name.
    nodes: BTreeMap<String, NodeView>,
    pod_nodes: HashMap<PodKey, String>,
    record_nodes: HashMap<PodKey, String>,
}

impl View {
    pub fn node(&self, name: &str) -> &NodeView {
        static NOTHING: NodeView =
            NodeView { node: None, stored: None, pods: BTreeMap::new(), records: BTreeMap::new() };
        self.nodes.get(name).unwrap_or(&NOTHING)
    }

    pub fn nodes(&self) -> impl Iterator<Item = (&String, &NodeView)> {
        self.nodes.iter().filter(|(name, _)| !name.is_empty())
    }

    pub fn unscheduled(&self) -> impl Iterator<Item = &Pod> {
        self.node("").pods.values().filter(|pod| pod.life() == Life::Live)
    }

    pub fn pod(&self, key: &PodKey) -> Option<&Pod> {
        self.node(self.pod_nodes.get(key)?).pods.get(key)
    }

    pub fn record(&self, key: &PodKey) -> Option<&KuryrPort> {
        self.node(self.record_nodes.get(key)?).records.get(key)
    }

    pub fn is_listed_elsewhere(&self, node: &str, port_id: &str) -> bool {
        let lists = |view: &NodeView| view.ports().iter().any(|port| port.id == port_id);
        !lists(self.node(node)) && self.nodes.values().any(lists)
    }

    pub fn everything(&self) -> Touched {
        Touched {
            nodes: self.nodes().map(|(name, _)| name.clone()).collect(),
            pods: self.pod_nodes.keys().chain(self.record_nodes.keys()).cloned().collect(),
            lost_ledgers: Vec::new(),
        }
    }

    pub fn apply(&mut self, changes: Vec<Change>) -> Touched {
        let mut touched = Touched::default();
        for change in changes {
            match change {
                Change::Upsert(Body::KuryrNode(record)) => {
                    let (name, version) = (record.name.clone(), record.resource_version);
                    // Our own later write may be here already.
                    if self.node(&name).stored.as_ref().is_none_or(|stored| stored.version < version) {
                        self.store(
                            &name,
                            Some(Stored { version, ledger: Ledger::from_wire(record) }),
                            &mut touched,
                        );
                    }
                }
                Change::Upsert(body) => self.set(body.key(), Some(body), &mut touched),
                Change::Remove(key) => self.set(key, None, &mut touched),
            }
        }
        for name in &touched.nodes {
            if self.nodes.get(name) == Some(&NodeView::default()) {
                self.nodes.remove(name);
            }
        }
        touched.nodes.remove("");
        touched
    }

    /// Takes a ledger that was just written or read.
    pub fn store(&mut self, name: &str, stored: Option<Stored>, touched: &mut Touched) {
        let node = self.edit(name, touched);
        let (before, was_readable) = (node.holders(), node.ledger().is_some());
        if std::mem::replace(&mut node.stored, stored).is_some() && node.stored.is_none() {
            touched.lost_ledgers.push(name.to_owned());
        }
        touched.pods.extend(before.symmetric_difference(&node.holders()).map(|(pod, ..)| pod.clone()));
        if !was_readable {
            touched.pods.extend(node.pods.keys().cloned());
        }
    }

    fn set(&mut self, key: Key, body: Option<Body>, touched: &mut Touched) {
        let pod_key = PodKey::new(&key.namespace, &key.name);
        match key.kind {
            Kind::Pod => {
                if let Some(node) = self.pod_nodes.remove(&pod_key) {
                    self.edit(&node, touched).pods.remove(&pod_key);
                }
                if let Some(Body::Pod(pod)) = body
                    && !pod.host_network
                {
                    self.pod_nodes.insert(pod_key.clone(), pod.node.clone());
                    self.edit(&pod.node.clone(), touched).pods.insert(pod_key.clone(), pod);
                }
                touched.pods.insert(pod_key);
            }
            Kind::KuryrPort => {
                if let Some(node) = self.record_nodes.remove(&pod_key) {
                    self.edit(&node, touched).records.remove(&pod_key);
                }
                if let Some(Body::KuryrPort(record)) = body {
                    self.record_nodes.insert(pod_key.clone(), record.node.clone());
                    self.edit(&record.node.clone(), touched).records.insert(pod_key.clone(), record);
                }
                touched.pods.insert(pod_key);
            }
            Kind::Node => {
                self.edit(&key.name, touched).node =
                    if let Some(Body::Node(node)) = body { Some(node) } else { None };
            }
            Kind::KuryrNode => self.store(&key.name, None, touched),
            Kind::Unspecified => {}
        }
    }

    fn edit(&mut self, name: &str, touched: &mut Touched) -> &mut NodeView {
        touched.nodes.insert(name.to_owned());
        self.nodes.entry(name.to_owned()).or_default()
    }
}
