//! What the ClusterNetworkPolicies say of one pod. Pods of which they say the same share their groups.
//!
//! A group's key is a digest of the rules that it stands for, so no pod gets a group made for an earlier version.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use ipnet::IpNet;
pub use kuryr_proto::cluster_network_policy::Action;
use kuryr_proto::{
    ClusterNetworkPolicy, KuryrGroupSet, NetworkPolicy, Pod, Selector,
    cluster_network_policy::{Pods, Rule},
};
use serde_json::{Value, json};

use crate::{
    annotations::SECURITY_GROUPS,
    group_set::{CLASSES, EGRESS, INGRESS, digest, terms},
    prefixes,
};

pub const GROUP: &str = "policy.networking.k8s.io";
pub const VERSION: &str = "v1alpha2";
pub const KIND: &str = "ClusterNetworkPolicy";
/// The type of our condition in a policy's status.
pub const CONDITION: &str = "KuryrEnforced";
/// The order of every pair in this module.
pub const DIRECTIONS: [&str; 2] = [INGRESS, EGRESS];

pub fn resource() -> kube::api::ApiResource {
    let kind = kube::api::GroupVersionKind::gvk(GROUP, VERSION, KIND);
    kube::api::ApiResource::from_gvk_with_plural(&kind, "clusternetworkpolicies")
}

/// One rule, as it bears on one subject. Selectors appear as their keys.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Step {
    pub is_baseline: bool,
    pub action: Action,
    pub pods: BTreeSet<String>,
    pub nodes: BTreeSet<String>,
    pub networks: BTreeSet<IpNet>,
    /// Protocols with their first and last ports. With neither these nor names, it takes in everything.
    pub ports: BTreeSet<(String, u32, u32)>,
    /// Only on egress, where each peer has numbers of its own for them.
    pub names: BTreeSet<String>,
}

impl Step {
    /// Whether it can treat a pod otherwise than something else at the same address.
    pub fn knows_pods(&self) -> bool {
        !self.pods.is_empty() || !self.names.is_empty()
    }

    pub fn has_addresses(&self) -> bool {
        !self.nodes.is_empty() || !self.networks.is_empty()
    }
}

/// The steps for one direction, in their order.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ruleset(pub Vec<Step>);

impl Ruleset {
    pub fn has(&self, action: Action) -> bool {
        self.0.iter().any(|step| step.action == action)
    }

    fn content(&self) -> Value {
        let content = |Step { is_baseline, action, pods, nodes, networks, ports, names }: &Step| {
            json!([is_baseline, *action as i32, pods, nodes, networks, ports, names])
        };
        self.0.iter().map(content).collect()
    }

    pub fn key(&self) -> String {
        digest(&self.content())
    }

    /// The same for rulesets that differ only in which pods they name.
    pub fn outline(&self) -> Self {
        let blur =
            |step: &Step| Step { pods: step.pods.iter().map(|_| String::new()).collect(), ..step.clone() };
        Self(self.0.iter().map(blur).collect())
    }

    /// As far as it bears on what is no pod.
    pub fn of_addresses(&self) -> Self {
        let steps =
            self.0.iter().filter(|it| it.has_addresses() && (it.names.is_empty() || !it.ports.is_empty()));
        Self(
            steps
                .map(|step| Step { pods: BTreeSet::new(), names: BTreeSet::new(), ..step.clone() })
                .collect(),
        )
    }
}

/// What is to be cut out of a group's rules. A direction with no Deny has no steps.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Limits(pub [Ruleset; 2]);

impl Limits {
    fn new(rules: [Ruleset; 2]) -> Self {
        Self(rules.map(|it| if it.has(Action::Deny) { it } else { Ruleset::default() }))
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub fn is_in(key: &str) -> bool {
        key.contains('~')
    }

    /// The key of the group that has what these limits leave of another.
    pub fn key_for(&self, key: &str) -> String {
        match self.is_empty() {
            true => key.to_owned(),
            false => format!("{key}~{}", digest(&self.0.iter().map(Ruleset::content).collect())),
        }
    }
}

/// The pods that no rule tells apart as peers. They carry a group with no rules, by which others admit them.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PeerClass {
    /// That group's.
    pub key: String,
    pub selectors: BTreeSet<String>,
    /// The name, protocol and number of each port that an egress rule names.
    pub ports: BTreeSet<(String, String, u32)>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Standing {
    /// `None` while no rule names pods.
    pub class: Option<PeerClass>,
    /// Without the baseline's where a NetworkPolicy isolates the pod.
    pub rules: [Ruleset; 2],
    /// Whether `pod_security_groups` have the last word, and not a NetworkPolicy or a chosen group.
    pub has_defaults: [bool; 2],
}

impl Standing {
    /// For a group with rules in these directions.
    pub fn limits(&self, directions: [bool; 2]) -> Limits {
        Limits::new([0, 1].map(|at| if directions[at] { self.rules[at].clone() } else { Ruleset::default() }))
    }

    /// For the group that admits the pod's own node. kubelet's probes always come in.
    pub fn node_limits(&self) -> Limits {
        Limits::new([Ruleset::default(), self.rules[1].of_addresses()])
    }

    pub fn is_limited(&self) -> bool {
        self.rules.iter().any(|it| it.has(Action::Deny))
    }

    /// The key of the group with what the rules of a direction accept, if they can accept anything.
    pub fn accepting_key(&self, at: usize) -> Option<String> {
        let rules = &self.rules[at];
        rules.has(Action::Accept).then(|| format!("accept-{}-{}", DIRECTIONS[at], rules.key()))
    }

    /// The keys of the two groups with what is left of `pod_security_groups`: for what is no pod, and for pods. The
    /// first has many rules, and is shared more widely.
    pub fn remaining_keys(&self, at: usize) -> Option<[String; 2]> {
        let (rules, way) = (&self.rules[at], DIRECTIONS[at]);
        (self.has_defaults[at] && rules.has(Action::Deny)).then(|| {
            [format!("outside-{way}-{}", rules.outline().key()), format!("pods-{way}-{}", rules.key())]
        })
    }
}

/// All of the cluster's ClusterNetworkPolicies.
#[derive(Clone, Debug, Default)]
pub struct Guardrails {
    /// In their order, each with its subject and its steps.
    policies: Vec<(Pods, [Vec<Step>; 2])>,
    pods: BTreeMap<String, Pods>,
    pub nodes: BTreeMap<String, Selector>,
    port_names: BTreeSet<String>,
}

impl Guardrails {
    pub fn new<'a>(policies: impl IntoIterator<Item = &'a ClusterNetworkPolicy>) -> Self {
        let (mut policies, mut all) = (Vec::from_iter(policies), Self::default());
        policies.sort_by_key(|it| (it.is_baseline, it.priority, &it.name));
        for policy in policies {
            let Some(subject) = policy.subject.clone() else { continue };
            let steps = [&policy.ingress, &policy.egress].map(|rules| {
                let steps = rules.iter().map(|rule| all.step(policy.is_baseline, rule));
                Vec::from_iter(steps.filter(|step| step.has_addresses() || !step.pods.is_empty()))
            });
            all.port_names.extend(steps[1].iter().flat_map(|step| step.names.clone()));
            all.policies.push((subject, steps));
        }
        all
    }

    fn step(&mut self, is_baseline: bool, rule: &Rule) -> Step {
        let of_pods = |it: &Pods| digest(&json!([terms(it.namespaces.as_ref()), terms(it.pods.as_ref())]));
        let of_nodes = |it: &Selector| digest(&terms(Some(it)));
        self.pods.extend(rule.pods.iter().map(|it| (of_pods(it), it.clone())));
        self.nodes.extend(rule.nodes.iter().map(|it| (of_nodes(it), it.clone())));
        let (numbered, named): (Vec<_>, Vec<_>) = rule.ports.iter().partition(|it| it.name.is_empty());
        Step {
            is_baseline,
            action: rule.action(),
            pods: rule.pods.iter().map(of_pods).collect(),
            nodes: rule.nodes.iter().map(of_nodes).collect(),
            networks: rule.networks.iter().filter_map(|text| prefixes::parse(text)).collect(),
            ports: numbered.iter().map(|it| (it.protocol.clone(), it.first, it.last)).collect(),
            names: named.iter().map(|it| it.name.clone()).collect(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.policies.is_empty()
    }

    /// Whether some pod may be refused where something else at its address would be admitted.
    pub fn may_shut_out_pods(&self) -> bool {
        let mut steps = self.policies.iter().flat_map(|(_, steps)| steps).flatten();
        steps.any(|step| step.action != Action::Accept && step.knows_pods())
    }

    /// `namespace` is the labels of the pod's, and `policies` are those in it.
    pub fn standing<'a>(
        &self,
        pod: &Pod,
        namespace: &BTreeMap<String, String>,
        policies: impl Iterator<Item = &'a NetworkPolicy>,
    ) -> Standing {
        let (mut is_isolated, mut standing) = ([false; 2], Standing::default());
        if self.is_empty() {
            return standing;
        }
        for policy in policies.filter(|policy| policy.selects(pod)) {
            is_isolated =
                [is_isolated[0] || policy.ingress.is_some(), is_isolated[1] || policy.egress.is_some()];
        }
        let has_chosen = is_isolated == [false; 2] && pod.annotations.contains_key(SECURITY_GROUPS);
        standing.has_defaults = is_isolated.map(|it| !it && !has_chosen);
        let named = |names: &BTreeSet<String>| {
            Vec::from_iter(pod.named_ports.iter().filter(|it| names.contains(&it.name)))
        };
        for (_, [ingress, egress]) in self.policies.iter().filter(|(subject, _)| subject.hold(pod, namespace))
        {
            for mut step in ingress.iter().filter(|it| !(it.is_baseline && is_isolated[0])).cloned() {
                let names = std::mem::take(&mut step.names);
                step.ports.extend(named(&names).iter().map(|it| (it.protocol.clone(), it.port, it.port)));
                standing.rules[0].0.extend((names.is_empty() || !step.ports.is_empty()).then_some(step));
            }
            standing.rules[1]
                .0
                .extend(egress.iter().filter(|it| !(it.is_baseline && is_isolated[1])).cloned());
        }
        if !self.pods.is_empty() || !self.port_names.is_empty() {
            let holding = self.pods.iter().filter(|(_, pods)| pods.hold(pod, namespace));
            let selectors = BTreeSet::from_iter(holding.map(|(key, _)| key.clone()));
            let ports =
                named(&self.port_names).into_iter().map(|it| (it.name.clone(), it.protocol.clone(), it.port));
            let ports = BTreeSet::from_iter(ports);
            let key = format!("{CLASSES}-{}", digest(&json!([selectors, ports])));
            standing.class = Some(PeerClass { key, selectors, ports });
        }
        standing
    }
}

/// Where pods and load balancers can be. A rule can leave some pods out only by leaving out all that may be one.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Terrain {
    pub pods: Vec<IpNet>,
    /// The addresses among those of VMs and nodes.
    pub neighbours: BTreeSet<IpAddr>,
    pub services: Vec<IpNet>,
}

impl Terrain {
    const KEYS: [&str; 3] = ["pods", "neighbours", "services"];

    /// From the record of `Owner::Cluster`.
    pub fn read(record: &KuryrGroupSet) -> Option<Self> {
        let [pods, neighbours, services] = Self::KEYS.map(|key| {
            Some(Vec::from_iter(
                record.sources.get(key)?.prefixes.iter().filter_map(|it| prefixes::parse(it)),
            ))
        });
        Some(Self {
            pods: pods?,
            neighbours: neighbours?.iter().map(IpNet::addr).collect(),
            services: services?,
        })
    }

    pub fn sources(&self) -> BTreeMap<String, BTreeSet<IpNet>> {
        let neighbours = self.neighbours.iter().copied().map(IpNet::from).collect();
        let all = [self.pods.iter().copied().collect(), neighbours, self.services.iter().copied().collect()];
        Self::KEYS.map(str::to_owned).into_iter().zip(all).collect()
    }

    pub fn may_be_pod(&self, address: IpAddr) -> bool {
        self.pods.iter().any(|range| range.contains(&address)) && !self.neighbours.contains(&address)
    }
}
