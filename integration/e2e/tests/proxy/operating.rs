//! The proxy under stress, without its services, and as an operator sees it.

use kuryr_integration::{
    Json, Lab,
    client::Client,
    command::kuryr,
    kube,
    node::{NODE1, NODE2, Node},
    parse,
    service::Service,
    wait::{eventually, such_that, within},
    web,
    workload::{AGENT, LB, WATCHER, Workload, grpcurl},
};
use serde_json::{Value, json};

use crate::{
    node_ports::reachable,
    world::{PORT, Sockets, World, block, forwarding_addresses},
};

pub fn table_of(node: Node, service: &Service) -> Value {
    let request = json!({"namespace": service.namespace, "name": service.name});
    parse(&grpcurl(node, AGENT.component, &format!("-d {request}")).arg("kuryr.v1.Agent/ListTable").run())
}

fn metric(node: Node, name: &str, label: &str) -> f64 {
    let (_, page) = web::get(node.address, AGENT.metrics_port, "/metrics").unwrap();
    web::metric(&page, name, |labels| labels.contains(label)).unwrap_or_else(|| panic!("no {name} in {page}"))
}

#[test]
#[ignore = "needs the lab"]
fn the_table_can_be_read_and_a_service_past_the_limit_stalls_only_itself() {
    let world = World::shared(false);
    let (server, (client, _)) = (world.server("a", NODE1), world.client("client", NODE2));
    let many =
        |count: u16| Value::from_iter((1..=count).map(|n| json!({"name": format!("p{n}"), "port": n})));
    let huge = world.service("huge").with("selector", Value::Null).with("ports", many(100)).create();
    let endpoints = (0..700).map(|n| json!({"addresses": [format!("10.200.{}.{}", n / 200, 1 + n % 200)]}));
    let metadata = json!({"name": "huge", "labels": {"kubernetes.io/service-name": "huge"}});
    kube::create(
        &format!("/apis/discovery.k8s.io/v1/namespaces/{}/endpointslices", world.namespace),
        &json!({"metadata": metadata, "addressType": "IPv4", "ports": many(100), "endpoints": Value::from_iter(endpoints)}),
    );
    huge.warns("KuryrServiceNotServed", &["70000", "the limit is 65536"]);
    let (web, empty) =
        (world.service("web").create(), world.service("empty").with("selector", Value::Null).create());
    client.await_meeting(&web.ips(), 80, &["a"]);

    let first = &table_of(NODE2, &web)["frontends"][0];
    let (frontend, backend) = (format!("{}:80", web.ip), format!("{}:{PORT}", server.pod.ip()));
    assert_eq!((first["address"].text(), &first["backends"]), (frontend.as_str(), &json!([backend])));
    let described = kuryr(&format!("describe service {} --node {}", web.key(), NODE2.name)).run();
    assert!(described.lines().any(|line| line.contains(&frontend) && line.contains(&backend)), "{described}");
    assert!(kuryr("describe service").arg(huge.key()).run().contains("the limit is 65536"));

    let refused = || metric(NODE2, "kuryr_proxy_refused_total", "no_backend");
    let before = refused();
    client.await_meeting(&empty.ips(), 80, &["refused"]);
    assert!(refused() >= before + 60.0);
    for name in ["frontends", "backends", "flows", "lag_seconds_count"] {
        assert!(metric(NODE2, &format!("kuryr_proxy_{name}"), "") >= 2.0, "{name}");
    }
}

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn a_pod_that_opens_a_million_flows_costs_no_other_a_connection() {
        let world = World::new(Lab::exclusive(), true);
        let (_server, (client, _)) = (world.server("a", NODE1), world.client("client", NODE1));
        let (greedy, web) = (world.client("greedy", NODE1).0, world.service("web").create());
        // Its backends are closed to the pod, so that the switch has nothing to do but drop.
        let ports = Value::from_iter(
            (1..=16).map(|n| json!({"name": format!("p{n}"), "protocol": "UDP", "port": n})),
        );
        let sink = world.service("sink").with("selector", Value::Null).with("ports", ports.clone()).create();
        let metadata = json!({"name": "sink", "labels": {"kubernetes.io/service-name": "sink"}});
        kube::create(
            &format!("/apis/discovery.k8s.io/v1/namespaces/{}/endpointslices", world.namespace),
            &json!({"metadata": metadata, "addressType": "IPv4", "ports": ports.clone(), "endpoints": [{"addresses": ["10.244.255.254"]}]}),
        );
        eventually("the node has the sink", || {
            such_that(table_of(NODE1, &sink), |it| it["frontends"][0]["backends"].is_array())
        });
        client.await_meeting(&web.ips(), 80, &["a"]);
        greedy.await_meeting(&web.ips(), 80, &["a"]);
        let held = Vec::from_iter(
            web.ips().iter().flat_map(|ip| [&client, &greedy].map(|it| it.hold("tcp", ip, 80))),
        );

        let full = || metric(NODE1, "kuryr_proxy_refused_total", "table_full");
        let before = full();
        greedy.sockets(&format!("flood {} 1 1000000", sink.ip)).run();
        assert!(full() - before > 500_000.0 && metric(NODE1, "kuryr_proxy_flows", "") > 100_000.0);
        assert_eq!(greedy.ask("tcp", &web.ip, 80), "refused");
        web.ips().iter().for_each(|ip| client.meets(ip, 80, &["a"]).unwrap());
        held.iter().for_each(|held| held.assert_unbroken("a"));
        // Its own tries clear away what has expired.
        greedy.await_meeting(&web.ips(), 80, &["a"]);
    }

    #[test]
    #[ignore = "needs the lab"]
    fn connections_last_and_new_ones_work_while_the_agent_the_watcher_and_lb_are_down() {
        let world = World::new(Lab::exclusive(), true);
        world.admit(&Vec::from_iter(forwarding_addresses(NODE1).iter().map(|ip| block(ip))));
        let (_server, (client, _)) = (world.server("a", NODE1), world.client("client", NODE1));
        let (web, gone) =
            (world.service("web").with("type", json!("NodePort")).create(), world.service("gone").create());
        let ways = [
            (client, web.ips(), 80),
            (Client::on(NODE1), web.ips(), 80),
            (Client::outside(), reachable(NODE1), web.node_port(0)),
        ];
        let mut held = Vec::new();
        for (caller, ips, port) in &ways {
            caller.await_meeting(ips, *port, &["a"]);
            held.extend(ips.iter().map(|ip| caller.hold("tcp", ip, *port)));
        }
        let all_is_well = || {
            ways.iter().for_each(|(caller, ips, port)| {
                ips.iter().for_each(|ip| caller.meets(ip, *port, &["a"]).unwrap())
            });
            held.iter().for_each(|held| held.assert_unbroken("a"));
        };
        let (client, calls) = (&ways[0].0, ways[0].0.keep_connecting(&web.ip, 80));
        let program =
            || client.cmd("tc -j filter show dev eth0 egress").json()[1]["options"]["prog"]["id"].take();
        let first = program();
        assert!(first.is_number());

        Workload::kill(&AGENT.pod_on(NODE1));
        all_is_well();
        let (agent, watcher) = (AGENT.stop(&world), WATCHER.stop(&world));
        all_is_well();
        gone.delete();
        let late = world.service("late").create();
        watcher.start();
        let _lb = LB.stop(&world);
        agent.start();
        client.await_meeting(&late.ips(), 80, &["a"]);
        assert_eq!(client.ask("tcp", &gone.ip, 80), "silence");
        eventually("the new agent has put its program in place", || {
            such_that(program(), |now| *now != first)
        });
        all_is_well();
        calls.assert_none_lost("the outages");
    }

    #[test]
    #[ignore = "needs the lab"]
    fn beside_kube_proxy_services_answer_and_outsiders_do_not_pass_for_the_node() {
        let world = World::new(Lab::exclusive(), true);
        let (_server, (client, _)) = (world.server("a", NODE1), world.client("client", NODE1));
        let (web, addresses) =
            (world.service("web").with("type", json!("NodePort")).create(), reachable(NODE1));
        world.defer(|| {
            drop(NODE1.script("nft delete table ip kube-proxy; nft delete table ip6 kube-proxy").outcome())
        });
        // The limits of connection tracking are the host's.
        let flags = "--proxy-mode nftables --conntrack-max-per-core 0 --oom-score-adj 0 --kubeconfig";
        let _proxy = NODE1.cmd("kube-proxy").words(flags).arg(kuryr_integration::env("KUBECONFIG")).spawn();
        let backend = format!("{}/web/tcp/tcp__", world.namespace);
        eventually("kube-proxy has the backend", || {
            such_that(NODE1.cmd("nft list table ip kube-proxy").attempt()?, |rules| rules.contains(&backend))
        });
        for caller in [&client, &Client::on(NODE1)] {
            caller.await_meeting(&web.ips(), 80, &["a"]);
            caller.await_meeting(&addresses, web.node_port(0), &["a"]);
        }
        Client::outside().await_meeting(&addresses, web.node_port(0), &["silence"]);
        world.admit(&Vec::from_iter(forwarding_addresses(NODE1).iter().map(|ip| block(ip))));
        Client::outside().await_meeting(&addresses, web.node_port(0), &["a"]);
    }

    #[test]
    #[ignore = "needs the lab"]
    fn without_translation_load_balancers_serve_and_running_pods_get_it_back_with_no_connection_lost() {
        let world = World::new(Lab::exclusive(), false);
        let (_server, (client, _)) = (world.server("a", NODE1), world.client("client", NODE1));
        let balanced =
            world.service("balanced").annotated("load-balancer", "true").with("type", json!("NodePort"));
        let (balanced, bare) = (balanced.create(), world.service("bare").create());
        client.await_meeting(&bare.ips(), 80, &["a"]);

        world.deploy(&["cni_daemon.translate_services=false"]);
        let node = Client::on(NODE1);
        for (place, link) in [(&client, "eth0"), (&node, "kuryr0")] {
            for hook in ["ingress", "egress"] {
                assert_eq!(place.cmd(&format!("tc filter show dev {link} {hook}")).run(), "");
            }
        }
        assert!(NODE1.cmd("test -e /run/kuryr/agent/bpf").attempt().is_err());
        assert_eq!(NODE1.cmd("ip route show proto 75").run(), "");
        assert!(!client.ask("tcp", &bare.ip, 80).starts_with("a "));
        let ways = [
            (&client, balanced.ip.clone(), 80),
            (&Client::outside(), reachable(NODE1).remove(0), balanced.node_port(0)),
        ];
        let held = ways.each_ref().map(|(caller, ip, port)| {
            within(120, "the load balancer serves", || caller.meets(ip, *port, &["a"]));
            caller.hold("tcp", ip, *port)
        });

        world.deploy(&[]);
        client.await_meeting(&bare.ips(), 80, &["a"]);
        held.iter().for_each(|held| held.assert_unbroken("a"));
    }
}
