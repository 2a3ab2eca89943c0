//! What Kubernetes says of one connection, straight from its specification. It shares no logic with `desired`,
//! so that each can check the other.

use std::{collections::BTreeMap, net::IpAddr};

use ipnet::IpNet;
use kuryr_cloud::neutron::SecurityGroup;
use kuryr_proto::{
    ClusterNetworkPolicy, Namespace, NetworkPolicy, Node, ObjectName, Pod,
    cluster_network_policy::{Action, Pods, Rule},
    network_policy::{Peer, Ports},
};
use kuryr_records::grants::is_peer_of;

use crate::{
    index::{Index, within},
    model::rule::Direction,
};

/// What the verdict rests on, beside the two pods.
#[derive(Clone, Copy)]
pub struct Objects<'a> {
    pub policies: &'a BTreeMap<ObjectName, NetworkPolicy>,
    pub namespaces: &'a BTreeMap<String, Namespace>,
    pub cluster_policies: &'a BTreeMap<String, ClusterNetworkPolicy>,
    pub nodes: &'a BTreeMap<String, Node>,
    pub places: &'a BTreeMap<IpAddr, Place>,
}

/// What only the cloud knows of an address.
#[derive(Clone, Debug, Default)]
pub struct Place {
    /// The node whose own port has it.
    pub node: Option<String>,
    /// Those of its port.
    pub groups: Vec<SecurityGroup>,
}

impl<'a> From<&'a Index> for Objects<'a> {
    fn from(index: &'a Index) -> Self {
        static UNKNOWN: BTreeMap<IpAddr, Place> = BTreeMap::new();
        let Index { policies, namespaces, cluster_policies, nodes, .. } = index;
        Self { policies, namespaces, cluster_policies, nodes, places: &UNKNOWN }
    }
}

/// A pod at one of its addresses, or an address outside the cluster.
#[derive(Clone, Copy, Debug)]
pub struct End<'a> {
    pub address: IpAddr,
    pub pod: Option<&'a Pod>,
}

#[derive(Clone, Copy, Debug)]
pub struct Connection<'a> {
    pub source: End<'a>,
    pub destination: End<'a>,
    pub protocol: &'a str,
    pub port: u32,
}

#[derive(Debug, Default)]
pub struct Verdict<'a> {
    /// The ClusterNetworkPolicy that has the last word, with the rule's position, and whether that accepts.
    pub ruled_by: Option<(&'a ClusterNetworkPolicy, usize, bool)>,
    pub isolated_by: Vec<&'a NetworkPolicy>,
    /// The first policy that allows it, with the rule's position.
    pub allowed_by: Option<(&'a NetworkPolicy, usize)>,
}

impl Verdict<'_> {
    pub fn is_allowed(&self) -> bool {
        self.ruled_by
            .map_or(self.isolated_by.is_empty() || self.allowed_by.is_some(), |(.., accepts)| accepts)
    }
}

impl<'a> Connection<'a> {
    /// The end whose policies count in this direction, and the other.
    pub fn ends(&self, direction: Direction) -> (End<'a>, End<'a>) {
        match direction {
            Direction::Egress => (self.source, self.destination),
            Direction::Ingress => (self.destination, self.source),
        }
    }

    /// A connection needs both directions' consent.
    pub fn judge<'c>(&self, objects: impl Into<Objects<'c>>, direction: Direction) -> Verdict<'c> {
        let objects = objects.into();
        let ((own, other), mut verdict) = (self.ends(direction), Verdict::default());
        let Some(pod) = own.pod else { return verdict };
        verdict.ruled_by = self.ruling(objects, direction, false);
        if verdict.ruled_by.is_some() {
            return verdict;
        }
        for policy in within(objects.policies, &pod.namespace).filter(|policy| policy.selects(pod)) {
            let all = if direction == Direction::Ingress { &policy.ingress } else { &policy.egress };
            let Some(all) = all else { continue };
            verdict.isolated_by.push(policy);
            let allowing = all.rules.iter().position(|rule| {
                (rule.peers.is_empty() || rule.peers.iter().any(|peer| is_peer(objects, policy, peer, other)))
                    && (rule.ports.is_empty() || rule.ports.iter().any(|ports| self.is_on(ports)))
            });
            verdict.allowed_by = verdict.allowed_by.or(allowing.map(|at| (policy, at)));
        }
        if verdict.isolated_by.is_empty() {
            verdict.ruled_by = self.ruling(objects, direction, true);
        }
        verdict
    }

    /// The tier's first rule that matches, unless that passes. Of two policies with one priority, the first by name.
    fn ruling<'c>(
        &self,
        objects: Objects<'c>,
        direction: Direction,
        is_baseline: bool,
    ) -> Option<(&'c ClusterNetworkPolicy, usize, bool)> {
        let (own, other) = self.ends(direction);
        let applies = |policy: &&ClusterNetworkPolicy| {
            policy.is_baseline == is_baseline && policy.subject.iter().any(|it| is_among(objects, it, own))
        };
        let matching = objects.cluster_policies.values().filter(applies).filter_map(|policy| {
            let rules = if direction == Direction::Ingress { &policy.ingress } else { &policy.egress };
            let at = rules.iter().position(|rule| {
                is_named(objects, rule, other)
                    && (rule.ports.is_empty() || rule.ports.iter().any(|it| self.is_on(it)))
            })?;
            Some((policy, at, rules[at].action()))
        });
        let (policy, at, action) = matching.min_by_key(|(policy, ..)| (policy.priority, &policy.name))?;
        (action != Action::Pass).then_some((policy, at, action == Action::Accept))
    }

    fn is_on(&self, ports: &Ports) -> bool {
        let mut declared = self.destination.pod.iter().flat_map(|pod| &pod.named_ports);
        (ports.protocol.is_empty() || ports.protocol == self.protocol)
            && match ports.name.as_str() {
                "" => ports.first == 0 || (ports.first..=ports.last).contains(&self.port),
                name => {
                    declared.any(|it| it.name == name && it.protocol == self.protocol && it.port == self.port)
                }
            }
    }
}

fn is_among(objects: Objects, pods: &Pods, end: End) -> bool {
    end.pod.is_some_and(|pod| {
        let namespace = objects.namespaces.get(&pod.namespace);
        namespace.is_some_and(|it| pods.namespaces.iter().all(|selector| selector.matches(&it.labels)))
            && pods.pods.iter().all(|selector| selector.matches(&pod.labels))
    })
}

fn is_named(objects: Objects, rule: &Rule, other: End) -> bool {
    let host = objects.places.get(&other.address).and_then(|place| place.node.as_ref());
    let is_it =
        |node: &&Node| host == Some(&node.name) || node.addresses.contains(&other.address.to_string());
    rule.pods.iter().any(|pods| is_among(objects, pods, other))
        || rule.networks.iter().any(|text| text.parse::<IpNet>().is_ok_and(|it| it.contains(&other.address)))
        || rule
            .nodes
            .iter()
            .any(|selector| objects.nodes.values().filter(is_it).any(|it| selector.matches(&it.labels)))
}

fn is_peer(objects: Objects, policy: &NetworkPolicy, peer: &Peer, other: End) -> bool {
    if !peer.groups.is_empty() {
        let mut groups = objects.places.get(&other.address).into_iter().flat_map(|place| &place.groups);
        return groups.any(|group| {
            peer.groups.iter().any(|name| *name == group.name || name.eq_ignore_ascii_case(&group.id))
                && is_peer_of(&group.tags, &policy.namespace)
        });
    }
    if !peer.cidr.is_empty() {
        let holds = |text: &String| text.parse::<IpNet>().is_ok_and(|block| block.contains(&other.address));
        return holds(&peer.cidr) && !peer.except.iter().any(holds);
    }
    other.pod.is_some_and(|pod| {
        let in_namespace = match (&peer.namespaces, objects.namespaces.get(&pod.namespace)) {
            (None, _) => pod.namespace == policy.namespace,
            (Some(selector), namespace) => namespace.is_some_and(|it| selector.matches(&it.labels)),
        };
        in_namespace && peer.pods.as_ref().is_none_or(|selector| selector.matches(&pod.labels))
    })
}
