//! The lab's workers.

use std::{collections::BTreeSet, fmt, fs, ops::Deref, sync::LazyLock};

use serde_json::{Value, json};

use crate::{
    Json, Lab,
    command::{Cmd, Process, cmd},
    kube::{self, KURYR},
    neutron, parse,
    pod::HTTP_PORT,
    wait::{Seen, check, eventually, such_that},
    web,
    workload::grpc,
};

#[derive(Debug, PartialEq)]
pub struct Worker {
    pub name: &'static str,
    /// Its InternalIP, which the control host reaches.
    pub address: &'static str,
    /// Of the worker's own Neutron port, through which it reaches pods.
    pub cloud_address: &'static str,
}

static WORKERS: [Worker; 7] = [
    Worker { name: "node1", address: "192.168.77.11", cloud_address: "10.250.0.11" },
    Worker { name: "node2", address: "192.168.77.12", cloud_address: "10.250.0.12" },
    Worker { name: "node3", address: "10.250.0.13", cloud_address: "10.250.0.13" },
    Worker { name: "node4", address: "10.250.0.14", cloud_address: "10.250.0.14" },
    Worker { name: "node5", address: "10.250.0.15", cloud_address: "10.250.0.15" },
    Worker { name: "node9", address: "192.168.77.12", cloud_address: "10.250.0.12" },
    Worker { name: "node4", address: "192.168.77.14", cloud_address: "192.168.77.14" },
];

/// Points to a worker.
#[derive(Clone, Copy)]
pub struct Node {
    index: usize,
    /// It stands for a guest while [`workers_are_nested`].
    nests: bool,
}

/// The two workers of most tests.
pub const NODE1: Node = Node { index: 0, nests: true };
pub const NODE2: Node = Node { index: 1, nests: true };
pub const NODES: [Node; 2] = [NODE1, NODE2];
/// The worker that runs the guests.
pub const HYPERVISOR: Node = Node::at(0);
/// The guest of the profile `nested`.
pub const NODE3: Node = Node::at(2);
/// The emulated guest. It has either PCI devices or a kubelet.
pub const NODE5: Node = Node::at(4);
/// One that replaces node2 at its address.
pub const HEIR: Node = Node::at(5);
/// The one of the profile `machine`. It counts as a guest, since it has a kernel of its own.
pub const MACHINE: Node = Node::at(6);

/// With `LAB_WORKERS=nested`, [`NODES`] are the guests node3 and node4.
pub fn workers_are_nested() -> bool {
    static NESTED: LazyLock<bool> = LazyLock::new(|| match std::env::var("LAB_WORKERS").as_deref() {
        Ok("nested") => true,
        Ok("") | Err(_) => false,
        Ok(other) => panic!("LAB_WORKERS is {other:?}; it can be `nested` or empty"),
    });
    *NESTED
}

/// The guests have no IPv6, and under ML2/OVS the lab's router has none.
pub fn workers_route_ipv6() -> bool {
    !workers_are_nested() && !std::path::Path::new("/log/node1-ovs-agent.pid").exists()
}

impl Deref for Node {
    type Target = Worker;

    fn deref(&self) -> &Worker {
        &WORKERS[self.index + if self.nests && workers_are_nested() { NODES.len() } else { 0 }]
    }
}

impl PartialEq for Node {
    fn eq(&self, other: &Self) -> bool {
        **self == **other
    }
}

impl fmt::Debug for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}

impl Node {
    const fn at(index: usize) -> Self {
        Self { index, nests: false }
    }

    #[track_caller]
    pub fn named(name: &str) -> Self {
        let index = WORKERS.iter().position(|worker| worker.name == name);
        Self::at(index.unwrap_or_else(|| panic!("no worker {name:?}")))
    }

    pub fn other(self) -> Self {
        if self == NODE1 { NODE2 } else { NODE1 }
    }

    pub fn is_guest(self) -> bool {
        self.address == self.cloud_address
    }

    /// Boots a guest, with these further arguments of `/lab/vm`, unless that has been done.
    pub fn boot(self, arguments: &str) {
        if !fs::exists(format!("/log/{}.pid", self.name)).expect("a readable folder") {
            cmd("/lab/vm").arg(self.name.trim_start_matches("node")).words(arguments).run();
        }
    }

    /// Chooses its VIF driver until the test ends.
    pub fn use_driver(self, lab: &Lab, driver: &str) {
        let label = move |value: Option<&str>| {
            kube::patch(&self.path(), &json!({"metadata": {"labels": {"pod_vif": value}}}));
        };
        lab.defer_past_namespaces(move || label(None));
        label(Some(driver));
    }

    pub fn path(self) -> String {
        format!("/api/v1/nodes/{}", self.name)
    }

    pub fn cmd(self, line: &str) -> Cmd {
        cmd("/lab/on").arg(self.name).words(line)
    }

    pub fn script(self, script: &str) -> Cmd {
        self.cmd("bash -euo pipefail -c").arg(script)
    }

    pub fn write(self, path: &str, content: impl ToString) {
        self.cmd("tee").arg(path).input(content).run();
    }

    /// What `ip address` says of a link, or null if there is none.
    pub fn link(self, name: &str) -> Value {
        self.cmd("ip -j -s address show dev")
            .arg(name)
            .attempt()
            .map_or(Value::Null, |out| parse(&out)[0].take())
    }

    /// The name of the switch's interface for a Neutron port; empty if there is none.
    pub fn switch_interface(self, port_id: &str) -> String {
        self.cmd(&format!("ovs-vsctl --bare --columns=name find interface external_ids:iface-id={port_id}"))
            .run()
    }

    /// Succeeds if neither a link nor the switch knows the port.
    pub fn has_no_trace_of(self, port_id: &str) -> Seen {
        let traces = self.script(if self.is_guest() {
            "ip -o link"
        } else {
            "ip -o link; ovs-vsctl list-ports br-int"
        });
        let traces = traces.run();
        check(!traces.contains(&port_id[..11]), traces)
    }

    /// The connections that the switch tracks for a port.
    pub fn connections(self, port_id: &str) -> Seen<String> {
        let zones = self.cmd("ovn-appctl -t ovn-controller ct-zone-list").run();
        let zone = zones.lines().find_map(|line| line.strip_prefix(port_id)).ok_or(zones.clone())?;
        self.cmd(&format!("ovs-appctl dpctl/dump-conntrack zone={}", zone.trim())).attempt()
    }

    /// The agent's `ListPorts`.
    pub fn wired_ports(self) -> Seen<Vec<Value>> {
        Ok(grpc(self, "agent", "kuryr.v1.Agent/ListPorts")?["ports"].items().to_vec())
    }

    /// The container in which the agent has put a port; empty if the port is in none.
    pub fn container_of(self, port_id: &str) -> Seen<String> {
        let ports = self.wired_ports()?;
        let port = ports.iter().find(|port| port["id"] == port_id);
        Ok(port.map_or("", |port| port["attachment"]["containerId"].text()).to_owned())
    }

    pub fn signal_container(self, id: &str, signal: &str) {
        self.cmd("ctr -n k8s.io tasks kill --signal").arg(signal).arg(id).run();
    }

    pub fn fetch(self, ip: &str, port: u16) -> Seen<String> {
        self.cmd("curl -fsS --max-time 2").arg(web::url(ip, port)).attempt()
    }

    /// Waits until the server at a pod's address answers with the given name.
    #[track_caller]
    pub fn reaches(self, ip: &str, name: &str) {
        eventually(&format!("{} gets {name:?} from {ip}", self.name), || {
            self.fetch(ip, HTTP_PORT).and_then(|page| check(page == name, page))
        });
    }

    /// Only a kubelet that starts registers its Node.
    pub fn restart_kubelet(self) {
        let service = format!("{}-kubelet", self.name);
        let pid = fs::read_to_string(format!("/log/{service}.pid")).expect("kubelet's process ID");
        let command_line = || fs::read_to_string(format!("/proc/{}/cmdline", pid.trim())).unwrap_or_default();
        let words = command_line();
        assert!(words.contains("kubelet") && words.contains(self.address), "not {service}: {words:?}");
        cmd("kill").arg(pid.trim()).run();
        eventually("kubelet has ended", || check(command_line().is_empty(), &pid));
        let start = self.cmd("bash -c").arg(r#". /lab/env; daemon "$0" "$@""#).arg(service);
        words.split_terminator('\0').fold(start, Cmd::arg).run();
    }

    /// Plugs a port of the network into a namespace of the given name, as Nova would for a VM.
    pub fn plug_vm(self, lab: &Lab, name: &'static str, network: &str, ip: &str) {
        if self.is_guest() {
            return HYPERVISOR.plug_vm(lab, name, network, ip);
        }
        lab.defer(move || {
            for id in neutron::port_ids(&format!("name={name}")) {
                self.cmd("ovs-vsctl --if-exists del-port").arg(tap(&id)).run();
                neutron::delete("port", &id);
            }
            self.cmd("ip netns delete").arg(name).run();
        });
        self.cmd(&format!("/lab/plug {name} {network} {ip} eth0 {name}")).run();
    }
}

/// Waits until the node has this many forwarding addresses, of either kind.
#[track_caller]
pub fn await_forwarding(node: &str, count: usize) -> Vec<String> {
    eventually(&format!("{node} has {count} forwarding addresses"), || {
        let ledger = &kube::get(&format!("{KURYR}/kuryrnodes/{node}"))["spec"];
        let all = ledger["host"]["forwarding"].items().iter().chain(ledger["forwarding"].items());
        such_that(Vec::from_iter(all.map(|ip| ip.text().to_owned())), |all| all.len() >= count)
    })
}

/// The host's end of a port's link.
pub fn tap(port_id: &str) -> String {
    format!("tap{}", &port_id[..11])
}

/// Ten pings a second from a worker to a pod of its own. Between workers the userspace datapath drops a
/// packet now and then when any link is made or removed, with or without Kuryr.
pub struct Pings(Process);

impl Pings {
    pub fn start(from: Node, ip: &str) -> Self {
        eventually("the address answers", || from.cmd("ping -c 1 -W 1").arg(ip).attempt());
        let pings = Self(from.cmd("ping -n -i 0.1").arg(ip).spawn());
        pings.0.await_log("icmp_seq=1 ");
        pings
    }

    fn answered(&self) -> BTreeSet<u32> {
        let log = self.0.log();
        let replies = log.lines().filter(|line| line.contains("bytes from"));
        replies.filter_map(|line| line.split_once("icmp_seq=")?.1.split_once(' ')?.0.parse().ok()).collect()
    }

    #[track_caller]
    pub fn assert_none_lost(self) {
        let lost = self.lost();
        assert!(lost.is_empty(), "these pings were lost: {lost:?}");
    }

    /// Their numbers.
    #[track_caller]
    pub fn lost(&self) -> Vec<u32> {
        let so_far = self.answered().len();
        // An outage that still lasts leaves no gap in the numbers until replies resume.
        let answered = eventually("replies still come", || {
            let answered = self.answered();
            check(answered.len() >= so_far + 3, format!("{so_far} replies")).map(|()| answered)
        });
        let last = answered.last().copied().unwrap_or_default();
        (1..last).filter(|number| !answered.contains(number)).collect()
    }
}
