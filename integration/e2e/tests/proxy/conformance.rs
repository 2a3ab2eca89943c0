//! What Kubernetes' conformance tests check of a pod network, as far as no other file here does.

use kuryr_integration::{
    client::Client,
    command::{cmd, kubectl},
    env, kube,
    node::{NODE1, NODE2},
    pod::HTTP_PORT,
    wait::{eventually, such_that},
};
use serde_json::{Value, json};

use crate::{
    node_ports::reachable,
    world::{PORT, PROTOCOLS, Sockets, World, ports},
};

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn a_service_changes_its_type_and_its_protocols() {
        let world = World::shared(false);
        let (_server, (client, _)) = (world.server("a", NODE1), world.client("client", NODE2));
        let by_name = json!({"type": "ExternalName", "externalName": "example.test"});
        let web = world.service("web").with("ipFamilyPolicy", Value::Null).with("ipFamilies", Value::Null);
        let web = web
            .with("type", by_name["type"].clone())
            .with("externalName", by_name["externalName"].clone())
            .create();
        let is_served = |protocol: &str, ip: &str, port: u16, wanted: bool| {
            eventually(&format!("{protocol} to {ip}:{port} is served: {wanted}"), || {
                such_that(client.ask(protocol, ip, port), |answer| answer.starts_with("a ") == wanted)
            });
        };
        for kind in ["ClusterIP", "NodePort"] {
            web.change(json!({"type": kind, "externalName": null}));
            let mut ways = vec![(web.ips().remove(0), 80)];
            ways.extend((kind == "NodePort").then(|| (NODE1.address.into(), web.node_port(0))));
            ways.iter().for_each(|(ip, port)| is_served("tcp", ip, *port, true));
            web.change(by_name.clone());
            ways.iter().for_each(|(ip, port)| is_served("tcp", ip, *port, false));
        }
        web.change(json!({"type": "ClusterIP", "externalName": null}));
        for (at, kept) in PROTOCOLS.into_iter().enumerate() {
            web.change(json!({"ports": [ports(json!(PORT))[at]]}));
            PROTOCOLS
                .into_iter()
                .for_each(|protocol| is_served(protocol, &web.ips()[0], 80, protocol == kept));
        }
    }

    #[test]
    #[ignore = "needs the lab"]
    fn each_port_has_its_own_backends_from_several_slices_or_from_mirrored_endpoints() {
        let world = World::shared(false);
        let (a, b) = (world.backend("a", NODE1).ip(), world.backend("b", NODE2).ip());
        let (client, _) = world.client("client", NODE2);
        let two = json!([{"name": "one", "port": 81}, {"name": "two", "port": 82}]);
        let web = world.service("web").with("selector", Value::Null).with("ports", two).create();
        let slices = format!("/apis/discovery.k8s.io/v1/namespaces/{}/endpointslices", world.namespace);
        for (name, ip, port, number) in
            [("x", &a, "one", 7001), ("y", &a, "two", 7002), ("z", &b, "two", 7003)]
        {
            let metadata = json!({"name": name, "labels": {"kubernetes.io/service-name": "web"}});
            let (ports, endpoints) = (json!([{"name": port, "port": number}]), json!([{"addresses": [ip]}]));
            kube::create(
                &slices,
                &json!({"metadata": metadata, "addressType": "IPv4", "ports": ports, "endpoints": endpoints}),
            );
        }
        client.reaches(&web.ip, 81, &["a:7001"]);
        client.reaches(&web.ip, 82, &["a:7002", "b:7003"]);

        kube::delete(&slices);
        let subsets = json!([{"addresses": [{"ip": b}], "ports": [{"name": "one", "port": 7002}]}]);
        let all = format!("/api/v1/namespaces/{}/endpoints", world.namespace);
        kube::create(&all, &json!({"metadata": {"name": "web"}, "subsets": subsets}));
        client.reaches(&web.ip, 81, &["b:7002"]);
        assert_eq!(client.ask("tcp", &web.ip, 82), "refused");
    }

    #[test]
    #[ignore = "needs the lab"]
    fn pods_nodes_and_the_api_servers_proxy_reach_pods() {
        let world = World::shared(false);
        let servers = [world.server("a", NODE1), world.server("b", NODE2)];
        for caller in [&servers[0].inside, &servers[1].inside, &Client::on(NODE1), &Client::on(NODE2)] {
            servers
                .iter()
                .for_each(|server| caller.await_meeting(&server.pod.ips(), PORT, &[&server.pod.name]));
        }
        // The lab's API server is on no node. This lends it node1's way to the pod, as if it ran there.
        reachable(NODE1);
        let route = format!("{} via {}", servers[0].pod.ip(), NODE1.address);
        let rule = format!("ip saddr {} ip daddr {} masquerade", env("CONTROL"), servers[0].pod.ip());
        NODE1
            .cmd("nft")
            .arg(format!(
                "table ip lab {{ chain out {{ type nat hook postrouting priority srcnat; {rule}; }}; }}"
            ))
            .run();
        cmd("ip route add").words(&route).run();
        world.defer(move || {
            cmd("ip route delete").words(&route).run();
            NODE1.cmd("nft delete table ip lab").run();
        });
        servers[1].pod.select(false);
        world.service("web").with("ports", json!([{"port": 80, "targetPort": HTTP_PORT}])).create();
        for target in [format!("pods/a:{HTTP_PORT}"), "services/web:80".into()] {
            let fetch = kubectl(&format!(
                "get --request-timeout 3s --raw /api/v1/namespaces/{}/{target}/proxy/",
                world.namespace
            ));
            eventually("the API server passes the request on", || {
                such_that(fetch.attempt()?, |page| page == "a")
            });
        }
    }
}
