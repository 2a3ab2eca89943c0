//! The Amphora provider, with Octavia's worker and HAProxy.

use kuryr_integration::{
    Json, Lab,
    client::Client,
    command::cmd,
    env,
    node::{NODE1, NODE2},
    octavia::{self, Tree},
    service,
    wait::{check, eventually},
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
