//! Services whose backends come and go.

use std::{thread::sleep, time::Duration};

use kuryr_integration::{
    client::Client,
    command::kubectl,
    kube,
    node::{NODE1, NODE2},
    pod::HTTP_PORT,
    wait::{eventually, such_that, throughout},
};
use serde_json::{Value, json};

use crate::world::{PORT, PROTOCOLS, Server, Sockets, World, block, families, ports};

open_and_under_policy!(
    a_new_service_answers_at_once_and_refuses_while_it_has_no_backend: slow_open,
    ten_replicas_roll_and_no_request_fails: slow,
    a_terminating_backend_keeps_its_connections_and_serves_while_it_is_the_last: slow,
    backends_may_be_on_the_hosts_network_or_written_by_hand: slow_under_policy,
);

pub fn a_new_service_answers_at_once_and_refuses_while_it_has_no_backend(world: &World) {
    let named = json!([{"name": "t", "containerPort": PORT}, {"name": "u", "containerPort": PORT, "protocol": "UDP"}]);
    let server = Server::start(world.pod("a").on(NODE1).with_container("ports", named));
    let (client, own) = world.client("client", NODE1);
    client.await_meeting(&server.pod.ips(), PORT, &["a"]);
    let mut by_name = ports(json!("t"));
    by_name[1]["targetPort"] = json!("u");
    let web = world.service("web").with("ports", by_name).create();
    // The behaviour is defined by this pause.
    sleep(Duration::from_secs(2));
    for (ip, own) in web.ips().iter().zip(own) {
        for protocol in PROTOCOLS {
            assert_eq!(client.ask(protocol, ip, 80), format!("a {own}"), "{protocol}");
            assert_eq!(server.inside.ask(protocol, ip, 80), format!("a {ip}"), "{protocol}, to itself");
        }
    }
    for caller in [Client::on(NODE1), world.client("far", NODE2).0] {
        caller.await_meeting(&web.ips(), 80, &["a"]);
    }
    assert!(web.record().is_null() && web.object()["metadata"]["finalizers"].is_null());

    server.pod.select(false);
    for caller in [&client, &Client::on(NODE2)] {
        caller.await_meeting(&web.ips(), 80, &["refused"]);
    }
    let ips = web.ips();
    web.delete();
    for ip in ips {
        eventually("the address is given up", || such_that(client.ask("tcp", &ip, 80), |it| it != "refused"));
    }
}

pub fn ten_replicas_roll_and_no_request_fails(world: &World) {
    // An egress rule that names each backend waits for Neutron, which docs/proxy.md gives as a limit.
    if world.is_policed {
        let to = ["10.244.0.0/16", "fd00:244::/64"].map(|cidr| json!({"ipBlock": {"cidr": cidr}}));
        world
            .home()
            .enforce("subnet", json!({"podSelector": {}, "policyTypes": ["Egress"], "egress": [{"to": to}]}));
    }
    let pod = world.pod("").on(NODE2).labelled("selected", "true");
    let pod = pod.with_container("lifecycle", json!({"preStop": {"sleep": {"seconds": 2}}}));
    let probe = json!({"httpGet": {"port": HTTP_PORT}, "periodSeconds": 1, "timeoutSeconds": 5});
    let pod = pod.with_container("readinessProbe", probe).with("terminationGracePeriodSeconds", json!(10)).0;
    let labels = &pod["metadata"]["labels"];
    let template = json!({"metadata": {"labels": labels}, "spec": pod["spec"]});
    let spec = json!({"replicas": 10, "selector": {"matchLabels": labels}, "template": template});
    let all = format!("/apis/apps/v1/namespaces/{}/deployments", world.namespace);
    kube::create(&all, &json!({"metadata": {"name": "web"}, "spec": spec}));
    world.defer(move || kube::delete(&all));
    let web = world.service("web").with("ports", json!([{"port": 80, "targetPort": HTTP_PORT}])).create();
    let rollout = |verb: &str| kubectl(&format!("rollout {verb} deployment/web -n {}", world.namespace));
    let (client, _) = world.client("client", NODE2);
    rollout("status --timeout 300s").run();

    let fetch = |ip: &String| {
        eventually("the Service answers", || client.answers(ip, 80));
        client.sockets(&format!("fetch_steadily {ip} 80 {}", 20 / families().len())).spawn()
    };
    let loads = Vec::from_iter(web.ips().iter().map(fetch));
    rollout("restart").run();
    rollout("status --timeout 300s").run();
    let pods = format!("/api/v1/namespaces/{}/pods?labelSelector=selected", world.namespace);
    eventually("the old pods have gone", || such_that(kube::list(&pods).len(), |count| *count == 10));
    for log in loads.iter().map(|load| load.log()) {
        let (pages, failures): (Vec<_>, Vec<_>) = log.lines().partition(|line| line.starts_with("page"));
        assert!(failures.is_empty(), "{} of {} failed: {failures:?}", failures.len(), log.lines().count());
        assert!(
            std::collections::BTreeSet::from_iter(pages).len() > 10,
            "old and new pods have answered: {log}"
        );
    }
}

pub fn a_terminating_backend_keeps_its_connections_and_serves_while_it_is_the_last(world: &World) {
    let old = Server::start(world.pod("old").on(NODE2).until_finished());
    let new = world.server("new", NODE1);
    new.pod.select(false);
    let (web, (client, _)) = (world.service("web").create(), world.client("client", NODE2));
    client.await_meeting(&web.ips(), 80, &["old"]);
    let held = Vec::from_iter(web.ips().iter().map(|ip| client.hold("tcp", ip, 80)));

    old.pod.delete();
    let slices = format!("/apis/discovery.k8s.io/v1/namespaces/{}/endpointslices", world.namespace);
    eventually("it is listed as terminating", || {
        such_that(kube::list(&slices), |all| {
            all.iter().all(|it| it["endpoints"][0]["conditions"]["terminating"] == true)
        })
    });
    throughout(2, "the last backend serves", || {
        web.ips().iter().try_for_each(|ip| client.meets(ip, 80, &["old"]))
    });
    new.pod.select(true);
    client.await_meeting(&web.ips(), 80, &["new"]);
    held.iter().for_each(|held| held.assert_unbroken("old"));
    old.pod.finish();
}

pub fn backends_may_be_on_the_hosts_network_or_written_by_hand(world: &World) {
    let port = 7100 + u16::from(world.is_policed);
    let _on_host = Client::on(NODE1).serve("host", port);
    // Just after the deployment, the host's port may not be plugged yet.
    let own = eventually("the node has an address of each family", || {
        let links = NODE1.cmd("ip -j address show scope global").json();
        let all =
            links.as_array().into_iter().flatten().flat_map(|link| link["addr_info"].as_array()).flatten();
        let current = all.filter(|it| it["deprecated"].is_null()).filter_map(|it| it["local"].as_str());
        let own = [NODE1.address].into_iter().chain(current.filter(|ip| ip.starts_with("fd00:250:")));
        such_that(Vec::from_iter(own.map(String::from)), |own| own.len() >= families().len())
    });
    let own = Vec::from_iter(own.iter().map(String::as_str));
    world.admit(&Vec::from_iter(
        own.iter().copied().chain([kuryr_integration::env("CONTROL").as_str()]).map(block),
    ));
    let web = world.service("web").with("selector", Value::Null).create();
    world.set_endpoints(&web, port, &Vec::from_iter(own.iter().map(|ip| (*ip, json!({})))));
    let (near, far) = (world.client("near", NODE1).0, world.client("far", NODE2).0);
    for client in [&near, &far, &Client::on(NODE1), &Client::on(NODE2)] {
        client.await_meeting(&web.ips(), 80, &["host"]);
        client.reaches_api_server();
    }

    let server = world.server("a", NODE2);
    let ips = server.pod.ips();
    world.set_endpoints(&web, PORT, &Vec::from_iter(ips.iter().map(|ip| (ip.as_str(), json!({})))));
    near.await_meeting(&web.ips(), 80, &["a"]);
}
