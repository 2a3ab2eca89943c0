//! The groups that each owner is to have.

mod router;
mod services;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use ipnet::IpNet;
use kuryr_config::{Config, GroupsDriver};
use kuryr_proto::{NetworkPolicy, Node, ObjectName, Pod, network_policy};
use kuryr_records::group_set::{EGRESS, INGRESS, Owner, SOLE, digest, named_port_key, policy_key};
use kuryr_runtime::k8s::events::Subject;
use serde_json::json;

pub use self::router::ROUTER_LABEL;
use crate::{
    index::{Index, peers::Peers},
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
        self.groups.is_empty() && self.sources.is_empty()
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

    fn is_too_large(&self) -> bool {
        self.size > MOST_RULES
    }

    /// The groups stay, so that pods are isolated and can start.
    fn allow_nothing(&mut self) {
        self.groups.values_mut().for_each(BTreeSet::clear);
        (self.address_groups, self.addresses, self.claimed) = Default::default();
        let note = format!(
            "it has over {MOST_ENTRIES} rules, peers, exceptions and ports, or comes to over {MOST_RULES} security \
             group rules, so it allows nothing; split it, or set [policy] peers = address_groups"
        );
        self.notes = [("KuryrPolicyError", note)].into();
    }
}

pub struct Translator<'a> {
    pub index: &'a Index,
    pub config: &'a Config,
    /// The rules of `pod_security_groups`.
    pub defaults: &'a BTreeSet<Rule>,
}

impl Translator<'_> {
    /// `None` if the owner is not in the index. An error names what keeps it from having groups.
    pub fn desired(&self, owner: &Owner) -> Result<Option<Desired>, String> {
        let (index, driver) = (self.index, self.config.kubernetes.groups_driver);
        let unnamed = ObjectName::new("", "");
        let is_shared = matches!(owner, Owner::Defaults | Owner::Router);
        let Some(name) = index.names.get(owner).or(is_shared.then_some(&unnamed)) else {
            return Ok(None);
        };
        let mut desired = Desired::nothing(owner, name.to_string().trim_start_matches('/').to_owned());
        let mut tenant = None;
        match (owner, driver) {
            (Owner::Defaults, GroupsDriver::Policy) => self.halves(&mut desired),
            (Owner::Router, _) => self.router(&mut desired),
            (Owner::Node(_), GroupsDriver::Policy) => {
                // Quotas of groups are small, so a node gets one when it first needs it.
                let mut pods = index.pods_on(&name.name);
                if index.records.contains_key(owner) || pods.any(|pod| index.is_isolated(pod)) {
                    node(&index.nodes[&name.name], index.host_addresses(&name.name), &mut desired);
                }
            }
            (Owner::Policy(_), GroupsDriver::Policy) => {
                self.policy(&index.policies[name], &mut desired);
                tenant = Some((&name.namespace, self.config.kubernetes.network_policy_project_driver));
            }
            (Owner::Service(_), GroupsDriver::Policy) => {
                self.guard_listeners(&index.services[name], &mut desired)
            }
            (Owner::Namespace(_), GroupsDriver::Namespace)
                if index.records.contains_key(owner) || index.pods_in(&name.name).next().is_some() =>
            {
                self.namespace(&name.name, &mut desired);
                tenant = Some((&name.name, self.config.kubernetes.namespace_project_driver));
            }
            _ => {}
        }
        let (defaults, usual) = (&self.config.neutron_defaults, kuryr_config::ProjectDriver::Default);
        desired.project = match tenant.filter(|(_, driver)| *driver != usual) {
            None => defaults.project_of(usual, None)?,
            Some((namespace, driver)) => {
                let namespace =
                    index.namespaces.get(namespace).ok_or("its namespace has not been seen yet")?;
                defaults.project_of(driver, namespace.project.as_deref())?
            }
        };
        Ok(Some(desired))
    }

    fn halves(&self, desired: &mut Desired) {
        desired.title = "kuryr/pod_security_groups".into();
        for (key, direction) in [(INGRESS, Direction::Ingress), (EGRESS, Direction::Egress)] {
            desired.allow(key, self.defaults.iter().filter(|rule| rule.direction == direction).cloned());
        }
    }

    fn namespace(&self, name: &str, desired: &mut Desired) {
        desired.title = format!("ns/{name}-sg");
        desired.allow(
            SOLE,
            Rule::in_both_families(Direction::Ingress, &Service::default(), &Remote::Group(SOLE.into())),
        );
        desired.allow(SOLE, Rule::in_both_families(Direction::Egress, &Service::default(), &Remote::Any));
        self.admit_balancers(name, |_| true, SOLE, desired);
    }

    fn policy(&self, policy: &NetworkPolicy, desired: &mut Desired) {
        let main = policy_key(policy);
        (desired.title, desired.generation) =
            (format!("sg/{}-{}", policy.namespace, policy.name), policy.generation);
        desired.allow(&main, []);
        if has_too_many_entries(policy) {
            desired.size = MOST_RULES + 1;
        }
        let selected: Vec<_> =
            self.index.pods_in(&policy.namespace).filter(|pod| policy.selects(pod)).collect();
        for rule in policy.ingress.iter().flat_map(|all| &all.rules) {
            let peers = Peers::new(self.index, policy, rule);
            self.open(&main, Direction::Ingress, &numbered(rule), &peers, desired);
            for ports in &rule.ports {
                for number in BTreeSet::from_iter(selected.iter().flat_map(|pod| pod.numbers_of(ports))) {
                    let service = Service::new(&ports.protocol, number, number);
                    self.open(
                        &named_port_key(&main, ports, number),
                        Direction::Ingress,
                        &[service],
                        &peers,
                        desired,
                    );
                }
            }
        }
        for rule in policy.egress.iter().flat_map(|all| &all.rules) {
            let peers = Peers::new(self.index, policy, rule);
            self.open(&main, Direction::Egress, &numbered(rule), &peers, desired);
            rule.ports.iter().for_each(|ports| self.open_named(&main, ports, &peers, desired));
        }
        if policy.ingress.is_some() {
            self.admit_balancers(&policy.namespace, |pod| policy.selects(pod), &main, desired);
        }
        self.open_services(policy, &main, desired);
        if desired.is_too_large() {
            desired.allow_nothing();
        }
    }

    fn open(
        &self,
        group: &str,
        direction: Direction,
        services: &[Service],
        peers: &Peers,
        desired: &mut Desired,
    ) {
        if desired.is_too_large() {
            return desired.allow(group, []);
        }
        let blocks = peers.prefixes();
        for service in services {
            desired.allow(group, blocks.iter().map(|block| Rule::for_prefix(direction, service, *block)));
        }
        if let Some(key) = peers.key().filter(|_| !services.is_empty()) {
            let addresses = peers.pods().into_iter().flat_map(|pod| self.index.addresses(pod));
            self.open_to_pods(group, direction, services, key, addresses.copied().collect(), desired);
        }
    }

    /// On egress, a name means a number of its own on each peer.
    fn open_named(&self, group: &str, ports: &network_policy::Ports, peers: &Peers, desired: &mut Desired) {
        let candidates: Vec<&Pod> =
            match (ports.name.is_empty() || desired.is_too_large(), peers.have_blocks()) {
                (true, _) => return,
                (false, false) => peers.pods(),
                (false, true) => self.index.pods().collect(),
            };
        let mut by_number = BTreeMap::<_, BTreeSet<_>>::new();
        for (pod, number) in
            candidates.into_iter().flat_map(|pod| pod.numbers_of(ports).map(move |it| (pod, it)))
        {
            let named =
                self.index.addresses(pod).iter().filter(|ip| peers.selects(pod) || peers.in_blocks(**ip));
            for address in named {
                by_number.entry(number).or_default().insert(*address);
            }
        }
        for (number, addresses) in by_number {
            let key = digest(&json!([peers.key(), peers.prefixes(), ports.name, ports.protocol, number]));
            self.open_to_pods(
                group,
                Direction::Egress,
                &[Service::new(&ports.protocol, number, number)],
                key,
                addresses,
                desired,
            );
        }
    }

    fn open_to_pods(
        &self,
        group: &str,
        direction: Direction,
        services: &[Service],
        key: String,
        addresses: BTreeSet<IpAddr>,
        desired: &mut Desired,
    ) {
        desired.addresses.extend(&addresses);
        for service in services {
            match self.config.policy.address_groups {
                true => desired.allow(
                    group,
                    Rule::in_both_families(direction, service, &Remote::AddressGroup(key.clone())),
                ),
                false => desired.allow(
                    group,
                    addresses.iter().map(|ip| Rule::for_prefix(direction, service, (*ip).into())),
                ),
            }
        }
        desired.address_groups.extend(self.config.policy.address_groups.then_some((key, addresses)));
    }
}

fn node(node: &Node, host_addresses: &[IpAddr], desired: &mut Desired) {
    desired.title = format!("node/{}", node.name);
    let mut addresses = host_addresses.to_vec();
    for text in node.addresses.iter().map(String::as_str).chain(node.more_addresses.split_terminator(',')) {
        // A prefix would let a node open its pods to others.
        match text.trim().parse() {
            Ok(address) => addresses.push(address),
            Err(_) => drop(
                desired
                    .notes
                    .insert(("KuryrInvalidAnnotation", format!("{text:?} is not an address of a node"))),
            ),
        }
    }
    let both_ways = |address: IpAddr| {
        [Direction::Ingress, Direction::Egress]
            .map(|way| Rule::for_prefix(way, &Service::default(), address.into()))
    };
    desired.allow(SOLE, addresses.into_iter().flat_map(both_ways));
}

fn has_too_many_entries(policy: &NetworkPolicy) -> bool {
    let entries = |rule: &network_policy::Rule| {
        1 + rule.ports.len() + rule.peers.iter().map(|peer| 1 + peer.except.len()).sum::<usize>()
    };
    policy.rules().map(entries).sum::<usize>() > MOST_ENTRIES
}
