//! What the rest of the cluster means for one node's plan.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
};

use kuryr_proto::{ObjectName, pod::Life};
use kuryr_records::{
    guardrails::Terrain,
    ledger::{Address, Keep, Port, State, Subnet},
};

use super::{Index, NodeEntry, Wait};

/// Sets of strings hold the IDs of this node's ports.
#[derive(Clone, Debug, Default)]
pub struct Surroundings {
    /// Cooling ports whose addresses are still in use elsewhere. They are neither reused nor deleted.
    pub referred: BTreeSet<String>,
    /// Cooling ports that an EndpointSlice still lists.
    pub listed: BTreeSet<String>,
    /// Ports with an address that some pod has asked for.
    pub coveted: BTreeSet<String>,
    /// The addresses that this node's pods ask for and another node has, with their ports' states.
    pub elsewhere: BTreeMap<Address, State>,
    /// This node's pods for which another node keeps a port.
    pub kept_elsewhere: BTreeSet<ObjectName>,
    /// Kept ports whose pods are now on these nodes.
    pub departures: BTreeMap<String, String>,
    /// Kept ports that another ledger passes to this one, with their subnets.
    pub arrivals: Vec<(Port, Vec<Subnet>)>,
    /// Ports in passage, which two ledgers list and neither uses.
    pub shared: BTreeSet<String>,
    /// Pods with a kept port that their StatefulSets no longer seem to have.
    pub scaled_away: Vec<Keep>,
    /// The subnets on which pools are of use.
    pub open: Arc<BTreeSet<String>>,
    /// The groups that this node's ports have, and that are neither configured nor in use for policy.
    pub passing_groups: BTreeSet<String>,
    /// The addresses that no port has, in subnets that this node's pods wait for, where that is known.
    pub unused: BTreeMap<String, u64>,
    /// The UIDs of the waiting pods that a policy names as peers.
    pub peers: BTreeSet<String>,
    /// Held ports that such a policy has yet to admit.
    pub unadmitted: BTreeMap<String, Wait>,
    /// Set while a rule may shut pods out. One at another address than a pod's would slip past it.
    pub terrain: Option<Arc<Terrain>>,
    /// Some port of the cluster has yet to join the group of its class.
    pub is_classing: bool,
    /// Some port has yet to shed rules that may name a class.
    pub is_swapping: bool,
    /// Some running pod of the cluster has yet to get its groups.
    pub is_regrouping: bool,
}

impl Surroundings {
    /// The cooling ports that wait for somebody else.
    pub fn awaited(&self) -> BTreeSet<String> {
        &self.referred | &self.listed
    }
}

impl Index {
    pub fn surroundings(&self, name: &str) -> Surroundings {
        let node = self.node(name);
        let (referred, listed) = (self.referred(node), self.listed(node));
        let mut around = Surroundings { referred, listed, open: self.open.clone(), ..Default::default() };
        (around.is_classing, around.is_swapping) = (!self.unclassed.is_empty(), !self.unswapped.is_empty());
        around.is_regrouping = !self.regrouping.is_empty();
        around.terrain = self.terrain.clone().filter(|_| self.guardrails.may_shut_out_pods());
        for port in node.ports().iter().filter(|port| port.unadmitted && port.interface().is_empty()) {
            let wait = node.pod_on(port).and_then(|pod| self.wait_of(pod, port));
            around.unadmitted.extend(wait.map(|wait| (port.id.clone(), wait)));
        }
        let others = |nodes: &mut dyn Iterator<Item = &String>| -> Vec<&NodeEntry> {
            nodes.filter(|other| *other != name).map(|other| &**self.node(other)).collect()
        };
        let lists = |node: &NodeEntry, id: &str| node.ports().iter().any(|port| port.id == id);
        for port in node.ports() {
            around.passing_groups.extend(port.groups.iter().filter(|id| !self.is_lasting(id)).cloned());
            if port.addresses.iter().any(|address| self.coveters.has(address)) {
                around.coveted.insert(port.id.clone());
            }
            let Some(keep) = port.keep.as_ref().filter(|_| port.holder.is_none()) else { continue };
            if others(&mut self.kept_on.get(&keep.pod())).iter().any(|other| lists(other, &port.id)) {
                around.shared.insert(port.id.clone());
            }
            let pod = self.pod(&keep.pod()).filter(|pod| pod.life() == Life::Live);
            if let Some(pod) = pod.filter(|pod| ![name, ""].contains(&pod.node.as_str())) {
                around.departures.insert(port.id.clone(), pod.node.clone());
            }
            let set = self.namespace(&keep.namespace).stateful_sets.get(&keep.stateful_set);
            if pod.is_none() && set.is_none_or(|set| !set.has(keep.ordinal)) {
                around.scaled_away.push(Keep::clone(keep));
            }
        }
        for ledger in self.senders.get(&name.to_owned()).filter_map(|sender| self.node(sender).ledger()) {
            let coming = |port: &&Port| port.keep.as_ref().is_some_and(|keep| keep.moving_to == name);
            let with_subnets =
                |port: &Port| (port.clone(), ledger.addresses(port).map(|it| it.1.clone()).collect());
            around.arrivals.extend(ledger.ports.iter().filter(coming).map(with_subnets));
        }
        for pod in node.waiting() {
            around.peers.extend(self.naming(pod).next().map(|_| pod.uid.clone()));
            if !others(&mut self.kept_on.get(&pod.object_name())).is_empty() {
                around.kept_elsewhere.insert(pod.object_name());
            }
            for interface in node.desired_of(pod).into_iter().flat_map(|it| it.interfaces.iter().flatten()) {
                for address in &interface.addresses {
                    let mut ports =
                        others(&mut self.homes.get(&address.ip)).into_iter().flat_map(NodeEntry::ports);
                    let port = ports.find(|port| port.addresses.contains(address));
                    around.elsewhere.extend(port.map(|port| (address.clone(), port.state)));
                }
                for id in interface.networks.iter().flatten() {
                    let unused = self.size_of(id).map(|size| self.usage(id).unused(size));
                    around.unused.extend(unused.map(|unused| (id.clone(), unused)));
                }
            }
        }
        around
    }

    fn is_lasting(&self, group: &String) -> bool {
        let legacy = &self.config.namespace_sg;
        let legacy = [&legacy.sg_allow_from_default, &legacy.sg_allow_from_namespaces].into_iter().flatten();
        let mut configured = self.config.neutron_defaults.pod_security_groups.iter().chain(legacy);
        configured.any(|id| id == group) || self.current_groups.has(group)
    }

    /// The freed ports of a node whose addresses a load balancer or a rule still names.
    pub fn referred(&self, node: &NodeEntry) -> BTreeSet<String> {
        cooling(node, |address| self.references.has(address))
    }

    /// The freed ports of a node that are still Services' backends.
    pub fn listed(&self, node: &NodeEntry) -> BTreeSet<String> {
        cooling(node, |address| self.backends.has(address))
    }
}

/// The IDs of the node's cooling ports that have such an address.
pub(super) fn cooling(node: &NodeEntry, matches: impl Fn(&IpAddr) -> bool) -> BTreeSet<String> {
    if node.counts.in_transit == 0 {
        return BTreeSet::new();
    }
    let is_such =
        |port: &&Port| port.state == State::Cooling && port.addresses.iter().any(|it| matches(&it.ip));
    node.ports().iter().filter(is_such).map(|port| port.id.clone()).collect()
}
