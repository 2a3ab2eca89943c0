//! Node ports and hostPorts: from outside, from the node, and from pods.

use kuryr_integration::{
    Json,
    client::Client,
    command::cmd,
    node::{NODE1, NODE2, NODES, Node},
    wait::{eventually, such_that},
    web,
};
use serde_json::{Value, json};

use crate::world::{PORT, PROTOCOLS, Server, Sockets, World, block, families, forwarding_addresses};

open_and_under_policy!(
    a_node_port_answers_everywhere_and_a_calling_pod_keeps_its_address: slow_open,
    a_local_node_port_leads_to_its_nodes_backends_and_says_how_many: slow_under_policy,
    host_ports_differ_by_address_and_protocol_and_follow_their_pod: slow_open,
);

/// The node's addresses as an outsider knows them. The lab's underlay gets IPv6 here.
pub fn reachable(node: Node) -> Vec<String> {
    // As kubeadm requires of every node.
    node.cmd("sysctl -w net.ipv4.ip_forward=1").run();
    if families().len() == 1 {
        return vec![node.address.into()];
    }
    node.cmd("sysctl -w net.ipv6.conf.all.forwarding=1").run();
    let ipv6 = node.address.replace("192.168.77.", "fd00:77::");
    let toward = cmd("ip -j route get").arg(node.address).json();
    cmd("ip address replace fd00:77::1/64 nodad dev").arg(toward[0]["dev"].text()).run();
    node.cmd(&format!("ip address replace {ipv6}/64 nodad dev br-phy")).run();
    vec![node.address.into(), ipv6]
}

fn admit_outsiders(world: &World) {
    world.admit(&Vec::from_iter(NODES.into_iter().flat_map(forwarding_addresses).map(|ip| block(&ip))));
}

pub fn a_node_port_answers_everywhere_and_a_calling_pod_keeps_its_address(world: &World) {
    let (server, (client, own)) = (world.server("a", NODE1), world.client("client", NODE2));
    let web = world.service("web").with("type", json!("NodePort")).create();
    let (port, outside) = (web.node_port(0), Client::outside());
    for node in NODES {
        client.await_meeting(&[node.address.into()], port, &["a"]);
        assert_eq!(client.answer(0, "tcp", node.address, port, 1), format!("a {}", own[0]));
        server.inside.await_meeting(&[node.address.into()], port, &["a"]);
    }
    // A pod knows the other family's addresses of its own node only, since the Nodes list none.
    client.await_meeting(&reachable(NODE2), port, &["a"]);
    Client::on(NODE1).await_meeting(&reachable(NODE1), port, &["a"]);
    if world.is_policed {
        for node in NODES {
            forwarding_addresses(node);
            outside.await_meeting(&reachable(node), port, &["silence"]);
        }
        admit_outsiders(world);
    }
    for node in NODES {
        outside.await_meeting(&reachable(node), port, &["a"]);
        for (ip, forwarding) in reachable(node).iter().zip(forwarding_addresses(node)) {
            // Over IPv6, the first teaches the caller the cloud's MTU.
            let large = || such_that(outside.ask_from(0, "udp", ip, port, 3000), |it| it.starts_with("a "));
            assert_eq!(eventually("a large datagram is answered", large), format!("a {forwarding}"));
        }
    }

    let _other = world.server("b", NODE2);
    outside.await_meeting(&reachable(NODE1), port, &["a", "b"]);
    web.change(json!({"sessionAffinity": "ClientIP"}));
    eventually("an outsider stays with one backend", || {
        let answers = outside.sockets(&format!("ask tcp {} {port} 30 1 0", NODE1.address)).run();
        such_that(answers, |all| {
            all.lines().all(|line| Some(line) == all.lines().next() && line.contains(' '))
        })
    });
    web.change(json!({"type": "ClusterIP"}));
    eventually("the port is closed", || {
        such_that(outside.ask("tcp", NODE1.address, port), |it| it == "refused")
    });
}

pub fn a_local_node_port_leads_to_its_nodes_backends_and_says_how_many(world: &World) {
    admit_outsiders(world);
    let (_a, b) = (world.server("a", NODE1), world.server("b", NODE2));
    let web = world.service("web").public().with("loadBalancerClass", json!("lab.test/other"));
    let web = web.with("externalTrafficPolicy", json!("Local")).create();
    let (port, outside, (client, _)) = (web.node_port(0), Client::outside(), world.client("client", NODE2));
    let check = web.object()["spec"]["healthCheckNodePort"].as_u64().expect("a port") as u16;
    let says = |node: Node, status: u16, count: u64| {
        eventually("the health check answers", || {
            such_that(web::get(node.address, check, "/healthz")?, |(code, body)| {
                *code == status && kuryr_integration::parse(body)["localEndpoints"] == count
            })
        })
    };
    for (node, name) in [(NODE1, "a"), (NODE2, "b")] {
        outside.await_meeting(&reachable(node), port, &[name]);
        client.await_meeting(&[node.address.into()], port, &[name]);
        says(node, 200, 1);
    }
    client.await_meeting(&web.ips(), 80, &["a", "b"]);

    let socket = outside.hold("udp", NODE2.address, port);
    b.pod.select(false);
    says(NODE2, 503, 0);
    for ip in reachable(NODE2) {
        eventually("the port is closed", || such_that(outside.ask("tcp", &ip, port), |it| it == "refused"));
    }
    let last_is = |test: fn(&str) -> bool| such_that(socket.history().pop().unwrap().1, |word| test(word));
    eventually("the socket is cut off", || last_is(|word| word != "b"));
    web.change(json!({"externalTrafficPolicy": "Cluster"}));
    eventually("the same socket is served again", || last_is(|word| word == "a"));
}

pub fn host_ports_differ_by_address_and_protocol_and_follow_their_pod(world: &World) {
    let port = 18_000 + u16::from(world.is_policed);
    let start = |name: &str, ways: &[(&str, &str)]| {
        let way = |(protocol, ip): &(&str, &str)| json!({"containerPort": PORT, "hostPort": port, "protocol": protocol.to_uppercase(), "hostIP": ip});
        Server::start(
            world.pod(name).on(NODE1).with_container("ports", Value::from_iter(ways.iter().map(way))),
        )
    };
    let (node, outside, addresses) = (Client::on(NODE1), Client::outside(), reachable(NODE1));
    let everywhere = start("all", &PROTOCOLS.map(|protocol| (protocol, "")));
    for (name, on) in [("near", NODE1), ("far", NODE2)] {
        let (client, own) = world.client(name, on);
        client.await_meeting(if on == NODE1 { &addresses } else { &addresses[..1] }, port, &["all"]);
        assert_eq!(client.answer(0, "tcp", NODE1.address, port, 1), format!("all {}", own[0]));
    }
    everywhere.inside.await_meeting(&addresses, port, &["all"]);
    node.await_meeting(&[addresses.clone(), vec!["127.0.0.1".into()]].concat(), port, &["all"]);
    if world.is_policed {
        forwarding_addresses(NODE1);
        outside.await_meeting(&addresses, port, &["silence"]);
        admit_outsiders(world);
    }
    outside.await_meeting(&addresses, port, &["all"]);

    let socket = outside.hold("udp", NODE1.address, port);
    let pod = everywhere.pod.clone();
    drop(everywhere);
    pod.remove();
    let ways = [
        ("loopback", "tcp", "127.0.0.1"),
        ("stream", "tcp", NODE1.address),
        ("datagram", "udp", NODE1.address),
    ];
    let _servers = ways.map(|(name, protocol, ip)| start(name, &[(protocol, ip)]));
    for (name, protocol, ip) in ways {
        eventually("each pod has its own", || {
            such_that(node.ask(protocol, ip, port), |it| it.starts_with(name))
        });
    }
    eventually("the outsider's socket follows", || {
        such_that(socket.history().pop(), |last| last.as_ref().unwrap().1 == "datagram")
    });
}
