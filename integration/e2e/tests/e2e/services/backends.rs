//! Which endpoints are members.

use kuryr_integration::{
    Json, Lab,
    client::Client,
    kube,
    node::{NODE1, NODE2},
    service,
    wait::{eventually, such_that},
};
use serde_json::json;

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn ready_backends_serve_and_terminating_ones_only_while_none_is_ready() {
        let lab = Lab::shared();
        let old = lab.pod("old").on(NODE1).until_finished().backend().create();
        let probe =
            json!({"httpGet": {"path": "/ready", "port": 7001}, "periodSeconds": 1, "failureThreshold": 2});
        let new = lab.pod("new").on(NODE2).backend().with_container("readinessProbe", probe).create();
        let web = lab.service("web").create();
        let all = lab.service("all").with("publishNotReadyAddresses", json!(true)).create();
        let client = Client::vm(&lab);
        let served_by = |backend: &str| {
            web.converges(&[&format!("TCP:80 {backend}")]);
            client.reaches(&web.ip, 80, &[backend]);
        };

        client.reaches(&all.ip, 80, &["new:7001", "old:7001"]);
        served_by("old:7001");
        all.delete();

        old.delete();
        let slices = format!(
            "/apis/discovery.k8s.io/v1/namespaces/{}/endpointslices?labelSelector=kubernetes.io/service-name=web",
            lab.namespace
        );
        eventually("the endpoint is terminating", || {
            such_that(kube::list(&slices), |slices| {
                let mut endpoints = slices.iter().flat_map(|slice| slice["endpoints"].items());
                endpoints.any(|endpoint| endpoint["conditions"]["terminating"] == true)
            })
        });
        service::sweep().unwrap();
        served_by("old:7001");

        new.exec("touch /www/7001/ready").run();
        served_by("new:7001");

        new.exec("rm /www/7001/ready").run();
        served_by("old:7001");

        old.finish();
        web.converges(&["TCP:80"]);
        client.fetch(&web.ip, 80).unwrap_err();
    }
}
