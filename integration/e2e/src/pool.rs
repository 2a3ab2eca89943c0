//! The ledgers of the nodes' ports, and their pools.

use std::time::{Duration, Instant};

use serde::Deserialize;
use serde_json::Value;

use crate::{
    Json, Lab,
    command::{Cmd, cmd},
    kube::{self, KURYR},
    lab::NAMESPACE_PREFIX,
    neutron,
    node::{NODES, Node},
    rig::rig,
    wait::{Seen, check, eventually, such_that},
    workload,
};

/// `ports_pool_min` and `ports_pool_batch` of the tests' deployment.
pub const MIN: usize = 2;
pub const BATCH: usize = 3;

#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
pub enum State {
    Idle,
    Changing,
    Held,
    Kept,
    Cooling,
    Deleting,
}

/// A ledger's entry, read apart from the product's own types, as an operator's script would.
#[derive(Clone, Debug, Deserialize)]
pub struct Port {
    pub id: String,
    pub mac: String,
    addresses: Vec<Address>,
    pub state: State,
    #[serde(default)]
    pub holder: Holder,
    #[serde(default)]
    pub binding: Binding,
    #[serde(default)]
    pub active: bool,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Binding {
    /// Empty for a veth on Open vSwitch.
    pub kind: String,
    pub vlan: u16,
}

#[derive(Clone, Debug, Deserialize)]
struct Address {
    subnet: String,
    ip: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Holder {
    pub namespace: String,
    pub uid: String,
    pub r#static: bool,
    /// Empty for the main one.
    pub interface: String,
}

impl Port {
    pub fn ip(&self) -> &str {
        &self.addresses[0].ip
    }

    pub fn is_on(&self, subnet: &str) -> bool {
        self.addresses.iter().any(|address| address.subnet == subnet)
    }
}

pub fn ledger_path(node: Node) -> String {
    format!("{KURYR}/kuryrnodes/{}", node.name)
}

fn entries(ledger: &Value) -> Vec<Port> {
    let read = |entry| Port::deserialize(entry).unwrap_or_else(|error| panic!("{error}: {entry}"));
    ledger["spec"]["ports"].items().iter().map(read).collect()
}

pub fn ports(node: Node) -> Vec<Port> {
    entries(&kube::get(&ledger_path(node)))
}

pub fn all_ports() -> Vec<Port> {
    kube::list(&format!("{KURYR}/kuryrnodes")).iter().flat_map(entries).collect()
}

pub fn idle(node: Node) -> Vec<Port> {
    ports(node).into_iter().filter(|port| port.state == State::Idle).collect()
}

/// `None` if no ledger lists the port.
pub fn state_of(id: &str) -> Option<State> {
    all_ports().into_iter().find(|port| port.id == id).map(|port| port.state)
}

/// Sorted.
pub fn ids(ports: &[Port]) -> Vec<String> {
    let mut ids: Vec<_> = ports.iter().map(|port| port.id.clone()).collect();
    ids.sort();
    ids
}

#[track_caller]
pub fn await_idle(node: Node, count: usize) -> Vec<Port> {
    let what = format!("{} has {count} idle ports", node.name);
    eventually(&what, || such_that(idle(node), |idle| idle.len() == count))
}

/// Waits until the node has at least [`MIN`] idle ports on the subnet.
#[track_caller]
pub fn await_pool_on(node: Node, subnet: &str) -> Vec<Port> {
    eventually(&format!("{} has idle ports on {subnet}", node.name), || {
        let mut pool = idle(node);
        pool.retain(|port| port.is_on(subnet));
        such_that(pool, |pool| pool.len() >= MIN)
    })
}

/// Succeeds if Neutron and the ledgers list the same ports, each once.
pub fn accounted_for() -> Seen {
    accounted_for_beside(&[])
}

/// As `accounted_for`, where each worker also has a port of its own.
pub fn accounted_for_with_hosts() -> Seen {
    let hosts = neutron::port_ids("device_owner=compute:kuryr:host");
    check(hosts.len() == crate::node::NODES.len(), format_args!("the hosts have {hosts:?}"))?;
    accounted_for_beside(&hosts)
}

fn accounted_for_beside(others: &[String]) -> Seen {
    let (mut in_neutron, in_ledgers) = (neutron::our_port_ids(), ids(&all_ports()));
    in_neutron.retain(|id| !others.contains(id));
    in_neutron.sort();
    check(in_neutron == in_ledgers, format_args!("Neutron has {in_neutron:?}, the ledgers {in_ledgers:?}"))
}

/// Waits until the pods of earlier tests have given up their ports, and Kuryr has no more to do.
#[track_caller]
pub fn settle(lab: &Lab) {
    let at_rest = |port: &Port| match port.state {
        State::Idle => true,
        State::Held => {
            port.holder.namespace == lab.namespace || !port.holder.namespace.starts_with(NAMESPACE_PREFIX)
        }
        _ => false,
    };
    let mut since = Instant::now();
    eventually("the ports are at rest", || {
        such_that(all_ports(), |ports| ports.iter().all(at_rest)).inspect_err(|_| since = Instant::now())?;
        // A call follows the change that causes it, so silence counts only from that change.
        let quiet = rig().neutron.time_without_calls().min(since.elapsed());
        check(quiet > Duration::from_millis(1200), format_args!("a call to Neutron {quiet:?} ago"))
    });
}

/// Like [`settle`], and outwaits a refill that backs off after an earlier test's faults.
#[track_caller]
pub fn settle_with_pools(lab: &Lab) {
    for node in NODES {
        eventually(&format!("{} has idle ports", node.name), || {
            such_that(idle(node), |idle| idle.len() >= MIN)
        });
    }
    settle(lab);
}

/// `kuryr pool`.
pub fn command(line: &str) -> Cmd {
    cmd("/data/bin/kuryr pool").words(line)
}

/// Leaves the nodes without idle ports until the test ends or resets them, so that their pods start cold.
pub fn drain(lab: &Lab, nodes: &[Node]) {
    lab.defer(|| drop(command("reset").run()));
    nodes.iter().fold(command("drain"), |line, node| line.arg(node.name)).run();
    settle(lab);
}

/// Leaves the node with exactly one batch of idle ports, all wired: one pod can start without a refill.
pub fn one_batch(lab: &Lab, node: Node) -> Vec<Port> {
    settle_with_pools(lab);
    if idle(node).len() != BATCH {
        lab.defer(|| drop(command("reset").run()));
        command("drain").arg(node.name).run();
        command("reset").arg(node.name).run();
        await_idle(node, BATCH);
        settle(lab);
    }
    let pool = await_idle(node, BATCH);
    eventually("the pool is wired", || {
        such_that(node.wired_ports()?, |wired| {
            pool.iter().all(|port| wired.iter().any(|w| w["id"] == port.id && w["programmed"] == true))
        })
    });
    pool
}

/// Sweeps until the probe succeeds. A sweep may leave alone what it sees for the first time.
#[track_caller]
pub fn sweep_until<T>(what: &str, mut probe: impl FnMut() -> Seen<T>) -> T {
    eventually(what, || workload::sweep().and_then(|_| probe()))
}
