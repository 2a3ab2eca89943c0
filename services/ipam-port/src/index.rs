//! The cluster as the watcher shows it, what Neutron has answered, and each pod's desired ports by both.

mod admission;
mod changes;
mod ledgers;
mod listings;
mod node;
mod placement;
mod residents;
mod surroundings;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::IpAddr,
    sync::{Arc, LazyLock},
};

use kuryr_config::{Config, GroupsDriver};
use kuryr_proto::{ClusterNetworkPolicy, KuryrGroupSet, KuryrNetwork, Machine, ObjectName, Pod, pod::Life};
use kuryr_records::{
    StoredLedger,
    annotations::FLOATING_IP,
    group_set::{HOSTS, Owner, stand_ins},
    guardrails::{Guardrails, Terrain},
    ledger::{Address, Port, Subnet},
    network::{SPARE_NAMESPACE, is_spare},
};
use kuryr_runtime::{
    multimap::MultiMap,
    stream::{Change, shared::SharedIndex, store::Updates},
};

pub use self::{
    admission::Wait,
    ledgers::Usage,
    node::{NodeEntry, PortRecord},
    surroundings::Surroundings,
};
use self::{listings::Listings, placement::Placement};
use crate::{
    desired::{DesiredPorts, Inputs, resolve},
    model::{
        class::{Class, sorted},
        lookup::{Answer, Lookup},
        namespace::NamespaceEntry,
    },
};

/// What needs another look.
#[derive(Debug, Default)]
pub struct Touched {
    pub nodes: BTreeSet<String>,
    pub pods: BTreeSet<ObjectName>,
    /// Those that may need another network.
    pub namespaces: BTreeSet<String>,
    pub networks: BTreeSet<ObjectName>,
    /// Those with no answer.
    pub lookups: BTreeSet<Lookup>,
    /// The nodes whose ledgers cannot be trusted.
    pub audits: Vec<String>,
    /// Those whose own ports are to have other groups.
    pub hosts: Vec<String>,
}

/// Whose choice hangs on an answer.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Requester {
    Pod(ObjectName),
    Network(ObjectName),
}

/// All nodes at one moment. It is quick to take, so a walk through every pod need not lock the index.
pub struct Snapshot {
    /// Each with its name, and the ports that `Surroundings::awaited` gives.
    pub nodes: Vec<(String, Arc<NodeEntry>, BTreeSet<String>)>,
    pub unscheduled: Arc<NodeEntry>,
    pub open: Arc<BTreeSet<String>>,
    /// Those of the pods that would first come to the spare networks.
    pub spare_classes: Vec<Class>,
}

/// One copy serves all maps and queues that have an entry for every pod.
pub type PodName = Arc<ObjectName>;

type Labels = BTreeMap<String, String>;

pub type Shared = Arc<SharedIndex<Index, Touched>>;

pub struct Index {
    pub config: Arc<Config>,
    /// Unscheduled pods are under the empty name. Work on a node shares it, and a change meanwhile copies it.
    nodes: BTreeMap<String, Arc<NodeEntry>>,
    namespaces: BTreeMap<String, NamespaceEntry>,
    placements: BTreeMap<PodName, Placement>,
    records: BTreeMap<PodName, Arc<PortRecord>>,
    /// Pods whose desired ports are out of date, until the end of the present change.
    stale: BTreeSet<ObjectName>,
    /// Kept only while somebody asks.
    answers: HashMap<Lookup, Answer>,
    requesters: MultiMap<Lookup, Requester>,
    asked: BTreeMap<Requester, BTreeSet<Lookup>>,
    pub group_sets: HashMap<Owner, KuryrGroupSet>,
    pub cluster_policies: BTreeMap<String, ClusterNetworkPolicy>,
    guardrails: Guardrails,
    /// They have changed in the present change.
    has_new_guardrails: bool,
    /// What the cluster's groups take for pods' addresses, while they may shut some pods out.
    terrain: Option<Arc<Terrain>>,
    /// The pods whose ports have yet to join the groups of their classes.
    unclassed: BTreeSet<ObjectName>,
    /// Those whose ports have yet to shed rules that may name classes.
    unswapped: BTreeSet<ObjectName>,
    /// Those whose ports have yet to get their groups.
    regrouping: BTreeSet<ObjectName>,
    /// The NetworkPolicies that name pods of other namespaces, by a label that those must have, if there is one.
    far_reaching: MultiMap<Option<(String, String)>, ObjectName>,
    /// Those of the nodes' own ports, once policy has made them.
    pub host_groups: Option<Vec<String>>,
    pub machines: Arc<BTreeMap<ObjectName, Machine>>,
    node_addresses: MultiMap<IpAddr, String>,
    /// The groups in `group_sets` that pods can carry.
    current_groups: MultiMap<String, Owner>,
    /// Those of the records of lb and policy.
    references: Listings,
    /// Those of EndpointSlices, to which nodes send Services' traffic.
    backends: Listings,
    /// The nodes whose ledgers have an address, keep a port for a pod, or pass one to a node.
    homes: MultiMap<IpAddr, String>,
    kept_on: MultiMap<ObjectName, String>,
    senders: MultiMap<String, String>,
    /// The pods that ask for an address.
    coveters: MultiMap<Address, ObjectName>,
    /// By subnet.
    networks: MultiMap<String, ObjectName>,
    subnets: HashMap<String, Subnet>,
    usage: HashMap<String, Usage>,
    project_ports: HashMap<String, u64>,
    /// The subnets on which pools are of use.
    pub open: Arc<BTreeSet<String>>,
}

impl Index {
    pub fn new(config: Arc<Config>) -> Self {
        let flat = !config.kubernetes.namespace_subnets;
        Self {
            open: Arc::new(config.neutron_defaults.pod_subnets().into_iter().filter(|_| flat).collect()),
            host_groups: host_groups(&config, None),
            config,
            nodes: BTreeMap::new(),
            namespaces: BTreeMap::new(),
            placements: BTreeMap::new(),
            records: BTreeMap::new(),
            stale: BTreeSet::new(),
            answers: HashMap::new(),
            requesters: MultiMap::default(),
            asked: BTreeMap::new(),
            group_sets: HashMap::new(),
            cluster_policies: BTreeMap::new(),
            guardrails: Guardrails::default(),
            has_new_guardrails: false,
            terrain: None,
            unclassed: BTreeSet::new(),
            unswapped: BTreeSet::new(),
            regrouping: BTreeSet::new(),
            far_reaching: MultiMap::default(),
            machines: Arc::default(),
            node_addresses: MultiMap::default(),
            current_groups: MultiMap::default(),
            references: Listings::default(),
            backends: Listings::default(),
            homes: MultiMap::default(),
            kept_on: MultiMap::default(),
            senders: MultiMap::default(),
            coveters: MultiMap::default(),
            networks: MultiMap::default(),
            subnets: HashMap::new(),
            usage: HashMap::new(),
            project_ports: HashMap::new(),
        }
    }

    pub fn node(&self, name: &str) -> &Arc<NodeEntry> {
        static NOTHING: LazyLock<Arc<NodeEntry>> = LazyLock::new(Arc::default);
        self.nodes.get(name).unwrap_or(&NOTHING)
    }

    pub fn nodes(&self) -> impl Iterator<Item = (&String, &Arc<NodeEntry>)> {
        self.nodes.iter().filter(|(name, _)| !name.is_empty())
    }

    pub fn ports(&self) -> impl Iterator<Item = &Port> {
        self.nodes().flat_map(|(_, node)| node.ports())
    }

    pub fn nodes_where(&self, matches: impl Fn(&NodeEntry) -> bool) -> Vec<String> {
        self.nodes().filter(|(_, node)| matches(node)).map(|(name, _)| name.clone()).collect()
    }

    pub fn snapshot(&self) -> Snapshot {
        let awaited = |node| &self.referred(node) | &self.listed(node);
        let nodes = self.nodes().map(|(name, node)| (name.clone(), node.clone(), awaited(node)));
        let (unscheduled, open, spare_classes) =
            (self.node("").clone(), self.open.clone(), self.spare_classes());
        Snapshot { nodes: nodes.collect(), unscheduled, open, spare_classes }
    }

    pub fn spares(&self) -> impl Iterator<Item = &Arc<KuryrNetwork>> {
        self.namespace(SPARE_NAMESPACE).networks.values().filter(|it| is_spare(it) && !it.deleting)
    }

    pub fn ready_spares(&self) -> impl Iterator<Item = &Arc<KuryrNetwork>> {
        self.spares().filter(|it| !it.router_id.is_empty() && !it.subnets.is_empty() && it.problem.is_empty())
    }

    /// None where each namespace has a group of its own.
    fn spare_classes(&self) -> Vec<Class> {
        let (settings, groups) = (&self.config.kubernetes, &self.config.neutron_defaults.pod_security_groups);
        let project = self.config.neutron_defaults.project.clone();
        let project = project.filter(|_| settings.groups_driver != GroupsDriver::Namespace);
        let class = |spare: &Arc<KuryrNetwork>| {
            let (subnets, groups) = (spare.subnets.iter().cloned().collect(), sorted(groups.clone()));
            Some(Class { project: project.clone()?, subnets, groups, qos_policy: String::new() })
        };
        self.ready_spares().filter_map(class).collect()
    }

    pub fn inputs(&self) -> Inputs<'_> {
        let Self { config, namespaces, group_sets, machines, node_addresses, subnets, answers, .. } = self;
        let guardrails = &self.guardrails;
        Inputs { config, namespaces, group_sets, guardrails, machines, node_addresses, subnets, answers }
    }

    pub fn namespace(&self, name: &str) -> &NamespaceEntry {
        NamespaceEntry::of(&self.namespaces, name)
    }

    /// That of the pod which holds a port.
    pub fn holding_namespace(&self, node: &str, port: &str) -> Option<&kuryr_proto::Namespace> {
        self.namespace(&self.node(node).ledger()?.port(port)?.holder.as_ref()?.namespace).object.as_ref()
    }

    pub fn networks(&self) -> impl Iterator<Item = &KuryrNetwork> {
        self.namespaces.values().flat_map(|namespace| namespace.networks.values()).map(Arc::as_ref)
    }

    fn node_of(&self, pod: &ObjectName) -> Option<&String> {
        self.pod(pod).map(|pod| &pod.node)
    }

    /// Without its labels and named ports, which only its desired ports depend on.
    pub fn pod(&self, key: &ObjectName) -> Option<&Pod> {
        self.placements.get(key).map(|placement| &*placement.pod)
    }

    pub fn pod_labels(&self, pod: &Pod) -> Option<&Labels> {
        self.placements.get(&pod.object_name()).map(|placement| &placement.template.labels)
    }

    pub fn pods_in<'a>(&'a self, namespace: &'a str) -> impl Iterator<Item = &'a Pod> {
        let pods = self.placements.range(ObjectName::new(namespace, "")..).map(|(_, it)| &*it.pod);
        pods.take_while(move |pod| pod.namespace == namespace)
    }

    /// How many of the namespace's other pods have a floating IP, or have been waiting longer for one than this port's.
    pub fn floating_ips_before(&self, namespace: &str, node: &str, port: &str) -> usize {
        let own = self.node(node).ledger().and_then(|ledger| ledger.port(port)).map(|it| (it.since, &it.id));
        let exposed = self.pods_in(namespace).filter(|pod| pod.annotations.contains_key(FLOATING_IP));
        let ports = exposed.flat_map(|pod| self.node(&pod.node).held_by(pod)).filter(|it| it.id != port);
        ports
            .filter(|it| {
                it.floating.is_some_and(|ip| ip.attached.is_some() || Some((it.since, &it.id)) < own)
            })
            .count()
    }

    /// The namespace whose pod holds or keeps the address.
    pub fn user_of(&self, address: &Address) -> Option<&String> {
        let mut ports = self.homes.get(&address.ip).flat_map(|node| self.node(node).ports());
        let port = ports.find(|port| port.addresses.contains(address))?;
        port.holder.as_ref().map(|it| &it.namespace).or(port.keep.as_ref().map(|it| &it.namespace))
    }

    pub fn record(&self, key: &ObjectName) -> Option<&PortRecord> {
        self.records.get(key).map(Arc::as_ref)
    }

    pub fn answer(&self, lookup: &Lookup) -> Option<&Answer> {
        self.answers.get(lookup)
    }

    pub fn lookups(&self) -> impl Iterator<Item = &Lookup> {
        self.requesters.keys()
    }

    pub fn requesters(&self, lookup: &Lookup) -> impl Iterator<Item = &Requester> {
        self.requesters.get(lookup)
    }

    pub fn size_of(&self, subnet: &str) -> Option<u64> {
        match self.answer(&Lookup::Subnet(subnet.to_owned())) {
            Some(Answer::Subnet(subnet)) => Some(subnet.size),
            _ => self.listed_subnet(subnet).map(|subnet| subnet.size),
        }
    }

    /// With those that only a port in passage names.
    pub fn node_names(&self) -> BTreeSet<String> {
        self.nodes().map(|(name, _)| name).chain(self.senders.keys()).cloned().collect()
    }

    /// With those of which only the record is left.
    pub fn pod_names(&self) -> Vec<PodName> {
        let left = self.records.keys().filter(|key| !self.placements.contains_key(*key));
        self.placements.keys().chain(left).cloned().collect()
    }

    pub fn namespace_names(&self) -> Vec<String> {
        self.namespaces.keys().cloned().collect()
    }

    /// Makes a change, then brings the pods' desired ports up to date with it.
    pub fn change(&mut self, change: impl FnOnce(&mut Self, &mut Touched)) -> Touched {
        let mut touched = Touched::default();
        change(self, &mut touched);
        if std::mem::take(&mut self.has_new_guardrails) {
            self.guardrails = Guardrails::new(self.cluster_policies.values());
            self.stale.extend(self.placements.keys().map(|key| ObjectName::clone(key)));
        }
        for key in std::mem::take(&mut self.stale) {
            let placement = self.placements.get(&key).filter(|it| it.pod.life() != Life::Finished);
            let mut is_regrouping = false;
            let desired = placement.map(Placement::whole).map(|pod| {
                let node = self.node(&pod.node);
                let main_port = node.held_by(&pod).first().copied();
                let desired = resolve(self.inputs(), &pod, node.node.as_ref(), main_port);
                is_regrouping =
                    main_port.zip(desired.groups.as_ref()).is_some_and(|(port, all)| *port.groups != *all);
                node.share(desired)
            });
            self.set_desired(&key, desired, &mut touched);
            self.regrouping.extend(is_regrouping.then_some(key));
        }
        for name in &touched.nodes {
            if self.node(name).is_empty() {
                self.nodes.remove(name);
            }
        }
        touched.nodes.remove("");
        touched
    }

    pub fn apply(&mut self, changes: impl IntoIterator<Item = Change>) -> Touched {
        self.change(|index, touched| {
            changes.into_iter().map(Change::into_parts).for_each(|(key, body)| index.set(key, body, touched))
        })
    }

    pub fn set_ledgers(&mut self, updates: Updates<StoredLedger>) -> Touched {
        self.change(|index, touched| {
            updates.into_iter().for_each(|(key, it)| index.store(&key.name, it, touched))
        })
    }

    pub fn set_networks(&mut self, updates: Updates<KuryrNetwork>) -> Touched {
        self.change(|index, touched| {
            updates.into_iter().for_each(|(key, it)| index.set_network(key, it, touched))
        })
    }

    /// A failure to ask again does not undo an earlier answer.
    pub fn learn(&mut self, lookup: &Lookup, answer: Answer, touched: &mut Touched) {
        let known = self.answer(lookup);
        let is_failure = |answer: &Answer| matches!(answer, Answer::Failed(_));
        let worse = is_failure(&answer) && known.is_some_and(|known| !is_failure(known));
        if worse || known == Some(&answer) || !self.requesters.has(lookup) {
            return;
        }
        self.answers.insert(lookup.clone(), answer);
        for requester in self.requesters.get(lookup).cloned() {
            match requester {
                Requester::Pod(pod) => self.stale.insert(pod),
                Requester::Network(network) => touched.networks.insert(network),
            };
        }
    }

    pub fn set_asked(&mut self, requester: Requester, lookups: BTreeSet<Lookup>, touched: &mut Touched) {
        let before = self.asked.remove(&requester).unwrap_or_default();
        for lookup in before.symmetric_difference(&lookups) {
            self.requesters.set(lookup, &requester, lookups.contains(lookup));
            if !self.requesters.has(lookup) {
                self.answers.remove(lookup);
            // What an earlier asker was told of a floating IP or a spare may be long out of date.
            } else if self.answer(lookup).is_none_or(Answer::is_spare)
                || matches!(lookup, Lookup::FloatingIp(_))
            {
                touched.lookups.insert(lookup.clone());
            }
        }
        if !lookups.is_empty() {
            self.asked.insert(requester, lookups);
        }
    }

    fn set_desired(&mut self, key: &ObjectName, desired: Option<Arc<DesiredPorts>>, touched: &mut Touched) {
        let asked = desired.as_ref().map(|desired| desired.asked.clone()).unwrap_or_default();
        self.set_asked(Requester::Pod(key.clone()), asked, touched);
        self.regrouping.remove(key);
        let Some(pod) = self.pod(key) else { return };
        let node = pod.node.clone();
        if self.node(&node).desired_of(pod) == desired.as_deref() {
            return;
        }
        let transition = desired.as_ref().map(|it| it.transition.clone()).unwrap_or_default();
        let mut has_ended = false;
        for (pods, is_behind) in [
            (&mut self.unclassed, transition.lacking_class.is_some()),
            (&mut self.unswapped, transition.has_old_rules),
        ] {
            pods.extend(is_behind.then(|| key.clone()));
            has_ended |= !is_behind && pods.remove(key) && pods.is_empty();
        }
        if has_ended {
            let waits = |(_, it): (&Pod, &DesiredPorts)| {
                it.transition.has_new_rules || !it.transition.left_classes.is_empty()
            };
            touched.nodes.extend(self.nodes_where(|node| node.desired().any(waits)));
        }
        let before = self.edit(&node, touched).residents.set_desired(key, desired.clone());
        for (desired, present) in [(before, false), (desired, true)] {
            // A pod that cannot start must not take addresses from those that can.
            let able = desired.iter().filter(|desired| !node.is_empty() && desired.is_complete());
            for address in able.flat_map(|desired| desired.addresses()) {
                self.coveters.set(address, key, present);
                touched.nodes.extend(self.homes.get(&address.ip).cloned());
            }
        }
        touched.pods.insert(key.clone());
        touched.namespaces.insert(key.namespace.clone());
    }

    fn edit(&mut self, name: &str, touched: &mut Touched) -> &mut NodeEntry {
        touched.nodes.insert(name.to_owned());
        Arc::make_mut(self.nodes.entry(name.to_owned()).or_default())
    }

    fn edit_namespace(&mut self, name: &str, touched: &mut Touched, edit: impl FnOnce(&mut NamespaceEntry)) {
        let entry = self.namespaces.entry(name.to_owned()).or_default();
        edit(entry);
        touched.networks.extend(entry.networks.keys().map(|network| ObjectName::new(name, network)));
        if *entry == NamespaceEntry::default() {
            self.namespaces.remove(name);
        }
        let pods: Vec<_> = self.pods_in(name).map(Pod::object_name).collect();
        self.stale.extend(pods);
        touched.namespaces.insert(name.to_owned());
    }
}

fn host_groups(config: &Config, exposed: Option<&KuryrGroupSet>) -> Option<Vec<String>> {
    let mut groups = BTreeSet::from_iter(config.host_port.security_groups.clone());
    if groups.is_empty() {
        groups = stand_ins(exposed, &config.neutron_defaults.pod_security_groups)?;
        groups.extend(exposed.and_then(|it| it.groups.get(HOSTS)).cloned());
    }
    Some(Vec::from_iter(groups))
}

/// Inserts or removes, and returns what was there.
fn put<K: Ord + Clone, V>(map: &mut BTreeMap<K, V>, key: &K, value: Option<V>) -> Option<V> {
    match value {
        Some(value) => map.insert(key.clone(), value),
        None => map.remove(key),
    }
}
