//! The cluster as the watcher shows it, by node.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet, hash_map::Entry},
    net::IpAddr,
};

use kuryr_proto::{Key, Kind, KuryrPort, Node, ObjectName, Pod, object::Body, pod::Life};
use kuryr_records::{
    Ledger, Unreadable,
    ledger::{Holder, Port, State},
};
use kuryr_runtime::subscription::Change;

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
    pub pods: BTreeMap<ObjectName, Pod>,
    pub records: BTreeMap<ObjectName, KuryrPort>,
}

impl NodeView {
    pub fn ledger(&self) -> Option<&Ledger> {
        self.stored.as_ref()?.ledger.as_ref().ok()
    }

    pub fn ports(&self) -> &[Port] {
        self.ledger().map_or(&[], |ledger| &ledger.ports)
    }

    pub fn pod_of(&self, holder: &Holder) -> Option<&Pod> {
        self.pods.get(&holder.pod()).filter(|pod| pod.runtime_uid() == holder.uid)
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

    fn cooling(&self) -> impl Iterator<Item = &Port> {
        self.ports().iter().filter(|port| port.state == State::Cooling)
    }

    fn cooling_addresses(&self) -> Vec<IpAddr> {
        self.cooling().flat_map(|port| &port.addresses).map(|address| address.ip).collect()
    }

    fn holders(&self) -> HashSet<(ObjectName, String, bool)> {
        let held = self.ports().iter().filter_map(|port| Some((port.holder.as_ref()?, port)));
        held.map(|(holder, port)| (holder.pod(), port.id.clone(), port.active)).collect()
    }
}

/// What needs another look.
#[derive(Debug, Default)]
pub struct Touched {
    pub nodes: BTreeSet<String>,
    pub pods: BTreeSet<ObjectName>,
    pub lost_ledgers: Vec<String>,
}

#[derive(Default)]
pub struct View {
    /// Unscheduled pods are under the empty name.
    nodes: BTreeMap<String, NodeView>,
    pod_nodes: HashMap<ObjectName, String>,
    record_nodes: HashMap<ObjectName, String>,
    /// The addresses that each Service's record lists, and how many records list each address.
    members: HashMap<ObjectName, Vec<IpAddr>>,
    memberships: HashMap<IpAddr, u32>,
    /// The node of each cooling port's address.
    cooling: HashMap<IpAddr, String>,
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

    pub fn pod(&self, key: &ObjectName) -> Option<&Pod> {
        self.node(self.pod_nodes.get(key)?).pods.get(key)
    }

    pub fn record(&self, key: &ObjectName) -> Option<&KuryrPort> {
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
        let (before, was_readable, was_cooling) =
            (node.holders(), node.ledger().is_some(), node.cooling_addresses());
        if std::mem::replace(&mut node.stored, stored).is_some() && node.stored.is_none() {
            touched.lost_ledgers.push(name.to_owned());
        }
        touched.pods.extend(before.symmetric_difference(&node.holders()).map(|(pod, ..)| pod.clone()));
        if !was_readable {
            touched.pods.extend(node.pods.keys().cloned());
        }
        let cooling = node.cooling_addresses();
        was_cooling.iter().for_each(|address| drop(self.cooling.remove(address)));
        self.cooling.extend(cooling.into_iter().map(|address| (address, name.to_owned())));
    }

    fn set(&mut self, key: Key, body: Option<Body>, touched: &mut Touched) {
        let pod_key = ObjectName::new(&key.namespace, &key.name);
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
            Kind::KuryrLoadBalancer => {
                let record =
                    if let Some(Body::KuryrLoadBalancer(record)) = body { Some(record) } else { None };
                let addresses = record
                    .iter()
                    .flat_map(|record| &record.member_addresses)
                    .filter_map(|text| text.parse().ok());
                self.set_members(pod_key, addresses.collect(), touched);
            }
            Kind::Service | Kind::EndpointSlice | Kind::Unspecified => {}
        }
    }

    fn set_members(&mut self, service: ObjectName, addresses: Vec<IpAddr>, touched: &mut Touched) {
        addresses.iter().for_each(|address| *self.memberships.entry(*address).or_default() += 1);
        let before = if addresses.is_empty() {
            self.members.remove(&service)
        } else {
            self.members.insert(service, addresses)
        };
        for address in before.into_iter().flatten() {
            if let Entry::Occupied(mut count) = self.memberships.entry(address) {
                *count.get_mut() -= 1;
                if *count.get() == 0 {
                    count.remove();
                    touched.nodes.extend(self.cooling.get(&address).cloned());
                }
            }
        }
    }

    /// The freed ports of a node that a load balancer still sends traffic to.
    pub fn still_members(&self, node: &NodeView) -> BTreeSet<String> {
        let is_member =
            |port: &&Port| port.addresses.iter().any(|address| self.memberships.contains_key(&address.ip));
        node.cooling().filter(is_member).map(|port| port.id.clone()).collect()
    }

    fn edit(&mut self, name: &str, touched: &mut Touched) -> &mut NodeView {
        touched.nodes.insert(name.to_owned());
        self.nodes.entry(name.to_owned()).or_default()
    }
}
