//! Which backend a connection gets, and which addresses a Service gets.

use std::collections::BTreeSet;

use kuryr_integration::{
    Json,
    command::kubectl,
    kube,
    node::{NODE1, NODE2},
    wait::{eventually, such_that, throughout},
};
use serde_json::{Value, json};

use crate::world::{PORT, PROTOCOLS, Sockets, World, families, ports};

open_and_under_policy!(
    affinity_lasts_until_its_timeout_and_through_an_edit_of_the_ports: slow,
    traffic_policies_and_hints_narrow_the_backends: slow_under_policy,
    a_service_is_served_on_its_outer_addresses_where_that_is_allowed: slow_under_policy,
    a_further_service_cidr_is_served_and_another_proxys_service_is_not: slow,
);

pub fn affinity_lasts_until_its_timeout_and_through_an_edit_of_the_ports(world: &World) {
    let servers = [world.server("a", NODE2), world.server("b", NODE2)];
    let (web, (client, _)) = (world.service("web").create(), world.client("client", NODE2));
    client.await_meeting(&web.ips(), 80, &["a", "b"]);
    let met = |protocol: &str, ip: &str| {
        let answers = client.sockets(&format!("ask {protocol} {ip} 80 30 1 0")).run();
        BTreeSet::from_iter(answers.lines().map(|line| line.split(' ').next().unwrap_or_default().to_owned()))
    };
    let stick = |seconds| json!({"sessionAffinity": "ClientIP", "sessionAffinityConfig": {"clientIP": {"timeoutSeconds": seconds}}});
    web.change(stick(600));
    let ways =
        Vec::from_iter(web.ips().into_iter().flat_map(|ip| PROTOCOLS.map(|protocol| (protocol, ip.clone()))));
    let all = || Vec::from_iter(ways.iter().map(|(protocol, ip)| met(protocol, ip)));
    let chosen = eventually("each way has one backend", || {
        such_that(all(), |all| all.iter().all(|met| met.len() == 1))
    });

    let name = chosen[0].first().unwrap();
    let (calls, held) = (client.keep_connecting(&web.ip, 80), client.hold("tcp", &web.ip, 80));
    let mut more = ports(json!(PORT));
    more.as_array_mut().unwrap().push(json!({"name": "more", "port": 81, "targetPort": PORT}));
    web.change(json!({"ports": more}));
    eventually("the new port answers", || such_that(client.ask("tcp", &web.ip, 81), |it| it.contains(' ')));
    calls.assert_none_lost("an edit of the ports");
    held.assert_unbroken(name);
    assert_eq!(all(), chosen);
    drop(calls);

    let (stuck, other): (Vec<_>, Vec<_>) = servers.iter().partition(|server| server.pod.name == *name);
    stuck[0].pod.select(false);
    client.await_meeting(&web.ips(), 80, &[&other[0].pod.name]);
    stuck[0].pod.select(true);
    throughout(2, "the client stays", || client.meets(&web.ip, 80, &[&other[0].pod.name]));
    web.change(stick(1));
    let mut waiting = ways.clone();
    eventually("each way has met the other backend after a pause", || {
        std::thread::sleep(std::time::Duration::from_secs(2));
        waiting.retain(|(protocol, ip)| !client.ask(protocol, ip, 80).starts_with(name.as_str()));
        such_that(waiting.len(), |left| *left == 0)
    });
    web.change(json!({"sessionAffinity": "None", "sessionAffinityConfig": null}));
    client.await_meeting(&web.ips(), 80, &["a", "b"]);
}

pub fn traffic_policies_and_hints_narrow_the_backends(world: &World) {
    let (a, b) = (world.server("a", NODE1), world.server("b", NODE2));
    let (web, (client, _)) = (world.service("web").create(), world.client("client", NODE2));
    client.await_meeting(&web.ips(), 80, &["a", "b"]);
    web.change(json!({"trafficDistribution": "PreferSameNode"}));
    client.await_meeting(&web.ips(), 80, &["b"]);
    b.pod.select(false);
    client.await_meeting(&web.ips(), 80, &["a"]);
    web.change(json!({"trafficDistribution": null, "internalTrafficPolicy": "Local"}));
    client.await_meeting(&web.ips(), 80, &["refused"]);
    a.inside.await_meeting(&web.ips(), 80, &["a"]);

    // Nothing else in the lab heeds zones, so the label can stay.
    kube::patch(&NODE2.path(), &json!({"metadata": {"labels": {"topology.kubernetes.io/zone": "east"}}}));
    let hinted = world.service("hinted").with("selector", Value::Null).create();
    let (of_a, of_b) = (a.pod.ips(), b.pod.ips());
    for (zones, wanted) in [(["east", "west"], &["a"][..]), (["north", "west"], &["a", "b"])] {
        let hint = |zone| json!({"hints": {"forZones": [{"name": zone}]}});
        let endpoints = [&of_a, &of_b]
            .into_iter()
            .zip(zones)
            .flat_map(|(ips, zone)| ips.iter().map(move |ip| (ip.as_str(), hint(zone))));
        world.set_endpoints(&hinted, PORT, &Vec::from_iter(endpoints));
        client.await_meeting(&hinted.ips(), 80, wanted);
    }
}

pub fn a_service_is_served_on_its_outer_addresses_where_that_is_allowed(world: &World) {
    let (server, (client, own)) = (world.server("a", NODE1), world.client("client", NODE2));
    let last = 1 + u8::from(world.is_policed);
    let pair = |v4: &str, v6: &str| {
        Vec::from_iter([format!("{v4}.{last}"), format!("{v6}::{last}")].into_iter().take(families().len()))
    };
    let (allowed, forbidden) = (pair("198.51.100", "2001:db8:1"), pair("203.0.113", "2001:db8:2"));
    let balancer = pair("192.0.2", "2001:db8:3");
    let web = world.service("web").public().with("loadBalancerClass", json!("lab.test/other"));
    let web = web.with("externalIPs", json!([allowed.clone(), forbidden.clone()].concat())).create();
    let ingress = Value::from_iter(balancer.iter().map(|ip| json!({"ip": ip})));
    let status = json!({"status": {"loadBalancer": {"ingress": ingress}}});
    kubectl("patch service web --subresource status -n").arg(&world.namespace).arg("-p").arg(status).run();

    for caller in [&client, &server.inside] {
        caller.await_meeting(&[allowed.clone(), balancer.clone()].concat(), 80, &["a"]);
    }
    assert_eq!(client.answer(0, "tcp", &balancer[0], 80, 1), format!("a {}", own[0]));
    web.warns("KuryrServiceNotServed", &[&forbidden[0], "external_ip_ranges"]);
    let table = crate::operating::table_of(NODE2, &web);
    let addresses = Vec::from_iter(table["frontends"].items().iter().map(|it| it["address"].text()));
    assert!(addresses.contains(&format!("{}:80", allowed[0]).as_str()), "{addresses:?}");
    assert!(
        forbidden.iter().all(|ip| addresses.iter().all(|address| !address.contains(ip))),
        "{addresses:?}"
    );
}

pub fn a_further_service_cidr_is_served_and_another_proxys_service_is_not(world: &World) {
    let (_server, (client, _)) = (world.server("a", NODE2), world.client("client", NODE1));
    let n = 8 + u8::from(world.is_policed);
    let ips =
        Vec::from_iter([format!("10.9{n}.0.9"), format!("fd00:9{n}::9")].into_iter().take(families().len()));
    let all = "/apis/networking.k8s.io/v1/servicecidrs";
    let cidrs = [format!("10.9{n}.0.0/24"), format!("fd00:9{n}::/120")];
    kube::create(all, &json!({"metadata": {"name": world.namespace}, "spec": {"cidrs": cidrs}}));
    let path = format!("{all}/{}", world.namespace);
    eventually("the range is ready", || such_that(kube::get(&path), kube::is_ready));
    world.defer(move || kube::delete(&path));
    let web = world.service("web").with("clusterIP", json!(ips[0])).with("clusterIPs", json!(ips)).create();
    let node = kuryr_integration::client::Client::on(NODE2);
    for caller in [&client, &node] {
        caller.await_meeting(&ips, 80, &["a"]);
    }

    let leave_to = |proxy: Option<&str>| {
        web.change_metadata(json!({"labels": {"service.kubernetes.io/service-proxy-name": proxy}}))
    };
    leave_to(Some("other"));
    for ip in &ips {
        eventually("it is left alone", || {
            such_that(client.ask("tcp", ip, 80), |it| !it.starts_with("a ") && it != "refused")
        });
    }
    leave_to(None);
    client.await_meeting(&ips, 80, &["a"]);
}
