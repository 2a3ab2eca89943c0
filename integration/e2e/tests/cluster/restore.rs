//! A restore of etcd under running nodes.

use kuryr_integration::{
    Lab,
    client::Client,
    command::cmd,
    kube,
    node::{NODE1, NODE2},
    pod::Pod,
    wait::{such_that, within},
};
use serde_json::{Value, json};

fn admitting(app: &str) -> Value {
    let from = json!([{"podSelector": {"matchLabels": {"app": app}}}]);
    json!({"podSelector": {"matchLabels": {"app": "db"}}, "policyTypes": ["Ingress"], "ingress": [{"from": from}]})
}

mod slow {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn a_policy_a_service_and_a_new_pod_take_effect_within_a_minute_of_a_restore_with_no_restart() {
        let lab = Lab::exclusive();
        let home = lab.home();
        let start = |app: &str, node| home.pod(app).backend().labelled("app", app).on(node).create();
        // The stream stays on one worker: in the lab, a new link can cost a packet that is in the tunnel.
        let [db, old, new] =
            [("db", NODE1), ("old", NODE2), ("new", NODE1)].map(|(app, node)| start(app, node));
        let [ip, ..] = [&db, &old, &new].map(Pod::ip);
        home.enforce("db", admitting("old"));
        let web = home.service("web").with("selector", json!({"app": "old"})).create();
        web.converges(&["TCP:80 old:7001"]);
        within(60, "db is isolated", || Client::inside(&new).is_shut_out(&ip, 7001));
        let connections = Client::inside(&db).keep_connecting(&new.ip(), 7001);
        cmd("/lab/etcd save").run();

        // Each kind of record gets a later version, and etcd goes far ahead of the snapshot.
        home.enforce("db", admitting("lost"));
        start("lost", NODE1).ip();
        web.change(json!({"selector": {"app": "db"}}));
        web.converges(&["TCP:80 db:7001"]);
        let path = format!("/api/v1/namespaces/{}", home.name);
        (0..3000).for_each(|count| {
            kube::patch(&path, &json!({"metadata": {"annotations": {"count": count.to_string()}}}))
        });
        cmd("/lab/etcd restore").run();
        // As Kubernetes' guide to restoring asks: a kubelet's watch from the future shows it no new pod.
        NODE1.restart_kubelet();

        home.set_policy("db", admitting("new"));
        web.change(json!({"selector": {"app": "new"}}));
        let late = start("late", NODE1);
        within(60, "all three have taken effect", || {
            Client::inside(&old).is_shut_out(&ip, 7001)?;
            Client::inside(&new).fetch(&ip, 7001)?;
            such_that(Client::inside(&db).answers(&web.ip, 80)?, |answers| answers.iter().eq(["new:7001"]))?;
            such_that(late.object()["status"]["phase"].clone(), |phase| phase == "Running")
        });
        web.converges(&["TCP:80 new:7001"]);
        connections.assert_none_lost("the restore");
    }
}
