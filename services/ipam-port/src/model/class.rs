//! The kinds of port that pods ask for.

use std::collections::BTreeSet;

use kuryr_config::{Config, VifDriver};
use kuryr_records::ledger::{Address, Port};

/// What a port must be for a pod to take it. Each class has its own pool.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Class {
    pub project: String,
    /// Of one network.
    pub subnets: BTreeSet<String>,
    /// Sorted.
    pub groups: Vec<String>,
    pub qos_policy: String,
}

impl Class {
    /// That of a pod which chooses nothing, if it is the same in every namespace. Every node has a pool of it.
    pub fn common(config: &Config) -> Option<Self> {
        let defaults = &config.neutron_defaults;
        (!config.kubernetes.namespace_subnets).then(|| Self {
            project: defaults.project.clone().unwrap_or_default(),
            subnets: defaults.pod_subnets().into_iter().collect(),
            groups: sorted(defaults.pod_security_groups.clone()),
            qos_policy: String::new(),
        })
    }

    pub fn of(port: &Port) -> Self {
        Self {
            project: port.project.clone(),
            subnets: port.addresses.iter().map(|address| address.subnet.clone()).collect(),
            groups: port.groups.to_vec(),
            qos_policy: port.qos_policy.clone(),
        }
    }

    /// Whether an update can make the port one of this class. It may have more addresses: Neutron adds one
    /// for each of the network's subnets that uses SLAAC.
    pub fn can_take(&self, port: &Port) -> bool {
        let is_on = |subnet: &String| port.addresses.iter().any(|address| address.subnet == *subnet);
        port.project == self.project && self.subnets.iter().all(is_on)
    }

    pub fn has(&self, port: &Port) -> bool {
        self.can_take(port) && *port.groups == self.groups && port.qos_policy == self.qos_policy
    }
}

/// What one create call asks for.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct PortRequest {
    pub class: Class,
    pub addresses: Vec<Address>,
    pub mac: Option<String>,
    /// `None` for the node's own.
    pub driver: Option<VifDriver>,
}

impl PortRequest {
    pub fn is_particular(&self) -> bool {
        !self.addresses.is_empty() || self.mac.is_some()
    }
}

impl From<Class> for PortRequest {
    fn from(class: Class) -> Self {
        Self { class, ..Self::default() }
    }
}

pub fn sorted(mut ids: Vec<String>) -> Vec<String> {
    ids.sort();
    ids.dedup();
    ids
}
