//! The cluster as the watcher shows it, what Neutron has answered, and what each pod wants by both.

mod backends;
mod changes;
mod ledgers;
mod namespace;
mod node;
mod surroundings;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::IpAddr,
    sync::{Arc, LazyLock},
};

use kuryr_config::Config;
use kuryr_proto::{Key, KuryrGroupSet, KuryrNetwork, KuryrPort, Machine, ObjectName, Pod, pod::Life};
use kuryr_records::{
    group_set::Owner,
    ledger::{Address, Subnet},
};
use kuryr_runtime::{multimap::MultiMap, stream::Change};

pub use self::{
    ledgers::Usage,
    namespace::NamespaceView,
    node::{NodeView, Stored},
    surroundings::Surroundings,
};
use crate::{
    facts::{Answer, Question},
    wants::{Wants, resolve},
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
    pub questions: BTreeSet<Question>,
    /// The nodes whose ledgers cannot be trusted.
    pub audits: Vec<String>,
}

/// Whose choice hangs on an answer.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Asker {
    Pod(ObjectName),
    Network(ObjectName),
}

/// All nodes at one moment. It is quick to take, so a walk through every pod need not lock the view.
pub struct Census {
    /// Each with its name, and the ports that `Surroundings::awaited` gives.
    pub nodes: Vec<(String, Arc<NodeView>, BTreeSet<String>)>,
    pub unscheduled: Arc<NodeView>,
    pub open: Arc<BTreeSet<String>>,
}

type Labels = BTreeMap<String, String>;

struct Placement {
    node: String,
    /// Shared among replicas, since they would take more room than the rest of each pod.
    labels: Arc<Labels>,
}

pub struct View {
    pub config: Arc<Config>,
    /// Unscheduled pods are under the empty name. Work on a node shares it, and a change meanwhile copies it.
    nodes: BTreeMap<String, Arc<NodeView>>,
    namespaces: BTreeMap<String, NamespaceView>,
    placements: BTreeMap<ObjectName, Placement>,
    record_nodes: BTreeMap<ObjectName, String>,
    /// Pods whose wants are out of date, until the end of the present change.
    stale: BTreeSet<ObjectName>,
    /// Kept only while somebody asks.
    answers: HashMap<Question, Answer>,
    askers: MultiMap<Question, Asker>,
    asked: BTreeMap<Asker, BTreeSet<Question>>,
    pub group_sets: HashMap<Owner, KuryrGroupSet>,
    pub machines: BTreeMap<ObjectName, Machine>,
    /// The groups in `group_sets` that pods can carry.
    current_groups: MultiMap<String, Owner>,
    /// The addresses that each record of lb or policy lists, and the other way round.
    references: HashMap<Key, Vec<IpAddr>>,
    referrers: MultiMap<IpAddr, Key>,
    backends: backends::Backends,
    /// The nodes whose ledgers have an address, keep a port for a pod, or pass one to a node.
    homes: MultiMap<IpAddr, String>,
    keepers: MultiMap<ObjectName, String>,
    senders: MultiMap<String, String>,
    /// The pods that ask for an address.
    coveters: MultiMap<Address, ObjectName>,
    /// By subnet.
    networks: MultiMap<String, ObjectName>,
    subnets: HashMap<String, Subnet>,
    usage: HashMap<String, Usage>,
    /// The subnets on which stock is of use.
    pub open: Arc<BTreeSet<String>>,
}

impl View {
    pub fn new(config: Arc<Config>) -> Self {
        let flat = !config.kubernetes.namespace_subnets;
        Self {
            open: Arc::new(config.neutron_defaults.pod_subnets().into_iter().filter(|_| flat).collect()),
            config,
            nodes: BTreeMap::new(),
            namespaces: BTreeMap::new(),
            placements: BTreeMap::new(),
            record_nodes: BTreeMap::new(),
            stale: BTreeSet::new(),
            answers: HashMap::new(),
            askers: MultiMap::default(),
            asked: BTreeMap::new(),
            group_sets: HashMap::new(),
            machines: BTreeMap::new(),
            current_groups: MultiMap::default(),
            references: HashMap::new(),
            referrers: MultiMap::default(),
            backends: Default::default(),
            homes: MultiMap::default(),
            keepers: MultiMap::default(),
            senders: MultiMap::default(),
            coveters: MultiMap::default(),
            networks: MultiMap::default(),
            subnets: HashMap::new(),
            usage: HashMap::new(),
        }
    }

    pub fn node(&self, name: &str) -> &Arc<NodeView> {
        static NOTHING: LazyLock<Arc<NodeView>> = LazyLock::new(Arc::default);
        self.nodes.get(name).unwrap_or(&NOTHING)
    }

    pub fn nodes(&self) -> impl Iterator<Item = (&String, &NodeView)> {
        self.nodes.iter().filter(|(name, _)| !name.is_empty()).map(|(name, node)| (name, &**node))
    }

    pub fn census(&self) -> Census {
        let count = |(name, node)| {
            (String::clone(name), self.node(name).clone(), &self.referred(node) | &self.listed(node))
        };
        Census {
            nodes: self.nodes().map(count).collect(),
            unscheduled: self.node("").clone(),
            open: self.open.clone(),
        }
    }

    pub fn node_addresses(&self) -> impl Iterator<Item = IpAddr> {
        let nodes = self.nodes.values().filter_map(|view| view.node.as_ref());
        nodes.flat_map(|node| &node.addresses).filter_map(|text| text.parse().ok())
    }

    pub fn namespace(&self, name: &str) -> &NamespaceView {
        static NOTHING: LazyLock<NamespaceView> = LazyLock::new(NamespaceView::default);
        self.namespaces.get(name).unwrap_or(&NOTHING)
    }

    pub fn networks(&self) -> impl Iterator<Item = &KuryrNetwork> {
        self.namespaces.values().flat_map(|namespace| namespace.networks.values())
    }

    fn node_of(&self, pod: &ObjectName) -> Option<&String> {
        self.placements.get(pod).map(|placement| &placement.node)
    }

    /// Without its labels, which only its wants depend on.
    pub fn pod(&self, key: &ObjectName) -> Option<&Pod> {
        self.node(self.node_of(key)?).pods.get(key).map(Arc::as_ref)
    }

    pub fn pods_in<'a>(&'a self, namespace: &'a str) -> impl Iterator<Item = &'a Pod> {
        let pods = self.placements.range(ObjectName::new(namespace, "")..);
        pods.take_while(move |(key, _)| key.namespace == namespace).filter_map(|(key, _)| self.pod(key))
    }

    pub fn record(&self, key: &ObjectName) -> Option<&KuryrPort> {
        self.node(self.record_nodes.get(key)?).records.get(key).map(Arc::as_ref)
    }

    pub fn answer(&self, question: &Question) -> Option<&Answer> {
        self.answers.get(question)
    }

    pub fn questions(&self) -> impl Iterator<Item = &Question> {
        self.askers.keys()
    }

    pub fn askers(&self, question: &Question) -> impl Iterator<Item = &Asker> {
        self.askers.get(question)
    }

    pub fn size_of(&self, subnet: &str) -> Option<u64> {
        match self.answer(&Question::Subnet(subnet.to_owned())) {
            Some(Answer::Subnet(subnet)) => Some(subnet.size),
            _ => self.listed_subnet(subnet).map(|subnet| subnet.size),
        }
    }

    /// With those that only a port in passage names.
    pub fn node_names(&self) -> BTreeSet<String> {
        self.nodes().map(|(name, _)| name).chain(self.senders.keys()).cloned().collect()
    }

    /// With those of which only the record is left.
    pub fn pod_names(&self) -> BTreeSet<ObjectName> {
        let left = self.record_nodes.keys().filter(|key| !self.placements.contains_key(key));
        self.placements.keys().chain(left).cloned().collect()
    }

    /// What to look at first when shards move: all but the bulk, which is the other nodes and the pods.
    pub fn pressing(&self) -> Touched {
        Touched {
            nodes: self
                .nodes()
                .filter(|(_, node)| !node.waiting().is_empty())
                .map(|it| it.0.clone())
                .collect(),
            pods: BTreeSet::new(),
            namespaces: self.namespaces.keys().cloned().collect(),
            networks: self.networks().map(|each| ObjectName::new(&each.namespace, &each.name)).collect(),
            questions: self.questions().filter(|each| self.answer(each).is_none()).cloned().collect(),
            audits: Vec::new(),
        }
    }

    /// Makes a change, then brings the pods' wants up to date with it.
    pub fn change(&mut self, change: impl FnOnce(&mut Self, &mut Touched)) -> Touched {
        let mut touched = Touched::default();
        change(self, &mut touched);
        for key in std::mem::take(&mut self.stale) {
            let pod = self.pod(&key).filter(|pod| pod.life() != Life::Finished);
            let pod =
                pod.map(|pod| Pod { labels: Labels::clone(&self.placements[&key].labels), ..pod.clone() });
            let wants = pod.map(|pod| self.node(&pod.node).share(resolve(self, &pod)));
            self.set_wants(&key, wants, &mut touched);
        }
        for name in &touched.nodes {
            if **self.node(name) == NodeView::default() {
                self.nodes.remove(name);
            }
        }
        touched.nodes.remove("");
        touched
    }

    pub fn apply(&mut self, changes: impl IntoIterator<Item = Change>) -> Touched {
        self.change(|view, touched| {
            for change in changes {
                match change {
                    Change::Upsert(body) => view.upsert(body, touched),
                    Change::Remove(key) => view.remove(key, touched),
                }
            }
        })
    }

    /// A failure to ask again does not undo an earlier answer.
    pub fn learn(&mut self, question: &Question, answer: Answer, touched: &mut Touched) {
        let known = self.answer(question);
        let is_failure = |answer: &Answer| matches!(answer, Answer::Failed(_));
        let worse = is_failure(&answer) && known.is_some_and(|known| !is_failure(known));
        if worse || known == Some(&answer) || !self.askers.has(question) {
            return;
        }
        self.answers.insert(question.clone(), answer);
        for asker in self.askers.get(question).cloned() {
            match asker {
                Asker::Pod(pod) => self.stale.insert(pod),
                Asker::Network(network) => touched.networks.insert(network),
            };
        }
    }

    pub fn set_asked(&mut self, asker: Asker, questions: BTreeSet<Question>, touched: &mut Touched) {
        let before = self.asked.remove(&asker).unwrap_or_default();
        for question in before.symmetric_difference(&questions) {
            self.askers.set(question, &asker, questions.contains(question));
            if !self.askers.has(question) {
                self.answers.remove(question);
            // What an earlier asker was told of a floating IP may be long out of date.
            } else if self.answer(question).is_none() || matches!(question, Question::FloatingIp(_)) {
                touched.questions.insert(question.clone());
            }
        }
        if !questions.is_empty() {
            self.asked.insert(asker, questions);
        }
    }

    fn set_wants(&mut self, key: &ObjectName, wants: Option<Arc<Wants>>, touched: &mut Touched) {
        let asked = wants.as_ref().map(|wants| wants.asked.clone()).unwrap_or_default();
        self.set_asked(Asker::Pod(key.clone()), asked, touched);
        let Some(node) = self.node_of(key).cloned() else { return };
        if self.node(&node).wants.get(key) == wants.as_ref() {
            return;
        }
        let before = put(&mut self.edit(&node, touched).wants, key, wants.clone());
        for (wants, present) in [(before, false), (wants, true)] {
            // A pod that cannot start must not take addresses from those that can.
            let able = wants.iter().filter(|wants| !node.is_empty() && wants.is_complete());
            for address in able.flat_map(|wants| wants.addresses()) {
                self.coveters.set(address, key, present);
                touched.nodes.extend(self.homes.get(&address.ip).cloned());
            }
        }
        touched.pods.insert(key.clone());
        touched.namespaces.insert(key.namespace.clone());
    }

    fn edit(&mut self, name: &str, touched: &mut Touched) -> &mut NodeView {
        touched.nodes.insert(name.to_owned());
        Arc::make_mut(self.nodes.entry(name.to_owned()).or_default())
    }

    fn edit_namespace(&mut self, name: &str, touched: &mut Touched, edit: impl FnOnce(&mut NamespaceView)) {
        let view = self.namespaces.entry(name.to_owned()).or_default();
        edit(view);
        touched.networks.extend(view.networks.keys().map(|network| ObjectName::new(name, network)));
        if *view == NamespaceView::default() {
            self.namespaces.remove(name);
        }
        let pods: Vec<_> = self.pods_in(name).map(Pod::object_name).collect();
        self.stale.extend(pods);
        touched.namespaces.insert(name.to_owned());
    }
}

/// Inserts or removes, and returns what was there.
fn put<K: Ord + Clone, V>(map: &mut BTreeMap<K, V>, key: &K, value: Option<V>) -> Option<V> {
    match value {
        Some(value) => map.insert(key.clone(), value),
        None => map.remove(key),
    }
}
