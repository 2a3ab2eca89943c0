//! The component `monitoring` under a real Prometheus, and traces at a real receiver.

use std::fs;

use kuryr_integration::{
    Json, Lab,
    command::{cmd, kubectl},
    env, kube,
    node::NODE1,
    parse,
    wait::{Seen, check, eventually, such_that, within},
    workload::LB,
};
use serde_json::Value;

const ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

fn query(expression: &str) -> Seen<Vec<Value>> {
    let request = cmd("curl -sS --fail-with-body localhost:9090/api/v1/query --data-urlencode");
    Ok(parse(&request.arg(format!("query={expression}")).attempt()?)["data"]["result"].items().to_vec())
}

fn file(map: &str, name: &str) -> String {
    kube::get(&format!("/api/v1/namespaces/kube-system/configmaps/{map}"))["data"][name].text().to_owned()
}

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn every_query_of_the_dashboard_has_data_an_alert_begins_and_a_trace_arrives() {
        let control = env("CONTROL");
        let receiver = cmd(&format!(
        "env LD_LIBRARY_PATH=/opt/observers/lib /opt/observers/bin/rotel-agent start --otlp-grpc-endpoint {control}:24317
         --exporter blackhole --debug-log traces --debug-log-verbosity detailed"
    ))
    .spawn();
        let lab =
            Lab::with_settings(&["+monitoring", &format!("tracing.otlp_endpoint=http://{control}:24317")]);
        // It finds the cluster as it would from a pod.
        fs::create_dir_all(ACCOUNT).unwrap();
        fs::copy(kube::CA_FILE, format!("{ACCOUNT}/ca.crt")).unwrap();
        fs::write(format!("{ACCOUNT}/token"), kubectl("create token -n kube-system kuryr-watcher").run())
            .unwrap();
        let dir = tempfile::tempdir().unwrap();
        let own = "global: {scrape_interval: 2s, evaluation_interval: 2s}\nrule_files: [alerts.yaml]\n";
        fs::write(dir.path().join("alerts.yaml"), file("kuryr-prometheus", "alerts.yaml")).unwrap();
        fs::write(dir.path().join("config.yaml"), own.to_owned() + &file("kuryr-prometheus", "scrape.yaml"))
            .unwrap();
        let _prometheus = cmd(&format!(
            "env KUBERNETES_SERVICE_HOST={control} KUBERNETES_SERVICE_PORT=6443 /opt/observers/bin/prometheus
         --config.file {0}/config.yaml --storage.tsdb.path {0}/data --web.listen-address 127.0.0.1:9090",
            dir.path().display()
        ))
        .spawn();
        eventually("four services and two agents answer", || {
            such_that(query("up == 1")?, |up| up.len() == 6)
        });
        // A rate needs a sample from before.
        let [_, pod] = ["first", "second"].map(|name| lab.backend(name, NODE1));

        let dashboard = parse(&file("kuryr-dashboard", "kuryr.json"));
        let targets =
            Vec::from_iter(dashboard["panels"].items().iter().flat_map(|panel| panel["targets"].items()));
        assert!(targets.len() > 15);
        for expression in targets.iter().map(|target| target["expr"].text().replace("$__rate_interval", "5m"))
        {
            let has_value = |series: &Vec<Value>| series.iter().any(|it| it["value"][1] != "NaN");
            eventually(&format!("{expression} has data"), || such_that(query(&expression)?, has_value));
        }
        let alerts = || {
            query("ALERTS").map(|all| Vec::from_iter(all.iter().map(|it| it["metric"]["alertname"].clone())))
        };
        eventually("nothing is amiss", || such_that(alerts()?, Vec::is_empty));
        let rules = cmd("curl -fsS localhost:9090/api/v1/rules").json();
        such_that(rules["data"]["groups"][0]["rules"].items(), |rules| {
            !rules.is_empty() && rules.iter().all(|rule| rule["health"] == "ok")
        })
        .unwrap();
        let lb = LB.stop(&lab);
        within(120, "an alert begins", || {
            such_that(alerts()?, |all| all.iter().any(|it| it == "KuryrServiceDown"))
        });
        lb.start();

        eventually("the receiver has the pod's trace", || {
            let log = receiver.log();
            let has_all = ["kuryr-watcher", "kuryr-ipam-port", "kuryr-agent", "kuryr-cni"]
                .iter()
                .all(|it| log.contains(it));
            check(has_all && log.contains(&pod.uid.replace('-', "")), log.len())
        });
    }
}
