//! What a pod is to get, from its annotations, its namespace and the settings.

mod annotations;
mod drivers;
mod groups;
mod interfaces;
pub mod tenant;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::IpAddr,
    sync::Arc,
};

use kuryr_config::{Config, VifDriver};
use kuryr_proto::{KuryrGroupSet, Machine, Node, ObjectName, Pod};
use kuryr_records::{
    annotations::{EGRESS_BANDWIDTH, FLOATING_IP, INGRESS_BANDWIDTH, STICKY_IP},
    group_set::Owner,
    guardrails::Guardrails,
    ledger::{Address, Keep, Port, Subnet},
};
use kuryr_runtime::multimap::MultiMap;

use self::{annotations::Parsed, tenant::Tenant};
use crate::model::{
    class::{Class, PortRequest},
    lookup::{Answer, Bandwidth, Lookup},
    namespace::NamespaceEntry,
};

/// All of the cluster that a pod's ports depend on.
#[derive(Clone, Copy)]
pub struct Inputs<'a> {
    pub config: &'a Config,
    pub namespaces: &'a BTreeMap<String, NamespaceEntry>,
    pub group_sets: &'a HashMap<Owner, KuryrGroupSet>,
    pub guardrails: &'a Guardrails,
    pub machines: &'a BTreeMap<ObjectName, Machine>,
    pub node_addresses: &'a MultiMap<IpAddr, String>,
    /// The ledgers' copies.
    pub subnets: &'a HashMap<String, Subnet>,
    pub answers: &'a HashMap<Lookup, Answer>,
}

/// Each part stands alone, so that one bad annotation on a live pod freezes nothing else. A part that is
/// `None` is refused or not known yet: a new pod waits, and a live one keeps what it has.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct DesiredPorts {
    pub project: Option<String>,
    /// The main one first.
    pub interfaces: Option<Vec<Interface>>,
    /// Sorted.
    pub groups: Option<Vec<String>>,
    /// Some of its groups are not complete yet, and are left out.
    pub groups_to_come: bool,
    pub transition: Transition,
    /// Empty for no limit.
    pub qos_policy: Option<String>,
    pub floating_ip: Option<FloatingIp>,
    pub keep: Option<Option<Keep>>,
    pub notes: Vec<(Reason, String)>,
    pub asked: BTreeSet<Lookup>,
    /// Those whose pools the main port can come from.
    pub pool_classes: Vec<Arc<Class>>,
}

/// How far a pod's port is from the groups of the ClusterNetworkPolicies. Their rules admit pods by the groups of their
/// classes, so all ports join those before any takes on new rules, and leave old ones after all have shed theirs.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Transition {
    /// Some of the cluster's own groups are not complete yet.
    pub is_early: bool,
    /// That of its class, if its port has yet to join it.
    pub lacking_class: Option<String>,
    /// Its port has yet to take on rules that may name classes.
    pub has_new_rules: bool,
    pub has_old_rules: bool,
    /// Those of classes that its port has, and is to leave.
    pub left_classes: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FloatingIp {
    None,
    Allocated,
    Named(IpAddr),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Interface {
    /// Empty for the main one, as is `attachment`.
    pub name: String,
    pub attachment: String,
    /// The subnets of each, in the order of preference.
    pub networks: Vec<BTreeSet<String>>,
    /// `None` for the node's own.
    pub driver: Option<VifDriver>,
    pub addresses: Vec<Address>,
    pub mac: Option<String>,
    /// If all are full, the namespace gets another network.
    pub may_grow: bool,
    /// A further network is being built, or Neutron has yet to describe it.
    pub network_to_come: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    Invalid,
    Unavailable,
    NotAllowed,
    Address,
    Skipped,
}

impl Reason {
    pub fn event(self) -> &'static str {
        match self {
            Self::Invalid => "KuryrInvalidAnnotation",
            Self::Unavailable => "KuryrNetworkUnavailable",
            Self::NotAllowed => "KuryrNotAllowed",
            Self::Address => "KuryrAddressUnavailable",
            Self::Skipped => "KuryrAttachmentSkipped",
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Stall {
    Pending,
    Refused(Reason, String),
}

pub type Resolved<T> = Result<T, Stall>;

fn refuse<T>(reason: Reason, why: String) -> Resolved<T> {
    Err(Stall::Refused(reason, why))
}

impl DesiredPorts {
    /// Whether all is known and allowed.
    pub fn is_complete(&self) -> bool {
        let chosen = self.project.is_some() && self.interfaces.is_some() && self.groups.is_some();
        chosen && self.qos_policy.is_some() && self.floating_ip.is_some() && self.keep.is_some()
    }

    /// Each interface with the ports that would do for it, once it is complete.
    pub fn requests(&self) -> Option<Vec<(&Interface, Vec<PortRequest>)>> {
        let (project, groups, qos) =
            (self.project.as_ref()?, self.groups.as_ref()?, self.qos_policy.as_ref()?);
        let interfaces = self.interfaces.as_ref().filter(|_| self.is_complete())?;
        let requests = |interface: &Interface| {
            let request = |subnets: &BTreeSet<String>| PortRequest {
                class: Class {
                    project: project.clone(),
                    subnets: subnets.clone(),
                    groups: groups.clone(),
                    qos_policy: if interface.name.is_empty() { qos.clone() } else { String::new() },
                },
                addresses: interface.addresses.clone(),
                mac: interface.mac.clone(),
                driver: interface.driver,
            };
            interface.networks.iter().map(request).collect()
        };
        Some(interfaces.iter().map(|interface| (interface, requests(interface))).collect())
    }

    fn find_pool_classes(&self) -> Vec<Arc<Class>> {
        let interfaces = self.requests().filter(|_| !self.groups_to_come).unwrap_or_default();
        let main = interfaces.into_iter().take(1).flat_map(|(_, requests)| requests);
        main.filter(|request| !request.is_particular()).map(|request| request.class.into()).collect()
    }

    /// Whether a port with its groups may get its floating IP. Until then, it may still have open ones.
    pub fn may_float(&self) -> bool {
        self.floating_ip.is_some() && self.groups.is_some() && !self.groups_to_come
    }

    pub fn addresses(&self) -> impl Iterator<Item = &Address> {
        self.interfaces.iter().flatten().flat_map(|interface| &interface.addresses)
    }

    /// What a port that the pod holds is to be.
    pub fn class_of(&self, port: &Port) -> Class {
        let mut class = Class::of(port);
        if let Some(groups) = &self.groups {
            class.groups.clone_from(groups);
        }
        if let Some(policy) = self.qos_policy.as_ref().filter(|_| port.interface().is_empty()) {
            class.qos_policy.clone_from(policy);
        }
        class
    }

    /// Whether the port is of the class that `class_of` gives.
    pub fn is_met_by(&self, port: &Port) -> bool {
        let policy = self.qos_policy.as_ref().filter(|_| port.interface().is_empty());
        self.groups.as_ref().is_none_or(|all| *port.groups == *all)
            && policy.is_none_or(|it| port.qos_policy == *it)
    }

    /// Whether a live pod's ports are other than it would get now.
    pub fn differs_from(&self, ports: &[&Port]) -> bool {
        self.interfaces.as_ref().is_some_and(|interfaces| {
            let has = |interface: &Interface| {
                ports.iter().any(|port| port.interface() == interface.name && interface.can_use(port))
            };
            interfaces.len() != ports.len() || !interfaces.iter().all(has)
        })
    }
}

impl Interface {
    pub fn can_use(&self, port: &Port) -> bool {
        // A subnet may have been added to the network since, for dual stack.
        let on = |subnets: &BTreeSet<String>| port.addresses.iter().any(|it| subnets.contains(&it.subnet));
        self.networks.iter().any(on)
            && self.addresses.iter().all(|address| port.addresses.contains(address))
            && self.mac.as_ref().is_none_or(|mac| *mac == port.mac)
    }
}

/// `main_port` is the one that the pod holds already.
pub fn resolve(inputs: Inputs, pod: &Pod, node: Option<&Node>, main_port: Option<&Port>) -> DesiredPorts {
    let tenant = Tenant::new(inputs, &pod.namespace);
    let mut resolver = Resolver {
        tenant,
        pod,
        node,
        main_port,
        notes: Vec::new(),
        groups_to_come: false,
        transition: Transition::default(),
    };
    let desired = DesiredPorts {
        project: resolver.part(|each| each.tenant.project(inputs.config.kubernetes.pod_project_driver)),
        interfaces: resolver.part(|each| match &*pod.problem {
            "" => each.interfaces(),
            why => refuse(Reason::Invalid, why.into()),
        }),
        groups: resolver.part(Resolver::groups),
        qos_policy: resolver.part(Resolver::qos_policy),
        floating_ip: resolver.part(Resolver::floating_ip),
        keep: resolver.part(Resolver::keep),
        groups_to_come: resolver.groups_to_come,
        transition: resolver.transition,
        notes: resolver.notes,
        asked: resolver.tenant.asked,
        pool_classes: Vec::new(),
    };
    DesiredPorts { pool_classes: desired.find_pool_classes(), ..desired }
}

struct Resolver<'a> {
    tenant: Tenant<'a>,
    pod: &'a Pod,
    node: Option<&'a Node>,
    main_port: Option<&'a Port>,
    groups_to_come: bool,
    transition: Transition,
    notes: Vec<(Reason, String)>,
}

fn parse<T>(key: &str, text: &str, parse: impl FnOnce(&str) -> Parsed<T>) -> Resolved<T> {
    parse(text).or_else(|expected| {
        let shown: String = text.chars().take(200).collect();
        refuse(Reason::Invalid, format!("{key} is {shown:?}; expected {expected}"))
    })
}

impl<'a> Resolver<'a> {
    fn part<T>(&mut self, resolve: impl FnOnce(&mut Self) -> Resolved<T>) -> Option<T> {
        let wanted = resolve(self);
        if let Err(Stall::Refused(reason, why)) = &wanted {
            self.notes.push((*reason, why.clone()));
        }
        wanted.ok()
    }

    fn annotation<T>(&self, key: &str, read: impl FnOnce(&str) -> Parsed<T>) -> Resolved<Option<T>> {
        self.pod.annotations.get(key).map(|text| parse(key, text, read)).transpose()
    }

    fn ordinal(&self) -> Option<u32> {
        let Pod { name, stateful_set, .. } = self.pod;
        name.strip_prefix(stateful_set.as_str())?.strip_prefix('-')?.parse().ok()
    }

    fn qos_policy(&mut self) -> Resolved<String> {
        let limits = Bandwidth {
            ingress: self.annotation(INGRESS_BANDWIDTH, annotations::bandwidth)?,
            egress: self.annotation(EGRESS_BANDWIDTH, annotations::bandwidth)?,
        };
        if limits == Bandwidth::default() {
            return Ok(String::new());
        }
        let project = self.tenant.project(self.tenant.config.kubernetes.pod_project_driver)?;
        let policy = self.tenant.resource(&Lookup::QosPolicy { project, limits })?;
        policy.map(|policy| policy.id.clone()).ok_or(Stall::Pending)
    }

    fn floating_ip(&mut self) -> Resolved<FloatingIp> {
        match self.annotation(FLOATING_IP, annotations::floating_ip)? {
            None => Ok(FloatingIp::None),
            Some(None) if self.tenant.config.neutron_defaults.external_svc_net.is_none() => refuse(
                Reason::Invalid,
                format!("{FLOATING_IP}: auto needs [neutron_defaults] external_svc_net"),
            ),
            Some(None) => Ok(FloatingIp::Allocated),
            Some(Some(address)) => {
                let ip = self.tenant.floating_ip(address)?;
                match &ip.port {
                    Some(port) if self.main_port.is_some_and(|own| own.id == *port) => {
                        Ok(FloatingIp::Named(address))
                    }
                    Some(_) => refuse(
                        Reason::Address,
                        format!("the floating IP {address} is in use on another port"),
                    ),
                    None => self.tenant.may_take(address, &ip.tags).map(|()| FloatingIp::Named(address)),
                }
            }
        }
    }

    fn keep(&mut self) -> Resolved<Option<Keep>> {
        match (self.annotation(STICKY_IP, annotations::flag)?, self.ordinal()) {
            (None | Some(false), _) => Ok(None),
            (Some(true), None) => {
                refuse(Reason::Invalid, format!("{STICKY_IP} is only for a StatefulSet's pods"))
            }
            (Some(true), Some(ordinal)) => Ok(Some(Keep {
                namespace: self.pod.namespace.clone(),
                stateful_set: self.pod.stateful_set.clone(),
                ordinal,
                moving_to: String::new(),
            })),
        }
    }
}
