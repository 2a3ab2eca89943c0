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

use super::{
    PodName,
    residents::{Resident, Residents},
};
use crate::{
    desired::DesiredPorts,
    model::{id::Id, settings::PoolLimits},
};

/// More than a node runs. The unscheduled pods can be any number.
const SHARERS: usize = 256;

/// What is in use of a KuryrPort.
#[derive(Debug, PartialEq)]
pub struct PortRecord {
    pub uid: Id,
    pub pod_uid: Id,
    pub node: Box<str>,
    pub port_id: Option<Id>,
    /// Each with its interface.
    pub extra_ports: Box<[(String, String)]>,
    pub active: bool,
    pub deleting: bool,
}

impl From<KuryrPort> for PortRecord {
    fn from(KuryrPort { uid, pod_uid, node, port_id, extra_ports, active, deleting, .. }: KuryrPort) -> Self {
        Self {
            uid: uid.as_str().into(),
            pod_uid: pod_uid.as_str().into(),
            node: node.as_str().into(),
            port_id: (!port_id.is_empty()).then(|| port_id.as_str().into()),
            extra_ports: extra_ports.into_iter().collect(),
            active,
            deleting,
        }
    }
}

impl PortRecord {
    pub fn names(&self, main_port: &Port) -> bool {
        self.port_id.as_ref().is_some_and(|id| id.is(&main_port.id))
    }
}

#[derive(Clone, Debug, Default)]
pub struct NodeEntry {
    pub node: Option<Node>,
    pub stored: Option<Arc<StoredLedger>>,
    /// Those of the ledger, so that a look at all nodes need not go through their ports.
    pub counts: Counts,
    /// The ledger has gone back in time, as after a restore of etcd, and has not been written since.
    pub is_restored: bool,
    /// That of a ledger that has been deleted, which a restore can bring back.
    pub lost_version: Option<u64>,
    /// Without the pods on the host's network.
    pub(super) residents: Residents,
    pub records: BTreeMap<PodName, Arc<PortRecord>>,
}

impl NodeEntry {
    pub(super) fn is_empty(&self) -> bool {
        self.node.is_none() && self.stored.is_none() && self.residents.is_empty() && self.records.is_empty()
    }

    pub fn ledger(&self) -> Option<&Ledger> {
        self.stored.as_ref()?.ledger.as_ref().ok()
    }

    pub fn ports(&self) -> &[Port] {
        self.ledger().map_or(&[], |ledger| &ledger.ports)
    }

    /// In no order.
    pub fn pods(&self) -> impl Iterator<Item = &Pod> {
        self.residents.iter().map(|it| &*it.pod)
    }

    /// Of the pods that have not finished, in no order.
    pub fn desired(&self) -> impl Iterator<Item = (&Pod, &DesiredPorts)> {
        self.residents.iter().filter_map(|it| Some((&*it.pod, it.desired.as_deref()?)))
    }

    pub fn pod(&self, key: &ObjectName) -> Option<&Pod> {
        self.residents.get(&key.namespace, &key.name).map(|it| &*it.pod)
    }

    pub fn pod_names(&self) -> impl Iterator<Item = ObjectName> {
        self.pods().map(Pod::object_name)
    }

    pub fn held_by(&self, pod: &Pod) -> Vec<&Port> {
        self.ledger().map(|ledger| ledger.held_by(&pod.object_name(), pod.runtime_uid())).unwrap_or_default()
    }

    fn resident_of(&self, holder: &Holder) -> Option<&Resident> {
        self.residents.get(&holder.namespace, &holder.name).filter(|it| it.pod.runtime_uid() == holder.uid)
    }

    pub fn pod_of(&self, holder: &Holder) -> Option<&Pod> {
        self.resident_of(holder).map(|it| &*it.pod)
    }

    /// The pod that holds the port.
    pub fn pod_on(&self, port: &Port) -> Option<&Pod> {
        self.pod_of(port.holder.as_ref()?)
    }

    pub fn desired_of(&self, pod: &Pod) -> Option<&DesiredPorts> {
        self.residents.get(&pod.namespace, &pod.name)?.desired.as_deref()
    }

    /// Most of a node's pods have the same desired ports as a few others.
    pub(super) fn share(&self, desired: DesiredPorts) -> Arc<DesiredPorts> {
        let same =
            self.residents.iter().flat_map(|it| &it.desired).take(SHARERS).find(|other| ***other == desired);
        // A copy has no spare room in its lists.
        same.cloned().unwrap_or_else(|| Arc::new(desired.clone()))
    }

    pub fn desired_of_holder(&self, port: &Port) -> Option<&DesiredPorts> {
        self.holder_of(port).map(|(_, desired)| desired)
    }

    /// The pod that holds the port, unless it has finished.
    pub fn holder_of(&self, port: &Port) -> Option<(&Pod, &DesiredPorts)> {
        let resident = self.resident_of(port.holder.as_ref()?)?;
        Some((&resident.pod, resident.desired.as_deref()?))
    }

    /// The pods that can still run and have none of `ports` as their main one, by name.
    pub fn portless<'a>(&'a self, ports: &[Port]) -> Vec<&'a Pod> {
        let main = ports.iter().filter_map(|port| port.holder.as_ref()).filter(|it| it.interface.is_empty());
        let mut served = Vec::with_capacity(ports.len());
        served.extend(main.filter_map(|it| self.pod_of(it)).map(std::ptr::from_ref));
        served.sort_unstable();
        let portless = self.pods().filter(|pod| served.binary_search(&std::ptr::from_ref(*pod)).is_err());
        let mut pods = Vec::from_iter(portless.filter(|pod| pod.life() != Life::Finished));
        pods.sort_unstable_by_key(|pod| (&pod.namespace, &pod.name));
        pods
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
        let main = self.records.values().flat_map(|it| &it.port_id).map(Id::to_string);
        let extra = self.records.values().flat_map(|it| &it.extra_ports).map(|(_, id)| id);
        extra.chain(self.pods().flat_map(|pod| &pod.addresses)).cloned().chain(main).collect()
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
