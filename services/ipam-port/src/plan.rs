//! One node's next ledger, and the calls to Neutron that it permits. No I/O, and no clock.

mod calls;
#[cfg(test)]
mod simulation;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use jiff::Timestamp;
use kuryr_config::Config;
use kuryr_proto::{ObjectName, Pod, pod::Life};
use kuryr_records::{
    Ledger,
    ledger::{Holder, Port, State, Subnet},
};

use crate::{
    stock::{Demand, Grant, Limits},
    view::NodeView,
    work::{Finding, Job, Sighting, Work},
};

/// How long a freed port rests, so that the node, and whatever follows endpoints, can forget its last pod.
/// A port whose groups were changed rests as long, since nothing says when they take effect.
pub const COOLING: Duration = Duration::from_secs(3);
/// kubelet replaces a deleted mirror within its sync period, a minute by default.
const MIRROR_GRACE: Duration = Duration::from_secs(90);
/// The ports of a lost ledger start to cool only after this, and no pod is served before: one that has only
/// just started shows no sign of its port until kubelet reports its address.
const RECOVERY: Duration = Duration::from_secs(10);
const IDLE_NAME: &str = "kuryr-pool-port";

/// What a port must be for a pod to take it.
#[derive(Clone, Debug)]
pub struct Class {
    pub project: String,
    pub subnet: String,
    /// Sorted.
    pub groups: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct Policy {
    pub class: Class,
    pub limits: Limits,
    pub name_ports: bool,
}

impl Policy {
    pub fn new(config: &Config) -> Option<Self> {
        let defaults = &config.neutron_defaults;
        let groups = BTreeSet::from_iter(defaults.pod_security_groups.clone()).into_iter().collect();
        let class =
            Class { project: defaults.project.clone()?, subnet: defaults.pod_subnet.clone()?, groups };
        Some(Self { class, limits: Limits::new(config), name_ports: config.kubernetes.port_debug })
    }

    /// The name in Neutron of a pod's port, or of one that no pod holds.
    fn port_name(&self, pod: Option<ObjectName>) -> String {
        match pod {
            _ if !self.name_ports => String::new(),
            Some(pod) => pod.to_string().chars().take(255).collect(),
            None => IDLE_NAME.to_owned(),
        }
    }
}

/// Absences that a live read has confirmed. The view alone is never reason enough to delete.
#[derive(Debug, Default)]
pub struct Confirmed {
    pub node_gone: bool,
    /// Holders' UIDs.
    pub pods_gone: BTreeSet<String>,
}

pub struct Input<'a> {
    pub policy: &'a Policy,
    pub view: &'a NodeView,
    pub confirmed: &'a Confirmed,
    pub grant: Grant,
    /// Cooling ports that a load balancer still refers to. They are neither reused nor deleted.
    pub members: &'a BTreeSet<String>,
    /// What Neutron last said of the subnets; the ledger's own copies stand in for missing ones.
    pub subnets: &'a BTreeMap<String, Subnet>,
    pub now: Timestamp,
}

#[derive(Debug, Default)]
pub struct Plan {
    pub ledger: Ledger,
    pub jobs: Vec<Job>,
    /// When to plan again even if nothing changes.
    pub wake: Option<Timestamp>,
    /// The pods that get a port, and whether it was in stock.
    pub served: Vec<(Pod, bool)>,
    /// Held ports that vanished from Neutron.
    pub lost: Vec<Port>,
}

/// Reads `work.findings` and leaves them: they count as recorded only once the ledger is stored.
pub fn plan(input: &Input, work: &mut Work) -> Plan {
    let ledger = input.view.ledger().cloned().unwrap_or_default();
    let mut planner =
        Planner { input, work, plan: Plan { ledger, ..Plan::default() }, strangers: Vec::new() };
    planner.record_findings();
    planner.release();
    planner.reunite();
    planner.sort_stock();
    let waiting = planner.serve();
    planner.trim();
    planner.list_subnets();
    planner.plan_calls(&waiting);
    planner.plan
}

/// The holders whose pods the view lacks, and that a live read may now confirm as gone.
pub fn missing_holders(view: &NodeView, work: &mut Work, now: Timestamp) -> Vec<Holder> {
    let holders = view.ports().iter().filter_map(|port| port.holder.as_ref());
    let mut missing: Vec<_> = holders.filter(|holder| view.pod_of(holder).is_none()).cloned().collect();
    // A kubelet that is down cannot replace a mirror, although its pod may well be running.
    let counting = view.node.as_ref().is_none_or(|node| node.ready);
    let earlier = std::mem::take(&mut work.mirrorless);
    for holder in missing.iter().filter(|holder| holder.is_static && counting) {
        work.mirrorless.insert(holder.uid.clone(), earlier.get(&holder.uid).copied().unwrap_or(now));
    }
    missing.retain(|holder| {
        !holder.is_static
            || work.mirrorless.get(&holder.uid).is_some_and(|since| now >= *since + MIRROR_GRACE)
    });
    missing
}

/// Whether Neutron's port is no longer what the ledger says.
pub fn drifted(port: &Port, seen: &Sighting) -> bool {
    let mut updated = port.clone();
    update(&mut updated, seen);
    updated != *port || !seen.intact || seen.binding.is_none()
}

fn update(port: &mut Port, seen: &Sighting) {
    let Sighting { mac, addresses, project, groups, name, binding, .. } = seen.clone();
    (port.mac, port.addresses, port.project, port.groups, port.name) =
        (mac, addresses, project, groups, name);
    if let Some(binding) = binding {
        port.binding = binding;
    }
}

fn enter(port: &mut Port, state: State, now: Timestamp) {
    // The agent unplugs a cooling port, so Neutron must report it ACTIVE anew.
    port.active &= state != State::Cooling;
    (port.state, port.since, port.holder) = (state, now, None);
}

fn hold(port: &mut Port, pod: &Pod, now: Timestamp) {
    enter(port, State::Held, now);
    let (namespace, name, uid) = (pod.namespace.clone(), pod.name.clone(), pod.runtime_uid().to_owned());
    port.holder = Some(Holder { namespace, name, uid, is_static: pod.is_static() });
}

struct Planner<'a> {
    input: &'a Input<'a>,
    work: &'a mut Work,
    plan: Plan,
    /// Pods with signs of a port that the ledger lacks, and its ID if known. They wait for an audit.
    strangers: Vec<(&'a Pod, Option<&'a str>)>,
}

impl<'a> Planner<'a> {
    /// Whether the time has come. If not, the plan asks to be made again when it has.
    fn due(&mut self, at: Timestamp) -> bool {
        if at > self.input.now {
            self.plan.wake = Some(self.plan.wake.map_or(at, |wake| wake.min(at)));
        }
        at <= self.input.now
    }

    fn record_findings(&mut self) {
        let (ports, now) = (&mut self.plan.ledger.ports, self.input.now);
        let mut recovering = false;
        for finding in &self.work.findings {
            match finding {
                Finding::Audited => recovering = self.input.view.stored.is_none(),
                Finding::Gone(id) => {
                    self.plan.lost.extend(
                        ports.extract_if(.., |port| port.id == *id).filter(|port| port.holder.is_some()),
                    );
                }
                Finding::Active(id) => {
                    let plugged = |port: &&mut Port| port.id == *id && port.state != State::Cooling;
                    ports.iter_mut().filter(plugged).for_each(|port| port.active = true);
                }
                Finding::Named { id, name } => {
                    ports
                        .iter_mut()
                        .filter(|port| port.id == *id)
                        .for_each(|port| port.name.clone_from(name));
                }
                Finding::Seen(seen) => {
                    let at = ports.iter().position(|port| port.id == seen.id).unwrap_or(ports.len());
                    if at == ports.len() {
                        ports.push(Port::idle(seen.id.clone(), now));
                        if recovering {
                            enter(&mut ports[at], State::Cooling, now + RECOVERY);
                        }
                    }
                    update(&mut ports[at], seen);
                    match seen.intact && seen.binding.is_some() {
                        true => self.work.damaged.remove(&seen.id),
                        false => self.work.damaged.insert(seen.id.clone()),
                    };
                    match ports[at].state {
                        State::Held | State::Cooling | State::Deleting => {}
                        _ if seen.binding.is_none() => enter(&mut ports[at], State::Deleting, now),
                        _ if !seen.enabled => enter(&mut ports[at], State::Changing, now),
                        State::Changing if seen.groups == self.input.policy.class.groups => {
                            enter(&mut ports[at], State::Cooling, now);
                        }
                        _ => {}
                    }
                }
            }
        }
        let listed = |id: &String| ports.iter().any(|port| port.id == *id);
        self.work.damaged.retain(listed);
        self.work.port_pauses.retain(|id, _| listed(id));
    }

    fn release(&mut self) {
        let Input { view, confirmed, now, .. } = *self.input;
        for port in &mut self.plan.ledger.ports {
            let ended = port.holder.as_ref().is_some_and(|holder| match view.pod_of(holder) {
                Some(pod) => pod.life() == Life::Finished,
                None => confirmed.pods_gone.contains(&holder.uid),
            });
            if ended {
                enter(port, State::Cooling, now);
            }
        }
        for since in self.work.mirrorless.clone().into_values() {
            self.due(since + MIRROR_GRACE);
        }
    }

    /// Gives running pods back their own ports, as after the loss of the ledger. This is part of the write
    /// that adopts those ports: the agent would unplug a pod whose port it saw idle.
    fn reunite(&mut self) {
        let Input { view, now, .. } = *self.input;
        let portless = view.portless(&self.plan.ledger.ports);
        self.work.audited_pods.retain(|uid| portless.iter().any(|pod| pod.uid == *uid));
        for pod in portless {
            let record = view.records.get(&ObjectName::new(&pod.namespace, &pod.name));
            let record = record.filter(|record| record.pod_uid == pod.uid && !record.port_id.is_empty());
            let id = record.map(|record| record.port_id.as_str());
            let own = |port: &&mut Port| {
                let has_address =
                    port.addresses.iter().any(|address| pod.addresses.contains(&address.ip.to_string()));
                let newly_found = view.ports().iter().all(|known| known.id != port.id);
                port.state != State::Held
                    && (port.state != State::Deleting || newly_found)
                    && (id == Some(&port.id) || has_address)
            };
            if let Some(port) = self.plan.ledger.ports.iter_mut().find(own) {
                hold(port, pod, now);
            } else if (id.is_some() || !pod.addresses.is_empty())
                && !self.work.audited_pods.contains(&pod.uid)
            {
                self.strangers.push((pod, id));
            }
        }
    }

    /// Leaves idle only what a pod can take as it is.
    fn sort_stock(&mut self) {
        let Input { policy: Policy { class, .. }, members, now, .. } = *self.input;
        let mut ports = std::mem::take(&mut self.plan.ledger.ports);
        for port in &mut ports {
            if port.state == State::Cooling && !members.contains(&port.id) && self.due(port.since + COOLING) {
                enter(port, State::Idle, now);
            }
            let fits =
                port.project == class.project && port.addresses.iter().any(|at| at.subnet == class.subnet);
            match port.state {
                State::Idle | State::Changing if !fits => enter(port, State::Deleting, now),
                State::Idle if port.groups != class.groups => enter(port, State::Changing, now),
                _ => {}
            }
        }
        self.plan.ledger.ports = ports;
    }

    /// Hands idle ports to pods, the oldest first, and returns the pods that are left.
    fn serve(&mut self) -> Vec<&'a Pod> {
        let Input { view, now, .. } = *self.input;
        let cooling = self.plan.ledger.ports.iter().filter(|port| port.state == State::Cooling);
        if cooling.map(|port| port.since).max().is_some_and(|recovered| !self.due(recovered)) {
            return Vec::new();
        }
        let mut waiting = view.portless(&self.plan.ledger.ports);
        let stranger = |pod: &Pod| self.strangers.iter().any(|(other, _)| other.uid == pod.uid);
        waiting.retain(|pod| pod.life() == Life::Live && view.node.is_some() && !stranger(pod));
        waiting.sort_by_key(|pod| pod.created);
        let mut idle: Vec<_> =
            self.plan.ledger.ports.iter_mut().filter(|port| port.state == State::Idle).collect();
        // The longest idle is the surest to be wired, and its address the surest to be forgotten.
        idle.sort_by_key(|port| (!port.active, port.since));
        let served = idle.len().min(waiting.len());
        for (port, pod) in idle.into_iter().zip(waiting.drain(..served)) {
            hold(port, pod, now);
            self.plan.served.push((pod.clone(), view.ports().iter().any(|stocked| stocked.id == port.id)));
        }
        waiting
    }

    /// `None` while the node is missing from the view, yet not known to be gone.
    fn demand(&self) -> Option<Demand> {
        let Input { view, policy, grant, confirmed, .. } = *self.input;
        match &view.node {
            Some(node) => Some(Demand::of(&policy.limits, node, grant.expected)),
            None => confirmed.node_gone.then_some(Demand { low: 0, resting: 0, ceiling: 0 }),
        }
    }

    fn trim(&mut self) {
        let Input { policy, grant, now, .. } = *self.input;
        let Some(demand) = self.demand() else { return };
        let limit =
            if grant.granted < grant.wish { demand.ceiling.min(grant.granted) } else { demand.ceiling };
        let mut ports = std::mem::take(&mut self.plan.ledger.ports);
        let mut stock: Vec<_> =
            ports.iter_mut().filter(|port| matches!(port.state, State::Idle | State::Changing)).collect();
        stock.sort_by_key(|port| std::cmp::Reverse((port.state == State::Idle, port.since)));
        for (kept, port) in (0..).zip(stock) {
            if kept >= limit || (kept >= demand.resting && self.due(port.since + policy.limits.expiry)) {
                enter(port, State::Deleting, now);
            }
        }
        self.plan.ledger.ports = ports;
    }

    fn list_subnets(&mut self) {
        let ledger = &mut self.plan.ledger;
        let used: BTreeSet<_> =
            ledger.ports.iter().flat_map(|port| &port.addresses).map(|at| &at.subnet).collect();
        let subnets =
            used.into_iter().filter_map(|id| self.input.subnets.get(id).or_else(|| ledger.subnet(id)));
        ledger.subnets = subnets.cloned().collect();
    }
}
