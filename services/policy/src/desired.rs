//! The groups that each owner is to have.

pub mod cluster;
pub mod exposed;
mod limits;
pub mod questions;
mod router;
mod services;
#[cfg(test)]
mod tests;
mod vms;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use ipnet::IpNet;
use kuryr_config::{Config, GroupsDriver, ProjectDriver, VifDriver};
use kuryr_proto::{NetworkPolicy, Node, ObjectName, network_policy};
use kuryr_records::{
    group_set::{EGRESS, INGRESS, Owner, SOLE, digest, named_port_key, policy_key},
    guardrails::Limits,
};
use kuryr_runtime::k8s::events::Subject;
use serde_json::json;

use self::questions::{Answers, Question};
pub use self::router::ROUTER_LABEL;
use crate::{
    index::{Follows, Index, peers::Peers},
    model::{
        numbered,
        rule::{Direction, Remote, Rule, Service},
    },
};

/// Far more than Neutron copes with. They keep one tenant's policy from using up the memory or the time of all.
const MOST_RULES: usize = 100_000;
const MOST_ENTRIES: usize = 10_000;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Desired {
    /// As in its record's name.
    pub owner: String,
    pub subject: String,
    /// The start of its resources' names, for people.
    pub title: String,
    pub project: String,
    pub generation: i64,
    /// By key.
    pub groups: BTreeMap<String, BTreeSet<Rule>>,
    pub address_groups: BTreeMap<String, BTreeSet<IpAddr>>,
    /// Further rules, each with its group's key, for addresses that only a KuryrLoadBalancer names.
    pub claimed: Vec<(String, Rule, Claim)>,
    /// The pods' addresses among all these.
    pub addresses: BTreeSet<IpAddr>,
    pub sources: BTreeMap<String, BTreeSet<IpNet>>,
    /// The keys of the groups that a pod carries, where no selector says so.
    pub carriers: BTreeMap<String, Vec<String>>,
    /// Reasons and messages for Events.
    pub notes: BTreeSet<(&'static str, String)>,
    /// The router's backends whose policies keep it out, each with the port.
    pub shut_out: Vec<(Subject, u32)>,
    /// The rules that were asked for, with repeats. It stops just past the limit.
    pub size: usize,
    /// What it needs to know from Neutron. It is not whole while one of these has no answer.
    pub asked: BTreeSet<Question>,
    pub follows: Follows,
    /// Other owners' groups that pods are leaving. A rule that names one stays until it has gone.
    pub lingering: BTreeSet<String>,
}

/// That an address is the floating IP of a Service's load balancer, or one of its amphorae's.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Claim {
    pub address: IpAddr,
    pub balancer_id: String,
    pub service_uid: String,
    pub cluster_ips: Vec<String>,
}

pub fn owner_of(name: &str) -> Option<Owner> {
    Owner::parse(name.rsplit_once(' ')?.1.split_once('/')?.0)
}

impl Desired {
    pub fn nothing(owner: &Owner, subject: String) -> Self {
        Self { owner: owner.to_string(), subject, ..Self::default() }
    }

    /// In Neutron: the original's name first, then what tells namesakes apart.
    pub fn name_of(&self, key: &str) -> String {
        format!("{} {}/{key}", String::from_iter(self.title.chars().take(150)), self.owner)
    }

    /// Moves the claimed rules that hold into their groups.
    pub fn grant(&mut self, holds: impl Fn(&Rule, &Claim) -> bool) {
        for (key, rule, _) in self.claimed.drain(..).filter(|(_, rule, claim)| holds(rule, claim)) {
            self.groups.entry(key).or_default().insert(rule);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.groups.is_empty() && self.sources.is_empty() && self.carriers.is_empty()
    }

    fn allow(&mut self, group: &str, rules: impl IntoIterator<Item = Rule>) {
        let rules = rules.into_iter().take(MOST_RULES + 1 - self.size).inspect(|_| self.size += 1);
        self.groups.entry(group.to_owned()).or_default().extend(rules);
    }

    fn allow_if(&mut self, claim: Option<Claim>, group: &str, rule: Rule) {
        match claim.filter(|_| !self.is_too_large()) {
            Some(claim) => {
                self.size += 1;
                self.claimed.push((group.to_owned(), rule, claim));
            }
            None => self.allow(group, [rule]),
        }
    }

    pub fn is_too_large(&self) -> bool {
        self.size > MOST_RULES
    }

    /// The groups stay, so that pods are isolated and can start.
    fn allow_nothing(&mut self) {
        self.groups.values_mut().for_each(BTreeSet::clear);
        (self.address_groups, self.addresses, self.claimed) = Default::default();
        let note = format!(
            "it has over {MOST_ENTRIES} rules, peers, exceptions and ports, or comes to over {MOST_RULES} security \
             group rules, or ClusterNetworkPolicies cut it too finely, so it allows nothing; \
             split it, or set [policy] peers = address_groups"
        );
        self.notes = [("KuryrPolicyError", note)].into();
    }
}

/// `None` if the owner is not in the index. An error names what keeps it from having groups. `defaults` are the
/// rules of `pod_security_groups`.
pub fn resolve(
    index: &Index,
    config: &Config,
    defaults: &BTreeSet<Rule>,
    answers: &Answers,
    owner: &Owner,
) -> Result<Option<Desired>, String> {
    let unnamed = ObjectName::new("", "");
    let is_shared = matches!(owner, Owner::Defaults | Owner::Exposed | Owner::Router | Owner::Cluster);
    let Some(name) = index.names.get(owner).or(is_shared.then_some(&unnamed)) else { return Ok(None) };
    let desired = Desired::nothing(owner, name.to_string().trim_start_matches('/').to_owned());
    let (mut translator, mut tenant) = (Translator::new(index, config, answers, desired), None);
    match (owner, config.kubernetes.groups_driver) {
        (Owner::Defaults, GroupsDriver::Policy) => translator.halves(defaults),
        (Owner::Policy(_), GroupsDriver::Default | GroupsDriver::Namespace) => {
            translator.not_enforced("[kubernetes] pod_security_groups_driver is not policy")
        }
        (Owner::Router, GroupsDriver::Policy | GroupsDriver::Namespace) => translator.router(),
        (Owner::Node(_), driver) => {
            // Quotas of groups are small, so a node gets one when it first needs it.
            let needs_it =
                |pod| index.is_exposed(pod) || (driver == GroupsDriver::Policy && index.is_isolated(pod));
            if index.records.contains_key(owner) || index.pods_on(&name.name).any(needs_it) {
                translator.node(&index.nodes[&name.name], index.host_addresses(&name.name));
                let limits = index.pods_on(&name.name).filter_map(|pod| {
                    let limits = index.standing(pod)?.node_limits();
                    (!limits.is_empty() && needs_it(pod)).then(|| (SOLE.to_owned(), limits))
                });
                translator.limit(limits.collect());
            }
        }
        (Owner::Policy(_), GroupsDriver::Policy) => {
            translator.policy(&index.policies[name]);
            tenant = Some((&name.namespace, config.kubernetes.network_policy_project_driver));
        }
        (Owner::Cluster, GroupsDriver::Policy) if !index.guardrails.is_empty() => translator.cluster(),
        (Owner::Identity(_), _) => {
            index.identity(owner).into_iter().for_each(|identity| translator.identity(identity));
            tenant = Some((&name.namespace, config.kubernetes.network_policy_project_driver));
        }
        (Owner::Namespace(_), GroupsDriver::Policy) => {
            translator.chosen_groups(&name.name);
            tenant = Some((&name.name, config.kubernetes.namespace_project_driver));
        }
        (Owner::Service(_), GroupsDriver::Policy) => translator.guard_listeners(&index.services[name]),
        (Owner::Namespace(_), GroupsDriver::Namespace)
            if index.records.contains_key(owner) || index.pods_in(&name.name).next().is_some() =>
        {
            translator.namespace(&name.name);
            tenant = Some((&name.name, config.kubernetes.namespace_project_driver));
        }
        _ => {}
    }
    if translator.desired.is_too_large() {
        translator.desired.allow_nothing();
    }
    if translator.desired.is_empty() {
        return Ok(Some(translator.desired));
    }
    let project = match tenant.filter(|(_, driver)| *driver != ProjectDriver::Default) {
        None => config.neutron_defaults.project_of(ProjectDriver::Default, None)?,
        Some((namespace, driver)) => {
            let namespace = index.namespaces.get(namespace).ok_or("its namespace has not been seen yet")?;
            config.neutron_defaults.project_of(driver, namespace.project.as_deref())?
        }
    };
    Ok(Some(Desired { project, ..translator.desired }))
}

/// Builds up one owner's groups.
struct Translator<'a> {
    index: &'a Index,
    config: &'a Config,
    answers: &'a Answers,
    desired: Desired,
    /// The verdicts on peers that it has worked out.
    work: usize,
}

impl<'a> Translator<'a> {
    fn new(index: &'a Index, config: &'a Config, answers: &'a Answers, desired: Desired) -> Self {
        Self { index, config, answers, desired, work: 0 }
    }

    fn not_enforced(&mut self, why: &str) {
        self.desired.notes.insert(("KuryrPolicyNotEnforced", format!("it is not enforced: {why}")));
    }

    fn halves(&mut self, defaults: &BTreeSet<Rule>) {
        self.desired.title = "kuryr/pod_security_groups".into();
        for (key, direction) in [(INGRESS, Direction::Ingress), (EGRESS, Direction::Egress)] {
            self.desired.allow(key, defaults.iter().filter(|rule| rule.direction == direction).cloned());
        }
    }

    fn namespace(&mut self, name: &str) {
        self.desired.title = format!("ns/{name}-sg");
        let (any, own) = (&Service::default(), &Remote::Group(SOLE.into()));
        self.desired.allow(SOLE, Rule::in_both_families(Direction::Ingress, any, own));
        self.desired.allow(SOLE, Rule::in_both_families(Direction::Egress, any, &Remote::Any));
        self.admit_balancers(name, |_| true, SOLE);
    }

    fn policy(&mut self, policy: &NetworkPolicy) {
        let main = policy_key(policy);
        self.desired.title = format!("sg/{}-{}", policy.namespace, policy.name);
        self.desired.generation = policy.generation;
        self.desired.allow(&main, []);
        if has_too_many_entries(policy) {
            self.desired.size = MOST_RULES + 1;
        }
        let selected: Vec<_> =
            self.index.pods_in(&policy.namespace).filter(|pod| policy.selects(pod)).collect();
        let is_unfiltered =
            |node: &&Node| VifDriver::parse(&node.vif_driver).is_ok_and(|it| !it.is_filtered());
        if let Some(node) =
            selected.iter().filter_map(|pod| self.index.nodes.get(&pod.node)).find(is_unfiltered)
        {
            self.not_enforced(&format!(
                "no group filters the {} ports on the node {}",
                node.vif_driver, node.name
            ));
        }
        if let Some(pod) =
            selected.iter().find(|pod| self.index.holding(pod).is_some_and(|it| it.is_unfiltered))
        {
            self.not_enforced(&format!(
                "the host of the node {} has Neutron's iptables_hybrid firewall, which filters no subport",
                pod.node
            ));
        }
        let (mut seen, mut limited) = (BTreeSet::new(), BTreeSet::<(String, Limits)>::new());
        for rule in policy.ingress.iter().flat_map(|all| &all.rules) {
            let peers = Peers::new(self.index, policy, rule);
            self.open(&main, Direction::Ingress, &numbered(rule), &peers);
            let names = BTreeMap::from_iter(rule.ports.iter().map(|it| ((&it.name, &it.protocol), it)));
            for (name, ports) in names {
                // Past the limit, each name is gone through once more, for the groups that pods wait for.
                let is_new = seen.insert(name);
                if !is_new && self.desired.is_too_large() {
                    continue;
                }
                for number in BTreeSet::from_iter(selected.iter().flat_map(|pod| pod.numbers_of(ports))) {
                    self.desired.size = (self.desired.size + 1).min(MOST_RULES + 1);
                    let service = Service::new(&ports.protocol, number, number);
                    let key = named_port_key(&main, ports, number);
                    self.open(&key, Direction::Ingress, &[service], &peers);
                }
                for pod in selected.iter().filter(|_| is_new) {
                    let limits = self.index.standing(pod).map(|it| it.limits([true, false]));
                    for limits in limits.filter(|it| !it.is_empty()).iter() {
                        limited.extend(
                            pod.numbers_of(ports)
                                .map(|it| (named_port_key(&main, ports, it), limits.clone())),
                        );
                    }
                }
            }
        }
        for rule in policy.egress.iter().flat_map(|all| &all.rules) {
            let peers = Peers::new(self.index, policy, rule);
            self.open(&main, Direction::Egress, &numbered(rule), &peers);
            rule.ports.iter().for_each(|ports| self.open_named(&main, ports, &peers));
        }
        if policy.ingress.is_some() {
            self.admit_balancers(&policy.namespace, |pod| policy.selects(pod), &main);
        }
        self.open_services(policy, &main);
        let standings = BTreeSet::from_iter(selected.iter().filter_map(|pod| self.index.standing(pod)));
        let directions = [policy.ingress.is_some(), policy.egress.is_some()];
        limited.extend(standings.into_iter().map(|it| (main.clone(), it.limits(directions))));
        self.limit(limited);
    }

    fn open(&mut self, group: &str, direction: Direction, services: &[Service], peers: &Peers) {
        if self.desired.is_too_large() {
            return self.desired.allow(group, []);
        }
        let blocks = peers.prefixes();
        for service in services {
            let rules = blocks.iter().map(|block| Rule::for_prefix(direction, service, *block));
            self.desired.allow(group, rules);
        }
        self.open_to_vms(group, direction, services, peers);
        // Also with no service, since a new pod waits to be listed by each policy that names it.
        if let Some(key) = peers.key() {
            let addresses = peers.pods().into_iter().flat_map(|pod| self.index.addresses(pod));
            self.open_to_pods(group, direction, services, key, addresses.copied().collect());
        }
    }

    /// On egress, a name means a number of its own on each peer.
    fn open_named(&mut self, group: &str, ports: &network_policy::Ports, peers: &Peers) {
        if ports.name.is_empty() || self.desired.is_too_large() {
            return;
        }
        let candidates = if peers.have_blocks() { self.index.pods().collect() } else { peers.pods() };
        let mut by_number = BTreeMap::<_, BTreeSet<_>>::new();
        for pod in candidates {
            let is_peer = |ip: &&IpAddr| peers.selects(pod) || peers.in_blocks(**ip);
            for number in pod.numbers_of(ports) {
                for address in self.index.addresses(pod).iter().filter(is_peer) {
                    by_number.entry(number).or_default().insert(*address);
                }
            }
        }
        for (number, addresses) in by_number {
            let key = digest(&json!([peers.key(), peers.prefixes(), ports.name, ports.protocol, number]));
            let service = Service::new(&ports.protocol, number, number);
            self.open_to_pods(group, Direction::Egress, &[service], key, addresses);
        }
    }

    fn open_to_pods(
        &mut self,
        group: &str,
        direction: Direction,
        services: &[Service],
        key: String,
        addresses: BTreeSet<IpAddr>,
    ) {
        self.desired.addresses.extend(&addresses);
        for service in services {
            if self.config.policy.address_groups {
                let remote = Remote::AddressGroup(key.clone());
                self.desired.allow(group, Rule::in_both_families(direction, service, &remote));
            } else {
                let rules = addresses.iter().map(|ip| Rule::for_prefix(direction, service, (*ip).into()));
                self.desired.allow(group, rules);
            }
        }
        let is_named = self.config.policy.address_groups && !services.is_empty();
        self.desired.address_groups.extend(is_named.then_some((key, addresses)));
    }

    fn node(&mut self, node: &Node, host_addresses: &[IpAddr]) {
        self.desired.title = format!("node/{}", node.name);
        let mut addresses = host_addresses.to_vec();
        for text in node.addresses.iter().map(String::as_str).chain(node.more_addresses.split_terminator(','))
        {
            // A prefix would let a node open its pods to others.
            let Ok(address) = text.trim().parse() else {
                let note = format!("{text:?} is not an address of a node");
                self.desired.notes.insert(("KuryrInvalidAnnotation", note));
                continue;
            };
            addresses.push(address);
        }
        let ways = [Direction::Ingress, Direction::Egress];
        let both_ways = |ip: IpAddr| ways.map(|way| Rule::for_prefix(way, &Service::default(), ip.into()));
        self.desired.allow(SOLE, addresses.into_iter().flat_map(both_ways));
    }
}

fn has_too_many_entries(policy: &NetworkPolicy) -> bool {
    let entries = |rule: &network_policy::Rule| {
        1 + rule.ports.len()
            + rule.peers.iter().map(|peer| 1 + peer.except.len() + peer.groups.len()).sum::<usize>()
    };
    policy.rules().map(entries).sum::<usize>() > MOST_ENTRIES
}
