//! Whom one rule of a policy names. No I/O.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use ipnet::IpNet;
use kuryr_proto::{
    NetworkPolicy, Pod,
    network_policy::{Peer, Rule},
};
use kuryr_records::{
    group_set::{digest, terms},
    prefixes,
};
use serde_json::json;

use crate::index::Index;

pub struct Peers<'a> {
    index: &'a Index,
    pub policy: &'a NetworkPolicy,
    selectors: Vec<&'a Peer>,
    /// Security groups, by name or ID.
    pub groups: BTreeSet<&'a String>,
    /// Each with its exceptions. With no peers at all, every address.
    blocks: Vec<(IpNet, Vec<IpNet>)>,
}

impl<'a> Peers<'a> {
    pub fn new(index: &'a Index, policy: &'a NetworkPolicy, rule: &'a Rule) -> Self {
        let (selectors, blocks): (Vec<_>, Vec<_>) = rule.peers.iter().partition(|peer| peer.is_pods());
        let read = |peer: &Peer| {
            // An exception that cannot be read must not widen the block.
            let holes = peer.except.iter().map(|text| prefixes::parse(text)).collect::<Option<Vec<_>>>()?;
            Some((prefixes::parse(&peer.cidr)?, holes))
        };
        let everyone = rule.peers.is_empty().then(prefixes::everyone).into_iter().flatten();
        let blocks =
            blocks.into_iter().filter_map(read).chain(everyone.map(|all| (all, Vec::new()))).collect();
        Self {
            index,
            policy,
            selectors,
            blocks,
            groups: rule.peers.iter().flat_map(|peer| &peer.groups).collect(),
        }
    }

    pub fn have_blocks(&self) -> bool {
        !self.blocks.is_empty()
    }

    /// What is left of the blocks without their exceptions.
    pub fn prefixes(&self) -> BTreeSet<IpNet> {
        self.blocks.iter().flat_map(|(block, holes)| prefixes::subtract(*block, holes)).collect()
    }

    pub fn reach(&self, namespace: &str) -> bool {
        self.selectors.iter().any(|peer| self.reaches(peer, namespace))
    }

    fn reaches(&self, peer: &Peer, namespace: &str) -> bool {
        match &peer.namespaces {
            None => namespace == self.policy.namespace,
            // One that is not known yet has no labels that can be trusted to be absent.
            Some(selector) => {
                self.index.namespaces.get(namespace).is_some_and(|it| selector.matches(&it.labels))
            }
        }
    }

    pub fn selects(&self, pod: &Pod) -> bool {
        let matches = |peer: &&Peer| peer.pods.as_ref().is_none_or(|pods| pods.matches(&pod.labels));
        self.selectors.iter().any(|peer| matches(peer) && self.reaches(peer, &pod.namespace))
    }

    /// Whether its selectors would name a pod without labels, in a namespace with these.
    pub fn selects_stranger(&self, labels: &BTreeMap<String, String>) -> bool {
        self.selectors.iter().any(|peer| {
            peer.namespaces.as_ref().is_some_and(|namespaces| namespaces.matches(labels))
                && peer.pods.as_ref().is_none_or(|pods| pods.matches(&BTreeMap::new()))
        })
    }

    pub fn in_blocks(&self, address: IpAddr) -> bool {
        let holds = |prefix: &IpNet| prefix.contains(&address);
        self.blocks.iter().any(|(block, holes)| holds(block) && !holes.iter().any(holds))
    }

    /// Whether a change of the pod can change what the rule comes to.
    pub fn may_concern(&self, pod: &Pod, rule: &Rule) -> bool {
        self.selects(pod)
            || (self.have_blocks() && rule.ports.iter().any(|it| pod.numbers_of(it).next().is_some()))
    }

    /// The pods that its selectors name.
    pub fn pods(&self) -> Vec<&'a Pod> {
        let names_all = |peer: &&Peer| peer.namespaces.as_ref().is_some_and(|it| it.terms.is_empty());
        if self.selectors.iter().any(names_all) {
            return self.index.pods().filter(|pod| self.selects(pod)).collect();
        }
        let reached = self.index.namespaces_of(self.policy).filter(|name| self.reach(name));
        reached.flat_map(|name| self.index.pods_in(name)).filter(|pod| self.selects(pod)).collect()
    }

    /// The same for the same selectors; `None` if there are none.
    pub fn key(&self) -> Option<String> {
        let selectors = self
            .selectors
            .iter()
            .map(|peer| json!([terms(peer.pods.as_ref()), terms(peer.namespaces.as_ref())]));
        (!self.selectors.is_empty()).then(|| digest(&selectors.collect()))
    }
}
