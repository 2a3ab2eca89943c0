//! What these tests do to workers and the control plane, and read of a worker's own port.

use std::fs;

use kuryr_integration::{
    Json, Lab,
    command::{Cmd, cmd},
    kube,
    namespace::Namespace,
    node::Node,
    policy::Policy,
    pool,
    wait::{check, eventually, such_that, within},
};
use serde_json::{Value, json};

pub const OVERLAY: &str = "/data/kustomize/overlays/lab";

pub struct HostPort {
    pub id: String,
    /// The first of each.
    pub address: String,
    pub forwarding: String,
    pub record: Value,
}

/// Waits until the node's link has the port that its ledger names.
#[track_caller]
pub fn host_port(node: Node) -> HostPort {
    eventually(&format!("{} has its own port", node.name), || {
        let record = such_that(kube::get(&pool::ledger_path(node))["spec"]["host"].take(), Value::is_object)?;
        let address =
            record["addresses"][0]["address"].text().split('/').next().unwrap_or_default().to_owned();
        such_that(node.link("kuryr0"), |link| {
            link["address"] == record["mac"]
                && link["addr_info"].items().iter().any(|it| it["local"] == address)
        })?;
        let (id, forwarding) = (record["portId"].text().into(), record["forwarding"][0].text().into());
        Ok(HostPort { id, address, forwarding, record })
    })
}

/// As kubeadm requires of every node.
pub fn forward(node: Node) {
    node.cmd("sysctl -w net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1").run();
}

pub fn power(action: &str, node: Node) -> Cmd {
    cmd(&format!("env ADDRESS={} /lab/power {action} {}", node.address, node.name))
}

/// Until it is turned on, or the test ends.
pub fn power_off(lab: &Lab, node: Node) {
    lab.defer(move || drop(power("on", node).run()));
    power("off", node).run();
}

#[track_caller]
pub fn await_ready(node: Node) {
    within(120, &format!("{} is Ready", node.name), || such_that(kube::get(&node.path()), kube::is_ready));
}

/// Kills one of the control host's daemons, and gives the command that starts it again.
pub fn kill_daemon(name: &str) -> Cmd {
    let pid = fs::read_to_string(format!("/log/{name}.pid")).expect("a process ID");
    let command_line = || fs::read_to_string(format!("/proc/{}/cmdline", pid.trim())).unwrap_or_default();
    let words = command_line();
    assert!(words.starts_with(name), "not {name}: {words:?}");
    cmd("kill -KILL").arg(pid.trim()).run();
    eventually("the daemon has ended", || check(command_line().is_empty(), &pid));
    let start = cmd("bash -c").arg(r#". /lab/env; daemon "$0" "$@""#).arg(name);
    words.split_terminator('\0').fold(start, Cmd::arg)
}

/// Closes every pod of the namespace to all but the `peers`.
pub fn admit_only(namespace: &Namespace, peers: &[&str]) -> Policy {
    let rule = |ip| json!({"from": [{"ipBlock": {"cidr": format!("{ip}/32")}}]});
    namespace
        .set_policy("closed", json!({"podSelector": {}, "ingress": Value::from_iter(peers.iter().map(rule))}))
}
