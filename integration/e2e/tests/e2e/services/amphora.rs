//! The Amphora provider, with Octavia's worker and HAProxy.

use kuryr_integration::{
    Json, Lab,
    client::Client,
    command::cmd,
    doctor, env,
    node::{NODE1, NODE2},
    octavia::{self, Tree},
    service,
    wait::{check, eventually, within},
    workload::LB,
};
use serde_json::{Value, json};

const AMPHORA: &str = "kubernetes.endpoints_driver_octavia_provider=amphora";

fn pool(tree: &Tree) -> Value {
    octavia::get("pool", tree.pools().next().expect("a pool")["id"].text())
}

fn member_subnet(tree: &Tree) -> Value {
    octavia::members(pool(tree)["id"].text())[0]["subnet_id"].take()
}

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn under_the_name_amphorav2_a_failed_push_empties_no_pool_and_a_failed_amphora_is_failed_over() {
        let lab = Lab::exclusive();
        cmd("/lab/amphora").run();
        lab.retune("octavia", &["[api_settings]", "enabled_provider_drivers = ovn:OVN,amphorav2:Amphora"]);
        lab.defer(|| drop(service::await_lb("ovn")));
        lab.defer_standard_deployment();
        lab.deploy(&[AMPHORA]);
        lab.backend("a", NODE1);
        let others = ["b", "c"].map(|name| lab.backend(name, NODE2));
        let (vm, web) = (Client::vm(&lab), lab.service("web").create());
        let id = web.converges(&["TCP:80 a:7001 b:7001 c:7001"]).id().to_owned();
        assert_eq!(octavia::get("loadbalancer", &id)["provider"], "amphorav2");
        doctor::with("").find("provider", "Success", "VM(s)").unwrap();
        vm.reaches(&web.ip, 80, &["a:7001", "b:7001", "c:7001"]);

        let (stream, fault) = (vm.keep_connecting(&web.ip, 80), format!("/var/lib/octavia/fail-once-{id}"));
        // Two changes at once make a batch.
        let stopped = LB.stop(&lab);
        others.iter().for_each(|pod| pod.select(false));
        std::fs::write(&fault, "").unwrap();
        let writes = lab.octavia().record_writes();
        stopped.start();
        let kept = web.converges(&["TCP:80 a:7001"]).members().next().unwrap()["id"].text().to_owned();
        assert!(!std::path::Path::new(&fault).exists(), "no push has failed");
        assert!(!writes().iter().any(|it| it.method == "DELETE" && it.mentions(&kept)), "{:?}", writes());
        stream.assert_none_lost("the repair");

        // The lab has no health manager to say that it serves.
        octavia::set("load_balancer", &id, "provisioning_status = 'ERROR', operating_status = 'ONLINE'");
        service::sweep().unwrap();
        web.warns("KuryrLoadBalancerFailed", &[&id]);
        others[0].select(true);
        assert_eq!(within(180, "it has the new member", || web.has(&["TCP:80 a:7001 b:7001"])).id(), id);
        assert!(writes().iter().any(|call| call.writes_to("/failover")), "{:?}", writes());
        vm.reaches(&web.ip, 80, &["a:7001", "b:7001"]);
        web.remove();
    }

    /// One test, since each change of provider rebuilds the API server's load balancer.
    #[test]
    #[ignore = "needs the lab"]
    fn amphorae_carry_traffic_in_both_member_modes_with_timeouts_affinity_and_source_ranges() {
        let lab = Lab::exclusive();
        cmd("/lab/amphora").run();
        lab.defer(|| drop(service::await_lb("ovn")));
        lab.defer_standard_deployment();
        let defaults =
            ["octavia_defaults.timeout_member_data=80000", "octavia_defaults.health_monitors=true"];
        lab.deploy(&[AMPHORA, "octavia_defaults.member_mode=L3", defaults[0], defaults[1]]);
        lab.backend("a", NODE1);
        let b = lab.backend("b", NODE2);
        let (inside, outside) = (Client::vm(&lab), Client::outside());

        let routed = lab
            .service("routed")
            .public()
            .with("loadBalancerSourceRanges", json!([format!("{}/32", env("CONTROL"))]))
            .with("externalTrafficPolicy", json!("Local"))
            .annotated("timeout-client-data", "70000")
            .annotated("lb-algorithm", "LEAST_CONNECTIONS")
            .create();
        let address = routed.await_published();
        outside.fetch(&address, 80).expect("the first request succeeds");
        let tree = routed.converges(&["TCP:80 a:7001 b:7001"]);
        inside.reaches(&routed.ip, 80, &["a:7001", "b:7001"]);
        routed.warns("KuryrUnsupported", &["externalTrafficPolicy"]);
        let listener = octavia::get("listener", tree.listeners().next().unwrap()["id"].text());
        assert_eq!([&listener["timeout_client_data"], &listener["timeout_member_data"]], [70_000, 80_000]);
        let settings = pool(&tree);
        assert!(settings["lb_algorithm"] == "LEAST_CONNECTIONS" && settings["healthmonitor_id"].is_string());
        assert_eq!(member_subnet(&tree), env("LAB_SERVICE_SUBNET"));
        service::await_lb("amphora");
        inside.reaches_api_server();

        let writes = lab.octavia().record_writes();
        service::sweep().unwrap();
        b.select(false);
        routed.converges(&["TCP:80 a:7001"]);
        outside.reaches(&address, 80, &["a:7001"]);
        assert_eq!(writes().len(), 1, "{:?}", writes());

        routed.change(json!({"loadBalancerSourceRanges": ["203.0.113.0/24"]}));
        eventually("the control host is shut out, and the cluster is not", || {
            let reply = outside.fetch(&address, 80);
            check(reply.is_err(), reply)?;
            routed.tree()?;
            inside.fetch(&routed.ip, 80)
        });
        outside.fetch(&address, 80).unwrap_err();
        assert_eq!(routed.published(), Some(address));
        routed.remove();

        b.select(true);
        lab.deploy(&[AMPHORA, "octavia_defaults.member_mode=L2"]);
        let direct = lab.service("direct").with("sessionAffinity", json!("ClientIP")).create();
        let tree = direct.converges(&["TCP:80 a:7001 b:7001"]);
        assert_eq!(member_subnet(&tree), env("LAB_POD_SUBNET"));
        let answers = eventually("the Service answers", || inside.answers(&direct.ip, 80));
        assert_eq!(answers.len(), 1, "{answers:?}");
    }
}
