//! What takes more than replacing an address: UDP's lack of an end, fragments, ICMP, and clashing ports.

use std::time::{SystemTime, UNIX_EPOCH};

use kuryr_integration::{
    node::{NODE1, NODE2},
    wait::{eventually, such_that},
};
use serde_json::{Value, json};

use crate::world::{PORT, PROTOCOLS, Server, Sockets, World, ports};

open_and_under_policy!(
    a_udp_socket_follows_its_service_within_a_second: slow_under_policy,
    fragments_and_icmp_errors_arrive: slow_open,
    one_source_port_reaches_one_backend_by_two_services_and_directly: slow_under_policy,
);

pub fn a_udp_socket_follows_its_service_within_a_second(world: &World) {
    let (old, new) = (world.server("old", NODE1), world.server("new", NODE2));
    let (web, (client, _)) =
        (world.service("web").with("selector", Value::Null).create(), world.client("client", NODE2));
    let lead_to = |server: &Server| {
        let ips = server.pod.ips();
        client.await_meeting(&ips, PORT, &[&server.pod.name]);
        world.set_endpoints(&web, PORT, &Vec::from_iter(ips.iter().map(|ip| (ip.as_str(), json!({})))));
        SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs_f64()
    };
    // They begin before there is any backend.
    let sockets = Vec::from_iter(web.ips().iter().map(|ip| client.hold("udp", ip, 80)));
    for server in [&old, &new] {
        let (written, name) = (lead_to(server), &server.pod.name);
        for socket in &sockets {
            let first = || {
                socket
                    .history()
                    .into_iter()
                    .find(|(_, word)| word == name)
                    .ok_or(format!("{:?}", socket.history()))
            };
            let delay = eventually("the socket follows", first).0 - written;
            assert!(delay < 1.0, "it reached {name} after {delay} s");
        }
    }
}

pub fn fragments_and_icmp_errors_arrive(world: &World) {
    let (server, (client, own)) = (world.server("a", NODE1), world.client("client", NODE2));
    let (web, closed) =
        (world.service("web").create(), world.service("closed").with("ports", ports(json!(7010))).create());
    client.await_meeting(&web.ips(), 80, &["a"]);
    for (ip, own) in web.ips().iter().zip(&own) {
        for size in [1400, 2000, 9000] {
            assert_eq!(client.answer(0, "udp", ip, 80, size), format!("a {own}"), "{size} bytes");
            assert_eq!(
                server.inside.ask_from(0, "udp", ip, 80, size),
                format!("a {ip}"),
                "{size} bytes to itself"
            );
        }
    }
    // The node refuses too until it knows the backend, so that must answer first.
    let listener = server.inside.serve("a", 7010);
    client.await_meeting(&closed.ips(), 80, &["a"]);
    drop(listener);
    for (ip, own) in closed.ips().iter().zip(&own) {
        eventually("the backend's refusal arrives", || {
            such_that(client.ask_from(40_000, "udp", ip, 80, 1), |it| it == "refused")
        });
        // The client's socket has closed, so its stack refuses what now comes back along the flow.
        assert_eq!(server.inside.answer(7010, "udp", own, 40_000, 1), "refused");
        assert_eq!(server.inside.ask("udp", ip, 80), "refused");
    }
}

pub fn one_source_port_reaches_one_backend_by_two_services_and_directly(world: &World) {
    let (server, (client, own)) = (world.server("a", NODE1), world.client("client", NODE1));
    let [one, two] = ["one", "two"].map(|name| world.service(name).create().ips());
    client.await_meeting(&[one.clone(), two.clone()].concat(), 80, &["a"]);
    for (family, direct) in server.pod.ips().iter().enumerate().take(one.len()) {
        let mut targets =
            [format!("{},80", one[family]), format!("{},80", two[family]), format!("{direct},{PORT}")];
        for source_port in 20_000..20_003 {
            targets.rotate_left(1);
            for protocol in PROTOCOLS {
                let answers =
                    client.sockets(&format!("share {protocol} {source_port} {}", targets.join(" "))).run();
                let wanted = format!("a {}", own[family]);
                assert_eq!(Vec::from_iter(answers.lines()), [&wanted; 6], "{protocol} to {targets:?}");
            }
        }
    }
}
