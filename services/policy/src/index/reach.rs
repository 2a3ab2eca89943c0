//! Which namespaces and Services each policy can bear on, so that neither a change nor a plan looks at the others.

use std::collections::BTreeSet;

use kuryr_proto::{NetworkPolicy, ObjectName, Selector, network_policy::Rule};
use kuryr_runtime::multimap::MultiMap;

use super::{Index, within};
use crate::{index::peers::Peers, model::covers};

/// Pairs of a policy and something else, found from either side.
struct Relation<T> {
    by_policy: MultiMap<ObjectName, T>,
    policies: MultiMap<T, ObjectName>,
}

impl<T> Default for Relation<T> {
    fn default() -> Self {
        Self { by_policy: MultiMap::default(), policies: MultiMap::default() }
    }
}

impl<T: Ord + Clone> Relation<T> {
    fn set(&mut self, policy: &ObjectName, other: &T, holds: bool) {
        self.by_policy.set(policy, other, holds);
        self.policies.set(other, policy, holds);
    }

    fn replace_others(&mut self, policy: &ObjectName, others: Vec<T>) {
        let before = Vec::from_iter(self.by_policy.get(policy).cloned());
        before.iter().for_each(|other| self.set(policy, other, false));
        others.iter().for_each(|other| self.set(policy, other, true));
    }

    fn replace_policies(&mut self, other: &T, policies: Vec<ObjectName>) {
        let before = Vec::from_iter(self.policies.get(other).cloned());
        before.iter().for_each(|policy| self.set(policy, other, false));
        policies.iter().for_each(|policy| self.set(policy, other, true));
    }
}

#[derive(Default)]
pub struct Reach {
    /// A policy's own namespace, and those that it chooses by their labels.
    namespaces: Relation<String>,
    /// The policies that name all namespaces, or addresses that pods of any may have.
    roaming: BTreeSet<ObjectName>,
    /// The Services with a backend that a policy's egress may allow.
    services: Relation<ObjectName>,
}

fn selectors(policy: &NetworkPolicy) -> impl Iterator<Item = &Selector> {
    policy.rules().flat_map(|rule| &rule.peers).filter_map(|peer| peer.namespaces.as_ref())
}

fn roams(policy: &NetworkPolicy) -> bool {
    let has_blocks =
        |rule: &Rule| rule.peers.is_empty() || rule.peers.iter().any(|peer| !peer.cidr.is_empty());
    let egress = policy.egress.iter().flat_map(|all| &all.rules);
    selectors(policy).any(|selector| selector.terms.is_empty())
        || egress.filter(|rule| **rule != Rule::default()).any(has_blocks)
}

/// Nothing, if one rule allows everything anyway.
fn limited_egress(policy: &NetworkPolicy) -> &[Rule] {
    let rules = policy.egress.as_ref().map(|all| all.rules.as_slice());
    rules.filter(|rules| !rules.contains(&Rule::default())).unwrap_or_default()
}

impl Index {
    /// Without those that only an empty selector names.
    pub fn namespaces_of<'a>(&'a self, policy: &NetworkPolicy) -> impl Iterator<Item = &'a String> + use<'a> {
        self.reach.namespaces.by_policy.get(&policy.object_name())
    }

    pub fn services_of<'a>(
        &'a self,
        policy: &NetworkPolicy,
    ) -> impl Iterator<Item = &'a ObjectName> + use<'a> {
        self.reach.services.by_policy.get(&policy.object_name())
    }

    pub(super) fn policies_reaching(&self, namespace: &String) -> impl Iterator<Item = &NetworkPolicy> {
        let names = self.reach.namespaces.policies.get(namespace).chain(&self.reach.roaming);
        names.map(|name| &self.policies[name])
    }

    pub(super) fn policies_using(&self, service: &ObjectName) -> impl Iterator<Item = &NetworkPolicy> {
        let callers = self.reach.services.policies.get(service).map(|name| &self.policies[name]);
        callers.chain(within(&self.policies, &service.namespace))
    }

    pub(super) fn link_policy(&mut self, name: &ObjectName) {
        let policy = self.policies.get(name);
        let known = self.namespaces.keys().chain([&name.namespace]);
        let namespaces =
            Vec::from_iter(known.filter(|it| policy.is_some_and(|own| self.chooses(own, it))).cloned());
        let roams = policy.is_some_and(roams);
        let candidates = self.slices.keys().filter(|it| roams || namespaces.contains(&it.namespace));
        let services =
            candidates.filter(|it| policy.is_some_and(|own| self.may_call(own, it))).cloned().collect();
        self.reach.namespaces.replace_others(name, namespaces);
        self.reach.services.replace_others(name, services);
        _ = if roams { self.reach.roaming.insert(name.clone()) } else { self.reach.roaming.remove(name) };
    }

    pub(super) fn link_namespace(&mut self, name: &String) {
        let policies = self.policies.values().filter(|policy| self.chooses(policy, name));
        self.reach.namespaces.replace_policies(name, policies.map(NetworkPolicy::object_name).collect());
        let services = self.slices.range(ObjectName::new(name, "")..).map(|(service, _)| service);
        for service in Vec::from_iter(services.take_while(|it| it.namespace == *name).cloned()) {
            self.link_service(&service);
        }
    }

    pub(super) fn link_service(&mut self, name: &ObjectName) {
        let callers = self.policies_reaching(&name.namespace).filter(|policy| self.may_call(policy, name));
        self.reach.services.replace_policies(name, callers.map(NetworkPolicy::object_name).collect());
    }

    fn chooses(&self, policy: &NetworkPolicy, namespace: &String) -> bool {
        let labels = self.namespaces.get(namespace).map(|it| &it.labels);
        let matches = |it: &Selector| !it.terms.is_empty() && labels.is_some_and(|labels| it.matches(labels));
        policy.namespace == *namespace || selectors(policy).any(matches)
    }

    /// It leaves the pods out of account, so that their changes do not change it.
    fn may_call(&self, policy: &NetworkPolicy, service: &ObjectName) -> bool {
        let slices = self.slices.get(service).into_iter().flat_map(|all| all.values());
        let mut pairs = slices.flat_map(|slice| limited_egress(policy).iter().map(move |rule| (slice, rule)));
        pairs.any(|(slice, rule)| {
            let by_name = rule.ports.iter().any(|ports| !ports.name.is_empty());
            if !by_name && !slice.ports.iter().any(|it| covers(rule, &it.protocol, it.port, None)) {
                return false;
            }
            let peers = Peers::new(self, policy, rule);
            let mut addresses = slice.endpoints.iter().filter_map(|it| it.address.parse().ok());
            peers.reach(&service.namespace)
                || (peers.have_blocks() && addresses.any(|it| peers.in_blocks(it)))
        })
    }
}
