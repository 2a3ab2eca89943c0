//! One node: its ledger, and its pods with their desired ports.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use kuryr_proto::{KuryrPort, Node, ObjectName, Pod, pod::Life};
use kuryr_records::{
    Ledger, StoredLedger,
    ledger::{Counts, Holder, Port},
};

use super::name::{Named, PodName};
use crate::{desired::DesiredPorts, model::settings::PoolLimits};

/// More than a node runs. The unscheduled pods can be any number.
const SHARERS: usize = 256;

/// What is in use of a KuryrPort.
#[derive(Debug, PartialEq)]
pub struct PortRecord {
    pub uid: String,
    pub pod_uid: String,
    pub node: Box<str>,
    pub port_id: String,
    pub extra_ports: BTreeMap<String, String>,
    pub active: bool,
    pub deleting: bool,
}

impl From<KuryrPort> for PortRecord {
    fn from(KuryrPort { uid, pod_uid, node, port_id, extra_ports, active, deleting, .. }: KuryrPort) -> Self {
        Self { uid, pod_uid, node: node.into(), port_id, extra_ports, active, deleting }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeEntry {
    pub node: Option<Node>,
    pub stored: Option<Arc<StoredLedger>>,
    /// Those of the ledger, so that a look at all nodes need not go through their ports.
    pub counts: Counts,
    /// The ledger has gone back in time, as after a restore of etcd, and has not been written since.
    pub is_restored: bool,
    /// That of a ledger that has been deleted, which a restore can bring back.
    pub lost_version: Option<u64>,
    /// Without those on the host's network, and without their labels and named ports.
    pub pods: BTreeMap<PodName, Arc<Pod>>,
    /// Of the pods that have not finished.
    pub desired: BTreeMap<PodName, Arc<DesiredPorts>>,
    pub records: BTreeMap<PodName, Arc<PortRecord>>,
}

impl NodeEntry {
    pub fn ledger(&self) -> Option<&Ledger> {
        self.stored.as_ref()?.ledger.as_ref().ok()
    }

    pub fn ports(&self) -> &[Port] {
        self.ledger().map_or(&[], |ledger| &ledger.ports)
    }

    pub fn pod_names(&self) -> impl Iterator<Item = ObjectName> {
        self.pods.values().map(|pod| pod.object_name())
    }

    pub fn held_by(&self, pod: &Pod) -> Vec<&Port> {
        self.ledger().map(|ledger| ledger.held_by(&pod.object_name(), pod.runtime_uid())).unwrap_or_default()
    }

    pub fn pod_of(&self, holder: &Holder) -> Option<&Pod> {
        self.pods.get(holder as &dyn Named).map(Arc::as_ref).filter(|pod| pod.runtime_uid() == holder.uid)
    }

    /// The pod that holds the port.
    pub fn pod_on(&self, port: &Port) -> Option<&Pod> {
        self.pod_of(port.holder.as_ref()?)
    }

    pub fn desired_of(&self, pod: &Pod) -> Option<&DesiredPorts> {
        self.desired.get(pod as &dyn Named).map(Arc::as_ref)
    }

    /// Most of a node's pods have the same desired ports as a few others.
    pub(super) fn share(&self, desired: DesiredPorts) -> Arc<DesiredPorts> {
        let same = self.desired.values().take(SHARERS).find(|other| ***other == desired);
        // A copy has no spare room in its lists.
        same.cloned().unwrap_or_else(|| Arc::new(desired.clone()))
    }

    pub fn desired_of_holder(&self, port: &Port) -> Option<&DesiredPorts> {
        self.desired_of(self.pod_on(port)?)
    }

    /// The pods that can still run and have none of `ports` as their main one.
    pub fn portless<'a>(&'a self, ports: &[Port]) -> Vec<&'a Pod> {
        let main = ports.iter().filter_map(|port| port.holder.as_ref()).filter(|it| it.interface.is_empty());
        // Every plan asks several times, and sorting so few is quicker than hashing them.
        let mut holders = Vec::from_iter(main.map(|it| (&*it.uid, &*it.name, &*it.namespace)));
        holders.sort_unstable();
        let portless =
            |pod: &&Pod| holders.binary_search(&(pod.runtime_uid(), &*pod.name, &*pod.namespace)).is_err();
        let unfinished = self.pods.values().map(Arc::as_ref).filter(|pod| pod.life() != Life::Finished);
        unfinished.filter(portless).collect()
    }

    /// How many ports the node can use that its ledger lacks. Any more are orphans.
    pub fn room_for_strays(&self, limits: &PoolLimits) -> usize {
        match (&self.node, &self.stored) {
            (Some(_), _) => self.portless(self.ports()).len() + (limits.min + limits.batch) as usize,
            // It is being removed in the ordinary way.
            (None, Some(_)) => usize::MAX,
            (None, None) => 0,
        }
    }

    /// The IDs and addresses that its pods and their KuryrPorts show.
    pub fn signs_of_ports(&self) -> HashSet<String> {
        let ids = self.records.values().flat_map(|it| it.extra_ports.values().chain([&it.port_id]));
        ids.chain(self.pods.values().flat_map(|pod| &pod.addresses)).cloned().collect()
    }

    /// The pods that may start only on current policies: those that wait, and those whose port was recovered.
    pub fn behind_barrier(&self) -> Vec<&Pod> {
        let recovered =
            self.ports().iter().filter(|port| port.recovered).filter_map(|port| self.pod_on(port));
        self.waiting().into_iter().chain(recovered).collect()
    }

    pub fn waiting(&self) -> Vec<&Pod> {
        let mut pods = self.portless(self.ports());
        pods.retain(|pod| pod.life() == Life::Live && self.node.is_some());
        pods
    }
}
