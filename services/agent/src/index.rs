//! This node's pods and ledger, as the watcher shows them.

pub mod wiring;

use std::{
    collections::{BTreeSet, HashMap, VecDeque},
    net::IpAddr,
};

use kuryr_proto::{Kind, ObjectName, Pod, object::Body, pod::Life};
use kuryr_records::{Ledger, Unreadable, ledger::Port};
use kuryr_runtime::stream::Change;

use self::wiring::Tag;

/// Enough for the ADD calls that kubelet can still have under way.
const REMEMBERED_PODS: usize = 512;

/// The pod that a CNI call is for.
#[derive(Clone, Debug, PartialEq)]
pub struct Caller {
    pub namespace: String,
    pub name: String,
    /// Empty if the runtime sent none.
    pub uid: String,
}

#[derive(Default)]
pub struct Index {
    /// `None` before the first snapshot. A node with no KuryrNode has an empty ledger.
    ledger: Option<Result<Ledger, Unreadable>>,
    pub ledger_version: u64,
    /// The node has a KuryrNode.
    pub is_stored: bool,
    pods: HashMap<(String, String), Pod>,
    departed: VecDeque<String>,
}

impl Index {
    pub fn ledger(&self) -> Option<&Ledger> {
        self.ledger.as_ref()?.as_ref().ok()
    }

    /// Why `ledger` gives none.
    pub fn problem(&self) -> Option<String> {
        match &self.ledger {
            None => Some("the agent has not heard from a watcher yet".into()),
            Some(Err(problem)) => Some(format!("the node's KuryrNode cannot be read: {problem}")),
            Some(Ok(_)) => None,
        }
    }

    pub fn port(&self, tag: &Tag) -> Option<&Port> {
        self.ledger()?.ports.iter().find(|port| Tag::of(&port.id) == *tag)
    }

    /// Those that Kuryr has made for the port's subnets. Others may well have no router behind them.
    pub fn own_gateways(&self, tag: &Tag) -> Vec<IpAddr> {
        let Some((ledger, port)) = self.ledger().zip(self.port(tag)) else { return Vec::new() };
        let own = ledger.addresses(port).filter(|(_, subnet)| !subnet.namespace.is_empty());
        own.filter_map(|(_, subnet)| subnet.gateway).collect()
    }

    pub fn pod(&self, caller: &Caller) -> Option<&Pod> {
        let pod = self.pods.get(&(caller.namespace.clone(), caller.name.clone()));
        pod.filter(|pod| caller.uid.is_empty() || pod.runtime_uid() == caller.uid)
    }

    pub fn runs(&self, uid: &str) -> bool {
        self.pods.values().any(|pod| pod.runtime_uid() == uid && pod.life() == Life::Live)
    }

    /// A namesake with another UID proves nothing: it may be the caller's predecessor.
    pub fn has_ended(&self, caller: &Caller) -> bool {
        match self.pod(caller) {
            // A static pod comes back under its old UID, beside its old mirror.
            Some(pod) => pod.life() != Life::Live && !pod.is_static() && !caller.uid.is_empty(),
            None => self.departed.contains(&caller.uid),
        }
    }

    /// The main one first.
    pub fn ports_of(&self, caller: &Caller) -> Vec<&Port> {
        let live = || self.pod(caller).filter(|pod| pod.life() == Life::Live).map(Pod::runtime_uid);
        let uid = if caller.uid.is_empty() { live() } else { Some(caller.uid.as_str()) };
        let pod = ObjectName::new(&caller.namespace, &caller.name);
        let ports = self.ledger().zip(uid).map(|(ledger, uid)| ledger.held_by(&pod, uid)).unwrap_or_default();
        // Extra ports can outlast a main one that has vanished from Neutron.
        if ports.first().is_some_and(|main| main.interface().is_empty()) { ports } else { Vec::new() }
    }

    /// Returns the ports whose entries changed.
    pub fn apply(&mut self, changes: Vec<Change>) -> BTreeSet<Tag> {
        let before = self.ledger().cloned().unwrap_or_default();
        self.ledger.get_or_insert_with(|| Ok(Ledger::default()));
        for change in changes {
            match change {
                Change::Upsert(Body::KuryrNode(record)) => {
                    (self.ledger_version, self.is_stored) = (record.resource_version, true);
                    self.ledger = Some(Ledger::from_wire(record));
                }
                Change::Remove(key) if key.kind == Kind::KuryrNode => {
                    (self.ledger, self.is_stored) = (Some(Ok(Ledger::default())), false);
                }
                Change::Upsert(Body::Pod(pod)) => {
                    let uid = pod.uid.clone();
                    let old = self.pods.insert((pod.namespace.clone(), pod.name.clone()), pod);
                    self.remember(old.filter(|old| old.uid != uid));
                }
                Change::Remove(key) if key.kind == Kind::Pod => {
                    let old = self.pods.remove(&(key.namespace, key.name));
                    self.remember(old);
                }
                Change::Upsert(_) | Change::Remove(_) => {}
            }
        }
        let Some(after) = self.ledger() else { return BTreeSet::new() };
        let changed =
            |port: &&Port| before.subnets != after.subnets || before.port(&port.id) != after.port(&port.id);
        let ports = before.ports.iter().chain(&after.ports).filter(changed).map(|port| &port.id);
        let hosts = before.host.iter().chain(&after.host).filter(|_| before.host != after.host);
        ports.chain(hosts.map(|host| &host.port_id)).map(|id| Tag::of(id)).collect()
    }

    fn remember(&mut self, pod: Option<Pod>) {
        self.departed.extend(pod.filter(|pod| !pod.is_static()).map(|pod| pod.uid));
        if self.departed.len() > REMEMBERED_PODS {
            self.departed.pop_front();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pod(uid: &str, static_uid: &str, life: Life) -> Body {
        let (namespace, name) = ("default".into(), "web-0".into());
        Body::Pod(Pod {
            namespace,
            name,
            uid: uid.into(),
            static_uid: static_uid.into(),
            life: life.into(),
            ..Default::default()
        })
    }

    fn ended(index: &Index, uid: &str) -> bool {
        index.has_ended(&Caller { namespace: "default".into(), name: "web-0".into(), uid: uid.into() })
    }

    #[test]
    fn a_pod_ends_by_its_own_uid_and_never_by_its_name() {
        let mut index = Index::default();
        index.apply(vec![Change::Upsert(pod("old", "", Life::Terminating))]);
        assert!(ended(&index, "old") && !ended(&index, "new"));
        index.apply(vec![Change::Upsert(pod("new", "", Life::Live))]);
        assert!(ended(&index, "old") && !ended(&index, "new"));
        index.apply(vec![Change::Remove(pod("new", "", Life::Live).key())]);
        assert!(ended(&index, "new"));
    }

    #[test]
    fn a_static_pod_outlives_its_mirror() {
        let mut index = Index::default();
        let mirror = pod("mirror", "hash", Life::Live);
        index.apply(vec![Change::Upsert(mirror.clone()), Change::Remove(mirror.key())]);
        assert!(!ended(&index, "hash"));
    }
}
