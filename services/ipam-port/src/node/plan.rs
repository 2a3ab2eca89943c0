//! One node's next ledger, and the calls to Neutron that it permits. No I/O, and no clock.

mod admission;
mod calls;
mod cooling;
mod creates;
mod host;
mod moves;
mod pools;
mod readiness;
mod reunite;
mod serve;
#[cfg(test)]
mod simulation;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;
use kuryr_config::VifDriver;
use kuryr_proto::{ObjectName, Pod, pod::Life};
use kuryr_records::{
    Ledger,
    binding::{Binding, Kind},
    ledger::{Floating, Holder, Port, PortFields, State, Subnet},
};

use super::state::{Audit, Finding, Job, NodeState, Recovery};
use crate::{
    desired::{FloatingIp, Interface},
    index::{NodeEntry, Surroundings},
    model::{
        class::{Class, PortRequest},
        driver,
        port::ObservedPort,
        settings::Settings,
    },
    pool::sizes::{Forecasts, Grants},
};

/// How long a freed port rests, so that the node, and whatever follows endpoints, can forget its last pod.
/// A port whose groups were changed rests as long, since nothing says when they take effect.
pub const COOLING: Duration = Duration::from_secs(3);
/// kubelet replaces a deleted mirror within its sync period, a minute by default.
const MIRROR_GRACE: Duration = Duration::from_secs(90);
/// The ports of a lost ledger start to cool only after this, and no pod is served before: one that has only
/// just started shows no sign of its port until kubelet reports its address.
const RECOVERY: Duration = Duration::from_secs(10);
/// Absences that a live read has confirmed. The index alone is never reason enough to delete.
#[derive(Debug, Default)]
pub struct Confirmed {
    pub node_gone: bool,
    /// A static pod's UID is its own word, so only with its name does that tell holders apart.
    pub pods_gone: BTreeSet<(ObjectName, String)>,
    /// Pods that their StatefulSets no longer have.
    pub scaled_away: BTreeSet<ObjectName>,
}

pub struct Input<'a> {
    pub settings: &'a Settings,
    pub entry: &'a NodeEntry,
    pub confirmed: &'a Confirmed,
    pub around: &'a Surroundings,
    pub grants: &'a Grants,
    pub forecasts: &'a Forecasts,
    /// What Neutron last said of the subnets; the ledger's own copies stand in for missing ones.
    pub subnets: &'a BTreeMap<String, Subnet>,
    pub now: Timestamp,
}

/// A pod that gets its ports.
#[derive(Debug)]
pub struct Served {
    pub pod: Pod,
    /// They were in the pool.
    pub warm: bool,
    /// When it began to wait.
    pub since: Timestamp,
}

#[derive(Debug, Default)]
pub struct Plan {
    pub ledger: Ledger,
    pub jobs: Vec<Job>,
    /// When to plan again even if nothing changes.
    pub wake: Option<Timestamp>,
    pub served: Vec<Served>,
    /// How many held ports have just passed their time to turn ACTIVE.
    pub overdue: u64,
    /// Held ports that vanished from Neutron.
    pub lost: Vec<Port>,
    /// Pods that lack something, each with an Event's reason and message.
    pub troubles: Vec<(Pod, &'static str, String)>,
}

/// Reads `state.findings` and leaves them: they count as recorded only once the ledger is stored.
pub fn plan(input: &Input, state: &mut NodeState) -> Plan {
    let ledger = input.entry.ledger().cloned().unwrap_or_default();
    let plan = Plan { ledger, ..Plan::default() };
    let driver =
        input.entry.node.as_ref().and_then(|node| driver::of_node(node, input.settings.default_driver).ok());
    let mut planner = Planner {
        input,
        driver,
        state,
        plan,
        strangers: Vec::new(),
        patient: Vec::new(),
        reserved: BTreeMap::new(),
    };
    planner.record_findings();
    planner.release();
    planner.reunite();
    planner.end_cooling();
    planner.move_kept_ports();
    planner.admit();
    let needs = planner.serve();
    planner.follow_holders();
    let pools = planner.size_pools();
    planner.list_subnets();
    planner.plan_calls(&needs, &pools);
    planner.tell_long_waits(&needs);
    planner.tend_host();
    planner.tend_forwarding();
    planner.tend_server();
    planner.plan.ledger.format = planner.plan.ledger.least_format();
    planner.plan
}

/// The holders whose pods the index lacks or shows as finished, and that a live read may now confirm as gone.
pub fn missing_holders(entry: &NodeEntry, state: &mut NodeState, now: Timestamp) -> Vec<Holder> {
    let holders = entry.ports().iter().filter_map(|port| port.holder.as_ref());
    let mut missing = Vec::from_iter(holders.clone().filter(|it| entry.pod_of(it).is_none()).cloned());
    // A kubelet that is down cannot replace a mirror, although its pod may well be running.
    let counting = entry.node.as_ref().is_none_or(|node| node.ready);
    let earlier = std::mem::take(&mut state.mirrorless);
    for holder in missing.iter().filter(|holder| holder.is_static && counting) {
        state.mirrorless.insert(holder.uid.clone(), earlier.get(&holder.uid).copied().unwrap_or(now));
    }
    missing.retain(|holder| {
        !holder.is_static
            || state.mirrorless.get(&holder.uid).is_some_and(|since| now >= *since + MIRROR_GRACE)
    });
    // A restore of etcd brings a finished pod back to life, and can leave its node's ledger as it was.
    missing.extend(
        holders.filter(|it| entry.pod_of(it).is_some_and(|pod| pod.life() == Life::Finished)).cloned(),
    );
    missing
}

/// Whether Neutron's port is no longer what the ledger says.
pub fn drifted(port: &Port, seen: &ObservedPort) -> bool {
    let mut updated = port.clone();
    update(&mut updated, seen);
    // A kept port is put right when its pod comes back.
    port.state != State::Kept && (updated != *port || !seen.intact || !seen.tagged || seen.binding.is_err())
}

fn update(port: &mut Port, seen: &ObservedPort) {
    let ObservedPort { mac, addresses, project, groups, qos_policy, name, binding, .. } = seen.clone();
    let is_readdressed =
        !port.mac.is_empty() && (port.mac != mac || !port.addresses.iter().all(|it| addresses.contains(it)));
    (port.qos_policy, port.bespoke) = (qos_policy, port.bespoke || seen.bespoke || is_readdressed);
    (port.mac, port.addresses, port.project, port.groups, port.name) =
        (mac, addresses, project, groups.into(), name);
    port.active = seen.active.unwrap_or(port.active);
    match binding {
        Ok(binding) => port.binding = binding.into(),
        // What it last hung on is where to take it off.
        Err(_) if driver::of_port(port) == seen.driver => {}
        Err(_) => port.binding = Binding { kind: driver::kind(seen.driver), ..Binding::default() }.into(),
    }
}

fn with_id<'a>(ports: &'a mut [Port], id: &str) -> impl Iterator<Item = &'a mut Port> {
    ports.iter_mut().filter(move |port| port.id == id)
}

/// Whether no pod holds or keeps it, and it is not being deleted.
fn is_free(port: &Port) -> bool {
    matches!(port.state, State::Idle | State::Changing | State::Cooling) && port.keep.is_none()
}

fn enter(port: &mut Port, state: State, now: Timestamp) {
    // The agent takes a cooling port off its switch, so Neutron must report it ACTIVE anew.
    port.active &= state != State::Cooling || !port.binding.kind.is_on_switch();
    (port.state, port.since, port.holder, port.recovered) = (state, now, None, false);
    port.unadmitted = false;
}

/// For a port that a running pod may yet turn out to have.
fn recover(port: &mut Port, now: Timestamp) {
    enter(port, State::Cooling, now + RECOVERY);
    port.recovered = true;
}

fn hold(port: &mut Port, pod: &Pod, interface: &Interface, now: Timestamp) {
    enter(port, State::Held, now);
    port.bespoke |= !interface.name.is_empty() || !interface.addresses.is_empty();
    port.holder = Some(Holder {
        namespace: pod.namespace.clone(),
        name: pod.name.clone(),
        uid: pod.runtime_uid().to_owned(),
        is_static: pod.is_static(),
        interface: interface.name.clone(),
        attachment: interface.attachment.clone(),
    });
}

/// Whether the VM's port lets the port's address through.
fn is_paired(port: &Port) -> bool {
    port.binding.kind == Kind::Macvlan && port.active
}

/// The ledger's entry for a floating IP that is wanted and not attached yet.
fn floating(wanted: FloatingIp) -> Option<Floating> {
    match wanted {
        FloatingIp::None => None,
        FloatingIp::Allocated => Some(Floating { named: None, attached: None }),
        FloatingIp::Named(address) => Some(Floating { named: Some(address), attached: None }),
    }
}

struct Planner<'a> {
    input: &'a Input<'a>,
    /// The node's; `None` if it is gone, or its label is wrong.
    driver: Option<VifDriver>,
    state: &'a mut NodeState,
    plan: Plan,
    /// Pods with signs of a port that the ledger lacks, and its ID if known. They wait for an audit.
    strangers: Vec<(&'a Pod, Option<String>)>,
    /// Pods that show the address of a port that they cannot have yet, and get no other meanwhile.
    patient: Vec<&'a Pod>,
    /// Ports set aside for pods that cannot start yet, and the class that each is to have.
    reserved: BTreeMap<String, Class>,
}

impl<'a> Planner<'a> {
    /// Whether the time has come. If not, the plan asks to be made again when it has.
    fn due(&mut self, at: Timestamp) -> bool {
        if at > self.input.now {
            self.plan.wake = Some(self.plan.wake.map_or(at, |wake| wake.min(at)));
        }
        at <= self.input.now
    }

    fn has_driver_of(&self, request: &PortRequest, port: &Port) -> bool {
        request.driver.or(self.driver) == Some(driver::of_port(port))
    }

    /// Whether there is none, and an audit is about to show what it had.
    fn is_ledger_lost(&self) -> bool {
        self.input.entry.stored.is_none() && matches!(self.state.audit, Audit::Required | Audit::Running)
    }

    fn record_findings(&mut self) {
        let (mut recovering, mut is_restored, is_lost) = (false, false, self.is_ledger_lost());
        let (ports, now) = (&mut self.plan.ledger.ports, self.input.now);
        for finding in &self.state.findings {
            match finding {
                Finding::Audited => recovering = self.input.entry.ports().is_empty(),
                Finding::Restored => is_restored = true,
                Finding::Gone(id) => {
                    let Some(at) = ports.iter().position(|port| port.id == *id) else { continue };
                    self.plan.lost.extend(ports[at].holder.is_some().then(|| ports[at].clone()));
                    // Only this entry shows that the address pair is ours.
                    if is_paired(&ports[at]) {
                        ports[at].keep = None;
                        enter(&mut ports[at], State::Deleting, now);
                    } else {
                        ports.remove(at);
                    }
                }
                Finding::Host(host) => {
                    let moved = self.plan.ledger.host != *host && !self.plan.ledger.forwarding.is_empty();
                    self.state.forwarding.doubted |= moved;
                    self.plan.ledger.host.clone_from(host);
                }
                Finding::Forwarding(_) | Finding::Server(_) if is_lost && !recovering => {}
                Finding::Forwarding(addresses) => self.plan.ledger.forwarding.clone_from(addresses),
                Finding::Server(addresses) => self.plan.ledger.addresses.clone_from(addresses),
                Finding::Disconnected(id) => {
                    for port in with_id(ports, id) {
                        port.active = false;
                        if port.state == State::Deleting {
                            Arc::make_mut(&mut port.binding).carrier.clear();
                        }
                    }
                }
                Finding::Active(id) => {
                    let plugged =
                        |it: &&mut Port| it.state != State::Cooling || !it.binding.kind.is_on_switch();
                    with_id(ports, id).filter(plugged).for_each(|port| port.active = true);
                }
                Finding::Inspected { .. } => {}
                Finding::Repaired(id) => {
                    let changed = with_id(ports, id).filter(|port| port.state == State::Changing);
                    changed.for_each(|port| enter(port, State::Cooling, now));
                }
                Finding::Floated { id, floating } => {
                    with_id(ports, id).for_each(|it| it.floating = *floating)
                }
                Finding::Unfloated(id) => {
                    with_id(ports, id).flat_map(|port| &mut port.floating).for_each(|it| it.attached = None);
                }
                Finding::Named { id, name } => with_id(ports, id).for_each(|port| port.name.clone_from(name)),
                // With this port in it, a lost ledger would pass for whole. The audit finds the port again.
                Finding::Seen(_) if is_lost && !recovering => {}
                Finding::Seen(seen) => {
                    let at = ports.iter().position(|port| port.id == seen.id).unwrap_or(ports.len());
                    if at == ports.len() {
                        ports.push(PortFields::idle(seen.id.clone(), now).into());
                        update(&mut ports[at], seen);
                        if recovering {
                            recover(&mut ports[at], now);
                        }
                    }
                    let altered = *ports[at].groups != seen.groups || ports[at].qos_policy != seen.qos_policy;

                    update(&mut ports[at], seen);
                    match seen.intact && seen.binding.is_ok() {
                        true => self.state.damaged.remove(&seen.id),
                        false => self.state.damaged.insert(seen.id.clone()),
                    };
                    if seen.tagged {
                        self.state.untagged.remove(&seen.id);
                    } else {
                        self.state.untagged.entry(seen.id.clone()).or_insert(now);
                    }
                    match seen.unmarked {
                        true => self.state.taken_over.insert(seen.id.clone()),
                        false => self.state.taken_over.remove(&seen.id),
                    };
                    match ports[at].state {
                        State::Held | State::Cooling | State::Deleting => {}
                        _ if ports[at].keep.is_some() => {}
                        _ if seen.binding.is_err() => enter(&mut ports[at], State::Deleting, now),
                        State::Idle if altered || !seen.enabled => {
                            enter(&mut ports[at], State::Changing, now)
                        }
                        _ => {}
                    }
                }
            }
        }
        if is_restored || self.state.recovery != Recovery::None {
            let doubtful = ports.iter_mut().filter(|port| is_free(port) && (is_restored || !port.recovered));
            doubtful.for_each(|port| recover(port, now));
        }
        let listed = |id: &String| ports.iter().any(|port| port.id == *id);
        self.state.damaged.retain(listed);
        self.state.taken_over.retain(listed);
        self.state.untagged.retain(|id, _| listed(id));
        self.state.failed_jobs.retain(|id, _| listed(id));
    }

    fn release(&mut self) {
        let Input { confirmed, now, .. } = *self.input;
        for port in &mut self.plan.ledger.ports {
            if port
                .holder
                .as_ref()
                .is_some_and(|holder| confirmed.pods_gone.contains(&(holder.pod(), holder.uid.clone())))
            {
                enter(port, State::Cooling, now);
            }
        }
        for since in self.state.mirrorless.clone().into_values() {
            self.due(since + MIRROR_GRACE);
        }
    }

    /// Records what live pods ask for, before the calls that give it to them.
    fn follow_holders(&mut self) {
        for port in self.plan.ledger.ports.iter_mut().filter(|port| port.interface().is_empty()) {
            let Some(desired) = self.input.entry.desired_of_holder(port) else { continue };
            if let Some(keep) = desired.keep.as_ref().filter(|it| it.as_ref() != port.keep.as_deref()) {
                port.keep = keep.clone().map(Box::new);
            }
            if let Some(wanted) = desired.floating_ip.and_then(floating).filter(|_| port.floating.is_none()) {
                port.floating = Some(wanted);
            }
        }
    }

    fn list_subnets(&mut self) {
        let ledger = &mut self.plan.ledger;
        let mut used = BTreeSet::new();
        used.extend(ledger.ports.iter().flat_map(|port| &port.addresses).map(|at| &at.subnet));
        let arriving =
            |id: &str| self.input.around.arrivals.iter().flat_map(|it| &it.1).find(|it| it.id == *id);
        let known =
            |id: &str| self.input.subnets.get(id).or_else(|| ledger.subnet(id)).or_else(|| arriving(id));
        ledger.subnets = used.into_iter().map(String::as_str).filter_map(known).cloned().collect();
    }
}
