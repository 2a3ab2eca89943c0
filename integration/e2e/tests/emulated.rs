//! A VM's node ports and hostPorts, under the lab profile `namespaces`. They need a kernel with NAT, so the VM is the
//! emulated node5, and `integration/matrix` boots the lab that it needs.

use kuryr_integration::{
    Lab,
    client::Client,
    kube,
    node::{NODE2, NODE5, await_forwarding},
    packets::Port,
    wait::{check, such_that, throughout, within},
};
use serde_json::json;

/// `within` for a wait on the guest.
const SLOW: u64 = 300;
const ECHO_PORT: u16 = 7009;
const HOST_PORT: u16 = 18_000;

/// A port of the VM, for TCP and UDP, and the pages of all that it leads to.
type Way = (u16, &'static [&'static str]);

#[track_caller]
fn await_open(client: &Client, ip: &str, (port, pages): Way) {
    within(SLOW, &format!("{ip}:{port} leads to {pages:?}"), || {
        such_that(client.answers(ip, port)?, |answers| answers.iter().eq(pages))?;
        such_that(client.probe([(ip, Port::Udp(port)); 10])?, |open| !open.contains(&false))
    });
}

#[test]
#[ignore = "needs the lab"]
fn a_vm_serves_its_ports_to_itself_and_to_the_outsiders_that_policy_admits() {
    NODE5.boot("qemu-worker");
    let lab = Lab::shared();
    // As kubeadm requires of every node.
    NODE5.cmd("sysctl -w net.ipv4.ip_forward=1").run();
    let targets = [("TCP", 7001), ("UDP", ECHO_PORT)];
    let host_ports = targets
        .map(|(protocol, to)| json!({"protocol": protocol, "hostPort": HOST_PORT, "containerPort": to}));
    let pods = [
        lab.pod("near").on(NODE5).backend().with_container("ports", json!(host_ports)).create(),
        lab.pod("far").on(NODE2).backend().create(),
    ];
    let _echoes = pods.each_ref().map(|pod| {
        within(SLOW, &format!("{} is ready", pod.name), || such_that(pod.object(), kube::is_ready));
        Client::inside(pod).echo(ECHO_PORT)
    });
    let ports = targets.map(
        |(protocol, to)| json!({"name": protocol.to_lowercase(), "protocol": protocol, "port": 80, "targetPort": to}),
    );
    let node_port = |policy: &str| {
        let service = lab.service(&policy.to_lowercase()).with("type", json!("NodePort"));
        service.with("ports", json!(ports)).with("externalTrafficPolicy", json!(policy)).create().node_port(0)
    };
    let cluster: Way = (node_port("Cluster"), &["far:7001", "near:7001"]);
    let local: Way = (node_port("Local"), &["near:7001"]);
    let host_port: Way = (HOST_PORT, &["near:7001"]);
    let (ways, outside, itself) = ([cluster, local, host_port], Client::outside(), Client::on(NODE5));
    for way in ways {
        await_open(&outside, NODE5.address, way);
        await_open(&itself, NODE5.address, way);
    }
    await_open(&itself, "127.0.0.1", host_port);

    lab.home().enforce("closed", json!({"podSelector": {}}));
    // Ten of each, to meet both backends.
    let all = ways.map(|(port, _)| [Port::Tcp(port), Port::Udp(port)]).concat().repeat(10);
    let is_closed = || {
        let answered = outside.probe(all.iter().map(|port| (NODE5.address, *port)))?;
        check(!answered.contains(&true), Vec::from_iter(all.iter().zip(&answered)))
    };
    within(SLOW, "every port is closed to outsiders", is_closed);
    // A pod always admits its own node.
    for way in [local, host_port] {
        await_open(&itself, NODE5.address, way);
    }
    throughout(5, "they stay closed", is_closed);

    let forwarding = await_forwarding(NODE5.name, 1).remove(0);
    let from = json!([{"ipBlock": {"cidr": format!("{forwarding}/32")}}]);
    lab.home().enforce("open", json!({"podSelector": {}, "ingress": [{"from": from}]}));
    for way in ways {
        await_open(&outside, NODE5.address, way);
    }
}
