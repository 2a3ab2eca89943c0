//! The cluster at one moment, as the services would see it.

use std::{
    collections::{BTreeMap, HashMap},
    time::Duration,
};

use anyhow::{Result, ensure};
use k8s_openapi::api::{coordination::v1::Lease, core::v1::Event};
use kube::{Api, Client, ResourceExt, api::ListParams};
use kuryr_proto::{
    ClusterNetworkPolicy, EndpointSlice, Kind, KuryrGroupSet, KuryrIdentity, KuryrLoadBalancer, KuryrNetwork,
    KuryrPort, Namespace, NetworkPolicy, Node, ObjectName, Pod, Service, object::Body,
};
use kuryr_records::{Ledger, Unreadable, ledger::Port};
use kuryr_runtime::sharding::lease::{DURATION, ROLE_LABEL, TROUBLES, holder, is_replica};
use kuryr_watcher::{Forbidden, list_once};

use crate::{
    operator::{leases, list},
    terminal::progress,
};

const OF_CLUSTER: [Kind; 5] =
    [Kind::Namespace, Kind::Node, Kind::KuryrNode, Kind::KuryrGroupSet, Kind::ClusterNetworkPolicy];
/// A pod with this warning has no sandbox. kubelet's others say nothing of its network.
const NO_SANDBOX: &str = "FailedCreatePodSandBox";
const OF_NAMESPACES: [Kind; 7] = [
    Kind::KuryrIdentity,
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
    /// Only in a snapshot of `for_traffic`.
    pub slices: Vec<EndpointSlice>,
    /// The kinds that the caller may not list in the whole cluster.
    pub hidden: Vec<Kind>,
    pub policies: BTreeMap<ObjectName, NetworkPolicy>,
    pub cluster_policies: BTreeMap<String, ClusterNetworkPolicy>,
    pub identities: BTreeMap<ObjectName, KuryrIdentity>,
    pub ports: BTreeMap<ObjectName, KuryrPort>,
    pub networks: BTreeMap<ObjectName, KuryrNetwork>,
    pub balancers: BTreeMap<ObjectName, KuryrLoadBalancer>,
    /// By role. One that has never run, or has nothing to do, is absent.
    pub workers: BTreeMap<String, Workers>,
    /// The latest about each UID, as `reason: message`. Kuryr's own go before kubelet's.
    pub warnings: HashMap<String, String>,
}

/// The replicas of a control service.
#[derive(Clone, Debug, Default)]
pub struct Workers {
    pub replicas: u32,
    /// Those that a live replica holds.
    pub shards: u32,
    /// What the live replicas say is not well.
    pub troubles: Vec<String>,
}

/// One look has only the clocks to go by.
pub fn is_fresh(lease: &Lease, slack: Duration) -> bool {
    let renewed = lease.spec.as_ref().and_then(|spec| spec.renew_time.as_ref());
    renewed.is_some_and(|time| time.0 + slack > jiff::Timestamp::now())
}

impl Snapshot {
    /// With a namespace, the objects of the others are left out.
    pub async fn read(client: &Client, namespace: Option<&str>) -> Result<Self> {
        let _busy = progress("Reading the cluster", 0);
        Self::read_quietly(client, namespace).await
    }

    /// What decides a connection's way. Of a kind that the caller may not list everywhere, it has those in `namespaces`.
    pub async fn for_traffic(client: &Client, namespaces: &[&str]) -> Result<Self> {
        let mut snapshot = Self::default();
        let of_cluster = [Kind::Namespace, Kind::Node, Kind::KuryrNode, Kind::ClusterNetworkPolicy];
        let others =
            [Kind::Pod, Kind::NetworkPolicy, Kind::Service, Kind::EndpointSlice, Kind::KuryrLoadBalancer];
        for kind in of_cluster.into_iter().chain(others) {
            let is_needed = matches!(kind, Kind::Pod | Kind::NetworkPolicy);
            match list_once(client, kind, None, None).await {
                Err(error) if error.is::<Forbidden>() => snapshot.hidden.push(kind),
                objects => {
                    objects?.into_iter().for_each(|body| snapshot.add(body));
                    continue;
                }
            }
            for namespace in namespaces.iter().filter(|_| others.contains(&kind)) {
                match list_once(client, kind, Some(namespace), None).await {
                    Err(error) if error.is::<Forbidden>() && !is_needed => {}
                    objects => objects?.into_iter().for_each(|body| snapshot.add(body)),
                }
            }
        }
        for name in namespaces.iter().filter(|_| snapshot.hidden.contains(&Kind::Namespace)) {
            let found = Api::<k8s_openapi::api::core::v1::Namespace>::all(client.clone()).get(name).await;
            let least = || [("kubernetes.io/metadata.name".to_owned(), name.to_string())].into();
            let labels = found.map_or_else(|_| least(), |it| it.labels().clone());
            snapshot.namespaces.insert(
                name.to_string(),
                Namespace { name: name.to_string(), labels, ..Namespace::default() },
            );
        }
        Ok(snapshot)
    }

    pub async fn read_quietly(client: &Client, namespace: Option<&str>) -> Result<Self> {
        let mut snapshot = Self::default();
        let kinds = OF_CLUSTER.map(|kind| (kind, None)).into_iter();
        for (kind, namespace) in kinds.chain(OF_NAMESPACES.map(|kind| (kind, namespace))) {
            match list_once(client, kind, namespace, None).await {
                // Rights are checked before a kind is looked for, and a cluster need not have these.
                Err(error)
                    if error.is::<Forbidden>()
                        && matches!(kind, Kind::ClusterNetworkPolicy | Kind::KuryrIdentity) =>
                {
                    snapshot.hidden.push(kind)
                }
                objects => objects?.into_iter().for_each(|body| snapshot.add(body)),
            }
        }
        ensure!(
            !snapshot.namespaces.is_empty(),
            "the API server lists no namespace, so its answers are not whole"
        );
        snapshot.count_workers(&leases(client).await?);
        let mut events =
            list(&Api::<Event>::all(client.clone()), ListParams::default().fields("type=Warning")).await?;
        let is_ours = |event: &Event| {
            let component = event.source.as_ref().and_then(|source| source.component.as_deref());
            component.is_some_and(|name| name.starts_with("kuryr-"))
        };
        events.retain(|event| is_ours(event) || event.reason.as_deref() == Some(NO_SANDBOX));
        events.sort_by_key(|event| (is_ours(event), event.last_timestamp.clone(), event.name_any()));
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
            Body::EndpointSlice(object) => self.slices.push(object),
            Body::NetworkPolicy(object) => drop(self.policies.insert(name, object)),
            Body::ClusterNetworkPolicy(object) => drop(self.cluster_policies.insert(key.name, object)),
            Body::KuryrIdentity(object) => drop(self.identities.insert(name, object)),
            Body::KuryrPort(record) => drop(self.ports.insert(name, record)),
            Body::KuryrNetwork(record) => drop(self.networks.insert(name, record)),
            Body::KuryrLoadBalancer(record) => drop(self.balancers.insert(name, record)),
            _ => {}
        }
    }

    fn count_workers(&mut self, leases: &[Lease]) {
        let live = leases.iter().filter(|it| is_replica(it) && is_fresh(it, 3 * DURATION));
        let live = Vec::from_iter(live.filter_map(holder));
        for lease in leases {
            let workers = self.workers.entry(lease.labels()[ROLE_LABEL].clone()).or_default();
            let count = if is_replica(lease) { &mut workers.replicas } else { &mut workers.shards };
            if holder(lease).is_some_and(|holder| live.contains(&holder)) {
                *count += 1;
                workers.troubles.extend(
                    lease.annotations().get(TROUBLES).into_iter().flat_map(|it| it.lines()).map(String::from),
                );
            }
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

    pub fn slices_of<'a>(&'a self, service: &'a Service) -> impl Iterator<Item = &'a EndpointSlice> {
        self.slices.iter().filter(|it| it.namespace == service.namespace && it.service == service.name)
    }

    pub fn networks_of<'a>(&'a self, namespace: &'a str) -> impl Iterator<Item = &'a KuryrNetwork> {
        let from = self.networks.range(ObjectName::new(namespace, "")..);
        from.map(|(_, network)| network).take_while(move |network| network.namespace == namespace)
    }
}
