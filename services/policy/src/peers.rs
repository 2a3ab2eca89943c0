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

use crate::cluster::Cluster;

pub struct Peers<'a> {
    cluster: &'a Cluster,
    namespace: &'a str,
    selectors: Vec<&'a Peer>,
    /// With no peers at all, every address.
    pub blocks: BTreeSet<IpNet>,
}

impl<'a> Peers<'a> {
    pub fn new(cluster: &'a Cluster, policy: &'a NetworkPolicy, rule: &'a Rule) -> Self {
        let (selectors, blocks): (Vec<_>, Vec<_>) = rule.peers.iter().partition(|peer| peer.cidr.is_empty());
        let remains = |peer: &Peer| {
            // An exception that cannot be read must not widen the block.
            let holes = peer.except.iter().map(|text| prefixes::parse(text)).collect::<Option<Vec<_>>>()?;
            Some(prefixes::subtract(prefixes::parse(&peer.cidr)?, &holes))
        };
        let everyone = prefixes::everyone().into_iter().filter(|_| rule.peers.is_empty());
        let blocks = blocks.into_iter().filter_map(remains).flatten().chain(everyone).collect();
        Self { cluster, namespace: &policy.namespace, selectors, blocks }
    }

    fn reaches(&self, peer: &Peer, namespace: &str) -> bool {
        match &peer.namespaces {
            None => namespace == self.namespace,
            // One that is not known yet has no labels that can be trusted to be absent.
            Some(selector) => {
                self.cluster.namespaces.get(namespace).is_some_and(|it| selector.matches(&it.labels))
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
        self.blocks.iter().any(|block| block.contains(&address))
    }

    /// Whether a change of the pod can change what the rule comes to.
    pub fn may_concern(&self, pod: &Pod, rule: &Rule) -> bool {
        self.selects(pod)
            || (!self.blocks.is_empty() && rule.ports.iter().any(|it| pod.numbers_of(it).next().is_some()))
    }

    /// The pods that its selectors name.
    pub fn pods(&self) -> Vec<&'a Pod> {
        let known = self.cluster.namespaces.keys().map(String::as_str).filter(|name| *name != self.namespace);
        let reached = known
            .chain([self.namespace])
            .filter(|name| self.selectors.iter().any(|it| self.reaches(it, name)));
        reached.flat_map(|name| self.cluster.pods_in(name)).filter(|pod| self.selects(pod)).collect()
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
