//! Carries the watcher's changes through plans into the table, and says what the table holds.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    mem::take,
    net::{IpAddr, SocketAddr},
};

use anyhow::Result;
use kuryr_bpf::{self as bpf, ANY_NODE, Address, Frontend, id_of};
use kuryr_proto::{Key, ListTableRequest, TableEntry, table_entry};
use kuryr_runtime::{k8s::events::Subject, stream::Parts};

use super::{
    cluster::{Cluster, Outdated},
    ebpf::ServiceMaps,
    plan::{OnNode, Place, Plan, protocol_name},
    shares::Shares,
    table::Table,
};

#[derive(Default)]
pub struct Services {
    node: String,
    place: Place,
    cluster: Cluster,
    /// `None` if the node does not translate.
    maps: Option<ServiceMaps>,
    table: Table,
    shares: Shares,
    problems: HashMap<Key, Vec<String>>,
    /// Those that the maps have had no room for.
    unfinished: BTreeSet<Key>,
    /// As the map has them.
    nodes: HashMap<Address, bpf::Node>,
    nodes_failed: bool,
    /// The host's addresses; `None` until they have been read.
    local: Option<BTreeSet<IpAddr>>,
}

/// What is left to do after a change to the table.
#[derive(Default)]
pub struct Effects {
    pub on_node: Vec<(Key, OnNode)>,
    pub warnings: Vec<(Subject, String)>,
}

impl Services {
    pub fn new(node: &str, place: Place, mut maps: Option<ServiceMaps>) -> Result<Self> {
        let (mut table, mut nodes) = Default::default();
        if let Some(maps) = &mut maps {
            let contents = maps.contents()?;
            (table, nodes) = (Table::taking_over(maps, contents)?, maps.nodes()?);
        }
        Ok(Self { node: node.to_owned(), place, maps, table, nodes, ..Self::default() })
    }

    pub fn size(&self) -> (usize, usize) {
        self.table.size()
    }

    /// The first call must bring a whole snapshot, since it removes all else from the maps.
    pub fn apply(&mut self, changes: Parts) -> Effects {
        let mut outdated = Outdated::default();
        for change in changes.into_iter().flatten() {
            self.cluster.apply(change, &self.node, &mut outdated);
        }
        self.place.zone = self.cluster.zone_of(&self.node);
        if outdated.nodes {
            self.write_nodes();
        }
        self.replan(outdated.owners)
    }

    /// `None` if nothing has failed to fit.
    pub fn retry(&mut self) -> Option<Effects> {
        if take(&mut self.nodes_failed) {
            self.write_nodes();
        }
        let unfinished = take(&mut self.unfinished);
        (!unfinished.is_empty()).then(|| self.replan(unfinished))
    }

    fn plan(&self, key: &Key) -> (Plan, Option<Subject>) {
        if let Some(service) = self.cluster.services.get(key) {
            let slices = Vec::from_iter(self.cluster.slices_of(key, &service.uid));
            (Plan::of_service(service, &slices, &self.place), Some(Subject::service(service)))
        } else if let Some(pod) = self.cluster.pods.get(key) {
            let is_node_port =
                |number, protocol: &str| self.cluster.node_ports.has(&(number, protocol.to_owned()));
            (Plan::of_pod(pod, &self.place, is_node_port), Some(Subject::pod(pod)))
        } else {
            Default::default()
        }
    }

    fn replan(&mut self, owners: BTreeSet<Key>) -> Effects {
        let (mut effects, mut planned, mut hopeful) = (Effects::default(), Vec::new(), BTreeSet::new());
        for key in owners {
            let (mut plan, subject) = self.plan(&key);
            hopeful.append(&mut self.shares.fit(&key, &mut plan));
            let written = self.maps.as_mut().map_or(Ok(()), |maps| self.table.set(maps, &key, &plan));
            effects.on_node.push((key.clone(), plan.on_node));
            planned.push((key, subject, plan.problems, written.err()));
        }
        let refusal = self.maps.as_mut().and_then(|maps| self.table.commit(maps).err());
        let is_reporter = self.cluster.is_reporter(&self.node);
        for (key, subject, mut problems, failure) in planned {
            self.unfinished.remove(&key);
            let refusal = refusal.as_ref().filter(|_| !self.table.is_settled(&key));
            if let Some(error) = failure.as_ref().or(refusal) {
                problems.push(format!("the node {} does not translate all of it: {error:#}", self.node));
                self.unfinished.insert(key.clone());
            }
            if problems.is_empty() {
                self.problems.remove(&key);
            } else {
                self.problems.insert(key.clone(), problems);
            }
            if let Some(subject) = subject.filter(|_| is_reporter) {
                effects.warnings.extend(self.problems_of(&key).take(3).map(|it| (subject.clone(), it)));
            }
        }
        self.unfinished.append(&mut hopeful);
        effects
    }

    /// Others' claims come and go without a new plan for this owner, so a lost frontend is not stored.
    fn problems_of(&self, owner: &Key) -> impl Iterator<Item = String> {
        let lost = |it: Frontend| format!("{} is not served: another has the same address and port", it.at());
        self.problems.get(owner).into_iter().flatten().cloned().chain(self.table.lost(owner).map(lost))
    }

    pub fn set_local_addresses(&mut self, addresses: BTreeSet<IpAddr>) {
        if self.local.as_ref() != Some(&addresses) {
            self.local = Some(addresses);
            self.write_nodes();
        }
    }

    fn write_nodes(&mut self) {
        let (Some(maps), Some(local)) = (&mut self.maps, &self.local) else { return };
        let mut wanted = HashMap::new();
        for node in self.cluster.nodes.values() {
            let entry = bpf::Node { id: id_of(&node.name), is_local: 0 };
            let addresses = node.addresses.iter().filter_map(|text| text.parse::<IpAddr>().ok());
            wanted.extend(addresses.map(|ip| (Address::from(ip), entry)));
        }
        let own = bpf::Node { id: self.place.node, is_local: 1 };
        wanted.extend(local.iter().map(|ip| (Address::from(*ip), own)));
        let gone = self.nodes.keys().filter(|address| !wanted.contains_key(*address)).map(|it| (*it, None));
        let new = wanted.iter().filter(|(address, node)| self.nodes.get(*address) != Some(*node));
        for (address, node) in Vec::from_iter(gone.chain(new.map(|(address, node)| (*address, Some(*node)))))
        {
            match (maps.set_node(address, node), node) {
                (Ok(()), Some(node)) => drop(self.nodes.insert(address, node)),
                (Ok(()), None) => drop(self.nodes.remove(&address)),
                (Err(error), _) => {
                    self.nodes_failed = true;
                    return tracing::warn!("cannot store the nodes' addresses: {error:#}");
                }
            }
        }
    }

    pub fn list(&self, request: &ListTableRequest) -> Vec<TableEntry> {
        let fits = |wanted: &str, given: &str| wanted.is_empty() || wanted == given;
        let keys = self.cluster.services.keys().chain(self.cluster.pods.keys());
        let keys =
            keys.filter(|key| fits(&request.namespace, &key.namespace) && fits(&request.name, &key.name));
        let names = BTreeMap::from_iter(self.cluster.nodes.keys().map(|name| (id_of(name), name.as_str())));
        let address = |frontend: &Frontend| match (frontend.node, frontend.at()) {
            (ANY_NODE, at) => format!("*:{}", at.port()),
            (node, at) if at.ip().is_unspecified() => {
                format!("{}:{}", names.get(&node).unwrap_or(&"?"), at.port())
            }
            (_, at) => at.to_string(),
        };
        let entry = |key: &Key| {
            let frontends = self.table.served(key).map(|(frontend, backends, affinity_seconds)| {
                let backends = BTreeSet::from_iter(backends.iter().map(|it| SocketAddr::from(*it)));
                table_entry::Frontend {
                    address: address(&frontend),
                    protocol: protocol_name(frontend.protocol).into(),
                    family: if frontend.at().is_ipv4() { "IPv4" } else { "IPv6" }.into(),
                    backends: backends.iter().map(ToString::to_string).collect(),
                    affinity_seconds,
                }
            });
            TableEntry {
                kind: key.kind.into(),
                namespace: key.namespace.clone(),
                name: key.name.clone(),
                frontends: frontends.collect(),
                problems: self.problems_of(key).collect(),
            }
        };
        BTreeSet::from_iter(keys).into_iter().map(entry).collect()
    }
}
