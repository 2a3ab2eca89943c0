//! What is left of rules after a ClusterNetworkPolicy's. Security groups only allow, so a Deny is cut out of each rule.
//!
//! A rule that must leave some pods out leaves out every address that a pod may have, and then admits the other pods by
//! the groups of their classes. So it holds for a pod that has yet to start, and does not grow with the pods.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, Ipv6Addr},
};

use ipnet::IpNet;
use kuryr_config::GroupsDriver;
use kuryr_proto::ObjectName;
use kuryr_records::{
    group_set::Owner,
    guardrails::{Action, Limits, PeerClass, Ruleset, Terrain},
    prefixes,
};

use super::{MOST_RULES, Translator, questions::Question};
use crate::{
    index::API,
    model::{
        order::{Order, Run, pieces, rejoin},
        rule::{Direction, Packet, Remote, Rule, Service},
    },
};

const LINK_LOCAL: IpNet = IpNet::new_assert(IpAddr::V6(Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 0)), 10);
/// For one of a tenant's plans. It takes under a second.
const MOST_WORK: usize = 5_000_000;

pub struct Ground<'a> {
    pub terrain: Terrain,
    /// Each with what names its group. Without one, its pods are named by their addresses.
    pub classes: BTreeMap<&'a PeerClass, Option<String>>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Keep {
    Accepted,
    NotDenied,
}

/// One direction's steps, and which of their verdicts count.
pub struct Knife<'a> {
    ground: &'a Ground<'a>,
    direction: Direction,
    order: Order<'a>,
    keep: Keep,
}

/// The first part depends on no pod and no Service.
#[derive(Default)]
pub struct Left {
    pub outside: BTreeSet<Rule>,
    pub pods: BTreeSet<Rule>,
}

impl Left {
    pub fn all(self) -> impl Iterator<Item = Rule> {
        self.outside.into_iter().chain(self.pods)
    }
}

fn wider(remote: &Remote) -> impl Iterator<Item = Remote> {
    let first = if let Remote::Prefix(prefix) = remote { Some(*prefix) } else { None };
    std::iter::successors(first, IpNet::supernet).map(Remote::Prefix).chain([Remote::Any])
}

impl Knife<'_> {
    fn keeps(&self, address: IpAddr, class: Option<&PeerClass>, run: Run) -> bool {
        match self.order.decide(address, class, run) {
            None => self.keep == Keep::NotDenied,
            verdict => verdict == Some(Action::Accept),
        }
    }

    fn keeps_all(&self, run: Run) -> bool {
        self.keep == Keep::NotDenied && !self.order.may_deny(run)
    }

    /// The addresses that are kept whoever has them. A first packet to a load balancer cannot be taken back, so
    /// those are left out too.
    fn outside(&self, whole: IpNet, run: Run) -> (Vec<IpNet>, usize) {
        let terrain = &self.ground.terrain;
        let hides_pods = self.order.may_shut_out_pods(run);
        let hides_services = self.direction == Direction::Egress && self.order.may_deny_backends(run);
        // Pods on one network can call each other by these.
        let link_local = hides_pods.then_some(LINK_LOCAL);
        let mut cuts = Vec::from_iter(link_local);
        if !prefixes::is_host(&whole) {
            cuts.extend(self.order.prefixes(run));
            cuts.extend(terrain.services.iter().filter(|_| hides_services));
            let neighbours = terrain.neighbours.iter().copied().map(IpNet::from);
            cuts.extend(terrain.pods.iter().copied().chain(neighbours).filter(|_| hides_pods));
        }
        let mut kept = pieces(whole, &cuts);
        let work = kept.len() + cuts.len();
        kept.retain(|piece| {
            let is_hidden = (hides_pods && terrain.may_be_pod(piece.addr()))
                || link_local.is_some_and(|range| range.contains(piece))
                || (hides_services && terrain.services.iter().any(|range| range.contains(piece)));
            !is_hidden && self.keeps(piece.addr(), None, run)
        });
        (IpNet::aggregate(&kept), work)
    }

    /// Whether `outside` has a pod's address.
    fn has_as_outside(&self, address: IpAddr, run: Run) -> bool {
        !self.order.may_shut_out_pods(run) && self.keeps(address, None, run)
    }
}

impl<'a> Translator<'a> {
    /// With the ranges that the ledgers have taken since it was read.
    pub(super) fn current(&self, Terrain { mut pods, mut neighbours, services }: Terrain) -> Terrain {
        pods.extend(self.index.ranges.keys());
        let pods = IpNet::aggregate(&pods);
        neighbours
            .retain(|it| !self.index.is_in_a_ledger(*it) && pods.iter().any(|range| range.contains(it)));
        Terrain { pods, neighbours, services }
    }

    /// `None` until the cluster's groups are there. Pods of a class that has no group yet are admitted once it has.
    pub(super) fn ground(&mut self) -> Option<Ground<'a>> {
        self.desired.follows.terrain = true;
        let (index, record) = (self.index, self.index.records.get(&Owner::Cluster)?);
        self.desired.lingering.extend(record.others.iter().cloned());
        let classes = index.standings().flat_map(|(_, all)| all).flat_map(|standing| &standing.class);
        let classes = classes.filter_map(|class| Some((class, Some(record.groups.get(&class.key)?.clone()))));
        Some(Ground { terrain: self.current(index.terrain.clone()?), classes: classes.collect() })
    }

    pub(super) fn knife<'k>(
        &self,
        ground: &'k Ground<'k>,
        direction: Direction,
        rules: &'k Ruleset,
        keep: Keep,
    ) -> Knife<'k> {
        let steps = rules.0.iter().map(|step| {
            let mut prefixes = step.networks.clone();
            for selector in step.nodes.iter().map(|key| &self.index.guardrails.nodes[key]) {
                let nodes = self.index.nodes.values().filter(|node| selector.matches(&node.labels));
                prefixes.extend(nodes.flat_map(|node| self.index.addresses_of_node(node)).map(IpNet::from));
            }
            (step, prefixes)
        });
        Knife { ground, direction, order: Order(steps.collect()), keep }
    }

    /// Adds the groups that have what each of the limits leaves of the group with that key.
    pub(super) fn limit(&mut self, mut wanted: BTreeSet<(String, Limits)>) {
        let is_enforced = self.config.kubernetes.groups_driver == GroupsDriver::Policy;
        wanted.retain(|(key, limits)| {
            is_enforced && !limits.is_empty() && self.desired.groups.contains_key(key)
        });
        let Some(ground) = (!wanted.is_empty()).then(|| self.ground()).flatten() else { return };
        let claimed = self.desired.claimed.clone();
        for (key, limits) in wanted {
            self.allow_within(&ground, &key, &self.desired.groups[&key].clone(), &limits);
            for (_, rule, claim) in claimed.iter().filter(|(group, ..)| *group == key) {
                let rules = &limits.0[rule.direction as usize];
                if rules.0.is_empty()
                    || (rule.direction == Direction::Ingress && !rules.of_addresses().has(Action::Deny))
                {
                    self.desired.allow_if(Some(claim.clone()), &limits.key_for(&key), rule.clone());
                }
            }
        }
    }

    pub(super) fn allow_within(
        &mut self,
        ground: &Ground,
        key: &str,
        rules: &BTreeSet<Rule>,
        limits: &Limits,
    ) {
        for (direction, steps) in Direction::BOTH.into_iter().zip(&limits.0) {
            let left = self.cut(&self.knife(ground, direction, steps, Keep::NotDenied), rules);
            self.desired.allow(&limits.key_for(key), left.all());
        }
    }

    /// What is left of those of the rules that have the knife's direction.
    pub(super) fn cut(&mut self, knife: &Knife, rules: &BTreeSet<Rule>) -> Left {
        let (mut left, is_a_tenant_s) = (Left::default(), !self.desired.subject.is_empty());
        // One address cut out of an IP family that no pod has would cost up to 128 rules.
        let is_in_use =
            |rule: &&Rule| knife.ground.terrain.pods.iter().any(|it| it.addr().is_ipv6() == rule.ipv6);
        for rule in rules.iter().filter(|rule| rule.direction == knife.direction).filter(is_in_use) {
            if self.desired.is_too_large()
                || (is_a_tenant_s && self.work > MOST_WORK)
                || left.outside.len() + left.pods.len() > MOST_RULES
            {
                self.desired.size = MOST_RULES + 1;
                return Left::default();
            }
            let runs = knife.order.runs(&rule.service, knife.ground.classes.keys().copied());
            let found = Vec::from_iter(runs.iter().map(|run| self.remotes(knife, rule, *run)));
            for (at, left) in [&mut left.outside, &mut left.pods].into_iter().enumerate() {
                for remote in BTreeSet::from_iter(found.iter().flat_map(|it| &it[at])) {
                    // Taking in the runs where a wider rule has it anyway often makes one rule of five.
                    let wider = Vec::from_iter(wider(remote));
                    let has_it = |it: &[BTreeSet<Remote>; 2]| {
                        it[at].contains(remote) || wider.iter().any(|each| it[0].contains(each))
                    };
                    let chosen =
                        runs.iter().zip(&found).filter(|(_, it)| has_it(it)).map(|(run, _)| *run).collect();
                    self.work += runs.len();
                    let services = rejoin(&rule.service, runs.len(), chosen, rule.ipv6).into_iter();
                    left.extend(services.map(|service| Rule {
                        service,
                        remote: remote.clone(),
                        ..rule.clone()
                    }));
                }
            }
        }
        if knife.direction == Direction::Egress && !knife.order.0.is_empty() {
            self.reopen_balancers(knife, rules, &mut left);
        }
        left
    }

    fn remotes(&mut self, knife: &Knife, rule: &Rule, run: Run) -> [BTreeSet<Remote>; 2] {
        let hosts = |all: Vec<IpAddr>| all.into_iter().map(IpNet::from).collect();
        let wholes: BTreeSet<IpNet> = match &rule.remote {
            Remote::Any => prefixes::everyone(),
            Remote::Prefix(prefix) => [*prefix].into(),
            group if knife.keeps_all(run) => return [[group.clone()].into(), BTreeSet::new()],
            // Nothing is known of an address group that is not ours.
            Remote::AddressGroup(key) => {
                hosts(self.desired.address_groups.get(key).into_iter().flatten().copied().collect())
            }
            Remote::Group(id) => hosts(self.ask_addresses(Question::Members(id.clone()))),
        };
        let remote = |prefix| Rule::for_prefix(rule.direction, &rule.service, prefix).remote;
        let (mut outside, mut pods) = (BTreeSet::new(), BTreeSet::new());
        for whole in wholes.into_iter().filter(|it| it.addr().is_ipv6() == rule.ipv6) {
            let (kept, work) = knife.outside(whole, run);
            self.work += work;
            outside.extend(kept.into_iter().map(remote));
            let (groups, addresses) = self.pods_within(knife, whole, run);
            self.desired.addresses.extend(&addresses);
            pods.extend(
                addresses
                    .into_iter()
                    .map(|it| remote(it.into()))
                    .chain(groups.into_iter().map(Remote::Group)),
            );
        }
        [outside, pods]
    }

    /// The pods that are kept, though their addresses are not: whole classes by their groups, and others one by one.
    fn pods_within(&mut self, knife: &Knife, whole: IpNet, run: Run) -> (Vec<String>, Vec<IpAddr>) {
        let (index, Ground { terrain, classes }) = (self.index, knife.ground);
        if knife.keeps_all(run) && !knife.order.may_shut_out_pods(run) {
            return Default::default();
        } else if prefixes::is_host(&whole) {
            let address = whole.addr();
            self.desired.follows.pods |=
                terrain.may_be_pod(address) && !self.desired.addresses.contains(&address);
            let is_kept = index.pods_at(address).next().is_some() && self.keeps_holder(knife, address, run);
            return (
                Vec::new(),
                Vec::from_iter((is_kept && !knife.has_as_outside(address, run)).then_some(address)),
            );
        }
        let ranges = terrain.pods.iter().filter(|it| it.addr().is_ipv6() == whole.addr().is_ipv6());
        let has_all = ranges.clone().all(|range| whole.contains(range));
        let shared = ranges.filter_map(|it| {
            if whole.contains(it) { Some(*it) } else { it.contains(&whole).then_some(whole) }
        });
        let cuts = knife.order.prefixes(run);
        let mut spots = Vec::from_iter(shared.flat_map(|range| pieces(range, &cuts)));
        spots.retain(|it| !prefixes::is_host(it) || terrain.may_be_pod(it.addr()));
        let lacking =
            Vec::from_iter(spots.iter().map(IpNet::addr).filter(|it| !knife.has_as_outside(*it, run)));
        self.work += cuts.len() + spots.len() * classes.len();
        let (mut groups, mut single) = (Vec::new(), BTreeSet::new());
        for (class, group) in
            classes.iter().filter(|(it, _)| lacking.iter().any(|at| knife.keeps(*at, Some(it), run)))
        {
            match group
                .as_ref()
                .filter(|_| has_all && spots.iter().all(|it| knife.keeps(it.addr(), Some(class), run)))
            {
                Some(group) => groups.push(group.clone()),
                None => drop(single.insert(*class)),
            }
        }
        if single.is_empty() {
            return (groups, Vec::new());
        }
        self.desired.follows.pods = true;
        let mut addresses = Vec::new();
        for pod in index.pods() {
            self.work += 1;
            let own = index
                .addresses(pod)
                .iter()
                .filter(|it| whole.contains(*it) && !knife.has_as_outside(**it, run));
            let is_single =
                || index.standing(pod).and_then(|it| it.class.as_ref()).is_some_and(|it| single.contains(it));
            addresses.extend(own.filter(|it| is_single() && self.keeps_holder(knife, **it, run)));
        }
        (groups, addresses)
    }

    /// Whether whoever has the address now is kept.
    fn keeps_holder(&self, knife: &Knife, address: IpAddr, run: Run) -> bool {
        let mut standings = self.index.pods_at(address).map(|pod| self.index.standing(pod)).peekable();
        match standings.peek() {
            Some(_) => standings.all(|it| it.is_some_and(|it| knife.keeps(address, it.class.as_ref(), run))),
            None if knife.ground.terrain.may_be_pod(address) => knife.has_as_outside(address, run),
            None => knife.keeps(address, None, run),
        }
    }

    /// A load balancer is open if all of its backends are.
    fn reopen_balancers(&mut self, knife: &Knife, rules: &BTreeSet<Rule>, left: &mut Left) {
        self.desired.follows.balancers = true;
        let (index, api) = (self.index, ObjectName::new(API.0, API.1));
        let names =
            index.balancers.keys().chain((!self.config.cni_daemon.translate_services).then_some(&api));
        for service in names.filter_map(|name| index.services.get(name)) {
            for (port, ip) in
                service.ports.iter().flat_map(|port| service.cluster_ips.iter().map(move |ip| (port, ip)))
            {
                let Ok(remote) = ip.parse::<IpAddr>() else { continue };
                let mut backends = index.backends(service, port);
                backends.retain(|it| it.address.is_ipv4() == remote.is_ipv4());
                self.work += backends.len();
                let packet = Packet {
                    direction: Direction::Egress,
                    remote,
                    protocol: &port.protocol,
                    port: port.port,
                };
                let admits = |rules: &BTreeSet<Rule>| rules.iter().any(|rule| rule.admits(packet, |_| false));
                if !backends.is_empty()
                    && backends
                        .iter()
                        .all(|it| self.keeps_holder(knife, it.address, Run::of(&port.protocol, it.port)))
                    && admits(rules)
                    && !admits(&left.outside)
                {
                    let open = Service::new(&port.protocol, port.port, port.port);
                    left.pods.insert(Rule::for_prefix(Direction::Egress, &open, remote.into()));
                }
            }
        }
    }
}
