//! What Kubernetes says of one connection, straight from its specification. It shares no logic with `desired`,
//! so that each can check the other.

use std::{collections::BTreeMap, net::IpAddr};

use ipnet::IpNet;
use kuryr_proto::{
    Namespace, NetworkPolicy, ObjectName, Pod,
    network_policy::{Peer, Ports},
};

use crate::{
    index::{Index, within},
    model::rule::Direction,
};

/// What the verdict rests on, beside the two pods.
#[derive(Clone, Copy)]
pub struct Objects<'a> {
    pub policies: &'a BTreeMap<ObjectName, NetworkPolicy>,
    pub namespaces: &'a BTreeMap<String, Namespace>,
}

impl<'a> From<&'a Index> for Objects<'a> {
    fn from(index: &'a Index) -> Self {
        Self { policies: &index.policies, namespaces: &index.namespaces }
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
    pub isolated_by: Vec<&'a NetworkPolicy>,
    /// The first policy that allows it, with the rule's position.
    pub allowed_by: Option<(&'a NetworkPolicy, usize)>,
}

impl Verdict<'_> {
    pub fn is_allowed(&self) -> bool {
        self.isolated_by.is_empty() || self.allowed_by.is_some()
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
        verdict
    }

    fn is_on(&self, ports: &Ports) -> bool {
        let mut declared = self.destination.pod.iter().flat_map(|pod| &pod.named_ports);
        ports.protocol == self.protocol
            && match ports.name.as_str() {
                "" => ports.first == 0 || (ports.first..=ports.last).contains(&self.port),
                name => {
                    declared.any(|it| it.name == name && it.protocol == self.protocol && it.port == self.port)
                }
            }
    }
}

fn is_peer(objects: Objects, policy: &NetworkPolicy, peer: &Peer, other: End) -> bool {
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
