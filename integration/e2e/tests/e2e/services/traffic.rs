//! Each kind of Service and port, with packets.

use std::{collections::BTreeSet, io::Write};

use kuryr_integration::{
    Lab,
    client::Client,
    node::{NODE1, NODE2},
    octavia,
    service::{self, Service},
    wait::{check, eventually, such_that, within},
};
use serde_json::{Value, json};
use tempfile::NamedTempFile;

/// An SCTP packet with one INIT chunk (RFC 9260), for kernels that have no SCTP sockets.
fn sctp_init(port: u16) -> Vec<u8> {
    let header = [&40_000u16.to_be_bytes()[..], &port.to_be_bytes(), &[0; 8]].concat();
    // Type, flags and length; initiate tag; window; one stream each way; first sequence number.
    let chunk = [[1, 0, 0, 20], [0, 0, 0, 1], [0, 1, 0, 0], [0, 1, 0, 1], [0, 0, 0, 1]].concat();
    let mut packet = [header, chunk].concat();
    let crc32c = !packet.iter().fold(!0u32, |crc, &byte| {
        (0..8).fold(crc ^ u32::from(byte), |crc, _| (crc >> 1) ^ ((crc & 1) * 0x82f6_3b78))
    });
    packet[8..12].copy_from_slice(&crc32c.to_le_bytes());
    packet
}

#[test]
#[ignore = "needs the lab"]
fn a_pod_and_a_vm_reach_the_api_server_by_its_cluster_ip() {
    let lab = Lab::shared();
    service::await_lb("ovn");

    Client::inside(&lab.start("client", NODE2)).reaches_api_server();
    Client::vm(&lab).reaches_api_server();

    let metadata = Service::api_server().object()["metadata"].take();
    assert!(metadata["finalizers"].is_null(), "{metadata}");
}

#[test]
#[ignore = "needs the lab"]
fn a_node_port_service_has_its_load_balancer_and_events_name_what_the_provider_lacks() {
    let lab = Lab::shared();
    lab.backend("a", NODE1);
    let web = lab
        .service("web")
        .with("type", json!("NodePort"))
        .annotated("lb-algorithm", "LEAST_CONNECTIONS")
        .annotated("timeout-client-data", "70000")
        .annotated("timeout-member-data", "soon")
        .create();

    web.converges(&["TCP:80 a:7001"]);
    Client::vm(&lab).reaches(&web.ip, 80, &["a:7001"]);
    web.warns("KuryrUnsupported", &["algorithm", "timeout"]);
    web.warns("KuryrInvalidAnnotation", &["openstack.org/kuryr-timeout-member-data"]);
}

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn tcp_udp_and_sctp_reach_their_target_ports_also_from_the_backend_itself() {
        let lab = Lab::shared();
        // The same name means another number in each pod.
        let [a, b] = [("a", NODE1, 7002), ("b", NODE2, 7003)].map(|(name, node, number)| {
            let ports = json!([{"name": "admin", "containerPort": number}]);
            lab.pod(name).on(node).backend().with_container("ports", ports).create()
        });
        let (client, vm) = (Client::inside(&lab.start("client", NODE2)), Client::vm(&lab));
        let ports = json!([
            {"name": "web", "port": 80, "targetPort": 7001},
            {"name": "admin", "port": 81, "targetPort": "admin"},
            {"name": "udp", "port": 80, "targetPort": 7004, "protocol": "UDP"},
            {"name": "sctp", "port": 90, "targetPort": 7005, "protocol": "SCTP"},
        ]);
        let web = lab.service("web").with("ports", ports).create();
        web.converges(&[
            "SCTP:90 a:7005 b:7005",
            "TCP:80 a:7001 b:7001",
            "TCP:81 a:7002 b:7003",
            "UDP:80 a:7004 b:7004",
        ]);
        let backends = [&a, &b].map(|pod| (pod, Client::inside(pod)));

        for from in [&vm, &client, &Client::on(NODE1), &backends[0].1] {
            from.reaches(&web.ip, 80, &["a:7001", "b:7001"]);
        }
        vm.reaches(&web.ip, 81, &["a:7002", "b:7003"]);

        let _servers = backends.each_ref().map(|(pod, inside)| {
            inside
                .cmd("socat UDP4-RECVFROM:7004,fork")
                .arg(format!("SYSTEM:read x; echo {}", pod.name))
                .spawn()
        });
        let mut answers = BTreeSet::new();
        eventually("both backends answer over UDP", || {
            answers.insert(vm.cmd(&format!("socat - UDP4:{}:80", web.ip)).input("hello\n").attempt()?);
            check(answers.contains("a") && answers.contains("b"), &answers)
        });

        // No node translates SCTP, so a pod's goes through Octavia too.
        let mut init = NamedTempFile::new().unwrap();
        init.write_all(&sctp_init(90)).unwrap();
        let captures = backends.each_ref().map(|(pod, inside)| {
            let capture = inside.cmd("tcpdump -l -n -Z root --immediate-mode -i eth0 sctp").spawn();
            (format!("> {}.7005: sctp (1) [INIT]", pod.ip()), capture)
        });
        eventually("the INIT arrives at a backend's address and target port", || {
            client.cmd(&format!("socat -u OPEN:{} IP4-SENDTO:{}:132", init.path().display(), web.ip)).run();
            let logs = captures.each_ref().map(|(line, capture)| (line, capture.log()));
            check(logs.iter().any(|(line, log)| log.contains(*line)), logs)
        });
    }

    #[test]
    #[ignore = "needs the lab"]
    fn each_port_reaches_its_own_backends_after_one_edit_of_three_ports() {
        let lab = Lab::shared();
        lab.backend("a", NODE1);
        let port =
            |name: &str, port: u16, target: u16| json!({"name": name, "port": port, "targetPort": target});
        let ports = json!([port("first", 81, 7001), port("second", 82, 7002), port("third", 83, 7003)]);
        let web = lab.service("web").with("ports", ports).create();
        let before = web.converges(&["TCP:81 a:7001", "TCP:82 a:7002", "TCP:83 a:7003"]);

        // The second takes the number that the first gives up.
        web.change(json!({"ports": [port("second", 81, 7002), port("third", 83, 7001)]}));

        let after = web.converges(&["TCP:81 a:7002", "TCP:83 a:7001"]);
        assert_eq!(after.id(), before.id());
        eventually("no pool outlives its listener", || {
            let pools = octavia::get("loadbalancer", after.id())["pools"].take();
            such_that(pools, |pools| pools.as_array().map(Vec::len) == Some(2))
        });
        let client = Client::vm(&lab);
        client.reaches(&web.ip, 81, &["a:7002"]);
        client.reaches(&web.ip, 83, &["a:7001"]);
        client.fetch(&web.ip, 82).unwrap_err();
    }

    #[test]
    #[ignore = "needs the lab"]
    fn host_network_backends_serve_and_services_without_a_cluster_ip_get_nothing() {
        let lab = Lab::shared();
        lab.pod("host").on(NODE2).host_network().backend().create();
        let headless = lab.service("headless").with("clusterIP", json!("None")).create();
        let alias = lab.service("alias").with("type", json!("ExternalName"));
        let alias = alias.with("externalName", json!("example.test")).with("selector", Value::Null).create();
        let web = lab.service("web").create();

        web.converges(&["TCP:80 host:7001"]);
        Client::vm(&lab).reaches(&web.ip, 80, &["host:7001"]);

        service::sweep().unwrap();
        for service in [headless, alias] {
            assert_eq!(octavia::balancers(&format!("name={}", service.key())), [Value::Null; 0]);
            assert_eq!(service.record(), Value::Null);
            assert_eq!(service.object()["metadata"]["finalizers"], Value::Null);
        }
    }

    #[test]
    #[ignore = "needs the lab"]
    fn session_affinity_keeps_a_client_on_one_backend_until_it_is_turned_off() {
        let lab = Lab::shared();
        lab.backend("a", NODE1);
        lab.backend("b", NODE2);
        let web = lab.service("web").with("sessionAffinity", json!("ClientIP")).create();
        let client = Client::vm(&lab);
        web.converges(&["TCP:80 a:7001 b:7001"]);

        // The switch takes a moment to learn the choice that the first connection makes.
        let chosen = eventually("one backend gets every connection", || {
            such_that(client.answers(&web.ip, 80)?, |answers| answers.len() == 1)
        });
        assert_eq!(client.answers(&web.ip, 80).unwrap(), chosen);

        web.change(json!({"sessionAffinity": "None", "sessionAffinityConfig": null}));
        client.reaches(&web.ip, 80, &["a:7001", "b:7001"]);
    }

    #[test]
    #[ignore = "needs the lab"]
    fn a_health_monitor_takes_out_a_backend_that_is_ready_but_does_not_listen() {
        let lab = Lab::shared();
        lab.backend("a", NODE1);
        lab.start("deaf", NODE2).select(true);
        let web = lab.service("web").annotated("health-monitor", "true").create();
        web.converges(&["TCP:80 a:7001 deaf:7001"]);

        let client = Client::vm(&lab);
        within(90, "no connection goes to the deaf backend", || {
            such_that(client.answers(&web.ip, 80)?, |answers| answers.iter().eq(["a:7001"]))
        });
        web.has(&["TCP:80 a:7001 deaf:7001"]).unwrap();
    }
}
