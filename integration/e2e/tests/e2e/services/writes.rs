//! What lb writes, to Octavia and to Kubernetes, and how seldom.

use kuryr_integration::{
    Json, Lab,
    client::Client,
    env, kube,
    node::{NODE1, NODE2},
    octavia, pool,
    proxy::Call,
    service,
    wait::{eventually, such_that},
    web,
    workload::LB,
};
use serde_json::{Value, json};

/// Requests count, not versions: a write that changes nothing leaves the version as it was.
fn writes_to_kubernetes() -> [Option<f64>; 2] {
    let page = kube::metrics();
    ["kuryrloadbalancers", "services"].map(|resource| {
        web::metric(&page, "apiserver_request_total", |labels| {
            let has = |label: &str, value: &str| labels.contains(&format!(",{label}=\"{value}\""));
            has("resource", resource)
                && ["POST", "PUT", "PATCH", "APPLY"].iter().any(|verb| has("verb", verb))
        })
    })
}

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn a_service_costs_one_write_and_a_backend_one_for_each_pool() {
        let lab = Lab::exclusive();
        service::await_lb("ovn");
        let b = lab.backend("b", NODE2);
        b.select(false);
        let a = lab.backend("a", NODE1);
        let writes = lab.octavia().record_writes();
        let ports = json!([
            {"name": "web", "port": 80, "targetPort": 7001},
            {"name": "admin", "port": 81, "targetPort": 7002},
        ]);
        let (alone, both) =
            (["TCP:80 a:7001", "TCP:81 a:7002"], ["TCP:80 a:7001 b:7001", "TCP:81 a:7002 b:7002"]);
        let client = Client::vm(&lab);

        let web = lab.service("web").with("ports", ports).create();
        let tree = web.converges(&alone);
        client.reaches(&web.ip, 80, &["a:7001"]);
        assert!(writes().len() == 1 && writes()[0].creates_balancer(), "{:?}", writes());

        let balancer = octavia::get("loadbalancer", tree.id());
        assert_eq!(balancer["vip_address"], web.ip);
        assert!(balancer["tags"].items().contains(&json!(format!("kuryr-cluster={}", kube::cluster_id()))));
        let finalizers = |object: &Value| object["metadata"]["finalizers"].clone();
        assert_eq!(finalizers(&web.object()), Value::Null);
        let record = eventually("the record lists every part", || {
            such_that(web.record(), |record| {
                ["listeners", "pools", "members"]
                    .iter()
                    .all(|parts| record["status"][parts].items().len() == 2)
            })
        });
        assert_eq!(finalizers(&record), json!(["kuryr.openstack.org/kuryrloadbalancer-finalizers"]));
        let (spec, status) = (&record["spec"], &record["status"]);
        assert_eq!((spec["ip"].text(), spec["type"].text()), (web.ip.as_str(), "ClusterIP"));
        assert_eq!(spec["subnet_id"], env("LAB_SERVICE_SUBNET"));
        assert_eq!(spec["ports"][0]["targetPort"], "7001");
        assert_eq!(spec["endpointSlices"][0]["endpoints"][0]["addresses"], json!([a.ip()]));
        assert_eq!(status["loadbalancer"]["port_id"], balancer["vip_port_id"]);
        assert_eq!(status["members"][0]["ip"], a.ip());
        assert_eq!(web.member_addresses(), [a.ip()]);
        assert_eq!(web.summary().unwrap()["loadBalancerId"], tree.id());

        b.select(true);
        web.converges(&both);
        client.reaches(&web.ip, 81, &["a:7002", "b:7002"]);
        assert_eq!(writes().len(), 3, "{:?}", writes());

        b.select(false);
        web.converges(&alone);
        client.reaches(&web.ip, 81, &["a:7002"]);
        assert_eq!(writes().len(), 5, "{:?}", writes());

        web.remove();
        assert_eq!(writes().len(), 6, "{:?}", writes());
    }

    #[test]
    #[ignore = "needs the lab"]
    fn sweeps_and_a_restart_write_nothing_for_an_unchanged_service() {
        let lab = Lab::exclusive();
        service::await_lb("ovn");
        lab.backend("a", NODE1);
        let web = lab.service("web").public().create();
        web.await_published();
        let tree = web.converges(&["TCP:80 a:7001"]);
        let listener = octavia::get("listener", tree.listeners().next().unwrap()["id"].text());
        assert!(
            listener["timeout_client_data"].as_u64() > Some(0),
            "Octavia fills in no default: {listener}"
        );
        service::sweep().unwrap();
        pool::settle_with_pools(&lab);
        let before = writes_to_kubernetes();
        let (to_octavia, to_neutron) = (lab.octavia().record(), lab.neutron().record());
        assert!(before[0] > Some(0.0), "the API server counts no write to a record");

        service::sweep().unwrap();
        LB.restart();
        eventually("the new process serves the Service", || {
            such_that(web.summary()?, |summary| summary["loadBalancerId"] == tree.id())
        });
        service::sweep().unwrap();

        for calls in [to_octavia(), to_neutron()] {
            assert!(!calls.is_empty() && !calls.iter().any(Call::is_write), "{calls:?}");
        }
        assert_eq!(writes_to_kubernetes(), before);
    }

    #[test]
    #[ignore = "needs the lab"]
    fn a_service_without_a_selector_follows_its_slice_and_keeps_a_small_record_when_large() {
        let lab = Lab::exclusive();
        service::await_lb("ovn");
        let real = lab.backend("a", NODE1).ip();
        // No packet is sent while these are members.
        let mut addresses: Vec<_> = (1..=51).map(|n| format!("10.244.200.{n}")).collect();
        let small = lab.service("small").with("selector", Value::Null).create();
        small.set_endpoints(&[real], 7002);
        let large = lab.service("large").with("selector", Value::Null).create();
        let holds = |addresses: &[String]| {
            large.set_endpoints(addresses, 7001);
            large.converges(&[&format!("TCP:80{}", " large:7001".repeat(addresses.len()))]);
            let mut sorted = addresses.to_vec();
            sorted.sort();
            eventually("the record lists each address", || {
                such_that(large.member_addresses(), |now| *now == sorted)
            });
        };

        holds(&addresses);
        small.converges(&["TCP:80 small:7002"]);
        Client::vm(&lab).reaches(&small.ip, 80, &["a:7002"]);

        let writes = lab.octavia().record_writes();
        addresses.push("10.244.200.52".to_owned());
        holds(&addresses);
        addresses.remove(0);
        holds(&addresses);
        assert_eq!(writes().len(), 2, "{:?}", writes());

        let record = large.record();
        assert!(record["status"]["members"].items().is_empty(), "{record}");
        assert!(record["spec"]["endpointSlices"].items().is_empty(), "{record}");
        assert!(record.to_string().len() < 4096, "{record}");
    }
}
