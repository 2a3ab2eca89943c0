//! The cluster at one moment, as the services would see it.

use std::collections::{BTreeMap, HashMap};

use anyhow::Result;
use k8s_openapi::api::{coordination::v1::Lease, core::v1::Event};
use kube::{Api, Client, ResourceExt, api::ListParams};
use kuryr_proto::{
    Kind, KuryrGroupSet, KuryrLoadBalancer, KuryrNetwork, KuryrPort, Namespace, NetworkPolicy, Node,
    ObjectName, Pod, Service, object::Body,
};
use kuryr_records::{Ledger, Unreadable, ledger::Port};
use kuryr_runtime::sharding::lease::{DURATION, ROLE_LABEL, holder, is_replica};
use serde::Serialize;

use crate::{
    operator::{leases, list},
    terminal::progress,
};

const OF_CLUSTER: [Kind; 4] = [Kind::Namespace, Kind::Node, Kind::KuryrNode, Kind::KuryrGroupSet];
const OF_NAMESPACES: [Kind; 6] = [
    Kind::Pod,
    Kind::Service,
    Kind::NetworkPolicy,
    Kind::KuryrPort,
    Kind::KuryrNetwork,
    Kind::KuryrLoadBalancer,
];

#[derive(Default)]
pub struct Snapshot {
    pub namespaces: BTreeMap<String, Namespace>,
    pub nodes: BTreeMap<String, Node>,
    pub ledgers: BTreeMap<String, Result<Ledger, Unreadable>>,
    pub group_sets: BTreeMap<String, KuryrGroupSet>,
    /// Without those on the host's network.
    pub pods: BTreeMap<ObjectName, Pod>,
    pub services: BTreeMap<ObjectName, Service>,
    pub policies: BTreeMap<ObjectName, NetworkPolicy>,
    pub ports: BTreeMap<ObjectName, KuryrPort>,
    pub networks: BTreeMap<ObjectName, KuryrNetwork>,
    pub balancers: BTreeMap<ObjectName, KuryrLoadBalancer>,
    /// By role. One that has never run, or has nothing to do, is absent.
    pub workers: BTreeMap<String, Workers>,
    /// The latest about each UID, as `reason: message`. Kuryr's own go before kubelet's.
    pub warnings: HashMap<String, String>,
}

/// The replicas of a control service.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Workers {
    pub replicas: u32,
    /// Those that a live replica holds.
    pub shards: u32,
}

impl Snapshot {
    /// With a namespace, the objects of the others are left out.
    pub async fn read(client: &Client, namespace: Option<&str>) -> Result<Self> {
        let (mut snapshot, _busy) = (Self::default(), progress("Reading the cluster", 0));
        let within = namespace.map(|name| format!("metadata.namespace={name}"));
        let kinds = OF_CLUSTER.map(|kind| (kind, None)).into_iter();
        for (kind, selector) in kinds.chain(OF_NAMESPACES.map(|kind| (kind, within.clone()))) {
            let objects = kuryr_watcher::list_once(client, kind, selector).await?;
            objects.into_iter().for_each(|body| snapshot.add(body));
        }
        snapshot.count_workers(&leases(client).await?);
        let mut events =
            list(&Api::<Event>::all(client.clone()), ListParams::default().fields("type=Warning")).await?;
        events.sort_by_key(|event| {
            let component = event.source.as_ref().and_then(|source| source.component.as_deref());
            let is_ours = component.is_some_and(|name| name.starts_with("kuryr-"));
            (is_ours, event.last_timestamp.clone(), event.name_any())
        });
        let warning = |event: Event| {
            Some((event.involved_object.uid?, format!("{}: {}", event.reason?, event.message?)))
        };
        snapshot.warnings = events.into_iter().filter_map(warning).collect();
        Ok(snapshot)
    }

    pub fn add(&mut self, body: Body) {
        let key = body.key();
        let name = ObjectName::new(&key.namespace, &key.name);
        match body {
            Body::Namespace(object) => drop(self.namespaces.insert(key.name, object)),
            Body::Node(object) => drop(self.nodes.insert(key.name, object)),
            Body::KuryrNode(record) => drop(self.ledgers.insert(key.name, Ledger::from_wire(record))),
            Body::KuryrGroupSet(record) => drop(self.group_sets.insert(key.name, record)),
            Body::Pod(object) if !object.host_network => drop(self.pods.insert(name, object)),
            Body::Service(object) => drop(self.services.insert(name, object)),
            Body::NetworkPolicy(object) => drop(self.policies.insert(name, object)),
            Body::KuryrPort(record) => drop(self.ports.insert(name, record)),
            Body::KuryrNetwork(record) => drop(self.networks.insert(name, record)),
            Body::KuryrLoadBalancer(record) => drop(self.balancers.insert(name, record)),
            _ => {}
        }
    }

    /// One look has only the clocks to go by, so they get some slack.
    fn count_workers(&mut self, leases: &[Lease]) {
        let is_fresh = |lease: &Lease| {
            let renewed = lease.spec.as_ref().and_then(|spec| spec.renew_time.as_ref());
            renewed.is_some_and(|time| time.0 + 3 * DURATION > jiff::Timestamp::now())
        };
        let live =
            Vec::from_iter(leases.iter().filter(|it| is_replica(it) && is_fresh(it)).filter_map(holder));
        for lease in leases {
            let workers = self.workers.entry(lease.labels()[ROLE_LABEL].clone()).or_default();
            let count = if is_replica(lease) { &mut workers.replicas } else { &mut workers.shards };
            *count += u32::from(holder(lease).is_some_and(|holder| live.contains(&holder)));
        }
    }

    pub fn is_running(&self, role: &str) -> bool {
        self.workers.get(role).is_some_and(|workers| workers.replicas > 0)
    }

    /// The readable ones, by node.
    pub fn ledgers(&self) -> impl Iterator<Item = (&String, &Ledger)> {
        self.ledgers.iter().filter_map(|(node, ledger)| Some((node, ledger.as_ref().ok()?)))
    }

    pub fn held_by(&self, pod: &Pod) -> Vec<&Port> {
        let ledger = self.ledgers.get(&pod.node).and_then(|ledger| ledger.as_ref().ok());
        ledger.map(|ledger| ledger.held_by(&pod.object_name(), pod.runtime_uid())).unwrap_or_default()
    }

    pub fn networks_of<'a>(&'a self, namespace: &'a str) -> impl Iterator<Item = &'a KuryrNetwork> {
        let from = self.networks.range(ObjectName::new(namespace, "")..);
        from.map(|(_, network)| network).take_while(move |network| network.namespace == namespace)
    }
}
