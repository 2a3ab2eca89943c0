//! The groups of the ClusterNetworkPolicies: one for each class of peers, what each ruleset accepts, and what it leaves
//! of `pod_security_groups`. What it leaves of other groups is kept by their owners.

use std::collections::BTreeSet;

use ipnet::IpNet;
use kuryr_config::{Config, GroupsDriver, VifDriver};
use kuryr_proto::{ClusterNetworkPolicy, Pod};
use kuryr_records::{
    group_set::Owner,
    guardrails::{Action, Standing, Terrain},
    membership::additions,
    prefixes,
};

use super::{
    Translator,
    limits::{Ground, Keep},
    questions::{Answer, Question},
};
use crate::{
    index::Index,
    model::rule::{Direction, Remote, Rule, Service},
};

/// Labels and named ports are a tenant's to choose, and each standing costs the cluster a few groups.
const MOST_STANDINGS: usize = 32;

/// Why some of a policy is not enforced, whatever Neutron does.
pub fn caveats(index: &Index, config: &Config, policy: &ClusterNetworkPolicy) -> Vec<String> {
    if config.kubernetes.groups_driver != GroupsDriver::Policy {
        return vec!["[kubernetes] pod_security_groups_driver is not policy".into()];
    }
    let is_subject = |pod: &Pod| {
        let labels = index.namespaces.get(&pod.namespace).map(|it| &it.labels);
        policy.subject.as_ref().zip(labels).is_some_and(|(subject, labels)| subject.hold(pod, labels))
    };
    let unfiltered = index.nodes.values().find(|node| {
        let is_bare = VifDriver::parse(&node.vif_driver).is_ok_and(|it| !it.is_filtered());
        let is_open = |pod: &&Pod| is_bare || index.holding(pod).is_some_and(|it| it.is_unfiltered);
        index.pods_on(&node.name).filter(is_open).any(is_subject)
    });
    let unfiltered =
        unfiltered.map(|node| format!("no group filters its pods' ports on the node {}", node.name));
    policy.problems.iter().cloned().chain(unfiltered).collect()
}

impl<'a> Translator<'a> {
    pub(super) fn cluster(&mut self) {
        self.desired.title = "kuryr/cluster".into();
        self.desired.follows.terrain = true;
        let (terrain, defaults) = (self.terrain(), self.ask(Question::Defaults));
        let (Some(terrain), Some(Answer::Rules(defaults))) = (terrain, defaults) else { return };
        self.desired.sources = terrain.sources();
        let standings = self.served();
        let classes = standings.iter().flat_map(|it| &it.class).map(|class| (class, Some(class.key.clone())));
        let ground = Ground { terrain, classes: classes.collect() };
        ground.classes.keys().for_each(|class| self.desired.allow(&class.key, []));
        for (standing, direction) in standings.iter().flat_map(|it| Direction::BOTH.map(|way| (it, way))) {
            let (at, mut accepted) = (direction as usize, BTreeSet::new());
            if let Some(key) = standing.accepting_key(at) {
                if !self.desired.groups.contains_key(&key) {
                    let all = Rule::in_both_families(direction, &Service::default(), &Remote::Any).into();
                    let left =
                        self.cut(&self.knife(&ground, direction, &standing.rules[at], Keep::Accepted), &all);
                    self.desired.allow(&key, left.all());
                }
                accepted = self.desired.groups[&key].clone();
            }
            let keys =
                standing.remaining_keys(at).filter(|[_, pods]| !self.desired.groups.contains_key(pods));
            if let Some([outside, pods]) = keys {
                let left =
                    self.cut(&self.knife(&ground, direction, &standing.rules[at], Keep::NotDenied), defaults);
                self.desired.allow(&pods, &left.pods - &accepted);
                if !self.desired.groups.contains_key(&outside) {
                    self.desired.allow(&outside, left.outside);
                }
            }
        }
    }

    fn terrain(&mut self) -> Option<Terrain> {
        let (index, mut neighbours) = (self.index, BTreeSet::new());
        if index.guardrails.may_shut_out_pods() {
            neighbours.extend(
                self.ask_addresses(Question::Neighbours).into_iter().chain(index.forwarding_addresses()),
            );
            neighbours.extend(index.nodes.values().flat_map(|node| index.addresses_of_node(node)));
        }
        let Answer::Ranges { pods, services } = self.ask(Question::Ranges)? else { return None };
        Some(self.current(Terrain { pods: pods.clone(), neighbours, services: services.clone() }))
    }

    /// Those that have their groups go first.
    fn served(&mut self) -> BTreeSet<&'a Standing> {
        let (record, mut served) = (self.index.records.get(&Owner::Cluster), BTreeSet::new());
        for (namespace, standings) in self.index.standings() {
            let mut standings = Vec::from_iter(standings);
            if standings.len() > MOST_STANDINGS {
                standings.sort_by_cached_key(|standing| {
                    let remaining = (0..2).flat_map(|at| standing.remaining_keys(at)).flatten();
                    let mut keys = additions(standing).map(|it| it.key).chain(remaining);
                    keys.any(|key| record.is_none_or(|it| !it.groups.contains_key(&key)))
                });
                let note = format!(
                    "the ClusterNetworkPolicies treat the pods of the namespace {namespace} in over {MOST_STANDINGS} \
                     ways; the rest of them are isolated"
                );
                self.desired.notes.insert(("KuryrPolicyError", note));
            }
            served.extend(standings.into_iter().take(MOST_STANDINGS));
        }
        served
    }

    /// For a filter that knows only prefixes: whom a pod admits on a port, given whom it would without the
    /// ClusterNetworkPolicies. `None` stands for everyone.
    pub(super) fn guarded_sources(
        &mut self,
        pod: &Pod,
        port: Service,
        sources: Option<BTreeSet<IpNet>>,
    ) -> Option<BTreeSet<IpNet>> {
        self.desired.follows.pods |= !self.index.guardrails.is_empty();
        let rules = self.index.standing(pod).map(|it| &it.rules[0]);
        let rules = rules.filter(|it| it.has(Action::Deny) || (sources.is_some() && it.has(Action::Accept)));
        let Some(rules) = rules else { return sources };
        let Some(mut ground) = self.ground() else { return Some(BTreeSet::new()) };
        ground.classes.values_mut().for_each(|group| *group = None);
        let mut admitted = BTreeSet::new();
        for (keep, from) in [(Keep::Accepted, None), (Keep::NotDenied, sources)] {
            let from = from.unwrap_or_else(prefixes::everyone).into_iter();
            let from = from.map(|it| Rule::for_prefix(Direction::Ingress, &port, it)).collect();
            let left = self.cut(&self.knife(&ground, Direction::Ingress, rules, keep), &from);
            admitted.extend(left.all().filter_map(|rule| match rule.remote {
                Remote::Prefix(prefix) => Some(prefix),
                _ => prefixes::everyone().into_iter().find(|it| it.addr().is_ipv6() == rule.ipv6),
            }));
        }
        Some(admitted)
    }
}
