//! The cluster as the watcher shows it.

mod changes;
mod ledger;
pub mod peers;
mod reach;
mod standings;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::IpAddr,
    sync::Arc,
};

use ipnet::IpNet;
use kuryr_proto::{
    ClusterNetworkPolicy, EndpointSlice, KuryrGroupSet, KuryrIdentity, KuryrLoadBalancer, KuryrRouter,
    Namespace, NetworkPolicy, Node, ObjectName, Pod, Service, ServicePort, pod::Life,
};
use kuryr_records::{
    annotations::FLOATING_IP,
    group_set::Owner,
    guardrails::{Guardrails, Terrain},
};
use kuryr_runtime::{k8s::events::Subject, multimap::MultiMap, stream::shared::SharedIndex};

pub use self::{ledger::Holding, standings::Follows};
use self::{ledger::NodePorts, reach::Reach, standings::Standings};

/// The Service of the API server. Its load balancer can be one that the installer made, with no record.
pub const API: (&str, &str) = ("default", "kubernetes");

pub type Shared = Arc<SharedIndex<Index, BTreeSet<Owner>>>;

/// Where one port of a Service leads.
#[derive(Clone, Copy, Debug)]
pub struct Backend<'a> {
    pub address: IpAddr,
    pub port: u32,
    pub pod: Option<&'a Pod>,
}

#[derive(Default)]
pub struct Index {
    pub namespaces: BTreeMap<String, Namespace>,
    pub nodes: BTreeMap<String, Node>,
    /// Without those on the host's network, and those that have finished.
    pods: BTreeMap<ObjectName, Box<Pod>>,
    pub policies: BTreeMap<ObjectName, NetworkPolicy>,
    pub cluster_policies: BTreeMap<String, ClusterNetworkPolicy>,
    pub guardrails: Guardrails,
    standings: Standings,
    /// As the cluster's record has it.
    pub terrain: Option<Terrain>,
    /// The ranges that pods' ports are in, with their nodes.
    pub ranges: MultiMap<IpNet, String>,
    identities: BTreeMap<ObjectName, KuryrIdentity>,
    pub services: BTreeMap<ObjectName, Service>,
    /// By Service, then by name.
    slices: BTreeMap<ObjectName, BTreeMap<String, EndpointSlice>>,
    slice_owners: HashMap<ObjectName, ObjectName>,
    pub balancers: HashMap<ObjectName, KuryrLoadBalancer>,
    pub router: Option<KuryrRouter>,
    ledgers: HashMap<String, NodePorts>,
    pub records: BTreeMap<Owner, Arc<KuryrGroupSet>>,
    /// The name of each object that can own groups.
    pub names: HashMap<Owner, ObjectName>,
    reach: Reach,
    /// The pods that ask for a floating IP, or still have one.
    exposed: BTreeSet<ObjectName>,
    /// By namespace, the pods on the hosts' network.
    guests: MultiMap<String, String>,
    /// The pods of each node.
    residents: MultiMap<String, ObjectName>,
    /// The nodes whose ledgers have an address.
    homes: MultiMap<IpAddr, String>,
    /// The owners that wait for a group to be carried no more.
    retiring: MultiMap<String, Owner>,
}

pub fn within<'a, T>(
    all: &'a BTreeMap<ObjectName, T>,
    namespace: &str,
) -> impl Iterator<Item = &'a T> + use<'a, T> {
    let namespace = namespace.to_owned();
    let onwards = all.range(ObjectName::new(&namespace, "")..);
    onwards.take_while(move |(key, _)| key.namespace == namespace).map(|it| it.1)
}

impl Index {
    pub fn pod(&self, key: &ObjectName) -> Option<&Pod> {
        self.pods.get(key).map(Box::as_ref)
    }

    pub fn pods(&self) -> impl Iterator<Item = &Pod> {
        self.pods.values().map(Box::as_ref)
    }

    pub fn pods_in<'a>(&'a self, namespace: &str) -> impl Iterator<Item = &'a Pod> + use<'a> {
        within(&self.pods, namespace).map(Box::as_ref)
    }

    pub fn pods_on<'a>(&'a self, node: &String) -> impl Iterator<Item = &'a Pod> + use<'a> {
        self.residents.get(node).map(|name| &*self.pods[name])
    }

    /// From the ledger, which has it before kubelet does, and gives it up before it is anyone else's.
    pub fn holding(&self, pod: &Pod) -> Option<&Holding> {
        self.ledgers.get(&pod.node)?.holding(pod)
    }

    pub fn addresses(&self, pod: &Pod) -> &[IpAddr] {
        self.holding(pod).map_or(&[], |holding| &holding.addresses)
    }

    pub fn is_exposed(&self, pod: &Pod) -> bool {
        pod.annotations.contains_key(FLOATING_IP) || self.holding(pod).is_some_and(|it| it.is_floating)
    }

    pub fn exposed_pods(&self) -> impl Iterator<Item = &Pod> {
        self.exposed.iter().filter_map(|name| self.pod(name))
    }

    /// Those with pods on the hosts' network.
    pub fn host_namespaces(&self) -> impl Iterator<Item = &String> {
        self.guests.keys()
    }

    pub fn host_addresses(&self, node: &str) -> &[IpAddr] {
        self.ledgers.get(node).map_or(&[], |ports| &ports.host_addresses)
    }

    /// Those from which the node itself sends, or at which it answers.
    pub fn addresses_of_node<'a>(&'a self, node: &'a Node) -> impl Iterator<Item = IpAddr> {
        let listed = node.addresses.iter().map(String::as_str).chain(node.more_addresses.split(','));
        let listed = listed.filter_map(|text| text.trim().parse().ok());
        listed.chain(self.host_addresses(&node.name).iter().copied())
    }

    /// The IDs of those that pods' ports are on.
    pub fn networks(&self) -> BTreeSet<String> {
        BTreeSet::from_iter(self.ledgers.values().flat_map(|ports| &ports.networks))
            .into_iter()
            .cloned()
            .collect()
    }

    pub fn forwarding_addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.ledgers.values().flat_map(|ports| ports.forwarding.iter().copied())
    }

    /// Whether a record lists the group.
    pub fn is_recorded(&self, group: &String) -> bool {
        self.retiring.has(group) || self.records.values().any(|it| it.groups.values().any(|id| id == group))
    }

    pub fn is_carried(&self, group: &str) -> bool {
        self.ledgers.values().any(|ledger| ledger.carried.contains(group))
    }

    pub fn is_isolated(&self, pod: &Pod) -> bool {
        within(&self.policies, &pod.namespace).any(|policy| policy.selects(pod))
    }

    /// Ready or not, so that rules are in place before traffic comes.
    pub fn backends(&self, service: &Service, port: &ServicePort) -> Vec<Backend<'_>> {
        let mut backends = Vec::new();
        let slices = self.slices.get(&ObjectName::new(&service.namespace, &service.name));
        for slice in slices.into_iter().flat_map(BTreeMap::values) {
            let target = slice.ports.iter().find(|it| it.name == port.name && it.protocol == port.protocol);
            let Some(target) = target.filter(|target| target.port > 0) else { continue };
            for endpoint in &slice.endpoints {
                let Ok(address) = endpoint.address.parse() else { continue };
                // A slice is its namespace's to write, so only the ledgers say whose an address is.
                let pod = self.pod_at(&service.namespace, address);
                // A pod that has just gone must not close its Service while the slice catches up.
                if pod.is_some() || !self.is_vacant(address) {
                    backends.push(Backend { address, port: target.port, pod });
                }
            }
        }
        backends
    }

    fn holders(&self, address: IpAddr) -> impl Iterator<Item = &ObjectName> {
        self.homes.get(&address).flat_map(move |node| self.ledgers[node].holders(address))
    }

    /// Several, where tenants' networks overlap.
    pub fn pods_at(&self, address: IpAddr) -> impl Iterator<Item = &Pod> {
        self.holders(address).filter_map(|name| self.pod(name))
    }

    pub fn is_in_a_ledger(&self, address: IpAddr) -> bool {
        self.homes.has(&address)
    }

    pub fn pod_at(&self, namespace: &str, address: IpAddr) -> Option<&Pod> {
        self.pods_at(address).find(|pod| pod.namespace == namespace && self.addresses(pod).contains(&address))
    }

    /// Whether it is the address of one of our ports that no running pod has.
    fn is_vacant(&self, address: IpAddr) -> bool {
        self.homes.has(&address) && self.holders(address).all(|pod| !self.pods.contains_key(pod))
    }

    pub fn policy(&self, owner: &Owner) -> Option<&NetworkPolicy> {
        self.policies.get(self.names.get(owner).filter(|_| matches!(owner, Owner::Policy(_)))?)
    }

    pub fn identity(&self, owner: &Owner) -> Option<&KuryrIdentity> {
        self.identities.get(self.names.get(owner).filter(|_| matches!(owner, Owner::Identity(_)))?)
    }

    /// A namespace that is being deleted takes no new KuryrNetworkPolicy.
    pub fn mirrored_policy(&self, owner: &Owner) -> Option<&NetworkPolicy> {
        self.policy(owner)
            .filter(|policy| self.namespaces.get(&policy.namespace).is_some_and(|it| !it.deleting))
    }

    /// What gets the Events about an owner's groups.
    pub fn subject(&self, owner: &Owner) -> Option<Subject> {
        match (owner, self.names.get(owner)) {
            (Owner::Node(_), Some(name)) => self.nodes.get(&name.name).map(Subject::node),
            (Owner::Service(_), Some(name)) => self.services.get(name).map(Subject::service),
            (Owner::Namespace(uid), Some(name)) => Some(Subject::namespace(&name.name, uid)),
            (Owner::Identity(uid), Some(it)) => {
                Some(Subject::new("KuryrIdentity", &it.namespace, &it.name, uid))
            }
            // These groups belong to no object, and every isolated pod waits for them.
            (Owner::Defaults | Owner::Exposed | Owner::Cluster, _) => {
                self.namespaces.get("kube-system").map(|it| Subject::namespace(&it.name, &it.uid))
            }
            _ => self.policy(owner).map(Subject::policy),
        }
    }

    pub fn owners(&self) -> BTreeSet<Owner> {
        let shared = self.router.iter().map(|_| Owner::Router).chain([
            Owner::Defaults,
            Owner::Exposed,
            Owner::Cluster,
        ]);
        self.names.keys().chain(self.records.keys()).cloned().chain(shared).collect()
    }
}

fn takes_part(pod: &Pod) -> bool {
    !pod.host_network && pod.life() != Life::Finished
}
